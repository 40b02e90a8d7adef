"""A policy selects one stripe candidate per layer, for a given cost in cycles per byte of SRAM.

Cascades are built from policies.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tir_passes.cascader.constants import ConstantCache
from tir_passes.cascader.dataflow import DataflowNode, RowLayout
from tir_passes.cascader.input_bands import filter_band_heights, generate_band_candidates
from tir_passes.cascader.stripe_configs import StripeCandidate, StripeConfig, generate_candidates
from tir_passes.cascader.tuning import BANDWIDTH_WEIGHTS, KERNEL_PENALTY, SRAM_BYTE_PENALTIES, TRANSFER_SIZE_PENALTY
from tir_passes.cascader.variants import Variant
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import Layer
from tir_passes.ir.views import Array

_HEIGHT_FAMILIES = ("powers of two", "multiples of three", "full height")
_BYTE_PENALTY, _BANDWIDTH_INDEX, _FAMILY_INDEX = np.array(
    list(itertools.product(SRAM_BYTE_PENALTIES, range(len(BANDWIDTH_WEIGHTS)), range(len(_HEIGHT_FAMILIES))))
).T
_FAMILY_INDEX = _FAMILY_INDEX.astype(int)
_STALL_WEIGHT, _PORT_WEIGHT = np.array(BANDWIDTH_WEIGHTS)[_BANDWIDTH_INDEX.astype(int)].T


class Policies(NamedTuple):
    """The selected candidates. Arrays have shape (layers, policies)."""

    configs: Sequence[Sequence[StripeConfig | None]]  # The candidates of each layer.
    selected: Array  # Indices into `configs`.
    height: Array
    row_fraction: Array  # The fraction of the output rows that one stripe writes.
    cycles_per_stripe: Array  # This and the following fields are as in `StripeCandidate`.
    cycles_per_row: Array
    port_per_stripe: Array
    dma_per_stripe: Array
    dma_once: Array
    dma_first: Array
    kernels_per_stripe: Array
    resident_bytes: Array
    transient_bytes: Array
    risk_cycles: Array


def compute_row_fraction(node: DataflowNode, height: Array) -> Array:
    if not node.writes:
        return np.ones_like(height, float)
    write = node.writes[0]
    start, end = write.get_buffer_rows(0, node.height)
    return np.asarray(
        (end - start) / write.row_layout.row_count * (height / node.height if write.stride else np.ones_like(height))
    )


def build_policies(variant: Variant, constants: ConstantCache) -> Policies:
    nodes = variant.dataflow.nodes
    configs: list[Sequence[StripeConfig | None]] = []
    tables = []
    for position, node in enumerate(nodes):
        candidates: Sequence[StripeCandidate] = ()
        if isinstance(node.layer, Layer):
            placements, weight_bytes = variant.get_placements(node.layer), constants.estimate_bytes(node.layer)
            candidates = generate_candidates(
                variant.system,
                variant.get_equivalent_layers(position),
                placements,
                weight_bytes,
                position in variant.pinned_layers,
            )
        elif isinstance(node.layer, InputLayer):
            candidates = list(generate_band_candidates(node.layer))
        candidates = filter_band_heights(node, variant.dataflow, candidates)
        configs.append([candidate.config for candidate in candidates] or [None])
        rows = [[candidate.config.height, 0, *candidate[1:]] for candidate in candidates]
        table = np.array(rows or [[1.0] + [0.0] * len(StripeCandidate._fields)]).T
        table[1] = compute_row_fraction(node, table[0])
        tables.append(table)

    # Pass 1 evaluates each layer in isolation, and charges it half of each adjacent buffer. Pass 2 includes the
    # adjacent layers, since a buffer holds the taller of its writer's and reader's stripes.
    keys = [(node.height, table.tobytes()) for node, table in zip(nodes, tables, strict=True)]
    distinct = dict(zip(keys, zip(nodes, tables, strict=True), strict=True))
    costs_by_key = {key: _compute_candidate_costs(*pair) for key, pair in distinct.items()}
    costs = [costs_by_key[key] for key in keys]
    selected = np.zeros((len(nodes), len(_BYTE_PENALTY)), int)
    later_fraction: dict[tuple[int, RowLayout], Array] = {}  # The largest row fraction of a buffer's later users.
    for is_isolated in (True, False):
        max_fraction: dict[RowLayout, Array] = defaultdict(
            lambda: np.zeros(len(_BYTE_PENALTY))
        )  # Of the users visited so far.
        for position in reversed(range(len(nodes))) if is_isolated else range(len(nodes)):
            node, table = nodes[position], tables[position]
            if node.height == 1:  # All its candidates need the same buffers.
                selected[position] = costs[position].argmin(axis=1)
                continue
            row_layouts = dict.fromkeys(operand.row_layout for operand in (*node.reads, *node.writes))
            size = np.zeros((len(_BYTE_PENALTY), table.shape[1]))
            for row_layout in row_layouts:
                others = np.maximum(
                    max_fraction[row_layout],
                    later_fraction.setdefault((position, row_layout), max_fraction[row_layout]),
                )
                size += variant.get_buffer_bytes(row_layout) * (
                    table[1] / 2 if is_isolated else np.maximum(table[1], others[:, None])
                )
            selected[position] = (costs[position] + _BYTE_PENALTY[:, None] * size).argmin(axis=1)
            max_fraction |= {
                row_layout: np.maximum(max_fraction[row_layout], table[1, selected[position]])
                for row_layout in row_layouts
            }
    selected = np.array(list({column.tobytes(): column for column in selected.T}.values())).T
    columns = np.stack([table[:, row] for table, row in zip(tables, selected, strict=True)], axis=1)
    return Policies(configs, selected, *columns)


def _compute_candidate_costs(node: DataflowNode, table: Array) -> Array:
    """Return the cost of each candidate under each policy, excluding feature map memory."""
    (
        height,
        _,
        per_stripe,
        per_row,
        port,
        dma_per_stripe,
        dma_once,
        dma_first,
        kernel_count,
        resident_bytes,
        transient_bytes,
        risk_cycles,
    ) = table
    stripe_count = np.where(height < node.height, node.height / height + 0.5, 1)
    compute_cycles = stripe_count * (per_stripe + KERNEL_PENALTY * kernel_count) + node.height * per_row
    dma_total = stripe_count * dma_per_stripe + dma_once
    stall_cycles = np.maximum(
        np.where(dma_once, dma_once, stripe_count * dma_first),
        dma_total - compute_cycles * (1 - 1 / np.maximum(kernel_count, 1)),
    )
    cost: Array = (
        compute_cycles
        + risk_cycles
        + _STALL_WEIGHT[:, None] * stall_cycles
        + _PORT_WEIGHT[:, None] * (dma_total + stripe_count * port)
        + _BYTE_PENALTY[:, None] * (resident_bytes + transient_bytes)
    )
    # Penalize large transfers, since smaller ones can be prefetched earlier.
    cost += TRANSFER_SIZE_PENALTY * np.where(dma_per_stripe, dma_first, dma_once * (height == node.height))
    is_full_height, is_multiple_of_three = height == node.height, height % 3 == 0
    allowed = np.array(
        [
            is_full_height | ~is_multiple_of_three,
            is_full_height | is_multiple_of_three | (height == height.min()),
            is_full_height,
        ]
    )
    return np.where(allowed[_FAMILY_INDEX], cost, np.inf)
