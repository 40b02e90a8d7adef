"""The variants of a network that the cascader searches, each with its rewrites, layouts and regions fixed."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tir_passes import rewrites
from tir_passes.block_config import OperandPlacements, Placement, estimate_layer_cycles
from tir_passes.cascader.constants import ConstantCache
from tir_passes.cascader.dataflow import Dataflow, RowLayout
from tir_passes.cascader.tuning import LOW_MEMORY_PADDING_BYTE_PENALTY, PADDING_BYTE_PENALTY, SPILL_SIZE_DIVISORS
from tir_passes.cascader.weight_formats import select_weight_formats
from tir_passes.hardware.accelerator import INPUT_REGIONS, Region
from tir_passes.hardware.system import System
from tir_passes.ir.layers import CpuLayer, Layer, Network
from tir_passes.ir.views import Role, View
from tir_passes.rewrites.orientation import find_reoriented_layers


@dataclass(frozen=True, eq=False)
class Variant:
    system: System
    dataflow: Dataflow
    nhcwb16_buffers: Collection[RowLayout]
    spilled_buffers: Collection[RowLayout] = ()  # In a DRAM arena, unless internal to one cascade.
    pinned_layers: Collection[int] = ()  # Layers whose shared weights stay in SRAM.
    pinned_bytes: Sequence[int] = ()  # The size of the pinned weights during each layer.

    def get_buffer_bytes(self, row_layout: RowLayout) -> int:
        return row_layout.row_count * row_layout.get_row_pitch(row_layout in self.nhcwb16_buffers)

    def get_region(self, row_layout: RowLayout, is_internal: bool) -> Region:
        if row_layout.buffer.role == Role.STATE:
            return Region.STATE
        if row_layout.buffer in (external_inputs := self.dataflow.network.external_inputs):
            return INPUT_REGIONS[external_inputs.index(row_layout.buffer)]
        if row_layout.is_external or (row_layout in self.spilled_buffers and not is_internal):
            return Region.ARENA
        return self.system.sram_region

    def get_placements(
        self, layer: Layer, is_internal: Callable[[RowLayout], bool] = lambda _: True
    ) -> OperandPlacements:
        def get_placement(view: View | int | None) -> Placement:
            if not isinstance(view, View) or view.buffer.role == Role.CONSTANT:
                return Placement(Region.CONSTANTS)
            row_layout = self.dataflow.row_layouts[view.buffer]
            return Placement(self.get_region(row_layout, is_internal(row_layout)), row_layout in self.nhcwb16_buffers)

        return OperandPlacements(get_placement(layer.ifm), get_placement(layer.ifm2), get_placement(layer.ofm))

    def get_equivalent_layers(self, position: int) -> list[Layer]:
        """Return the layer and its reoriented equivalents, which need NHWC and fully materialized buffers."""
        node = self.dataflow.nodes[position]
        assert isinstance(node.layer, Layer)
        for operand in (*node.reads, *node.writes):
            if operand.row_layout in self.nhcwb16_buffers or node.get_accessed_rows(operand, 0, node.height) != (
                0,
                operand.row_layout.row_count,
            ):
                return [node.layer]
        return [node.layer, *_find_reoriented_cached(self.system, node.layer)]


@functools.lru_cache(maxsize=1024)
def _find_reoriented_cached(system: System, layer: Layer) -> list[Layer]:
    return find_reoriented_layers(system.architecture, layer)


def generate_variants(
    network: Network, system: System, constants: ConstantCache
) -> tuple[list[Variant], Iterator[Variant]]:
    """Return the fast variants, and an iterator that builds the others."""
    fast_networks, networks = rewrites.generate_network_variants(network, system)
    fastest = fast_networks[0]
    dataflows = [Dataflow(select_weight_formats(fast_network, system, constants)) for fast_network in fast_networks]
    fast = [
        _assign_layouts(system, dataflow, PADDING_BYTE_PENALTY, spilled)
        for dataflow in dataflows
        for spilled in (_enumerate_spill_sets(dataflow) if system.has_cache else [frozenset()])
    ]

    def iterate_pinned(variant: Variant) -> Iterator[Variant]:
        if system.should_prefetch and (pinned := _pin_shared_weights(variant, constants)).pinned_layers:
            yield pinned

    def generate_others() -> Iterator[Variant]:
        has_larger_weights = fastest.layers != dataflows[0].network.layers  # The others avoid the large fast format.
        for other in list(networks) or [fastest] * has_larger_weights:
            dataflow = Dataflow(select_weight_formats(other, system, constants, allows_fast=False))
            yield (variant := _assign_layouts(system, dataflow, LOW_MEMORY_PADDING_BYTE_PENALTY))
            if len(other.layers) < len(fastest.layers):  # The steps of a loop, with batched input projections.
                yield from iterate_pinned(variant)

    return [*fast, *iterate_pinned(fast[0])], iter(()) if system.has_cache else generate_others()


def _pin_shared_weights(variant: Variant, constants: ConstantCache) -> Variant:
    """Return `variant` with weights shared within a stream resident in SRAM from first to last use."""
    layers = [node.layer for node in variant.dataflow.nodes]
    users: dict[object, list[int]] = defaultdict(list)
    streams = itertools.accumulate(isinstance(layer, CpuLayer) for layer in layers)
    for position, (layer, stream) in enumerate(zip(layers, streams, strict=True)):
        if digest := constants.get_shared_digest(layer):
            users[stream, digest].append(position)
    pinned, sizes = set(), np.zeros(len(layers), int)
    for first, *later in users.values():
        if later and isinstance(layer := layers[first], Layer):
            pinned |= {first, *later}
            sizes[first : later[-1] + 1] += constants.estimate_bytes(layer)
    return replace(variant, pinned_layers=pinned, pinned_bytes=sizes.tolist())


def remove_padding(variant: Variant) -> Variant | None:
    """Return `variant` with NHWC wherever NHCWB16 pads, or None if it has no padding or its arena is in DRAM."""
    has_padding = any(row_layout.get_row_pitch(True) > row_layout.row_bytes for row_layout in variant.nhcwb16_buffers)
    is_useful = has_padding and not variant.system.has_cache and not variant.pinned_layers
    return _assign_layouts(variant.system, variant.dataflow, math.inf) if is_useful else None


def _assign_layouts(
    system: System, dataflow: Dataflow, byte_penalty: float, spilled: Collection[RowLayout] = ()
) -> Variant:
    """Return a variant that uses NHCWB16 where it saves over `byte_penalty` cycles per padding byte."""
    nhcwb16_buffers: set[RowLayout] = set()
    variant = Variant(system, dataflow, nhcwb16_buffers, spilled)

    def estimate_cycles(positions: Collection[int]) -> float:
        total = 0.0
        for position in positions:
            equivalents = variant.get_equivalent_layers(position)
            total += min(
                estimate_layer_cycles(system, layer, variant.get_placements(layer, lambda _: False))
                for layer in equivalents
            )
        return total

    for row_layout in (row_layout for row_layout in dataflow.row_layouts.values() if row_layout.pixel_format):
        users = sorted({*row_layout.readers, *row_layout.writers})
        padding_bytes = row_layout.row_count * (row_layout.get_row_pitch(True) - row_layout.row_bytes)
        if not padding_bytes and (
            byte_penalty == float("inf") or all(len(variant.get_equivalent_layers(user)) == 1 for user in users)
        ):
            nhcwb16_buffers.add(row_layout)
        elif byte_penalty < float("inf"):
            nhwc_cycles = estimate_cycles(users)
            nhcwb16_buffers.add(row_layout)
            if estimate_cycles(users) + byte_penalty * padding_bytes > nhwc_cycles:
                nhcwb16_buffers.remove(row_layout)
    return variant


def _enumerate_spill_sets(dataflow: Dataflow) -> list[frozenset[RowLayout]]:
    """Return the sets of buffers to spill to DRAM between cascades: none, the larger ones, then all."""
    sizes = {
        row_layout: row_layout.buffer.nbytes
        for row_layout in dataflow.row_layouts.values()
        if not row_layout.is_external
    }
    limits = (max(sizes.values(), default=0) / divisor for divisor in SPILL_SIZE_DIVISORS)
    return list(
        dict.fromkeys(frozenset(row_layout for row_layout, size in sizes.items() if size > limit) for limit in limits)
    )
