"""The kernel shape of a stripe, and the search for its fastest block configuration."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tir_passes.hardware.accelerator import BRICK_DEPTH, REDUCES_DEPTH, Region, Shape
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.kernel_shape import ChainMember, FeatureMapAccess, KernelShape, MacMode
from tir_passes.hardware.overlap import PipelineTiming
from tir_passes.hardware.system import System
from tir_passes.hardware.timing import KERNEL_OVERHEAD, AxisTiling, BlockCandidates, BlockCosts, BlockSizes
from tir_passes.ir.layers import Layer
from tir_passes.ir.views import Array, View
from tir_passes.te.access import get_input_range

# Hidden cycles of the constants' port also have a cost: they could prefetch the weights of later layers.
PORT_CYCLE_WEIGHT = 0.25
# Hardware may charge for unaligned bursts, strided pixels and each block, which the cost model does not. The search
# adds this fraction of those cycles, so that a plan's gain does not depend on their being free.
RISK_WEIGHT = 0.3
_WORST_BLOCK_OVERHEAD = 32  # Cycles per OFM block.
_TRAFFIC_WEIGHT = 0.02  # Per port cycle. Breaks ties for less traffic, which limits the estimate's error.
_EXPOSED_LATENCY_FRACTION = 0.9  # Fill and drain cycles that do not overlap adjacent kernels.
_MAX_BLOCK_OPTIONS = 5  # Alternatives to the best block. The time to compare two kernels grows with the square.


class Placement(NamedTuple):
    region: int
    is_nhcwb16: bool = False


class OperandPlacements(NamedTuple):
    ifm: Placement
    ifm2: Placement
    ofm: Placement


class BlockSearchResult(NamedTuple):
    """The best block for each stripe height and block depth. Arrays have shape (heights, depths)."""

    depths: tuple[int, ...]
    cycles: Array  # infinite where nothing fits
    port_cycles: Array  # busy cycles of the constants' memory
    risk_cycles: Array  # The weighted cycles that hardware may take in addition.
    score: Array  # The cost that the search minimizes.


@dataclass(frozen=True, eq=False)
class BlockOptions:
    """A kernel with each of its good blocks, which have one depth."""

    kernels: Sequence[KernelShape]
    timings: Sequence[PipelineTiming]
    cycles: Array  # The cost that the search minimizes, without fill and drain.


class _BlockScores(NamedTuple):
    """The arrays have shape (heights, widths, depths), and the meanings of `BlockSearchResult`."""

    sizes: BlockSizes
    costs: BlockCosts
    cycles: Array
    port_cycles: Array
    risk_cycles: Array
    score: Array


def select_mac_mode(architecture: Architecture, layer: Layer) -> MacMode:
    multiplier_bits = layer.weights.multiplier_bits if layer.weights else 0
    mode = architecture.select_mac_mode(
        layer.op, layer.window.size, layer.ifm.shape[2], layer.ifm.itemsize, multiplier_bits
    )
    return mode._replace(is_part_kernel_first=True) if layer.forces_part_kernel_first else mode


def build_kernel_shape(
    architecture: Architecture,
    layer: Layer,
    placements: OperandPlacements,
    rows: range,
    depth: int,
    constants: tuple[tuple[int, int], ...] = (),
) -> KernelShape:
    """Return the kernel that computes `rows` and `depth` channels of `layer`, with a placeholder block."""

    def build_access(view: View, placement: Placement, shape: Shape) -> FeatureMapAccess:
        return FeatureMapAccess(
            placement.region, shape, view.itemsize, placement.is_nhcwb16, get_stride_x(view, placement.is_nhcwb16)
        )

    ofm = Shape(len(rows), layer.ofm.shape[1], depth)
    row_range, column_range = get_input_range(layer, 0, rows.start, rows.stop), get_input_range(layer, 1, 0, ofm.w)
    ifm = Shape(
        row_range.end - row_range.start, column_range.end, layer.ifm.shape[2] if layer.op in REDUCES_DEPTH else depth
    )
    mac_mode, ifm2 = select_mac_mode(architecture, layer), None
    if isinstance(layer.ifm2, View):
        ifm2 = build_access(layer.ifm2, placements.ifm2, Shape(*map(min, layer.ifm2.shape, ofm, strict=True)))
    element_sizes = [*(np.dtype(member.dtype).itemsize for member in layer.chain), layer.ofm.itemsize]
    chain = tuple(
        ChainMember(member.op, element_sizes[index], element_sizes[index + 1], ifm2 if member.reads_ifm2 else None)
        for index, member in enumerate(layer.chain)
    )
    return KernelShape(
        layer.op,
        build_access(layer.ifm, placements.ifm, ifm),
        None if any(member.operand for member in chain) else ifm2,
        build_access(layer.ofm, placements.ofm, ofm),
        block=ofm,
        window=layer.window.extent,
        stride=layer.window.stride,
        dilation=layer.window.dilation,
        pad_before=(row_range.pad_before, column_range.pad_before),
        upscale=layer.window.upscale,
        is_part_kernel_first=mac_mode.is_part_kernel_first,
        has_wide_accumulator=mac_mode.has_wide_accumulator,
        rescales_operand=bool(layer.operand_scales.rescaled),
        uses_lut=layer.lut is not None or layer.builtin_activation is not None,
        constants=constants,
        weight_format=layer.weight_format,
        chain=chain,
        ofm_order=layer.ofm_order,
        resize_scale=layer.resize_scale,
        reversed_axis=next((axis for axis in (0, 1) if layer.ofm.strides[axis] < 0 and ofm[axis] > 1), None),
    )


def get_stride_x(view: View, is_nhcwb16: bool) -> int:
    """Return the column stride in bytes. A single-column view gets the dense stride."""
    return view.itemsize * (BRICK_DEPTH if is_nhcwb16 else view.strides[1] if view.shape[1] > 1 else view.shape[2])


def get_row_tiling(layer: Layer, rows: range) -> AxisTiling:
    input_range = get_input_range(layer, 0, rows.start, rows.stop)
    return AxisTiling(0, len(rows), input_range.end - input_range.start, input_range.pad_before)


@functools.lru_cache(maxsize=4096)
def search_block_configs(system: System, kernel: KernelShape, stripes: tuple[AxisTiling, ...]) -> BlockSearchResult:
    """Search the blocks of several stripe heights. The result is within a few percent of `find_block_options`."""
    (heights, widths, depths), _, cycles, port, risk, score = _score_blocks(system, kernel, stripes, exhaustive=False)
    results, start, depth_indices = [], 0, np.arange(len(depths))
    for block_heights in heights:
        flat_index = score[start : start + len(block_heights)].reshape(-1, len(depths)).argmin(axis=0)
        h, w = np.divmod(flat_index, len(widths))
        index = (start + h, w, depth_indices)
        results.append((cycles[index], port[index], risk[index], score[index]))
        start += len(block_heights)
    return BlockSearchResult(depths, *map(np.array, zip(*results, strict=True)))


@functools.lru_cache(maxsize=4096)
def find_block_options(system: System, kernel: KernelShape) -> BlockOptions:
    """Search all blocks. Return the best in isolation, then those of its depth that may overlap other kernels more."""
    stripe = AxisTiling(0, kernel.ofm.shape.h, kernel.ifm.shape.h, kernel.pad_before[0])
    ([heights], widths, depths), costs, cycles, _, _, score = _score_blocks(system, kernel, (stripe,), exhaustive=True)
    depth_index = int(score.argmin()) % len(depths)
    assert np.isfinite(score.min()), f"no block of {kernel} fits the NPU's internal memory"
    score, cycles, job_count, fill, drain, partition = (
        np.broadcast_to(values, score.shape)[:, :, depth_index].ravel()
        for values in (score, cycles, costs.job_count, costs.fill_cycles, costs.drain_cycles, costs.buffer_partition)
    )
    latency = _EXPOSED_LATENCY_FRACTION * (fill + drain)
    candidates = np.flatnonzero(score - latency < score.min())
    indices: dict[object, int] = {None: int(score.argmin())}
    for index in candidates[(score - latency / 2)[candidates].argsort(kind="stable")].tolist():
        h, w = heights[index // len(widths)], widths[index % len(widths)]
        # Blocks of one class overlap other kernels alike.
        block_class = min(kernel.ofm.shape.h // h, 3), w < kernel.ofm.shape.w, partition[index]
        if len(indices) <= _MAX_BLOCK_OPTIONS:
            indices.setdefault(block_class, index)
    options = list(dict.fromkeys(indices.values()))
    blocks = (Shape(heights[i // len(widths)], widths[i % len(widths)], depths[depth_index]) for i in options)
    job_cycles = (cycles - latency - KERNEL_OVERHEAD) / job_count
    return BlockOptions(
        [kernel._replace(block=block) for block in blocks],
        list(map(PipelineTiming, *(values[options].tolist() for values in (job_cycles, fill, drain)), strict=True)),
        (score - latency)[options],
    )


def _score_blocks(system: System, kernel: KernelShape, stripes: Sequence[AxisTiling], exhaustive: bool) -> _BlockScores:
    architecture = system.architecture
    heights, widths, depths = sizes = architecture.enumerate_block_sizes(
        kernel, [tiling.extent for tiling in stripes], exhaustive
    )
    rows = [
        tiling._replace(block=h) for tiling, block_heights in zip(stripes, heights, strict=True) for h in block_heights
    ]
    columns = [AxisTiling(w, kernel.ofm.shape.w, kernel.ifm.shape.w, kernel.pad_before[1]) for w in widths]
    costs = architecture.estimate_block_costs(system, kernel, BlockCandidates(tuple(rows), tuple(columns), depths))
    steady_cycles = functools.reduce(np.maximum, costs.port_cycles.values(), costs.compute_cycles)
    cycles = np.where(
        costs.fits,
        steady_cycles + _EXPOSED_LATENCY_FRACTION * (costs.fill_cycles + costs.drain_cycles) + KERNEL_OVERHEAD,
        np.inf,
    )
    port = np.broadcast_to(costs.port_cycles.get(system.constants.name, 0.0), cycles.shape)
    worst_cycles = functools.reduce(np.maximum, costs.estimate_worst_port_cycles().values(), costs.compute_cycles)
    risk = RISK_WEIGHT * (worst_cycles - steady_cycles + _WORST_BLOCK_OVERHEAD * costs.block_count)
    score = cycles + risk + PORT_CYCLE_WEIGHT * port + _TRAFFIC_WEIGHT * sum(costs.port_cycles.values())
    return _BlockScores(sizes, costs, cycles, port, risk, score)


def estimate_layer_cycles(system: System, layer: Layer, placements: OperandPlacements | None = None) -> float:
    """Estimate the cycles and risk of `layer` as one kernel with weights in SRAM, to rank rewrites and layouts."""
    sram = Placement(system.sram_region)
    constants = ((sram.region, layer.weights.values.size),) if layer.weights else ()
    rows = range(layer.ofm.shape[0])
    kernel = build_kernel_shape(
        system.architecture,
        layer,
        placements or OperandPlacements(sram, sram, sram),
        rows,
        layer.ofm.shape[2],
        constants,
    )
    best = search_block_configs(system, kernel, (get_row_tiling(layer, rows),))
    return float((best.cycles + best.risk_cycles).min())


def relocate_constants(placements: OperandPlacements, region: int) -> OperandPlacements:
    """Return `placements` with the constant operands moved to `region`."""
    return OperandPlacements(
        *(Placement(region) if placement.region == Region.CONSTANTS else placement for placement in placements)
    )
