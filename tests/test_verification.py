"""A limit of the reference is reported as such, and a fault of the compiled model as a difference."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tvm_npu
from tests.models import TfliteBuilder
from tests.samples import save_model
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.reference import interpreters
from tvm_npu.reference.random_inputs import generate_valid_inputs
from tvm_npu.support.worker import Worker
from tvm_npu.verification import verify


def build_rescale_model(code, ratio):
    model = TfliteBuilder()
    x = model.add_input((1, 64), "int16", 1.0)
    options = {"alpha": 0.5} if code == "LEAKY_RELU" else {}
    inputs = [x, model.add_input((1, 64), "int16", 1.0)] if code == "MUL" else [x]
    return model.serialize_model(model.add_op(code, inputs, model.add_tensor((1, 64), "int16", 1 / ratio), **options))


def verify_model(directory, data, reference_data=None, runs=None):
    built = tvm_npu.build(save_model(directory, data))
    return verify(built, save_model(directory, reference_data or data, "reference.tflite"), runs)


@pytest.fixture
def hide_tflite_micro(tmp_path, monkeypatch):
    (tmp_path / "tflite_micro.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(interpreters, "_worker", Worker())


@pytest.mark.parametrize(("code", "ratio"), [("QUANTIZE", 70000), ("LEAKY_RELU", 70000), ("MUL", 16)])
def test_reference_overflow_is_reported(tmp_path, code, ratio):
    with pytest.raises(tvm_npu.Refusal, match="the reference overflows int32"):
        verify_model(tmp_path, build_rescale_model(code, ratio))


def test_large_ratio_saturates_and_verifies_without_overflow(tmp_path):
    data, x = build_rescale_model("QUANTIZE", 70000), np.arange(-32, 32, dtype=np.int16)[None]
    assert verify_model(tmp_path, data, runs=[[x]]).is_exact
    [actual] = tvm_npu.build(save_model(tmp_path, data)).run(x * 1000)
    np.testing.assert_array_equal(actual, np.clip(x.astype(np.int64) * 1000 * 70000, -32768, 32767))


def test_oversized_shift_in_reference_division_is_reported(tmp_path):
    model = TfliteBuilder()
    x, divisor = model.add_input((1, 4), scale=0.024), model.add_constant([68] * 4, "int8", scale=0.016)
    data = model.serialize_model(model.add_op("DIV", [x, divisor], model.add_tensor((1, 4), "int8", 0.05)))
    inputs = [np.full((1, 4), -1, np.int8)]
    assert tvm_npu.build(save_model(tmp_path, data)).run(*inputs)[0].tolist() == [[0] * 4]  # -0.44 steps
    with pytest.raises(tvm_npu.Refusal, match="the reference overflows int32"):
        verify_model(tmp_path, data, runs=[inputs])


def test_overflow_does_not_hide_other_differences(tmp_path):
    x = np.tile(np.int16([1, 30000]), (1, 32))
    result = verify_model(tmp_path, build_rescale_model("QUANTIZE", 70000), build_rescale_model("QUANTIZE", 2), [[x]])
    assert str(result).startswith("DIFFERENT")


@pytest.mark.usefixtures("hide_tflite_micro")
def test_missing_tflite_micro_is_reported(tmp_path):
    model = TfliteBuilder()
    x = model.add_input((16, 8))
    weights = model.add_constant(model.rng.integers(-1, 2, (16, 8)), "int8", scale=0.25)
    data = model.serialize_model(
        model.add_op("FULLY_CONNECTED", [x, weights, None], model.add_tensor_like(x, (16, 16)))
    )
    with pytest.raises(tvm_npu.Refusal, match="TFLite-Micro is missing"):
        verify_model(tmp_path, data)

    data = build_rescale_model("QUANTIZE", 0.5)
    result = verify_model(tmp_path, data)
    assert result.is_exact
    assert "LiteRT" in str(result)
    assert not verify_model(tmp_path, data, build_rescale_model("QUANTIZE", 0.25)).is_exact


def add_weighted_op(model, code, x, weights, shape, bias_dtype="int32", **options):
    bias = [model.add_bias(x, weights, dtype=bias_dtype)] * (code != "BATCH_MATMUL")
    inputs = [model.add_constant(shape), weights, x] if code == "TRANSPOSE_CONV" else [x, weights]
    dtype = "int16" if code == "TRANSPOSE_CONV" else "int8"
    return model.add_op(code, inputs + bias, model.add_tensor(shape, dtype, 0.1), **options)


def add_per_channel_matmul(model):
    return add_weighted_op(
        model, "BATCH_MATMUL", model.add_input((2, 3, 8)), model.add_weights((2, 8, 4), axis=2), (2, 3, 4)
    )


def add_int16_transposed_convolution(model):
    x, weights = model.add_input((1, 3, 3, 4), "int16"), model.add_weights((2, 3, 3, 4), axis=0)
    return add_weighted_op(model, "TRANSPOSE_CONV", x, weights, (1, 6, 6, 2), strideH=2, strideW=2, quantizedBiasType=2)


def add_int4_dense(model):
    weights = model.add_weights((64, 16), scale=0.05, axis=0)  # Each byte holds two weights.
    model.graph.tensors[weights].type, model.graph.tensors[weights].shape = schema.TensorType.INT4, [64, 32]
    return add_weighted_op(model, "FULLY_CONNECTED", model.add_input((16, 32)), weights, (16, 64))


def add_placeholder_batch(model):
    x, paddings = model.add_input((1, 8, 1, 4)), model.add_constant([[0, 0], [0, 0]])
    phases = model.add_op(
        "SPACE_TO_BATCH_ND", [x, model.add_constant([2, 1]), paddings], model.add_tensor((1, 4, 1, 4))
    )
    y = model.add_op("MUL", [phases, phases], model.add_tensor_like(phases))
    for index in (phases, y):
        model.graph.tensors[index].shapeSignature = [-1, 4, 1, 4]
    return y


def add_undefined_operands(model):
    a, b = model.add_input((1, 512), zero_point=9), model.add_input((512,), "int32")
    difference = model.add_op("SUB", [a, model.add_weights((512,), scale=0.05)], model.add_tensor_like(a))
    roots = [model.add_op(code, [difference], model.add_tensor_like(a)) for code in ("RSQRT", "SQRT")]
    quotient = model.add_op("DIV", [model.add_op("ADD", roots, model.add_tensor_like(a)), a], model.add_tensor_like(a))
    indices = model.add_op("SUB", [model.add_constant([7]), b], model.add_tensor_like(b))
    gathered = model.add_op("GATHER", [quotient, indices], model.add_tensor_like(a), axis=1)
    return model.add_op("ADD", [quotient, gathered], model.add_tensor_like(a))


@pytest.mark.parametrize(
    "add_layers",
    [
        add_per_channel_matmul,
        add_int16_transposed_convolution,
        add_int4_dense,
        add_placeholder_batch,
        add_undefined_operands,
    ],
)
def test_reference_fault_is_avoided(tmp_path, add_layers):
    model = TfliteBuilder()
    result = verify_model(tmp_path, model.serialize_model(add_layers(model)))
    assert result.is_exact, str(result)


def test_random_inputs_are_valid():
    model = TfliteBuilder()
    tokens, x, pixels = (
        model.add_input((2, 300), "int32"),
        model.add_input((2000,), zero_point=-100),
        model.add_input((600,), "float32"),
    )
    flat = model.add_op("RESHAPE", [tokens, model.add_constant([600])], model.add_tensor((600,), "int32"))
    outputs = [
        model.add_op("GATHER", [model.add_weights((50,), scale=0.05), flat], model.add_tensor((600,))),
        model.add_op("RSQRT", [x], model.add_tensor_like(x)),
        model.add_op("QUANTIZE", [pixels], model.add_tensor((600,), "uint8", 1)),
    ]
    [arrays] = generate_valid_inputs(import_tflite(model.serialize_model(*outputs)), 1, seed=0)
    extremes = [(array.min(), array.max()) for array in arrays]
    assert extremes[:2] == [(0, 49), (-100, 127)]
    assert extremes[2] == pytest.approx((0, 255), abs=3)


@pytest.mark.parametrize(("offset", "is_exact"), [(0.49999, True), (0.4, False)])
def test_float_rounding_is_not_a_difference(tmp_path, offset, is_exact):
    def build_island(offset):
        model = TfliteBuilder()
        x = model.add_input((1, 64), scale=1)
        real = model.add_op("DEQUANTIZE", [x], model.add_tensor((1, 64), "float32"))
        shifted = model.add_op("ADD", [real, model.add_constant([offset])], model.add_tensor_like(real))
        return model.serialize_model(model.add_op("QUANTIZE", [shifted], model.add_tensor_like(x)))

    result = verify_model(tmp_path, build_island(0.5), build_island(offset))
    assert (result.is_exact, "float32 rounding" in str(result)) == (is_exact, is_exact)


@pytest.mark.parametrize("code", ["TANH", "LOGISTIC"])
def test_sigmoid_of_tiny_scale_is_no_false_alarm(tmp_path, code):
    model = TfliteBuilder()
    x = model.add_input((1, 32), scale=3e-10)
    y = model.add_tensor((1, 32), "int8", *((1 / 128, 0) if code == "TANH" else (1 / 256, -128)))
    result = verify_model(tmp_path, model.serialize_model(model.add_op(code, [x], y)))
    assert result.is_exact, str(result)
