"""Converters for TOSA's elementwise operators, type conversions and reductions."""

from typing import Any

import numpy as np

from relay_patterns.ir.fixed_point import get_dtype_range
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.float_windows import FloatArgMax, FloatSum
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.elementwise import bitwise
from relay_patterns.ops.elementwise.arithmetic import Add, Maximum, Minimum, Multiply, Subtract
from relay_patterns.ops.elementwise.int32 import Int32Sum, Int32Table, RoundToInteger
from relay_patterns.ops.elementwise.shifts import ShiftLeft, ShiftRight
from relay_patterns.ops.elementwise.unary import Absolute, Cast, Requantize
from relay_patterns.ops.reductions.argmax import ArgMax, ArgMin
from relay_patterns.ops.reductions.reduction import Product, ReduceMax, ReduceMin
from relay_patterns.ops.tables.table import Table
from tir_passes.hardware.accelerator import Rounding
from tir_passes.ir.layers import Scale
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.chains import primitives
from tvm_npu.frontends.tosa.operation import TosaOp, register_converter

_INTEGER_OPERATORS: dict[str, Operator] = {
    "ABS": Absolute(),
    "ADD": Add(),
    "SUB": Subtract(),
    "MAXIMUM": Maximum(),
    "MINIMUM": Minimum(),
    "INTDIV": FORMULAS["div"],
    "CLZ": bitwise.LeadingZeros(),
    "BITWISE_AND": bitwise.BitwiseAnd(),
    "BITWISE_OR": bitwise.BitwiseOr(),
    "BITWISE_XOR": bitwise.BitwiseXor(),
}
_GENERIC_CODES = ("EQUAL", "GREATER", "GREATER_EQUAL", "LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT", "SELECT")
_FLOAT_CODES = ("CEIL", "COS", "ERF", "EXP", "FLOOR", "LOG", "POW", "RSQRT", "SIN", "TANH")
_REDUCTION_CLASSES: dict[str, Any] = {
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_ANY"), ReduceMax),
    **dict.fromkeys(("REDUCE_MIN", "REDUCE_ALL"), ReduceMin),
    "REDUCE_PRODUCT": Product,
}
_RESCALE_SHIFT_RANGE = range(2, 63)


@register_converter(*_INTEGER_OPERATORS, *_FLOAT_CODES, "SIGMOID")
def convert_elementwise(op: TosaOp) -> Tensor:
    if op.dtype == "float32":
        return op.emit_op(
            FORMULAS["float_logistic" if op.code == "SIGMOID" else f"float_{op.code.lower()}"], *op.inputs
        )
    return op.emit_op(_INTEGER_OPERATORS[op.code], *op.inputs)


@register_converter(*_GENERIC_CODES)
def convert_comparison_or_logical(op: TosaOp) -> Tensor:
    return op.emit_op(FORMULAS[op.code.lower()], *op.inputs)


@register_converter("LOGICAL_XOR")
def convert_logical_xor(op: TosaOp) -> Tensor:
    return op.emit_op(FORMULAS["not_equal"], *op.inputs)


@register_converter("RECIPROCAL")
def convert_reciprocal(op: TosaOp) -> Tensor:
    return op.emit_op(FORMULAS["div"], make_constant(np.float32(1)), *op.inputs)


@register_converter("BITWISE_NOT")
def convert_bitwise_not(op: TosaOp) -> Tensor:
    return op.emit_op(Subtract(), make_constant(np.array(-1, op.dtype)), *op.inputs)


@register_converter("NEGATE")
def convert_negate(op: TosaOp) -> Tensor:
    if op.dtype == "float32":
        return op.emit_op(FORMULAS["float_neg"], op.inputs[0])
    return op.emit_op(Subtract(zero=op.get_scalar_input(2)), op.graph.emit_reshape(op.inputs[1], ()), op.inputs[0])


@register_converter("MUL")
def convert_mul(op: TosaOp) -> Tensor:
    a, b, _ = op.inputs
    if op.dtype == "float32":
        return op.emit_op(FORMULAS["float_mul"], a, b)
    if shift := op.get_scalar_input(2):
        return op.emit_op(Multiply(scale=Scale(1, range(64)[shift]), rounding=Rounding.NATURAL), a, b)
    return primitives.emit_multiply(op.graph, a, b, op.dtype)


@register_converter("LOGICAL_LEFT_SHIFT")
def convert_left_shift(op: TosaOp) -> Tensor:
    x, bits = op.inputs
    if (amount := _get_scalar_shift(x, bits)) is not None:
        low, high = op.graph.get_bounds(x)
        if primitives.fits_dtype((low << amount, high << amount), x.dtype):
            return op.emit_op(Requantize(scale=Scale(1 << amount), dtype=x.dtype), x)
    return op.emit_op(ShiftLeft(), x, bits)


