"""Which micro-blocks and blocks an Ethos-U85 kernel may use.

Block and OFM extents may be NumPy arrays, to evaluate all candidate blocks at once.
"""

import math
from typing import Any

import numpy as np

from tir_passes.hardware.accelerator import (
    BRICK_DEPTH,
    ELEMENTWISE,
    REDUCES_DEPTH,
    SUB_KERNEL_SIZE,
    Op,
    Shape,
    WeightFormat,
)
from tir_passes.hardware.kernel_shape import KernelShape
from tir_passes.hardware.u85.config import MAX_BLOCK, U85Config
from tir_passes.support.integer_math import ceil_div, round_up

# The (height, width) in which the IFM buffer is allocated, for pixels of up to 16 bytes, up to 32, and more.
# The key is the MAC count and whether the micro-block is 1x4.
_IFM_ALLOCATION_UNITS = {
    (128, False): ((1, 2), (1, 1), (1, 1)),
    (256, False): ((2, 2), (1, 2), (1, 1)),
    (256, True): ((1, 4), (1, 2), (1, 1)),
    (512, False): ((2, 2), (1, 2), (1, 1)),
    (512, True): ((1, 4), (1, 2), (1, 1)),
    (1024, False): ((2, 4), (2, 2), (1, 2)),
    (1024, True): ((2, 4), (1, 4), (1, 2)),
    (2048, False): ((4, 4), (2, 4), (2, 2)),
    (2048, True): ((4, 4), (2, 4), (1, 4)),
}
_CHAINING_BUFFER_COUNT = 6  # A resize keeps its input row in one of them.


def is_resize(kernel: KernelShape) -> bool:
    """The resize unit also runs the compiler's upscaling copies."""
    return kernel.op == Op.RESIZE or bool(kernel.upscale)


def get_valid_micro_blocks(config: U85Config, kernel: KernelShape) -> tuple[Shape, ...]:
    """Return the micro-blocks that the hardware allows for `kernel`."""
    op, plain, pooling = kernel.op, config.micro_blocks, config.pooling_micro_block
    if pooling is None or op == Op.MATMUL:
        return plain
    if op in ELEMENTWISE:
        return *plain, pooling
    if config.mac_count >= 1024:
        return (*plain, pooling) if op == Op.CONV else (pooling,)
    if is_resize(kernel):
        return *plain, pooling
    if op == Op.CONV and kernel.ifm.element_bytes == 2 and kernel.taps == (1, 1) and not kernel.is_part_kernel_first:
        return *plain, pooling
    is_8bit = kernel.ifm.element_bytes == 1 or op == Op.COPY_ACCUMULATORS
    return (pooling,) if is_8bit and op not in REDUCES_DEPTH else plain


def get_weight_group_depth(config: U85Config, op: Op, element_bytes: int, block_depth: Any) -> Any:
    """Return the depth of the compiler's micro-blocks for a kernel with weights, which orders those weights.

    It does not depend on heights or widths, so that all stripes of a layer share one weight stream.
    """
    plain_depth = config.micro_blocks[0].c
    if config.mac_count >= 1024:
        return np.where((op == Op.CONV) & (block_depth % plain_depth == 0), plain_depth, BRICK_DEPTH)
    return BRICK_DEPTH if op == Op.DEPTHWISE and element_bytes == 1 else plain_depth


def count_micro_blocks(extents: Any, micro_block: Shape) -> Any:
    return math.prod(ceil_div(extent, unit) for extent, unit in zip(extents, micro_block, strict=True))


