"""Ethos-U85 behind the `Architecture` interface."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tir_passes.hardware.accelerator import BRICK_DEPTH, WEIGHTED, Op, OutputRates, Upscale, WeightFormat
from tir_passes.hardware.architecture import Architecture, DefaultSystem, DriverConfig, Limits, LutMemory, Throughput
from tir_passes.hardware.kernel_shape import KernelShape, MacMode
from tir_passes.hardware.memory import Memory, MemoryMap
from tir_passes.hardware.timing import BlockCandidates, BlockCosts, BlockSizes, TiledKernel, enumerate_block_extents
from tir_passes.hardware.u85 import timing
from tir_passes.hardware.u85.blocks import get_max_resize_width, get_valid_micro_blocks, is_resize
from tir_passes.hardware.u85.config import (
    CONFIGS,
    LUT_MEMORY_BYTES,
    MAX_BLOCK,
    MAX_BLOCK_DEPENDENCY,
    MAX_CHAIN_LENGTH,
    MULTIPLIER_BITS,
    WIDE_MULTIPLIER_BITS,
    U85Config,
)
from tir_passes.support.integer_math import round_up

# Deeper blocks than these leave too few accumulators for pixels, unless the OFM has hardly any.
_COMMON_BLOCK_DEPTHS = (16, 32, 64, 128)
_ALL_BLOCK_DEPTHS = (16, 32, 48, 64, 80, 96, 128, 192, 256, 512)
_TAP_GROUP = 5  # Part-kernel-first traversal takes taps in groups of this many,
_MIN_TAP_GROUP = 2  # and a partial group takes as long as this many.


@dataclass(frozen=True, eq=False)
class U85Architecture(Architecture):
    family = "u85"

    config: U85Config

    def get_padded_extents(self, height: int, width: int) -> tuple[int, int]:
        extents = ((round_up(height, unit.h), round_up(width, unit.w)) for unit in self.config.micro_blocks)
        return min(extents, key=math.prod)

    def select_mac_mode(
        self, op: Op, taps: tuple[int, int], ifm_depth: int, element_bytes: int, multiplier_bits: int
    ) -> MacMode:
        is_wide = op in (*WEIGHTED, Op.MATMUL) and element_bytes == 2 and multiplier_bits <= WIDE_MULTIPLIER_BITS
        return MacMode(op == Op.CONV and _is_part_kernel_faster(math.prod(taps), ifm_depth, element_bytes), is_wide)

    def enumerate_block_sizes(self, kernel: KernelShape, stripe_heights: Sequence[int], exhaustive: bool) -> BlockSizes:
        if kernel.op == Op.GATHER:  # A transfer has no blocks.
            return BlockSizes([[1]] * len(stripe_heights), [kernel.ofm.shape.w], (kernel.ofm.shape.c,))
        micro_blocks, (_, width, depth) = get_valid_micro_blocks(self.config, kernel), kernel.ofm.shape

        def enumerate_extents(axis: int, extent: int, limit: int) -> list[int]:
            units = {micro_block[axis] for micro_block in micro_blocks}
            extents = (
                enumerate_block_extents(extent, unit, max(limit - limit % unit, 1), exhaustive) for unit in units
            )
            return sorted(set().union(*extents))

        if is_resize(kernel):
            widths = enumerate_extents(1, width, get_max_resize_width(self.config, kernel))
            return BlockSizes([[1]] * len(stripe_heights), widths, (BRICK_DEPTH,))
        # Only a convolution's block may end within a brick, and only if it spans the OFM's depth.
        min_unit = 1 if kernel.op == Op.CONV else BRICK_DEPTH
        full_depths = {min(round_up(depth, max(unit.c, min_unit)), MAX_BLOCK.c) for unit in micro_blocks}
        partial_depths = [c for c in (_ALL_BLOCK_DEPTHS if exhaustive else _COMMON_BLOCK_DEPTHS) if c < depth]
        return BlockSizes(
            [enumerate_extents(0, height, MAX_BLOCK.h) for height in stripe_heights],
            enumerate_extents(1, width, MAX_BLOCK.w),
            tuple(sorted({*partial_depths, *full_depths})),
        )

    def estimate_block_costs(self, memories: MemoryMap, kernel: KernelShape, candidates: BlockCandidates) -> BlockCosts:
        if kernel.op == Op.GATHER:
            return timing.estimate_gather_costs(self.config, memories, kernel)
        if kernel.upscale:
            kernel = kernel._replace(op=Op.RESIZE, upscale=Upscale.NONE, resize_scale=(2, 1))
        return timing.estimate_block_costs(self.config, TiledKernel(memories, kernel, candidates))

    def estimate_dma_cycles(self, source: Memory, byte_count: float) -> float:
        return super().estimate_dma_cycles(source, byte_count * timing.get_dma_slowdown(self.config, source))

    def can_overlap(self, previous: KernelShape, kernel: KernelShape) -> bool:
        return Op.GATHER not in (previous.op, kernel.op)  # Its buffers are not partitioned, but a transfer needs waits.


def _is_part_kernel_faster(tap_count: int, depth: int, element_bytes: int) -> bool:
    """Return whether part-kernel-first traversal pads the taps and the IFM's depth less than depth-first traversal."""
    if element_bytes == 2 and tap_count > 1:
        return True  # A 64-channel IFM block of a large window would not fit the IFM buffer.
    full_groups, remainder = divmod(tap_count, _TAP_GROUP)
    padded_taps = full_groups * _TAP_GROUP + max(remainder, _MIN_TAP_GROUP if remainder else 0)
    return bool(padded_taps * round_up(depth, 16) <= tap_count * round_up(depth, 64))


def _build_architecture(config: U85Config) -> U85Architecture:
    rates, micro_block = config.output_cycles, config.micro_blocks[0]
    output_rates = OutputRates(rates.to_32bit, rates.all_32bit, rates.to_32bit, *[rates.to_8bit] * 6)
    return U85Architecture(
        config.name,
        Limits(
            operations=frozenset(Op),
            kernel_queue_depth=2,
            dma_queue_depth=4,
            max_block_dependency=MAX_BLOCK_DEPENDENCY,
            can_write_axi1=True,
            can_upscale_windows=False,
            max_chain_length=MAX_CHAIN_LENGTH,
            weight_formats=(
                WeightFormat.STANDARD,
                WeightFormat.SPARSE,
                WeightFormat.FAST,
                WeightFormat.FAST | WeightFormat.SPARSE,
            ),
            has_negative_strides=False,
            multiplier_bits=MULTIPLIER_BITS,
            wide_multiplier_bits=WIDE_MULTIPLIER_BITS,
            saturates_int32=False,
            can_round_down=True,
            scalar_bits=32,
            has_int16_zero_points=False,
            has_activation_tables=False,
            can_transpose=True,
        ),
        LutMemory(0, LUT_MEMORY_BYTES, is_persistent=True),
        DefaultSystem("Ethos_U85_SYS_DRAM_Mid", "Shared_Sram", "Dedicated_Sram_384KB"),
        DriverConfig("ETHOSU85", 0),
        Throughput(config.mac_count, micro_block.h * micro_block.w, micro_block.c, output_rates),
        port_bytes=16,
        config=config,
    )


ARCHITECTURES = tuple(map(_build_architecture, CONFIGS.values()))