@register_converter("ARITHMETIC_RIGHT_SHIFT")
def convert_arithmetic_right_shift(op: TosaOp) -> Tensor:
    x, bits = op.inputs
    if (amount := _get_scalar_shift(x, bits)) is not None and op.attributes["round"]:
        return op.emit_op(Requantize(scale=Scale(1, amount), dtype=x.dtype), x)
    return op.emit_op(ShiftRight(op.attributes["round"]), x, bits)


@register_converter("LOGICAL_RIGHT_SHIFT")
def convert_logical_right_shift(op: TosaOp) -> Tensor:
    return op.emit_op(bitwise.LogicalShiftRight(np.iinfo(op.dtype).bits), *op.inputs)


def _get_scalar_shift(x: Tensor, bits: Tensor) -> int | None:
    is_valid_scalar = bits.data is not None and bits.size == 1 and 0 <= bits.data.item() < 31
    return int(np.asarray(bits.data).item()) if is_valid_scalar and len(bits.shape) <= len(x.shape) else None


@register_converter("CLAMP")
def convert_clamp(op: TosaOp) -> Tensor:
    """Convert CLAMP. Its limits are quantized values, so no zero point applies."""
    low, high = (np.frombuffer(bytes(op.attributes[name]), op.dtype, 1)[0] for name in ("min_val", "max_val"))
    if op.dtype == "float32":
        return op.emit_op(FORMULAS["float_clip"], op.inputs[0], make_constant(low), make_constant(high))
    return primitives.emit_clamp(op.graph, op.inputs[0], low, high)


@register_converter("TABLE")
def convert_table(op: TosaOp) -> Tensor:
    return op.emit_op(Table() if op.inputs[0].dtype == "int8" else Int32Table(), *op.inputs)


@register_converter("CAST")
def convert_cast(op: TosaOp) -> Tensor:
    x = _apply_input_signedness(op)
    if x.dtype == "float32" and op.dtype != "float32":
        return op.emit_op(RoundToInteger(op.dtype, get_dtype_range(op.dtype)), x)
    return primitives.emit_cast(op.graph, x, op.dtype)


@register_converter("RESCALE")
def convert_rescale(op: TosaOp) -> Tensor:
    op.require_integers()
    multiplier, shift = op.get_constant_input(1), op.get_constant_input(2)
    if multiplier.min() < 0 or shift.min() not in _RESCALE_SHIFT_RANGE or shift.max() not in _RESCALE_SHIFT_RANGE:
        raise Refusal(
            f"A multiplier is negative, or a shift is outside {_RESCALE_SHIFT_RANGE[0]} to "
            f"{_RESCALE_SHIFT_RANGE[-1]}. Calibrate the model again."
        )
    result = primitives.emit_rescale(op.graph, _apply_input_signedness(op), multiplier, shift, **get_rescale_fields(op))
    return primitives.emit_cast(op.graph, result, op.dtype)


def get_rescale_fields(op: TosaOp) -> dict[str, Any]:
    """Return the dtype, zero points and rounding of a RESCALE. INEXACT_ROUND permits single rounding."""
    input_dtype, dtype = (
        f"u{signed_dtype}" if op.attributes[f"{side}_unsigned"] else signed_dtype
        for side, signed_dtype in (("input", op.inputs[0].dtype), ("output", op.dtype))
    )
    return {
        "dtype": dtype,
        "input_zero": op.get_constant_input(3).astype(input_dtype).item(),
        "zero": op.get_constant_input(4).astype(dtype).item(),
        "rounding": Rounding.DOUBLE if op.attributes["rounding_mode"] == "DOUBLE_ROUND" else Rounding.NATURAL,
    }


def _apply_input_signedness(op: TosaOp) -> Tensor:
    x = op.inputs[0]
    return primitives.emit_cast(op.graph, x, f"u{x.dtype}") if op.attributes.get("input_unsigned") else x


@register_converter("ARGMAX", "ARGMIN")
def convert_arg_min_max(op: TosaOp) -> Tensor:
    [x] = op.inputs
    if x.dtype == "float32":
        scores = x if op.code == "ARGMAX" else op.emit_op(FORMULAS["float_neg"], x)
        return op.emit_op(FloatArgMax(op.attributes["axis"], op.dtype), scores)
    return op.emit_op((ArgMax if op.code == "ARGMAX" else ArgMin)(op.attributes["axis"], op.dtype), *op.inputs)


@register_converter("REDUCE_SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL", "REDUCE_PRODUCT")
def convert_reduction(op: TosaOp) -> Tensor:
    [x], sum_class = op.inputs, FloatSum if op.dtype == "float32" else Int32Sum
    operator = _REDUCTION_CLASSES.get(op.code, sum_class)(axes=(op.attributes["axis"],), keep_dims=True)
    if op.dtype == "bool":
        return op.emit_op(Cast("bool"), op.emit_op(operator, op.emit_op(Cast("int8"), x)))
    return op.emit_op(operator, x)
