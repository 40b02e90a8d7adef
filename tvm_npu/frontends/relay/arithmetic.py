"""Converters for Relay's non-QNN arithmetic and reductions, on integers and floats."""

import math
from typing import Any

import numpy as np

from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import NARROW_TYPES, Tensor
from relay_patterns.ops.cpu.float_windows import FloatArgMax, FloatSum
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.elementwise import bitwise
from relay_patterns.ops.elementwise.arithmetic import Add, Maximum, Minimum, Subtract
from relay_patterns.ops.elementwise.int32 import Int32Sum
from relay_patterns.ops.elementwise.shifts import ShiftLeft, ShiftRight
from relay_patterns.ops.reductions.argmax import ArgMax, ArgMin
from relay_patterns.ops.reductions.reduction import Product, ReduceMax, ReduceMin
from relay_patterns.qdq import formulas, layers
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.chains import primitives
from tvm_npu.frontends.relay.operation import RelayOp, register_converter

_FORMULA_CODES = ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "rsqrt", "sin", "sqrt", "tanh")
_UNARY_FORMULAS = {
    "sigmoid": "logistic",
    "negative": "neg",
    "hardswish": "hard_swish",
    **{name: name for name in _FORMULA_CODES},
}
_FLOAT_FORMULAS = {"add": "add", "subtract": "sub", "multiply": "mul", "maximum": "maximum", "minimum": "minimum"}
_INTEGER_OPERATORS: dict[str, Operator] = {
    "maximum": Maximum(),
    "minimum": Minimum(),
    "left_shift": ShiftLeft(),
    "right_shift": ShiftRight(),
    "bitwise_and": bitwise.BitwiseAnd(),
    "bitwise_or": bitwise.BitwiseOr(),
    "bitwise_xor": bitwise.BitwiseXor(),
}
_REDUCTION_CLASSES: dict[str, Any] = {
    "max": ReduceMax,
    "any": ReduceMax,
    "min": ReduceMin,
    "all": ReduceMin,
    "prod": Product,
}
_GENERIC_FORMULAS = {
    **{name: name for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "floor_mod")},
    **{name: name for name in ("logical_and", "logical_or", "logical_not")},
    **{"divide": "div", "floor_divide": "floor_div", "where": "select", "logical_xor": "not_equal"},
}


def emit_unary_formula(op: RelayOp, function: str, x: Tensor) -> Tensor:
    if function == "leaky_relu":
        return op.qdq.apply_formula("float_prelu", x, op.get_float_attr("alpha"))
    return op.qdq.apply_formula(f"float_{_UNARY_FORMULAS[function]}", x)


@register_converter(*_FORMULA_CODES, "sigmoid", "negative", "nn.leaky_relu")
def convert_unary(op: RelayOp) -> Tensor:
    if op.code in ("abs", "negative") and op.x.dtype != "float32":
        negated = _emit_binary_op(op, "subtract", make_constant(np.zeros((), op.x.dtype), "zero"), op.x)
        is_unchanged = op.code == "abs" and op.x.dtype == "uint8"
        return negated if op.code == "negative" else op.x if is_unchanged else op.emit_op(Maximum(), op.x, negated)
    return emit_unary_formula(op, op.code.removeprefix("nn."), op.x)


@register_converter("bitwise_not")
def convert_bitwise_not(op: RelayOp) -> Tensor:
    return op.emit_op(Subtract(), make_constant(~np.zeros((), op.x.dtype), "ones"), op.x)


@register_converter("sign")
def convert_sign(op: RelayOp) -> Tensor:
    return formulas.build_sign(op.qdq, op.x)


@register_converter("power")
def convert_power(op: RelayOp) -> Tensor:
    return formulas.build_power(op.qdq, *op.inputs)


@register_converter("tan")
def convert_tangent(op: RelayOp) -> Tensor:
    return op.qdq.apply_formula("div", *(emit_unary_formula(op, function, op.x) for function in ("sin", "cos")))


@register_converter("trunc", "round")
def convert_rounding(op: RelayOp) -> Tensor:
    """Relay's `round` takes ties away from zero, so it adds the truncated double of the fraction."""
    if op.x.dtype != "float32":
        return op.x
    apply = op.qdq.apply_formula

    def truncate_values(x: Tensor) -> Tensor:
        return apply("select", apply("less", x, 0.0), apply("float_ceil", x), apply("float_floor", x))

    integer_part = truncate_values(op.x)
    if op.code == "trunc":
        return integer_part
    return apply(
        "float_add", integer_part, truncate_values(apply("float_mul", apply("float_sub", op.x, integer_part), 2.0))
    )


@register_converter("mod", "trunc_mod")
def convert_remainder(op: RelayOp) -> Tensor:
    """The remainder has the sign of the dividend."""
    a, b = op.inputs
    if a.dtype == "float32":
        apply = op.qdq.apply_formula
        magnitude = apply("floor_mod", apply("float_abs", a), apply("float_abs", b))
        return apply("float_mul", magnitude, formulas.build_sign(op.qdq, a))
    multiple = _emit_binary_op(op, "multiply", op.qdq.apply_formula("div", a, b), b)
    return _emit_binary_op(op, "subtract", a, multiple)


