"""Einsum, operators with indices, three spatial axes and the less common functions, against ONNX Runtime."""

import numpy as np
import pytest

from tests.frontends.onnx.models import OnnxModelBuilder, assert_close, run_onnx_runtime, save_model
from tvm_npu.frontends import read_graph
from tvm_npu.runtime.executor import GraphRunner


def assert_import_matches(builder, outputs, directory):
    """Compare the imported graph with ONNX Runtime on the builder's samples, without compiling it."""
    model = builder.build_model(*outputs)
    results = GraphRunner(read_graph(save_model(model, directory))).run(*builder.samples.values())
    for name, actual, expected in zip(outputs, results, run_onnx_runtime(model, builder.samples), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, err_msg=name, strict=True)


def test_einsum(tmp_path):
    builder = OnnxModelBuilder()
    cases = {
        "...ij,jk": [(2, 3, 4), (4, 2)],
        "iij->j": [(3, 3, 2)],
        "a,b,ab->ba": [(2,), (3,), (2, 3)],
    }
    outputs = [
        builder.add_op("Einsum", *map(builder.add_input, shapes), equation=equation)
        for equation, shapes in cases.items()
    ]
    assert_import_matches(builder, outputs, tmp_path)


def test_quantized_operators_run_on_npu(tmp_path):
    builder = OnnxModelBuilder()
    add, x, volume = builder.add_op, builder.add_input((1, 4, 2, 6)), builder.add_input((1, 4, 5, 4, 3))
    outputs = [
        add("Einsum", x, x, equation="bqhd,bkhd->bhqk"),
        add("GatherElements", x, builder.rng.integers(-6, 6, (1, 3, 2, 2)), axis=3),
        add("GatherND", x, np.array([[0, -1], [0, 2]])),
        add("ScatterND", x, np.array([[0, 3], [0, 1]]), builder.add_input((2, 2, 6), 0.02)),
        add("ScatterElements", x, np.array([[[[2, 0]]]]), builder.add_input((1, 1, 1, 2)), axis=1),
        add("CumSum", x, np.array(1), exclusive=1, reverse=1),
        add(
            "Conv",
            volume,
            builder.add_weights((3, 4, 2, 3, 2)),
            builder.generate_floats(3),
            pads=[1, 1, 0, 0, 1, 1],
            strides=[2, 1, 1],
        ),
        add("Conv", volume, builder.add_weights((4, 2, 2, 1, 1)), group=2, dilations=[2, 1, 1]),
        add("MaxPool", volume, kernel_shape=[2, 2, 2], strides=[2, 2, 1], pads=[1, 0, 0, 0, 0, 1]),
        *(add(code, x) for code in ("Selu", "Softsign", "Sign", "ThresholdedRelu", "Shrink", "Atan", "Sinh")),
        add("Celu", x, alpha=0.7),
    ]
    assert_close(builder.build_model(*map(builder.add_quantize, outputs)), tmp_path)


def test_computed_indices(tmp_path):
    builder = OnnxModelBuilder()
    add, x, indices = builder.add_op, builder.add_input((5, 4), 1), builder.add_raw_input((2, 2), "int64")
    builder.samples[indices] = np.array([[3, -1], [-4, 2]])
    outputs = [
        *add("TopK", x, [3], axis=0, largest=0, outputs=2),
        add("GatherElements", x, indices),
        add("GatherND", x, indices),
        add("ScatterND", x, indices, builder.generate_floats(2)),
        add("ScatterElements", x, indices, builder.generate_floats(2, 2), axis=1),
        add("OneHot", indices, np.array(4), np.float32([0.5, 2]), axis=1),
        add("Trilu", add("Hardmax", x, axis=0), np.array(1), upper=0),
    ]
    assert_import_matches(builder, outputs, tmp_path)


def test_float_functions(tmp_path):
    builder = OnnxModelBuilder(opset=23)
    add, x = builder.add_op, builder.add_input((2, 4, 3, 2), 0.007)
    outputs = [
        *(add(code, x) for code in ("Tan", "Asin", "Acos", "Cosh", "MeanVarianceNormalization")),
        *(add(code, x, [1]) for code in ("ReduceL1", "ReduceSumSquare", "ReduceLogSumExp", "ReduceProd")),
        add("GroupNormalization", x, builder.generate_floats(4), builder.generate_floats(4), num_groups=2),
        add("RMSNormalization", x, builder.generate_floats(2)),
        add("LpNormalization", x, axis=1),
        add("LRN", x, size=3, alpha=0.5),
        add("Mean", x, x, builder.generate_floats(2)),
    ]
    assert_import_matches(builder, outputs, tmp_path)


def test_shape_arithmetic_is_folded(tmp_path):
    builder = OnnxModelBuilder()
    add, x = builder.add_op, builder.add_input((2, 3, 4))
    shape = add("Shape", x)
    rows = add("Sub", add("ReduceSum", shape), add("Abs", add("Neg", add("Pow", np.array([3]), np.array([1])))))
    columns = add("Div", add("ReduceProd", shape), rows)
    y = add("Reshape", x, add("Concat", rows, columns, add("Div", add("Size", x), np.array([24])), axis=0))
    assert assert_close(builder.build_model(builder.add_quantize(y)), tmp_path).graph.outputs[0].shape == (6, 4, 1)


@pytest.mark.parametrize(
    "code, gate_count, attributes",
    [
        ("LSTM", 4, {"clip": 0.8, "input_forget": 1}),
        ("LSTM", 4, {"activations": ["Sigmoid", "Relu", "Tanh"]}),
        ("RNN", 1, {"direction": "reverse"}),
    ],
)
def test_recurrent_variants(code, gate_count, attributes, tmp_path):
    builder = OnnxModelBuilder()
    floats = builder.generate_floats
    inputs = [
        builder.add_input((3, 2, 4)),
        floats(1, 5 * gate_count, 4),
        floats(1, 5 * gate_count, 5),
        floats(1, 10 * gate_count),
    ]
    peepholes = ["", "", "", floats(1, 15)] if code == "LSTM" else []
    assert_import_matches(
        builder, builder.add_op(code, *inputs, *peepholes, outputs=2, hidden_size=5, **attributes), tmp_path
    )
