"""SVDF: a dense layer whose recent outputs are stored as state and filtered along the time axis."""

from dataclasses import replace

import numpy as np

from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.float_ops import FloatDense
from relay_patterns.ops.cpu.float_windows import FloatSum
from relay_patterns.ops.layout import Concatenate, Reshape, Slice, Transpose
from relay_patterns.ops.linear.convolution import DepthwiseConv2d
from relay_patterns.ops.linear.matmul import Dense
from relay_patterns.ops.linear.weighted import quantize_channel_scales
from relay_patterns.ops.tables.table import Table
from relay_patterns.qdq import layers
from relay_patterns.qdq.indexing import build_axis_slice
from relay_patterns.shapes import make_axis_index
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite.floats import apply_fused_activation
from tvm_npu.frontends.tflite.operation import TfliteOp, register_converter, register_float_converter


@register_converter("SVDF")
def convert_svdf(op: TfliteOp) -> Tensor:
    """Convert SVDF. As in TFLite's integer kernel, the only activation is saturation to the output range."""
    x, feature_weights, time_weights, bias, state = op.inputs
    [output] = op.outputs
    if not output.quantization or time_weights.data is None:
        raise Refusal("It needs a quantized output and constant weights. Convert it with full-integer quantization.")
    (batch, _), (filters, memory_size) = x.shape, time_weights.shape
    units, state_zero_point = filters // op.options.rank, state.quantization.zero_point
    zero_bias = make_constant(np.zeros(1, np.int32), "bias")

    def add_node(operator: Operator, *args: Tensor) -> Tensor:
        return op.graph.apply_op(operator, *args, name=f"{output.name}/{len(op.graph.nodes)}")

    def compute_scales(input_index: int, weights_index: int, output_scale: float) -> tuple[Tensor, Tensor]:
        return quantize_channel_scales(
            op.get_scales(input_index) * op.get_scales(weights_index) / np.float32(output_scale)
        )

    dense = Dense(dtype=state.dtype, input_zero=x.quantization.zero_point)
    features = add_node(dense, x, feature_weights, zero_bias, *compute_scales(0, 1, state.quantization.scale))
    if state_zero_point:  # TFLite adds the zero point after clamping, and the sum wraps around.
        features = add_node(
            Table(), features, make_constant((np.arange(-128, 128) + state_zero_point).astype(np.int8), "offset")
        )
    shifted_state = add_node(Reshape((batch, filters, memory_size)), state)
    shifted_state = add_node(Slice.from_index(shifted_state.shape, make_axis_index(2, slice(1, None))), shifted_state)
    history = add_node(Concatenate(2), shifted_state, add_node(Reshape((batch, filters, 1)), features))
    op.update_variable(4, add_node(Reshape(state.shape), history))

    tap_count = op.options.rank * memory_size
    series = add_node(Transpose((0, 1, 3, 2)), add_node(Reshape((batch, 1, units, tap_count)), history))
    kernel = replace(
        time_weights, shape=(units, 1, tap_count, 1), data=time_weights.data.reshape(units, 1, tap_count, 1)
    )
    time_filter = DepthwiseConv2d(
        dtype=output.dtype, input_zero=state_zero_point, output_zero=output.quantization.zero_point
    )
    filtered = add_node(
        time_filter, series, kernel, bias or zero_bias, *compute_scales(4, 2, output.quantization.scale)
    )
    return op.add_node(Reshape((batch, units)), filtered)


@register_float_converter("SVDF")
def convert_float_svdf(op: TfliteOp) -> Tensor:
    (x, feature_weights, time_weights, bias, state), builder = op.inputs, op.builder
    batch, (filters, memory_size) = x.shape[0], time_weights.shape
    features = layers.build_reshape(builder, builder.apply_op(FloatDense(), x, feature_weights), (batch, filters, 1))
    retained = build_axis_slice(
        builder, layers.build_reshape(builder, state, (batch, filters, memory_size)), 2, slice(1, None)
    )
    history = builder.apply_op(Concatenate(2), retained, features)
    op.update_variable(4, builder.apply_op(Reshape(state.shape), history))
    filtered = builder.apply_op(FloatSum(axes=(2,)), builder.apply_formula("float_mul", history, time_weights))
    groups = layers.build_reshape(builder, filtered, (batch, filters // op.options.rank, op.options.rank))
    result = builder.apply_op(FloatSum(axes=(2,)), groups)
    return apply_fused_activation(op, builder.apply_formula("float_add", result, bias) if bias else result)
