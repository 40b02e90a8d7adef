"""Arithmetic on two tensors."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, ClassVar, Self

import numpy as np

from relay_patterns.emit import alu
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.ir.fixed_point import enumerate_dtype_values, get_dtype_range, quantize_scale
from relay_patterns.ir.operator import define_rule
from relay_patterns.ir.tensor import BYTE_TYPES, NARROW_TYPES, NPU_TYPES, Quantization, Tensor
from relay_patterns.ops.elementwise.pointwise import ArithmeticOps, Pointwise, make_dtype_rule
from relay_patterns.ops.elementwise.simplified_add import SimplifiedScaling, find_simplified_scaling
from tir_passes.hardware.accelerator import MAX_OPERAND_SCALE, Op, Rounding
from tir_passes.ir.layers import OperandScales, Scale
from tir_passes.ir.views import View

_HALF_SCALE = quantize_scale(0.5)
_LEFT_SHIFTS = {"int8": 20, "uint8": 20, "int16": 15}  # TFLite's ADD and SUB use these, and so does the hardware.


@define_rule("both operands have one type", "Convert one operand to the other's type.")
def _check_same_dtype(op: Pointwise, a: Tensor, b: Tensor) -> Iterator[str]:
    if a.dtype != b.dtype:
        yield f"the operands are {a.dtype} and {b.dtype}"


@dataclass(frozen=True)
class ScaledPointwise(Pointwise):
    """A pointwise operator whose result is multiplied by `scale`, offset by `zero` and clamped to `clamp`."""

    zero: int = 0
    scale: Scale = Scale()
    rounding: Rounding = Rounding.DOUBLE
    clamp: tuple[int, int] | None = None
    dtype: str | None = None  # None means the type of the first argument.

    check_dtypes = make_dtype_rule(NPU_TYPES)

    def get_result_dtype(self, dtype: str) -> str:
        return self.dtype or dtype

    def get_result_range(self, dtype: str) -> tuple[int, int]:
        return self.clamp or get_dtype_range(dtype)

    def apply_output_scale(self, ops: ArithmeticOps, value: Any) -> Any:
        return (value if self.scale == Scale() else ops.scale(value, *self.scale, self.rounding)) + self.zero

    def emit_output_stage(self, builder: LayerBuilder, x: View, dtype: str, zero_point: int = 0) -> View:
        """Emit `apply_output_scale(x - zero_point)` as a separate kernel."""
        if dtype == "int32":
            result = alu.emit_rescale(builder, x, self.scale, dtype, zero_point, rounding=self.rounding)
            return alu.emit_binary(builder, Op.ADD, result, self.zero) if self.zero else result
        return alu.emit_rescale(builder, x, dtype=dtype, zero_point=zero_point, **self.get_output_stage_fields())

    def get_output_stage_fields(self) -> dict[str, Any]:
        return {"scale": self.scale, "rounding": self.rounding, "ofm_zero_point": self.zero, "clamp": self.clamp}

    @define_rule("an int32 result has no clamp", "Quantize the operator to int8 or int16, or drop its activation.")
    def check_clamp(self, *args: Tensor) -> Iterator[str]:
        if self.get_result_dtype(args[0].dtype) == "int32" and self.get_result_range("int32") != get_dtype_range(
            "int32"
        ):
            yield f"the int32 result is clamped to {list(self.get_result_range('int32'))}"


@dataclass(frozen=True)
class _Binary(ScaledPointwise):
    a_zero: int = 0
    b_zero: int = 0

    check_same_dtype = _check_same_dtype

    def _fits_one_kernel(self, dtype: str) -> bool:
        """Return whether one kernel suffices: int32 tensors have no zero point, int32 operands no multiplier."""
        has_scaled_int32_operands = dtype == "int32" and (self.a_zero or self.b_zero or self.scale != Scale())
        return not has_scaled_int32_operands and not (self.get_result_dtype(dtype) == "int32" and self.zero)

    def _emit_kernel(self, builder: LayerBuilder, op: Op, a: View, b: View, **fields: Any) -> View:
        zero_points = self.a_zero, self.b_zero
        return alu.emit_binary(
            builder, op, a, b, self.get_result_dtype(a.dtype), zero_points, **self.get_output_stage_fields() | fields
        )


@dataclass(frozen=True)
class _AlignedBinary(_Binary):
    """Each operand is centered, shifted left and rescaled with double rounding to a common scale."""

    left_shift: int = 0
    a_scale: Scale = Scale()
    b_scale: Scale = Scale()

    @classmethod
    def _derive_alignment(cls, a: Quantization, b: Quantization, left_shift: int) -> tuple[Self, float]:
        """Return an operator with the operand attributes set, and the scale of the aligned operands."""
        common_scale = 2 * max(a.scale, b.scale)
        a_scale, b_scale = quantize_scale(a.scale / common_scale), quantize_scale(b.scale / common_scale)
        aligned = cls(a_zero=a.zero_point, b_zero=b.zero_point, left_shift=left_shift, a_scale=a_scale, b_scale=b_scale)
        return aligned, common_scale / (1 << left_shift)

    def _align_operands(self, ops: ArithmeticOps, a: Any, b: Any) -> tuple[Any, Any]:
        def align_operand(x: Any, zero_point: int, scale: Scale) -> Any:
            shifted = (x - zero_point) * (1 << self.left_shift)
            return shifted if scale == Scale() else ops.scale(shifted, *scale, Rounding.DOUBLE)

        return align_operand(a, self.a_zero, self.a_scale), align_operand(b, self.b_zero, self.b_scale)

    def _lower_aligned(self, builder: LayerBuilder, op: Op, a: View, b: View) -> View:
        """Emit the int32 sum or difference of the aligned operands. This supports any attributes."""

        def align_operand(x: View, zero_point: int, scale: Scale) -> View:
            if self.left_shift <= scale.shift <= 31:  # This rounds once, so the shifts can be merged.
                return alu.emit_rescale(
                    builder, x, Scale(scale.multiplier, scale.shift - self.left_shift), "int32", zero_point
                )
            return alu.emit_rescale(
                builder, alu.emit_rescale(builder, x, Scale(1 << self.left_shift), "int32", zero_point), scale
            )

        return alu.emit_binary(
            builder, op, align_operand(a, self.a_zero, self.a_scale), align_operand(b, self.b_zero, self.b_scale)
        )


@dataclass(frozen=True)
class _AddSub(_AlignedBinary):
    npu_op: ClassVar[Op]

    @classmethod
    def from_quantization(
        cls, a: Quantization, b: Quantization, result: Quantization, dtype: str, clamp: tuple[int, int] | None = None
    ) -> Self:
        """Create the operator with TFLite's arithmetic for operands of `dtype`."""
        aligned, aligned_scale = cls._derive_alignment(a, b, _LEFT_SHIFTS[dtype])
        return replace(aligned, zero=result.zero_point, scale=quantize_scale(aligned_scale / result.scale), clamp=clamp)

    def apply_formula(self, ops: ArithmeticOps, a: Any, b: Any) -> Any:
        a, b = self._align_operands(ops, a, b)
        return self.apply_output_scale(ops, a + b if self.npu_op == Op.ADD else a - b)

    def lower(self, builder: LayerBuilder, a: View, b: View) -> View:
        if self._fits_one_kernel(a.dtype) and (fields := self._select_kernel_fields(a.dtype)):
            return self._emit_kernel(builder, self.npu_op, a, b, **fields)
        return self.emit_output_stage(
            builder, self._lower_aligned(builder, self.npu_op, a, b), self.get_result_dtype(a.dtype)
        )

    def _select_kernel_fields(self, dtype: str) -> dict[str, Any] | None:
        """Return the `Layer` fields of the fastest exact operand scaling in one kernel, or None."""
        scales = self.a_scale, self.b_scale
        (a, a_remainder), (b, b_remainder) = (
            divmod(scale.multiplier << self.left_shift, 1 << scale.shift) for scale in scales
        )
        max_multiplier = {"int32": 1, "int16": 1 << 14}.get(dtype, MAX_OPERAND_SCALE)
        if not (a_remainder or b_remainder) and max(a, b) <= max_multiplier and min(a, b):
            return {"operand_scales": OperandScales(Scale(a), b)}
        is_8_bit = dtype in BYTE_TYPES and self.get_result_dtype(dtype) in BYTE_TYPES
        if is_8_bit and (simplified := _find_simplified_scaling(self, dtype)):
            return simplified._asdict()
        if self.left_shift == _LEFT_SHIFTS.get(dtype) and _HALF_SCALE in scales:
            rescaled = 1 if self.b_scale == _HALF_SCALE else 2
            multiplier, shift = scales[rescaled - 1]
            if shift >= 31:
                return {"operand_scales": OperandScales(Scale(multiplier, shift - self.left_shift), 0, rescaled)}
        return None


