"""The live bytes of a buffer at each step."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tir_passes.ir.views import Array


@dataclass(frozen=True, eq=False)
class LiveRange:
    """At step `start + t`, bytes [low[t], high[t]) are live."""

    start: int
    low: Array
    high: Array

    @classmethod
    def from_interval(cls, start: int, end: int, size: int) -> LiveRange:
        return cls(start, np.zeros(end - start, np.int64), np.full(end - start, size, np.int64))

    @functools.cached_property
    def end(self) -> int:
        return self.start + len(self.low)

    @functools.cached_property
    def size(self) -> int:
        return int(self.high.max())

    def split_at(self, offset: int) -> tuple[LiveRange, LiveRange]:
        """Return the live ranges of the bytes below `offset` and of the remaining bytes."""
        below = LiveRange(self.start, np.minimum(self.low, offset), np.minimum(self.high, offset))
        return below, LiveRange(self.start, np.maximum(self.low - offset, 0), np.maximum(self.high - offset, 0))

    def get_live_bytes(self, step: int) -> int:
        return int(self.high[step - self.start] - self.low[step - self.start]) if self.start <= step < self.end else 0


def sum_live_bytes(live_ranges: Sequence[LiveRange]) -> Array:
    """Return the total live bytes at each step. The maximum is a lower bound on any allocation."""
    total = np.zeros(max((live_range.end for live_range in live_ranges), default=1), np.int64)
    for live_range in live_ranges:
        total[live_range.start : live_range.end] += live_range.high - live_range.low
    return total


def to_rectangles(live_ranges: Sequence[LiveRange], offsets: Sequence[int]) -> Array:
    """Return columns of (first step, last step, low address, high address) that cover the allocated live ranges."""
    lengths = np.array([len(live_range.low) for live_range in live_ranges])
    first_indices, bases = np.cumsum(lengths) - lengths, np.repeat(offsets, lengths)
    low = np.concatenate([live_range.low for live_range in live_ranges]) + bases
    high = np.concatenate([live_range.high for live_range in live_ranges]) + bases
    steps = np.arange(len(low)) + np.repeat([live_range.start for live_range in live_ranges] - first_indices, lengths)
    is_start = np.concatenate([[True], (low[1:] != low[:-1]) | (high[1:] != high[:-1]) | (steps[1:] != steps[:-1] + 1)])
    starts = np.flatnonzero(is_start)
    rectangles = np.array([steps[starts], steps[np.append(starts[1:], len(low)) - 1], low[starts], high[starts]])
    return rectangles.compress(rectangles[2] < rectangles[3], axis=1)
