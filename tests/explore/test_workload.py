"""The operator names, MACs and traffic of each layer, against figures that follow from the model's definition."""

import json
from dataclasses import replace

import pytest

import tvm_npu
from tests.models import TfliteBuilder, build_model
from tests.samples import SHAPES, add_dense, save_model
from tvm_npu.cli.main import main
from tvm_npu.frontends import read_graph


def make_silu_model():
    builder, shape, strides = TfliteBuilder(), (1, 24, 24, 16), {"strideH": 1, "strideW": 1}
    x, weights = builder.add_input((1, 24, 24, 3)), builder.add_weights((16, 3, 3, 3), axis=0)
    y = builder.add_op("CONV_2D", [x, weights, builder.add_bias(x, weights)], builder.add_tensor(shape), **strides)
    gate = builder.add_op("LOGISTIC", [y], builder.add_tensor(shape, scale=1 / 256, zero_point=-128))
    y = builder.add_op("MUL", [y, gate], builder.add_tensor(shape, scale=0.03, zero_point=-110))
    y = builder.add_op("CONCATENATION", [y, y], builder.add_tensor_like(y, (1, 24, 24, 32)), axis=3)
    weights = builder.add_weights((1, 5, 5, 32), axis=3)
    inputs = [y, weights, builder.add_bias(y, weights)]
    y = builder.add_op("DEPTHWISE_CONV_2D", inputs, builder.add_tensor((1, 24, 24, 32)), depthMultiplier=1, **strides)
    return builder.serialize_model(builder.add_op("HARD_SWISH", [y], builder.add_tensor_like(y)))


@pytest.mark.parametrize("optimise", ["Size", "Performance"])
def test_layers_have_source_operators_and_macs(tmp_path, optimise):
    path, output = save_model(tmp_path, make_silu_model()), tmp_path / "out.json"
    assert (
        main(["explain", str(path), "--accelerator-config=ethos-u55-64", f"--optimise={optimise}", f"--json={output}"])
        == 0
    )
    data = json.loads(output.read_text())
    layers = data["layers"]
    assert [layer["operator"] for layer in layers] == [
        "conv_2d",
        "silu",
        "concatenation",
        "depthwise_conv_2d",
        "hard_swish",
    ]
    assert [layer["macs"] for layer in layers] == [24 * 24 * 16 * 27, 0, 0, 24 * 24 * 32 * 25, 0]
    assert layers[3]["utilization"] == pytest.approx(24 * 24 * 32 * 25 / 64 / layers[3]["cycles"])
    assert layers[3]["sram_bytes_moved"] >= 2 * 24 * 24 * 32
    assert sum(layer["cycles"] for layer in layers) == data["summary"]["cycles"]


def test_table_is_named_by_its_values_without_source_file(tmp_path):
    graph = read_graph(save_model(tmp_path, make_silu_model()))
    operators = tvm_npu.partition(replace(graph, tflite=None)).explain().operators
    assert [row["operator"] for row in operators if row["op"] == "table"] == ["silu", "hard_swish"]


@pytest.mark.parametrize(("memory_mode", "weight_memory"), [("Shared_Sram", "flash"), ("Sram_Only", "sram")])
def test_dense_layer_moves_its_operands_once(memory_mode, weight_memory):
    builder = TfliteBuilder()
    model = builder.serialize_model(add_dense(builder, builder.add_input((1, 256)), 64))
    built = build_model(model, sram_budget=320 if memory_mode == "Shared_Sram" else None, memory_mode=memory_mode)
    [row] = built.explain().cycles
    assert row["macs"] == row["executed_macs"] == 256 * 64
    assert row["bytes_moved"] == 256 + 64 + len(built.program.constants)
    assert row[f"{weight_memory}_bytes_moved"] >= len(built.program.constants)


def test_json_does_not_replace_other_files(tmp_path):
    output = tmp_path / "out.json"
    output.write_text('{"generator": "other"}')
    assert main(["explain", str(SHAPES), f"--json={output}", f"--html={tmp_path}/out.html"]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]
    output.unlink()
    for layer in ("stem", "logits"):
        assert main(["explain", str(SHAPES), f"--json={output}", f"--layer={layer}"]) == 0
    assert json.loads(output.read_text())["macs"] == 32 * 4
