"""Normalization, softmax and matrix products of int16 values are within 1 LSB of float64 arithmetic, on the NPU."""

import numpy as np
import onnx
import pytest

import tvm_npu
from tests.frontends.onnx.models import OnnxModelBuilder, save_model

INPUT_SCALE = np.float32(1.7e-4)


def assert_within_one_lsb(builder, y, real, inputs, directory, accelerator="ethos-u55-128", dtype="int16"):
    """Quantize `y` asymmetrically to the range of its `real` values, as ONNX Runtime's quantizer does."""
    limits, low, high = np.iinfo(dtype), min(real.min(), 0), max(real.max(), 0)
    scale = np.float32((high - low) / (limits.max - limits.min))
    zero_point = limits.min - round(low / scale)
    model = builder.build_model(builder.add_op("QuantizeLinear", y, scale, np.array(zero_point, dtype)))
    built = tvm_npu.build(save_model(model, directory), accelerator)
    assert not built.report["cpu_ops"]
    [actual] = built.run(*inputs)
    np.testing.assert_array_less(np.abs(actual - (real / scale + zero_point).clip(limits.min, limits.max)), 1.4)


def generate_rows(length, dtype="int16"):
    """Return rows with the smallest and the largest variances, outliers, and noise of several amplitudes."""
    limits, rng, is_first = np.iinfo(dtype), np.random.default_rng(0), np.arange(length) == 0
    rows = [np.full(length, -90), 7 + is_first, limits.max - is_first, np.where(is_first, limits.max, limits.min)]
    rows += [np.resize([limits.min, limits.max], length), np.zeros(length), is_first]
    rows += [rng.integers(limits.min >> shift, (limits.max >> shift) + 1, length) for shift in (0, 3, 6, 10, 13)]
    return np.array(rows, dtype)


@pytest.mark.parametrize(
    ("code", "length", "epsilon", "dtype", "accelerator"),
    [
        ("LayerNormalization", 24, 1e-5, "int16", "ethos-u55-128"),
        ("LayerNormalization", 768, 1e-12, "int16", "ethos-u55-128"),
        ("LayerNormalization", 24, 1e-9, "int8", "ethos-u55-128"),
        ("RMSNormalization", 200, 1e-12, "int16", "ethos-u85-256"),
    ],
)
def test_normalization_to_int16(code, length, epsilon, dtype, accelerator, tmp_path):
    builder, rows = OnnxModelBuilder(opset=23, dtype=dtype), generate_rows(length, dtype)
    gain, bias = builder.generate_floats(2, length)
    x, real = builder.add_input(rows.shape, INPUT_SCALE, zero_point=7), (rows - 7.0) * INPUT_SCALE
    if code == "LayerNormalization":
        y, real = builder.add_op(code, x, gain, bias, epsilon=epsilon), real - real.mean(1, keepdims=True)
    else:
        y, bias = builder.add_op(code, x, gain, epsilon=epsilon), 0
    real = real / np.sqrt((real**2).mean(1, keepdims=True) + np.float32(epsilon)) * gain + bias
    assert_within_one_lsb(builder, y, real, [rows], tmp_path, accelerator)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_group_normalization(dtype, tmp_path):
    builder, values = OnnxModelBuilder(dtype=dtype), generate_rows(18, dtype).reshape(1, 24, 3, 3)
    gain, bias = builder.generate_floats(2, 24)
    y = builder.add_op("GroupNormalization", builder.add_input(values.shape), gain, bias, num_groups=12)
    groups = values.reshape(12, -1) * 0.031
    real = (groups - groups.mean(1, keepdims=True)) / np.sqrt(groups.var(1, keepdims=True) + 1e-5)
    real = real.reshape(values.shape) * gain[:, None, None] + bias[:, None, None]
    assert_within_one_lsb(builder, y, real, [values], tmp_path, dtype=dtype)


def test_mean_square(tmp_path):
    builder, rows = OnnxModelBuilder(dtype="int16"), generate_rows(96)
    x = builder.add_input(rows.shape, INPUT_SCALE, zero_point=-900)
    y = builder.add_op("ReduceMean", builder.add_op("Pow", x, 2.0), [-1])
    assert_within_one_lsb(builder, y, (((rows + 900.0) * INPUT_SCALE) ** 2).mean(1, keepdims=True), [rows], tmp_path)


def compute_softmax(logits):
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("length", "dtype", "scale", "accelerator"),
    [(16, "int16", 2e-5, "ethos-u55-128"), (197, "int16", 4e-4, "ethos-u85-256"), (50, "int8", 0.1, "ethos-u55-128")],
)
def test_softmax_to_int16(length, dtype, scale, accelerator, tmp_path):
    builder, rows = OnnxModelBuilder(dtype=dtype), generate_rows(length, dtype)
    y = builder.add_op("Softmax", builder.add_input(rows.shape, scale))
    assert_within_one_lsb(builder, y, compute_softmax(rows * float(np.float32(scale))), [rows], tmp_path, accelerator)


@pytest.mark.parametrize("code", ["Add", "Where"])
def test_softmax_of_unquantized_masked_scores(code, tmp_path):
    builder, rows = OnnxModelBuilder(), generate_rows(12, "int8")
    x, is_visible = builder.add_input(rows.shape, 0.125), np.tri(12, dtype=bool)
    if code == "Add":
        logits, inputs = builder.add_op("Add", x, np.where(is_visible, 0, -np.inf).astype(np.float32)), [rows]
    else:
        builder.inputs.append(onnx.helper.make_tensor_value_info("mask", onnx.TensorProto.BOOL, rows.shape))
        logits, inputs = builder.add_op("Where", "mask", x, -np.inf), [rows, is_visible]
    real = compute_softmax(np.where(is_visible, rows * 0.125, -np.inf))
    assert_within_one_lsb(builder, builder.add_op("Softmax", logits), real, inputs, tmp_path, dtype="int8")


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_product_of_feature_maps_with_mask(dtype, tmp_path):
    builder, a = OnnxModelBuilder(dtype=dtype), generate_rows(40, dtype)[None]
    b, mask = builder.generate_integers((1, 40, 3), dtype), -builder.generate_floats(12, 3, low=0)
    product = builder.add_op("MatMul", builder.add_input(a.shape, 2**-7, -128), builder.add_input(b.shape, 2**-9, 101))
    real = (a + 128.0) @ (b - 101.0) / 2**16 + mask
    assert_within_one_lsb(builder, builder.add_op("Add", product, mask), real, [a, b], tmp_path, dtype=dtype)


def test_deep_product_with_asymmetric_result(tmp_path):
    """Sums beyond 32 bits have 15-bit multipliers, which are 2 LSB off at 65,535 steps from the zero point."""
    builder, rng = OnnxModelBuilder(dtype="int16"), np.random.default_rng(0)
    x, weights = rng.integers(32000, 32768, (4, 700), np.int16), rng.integers(120, 128, (700, 64), np.int8)
    scales = rng.uniform(0.01, 0.011, 64).astype(np.float32)
    dequantized = builder.add_op("DequantizeLinear", weights, scales, np.zeros(64, np.int8), axis=1)
    y = builder.add_op("MatMul", builder.add_input(x.shape, 2**-15, 0), dequantized)
    assert_within_one_lsb(builder, y, x.astype(float) @ weights * scales / 2**15, [x], tmp_path)
