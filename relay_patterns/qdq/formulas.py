"""Builds the activation functions, reductions and normalizations that several source formats share."""

import math

import numpy as np

from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu import float_functions
from relay_patterns.ops.cpu.float_windows import FloatArgMax, FloatConv2d, FloatSum
from relay_patterns.ops.reductions.argmax import ArgMax, ArgMin
from relay_patterns.qdq import layers
from relay_patterns.qdq.builder import QdqBuilder
from tir_passes.support.errors import Refusal

# The `FORMULAS` key of each unary function that ONNX, Relax and ATen all have under this name, apart from case.
UNARY_FORMULAS = {name: f"float_{name}" for name in ("abs", "cos", "erf", "exp", "log", "sin", "sqrt", "tanh")} | {
    "sigmoid": "float_logistic"
}


def build_hard_sigmoid(builder: QdqBuilder, x: Tensor, slope: float, offset: float) -> Tensor:
    affine = builder.apply_formula("float_add", builder.apply_formula("float_mul", x, slope), offset)
    return builder.apply_formula("float_clip", affine, 0, 1)


def build_elu(builder: QdqBuilder, x: Tensor, alpha: float) -> Tensor:
    return builder.apply_formula("float_prelu", builder.apply_formula("float_elu", x), alpha)


def build_swish(builder: QdqBuilder, x: Tensor, beta: float = 1) -> Tensor:
    gate_input = x if beta == 1 else builder.apply_formula("float_mul", x, beta)
    return builder.apply_formula("float_mul", x, builder.apply_formula("float_logistic", gate_input))


def build_softplus(builder: QdqBuilder, x: Tensor) -> Tensor:
    """Build `max(x, 0) + log(1 + exp(-abs(x)))`, which cannot overflow."""
    apply = builder.apply_formula
    log_term = apply("float_log", apply("float_add", apply("float_exp", apply("float_neg", apply("float_abs", x))), 1))
    return apply("select", apply("greater", x, 0), apply("float_add", x, log_term), log_term)


def build_mish(builder: QdqBuilder, x: Tensor) -> Tensor:
    return builder.apply_formula("float_mul", x, builder.apply_formula("float_tanh", build_softplus(builder, x)))


def build_power(builder: QdqBuilder, x: Tensor, exponent: Tensor) -> Tensor:
    exponent = layers.build_cast(builder, exponent, "float32")
    if exponent.data is not None and exponent.data.tolist() == 2:
        return builder.apply_formula("float_square", x)
    return builder.apply_formula("float_pow", x, exponent)


def build_log_softmax(builder: QdqBuilder, x: Tensor, axis: int) -> Tensor:
    return float_functions.build_log_softmax(builder.apply_op, x, axis)


def build_l2_norm(builder: QdqBuilder, x: Tensor, axes: tuple[int, ...], keep_dims: bool) -> Tensor:
    squares = builder.apply_formula("float_square", x)
    return builder.apply_formula("float_sqrt", builder.apply_op(FloatSum(axes=axes, keep_dims=keep_dims), squares))


def build_arg_extremum(builder: QdqBuilder, x: Tensor, axis: int, *, is_max: bool, keep_dims: bool) -> Tensor:
    """Build the int64 index of the first maximum or minimum along `axis`."""
    if x.dtype == "bool":
        name = "ArgMax" if is_max else "ArgMin"
        raise Refusal(f"{name} cannot take bool operands. Cast {x.name!r} to an integer type.")
    if x.dtype != "float32" or x in builder.quantized_sources:
        result = builder.emit_op((ArgMax if is_max else ArgMin)(axis, "int64"), builder.quantized_sources.get(x, x))
    else:
        result = builder.emit_op(FloatArgMax(axis, "int64"), x if is_max else builder.apply_formula("float_neg", x))
    return layers.build_reshape(builder, result, (*x.shape[:axis], 1, *x.shape[axis + 1 :])) if keep_dims else result


def align_to_channels(builder: QdqBuilder, values: Tensor, x: Tensor) -> Tensor:
    """Reshape per-channel `values` to broadcast along axis 1 of `x`."""
    return layers.build_reshape(builder, values, (values.size, *[1] * (len(x.shape) - 2)))


def build_batch_norm(
    builder: QdqBuilder, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """Build a batch normalization with fixed statistics along axis 1."""
    apply = builder.apply_formula
    scale, bias, mean, variance = (align_to_channels(builder, values, x) for values in (scale, bias, mean, variance))
    scale = apply("div", scale, apply("float_sqrt", apply("float_add", variance, epsilon)))
    offset = apply("float_sub", bias, apply("float_mul", mean, scale))
    return apply("float_add", apply("float_mul", x, scale), offset)


def build_normalization(
    builder: QdqBuilder, x: Tensor, axes: tuple[int, ...], epsilon: float, scale: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Normalize `x` to zero mean and unit variance over `axes`. `scale` and `bias` broadcast against it."""
    centered = builder.apply_formula("float_sub", x, layers.build_mean(builder, x, axes, True))
    return build_scale_and_bias(builder, build_rms_normalization(builder, centered, axes, epsilon, None), scale, bias)


def build_scale_and_bias(builder: QdqBuilder, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    x = builder.apply_formula("float_mul", x, scale) if scale else x
    return builder.apply_formula("float_add", x, bias) if bias else x


def build_rms_normalization(
    builder: QdqBuilder, x: Tensor, axes: tuple[int, ...], epsilon: float, scale: Tensor | None
) -> Tensor:
    """Divide `x` by its root mean square over `axes`."""
    apply = builder.apply_formula
    mean_square = layers.build_mean(builder, apply("float_square", x), axes, True)
    result = apply("div", x, apply("float_sqrt", apply("float_add", mean_square, epsilon)))
    return build_scale_and_bias(builder, result, scale, None)


def build_local_response_norm(
    builder: QdqBuilder, x: Tensor, axis: int, size: int, bias: float, gain: float, exponent: float
) -> Tensor:
    """Build `x * (bias + gain * s) ** -exponent`, where `s` sums the squares in a window of `size` along `axis`."""
    apply, length = builder.apply_formula, x.shape[axis]
    before, after = min((size - 1) // 2, length), min(size // 2, length)
    rows = layers.build_reshape(builder, x, (1, math.prod(x.shape[:axis]), length, math.prod(x.shape[axis + 1 :])))
    ones = make_constant(np.ones((rows.shape[3], 1, before + 1 + after, 1), np.float32), "ones")
    sums = builder.apply_op(FloatConv2d(padding=(0, before, 0, after)), apply("float_square", rows), ones)
    factors = apply("float_pow", apply("float_add", apply("float_mul", sums, gain), bias), -exponent)
    return apply("float_mul", x, layers.build_reshape(builder, factors, x.shape))


def build_sign(builder: QdqBuilder, x: Tensor) -> Tensor:
    apply, (minus_one, zero, one) = builder.apply_formula, (make_constant(np.array(n, x.dtype)) for n in (-1, 0, 1))
    return apply("select", apply("greater", x, zero), one, apply("select", apply("less", x, zero), minus_one, zero))
