"""Captures the intermediate tensors of a build from the simulator.

A tensor may be only partly resident, or overwritten in place. Each kernel's output is therefore copied, as it is
produced, to a full-size shadow of its buffer.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from relay_patterns.ir.tensor import Tensor
from tir_passes.cascader.plan import Stripe, Transfer
from tir_passes.hardware.accelerator import Op
from tir_passes.ir.layers import Network
from tir_passes.ir.views import Array, Buffer, Role, View
from tir_passes.rewrites.in_place import rewrite_in_place
from tvm_npu.backend.build import Build
from tvm_npu.runtime.executor import ProgramRunner


class _ShadowBuffer:
    """The bytes of a buffer, with a mask of those that have been written."""

    def __init__(self, size: int) -> None:
        self.data, self.valid_mask = np.zeros(size, np.uint8), np.zeros(size, np.uint8)

    def write_view(self, view: View, values: Array) -> None:
        _to_strided_array(self.data, view)[...] = values.reshape(view.shape)
        _to_strided_array(self.valid_mask, view)[...] = 1

    def read_view(self, view: View) -> Array | None:
        return _to_strided_array(self.data, view).copy() if _to_strided_array(self.valid_mask, view).all() else None


def _to_strided_array(data: Array, view: View) -> Array:
    strides = [stride * view.itemsize for stride in view.strides]
    return np.ndarray(view.shape, view.dtype, data, view.offset * view.itemsize, strides)


def capture_tensors(built: Build, runner: ProgramRunner, inputs: Sequence[ArrayLike]) -> dict[Tensor, Array]:
    """Run one inference and return the operator outputs in execution order, except those optimized away."""
    compilation, legalized = built.compilation, built.compilation.legalized
    original_buffers = _map_original_buffers(legalized.network)
    shadows = {
        buffer: _ShadowBuffer(buffer.nbytes) for buffer in {*original_buffers.values(), *legalized.network.inputs}
    }
    steps = (step for step in compilation.plan.steps if not isinstance(step, Transfer))
    chained_sources: set[str] = set()  # Their results pass to another operator without being stored.

    def record_outputs(results: Sequence[Array]) -> None:
        step = next(steps)
        layer = step.layer if isinstance(step, Stripe) else step
        source, views = layer.source, layer.outputs
        if isinstance(step, Stripe):
            *earlier_sources, source = source, *(member.source for member in step.layer.chain)
            chained_sources.update(set(earlier_sources) - {source})
            views = (views[0][step.rows.start : step.rows.stop, :, step.channels.start : step.channels.stop],)
            if step.layer.op == Op.GATHER:  # A transfer has no element type.
                results = [results[0].view(views[0].dtype)]
        for view, values in zip(views, results, strict=False):  # A CPU layer's scratch views come last.
            if original_buffer := original_buffers.get((source, view.buffer)):
                shadows[original_buffer].write_view(view, values)

    runner.run(*inputs, observer=record_outputs)
    for buffer, input_array in zip(legalized.network.inputs, inputs, strict=False):  # A streamed input has none.
        shadows[buffer].write_view(buffer.as_view(), np.asarray(input_array))
    # All nodes derived from one operator share its name, and only the last holds its result.
    results = set({x.name: x for node in built.graph.nodes for x in node.outputs}.values())
    captured = {}
    for node in compilation.partition.nodes:
        for tensor in (x for x in node.outputs if x in results):
            view = legalized.views.get(tensor)
            if not view or view.buffer not in shadows or node.name in chained_sources:
                continue
            is_old_state = view.buffer.role == Role.STATE and (node.name, view.buffer) not in original_buffers
            if not is_old_state and (values := shadows[view.buffer].read_view(view)) is not None:
                captured[tensor] = values
    return captured


def _map_original_buffers(network: Network) -> dict[tuple[str, Buffer], Buffer]:
    """Map each (operator name, buffer that a plan may write) to the operator's buffer before planning."""
    return {
        (layer.source, planned.buffer): view.buffer
        for variant in (network, rewrite_in_place(network))
        for layer, variant_layer in zip(network.layers, variant.layers, strict=True)
        for view, planned in zip(layer.outputs, variant_layer.outputs, strict=True)
    }
