"""The parts of a kernel's cost that all NPUs share: its tiling into blocks, and their memory traffic.

A kernel takes the maximum of its MAC array, output stage and memory port cycles. All candidate blocks are evaluated at
once, in arrays indexed by (rows, columns, depths).
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tir_passes.hardware.accelerator import BRICK_DEPTH, REDUCES_DEPTH, SUB_KERNEL_SIZE, Shape
from tir_passes.hardware.kernel_shape import FeatureMapAccess, KernelShape
from tir_passes.hardware.memory import Memory, MemoryMap, estimate_port_cycles
from tir_passes.support.integer_math import ceil_div, round_up

type Array = NDArray[Any]

# The only constants not taken from Arm's model. Published cycle counts allow 0 to 256 for KERNEL_OVERHEAD.
KERNEL_OVERHEAD = 64  # Cycles per kernel that pipelining cannot hide.
DMA_OVERHEAD = 16  # Cycles per transfer, in addition to the memory latencies.


class KernelCost(NamedTuple):
    cycles: float  # in the steady state
    port_cycles: Mapping[str, float]  # busy cycles of each memory
    bottleneck: str  # mac, output, or the name of a memory
    block_cycles: float  # mean cycles of one job
    fill_cycles: float  # from the start to the first input block's arrival
    constant_latency: float
    drain_cycles: float  # from the end of the steady state to the last byte written


class AxisTiling(NamedTuple):
    """The tiling of one output axis into blocks."""

    block: int
    extent: int
    ifm_extent: int
    pad_before: int = 0


class BlockCosts(NamedTuple):
    """Arrays that broadcast to (rows, columns, depths)."""

    fits: Array
    compute_cycles: Array
    output_cycles: Array
    port_cycles: dict[str, Array]
    job_count: Array
    block_count: Array
    # Returns `port_cycles` if every burst that an access touches costs in full, and strided pixels cost double.
    estimate_worst_port_cycles: Callable[[], dict[str, Array]]
    fill_cycles: Array
    drain_cycles: Array
    latency_bound_cycles: dict[str, Array]  # By memory: its slowest read channel. `compute_cycles` includes it.
    buffer_partition: Array | int = 0  # Kernels that divide the internal memory differently may be unable to overlap.


class _AxisCandidates(NamedTuple):
    """The candidate tilings of one axis. The three leading array axes index the distinct block sizes."""

    block: Array
    extent: Array
    ifm_extent: Array
    size: Array  # The size of the full blocks, then of the last block.
    block_counts: Array  # The number of blocks of each size.
    fetch_extents: Array  # IFM extents, starting with that of the first block.
    fetch_counts: Array


class BlockSizes(NamedTuple):
    """The candidate block extents of a kernel."""

    heights: Sequence[Sequence[int]]  # For each stripe height.
    widths: Sequence[int]
    depths: tuple[int, ...]


class BlockCandidates(NamedTuple):
    """The blocks to evaluate: every combination of a row tiling, a column tiling and a depth."""

    rows: tuple[AxisTiling, ...]
    columns: tuple[AxisTiling, ...]
    depths: tuple[int, ...]


class BlockCycles(NamedTuple):
    """The compute cycles of one OFM block of each size."""

    steady: Any
    tail: Any  # From the end of the steady state to the end of the output stage.
    output: Any  # Of the output stage alone.


class _Traffic(NamedTuple):
    """The accesses to one feature map, by block size."""

    access: FeatureMapAccess
    widths: Any
    depths: Any
    chunk_depth: Any
    row_count: Any
    block_counts: Any
    cycles: Any


class TiledKernel:
    """A kernel tiled by all candidate blocks. Accumulates the memory traffic of its operands.

    A read with a finite `window_bytes` has at most that many bytes in flight, so the memory's latency may limit it.
    """

    def __init__(self, memories: MemoryMap, kernel: KernelShape, candidates: BlockCandidates) -> None:
        scale, depth = 2 if kernel.upscale else 1, kernel.ofm.shape.c
        self.memories = memories
        self._axes = rows, columns, depths = (
            _build_axis_candidates(0, candidates.rows, kernel.window[0], kernel.stride[0], scale),
            _build_axis_candidates(1, candidates.columns, kernel.window[1], kernel.stride[1], scale),
            _build_axis_candidates(2, tuple(AxisTiling(c, depth, depth) for c in candidates.depths), 1, 1, 1),
        )
        # The kernel with arrays for its block, heights and widths.
        self.kernel = kernel._replace(
            block=_make_array_shape(rows.block, columns.block, depths.block),
            ifm=kernel.ifm._replace(shape=_make_array_shape(rows.ifm_extent, columns.ifm_extent, kernel.ifm.shape.c)),
            ofm=kernel.ofm._replace(shape=_make_array_shape(rows.extent, columns.extent, depth)),
        )
        self.block_sizes = _make_array_shape(rows.size, columns.size, depths.size)  # Full blocks, then edge blocks.
        self.spatial_block_count = _sum_over_block_sizes(rows.block_counts) * _sum_over_block_sizes(
            columns.block_counts
        )
        self.depth_block_count = _sum_over_block_sizes(depths.block_counts)
        self._ports: dict[str, Any] = defaultdict(float)
        self._latency_bound_cycles: dict[str, Any] = {}
        self._fill_cycles: Any = 0.0
        self._traffic: list[_Traffic] = []
        self._read_latency = 0
        self._ifm_block_count: Any = 1

    def sum_over_blocks(self, values: Any) -> Any:
        """Return the total, over all blocks of the kernel, of a value per block size."""
        rows, columns, depths = self._axes
        return _sum_over_block_sizes(rows.block_counts * columns.block_counts * depths.block_counts * values)

    def read_ifm(self, ifm_block_depth: Any, reuse_count: Any = 1, window_bytes: float = math.inf) -> None:
        """Add the IFM's traffic, with halos. One fetch serves `reuse_count` OFM blocks."""
        (rows, columns, depths), ifm = self._axes, self.kernel.ifm
        reduces_depth = self.kernel.op in REDUCES_DEPTH
        self._ifm_block_count = ceil_div(ifm.shape.c, ifm_block_depth) if reduces_depth else 1
        extents = (
            (rows.fetch_extents, rows.fetch_counts),
            (columns.fetch_extents, columns.fetch_counts),
            (ifm.shape.c if reduces_depth else depths.size, depths.block_counts),
        )
        row_cycles = self._add_traffic(ifm, extents, ifm_block_depth, 1 / reuse_count, window_bytes)
        self._add_fill(ifm, rows.fetch_extents[0, 0, 0] * row_cycles[0, 0, 0] / self._ifm_block_count)

    def read_operand(self, operand: FeatureMapAccess, chunk_depth: Any, window_bytes: float = math.inf) -> None:
        """Add the traffic of an elementwise operand, which may be broadcast."""
        extents = [
            (np.minimum(axis.size, extent), axis.block_counts)
            for axis, extent in zip(self._axes, operand.shape, strict=True)
        ]
        row_cycles = self._add_traffic(operand, extents, chunk_depth, window_bytes=window_bytes)
        self._add_fill(operand, extents[0][0][0, 0, 0] * row_cycles[0, 0, 0])

    def read_per_block(self, region: int, byte_count: int, window_bytes: float = math.inf) -> None:
        """Add the traffic of weights or scales, which every spatial block reads again."""
        memory = self.memories.get_memory(region)
        self._add_port_cycles(memory, estimate_port_cycles(memory, self.spatial_block_count, byte_count), window_bytes)

    def write_ofm(self, chunk_depth: Any) -> Any:
        """Add the OFM's traffic, and return the cycles that writing its last block takes."""
        axes = [self._axes[axis] for axis in self.kernel.ofm_order]
        row_cycles = self._add_traffic(self.kernel.ofm, [(axis.size, axis.block_counts) for axis in axes], chunk_depth)
        return axes[0].size[-1, -1, -1] * row_cycles[-1, -1, -1]

    def get_costs(self, fits: Any, cycles: BlockCycles, last_write_cycles: Any) -> BlockCosts:
        write_latency = self.memories.get_memory(self.kernel.ofm.region).write_latency
        return BlockCosts(
            np.asarray(fits),
            functools.reduce(np.maximum, self._latency_bound_cycles.values(), self.sum_over_blocks(cycles.steady)),
            self.sum_over_blocks(cycles.output),
            self._ports,
            self.spatial_block_count * self.depth_block_count * self._ifm_block_count,
            self.spatial_block_count * self.depth_block_count,
            self._estimate_worst_port_cycles,
            self._read_latency + self._fill_cycles,
            cycles.tail[-1, -1, -1] + last_write_cycles + write_latency,
            self._latency_bound_cycles,
        )

    def _estimate_worst_port_cycles(self) -> dict[str, Array]:
        kernel, ports = self.kernel, dict(self._ports)
        block_step = np.where(kernel.block.w < kernel.ofm.shape.w, kernel.block.w, 0)
        for traffic in self._traffic:
            is_ifm, memory = traffic.access is kernel.ifm, self.memories.get_memory(traffic.access.region)
            step = (
                np.gcd(block_step * kernel.stride[1], kernel.pad_before[1] * (block_step > 0)) if is_ifm else block_step
            )
            row_cycles = _estimate_worst_row_cycles(memory, traffic, step)
            cycles = traffic.row_count * _sum_over_block_sizes(row_cycles * traffic.block_counts)
            ports[memory.name] = ports[memory.name] + np.maximum(cycles - traffic.cycles, 0)
        return ports

    def _add_fill(self, access: FeatureMapAccess, cycles: Any) -> None:
        self._fill_cycles = self._fill_cycles + cycles
        self._read_latency = max(self._read_latency, self.memories.get_memory(access.region).read_latency)

    def _add_traffic(
        self,
        access: FeatureMapAccess,
        extents: Sequence[Any],
        chunk: Any,
        repeat_count: Any = 1,
        window_bytes: float = math.inf,
    ) -> Any:
        """Add the traffic of (extent, block count) pairs for each axis, and return the cycles per block row."""
        (heights, row_blocks), (widths, column_blocks), (depths, depth_blocks) = extents
        memory = self.memories.get_memory(access.region)
        row_cycles = _estimate_row_cycles(memory, access, widths, depths, chunk)
        row_count = _sum_over_block_sizes(heights * row_blocks)
        cycles = row_count * repeat_count * _sum_over_block_sizes(row_cycles * (column_blocks * depth_blocks))
        self._add_port_cycles(memory, cycles, window_bytes)
        row_counts = row_count * repeat_count, column_blocks * depth_blocks
        self._traffic.append(_Traffic(access, widths, depths, chunk, *row_counts, cycles))
        return row_cycles

    def _add_port_cycles(self, memory: Memory, cycles: Any, window_bytes: float) -> None:
        self._ports[memory.name] = self._ports[memory.name] + cycles
        if (slowdown := get_latency_slowdown(memory, window_bytes)) > 1:
            slowest = self._latency_bound_cycles.get(memory.name, 0.0)
            self._latency_bound_cycles[memory.name] = np.maximum(slowest, slowdown * cycles)


