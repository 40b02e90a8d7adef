"""Turns the planned bands of a streamed input into the steps of a program."""

from relay_patterns.ir.graph import Graph
from relay_patterns.legalize import LoweredGraph
from tir_passes.cascader.plan import Plan
from tir_passes.hardware.accelerator import Region
from tir_passes.ir.input_layer import InputLayer
from tvm_npu.runtime.program import CpuStep, InputStep, RowRange, StreamedInput, TensorAddress


def link_input_step(plan: Plan, band: InputLayer) -> InputStep:
    storage, row_bytes = plan.storage[band.ofm.buffer], band.ofm.shape[2] * band.ofm.itemsize
    ranges: list[RowRange] = []
    for row in band.rows:
        buffer_row, offset_in_row = divmod(row * row_bytes, storage.row_layout.row_bytes)
        offset = storage.locate_row(buffer_row)[0].offset + offset_in_row
        if ranges and ranges[-1].offset + ranges[-1].row_count * row_bytes == offset:
            ranges[-1] = ranges[-1]._replace(row_count=ranges[-1].row_count + 1)
        else:
            ranges.append(RowRange(row, 1, offset))
    return InputStep(tuple(ranges), band.is_concurrent)


def link_streamed_input(plan: Plan, graph: Graph, legalized: LoweredGraph) -> StreamedInput:
    [layer] = (layer for layer in legalized.network.layers if isinstance(layer, InputLayer))
    offsets = [*(plan.storage[view.buffer].address.offset for view in layer.outputs[1:]), 0]
    conversions = tuple(
        CpuStep(
            node,
            tuple(x if x.data is not None else TensorAddress(x, Region.ARENA, offsets[index]) for x in node.inputs),
            (TensorAddress(node.outputs[0], Region.ARENA, offsets[index + 1]),),
            (),
        )
        for index, node in enumerate(legalized.row_conversions)
    )
    return StreamedInput(TensorAddress(graph.inputs[0], Region.INPUT0, 0), layer.ofm.shape[0], conversions)
