"""Runs a compiled program on a batch of independent samples."""

import functools
import itertools
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from relay_patterns.ir.cpu_kernels import get_cpu_kernel, run_node
from tir_passes.hardware.accelerator import ALIGNMENT, Region
from tir_passes.ir.views import Array
from tir_passes.support.integer_math import round_up
from tvm_npu.evaluation.batch_kernels import BatchKernel, BatchMemory, get_batch_view, prepare_kernel, select_sample
from tvm_npu.runtime.program import CpuStep, InputCopy, Program, TensorAddress
from tvm_npu.simulator.commands import Dma, Kernel, list_operations
from tvm_npu.simulator.decoder import decode_payload
from tvm_npu.simulator.families import get_family
from tvm_npu.simulator.stream import execute_dma

_MAX_BATCH_SIZE = 64  # A larger batch no longer reduces the interpreter's overhead per sample.
_MAX_BATCH_BYTES = 4 << 20  # Of writable memory. The simulator's temporaries are up to 30 times as large.
_BYTE = np.dtype(np.uint8)


class BatchRunner:
    """Gives the results of `ProgramRunner` after a reset. It omits the checks that compilation has already made."""

    def __init__(self, program: Program) -> None:
        self._program, architecture = program, program.system.architecture
        self._sizes = {**program.region_sizes, Region.SHRAM: architecture.lut_memory.end}
        self.batch_size = max(1, min(_MAX_BATCH_SIZE, _MAX_BATCH_BYTES // sum(self._sizes.values())))
        self._executor, self._lock = get_family(architecture).create_executor(), threading.Lock()
        self._groups = {step.name: list(_group_operations(step.payload)) for step in program.npu_steps}
        self._prepared: dict[int, BatchKernel | None] = {}  # The key is the `id` of a kernel.
        for step in program.cpu_steps:  # Compile once, before any worker process is forked.
            _ = get_cpu_kernel(step.node).host_module

    def run_batch(self, inputs: Sequence[Array]) -> list[Array]:
        """Each input and output has an extra first axis of samples."""
        program, sample_count = self._program, len(inputs[0])
        memory = {
            region: np.zeros((sample_count, round_up(size + 1, ALIGNMENT)), np.uint8)[:]
            for region, size in self._sizes.items()
        }
        for region, data in ((Region.CONSTANTS, program.constants), (Region.RESIDENT, program.resident_weights)):
            memory[region] = np.ndarray((sample_count, len(data)), np.uint8, data, 0, (0, 1))
        for address, values in (*program.states, *zip(program.inputs, inputs, strict=True)):
            _get_tensor_batch(address, memory)[...] = values
        for step in itertools.chain.from_iterable(map(program.expand_step, program.steps)):
            if isinstance(step, CpuStep):
                _run_cpu_step(step, memory, sample_count)
            elif isinstance(step, InputCopy):
                _get_tensor_batch(step.target, memory)[...] = _get_tensor_batch(step.source, memory)
            else:
                for group in self._groups[step.name]:
                    self._run_group(group, memory, sample_count)
        return [_get_tensor_batch(address, memory).copy() for address in program.outputs]

    def _run_group(self, group: Sequence[Kernel | Dma], memory: BatchMemory, sample_count: int) -> None:
        action, *others = group
        if isinstance(action, Dma) and not action.indices:
            target = get_batch_view(action.target, memory, _BYTE)
            target[...] = get_batch_view(action.source, memory, _BYTE).reshape(target.shape)
            return
        if isinstance(action, Kernel) and not others and id(action) not in self._prepared:
            self._prepared[id(action)] = prepare_kernel(action, self._executor, memory)
        if batch_kernel := self._prepared.get(id(action)):
            batch_kernel(memory)
            return
        for sample_index in range(sample_count):
            sample_memory = select_sample(memory, sample_index)
            with self._lock:  # The executor keeps the intermediate results of a group or a chain.
                for action in group:
                    if isinstance(action, Dma):
                        execute_dma(action, sample_memory)
                    else:
                        self._executor(action, sample_memory)


def _group_operations(payload: bytes) -> Iterator[list[Kernel | Dma]]:
    """Yield single operations, except that a kernel whose result stays in the NPU is grouped with its consumers."""
    group: list[Kernel | Dma] = []
    for _, action in list_operations(decode_payload(payload)[1]):
        group.append(action)
        if action.writes and (isinstance(action, Kernel) or len(group) == 1):
            yield group
            group = []


def _get_tensor_batch(address: TensorAddress, memory: BatchMemory) -> Array:
    data, tensor = memory[address.region], address.tensor
    return (
        data[:, address.offset : address.offset + address.nbytes].view(tensor.dtype).reshape(len(data), *tensor.shape)
    )


def _run_cpu_step(step: CpuStep, memory: BatchMemory, sample_count: int) -> None:
    get_batch = functools.partial(_get_tensor_batch, memory=memory)
    inputs = [get_batch(x) if isinstance(x, TensorAddress) else [x.data] * sample_count for x in step.inputs]
    outputs = list(map(get_batch, step.outputs))
    for sample_index in range(sample_count):
        results = run_node(step.node, [np.asarray(batch[sample_index]) for batch in inputs])
        for batch, values in zip(outputs, results, strict=True):
            batch[sample_index] = values
