"""Converters for convolution, matrix multiplication and pooling."""

from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from relay_patterns.emit.window_axis import Padding, Pair, compute_same_padding, split_padding
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Reshape, Transpose
from relay_patterns.ops.linear.convolution import Conv2d, DepthwiseConv2d, TransposeConv2d
from relay_patterns.ops.linear.matmul import Dense
from relay_patterns.ops.linear.weighted import quantize_channel_scales
from relay_patterns.ops.sampling.pooling import AveragePool, MaxPool
from tir_passes.hardware.accelerator import Rounding
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite.operation import TfliteOp, register_converter


@register_converter("CONV_2D", "DEPTHWISE_CONV_2D")
def convert_convolution(op: TfliteOp) -> Tensor:
    x, weights = op.inputs[:2]
    is_depthwise = op.code == "DEPTHWISE_CONV_2D"
    if is_depthwise:
        weights = transpose_tensor(op, weights, (3, 1, 2, 0))
    stage_inputs, fields = _build_output_stage(op, x)
    dilation = op.options.dilationHFactor, op.options.dilationWFactor
    extent = ((weights.shape[1] - 1) * dilation[0] + 1, (weights.shape[2] - 1) * dilation[1] + 1)
    operator_class = DepthwiseConv2d if is_depthwise else Conv2d
    operator = operator_class(
        stride=get_stride(op), dilation=dilation, padding=compute_padding(op, x.shape, extent), **fields
    )
    return op.add_node(operator, x, weights, *stage_inputs)


@register_converter("TRANSPOSE_CONV")
def convert_transpose_conv(op: TfliteOp) -> Tensor:
    _, weights, x = op.inputs[:3]
    stage_inputs, fields = _build_output_stage(op, x, bias_index=3)
    operator = TransposeConv2d(stride=get_stride(op), padding=compute_transposed_padding(op), **fields)
    return op.add_node(operator, x, weights, *stage_inputs)


def compute_transposed_padding(op: TfliteOp) -> Padding:
    output_shape_input, weights, x = op.inputs[:3]
    shape = op.outputs[0].shape if output_shape_input.data is None else tuple(output_shape_input.data.tolist())
    top, left, _, _ = compute_padding(op, shape, weights.shape[1:3])
    height, width = ((x.shape[axis] - 1) * get_stride(op)[axis - 1] + weights.shape[axis] for axis in (1, 2))
    return top, left, height - top - shape[1], width - left - shape[2]


