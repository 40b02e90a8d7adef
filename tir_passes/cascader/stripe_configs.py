"""The candidate configurations of one layer: stripe height and weight buffering."""

import functools
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from tir_passes.block_config import (
    BlockSearchResult,
    OperandPlacements,
    build_kernel_shape,
    get_row_tiling,
    relocate_constants,
    search_block_configs,
)
from tir_passes.cascader.tuning import (
    DMA_COMMAND_BYTES,
    KERNEL_COMMAND_BYTES,
    MAX_EVALUATED_HEIGHT,
    MAX_SLICE_COUNT,
    MAX_STRIPE_COUNT,
    SLICE_DEPTHS,
    SLICE_OVERHEAD_CYCLES,
    STRIPE_HEIGHTS,
)
from tir_passes.hardware.accelerator import BRICK_DEPTH, Region
from tir_passes.hardware.kernel_shape import KernelShape
from tir_passes.hardware.system import System
from tir_passes.hardware.timing import AxisTiling
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import Layer
from tir_passes.support.integer_math import ceil_div
from tir_passes.te.access import can_split_at


class WeightBuffering(Enum):
    FLASH = "read in place"
    RESIDENT = "resident in SRAM"
    PINNED = "kept in SRAM for all the layers that share them"
    PERSISTENT = "kept in SRAM between inferences"
    STREAMED = "streamed through SRAM"  # Reloaded for each stripe, one OFM depth slice at a time.
    SERIAL = "streamed through one buffer in SRAM"  # The same, but a transfer may have to wait for the slice before.

    @property
    def is_sliced(self) -> bool:
        return self in (WeightBuffering.STREAMED, WeightBuffering.SERIAL)

    __hash__ = object.__hash__  # Cascades are cache keys, and the hash of an Enum runs in Python.


class StripeConfig(NamedTuple):
    layer: Layer | InputLayer  # May be a reoriented equivalent, which runs as one stripe.
    height: int
    buffering: WeightBuffering
    depth: int


class StripeCandidate(NamedTuple):
    """A stripe configuration with its estimates. `port_*` and `dma_*` are cycles of the constants' port."""

    config: StripeConfig
    cycles_per_stripe: float
    cycles_per_row: float
    port_per_stripe: float  # For kernels and commands.
    dma_per_stripe: float
    dma_once: float
    dma_first: float  # The transfer that must complete before a stripe starts.
    kernels_per_stripe: int
    resident_bytes: int  # SRAM from the first stripe to the last.
    transient_bytes: int  # SRAM during a stripe only.
    risk_cycles: float = 0.0  # Of the whole layer. See `RISK_WEIGHT`.


def estimate_dma_cycles(system: System, byte_count: float) -> float:
    return system.architecture.estimate_dma_cycles(system.constants, byte_count) + DMA_COMMAND_BYTES


def get_stripe_heights(layer: Layer) -> list[int]:
    """Return the candidate stripe heights in ascending order, ending with the OFM height."""
    ofm_height = layer.ofm.shape[0]
    # A boundary within a pair of upscaled rows can move by one, but only an even height keeps all boundaries valid.
    step = 2 if layer.window.upscale else 1
    ends = ([1, 2][:step], [ofm_height - 1, ofm_height - 2][:step])
    if ofm_height <= step or not all(any(can_split_at(layer, 0, row) for row in rows) for rows in ends):
        return [ofm_height]
    return [
        *(h for h in STRIPE_HEIGHTS if ofm_height / MAX_STRIPE_COUNT <= h < ofm_height and h % step == 0),
        ofm_height,
    ]


def generate_candidates(
    system: System, equivalents: Sequence[Layer], placements: OperandPlacements, constant_bytes: int, is_pinned: bool
) -> list[StripeCandidate]:
    """Return the candidates of a layer, which is followed by its single-stripe forms in `equivalents`."""
    layer = equivalents[0]
    ofm_height = layer.ofm.shape[0]
    candidates = list(_generate_layer_candidates(system, layer, placements, constant_bytes, get_stripe_heights(layer)))
    for equivalent in equivalents[1:]:
        for candidate in _generate_layer_candidates(
            system, equivalent, placements, constant_bytes, [equivalent.ofm.shape[0]]
        ):
            candidates.append(candidate._replace(config=candidate.config._replace(height=ofm_height)))
    if not is_pinned:
        return candidates
    resident = (candidate for candidate in candidates if candidate.config.buffering == WeightBuffering.RESIDENT)
    zero_costs = {"dma_once": 0, "dma_first": 0, "resident_bytes": 0, "transient_bytes": 0}
    return [
        candidate._replace(config=candidate.config._replace(buffering=WeightBuffering.PINNED), **zero_costs)
        for candidate in resident
    ]


