"""Shifts of one tensor by another. Shift amounts are clamped to [0, 31]."""

from dataclasses import dataclass
from typing import Any

from relay_patterns.emit import alu
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.ir.tensor import NPU_TYPES
from relay_patterns.ops.elementwise.pointwise import ArithmeticOps, Pointwise, make_dtype_rule
from relay_patterns.ops.elementwise.unary import Cast
from tir_passes.hardware.accelerator import Op, Rounding
from tir_passes.ir.layers import Scale
from tir_passes.ir.views import View

_SHIFT_RANGE = 0, 31


@dataclass(frozen=True)
class ShiftLeft(Pointwise, name="shift_left"):
    """A left shift that discards overflowing bits."""

    wraps = True
    check_dtypes = make_dtype_rule(NPU_TYPES)

    def apply_formula(self, ops: ArithmeticOps, x: Any, bits: Any) -> Any:
        return x << ops.clamp_value(bits, _SHIFT_RANGE)

    def lower(self, builder: LayerBuilder, x: View, bits: View) -> View:
        # SHL overflow is undocumented, so the overflowing bits are subtracted first, in two halves.
        x_int32, bits = alu.emit_widening_cast(builder, x, "int32"), _clamp_shift_amounts(builder, bits)
        high_bits = alu.emit_shift_right(builder, x_int32, _subtract_from(builder, 32, bits))
        half_overflow = alu.emit_binary(builder, Op.SHL, high_bits, _subtract_from(builder, 31, bits))
        low_bits = alu.emit_binary(
            builder, Op.SUB, alu.emit_binary(builder, Op.SUB, x_int32, half_overflow), half_overflow
        )
        return Cast(x.dtype).lower(builder, alu.emit_binary(builder, Op.SHL, low_bits, bits))


@dataclass(frozen=True)
class ShiftRight(Pointwise, name="shift_right"):
    """An arithmetic right shift that rounds down, or half up if `rounds` is set."""

    rounds: bool = False

    check_dtypes = make_dtype_rule(NPU_TYPES)

    def apply_formula(self, ops: ArithmeticOps, x: Any, bits: Any) -> Any:
        bits = ops.clamp_value(bits, _SHIFT_RANGE)
        return ops.scale(x, 1, bits, Rounding.NATURAL) if self.rounds else x >> bits

    def lower(self, builder: LayerBuilder, x: View, bits: View) -> View:
        x_int32, bits = alu.emit_widening_cast(builder, x, "int32"), _clamp_shift_amounts(builder, bits)
        if not self.rounds and builder.architecture.limits.can_round_down:
            return alu.emit_binary(builder, Op.SHR, x_int32, bits, x.dtype, rounding=Rounding.FLOOR)
        if not self.rounds:  # Cancel the rounding offset that SHR adds.
            x_int32 = alu.emit_binary(
                builder, Op.ADD, x_int32, alu.emit_shift_right(builder, -(1 << 30), _subtract_from(builder, 31, bits))
            )
        return alu.emit_shift_right(builder, x_int32, bits, x.dtype)


def _clamp_shift_amounts(builder: LayerBuilder, bits: View) -> View:
    if bits.buffer.data is None:
        return alu.emit_widening_cast(
            builder, alu.emit_rescale(builder, bits, Scale(), "int8", clamp=_SHIFT_RANGE), "int32"
        )
    return builder.make_constant(bits.to_array().clip(*_SHIFT_RANGE).astype("int32"))


def _subtract_from(builder: LayerBuilder, total: int, bits: View) -> View:
    return (
        alu.emit_binary(builder, Op.SUB, total, bits)
        if bits.buffer.data is None
        else builder.make_constant(total - bits.to_array())
    )
