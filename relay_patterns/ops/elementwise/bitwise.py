"""Bitwise operators, and arithmetic that depends on the bit width of a type."""

from dataclasses import dataclass
from typing import Any, ClassVar

from relay_patterns.emit import alu
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.ir.operator import require_operation
from relay_patterns.ir.tensor import NPU_TYPES
from relay_patterns.ops.elementwise.pointwise import ArithmeticOps, Pointwise, make_dtype_rule
from relay_patterns.ops.logic_lowering import make_operand_rule
from tir_passes.hardware.accelerator import Op
from tir_passes.ir.views import View


@dataclass(frozen=True)
class LogicalShiftRight(Pointwise, name="logical_shift_right"):
    """Shifts zeros into a value of `width` bits."""

    width: int

    wraps = True
    check_operation = require_operation(Op.LSR)
    check_dtypes = make_operand_rule(Op.LSR, ("int32",))

    def apply_formula(self, ops: ArithmeticOps, x: Any, bits: Any) -> Any:
        return (x & ops.constant((1 << self.width) - 1)) >> ops.clamp_value(bits, (0, 31))

    def lower(self, builder: LayerBuilder, x: View, bits: View) -> View:
        if self.width < 32:
            x = alu.emit_binary(builder, Op.AND, x, (1 << self.width) - 1)
        bits = alu.emit_binary(builder, Op.MIN, alu.emit_binary(builder, Op.MAX, bits, 0), 31)
        return alu.emit_binary(builder, Op.LSR, x, bits)


@dataclass(frozen=True)
class WrappingMultiply(Pointwise, name="wrapping_multiply"):
    """The low bits of a product."""

    wraps = True

    def apply_formula(self, ops: ArithmeticOps, a: Any, b: Any) -> Any:
        return a * b


@dataclass(frozen=True)
class LeadingZeros(Pointwise, name="leading_zeros"):
    """The number of leading zero bits of the value as an int32."""

    check_dtypes = make_dtype_rule(NPU_TYPES)

    def get_result_dtype(self, dtype: str) -> str:
        return "int32"

    def apply_formula(self, ops: ArithmeticOps, x: Any) -> Any:
        bit_length = sum(ops.minimum(x >> ops.constant(bit), ops.constant(1)) for bit in range(31))
        return ops.where(x < 0, ops.constant(0), 32 - bit_length)

    def lower(self, builder: LayerBuilder, x: View) -> View:
        return alu.emit_unary(builder, Op.CLZ, alu.emit_widening_cast(builder, x, "int32"))


@dataclass(frozen=True)
class _Bitwise(Pointwise):
    operation: ClassVar[Op]

    check_operation = require_operation(Op.AND)
    check_dtypes = make_operand_rule(Op.AND, NPU_TYPES)

    def lower(self, builder: LayerBuilder, a: View, b: View) -> View:
        return _emit_in_common_type(builder, self.operation, a, b)


@dataclass(frozen=True)
class BitwiseAnd(_Bitwise, name="bitwise_and"):
    operation = Op.AND

    def apply_formula(self, ops: ArithmeticOps, a: Any, b: Any) -> Any:
        return a & b


@dataclass(frozen=True)
class BitwiseOr(_Bitwise, name="bitwise_or"):
    operation = Op.OR

    def apply_formula(self, ops: ArithmeticOps, a: Any, b: Any) -> Any:
        return a | b


@dataclass(frozen=True)
class BitwiseXor(_Bitwise, name="bitwise_xor"):
    operation = Op.XOR

    def apply_formula(self, ops: ArithmeticOps, a: Any, b: Any) -> Any:
        return a ^ b


def _emit_in_common_type(builder: LayerBuilder, op: Op, a: View, b: View) -> View:
    """Emit `a op b`, saturated to the type of `a`."""
    first, second = (x if a.dtype == b.dtype else alu.emit_widening_cast(builder, x, "int32") for x in (a, b))
    return alu.emit_binary(builder, op, first, second, a.dtype)