def get_latency_slowdown(memory: Memory, window_bytes: float) -> float:
    """Return the factor by which reads from `memory` are slower with at most `window_bytes` in flight."""
    return max(1.0, memory.bytes_per_cycle * memory.read_latency / window_bytes)


def get_single_candidate(kernel: KernelShape) -> BlockCandidates:
    """Return the block of `kernel` as the only candidate."""
    rows, columns = (
        AxisTiling(kernel.block[i], kernel.ofm.shape[i], kernel.ifm.shape[i], kernel.pad_before[i]) for i in (0, 1)
    )
    return BlockCandidates((rows,), (columns,), (kernel.block.c,))


def to_kernel_cost(memories: MemoryMap, kernel: KernelShape, costs: BlockCosts) -> KernelCost:
    """Convert the costs of a single candidate."""
    compute, output, jobs, fill, drain = (
        array.item()
        for array in (costs.compute_cycles, costs.output_cycles, costs.job_count, costs.fill_cycles, costs.drain_cycles)
    )
    ports = {name: cycles.item() for name, cycles in costs.port_cycles.items()}
    latency_bound = {name: compute for name, cycles in costs.latency_bound_cycles.items() if cycles.item() >= compute}
    cycles_by_unit = latency_bound or {"output" if compute <= 1.01 * output else "mac": compute}
    cycles_by_unit |= {name: max(cycles, cycles_by_unit.get(name, 0.0)) for name, cycles in ports.items()}
    bottleneck = max(cycles_by_unit, key=cycles_by_unit.__getitem__)
    latency = max((memories.get_memory(region).read_latency for region, _ in kernel.constants), default=0)
    cycles = cycles_by_unit[bottleneck]
    return KernelCost(cycles, ports, bottleneck, cycles / jobs, fill, latency, drain)


