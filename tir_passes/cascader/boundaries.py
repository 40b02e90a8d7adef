"""Decides how far back the cascades that end at each layer may start."""

import numpy as np

from tir_passes.cascader.dataflow import DataflowNode
from tir_passes.cascader.tuning import (
    BOTTLENECK_RATIO,
    FREE_CUT_RATIO,
    MAX_BRANCH_CASCADE_LENGTH,
    MAX_CASCADE_LENGTH,
    MAX_SINGLE_ROW_CASCADE,
)
from tir_passes.cascader.variants import Variant
from tir_passes.hardware.accelerator import ALIGNMENT
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import Layer
from tir_passes.ir.views import Array, Role
from tir_passes.support.integer_math import round_up


def sum_whole_buffers(variant: Variant) -> tuple[Array, Array]:
    """Return the SRAM bytes of the whole buffers that are live before each layer and at the end, and during each."""
    layer_count = len(variant.dataflow.nodes)
    starts, ends = np.zeros(layer_count + 2), np.zeros(layer_count + 2)
    for row_layout in variant.dataflow.row_layouts.values():
        if variant.get_region(row_layout, is_internal=False) == variant.system.sram_region:
            size = round_up(variant.get_buffer_bytes(row_layout), ALIGNMENT)
            starts[row_layout.first_use + 1] += size
            ends[int(min(row_layout.last_use, layer_count)) + 1] += size
    started, ended = np.cumsum(starts), np.cumsum(ends)
    return (started - ended)[:-1], (started[1:] - ended[:-1])[:-1]


def find_earliest_starts(variant: Variant, boundary_bytes: Array) -> list[int]:
    """Return, for each layer, the earliest start of a cascade that ends there.

    CPU layers and state updates are never cascaded. Single-row layers are cascaded only if buffers spill to DRAM.
    """
    nodes, network = variant.dataflow.nodes, variant.dataflow.network
    # The inputs bound SRAM from below, so a cascade gains little by crossing a much smaller boundary.
    has_whole_inputs = not variant.system.has_cache and not any(isinstance(node.layer, InputLayer) for node in nodes)
    free_bytes = FREE_CUT_RATIO * sum(buffer.nbytes for buffer in network.arena_inputs) * has_whole_inputs
    starts, first = [], 0
    for end, node in enumerate(nodes):
        if _is_barrier(node) or (end and _is_barrier(nodes[end - 1])) or boundary_bytes[end] < free_bytes:
            first = end
        is_time_step = node.height == 1 and variant.dataflow.is_long  # It writes one row of a sequence.
        if not is_time_step and any(operand.row_layout.row_count > 1 for operand in node.writes):
            starts.append(_extend_to_bottleneck(boundary_bytes, first, max(first, end + 1 - MAX_CASCADE_LENGTH), end))
        else:
            starts.append(max(first, end + 1 - MAX_SINGLE_ROW_CASCADE) if variant.spilled_buffers else end)
    return starts


def _extend_to_bottleneck(boundary_bytes: Array, first: int, start: int, end: int) -> int:
    """Return an earlier start where a long run of layers, such as many parallel branches, has no small boundary."""
    if start == first:
        return start
    max_bytes = BOTTLENECK_RATIO * boundary_bytes[start : end + 1].min()
    earlier = range(start - 1, max(first, end + 1 - MAX_BRANCH_CASCADE_LENGTH) - 1, -1)
    is_bottleneck = boundary_bytes[end + 1] < max_bytes
    return next((i for i in earlier if boundary_bytes[i] < max_bytes), start) if is_bottleneck else start


def _is_barrier(node: DataflowNode) -> bool:
    writes_state = any(write.row_layout.buffer.role == Role.STATE for write in node.writes)
    return writes_state or not isinstance(node.layer, Layer | InputLayer)
