"""`tvm-npu evaluate` against the reference's own predictions."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

from examples.shapes.pictures import CLASSES, draw, quantized
from tests.models import TfliteBuilder
from tests.samples import SHAPES, make_stateful_model, save_model
from tvm_npu.cli.main import main
from tvm_npu.evaluation.batch_runner import BatchRunner
from tvm_npu.reference import run_reference


def evaluate_model(directory, model, *flags, **arrays):
    """Save each of `arrays` and pass it as the flag of its name. Return the JSON."""
    for name, array in arrays.items():
        np.save(directory / f"{name}.npy", array)
    array_flags = [f"--{name}={directory / name}.npy" for name in arrays]
    assert main(["evaluate", str(model), *array_flags, *map(str, flags), f"--json={directory}/out.json"]) == 0
    return json.loads((directory / "out.json").read_text())


def predict_classes(model, samples):
    return np.array([result.outputs[0].argmax() for result in run_reference(model, [[x] for x in samples])])


@pytest.fixture(scope="module")
def noisy_data():
    """Pictures with enough noise that the model misclassifies some, their labels, and TFLite-Micro's predictions."""
    rng = np.random.default_rng(0)
    pictures, labels = draw(150, rng)
    pictures = (pictures + rng.normal(0, 0.2, pictures.shape)).clip(0, 1).astype(np.float32)
    predictions = predict_classes(SHAPES.read_bytes(), quantized(pictures)[:, None])
    assert 0.3 < np.mean(predictions == labels) < 0.95
    return pictures, labels, predictions


@pytest.mark.parametrize("form", ["integers", "floats and one-hot labels"])
def test_accuracy_equals_reference(tmp_path, capsys, noisy_data, form):
    pictures, labels, predictions = noisy_data
    inputs, encoded_labels = (
        (quantized(pictures)[:, None], labels) if form == "integers" else (pictures, np.eye(4)[labels])
    )
    result = evaluate_model(tmp_path, SHAPES, inputs=inputs, labels=encoded_labels)
    assert (result["sample_count"], result["top1_accuracy"]) == (150, np.mean(predictions == labels))
    assert (result["reference_sample_count"], result["reference_agreement"]) == (32, 1)
    assert [row["accuracy"] for row in result["classes"]] == [np.mean(predictions[labels == i] == i) for i in range(4)]
    assert f"{result['top1_accuracy']:.2%}" in capsys.readouterr().out


@pytest.mark.parametrize("names", [[f"{index}_{name}" for index, name in enumerate(CLASSES)], ["0", "01", "002", "3"]])
def test_image_directory_equals_arrays(tmp_path, noisy_data, names):
    pictures, labels, predictions = (array[:40] for array in noisy_data)
    for index, (picture, label) in enumerate(zip(quantized(pictures), labels, strict=True)):
        (directory := tmp_path / "data" / names[label]).mkdir(parents=True, exist_ok=True)
        if index % 8:
            image = Image.fromarray((picture[..., 0].astype(int) + 128).astype(np.uint8))
            image.convert("RGB").save(directory / f"{index}.png")
        else:
            np.save(directory / f"{index}.npy", picture)
    (tmp_path / "data" / "README.txt").write_text("not a sample")
    result = evaluate_model(tmp_path, SHAPES, "--inputs", tmp_path / "data")
    assert (result["sample_count"], result["top1_accuracy"]) == (40, np.mean(predictions == labels))
    assert result["normalization"]["std"] == [pytest.approx(255)]


@pytest.mark.parametrize("is_sequence", [False, True])
def test_state_carries_over_only_in_sequence(tmp_path, is_sequence):
    model, samples = make_stateful_model(), np.random.default_rng(0).integers(-128, 128, (12, 1, 4), np.int8)
    consecutive = predict_classes(model, samples)
    independent = np.concatenate([predict_classes(model, [sample]) for sample in samples])
    assert (consecutive != independent).any()
    flags, labels = (["--sequence"], consecutive) if is_sequence else ([], independent)
    result = evaluate_model(tmp_path, save_model(tmp_path, model), *flags, inputs=samples, labels=labels)
    assert result["top1_accuracy"] == result["reference_agreement"] == 1


@pytest.mark.parametrize("flags", ["--streamed-input", "--external-inputs --resident-weights --board=corstone-320"])
def test_memory_options_do_not_change_accuracy(tmp_path, noisy_data, flags):
    pictures, _, predictions = (array[:20] for array in noisy_data)
    assert evaluate_model(tmp_path, SHAPES, *flags.split(), inputs=pictures, labels=predictions)["top1_accuracy"] == 1


