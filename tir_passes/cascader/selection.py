"""Selects the fastest or the smallest plan within budgets.

Proposals do not depend on the budgets, so all budgets choose among the same plans. Scheduling a proposal costs far
more than estimating it, and encoding its plan more again, so bounds exclude those that cannot win.
"""

import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from tir_passes.cascader import refusals
from tir_passes.cascader.plan import Plan
from tir_passes.cascader.proposals import Proposal, ProposalGenerator
from tir_passes.cascader.tuning import (
    ESTIMATE_ERROR_STEPS,
    FRAGMENTATION_MARGIN,
    KERNEL_COMMAND_BYTES,
    LOWER_BOUND_FACTOR,
    MAX_ALTERNATIVE_PLANS,
    MAX_ESTIMATE_ERROR,
    MAX_LEVEL_EXCESS,
    MAX_MEASURED_STEPS,
    MAX_OVERESTIMATE,
    MAX_PLAN_ESTIMATE_ERROR,
    MAX_REFINEMENT_KERNELS,
    MAX_SPECULATIVE_KERNELS,
    MAX_UNREFINED_ERROR,
    MIN_ESTIMATE_ERROR,
    MIN_MEMORY_MARGIN,
    PEAK_LOWER_BOUND_FACTOR,
    PEAK_TOLERANCE,
    SEARCH_ERROR_IN_KERNELS,
)
from tir_passes.hardware.system import System


class PlanMeter(Protocol):
    """Measures a plan on its encoded streams."""

    def count_sram_bytes(self, plan: Plan) -> int:
        """Return `Plan.sram_bytes`, plus any constants and command streams in SRAM."""

    def count_flash_bytes(self, plan: Plan) -> int: ...

    def measure_cycles(self, plan: Plan) -> int: ...


class Budgets(NamedTuple):
    sram_bytes: float = math.inf
    cycles: float = math.inf
    flash_bytes: float = math.inf
    working_sram_bytes: float = math.inf  # Limits `Plan.sram_bytes`.

    def is_memory_sufficient(self, plan: Plan, meter: PlanMeter) -> bool:
        return (
            plan.sram_bytes <= min(self.sram_bytes, self.working_sram_bytes)
            and (self.sram_bytes == math.inf or meter.count_sram_bytes(plan) <= self.sram_bytes)
            and (self.flash_bytes == math.inf or meter.count_flash_bytes(plan) <= self.flash_bytes)
        )


