"""Unsupported ONNX files are refused with a cause and a remedy."""

import contextlib
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import tvm_npu
from tests.frontends.onnx.models import OnnxModelBuilder, save_model
from tests.samples import CHECKOUT
from tvm_npu.frontends import read_graph
from tvm_npu.frontends.onnx.reader import CONVERTERS


def build_conv_model(shape=(1, 4, 5, 5), opset=21, **attributes):
    builder = OnnxModelBuilder(opset)
    y = builder.add_op("Conv", builder.add_input(shape), builder.add_weights((8, 4, 3, 3)), **attributes)
    return builder.build_model(builder.add_op("QuantizeLinear", y, 0.1, np.int8(0)))


def build_single_op_model(code, *constants, dtype="int8", **attributes):
    builder = OnnxModelBuilder()
    x = builder.add_input((1, 4, 5, 5)) if dtype == "int8" else builder.add_raw_input((1, 4, 5, 5), dtype)
    return builder.build_model(builder.add_op(code, x, *constants, **attributes))


def build_uint16_model():
    builder = OnnxModelBuilder()
    parameters = np.float32(0.001), np.uint16(30000)
    quantized = builder.add_op("QuantizeLinear", builder.add_raw_input((1, 4), "float32"), *parameters)
    return builder.build_model(builder.add_op("Relu", builder.add_op("DequantizeLinear", quantized, *parameters)))


def build_masked_softmax_model():
    builder = OnnxModelBuilder()
    return builder.build_model(builder.add_op("Softmax", builder.add_input((1, 4), 1.3e36, 127)))


REFUSAL_CASES = {
    "float model.*\n.*quantize_static": lambda: build_single_op_model("Relu", dtype="float32"),
    "quantized dynamically": lambda: build_single_op_model("DynamicQuantizeLinear", dtype="float32"),
    "no kernel for these operators: 'Det'.*docs/onnx.md": lambda: build_single_op_model("Det"),
    "'Attention'.*\n.*opset 22": lambda: build_single_op_model("Attention"),
    "has ConvInteger.*QDQ": lambda: build_single_op_model("ConvInteger"),
    "QONNX model.*'qonnx.custom_op.general.Quant'": lambda: build_single_op_model(
        "Quant", dtype="float32", domain="qonnx.custom_op.general"
    ),
    "uint16.*QInt16": build_uint16_model,
    "attention mask": build_masked_softmax_model,
    "'acme.Relu'": lambda: build_single_op_model("Relu", domain="acme"),
    "opset 9; .* 10 to": lambda: build_conv_model(opset=9),
    "opset 99": lambda: build_conv_model(opset=99),
    r"\[1, 4, 'height', 5\].*fixed sizes": lambda: build_conv_model((1, 4, "height", 5)),
    "strides are": lambda: build_conv_model(strides=[0, 1]),
    "for two axes": lambda: build_conv_model(pads=[1]),
    "do not match input shape": lambda: build_conv_model(group=2),
    "not a positive number": lambda: build_single_op_model("QuantizeLinear", 0.0),
    "is int4": lambda: build_single_op_model("QuantizeLinear", 0.1, np.zeros((), ml_dtypes.int4)),
    "float16.*float32": lambda: build_single_op_model("Cast", to=onnx.TensorProto.FLOAT16),
    "nearest and linear": lambda: build_single_op_model("Resize", "", "", [1, 4, 9, 9], mode="cubic"),
    "limit is": lambda: build_single_op_model("Tile", [1, 1 << 20, 1 << 20, 1]),
    "before anything computes it": lambda: build_single_op_model("Add", "nowhere"),
}


@pytest.mark.parametrize("message", REFUSAL_CASES)
def test_refusal_names_cause(message, tmp_path):
    with pytest.raises(tvm_npu.Refusal, match=message):
        tvm_npu.load(save_model(REFUSAL_CASES[message](), tmp_path))


def test_docs_list_every_operator():
    page = (CHECKOUT / "docs" / "onnx.md").read_text(encoding="utf-8")
    assert [code for code in CONVERTERS if f"`{code.removeprefix('com.microsoft.')}`" not in page] == []


def test_malformed_files_are_imported_or_refused(tmp_path):
    data, path, rng = (
        build_conv_model(pads=[1, 1, 1, 1]).SerializeToString(),
        tmp_path / "m.onnx",
        np.random.default_rng(0),
    )
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(tvm_npu.Refusal, match="malformed"):
        read_graph(path)
    imported_shapes = []
    for offset in range(len(data)):
        path.write_bytes(data[:offset] + rng.bytes(1) + data[offset + 1 :])
        with contextlib.suppress(tvm_npu.Refusal):
            imported_shapes.append(read_graph(path).outputs[0].shape)
    # A changed weight leaves a valid model, and a changed name or tag does not.
    assert len(data) // 10 < imported_shapes.count((1, 8, 5, 5)) <= len(imported_shapes) < len(data) * 9 // 10


def test_content_takes_precedence_over_suffix(tmp_path):
    path = save_model(build_conv_model(), tmp_path).rename(tmp_path / "model.tflite")
    assert read_graph(path).outputs[0].shape == (1, 8, 3, 3)


@pytest.fixture
def with_external_data(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "model.onnx"
    onnx.save(build_conv_model(), path, save_as_external_data=True, location="weights.bin", size_threshold=100)
    return path


def patch_external_data(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def test_external_data_in_model_directory_is_loaded(with_external_data, tmp_path):
    x = np.arange(100, dtype=np.int8).reshape(1, 4, 5, 5)
    expected, actual = (
        tvm_npu.build(path).run(x) for path in (save_model(build_conv_model(), tmp_path), with_external_data)
    )
    np.testing.assert_array_equal(expected, actual)


@pytest.mark.parametrize("path_kind", ["relative", "absolute", "link"])
def test_external_data_outside_model_directory_is_refused(path_kind, with_external_data, tmp_path):
    inside_path = with_external_data.with_name("weights.bin")
    outside_path = inside_path.rename(tmp_path / "weights.bin")
    inside_path.symlink_to(outside_path)
    patch_external_data(
        with_external_data,
        location={"relative": "../weights.bin", "absolute": str(outside_path)}.get(path_kind, inside_path.name),
    )
    with pytest.raises(tvm_npu.Refusal, match="outside the model's directory"):
        tvm_npu.load(with_external_data)


@pytest.mark.parametrize(
    ("entries", "message"),
    [({"location": "other.bin"}, "missing"), ({"length": "9" * 12}, "too short"), ({"offset": "x"}, "cannot be read")],
)
def test_invalid_external_data_is_refused(entries, message, with_external_data):
    patch_external_data(with_external_data, **entries)
    with pytest.raises(tvm_npu.Refusal, match=message):
        tvm_npu.load(with_external_data)


def test_missing_extra_is_reported(tmp_path):
    script = "import sys; sys.modules['onnx'] = None; from tvm_npu.cli.main import run_process; run_process()"
    command = [
        sys.executable,
        "-c",
        script,
        "compile",
        save_model(build_conv_model(), tmp_path),
        "--output-dir",
        tmp_path,
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "pip install 'tvm-npu[onnx]'" in result.stderr
