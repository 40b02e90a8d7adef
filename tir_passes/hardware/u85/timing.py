"""The Ethos-U85 cost model.

The rates of the output stage and the weight decoders, and the read buffers, are those of Arm's model in Vela. The MAC
array follows a per-tap rule, which matches published cycle counts better than Vela's does: a micro-block takes one
cycle per tap and 8 IFM channels. Depth-first traversal pads the IFM's depth to whole IFM blocks.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tir_passes.hardware.accelerator import (
    BRICK_DEPTH,
    ELEMENTWISE,
    REDUCES_DEPTH,
    SUB_KERNEL_SIZE,
    UNARY,
    Op,
    Shape,
    WeightFormat,
)
from tir_passes.hardware.kernel_shape import KernelShape
from tir_passes.hardware.memory import Memory, MemoryMap, estimate_port_cycles
from tir_passes.hardware.timing import BlockCosts, BlockCycles, TiledKernel, get_latency_slowdown
from tir_passes.hardware.u85.blocks import (
    can_use_micro_block,
    count_micro_blocks,
    get_ifm_block_depth,
    get_valid_micro_blocks,
    is_resize,
)
from tir_passes.hardware.u85.config import U85Config
from tir_passes.support.integer_math import ceil_div, round_up

_IFM_GROUP_DEPTH = 8  # IFM channels that a micro-block multiplies in one cycle.
# A standard decoder's weights per cycle rise linearly between these two fractions of zeros.
_ZERO_FRACTIONS, _STANDARD_WEIGHTS_PER_CYCLE = (0.5, 0.9), (8, 32)
_FAST_WEIGHTS_PER_CYCLE = 32  # Of the one fast decoder.
_MIN_DEPTHWISE_AREA = 4  # Micro-blocks that a depthwise step takes at least.
_MIN_PART_KERNEL_TAPS = 2  # A 1x1 window takes as long as this many taps.
_BLOCKS_IN_FLIGHT = 4  # Memory latency limits blocks that are too small to cover it.
_DIVISION_CYCLES = 33  # Per element.
_SCALE_RECORD_BYTES = 10
_SCALE_BUFFER_BYTES = 256
_BUFFER_WORD_BYTES = 0.8 * 16  # A read buffer has 16-byte words, and keeps 80% of them in flight.


class _ReadBuffers(NamedTuple):
    """The size of each channel's read buffer, in words."""

    dma: int
    operand: int  # Elementwise and resize inputs, and the second matrix of a product.
    weights: int
    fast_weights: int
    ifm: int


_READ_BUFFERS = {
    128: _ReadBuffers(64, 64, 128, 128, 104),
    256: _ReadBuffers(104, 104, 128, 128, 128),
    512: _ReadBuffers(128, 128, 256, 256, 128),
    1024: _ReadBuffers(256, 256, 416, 208, 256),
    2048: _ReadBuffers(256, 256, 512, 256, 256),
}


def get_dma_slowdown(config: U85Config, source: Memory) -> float:
    """Return the factor by which the latency of `source` slows a transfer."""
    return get_latency_slowdown(source, _BUFFER_WORD_BYTES * _READ_BUFFERS[config.mac_count].dma)


def estimate_gather_costs(config: U85Config, memories: MemoryMap, kernel: KernelShape) -> BlockCosts:
    """Estimate an indexed transfer, which reads and writes each OFM column separately."""
    assert kernel.ifm2
    source, target = memories.get_memory(kernel.ifm2.region), memories.get_memory(kernel.ofm.region)
    row_count, row_bytes = kernel.ofm.shape.w, kernel.ofm.shape.c * kernel.ofm.element_bytes
    zero = np.zeros((1, 1, 1))
    ports = {memory.name: zero for memory in (source, target)}
    for memory in (source, target):
        ports[memory.name] = ports[memory.name] + estimate_port_cycles(memory, row_count, row_bytes)
    channel_cycles = row_count * row_bytes * get_dma_slowdown(config, source) / source.bytes_per_cycle
    return BlockCosts(
        fits=np.ones((1, 1, 1), bool),
        compute_cycles=zero + channel_cycles,
        output_cycles=zero,
        port_cycles=ports,
        job_count=zero + 1,
        block_count=zero + 1,
        estimate_worst_port_cycles=ports.copy,
        fill_cycles=zero + source.read_latency,
        drain_cycles=zero + target.write_latency,
        latency_bound_cycles={},
    )