def can_use_micro_block(config: U85Config, kernel: KernelShape, micro_block: Shape) -> Any:
    """Return whether the compiler may run the block of `kernel` with one of its valid micro-blocks."""
    block = kernel.block
    if is_resize(kernel):
        max_width = get_max_resize_width(config, kernel)
        is_aligned = (block.w % micro_block.w == 0) | (max_width < micro_block.w)
        return (block.h == 1) & (block.c == BRICK_DEPTH) & (block.w <= max_width) & is_aligned
    is_usable = (block.h % micro_block.h == 0) & (block.w % micro_block.w == 0) & (block.c % micro_block.c == 0)
    if kernel.ofm_order[2] != 2:  # The limits apply to the block as it is stored.
        is_usable = is_usable & (block.c <= MAX_BLOCK[kernel.ofm_order.index(2)])
    if kernel.op == Op.CONV:
        is_usable = is_usable & (
            get_weight_group_depth(config, Op.CONV, kernel.ifm.element_bytes, block.c) == micro_block.c
        )
    if kernel.op in ELEMENTWISE:  # Like Vela, keep a block's row within the output buffer.
        return is_usable & (block.w * block.c * kernel.ifm.element_bytes <= config.output_buffer_bytes)
    # Like Vela, leave space to fetch ahead: a second block for a convolution, and else one more row of micro-blocks.
    if kernel.op in (Op.CONV, Op.MATMUL):
        has_space = fits_buffers(config, kernel, micro_block, block_count=2)
    else:
        row = kernel._replace(block=block._replace(h=micro_block.h))
        ifm_bytes = get_ifm_block_bytes(config, kernel, micro_block) + get_ifm_block_bytes(config, row, micro_block)
        has_space = ifm_bytes <= config.ifm_buffer_bytes
    is_smallest = (block.h == micro_block.h) & (block.w == micro_block.w) & (block.c <= max(BRICK_DEPTH, micro_block.c))
    return is_usable & (has_space | is_smallest) & fits_buffers(config, kernel, micro_block)


def select_micro_block(config: U85Config, kernel: KernelShape) -> Shape:
    """Return the usable micro-block that pads the OFM least."""
    usable = (
        micro_block
        for micro_block in get_valid_micro_blocks(config, kernel)
        if can_use_micro_block(config, kernel, micro_block)
    )
    return min(usable, key=lambda unit: count_micro_blocks(kernel.ofm.shape, unit) * math.prod(unit))


def get_ifm_block_depth(config: U85Config, kernel: KernelShape, micro_block: Shape) -> Any:
    """Return the number of IFM channels that one job reads, if the IFM has as many."""
    if kernel.op not in REDUCES_DEPTH:
        return kernel.block.c
    if kernel.is_part_kernel_first:
        return 16
    if WeightFormat.SPARSE in kernel.weight_format:
        return 128 // kernel.ifm.element_bytes
    return 32 if kernel.ifm.element_bytes == 4 or (config.mac_count <= 256 and micro_block.c == 16) else 64


def get_ifm_block_bytes(config: U85Config, kernel: KernelShape, micro_block: Shape) -> Any:
    """Return the bytes of the IFM buffer that one job takes."""
    pixel_bytes = get_ifm_block_depth(config, kernel, micro_block) * kernel.ifm.element_bytes
    size_class = (pixel_bytes > 16) * 1 + (pixel_bytes > 32)
    units = np.array(_IFM_ALLOCATION_UNITS[config.mac_count, micro_block[:2] == (1, 4)]).T
    height, width = (
        round_up(
            (kernel.block[axis] - 1) * kernel.stride[axis] + min(kernel.window[axis], SUB_KERNEL_SIZE),
            units[axis][size_class],
        )
        for axis in (0, 1)
    )
    if kernel.op in (Op.CONV, Op.MATMUL):
        pixel_bytes = min(pixel_bytes, kernel.ifm.shape.c * kernel.ifm.element_bytes)
    return (
        height
        * width
        * round_up(pixel_bytes, 16 << (size_class if config.mac_count > 128 else np.minimum(size_class, 1)))
    )


def fits_buffers(config: U85Config, kernel: KernelShape, micro_block: Shape, block_count: int = 1) -> Any:
    """Return whether `block_count` blocks fit the IFM buffer and the accumulators."""
    if kernel.op in ELEMENTWISE or is_resize(kernel):
        return True
    block = kernel.block
    accumulator_bytes = block.h * block.w * round_up(block.c, BRICK_DEPTH) * (8 if kernel.has_wide_accumulator else 4)
    return (block_count * accumulator_bytes <= config.accumulator_bytes) & (
        block_count * get_ifm_block_bytes(config, kernel, micro_block) <= config.ifm_buffer_bytes
    )


def get_max_resize_width(config: U85Config, kernel: KernelShape) -> int:
    """Return the widest block whose input columns fit a chaining buffer."""
    written, read = (2, 1) if kernel.upscale else kernel.resize_scale
    brick_count = config.chaining_buffer_bytes // (_CHAINING_BUFFER_COUNT * BRICK_DEPTH * kernel.ifm.element_bytes)
    return int(min(ceil_div((brick_count - 2) * written + 1, read), MAX_BLOCK.w))
