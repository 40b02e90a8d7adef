"""Finds the bytes whose values each command stream defines, which a self-test can therefore checksum.

They include what remains of inner tensors, where an error that a final softmax hides is still visible. They exclude the
padding channels of bricks, which the NPU may overwrite, and the cache, which the driver may relocate.
"""

from typing import NamedTuple

import numpy as np

from tir_passes.hardware.accelerator import Region
from tir_passes.ir.views import Array
from tvm_npu.runtime.program import CpuStep, NpuStep, Program, TensorAddress
from tvm_npu.simulator.commands import Dma, Kernel, list_operations
from tvm_npu.simulator.decoder import decode_payload
from tvm_npu.simulator.memory import Memory

_MAX_RANGE_COUNT = 24  # Per stream. Each range costs 20 bytes of flash.


class ByteRange(NamedTuple):
    """`run_count` runs of `size` bytes, `stride` bytes apart."""

    region: int
    offset: int
    size: int
    run_count: int = 1
    stride: int = 0

    def get_view(self, memory: Memory) -> Array:
        return np.ndarray((self.run_count, self.size), np.uint8, memory[self.region], self.offset, (self.stride, 1))


def find_written_ranges(program: Program) -> dict[str, list[ByteRange]]:
    """Return the ranges by stream name. Bytes that later steps read take precedence, and then the latest writes."""
    sizes: dict[int, int] = {Region.ARENA: program.arena_bytes, Region.STATE: program.state_bytes}
    is_read_later = {region: np.full(size, region == Region.STATE) for region, size in sizes.items()}

    def mark_tensors(addresses: tuple[object, ...]) -> None:
        for address in addresses:
            if isinstance(address, TensorAddress) and address.region in sizes:
                is_read_later[address.region][address.offset : address.offset + address.nbytes] = True

    mark_tensors(program.outputs)
    ranges = {}
    for step in reversed(program.steps):
        if isinstance(step, CpuStep):
            mark_tensors(step.inputs)
        elif isinstance(step, NpuStep):
            actions = [action for _, action in list_operations(decode_payload(step.payload)[1])]
            ranked = [
                entry
                for region, order in _trace_write_order(actions, sizes).items()
                for entry in _group_runs(region, order + (order > 0) * is_read_later[region] * len(actions))
            ]
            ranges[step.name] = sorted(byte_range for _, byte_range in sorted(ranked)[-_MAX_RANGE_COUNT:])
            for area in (area for action in actions for area in action.reads if area.span.region in sizes):
                area.get_byte_view(is_read_later)[...] = True
    return ranges


def _trace_write_order(actions: list[Kernel | Dma], sizes: dict[int, int]) -> dict[int, Array]:
    """Return for each byte the number, from 1, of the last action that defines it, or 0 if it is undefined."""
    orders = {region: np.zeros(size, np.int32) for region, size in sizes.items()}
    for number, action in enumerate(actions, 1):
        is_scatter = isinstance(action, Dma) and action.indices and action.indices.is_scatter
        defined = action.ofm.ranges if isinstance(action, Kernel) else () if is_scatter else action.writes
        for areas, value in ((action.writes, 0), (defined, number)):
            for area in (area for area in areas if area.span.region in sizes):
                area.get_byte_view(orders)[...] = value
    return orders


def _group_runs(region: int, priorities: Array) -> list[tuple[int, ByteRange]]:
    """Group the runs of nonzero `priorities` that have one size and stride. Return each group's highest priority."""
    starts, ends = np.flatnonzero(np.diff(priorities > 0, prepend=False, append=False)).reshape(-1, 2).T
    run_priorities = np.maximum.reduceat(priorities, starts).tolist() if len(starts) else []
    groups: list[tuple[int, ByteRange]] = []
    for start, size, priority in zip(starts.tolist(), (ends - starts).tolist(), run_priorities, strict=True):
        if groups:
            group_priority, last = groups[-1]
            stride = last.stride or start - last.offset
            if size == last.size and start == last.offset + last.run_count * stride:
                groups[-1] = max(priority, group_priority), last._replace(run_count=last.run_count + 1, stride=stride)
                continue
        groups.append((priority, ByteRange(region, start, size)))
    return groups
