"""Spends the SRAM that a plan leaves of its budget: on resident weights, and on a second band of a streamed input."""

import contextlib
import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from tir_passes.cascader.objective import Objective
from tir_passes.cascader.pareto import ParetoFront
from tir_passes.cascader.plan import Allocation, Cascade, Plan, Stripe
from tir_passes.cascader.prefetch import prefetch_weights
from tir_passes.cascader.schedule import Scheduler
from tir_passes.cascader.stripe_configs import StripeConfig, WeightBuffering
from tir_passes.hardware.accelerator import Region
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import Layer
from tir_passes.ir.records import Address
from tir_passes.memory.live_range import LiveRange
from tir_passes.support.errors import Refusal

_ARENA_RATIO = 0.6  # Each candidate for resident weights has at most this fraction of the previous one's arena.
_MAX_ARENA_COUNT = 6  # Candidates. Each costs one selection from the front and up to two more schedules.
_HIDDEN_FETCH_WEIGHT = 0.25  # Per cycle of a transfer that kernels hide: it still delays later prefetches.
_MAX_SLOWDOWN = 1.01  # A second band may displace prefetched weights that save at most 1% of the cycles.


class SpareSramPlanner:
    """Derives plans from those of `front`. They keep their cascades, so no search is repeated."""

    def __init__(
        self, front: ParetoFront, measure_cycles: Callable[[Plan], int], count_sram_bytes: Callable[[Plan], int]
    ) -> None:
        self._front, self._system = front, front.system
        self._measure_cycles, self._count_sram_bytes = measure_cycles, count_sram_bytes
        self._get_scheduler = functools.cache(lambda variant: Scheduler(variant, front.constants))

    def select_resident_plan(self, objective: Objective) -> Plan:
        """Return the best plan for `objective` that keeps weights in the rest of the SRAM budget."""
        if not self._system.should_prefetch or objective.minimize_sram:
            return self._front.select_plan(objective)
        sram_budget = self._get_sram_budget(objective)
        cycle_budget = math.inf if objective.cycle_budget is None else objective.cycle_budget
        if objective.optimise == "Size":
            # Resident weights may meet a cycle budget that no plan of the front meets.
            with contextlib.suppress(Refusal):
                plan = self._front.select_plan(objective)
                return min(plan, self._add_resident_weights(plan, sram_budget), key=self._measure_cycles)
        plan = min(self._generate_resident_plans(objective, sram_budget), key=self._measure_cycles)
        if (cycles := self._measure_cycles(plan)) > cycle_budget:
            raise Refusal(
                f"The model does not run in {cycle_budget:,} cycles. With resident weights, the least possible is an "
                f"estimated {cycles:,}, in {plan.sram_bytes:,} bytes of SRAM.\n"
                "Raise --cycle-budget or --sram-budget, or choose a larger accelerator."
            )
        return plan

    def add_second_band(self, plan: Plan, objective: Objective) -> Plan:
        """Return `plan` with room for the CPU to fill a band while the NPU reads the last, if `objective` allows."""
        if sum(isinstance(step, InputLayer) for step in plan.steps) < 2:
            return plan
        sram_bytes, cycles = self._count_sram_bytes(plan), self._measure_cycles(plan)
        is_for_speed = objective.optimise == "Performance" and not objective.minimize_sram
        max_sram_bytes = self._get_sram_budget(objective) if is_for_speed else sram_bytes
        max_cycles = min(_MAX_SLOWDOWN * cycles, math.inf if objective.cycle_budget is None else objective.cycle_budget)

        def make_concurrent(_: int, config: StripeConfig) -> StripeConfig:
            if isinstance(config.layer, InputLayer):
                return config._replace(layer=replace(config.layer, is_concurrent=True))
            return config

        cascades, size = _map_configs(plan, make_concurrent), plan.sizes[self._system.sram_region]
        max_size = size + max_sram_bytes - sram_bytes
        if max(self._get_scheduler(plan.variant).compute_peaks(cascades).values()) > max_size:
            return plan
        result = self._rebuild_plan(plan, cascades, size)
        # Shorter streams in SRAM could undercut the minimum of the front, which no budget could then reach.
        min_sram_bytes = sram_bytes if self._system.has_constants_in_sram else 0
        is_within_sram = min_sram_bytes <= self._count_sram_bytes(result) <= max_sram_bytes
        return result if is_within_sram and self._measure_cycles(result) <= max_cycles else plan

    def _get_sram_budget(self, objective: Objective) -> float:
        budget = self._system.sram_limit if objective.sram_budget is None else objective.sram_budget
        return math.inf if budget is None else budget

    def _generate_resident_plans(self, objective: Objective, sram_budget: float) -> Iterator[Plan]:
        """Yield plans that divide `sram_budget` between the arena and the weights, from the largest arena down."""
        # An unlimited cycle budget still selects the fastest plan, rather than the default one.
        objective = replace(objective, optimise="Performance", cycle_budget=objective.cycle_budget and sys.maxsize)
        plan = self._front.select_plan(objective)
        yield plan
        for _ in range(_MAX_ARENA_COUNT):
            yield (result := self._add_resident_weights(plan, sram_budget))
            stripes = (step for step in result.steps if isinstance(step, Stripe) and step.constants)
            if all(step.constants_address and step.constants_address.region == Region.RESIDENT for step in stripes):
                return
            smallest = self._front.select_plan(replace(objective, minimize_sram=True, cycle_budget=None))
            if plan.sram_bytes <= smallest.sram_bytes:
                return
            arena_budget = max(smallest.sram_bytes, int(_ARENA_RATIO * plan.sram_bytes))
            plan = self._front.select_plan(replace(objective, sram_budget=arena_budget))

    def _add_resident_weights(self, plan: Plan, sram_budget: float) -> Plan:
        """Return `plan` with the weights resident that save the most cycles per byte, as far as they fit."""
        scheduler, system = self._get_scheduler(plan.variant), self._system
        all_resident = _make_resident(plan, range(len(plan.variant.dataflow.nodes)))
        saved_cycles, fetch_cycles = Counter[int](), Counter[int]()
        for op, timing in zip(*scheduler.get_ops(plan.cascades), strict=True):
            saved_cycles[op.position] += round(timing.cycles)
            is_reloaded = op.buffering.is_sliced or op.position not in fetch_cycles
            if isinstance(op.step, Stripe) and op.step.constants and op.buffering != WeightBuffering.FLASH:
                byte_count = len(op.step.constants.data) * is_reloaded
                fetch_cycles[op.position] += round(byte_count / system.constants.bytes_per_cycle)
        for position, cycles in fetch_cycles.items():
            saved_cycles[position] = max(saved_cycles[position], cycles) + round(_HIDDEN_FETCH_WEIGHT * cycles)
        readers: dict[bytes, set[int]] = {}  # Layers with equal weights share one copy.
        for op, timing in zip(*scheduler.get_ops(all_resident), strict=True):
            saved_cycles[op.position] -= round(timing.cycles)
            if isinstance(op.step, Stripe) and op.step.constants:
                readers.setdefault(op.step.constants.data, set()).add(op.position)

        # Without weight buffers the arena may shrink, so all weights may fit although they do not fit beside it.
        size = plan.sizes[system.sram_region]
        if (free_bytes := sram_budget - sum(map(len, readers)) - (plan.sram_bytes - size)) >= 0:
            min_size = max(scheduler.compute_peaks(all_resident).values(), default=0)
            if min_size <= free_bytes:
                result = self._rebuild_plan(plan, all_resident, min_size)
                if result.sram_bytes <= sram_budget:
                    return result
        positions, free_bytes = set[int](), sram_budget - plan.sram_bytes
        for data in sorted(readers, key=lambda data: -sum(saved_cycles[i] for i in readers[data]) / len(data)):
            if len(data) <= free_bytes:
                positions |= readers[data]
                free_bytes -= len(data)
        if not positions:
            return plan
        result = self._rebuild_plan(plan, _make_resident(plan, positions), size)
        return result if result.sram_bytes <= sram_budget else plan

    def _rebuild_plan(self, plan: Plan, cascades: tuple[Cascade, ...], target_bytes: int) -> Plan:
        """Schedule `cascades` of the variant of `plan`. `target_bytes` excludes the state and resident weights."""
        schedule = self._get_scheduler(plan.variant).get_schedule(cascades, target_bytes)
        result = prefetch_weights(self._system, schedule, target_bytes)
        resident_layers = {
            config.layer
            for cascade in cascades
            for config in cascade.configs
            if config and config.buffering == WeightBuffering.PERSISTENT
        }
        return _allocate_resident_weights(result, resident_layers, len(schedule.ops)) if resident_layers else result


