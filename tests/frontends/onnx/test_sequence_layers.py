"""Normalizations, recurrent cells and float outputs, which quantizers leave in float32, run on the NPU."""

import numpy as np
import pytest

import tvm_npu
from tests.frontends.onnx.models import OnnxModelBuilder, assert_close, run_onnx_runtime, save_model
from tvm_npu.verification import verify


def add_decomposed_layer_norm(builder, x, quantizes_variance=False):
    deviations = builder.add_op("Sub", x, builder.add_op("ReduceMean", x, [-1]))
    variance = builder.add_op("ReduceMean", builder.add_op("Mul", deviations, deviations), [-1])
    variance = builder.add_qdq_pair(variance) if quantizes_variance else variance
    return builder.add_op("Div", deviations, builder.add_op("Sqrt", builder.add_op("Add", variance, 1e-5)))


def add_l2_normalization(builder, x):
    """Add `torch.nn.functional.normalize`, as it is exported."""
    norms = builder.add_op("Clip", builder.add_op("ReduceL2", x, [-1]), 1e-12)
    return builder.add_op("Div", x, builder.add_op("Expand", norms, [1, 6, 24]))


def add_unbiased_variance(builder, x, keepdims=1):
    deviations = builder.add_op("Sub", x, builder.add_op("ReduceMean", x, [-1]))
    return builder.add_op("Div", builder.add_op("ReduceSumSquare", deviations, [-1], keepdims=keepdims), 23.0)


def add_unbiased_normalization(builder, x):
    root = builder.add_op("Sqrt", builder.add_op("Add", add_unbiased_variance(builder, x), 1e-3))
    return builder.add_op("Div", builder.add_op("Sub", x, builder.add_op("ReduceMean", x, [-1])), root)


def add_batch_norm_prelu(builder, x):
    statistics = [builder.generate_floats(6, low=0.2) for _ in range(4)]
    return builder.add_op("PRelu", builder.add_op("BatchNormalization", x, *statistics), builder.generate_floats(6, 1))


NORMALIZATIONS = {
    "layer": lambda m, x: m.add_op("LayerNormalization", x, m.generate_floats(24), m.generate_floats(24)),
    "rms": lambda m, x: m.add_op("RMSNormalization", x, m.generate_floats(24)),
    "instance": lambda m, x: m.add_op("InstanceNormalization", x, m.generate_floats(6), m.generate_floats(6)),
    "decomposed": add_decomposed_layer_norm,
    "quantized variance": lambda m, x: add_decomposed_layer_norm(m, x, quantizes_variance=True),
    "l2": add_l2_normalization,
    "unbiased": add_unbiased_normalization,
    "variance": lambda m, x: add_unbiased_variance(m, x, keepdims=0),
    "standard deviation": lambda m, x: m.add_op("Sqrt", m.add_op("Add", add_unbiased_variance(m, x, 0), 1e-9)),
    "l2 norm": lambda m, x: m.add_op("ReduceL2", x, [-1]),
    "batch with prelu": add_batch_norm_prelu,
}


@pytest.mark.parametrize(
    ("name", "accelerator"), [*((name, "ethos-u55-128") for name in NORMALIZATIONS), ("layer", "ethos-u85-256")]
)
def test_normalization_runs_on_npu(name, accelerator, tmp_path):
    builder = OnnxModelBuilder(opset=23)
    model = builder.build_model(builder.add_quantize(NORMALIZATIONS[name](builder, builder.add_input((1, 6, 24)))))
    built = tvm_npu.build(save_model(model, tmp_path), accelerator)
    assert not built.report["cpu_ops"]
    # Rows with the smallest and the largest variances.
    values = np.int8(
        [
            [7 if name == "l2" else -90] * 24,
            [7] * 23 + [8],
            [100, 101] * 12,
            [-128, 127] * 12,
            [127] + [-128] * 23,
            range(24),
        ]
    )[None]
    [expected], [actual] = run_onnx_runtime(model, {"input0": values}), built.run(values)
    np.testing.assert_allclose(actual.astype(int), expected.astype(int), atol=1)


def test_floor_that_changes_rows_is_not_dropped(tmp_path):
    builder = OnnxModelBuilder()
    x = builder.add_input((40, 3))
    y = builder.add_op("Div", x, builder.add_op("Max", builder.add_op("ReduceL2", x, [-1]), 4.0))
    assert_close(builder.build_model(builder.add_quantize(y)), tmp_path, on_npu=False)


