"""Sums, means, maxima and minima over any axes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from tvm import te, tirx

from relay_patterns.emit.alu import emit_binary
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.emit.window_axis import LAYER_OVERHEAD_CYCLES, make_window_axes, to_feature_map_shape
from relay_patterns.ir.fixed_point import clamp_expr, get_dtype_range, quantize_scale, rescale_expr, to_int_expr
from relay_patterns.ir.operator import Operator, define_rule
from relay_patterns.ir.tensor import Quantization, Tensor, TensorType
from relay_patterns.ops.linear.conv_lowering import ConvLowering, make_uniform_weights
from relay_patterns.ops.linear.weighted import check_input_dtype, check_shifts, get_max_magnitude, subtract_zero_point
from relay_patterns.ops.sampling.pooling import MAX_POOL_AREA, is_pool_size_supported
from relay_patterns.shapes import Permutation, get_static_shape
from tir_passes.hardware.accelerator import MAX_EXTENT, Op, Rounding
from tir_passes.ir.layers import Scale, Window
from tir_passes.ir.views import View
from tir_passes.support.errors import Refusal


@dataclass(frozen=True, kw_only=True)
class Reduction(Operator):
    axes: tuple[int, ...]  # Ascending and non-negative.
    keep_dims: bool = False

    def infer(self, x: Tensor) -> TensorType:
        if list(self.axes) != sorted(set(self.axes) & set(range(len(x.shape)))) or not self._count_reduced_elements(
            x.shape
        ):
            raise Refusal(f"{x.name} of shape {x.shape} has no elements along axes {self.axes}. Export it again.")
        return TensorType(self._get_output_shape(x.shape), x.dtype)

    def permute_axes(self, order: Permutation) -> Operator:
        return replace(self, axes=tuple(sorted(map(order.index, self.axes))))

    def get_dropped_axes(self) -> tuple[int, ...]:
        return () if self.keep_dims else self.axes

    def _get_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(
            1 if axis in self.axes else size
            for axis, size in enumerate(shape)
            if self.keep_dims or axis not in self.axes
        )

    def _count_reduced_elements(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[axis] for axis in self.axes)

    def _compute_reduction(
        self, x: te.Tensor, reducer: Any, term: Callable[[Any], Any] = lambda value: value
    ) -> te.Tensor:
        shape = get_static_shape(x)
        reduce_axes = {axis: te.reduce_axis((0, shape[axis]), f"k{axis}") for axis in self.axes}

        def compute_element(*index: Any) -> Any:
            output_indices = iter(i for axis, i in enumerate(index) if not (self.keep_dims and axis in reduce_axes))
            value = term(
                x(*(reduce_axes[axis] if axis in reduce_axes else next(output_indices) for axis in range(len(shape))))
            )
            return reducer(value, axis=list(reduce_axes.values())) if reduce_axes else value

        return te.compute(self._get_output_shape(shape), compute_element, name="reduced")

    def _to_pooling(self, builder: LayerBuilder, x: View) -> tuple[View, View, Window]:
        """Return the IFM, OFM and window of a pooling that performs this reduction."""
        reduced_axes = [axis for axis in self.axes if x.shape[axis] > 1]
        if not reduced_axes:
            x = builder.reshape_view(x, to_feature_map_shape(x.shape))
            return x, builder.allocate_tensor(x.shape, x.dtype), Window()
        outer_axes = [axis for axis in range(reduced_axes[-1]) if axis not in reduced_axes]
        outer, count = math.prod(x.shape[axis] for axis in outer_axes), self._count_reduced_elements(x.shape)
        _, width, depth = inner = to_feature_map_shape(x.shape[reduced_axes[-1] + 1 :])
        height = x.shape[reduced_axes[0]]
        # Preserve the rows of the feature map if possible, so that the planner can stripe it.
        if outer == 1 and width > 1 and is_pool_size_supported(count, 1):
            shape, window = (count, inner[0] * width, depth), (count, 1)
        elif outer == 1 and len(reduced_axes) > 1 and is_pool_size_supported(height, count // height):
            shape, window = (height, count // height, math.prod(inner)), (height, count // height)
        else:
            shape, window = (outer, count, math.prod(inner)), (1, count)
        x = x.transpose([*outer_axes, *reduced_axes, *range(reduced_axes[-1] + 1, len(x.shape))])
        out = builder.allocate_tensor((shape[0] // window[0], shape[1] // window[1], shape[2]), x.dtype)
        return builder.reshape_view(x, shape), out, Window(window)


@dataclass(frozen=True, kw_only=True)
class Sum(Reduction, name="sum"):
    """`(sum(x - input_zero) * multiplier >> shift) + output_zero`"""

    input_zero: int = 0
    output_zero: int = 0
    multiplier: int = 1
    shift: int = 0
    rounding: Rounding = Rounding.DOUBLE
    widens: bool = False  # The result is int32, without a zero point.

    check_input = check_input_dtype

    @classmethod
    def from_quantization(cls, x: Tensor, output: Quantization, axes: tuple[int, ...], keep_dims: bool = False) -> Self:
        """Create the operator with the scale that TFLite derives from the input and output quantization."""
        assert x.quantization
        scale = cls._adjust_scale(
            quantize_scale(x.quantization.scale / output.scale), math.prod(x.shape[a] for a in axes)
        )
        return cls(
            axes=axes,
            keep_dims=keep_dims,
            input_zero=x.quantization.zero_point,
            output_zero=output.zero_point,
            multiplier=scale.multiplier,
            shift=scale.shift,
        )

    @staticmethod
    def _adjust_scale(scale: Scale, count: int) -> Scale:
        return scale

    def infer(self, x: Tensor) -> TensorType:
        check_shifts(self.shift)
        return TensorType(super().infer(x).shape, self._get_result_dtype(x.dtype))

    def _get_result_dtype(self, dtype: str) -> str:
        return "int32" if self.widens else dtype

    def compute(self, x: te.Tensor) -> te.Tensor:
        dtype = self._get_result_dtype(str(x.dtype))
        sums = self._compute_reduction(x, te.sum, lambda value: subtract_zero_point(value, self.input_zero, "int32"))

        def compute_element(*index: Any) -> Any:
            scaled = rescale_expr(sums(*index), self.multiplier, self.shift, self.rounding)
            return clamp_expr(scaled + to_int_expr(self.output_zero), get_dtype_range(dtype), dtype)

        return te.compute(sums.shape, compute_element, name="scaled")

    @define_rule("a sum fits 32 bits", "Reduce one axis at a time.")
    def check_sum_range(self, x: Tensor) -> Iterator[str]:
        count = self._count_reduced_elements(x.shape)
        if count * get_max_magnitude(x.dtype, self.input_zero) > 1 << 31:
            yield f"{count} {x.dtype} elements are summed"

    def lower(self, builder: LayerBuilder, x: View) -> View:
        scale, count = Scale(self.multiplier, self.shift), self._count_reduced_elements(x.shape)
        output_fields = {"scale": scale, "ofm_zero_point": self.output_zero, "rounding": self.rounding}
        ofm_shape = to_feature_map_shape((*self._get_output_shape(x.shape), 1))
        last_axis = max((axis for axis, size in enumerate(x.shape) if size > 1), default=-1)
        x, out, window = self._to_pooling(builder, x)
        out = builder.allocate_tensor(out.shape, self._get_result_dtype(x.dtype))
        lanes = _choose_lane_count(count, x.size // count)
        if last_axis in self.axes and count // lanes <= MAX_EXTENT:
            out = builder.allocate_tensor(ofm_shape, out.dtype)
            if lanes == 1:
                x = builder.reshape_view(x, (*ofm_shape[:2], count))
                return builder.emit_layer(Op.REDUCE_SUM, x, out, ifm_zero_point=self.input_zero, **output_fields)
            x, partial_sums = (
                builder.reshape_view(x, (out.size, lanes, count // lanes)),
                builder.allocate_tensor((out.size, lanes, 1), "int32"),
            )
            builder.emit_layer(Op.REDUCE_SUM, x, partial_sums, ifm_zero_point=self.input_zero)
            return builder.emit_layer(
                Op.REDUCE_SUM, builder.reshape_view(partial_sums, (*ofm_shape[:2], lanes)), out, **output_fields
            )
        if count <= MAX_POOL_AREA and not self.widens:
            return builder.emit_layer(
                Op.AVERAGE_POOL, x, out, window=window, ifm_zero_point=self.input_zero, **output_fields
            )
        ones = make_uniform_weights(np.ones(window.size), x.shape[2], scale)
        lowering = ConvLowering(builder, self.input_zero, self.output_zero, self.rounding)
        x, out = (builder.reshape_view(view, (1, *view.shape)) for view in (x, out))
        return lowering.emit_convolution(x, out, ones, make_window_axes(x.shape, window.size))


@dataclass(frozen=True, kw_only=True)
class Mean(Sum, name="mean"):
    """A sum whose multiplier includes the division."""

    @staticmethod
    def _adjust_scale(scale: Scale, count: int) -> Scale:
        bits = min(count.bit_length() - 1, 32, 62 - scale.shift)
        return Scale((scale.multiplier << bits) // count, scale.shift + bits)


@dataclass(frozen=True, kw_only=True)
class Product(Reduction, name="product"):
    """The product of unquantized values."""

    def compute(self, x: te.Tensor) -> te.Tensor:
        return self._compute_reduction(x, te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype)))


@dataclass(frozen=True, kw_only=True)
class _Extremum(Reduction):
    check_input = check_input_dtype

    @define_rule(f"at most {MAX_POOL_AREA} elements are compared for each result", "Reduce one axis at a time.")
    def check_element_count(self, x: Tensor) -> Iterator[str]:
        if self._count_reduced_elements(x.shape) > MAX_POOL_AREA:
            yield f"{self._count_reduced_elements(x.shape)} elements are compared"

    def _reduce_extremum(self, x: te.Tensor, reducer: Any) -> te.Tensor:
        if str(x.dtype) != "bool":
            return self._compute_reduction(x, reducer)
        # TVM has no minimum or maximum of booleans.
        extremum = self._compute_reduction(x, reducer, lambda value: value.astype("int8"))
        return te.compute(extremum.shape, lambda *index: extremum(*index).astype("bool"), name="result")


@dataclass(frozen=True, kw_only=True)
class ReduceMax(_Extremum, name="reduce_max"):
    def compute(self, x: te.Tensor) -> te.Tensor:
        return self._reduce_extremum(x, te.max)

    def lower(self, builder: LayerBuilder, x: View) -> View:
        x, out, window = self._to_pooling(builder, x)
        return builder.emit_layer(Op.MAX_POOL, x, out, window=window)


@dataclass(frozen=True, kw_only=True)
class ReduceMin(_Extremum, name="reduce_min"):
    def compute(self, x: te.Tensor) -> te.Tensor:
        return self._reduce_extremum(x, te.min)

    def lower(self, builder: LayerBuilder, x: View) -> View:
        """Compute the minimum as a reflected maximum, since the NPU has no minimum pooling."""
        range_sum = sum(get_dtype_range(x.dtype))
        maximum = ReduceMax(axes=self.axes).lower(builder, emit_binary(builder, Op.SUB, range_sum, x))
        return emit_binary(builder, Op.SUB, range_sum, maximum)


def _choose_lane_count(count: int, result_count: int) -> int:
    """Choose the number of partial sums per result. A single sum stalls the NPU at one element per cycle."""
    if count <= MAX_EXTENT and (result_count >= 16 or count * result_count < 4 * LAYER_OVERHEAD_CYCLES):
        return 1
    return max(lanes for lanes in range(1, math.isqrt(count) + 1) if count % lanes == 0)
