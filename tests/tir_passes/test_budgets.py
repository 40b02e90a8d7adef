import itertools
import re

import numpy as np
import pytest

import tvm_npu
from tests.fuzz.operators import RandomNetworkBuilder
from tests.models import assert_exact, build_model
from tests.samples import SHAPES
from tests.tir_passes.networks import build_bottleneck_model, make_window
from tir_passes.cascader.objective import Objective
from tir_passes.support.errors import Refusal
from tvm_npu.runtime.program import NpuStep


@pytest.fixture(scope="module")
def fastest():
    return build_model(build_bottleneck_model(48, 3, 24), sram_budget="1GiB").compilation


def test_larger_sram_budget_is_met_and_never_slower(fastest):
    minimum = fastest.rebuild_for_objective(Objective(minimize_sram=True)).program.sram_bytes
    budgets = np.geomspace(minimum, 2 * fastest.program.sram_bytes, 25).round().astype(int).tolist()
    results = [fastest.rebuild_for_objective(Objective(sram_budget=budget)) for budget in budgets]
    assert all(result.program.sram_bytes <= budget for result, budget in zip(results, budgets, strict=True))
    assert all(later.cycles <= earlier.cycles for earlier, later in itertools.pairwise(results))
    assert results[-1].cycles == fastest.cycles < 0.8 * results[0].cycles


def test_cycles_are_monotonic_despite_dma_estimate_error():
    model = RandomNetworkBuilder(0)
    x = model.add_input((1, 128, 64, 1))
    for channels in (16, 32, 32):
        x = model.add_conv(x, channels, make_window(3, 2))
    for channels in (32, 16, 1):
        x = model.add_transposed_conv(x, (3, 3), (2, 2), "SAME", channels)
    first = build_model(model.serialize_model(x), sram_budget=36_000).compilation
    cycles = [
        first.rebuild_for_objective(Objective(sram_budget=budget)).cycles for budget in range(36_000, 56_000, 2000)
    ]
    assert cycles == sorted(cycles, reverse=True)


def test_sram_decreases_with_cycle_budget(fastest):
    budgets = [round(fastest.cycles * factor) for factor in (1, 1.05, 1.2, 1.6, 20)]
    results = [fastest.rebuild_for_objective(Objective("Size", cycle_budget=budget)) for budget in budgets]
    assert all(result.cycles <= budget for result, budget in zip(results, budgets, strict=True))
    sizes = [result.program.sram_bytes for result in results]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[-1] == fastest.rebuild_for_objective(Objective(minimize_sram=True)).program.sram_bytes < sizes[0]


def test_sram_refusal_reports_minimum_and_peak_buffers():
    minimum = tvm_npu.build(SHAPES, sram_budget="min").report["sram_bytes"]
    with pytest.raises(Refusal, match=rf"least possible is {minimum:,} bytes\.\nAt the peak it holds: \S+ \("):
        tvm_npu.build(SHAPES, sram_budget=minimum - 1)
    assert tvm_npu.build(SHAPES, sram_budget=minimum).report["sram_bytes"] == minimum


