"""Schedules an operator's TE definition as a TIR function for a CPU, and runs it on the host."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, te, tirx

from relay_patterns.ir.graph import Node
from relay_patterns.ir.operator import OpaqueOperator, Operator
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.shapes import get_static_shape
from tir_passes.ir.views import Array

_MAX_STACK_ELEMENTS = 4  # Larger intermediate tensors get a scratch buffer.
SHORT_LOOP_EXTENT = 8  # Loop overhead dominates below this many iterations.


class CpuKernel:
    """The scheduled CPU implementation of one operator.

    `function` takes the node's inputs (including constants), its outputs, and one buffer for each entry of `scratch`.
    Every other stage is inlined, or computed per element inside the loop nest of its consumer.
    """

    def __init__(self, op: Operator, input_types: Sequence[TensorType]) -> None:
        self._inputs = [te.placeholder(*tensor, name=f"input{i}") for i, tensor in enumerate(input_types)]
        results = op.compute(*self._inputs)
        self._outputs: list[te.Tensor] = []
        for result in results if isinstance(results, list | tuple) else [results]:
            is_aliased = _contains_tensor(result, self._inputs + self._outputs)
            self._outputs.append(_copy_tensor(result) if is_aliased else result)
        self._stages = _collect_stages(self._outputs)
        self._inlined: set[Any] = set()
        self._attach_stages: dict[Any, Any] = {}  # The `compute_at` target of each attached stage.
        self._scratch: list[te.Tensor] = []
        self._assign_compute_locations()
        self.scratch = [TensorType(get_static_shape(tensor), str(tensor.dtype)) for tensor in self._scratch]

    def _assign_compute_locations(self) -> None:
        # Maps a producer to (reader, is_elementwise) pairs.
        reads: dict[Any, list[tuple[Any, bool]]] = defaultdict(list)
        for stage in reversed(self._stages):
            tensors = [stage.output(i) for i in range(stage.num_outputs)]
            intermediates = [tensor for tensor in tensors if not _contains_tensor(tensor, self._outputs)]
            is_movable = isinstance(stage, te.ComputeOp) and len(intermediates) == len(tensors)
            attach_stages = {self._attach_stages.get(reader, reader) for reader, _ in reads[stage]}
            if is_movable and len(attach_stages) == 1 and all(is_elementwise for _, is_elementwise in reads[stage]):
                [self._attach_stages[stage]] = attach_stages
            elif is_movable and len(reads[stage]) == 1 and self._can_inline(stage, reads[stage][0][0]):
                self._inlined.add(stage)
            else:
                self._scratch += [
                    tensor for tensor in intermediates if math.prod(get_static_shape(tensor)) > _MAX_STACK_ELEMENTS
                ]
            for producer, is_elementwise in _collect_loads(stage):
                reads[producer].append((stage, is_elementwise and stage not in self._inlined))

    @staticmethod
    def _can_inline(stage: Any, reader: Any) -> bool:
        """Return whether `stage` is cheap to recompute at every use: a view of the inputs, such as padding."""
        reads_only_inputs = all(isinstance(tensor.op, te.PlaceholderOp) for tensor in stage.input_tensors)
        return reads_only_inputs and not stage.reduce_axis and isinstance(reader, te.ComputeOp)

    @cached_property
    def function(self) -> tirx.PrimFunc:
        return self.create_schedule().mod["main"]

    def create_schedule(self, window_channels: int = 1) -> Any:
        """Create the schedule, with up to `window_channels` channels in the loop around a small window."""
        schedule = s_tir.Schedule(te.create_prim_func([*self._inputs, *self._outputs, *self._scratch]))
        window_stages = {
            self._attach_stages.get(stage, stage)
            for stage in self._stages
            if window_channels > 1 and _is_small_window(stage)
        }
        if self._inlined or self._attach_stages or window_stages:
            children = schedule.get_child_blocks(schedule.get_sblock("root"))
            blocks = dict(zip(self._stages, children, strict=True))
            for stage in (stage for stage in self._stages if stage in window_stages):
                channel_loop = schedule.get_loops(blocks[stage])[len(stage.axis) - 1]
                schedule.split(channel_loop, [None, math.gcd(get_static_shape(stage.output(0))[-1], window_channels)])
            for stage in reversed(self._stages):
                if stage in self._inlined:
                    schedule.compute_inline(blocks[stage])
                elif stage in self._attach_stages and len(stage.axis):
                    loops = schedule.get_loops(blocks[self._attach_stages[stage]])
                    schedule.compute_at(blocks[stage], loops[len(stage.axis) - 1])
        return schedule

    @cached_property
    def host_module(self) -> Any:
        return tirx.build(self.function.with_attr("global_symbol", "kernel"), target="llvm")


def get_cpu_kernel(node: Node) -> CpuKernel:
    return _get_cached_kernel(node.op, tuple(TensorType(tensor.shape, tensor.dtype) for tensor in node.inputs))


_get_cached_kernel = lru_cache(maxsize=512)(CpuKernel)


def run_node(node: Node, arguments: Sequence[Array]) -> list[Array]:
    """Run `node` on the host, with one array in `arguments` for each of its inputs."""
    if isinstance(node.op, OpaqueOperator):
        return node.op.run_on_host(arguments)
    kernel = get_cpu_kernel(node)
    inputs = [tvm.runtime.tensor(np.asarray(argument, order="C")) for argument in arguments]
    outputs = [tvm.runtime.empty(tensor.shape, tensor.dtype) for tensor in node.outputs]
    kernel.host_module["kernel"](*inputs, *outputs, *(tvm.runtime.empty(*tensor) for tensor in kernel.scratch))
    return [output.numpy() for output in outputs]


def run_nodes(nodes: Iterable[Node], bindings: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    """Run `nodes` on the host, and return `bindings` extended with the value of every result."""
    values = dict(bindings)
    for node in nodes:
        values |= zip(node.outputs, run_node(node, [get_tensor_value(x, values) for x in node.inputs]), strict=True)
    return values


def get_tensor_value(tensor: Tensor, values: Mapping[Tensor, Array]) -> Array:
    return values[tensor] if tensor.data is None else tensor.data


def _is_small_window(stage: Any) -> bool:
    axes = stage.reduce_axis if isinstance(stage, te.ComputeOp) and len(stage.axis) else []
    return len(axes) > 1 and int(axes[-1].dom.extent) < SHORT_LOOP_EXTENT


def _contains_tensor(tensor: te.Tensor, candidates: Sequence[te.Tensor]) -> bool:
    return any(tensor.op.same_as(other.op) and tensor.value_index == other.value_index for other in candidates)


def _copy_tensor(tensor: te.Tensor) -> te.Tensor:
    return te.compute(tensor.shape, lambda *index: tensor(*index), name="copy")


def _collect_stages(outputs: Sequence[te.Tensor]) -> list[Any]:
    """Return the stages in topological order, which is the block order of `create_prim_func`."""
    ordered: dict[Any, None] = {}

    def visit_stage(stage: Any) -> None:
        if stage not in ordered and not isinstance(stage, te.PlaceholderOp):
            for tensor in stage.input_tensors:
                visit_stage(tensor.op)
            ordered[stage] = None

    for output in outputs:
        visit_stage(output.op)
    return list(ordered)


def _collect_loads(stage: Any) -> list[tuple[Any, bool]]:
    """Return the producer of each load in `stage`, and whether the load index equals the output index."""
    if not isinstance(stage, te.ComputeOp):
        return [(tensor.op, False) for tensor in stage.input_tensors]
    loads: list[tuple[Any, bool]] = []

    def record_load(call: Any) -> None:
        if call.args and isinstance(tensor := call.args[0], te.Tensor):
            is_elementwise = get_static_shape(tensor) == get_static_shape(stage.output(0)) and all(
                index.same_as(axis.var) for index, axis in zip(call.args[1:], stage.axis, strict=True)
            )
            loads.append((tensor.op, is_elementwise))

    visitors = [(te.Tensor, lambda _: tvm_ffi.WalkResult.SKIP), (tvm.ir.Call, record_load)]
    tvm_ffi.structural_walk(stage.body, visitors, order="pre")
    return loads
