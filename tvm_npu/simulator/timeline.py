"""Event-driven simulation of the command parser, kernel pipeline and DMA channel on shared ports."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tir_passes.hardware.accelerator import Region
from tir_passes.hardware.kernel_shape import KernelShape
from tir_passes.hardware.memory import estimate_port_cycles
from tir_passes.hardware.overlap import estimate_pipeline_gap
from tir_passes.hardware.system import System
from tir_passes.hardware.timing import DMA_OVERHEAD, KernelCost
from tvm_npu.simulator.commands import Command, Dma, Kernel, Wait

PortLoads = tuple[tuple[str, float], ...]  # The utilization of each memory by a job.
Job = tuple[float, PortLoads]  # The cycles without contention, and the port loads.
Actor = Iterator[Job | None]  # yields None while it is blocked


class Interval(NamedTuple):
    """When a command executed."""

    start: float
    end: float
    bottleneck: str = ""  # mac, output, or the name of a memory
    stall_cycles: float = 0.0  # How long a kernel waited to be issued, after the pipeline was ready for it.


@dataclass
class _Queue:
    depth: int
    issued: list[float] = field(default_factory=list)
    finished: list[float] = field(default_factory=list)


class Timeline:
    def __init__(self, system: System, commands: Sequence[Command], kernel_overhead: int) -> None:
        self.system = system
        self.commands = commands
        self.kernel_overhead = kernel_overhead
        self.now = 0.0
        self.kernels = _Queue(system.architecture.limits.kernel_queue_depth)
        self.transfers = _Queue(system.architecture.limits.dma_queue_depth)
        self.intervals: dict[int, Interval] = {}  # by command

    def run(self) -> float:
        """Return the cycles until all commands have completed."""
        actors = self._run_kernels(), self._run_transfers(), self._run_parser()
        remaining = [0.0] * len(actors)
        loads: list[PortLoads] = [()] * len(actors)
        share_ports = functools.cache(_allocate_bandwidth)
        while True:
            for i in (0, 1, 2, 0, 1):  # the parser's step can unblock the other two
                while not remaining[i] and (job := next(actors[i], None)):
                    if job[0] > 0:
                        remaining[i], loads[i] = job
            speeds = share_ports(*loads)
            step = math.inf
            for cycles, speed in zip(remaining, speeds, strict=True):
                if cycles and cycles / speed < step:
                    step = cycles / speed
            if step == math.inf:
                return self.now
            self.now += step
            for i, speed in enumerate(speeds):
                remaining[i] -= step * speed
                if remaining[i] < 1e-6:
                    remaining[i], loads[i] = 0.0, ()

    def _wait_for_event(self, times: list[float], index: int, delay: float = 0.0) -> Actor:
        if index >= 0:
            while len(times) <= index:
                yield None
            yield times[index] + delay - self.now, ()

    def _run_parser(self) -> Actor:
        memory = self.system.constants
        rate = min(memory.bytes_per_cycle, 4)  # at most one word in each cycle
        loads = ((memory.name, rate / memory.bytes_per_cycle),)
        yield memory.read_latency, ()
        for index, (action, start, end) in enumerate(self.commands):
            yield (end - start) / rate, loads
            if isinstance(action, Wait):
                queue, begin = self.transfers if action.is_dma else self.kernels, self.now
                yield from self._wait_for_event(queue.finished, len(queue.issued) - action.outstanding - 1)
                self.intervals[index] = Interval(begin, self.now)
            else:
                queue = self.transfers if isinstance(action, Dma) else self.kernels
                yield from self._wait_for_event(queue.finished, len(queue.issued) - queue.depth)
                queue.issued.append(self.now)
        for queue in (self.kernels, self.transfers):
            yield from self._wait_for_event(queue.finished, len(queue.issued) - 1)

    def _run_transfers(self) -> Actor:
        for index, (dma, _, _) in enumerate(self.commands):
            if not isinstance(dma, Dma):
                continue
            ports: dict[str, float] = defaultdict(float)
            latencies = [0, 0]
            for side, area in enumerate((dma.source, dma.target)):
                if area.span.region != Region.SHRAM:
                    memory = self.system.get_memory(area.span.region)
                    run_count = dma.run_count if dma.indices or area.span.end - area.span.start > area.size else 1
                    ports[memory.name] += float(estimate_port_cycles(memory, run_count, dma.byte_count // run_count))
                    latencies[side] = memory.write_latency if side else memory.read_latency
            yield from self._wait_for_event(self.transfers.issued, len(self.transfers.finished), latencies[0])
            start, bottleneck = self.now, max(ports, key=ports.__getitem__, default="")
            source = self.system.get_memory(dma.source.span.region)
            channel_cycles = self.system.architecture.estimate_dma_cycles(source, dma.byte_count) - source.read_latency
            yield _make_job(max(DMA_OVERHEAD + ports.get(bottleneck, 0.0), channel_cycles), ports)
            self.transfers.finished.append(self.now + latencies[1])
            self.intervals[index] = Interval(start, self.transfers.finished[-1], bottleneck)

    def _run_kernels(self) -> Actor:
        @functools.cache
        def estimate_job(shape: KernelShape) -> tuple[KernelCost, Job]:
            cost = self.system.architecture.estimate_kernel_cost(self.system, shape)
            return cost, _make_job(cost.cycles, cost.port_cycles)

        previous: tuple[Kernel, KernelCost] | None = None
        finished = self.kernels.finished
        for index, (kernel, _, _) in enumerate(self.commands):
            if not isinstance(kernel, Kernel):
                continue
            cost, body = estimate_job(kernel.shape)
            begin, bubble = self.now, self._estimate_bubble_cycles(*previous, kernel, cost) if previous else 0.0
            while len(self.kernels.issued) <= len(finished):
                yield None
            ready = max(
                begin + bubble, self.kernels.issued[len(finished)] + max(cost.fill_cycles, cost.constant_latency)
            )
            yield ready + self.kernel_overhead - self.now, ()
            yield body
            finished.append(max([self.now + cost.drain_cycles, *finished[-1:]]))
            self.intervals[index] = Interval(ready, self.now, cost.bottleneck, ready - begin - bubble)
            previous = kernel, cost

    def _estimate_bubble_cycles(self, first: Kernel, first_cost: KernelCost, second: Kernel, cost: KernelCost) -> float:
        """Return the idle cycles between two queued kernels."""
        job_count = min(second.block_dependency, self.system.architecture.limits.max_block_dependency)
        return estimate_pipeline_gap(first_cost, cost, job_count if second.can_overlap(first) else 0)


def _make_job(cycles: float, ports: Mapping[str, float]) -> Job:
    return cycles, tuple((port, busy / cycles) for port, busy in ports.items() if busy)


def _allocate_bandwidth(*jobs: PortLoads) -> list[float]:
    """Return the relative speed, at most 1, of each job under round-robin port arbitration."""
    speeds = [1.0] * len(jobs)
    users: dict[str, dict[int, float]] = defaultdict(dict)
    for job, loads in enumerate(jobs):
        for port, load in loads:
            users[port][job] = load
    # Arbitrate the busiest port first, since slowing a job there also reduces its load on the other port.
    for port in sorted(users, key=lambda port: (-sum(users[port].values()), port != "Sram")):
        demands = sorted((speeds[job] * load, job) for job, load in users[port].items())
        free = 1.0
        for rank, (demand, job) in enumerate(demands):
            granted = min(demand, free / (len(demands) - rank))
            speeds[job] *= granted / demand
            free -= granted
    return speeds
