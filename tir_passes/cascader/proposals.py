"""Proposals for the Pareto front: a partition into cascades and an SRAM limit."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tir_passes.cascader.constants import ConstantCache
from tir_passes.cascader.plan import Cascade, Plan, Stripe, count_constant_bytes
from tir_passes.cascader.prefetch import prefetch_weights
from tir_passes.cascader.schedule import Scheduler
from tir_passes.cascader.search import CascadeSearch, Partition
from tir_passes.cascader.stripe_configs import WeightBuffering
from tir_passes.cascader.tuning import (
    BUDGET_CREDIT_WEIGHTS,
    COMPACT_KERNEL_PENALTY,
    LARGE_WEIGHTS_FRACTION,
    LIMITS_PER_DOUBLING,
    LONG_NETWORK_CYCLE_RATIO,
    LOWER_BOUND_FACTOR,
    MAX_CORRECTION_ROUNDS,
    MAX_CYCLE_RATIO,
    MAX_PAGED_KERNELS,
    MAX_USEFUL_SRAM_MARGIN,
    MIN_COMMAND_BYTES,
    MIN_LAYER_SWITCH_BYTES,
    MIN_PAGING_GAIN,
    MIN_SRAM_LIMIT,
    MIN_SRAM_RATIO,
    PAGED_PEAK_RATIO,
    PEAK_TOLERANCE,
    PREFETCH_CREDIT_WEIGHTS,
    SLACK_PEAK_RATIO,
)
from tir_passes.cascader.variants import Variant
from tir_passes.ir.layers import Layer


@dataclass(frozen=True, eq=False)
class Proposal:
    sram_limit: int  # In bytes, excluding state.
    estimated_cycles: float
    scheduler: Scheduler
    partition: Partition
    allocation_targets: tuple[int, ...]  # The allocator's target in bytes, followed by fallback targets.
    estimated_peak: float  # In bytes, without prefetched weights.
    search_level: int  # The SRAM limit at which the search found the partition. It may not fit a lower `sram_limit`.
    paged_cascades: frozenset[Cascade] = frozenset()

    @property
    def cycle_bound(self) -> float:
        return LOWER_BOUND_FACTOR * self.estimated_cycles

    @property
    def kernel_count(self) -> int:
        return self.partition.kernel_count

    @property
    def is_long(self) -> bool:
        return self.scheduler.variant.dataflow.is_long

    @property
    def is_tightly_packed(self) -> bool:
        return self.allocation_targets == (0,)

    @property
    def compute_cycles(self) -> float:
        """The kernels' cycles without DMA stalls, which can be computed before allocation."""
        _, timings = self.scheduler.get_ops(self.partition.cascades)
        return sum(timing.cycles for timing in timings)

    @functools.cached_property
    def min_flash_bytes(self) -> int:
        """A lower bound on the constants and command streams."""
        ops, _ = self.scheduler.get_ops(self.partition.cascades)
        stripes = [op.step for op in ops if isinstance(op.step, Stripe)]
        switch_count = sum(a.layer.source != b.layer.source for a, b in itertools.pairwise(stripes))
        return count_constant_bytes(stripes) + MIN_COMMAND_BYTES * len(stripes) + MIN_LAYER_SWITCH_BYTES * switch_count

    def exceeds_sram(self, capacity: float) -> bool:
        """Return whether the live bytes exceed `capacity` at some step, which needs no addresses."""
        return self._compute_peak(self.paged_cascades) > capacity

    def pack_tightly(self, paged: frozenset[Cascade] = frozenset()) -> Proposal:
        """Return this proposal with its peak of live bytes as the SRAM limit, and pages in the cascades `paged`."""
        size = self._compute_peak(paged)
        return Proposal(size, self.estimated_cycles, self.scheduler, self.partition, (0,), size, size, paged)

    def _compute_peak(self, paged: frozenset[Cascade]) -> int:
        return max(self.scheduler.compute_peaks(self.partition.cascades, paged).values(), default=0)

    def generate_paged_proposals(self) -> Iterator[Proposal]:
        """Yield this proposal tightly packed, with pages in its largest cascades, if that lowers its peak."""
        cascades = self.partition.cascades
        peaks = self.scheduler.compute_peaks(cascades, frozenset())
        paged = frozenset(cascade for cascade in cascades if peaks[cascade] > PAGED_PEAK_RATIO * self.sram_limit)
        if self.kernel_count <= MAX_PAGED_KERNELS and MIN_PAGING_GAIN * self._compute_peak(paged) < self.sram_limit:
            yield self.pack_tightly(paged)

    @functools.cached_property
    def plan(self) -> Plan:
        system, schedules = self.scheduler.variant.system, []
        for target_bytes in self.allocation_targets:
            schedules.append(self.scheduler.get_schedule(self.partition.cascades, target_bytes, self.paged_cascades))
            if schedules[-1].sizes[system.sram_region] <= self.sram_limit:
                break
        else:
            if (cascades := self._pair_row_directions()) != self.partition.cascades:
                schedules.append(self.scheduler.get_schedule(cascades, self.allocation_targets[0]))
        schedule = min(schedules, key=lambda schedule: schedule.sizes[system.sram_region])
        return prefetch_weights(system, schedule, self.sram_limit)

    def _pair_row_directions(self) -> tuple[Cascade, ...]:
        """Return the cascades, where each one after a striped layer with large weights keeps its direction."""
        cascades, nodes = self.partition.cascades, self.scheduler.variant.dataflow.nodes
        result = list(cascades)
        for index, cascade in enumerate(cascades[:-1]):
            config = cascade.configs[0]
            if (
                len(cascade.configs) == 1
                and config
                and config.buffering == WeightBuffering.RESIDENT
                and config.height < nodes[cascade.start].height
                and not (result[index].keeps_direction or self.paged_cascades)
                and isinstance(config.layer, Layer)
                and config.layer.weights
                and config.layer.weights.values.size > LARGE_WEIGHTS_FRACTION * self.sram_limit
            ):
                result[index + 1] = cascades[index + 1]._replace(keeps_direction=True)
        return tuple(result)


