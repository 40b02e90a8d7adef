"""Maximum and average pooling of NHWC tensors. Both ignore padding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import te, tirx

from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.emit.window_axis import (
    Padding,
    Pair,
    WindowAxes,
    WindowAxis,
    can_pad_in_hardware,
    emit_window_layers,
    make_guarded_expr,
    make_window,
    make_window_axes,
)
from relay_patterns.ir.fixed_point import bind_let, clamp_expr, get_dtype_range
from relay_patterns.ir.operator import Operator, define_rule
from relay_patterns.ir.tensor import NARROW_TYPES, Tensor, TensorType
from relay_patterns.ops.linear.conv_lowering import ConvLowering, make_uniform_weights
from relay_patterns.ops.linear.weighted import check_input_dtype, get_max_magnitude, subtract_zero_point
from relay_patterns.shapes import get_static_shape
from tir_passes.hardware.accelerator import MAX_EXTENT, Op, Rounding
from tir_passes.ir.layers import Scale
from tir_passes.ir.views import Array, View
from tir_passes.support.errors import Refusal

MAX_POOL_HEIGHT = 256
MAX_POOL_AREA = 65536
MAX_POOL_PADDING = 127
MAX_PADDED_AVERAGE_SIZE = 8  # The hardware excludes padding from the divisor up to this height and width.
MAX_AVERAGE_PADDING = 3


def is_pool_size_supported(height: int, width: int) -> bool:
    return height <= MAX_POOL_HEIGHT and height * width <= MAX_POOL_AREA


def quantize_reciprocal(divisor: int, shift: int | None = None) -> Scale:
    """Return `1 / divisor` for `Rounding.NATURAL`, rounded up so that ties go away from zero."""
    shift = 30 + (divisor - 1).bit_length() if shift is None else shift
    return Scale((1 << shift) // divisor + 1, shift)


def divide_rounded(value: Any, divisor: Any) -> Any:
    """Return `value / divisor` in TE, with ties away from zero."""
    return bind_let(value, lambda v: tirx.truncdiv(tirx.Select(v < 0, v - divisor // 2, v + divisor // 2), divisor))


@dataclass(frozen=True, kw_only=True)
class Pool(Operator):
    size: Pair
    stride: Pair = (1, 1)
    padding: Padding = (0, 0, 0, 0)
    clamp: tuple[int, int] | None = None

    check_input = check_input_dtype

    def infer(self, x: Tensor) -> TensorType:
        if x.dtype == "bool":
            raise Refusal(f"{self.name} cannot take bool operands. Cast {x.name!r} to an integer type.")
        rows, columns = self._make_window_axes(x.shape)
        if any(max(axis.pad_before, axis.pad_after) >= axis.extent for axis in (rows, columns)):
            raise Refusal(f"Padding {self.padding} leaves a pooling window of {self.size} empty. Use less padding.")
        return TensorType(self._get_output_shape(x.shape), x.dtype)

    def _make_window_axes(self, shape: tuple[int, ...]) -> WindowAxes:
        return make_window_axes(shape, self.size, self.stride, (1, 1), self.padding)

    def _get_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        rows, columns = self._make_window_axes(shape)
        return shape[0], len(rows.outputs), len(columns.outputs), shape[3]

    def _compute_reduction(self, x: te.Tensor, reducer: Any, term: Any, identity: int) -> te.Tensor:
        shape = get_static_shape(x)
        rows, columns = self._make_window_axes(shape)
        ky, kx = te.reduce_axis((0, self.size[0]), "ky"), te.reduce_axis((0, self.size[1]), "kx")

        def compute_element(n: Any, oy: Any, ox: Any, c: Any) -> Any:
            iy, ix = rows.get_input_index(oy, ky), columns.get_input_index(ox, kx)
            return reducer(
                make_guarded_expr(
                    rows.get_bounds_checks(iy) + columns.get_bounds_checks(ix), term(x(n, iy, ix, c)), identity
                ),
                axis=[ky, kx],
            )

        return te.compute(self._get_output_shape(shape), compute_element, name="pooled")

    def _get_effective_clamp(self, dtype: str) -> tuple[int, int] | None:
        return None if self.clamp == get_dtype_range(dtype) else self.clamp


@dataclass(frozen=True, kw_only=True)
class MaxPool(Pool, name="max_pool2d"):
    def compute(self, x: te.Tensor) -> te.Tensor:
        dtype = str(x.dtype)
        maxima, clamp = (
            self._compute_reduction(x, te.max, lambda value: value, get_dtype_range(dtype)[0]),
            self._get_effective_clamp(dtype),
        )
        return te.compute(maxima.shape, lambda *i: clamp_expr(maxima(*i), clamp, dtype)) if clamp else maxima

    @define_rule(
        f"a window is at most {MAX_POOL_HEIGHT} high, with at most {MAX_POOL_AREA} elements",
        "Pool in two steps with smaller windows.",
    )
    def check_window_size(self, x: Tensor) -> Iterator[str]:
        height, width = (len(axis.trim_unused().taps) for axis in self._make_window_axes(x.shape))
        if not is_pool_size_supported(height, width):
            yield f"the window is {height}x{width}"

    @define_rule(
        f"padding is at most {MAX_POOL_PADDING} before the input and {MAX_POOL_PADDING + 1} after it",
        "Pool in two steps with smaller windows.",
    )
    def check_padding(self, x: Tensor) -> Iterator[str]:
        if not can_pad_in_hardware(self._make_window_axes(x.shape), MAX_POOL_PADDING):
            yield f"the padding is {self.padding}"

    def lower(self, builder: LayerBuilder, x: View) -> View:
        out, axes, clamp = (
            builder.allocate_tensor(self._get_output_shape(x.shape), x.dtype),
            self._make_window_axes(x.shape),
            self._get_effective_clamp(x.dtype),
        )
        if self._should_separate_axes(axes):
            rows = MaxPool(
                size=(self.size[0], 1), stride=(self.stride[0], 1), padding=_get_axis_padding(0, self.padding)
            )
            columns = replace(
                self, size=(1, self.size[1]), stride=(1, self.stride[1]), padding=_get_axis_padding(1, self.padding)
            )
            return columns.lower(builder, rows.lower(builder, x))

        def emit_part(ifm: View, ofm: View, rows: WindowAxis, columns: WindowAxis) -> None:
            builder.emit_layer(Op.MAX_POOL, ifm, ofm, window=make_window(rows, columns), clamp=clamp)

        emit_window_layers(builder, x, out, axes, emit_part)
        return out

    def _should_separate_axes(self, axes: WindowAxes) -> bool:
        """Return whether one pass per axis halves the cycles, which justifies the intermediate feature map."""
        rows, columns = axes
        height, width = (len(axis.trim_unused().taps) for axis in axes)
        # Each tap takes one cycle per micro-block, with a minimum of four cycles per window.
        two_pass_cycles = max(4, height) * len(columns.inputs) + max(4, width) * len(columns.outputs)
        return len(rows.outputs) > 1 and 2 * two_pass_cycles <= height * width * len(columns.outputs)


@dataclass(frozen=True, kw_only=True)
class AveragePool(Pool, name="average_pool2d"):
    """`sum(x - input_zero) / count + output_zero`, with ties away from zero. TFLite leaves both zero points at 0."""

    input_zero: int = 0
    output_zero: int = 0

    def compute(self, x: te.Tensor) -> te.Tensor:
        dtype, axes = str(x.dtype), self._make_window_axes(get_static_shape(x))
        sum_dtype = "int32" if self._get_max_sum(dtype, math.prod(self.size)) < 1 << 30 else "int64"
        sums = self._compute_reduction(
            x, te.sum, lambda value: subtract_zero_point(value, self.input_zero, sum_dtype), 0
        )

        def count_elements(axis: WindowAxis, output: Any) -> Any:
            if not axis.is_padded:
                return tirx.const(axis.extent, sum_dtype)
            start = axis.get_input_index(output, 0)
            return (tirx.min(start + axis.extent, len(axis.inputs)) - tirx.max(start, 0)).astype(sum_dtype)

        def compute_element(n: Any, oy: Any, ox: Any, c: Any) -> Any:
            mean = divide_rounded(sums(n, oy, ox, c), count_elements(axes[0], oy) * count_elements(axes[1], ox))
            return clamp_expr(mean + self.output_zero, self.clamp or get_dtype_range(dtype), dtype)

        return te.compute(sums.shape, compute_element, name="averaged")

    @define_rule(
        "a window is small enough for a 31-bit reciprocal to divide exactly: "
        "without padding, any of up to 2,000,000 elements of 8 bits or 16,000 of 16 bits",
        "Use MEAN, or pool in two steps with smaller windows.",
    )
    def check_exact_division(self, x: Tensor) -> Iterator[str]:
        if x.dtype not in NARROW_TYPES:
            return
        counts = np.unique(self._count_window_elements(self._make_window_axes(x.shape))).tolist()
        shift = quantize_reciprocal(counts[0]).shift
        for count in counts:
            excess = quantize_reciprocal(count, shift).multiplier * count - (1 << shift)
            max_sum = self._get_max_sum(x.dtype, count)
            if 2 * max_sum * excess >= 1 << shift or max_sum >= 1 << 31:
                yield f"a window has {count} {x.dtype} elements"
                return

    def lower(self, builder: LayerBuilder, x: View) -> View:
        axes, clamp = self._make_window_axes(x.shape), self._get_effective_clamp(x.dtype)
        if self.size == (1, 1) and not clamp and self.input_zero == self.output_zero:
            return builder.emit_copy(x[:, :: self.stride[0], :: self.stride[1]])

        def emit_part(ifm: View, ofm: View, rows: WindowAxis, columns: WindowAxis) -> None:
            is_padded = rows.is_padded or columns.is_padded
            builder.emit_layer(
                Op.AVERAGE_POOL,
                ifm,
                ofm,
                window=make_window(rows, columns),
                scale=None if is_padded else quantize_reciprocal(rows.extent * columns.extent),
                rounding=Rounding.DOUBLE if is_padded else Rounding.NATURAL,
                ifm_zero_point=self.input_zero,
                ofm_zero_point=self.output_zero,
                clamp=clamp,
            )

        out = builder.allocate_tensor(self._get_output_shape(x.shape), x.dtype)
        rows, columns = (axis.trim_unused() for axis in axes)
        if rows.is_padded or columns.is_padded:
            is_supported = max(rows.extent, columns.extent) <= MAX_PADDED_AVERAGE_SIZE and can_pad_in_hardware(
                axes, MAX_AVERAGE_PADDING
            )
            # Padded division is known only for zero points of 0.
            is_supported = is_supported and not (self.input_zero or self.output_zero)
            is_supported = (
                is_supported and max(x.shape[1:3]) <= MAX_EXTENT
            )  # A tile of a larger feature map could lack padding.
        else:
            is_supported = is_pool_size_supported(rows.extent, columns.extent)
        if is_supported:
            emit_window_layers(builder, x, out, axes, emit_part)
        else:
            self._lower_as_sum_and_divide(builder, x, out, axes)
        return out

    def _lower_as_sum_and_divide(self, builder: LayerBuilder, x: View, out: View, axes: WindowAxes) -> None:
        ones = make_uniform_weights(np.ones(self.size), x.shape[3], Scale())
        sums = ConvLowering(builder, self.input_zero).emit_convolution(
            x, builder.allocate_tensor(out.shape, "int32"), ones, axes
        )
        counts = self._count_window_elements(axes)
        shift = quantize_reciprocal(int(counts.min())).shift
        multipliers = builder.make_constant(((1 << shift) // counts + 1).astype(np.int32)[:, :, None])
        for batch in range(x.shape[0]):
            builder.emit_layer(
                Op.MUL,
                sums[batch],
                out[batch],
                ifm2=multipliers,
                scale=Scale(1, shift),
                rounding=Rounding.NATURAL,
                ofm_zero_point=self.output_zero,
                clamp=self._get_effective_clamp(x.dtype),
            )

    def get_divisors(self, shape: tuple[int, ...]) -> Array:
        """Return the divisor of each output row and column for an input of `shape`."""
        return self._count_window_elements(self._make_window_axes(shape))

    def _get_max_sum(self, dtype: str, count: int) -> int:
        return count * get_max_magnitude(dtype, self.input_zero)

    @staticmethod
    def _count_window_elements(axes: WindowAxes) -> Array:
        """Return the number of non-padding elements in each window. An unpadded axis has size 1."""

        def count_along_axis(axis: WindowAxis) -> Array:
            starts = axis.get_input_index(np.arange(len(axis.outputs) if axis.is_padded else 1), 0)
            return np.asarray(np.minimum(starts + axis.extent, len(axis.inputs)) - np.maximum(starts, 0))

        return np.outer(*map(count_along_axis, axes))


def _get_axis_padding(axis: int, padding: Padding) -> Padding:
    top, left, bottom, right = padding
    return (0, left, 0, right) if axis else (top, 0, bottom, 0)
