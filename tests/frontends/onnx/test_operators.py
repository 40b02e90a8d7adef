"""Each case is a float computation between DequantizeLinear and QuantizeLinear."""

import ml_dtypes
import numpy as np
import pytest

from tests.frontends.onnx.models import OnnxModelBuilder, assert_close, run_onnx_runtime

SHAPE_2D, SHAPE_1D = (1, 4, 9, 8), (1, 4, 17)
CONTRIB_DOMAIN = "com.microsoft"


def add_conv(m, shape=SHAPE_2D, kernel=(6, 4, 3, 3), **attributes):
    return m.add_op("Conv", m.add_input(shape), m.add_weights(kernel), m.generate_floats(kernel[0]), **attributes)


def add_conv_transpose(m, shape=SHAPE_2D, kernel=(4, 3, 3, 3), **attributes):
    bias = m.generate_floats(kernel[1] * attributes.get("group", 1))
    return m.add_op("ConvTranspose", m.add_input(shape), m.add_weights(kernel, axis=1), bias, **attributes)


def make_pool_case(code, shape=SHAPE_2D, **attributes):
    return lambda m: m.add_op(code, m.add_input(shape), **{"kernel_shape": [3, 3], "strides": [2, 2]} | attributes)


def make_unary_case(code, *constants, shape=SHAPE_2D, **attributes):
    return lambda m: m.add_op(code, m.add_input(shape), *constants, **attributes)


def make_resize_case(scale, **attributes):
    return make_unary_case("Resize", "", np.array([1, 1, scale, scale], np.float32), **attributes)


def add_batch_norm(m, x, channels):
    return m.add_op(
        "BatchNormalization", x, *(m.generate_floats(channels) for _ in range(3)), m.generate_floats(channels, low=0.5)
    )


def add_decomposed_gelu(m):
    x = m.add_input(SHAPE_2D)
    return m.add_op("Mul", m.add_op("Mul", x, m.add_op("Add", m.add_op("Erf", m.add_op("Div", x, 2**0.5)), 1.0)), 0.5)


def add_shape_based_flatten(m):
    x = m.add_input(("batch", 4, 3, 3))
    batch = m.add_op("Unsqueeze", m.add_op("Gather", m.add_op("Shape", x), np.int64(0)), [0])
    half = m.add_op("Div", m.add_op("Mul", m.add_op("Constant", value_ints=[8]), [9]), [2])
    return m.add_op("Reshape", x, m.add_op("Concat", batch, half, axis=0))


def make_rnn_case(code, gate_count, direction_count=1, **attributes):
    def add_rnn(m):
        weights = (
            m.generate_floats(direction_count, gate_count * 3, 4),
            m.generate_floats(direction_count, gate_count * 3, 3),
            m.generate_floats(direction_count, gate_count * 6),
        )
        initial_state = m.generate_floats(direction_count, 2, 3)
        sequence, final_state = m.add_op(
            code, m.add_input((3, 2, 4)), *weights, "", initial_state, outputs=2, hidden_size=3, **attributes
        )
        return m.add_op("Add", sequence, final_state)

    return add_rnn


def add_conv_with_zero_scale(m):
    scales = np.array([0.01, 0, -0.004], np.float32)
    return m.add_op(
        "Conv",
        m.add_input(SHAPE_2D),
        m.add_op("DequantizeLinear", m.generate_integers((3, 4, 1, 1), "int8"), scales, axis=0),
        m.generate_floats(3),
    )


