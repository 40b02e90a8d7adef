"""Import of valid, unusual and invalid TFLite files."""

import numpy as np
import pytest

import tvm_npu
from relay_patterns import limits
from tests.models import TfliteBuilder, assert_exact, assert_outputs_equal
from tests.samples import SHAPES, add_dense, make_stateful_model, save_model
from tvm_npu import Refusal
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.reference import LITERT, MICRO, run_reference
from tvm_npu.runtime.executor import generate_random_inputs


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>Not found</title>", "not a TFLite file"),
        (SHAPES.read_bytes()[:3000], "malformed"),
    ],
    ids=["empty", "pointer", "page", "truncated"],
)
def test_non_model_file_is_refused(tmp_path, content, cause):
    with pytest.raises(Refusal, match=cause):
        tvm_npu.load(save_model(tmp_path, content))


@pytest.mark.parametrize("name", ["MODÈLE final.TFLITE", "model.bin"])
def test_format_is_detected_from_content(tmp_path, name):
    assert len(tvm_npu.partition(save_model(tmp_path, SHAPES.read_bytes(), name)).regions) == 1


def build_single_op_model(code, input_fields=None, output_fields=None, **options):
    builder = TfliteBuilder()
    return builder.serialize_model(
        builder.add_op(
            code,
            [builder.add_input(**{"shape": (1, 4)} | (input_fields or {}))],
            builder.add_tensor(**{"shape": (1, 4)} | (output_fields or {})),
            **options,
        )
    )


def build_float_dense_model(weight_type):
    builder = TfliteBuilder()
    x = builder.add_input((1, 4), "float32")
    return builder.serialize_model(
        builder.add_op(
            "FULLY_CONNECTED", [x, builder.add_constant(np.ones((4, 4)), weight_type), None], builder.add_tensor_like(x)
        )
    )


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (build_float_dense_model("float32"), "(?s)float model.*representative_dataset"),
        (build_float_dense_model("int8"), "(?s)dynamic-range.*representative_dataset"),
        (build_single_op_model("ethos-u", custom=b"\1"), "already compiled"),
        (build_single_op_model("MyFft", custom=b"\1"), "'MyFft' \\(custom\\)"),
        (build_single_op_model("RFFT2D"), "no kernel for these operators: RFFT2D"),
        (build_single_op_model("RELU", {"scale": 1e36, "name": "padded"}), "'padded' has the scale 1e\\+36"),
        (build_single_op_model("RELU", {"scale": np.nan}), "has the scale nan"),
        (build_single_op_model("RELU", {"zero_point": 300}), "zero point 300"),
        (build_single_op_model("RELU", {"shape": (1 << 20, 1 << 20)}), "the limit is"),
        (
            build_single_op_model("RELU", output_fields={"shape": (1, 5)}),
            "int8\\[1, 4\\], but the file declares int8\\[1, 5\\]",
        ),
        (build_single_op_model("CONV_2D"), "Operator 0 \\(CONV_2D, computing 't1'\\) has invalid operands"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal_names_cause(model, cause):
    with pytest.raises(Refusal, match=cause):
        import_tflite(model)


def test_empty_outputs_are_refused(tmp_path):
    builder = TfliteBuilder()
    with pytest.raises(Refusal, match="Every output is empty"):
        tvm_npu.load(save_model(tmp_path, builder.serialize_model(builder.add_input((0, 4)))))


def test_operator_count_over_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPERATORS", 5)
    with pytest.raises(Refusal, match="9 operators; the limit is 5"):
        tvm_npu.load(SHAPES)


def test_malformed_files_are_imported_or_refused():
    rng, original, refusal_count = np.random.default_rng(0), make_stateful_model(), 0
    for _ in range(300):
        data = np.frombuffer(original, np.uint8).copy()
        data[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        try:
            import_tflite(data.tobytes())
        except Refusal:
            refusal_count += 1
    assert 0 < refusal_count < 300


def test_dynamic_batch_defaults_to_one():
    graph = import_tflite(build_single_op_model("RELU", {"shape": (-1, 4)}, {"shape": (-1, 4)}))
    assert graph.inputs[0].shape == graph.outputs[0].shape == (1, 4)


def test_resource_variables_persist_across_runs():
    assert_exact(make_stateful_model(), runs=6)


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -50), ("int16", 0)])
def test_svdf_state_persists_across_runs(dtype, zero_point):
    builder = TfliteBuilder()
    x, scale_divisor = builder.add_input((2, 10), zero_point=-3), 256 if dtype == "int16" else 1
    state = builder.add_tensor((2, 8 * 5), dtype, 0.04 / scale_divisor, zero_point, variable=True)
    time_weights = builder.add_constant(builder.rng.integers(-127, 128, (8, 5)), dtype, scale=0.005)
    inputs = [x, builder.add_weights((8, 10)), time_weights, builder.add_bias(state, time_weights, 4), state]
    result = builder.add_op(
        "SVDF", inputs, builder.add_tensor((2, 4), scale=0.08, zero_point=9), rank=2, fusedActivationFunction="RELU"
    )
    assert_exact(builder.serialize_model(result), runs=8)


def test_reference_prefers_tflite_micro_per_operator():
    """TFLite-Micro has no uint8 dense layer, and rounds the int8 one differently from LiteRT."""
    int8_builder, mixed_builder = TfliteBuilder(), TfliteBuilder()
    int8_model = int8_builder.serialize_model(add_dense(int8_builder, int8_builder.add_input((300, 8)), 64))
    mixed_model = mixed_builder.serialize_model(
        add_dense(mixed_builder, mixed_builder.add_input((300, 8)), 64),
        add_dense(mixed_builder, mixed_builder.add_input((1, 8), "uint8"), 4, "uint8"),
    )
    [inputs] = generate_random_inputs(import_tflite(mixed_model).inputs, 1, seed=0)
    micro, litert = (run_reference(int8_model, [inputs[:1]], engine=engine)[0].outputs for engine in (MICRO, LITERT))
    assert not np.array_equal(micro, litert)
    with pytest.raises(Refusal, match="cannot run this model"):
        run_reference(mixed_model, [inputs], engine=MICRO)
    assert_outputs_equal(run_reference(mixed_model, [inputs])[0].outputs[:1], micro)