def estimate_block_costs(config: U85Config, tiled: TiledKernel) -> BlockCosts:
    kernel = tiled.kernel
    micro_blocks = (kernel.micro_block,) if kernel.micro_block else get_valid_micro_blocks(config, kernel)
    last_write_cycles = _add_traffic(config, tiled, micro_blocks[0])
    # Each block takes the micro-block that `select_micro_block` would choose.
    best_volume: Any = np.inf
    best = BlockCycles(0.0, 0.0, 0.0)
    for micro_block in micro_blocks:
        is_usable = bool(kernel.micro_block) or can_use_micro_block(config, kernel, micro_block)
        volume = np.where(is_usable, count_micro_blocks(kernel.ofm.shape, micro_block) * math.prod(micro_block), np.inf)
        cycles = _estimate_block_cycles(config, tiled, micro_block)
        best = BlockCycles(*(np.where(volume < best_volume, *pair) for pair in zip(cycles, best, strict=True)))
        best_volume = np.minimum(volume, best_volume)
    return tiled.get_costs(np.isfinite(best_volume), best, last_write_cycles)


def _add_traffic(config: U85Config, tiled: TiledKernel, micro_block: Shape) -> Any:
    """Add all memory traffic to `tiled`, and return the cycles that writing the last block takes."""
    kernel = tiled.kernel
    ifm_block_depth = get_ifm_block_depth(config, kernel, micro_block)
    # Odd OFM blocks run through the IFM's depth backwards, so that the two buffered IFM blocks serve again.
    is_reused = (
        kernel.op in REDUCES_DEPTH
        and kernel.ifm.shape.c <= 2 * ifm_block_depth
        and max(kernel.window) <= SUB_KERNEL_SIZE
    )
    _, operand_window, weight_window, fast_window, ifm_window = (
        _BUFFER_WORD_BYTES * word_count for word_count in _READ_BUFFERS[config.mac_count]
    )
    uses_mac_array = kernel.op not in ELEMENTWISE and not is_resize(kernel)
    tiled.read_ifm(
        ifm_block_depth, tiled.depth_block_count if is_reused else 1, ifm_window if uses_mac_array else operand_window
    )
    if kernel.ifm2 and kernel.op == Op.MATMUL:
        tiled.read_per_block(
            kernel.ifm2.region, kernel.ofm.shape.c * kernel.ifm.shape.c * kernel.ifm.element_bytes, operand_window
        )
    elif kernel.ifm2:
        tiled.read_operand(kernel.ifm2, kernel.block.c, operand_window)
    for member in kernel.chain:
        if member.operand:
            tiled.read_operand(member.operand, kernel.block.c, operand_window)
    if weights := kernel.constants[:-1]:  # All weight streams share one channel.
        window = fast_window if WeightFormat.FAST in kernel.weight_format else weight_window
        tiled.read_per_block(weights[0][0], sum(byte_count for _, byte_count in weights), window)
    for region, byte_count in kernel.constants[-1:]:
        tiled.read_per_block(region, byte_count)
    return tiled.write_ofm(BRICK_DEPTH)


def _estimate_block_cycles(config: U85Config, tiled: TiledKernel, micro_block: Shape) -> BlockCycles:
    kernel, get_memory = tiled.kernel, tiled.memories.get_memory
    height, width, depth = tiled.block_sizes
    if not is_resize(kernel):
        height, width = round_up(height, micro_block.h), round_up(width, micro_block.w)
    output = _get_output_rate(config, kernel) * height * width * round_up(depth, min(micro_block.c, BRICK_DEPTH))
    mac_cycles, stage_cycles = _estimate_mac_cycles(config, kernel, tiled.block_sizes, micro_block), output
    if kernel.constants:
        scale_latency = get_memory(kernel.constants[-1][0]).read_latency
        stage_cycles = np.maximum(output, depth * (_SCALE_RECORD_BYTES * scale_latency / _SCALE_BUFFER_BYTES))
    latency = get_memory(kernel.ifm.region).read_latency + get_memory(kernel.ofm.region).write_latency
    in_flight = (latency + mac_cycles + stage_cycles) / _BLOCKS_IN_FLIGHT
    steady = np.maximum(np.maximum(mac_cycles, stage_cycles), in_flight)
    return BlockCycles(steady, np.minimum(mac_cycles, stage_cycles), output)