class PlanSelector:
    def __init__(
        self,
        system: System,
        proposals: Iterable[Proposal],
        low_memory_generators: Sequence[ProposalGenerator],
        state_bytes: int,
        meter: PlanMeter,
    ) -> None:
        self._system, self._state_bytes, self._meter = system, state_bytes, meter
        self._low_memory_generators = low_memory_generators
        self._proposals = sorted(proposals, key=lambda proposal: (proposal.sram_limit, proposal.estimated_cycles))
        self._siblings: dict[object, list[Proposal]] = defaultdict(list)
        for proposal in self._proposals:
            self._siblings[proposal.partition, proposal.allocation_targets].append(proposal)

    def select_fastest(self, budgets: Budgets) -> Plan:
        """Return the fastest plan within `budgets`, or refuse."""
        self._check_minimum_sram(budgets)
        plan = self.find_fastest(budgets) or self._select_min_flash(budgets)
        if (cycles := self._meter.measure_cycles(plan)) <= budgets.cycles:
            # A plan that is much slower than its estimate may have displaced faster ones.
            is_underestimated = cycles > plan.cycles * (1 + MAX_UNREFINED_ERROR)
            return self._refine_fastest(plan, budgets, MAX_ALTERNATIVE_PLANS) if is_underestimated else plan
        plan = self._refine_fastest(plan, budgets)
        # The search for the smallest plan tries others, and must not beat the minimum that a refusal names.
        while (cycles := self._meter.measure_cycles(plan)) > budgets.cycles and (
            faster := self._find_smallest(budgets._replace(cycles=cycles - 1))
        ):
            plan = faster
        if cycles > budgets.cycles:
            has_sram_budget = budgets.sram_bytes < math.inf
            raise refusals.refuse_cycles(budgets.cycles, cycles, self._meter.count_sram_bytes(plan), has_sram_budget)
        return plan

    def select_smallest(self, budgets: Budgets) -> Plan:
        """Return the plan with the least SRAM within `budgets`, or refuse."""
        self._check_minimum_sram(budgets)
        if budgets.cycles == budgets.flash_bytes == math.inf:
            return ensure_within_sram(self.min_memory_plan, budgets, self._meter)
        return self._find_smallest(budgets) or self.select_fastest(budgets)

    def _check_minimum_sram(self, budgets: Budgets) -> None:
        """Keep the reported minimum the same for all budgets, where command streams make sizes hard to estimate."""
        if self._system.has_constants_in_sram and budgets.sram_bytes < math.inf:
            smallest = min(self._proposals, key=self._estimate_size)
            if (
                self._get_capacity(budgets)
                < MIN_MEMORY_MARGIN * self._estimate_size(smallest) + smallest.min_flash_bytes
            ):
                ensure_within_sram(self.min_memory_plan, budgets, self._meter)

    @functools.cached_property
    def min_memory_plan(self) -> Plan:
        plan = self._find_smallest(Budgets())
        assert plan
        return plan

    def find_fastest(self, budgets: Budgets) -> Plan | None:
        """Return the fastest plan within the budgets for memory, by a best-first search on lower bounds."""
        capacity = self._get_capacity(budgets)
        # A partition that is squeezed below its search level serves only a budget between the two levels.
        proposals = [
            p for p in self._proposals if p.sram_limit == p.search_level or p.sram_limit <= capacity < p.search_level
        ]
        queue = [(proposal.cycle_bound, False, index) for index, proposal in enumerate(proposals)]
        heapq.heapify(queue)
        best, min_score = None, math.inf
        while queue and queue[0][0] < min_score:
            _, is_refined, index = heapq.heappop(queue)
            proposal = proposals[index]
            if not is_refined:
                if self._may_fit(proposal, budgets):
                    if proposal.is_long and proposal.sram_limit > capacity:  # No other level has this partition.
                        proposals[index] = proposal.pack_tightly()
                    heapq.heappush(queue, (max(proposal.cycle_bound, proposal.compute_cycles), True, index))
            elif (score := max(proposal.plan.cycles, proposal.cycle_bound)) < min_score and self._is_within_budgets(
                proposal, budgets
            ):
                best, min_score = proposal, score
        if best and best.is_long:
            return best.plan
        plans = [*self._find_close_plans(best, proposals, budgets), best.plan] if best else []
        min_estimate = min(generator.min_sram_estimate for generator in self._low_memory_generators)
        if not best or capacity <= MIN_MEMORY_MARGIN * min_estimate:
            smallest = self.min_memory_plan
            if smallest.cycles <= min_score * (1 + _estimate_error(smallest)) and budgets.is_memory_sufficient(
                smallest, self._meter
            ):
                plans.append(smallest)
        if len(plans) < 2:
            return next(iter(plans), None)
        return min(plans, key=lambda plan: (self._meter.measure_cycles(plan), plan.sram_bytes))

    def _find_close_plans(self, best: Proposal, proposals: Sequence[Proposal], budgets: Budgets) -> list[Plan]:
        """Return plans that smaller budgets may select, and that the estimate's error may have put behind `best`."""
        cycles, step_count = best.plan.cycles, len(best.plan.steps)
        max_cycles = cycles * (1 + _estimate_error(best.plan))
        max_sram_bytes = max(best.sram_limit, best.plan.sram_bytes - self._state_bytes)
        nearby = [
            p
            for p in reversed(proposals)
            if p is not best and p.sram_limit <= max_sram_bytes and p.cycle_bound <= MAX_OVERESTIMATE * cycles
        ]
        count = max(1, MAX_MEASURED_STEPS // (step_count + 1))
        feasible = itertools.islice((p for p in nearby[: 4 * count] if p.compute_cycles <= max_cycles), 2 * count)
        close = sorted((p for p in feasible if p.plan.cycles <= max_cycles), key=lambda p: p.plan.cycles)
        return [p.plan for p in close[:count] if self._is_within_budgets(p, budgets)]

    def _refine_fastest(self, plan: Plan, budgets: Budgets, max_count: int | None = None) -> Plan:
        """Return the fastest of `plan` and of up to `max_count` plans that may be as fast, by measuring them."""
        max_cycles = max(plan.cycles, self._meter.measure_cycles(plan)) * (1 + _estimate_error(plan))
        candidates = (
            p
            for p in sorted(self._all_proposals, key=lambda proposal: proposal.estimated_cycles)
            if _may_meet_cycles(p, max_cycles) and self._may_fit(p, budgets, is_exhaustive=True)
        )
        max_estimate = plan.cycles * (1 + _estimate_error(plan, MAX_PLAN_ESTIMATE_ERROR))
        close = [p for p in _take_within_effort(candidates) if p.plan.cycles <= max_estimate]
        if max_count:  # Plans with equal estimates are usually equal.
            distinct = {p.plan.cycles: p for p in close if p.plan.sram_bytes <= budgets.sram_bytes}
            close = [distinct[cycles] for cycles in sorted(distinct)[:max_count]]
        plans = [p.plan for p in close if self._is_within_budgets(p, budgets)]
        return min([plan, *plans], key=self._meter.measure_cycles)

    def _select_min_flash(self, budgets: Budgets) -> Plan:
        """Return a plan within `budgets` from those with the fewest commands, or refuse the SRAM or flash budget."""
        memory_budgets = budgets._replace(flash_bytes=math.inf)
        plans = [ensure_within_sram(self.min_memory_plan, budgets, self._meter)]
        candidates = (
            p for p in sorted(self._proposals, key=lambda p: p.kernel_count) if self._may_fit(p, memory_budgets)
        )
        plans += [p.plan for p in _take_within_effort(candidates) if self._is_within_budgets(p, memory_budgets)]
        plans.sort(key=lambda plan: plan.constant_bytes + KERNEL_COMMAND_BYTES * len(plan.steps))
        plan = min(plans[: max(2, MAX_MEASURED_STEPS // (len(plans[0].steps) + 1))], key=self._meter.count_flash_bytes)
        if (flash_bytes := self._meter.count_flash_bytes(plan)) > budgets.flash_bytes:
            raise refusals.refuse_flash(budgets.flash_bytes, flash_bytes, plan, budgets.sram_bytes < math.inf)
        return plan

    def _find_smallest(self, budgets: Budgets) -> Plan | None:
        """Return the plan with the least SRAM within `budgets`, and of those the fastest.

        The first pass stops at the first plan that is within them, and skips proposals that would be too slow if their
        estimate erred like the last one. The second pass tries the others, nearest first, with limited effort.
        """
        best: Proposal | None = None
        error_factors: dict[object, float] = defaultdict(lambda: LOWER_BOUND_FACTOR)

        def try_proposal(proposal: Proposal) -> None:
            nonlocal best, budgets
            cycles = proposal.plan.cycles
            if budgets.cycles < math.inf:
                if (
                    cycles * (LOWER_BOUND_FACTOR - _estimate_error(proposal.plan, MAX_PLAN_ESTIMATE_ERROR))
                    <= budgets.cycles
                ):
                    if not self._is_within_budgets(proposal, budgets):
                        return
                    cycles = self._meter.measure_cycles(proposal.plan)
                error_factors[proposal.scheduler] = (
                    (1 - _estimate_error(proposal.plan)) * cycles / max(proposal.estimated_cycles, 1)
                )
            if cycles <= budgets.cycles and self._is_within_budgets(proposal, budgets):
                size = self._meter.count_sram_bytes(proposal.plan)
                if not best or size < budgets.sram_bytes or proposal.plan.cycles < best.plan.cycles:
                    best, budgets = proposal, budgets._replace(sram_bytes=size)

        skipped = []
        for proposal in filter(lambda p: _may_meet_cycles(p, budgets.cycles), self._all_proposals):
            is_promising = proposal.estimated_cycles * error_factors[proposal.scheduler] <= budgets.cycles
            if not is_promising or (best and not self._may_be_smaller(proposal, budgets)):
                skipped.append(proposal)
            elif self._may_fit(proposal, budgets):
                try_proposal(proposal)
        if best:
            best_size = self._estimate_size(best)
            # A proposal that is estimated to be larger rarely turns out smaller.
            skipped.sort(
                key=lambda p: max(best_size - self._estimate_size(p), 4 * (self._estimate_size(p) - best_size))
            )
        candidates = (p for p in skipped if self._has_low_estimate(p, budgets))
        for proposal in _take_within_effort(candidates, by_partition=not self._system.has_constants_in_sram):
            if self._may_fit(proposal, budgets) and LOWER_BOUND_FACTOR * proposal.compute_cycles <= budgets.cycles:
                try_proposal(proposal)
        if best and not (best.is_tightly_packed or best.is_long):
            try_proposal(best.pack_tightly())
        return best.plan if best else None

    @functools.cached_property
    def _all_proposals(self) -> list[Proposal]:
        """The tightly packed minimum-SRAM proposals, then the others, each by ascending size."""
        generators = sorted(self._low_memory_generators, key=lambda g: self._estimate_size(g.min_memory_proposal))
        smallest = [
            *generators[0].min_memory_proposal.generate_paged_proposals(),
            *(g.min_memory_proposal for g in generators),
        ]
        tightly_packed = [*sorted(smallest, key=self._estimate_size), generators[0].slack_proposal]
        if self._system.has_constants_in_sram:  # Their long command streams can outweigh their small buffers.
            return sorted([*tightly_packed, *self._proposals], key=self._estimate_size)
        return [*tightly_packed, *sorted(self._proposals, key=self._estimate_size)]

    def _estimate_size(self, proposal: Proposal) -> int:
        """Estimate the SRAM that differs between proposals."""
        return proposal.sram_limit + KERNEL_COMMAND_BYTES * proposal.kernel_count * self._system.has_constants_in_sram

    def _get_capacity(self, budgets: Budgets) -> float:
        return min(budgets.sram_bytes, budgets.working_sram_bytes) - self._state_bytes

    def _may_be_smaller(self, proposal: Proposal, budgets: Budgets) -> bool:
        """Return whether `proposal` is far enough below the smallest plan so far to be tried in the first pass."""
        if proposal.is_tightly_packed:
            return PEAK_TOLERANCE * proposal.sram_limit < self._get_capacity(budgets)
        is_far_below = FRAGMENTATION_MARGIN * proposal.sram_limit < self._get_capacity(budgets)
        return is_far_below and not self._system.has_constants_in_sram  # The capacity then includes constants.

    def _has_low_estimate(self, proposal: Proposal, budgets: Budgets) -> bool:
        return PEAK_LOWER_BOUND_FACTOR * proposal.estimated_peak <= self._get_capacity(budgets)

    def _may_fit(self, proposal: Proposal, budgets: Budgets, is_exhaustive: bool = False) -> bool:
        """Return False if lower bounds show that `proposal` exceeds a budget for memory. Cheap bounds come first."""
        capacity = self._get_capacity(budgets)
        if not self._has_low_estimate(proposal, budgets):
            return False
        if budgets.flash_bytes < math.inf and proposal.min_flash_bytes > budgets.flash_bytes:
            return False
        if self._system.has_constants_in_sram and budgets.sram_bytes < math.inf:
            capacity = min(capacity, budgets.sram_bytes - self._state_bytes - proposal.min_flash_bytes)
        if proposal.sram_limit <= capacity:
            return True
        # Prefetched weights usually fill a level, whatever the peak of the other buffers.
        fills_level = self._system.should_prefetch and proposal.sram_limit > MAX_LEVEL_EXCESS * capacity
        is_costly = proposal.kernel_count > MAX_SPECULATIVE_KERNELS and not (is_exhaustive or proposal.is_long)
        if (fills_level and is_costly) or proposal.exceeds_sram(capacity):
            return False
        # Prefetching rarely takes less SRAM at a higher level, so the first level above the budget stands for the rest.
        siblings = self._siblings.get((proposal.partition, proposal.allocation_targets), ())
        first = next((p for p in siblings if p.sram_limit > capacity), proposal)
        return is_exhaustive or first is proposal or self._is_within_budgets(first, budgets)

    def _is_within_budgets(self, proposal: Proposal, budgets: Budgets) -> bool:
        return budgets.is_memory_sufficient(proposal.plan, self._meter)


def ensure_within_sram(smallest: Plan, budgets: Budgets, meter: PlanMeter) -> Plan:
    if (sram_bytes := meter.count_sram_bytes(smallest)) > budgets.sram_bytes:
        raise refusals.refuse_sram(budgets.sram_bytes, smallest, sram_bytes)
    return smallest


def _estimate_error(plan: Plan, max_error: float = MAX_ESTIMATE_ERROR) -> float:
    """Return the fraction by which the estimate of `plan` may misorder it among similar plans."""
    return MIN_ESTIMATE_ERROR + min(max_error, ESTIMATE_ERROR_STEPS / (len(plan.steps) + 1))


def _may_meet_cycles(proposal: Proposal, cycles: float) -> bool:
    return proposal.cycle_bound <= cycles * (
        1 / LOWER_BOUND_FACTOR + SEARCH_ERROR_IN_KERNELS / (proposal.kernel_count + 1)
    )


def _take_within_effort(proposals: Iterable[Proposal], by_partition: bool = False) -> Iterator[Proposal]:
    """Yield the leading proposals with MAX_REFINEMENT_KERNELS in all. The estimates of large plans need few trials.

    With `by_partition`, proposals that share their kernels count once, which suits a caller that encodes few of them.
    """
    kernel_counts: dict[object, int] = {}
    for proposal in proposals:
        yield proposal
        kernel_counts[proposal.partition if by_partition else proposal] = proposal.kernel_count
        if sum(kernel_counts.values()) > MAX_REFINEMENT_KERNELS:
            return