class ProposalGenerator:
    """Searches one variant. Its proposals do not depend on a budget."""

    def __init__(self, variant: Variant, constants: ConstantCache, report_progress: Callable[[], object]) -> None:
        self._search = CascadeSearch(variant, constants, report_progress)
        self.scheduler = Scheduler(variant, constants)
        self.min_sram_estimate = self._search.estimate_min_sram()
        self._is_long = variant.dataflow.is_long

    @functools.cached_property
    def proposals(self) -> list[Proposal]:
        return self._search_proposals(self._sram_limits, PREFETCH_CREDIT_WEIGHTS)

    @functools.cached_property
    def budget_proposals(self) -> list[Proposal]:
        """`proposals`, and those of a wider search between their SRAM limits, which a budget may fall on."""
        if self._is_long:
            return self.proposals
        limits = [math.isqrt(low * high) for low, high in itertools.pairwise(self._sram_limits)]
        return [*self.proposals, *self._search_proposals([self.min_sram_estimate, *limits], BUDGET_CREDIT_WEIGHTS)]

    def _search_proposals(self, limits: Sequence[int], weights: Sequence[float]) -> list[Proposal]:
        should_prefetch = self.scheduler.variant.system.should_prefetch
        searches = self._search.find_fastest_partitions(limits, weights if should_prefetch else weights[:1])
        return list(self._generate_proposals(limits, searches))

    @functools.cached_property
    def compact_proposals(self) -> list[Proposal]:
        """Proposals with the fewest kernels, and so the shortest command streams, at each SRAM limit."""
        [results] = self._search.find_fastest_partitions(self._sram_limits, [0], COMPACT_KERNEL_PENALTY)
        first_results = {
            partition: (limit, cycles)
            for limit, (cycles, partition) in reversed(list(zip(self._sram_limits, results, strict=True)))
        }
        return [
            Proposal(limit, cycles, self.scheduler, partition, (limit,), partition.peak_bytes, limit)
            for partition, (limit, cycles) in first_results.items()
        ]

    @functools.cached_property
    def min_memory_proposal(self) -> Proposal:
        return self._find_min_memory_proposal(self._search)

    @functools.cached_property
    def slack_proposal(self) -> Proposal:
        """A slower proposal with minimum SRAM. Few of its cascades are near the peak, so it is easier to allocate."""
        return self._find_min_memory_proposal(self._search.add_peak_penalty(SLACK_PEAK_RATIO * self.min_sram_estimate))

    def _find_min_memory_proposal(self, search: CascadeSearch) -> Proposal:
        """Repeat the search at the minimum SRAM, with the peaks that it underestimated corrected."""
        proposals = []
        for _ in range(MAX_CORRECTION_ROUNDS):
            sram_limit = search.estimate_min_sram()
            [[(cycles, partition)]] = search.find_fastest_partitions([sram_limit], PREFETCH_CREDIT_WEIGHTS[:1])
            peaks = self.scheduler.compute_peaks(partition.cascades, frozenset())
            size = max(peaks.values(), default=0)
            proposals.append(Proposal(size, cycles, self.scheduler, partition, (0,), size, size))
            underestimated = {cascade: peak for cascade, peak in peaks.items() if peak > PEAK_TOLERANCE * sram_limit}
            if not underestimated or min(proposal.sram_limit for proposal in proposals) <= PEAK_TOLERANCE * sram_limit:
                break
            search = search.adjust_peaks(underestimated)
        return min(proposals, key=lambda proposal: (proposal.sram_limit, proposal.estimated_cycles))

    @functools.cached_property
    def _sram_limits(self) -> list[int]:
        min_sram, max_limit = self.min_sram_estimate, MAX_USEFUL_SRAM_MARGIN * self._search.estimate_max_useful_sram()
        powers = itertools.count(math.ceil(math.log2(max(min_sram + 1, MIN_SRAM_LIMIT)) * LIMITS_PER_DOUBLING))
        limits = (round(2 ** (power / LIMITS_PER_DOUBLING)) for power in powers)
        return [min_sram, *itertools.takewhile(lambda limit: limit <= max_limit, limits)]

    def _generate_proposals(
        self, limits: Sequence[int], searches: Sequence[Sequence[tuple[float, Partition]]]
    ) -> Iterator[Proposal]:
        """Yield the proposals of each SRAM limit that gains on the lower ones."""
        should_prefetch = self.scheduler.variant.system.should_prefetch
        targets: dict[Partition, tuple[int, ...]] = {}
        last_levels: dict[Partition, int] = {}
        min_cycles, last_limit = math.inf, 0
        for previous_limit, limit, *results in zip([limits[0], *limits[:-1]], limits, *searches, strict=True):
            cycles = min(cycles for cycles, _ in results)
            if self._is_long and cycles >= LONG_NETWORK_CYCLE_RATIO * min_cycles:
                continue
            # More SRAM may help prefetching even where the estimate, which assumes ideal packing, is flat.
            is_far = should_prefetch and limit > MIN_SRAM_RATIO * last_limit
            if cycles >= MAX_CYCLE_RATIO * min_cycles and not is_far and limit >= MIN_SRAM_RATIO * limits[0]:
                continue
            for partition, estimate in {partition: estimate for estimate, partition in results}.items():
                peak = partition.peak_bytes
                # The partition may also fit in the level below, which serves a budget between the two levels.
                if previous_limit < limit and last_levels.get(partition) != previous_limit:
                    squeezed_targets = targets.get(partition, (previous_limit,))
                    yield Proposal(previous_limit, estimate, self.scheduler, partition, squeezed_targets, peak, limit)
                targets.setdefault(partition, (limit, previous_limit))
                yield Proposal(limit, estimate, self.scheduler, partition, targets[partition], peak, limit)
                last_levels[partition] = limit
            min_cycles, last_limit = min(min_cycles, cycles), limit
