"""Convolutions of NHWC tensors with OHWI weights: regular, grouped, depthwise and transposed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import te

from relay_patterns import limits
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.emit.window_axis import (
    Padding,
    Pair,
    WindowAxes,
    WindowAxis,
    check_window_parameters,
    make_guarded_expr,
    make_window_axes,
)
from relay_patterns.ir.operator import define_rule
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.ops.linear.conv_lowering import DEPTH_GRANULE, fits_one_layer
from relay_patterns.ops.linear.weighted import WeightedOperator
from relay_patterns.shapes import get_static_shape
from tir_passes.ir.views import Array, View
from tir_passes.support.errors import Refusal
from tir_passes.support.integer_math import ceil_div

_MAX_MERGED_COLUMNS = 128  # Output columns that one layer computes as channels.


@dataclass(frozen=True, kw_only=True)
class _Convolution(WeightedOperator):
    stride: Pair = (1, 1)
    padding: Padding = (0, 0, 0, 0)

    @define_rule("a convolution's weights are constant", "Freeze the model's variables before converting it.")
    def check_constant_weights(self, x: Tensor, weights: Tensor, *output_stage: Tensor) -> Iterator[str]:
        if weights.data is None:
            yield f"{weights.name} is computed at run time"


@dataclass(frozen=True, kw_only=True)
class Conv2d(_Convolution, name="conv2d"):
    """Weights with fewer input channels than `x` make a grouped convolution. Padding is real zero."""

    dilation: Pair = (1, 1)

    def infer(self, x: Tensor, weights: Tensor, *output_stage: Tensor) -> TensorType:
        has_valid_ranks = len(x.shape) == len(weights.shape) == 4 and x.size and weights.size
        if not has_valid_ranks or x.shape[3] % weights.shape[3] or weights.shape[0] % (x.shape[3] // weights.shape[3]):
            raise _make_shape_error(x, weights)
        self.validate_output_stage(weights.shape[0], *output_stage)
        rows, columns = self._make_window_axes(x.shape, weights.shape)
        return TensorType((x.shape[0], len(rows.outputs), len(columns.outputs), weights.shape[0]), self.dtype)

    def compute(self, x: te.Tensor, weights: te.Tensor, bias: te.Tensor, *scales: te.Tensor) -> te.Tensor:
        axes = self._make_window_axes(get_static_shape(x), get_static_shape(weights))
        sums = compute_convolution_sums(x, weights, axes, lambda a, b: self.compute_product(a, b, bias))
        return self.requantize_sums(sums, bias, *scales)

    def needs_partial_sums(self, weights: Tensor) -> bool:
        return not fits_one_layer((weights.shape[1], weights.shape[2]), self.dilation, weights.shape[3])

    def lower(self, builder: LayerBuilder, x: View, weights: View, *output_stage: View) -> View:
        rows, columns = self._make_window_axes(x.shape, weights.shape)
        out = builder.allocate_tensor(
            (x.shape[0], len(rows.outputs), len(columns.outputs), weights.shape[0]), self.dtype
        )
        destination = out
        if weights.shape[1] == 1 and rows.stride == 1 and not any(self.padding[::2]):
            # Rows are independent, so the batch axis folds into the height.
            x, destination = (
                builder.reshape_view(view, (1, view.shape[0] * view.shape[1], *view.shape[2:])) for view in (x, out)
            )
        axes = self._make_window_axes(x.shape, weights.shape)
        self.make_conv_lowering(builder).emit_convolution(
            x, destination, self.make_layer_weights(weights.to_array(), *output_stage), axes
        )
        return out

    def _make_window_axes(self, shape: tuple[int, ...], kernel_shape: tuple[int, ...]) -> WindowAxes:
        return make_window_axes(shape, (kernel_shape[1], kernel_shape[2]), self.stride, self.dilation, self.padding)


@dataclass(frozen=True, kw_only=True)
class DepthwiseConv2d(Conv2d, name="depthwise_conv2d"):
    """A group for each input channel: the weights are (channels * depth multiplier, height, width, 1)."""


@dataclass(frozen=True, kw_only=True)
class TransposeConv2d(_Convolution, name="transpose_conv2d"):
    """Input (y, x) contributes to outputs from (y, x) * stride. `padding` crops, or extends if negative."""

    def infer(self, x: Tensor, weights: Tensor, *output_stage: Tensor) -> TensorType:
        has_valid_ranks = len(x.shape) == len(weights.shape) == 4 and x.size and weights.size
        if not has_valid_ranks or x.shape[3] != weights.shape[3]:
            raise _make_shape_error(x, weights)
        self.validate_output_stage(weights.shape[0], *output_stage)
        check_window_parameters(self.stride, (1, 1), self.padding)
        shape = self._get_output_shape(x.shape, weights.shape)
        if min(*shape, *self.stride) < 1:
            raise Refusal(f"Stride {self.stride} gives {x.name} the output shape {shape}. Export the model again.")
        return TensorType(shape, self.dtype)

    def compute(self, x: te.Tensor, weights: te.Tensor, bias: te.Tensor, *scales: te.Tensor) -> te.Tensor:
        shape, kernel_shape = get_static_shape(x), get_static_shape(weights)
        ty, tx, kc = _make_reduce_axes((kernel_shape[0], *self._get_phase_kernel_size(kernel_shape), kernel_shape[3]))

        def locate_input(axis: int, output: Any, step: Any) -> tuple[Any, Any, list[Any]]:
            stride, uncropped = self.stride[axis], output + self.padding[axis]
            position, tap = uncropped // stride - step, uncropped % stride + step * stride
            return position, tap, [position >= 0, position < shape[1 + axis], tap < kernel_shape[1 + axis]]

        def compute_sum(n: Any, oy: Any, ox: Any, o: Any) -> Any:
            (iy, ky, row_guards), (ix, kx, column_guards) = locate_input(0, oy, ty), locate_input(1, ox, tx)
            product = self.compute_product(x[n, iy, ix, kc], weights[o, ky, kx, kc], bias)
            return te.sum(make_guarded_expr(row_guards + column_guards, product, 0), axis=[ty, tx, kc])

        return self.requantize_sums(
            te.compute(self._get_output_shape(shape, kernel_shape), compute_sum, name="sums"), bias, *scales
        )

    def needs_partial_sums(self, weights: Tensor) -> bool:
        height, width = self._get_phase_kernel_size(weights.shape)
        return not fits_one_layer((height, width + 1), (1, 1), weights.shape[3])  # Merged phases may add a column.

    def lower(self, builder: LayerBuilder, x: View, weights: View, *output_stage: View) -> View:
        """Emit one regular convolution per phase: outputs at one offset within the stride share their taps."""
        out = builder.allocate_tensor(self._get_output_shape(x.shape, weights.shape), self.dtype)
        full_weights = self.make_layer_weights(weights.to_array(), *output_stage)
        batches, height, width, channels = out.shape
        # If the channels underuse the MAC array, adjacent output columns become the channels of one layer.
        should_merge = (
            channels % DEPTH_GRANULE and width % self.stride[1] == 0 and self.stride[1] <= _MAX_MERGED_COLUMNS
        )
        merged_columns = self.stride[1] if should_merge else 1
        merged_out = builder.reshape_view(out, (batches, height, width // merged_columns, merged_columns * channels))
        tiled_weights = full_weights.select_channels(np.tile(np.arange(channels), merged_columns))
        padded = np.pad(full_weights.values, [(0, 0), (0, 1), (0, 1), (0, 0)])  # Index -1 selects a zero weight.
        column_phases = self.stride[1] // merged_columns
        limits.check_layer_count(builder.source, min(self.stride[0], height) * min(column_phases, width))
        for row in range(min(self.stride[0], height)):
            for column in range(min(column_phases, width)):
                destination = merged_out[:, row :: self.stride[0], column::column_phases]
                [ys], top = self._get_phase_taps(0, np.array([row]), weights.shape[1])
                all_xs, left = self._get_phase_taps(1, column + np.arange(merged_columns), weights.shape[2])
                values = np.concatenate([padded[:, ys][:, :, xs] for xs in all_xs])
                axes = (
                    WindowAxis(range(x.shape[1]), range(destination.shape[1]), range(values.shape[1]), pad_before=top),
                    WindowAxis(range(x.shape[2]), range(destination.shape[2]), range(values.shape[2]), pad_before=left),
                )
                self.make_conv_lowering(builder).emit_convolution(
                    x, destination, replace(tiled_weights, values=values), axes
                )
        return out

    def _get_phase_taps(self, axis: int, phases: Array, size: int) -> tuple[Array, int]:
        """Return each phase's tap at each index of a shared window (-1 for none), and the window's padding."""
        stride, uncropped = self.stride[axis], phases + self.padding[axis]
        last = int(uncropped.max()) // stride
        first = min(last, -((size - 1 - int(uncropped.min())) // stride))
        taps = uncropped[:, None] - np.arange(first, last + 1) * stride
        return np.where((taps >= 0) & (taps < size), taps, -1), -first

    def _get_phase_kernel_size(self, kernel_shape: tuple[int, ...]) -> Pair:
        return ceil_div(kernel_shape[1], self.stride[0]), ceil_div(kernel_shape[2], self.stride[1])

    def _get_output_shape(self, shape: tuple[int, ...], kernel_shape: tuple[int, ...]) -> tuple[int, ...]:
        size = ((shape[1 + a] - 1) * self.stride[a] + kernel_shape[1 + a] - sum(self.padding[a::2]) for a in (0, 1))
        return (shape[0], *size, kernel_shape[0])


def compute_convolution_sums(
    x: te.Tensor, weights: te.Tensor, axes: WindowAxes, multiply: Callable[[Any, Any], Any]
) -> te.Tensor:
    """Return the sum of `multiply(value, weight)` over each window of a grouped convolution."""
    shape, kernel_shape, (rows, columns) = get_static_shape(x), get_static_shape(weights), axes
    output_depth, depth = kernel_shape[0], kernel_shape[3]
    group_output_depth = output_depth * depth // shape[3]
    ky, kx, kc = _make_reduce_axes(kernel_shape)

    def compute_sum(n: Any, oy: Any, ox: Any, o: Any) -> Any:
        iy, ix = rows.get_input_index(oy, ky), columns.get_input_index(ox, kx)
        channel = kc if group_output_depth == output_depth else o // group_output_depth * depth + kc
        product = multiply(x[n, iy, ix, channel], weights[o, ky, kx, kc])
        guards = rows.get_bounds_checks(iy) + columns.get_bounds_checks(ix)
        return te.sum(make_guarded_expr(guards, product, 0), axis=[ky, kx, kc])

    return te.compute((shape[0], len(rows.outputs), len(columns.outputs), output_depth), compute_sum, name="sums")


def _make_reduce_axes(kernel_shape: tuple[int, ...]) -> list[Any]:
    return [
        te.reduce_axis((0, extent), name) for extent, name in zip(kernel_shape[1:], ("ky", "kx", "kc"), strict=True)
    ]


def _make_shape_error(x: Tensor, weights: Tensor) -> Refusal:
    return Refusal(f"Weights of shape {weights.shape} do not fit {x.name} of shape {x.shape}. Export the model again.")
