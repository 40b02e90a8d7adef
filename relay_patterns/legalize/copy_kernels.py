"""Lowers a copy to NPU kernels.

A 1x1 pooling is cheapest if both sides have long contiguous runs. Otherwise it moves one element at a time, and a
convolution with one-hot weights is several times faster.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from relay_patterns import limits
from relay_patterns.emit.copies import (
    CHANNEL_GROUP,
    MAX_SELECTION_DEPTH,
    ChannelSelection,
    CopyAxis,
    PendingCopy,
    coalesce_axes,
    flip_negative_strides,
    get_copy_axes,
    is_readable,
)
from tir_passes.hardware.accelerator import BRICK_DEPTH, SUB_KERNEL_SIZE, Op
from tir_passes.hardware.architecture import Architecture
from tir_passes.ir.layers import Layer, Weights, Window
from tir_passes.ir.views import Array, Buffer, Role, View, compute_dense_strides, make_constant_view
from tir_passes.support.integer_math import round_up

BURST_BYTES = 32  # A shorter access takes as long as a full burst.
KERNEL_OVERHEAD_CYCLES = 300  # Approximate cost of fetching commands and of filling and draining the pipeline.
SMALL_COPY_BYTES = 256  # Up to this size, reshaping a copy or compacting its constant gains too little.
# Striping and rolling buffers need a copy to preserve rows, which justifies extra kernels and cycles.
MAX_LOOPS_FOR_ROWS = 4
ROW_CHANGE_PENALTY = 2
MIN_INTERLEAVE_ELEMENTS = 8192  # Smaller images use the general copy plans.
MAX_PLANES = 3  # The window's stride equals the plane count, and the NPU's maximum is 3.
UNIT_AXIS = CopyAxis(1, 1, 1)


def lower_copy(step: PendingCopy, architecture: Architecture, can_read_gaps: bool) -> list[Layer]:
    """Return the layers for `step`. With `can_read_gaps`, they may read any element of the input buffer."""
    ifm, ofm = (
        _reinterpret_as_integers(step.ifm),
        _reinterpret_as_integers(step.ofm).reinterpret(_reinterpret_as_integers(step.ifm).dtype),
    )
    if isinstance(step, ChannelSelection):
        outer = [*map(CopyAxis, ifm.shape[:-1], ifm.strides, ofm.strides, strict=False)]
        values = _make_one_hot_weights(np.zeros_like(step.channels), step.channels, ifm.shape[-1])
        best = _CopyPlan(ifm, ofm, *_select_spatial_axes(outer), CopyAxis(len(step.channels), 1, 1), values)
    elif ifm.buffer.role == Role.CONSTANT and not is_readable(ifm):
        ifm = make_constant_view(ifm.buffer.name, ifm.to_array())
        return [
            _compress_constant_ifm(layer)
            for layer in _make_pooling_plan(*flip_negative_strides(ifm, ofm)).generate_layers(step.source)
        ]
    elif layers := _interleave_planes(step.source, ifm, ofm):
        return layers
    else:
        plans, height = (
            [_make_pooling_plan(*flip_negative_strides(ifm, ofm))],
            max(_get_outermost_size(ifm), _get_outermost_size(ofm)),
        )
        if plans[0].channels.size < CHANNEL_GROUP:
            plans += _generate_convolution_plans(ifm, ofm, can_read_gaps)
            if architecture.limits.can_transpose:
                plans += _generate_transposing_plans(ifm, ofm)
        best = min(
            plans,
            key=lambda plan: (
                plan.estimate_cycles(architecture) * (1 if plan.rows.size == height else ROW_CHANGE_PENALTY)
            ),
        )
    return [extend_to_full_depth(layer) if can_read_gaps else layer for layer in best.generate_layers(step.source)]


def extend_to_full_depth(layer: Layer) -> Layer:
    """Add zero weights for the few input channels that a convolution skips, so that any layout is valid."""
    ifm, depth = layer.ifm, math.prod(layer.ifm.buffer.shape[-1:])
    before = ifm.offset % depth
    after = depth - before - ifm.shape[2]
    is_pixel_aligned = ifm.strides[1] == depth and ifm.strides[0] % depth == 0 and ifm.dtype == ifm.buffer.dtype
    if not layer.weights or not is_pixel_aligned or after < 0 or before + after >= CHANNEL_GROUP:
        return layer
    values = np.pad(layer.weights.values, [(0, 0), (0, 0), (0, 0), (before, after)])
    ifm = replace(ifm, shape=(*ifm.shape[:2], depth), strides=(*ifm.strides[:2], 1), offset=ifm.offset - before)
    return replace(layer, ifm=ifm, weights=replace(layer.weights, values=values))


@dataclass(frozen=True)
class _CopyPlan:
    """One kernel for each index of `loops`. With a window, `rows` are its taps and the output has one row."""

    ifm: View
    ofm: View
    loops: Sequence[CopyAxis]
    rows: CopyAxis
    columns: CopyAxis
    channels: CopyAxis
    weight_values: Array | None = None  # In OHWI layout.

    def generate_layers(self, source: str) -> Iterator[Layer]:
        limits.check_layer_count(source, math.prod(axis.size for axis in self.loops))
        ifm, ofm = self._get_views()
        weights = None if self.weight_values is None else _make_unscaled_weights(self.weight_values)
        op, taps = (Op.CONV, weights.values.shape[1]) if weights else (Op.MAX_POOL, 1)
        for index in itertools.product(*(range(axis.size) for axis in self.loops)):
            read_offset = ifm.offset + sum(i * axis.read_stride for i, axis in zip(index, self.loops, strict=True))
            write_offset = ofm.offset + sum(i * axis.write_stride for i, axis in zip(index, self.loops, strict=True))
            views = replace(ifm, offset=read_offset), replace(ofm, offset=write_offset)
            yield Layer(source, op, *views, window=Window((taps, 1)), weights=weights)

    def estimate_cycles(self, architecture: Architecture) -> float:
        """Estimate the cycles, accurately enough only to rank the plans for one copy."""
        ifm, ofm = self._get_views()
        output_depth = round_up(ofm.shape[2], CHANNEL_GROUP)
        cycles_per_pixel, setup_cycles = (
            output_depth * architecture.throughput.output_rates.max_pool,
            KERNEL_OVERHEAD_CYCLES,
        )
        if self.weight_values is not None:
            _, taps, _, depth = self.weight_values.shape
            macs = output_depth * (
                round_up(taps, 4) * round_up(depth, CHANNEL_GROUP) if taps > 1 else round_up(depth, 32)
            )
            cycles_per_pixel = max(
                output_depth * architecture.throughput.output_rates.default,
                macs * ifm.itemsize / architecture.throughput.macs_per_cycle,
            )
            setup_cycles += 10 * output_depth + macs // 4
        compute_cycles = cycles_per_pixel * ofm.shape[0] * architecture.get_padded_extents(*ofm.shape[:2])[1]
        memory_cycles = (_estimate_traffic_bytes(ifm) + _estimate_traffic_bytes(ofm)) / architecture.port_bytes
        return math.prod(axis.size for axis in self.loops) * (setup_cycles + max(compute_cycles, memory_cycles))

    def _get_views(self) -> tuple[View, View]:
        shape, read_strides, write_strides = zip(self.rows, self.columns, self.channels, strict=True)
        _, taps, _, depth = (0, 1, 1, shape[2]) if self.weight_values is None else self.weight_values.shape
        ifm = replace(self.ifm, shape=(*shape[:2], depth), strides=read_strides)
        return ifm, replace(self.ofm, shape=(shape[0] - taps + 1, *shape[1:]), strides=write_strides)


def _get_outermost_size(view: View) -> int:
    """Return the size of the axis with the largest stride."""
    return max(get_copy_axes(view, view), key=lambda axis: abs(axis.read_stride), default=UNIT_AXIS).size


def _estimate_traffic_bytes(view: View) -> int:
    height, width, depth = view.shape
    if depth > 1 and view.strides[2] != 1:
        return _estimate_traffic_bytes(view.transpose((0, 2, 1)))
    if view.strides[1] == depth:
        return height * max(width * depth * view.itemsize, BURST_BYTES)
    return height * width * max(depth * view.itemsize, BURST_BYTES)


def _reinterpret_as_integers(x: View) -> View:
    """Reinterpret `x` as 8-bit or 16-bit integers. Wider elements are split along a new last axis."""
    if x.itemsize <= 2:
        return x if x.dtype == "uint8" else x.reinterpret(f"int{8 * x.itemsize}")
    return replace(x, shape=(*x.shape, 1), strides=(*x.strides, 1)).reinterpret("int16")


def _make_unscaled_weights(values: Array, bias: Array | int = 0) -> Weights:
    """Return `Weights` with a scale of 1."""
    return Weights(values, *(np.full(len(values), value, np.int64) for value in (bias, 1 << 14, 14)))


def _make_one_hot_weights(taps: Array, channels: Array, depth: int) -> Array:
    """Return weights for which output `i` is the input at `taps[i]` and `channels[i]`."""
    values = np.zeros((len(channels), int(taps.max()) + 1, 1, depth), np.int16)
    values[np.arange(len(channels)), taps, 0, channels] = 1
    return values


def _compress_constant_ifm(layer: Layer) -> Layer:
    """Encode a constant that is equal in every pixel as a bias, so that flash holds one byte per pixel."""
    data = layer.ifm.to_array()
    if data.nbytes <= SMALL_COPY_BYTES or data.shape[2] < 4 or np.any(data != data[0, 0]):
        return replace(layer, ifm=make_constant_view(layer.ifm.buffer.name, data))
    zeros = make_constant_view(layer.ifm.buffer.name, np.zeros((*data.shape[:2], 1), data.dtype))
    weights = _make_unscaled_weights(np.zeros((data.shape[2], 1, 1, 1), np.int16), data[0, 0])
    return replace(layer, op=Op.CONV, ifm=zeros, weights=weights)


def _select_spatial_axes(axes: Sequence[CopyAxis]) -> tuple[list[CopyAxis], CopyAxis, CopyAxis]:
    """Return the axes to loop over, and the two longest axes as rows and columns."""
    nontrivial_axes = [axis for axis in axes if axis.size > 1]
    if len(nontrivial_axes) > 2:
        *shortest, _ = sorted(axis.size for axis in coalesce_axes(nontrivial_axes[1:]))
        keeps_rows = math.prod(shortest) <= MAX_LOOPS_FOR_ROWS
        nontrivial_axes = (
            [nontrivial_axes[0], *coalesce_axes(nontrivial_axes[1:])] if keeps_rows else coalesce_axes(nontrivial_axes)
        )
    elif all(axis.size == 1 for axis in axes[:-2]):
        nontrivial_axes = list(axes[-2:])
    spatial_indices = sorted(sorted(range(len(nontrivial_axes)), key=lambda i: nontrivial_axes[i].size)[-2:])
    plane = [nontrivial_axes[i] for i in spatial_indices]
    while len(plane) < 2:
        inner = plane[0] if plane else UNIT_AXIS
        plane.insert(0, CopyAxis(1, inner.size * inner.read_stride, inner.size * abs(inner.write_stride)))
    return [axis for i, axis in enumerate(nontrivial_axes) if i not in spatial_indices], plane[0], plane[1]


def _make_pooling_plan(ifm: View, ofm: View) -> _CopyPlan:
    axes = sorted(get_copy_axes(ifm, ofm), key=lambda axis: -abs(axis.write_stride))
    broadcast_axes = [axis for axis in axes if axis.read_stride == 0]  # IFM strides must be positive.
    axes = [axis for axis in axes if axis.read_stride]
    if not axes or axes[-1][1:] != (1, 1):
        channels = UNIT_AXIS
    elif axes[-1].size >= CHANNEL_GROUP and 1 < len(axes) <= 3:
        if not broadcast_axes and ifm.shape[-1] == axes[-1].size and axes == get_copy_axes(ifm, ofm):
            axes = [
                *map(CopyAxis, ifm.shape, ifm.strides, ofm.strides, strict=True)
            ]  # Preserve the rows of a one-column map.
        channels = axes.pop()
    else:
        row_axis_count = int(len(axes) > 2 and axes[0].write_stride * ofm.itemsize >= 2 * BURST_BYTES)
        *axes, channels = axes[:row_axis_count] + coalesce_axes(axes[row_axis_count:])
        if len(axes) < 2 and (axes or channels.size * ofm.itemsize > SMALL_COPY_BYTES):
            depth = next((depth for depth in (BRICK_DEPTH, CHANNEL_GROUP) if channels.size % depth == 0), channels.size)
            if depth < channels.size:
                axes, channels = [*axes, CopyAxis(channels.size // depth, depth, depth)], CopyAxis(depth, 1, 1)
    if len(axes) == 1 and _is_image_row_axis(axes[0], ofm.buffer):
        axes.append(CopyAxis(1, channels.size, channels.size))  # Rows can be striped, and columns cannot.
    loops, height, width = _select_spatial_axes(axes)
    return _CopyPlan(ifm, ofm, broadcast_axes + loops, height, width, channels)


def _is_image_row_axis(axis: CopyAxis, target: Buffer) -> bool:
    return len(target.shape) == 4 and target.shape[3] == 1 < target.shape[2] == axis.write_stride


def _generate_transposing_plans(ifm: View, ofm: View) -> Iterator[_CopyPlan]:
    """Yield a plan whose channels are contiguous in the input, and whose columns are contiguous in the output."""
    axes = coalesce_axes(sorted(get_copy_axes(ifm, ofm), key=lambda axis: -axis.write_stride))
    channels = next((axis for axis in axes if axis.read_stride == 1), None)
    if channels and axes[-1].write_stride == 1 != channels.write_stride and min(map(min, axes)) > 0:
        columns = axes[-1]
        others = sorted((axis for axis in axes[:-1] if axis is not channels), key=lambda axis: axis.size)
        *loops, rows = others or [CopyAxis(1, ifm.size, ofm.size)]
        yield _CopyPlan(ifm, ofm, loops, rows, columns, channels)


def _interleave_planes(source: str, ifm: View, ofm: View) -> list[Layer]:
    """Convert a large planar image to NHWC: interleave the planes' rows, then convolve across them."""
    axes = sorted(get_copy_axes(ifm, ofm), key=lambda axis: -axis.write_stride)
    if len(axes) != 3 or ofm.size < MIN_INTERLEAVE_ELEMENTS:
        return []
    rows, columns, planes = axes
    plane_count, run_length = (
        planes.size,
        next(run_length for run_length in range(CHANNEL_GROUP, 0, -1) if columns.size % run_length == 0),
    )
    is_planar = (planes.write_stride, columns.read_stride, columns.write_stride) == (
        1,
        1,
        plane_count,
    ) and rows.read_stride >= columns.size
    if not is_planar or plane_count > MAX_PLANES or run_length < CHANNEL_GROUP // 2:
        return []
    shape = rows.size, columns.size // run_length, run_length
    interleaved_rows = Buffer(source, (plane_count * rows.size, *shape[1:]), ifm.dtype).as_view()
    first_plane = replace(ifm, shape=shape, strides=(rows.read_stride, run_length, 1))
    layers = [
        Layer(
            source,
            Op.MAX_POOL,
            replace(first_plane, offset=ifm.offset + plane * planes.read_stride),
            interleaved_rows[plane::plane_count],
        )
        for plane in range(plane_count)
    ]
    pixels, taps = np.divmod(np.arange(run_length * plane_count), plane_count)
    ofm = replace(
        ofm, shape=(*shape[:2], run_length * plane_count), strides=(rows.write_stride, run_length * plane_count, 1)
    )
    weights = _make_unscaled_weights(_make_one_hot_weights(taps, pixels, run_length))
    return [
        *layers,
        Layer(
            source, Op.CONV, interleaved_rows, ofm, window=Window((plane_count, 1), (plane_count, 1)), weights=weights
        ),
    ]


