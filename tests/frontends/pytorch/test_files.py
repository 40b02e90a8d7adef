"""Archives are decoded or refused with the missing step, and the corpus matches PyTorch's outputs."""

import csv
import json
import pickle

import numpy as np
import pytest

import tvm_npu
from tests.frontends.pytorch.models import Pt2Builder, build_conv_model, pack_archive, save_model, unpack_archive
from tests.samples import CHECKOUT
from tvm_npu.frontends.pytorch import file
from tvm_npu.frontends.pytorch.reader import CONVERTERS
from tvm_npu.reference import aten
from tvm_npu.verification import verify

MODEL, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
CORPUS_NAMES = """convnet_int16 ds_cnn gru mobilenet_se mobilenet_xnnpack resnet tcn transformer_block unet"""


def replace_text(path, old, new):
    members = unpack_archive(build_conv_model())
    assert old.encode() in members[path]
    return pack_archive(members | {path: members[path].decode().replace(old, new)})


def build_single_call_model(operator, is_quantized=True, **arguments):
    m = Pt2Builder()
    x = m.add_input((2, 3)) if is_quantized else m.add_raw_input(np.zeros((2, 3), np.float32))
    return m.serialize_model(m.add_call(operator, x, **arguments))


def build_view_mutation_model():
    m = Pt2Builder()
    x = m.add_input((2, 3))
    m.add_call("relu_", m.add_call("select", x, dim=0, index=0))
    return m.serialize_model(x)


REFUSED_FILES = {
    "float model.*prepare_pt2e": lambda: build_single_call_model("relu", is_quantized=False),
    "quantized dynamically": lambda: build_single_call_model("choose_qparams"),
    "no kernel for these operators: 'fft_rfft'": lambda: build_single_call_model("fft_rfft"),
    r"model.eval\(\)": lambda: build_single_call_model("dropout", p=0.5, train=True),
    "through a view.*run_decompositions": build_view_mutation_model,
    "checkpoint from torch.save.*convert_pt2e": lambda: pack_archive({"data.pkl": b""}),
    "This is a checkpoint": lambda: pickle.dumps({}, 2),
    "TorchScript": lambda: pack_archive({"data.pkl": b"", "constants.pkl": b""}),
    "older layout": lambda: pack_archive({"serialized_exported_program.json": b"{}"}),
    "ExecuTorch program": lambda: b"\0\0\0\0ET12",
    "not a complete .pt2": lambda: build_conv_model()[:-30],
    "is pickled": lambda: replace_text(WEIGHTS, '"use_pickle": false', '"use_pickle": true'),
    "dynamic.*without dynamic_shapes": lambda: replace_text(MODEL, '{"as_int": 6}', '{"as_expr": {"expr_str": "s0"}}'),
    "schema has version 9": lambda: replace_text(MODEL, '"major": 8', '"major": 9'),
    "exceeds its": lambda: replace_text(WEIGHTS, '"storage_offset": {"as_int": 0}', '"storage_offset": {"as_int": 1}'),
    "lacks 'data/weights/": lambda: replace_text(WEIGHTS, '"path_name": "', '"path_name": "../'),
    "is float16": lambda: replace_text(MODEL, '"input_0": {"dtype": 7', '"input_0": {"dtype": 6'),
    "zero point 300": lambda: replace_text(MODEL, '{"as_int": -15}', '{"as_int": 300}'),
    "the limit is": lambda: replace_text(MODEL, '{"as_int": 6}', '{"as_int": 2000000000}'),
}


@pytest.mark.parametrize("message", REFUSED_FILES)
def test_unsupported_file_is_refused(message, tmp_path):
    with pytest.raises(tvm_npu.Refusal, match=f"(?s){message}"):
        tvm_npu.load(save_model(REFUSED_FILES[message](), tmp_path))


def test_constant_is_read_with_strides_and_offset():
    m = Pt2Builder()
    weights = m.add_constant(np.zeros((2, 3), np.int16))
    members = unpack_archive(m.serialize_model(weights))
    config = json.loads(members[WEIGHTS])
    layout = {"strides": [{"as_int": 1}, {"as_int": 3}], "storage_offset": {"as_int": 2}}
    config["config"][weights.name]["tensor_meta"] |= layout
    members |= {WEIGHTS: json.dumps(config), f"data/weights/{weights.name}": np.arange(10, dtype="<i2").tobytes()}
    assert file.parse_model(pack_archive(members)).constants[weights.name].tolist() == [[2, 5, 8], [3, 6, 9]]


def test_layers_have_module_names(tmp_path):
    nodes = tvm_npu.partition(save_model(build_conv_model(), tmp_path)).nodes
    assert [node.name for node in nodes if node.op.name == "qnn.conv2d"] == ["stem.conv"]


def test_verify_reports_operator_error(tmp_path, monkeypatch):
    path = save_model(build_conv_model(), tmp_path)
    monkeypatch.setitem(aten.KERNELS, "relu", lambda shape, input: input)
    assert "LSB on the same inputs" in verify(tvm_npu.build(path), path, count=1).differences[0]


def test_every_operator_has_reference_and_docs():
    page = (CHECKOUT / "docs" / "pytorch.md").read_text(encoding="utf-8")
    assert CONVERTERS.keys() == aten.KERNELS.keys()
    assert [code for code in CONVERTERS if f"`{code}`" not in page] == []


@pytest.mark.parametrize("name", CORPUS_NAMES.split())
def test_corpus_file_is_within_2_steps_of_pytorch(corpus, name):
    with (corpus / "pytorch" / "expected.csv").open() as table:
        [row] = (row for row in csv.DictReader(table) if row["file"] == f"{name}.pt2")
    built = tvm_npu.build(corpus / "pytorch" / row["file"], integer_io=True)
    assert not built.report["cpu_ops"]
    with np.load(corpus / "pytorch" / f"{name}.npz") as arrays:
        inputs = [
            (np.rint(arrays[f"input_{i}"] / x.quantization.scale) + x.quantization.zero_point)
            .clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
            .astype(x.dtype)
            for i, x in enumerate(built.graph.inputs)
        ]
        for x, actual, step in zip(built.graph.outputs, built.run(*inputs), row["output_step"].split(), strict=True):
            expected = np.rint(arrays[x.name] / float(step)) + x.quantization.zero_point
            assert np.abs(actual - expected).max() <= 2
