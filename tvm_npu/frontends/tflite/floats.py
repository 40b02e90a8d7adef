"""Converters for QUANTIZE, DEQUANTIZE and float32 operators. All of them run on the CPU."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from relay_patterns.emit.window_axis import compute_same_padding, split_padding
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import NARROW_TYPES, Tensor
from relay_patterns.ops.cpu.float_functions import build_log_softmax, subtract_maximum
from relay_patterns.ops.cpu.float_ops import FloatTransposeConv2d
from relay_patterns.ops.cpu.float_windows import FloatArgMax, FloatAveragePool, FloatConv2d, FloatMaxPool, FloatSum
from relay_patterns.ops.cpu.scalar import FORMULAS, Dequantize, Quantize
from relay_patterns.ops.layout import Reshape
from relay_patterns.ops.reductions.reduction import ReduceMax, ReduceMin
from relay_patterns.qdq import formulas, layers
from relay_patterns.qdq.volumes import build_convolution_3d
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite.convolution import (
    compute_padding,
    compute_transposed_padding,
    get_stride,
    transpose_tensor,
)
from tvm_npu.frontends.tflite.operation import TfliteOp, register_float_converter
from tvm_npu.frontends.tflite.reduction import get_reduction_axes

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_CLIP_RANGES = {"RELU": (0, _FLOAT32_MAX), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_FORMULA_CODES = (
    *("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "POW", "SQUARED_DIFFERENCE", "PRELU", "ABS", "NEG", "SQUARE", "SQRT"),
    "ATAN2",
    *("RSQRT", "EXP", "LOG", "SIN", "COS", "FLOOR", "CEIL", "ROUND", "TANH", "LOGISTIC", "ELU", "HARD_SWISH"),
)


@register_float_converter("QUANTIZE")
def convert_quantize(op: TfliteOp) -> Tensor:
    [x], [output] = op.inputs, op.outputs
    if x.dtype != "float32" or not output.quantization or output.dtype not in NARROW_TYPES:
        raise Refusal(
            f"It converts {x.dtype} to {output.dtype}. Quantize float32 to int8, uint8 or int16, with a scale."
        )
    return op.add_node(Quantize(output.quantization.scale, output.quantization.zero_point, output.dtype), x)


@register_float_converter("DEQUANTIZE")
def convert_dequantize(op: TfliteOp) -> Tensor:
    [x] = op.inputs
    if x.data is None:
        return dequantize_tensor(op, x)
    if not x.quantization:  # The weights are float16.
        return make_constant(x.data.astype(np.float32))
    broadcast_shape = [-1 if axis == op.get_quantized_axis(0) else 1 for axis in range(len(x.shape))]
    centered = x.data - op.get_zero_points(0).reshape(broadcast_shape)
    return make_constant(centered.astype(np.float32) * op.get_scales(0).reshape(broadcast_shape))


@register_float_converter(*_FORMULA_CODES)
def convert_elementwise(op: TfliteOp) -> Tensor:
    return apply_fused_activation(op, _emit_float_op(op, f"float_{op.code.lower()}", *op.inputs))


@register_float_converter(*_CLIP_RANGES)
def convert_relu(op: TfliteOp) -> Tensor:
    return _emit_float_op(op, "float_clip", op.inputs[0], *_CLIP_RANGES[op.code])


@register_float_converter("LEAKY_RELU")
def convert_leaky_relu(op: TfliteOp) -> Tensor:
    return _emit_float_op(op, "float_prelu", op.inputs[0], op.options.alpha)


@register_float_converter("GELU")
def convert_gelu(op: TfliteOp) -> Tensor:
    return _emit_float_op(op, "float_gelu_tanh" if op.options.approximate else "float_gelu", op.inputs[0])


@register_float_converter("SIGN")
def convert_sign(op: TfliteOp) -> Tensor:
    return formulas.build_sign(op.builder, *op.inputs)


@register_float_converter("SOFTMAX")
def convert_softmax(op: TfliteOp) -> Tensor:
    [x] = op.inputs
    axis = x.normalize_axis(-1)
    shifted = subtract_maximum(partial(_emit_float_op, op), x, axis)
    if op.options.beta != 1:
        shifted = _emit_float_op(op, "float_mul", shifted, op.options.beta)
    exponentials = _emit_float_op(op, "float_exp", shifted)
    return _emit_float_op(
        op, "div", exponentials, _emit_float_op(op, FloatSum(axes=(axis,), keep_dims=True), exponentials)
    )


@register_float_converter("LOG_SOFTMAX")
def convert_log_softmax(op: TfliteOp) -> Tensor:
    [x] = op.inputs
    return build_log_softmax(partial(_emit_float_op, op), x, x.normalize_axis(-1))


@register_float_converter("L2_NORMALIZATION")
def convert_l2_normalization(op: TfliteOp) -> Tensor:
    [x] = op.inputs
    sum_of_squares = _emit_float_op(
        op, FloatSum(axes=(len(x.shape) - 1,), keep_dims=True), _emit_float_op(op, "float_square", x)
    )
    return _emit_float_op(
        op, "div", x, _emit_float_op(op, "float_maximum", _emit_float_op(op, "float_sqrt", sum_of_squares), 1e-6)
    )


@register_float_converter("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN")
def convert_reduction(op: TfliteOp) -> Tensor:
    x = op.inputs[0]
    operator_class = {"REDUCE_MAX": ReduceMax, "REDUCE_MIN": ReduceMin}.get(op.code, FloatSum)
    result = _emit_float_op(op, operator_class(axes=get_reduction_axes(op), keep_dims=bool(op.options.keepDims)), x)
    return _emit_float_op(op, "div", result, x.size // result.size) if op.code == "MEAN" else result


@register_float_converter("ARG_MAX", "ARG_MIN")
def convert_arg_min_max(op: TfliteOp) -> Tensor:
    x, axis = op.inputs
    operator = FloatArgMax(x.normalize_axis(axis.data.item()), op.outputs[0].dtype)
    return op.add_node(operator, x if op.code == "ARG_MAX" else _emit_float_op(op, "float_neg", x))


@register_float_converter("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def convert_pool(op: TfliteOp) -> Tensor:
    [x] = op.inputs
    size = op.options.filterHeight, op.options.filterWidth
    operator_class = FloatMaxPool if op.code == "MAX_POOL_2D" else FloatAveragePool
    pool = operator_class(size=size, stride=get_stride(op), padding=compute_padding(op, x.shape, size))
    if op.code != "L2_POOL_2D":
        return apply_fused_activation(op, _emit_float_op(op, pool, x))
    mean_squares = _emit_float_op(op, pool, _emit_float_op(op, "float_square", x))
    return apply_fused_activation(op, _emit_float_op(op, "float_sqrt", mean_squares))


@register_float_converter("CONV_3D")
def convert_convolution_3d(op: TfliteOp) -> Tensor:
    """Convert CONV_3D with the width as the first spatial axis, which preserves TFLite's order of summation."""
    x = layers.build_transpose(op.builder, op.inputs[0], (0, 4, 3, 1, 2))
    weights = layers.build_transpose(op.builder, op.inputs[1], (4, 3, 2, 0, 1))
    stride = [getattr(op.options, f"stride{axis}") for axis in "WDH"]
    dilation = [getattr(op.options, f"dilation{axis}Factor") for axis in "WDH"]
    padding = split_padding(compute_same_padding(x.shape[2:], weights.shape[2:], stride, dilation))
    window = layers.WindowAttrs(stride, dilation, padding if op.options.padding == schema.Padding.SAME else [0] * 6)
    result = build_convolution_3d(op.builder, x, weights, None, window)
    return _apply_bias_and_activation(op, layers.build_transpose(op.builder, result, (0, 3, 4, 2, 1)))