def _generate_convolution_plans(ifm: View, ofm: View, can_read_gaps: bool) -> Iterator[_CopyPlan]:
    """Yield plans in which the channels of an output pixel are a contiguous tile of the innermost axes."""
    ofm, ifm = flip_negative_strides(ofm, ifm)
    for outer, tile in _enumerate_tilings(sorted(get_copy_axes(ifm, ofm), key=lambda axis: -axis.write_stride)):
        sizes = [axis.size for axis in tile]
        index = np.indices(sizes).reshape(len(tile), -1)
        read_strides = np.array([axis.read_stride for axis in tile])
        tap_axis = int(read_strides.argmax())
        for uses_window in {False, sizes[tap_axis] <= 2 * SUB_KERNEL_SIZE}:
            taps = index[tap_axis] * uses_window
            offsets = read_strides @ index - taps * read_strides[tap_axis]
            min_offset, depth = int(offsets.min()), int(np.ptp(offsets)) + 1
            if depth > MAX_SELECTION_DEPTH or not (can_read_gaps or len(set(offsets)) == depth):
                continue
            pixel_axes = [axis for axis in outer if axis.read_stride >= depth]  # IFM pixels must not overlap.
            if uses_window:
                axes_by_size = sorted(coalesce_axes(pixel_axes), key=lambda axis: axis.size)
                *loops, columns = axes_by_size or [CopyAxis(1, depth, math.prod(sizes))]
                rows = tile[tap_axis]._replace(write_stride=columns.size * columns.write_stride)
            else:
                loops, rows, columns = _select_spatial_axes(pixel_axes)
            loops += [axis for axis in outer if axis.read_stride < depth]
            if rows.size == 1 or rows.read_stride >= depth:
                start, channels = replace(ifm, offset=ifm.offset + min_offset), CopyAxis(math.prod(sizes), 1, 1)
                yield _CopyPlan(
                    start, ofm, loops, rows, columns, channels, _make_one_hot_weights(taps, offsets - min_offset, depth)
                )


def _enumerate_tilings(axes: Sequence[CopyAxis]) -> Iterator[tuple[list[CopyAxis], list[CopyAxis]]]:
    """Yield each split of `axes` into outer axes and a tile that is contiguous in the output."""
    for split_index in reversed(range(len(axes))):
        axis, inner = axes[split_index], list(axes[split_index + 1 :])
        if [tile_axis.write_stride for tile_axis in axes[split_index:]] != list(
            compute_dense_strides([tile_axis.size for tile_axis in axes[split_index:]])
        ):
            return
        for size in range(2, min(axis.size, MAX_SELECTION_DEPTH // axis.write_stride) + 1):
            if axis.size % size == 0 and (size == axis.size or size * axis.write_stride <= 4 * BRICK_DEPTH):
                outer_part = (
                    [CopyAxis(axis.size // size, axis.read_stride * size, axis.write_stride * size)]
                    if size < axis.size
                    else []
                )
                yield [*axes[:split_index], *outer_part], [axis._replace(size=size), *inner]