def count_sub_kernel_taps(taps: Sequence[int]) -> Counter[int]:
    """Return how many sub-kernels of a window of (height, width) `taps` have each number of taps."""
    return Counter(
        min(SUB_KERNEL_SIZE, taps[0] - y) * min(SUB_KERNEL_SIZE, taps[1] - x)
        for y in range(0, taps[0], SUB_KERNEL_SIZE)
        for x in range(0, taps[1], SUB_KERNEL_SIZE)
    )


def enumerate_block_extents(extent: int, unit: int, limit: int, exhaustive: bool) -> list[int]:
    """Return candidate block heights or widths: multiples of `unit` that split `extent` evenly, and common sizes."""
    equal_splits = [ceil_div(extent, block_count) for block_count in range(1, 9 if exhaustive else 3)]
    common_sizes = (*range(1, 9), 10, 12, 14, 16, 20, 24, 32, 48, 64) if exhaustive else (1, 2, 4, 8, 16, 32)
    return sorted({min(round_up(min(size, extent), unit), limit) for size in (*equal_splits, *common_sizes)})


def _make_array_shape(h: Any, w: Any, c: Any) -> Any:
    return Shape(h, w, c)


def _sum_over_block_sizes(values: Array) -> Any:
    return np.add.reduce(values, axis=(0, 1, 2))