@functools.lru_cache(maxsize=64)  # Unrolled recurrent networks repeat the same operators.
def _find_simplified_scaling(op: _AddSub, dtype: str) -> SimplifiedScaling | None:
    a_factor, b_factor, factor = (Fraction(s.multiplier, 1 << s.shift) for s in (op.a_scale, op.b_scale, op.scale))
    values, output_gain = enumerate_dtype_values(dtype), factor * (1 << op.left_shift)
    a, b = (values.astype(np.int64) - zero_point for zero_point in (op.a_zero, op.b_zero))
    low, high = op.get_result_range(op.get_result_dtype(dtype))
    return find_simplified_scaling(
        (a, b if op.npu_op == Op.ADD else -b),
        (a_factor * output_gain, b_factor * output_gain),
        op.evaluate_numpy(values[:, None], values).astype(np.int64) - op.zero,
        (low - op.zero, high - op.zero),
    )


@dataclass(frozen=True)
class Add(_AddSub, name="add"):
    """The sum of two tensors."""

    npu_op = Op.ADD


@dataclass(frozen=True)
class Subtract(_AddSub, name="subtract"):
    """The first tensor minus the second."""

    npu_op = Op.SUB


@dataclass(frozen=True)
class SquaredDifference(_AlignedBinary, name="squared_difference"):
    """The square of the difference of two tensors."""

    @classmethod
    def from_quantization(cls, a: Quantization, b: Quantization, result: Quantization, dtype: str) -> Self:
        aligned, aligned_scale = cls._derive_alignment(a, b, 7 if dtype in BYTE_TYPES else 0)
        return replace(
            aligned, zero=result.zero_point, scale=quantize_scale(aligned_scale * aligned_scale / result.scale)
        )

    def apply_formula(self, ops: ArithmeticOps, a: Any, b: Any) -> Any:
        a, b = self._align_operands(ops, a, b)
        difference = ops.clamp_value(a - b, get_dtype_range("int32"))
        return self.apply_output_scale(
            ops, ops.clamp_value(ops.let(difference, lambda d: d * d), get_dtype_range("int32"))
        )

    def lower(self, builder: LayerBuilder, a: View, b: View) -> View:
        difference = self._lower_aligned(builder, Op.SUB, a, b)
        return self.emit_output_stage(
            builder, alu.emit_binary(builder, Op.MUL, difference, difference), self.get_result_dtype(a.dtype)
        )


