"""End-to-end Relay tests: public networks, archives, `verify` and refusals."""

import json

import numpy as np
import pytest

import tvm_npu
from relay_patterns.ir.tensor import Quantization
from tests.frontends.relay.modules import RelayModuleBuilder, build_archive, serialize_parameters
from tests.models import assert_outputs_equal
from tests.samples import CHECKOUT
from tvm_npu import Refusal
from tvm_npu.frontends.relay.operation import CONVERTERS
from tvm_npu.frontends.relay.reader import import_relay
from tvm_npu.reference import run_reference
from tvm_npu.runtime.executor import generate_random_inputs
from tvm_npu.verification import verify

NAMES = "ad01_int8 fomo_face kws_ref_model mobilenet_v1_025_128_uint8 rnnoise vww_96_int8 yolo_fastest_192_face"
FILES = [*(f"{name}.json" for name in NAMES.split()), "pretrainedResnet_quant.tar"]
WEIGHTS = np.arange(-6, 6, dtype=np.int8).reshape(3, 4)


@pytest.mark.parametrize("name", FILES)
def test_public_network_matches_tflite_outputs_and_cost(corpus, name):
    source = (corpus / "models" / name).with_suffix(".tflite")
    tflite_built = tvm_npu.build(source, "ethos-u55-128")
    # The default schedule is a knee, which a small difference can move, so compare cycles in about the same SRAM.
    sram_budget = round(1.05 * tflite_built.report["sram_bytes"])
    built = tvm_npu.build(corpus / "relay" / name, "ethos-u55-128", sram_budget=sram_budget)
    [inputs] = generate_random_inputs(built.graph.inputs, 1, seed=0)
    assert_outputs_equal(built.run(*inputs), run_reference(source.read_bytes(), [inputs])[0].outputs)
    actual, expected = (
        [x.quantization for x in (*model.graph.inputs, *model.graph.outputs)] for model in (built, tflite_built)
    )
    assert actual == expected
    assert built.report["cycles"] <= 1.05 * tflite_built.report["cycles"]


def build_dense_module(bind_weights=True, **options):
    builder = RelayModuleBuilder()
    x = builder.add_call("reshape", builder.add_input((builder.add_node("Any"), 2, 2)), newshape=[-1, 4])
    weights = WEIGHTS if bind_weights else builder.add_input((3, 4), name="_param_1")
    accumulators = builder.add_call("qnn.dense", x, weights, 1, 0, 0.5, 0.25, out_dtype="int32")
    return builder.serialize_model(
        builder.add_call("qnn.requantize", accumulators, 0.125, 0, 0.125, -2, axis=-1, out_dtype="int8"), **options
    )


def test_archive_binds_parameters_without_extraction(tmp_path):
    members = {
        "model.json": build_dense_module(bind_weights=False),
        "model.params": serialize_parameters(_param_1=WEIGHTS),
        "../extra": b"1",
    }
    path = tmp_path / "inner" / "model.tar"
    path.parent.mkdir()
    path.write_bytes(build_archive(members))
    built = tvm_npu.build(path)
    [x], [y] = built.graph.inputs, built.graph.outputs
    assert (x.shape, x.quantization, y.quantization) == ((1, 2, 2), Quantization(0.5, 1), Quantization(0.125, -2))
    assert built.run(np.int8([[[1, 2], [3, 4]]]))[0].tolist() == [(WEIGHTS @ [0, 1, 2, 3] - 2).tolist()]
    result = verify(built, path)
    assert result.is_exact and "on the CPU" in str(result)
    assert set(tmp_path.rglob("*")) == {path.parent, path}


def test_function_as_root_object():
    saved = json.loads(build_dense_module())
    saved["root"] = next(i for i, node in enumerate(saved["nodes"]) if node["type_key"] == "relay.Function")
    assert import_relay(json.dumps(saved).encode()).outputs[0].shape == (1, 3)


def build_single_call_module(code, *args, shape=(1, 4), **attributes):
    builder = RelayModuleBuilder()
    return builder.serialize_model(builder.add_call(code, builder.add_input(shape), *args, **attributes))


def build_partitioned_module():
    builder = RelayModuleBuilder()
    return builder.serialize_model(
        builder.add_node("relay.Call", {"op": builder.add_node("GlobalVar"), "args": [builder.add_input((4,))]})
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (build_single_call_module("vision.non_max_suppression"), "not supported: vision.non_max_suppression. End"),
        (build_single_call_module("qnn.add"), "qnn.add.*invalid operands"),
        (build_single_call_module("qnn.dequantize", 0.0, 0), "A scale is 0"),
        (build_single_call_module("tile", reps=[1 << 20, 1 << 20]), "the limit is"),
        (build_single_call_module("copy", shape=(1 << 20, 1 << 20)), "the limit is"),
        (build_single_call_module("layout_transform", src_layout="NC", dst_layout="NC4c"), "layout.*AlterOpLayout"),
        (build_partitioned_module(), "partitioned.*save_json"),
        (build_dense_module(version="0.27.0"), r"TVM 0\.27\.0.*0\.8 to 0\.19"),
        (b'{"name": "package"}', "not a saved Relay module.*save_json"),
        (build_dense_module()[:-40], "not a saved Relay module"),
        (build_archive({"./metadata.json": b"{}"}), "already compiled.*TVMCModel.save"),
        (build_archive({"model.json": build_dense_module()}), "lacks model.json or model.params"),
        (
            build_archive({"model.json": build_dense_module(), "model.params": serialize_parameters(w=WEIGHTS)[:-20]}),
            "truncated",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal_names_cause(data, message):
    with pytest.raises(Refusal, match=message):
        import_relay(data)


def test_corrupt_object_index_is_imported_or_refused():
    """The corrupt indices include cycles and references to objects of the wrong type."""
    rng, refusal_count = np.random.default_rng(0), 0
    for _ in range(400):
        saved = json.loads(build_dense_module())
        node = rng.choice([node for node in saved["nodes"] if node.get("attrs") or node.get("data")])
        index = int(rng.integers(-2, len(saved["nodes"]) + 2))
        if node.get("data"):
            node["data"][rng.integers(len(node["data"]))] = index
        else:
            node["attrs"][rng.choice(list(node["attrs"]))] = str(index)
        try:
            import_relay(json.dumps(saved).encode())
        except Refusal:
            refusal_count += 1
    assert refusal_count > 200


def test_deep_module_imports_without_recursion():
    builder = RelayModuleBuilder()
    x = builder.add_input((4,))
    for _ in range(1500):
        x = builder.add_call("reshape", x, newshape=[-1])
    assert import_relay(builder.serialize_model(builder.add_call("nn.relu", x))).outputs[0].shape == (4,)


def test_docs_list_every_operator():
    page = (CHECKOUT / "docs" / "relay.md").read_text(encoding="utf-8")
    assert [code for code in CONVERTERS if f"`{code}`" not in page] == []
