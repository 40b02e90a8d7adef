"""The values in the views match the build."""

import json
import re

import nh3
import pandas as pd
import pytest

import tvm_npu
from tests.models import TfliteBuilder, build_model
from tests.samples import SHAPES, add_dense, make_cpu_fallback_model, make_stateful_model, save_model
from tir_passes.ir.records import from_tir
from tvm_npu.explore.cycles import BOUNDS
from tvm_npu.simulator import disassemble


def make_reshape_only_model():
    builder = TfliteBuilder()
    x = builder.add_input((1, 6))
    return builder.serialize_model(
        builder.add_op("RESHAPE", [x, builder.add_constant([2, 3])], builder.add_tensor_like(x, (2, 3)))
    )


def make_cpu_only_model():
    builder = TfliteBuilder()
    builder.add_input((1, 3))  # An unused input.
    return builder.serialize_model(
        builder.add_op("DEQUANTIZE", [builder.add_input((1, 6))], builder.add_tensor((1, 6), "float32"))
    )


@pytest.mark.parametrize(
    "model",
    [SHAPES.read_bytes, make_cpu_fallback_model, make_stateful_model, make_reshape_only_model, make_cpu_only_model],
)
@pytest.mark.parametrize(
    ("accelerator", "optimise"),
    [
        ("ethos-u55-32", "Size"),
        ("ethos-u55-256", "Performance"),
        ("ethos-u65-512", "Performance"),
        ("ethos-u85-256", "Performance"),
    ],
)
def test_view_totals_match_report(model, accelerator, optimise):
    built = build_model(model(), accelerator, optimise=optimise)
    explanation, report = built.explain(), built.report
    assert sum(row["cycles"] for row in explanation.cycles) == report["cycles"]
    trace = [entry for estimate in built.compilation.performance_estimates for entry in estimate.trace]
    assert [sum(row[key] for key in BOUNDS) for row in explanation.cycles] == [
        layer.cycles for layer in explanation.layers if layer.steps
    ]
    assert all(row[key] >= 0 for row in explanation.cycles for key in BOUNDS)
    assert any(row["mac"] for row in explanation.cycles) == any(entry.bottleneck == "mac" for entry in trace)
    for memory in ("SRAM", "DRAM"):
        tops = [row["top"] for row in explanation.memory if row["memory"] == memory]
        assert max(tops, default=0) == report[f"{memory.lower()}_bytes"]
    [chosen] = [row for row in explanation.front if row["chosen"]]
    assert (chosen["sram_bytes"], chosen["cycles"]) == (report["sram_bytes"], report["cycles"])
    assert [row["reasons"] for row in explanation.fallbacks] == [op["reasons"] for op in report["cpu_ops"]]
    assert f"{report['sram_bytes']:,} bytes" in repr(explanation)
    assert not report["sram_bytes"] or f"peak: {report['sram_bytes']:,} bytes" in built._repr_html_()


def test_tables_are_plain_records(min_sram_build):
    for table in (*min_sram_build.explain().tables, tvm_npu.compare([min_sram_build])):
        assert json.loads(json.dumps(table)) == table
        assert pd.DataFrame(table).shape == (len(table), len(table[0]))


def test_cycle_bound_matches_workload():
    builder = TfliteBuilder()
    x = builder.add_input((1, 32, 32, 32))
    w = builder.add_weights((32, 3, 3, 32), axis=0)
    y = builder.add_op(
        "CONV_2D", [x, w, builder.add_bias(x, w)], builder.add_tensor((1, 32, 32, 32), scale=0.5), strideH=1, strideW=1
    )
    z = builder.add_op("ADD", [x, y], builder.add_tensor((1, 32, 32, 32), scale=0.7))
    bounds = [row["bound"] for row in build_model(builder.serialize_model(z), "ethos-u55-32").explain().cycles]
    assert bounds == ["MAC array", "output stage"]
    builder = TfliteBuilder()
    [row] = (
        build_model(builder.serialize_model(add_dense(builder, builder.add_input((1, 512)), 512)), optimise="Size")
        .explain()
        .cycles
    )
    assert row["bound"] == "flash"


def test_stripes_cover_all_rows(min_sram_build):
    striped = min_sram_build.explain().cascades.rows
    assert {"stem", "reduce"} <= {row["name"] for row in striped}
    assert all(row["stripes"] * row["stripe_rows"] >= row["rows"] for row in striped)