def test_difference_from_reference_is_reported(tmp_path, capsys, monkeypatch, noisy_data):
    run_batch = BatchRunner.run_batch
    monkeypatch.setattr(BatchRunner, "run_batch", lambda self, inputs: [~x for x in run_batch(self, inputs)])
    result = evaluate_model(tmp_path, SHAPES, "--reference-samples=all", inputs=noisy_data[0][:40])
    assert (result["reference_sample_count"], result["reference_agreement"], result["top1_accuracy"]) == (40, 0, None)
    assert "DIFFER" in capsys.readouterr().out


def make_dense_models(scales, float_format):
    """Return a quantized model of dense layers with output `scales`, and its float form with other tensor names."""
    rng, integer, real = np.random.default_rng(0), TfliteBuilder(), TfliteBuilder()
    x, y = integer.add_input((1, 32), scale=1 / 128), real.add_input((1, 32), "float32")
    matrices = rng.integers(-127, 128, (len(scales), 32, 32), np.int8)
    for index, (scale, matrix) in enumerate(zip(scales, matrices, strict=True)):
        result = integer.add_tensor((1, 32), scale=scale, name=f"dense{index}")
        x = integer.add_op("FULLY_CONNECTED", [x, integer.add_constant(matrix, scale=0.002), None], result)
        result = real.add_tensor((1, 32), "float32", name=f"float{index}")
        y = real.add_op("FULLY_CONNECTED", [y, real.add_constant(matrix * 0.002, "float32"), None], result)
    if float_format == "tflite":
        return integer.serialize_model(x), real.serialize_model(y)
    helper, count = onnx.helper, len(scales)
    graph = helper.make_graph(
        [helper.make_node("MatMul", [f"float{i - 1}", f"w{i}"], [f"float{i}"]) for i in range(count)],
        "dense",
        *([helper.make_tensor_value_info(f"float{i}", onnx.TensorProto.FLOAT, ["batch", 32])] for i in (-1, count - 1)),
        [onnx.numpy_helper.from_array(np.float32(matrix.T * 0.002), f"w{i}") for i, matrix in enumerate(matrices)],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    return integer.serialize_model(x), model.SerializeToString()


@pytest.mark.parametrize("float_format", ["tflite", "onnx"])
def test_float_model_locates_clipping_layer(tmp_path, capsys, float_format):
    model, float_model = make_dense_models([0.02, 0.004, 0.02], float_format)
    samples = np.random.default_rng(1).uniform(-1, 1, (50, 32)).astype(np.float32)
    float_path = save_model(tmp_path, float_model, f"float.{float_format}")
    result = evaluate_model(tmp_path, save_model(tmp_path, model), "--float-model", float_path, inputs=samples)
    first, second, third = result["layers"]
    assert [layer["float_name"] for layer in result["layers"]] == ["float0", "float1", "float2"]
    assert first["rms_error_lsb"] == pytest.approx(12**-0.5, rel=0.1)  # That of rounding alone.
    assert (first["clipped_share"], third["clipped_share"]) == (0, 0)
    assert second["clipped_share"] > 0.1
    assert second["sqnr_loss_db"] > 20 > 2 > abs(third["sqnr_loss_db"])
    assert 0.3 < result["float_top1_agreement"] < 1
    assert "in fully_connected dense1" in " ".join(capsys.readouterr().out.split())


def test_invalid_data_is_refused(tmp_path, capsys):
    arrays = {"good": np.zeros((3, 32, 32, 1), np.int8), "unsigned": np.zeros((3, 32, 32, 1), np.uint8)}
    arrays |= {"short": np.zeros(2), "high": np.array([0, 1, 4]), "objects": np.array([{}, {}, {}])}
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    for name in ("two/a", "two/b", "corrupt/0"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / name / "a.png")
    (tmp_path / "corrupt/0/b.png").write_bytes(b"not an image")
    for flags, cause in (
        ("--inputs={}/unsigned.npy", "must be int8[1, 32, 32, 1]"),
        ("--inputs={0}/good.npy --labels={0}/short.npy", "for 3 samples"),
        ("--inputs={0}/good.npy --labels={0}/high.npy", "label 4 is no class"),
        ("--inputs={0}/good.npy --labels={0}/objects.npy", "not an .npz of numeric arrays"),
        ("--inputs={}/good.npy --mean=3", "apply to images"),
        ("--inputs={}/good.npy --output-index=1", "has 1 output"),
        ("--inputs={}/good.npy --float-model=" + SHAPES.name, "There is no file"),
        ("--inputs={}/two", "2 subdirectories"),
        ("--inputs={}/corrupt", "b.png"),
    ):
        assert main(["evaluate", str(SHAPES), *flags.format(tmp_path).split(), f"--json={tmp_path}/out.json"]) == 2
        assert cause in capsys.readouterr().err
    assert not (tmp_path / "out.json").exists()
