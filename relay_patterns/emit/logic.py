"""Comparisons, logical operators, selection and division.

A boolean is a byte of 0 or 1. The NPU's comparisons give masks, which are 0 or -1.
"""

from relay_patterns.emit.alu import emit_binary, emit_widening_cast
from relay_patterns.emit.builder import LayerBuilder
from tir_passes.hardware.accelerator import Op
from tir_passes.ir.views import View

_ARITHMETIC_EQUIVALENTS = {Op.AND: Op.MIN, Op.OR: Op.MAX, Op.XOR: Op.SUB}


def emit_negated_comparison(op: Op, builder: LayerBuilder, a: View, b: View) -> View:
    """Emit the boolean `not (a op b)`, which is the mask plus 1."""
    return emit_binary(builder, op, _to_integers(a), _to_integers(b), "int8", ofm_zero_point=1).reinterpret("bool")


def emit_logical(op: Op, builder: LayerBuilder, a: View, b: View | int = 1) -> View:
    """Emit AND or OR, or XOR with 1. An NPU without bitwise operations computes them arithmetically."""
    operands: list[View | int] = [_to_integers(x) if isinstance(x, View) else x for x in (a, b)]
    if op not in builder.architecture.limits.operations:
        op, operands = _ARITHMETIC_EQUIVALENTS[op], operands[::-1]
    return emit_binary(builder, op, operands[0], operands[1]).reinterpret("bool")


def emit_select(builder: LayerBuilder, condition: View, a: View, b: View) -> View:
    dtype = f"int{8 * a.itemsize}"
    if Op.AND_NOT not in builder.architecture.limits.operations:
        return _emit_weighted_sum(builder, condition, a.reinterpret(dtype), b.reinterpret(dtype)).reinterpret(a.dtype)
    mask = emit_binary(builder, Op.SUB, 0, _to_integers(condition), dtype)
    if_false = emit_binary(builder, Op.AND_NOT, b.reinterpret(dtype), mask)
    if_true = emit_binary(builder, Op.AND, a.reinterpret(dtype), mask)
    return emit_binary(builder, Op.OR, if_true, if_false).reinterpret(a.dtype)


def _emit_weighted_sum(builder: LayerBuilder, condition: View, a: View, b: View) -> View:
    """Emit `a * condition + b * (1 - condition)`, which selects without bitwise operations."""
    a_weights = emit_widening_cast(builder, _to_integers(condition), a.dtype)
    b_weights = emit_binary(builder, Op.SUB, 1, a_weights)
    products = emit_binary(builder, Op.MUL, a, a_weights), emit_binary(builder, Op.MUL, b, b_weights)
    return emit_binary(builder, Op.ADD, *products)


def emit_division(builder: LayerBuilder, a: View, b: View) -> View:
    """Emit an int32 division that rounds towards zero. A divisor of 0, which DIV does not define, gives 0."""
    if b.buffer.data is not None and b.to_array().all():
        return emit_binary(builder, Op.DIV, a, b)
    is_zero = emit_binary(builder, Op.EQ, b, 0)
    quotient = emit_binary(builder, Op.DIV, a, emit_binary(builder, Op.SUB, b, is_zero))
    return emit_binary(builder, Op.AND_NOT, quotient, is_zero)


def _to_integers(x: View) -> View:
    return x.reinterpret("int8") if x.dtype == "bool" else x