@register_converter("nn.prelu")
def convert_prelu(op: RelayOp) -> Tensor:
    return op.qdq.apply_formula(
        "float_prelu",
        op.x,
        make_constant(op.broadcast_along_axis(op.get_constant_input(1), op.get_int_attr("axis")), "slopes"),
    )


@register_converter("nn.softmax")
def convert_softmax(op: RelayOp) -> Tensor:
    return layers.build_softmax(op.qdq, op.x, op.get_int_attr("axis"))


@register_converter(*_FLOAT_FORMULAS, *_INTEGER_OPERATORS)
def convert_binary(op: RelayOp) -> Tensor:
    return _emit_binary_op(op, op.code, *op.inputs)


def _emit_binary_op(op: RelayOp, code: str, a: Tensor, b: Tensor) -> Tensor:
    """Emit the binary operator `code`. 8- and 16-bit results wrap around."""
    if a.dtype == "float32":
        return op.qdq.apply_formula(f"float_{_FLOAT_FORMULAS[code]}", a, b)
    if code in _INTEGER_OPERATORS:
        return op.graph.emit_op(_INTEGER_OPERATORS[code], a, b)
    dtype = "int32" if a.dtype in NARROW_TYPES else None
    if code == "multiply":
        return primitives.emit_cast(op.graph, primitives.emit_multiply(op.graph, a, b, dtype or a.dtype), a.dtype)
    return primitives.emit_cast(
        op.graph, op.graph.emit_op((Add if code == "add" else Subtract)(dtype=dtype), a, b), a.dtype
    )


@register_converter("nn.bias_add")
def convert_bias_add(op: RelayOp) -> Tensor:
    trailing_axis_count = len(op.x.shape) - 1 - op.normalize_axis(op.get_int_attr("axis"))
    return _emit_binary_op(op, "add", op.x, op.emit_reshape(op.inputs[1], (-1, *[1] * trailing_axis_count)))


@register_converter(*_GENERIC_FORMULAS)
def convert_generic_formula(op: RelayOp) -> Tensor:
    return op.qdq.apply_formula(_GENERIC_FORMULAS[op.code], *op.inputs)


@register_converter("clip", "nn.relu")
def convert_clip(op: RelayOp) -> Tensor:
    low, high = (op.get_float_attr("a_min"), op.get_float_attr("a_max")) if op.code == "clip" else (0, math.inf)
    if op.x.dtype == "float32":
        return layers.build_clip(op.qdq, op.x, low, high)
    return _copy_input_quantization(op, primitives.emit_clamp(op.graph, op.x, low, high))


@register_converter("cast", "cast_like")
def convert_cast(op: RelayOp) -> Tensor:
    dtype = op.inputs[1].dtype if op.code == "cast_like" else np.dtype(op.get_string_attr("dtype")).name
    if "float32" in (op.x.dtype, dtype):
        return layers.build_cast(op.qdq, op.x, dtype)
    return _copy_input_quantization(op, primitives.emit_cast(op.graph, op.x, dtype))


def _copy_input_quantization(op: RelayOp, result: Tensor) -> Tensor:
    if op.x in op.graph.quantizations:
        op.graph.quantizations.setdefault(result, op.graph.quantizations[op.x])
    return result


def get_reduction_axes(op: RelayOp) -> tuple[int, ...]:
    all_axes, axis_attribute = set(range(len(op.x.shape))), op.get_object_attr("axis")
    axes = all_axes if axis_attribute is None else set(map(op.normalize_axis, axis_attribute))
    return tuple(sorted(all_axes - axes if op.get_int_attr("exclude") and axis_attribute is not None else axes))


@register_converter("sum", "mean", "prod", "max", "min", "any", "all")
def convert_reduction(op: RelayOp) -> Tensor:
    x, axes, keep_dims = op.x, get_reduction_axes(op), bool(op.get_int_attr("keepdims"))
    if op.code in _REDUCTION_CLASSES:
        return op.emit_op(_REDUCTION_CLASSES[op.code](axes=axes, keep_dims=keep_dims), x)
    total = op.emit_op((FloatSum if x.dtype == "float32" else Int32Sum)(axes=axes, keep_dims=keep_dims), x)
    count = make_constant(np.array(x.size // total.size, x.dtype), "count")
    return total if op.code == "sum" else op.emit_op(FORMULAS["div"], total, count)


@register_converter("argmax", "argmin")
def convert_arg_min_max(op: RelayOp) -> Tensor:
    x, axes = op.x, get_reduction_axes(op)
    if len(axes) != 1 or op.get_int_attr("select_last_index"):
        raise Refusal("It has several axes, or takes the last of equal values. Take the first along one axis.")
    if x.dtype == "bool":  # TVM cannot compare booleans.
        x = layers.build_cast(op.qdq, x, "int8")
    if x.dtype != "float32":
        indices = op.emit_op((ArgMax if op.code == "argmax" else ArgMin)(axes[0]), x)
    else:
        indices = op.emit_op(
            FloatArgMax(axes[0], "int32"), x if op.code == "argmax" else op.qdq.apply_formula("float_neg", x)
        )
    keepdims_shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return op.emit_reshape(indices, keepdims_shape) if op.get_int_attr("keepdims") else indices
