"""Compiles a case, and checks its outputs, memory sizes and budgets."""

import math
import re
from unittest import mock

from tests.fuzz.cases import generate_model
from tests.fuzz.features import collect_features, record_rewrites
from tests.models import assert_outputs_equal
from tir_passes.cascader.input_bands import CACHE_LINE_MARGIN
from tir_passes.cascader.objective import Objective
from tir_passes.hardware.accelerator import ALIGNMENT, Region
from tir_passes.hardware.system import load_system
from tir_passes.memory import hill_climb
from tir_passes.support.errors import Refusal
from tvm_npu.backend.memory_options import MemoryOptions
from tvm_npu.backend.options import CompileOptions
from tvm_npu.backend.pipeline import compile_model
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.reference import run_reference
from tvm_npu.runtime.executor import ProgramRunner, generate_random_inputs
from tvm_npu.runtime.program import TensorAddress

_FLASH_BUDGET_PERIOD = 8  # One in this many cases without a cycle budget has a flash budget.


def check_case(case, memory=MemoryOptions()):  # noqa: B008
    """Raise on any failure, and return the names of the features that `case` exercised."""
    model = generate_model(case)
    graph = import_tflite(model)
    accelerator, system_config, memory_mode = case.system
    # The full allocation search would take half of the test time, so most cases shorten it.
    max_stall_iterations = hill_climb._MAX_STALL_EFFORT // (1 if case.seed % 20 == 0 else 50)
    with record_rewrites() as rewritten, mock.patch.object(hill_climb, "_MAX_STALL_EFFORT", max_stall_iterations):
        initial_objective = Objective(minimize_sram=case.optimise == "Size" or case.sram_budget_ratio is not None)
        system = load_system(accelerator, None, system_config, memory_mode)
        try:
            compilation = compile_model(graph, CompileOptions(system, initial_objective, memory=memory))
        except Refusal as refusal:
            assert re.search("cannot be streamed|--streamed-input needs", str(refusal)), refusal
            return {"streamed input refused"}
        compilation, refusals = _compile_within_budgets(compilation, case)
    _check_memory(compilation)
    feeds = generate_random_inputs(graph.inputs, 3 if graph.states else 1, case.seed)
    runner = ProgramRunner(compilation.program, compilation.plan)
    for feed, expected in zip(feeds, run_reference(model, feeds), strict=True):
        assert_outputs_equal(runner.run(*feed), expected.outputs)
    return collect_features(compilation, rewritten, expected.outputs) | refusals


def _compile_within_budgets(compilation, case):
    """Apply the budgets of `case`. If it has an SRAM budget, `compilation` must be the minimum-SRAM build."""
    sram_budget = cycle_budget = flash_budget = None
    refusals = set()
    if case.sram_budget_ratio is not None:
        minimum = compilation.program.sram_bytes
        # The minimum cache size may be 0; the budget is then a fraction of the arena.
        sram_budget = math.floor(
            case.sram_budget_ratio * minimum or max(case.sram_budget_ratio - 1, 0) * compilation.program.arena_bytes
        )
        if sram_budget < minimum:
            assert _get_reported_minimum(compilation, Objective(case.optimise, sram_budget)) == minimum
            sram_budget = minimum
            refusals.add("SRAM budget refused")
    if case.cycle_budget_ratio is not None and compilation.cycles:
        minimum = _get_reported_minimum(compilation, Objective(case.optimise, sram_budget, 1))
        cycle_budget = math.floor(max(case.cycle_budget_ratio, 1) * minimum)
        if case.cycle_budget_ratio < 1:
            assert _get_reported_minimum(compilation, Objective(case.optimise, sram_budget, minimum - 1)) == minimum
            refusals.add("cycle budget refused")
    elif case.seed % _FLASH_BUDGET_PERIOD == 0 and compilation.cycles:
        flash_budget = _get_reported_minimum(compilation, Objective(case.optimise, sram_budget, None, 1))
        flash_budget = math.floor(flash_budget * (1 + case.seed % 3 / 10))
        refusals.add("flash budget refused")
    if (budgets := (sram_budget, cycle_budget, flash_budget)) != (None, None, None):
        compilation = compilation.rebuild_for_objective(Objective(case.optimise, *budgets))
    assert flash_budget is None or compilation.program.flash_bytes <= flash_budget, "the flash budget is missed"
    assert sram_budget is None or compilation.program.sram_bytes <= sram_budget, "the SRAM budget is missed"
    assert cycle_budget is None or compilation.cycles <= cycle_budget, "the cycle budget is missed"
    return compilation, refusals


def _get_reported_minimum(compilation, objective):
    try:
        compilation.rebuild_for_objective(objective)
    except Refusal as refusal:
        return int(re.search(r"least possible is \D*([\d,]+)", str(refusal))[1].replace(",", ""))
    raise AssertionError(f"{objective} was met, although its budget is below the reported minimum")


def _check_memory(compilation):
    """Check that each region ends at the highest byte that the streams, the CPU or the caller access."""
    program = compilation.program
    addresses = [*program.inputs, *program.outputs, *(address for address, _ in program.states)]
    for step in program.cpu_steps:
        addresses += [x for x in (*step.inputs, *step.outputs, *step.scratch) if isinstance(x, TensorAddress)]
    ends = [(address.region, address.offset + address.nbytes) for address in addresses]
    if streamed := program.streamed_input:
        rows = [rows for band in program.input_steps for rows in band.ranges]
        assert [i for first, count, _ in rows for i in range(first, first + count)] == list(range(streamed.row_count))
        ends += [(Region.ARENA, offset + count * streamed.stored_row_bytes) for _, count, offset in rows]
    margin = CACHE_LINE_MARGIN * any(band.is_concurrent for band in program.input_steps)
    ends += [end for estimate in compilation.performance_estimates for end in estimate.region_extents.items()]
    for region, size in program.region_sizes.items():
        highest = max((end for end_region, end in ends if end_region == region), default=0)
        assert 0 <= size - highest < ALIGNMENT + margin, f"{region.name} has {size} bytes, and {highest} are touched"
    working_bytes = compilation.plan.sram_bytes
    assert (
        working_bytes == program.working_sram_bytes == compilation.program.merge_state_into_arena().working_sram_bytes
    )
    assert program.sram_bytes == working_bytes + program.flash_bytes * (program.system.memory_mode == "Sram_Only")