@register_float_converter("TRANSPOSE_CONV")
def convert_transpose_conv(op: TfliteOp) -> Tensor:
    operator = FloatTransposeConv2d(stride=get_stride(op), padding=compute_transposed_padding(op))
    return _apply_bias_and_activation(op, _emit_float_op(op, operator, op.inputs[2], op.inputs[1]), bias_index=3)


@register_float_converter("BATCH_MATMUL")
def convert_batch_matmul(op: TfliteOp) -> Tensor:
    operands = zip(op.inputs, (op.options.adjX, op.options.adjY), strict=True)
    return layers.build_matmul(
        op.builder, *(layers.swap_last_axes(op.builder, x) if adjoint else x for x, adjoint in operands)
    )


@register_float_converter("CONV_2D", "DEPTHWISE_CONV_2D")
def convert_convolution(op: TfliteOp) -> Tensor:
    x, weights = op.inputs[:2]
    if op.code == "DEPTHWISE_CONV_2D":
        weights = transpose_tensor(op, weights, (3, 1, 2, 0))
    dilation = op.options.dilationHFactor, op.options.dilationWFactor
    extent = ((weights.shape[1] - 1) * dilation[0] + 1, (weights.shape[2] - 1) * dilation[1] + 1)
    return _apply_bias_and_activation(
        op, _emit_float_op(op, FloatConv2d(get_stride(op), dilation, compute_padding(op, x.shape, extent)), x, weights)
    )


