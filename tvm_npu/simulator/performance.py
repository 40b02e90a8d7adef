"""Estimates the cycles and memory of a stream. Does not validate it: a missing wait lowers the cycles."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tir_passes.hardware.accelerator import Region
from tir_passes.hardware.system import System
from tir_passes.hardware.timing import KERNEL_OVERHEAD
from tvm_npu.simulator.commands import Command, Kernel, StreamError, list_operations
from tvm_npu.simulator.decoder import decode_payload
from tvm_npu.simulator.timeline import Interval, Timeline


class TraceEntry(NamedTuple):
    """The timing of one command. Transfers and waits overlap kernels, so `cycles` is charged to kernels."""

    name: str  # the kernel's operation, dma, dma_wait or kernel_wait
    start: int
    end: int
    cycles: int  # Since the end of the previous kernel. The last operation also includes the tail.
    bottleneck: str  # mac, output, or the name of a memory; empty for a wait
    stall_cycles: int  # The part of `cycles` spent waiting for commands, transfers or the final writes.


class PerformanceEstimate(NamedTuple):
    cycles: int
    region_extents: Mapping[int, int]  # The end offset of the highest access in each region.
    trace: tuple[TraceEntry, ...]  # one for each command


def estimate_performance(payload: bytes, system: System, kernel_overhead: int = KERNEL_OVERHEAD) -> PerformanceEstimate:
    accelerator, commands = decode_payload(payload)
    if accelerator.name != system.architecture.name:
        raise StreamError(
            f"The stream is for {accelerator.name}, not {system.architecture.name}. Check --accelerator-config."
        )
    timeline = Timeline(system, commands, kernel_overhead)
    cycles = round(timeline.run())
    intervals = [timeline.intervals[index] for index in range(len(commands))]
    return PerformanceEstimate(cycles, _compute_region_extents(commands), _build_trace(commands, intervals, cycles))


def _compute_region_extents(commands: Sequence[Command]) -> dict[int, int]:
    ends: dict[int, int] = {}
    for _, action in list_operations(commands):
        for area in action.accesses:
            region, _, end = area.span
            if region != Region.SHRAM and end > ends.get(region, 0):
                ends[region] = end
    return ends


def _build_trace(commands: Sequence[Command], intervals: Sequence[Interval], total: int) -> tuple[TraceEntry, ...]:
    trace, counted = [], 0
    for (action, _, _), interval in zip(commands, intervals, strict=True):
        start, end = round(interval.start), round(interval.end)
        cycles = end - counted if isinstance(action, Kernel) else 0
        trace.append(TraceEntry(action.name, start, end, cycles, interval.bottleneck, round(interval.stall_cycles)))
        counted += cycles
    for index, _ in list_operations(commands)[-1:]:
        last, tail = trace[index], total - counted
        trace[index] = last._replace(cycles=last.cycles + tail, stall_cycles=last.stall_cycles + tail)
    return tuple(trace)