def _generate_layer_candidates(
    system: System, layer: Layer, placements: OperandPlacements, constant_bytes: int, heights: Sequence[int]
) -> Iterator[StripeCandidate]:
    ofm_height, _, depth = layer.ofm.shape
    evaluated_heights = sorted({heights[0], *(h for h in heights if h <= MAX_EVALUATED_HEIGHT), ofm_height})
    tilings = tuple(
        get_row_tiling(layer, range((ofm_height - h) // 2, (ofm_height + h) // 2)) for h in evaluated_heights
    )

    def build_kernel(region: int) -> KernelShape:
        constants = ((region, constant_bytes),) if layer.weights else ()
        operands = relocate_constants(placements, region)
        return build_kernel_shape(system.architecture, layer, operands, range(ofm_height), depth, constants)

    buffered = build_kernel(system.sram_region) if constant_bytes and system.should_prefetch else None
    rows = _estimate_candidates(
        system, build_kernel(Region.CONSTANTS), buffered, tilings, tuple(heights), constant_bytes
    )
    return (StripeCandidate(StripeConfig(layer, *config), *estimates) for config, *estimates in rows)


@functools.lru_cache(maxsize=4096)
def _estimate_candidates(
    system: System,
    in_place: KernelShape,
    buffered: KernelShape | None,
    tilings: tuple[AxisTiling, ...],
    heights: tuple[int, ...],
    constant_bytes: int,
) -> list[tuple[Any, ...]]:
    """Return the fields of each `StripeCandidate` without its layer, so that variants and equal layers share them."""
    (ofm_height, _, depth), evaluated_heights = in_place.ofm.shape, [tiling.extent for tiling in tilings]

    def iterate_candidates(
        best: BlockSearchResult, buffering: WeightBuffering, slice_depth: int
    ) -> Iterator[tuple[Any, ...]]:
        """Yield a candidate without transfers for each height. Its linear cost also fits short stripes."""
        usable = [i for i, c in enumerate(best.depths) if slice_depth >= depth or slice_depth % c == 0]
        index = np.arange(len(evaluated_heights)), np.array(usable)[best.score[:, usable].argmin(axis=1)]
        if not np.isfinite(best.cycles[index]).all():
            return
        cycles, ports, risks = (
            np.interp(heights, evaluated_heights, values[index]).tolist()
            for values in (best.cycles, best.port_cycles, best.risk_cycles)
        )
        slice_count = ceil_div(depth, slice_depth)
        dma_per_stripe = dma_once = dma_first = 0.0
        buffer_bytes = 0
        if buffering == WeightBuffering.RESIDENT:
            dma_once = dma_first = estimate_dma_cycles(system, constant_bytes)
            buffer_bytes = constant_bytes
        elif buffering == WeightBuffering.STREAMED:
            dma_first = estimate_dma_cycles(system, constant_bytes / slice_count)
            dma_per_stripe = slice_count * dma_first
            buffer_bytes = min(2 * (constant_bytes * slice_depth // depth), constant_bytes)
        elif buffering == WeightBuffering.SERIAL:
            slice_cycles = estimate_dma_cycles(system, constant_bytes / slice_count) + SLICE_OVERHEAD_CYCLES
            dma_per_stripe = dma_first = slice_count * slice_cycles
            buffer_bytes = constant_bytes * slice_depth // depth
        for h, stripe_cycles, port, risk in zip(heights, cycles, ports, risks, strict=True):
            if slice_count > 1 and h < ofm_height and ceil_div(ofm_height, h) * slice_count > MAX_SLICE_COUNT:
                continue
            slope = max(0.0, (stripe_cycles - cycles[0]) / (h - heights[0])) if heights[0] < h < ofm_height else 0.0
            resident_bytes = buffer_bytes if dma_once and h < ofm_height else 0
            yield (
                (h, buffering, slice_depth),
                stripe_cycles - slope * h + (slice_count - 1) * SLICE_OVERHEAD_CYCLES,
                slope,
                port + slice_count * command_cycles,
                dma_per_stripe,
                dma_once,
                dma_first,
                slice_count,
                resident_bytes,
                buffer_bytes - resident_bytes,
                risk * ofm_height / h,
            )

    command_cycles = KERNEL_COMMAND_BYTES / system.constants.bytes_per_cycle
    rows = list(iterate_candidates(search_block_configs(system, in_place, tilings), WeightBuffering.FLASH, depth))
    if buffered:
        best = search_block_configs(system, buffered, tilings)
        rows += iterate_candidates(best, WeightBuffering.RESIDENT, depth)
        for slice_depth in SLICE_DEPTHS:
            if buffered.constants and depth / MAX_SLICE_COUNT <= slice_depth < depth:
                rows += iterate_candidates(best, WeightBuffering.STREAMED, slice_depth)
        if buffered.constants and 2 * BRICK_DEPTH < depth <= MAX_SLICE_COUNT * BRICK_DEPTH:
            rows += iterate_candidates(best, WeightBuffering.SERIAL, BRICK_DEPTH)
    return rows
