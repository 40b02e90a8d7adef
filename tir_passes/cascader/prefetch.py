"""Starts each weight transfer as early as the DMA channel and free SRAM allow, and estimates cycles."""

import bisect
from collections.abc import Iterator

import numpy as np

from tir_passes.cascader.kernels import OpTiming
from tir_passes.cascader.lut_slots import LutAssignment, assign_lut_slots, hoist_lut_transfers
from tir_passes.cascader.plan import Allocation, Plan, Stripe, Transfer
from tir_passes.cascader.schedule import Schedule, WeightBuffer
from tir_passes.cascader.stripe_configs import estimate_dma_cycles
from tir_passes.cascader.tuning import MIN_TRANSFER_BYTES, TOP_DOWN_PENALTY
from tir_passes.hardware.accelerator import ALIGNMENT, Region
from tir_passes.hardware.system import System
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import CpuLayer
from tir_passes.ir.records import Address
from tir_passes.memory.live_range import LiveRange
from tir_passes.support.integer_math import round_up


def prefetch_weights(system: System, schedule: Schedule, limit: int) -> Plan:
    """Return a plan that uses at most `limit` bytes of SRAM, or the schedule's size if that is larger."""
    region = system.sram_region

    def simulate_transfers(from_top: bool) -> _DmaScheduler:
        occupancy = _SramOccupancy(schedule, max(limit, schedule.sizes[region]), from_top)
        return _DmaScheduler(system, schedule, occupancy)

    channel = simulate_transfers(from_top=False)
    if schedule.weight_buffers:
        top_down = simulate_transfers(from_top=True)
        channel = top_down if top_down.cycles * (1 + TOP_DOWN_PENALTY) < channel.cycles else channel
    weights = [
        Allocation(
            weight_buffer.name,
            "weights",
            Address(region, offset),
            LiveRange.from_interval(start, weight_buffer.last_use + 1, len(weight_buffer.constants.data)),
        )
        for weight_buffer, (start, offset) in zip(schedule.weight_buffers, channel.allocations, strict=True)
    ]
    allocations = (*schedule.allocations, *weights)
    peak_bytes = max(
        (
            allocation.address.offset + allocation.live_range.size
            for allocation in allocations
            if allocation.address.region == region
        ),
        default=0,
    )
    state_bytes = 0 if system.has_cache else schedule.sizes[Region.STATE]
    if state_bytes:  # Some formats append the state to the arena, and must also meet the budget.
        peak_bytes = int(round_up(peak_bytes, ALIGNMENT))
    sizes = schedule.sizes | {region: peak_bytes}
    return Plan(
        schedule.variant,
        channel.steps,
        schedule.cascades,
        schedule.storage,
        allocations,
        sizes,
        peak_bytes + state_bytes,
        channel.cycles,
    )