def _map_configs(plan: Plan, transform: Callable[[int, StripeConfig], StripeConfig]) -> tuple[Cascade, ...]:
    """Return the cascades of `plan`, with `transform` applied to each (layer position, configuration)."""
    return tuple(
        cascade._replace(
            configs=tuple(config and transform(i, config) for i, config in enumerate(cascade.configs, cascade.start))
        )
        for cascade in plan.cascades
    )


def _make_resident(plan: Plan, positions: Collection[int]) -> tuple[Cascade, ...]:
    def make_persistent(position: int, config: StripeConfig) -> StripeConfig:
        if position not in positions or not isinstance(config.layer, Layer):
            return config
        return config._replace(buffering=WeightBuffering.PERSISTENT, depth=config.layer.ofm.shape[2])

    return _map_configs(plan, make_persistent)


def _allocate_resident_weights(plan: Plan, layers: Collection[object], step_count: int) -> Plan:
    """Give the constants of `layers` addresses in Region.RESIDENT."""
    content, allocations, steps = bytearray(), dict[bytes, Allocation](), list(plan.steps)
    for index, step in enumerate(steps):
        if isinstance(step, Stripe) and step.constants and step.layer in layers:
            if (data := step.constants.data) not in allocations:
                address, live_range = (
                    Address(Region.RESIDENT, len(content)),
                    LiveRange.from_interval(0, step_count + 2, len(data)),
                )
                allocations[data] = Allocation(step.layer.source, "resident", address, live_range)
                content += data
            steps[index] = step._replace(constants_address=allocations[data].address)
    return replace(
        plan,
        steps=tuple(steps),
        allocations=(*plan.allocations, *allocations.values()),
        sizes={**plan.sizes, Region.RESIDENT: len(content)},
        sram_bytes=plan.sram_bytes + len(content),
        resident_weights=bytes(content),
    )
