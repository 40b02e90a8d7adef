"""Converters for pointwise ATen operators."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.elementwise import arithmetic
from relay_patterns.qdq import formulas, layers
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.pytorch.operation import AtenOp, Operand, register_converter

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_FORMULAS = formulas.UNARY_FORMULAS | {
    **{code: f"float_{code}" for code in ("ceil", "floor", "neg", "round", "rsqrt", "square")},
    "hardswish": "float_hard_swish",
}
# Functions of one tensor that are composed of formulas. Each takes `apply_formula` and the tensor.
_COMPOSITES: dict[str, Callable[[Callable[..., Tensor], Tensor], Tensor]] = {
    "reciprocal": lambda apply, x: apply("div", 1, x),
    "expm1": lambda apply, x: apply("float_sub", apply("float_exp", x), 1),
    "log1p": lambda apply, x: apply("float_log", apply("float_add", x, 1)),
    "log2": lambda apply, x: apply("div", apply("float_log", x), math.log(2)),
    "log10": lambda apply, x: apply("div", apply("float_log", x), math.log(10)),
    "tan": lambda apply, x: apply("div", apply("float_sin", x), apply("float_cos", x)),
    "atan": lambda apply, x: apply("float_atan2", x, 1),
    "asin": lambda apply, x: apply(
        "float_atan2", x, apply("float_sqrt", apply("float_sub", 1, apply("float_square", x)))
    ),
    "acos": lambda apply, x: apply("float_sub", math.pi / 2, _COMPOSITES["asin"](apply, x)),
    "atanh": lambda apply, x: apply(
        "div", apply("float_log", apply("div", apply("float_add", 1, x), apply("float_sub", 1, x))), 2
    ),
    "cosh": lambda apply, x: apply(
        "div", apply("float_add", apply("float_exp", x), apply("float_exp", apply("float_neg", x))), 2
    ),
    "sinh": lambda apply, x: apply(
        "div", apply("float_sub", apply("float_exp", x), apply("float_exp", apply("float_neg", x))), 2
    ),
}
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
_COMPARISONS |= {"ge": "greater_equal"}
_LOGICAL_FORMULAS = {
    code: f"logical_{name}"
    for name in ("and", "or", "not")
    for code in (f"logical_{name}", f"bitwise_{name}", f"__{name.replace('not', 'invert')}__")
}
_INTEGER_OPS: dict[str, Operator] = {
    "add": arithmetic.Add(),
    "sub": arithmetic.Subtract(),
    "mul": arithmetic.Multiply(),
    "maximum": arithmetic.Maximum(),
    "minimum": arithmetic.Minimum(),
}


@register_converter(*_FORMULAS)
def convert_formula(op: AtenOp, input: Tensor) -> Tensor:
    return op.apply_formula(_FORMULAS[op.code], op.to_tensor(input))


@register_converter(*_COMPOSITES)
def convert_composite(op: AtenOp, input: Tensor) -> Tensor:
    return _COMPOSITES[op.code](op.apply_formula, op.to_tensor(input))


@register_converter("sign")
def convert_sign(op: AtenOp, input: Tensor) -> Tensor:
    return formulas.build_sign(op.builder, input)


def build_binary(op: AtenOp, code: str, a: Operand, b: Operand) -> Tensor:
    """Build a key of `_INTEGER_OPS` in the type of the result."""
    a, b = op.to_tensor(a), op.to_tensor(b)
    if op.dtype == "float32":
        return op.apply_formula(f"float_{code}", a, b)
    if op.dtype == "bool":
        return op.apply_formula("logical_and" if code in ("mul", "minimum") else "logical_or", a, b)
    if op.dtype not in ("int32", "int64") and code not in ("maximum", "minimum"):
        raise Refusal(f"Arithmetic on unquantized {op.dtype} wraps around. Convert the operands to float32 or int32.")
    return op.builder.emit_op(_INTEGER_OPS[code], a, b)


@register_converter(*_INTEGER_OPS, "rsub")
def convert_arithmetic(op: AtenOp, input: Operand, other: Operand, alpha: float = 1) -> Tensor:
    code, a, b = ("sub", other, input) if op.code == "rsub" else (op.code, input, other)
    return build_binary(op, code, a, b if alpha == 1 else build_binary(op, "mul", b, alpha))


@register_converter("div", "true_divide", "floor_divide", "remainder")
def convert_division(op: AtenOp, input: Operand, other: Operand, rounding_mode: str | None = None) -> Tensor:
    formula = "floor_div" if op.code == "floor_divide" or rounding_mode == "floor" else "div"
    result = op.apply_formula("floor_mod" if op.code == "remainder" else formula, *map(op.to_tensor, (input, other)))
    if rounding_mode == "trunc" and op.dtype == "float32":
        ceiling, floor = (op.apply_formula(name, result) for name in ("float_ceil", "float_floor"))
        return op.apply_formula("select", op.apply_formula("less", result, 0), ceiling, floor)
    return result


@register_converter("pow")
def convert_pow(op: AtenOp, input: Operand, exponent: Operand) -> Tensor:
    return formulas.build_power(op.builder, op.to_tensor(input), op.to_tensor(exponent))


@register_converter(*_COMPARISONS)
def convert_comparison(op: AtenOp, input: Tensor, other: Operand) -> Tensor:
    dtype = np.result_type(input.dtype, other.dtype if isinstance(other, Tensor) else other)
    name = "float32" if dtype.kind == "f" else dtype.name
    return op.apply_formula(_COMPARISONS[op.code], op.to_tensor(input, name), op.to_tensor(other, name))


@register_converter(*_LOGICAL_FORMULAS)
def convert_logical(op: AtenOp, **operands: Operand) -> Tensor:
    return op.apply_formula(_LOGICAL_FORMULAS[op.code], *map(op.to_tensor, operands.values()))


@register_converter("where")
def convert_where(op: AtenOp, condition: Tensor, input: Operand, other: Operand) -> Tensor:
    return op.apply_formula("select", condition, op.to_tensor(input), op.to_tensor(other))


@register_converter("masked_fill")
def convert_masked_fill(op: AtenOp, input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return op.apply_formula("select", mask, op.to_tensor(value), input)


@register_converter("threshold")
def convert_threshold(op: AtenOp, input: Tensor, threshold: float, value: float) -> Tensor:
    return op.apply_formula("select", op.apply_formula("greater", input, threshold), input, value)


@register_converter("clamp", "clip", "clamp_min", "clamp_max")
def convert_clamp(op: AtenOp, input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        input = input if min is None else build_binary(op, "maximum", input, min)
        return input if max is None else build_binary(op, "minimum", input, max)
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    return layers.build_clip(op.builder, op.to_tensor(input), low, high)


@register_converter("relu", "relu6")
def convert_relu(op: AtenOp, input: Tensor) -> Tensor:
    return layers.build_clip(op.builder, input, 0, 6 if op.code == "relu6" else math.inf)


@register_converter("hardtanh")
def convert_hardtanh(op: AtenOp, input: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
    return layers.build_clip(op.builder, input, min_val, max_val)


@register_converter("leaky_relu")
def convert_leaky_relu(op: AtenOp, input: Tensor, negative_slope: float = 0.01) -> Tensor:
    return op.apply_formula("float_prelu", input, negative_slope)


@register_converter("prelu")
def convert_prelu(op: AtenOp, input: Tensor, weight: Tensor) -> Tensor:
    return op.apply_formula("float_prelu", input, formulas.align_to_channels(op.builder, weight, input))


@register_converter("hardsigmoid")
def convert_hardsigmoid(op: AtenOp, input: Tensor) -> Tensor:
    return formulas.build_hard_sigmoid(op.builder, input, 1 / 6, 0.5)


@register_converter("elu", "selu", "celu")
def convert_elu(op: AtenOp, input: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    if op.code == "selu":
        alpha, scale = _SELU_ALPHA, _SELU_SCALE
    elif op.code == "celu":
        input_scale = 1 / alpha
    apply = op.apply_formula
    negative = apply("float_mul", _COMPOSITES["expm1"](apply, apply("float_mul", input, input_scale)), alpha * scale)
    return apply("select", apply("greater", input, 0), apply("float_mul", input, scale), negative)


@register_converter("gelu")
def convert_gelu(op: AtenOp, input: Tensor, approximate: str = "none") -> Tensor:
    return op.apply_formula({"none": "float_gelu", "tanh": "float_gelu_tanh"}[approximate], input)


@register_converter("silu", "mish")
def convert_gated_activation(op: AtenOp, input: Tensor) -> Tensor:
    return formulas.build_swish(op.builder, input) if op.code == "silu" else formulas.build_mish(op.builder, input)


@register_converter("softplus")
def convert_softplus(op: AtenOp, input: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    scaled = op.apply_formula("float_mul", input, beta)
    result = op.apply_formula("div", formulas.build_softplus(op.builder, scaled), beta)
    return op.apply_formula("select", op.apply_formula("greater", scaled, threshold), input, result)


@register_converter("logit")
def convert_logit(op: AtenOp, input: Tensor, eps: float | None = None) -> Tensor:
    x = input if eps is None else layers.build_clip(op.builder, input, eps, 1 - eps)
    return op.apply_formula("float_log", op.apply_formula("div", x, op.apply_formula("float_sub", 1, x)))


@register_converter("log_sigmoid")
def convert_log_sigmoid(op: AtenOp, input: Tensor) -> Tensor:
    return op.apply_formula("float_neg", formulas.build_softplus(op.builder, op.apply_formula("float_neg", input)))


@register_converter("glu")
def convert_glu(op: AtenOp, input: Tensor, dim: int = -1) -> Tensor:
    values, gates = layers.build_split(op.builder, input, input.normalize_axis(dim), 2)
    return op.apply_formula("float_mul", values, op.apply_formula("float_logistic", gates))


@register_converter("to", "_to_copy", "_to_dim_order_copy", "type_as")
def convert_cast(op: AtenOp, input: Tensor, other: Any = None) -> Tensor:
    return op.to_tensor(input)
