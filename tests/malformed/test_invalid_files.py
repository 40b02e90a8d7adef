"""Float, empty, truncated and Git LFS pointer files, in every format and for every command."""

from pathlib import Path

import numpy as np
import pytest

from tests.frontends.onnx.models import OnnxModelBuilder as OnnxModel
from tests.frontends.relay.modules import RelayModuleBuilder
from tests.frontends.tosa.models import TosaModelBuilder as TosaModel
from tests.models import TfliteBuilder
from tvm_npu.cli.main import main

COMMANDS = ("compile", "run --inputs in.npz --outputs out.npz", "verify", "explain --html page.html")


def build_float_tflite():
    builder = TfliteBuilder()
    x = builder.add_input((1, 4), "float32")
    return builder.serialize_model(builder.add_op("ADD", [x, x], builder.add_tensor_like(x)))


def build_weight_only_onnx():
    builder = OnnxModel()
    return builder.build_model(
        builder.add_op("MatMul", builder.add_raw_input((1, 4), "float32"), builder.add_weights((4, 3), axis=1))
    ).SerializeToString()


def build_float_tosa():
    builder = TosaModel()
    return builder.serialize_model(builder.add_op("ADD", [builder.add_input((1, 4), "float32")] * 2))


def build_float_relay():
    builder = RelayModuleBuilder()
    return builder.serialize_model(
        builder.add_call("nn.dense", builder.add_input((1, 4), "float32"), np.ones((3, 4), "float32"), out_dtype="")
    )


FLOAT_MODELS = {
    "m.tflite": build_float_tflite,
    "m.onnx": build_weight_only_onnx,
    "m.tosa": build_float_tosa,
    "m.json": build_float_relay,
}


@pytest.mark.parametrize("name", FLOAT_MODELS)
@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda data: data, "float model"),
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "again|Save the module"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_every_command_refuses_and_writes_nothing(name, transform, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path(name).write_bytes(transform(FLOAT_MODELS[name]()))
    np.savez("in.npz", np.zeros((1, 4), "float32"))
    for command in COMMANDS:
        assert main([*command.split(), name]) == 2
        captured = capsys.readouterr()
        assert any(substring in captured.err for substring in cause.split("|")), captured.err
        assert not captured.out
    assert {path.name for path in tmp_path.iterdir()} == {name, "in.npz"}
