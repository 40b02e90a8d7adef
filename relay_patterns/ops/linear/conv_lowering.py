"""Lowers a convolution with any stride, dilation, padding, size, depth and grouping to NPU layers."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from relay_patterns.emit.alu import emit_binary
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.emit.window_axis import (
    LAYER_OVERHEAD_CYCLES,
    MAX_DILATION,
    MAX_STRIDE,
    Pair,
    WindowAxes,
    WindowAxis,
    can_pad_in_hardware,
    emit_window_layers,
    make_window,
)
from relay_patterns.ops.layout import Pad
from relay_patterns.shapes import to_slice
from tir_passes.hardware.accelerator import MAX_EXTENT, MAX_KERNEL_HEIGHT, Op, Rounding
from tir_passes.ir.layers import Scale, Weights
from tir_passes.ir.views import Array, View
from tir_passes.support.integer_math import ceil_div

MAX_KERNEL_AREA = 4096  # Of the dilated kernel.
MAX_PADDING = 31
DEPTH_GRANULE = 8  # The MAC array consumes input channels in groups of 8.


def make_uniform_weights(values: Array, channels: int, scale: Scale, bias: int = 0) -> Weights:
    """Return depthwise weights with the same 2D `values` for every channel."""
    repeated = np.broadcast_to(values[None, :, :, None].astype(np.int16), (channels, *values.shape, 1))
    return Weights(repeated, *(np.full(channels, value, np.int64) for value in (bias, *scale)))


def fits_one_layer(size: Pair, dilation: Pair, depth: int) -> bool:
    """Return whether one layer supports the kernel. Otherwise it needs int32 partial sums."""
    height, width = (_get_dilated_extent(*axis) for axis in zip(size, dilation, strict=True))
    return height <= MAX_KERNEL_HEIGHT and height * width <= MAX_KERNEL_AREA and depth <= MAX_EXTENT


@dataclass(frozen=True)
class ConvLowering:
    """Emits layers on NHWC views. The shapes of the weights and the input imply the number of groups."""

    builder: LayerBuilder
    input_zero_point: int = 0
    output_zero_point: int = 0
    rounding: Rounding = Rounding.NATURAL
    clamp: tuple[int, int] | None = None

    def emit_convolution(self, x: View, out: View, weights: Weights, axes: WindowAxes) -> View:
        """Convolve `x` with `weights` into `out`. `axes` must span all three."""
        output_depth, height, width, depth = weights.values.shape
        groups = x.shape[3] // depth
        if groups == 1:
            self._lower_convolution(Op.CONV, x, out, weights, axes)
        elif groups == output_depth and depth == 1:
            self._lower_convolution(Op.DEPTHWISE, x, out, weights, axes)
        else:
            groups_per_layer = self._choose_groups_per_layer(out, groups, (height, width), depth)
            for first in range(0, groups, groups_per_layer):
                count = min(groups_per_layer, groups - first)
                output_channels = slice(first * output_depth // groups, (first + count) * output_depth // groups)
                group_weights = _make_block_diagonal(weights.select_channels(output_channels), count)
                self._lower_convolution(
                    Op.CONV,
                    x[:, :, :, first * depth : (first + count) * depth],
                    out[:, :, :, output_channels],
                    group_weights,
                    axes,
                )
        return out

    def emit_output_stage(self, sums: View, out: View, multiplier: Array, shift: Array) -> None:
        """Requantize int32 `sums`. A layer has one shift, so each run of equal shifts takes one layer."""
        start = 0
        for bits, run in itertools.groupby(shift.tolist()):
            channels = slice(start, start + len(list(run)))
            self.builder.emit_layer(
                Op.MUL,
                sums[:, :, channels],
                out[:, :, channels],
                ifm2=self.builder.make_constant(multiplier[None, None, channels].astype(np.int32)),
                scale=Scale(1, bits),
                ofm_zero_point=self.output_zero_point,
                rounding=self.rounding,
                clamp=self.clamp,
            )
            start = channels.stop

    def _choose_groups_per_layer(self, out: View, groups: int, size: Pair, depth: int) -> int:
        """Choose how many groups share a layer with block-diagonal weights, to use otherwise idle MACs."""
        throughput = self.builder.architecture.throughput
        spatial_blocks = math.prod(out.shape[:3]) / throughput.pixels_per_step

        def estimate_cycles(groups_per_layer: int) -> float:
            steps = math.ceil(math.prod(size) / 4) * math.ceil(groups_per_layer * depth / DEPTH_GRANULE)
            steps *= math.ceil(groups_per_layer * out.shape[3] / groups / throughput.channels_per_step)
            return math.ceil(groups / groups_per_layer) * (LAYER_OVERHEAD_CYCLES + steps * max(32, 4 * spatial_blocks))

        return min(range(1, min(groups, 32, max(1, MAX_EXTENT // depth)) + 1), key=estimate_cycles)

    def _lower_convolution(self, op: Op, x: View, out: View, weights: Weights, axes: WindowAxes) -> None:
        rows, columns = axes
        _, height, width, depth = weights.values.shape
        fold = (_get_fold_factor(rows), _get_fold_factor(columns))
        if op == Op.CONV and max(fold) > 1 and depth * math.prod(fold) <= MAX_EXTENT:
            self._fold_into_depth(x, out, weights, axes, fold)
        elif not fits_one_layer((height, width), (rows.dilation, columns.dilation), depth):
            self._accumulate_partial_sums(op, x, out, weights, axes)
        elif can_pad_in_hardware(axes, MAX_PADDING):
            self._emit_layers(op, x, out, weights, axes)
        else:
            x, axes = self._materialize_padding(x, axes)
            self._emit_layers(op, x, out, weights, axes)

    def _emit_layers(self, op: Op, x: View, out: View, weights: Weights, axes: WindowAxes) -> None:
        @functools.cache
        def slice_weights(rows: range, columns: range) -> Weights:
            return replace(weights, values=weights.values[:, to_slice(rows), to_slice(columns)])

        def emit_part(ifm: View, ofm: View, rows: WindowAxis, columns: WindowAxis) -> None:
            self.builder.emit_layer(
                op,
                ifm,
                ofm,
                window=make_window(rows, columns),
                weights=slice_weights(rows.taps, columns.taps),
                ifm_zero_point=self.input_zero_point,
                ofm_zero_point=self.output_zero_point,
                rounding=self.rounding,
                clamp=self.clamp,
            )

        emit_window_layers(self.builder, x, out, axes, emit_part)

    def _fold_into_depth(self, x: View, out: View, weights: Weights, axes: WindowAxes, fold: Pair) -> None:
        """Apply space-to-depth with a block size of `fold`, which divides the strides by `fold`."""
        x = self._pad_input(x, (0, 0), (-x.shape[1] % fold[0], -x.shape[2] % fold[1]))
        batches, height, width, depth = x.shape
        blocks = self.builder.reshape_view(x, (batches, height // fold[0], fold[0], width // fold[1], fold[1] * depth))
        shape = (batches, height // fold[0], width // fold[1], math.prod(fold) * depth)
        x = self.builder.reshape_view(blocks.transpose((0, 1, 3, 2, 4)), shape)

        # Zero taps align the window with the block boundaries.
        before = [-axis.pad_before % factor for axis, factor in zip(axes, fold, strict=True)]
        size = [
            ceil_div(leading_taps + len(axis.taps), factor)
            for leading_taps, axis, factor in zip(before, axes, fold, strict=True)
        ]
        after = [
            tap_count * factor - leading_taps - len(axis.taps)
            for tap_count, factor, leading_taps, axis in zip(size, fold, before, axes, strict=True)
        ]
        values = np.pad(weights.values, [(0, 0), *zip(before, after, strict=True), (0, 0)])
        values = values.reshape(-1, size[0], fold[0], size[1], fold[1] * depth).swapaxes(2, 3)
        rows, columns = (
            WindowAxis(
                range(length),
                axis.outputs,
                range(tap_count),
                axis.stride // factor,
                axis.dilation,
                ceil_div(axis.pad_before, factor),
            )
            for length, axis, tap_count, factor in zip(shape[1:3], axes, size, fold, strict=True)
        )
        self._lower_convolution(
            Op.CONV, x, out, replace(weights, values=values.reshape(-1, *size, shape[3])), (rows, columns)
        )

    def _accumulate_partial_sums(self, op: Op, x: View, out: View, weights: Weights, axes: WindowAxes) -> None:
        rows, columns = axes
        row_parts = _split_evenly(len(rows.taps), _get_max_taps(MAX_KERNEL_HEIGHT, rows.dilation))
        max_column_taps = _get_max_taps(
            MAX_KERNEL_AREA // _get_dilated_extent(len(row_parts[0]), rows.dilation), columns.dilation
        )
        column_parts = _split_evenly(len(columns.taps), max_column_taps)
        # The NPU pads as long as the windows of the smallest part still reach the input.
        implicit = min(MAX_PADDING, len(row_parts[-1]) - 1), min(MAX_PADDING, len(column_parts[-1]) - 1)
        x, (rows, columns) = self._materialize_padding(x, axes, implicit)
        parts = itertools.product(row_parts, column_parts, _split_evenly(weights.values.shape[3], MAX_EXTENT))
        unscaled, zeros = ConvLowering(self.builder, self.input_zero_point), np.zeros_like(weights.bias)
        total = self.builder.allocate_tensor(out.shape, "int32")
        for index, (ys, xs, channels) in enumerate(parts):
            values = weights.values[:, to_slice(ys), to_slice(xs), to_slice(channels)]
            part = self.builder.allocate_tensor(out.shape, "int32") if index else total
            unscaled._lower_convolution(
                op,
                x[:, :, :, to_slice(channels)] if op == Op.CONV else x,
                part,
                Weights(values, zeros if index else weights.bias, zeros + 1, zeros),
                (_slice_taps(rows, ys), _slice_taps(columns, xs)),
            )
            total = emit_binary(self.builder, Op.ADD, total, part) if index else total
        for batch in range(out.shape[0]):
            self.emit_output_stage(total[batch], out[batch], weights.multiplier, weights.shift)

    def _materialize_padding(self, x: View, axes: WindowAxes, implicit: Pair = (0, 0)) -> tuple[View, WindowAxes]:
        """Store the padding of `axes` around `x`, except for up to `implicit` rows and columns on each side."""
        (top, bottom), (left, right) = (
            (max(0, axis.pad_before - count), max(0, axis.pad_after - count))
            for axis, count in zip(axes, implicit, strict=True)
        )
        x = self._pad_input(x, (top, left), (bottom, right))
        return x, (
            replace(axes[0], inputs=range(x.shape[1]), pad_before=axes[0].pad_before - top),
            replace(axes[1], inputs=range(x.shape[2]), pad_before=axes[1].pad_before - left),
        )

    def _pad_input(self, x: View, before: Pair, after: Pair) -> View:
        pad = Pad(((0, 0), *zip(before, after, strict=True), (0, 0)), self.input_zero_point)
        return pad.lower(self.builder, x) if any(before + after) else x


def _make_block_diagonal(weights: Weights, groups: int) -> Weights:
    output_depth, height, width, depth = weights.values.shape
    values = np.zeros((output_depth, height, width, groups, depth), np.int16)
    values[np.arange(output_depth), :, :, np.arange(output_depth) * groups // output_depth] = weights.values
    return replace(weights, values=values.reshape(output_depth, height, width, -1))


def _get_fold_factor(axis: WindowAxis) -> int:
    should_fold = axis.stride > MAX_STRIDE and axis.dilation == 1 and len(axis.taps) > 1 and len(axis.outputs) > 1
    return axis.stride if should_fold else 1


def _get_layer_dilation(dilation: int) -> int:
    """Return the maximum dilation that remains after `WindowAxis.split_into_phases`."""
    return math.gcd(dilation, MAX_DILATION)


def _get_dilated_extent(taps: int, dilation: int) -> int:
    return (taps - 1) * _get_layer_dilation(dilation) + 1


def _get_max_taps(extent: int, dilation: int) -> int:
    return (extent - 1) // _get_layer_dilation(dilation) + 1


def _split_evenly(length: int, limit: int) -> list[range]:
    step = math.ceil(length / math.ceil(length / limit))
    return [range(start, min(length, start + step)) for start in range(0, length, step)]


def _slice_taps(axis: WindowAxis, taps: range) -> WindowAxis:
    return replace(axis, taps=range(len(taps)), pad_before=axis.pad_before - taps.start * axis.dilation)
