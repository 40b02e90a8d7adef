"""Runs a network on the host, from its TE definitions or as a compiled program on the NPU simulator."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from relay_patterns.ir.cpu_kernels import get_tensor_value, run_node, run_nodes
from relay_patterns.ir.graph import Graph
from relay_patterns.ir.tensor import Tensor
from tir_passes.cascader.plan import Plan
from tir_passes.hardware.accelerator import Region
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.runtime.dataflow_check import build_checked_streams
from tvm_npu.runtime.program import CpuStep, InputCopy, NpuStep, Program, Step, TensorAddress
from tvm_npu.simulator import Stream
from tvm_npu.simulator.memory import Memory

type StepObserver = Callable[[Step, Memory], None]  # Runs after each step, and may modify the memory.


def check_inputs(tensors: Sequence[Tensor], values: Sequence[ArrayLike]) -> list[Array]:
    """Validate `values` against `tensors`. Casting or reshaping would hide preprocessing errors."""
    arrays = [np.asarray(value) for value in values]
    if len(arrays) != len(tensors):
        expected = ", ".join(f"{tensor.name!r} {tensor.dtype}{list(tensor.shape)}" for tensor in tensors)
        raise Refusal(f"The model takes {len(tensors)} input(s), not {len(arrays)}. Give, in this order: {expected}.")
    for tensor, array in zip(tensors, arrays, strict=True):
        if (array.shape, array.dtype.name) != (tensor.shape, tensor.dtype):
            remedy = "Give an array of that shape and type."
            if tensor.quantization and array.dtype.kind == "f":
                remedy = (
                    f"Quantize it first: round(x / {tensor.quantization.scale:.9g}) {tensor.quantization.zero_point:+}."
                )
            actual = f"{array.dtype.name}{list(array.shape)}"
            raise Refusal(f"Input {tensor.name!r} must be {tensor.dtype}{list(tensor.shape)}, not {actual}. {remedy}")
    return [array.astype(array.dtype.name, copy=False) for array in arrays]  # Convert to native byte order.


def generate_random_inputs(tensors: Sequence[Tensor], runs: int, seed: int) -> list[list[Array]]:
    """Return one list of arrays per run. Integers span the range of their dtype, up to 16 bits."""
    rng = np.random.default_rng(seed)

    def generate_array(x: Tensor) -> Array:
        if np.dtype(x.dtype).kind == "f":
            return rng.uniform(-1, 1, x.shape).astype(x.dtype)
        if x.dtype == "bool":
            return rng.integers(0, 2, x.shape).astype(bool)
        limits = np.iinfo(x.dtype)
        return rng.integers(max(limits.min, -(1 << 15)), min(limits.max + 1, 1 << 15), x.shape).astype(x.dtype)

    return [[generate_array(x) for x in tensors] for _ in range(runs)]


class GraphRunner:
    """Evaluates every operator on the CPU."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.reset()

    def reset(self) -> None:
        self._state = {state.current: state.initial for state in self.graph.states}

    def run(self, *inputs: ArrayLike) -> list[Array]:
        graph = self.graph
        bindings = dict(zip(graph.inputs, check_inputs(graph.inputs, inputs), strict=True))
        values = run_nodes(graph.nodes, bindings | self._state)
        self._state = {
            state.current: get_tensor_value(state.next, values).reshape(state.current.shape) for state in graph.states
        }
        return [get_tensor_value(x, values) for x in graph.outputs]


class ProgramRunner:
    """Executes the steps of a compiled program in order, with the memory layout of the device."""

    def __init__(self, program: Program, plan: Plan | None = None) -> None:
        """With the program's `plan`, a run also checks that each kernel reads the data that was planned."""
        self.program, sizes = program, program.region_sizes
        self._memory: dict[int, Array] = {region: np.zeros(size, np.uint8) for region, size in sizes.items()}
        self._memory[Region.CONSTANTS] = np.frombuffer(program.constants, np.uint8)
        self._memory[Region.RESIDENT] = np.frombuffer(program.resident_weights, np.uint8)
        merged_offsets = [address.offset for address, _ in program.states if address.region == Region.ARENA]
        poison_size = min(merged_offsets, default=program.arena_bytes)  # State that is merged into the arena ends it.
        self._poison_bytes = np.random.default_rng(0).integers(0, 256, poison_size, np.uint8)
        self._streams = (
            build_checked_streams(program, plan)
            if plan
            else {step.name: Stream(step.payload) for step in program.npu_steps}
        )
        self._lock = threading.Lock()  # Threads take turns, because they share the arena and the state.
        self.reset()

    def reset(self) -> None:
        with self._lock:
            for address, initial in self.program.states:
                self._get_array(address)[...] = initial

    def run(
        self,
        *inputs: ArrayLike,
        observer: Callable[[Sequence[Array]], None] | None = None,
        step_observer: StepObserver | None = None,
    ) -> list[Array]:
        """Run one inference, calling `observer` with the outputs of each stripe, CPU operator and band."""
        with self._lock:
            return self._run_steps(inputs, observer, step_observer)

    def _run_steps(
        self,
        inputs: Sequence[ArrayLike],
        observer: Callable[[Sequence[Array]], None] | None,
        step_observer: StepObserver | None,
    ) -> list[Array]:
        program = self.program
        # Fill the arena with random bytes to expose reads of uninitialized memory.
        self._memory[Region.ARENA][: len(self._poison_bytes)] = self._poison_bytes
        for address, value in zip(
            program.inputs, check_inputs([s.tensor for s in program.inputs], inputs), strict=True
        ):
            self._get_array(address)[...] = value
        for step in program.steps:
            for part in program.expand_step(step):
                if isinstance(part, CpuStep):
                    self._run_on_cpu(part)
                elif isinstance(part, InputCopy):
                    self._get_array(part.target)[...] = self._get_array(part.source)
                else:
                    self._streams[part.name].run(self._memory, (lambda _, ofm: observer([ofm])) if observer else None)
            if observer and not isinstance(step, NpuStep):
                observer([self._get_array(address) for address in step.outputs] if isinstance(step, CpuStep) else [])
            if step_observer:
                step_observer(step, self._memory)
        return [self._get_array(address).copy() for address in program.outputs]

    def _run_on_cpu(self, step: CpuStep) -> None:
        arguments: list[Any] = [self._get_array(x) if isinstance(x, TensorAddress) else x.data for x in step.inputs]
        for address, value in zip(step.outputs, run_node(step.node, arguments), strict=True):
            self._get_array(address)[...] = value

    def _get_array(self, address: TensorAddress) -> Array:
        return np.ndarray(address.tensor.shape, address.tensor.dtype, self._memory[address.region], address.offset)
