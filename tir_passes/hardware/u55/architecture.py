"""Ethos-U55 and U65 behind the `Architecture` interface."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tir_passes.hardware.accelerator import BRICK_DEPTH, ELEMENTWISE, WEIGHTED, Op, WeightFormat
from tir_passes.hardware.architecture import Architecture, DefaultSystem, DriverConfig, Limits, LutMemory, Throughput
from tir_passes.hardware.kernel_shape import KernelShape, MacMode
from tir_passes.hardware.memory import MemoryMap
from tir_passes.hardware.timing import (
    BlockCandidates,
    BlockCosts,
    BlockSizes,
    TiledKernel,
    count_sub_kernel_taps,
    enumerate_block_extents,
)
from tir_passes.hardware.u55 import timing
from tir_passes.hardware.u55.config import BANK_BYTES, CONFIGS, LUT_BANKS, MAX_BLOCK, MAX_BLOCK_DEPENDENCY, U55Config
from tir_passes.hardware.u55.shram import compute_shram_layout, is_repartitioned
from tir_passes.support.integer_math import ceil_div, round_up

_OPERATIONS = WEIGHTED.union(
    (Op.MAX_POOL, Op.AVERAGE_POOL, Op.REDUCE_SUM),
    (Op.MUL, Op.ADD, Op.SUB, Op.MIN, Op.MAX, Op.LRELU, Op.ABS, Op.CLZ, Op.SHR, Op.SHL),
)
_IFM_GROUP_DEPTH = 8  # IFM channels that the MAC array multiplies in one cycle.


@dataclass(frozen=True, eq=False)
class U55Architecture(Architecture):
    family = "u55"

    config: U55Config

    def get_padded_extents(self, height: int, width: int) -> tuple[int, int]:
        return round_up(height, self.config.micro_block.h), round_up(width, self.config.micro_block.w)

    def select_mac_mode(
        self, op: Op, taps: tuple[int, int], ifm_depth: int, element_bytes: int, multiplier_bits: int
    ) -> MacMode:
        is_part_kernel_first = op == Op.CONV and _is_part_kernel_faster(taps, ifm_depth, element_bytes)
        return MacMode(is_part_kernel_first, op in (*WEIGHTED, Op.REDUCE_SUM) and element_bytes == 2)

    def enumerate_block_sizes(self, kernel: KernelShape, stripe_heights: Sequence[int], exhaustive: bool) -> BlockSizes:
        micro_block = self.config.micro_block
        unit_h, unit_w = (max(unit, 2 if kernel.upscale else 1) for unit in micro_block[:2])
        full_depth = min(round_up(kernel.ofm.shape.c, micro_block.c * self.config.core_count), MAX_BLOCK.c)
        # A block that does not span the OFM's depth is a multiple of BRICK_DEPTH.
        partial_depths = range(BRICK_DEPTH, full_depth if exhaustive else min(full_depth, 65), BRICK_DEPTH)
        return BlockSizes(
            [enumerate_block_extents(height, unit_h, MAX_BLOCK.h, exhaustive) for height in stripe_heights],
            enumerate_block_extents(kernel.ofm.shape.w, unit_w, MAX_BLOCK.w, exhaustive),
            (*partial_depths, full_depth),
        )

    def estimate_block_costs(self, memories: MemoryMap, kernel: KernelShape, candidates: BlockCandidates) -> BlockCosts:
        return timing.estimate_block_costs(self.config, TiledKernel(memories, kernel, candidates))

    def can_overlap(self, previous: KernelShape, kernel: KernelShape) -> bool:
        first, second = _get_bank_boundaries(self.config, previous), _get_bank_boundaries(self.config, kernel)
        return (previous.op in ELEMENTWISE) == (kernel.op in ELEMENTWISE) and not is_repartitioned(first, second)


@functools.lru_cache(maxsize=8192)
def _get_bank_boundaries(config: U55Config, kernel: KernelShape) -> tuple[int, int]:
    return compute_shram_layout(config, kernel)[:2]


def _is_part_kernel_faster(taps: tuple[int, int], depth: int, element_bytes: int) -> bool:
    """Return whether part-kernel-first traversal takes fewer steps than depth-first traversal."""
    groups = ceil_div(depth, 16) * ceil_div(min(depth, 16), _IFM_GROUP_DEPTH)
    sub_kernels = count_sub_kernel_taps(taps).elements()
    part_kernel_steps = groups * sum(ceil_div(tap_count, 4 // element_bytes) for tap_count in sub_kernels)
    return bool(depth <= _IFM_GROUP_DEPTH or part_kernel_steps < math.prod(taps) * ceil_div(depth, 32 // element_bytes))


def _build_architecture(config: U55Config) -> U55Architecture:
    is_u65, micro_block = config.is_u65, config.micro_block
    macs_per_cycle = math.prod(micro_block) * _IFM_GROUP_DEPTH * config.core_count
    return U55Architecture(
        config.name,
        Limits(
            operations=_OPERATIONS,
            kernel_queue_depth=2,
            dma_queue_depth=2 if is_u65 else 1,
            max_block_dependency=MAX_BLOCK_DEPENDENCY,
            can_write_axi1=is_u65,
            can_upscale_windows=True,
            max_chain_length=1,
            weight_formats=(WeightFormat.STANDARD,),
            has_negative_strides=True,
            multiplier_bits=32,
            wide_multiplier_bits=32,
            saturates_int32=True,
            can_round_down=False,
            scalar_bits=16,
            has_int16_zero_points=True,
            has_activation_tables=True,
        ),
        LutMemory((config.bank_count - LUT_BANKS) * BANK_BYTES, LUT_BANKS * BANK_BYTES, config.has_reserved_lut_banks),
        DefaultSystem("Ethos_U65_Client_Server", "Dedicated_Sram", "Dedicated_Sram_384KB")
        if is_u65
        else DefaultSystem("Ethos_U55_High_End_Embedded", "Shared_Sram", "Shared_Sram"),
        DriverConfig("ETHOSU65", None) if is_u65 else DriverConfig("ETHOSU55", 0),
        Throughput(macs_per_cycle, micro_block.h * micro_block.w, micro_block.c, config.output_rates),
        port_bytes=16 if is_u65 else 8,
        config=config,
    )


ARCHITECTURES = tuple(map(_build_architecture, CONFIGS.values()))
