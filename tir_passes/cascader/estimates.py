"""Candidate cascades, with their estimated SRAM and cycles."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tir_passes.block_config import estimate_layer_cycles
from tir_passes.cascader.boundaries import find_earliest_starts, sum_whole_buffers
from tir_passes.cascader.dataflow import RowLayout
from tir_passes.cascader.dominance import compute_pareto_mask
from tir_passes.cascader.footprint import Footprint, FootprintEstimator, compute_suffix_sums
from tir_passes.cascader.policies import Policies
from tir_passes.cascader.tuning import KERNEL_PENALTY, PARETO_PORT_WEIGHT
from tir_passes.cascader.variants import Variant
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import Layer
from tir_passes.ir.views import Array


class CascadeCandidates(NamedTuple):
    """Cascades that end at the same layer, as parallel arrays."""

    start: Array
    policy: Array
    peak_bytes: Array  # In SRAM.
    final_bytes: Array  # SRAM near the end that is unavailable for prefetching later weights.
    weight_bytes: Array  # The part of `peak_bytes` that holds weights.
    compute_cycles: Array
    port_cycles: Array  # On the constants' port, for kernels and transfers.
    blocking_cycles: Array  # Transfers that stall kernels unless prefetched.
    tail_cycles: Array  # Kernel cycles after the last transfer.
    kernel_count: Array
    risk_cycles: Array


class _SpillCost(NamedTuple):
    """The extra cycles of a layer when one of its buffers is in DRAM."""

    row_layout: RowLayout
    cycles: float
    cycles_per_stripe: float
    port_cycles: float


class CascadeEstimator:
    def __init__(self, variant: Variant, policies: Policies) -> None:
        self.variant, self.policies, self.nodes = variant, policies, variant.dataflow.nodes
        boundary_bytes, self.live_bytes = sum_whole_buffers(variant)
        self.earliest_starts = find_earliest_starts(variant, boundary_bytes)
        self._single_row_candidates: dict[bytes, CascadeCandidates] = {}
        self.heights = np.array([node.height for node in self.nodes])[:, None]
        self.spill_costs = [list(self._estimate_spill_costs(position)) for position in range(len(self.nodes))]

    @functools.cached_property
    def footprints(self) -> FootprintEstimator:
        return FootprintEstimator(self.variant, self.policies)

    def estimate_candidates(self, end: int) -> CascadeCandidates:
        """Return the non-dominated cascades whose last layer is at position `end`."""
        layers = range(self.earliest_starts[end], end + 1)
        if len(layers) > 1 or self.nodes[end].height > 1 or self.spill_costs[end]:
            return self._estimate_cascades(layers, self._estimate_footprint)
        # The steps of an unrolled loop differ only in their position and in the buffers that are live.
        key = b"".join(values[end].tobytes() for values in self.policies[1:])
        if key not in self._single_row_candidates:
            self._single_row_candidates[key] = self._estimate_cascades(layers, self._estimate_weight_footprint)
        candidates = self._single_row_candidates[key]
        live_bytes = np.float32(self.live_bytes[end] + sum(self.variant.pinned_bytes[end : end + 1]))
        return candidates._replace(
            start=np.full(len(candidates.start), end),
            peak_bytes=candidates.peak_bytes + live_bytes,
            final_bytes=candidates.final_bytes + live_bytes,
        )

    def _estimate_footprint(self, layers: range, policies: Array) -> tuple[Array, Footprint]:
        leads = self.footprints.compute_leads(layers)
        return leads, self.footprints.estimate_footprint(layers, leads, policies)

    def _estimate_weight_footprint(self, layers: range, policies: Array) -> tuple[Array, Footprint]:
        weight_bytes = self.policies.transient_bytes[layers.start][None, policies]
        return np.zeros(1), Footprint(weight_bytes, weight_bytes, weight_bytes)

    def _estimate_cascades(
        self, layers: range, estimate_footprint: Callable[[range, Array], tuple[Array, Footprint]]
    ) -> CascadeCandidates:
        window, end = slice(layers.start, layers.stop), layers[-1]
        columns_by_policy = np.ascontiguousarray(self.policies.selected[window].T)
        distinct = np.array(list({column.tobytes(): i for i, column in enumerate(columns_by_policy)}.values()))
        policies = Policies((), *(values[window][:, distinct] for values in self.policies[1:]))
        leads, (peak, final_bytes, weight_bytes) = estimate_footprint(layers, distinct)

        ofm_heights = self.heights[window]
        first_height = (np.round(leads[:, None] * ofm_heights) - 1) % policies.height + 1
        stripe_count = np.where(
            policies.height < ofm_heights, np.ceil((ofm_heights - first_height) / policies.height) + 1, 1
        )
        kernel_count, is_streamed, is_single_stripe = (
            np.maximum(policies.kernels_per_stripe, 1),
            policies.dma_per_stripe > 0,
            stripe_count == 1,
        )
        layer_cycles = stripe_count * policies.cycles_per_stripe + ofm_heights * policies.cycles_per_row
        total_kernels = compute_suffix_sums(stripe_count * policies.kernels_per_stripe)
        compute_cycles = compute_suffix_sums(layer_cycles + is_streamed * (stripe_count - 1) * policies.dma_first)
        if isinstance(self.nodes[end].layer, InputLayer):  # Without its reader, the input would be stored whole.
            compute_cycles += 2 * policies.cycles_per_stripe[-1]
        port_cycles = compute_suffix_sums(
            stripe_count * (policies.port_per_stripe + policies.dma_per_stripe) + policies.dma_once
        )
        tail_cycles = np.broadcast_to(
            layer_cycles[-1] / (stripe_count[-1] * kernel_count[-1]) * (policies.dma_first[-1] > 0),
            compute_cycles.shape,
        )

        # A single-stripe layer overlaps its first transfer partly with the previous layer, and the rest only with
        # itself.
        exposed_dma_cycles = is_single_stripe * np.maximum(
            0, policies.dma_per_stripe + policies.dma_once - policies.dma_first - layer_cycles * (1 - 1 / kernel_count)
        )
        blocking_cycles = (
            compute_suffix_sums(exposed_dma_cycles + policies.dma_first / (1 + is_single_stripe))
            + is_single_stripe * policies.dma_first / 2
        )
        final_bytes = (
            final_bytes + compute_suffix_sums(exposed_dma_cycles) * self.variant.system.constants.bytes_per_cycle
        )
        final_bytes -= (
            is_streamed[-1] * policies.transient_bytes[-1] / 2
        )  # The buffer of the second-to-last slice is free.

        for index, position in enumerate(layers):
            for spill in self.spill_costs[position]:
                # The buffer is in DRAM for cascades that start after its first use or end before its last use.
                first_outside = (
                    0 if spill.row_layout.last_use > end else max(spill.row_layout.first_use + 1 - layers.start, 0)
                )
                compute_cycles[first_outside : index + 1] += (
                    spill.cycles + spill.cycles_per_stripe * stripe_count[index]
                )
                port_cycles[first_outside : index + 1] += spill.port_cycles

        risk_cycles = compute_suffix_sums(policies.risk_cycles)
        cost = compute_cycles + risk_cycles + PARETO_PORT_WEIGHT * port_cycles + KERNEL_PENALTY * total_kernels
        mask = compute_pareto_mask(peak, cost + blocking_cycles) | compute_pareto_mask(peak, cost)
        memory = peak, final_bytes, weight_bytes
        columns = *memory, compute_cycles, port_cycles, blocking_cycles, tail_cycles, total_kernels, risk_cycles
        starts, indices = mask.nonzero()
        return CascadeCandidates(
            layers.start + starts, distinct[indices], *np.array(columns, np.float32)[:, starts, indices]
        )

    def _estimate_spill_costs(self, position: int) -> Iterator[_SpillCost]:
        variant, node, dram = self.variant, self.nodes[position], self.variant.system.arena
        for operands, latency in ((node.reads, dram.read_latency), (node.writes, dram.write_latency)):
            for row_layout in (
                operand.row_layout for operand in operands if operand.row_layout in variant.spilled_buffers
            ):
                assert isinstance(node.layer, Layer)
                sram_cycles = estimate_layer_cycles(variant.system, node.layer, variant.get_placements(node.layer))
                dram_cycles = estimate_layer_cycles(
                    variant.system,
                    node.layer,
                    variant.get_placements(node.layer, functools.partial(operator.is_not, row_layout)),
                )
                extra_cycles = max(0, dram_cycles - sram_cycles - latency)
                yield _SpillCost(
                    row_layout, extra_cycles, latency, variant.get_buffer_bytes(row_layout) / dram.bytes_per_cycle
                )