def _estimate_mac_cycles(config: U85Config, kernel: KernelShape, block: Any, micro_block: Shape) -> Any:
    if kernel.op in ELEMENTWISE or is_resize(kernel):
        return 0.0
    area = ceil_div(block.h, micro_block.h) * ceil_div(block.w, micro_block.w)
    area_cycles, tap_count = area * kernel.ifm.element_bytes, math.prod(kernel.taps)
    micro_block_count = ceil_div(block.c, micro_block.c)
    if kernel.op not in REDUCES_DEPTH:
        min_cycles = _MIN_DEPTHWISE_AREA if kernel.op == Op.DEPTHWISE else 1
        return micro_block_count * tap_count * np.maximum(area_cycles, min_cycles)
    is_sparse, depth = WeightFormat.SPARSE in kernel.weight_format, kernel.ifm.shape.c
    group_depth = _IFM_GROUP_DEPTH * (2 if is_sparse else 1)
    padded_depth = round_up(depth, get_ifm_block_depth(config, kernel, micro_block))
    if kernel.is_part_kernel_first:
        step_count = max(tap_count, _MIN_PART_KERNEL_TAPS) * ceil_div(depth, group_depth)
        stream_taps = round_up(tap_count, 10 if is_sparse or kernel.ifm.element_bytes == 2 else 5)
    else:
        step_count, stream_taps = tap_count * padded_depth // group_depth, tap_count
    decode_cycles = 0.0
    if kernel.op == Op.CONV:  # The fraction of zeros counts only padding and 2:4 sparsity.
        zero_fraction = 1 - tap_count * depth / (stream_taps * padded_depth) / (2 if is_sparse else 1)
        rate = config.decoder_count * np.interp(zero_fraction, _ZERO_FRACTIONS, _STANDARD_WEIGHTS_PER_CYCLE)
        weights_per_cycle = _FAST_WEIGHTS_PER_CYCLE if WeightFormat.FAST in kernel.weight_format else float(rate)
        decode_cycles = stream_taps * padded_depth * micro_block.c / weights_per_cycle
    return micro_block_count * np.maximum(step_count * area_cycles, decode_cycles)


def _get_output_rate(config: U85Config, kernel: KernelShape) -> float:
    """Return the output stage's cycles per element, over all members of a chain."""
    ifm_bytes, ofm_bytes = kernel.ifm.element_bytes, kernel.ofm.element_bytes
    if is_resize(kernel):
        return config.output_cycles.to_8bit * ifm_bytes
    members = [(kernel.op, ifm_bytes, kernel.chain[0].ifm_element_bytes if kernel.chain else ofm_bytes)]
    members += [(member.op, member.ifm_element_bytes, member.ofm_element_bytes) for member in kernel.chain]
    rate = sum(_get_operation_rate(config, *member, index < len(kernel.chain)) for index, member in enumerate(members))
    swaps_height_and_width = kernel.ofm_order.index(0) > kernel.ofm_order.index(1)
    return max(rate, 2 * config.output_cycles.to_8bit) if swaps_height_and_width or kernel.reversed_axis == 1 else rate


def _get_operation_rate(config: U85Config, op: Op, ifm_bytes: int, ofm_bytes: int, is_chained: bool) -> float:
    rates = config.output_cycles
    if op == Op.DIV:
        return _DIVISION_CYCLES
    if is_chained and 4 in (ifm_bytes, ofm_bytes):
        return rates.from_32bit
    if ifm_bytes == 4 and ofm_bytes <= 4 and op in ELEMENTWISE - UNARY:
        return rates.all_32bit if ofm_bytes == 4 else rates.from_32bit
    return {1: rates.to_8bit, 2: rates.to_16bit, 4: rates.to_32bit, 8: rates.to_64bit}[ofm_bytes]
