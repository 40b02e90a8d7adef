"""Chooses the blocks of a schedule's layers jointly, so that consecutive kernels overlap.

The pipeline idles between two kernels unless the first jobs of one can start before the last blocks of the other are
written, which depends on the blocks of both. Block depths stay fixed, since the encoded weights depend on them.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tir_passes.block_config import BlockOptions
from tir_passes.cascader.kernels import ScheduledOp, find_dependency
from tir_passes.cascader.plan import Stripe
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.overlap import Dependency, estimate_overlapping_jobs, estimate_pipeline_gap
from tir_passes.ir.views import Array


def select_blocks_jointly(architecture: Architecture, ops: Sequence[ScheduledOp]) -> list[ScheduledOp]:
    """Return `ops` with the best block option of each layer, by dynamic programming over the layers."""
    options = {op.position: op.block_options for op in ops if op.block_options}
    kernel_counts = Counter(op.position for op in ops)
    costs = {position: kernel_counts[position] * options[position].cycles for position in sorted(options)}
    transition_costs: dict[int, Array] = {}  # By position: (options of the layer before, options of the layer).
    pairs = Counter(
        (a.position, b.position, find_dependency(a, b))
        for a, b in itertools.pairwise(ops)
        if a.block_options and b.block_options
    )
    for (first, second, dependency), count in pairs.items():
        gaps = count * _estimate_gaps(architecture, options[first], options[second], dependency)
        if first == second:
            costs[first] += gaps.diagonal()
        elif abs(first - second) == 1:
            later = max(first, second)
            transition_costs[later] = transition_costs.get(later, 0) + (gaps if first < second else gaps.T)
        else:  # Each layer assumes that the other keeps its first option.
            costs[first] += gaps[:, 0]
            costs[second] += gaps[0]

    for position, transitions in sorted(transition_costs.items()):
        transition_costs[position] = transitions + costs[position - 1][:, None]
        costs[position] += transition_costs[position].min(axis=0)
    selected: dict[int, int] = {}
    for position in reversed(costs):
        following = transition_costs.get(position + 1)
        totals = costs[position] if following is None else following[:, selected[position + 1]]
        selected[position] = int(totals.argmin())
    return [_apply_option(op, selected[op.position]) if selected.get(op.position) else op for op in ops]


def _apply_option(op: ScheduledOp, index: int) -> ScheduledOp:
    assert op.block_options and op.kernel_shape and isinstance(op.step, Stripe)
    block = op.block_options.kernels[index].block
    return op._replace(step=op.step._replace(block=block), kernel_shape=op.kernel_shape._replace(block=block))


@functools.lru_cache(maxsize=8192)
def _estimate_gaps(
    architecture: Architecture, first: BlockOptions, second: BlockOptions, dependency: Dependency | None
) -> Array:
    """Return the idle cycles between the two kernels, for each pair of options."""
    return np.array(
        [
            [
                estimate_pipeline_gap(a_timing, b_timing, estimate_overlapping_jobs(architecture, a, b, dependency))
                for b, b_timing in zip(second.kernels, second.timings, strict=True)
            ]
            for a, a_timing in zip(first.kernels, first.timings, strict=True)
        ]
    )