NPU_CASES = {
    "where": lambda m: m.add_op("Where", m.add_op("Less", m.add_input(SHAPE_2D), 0.5), m.add_input(SHAPE_2D), 2.0),
    "conv with zero-scale channel": add_conv_with_zero_scale,
    "conv with int4 weights": lambda m: m.add_op(
        "Conv",
        m.add_input(SHAPE_2D),
        m.add_op("DequantizeLinear", (m.generate_integers((2, 4, 3, 3), "int8") >> 4).astype(ml_dtypes.int4), 0.1),
    ),
    "conv with uneven pads": lambda m: add_conv(m, pads=[0, 2, 1, 0], strides=[2, 1]),
    "conv same upper": lambda m: add_conv(m, auto_pad="SAME_UPPER", strides=[2, 2]),
    "conv same lower": lambda m: add_conv(m, auto_pad="SAME_LOWER", strides=[2, 2]),
    "conv dilated in groups": lambda m: add_conv(m, kernel=(6, 2, 3, 3), group=2, dilations=[2, 1]),
    "depthwise": lambda m: add_conv(m, kernel=(8, 1, 3, 3), group=4),
    "conv 1-D": lambda m: add_conv(m, SHAPE_1D, (5, 4, 3), pads=[4, 0], dilations=[2]),
    "conv uint8 weights": lambda m: m.add_op("Conv", m.add_input(SHAPE_2D), m.add_weights((6, 4, 1, 1), dtype="uint8")),
    "conv with float weights quantized in the model": lambda m: m.add_op(
        "Conv", m.add_input(SHAPE_2D), m.add_qdq_pair(m.add_op("Identity", m.generate_floats(6, 4, 1, 1)))
    ),
    "conv, norm, clip and pool": lambda m: m.add_op(
        "MaxPool", m.add_op("Clip", add_batch_norm(m, add_conv(m), 6), 0.0, 6.0), kernel_shape=[2, 2]
    ),
    "pad then conv": lambda m: m.add_op(
        "Conv", m.add_op("Pad", m.add_input(SHAPE_2D), [0, 0, 1, 2, 0, 0, 0, 1]), m.add_weights((2, 4, 3, 3))
    ),
    "relu then conv": lambda m: m.add_op("Conv", m.add_op("Relu", m.add_input(SHAPE_2D)), m.add_weights((2, 4, 3, 3))),
    "deconv": lambda m: add_conv_transpose(m, strides=[2, 2], pads=[1, 0, 1, 1], output_padding=[1, 0]),
    "deconv same": lambda m: add_conv_transpose(m, strides=[2, 2], auto_pad="SAME_UPPER"),
    "deconv to a shape": lambda m: add_conv_transpose(m, strides=[2, 2], output_shape=[18, 16]),
    "deconv 1-D in groups": lambda m: add_conv_transpose(m, SHAPE_1D, (4, 3, 4), strides=[2], group=2),
    "gemm": lambda m: m.add_op(
        "Gemm", m.add_input((2, 9)), m.add_weights((5, 9)), m.generate_floats(5), transB=1, alpha=0.5, beta=2.0
    ),
    "gemm transposed": lambda m: m.add_op("Gemm", m.add_input((9, 2)), m.add_weights((9, 5), axis=1), transA=1),
    "matmul and bias": lambda m: m.add_op(
        "Add", m.add_op("MatMul", m.add_input((2, 3, 9)), m.add_weights((9, 5), 1)), m.generate_floats(5)
    ),
    "matmul of vector": lambda m: m.add_op("MatMul", m.add_input((9,)), m.add_weights((9, 5), axis=None)),
    "matmul of constant": lambda m: m.add_op("MatMul", m.add_weights((5, 9), axis=None), m.add_input((9, 3))),
    "attention scores": lambda m: m.add_op(
        "Div", m.add_op("MatMul", m.add_input((2, 5, 8)), m.add_input((2, 8, 5), 0.02, -9)), 2.8
    ),
    "max pool ceil": make_pool_case("MaxPool", ceil_mode=1),
    "max pool ceil into padding": make_pool_case("MaxPool", ceil_mode=1, kernel_shape=[2, 2], pads=[1, 1, 1, 1]),
    "max pool 1-D": make_pool_case("MaxPool", SHAPE_1D, kernel_shape=[4], strides=[3], pads=[1, 2]),
    "average": make_pool_case("AveragePool"),
    "average without pads": make_pool_case("AveragePool", pads=[1, 0, 1, 2]),
    "average with pads": make_pool_case("AveragePool", pads=[1, 0, 1, 2], count_include_pad=1),
    "average ceil with pads": make_pool_case("AveragePool", pads=[1, 1, 1, 1], count_include_pad=1, ceil_mode=1),
    "average over full input": make_pool_case("AveragePool", kernel_shape=[9, 8]),
    "global average": make_unary_case("GlobalAveragePool"),
    "global max": make_unary_case("GlobalMaxPool"),
    "mean": make_unary_case("ReduceMean", [-1, 1], keepdims=0),
    "sum": make_unary_case("ReduceSum", [2]),
    "add": lambda m: m.add_op("Relu", m.add_op("Add", m.add_input(SHAPE_2D), m.add_input(SHAPE_2D, 0.02, -30))),
    "add across types": lambda m: m.add_op("Add", m.add_input(SHAPE_2D), m.add_input((4, 1, 1), 0.02, dtype="uint8")),
    "add float constant": lambda m: m.add_op("Add", m.add_input(SHAPE_2D), m.generate_floats(4, 9, 8)),
    "subtract from constant": lambda m: m.add_op("Sub", m.add_weights((9, 8), axis=None), m.add_input(SHAPE_2D)),
    "multiply": lambda m: m.add_op("Mul", m.add_input(SHAPE_2D), m.add_input((1, 4, 1, 1), 0.004, -128)),
    "maximum": lambda m: m.add_op("Max", m.add_input(SHAPE_2D), m.add_input(SHAPE_2D, 0.02, -30)),
    "prelu": lambda m: m.add_op("PRelu", m.add_input(SHAPE_2D), m.generate_floats(4, 1, 1) / 2),
    "batch norm": lambda m: add_batch_norm(m, m.add_input(SHAPE_2D), 4),
    "decomposed gelu": add_decomposed_gelu,
    "image": lambda m: m.add_op("Div", m.add_op("Cast", m.add_raw_input(SHAPE_2D, "uint8"), to=1), 255.0),
    **{code: make_unary_case(code) for code in ("Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "Gelu", "Mish", "Abs")},
    **{code: make_unary_case(code, alpha=0.3) for code in ("LeakyRelu", "Elu")},
    "softmax": make_unary_case("Softmax", shape=(5, 3)),
    "softmax of channels": make_unary_case("Softmax", axis=1),
    "softmax with small probabilities": lambda m: m.add_op("Softmax", m.add_input((2, 100), 0.004)),
    "concat": lambda m: m.add_op("Concat", m.add_input(SHAPE_2D), add_conv(m, pads=[1, 1, 1, 1]), axis=-3),
    "split": lambda m: m.add_op("Sub", *m.add_op("Split", m.add_input(SHAPE_2D), outputs=2, axis=1, num_outputs=2)),
    "slice": make_unary_case("Slice", [-2, 1], [-99, 99], [3, 2], [-2, 3]),
    "gather": make_unary_case("Gather", [-1, 0, 2], axis=1),
    "pad with a value": make_unary_case("Pad", [0, 1, -1, 0, 0, 0, 2, 0], 1.3),
    "pad by reflection": make_unary_case("Pad", [0, 0, 2, 1, 0, 0, 1, 2], mode="reflect"),
    "expand": make_unary_case("Expand", [2, 1, 3], shape=(4, 1)),
    "depth to space": make_unary_case("DepthToSpace", shape=(1, 8, 3, 2), blocksize=2),
    "pixel shuffle": make_unary_case("DepthToSpace", shape=(1, 8, 3, 2), blocksize=2, mode="CRD"),
    "space to depth": make_unary_case("SpaceToDepth", shape=(1, 3, 4, 6), blocksize=2),
    "flatten by shape": add_shape_based_flatten,
    "nearest": make_resize_case(2, coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
    "nearest by a fraction": make_resize_case(1.5),
    "linear": make_resize_case(2, mode="linear"),
    "linear with align_corners": make_resize_case(2, mode="linear", coordinate_transformation_mode="align_corners"),
    "gru": make_rnn_case("GRU", 3, direction="reverse"),
    "gru as in PyTorch": make_rnn_case("GRU", 3, linear_before_reset=1),
    "lstm": make_rnn_case("LSTM", 4, 2, direction="bidirectional"),
}
FLOAT_CASES = {
    "int16 division": lambda m: m.add_op(
        "Div", m.add_input(SHAPE_2D, 1e-4, 0, "int16"), m.add_op("Add", m.add_input(SHAPE_2D, 1e-4, 0, "int16"), 9.0)
    ),
    "log softmax": make_unary_case("LogSoftmax", axis=1),
    "float weights": lambda m: m.add_op(
        "MatMul", m.add_op("Conv", m.add_input(SHAPE_2D), m.generate_floats(3, 4, 2, 2)), m.generate_floats(7, 2)
    ),
    "float deconv": lambda m: m.add_op(
        "ConvTranspose", m.add_input(SHAPE_2D), m.generate_floats(4, 2, 3, 3), strides=[2, 2]
    ),
    "float resize and softmax": lambda m: m.add_op(
        "Softmax", m.add_op("Resize", m.add_op("Sin", m.add_input(SHAPE_2D)), "", "", [1, 4, 13, 5], mode="linear")
    ),
}


@pytest.mark.parametrize("case", NPU_CASES)
def test_operator_runs_on_npu(case, tmp_path):
    m = OnnxModelBuilder()
    assert_close(m.build_model(m.add_quantize(NPU_CASES[case](m))), tmp_path)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
@pytest.mark.parametrize("case", ["conv with uneven pads", "add", "average with pads", "global average", "concat"])
def test_uint8_and_int16_activations(case, dtype, tmp_path):
    m = OnnxModelBuilder(dtype=dtype)
    assert_close(m.build_model(m.add_quantize(NPU_CASES[case](m))), tmp_path)


@pytest.mark.parametrize("case", ["conv with uneven pads", "add", "softmax", "Sigmoid", "global average", "prelu"])
def test_output_dtype_differs_from_input(case, tmp_path):
    m = OnnxModelBuilder()
    assert_close(m.build_model(m.add_quantize(NPU_CASES[case](m), "uint8")), tmp_path)


@pytest.mark.parametrize("case", FLOAT_CASES)
def test_float_subgraphs_run_on_cpu(case, tmp_path):
    m = OnnxModelBuilder()
    built = assert_close(m.build_model(m.add_quantize(FLOAT_CASES[case](m))), tmp_path, on_npu=False)
    assert any("float32" in str(op["reasons"]) for op in built.report["cpu_ops"])


@pytest.mark.parametrize("attributes", [{"count_include_pad": 0}, {"count_include_pad": 1}, {"ceil_mode": 1}])
def test_average_pool_with_equal_io_quantization(attributes, tmp_path):
    m = OnnxModelBuilder()
    y = make_pool_case("AveragePool", pads=[1, 1, 1, 1], **attributes)(m)
    assert_close(m.build_model(m.add_op("QuantizeLinear", y, 0.031, np.int8(7))), tmp_path)


def test_conv_with_float_output_accumulates_on_npu(tmp_path):
    m = OnnxModelBuilder()
    built = assert_close(m.build_model(add_conv(m)), tmp_path, on_npu=False)
    assert built.report["npu_regions"] == 1
    assert not any("conv" in op["op"] for op in built.report["cpu_ops"])


def test_opset_11_softmax_spans_trailing_axes(tmp_path):
    m = OnnxModelBuilder(opset=11)
    assert_close(m.build_model(m.add_quantize(m.add_op("Softmax", m.add_input((2, 3, 4))))), tmp_path)


def test_long_softmax_uses_model_output_scale(tmp_path):
    m = OnnxModelBuilder()
    model = m.build_model(
        m.add_op("QuantizeLinear", m.add_op("Softmax", m.add_input((200, 40), 0.2)), 1 / 255, np.int8(-128))
    )
    [actual], [expected] = assert_close(model, tmp_path).run(*m.samples.values()), run_onnx_runtime(model, m.samples)
    assert np.count_nonzero(actual != expected) <= 1  # With a scale of 1/256, about 200 values would differ.


def test_linear_resize_of_raw_integers(tmp_path):
    m = OnnxModelBuilder()
    assert_close(
        m.build_model(m.add_op("Resize", m.add_raw_input(SHAPE_2D, "uint8"), "", "", [1, 4, 18, 16], mode="linear")),
        tmp_path,
    )


def test_arg_max(tmp_path):
    m = OnnxModelBuilder()
    assert_close(m.build_model(m.add_op("ArgMax", m.add_input(SHAPE_2D), axis=1)), tmp_path)


def test_per_channel_activation_quantization(tmp_path):
    m = OnnxModelBuilder()
    parameters = m.generate_floats(4, low=0.1) / 50, m.generate_integers(4, "int8")
    x = m.add_op("QuantizeLinear", m.add_raw_input(SHAPE_2D, "float32"), *parameters)
    assert_close(m.build_model(m.add_op("DequantizeLinear", x, *parameters)), tmp_path, on_npu=False)


def test_quantization_rounds_ties_to_even(tmp_path):
    m = OnnxModelBuilder()
    model = m.build_model(m.add_op("QuantizeLinear", m.add_raw_input((9,), "float32"), 0.5, np.int8(1)))
    built = assert_close(model, tmp_path, on_npu=False)
    [quantized] = built.run(np.array([-1.25, -0.75, -0.25, 0.25, 0.26, 0.75, 1.25, 1e9, -1e9], np.float32))
    assert quantized.tolist() == [-1, -1, 1, 1, 2, 3, 3, 127, -128]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_qoperator_form(dtype, tmp_path):
    m = OnnxModelBuilder(dtype=dtype)

    def make_quantization(scale, zero_point=0):
        return np.float32(scale), np.array(zero_point + 128 * (dtype == "uint8"), dtype)

    def add_qoperator(code, *inputs, result, **attributes):
        domain = "" if code in ("QLinearConv", "QLinearMatMul") else CONTRIB_DOMAIN
        return m.add_op(code, *inputs, *result, domain=domain, **attributes), *result

    def make_weights(*shape, channels):
        return (
            m.generate_integers(shape, "int8"),
            m.generate_floats(channels, low=0.5) / 100,
            np.zeros(channels, np.int8),
        )

    x = m.add_raw_input(SHAPE_2D, dtype), *make_quantization(0.03, 5)
    bias = m.generate_integers(4, "int8").astype(np.int32) * 50
    y = (
        m.add_op(
            "QLinearConv", *x, *make_weights(4, 4, 3, 3, channels=4), *make_quantization(0.15), bias, pads=[1, 1, 1, 1]
        ),
        *make_quantization(0.15),
    )
    y = add_qoperator(
        "QLinearLeakyRelu",
        *add_qoperator("QLinearAdd", *x, *y, result=make_quantization(0.17, -3)),
        result=make_quantization(0.1, -70),
        alpha=0.2,
    )
    y = add_qoperator(
        "QLinearMul",
        *y,
        *add_qoperator("QLinearSigmoid", *x, result=make_quantization(1 / 256, -128)),
        result=make_quantization(0.08, -70),
    )
    y = (
        m.add_op("QLinearConcat", *make_quantization(0.07, -60), *x, *y, domain=CONTRIB_DOMAIN, axis=1),
        *make_quantization(0.07, -60),
    )
    y = add_qoperator(
        "QLinearAveragePool", *y, result=make_quantization(0.03, -60), kernel_shape=[3, 3], pads=[1, 1, 1, 1]
    )
    y = add_qoperator("QLinearGlobalAveragePool", *y, result=make_quantization(0.02, -60))
    y = add_qoperator(
        "QLinearMatMul",
        m.add_op("Flatten", y[0]),
        *y[1:],
        *make_weights(8, 6, channels=6),
        result=make_quantization(0.03),
    )
    y = add_qoperator(
        "QGemm", *y, *make_weights(4, 6, channels=4), bias, result=make_quantization(0.05), transB=1, alpha=0.7
    )
    y = add_qoperator("QLinearSoftmax", *y, result=make_quantization(1 / 256, -128), axis=-1, opset=13)
    assert_close(m.build_model(y[0]), tmp_path)
