"""Converters for elementwise operators, reductions and normalizations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.float_windows import FloatSum
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.elementwise import arithmetic
from relay_patterns.ops.elementwise.int32 import Int32Sum
from relay_patterns.ops.reductions.reduction import Product, ReduceMax, ReduceMin
from relay_patterns.qdq import formulas, layers
from relay_patterns.shapes import broadcast_shape
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.onnx import file
from tvm_npu.frontends.onnx.operation import OnnxOp, register_converter

_MIN_NORM = 1e-12  # Makes the normalization of zeros give zeros.
_FORMULAS = {name.title(): formula for name, formula in formulas.UNARY_FORMULAS.items()} | {
    **{code: f"float_{code.lower()}" for code in ("Ceil", "Floor", "Neg", "Round")},
    "HardSwish": "float_hard_swish",
    "PRelu": "float_prelu",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "And": "logical_and",
    "Or": "logical_or",
    "Not": "logical_not",
    "Where": "select",
}
# Each entry is (float formula, integer operator, NumPy function that folds constants such as shapes).
_ARITHMETIC: dict[str, tuple[str, Operator, Callable[..., Any]]] = {
    "Add": ("float_add", arithmetic.Add(), np.add),
    "Sum": ("float_add", arithmetic.Add(), np.add),
    "Sub": ("float_sub", arithmetic.Subtract(), np.subtract),
    "Mul": ("float_mul", arithmetic.Multiply(), np.multiply),
    "Div": ("div", FORMULAS["div"], lambda a, b: np.sign(a) * np.sign(b) * (abs(a) // np.maximum(abs(b), 1))),
    "Max": ("float_maximum", arithmetic.Maximum(), np.maximum),
    "Min": ("float_minimum", arithmetic.Minimum(), np.minimum),
}


@register_converter(*_FORMULAS)
def convert_elementwise(op: OnnxOp) -> Tensor:
    if op.code in ("Neg", "Abs") and (x := op.inputs[0]).dtype != "float32":
        negated = _emit_binary_op(op, "Sub", make_constant(np.zeros((), x.dtype)), x)
        return negated if op.code == "Neg" else _emit_binary_op(op, "Max", x, negated)
    return op.builder.apply_formula(_FORMULAS[op.code], *op.inputs)


def _emit_binary_op(op: OnnxOp, code: str, a: Tensor, b: Tensor) -> Tensor:
    float_formula, integer_op, fold_constants = _ARITHMETIC[code]
    if a.dtype != b.dtype:
        raise Refusal(f"The inputs are {a.dtype} and {b.dtype}. Cast one to the other's type.")
    if a.dtype == "float32":
        return op.builder.apply_formula(float_formula, a, b)
    if a.data is not None and b.data is not None:
        limits.check_shape(op.builder.name, broadcast_shape(a.shape, b.shape))
        return make_constant(fold_constants(a.data, b.data), op.builder.name)
    if code not in ("Max", "Min") and a.dtype not in ("int32", "int64"):
        raise Refusal(
            f"Arithmetic on unquantized {a.dtype} wraps around. Dequantize the inputs, or cast them to int32."
        )
    return op.builder.emit_keeping_quantization(integer_op, a, b)


@register_converter(*_ARITHMETIC)
def convert_arithmetic(op: OnnxOp) -> Tensor:
    result: Tensor = functools.reduce(functools.partial(_emit_binary_op, op, op.code), op.inputs)
    return result


@register_converter("Mean")
def convert_mean(op: OnnxOp) -> Tensor:
    total = functools.reduce(functools.partial(_emit_binary_op, op, "Add"), op.inputs)
    return op.builder.apply_formula("div", total, len(op.inputs))


@register_converter("Mod")
def convert_mod(op: OnnxOp) -> Tensor:
    if op.attributes.get("fmod"):
        raise Refusal("The remainder has the sign of the dividend. Export it with fmod=0.")
    return op.builder.apply_formula("floor_mod", *op.inputs)


@register_converter("Pow")
def convert_pow(op: OnnxOp) -> Tensor:
    x, exponent = op.inputs
    if x.dtype != "float32" and x.data is not None and exponent.data is not None:
        limits.check_shape(op.builder.name, broadcast_shape(x.shape, exponent.shape))
        return make_constant(np.power(x.data, exponent.data).astype(x.dtype), op.builder.name)
    return formulas.build_power(op.builder, x, exponent)


@register_converter("Reciprocal")
def convert_reciprocal(op: OnnxOp) -> Tensor:
    return op.builder.apply_formula("div", 1, *op.inputs)


@register_converter("Cast", "CastLike")
def convert_cast(op: OnnxOp) -> Tensor:
    dtype = file.decode_dtype(op.builder.name, op.attributes["to"]) if op.code == "Cast" else op.inputs[1].dtype
    return layers.build_cast(op.builder, op.inputs[0], dtype)


@register_converter("Relu", "Clip")
def convert_clip(op: OnnxOp) -> Tensor:
    low = 0 if op.code == "Relu" else op.get_parameter("min", 1, -math.inf)
    low, high = (np.asarray(limit).item() for limit in (low, op.get_parameter("max", 2, math.inf)))
    return layers.build_clip(op.builder, op.inputs[0], low, high)


@register_converter("LeakyRelu")
def convert_leaky_relu(op: OnnxOp) -> Tensor:
    return op.builder.apply_formula("float_prelu", op.inputs[0], op.attributes.get("alpha", 0.01))


@register_converter("HardSigmoid")
def convert_hard_sigmoid(op: OnnxOp) -> Tensor:
    get_attribute = op.attributes.get
    return formulas.build_hard_sigmoid(
        op.builder, op.inputs[0], get_attribute("alpha", 0.2), get_attribute("beta", 0.5)
    )


@register_converter("Elu")
def convert_elu(op: OnnxOp) -> Tensor:
    return formulas.build_elu(op.builder, op.inputs[0], op.attributes.get("alpha", 1))


@register_converter("Gelu", "com.microsoft.Gelu")
def convert_gelu(op: OnnxOp) -> Tensor:
    is_approximate = op.attributes.get("approximate") == "tanh"
    return op.builder.apply_formula("float_gelu_tanh" if is_approximate else "float_gelu", *op.inputs)


@register_converter("Softplus", "Mish")
def convert_softplus_or_mish(op: OnnxOp) -> Tensor:
    return (formulas.build_mish if op.code == "Mish" else formulas.build_softplus)(op.builder, *op.inputs)


@register_converter("Swish")
def convert_swish(op: OnnxOp) -> Tensor:
    return formulas.build_swish(op.builder, op.inputs[0], op.attributes.get("alpha", 1))


@register_converter("Softmax", "LogSoftmax")
def convert_softmax(op: OnnxOp) -> Tensor:
    build = layers.build_softmax if op.code == "Softmax" else formulas.build_log_softmax
    return layers.build_reshape(op.builder, build(op.builder, *op.get_softmax_rows()), op.inputs[0].shape)


# The formulas that are applied before and after the sum.
_SUM_FORMULAS = {
    "ReduceSum": (None, None),
    "ReduceL1": ("float_abs", None),
    "ReduceL2": ("float_square", "float_sqrt"),
    "ReduceSumSquare": ("float_square", None),
    "ReduceLogSum": (None, "float_log"),
}


def _emit_sum(op: OnnxOp, code: str, x: Tensor, axes: tuple[int, ...], keep_dims: bool) -> Tensor:
    builder, (before, after) = op.builder, _SUM_FORMULAS[code]
    sum_class = Int32Sum if x.dtype in ("int32", "int64") else FloatSum
    total = builder.apply_op(
        sum_class(axes=axes, keep_dims=keep_dims), builder.apply_formula(before, x) if before else x
    )
    return builder.apply_formula(after, total) if after else total


@register_converter(
    *_SUM_FORMULAS,
    "ReduceMean",
    "ReduceMax",
    "ReduceMin",
    "ReduceProd",
    "ReduceLogSumExp",
    "GlobalAveragePool",
    "GlobalMaxPool",
)
def convert_reduction(op: OnnxOp) -> Tensor:
    x, builder, keep_dims = op.inputs[0], op.builder, bool(op.attributes.get("keepdims", 1))
    default_axes = () if op.attributes.get("noop_with_empty_axes") else range(len(x.shape))
    axes = tuple(range(2, len(x.shape)) if op.code.startswith("Global") else sorted(set(op.get_axes() or default_axes)))
    if op.code in ("ReduceMax", "ReduceMin", "GlobalMaxPool"):
        return builder.apply_op((ReduceMax if "Max" in op.code else ReduceMin)(axes=axes, keep_dims=keep_dims), x)
    if op.code in ("ReduceMean", "GlobalAveragePool"):
        return layers.build_mean(builder, x, axes, keep_dims)
    if op.code == "ReduceProd":
        return builder.apply_op(Product(axes=axes, keep_dims=keep_dims), x)
    if op.code == "ReduceLogSumExp":
        maxima = builder.apply_op(ReduceMax(axes=axes, keep_dims=True), x)
        exponentials = builder.apply_formula("float_exp", builder.apply_formula("float_sub", x, maxima))
        logarithms = _emit_sum(op, "ReduceLogSum", exponentials, axes, keep_dims)
        return builder.apply_formula("float_add", logarithms, layers.build_reshape(builder, maxima, logarithms.shape))
    return _emit_sum(op, op.code, x, axes, keep_dims)


@register_converter("ArgMax", "ArgMin")
def convert_arg_min_max(op: OnnxOp) -> Tensor:
    [x], builder, axis = op.inputs, op.builder, op.get_axis(0)
    if op.attributes.get("select_last_index"):
        raise Refusal("It picks the last of equal values. Export it with select_last_index=0.")
    keep_dims = bool(op.attributes.get("keepdims", 1))
    return formulas.build_arg_extremum(builder, x, axis, is_max=op.code == "ArgMax", keep_dims=keep_dims)


@register_converter("BatchNormalization")
def convert_batch_norm(op: OnnxOp) -> Tensor:
    if op.attributes.get("training_mode"):
        raise Refusal("It normalizes by the statistics of the batch. Export the model in evaluation mode.")
    x, scale, bias, mean, variance = op.inputs
    return formulas.build_batch_norm(op.builder, x, scale, bias, mean, variance, op.attributes.get("epsilon", 1e-5))


@register_converter("LayerNormalization", "InstanceNormalization")
def convert_layer_or_instance_norm(op: OnnxOp) -> Tensor:
    x, scale, bias = op.inputs[0], op.inputs[1], op.get_optional_input(2)
    is_layer_norm = op.code == "LayerNormalization"
    if not is_layer_norm:
        scale, bias = (values and formulas.align_to_channels(op.builder, values, x) for values in (scale, bias))
    axes = tuple(range(op.get_axis(-1) if is_layer_norm else 2, len(x.shape)))
    return formulas.build_normalization(op.builder, x, axes, op.attributes.get("epsilon", 1e-5), scale, bias)


@register_converter("GroupNormalization")
def convert_group_norm(op: OnnxOp) -> Tensor:
    """Convert GroupNormalization. Before opset 21, it has one scale and one bias for each group."""
    (x, *parameters), builder, group_count = op.inputs, op.builder, op.attributes["num_groups"]
    shape = x.shape[0], group_count, x.shape[1] // group_count, math.prod(x.shape[2:])
    scale, bias = (
        layers.build_reshape(builder, values, (group_count, values.size // group_count, 1)) for values in parameters
    )
    groups, epsilon = layers.build_reshape(builder, x, shape), op.attributes.get("epsilon", 1e-5)
    result = formulas.build_normalization(builder, groups, (2, 3), epsilon, scale, bias)
    return layers.build_reshape(builder, result, x.shape)


@register_converter("RMSNormalization", "SimplifiedLayerNormalization")
def convert_rms_norm(op: OnnxOp) -> Tensor:
    x, scale = op.inputs
    axes = tuple(range(op.get_axis(-1), len(x.shape)))
    return formulas.build_rms_normalization(op.builder, x, axes, op.attributes.get("epsilon", 1e-5), scale)


@register_converter("MeanVarianceNormalization")
def convert_mean_variance_norm(op: OnnxOp) -> Tensor:
    axes = tuple(sorted(op.get_axes() or (0, 2, 3)))
    return formulas.build_normalization(op.builder, op.inputs[0], axes, _MIN_NORM**2, None, None)


@register_converter("LpNormalization")
def convert_lp_norm(op: OnnxOp) -> Tensor:
    [x], apply = op.inputs, op.builder.apply_formula
    norms = _emit_sum(op, f"ReduceL{op.attributes.get('p', 2)}", x, (op.get_axis(-1),), True)
    return apply("div", x, apply("float_maximum", norms, _MIN_NORM))


@register_converter("LRN")
def convert_local_response_norm(op: OnnxOp) -> Tensor:
    size, get_attribute = op.attributes["size"], op.attributes.get
    return formulas.build_local_response_norm(
        op.builder,
        op.inputs[0],
        1,
        size,
        get_attribute("bias", 1),
        get_attribute("alpha", 1e-4) / size,
        get_attribute("beta", 0.75),
    )