@register_converter("FULLY_CONNECTED")
def convert_fully_connected(op: TfliteOp) -> Tensor:
    x, weights = op.inputs[:2]
    if op.options.weightsFormat != schema.FullyConnectedOptionsWeightsFormat.DEFAULT:
        raise Refusal("The weights are shuffled for a mobile processor. Export them in the default format.")
    if op.options.quantSpec is not None and len(op.options.quantSpec):
        raise Refusal("It has a custom quantization scheme (quantSpec). Convert it with full-integer quantization.")
    stage_inputs, fields = _build_output_stage(op, x)
    depth = weights.shape[-1]
    if not op.options.keepNumDims and x.shape != (x.size // depth, depth):
        x = op.graph.apply_op(Reshape((x.size // depth, depth)), x, name=f"{x.name}/rows", quantization=x.quantization)
    return op.add_node(Dense(**fields), x, weights, *stage_inputs)


@register_converter("BATCH_MATMUL")
def convert_batch_matmul(op: TfliteOp) -> Tensor:
    def swap_last_axes(tensor: Tensor) -> Tensor:
        rank = len(tensor.shape)
        return transpose_tensor(op, tensor, (*range(rank - 2), rank - 1, rank - 2))

    x, y = op.inputs
    if op.get_scales(1).size > 1 and op.get_quantized_axis(1) != len(y.shape) - 1 - bool(op.options.adjY):
        raise Refusal(f"The scales of {y.name!r} are not along its output channels. Quantize it per tensor.")
    stage_inputs, fields = _build_output_stage(op, x)
    return op.add_node(
        Dense(**fields),
        swap_last_axes(x) if op.options.adjX else x,
        y if op.options.adjY else swap_last_axes(y),
        *stage_inputs,
    )


@register_converter("MAX_POOL_2D", "AVERAGE_POOL_2D")
def convert_pool(op: TfliteOp) -> Tensor:
    [x] = op.inputs
    size = op.options.filterHeight, op.options.filterWidth
    operator_class = MaxPool if op.code == "MAX_POOL_2D" else AveragePool
    return op.add_node(
        operator_class(
            size=size,
            stride=get_stride(op),
            padding=compute_padding(op, x.shape, size),
            clamp=op.get_output_clamp(),
        ),
        x,
    )


def _build_output_stage(op: TfliteOp, x: Tensor, bias_index: int = 2) -> tuple[list[Tensor], Any]:
    """Return [bias, multiplier, shift], and the fields common to all `Weighted` operators."""
    weights, output = op.inputs[1], op.outputs[0]
    scales = op.get_scales(1)
    if not (x.quantization and output.quantization and scales.size):
        raise Refusal("An operand has no quantization. Convert the model with full integer quantization.")
    bias = _get_bias(op, x, bias_index)
    is_matmul = op.code in ("FULLY_CONNECTED", "BATCH_MATMUL")
    # The other kernels ignore the weight zero point.
    uses_weight_zero_point = scales.size == 1 and (is_matmul or x.dtype == "uint8")
    rounds_once = op.code == "FULLY_CONNECTED" and x.dtype == "uint8"  # Only LiteRT has this kernel.
    factors = scales.astype(np.float64) * x.quantization.scale / output.quantization.scale
    if rounds_once:
        # If the factor can produce ties, round them away from zero.
        factors *= 1 + 2**-30 * (np.frexp(factors)[0] * 2**31 % 1 == 0)
    has_int64_bias = bias.dtype == "int64"
    fields = {
        "dtype": output.dtype,
        "input_zero": x.quantization.zero_point,
        "weight_zero": weights.quantization.zero_point if uses_weight_zero_point else 0,
        "output_zero": output.quantization.zero_point,
        "rounding": Rounding.NATURAL if has_int64_bias or rounds_once else Rounding.DOUBLE,
        "clamp": op.get_output_clamp(),
    }
    return [bias, *quantize_channel_scales(factors, reduce_to_int16=has_int64_bias)], fields


def _get_bias(op: TfliteOp, x: Tensor, index: int) -> Tensor:
    """Return the bias in the dtype of TFLite's accumulator."""
    bias: Tensor | None = op.inputs[index] if index < len(op.inputs) else None
    if bias is None:
        has_bias_type_option = op.code in ("CONV_2D", "FULLY_CONNECTED")
        is_int32 = x.dtype != "int16" or (
            has_bias_type_option and op.options.quantizedBiasType == schema.TensorType.INT32
        )
        return make_constant(np.zeros(1, np.int32 if is_int32 else np.int64), "bias")
    if bias.data is None:
        return bias
    return make_constant(bias.data.reshape(-1).astype(np.int32 if bias.dtype == "int32" else np.int64), bias.name)


def transpose_tensor(op: TfliteOp, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if x.data is None:
        return op.graph.apply_op(Transpose(axes), x, name=f"{x.name}/transposed", quantization=x.quantization)
    data = np.ascontiguousarray(x.data.transpose(axes))
    return replace(x, shape=data.shape, data=data)


def get_stride(op: TfliteOp) -> Pair:
    return op.options.strideH, op.options.strideW


def compute_padding(op: TfliteOp, shape: tuple[int, ...], extent: Pair) -> Padding:
    if op.options.padding == schema.Padding.VALID:
        return 0, 0, 0, 0
    top, left, bottom, right = split_padding(compute_same_padding(shape[1:3], extent, get_stride(op), (1, 1)))
    return top, left, bottom, right
