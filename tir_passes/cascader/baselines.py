"""Estimates two conventional schedules of a network, which bound the default objectives.

Both keep whole tensors in NHCWB16, rewrite layers only by chaining, and fetch weights at most one layer ahead. The
first runs layer by layer. The second minimizes SRAM by cascading chains of layers, in the tallest stripes that fit its
peak. The estimates err low, so that a plan within them also replaces a conventional compiler's output in its arena and
time slot.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tir_passes.block_config import build_kernel_shape, get_row_tiling, relocate_constants, search_block_configs
from tir_passes.cascader.constants import ConstantCache
from tir_passes.cascader.dataflow import Dataflow, RowLayout
from tir_passes.cascader.tuning import (
    BASELINE_BUFFER_FACTOR,
    BASELINE_BUFFERING_SPEEDUP,
    BASELINE_DEPTHWISE_STRIPE_FACTOR,
    BASELINE_DOUBLE_BUFFERING_SPEEDUP,
    BASELINE_FOLDED_CYCLE_FACTOR,
    BASELINE_LAYER_OVERHEAD_CYCLES,
    BASELINE_MAX_FOLDED_DEPTH,
    BASELINE_MIN_BUFFER_FACTOR,
    BASELINE_MIN_RELAXED_SPEEDUP,
    BASELINE_PEAK_ERROR,
    BASELINE_WEIGHTLESS_CYCLE_FACTOR,
    MAX_CASCADE_LENGTH,
)
from tir_passes.cascader.variants import Variant
from tir_passes.hardware.accelerator import BRICK_DEPTH, Op, Region
from tir_passes.hardware.system import System
from tir_passes.ir.layers import Layer, Network
from tir_passes.ir.views import Array, Role
from tir_passes.rewrites import rewrite_conventionally
from tir_passes.rewrites.chaining import chain_layers
from tir_passes.rewrites.traversal import select_weight_traversals
from tir_passes.support.integer_math import round_up


class Baseline(NamedTuple):
    sram_bytes: float  # Without state.
    cycles: float


class BaselineEstimator:
    def __init__(self, network: Network, system: System, constants: ConstantCache) -> None:
        dataflow = Dataflow(rewrite_conventionally(chain_layers(select_weight_traversals(network, system), system)))
        self._system, self._nodes = system, dataflow.nodes
        nhcwb16_buffers = {
            row_layout
            for row_layout in dataflow.row_layouts.values()
            if row_layout.pixel_format and row_layout.get_row_pitch(True) <= 2 * row_layout.row_bytes
        }
        self._variant = Variant(system, dataflow, nhcwb16_buffers)
        self._weight_bytes = [
            constants.estimate_bytes(node.layer) if isinstance(node.layer, Layer) and node.layer.weights else 0
            for node in self._nodes
        ]
        self._get_sram_bytes = functools.cache(self._count_sram_bytes)
        self._live_bytes = self._compute_live_bytes()

    def estimate_layer_by_layer(self) -> Baseline:
        """Return the cost of whole layers, with all the weight buffers that save cycles."""
        return self._estimate_schedule(
            {range(i, i + 1): float(self._live_bytes[i]) for i in range(len(self._nodes))}, math.inf
        )

    def estimate_min_memory(self) -> Baseline:
        """Return the cost of the cascades with the lowest peak, with the weight buffers that fit below it."""
        chains = [list(self._iterate_chains(end)) for end in range(len(self._nodes))]
        # A slightly higher peak can make a slow cascade unnecessary, and chained kernels may be left out of cascades.
        smallest = self._estimate_cascaded(chains, 1)
        relaxed_cycles = self._estimate_cascaded(chains, BASELINE_PEAK_ERROR).cycles
        cycles = relaxed_cycles if BASELINE_MIN_RELAXED_SPEEDUP * relaxed_cycles < smallest.cycles else smallest.cycles
        if chained := {i for i, node in enumerate(self._nodes) if isinstance(node.layer, Layer) and node.layer.chain}:
            unchained = [[(c, size) for c, size in x if len(c) == 1 or chained.isdisjoint(c)] for x in chains]
            cycles = min(cycles, self._estimate_cascaded(unchained, 1).cycles)
        return smallest._replace(cycles=cycles)

    def _estimate_cascaded(self, chains: Sequence[Sequence[tuple[range, float]]], peak_factor: float) -> Baseline:
        """Select the shortest cascades within `peak_factor` of the lowest peak. `chains` is indexed by last layer."""
        peaks = [0.0]
        for candidates in chains:
            peaks.append(min(max(peaks[chain.start], size) for chain, size in candidates))
        sizes, end, sram_limit = {}, len(self._nodes), peak_factor * peaks[-1]
        while end:
            cascade, size = next((c, size) for c, size in chains[end - 1] if max(peaks[c.start], size) <= sram_limit)
            sizes[cascade], end = size, cascade.start
        return self._estimate_schedule(dict(reversed(sizes.items())), max(sizes.values(), default=0))

    def _count_sram_bytes(self, row_layout: RowLayout) -> int:
        is_in_sram = self._variant.get_region(row_layout, is_internal=True) == self._system.sram_region
        # Another lowering of an operator may not need the buffers that are private to this one.
        sources = {self._nodes[position].layer.source for position in (*row_layout.readers, *row_layout.writers)}
        is_private = row_layout.buffer.role == Role.TEMPORARY and len(sources) == 1
        return self._variant.get_buffer_bytes(row_layout) * (is_in_sram and not is_private)

    def _compute_live_bytes(self) -> Array:
        """Return the bytes of whole tensors during each layer. The parts of a concatenation count once written."""
        changes = np.zeros(len(self._nodes) + 2)
        for row_layout in self._variant.dataflow.row_layouts.values():
            size, written_bytes = self._get_sram_bytes(row_layout), 0.0
            writes = [(0, 1.0)] if row_layout.buffer.role == Role.INPUT else []
            for position in row_layout.writers:
                views = (view for view in self._nodes[position].layer.outputs if view.buffer is row_layout.buffer)
                writes.append((position, sum(v.size * v.itemsize for v in views) / max(row_layout.buffer.nbytes, 1)))
            for position, fraction in writes:
                changes[position] += (added_bytes := min(fraction * size, size - written_bytes))
                written_bytes += added_bytes
            changes[max(int(min(row_layout.last_use, len(self._nodes))), 0) + 1] -= written_bytes
        return np.cumsum(changes)

    def _iterate_chains(self, end: int) -> Iterator[tuple[range, float]]:
        """Yield each chain of layers that ends at position `end`, shortest first, with its SRAM as a cascade."""
        size = float(self._live_bytes[end])
        yield range(end, end + 1), size
        for start in range(end - 1, max(end - MAX_CASCADE_LENGTH, -1), -1):
            if not (row_layout := self._find_chain_buffer(start)):
                return
            if row_layout is not self._nodes[start + 1].writes[0].row_layout:
                size += self._count_rolling_bytes(start + 1, 1) - self._get_sram_bytes(row_layout)
                size += self._live_bytes[start] - (self._live_bytes[start + 1] - self._get_output_bytes(start + 1))
            yield range(start, end + 1), size

    def _get_layer(self, position: int) -> Layer:
        layer = self._nodes[position].layer
        assert isinstance(layer, Layer)
        return layer

    def _count_rolling_bytes(self, position: int, stripe_height: int) -> float:
        """Return the size of the rolling buffer that the layer at `position` reads, or 0 if it runs in place."""
        layer, row_layout = self._get_layer(position), self._nodes[position - 1].writes[0].row_layout
        if row_layout is self._nodes[position].writes[0].row_layout:
            return 0
        stride, ifm_height = layer.window.stride[0], layer.ifm.shape[0]
        read_rows = (stripe_height - 1) * stride + layer.window.extent[0]
        row_count = min(round_up(stripe_height * stride + read_rows, read_rows), ifm_height)
        return self._get_sram_bytes(row_layout) * row_count / ifm_height

    def _select_stripe_heights(self, cascade: range, free_bytes: float) -> list[int]:
        """Return the OFM rows per stripe of each layer: the most that enlarge the rolling buffers by `free_bytes`."""
        readers, max_height = cascade[1:], self._nodes[cascade[-1]].height
        if not readers:
            return [max_height]
        strides = [self._get_layer(position).window.stride[0] for position in readers]
        max_bytes = free_bytes + sum(self._count_rolling_bytes(position, 1) for position in readers)
        heights = [*strides, 1]
        for last_height in range(2, max_height + 1):
            taller = [last_height * math.prod(strides[index:]) for index in range(len(cascade))]
            if sum(map(self._count_rolling_bytes, readers, taller[1:], strict=True)) > max_bytes:
                break
            heights = taller
        return heights

    def _get_output_bytes(self, position: int) -> float:
        layer, [write] = self._get_layer(position), self._nodes[position].writes
        fraction = layer.ofm.size * layer.ofm.itemsize / write.row_layout.buffer.nbytes
        return self._get_sram_bytes(write.row_layout) * fraction

    def _find_chain_buffer(self, position: int) -> RowLayout | None:
        """Return the buffer that a layer passes to the next layer alone."""
        writer, reader = self._nodes[position : position + 2]
        if not all(isinstance(n.layer, Layer) and n.reads and len(n.writes) == 1 < n.height for n in (writer, reader)):
            return None
        row_layout = writer.writes[0].row_layout
        is_private = all(
            user == position + 1 or user in row_layout.writers or user - 1 in row_layout.writers
            for user in row_layout.readers
        )
        is_chained = writer.layer.outputs[0] in reader.layer.inputs
        return row_layout if is_private and is_chained and not row_layout.is_external else None

    def _estimate_schedule(self, sizes: Mapping[range, float], sram_limit: float) -> Baseline:
        """`sizes` holds the SRAM of each cascade without weights, in execution order."""
        peak_bytes = cycles = idle_cycles = 0.0
        for cascade, size in sizes.items():
            peak_bytes = max(peak_bytes, size)
            for position, height in zip(cascade, self._select_stripe_heights(cascade, sram_limit - size), strict=True):
                if isinstance(layer := self._nodes[position].layer, Layer):
                    layer_cycles, buffer_bytes, idle_cycles = self._estimate_layer(
                        position,
                        _lower_conventionally(layer),
                        height if len(cascade) > 1 else None,
                        sram_limit - size,
                        idle_cycles,
                    )
                    cycles, peak_bytes = cycles + layer_cycles, max(peak_bytes, size + buffer_bytes)
        return Baseline(peak_bytes, cycles)

    def _estimate_layer(
        self, position: int, layer: Layer, stripe_height: int | None, free_bytes: float, idle_cycles: float
    ) -> tuple[float, float, float]:
        """Return the cycles, the weight buffers' bytes, and the cycles for which the constants' port stays idle."""
        system, weight_bytes, (height, _, depth) = self._system, self._weight_bytes[position], layer.ofm.shape
        placements, is_striped = self._variant.get_placements(layer), stripe_height is not None
        stripe_height = min(stripe_height or height, height)
        costed_height = stripe_height if layer.op == Op.DEPTHWISE else height

        def estimate_cycles(region: int) -> float:
            constants = ((region, weight_bytes),) if layer.weights else ()
            operands = relocate_constants(placements, region)
            kernel = build_kernel_shape(system.architecture, layer, operands, range(height), depth, constants)
            cycles = {}
            for row_count in {height, costed_height}:
                tiling = get_row_tiling(layer, range((height - row_count) // 2, (height + row_count) // 2))
                cycles[row_count] = (
                    float(search_block_configs(system, kernel, (tiling,)).cycles.min()) * height / row_count
                )
            stripe_overhead = BASELINE_DEPTHWISE_STRIPE_FACTOR * (cycles[costed_height] - cycles[height])
            overhead = stripe_overhead if is_striped else BASELINE_LAYER_OVERHEAD_CYCLES
            return _get_cycle_factor(layer) * (cycles[height] + overhead)

        transfer_cycles = weight_bytes / system.constants.bytes_per_cycle
        # Without a buffer, each stripe reads all the weights again.
        in_place_cycles = max(estimate_cycles(Region.CONSTANTS), transfer_cycles * height / stripe_height)
        if not weight_bytes or not system.should_prefetch:
            return in_place_cycles, 0, in_place_cycles
        compute_cycles = estimate_cycles(system.sram_region)
        slice_fraction = min(1, BRICK_DEPTH / depth)
        # The first slice arrives during the previous layer, and the second during the first slice.
        first_fraction = max(slice_fraction, min(1, idle_cycles / transfer_cycles))
        second_fraction = max(slice_fraction, first_fraction * compute_cycles / transfer_cycles)
        two_slice_bytes = weight_bytes * min(1, 2 * slice_fraction)  # However the transfers are timed.
        buffer_bytes = BASELINE_BUFFER_FACTOR * weight_bytes * min(1, first_fraction + second_fraction)
        min_bytes = BASELINE_BUFFER_FACTOR * weight_bytes if is_striped else two_slice_bytes
        hidden_cycles = min(idle_cycles, transfer_cycles, free_bytes / system.constants.bytes_per_cycle)
        buffered_cycles = max(compute_cycles, transfer_cycles - hidden_cycles)
        if (layer.ofm.size == depth and not system.has_cache) or min_bytes > free_bytes:
            return in_place_cycles, 0, max(0, in_place_cycles - transfer_cycles)
        if two_slice_bytes == weight_bytes or in_place_cycles > BASELINE_DOUBLE_BUFFERING_SPEEDUP * buffered_cycles:
            buffer_bytes = max(buffer_bytes, BASELINE_MIN_BUFFER_FACTOR * two_slice_bytes)
        is_needed = in_place_cycles > BASELINE_BUFFERING_SPEEDUP * buffered_cycles
        return (
            min(buffered_cycles, in_place_cycles),
            min(buffer_bytes, free_bytes) * is_needed,
            buffered_cycles - (transfer_cycles - hidden_cycles),
        )


def _get_cycle_factor(layer: Layer) -> float:
    """Return a conventional compiler's cycles for `layer`, relative to those of the best block configuration."""
    if not layer.weights:
        return BASELINE_WEIGHTLESS_CYCLE_FACTOR
    is_folded = layer.op == Op.CONV and layer.window.stride[1] > 1 and layer.ifm.shape[2] <= BASELINE_MAX_FOLDED_DEPTH
    return BASELINE_FOLDED_CYCLE_FACTOR if is_folded else 1


def _lower_conventionally(layer: Layer) -> Layer:
    """Undo the two lowerings that most often beat conventional ones: plain additions, and copies as maximum pools."""
    if layer.op in (Op.ADD, Op.SUB) and layer.operand_scales.a.multiplier != layer.operand_scales.b:
        return replace(layer, operand_scales=layer.operand_scales._replace(rescaled=1))
    return replace(layer, op=Op.AVERAGE_POOL) if layer.op == Op.MAX_POOL and layer.window.size == (1, 1) else layer
