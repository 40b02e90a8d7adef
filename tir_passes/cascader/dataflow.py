"""Row-level dataflow: the rows of each buffer that each layer reads and writes.

Rows are the unit of liveness and of rolling buffers.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tir_passes.cascader.tuning import LONG_NETWORK_LAYER_COUNT, MAX_STACKED_ROW_COUNT
from tir_passes.hardware.accelerator import BRICK_DEPTH
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import CpuLayer, Layer, Network
from tir_passes.ir.views import Buffer, Role, View
from tir_passes.support.integer_math import round_up
from tir_passes.te.access import get_input_range


@dataclass(frozen=True, eq=False)
class RowLayout:
    """A buffer divided into rows, with its readers and writers."""

    buffer: Buffer
    row_count: int
    row_bytes: int
    can_roll: bool  # No view row straddles two rows, so rows with disjoint live ranges can share memory.
    pixel_format: tuple[int, int] | None  # (channels, element bytes), if all views support NHCWB16.
    is_external: bool  # Used by the caller or the CPU, so it is NHWC and not in the cache.
    is_live_out: bool  # Live until the end of the run.
    readers: list[int] = field(default_factory=list)  # positions of layers
    writers: list[int] = field(default_factory=list)

    def get_row_pitch(self, is_nhcwb16: bool) -> int:
        """Return the distance between consecutive rows in bytes."""
        if not is_nhcwb16 or not self.pixel_format:
            return self.row_bytes
        return self.row_bytes // self.pixel_format[0] * int(round_up(self.pixel_format[0], BRICK_DEPTH))

    @functools.cached_property
    def first_use(self) -> int:
        return -1 if self.buffer.role == Role.INPUT else min(self.writers + self.readers, default=-1)

    @functools.cached_property
    def last_use(self) -> float:
        return math.inf if self.is_live_out else max(self.writers + self.readers, default=-1)


class Operand(NamedTuple):
    """Row `y` of a view accesses bytes [low + y * stride, high + y * stride)."""

    row_layout: RowLayout
    low: int
    high: int
    stride: int
    is_windowed: bool = False  # read through the layer's window

    def get_buffer_rows(self, start: int, end: int) -> tuple[int, int]:
        size = self.row_layout.row_bytes
        return (self.low + start * self.stride) // size, (self.high + (end - 1) * self.stride - 1) // size + 1


class DataflowNode(NamedTuple):
    layer: Layer | CpuLayer
    reads: tuple[Operand, ...]  # without constants
    writes: tuple[Operand, ...]

    @property
    def height(self) -> int:
        return self.layer.ofm.shape[0] if isinstance(self.layer, Layer | InputLayer) else 1

    def get_accessed_rows(self, operand: Operand, start: int, end: int) -> tuple[int, int]:
        """Return the buffer rows of `operand` that output rows [start, end) access."""
        if operand.is_windowed:
            assert isinstance(self.layer, Layer)
            start, end, _, _ = get_input_range(self.layer, 0, start, end)
        return operand.get_buffer_rows(start, end)


class Dataflow:
    def __init__(self, network: Network) -> None:
        self.network = network
        uses: dict[Buffer, list[tuple[View, Layer | CpuLayer]]] = defaultdict(list)
        results = [dict(network.aliases).get(output, output) for output in network.outputs]
        for buffer in (*network.inputs, *results, *network.states):
            uses[buffer] = []
        for layer in network.layers:
            for view in _filter_variable_views((*layer.inputs, *layer.outputs)):
                uses[view.buffer].append((view, layer))
        self.row_layouts = {
            buffer: _infer_row_layout(buffer, buffer_uses, buffer in results) for buffer, buffer_uses in uses.items()
        }
        self.nodes = [self._build_node(layer) for layer in network.layers]
        for position, node in enumerate(self.nodes):
            for operand in node.reads:
                operand.row_layout.readers.append(position)
            for operand in node.writes:
                operand.row_layout.writers.append(position)

    @property
    def is_long(self) -> bool:
        return len(self.nodes) > LONG_NETWORK_LAYER_COUNT

    def _build_node(self, layer: Layer | CpuLayer) -> DataflowNode:
        def build_operand(view: View) -> Operand:
            advances_by_row = _is_accessed_by_row(view, layer) and view.shape[0] > 1 and view.strides[0] > 0
            low, high = get_byte_range(view[0] if advances_by_row else view)
            stride = view.strides[0] * view.itemsize if advances_by_row else 0
            return Operand(
                self.row_layouts[view.buffer], low, high, stride, isinstance(layer, Layer) and view is layer.ifm
            )

        writes = tuple(
            build_operand(view)._replace(is_windowed=False) for view in _filter_variable_views(layer.outputs)
        )
        return DataflowNode(layer, tuple(map(build_operand, _filter_variable_views(layer.inputs))), writes)


def get_byte_range(view: View) -> tuple[int, int]:
    spans = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    low, high = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
    return (view.offset + low) * view.itemsize, (view.offset + high + 1) * view.itemsize


def _is_accessed_by_row(view: View, layer: Layer | CpuLayer) -> bool:
    return isinstance(layer, Layer) or (isinstance(layer, InputLayer) and view is layer.ofm)


def _filter_variable_views(views: Iterable[View]) -> list[View]:
    return [view for view in views if view.buffer.role != Role.CONSTANT and view.size]


def _infer_row_layout(buffer: Buffer, uses: Sequence[tuple[View, Layer | CpuLayer]], is_live_out: bool) -> RowLayout:
    size = max(buffer.nbytes, 1)
    views = [view for view, layer in uses if _is_accessed_by_row(view, layer)]
    is_external = buffer.role != Role.TEMPORARY or len(views) < len(uses)
    row_strides = [view.strides[0] * view.itemsize for view in views if view.shape[0] > 1]
    # Single-row views, such as the time steps of a sequence, define row boundaries by their offsets.
    row_bytes = math.gcd(size, *(row_strides or [view.offset * view.itemsize for view in views]))

    def is_row_aligned(view: View) -> bool:
        """Return whether no row of `view` straddles two buffer rows."""
        low, high = get_byte_range(view[0])
        row_stride = view.strides[0] * view.itemsize if view.shape[0] > 1 else row_bytes
        granule = math.gcd(row_stride, row_bytes)
        return row_stride > 0 and granule == min(row_stride, row_bytes) and low // granule == (high - 1) // granule

    all_aligned = all(map(is_row_aligned, views))
    # The rows of an external buffer serve only liveness. A detector's heads each fill a range of them.
    is_stacked = is_external and size // row_bytes <= MAX_STACKED_ROW_COUNT and any(view.offset for view in views)
    if not all_aligned and not is_stacked:  # For example, a channel reduction treats each pixel as a row.
        row_bytes = max(
            (row_stride for row_stride in row_strides if row_stride > 0 and size % row_stride == 0), default=size
        )
    can_roll = not is_external and all(map(is_row_aligned, views))
    requires_nhwc = any(isinstance(layer, Layer) and view in layer.nhwc_views for view, layer in uses)
    is_external |= any(isinstance(layer, InputLayer) for _, layer in uses)  # A streamed input rolls nevertheless.
    can_use_bricks = can_roll and all_aligned and not (is_external or requires_nhwc)
    pixel_format = _infer_pixel_format(views, row_bytes) if can_use_bricks else None
    return RowLayout(buffer, size // row_bytes, row_bytes, can_roll, pixel_format, is_external, is_live_out)


def _infer_pixel_format(views: Sequence[View], row_bytes: int) -> tuple[int, int] | None:
    formats = {(view.strides[1], view.itemsize) for view in views if view.shape[1] > 1}
    if len(formats) != 1:
        return None
    [(channels, itemsize)] = formats
    if channels < 1 or row_bytes % (channels * itemsize):
        return None
    for view in views:
        if view.shape[2] > 1 and view.strides[2] != 1:  # The OFM of a transposing copy.
            return None
        start = view.offset % channels
        end = start + view.shape[2]
        if view.itemsize != itemsize or start % BRICK_DEPTH or end > channels or (end < channels and end % BRICK_DEPTH):
            return None
    return channels, itemsize
