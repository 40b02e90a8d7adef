"""The Pareto front of plans over SRAM and cycles, and the choice of one for an objective."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tir_passes.cascader.baselines import Baseline, BaselineEstimator
from tir_passes.cascader.constants import ConstantCache, WeightEncoder
from tir_passes.cascader.defaults import FrontPoint, Tradeoffs, compute_knee_score, find_knee, find_tradeoffs
from tir_passes.cascader.dominance import filter_pareto_optimal
from tir_passes.cascader.objective import Objective
from tir_passes.cascader.plan import Plan
from tir_passes.cascader.proposals import Proposal, ProposalGenerator
from tir_passes.cascader.selection import Budgets, PlanMeter, PlanSelector, ensure_within_sram
from tir_passes.cascader.tuning import (
    BASELINE_CYCLE_FACTOR,
    KERNEL_COMMAND_BYTES,
    MAX_BASELINE_EXCESS,
    MAX_DEFAULT_SLOWDOWN,
    MAX_FALLBACK_SRAM_EXCESS,
    MAX_KNEE_ATTEMPTS,
    MAX_MEASURED_EXCESS,
    MAX_SIZE_ATTEMPTS,
    MAX_SIZE_ESTIMATE_EXCESS,
    MAX_UNPADDED_VARIANTS,
    MIN_FALLBACK_SPEEDUP,
    MIN_MEMORY_MARGIN,
    MIN_SPEEDUP,
)
from tir_passes.cascader.variants import Variant, generate_variants, remove_padding
from tir_passes.hardware.accelerator import ALIGNMENT
from tir_passes.hardware.system import System
from tir_passes.ir.layers import Network
from tir_passes.support.integer_math import round_up
from tir_passes.support.progress import show_progress


class ParetoFront:
    """The low-memory variants are searched on first use, since `Performance` with no budget rarely needs them."""

    def __init__(self, network: Network, system: System, encoder: WeightEncoder, meter: PlanMeter) -> None:
        self.system, self._network, self._meter = system, network, meter
        self.constants = ConstantCache(encoder, network)
        self._state_bytes = 0 if system.has_cache else sum(round_up(b.nbytes, ALIGNMENT) for b in network.states)
        fast_variants, self._low_memory_variants = generate_variants(network, system, self.constants)
        self._fast_generators = self._search_variants(fast_variants)

    def select_plan(self, objective: Objective) -> Plan:
        """Return the best plan for `objective`, or refuse. Budgets are checked on encoded streams."""
        sram_limit = self.system.sram_limit if objective.soft_sram_limit is None else None  # As in Vela.
        limits = (sram_limit if objective.sram_budget is None else objective.sram_budget, objective.cycle_budget)
        budgets = Budgets(*(math.inf if limit is None else limit for limit in (*limits, objective.flash_budget)))
        if not objective.has_budget:
            cap = budgets.sram_bytes if objective.soft_sram_limit is None else objective.soft_sram_limit
            return ensure_within_sram(self._select_default_plan(objective.optimise, cap), budgets, self._meter)
        selector = self._selector if objective.flash_budget is None else self._flash_selector
        if objective.minimize_sram or objective.optimise == "Size":
            return selector.select_smallest(budgets)
        return selector.select_fastest(budgets)

    @property
    def min_memory_plan(self) -> Plan:
        return self._selector.min_memory_plan

    def compute_plans(self) -> list[Plan]:
        """Return all Pareto-optimal plans, from the smallest to the fastest."""
        proposals = self._filter_by_sram_limit(self._generators)
        plans = [self._selector.min_memory_plan]
        with show_progress("Scheduling", len(proposals)) as advance:
            for proposal in proposals:
                plans.append(proposal.plan)
                advance()
        return filter_pareto_optimal(plans, lambda plan: (self._meter.count_sram_bytes(plan), plan.cycles))

    def estimate_front(self) -> list[FrontPoint]:
        """Return the front as the search estimates it, in `Plan.sram_bytes`. Much quicker than `compute_plans`."""
        return self._to_points(self._filter_by_sram_limit(self._generators))

    def estimate_tradeoffs(self, plan: Plan, objective: Objective) -> Tradeoffs:
        """Return alternatives to `plan`, from the variants that selecting it for `objective` has searched."""
        needs_all = (
            objective.has_budget
            or objective.optimise == "Size"
            or all(plan.variant is not generator.scheduler.variant for generator in self._fast_generators)
        )
        proposals = self._filter_by_sram_limit(self._generators if needs_all else self._fast_generators)
        faster, smaller = find_tradeoffs(self._to_points(proposals), FrontPoint(plan.sram_bytes, plan.cycles))
        if not smaller or objective.minimize_sram:
            return Tradeoffs(faster, None)
        # The front is steep there, so schedule the point rather than trust its estimate.
        matches = (p for p in proposals if p.sram_limit + self._state_bytes == smaller.sram_bytes)
        other = min(matches, key=lambda proposal: proposal.estimated_cycles).plan
        is_tradeoff = other.sram_bytes < plan.sram_bytes and other.cycles > plan.cycles
        return Tradeoffs(faster, FrontPoint(other.sram_bytes, other.cycles / plan.cycles) if is_tradeoff else None)

    def _search_variants(self, variants: Sequence[Variant]) -> list[ProposalGenerator]:
        with show_progress("Searching", sum(len(variant.dataflow.nodes) for variant in variants)) as advance:
            return [ProposalGenerator(variant, self.constants, advance) for variant in variants]

    @functools.cached_property
    def _generators(self) -> list[ProposalGenerator]:
        generators = [*self._fast_generators, *self._search_variants(list(self._low_memory_variants))]
        smallest = sorted(_filter_smallest(generators), key=lambda generator: generator.min_sram_estimate)
        unpadded = (remove_padding(generator.scheduler.variant) for generator in smallest[:MAX_UNPADDED_VARIANTS])
        return [*generators, *self._search_variants([variant for variant in unpadded if variant])]

    @functools.cached_property
    def _selector(self) -> PlanSelector:
        return self._create_selector(self._generators)

    @functools.cached_property
    def _flash_selector(self) -> PlanSelector:
        compact = [proposal for generator in self._generators for proposal in generator.compact_proposals]
        return self._create_selector(self._generators, compact)

    def _create_selector(self, generators: Sequence[ProposalGenerator], extra: Iterable[Proposal] = ()) -> PlanSelector:
        proposals = [*(proposal for generator in generators for proposal in generator.budget_proposals), *extra]
        return PlanSelector(self.system, proposals, _filter_smallest(generators), self._state_bytes, self._meter)

    def _filter_by_sram_limit(self, generators: Sequence[ProposalGenerator]) -> list[Proposal]:
        capacity = math.inf if self.system.sram_limit is None else self.system.sram_limit - self._state_bytes
        return [p for g in generators for p in g.proposals if p.search_level == p.sram_limit <= capacity]

    def _to_points(self, proposals: Iterable[Proposal]) -> list[FrontPoint]:
        points = (FrontPoint(p.sram_limit + self._state_bytes, p.estimated_cycles) for p in proposals)
        return filter_pareto_optimal(points, lambda point: point)

    def _select_default_plan(self, optimise: str, sram_cap: float) -> Plan:
        """Return the knee within `sram_cap`, else the fastest plan within the baseline's SRAM, else the smallest."""
        estimator = BaselineEstimator(self._network, self.system, self.constants)
        # With the arena in DRAM a conventional compiler fills the cache under either strategy.
        is_layer_by_layer = optimise == "Performance" or self.system.has_cache
        sram_bytes, cycles = (
            estimator.estimate_layer_by_layer() if is_layer_by_layer else estimator.estimate_min_memory()
        )
        baseline = Baseline(min(sram_bytes, sram_cap - self._state_bytes), cycles)
        budgets = Budgets(sram_cap, working_sram_bytes=baseline.sram_bytes + self._state_bytes)
        if optimise == "Size":
            plan = self._find_size_plan(baseline, budgets)
        else:
            baseline = baseline._replace(cycles=BASELINE_CYCLE_FACTOR * cycles)
            plan = self._find_performance_plan(self._fast_generators, baseline, budgets)
            plan = plan or self._find_performance_plan(self._generators, baseline, budgets)
        return plan or self._find_fallback_plan(budgets)

    def _find_fallback_plan(self, budgets: Budgets) -> Plan:
        """Return the fastest plan within the baseline's SRAM, which no plan meets together with its cycles.

        A conventional schedule is among the plans, so a much faster one just above that SRAM shows it to be too low.
        """
        plan = self._selector.find_fastest(budgets) or self._selector.min_memory_plan
        larger = self._selector.find_fastest(
            budgets._replace(working_sram_bytes=MAX_FALLBACK_SRAM_EXCESS * budgets.working_sram_bytes)
        )
        return larger if larger and MIN_FALLBACK_SPEEDUP * larger.cycles < plan.cycles else plan

    def _collect_candidates(
        self, generators: Sequence[ProposalGenerator], baseline: Baseline
    ) -> tuple[dict[FrontPoint, Proposal], float]:
        """Return the proposals within the SRAM of `baseline` by their estimates, and the limit on their cycles."""
        command_bytes = KERNEL_COMMAND_BYTES * self.system.has_constants_in_sram
        proposals = [
            p for g in generators for p in g.proposals if p.search_level == p.sram_limit <= baseline.sram_bytes
        ]
        min_kernel_count = min((p.kernel_count for p in proposals), default=0)
        candidates = {
            FrontPoint(p.sram_limit + command_bytes * (p.kernel_count - min_kernel_count), p.estimated_cycles): p
            for p in proposals
        }
        min_cycles = min((point.cycles for point in candidates), default=math.inf)
        if min_cycles > MAX_BASELINE_EXCESS * baseline.cycles:
            return {}, baseline.cycles
        # Where the baseline is about as fast as possible, the plans near the fastest qualify.
        return candidates, min(max(baseline.cycles, MIN_SPEEDUP * min_cycles), MAX_DEFAULT_SLOWDOWN * min_cycles)

    def _find_size_plan(self, baseline: Baseline, budgets: Budgets) -> Plan | None:
        """Return the plan at the knee. Small plans often miss their estimated SRAM, so scheduled plans are compared."""
        candidates, max_cycles = self._collect_candidates(self._generators, baseline)
        points = filter_pareto_optimal(list(candidates), lambda point: point)
        estimated_scores = {
            point: compute_knee_score(point, "Size")
            for point in points
            if point.cycles <= MAX_SIZE_ESTIMATE_EXCESS * max_cycles
        }
        best: FrontPoint | None = None
        best_plan, min_score = None, math.inf

        def try_plan(point: FrontPoint, plan: Plan) -> None:
            nonlocal best, best_plan, min_score
            sram_error = plan.sram_bytes - self._state_bytes - candidates[point].sram_limit
            score = compute_knee_score(FrontPoint(point.sram_bytes + sram_error, plan.cycles), "Size")
            if (
                score < min_score
                and plan.cycles <= MIN_SPEEDUP * max_cycles
                and budgets.is_memory_sufficient(plan, self._meter)
                and self._meter.measure_cycles(plan) <= max_cycles
            ):
                best, best_plan, min_score = point, plan, score

        for point in sorted(estimated_scores, key=estimated_scores.__getitem__)[:MAX_SIZE_ATTEMPTS]:
            if estimated_scores[point] < min_score:
                try_plan(point, candidates[point].plan)
        if best and best_plan:
            proposal = replace(candidates[best], sram_limit=best_plan.sram_bytes - self._state_bytes)
            for paged in proposal.generate_paged_proposals():
                try_plan(best, paged.plan)
        return best_plan

    def _find_performance_plan(
        self, generators: Sequence[ProposalGenerator], baseline: Baseline, budgets: Budgets
    ) -> Plan | None:
        """Return the plan at the knee. Where a plan misses its estimate and `baseline`, try the next best point."""
        candidates, max_cycles = self._collect_candidates(generators, baseline)
        baseline = baseline._replace(cycles=max_cycles)
        for _ in range(MAX_KNEE_ATTEMPTS):
            if not (knee := find_knee(list(candidates), "Performance", baseline)):
                break
            plan = candidates.pop(knee).plan
            if plan.cycles > MIN_SPEEDUP * baseline.cycles or not budgets.is_memory_sufficient(plan, self._meter):
                continue
            if self._meter.measure_cycles(plan) <= MAX_MEASURED_EXCESS * baseline.cycles:
                return plan
        return None


def _filter_smallest(generators: Sequence[ProposalGenerator]) -> list[ProposalGenerator]:
    min_sram = min(generator.min_sram_estimate for generator in generators)
    return [generator for generator in generators if generator.min_sram_estimate <= MIN_MEMORY_MARGIN * min_sram]
