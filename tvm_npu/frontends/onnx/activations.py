"""Converters for the elementwise functions that are compositions of several formulas."""

import math
from collections.abc import Callable
from typing import Any

from relay_patterns.ir.tensor import Tensor
from relay_patterns.qdq import formulas
from tvm_npu.frontends.onnx.operation import OnnxOp, register_converter

_SELU_ALPHA, _SELU_GAMMA = 1.6732631921768188, 1.0507010221481323  # The defaults of the specification.


def _build_complement_root(apply: Callable[..., Tensor], x: Tensor) -> Tensor:
    """Build `sqrt(1 - x * x)`."""
    return apply("float_sqrt", apply("float_mul", apply("float_sub", 1, x), apply("float_add", x, 1)))


def _build_hyperbolic_cosine(apply: Callable[..., Tensor], x: Tensor) -> Tensor:
    exponential = apply("float_exp", x)
    return apply("float_mul", apply("float_add", exponential, apply("div", 1, exponential)), 0.5)


# Each takes `QdqBuilder.apply_formula` and the inputs.
_COMPOSITIONS: dict[str, Callable[..., Any]] = {
    "Softsign": lambda apply, x: apply("div", x, apply("float_add", apply("float_abs", x), 1)),
    "Tan": lambda apply, x: apply("div", apply("float_sin", x), apply("float_cos", x)),
    "Atan": lambda apply, x: apply("float_atan2", x, 1),
    "Asin": lambda apply, x: apply("float_atan2", x, _build_complement_root(apply, x)),
    "Acos": lambda apply, x: apply("float_atan2", _build_complement_root(apply, x), x),
    "Cosh": _build_hyperbolic_cosine,
    "Sinh": lambda apply, x: apply("float_mul", apply("float_tanh", x), _build_hyperbolic_cosine(apply, x)),
    "Xor": lambda apply, a, b: apply("not_equal", a, b),
    "IsNaN": lambda apply, x: apply("logical_not", apply("less_equal", x, math.inf)),
    "com.microsoft.BiasGelu": lambda apply, x, bias: apply("float_gelu", apply("float_add", x, bias)),
    "com.microsoft.FastGelu": lambda apply, x, bias=None: apply(
        "float_gelu_tanh", apply("float_add", x, bias) if bias else x
    ),
}


@register_converter(*_COMPOSITIONS)
def convert_composition(op: OnnxOp) -> Tensor:
    result: Tensor = _COMPOSITIONS[op.code](op.builder.apply_formula, *op.inputs)
    return result


@register_converter("Sign")
def convert_sign(op: OnnxOp) -> Tensor:
    return formulas.build_sign(op.builder, *op.inputs)


@register_converter("Selu")
def convert_selu(op: OnnxOp) -> Tensor:
    elu = formulas.build_elu(op.builder, op.inputs[0], op.attributes.get("alpha", _SELU_ALPHA))
    return op.builder.apply_formula("float_mul", elu, op.attributes.get("gamma", _SELU_GAMMA))


@register_converter("Celu")
def convert_celu(op: OnnxOp) -> Tensor:
    apply, alpha = op.builder.apply_formula, op.attributes.get("alpha", 1)
    return apply("float_mul", apply("float_elu", apply("div", op.inputs[0], alpha)), alpha)


@register_converter("ThresholdedRelu")
def convert_thresholded_relu(op: OnnxOp) -> Tensor:
    [x], apply = op.inputs, op.builder.apply_formula
    return apply("select", apply("greater", x, op.attributes.get("alpha", 1)), x, 0)


@register_converter("Shrink")
def convert_shrink(op: OnnxOp) -> Tensor:
    [x], apply, bias, threshold = (
        op.inputs,
        op.builder.apply_formula,
        op.attributes.get("bias", 0),
        op.attributes.get("lambd", 0.5),
    )
    upper = apply("select", apply("greater", x, threshold), apply("float_sub", x, bias), 0)
    return apply("select", apply("less", x, -threshold), apply("float_add", x, bias), upper)


@register_converter("com.microsoft.QuickGelu")
def convert_quick_gelu(op: OnnxOp) -> Tensor:
    return formulas.build_swish(op.builder, op.inputs[0], op.attributes.get("alpha", 1.702))
