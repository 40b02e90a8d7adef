"""Arithmetic on one tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from tvm import te

from relay_patterns.emit import alu
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.ir.fixed_point import enumerate_dtype_values, get_dtype_range, quantize_scale
from relay_patterns.ir.operator import Operator, define_rule
from relay_patterns.ir.tensor import BYTE_TYPES, NARROW_TYPES, NPU_TYPES, Quantization, Tensor, TensorType
from relay_patterns.ops.elementwise.arithmetic import ScaledPointwise
from relay_patterns.ops.elementwise.pointwise import ArithmeticOps, Pointwise, make_dtype_rule
from relay_patterns.ops.tables.table import emit_lut
from tir_passes.hardware.accelerator import Op, Rounding
from tir_passes.ir.layers import Scale
from tir_passes.ir.views import Array, View


@dataclass(frozen=True)
class _ScaledUnary(ScaledPointwise):
    input_zero: int = 0

    @classmethod
    def from_quantization(
        cls, x: Quantization, result: Quantization, dtype: str, clamp: tuple[int, int] | None = None
    ) -> Self:
        """Create the operator with TFLite's arithmetic for a result of `dtype`."""
        scale = quantize_scale(x.scale / result.scale)
        return cls(result.zero_point, scale, clamp=clamp, dtype=dtype, input_zero=x.zero_point)


@dataclass(frozen=True)
class Requantize(_ScaledUnary, name="requantize"):
    """Converts to another scale, zero point or type. With a clamp, it also implements the ReLU variants."""

    def apply_formula(self, ops: ArithmeticOps, x: Any) -> Any:
        return self.apply_output_scale(ops, x - self.input_zero)

    def lower(self, builder: LayerBuilder, x: View) -> View:
        dtype = self.get_result_dtype(x.dtype)
        if (dtype, self.zero, self.scale.multiplier) != (x.dtype, self.input_zero, 1 << self.scale.shift):
            return self.emit_output_stage(builder, x, dtype, self.input_zero)
        return (
            x
            if self.get_result_range(dtype) == get_dtype_range(dtype)
            else alu.emit_unary(builder, Op.MAX_POOL, x, clamp=self.clamp)
        )


@dataclass(frozen=True)
class Absolute(_ScaledUnary, name="absolute"):
    """The absolute value relative to the input's zero point."""

    check_dtypes = make_dtype_rule(NARROW_TYPES)

    def apply_formula(self, ops: ArithmeticOps, x: Any) -> Any:
        return self.apply_output_scale(ops, ops.maximum(x - self.input_zero, self.input_zero - x))

    def lower(self, builder: LayerBuilder, x: View) -> View:
        return alu.emit_unary(
            builder,
            Op.ABS,
            x,
            self.get_result_dtype(x.dtype),
            ifm_zero_point=self.input_zero,
            **self.get_output_stage_fields(),
        )


class Rectifier(Pointwise):
    """A ReLU, scaled by `above`, plus a function of the negative inputs. Subclasses declare the fields."""

    input_zero: int
    zero: int
    above: Scale

    check_dtypes = make_dtype_rule(NARROW_TYPES)

    def _select_by_sign(self, ops: ArithmeticOps, centered: Any, negative_result: Any) -> Any:
        return ops.where(centered < 0, negative_result, ops.scale(centered, *self.above, Rounding.DOUBLE)) + self.zero

    def _make_positive_op(self, dtype: str) -> Requantize:
        return Requantize(
            self.zero, self.above, clamp=(self.zero, get_dtype_range(dtype)[1]), input_zero=self.input_zero
        )

    def _combine_parts(self, builder: LayerBuilder, op: Op, above: View, below: View, below_zero_point: int) -> View:
        zero_points = self.zero, below_zero_point
        return alu.emit_binary(builder, op, above, below, zero_points=zero_points, ofm_zero_point=self.zero)


@dataclass(frozen=True)
class LeakyRelu(Rectifier, name="leaky_relu"):
    """Scales values at or above the zero point by `above`, and others by `below`, which may be negative."""

    input_zero: int
    zero: int
    above: Scale
    below: Scale

    @classmethod
    def from_quantization(cls, x: Quantization, result: Quantization, alpha: float) -> Self:
        above, below = quantize_scale(x.scale / result.scale), quantize_scale(x.scale * alpha / result.scale)
        return cls(x.zero_point, result.zero_point, above, below)

    @property
    def _abs_below(self) -> Scale:
        return Scale(abs(self.below.multiplier), self.below.shift)

    def apply_formula(self, ops: ArithmeticOps, x: Any) -> Any:
        x = x - self.input_zero
        below = ops.scale(x, *self._abs_below, Rounding.DOUBLE) * (-1 if self.below.multiplier < 0 else 1)
        return self._select_by_sign(ops, x, below)

    def lower(self, builder: LayerBuilder, x: View) -> View:
        if x.dtype in BYTE_TYPES:
            return emit_lut(builder, x, self.evaluate_numpy(enumerate_dtype_values(x.dtype)))
        has_negative_slope = self.below.multiplier < 0
        if self.above.multiplier == 1 << self.above.shift and not has_negative_slope:
            return alu.emit_unary(
                builder, Op.LRELU, x, ifm_zero_point=self.input_zero, ofm_zero_point=self.zero, scale=self.below
            )
        # A negative slope mirrors the zero point, to saturate at the same input.
        below_zero_point = -1 - self.zero if has_negative_slope else self.zero
        above = self._make_positive_op(x.dtype).lower(builder, x)
        below = alu.emit_rescale(
            builder,
            x,
            self._abs_below,
            zero_point=self.input_zero,
            ofm_zero_point=below_zero_point,
            clamp=(get_dtype_range(x.dtype)[0], below_zero_point),
        )
        return self._combine_parts(builder, Op.SUB if has_negative_slope else Op.ADD, above, below, below_zero_point)


@dataclass(frozen=True)
class Cast(Operator, name="cast"):
    """Casts stored values to another integer type. As in C, narrowing discards the high bits."""

    dtype: str

    is_pointwise = True

    def infer(self, x: Tensor) -> TensorType:
        return TensorType(x.shape, self.dtype)

    def evaluate_numpy(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def compute(self, x: te.Tensor) -> te.Tensor:
        return te.compute(x.shape, lambda *i: x(*i) != 0 if self.dtype == "bool" else x(*i).astype(self.dtype))

    @define_rule("a cast gives int8, uint8, int16 or int32, from those or int64", "Keep the tensors within 32 bits.")
    def check_dtypes(self, x: Tensor) -> Iterator[str]:
        if x.dtype not in (*NPU_TYPES, "int64") or self.dtype not in NPU_TYPES:
            yield f"the cast is from {x.dtype} to {self.dtype}"

    def lower(self, builder: LayerBuilder, x: View) -> View:
        itemsize = np.dtype(self.dtype).itemsize
        if itemsize > x.itemsize:
            return alu.emit_widening_cast(builder, x, self.dtype)
        if itemsize == x.itemsize:
            return x.reinterpret(self.dtype)
        words = builder.reshape_view(x, (*x.shape, 1)).reinterpret(self.dtype)
        return words[(slice(None),) * len(x.shape) + (0,)]