@functools.lru_cache(maxsize=4096)
def _build_axis_candidates(
    axis: int, tilings: tuple[AxisTiling, ...], window: int, stride: int, scale: int
) -> _AxisCandidates:
    fetches = [_count_fetch_extents(tiling, window, stride, scale) for tiling in tilings]
    distinct_count = max(map(len, fetches))
    fetched = np.array([pairs + [(1, 0)] * (distinct_count - len(pairs)) for pairs in fetches], float).T
    block, extent, ifm_extent, _ = np.array(tilings).T
    before_last = (extent - 1) // block
    size, count = [np.minimum(block, extent), extent - before_last * block], [before_last, np.ones_like(block)]
    if (size[0] == size[1]).all():
        size, count = size[:1], [before_last + 1]
    axis_shape = [1, 1, 1]
    axis_shape[axis] = -1

    def group_by_size(values: Any) -> Array:
        return np.array(values, float).reshape([len(values) if i == axis else 1 for i in range(3)] + axis_shape)

    per_tiling = (values.reshape(axis_shape) for values in (block, extent, ifm_extent))
    return _AxisCandidates(
        *per_tiling, group_by_size(size), group_by_size(count), group_by_size(fetched[0]), group_by_size(fetched[1])
    )  # type: ignore[call-arg]


@functools.lru_cache(maxsize=65536)
def _count_fetch_extents(tiling: AxisTiling, window: int, stride: int, scale: int) -> list[tuple[int, int]]:
    """Return (IFM extent, block count) pairs for the blocks along one axis."""
    if window == stride == scale == 1 and not tiling.pad_before and tiling.ifm_extent >= tiling.extent:
        full_count, remainder = divmod(tiling.extent, tiling.block)
        return [pair for pair in ((tiling.block, full_count), (remainder, 1)) if all(pair)]
    blocks: Counter[int] = Counter()
    for start in range(0, tiling.extent, tiling.block):
        size, fetched = min(tiling.block, tiling.extent - start), 0
        for tap in range(0, window, SUB_KERNEL_SIZE):  # A larger window is fetched per sub-kernel.
            low = start * stride + tap - tiling.pad_before
            high = low + (size - 1) * stride + min(SUB_KERNEL_SIZE, window - tap)
            fetched += max(0, min(ceil_div(high, scale), tiling.ifm_extent) - max(low // scale, 0))
        blocks[fetched] += 1
    return list(blocks.items())


def _estimate_row_cycles(memory: Memory, access: FeatureMapAccess, width: Any, depth: Any, chunk: Any) -> Any:
    """Return the port cycles of one block row, transferred `chunk` channels at a time."""
    pixel_bytes = depth * access.element_bytes
    if access.is_nhcwb16:
        return estimate_port_cycles(memory, np.ceil(depth / BRICK_DEPTH), width * (BRICK_DEPTH * access.element_bytes))
    chunk_count = np.ceil(depth / chunk)
    strided_cycles = estimate_port_cycles(memory, width * chunk_count, np.ceil(pixel_bytes / chunk_count))
    return np.where(
        (depth <= chunk) & (access.stride_x == pixel_bytes),
        estimate_port_cycles(memory, 1, width * access.stride_x),
        strided_cycles,
    )


def _estimate_worst_row_cycles(memory: Memory, traffic: _Traffic, column_step: Array) -> Any:
    """Return the port cycles of a block row that starts at a multiple of `column_step` pixels of an aligned buffer."""
    access, burst, stride_x = traffic.access, memory.burst_bytes, traffic.access.stride_x
    row_alignment = np.gcd(burst, np.asarray(access.shape.w * stride_x, int))
    alignment = np.gcd(row_alignment, column_step * stride_x)
    if access.is_nhcwb16:
        # On average, a run of whole alignment units touches this many bytes of bursts.
        run_bytes = traffic.widths * stride_x + (burst - alignment)
        return np.ceil(traffic.depths / BRICK_DEPTH) * run_bytes / memory.bytes_per_cycle
    pixel_bytes, chunk_count = traffic.depths * access.element_bytes, np.ceil(traffic.depths / traffic.chunk_depth)
    chunk_bytes = np.ceil(pixel_bytes / chunk_count).astype(int)
    chunk_alignment = np.gcd(math.gcd(burst, stride_x), chunk_bytes * (chunk_bytes < stride_x))
    byte_count = np.where(
        (chunk_count == 1) & (stride_x == pixel_bytes),
        round_up(traffic.widths * stride_x, alignment) + burst - alignment,
        traffic.widths * chunk_count * (round_up(chunk_bytes, chunk_alignment) + burst - chunk_alignment),
    )
    is_strided = (access.shape.w > 1) & (stride_x != access.shape.c * access.element_bytes)
    return byte_count * (1 + is_strided) / memory.bytes_per_cycle