class _DmaScheduler:
    """Simulates the steps of a schedule, and issues transfers in order of first use."""

    def __init__(self, system: System, schedule: Schedule, occupancy: _SramOccupancy) -> None:
        self.system, self.ops, self.weight_buffers = system, schedule.ops, schedule.weight_buffers
        self.occupancy = occupancy
        self.weight_buffer_indices = schedule.weight_buffer_indices
        self.timings = [OpTiming(0, 0, False), *schedule.timings]
        assignments = assign_lut_slots(system.architecture, (op.step for op in self.ops))
        self.lut_assignments = [LutAssignment(), *assignments, LutAssignment()]
        self.hoisted_luts = hoist_lut_transfers(system, self.lut_assignments, self.timings)
        self.allocations: list[tuple[int, int]] = []  # (first step, offset) of each weight buffer.
        self.transferred_bytes = 0  # Of the most recently allocated weight buffer.
        self.cycles = 0.0
        self.port_clock = 0.0  # The idle port cycles so far.
        self.busy_until = 0.0  # Measured on `port_clock`.
        self.arrival_times: list[float] = []  # Of each fully transferred weight buffer.
        # For each step: the idle port cycles until the channel must be free, and the step that requires it.
        self.deadlines: list[tuple[float, int]] = [(0.0, len(self.ops) + 1)] * (len(self.ops) + 2)
        for step_index in range(len(self.ops), 0, -1):
            is_deadline = (
                step_index == len(self.ops)
                or self.timings[step_index + 1].is_port_contended
                or bool(self.lut_assignments[step_index + 1].transfer)
                or step_index + 1 in self.hoisted_luts
            )
            cycles, step = (0.0, step_index + 1) if is_deadline else self.deadlines[step_index + 1]
            self.deadlines[step_index] = (cycles + self.timings[step_index].idle_port_cycles, step)
        # Weights may be fetched before a band of a streamed input, but not before a CPU operator.
        cpu_steps = [0] + [
            step_index
            for step_index, op in enumerate(self.ops, 1)
            if isinstance(op.step, CpuLayer) and not isinstance(op.step, InputLayer)
        ]
        self.stream_starts = [
            cpu_steps[bisect.bisect(cpu_steps, weight_buffer.first_use) - 1] for weight_buffer in self.weight_buffers
        ]

        self.steps = tuple(self._generate_steps())

    def _generate_steps(self) -> Iterator[Stripe | Transfer | CpuLayer]:
        for step_index, op in enumerate(self.ops, 1):
            if isinstance(op.step, CpuLayer):
                self._wait_until(self.busy_until)  # A stream ends only when its transfers are complete.
                self.cycles += self.timings[step_index].cycles
                yield op.step
                continue
            lut = self.lut_assignments[step_index]
            if lut.transfer:
                self._wait_for_lut(step_index, len(lut.transfer.data))
                yield lut.transfer
            address = None
            if (buffer_index := self.weight_buffer_indices.get(step_index)) is not None:
                while len(self.arrival_times) <= buffer_index:
                    self._try_allocate_next(step_index)
                    yield self._issue_transfer(len(self.weight_buffers[len(self.arrival_times)].constants.data))
                self._wait_until(self.arrival_times[buffer_index])
                address = Address(self.system.sram_region, self.allocations[buffer_index][1])
            yield op.step._replace(constants_address=address, lut_slot=lut.slot)
            for transfer in self.hoisted_luts.get(step_index, ()):
                self._occupy_channel(len(transfer.data))
                yield transfer
            yield from self._issue_prefetches(step_index)
            timing = self.timings[step_index]
            transfer_cycles = min(max(0.0, self.busy_until - self.port_clock), timing.idle_port_cycles)
            lost_cycles = transfer_cycles * timing.transfer_slowdown
            self.cycles += timing.cycles + lost_cycles
            self.port_clock += timing.idle_port_cycles + lost_cycles

    def _wait_for_lut(self, step_index: int, size: int) -> None:
        """Stall for a LUT transfer, which overlaps the previous kernel unless that uses the LUT banks."""
        previous = self.lut_assignments[step_index - 1]
        can_overlap = self.system.architecture.lut_memory.is_persistent and step_index > 1 and previous.slot is None
        start = max(
            self.busy_until, self.port_clock - (self.timings[step_index - 1].idle_port_cycles if can_overlap else 0)
        )
        self.busy_until = start + estimate_dma_cycles(self.system, size)
        self._wait_until(self.busy_until)

    def _issue_prefetches(self, step_index: int) -> Iterator[Transfer]:
        """Yield the transfers that can start during this kernel. Others would block the command stream."""
        idle_cycles = self.timings[step_index].idle_port_cycles
        while (
            len(self.arrival_times) < len(self.weight_buffers)
            and self.stream_starts[len(self.arrival_times)] < step_index
        ):
            weight_buffer = self.weight_buffers[len(self.arrival_times)]
            backlog = max(0.0, self.busy_until - self.port_clock)
            if backlog > idle_cycles and weight_buffer.first_use > step_index + 1:
                return
            cycles, deadline_step = self.deadlines[step_index]
            size = len(weight_buffer.constants.data)
            if weight_buffer.first_use > deadline_step:
                transferable_bytes = (
                    cycles - backlog - estimate_dma_cycles(self.system, 0)
                ) * self.system.constants.bytes_per_cycle
                remaining_bytes = size - (
                    self.transferred_bytes if len(self.allocations) > len(self.arrival_times) else 0
                )
                size = (
                    size if remaining_bytes <= transferable_bytes else int(transferable_bytes) // ALIGNMENT * ALIGNMENT
                )
                if size < min(MIN_TRANSFER_BYTES, remaining_bytes):
                    return
            if not self._try_allocate_next(step_index):
                return
            yield self._issue_transfer(size)

    def _try_allocate_next(self, step_index: int) -> bool:
        """Allocate the next weight buffer from `step_index` on, and return whether it fits."""
        index = len(self.arrival_times)
        if len(self.allocations) == index:
            offset = self.occupancy.try_relocate(index, self.weight_buffers[index], step_index)
            if offset is None:
                return False
            self.allocations.append((step_index, offset))
            self.transferred_bytes = 0
        return True

    def _issue_transfer(self, max_bytes: int) -> Transfer:
        index = len(self.arrival_times)
        data = self.weight_buffers[index].constants.data
        byte_range = range(self.transferred_bytes, min(self.transferred_bytes + max_bytes, len(data)))
        self._occupy_channel(len(byte_range))
        self.transferred_bytes = byte_range.stop
        if byte_range.stop == len(data):
            self.arrival_times.append(self.busy_until)
        return Transfer(
            data, byte_range, Address(self.system.sram_region, self.allocations[index][1] + byte_range.start)
        )

    def _occupy_channel(self, byte_count: int) -> None:
        self.busy_until = max(self.busy_until, self.port_clock) + estimate_dma_cycles(self.system, byte_count)

    def _wait_until(self, time: float) -> None:
        self.cycles += max(0.0, time - self.port_clock)
        self.port_clock = max(self.port_clock, time)


