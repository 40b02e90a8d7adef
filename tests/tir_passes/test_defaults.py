import re

import pytest

from scripts.architectures import FAMILIES, ArchitectureBuilder
from tests.models import build_model
from tests.simulator.streams import build_vela_network
from tests.tir_passes.networks import build_bottleneck_model
from tir_passes.cascader.defaults import FrontPoint, find_tradeoffs
from tir_passes.cascader.objective import Objective
from tir_passes.hardware.accelerator import Region
from tir_passes.support.errors import Refusal
from tvm_npu.simulator import estimate_performance


@pytest.fixture(scope="module")
def default_build():
    return build_model(build_bottleneck_model(24, 1, 24))


@pytest.mark.parametrize("seed", [9, 11, 43, 60, 80, 101, 104])
def test_defaults_dominate_vela(seed):
    builder = ArchitectureBuilder(seed)
    model = builder.serialize_model(*FAMILIES[seed % len(FAMILIES)](builder))
    compilation = build_model(model).compilation
    for optimise in ("Performance", "Size"):
        actual = compilation.rebuild_for_objective(Objective(optimise))
        vela = estimate_performance(build_vela_network(model, "ethos-u55-128", optimise).payload, actual.program.system)
        assert actual.program.sram_bytes <= vela.region_extents[Region.ARENA]
        assert actual.cycles <= 1.03 * vela.cycles


def test_defaults_lie_between_minimum_sram_and_minimum_cycles(default_build):
    objectives = Objective(minimize_sram=True), Objective("Size"), Objective(), Objective(sram_budget=1 << 30)
    smallest, size, performance, fastest = map(default_build.compilation.rebuild_for_objective, objectives)
    # A budget searches more plans than a default does, so the fastest may also be smaller than `performance`.
    assert smallest.program.sram_bytes < size.program.sram_bytes <= performance.program.sram_bytes
    assert smallest.cycles > size.cycles >= performance.cycles >= fastest.cycles


def test_soft_limit_only_caps_default_rule(default_build):
    def get_sram_bytes(**fields):
        return default_build.compilation.rebuild_for_objective(Objective(**fields)).program.sram_bytes

    default, minimum = get_sram_bytes(), get_sram_bytes(minimize_sram=True)
    assert get_sram_bytes(soft_sram_limit=1 << 30) == default
    assert minimum < get_sram_bytes(soft_sram_limit=default - 1000) <= default - 1000
    assert get_sram_bytes(soft_sram_limit=100) == minimum


def test_report_estimates_smaller_schedule(default_build):
    report = default_build.report
    smaller = report["smaller_schedule"]
    actual = default_build.compilation.rebuild_for_objective(Objective(sram_budget=smaller["sram_bytes"]))
    assert smaller["sram_bytes"] < report["sram_bytes"] and report["cycles"] < actual.cycles < 1.1 * smaller["cycles"]
    assert f"{smaller['sram_bytes']:,} bytes" in str(default_build)


def test_flash_budget_is_met_or_refused_with_minimum(default_build):
    rebuild = default_build.compilation.rebuild_for_objective
    with pytest.raises(Refusal, match=r"bytes of flash\. The least possible") as refusal:
        rebuild(Objective(flash_budget=1000))
    minimum = int(re.search(r"possible is ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    assert rebuild(Objective(flash_budget=minimum)).program.flash_bytes <= minimum
    smallest = rebuild(Objective(minimize_sram=True)).program
    budget = (minimum + smallest.flash_bytes) // 2
    program = rebuild(Objective("Size", flash_budget=budget)).program
    assert program.flash_bytes <= budget < smallest.flash_bytes
    assert smallest.sram_bytes <= program.sram_bytes < default_build.report["sram_bytes"]


def test_plan_below_its_estimated_sram_is_offered_no_speedup():
    front = [FrontPoint(4000, 2400), FrontPoint(5200, 1000)]
    assert find_tradeoffs(front, FrontPoint(3900, 1010)).faster is None
    assert find_tradeoffs(front, FrontPoint(3900, 2390)).faster.sram_bytes == 5200
