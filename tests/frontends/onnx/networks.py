"""Equivalent TFLite and ONNX models. The ONNX model is NCHW with QDQ pairs, as quantizers emit it."""

import numpy as np

from tests import models as tflite
from tests.frontends.onnx.models import OnnxModelBuilder
from tvm_npu.frontends.tflite import file

_TO_NCHW = (0, 3, 1, 2)


def build_residual_network():
    builder = tflite.TfliteBuilder()

    def add_conv(x, channels, size, stride=1, depthwise=False, **options):
        _, height, width, depth = builder.get_shape(x)
        w = (
            builder.add_weights((1, size, size, depth), axis=3)
            if depthwise
            else builder.add_weights((channels, size, size, depth), axis=0)
        )
        y = builder.add_tensor(
            (1, height // stride, width // stride, channels), scale=builder.rng.uniform(0.1, 0.2), zero_point=-9
        )
        options |= {"strideH": stride, "strideW": stride} | ({"depthMultiplier": 1} if depthwise else {})
        return builder.add_op(
            "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D", [x, w, builder.add_bias(x, w)], y, **options
        )

    x = add_conv(builder.add_input((1, 32, 32, 3)), 16, 3, stride=2, fusedActivationFunction="RELU6")
    y = add_conv(x, 16, 3, depthwise=True)
    y = add_conv(
        builder.add_op("LOGISTIC", [y], builder.add_tensor(builder.get_shape(y), scale=1 / 256, zero_point=-128)), 16, 1
    )
    y = builder.add_op("ADD", [x, y], builder.add_tensor(builder.get_shape(x), scale=0.07, zero_point=-100))
    y = builder.add_op(
        "MEAN", [y, builder.add_constant([1, 2])], builder.add_tensor((1, 16), scale=0.02, zero_point=-128)
    )
    w = builder.add_weights((10, 16))
    y = builder.add_op("FULLY_CONNECTED", [y, w, builder.add_bias(y, w)], builder.add_tensor((1, 10), scale=0.1))
    return builder.serialize_model(
        builder.add_op("SOFTMAX", [y], builder.add_tensor((1, 10), scale=1 / 256, zero_point=-128), beta=1.0)
    )


def convert_tflite_to_onnx(data):
    """Return the ONNX equivalent of a TFLite classifier that uses only common operators."""
    source, builder = file.parse_model(data), OnnxModelBuilder(opset=17)
    graph = source.subgraphs[0]
    tensors = [file.decode_tensor(source, quantized) for quantized in graph.tensors]

    def get_scale_and_zero_point(index):
        x = tensors[index]
        return np.float32(x.quantization.scale), np.array(x.quantization.zero_point, x.dtype)

    def add_dequantized_constant(index, order=None):
        data = tensors[index].data.transpose(order)
        scales, zero_points = file.get_scales(graph.tensors[index]), file.get_zero_points(graph.tensors[index])
        return builder.add_op(
            "DequantizeLinear", data, scales.squeeze(), zero_points.astype(data.dtype).squeeze(), axis=0
        )

    def convert_operator(code, inputs, options, result):
        x, shape = float_values[inputs[0]], tensors[inputs[0]].shape
        if hasattr(options, "strideH"):
            window = {
                "strides": [options.strideH, options.strideW],
                "auto_pad": ["SAME_UPPER", "VALID"][options.padding],
            }
        if code == "CONV_2D":
            return builder.add_op(
                "Conv", x, add_dequantized_constant(inputs[1], _TO_NCHW), add_dequantized_constant(inputs[2]), **window
            )
        if code == "DEPTHWISE_CONV_2D":
            return builder.add_op(
                "Conv",
                x,
                add_dequantized_constant(inputs[1], (3, 0, 1, 2)),
                add_dequantized_constant(inputs[2]),
                group=shape[3],
                **window,
            )
        if code == "AVERAGE_POOL_2D":
            return builder.add_op("AveragePool", x, kernel_shape=[options.filterHeight, options.filterWidth], **window)
        if code == "FULLY_CONNECTED":
            return builder.add_op(
                "Gemm",
                builder.add_op("Flatten", x),
                add_dequantized_constant(inputs[1], (0, 1)),
                add_dequantized_constant(inputs[2]),
                transB=1,
            )
        if code == "PAD":
            return builder.add_op("Pad", x, tensors[inputs[1]].data[list(_TO_NCHW)].T.ravel().astype(np.int64))
        if code in ("MEAN", "RESHAPE"):
            return builder.add_op(
                "Reshape", builder.add_op("GlobalAveragePool", x) if code == "MEAN" else x, to_nchw(result.shape)
            )
        return builder.add_op(
            {"ADD": "Add", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}[code], *(float_values[i] for i in inputs)
        )

    def to_nchw(shape):
        return [shape[axis] for axis in _TO_NCHW] if len(shape) == 4 else list(shape)

    [input_index] = graph.inputs
    quantized = builder.add_raw_input(to_nchw(tensors[input_index].shape), tensors[input_index].dtype)
    float_values = {input_index: builder.add_op("DequantizeLinear", quantized, *get_scale_and_zero_point(input_index))}
    for operator in graph.operators:
        [index], options = operator.outputs, operator.builtinOptions
        y = convert_operator(file.get_operator_code(source, operator), list(operator.inputs), options, tensors[index])
        if activation := getattr(options, "fusedActivationFunction", 0):
            y = builder.add_op("Relu", y) if activation == 1 else builder.add_op("Clip", y, 0.0, 6.0)
        quantized = builder.add_op("QuantizeLinear", y, *get_scale_and_zero_point(index))
        float_values[index] = builder.add_op("DequantizeLinear", quantized, *get_scale_and_zero_point(index))
    builder.nodes.pop()
    return builder.build_model(quantized)