def test_function_with_transpose_inside_becomes_table(tmp_path):
    builder = OnnxModelBuilder()
    transposed = builder.add_op("Transpose", builder.add_op("Abs", builder.add_input((6, 24))))
    assert_close(builder.build_model(builder.add_quantize(builder.add_op("Sqrt", transposed))), tmp_path)


def add_recurrent_layer(builder, code, gate_count, x, weight_gain=0.3):
    """Return the sequence of hidden states, and the last one."""
    weights = [weight_gain * builder.generate_floats(1, gate_count * 8, depth) for depth in (5, 8)]
    bias = builder.generate_floats(1, gate_count * 16)
    return builder.add_op(code, x, *weights, bias, hidden_size=8, outputs=2)


def build_recurrent_model(code, gate_count, weight_gain=0.3, step_count=4):
    builder = OnnxModelBuilder()
    y, _ = add_recurrent_layer(builder, code, gate_count, builder.add_input((step_count, 1, 5)), weight_gain)
    return builder.build_model(builder.add_quantize(y))


@pytest.mark.parametrize(("code", "gate_count"), [("GRU", 3), ("LSTM", 4)])
def test_recurrent_cell_runs_on_npu(code, gate_count, tmp_path):
    assert_close(build_recurrent_model(code, gate_count, step_count=2), tmp_path)


def test_mean_over_time_steps_runs_on_npu(tmp_path):
    builder = OnnxModelBuilder()
    y, _ = add_recurrent_layer(builder, "RNN", 1, builder.add_input((3, 1, 5)))
    mean = builder.add_op("ReduceMean", builder.add_op("Relu", y), [0], keepdims=0)
    assert_close(builder.build_model(builder.add_quantize(mean)), tmp_path)


@pytest.mark.parametrize("weight_gain", [2, 4])  # With 4, the error on the samples is still below 0.4 LSB.
def test_cell_that_amplifies_errors_stays_in_float32(weight_gain, tmp_path):
    path = save_model(build_recurrent_model("RNN", 1, weight_gain, step_count=12), tmp_path)
    reasons = {node.op.name: reason for node, [reason] in tvm_npu.partition(path).reasons.items()}
    assert "amplify rounding errors" in reasons["qnn.float_tanh"].remedy


def test_float_input_and_state_of_cell_leave_only_projection_on_cpu(tmp_path):
    builder = OnnxModelBuilder()
    y, state = add_recurrent_layer(builder, "GRU", 3, builder.add_raw_input((3, 1, 5), "float32"))
    model = builder.build_model(builder.add_quantize(y), state)
    built = tvm_npu.build(save_model(model, tmp_path))
    reasons = {node.op.name: reason for node, [reason] in built.compilation.partition.reasons.items()}
    assert set(reasons) == {"qnn.float_dense", "qnn.float_add", "qnn.round_to_integer", "qnn.dequantize"}
    assert "ForceQuantizeNoInputCheck" in reasons["qnn.float_dense"].remedy
    for amplitude in (1, 1e6):  # The second one exceeds the range of the fixed-point values.
        x = builder.generate_floats(3, 1, 5) * np.float32(amplitude)
        actual, expected = built.run(x), run_onnx_runtime(model, {"input0": x})
        np.testing.assert_allclose(actual[0].astype(int), expected[0].astype(int), atol=1)
        np.testing.assert_allclose(actual[1], expected[1], atol=1e-3)


def test_verify_reports_that_cell_error_is_measured(tmp_path):
    path = save_model(build_recurrent_model("RNN", 1, step_count=2), tmp_path)
    result = verify(tvm_npu.build(path), path, count=1)
    assert result.is_exact
    assert "recurrent cells is measured" in str(result)


@pytest.mark.parametrize("keepdims", [0, 1])
def test_consecutive_means_run_on_npu(keepdims, tmp_path):
    builder = OnnxModelBuilder()
    mean = builder.add_op("ReduceMean", builder.add_input((2, 3, 4, 5)), [1], keepdims=keepdims)
    mean = builder.add_op("ReduceMean", mean, [2], keepdims=0)
    assert_close(builder.build_model(builder.add_quantize(mean)), tmp_path)


def test_float_mean_output_leaves_one_dequantization(tmp_path):
    builder = OnnxModelBuilder()
    model = builder.build_model(builder.add_op("ReduceMean", builder.add_input((1, 6, 24)), [1], keepdims=0))
    assert len(assert_close(model, tmp_path, on_npu=False).report["cpu_ops"]) == 1
