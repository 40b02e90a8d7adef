"""The Ethos-U55 and U65 cost model. Per-block costs follow Arm's performance model in Vela."""

import math
from typing import Any

import numpy as np

from tir_passes.hardware.accelerator import (
    BRICK_DEPTH,
    ELEMENTWISE,
    REDUCES_DEPTH,
    SUB_KERNEL_SIZE,
    UNARY,
    WEIGHTED,
    Op,
)
from tir_passes.hardware.kernel_shape import FeatureMapAccess, KernelShape
from tir_passes.hardware.memory import Memory, MemoryMap
from tir_passes.hardware.timing import BlockCosts, BlockCycles, TiledKernel, count_sub_kernel_taps
from tir_passes.hardware.u55.config import U55Config
from tir_passes.hardware.u55.shram import compute_shram_layout, get_ifm_block
from tir_passes.support.integer_math import ceil_div, round_up


def estimate_block_costs(config: U55Config, tiled: TiledKernel) -> BlockCosts:
    kernel = tiled.kernel
    ifm_block = get_ifm_block(config, kernel)
    # An input block that fits the two input buffers is fetched once for all the output's depth blocks.
    is_reused = (
        kernel.op in REDUCES_DEPTH and kernel.ifm.shape.c <= 2 * ifm_block.c and max(kernel.window) <= SUB_KERNEL_SIZE
    )
    tiled.read_ifm(ifm_block.c, tiled.depth_block_count if is_reused else 1)
    if kernel.ifm2:
        tiled.read_operand(kernel.ifm2, ifm_block.c)
    last_write_cycles = tiled.write_ofm(min(BRICK_DEPTH * config.core_count, 64 // kernel.ofm.element_bytes))
    for region, byte_count in kernel.constants:
        tiled.read_per_block(region, byte_count)
    cycles = _estimate_block_cycles(config, tiled.memories, kernel, ifm_block, tiled.block_sizes)
    # Vela's API reserves the banks of a second input for a unary operation too.
    layout = compute_shram_layout(config, kernel._replace(ifm2=kernel.ifm) if kernel.op in UNARY else kernel)
    partition = layout.ifm_end * config.bank_count + layout.accumulator_start
    return tiled.get_costs(layout.fits, cycles, last_write_cycles)._replace(buffer_partition=partition)


def _get_output_rate(config: U55Config, kernel: KernelShape) -> float:
    """Return the output stage's cycles per element."""
    rates = config.output_rates
    if kernel.op not in ELEMENTWISE:
        rate = (
            rates.mul if kernel.has_wide_accumulator else rates.max_pool if kernel.op == Op.MAX_POOL else rates.default
        )
    elif kernel.ifm.element_bytes == 4:
        rate = rates.unary32 if kernel.op in UNARY else rates.binary32
    elif kernel.op == Op.MUL:
        rate = rates.mul_to_32 if kernel.ofm.element_bytes == 4 else rates.mul
    elif kernel.op in (Op.ADD, Op.SUB):
        rate = rates.rescaled_add if kernel.rescales_operand else rates.add
    else:
        rate = rates.default
    return max(rate, rates.lut if kernel.uses_lut else 0.0)


def _estimate_block_cycles(
    config: U55Config, memories: MemoryMap, kernel: KernelShape, ifm_block_shape: Any, ofm_block: Any
) -> BlockCycles:
    source, target = memories.get_memory(kernel.ifm.region), memories.get_memory(kernel.ofm.region)
    latency = source.read_latency + target.write_latency
    if kernel.op in ELEMENTWISE:
        output = (
            _get_output_rate(config, kernel) * ofm_block.h * ofm_block.w * round_up(ofm_block.c, config.micro_block.c)
        )
        # Four blocks are in flight, so memory latency limits small ones.
        return BlockCycles(np.maximum(output, (latency + output) / 4), np.zeros((1, 1, 1)), output)
    ofm_block = ofm_block._replace(
        h=np.where(kernel.ofm.shape.h == 1, ofm_block.h, round_up(ofm_block.h, config.micro_block.h))
    )
    elements = ofm_block.h * ofm_block.w * ofm_block.c
    output = stage_cycles = np.ceil(_get_output_rate(config, kernel) * elements)
    if kernel.constants:  # Each channel reads 10 bytes of scale and bias.
        stage_cycles = np.maximum(
            stage_cycles, ofm_block.c * (10 * memories.get_memory(kernel.constants[-1][0]).read_latency / 256)
        )
    mac_cycles = _estimate_mac_cycles(config, kernel, ifm_block_shape, ofm_block)

    read_cycles = math.prod(
        np.minimum(ifm_extent, block_extent)
        for ifm_extent, block_extent in zip(kernel.ifm.shape, ifm_block_shape, strict=True)
    )
    read_cycles = (
        read_cycles * _estimate_element_cycles(source, kernel.ifm, kernel.ifm.shape.w, ifm_block_shape, 1, math.inf)
        + latency
    )
    max_burst_bytes = min(64, BRICK_DEPTH * kernel.ofm.element_bytes * config.core_count)
    write_cycles = elements * _estimate_element_cycles(
        target, kernel.ofm, ofm_block.w, ofm_block, config.core_count, max_burst_bytes
    )
    in_flight = (read_cycles + write_cycles + stage_cycles + mac_cycles) / 4
    mac_cycles, stage_cycles = np.maximum(mac_cycles, in_flight), np.maximum(stage_cycles, in_flight)
    serial_cycles = np.floor(mac_cycles + stage_cycles)  # Arm's model counts whole cycles
    steady = np.floor(mac_cycles + stage_cycles + np.maximum(mac_cycles, stage_cycles)) - serial_cycles
    return BlockCycles(steady, serial_cycles - steady, output)


def _estimate_element_cycles(
    memory: Memory, access: FeatureMapAccess, width: Any, block: Any, cores: int, max_burst_bytes: float
) -> Any:
    """Return the port cycles per element of `block`, for the burst length that its shape allows."""
    pixel_bytes = access.element_bytes * block.c
    if access.is_nhcwb16:
        burst = (
            np.where(
                BRICK_DEPTH * access.element_bytes * width == block.c,
                pixel_bytes,
                BRICK_DEPTH * access.element_bytes * cores,
            )
            * block.w
        )
    else:
        burst = np.where(
            access.element_bytes == block.c, pixel_bytes * block.w, np.minimum(pixel_bytes, max_burst_bytes)
        )
    return memory.burst_bytes / memory.bytes_per_cycle / np.minimum(burst, memory.burst_bytes)


def _estimate_mac_cycles(config: U55Config, kernel: KernelShape, ifm_block_shape: Any, ofm_block: Any) -> Any:
    """Return the MAC array's cycles for one OFM block."""
    micro_block, taps_y = config.micro_block, kernel.taps[0]
    count_x, count_y, count_c = (
        np.ceil(ofm_block.w / micro_block.w),
        np.ceil(ofm_block.h / micro_block.h),
        np.ceil(ofm_block.c / micro_block.c),
    )
    if (
        micro_block.h == 2 and taps_y == 1 and kernel.op in WEIGHTED
    ):  # A single row of even width uses 1x4 micro-blocks.
        count_x = np.where((ofm_block.h == 1) & (ofm_block.w % 2 == 0), np.ceil(ofm_block.w / 4), count_x)
    area = count_x * count_y
    is_16bit = kernel.ifm.element_bytes == 2
    is_u55_32 = micro_block.c == 4
    depth = min(kernel.ifm.shape.c, ifm_block_shape.c) if kernel.op in REDUCES_DEPTH else 1
    groups = ceil_div(depth, 8) if kernel.is_part_kernel_first else 1
    delay = (
        (7 if is_u55_32 else 3 if micro_block.h == 1 else 2) if kernel.has_wide_accumulator else 3 if is_u55_32 else 2
    )
    sub_kernels = count_sub_kernel_taps(kernel.taps)
    is_pooling = kernel.op in (Op.MAX_POOL, Op.AVERAGE_POOL)
    taps_per_step = 4 if kernel.op == Op.DEPTHWISE else (2 if is_16bit else 4) if kernel.is_part_kernel_first else 1
    steps = sum(count * (1 if is_pooling else ceil_div(taps, taps_per_step)) for taps, count in sub_kernels.items())
    if is_pooling:
        cycles = area * (
            sum(count * max(4, taps) for taps, count in sub_kernels.items()) * (2 if is_16bit and not is_u55_32 else 1)
        )
    else:  # a step takes at least the time to decode its weights
        cycles = np.maximum(4 * micro_block.c, area * (8 if is_16bit and kernel.op == Op.DEPTHWISE else 4)) * steps
    # With a single micro-block, consecutive steps stall on the same accumulators.
    stalls = (area == 1) * np.where(count_c == 1, steps, (steps - sub_kernels.total()) * count_c)
    if is_u55_32 and kernel.has_wide_accumulator:
        stalls = stalls + (((count_x == 1) | (count_y == 1)) & (count_c > 1)) * count_c * sub_kernels.total()
    passes = ceil_div(kernel.ifm.shape.c, depth) if kernel.op in REDUCES_DEPTH else 1
    return (cycles * count_c + delay * stalls) * (groups * passes / config.core_count)
