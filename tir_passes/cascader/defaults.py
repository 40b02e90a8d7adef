"""The rules that choose a point of the Pareto front where the objective has no budget."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tir_passes.cascader.baselines import Baseline
from tir_passes.cascader.tuning import (
    KNEE_EXPONENTS,
    KNEE_SRAM_OFFSET,
    MIN_MEMORY_MARGIN,
    MIN_REPORTED_SPEEDUP,
    MIN_SPEEDUP,
)


class FrontPoint(NamedTuple):
    """The search's estimate of a plan."""

    sram_bytes: int
    cycles: float


class Tradeoffs(NamedTuple):
    """Alternatives to a plan, with `cycles` as a fraction of that plan's. None if the front has no such point."""

    faster: FrontPoint | None
    smaller: FrontPoint | None


def compute_knee_score(point: FrontPoint, optimise: str) -> float:
    """Return cycles x SRAM^exponent, which the strategy `optimise` minimizes."""
    return point.cycles * math.pow(point.sram_bytes + KNEE_SRAM_OFFSET, KNEE_EXPONENTS[optimise])


def find_knee(points: Sequence[FrontPoint], optimise: str, baseline: Baseline | None = None) -> FrontPoint | None:
    """Return the point with the lowest knee score, of those that are no worse than `baseline`."""
    feasible = (
        p for p in points if not baseline or (p.sram_bytes <= baseline.sram_bytes and p.cycles <= baseline.cycles)
    )
    return min(feasible, key=lambda p: compute_knee_score(p, optimise), default=None)


def find_tradeoffs(points: Sequence[FrontPoint], plan: FrontPoint) -> Tradeoffs:
    """Return what more SRAM than that of `plan` buys and what less costs. `points` is sorted by SRAM."""
    if not points:
        return Tradeoffs(None, None)
    sram_bytes = plan.sram_bytes
    # A plan can be smaller than its estimate, so the point that stands for it must match in cycles too.
    current = min(points, key=lambda p: math.dist(np.log1p(p), np.log1p(plan)))
    faster = next(p for p in points if p.cycles <= MIN_SPEEDUP * points[-1].cycles)
    is_faster = faster.sram_bytes > sram_bytes and MIN_REPORTED_SPEEDUP * faster.cycles < current.cycles
    # Near the minimum the front is steep, so a small error in SRAM would be a large one in cycles.
    min_bytes, max_bytes = (
        MIN_MEMORY_MARGIN * points[0].sram_bytes,
        min(sram_bytes, current.sram_bytes) / MIN_REPORTED_SPEEDUP,
    )
    smaller = find_knee([p for p in points if min_bytes <= p.sram_bytes < max_bytes], "Size")
    return Tradeoffs(
        faster._replace(cycles=faster.cycles / current.cycles) if is_faster else None,
        smaller and smaller._replace(cycles=smaller.cycles / current.cycles),
    )
