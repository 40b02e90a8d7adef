"""Allocates buffers whose live byte range changes over time.

A buffer that is written or consumed row by row occupies a different address range at each step. Two buffers conflict
for an interval of relative offsets, so an output can reuse input rows that its producer has finished reading.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tir_passes.hardware.accelerator import ALIGNMENT
from tir_passes.memory.hill_climb import Conflicts, HillClimbAllocator
from tir_passes.memory.live_range import LiveRange, sum_live_bytes

_INFINITE_OFFSET = 1 << 60
_LOWER_BOUND_TOLERANCE = 1.005  # Stop searching within 0.5% of the peak of live bytes.
_MAX_SPLIT_ROUNDS = 4


class AllocationRequest(NamedTuple):
    live_range: LiveRange
    tier: int = 0  # A hint for the initial order: lower tiers get lower addresses.
    row_bytes: int = 0  # If nonzero, the buffer may be split in two at a multiple of this size.
    alignment: int = ALIGNMENT
    is_movable: bool = False  # The caller may move it later, so it should not displace the others.


class Segment(NamedTuple):
    """The bytes of a buffer from `start` to the start of its next segment."""

    start: int
    live_range: LiveRange
    offset: int = 0


def allocate_buffers(
    requests: Sequence[AllocationRequest], target_bytes: int = 0, effort_factor: int = 1
) -> list[list[Segment]]:
    """Assign offsets that minimize the peak address. Stop once it is at most `target_bytes`."""
    if not requests:
        return []
    request_indices, segments = list(range(len(requests))), [Segment(0, request.live_range) for request in requests]
    live_ranges = [request.live_range for request in requests]
    target_bytes = max(
        target_bytes,
        *(live_range.size for live_range in live_ranges),
        int(_LOWER_BOUND_TOLERANCE * sum_live_bytes(live_ranges).max()),
    )
    allocator = _create_initial_allocator(requests, target_bytes)
    splittable = {i for i, request in enumerate(requests) if request.row_bytes}
    best: tuple[int, list[Segment]] | None = None
    for _ in range(_MAX_SPLIT_ROUNDS):
        allocator.optimize_order(effort_factor)
        if best is None or allocator.peak_bytes < best[0]:
            best = (
                allocator.peak_bytes,
                [segment._replace(offset=offset) for segment, offset in zip(segments, allocator.offsets, strict=True)],
            )
        # If no order reaches the target, split off the excess rows. A kernel can address two segments.
        count = len(segments)
        for top_index in sorted(allocator.excess, key=allocator.excess.__getitem__, reverse=True):
            excess_bytes, conflict_chain = (
                allocator.offsets[top_index] + allocator.sizes[top_index] - target_bytes,
                allocator.get_conflict_chain(top_index),
            )
            if any(request_indices[i] in request_indices[count:] for i in conflict_chain):
                continue
            for i in (i for i in conflict_chain if i in splittable):
                if (
                    split_offset := (allocator.sizes[i] - excess_bytes) // requests[i].row_bytes * requests[i].row_bytes
                ) > 0:
                    first, second = segments[i].live_range.split_at(split_offset)
                    segments[i] = Segment(0, first)
                    segments.append(Segment(split_offset, second))
                    request_indices.append(i)
                    splittable.remove(i)
                    break
        if len(segments) == count:
            break
        live_ranges = [segment.live_range for segment in segments]
        order = [*sorted(range(count), key=allocator.rank.__getitem__), *range(count, len(segments))]
        sizes, alignments = [x.size for x in live_ranges], [requests[i].alignment for i in request_indices]
        allocator = HillClimbAllocator(sizes, _find_conflicts(live_ranges), order, target_bytes, alignments)
    assert best
    result: list[list[Segment]] = [[] for _ in requests]
    for request_index, segment in zip(request_indices, best[1], strict=False):
        result[request_index].append(segment)
    return result


def _create_initial_allocator(requests: Sequence[AllocationRequest], target_bytes: int) -> HillClimbAllocator:
    live_ranges = [request.live_range for request in requests]
    sizes, conflicts = [live_range.size for live_range in live_ranges], _find_conflicts(live_ranges)
    sort_keys: tuple[Callable[[int], tuple[int, int]], ...] = (
        lambda i: (requests[i].tier, live_ranges[i].start),
        lambda i: ((1, 0, 2)[requests[i].tier], -sizes[i]),
        lambda i: (0, -sizes[i]),
        lambda i: (requests[i].tier, -sizes[i]),
        lambda i: (0, -sizes[i] * len(live_ranges[i].low)),
    )
    orders = [sorted(range(len(sizes)), key=sort_key) for sort_key in sort_keys]
    if any(request.is_movable for request in requests):
        orders.insert(0, sorted(orders[0], key=lambda i: requests[i].is_movable))
    allocators, alignments = [], [request.alignment for request in requests]
    for order in orders:
        allocators.append(HillClimbAllocator(sizes, conflicts, order, target_bytes, alignments))
        if not allocators[-1].excess:
            break
    return min(allocators, key=lambda allocator: sum(allocator.excess.values()))


def _find_conflicts(live_ranges: Sequence[LiveRange]) -> Conflicts:
    conflicts: Conflicts = [[] for _ in live_ranges]
    lows = [np.where(live_range.low < live_range.high, live_range.low, _INFINITE_OFFSET) for live_range in live_ranges]
    highs = [
        np.where(live_range.low < live_range.high, live_range.high, -_INFINITE_OFFSET) for live_range in live_ranges
    ]
    sizes = [live_range.size for live_range in live_ranges]
    is_constant = [size > 0 and int((r.high - r.low).min()) == size for r, size in zip(live_ranges, sizes, strict=True)]
    active: list[int] = []
    for i in sorted(range(len(live_ranges)), key=lambda i: live_ranges[i].start):
        start, end = live_ranges[i].start, live_ranges[i].end
        active = [j for j in active if live_ranges[j].end > start]
        for j in active:
            if is_constant[i] and is_constant[j]:
                conflicts[i].append((j, -sizes[i], sizes[j]))
                conflicts[j].append((i, -sizes[j], sizes[i]))
                continue
            steps, skip = min(end, live_ranges[j].end) - start, start - live_ranges[j].start
            low = int((lows[j][skip : skip + steps] - highs[i][:steps]).min())
            if low < _INFINITE_OFFSET // 2:
                high = int((highs[j][skip : skip + steps] - lows[i][:steps]).max())
                conflicts[i].append((j, low, high))
                conflicts[j].append((i, -high, -low))
        active.append(i)
    return conflicts