@register_float_converter("FULLY_CONNECTED")
def convert_fully_connected(op: TfliteOp) -> Tensor:
    x, weights = op.inputs[:2]
    output_channels, depth = weights.shape
    batch_shape = x.shape[:-1] if op.options.keepNumDims else (x.size // depth,)
    feature_map, kernel = (
        _reshape_tensor(op, x, (1, 1, math.prod(batch_shape), depth)),
        _reshape_tensor(op, weights, (output_channels, 1, 1, depth)),
    )
    return _apply_bias_and_activation(
        op, _reshape_tensor(op, _emit_float_op(op, FloatConv2d(), feature_map, kernel), (*batch_shape, output_channels))
    )


def dequantize_tensor(op: TfliteOp, x: Tensor) -> Tensor:
    if x.dtype == "float32":
        return x
    if not x.quantization:
        raise Refusal(f"{x.name!r} is {x.dtype} without a scale. Quantize it, or keep it in float32.")
    if x.data is not None:
        return make_constant((x.data.astype(np.float32) - x.quantization.zero_point) * x.quantization.scale, x.name)
    operator = Dequantize(x.quantization.scale, x.quantization.zero_point)
    return op.graph.apply_op(operator, x, name=f"{x.name}/float")


def apply_fused_activation(op: TfliteOp, x: Tensor) -> Tensor:
    activation = op.fused_activation
    if activation == "NONE":
        return x
    if activation == "TANH" and op.code.endswith(("LSTM", "RNN", "SVDF")):
        return _emit_float_op(op, "float_tanh", x)
    if activation not in _CLIP_RANGES or x.dtype != "float32":
        raise Refusal(f"The fused activation {activation} is not supported here. Export it as a separate operator.")
    return _emit_float_op(op, "float_clip", x, *_CLIP_RANGES[activation])


def _apply_bias_and_activation(op: TfliteOp, x: Tensor, bias_index: int = 2) -> Tensor:
    bias = op.inputs[bias_index] if len(op.inputs) > bias_index else None
    return apply_fused_activation(op, _emit_float_op(op, "float_add", x, bias) if bias else x)


def _reshape_tensor(op: TfliteOp, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return (
        _emit_float_op(op, Reshape(shape), x) if x.data is None else replace(x, shape=shape, data=x.data.reshape(shape))
    )


def _emit_float_op(op: TfliteOp, operator: Operator | str, *args: Tensor | float) -> Tensor:
    """Add a float32 node for an operator or a `FORMULAS` key. The reader renames the final node."""
    tensors = [x if isinstance(x, Tensor) else make_constant(np.float32(x)) for x in args]
    if non_float := [x for x in tensors if x.dtype != "float32"]:
        raise Refusal(f"{non_float[0].name!r} is {non_float[0].dtype} where float32 is expected. Export it in float32.")
    operator = FORMULAS[operator] if isinstance(operator, str) else operator
    return op.graph.apply_op(operator, *tensors, name=f"{op.outputs[0].name}/{len(op.graph.nodes)}")
