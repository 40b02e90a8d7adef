"""TFLite signatures, and the matching of named arrays to inputs."""

import json

import numpy as np
import pytest
import tvm
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import tvm_npu
from tests.models import TfliteBuilder, assert_outputs_equal
from tests.samples import make_stateful_model, save_model
from tvm_npu.cli.main import main
from tvm_npu.frontends.tflite import file
from tvm_npu.reference import run_reference

LEFT, RIGHT = np.random.default_rng(0).integers(-60, 60, (2, 1, 8), np.int8)


def make_signature_model(operators):
    """One signature for each name in `operators`. Its subgraph lists the input `right` before `left`."""
    m = TfliteBuilder()
    m.model.subgraphs, m.model.signatureDefs = [], []
    for index, (name, code) in enumerate(operators.items()):
        m.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        m.model.subgraphs.append(m.graph)
        right, left = (m.add_input((1, 8), name=f"{name}_{key}:0") for key in ("right", "left"))
        m.graph.outputs = [m.add_op(code, [left, right], m.add_tensor_like(left))]
        inputs = [schema.TensorMapT("left", left), schema.TensorMapT("right", right)]
        outputs = [schema.TensorMapT("result", m.graph.outputs[0])]
        m.model.signatureDefs.append(schema.SignatureDefT(inputs, outputs, name, index))
    return file.serialize_model(m.model)


def run_signature(data, name):
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    return [interpreter.get_signature_runner(name)(left=LEFT, right=RIGHT)["result"]]


TWO_SIGNATURES = make_signature_model({"embed": "ADD", "serving_default": "SUB"})


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("data", "options", "name"),
    [
        (TWO_SIGNATURES, [], "serving_default"),
        (TWO_SIGNATURES, ["--signature", "embed"], "embed"),
        (make_signature_model({"infer": "SUB"}), [], "infer"),
        (make_signature_model({"a": "ADD", "b": "SUB"}), ["--signature", "b", "--integer-io"], "b"),
    ],
    ids=["default", "selected", "only", "integer_io"],
)
def test_commands_use_and_name_the_selected_signature(tmp_path, capsys, data, options, name):
    path = str(save_model(tmp_path, data))
    np.savez("in.npz", left=LEFT, right=RIGHT)
    for command in (["run", "--inputs", "in.npz", "--outputs", "out.npz"], ["verify"], ["compile"], ["explain"]):
        assert main([*command, path, *options]) == 0
        assert f"signature {name!r}" in capsys.readouterr().out
    assert_outputs_equal([np.load("out.npz")["arr_0"]], run_signature(data, name))
    report = json.loads((tmp_path / "output/report.json").read_text())
    assert (report["signature"], report["signature_inputs"]) == (name, ["right", "left"])
    assert report["signature_outputs"] == ["result"]


def test_python_functions_take_a_signature(tmp_path):
    path = save_model(tmp_path, make_signature_model({"a": "ADD", "é": "SUB"}))
    module = tvm.script.from_source(tvm_npu.load(path, signature="é").script(show_meta=True))
    for built in (tvm_npu.build(module), tvm_npu.compare(path, signature="é").builds[0]):
        assert built.report["signature"] == "é"
        assert_outputs_equal(built.run(RIGHT, LEFT), run_signature(path.read_bytes(), "é"))
    assert [node.op.name for node in tvm_npu.partition(path, signature="é").nodes] == ["qnn.subtract"]
    with pytest.raises(tvm_npu.Refusal, match="only the signature 'é'"):
        tvm_npu.build(module, signature="a")


@pytest.mark.parametrize("signature", [None, "c"])
def test_an_ambiguous_or_unknown_signature_is_refused(tmp_path, signature):
    with pytest.raises(tvm_npu.Refusal, match="--signature: 'a', 'b'"):
        tvm_npu.load(save_model(tmp_path, make_signature_model({"a": "ADD", "b": "SUB"})), signature=signature)
    with pytest.raises(tvm_npu.Refusal, match="no signatures"):
        tvm_npu.load(save_model(tmp_path, make_stateful_model()), signature="c")


def test_tflite_output_keeps_the_cpu_operator_of_the_selected_signature(tmp_path):
    path = save_model(tmp_path, make_signature_model({"embed": "ADD", "serving_default": "FLOOR_DIV"}))
    for signature, expected in ((None, [["ethos-u"], ["FLOOR_DIV"]]), ("serving_default", [["FLOOR_DIV"]])):
        model = file.parse_model(tvm_npu.build(path, signature=signature).export("output", "tflite")[0].read_bytes())
        assert [[file.get_operator_code(model, op) for op in x.operators] for x in model.subgraphs] == expected


def test_a_later_signature_keeps_its_initializer(tmp_path):
    model = file.parse_model(make_stateful_model())
    model.subgraphs.append(model.subgraphs[0])
    model.subgraphs[0] = schema.SubGraphT(tensors=[schema.TensorT(shape=[1])], inputs=[0], outputs=[0], operators=[])
    model.signatureDefs = [schema.SignatureDefT([], [], "serving_default", 2)]
    path, runs = save_model(tmp_path, file.serialize_model(model)), [[LEFT[:, :4]], [RIGHT[:, :4]]]
    built = tvm_npu.build(path)
    for inputs, expected in zip(runs, run_reference(make_stateful_model(), runs), strict=True):
        assert_outputs_equal(built.run(*inputs), expected.outputs)
    assert main(["verify", str(path), "--runs", "2"]) == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (("right", "Left"), "'Left' names no input"),
        (("x", "y"), "'x' names no input"),
        (("arr_0", "right"), "'arr_0' and 'right' both name"),
    ],
)
def test_unknown_and_duplicate_keys_are_refused(tmp_path, capsys, keys, message):
    np.savez("in.npz", **dict.fromkeys(keys, LEFT))
    assert main(["run", str(save_model(tmp_path, TWO_SIGNATURES)), "--inputs", "in.npz", "--outputs", "out.npz"]) == 2
    assert message in capsys.readouterr().err