class _SramOccupancy:
    """The occupied (time, address) rectangles of SRAM. Queries come in the order of the weight buffers and steps."""

    def __init__(self, schedule: Schedule, limit: int, from_top: bool) -> None:
        self.limit, self.from_top = limit, from_top
        self._rectangles, self._admitted_count = schedule.sram_rectangles, 0
        self._active = self._rectangles[:, :0]  # Those that may overlap the current weight buffer, by address.
        self._index, self._earliest_start = -1, 0

    def try_relocate(self, index: int, weight_buffer: WeightBuffer, start: int) -> int | None:
        """Move a weight buffer to an offset that is free from step `start` to its last use, or return None."""
        if index != self._index:
            self._select_buffer(index, weight_buffer, start)
        if start < self._earliest_start:
            return None
        offset = self._find_offset(weight_buffer, start)
        if offset is None:
            steps = range(start + 1, weight_buffer.first_use)
            self._earliest_start = steps.start + bisect.bisect_left(
                steps, True, key=lambda step: self._find_offset(weight_buffer, step) is not None
            )
            return None
        rectangle = start, weight_buffer.last_use, offset, offset + len(weight_buffer.constants.data), index
        self._active = np.column_stack([self._active, rectangle])
        return offset

    def _select_buffer(self, index: int, weight_buffer: WeightBuffer, start: int) -> None:
        count = max(self._admitted_count, int(self._rectangles[0].searchsorted(weight_buffer.last_use, "right")))
        active = np.concatenate([self._active, self._rectangles[:, self._admitted_count : count]], axis=1)
        active = active[:, (active[1] >= start) & (active[4] != index)]
        self._active, self._admitted_count = active[:, active[2].argsort()], count
        self._index, self._earliest_start = index, start

    def _find_offset(self, weight_buffer: WeightBuffer, start: int) -> int | None:
        first, last, low, high, _ = self._active
        is_concurrent = (first <= weight_buffer.last_use) & (last >= start)
        min_offsets = np.concatenate([[0], round_up(np.maximum.accumulate(high[is_concurrent]), ALIGNMENT)])
        ends = np.concatenate([low[is_concurrent], [self.limit]]) // ALIGNMENT * ALIGNMENT
        max_offsets = ends - len(weight_buffer.constants.data)
        [fits] = (min_offsets <= max_offsets).nonzero()
        if not fits.size:
            return None
        return int(max_offsets[fits[-1]] if self.from_top else min_offsets[fits[0]])
