"""Pareto dominance over memory and cycles."""

from collections.abc import Callable, Iterable

import numpy as np

from tir_passes.ir.views import Array


def compute_pareto_mask(memory: Array, cycles: Array) -> Array:
    """Return, for each row, a mask of the columns that are faster than all with no more memory."""
    order = np.lexsort((cycles, memory), axis=1)
    ranked = np.take_along_axis(cycles, order, axis=1)
    keep = np.ones(memory.shape, bool)
    np.put_along_axis(keep, order[:, 1:], ranked[:, 1:] < np.minimum.accumulate(ranked, axis=1)[:, :-1], axis=1)
    return keep


def filter_pareto_optimal[T](items: Iterable[T], get_cost: Callable[[T], tuple[float, float]]) -> list[T]:
    """Return the items whose (memory, cycles) no other item dominates, from the smallest to the fastest."""
    ordered = sorted(items, key=get_cost)
    memory, cycles = np.array([get_cost(item) for item in ordered]).reshape(1, -1, 2).transpose(2, 0, 1)
    return [
        item for item, is_optimal in zip(ordered, compute_pareto_mask(memory, cycles)[0], strict=True) if is_optimal
    ]