@pytest.mark.parametrize("name", ["min_sram_build", "default_build"])
def test_layers_partition_command_stream(name, request):
    built = request.getfixturevalue(name)
    explanation, [step] = built.explain(), built.program.steps
    assert sorted(command for layer in explanation.layers for command in layer.commands) == disassemble(step.payload)
    assert re.findall(r"^(\d+): ", explanation.format_disassembly(), re.M) == [
        str(c.number) for c in disassemble(step.payload)
    ]
    layer = explanation.layer("logits")
    assert (
        explanation.layer(layer.number) is explanation.layer(f"#{layer.number}") is explanation.layer("logi") is layer
    )
    [kernel] = [record for record in layer.records if hasattr(record, "ofm")]
    assert (kernel.ifm.depth, kernel.ofm.depth) == (32, 4)
    assert from_tir(*layer.tir) == layer.records
    assert layer.vela_objects[-1].ofm.shape == (1, 1, 4)
    assert layer.commands[-1].fields["ofm"].startswith("1x1x4 int8")
    for rendered in (repr(layer), layer.render_html()):
        assert all(word in rendered for word in ("T.prim_func", "FeatureMap(", "NpuConv2DOperation", "NPU_OP_CONV"))


@pytest.mark.parametrize(
    ("accelerator", "code", "expected"),
    [("ethos-u55-128", "RESIZE_NEAREST_NEIGHBOR", "upscaled"), ("ethos-u85-256", "RESIZE_BILINEAR", "T.min(T.max(")],
)
def test_layer_shows_access_pattern_of_resize(accelerator, code, expected):
    builder = TfliteBuilder()
    x = builder.add_input((1, 6, 4, 16))
    y = builder.add_op(code, [x, builder.add_constant([12, 8])], builder.add_tensor((1, 12, 8, 16), name="resized"))
    layer = build_model(builder.serialize_model(y), accelerator).explain().layer("resized")
    assert expected in layer.format_ir_levels()["TE: what the NPU reads"]


def test_transfer_is_attributed_to_consumer_layer(default_build):
    checked_count = 0
    for layer in default_build.explain().layers:
        streams = [
            s for record in layer.records for s in getattr(record, "weights", ()) + getattr(record, "scales", ())
        ]
        for target in (record.target for record in layer.records if hasattr(record, "target")):
            if target.region == 1 and streams:
                assert any(0 <= target.offset - start.offset < length for start, length in streams)
                checked_count += 1
    assert checked_count


@pytest.mark.parametrize("key", ["nothing", "e", 0, 99])
def test_unknown_or_ambiguous_layer_is_refused(default_build, key):
    with pytest.raises(tvm_npu.Refusal, match="a number from 1 to 9"):
        default_build.explain().layer(key)


def test_sanitized_html_retains_values(tmp_path):
    built = build_model(make_cpu_fallback_model())
    sanitized = nh3.clean(built._repr_html_())
    assert "<svg" not in sanitized
    assert "color-mix" not in sanitized
    assert f"{built.report['sram_bytes']:,} bytes" in sanitized
    assert all(op["remedies"][0] in sanitized for op in built.report["cpu_ops"])
    assert all(f"<td>{row['cycles']:,}</td>" in sanitized for row in built.explain().cycles)


def test_partition_renders_as_text_and_html(tmp_path):
    partitioned = tvm_npu.partition(save_model(tmp_path, make_cpu_fallback_model()))
    rows = partitioned.explain().operators
    assert [row["processor"] for row in rows].count("CPU") == len(partitioned.reasons) == 4
    assert [rows[0][key] for key in ("op", "region", "dtype", "zero_point")] == ["dense", "npu_0", "int8", 3]
    for rendered in (repr(partitioned), partitioned._repr_html_()):
        assert "type float32" in rendered
        assert "Quantize the model" in rendered


def test_comparison_matches_individual_builds():
    cycle_budget = 45_000  # Between the fewest cycles of the two accelerators.
    accelerators = ["ethos-u55-128", "ethos-u55-32"]
    comparison = tvm_npu.compare(SHAPES, accelerators, sram_budget=[100, None], cycle_budget=cycle_budget)
    expected = tvm_npu.build(SHAPES, "ethos-u55-128", cycle_budget=cycle_budget)
    assert [row["fits"] for row in comparison] == [False, True, False, False]
    assert all(comparison[1][key] == expected.report[key] for key in ("cycles", "sram_bytes"))
    assert comparison.builds[1].program.constants == expected.program.constants
    for rendered in (repr(comparison), comparison.render_html()):
        assert "smallest accelerator that meets its budgets is ethos-u55-128" in rendered
        assert "The least possible is" in rendered


def test_comparison_across_memory_modes():
    comparison = tvm_npu.compare(SHAPES, memory_mode=["Shared_Sram", "Sram_Only"], optimise="Size")
    assert comparison[0]["cycles"] > comparison[1]["cycles"]
    assert "Sram_Only" in comparison.render_html()


@pytest.mark.parametrize("arguments", [{"sram": [1]}, {"sram_budget": []}, {"sram_budget": ["lots"]}])
def test_comparison_refuses_invalid_options(arguments):
    with pytest.raises(tvm_npu.Refusal):
        tvm_npu.compare(SHAPES, **arguments)


def test_comparison_shows_each_varied_option():
    comparison = tvm_npu.compare(SHAPES, sram_budget="min", external_inputs=[False, True])
    assert [(row["sram_budget"], row["external_inputs"]) for row in comparison] == [("min", False), ("min", True)]
    assert "External inputs" in comparison.render_html()