def test_cycle_refusal_reports_feasible_minimum(fastest):
    with pytest.raises(Refusal, match="least possible is an estimated") as refusal:
        fastest.rebuild_for_objective(Objective(cycle_budget=fastest.cycles // 2))
    minimum = int(re.search(r"estimated ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    assert fastest.rebuild_for_objective(Objective(cycle_budget=minimum)).cycles == minimum <= fastest.cycles


def test_pareto_front_is_strictly_monotonic(fastest):
    plans = fastest.front.compute_plans()
    assert len(plans) > 4
    assert all(a.sram_bytes < b.sram_bytes and a.cycles > b.cycles for a, b in itertools.pairwise(plans))


def test_planner_estimate_is_within_5_percent_of_simulator(fastest):
    for result in (fastest, fastest.rebuild_for_objective(Objective(minimize_sram=True))):
        assert result.plan.cycles == pytest.approx(result.cycles, rel=0.05)


def test_compilation_is_deterministic():
    first, second = (tvm_npu.build(SHAPES, sram_budget="min").program for _ in range(2))
    assert first.constants == second.constants
    assert [s.payload for s in first.steps if isinstance(s, NpuStep)] == [s.payload for s in second.steps]


def test_buffers_beyond_cache_budget_spill_to_dram():
    model = build_bottleneck_model(32, 2)
    reports = [assert_exact(model, "ethos-u65-256", cpu=False, runs=1, sram_budget=b).report for b in (0, 8192, 65536)]
    assert reports[0]["sram_bytes"] == 0 < reports[1]["sram_bytes"] <= 8192 < reports[2]["sram_bytes"]
    assert reports[0]["cycles"] > reports[1]["cycles"] > reports[2]["cycles"]


@pytest.mark.parametrize(("name", "kib"), [("vww_96_int8", 32), ("mobilenet_v2_224_mlzoo", 200)])
def test_public_models_fit_budgets_that_vela_exceeds(corpus, name, kib):
    model = (corpus / "models" / f"{name}.tflite").read_bytes()
    assert assert_exact(model, cpu=False, runs=1, sram_budget=kib * 1024).report["sram_bytes"] <= kib * 1024


def test_17_channels_avoid_nhcwb16_padding(corpus):
    depth_16, depth_17 = (
        tvm_npu.build(corpus / "shapes" / f"conv_chain_c{c}.tflite", sram_budget="min") for c in (16, 17)
    )
    assert depth_17.report["sram_bytes"] < 1.1 * depth_16.report["sram_bytes"]


def build_keyword_spotter():
    """One wide convolution and a classifier, whose plans are smaller than the levels that they are searched at."""
    model = RandomNetworkBuilder(0)
    x = model.add_conv(model.add_input((1, 49, 40, 1)), 8, ((10, 8), (2, 2), (1, 1), "SAME"))
    return model.serialize_model(model.add_conv(x, 4, ((25, 20), (1, 1), (1, 1), "VALID")))


@pytest.mark.parametrize("memory_mode", ["Shared_Sram", "Sram_Only"])
@pytest.mark.parametrize(
    "model", [build_keyword_spotter(), build_bottleneck_model(16, 1)], ids=["keywords", "bottleneck"]
)
def test_exact_budgets_of_returned_plan_are_met(model, memory_mode):
    smallest = build_model(model, sram_budget="min", memory_mode=memory_mode).compilation
    min_sram_bytes = smallest.program.sram_bytes
    for budget in np.geomspace(min_sram_bytes, 2 * min_sram_bytes, 8).round().astype(int).tolist():
        expected = smallest.rebuild_for_objective(Objective(sram_budget=budget))
        sram_bytes = expected.program.sram_bytes
        assert sram_bytes <= budget
        actual = smallest.rebuild_for_objective(Objective("Performance", sram_bytes, expected.cycles))
        assert actual.program.sram_bytes <= sram_bytes and actual.cycles <= expected.cycles
        actual = smallest.rebuild_for_objective(Objective("Size", None, expected.cycles))
        assert actual.program.sram_bytes <= sram_bytes and actual.cycles <= expected.cycles
        assert sram_bytes > min_sram_bytes or smallest.cycles <= 1.01 * expected.cycles


def test_micro_speech_size_plan_is_fastest_at_its_sram(corpus):
    path, target = corpus / "models" / "micro_speech.tflite", "ethos-u55-128"
    for options in ({"sram_budget": "min"}, {"sram_budget": 4200}, {"sram_budget": 4200, "cycle_budget": 60000}):
        report = tvm_npu.build(path, target, **options).report
        assert report["sram_bytes"] <= 4200 and report["cycles"] < 52_000


@pytest.mark.parametrize(("accelerator", "arena_port"), [("ethos-u55-128", "Axi0"), ("ethos-u65-256", "Axi1")])
def test_constants_in_sram_count_against_budget(tmp_path, accelerator, arena_port):
    path = tmp_path / "mode.ini"
    path.write_text(f"[Memory_Mode.Test]\ninherit=Memory_Mode.Sram_Only\narena_mem_area={arena_port}\n")
    model, options = build_bottleneck_model(24, 2), {"config": ["Arm/vela.ini", path], "memory_mode": "Test"}
    built = assert_exact(model, accelerator, cpu=False, runs=1, sram_budget="min", **options)
    program, total = built.program, built.report["sram_bytes"]
    constant_bytes = len(program.constants) + sum(len(step.payload) for step in program.steps)
    assert total == constant_bytes + (program.arena_bytes if arena_port == "Axi0" else program.cache_bytes)
    assert total == max(row["top"] for row in built.explain().memory if row["memory"] == "SRAM")
    compilation = built.compilation
    assert total == min(
        compilation.rebuild_with_plan(plan).program.sram_bytes for plan in compilation.front.compute_plans()
    )
    with pytest.raises(Refusal, match=rf"least possible is {total:,} bytes\.\n.*streams \({constant_bytes:,} bytes"):
        compilation.rebuild_for_objective(Objective(sram_budget=total - 1))
    assert compilation.rebuild_for_objective(Objective(sram_budget=total)).program.sram_bytes == total