@dataclass(frozen=True)
class Multiply(_Binary, name="multiply"):
    """The product of two tensors."""

    @classmethod
    def from_quantization(
        cls, a: Quantization, b: Quantization, result: Quantization, dtype: str, clamp: tuple[int, int] | None = None
    ) -> Self:
        """Create the operator with TFLite's arithmetic for a result of `dtype`."""
        scale = quantize_scale(a.scale * b.scale / result.scale)
        return cls(result.zero_point, scale, clamp=clamp, dtype=dtype, a_zero=a.zero_point, b_zero=b.zero_point)

    def apply_formula(self, ops: ArithmeticOps, a: Any, b: Any) -> Any:
        return self.apply_output_scale(ops, (a - self.a_zero) * (b - self.b_zero))

    @define_rule(
        "an int32 product is only shifted, and int32 tensors have no zero point", "Quantize it to int8 or int16."
    )
    def check_int32_product(self, a: Tensor, b: Tensor) -> Iterator[str]:
        if a.dtype == "int32" and self.scale.multiplier != 1:
            yield f"the int32 product has the multiplier {self.scale.multiplier}"
        elif not replace(self, scale=Scale())._fits_one_kernel(a.dtype):
            yield f"the zero points are {self.a_zero}, {self.b_zero} and {self.zero}"

    def lower(self, builder: LayerBuilder, a: View, b: View) -> View:
        return self._emit_kernel(builder, Op.MUL, a, b)


@dataclass(frozen=True)
class Minimum(Pointwise, name="minimum"):
    """The minimum of two stored values."""

    check_dtypes = make_dtype_rule(NARROW_TYPES)
    check_same_dtype = _check_same_dtype

    def apply_formula(self, ops: ArithmeticOps, a: Any, b: Any) -> Any:
        return ops.minimum(a, b)

    def lower(self, builder: LayerBuilder, a: View, b: View) -> View:
        return alu.emit_binary(builder, Op.MIN, a, b)


@dataclass(frozen=True)
class Maximum(Pointwise, name="maximum"):
    """The maximum of two stored values."""

    check_dtypes = make_dtype_rule(NARROW_TYPES)
    check_same_dtype = _check_same_dtype

    def apply_formula(self, ops: ArithmeticOps, a: Any, b: Any) -> Any:
        return ops.maximum(a, b)

    def lower(self, builder: LayerBuilder, a: View, b: View) -> View:
        return alu.emit_binary(builder, Op.MAX, a, b)
