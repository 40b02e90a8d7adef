"""Partitioning of SHRAM between a kernel's input buffers and accumulators.

Block extents may be NumPy arrays, to evaluate all candidate blocks at once.
"""

from typing import Any, NamedTuple

from tir_passes.hardware.accelerator import ELEMENTWISE, REDUCES_DEPTH, SUB_KERNEL_SIZE, Shape, Upscale
from tir_passes.hardware.kernel_shape import KernelShape
from tir_passes.hardware.u55.config import BANK_BYTES, LUT_BANKS, OUTPUT_BANKS, U55Config
from tir_passes.support.integer_math import ceil_div, round_up


class ShramLayout(NamedTuple):
    """Bank indices. Elementwise kernels have no accumulators, and buffer IFM2 after `ifm_end`."""

    ifm_end: int
    accumulator_start: int
    fits: bool


def is_repartitioned(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Return whether one kernel's input buffers reach the other's accumulators, given their bank boundaries."""
    (first_ifm_end, first_accumulator_start), (second_ifm_end, second_accumulator_start) = first, second
    return second_ifm_end > first_accumulator_start or first_ifm_end > second_accumulator_start


def get_ifm_block(config: U55Config, kernel: KernelShape) -> Shape:
    """Return the shape of the IFM block that one job reads."""
    extents = []
    for axis in (0, 1):
        extent = (kernel.block[axis] - 1) * kernel.stride[axis] + min(kernel.window[axis], SUB_KERNEL_SIZE)
        if kernel.upscale:
            extent = ceil_div(extent + (kernel.upscale == Upscale.NEAREST), 2)
        extents.append(round_up(extent, config.micro_block[axis]))
    if kernel.op not in REDUCES_DEPTH:
        depth = kernel.block.c
    elif kernel.ifm.element_bytes == 2:
        depth = round_up(min(kernel.ifm.shape.c, 16), 4)
    else:
        depth = round_up(min(kernel.ifm.shape.c, 16 if kernel.is_part_kernel_first else 32), 8)
    return Shape(extents[0], extents[1], depth)


def compute_shram_layout(config: U55Config, kernel: KernelShape) -> ShramLayout:
    def count_double_buffer_banks(size: Any, granule: int) -> Any:
        return round_up(2 * ceil_div(size, BANK_BYTES), granule)

    h, w, c = get_ifm_block(config, kernel)
    ifm_granule = config.ifm_granule * (2 if kernel.ifm.element_bytes == 4 else 1)
    ifm_banks = count_double_buffer_banks(h * w * round_up(c * kernel.ifm.element_bytes, 8), ifm_granule)
    ifm_end = OUTPUT_BANKS + ifm_banks
    end = config.bank_count - (LUT_BANKS if kernel.uses_lut or config.has_reserved_lut_banks else 0)
    if kernel.op in ELEMENTWISE:
        return ShramLayout(ifm_end, end, ifm_end + (ifm_banks if kernel.ifm2 else 0) <= end)
    # With OFM height 1 and window height 1, only one row of accumulators is needed.
    is_single_row = (kernel.ofm.shape.h == 1) & (kernel.window[0] == 1) & (config.micro_block.h == 2)
    rows = kernel.block.h - is_single_row * (kernel.block.h - 1)
    size = rows * kernel.block.w * round_up(kernel.block.c, 8) * (5 if kernel.has_wide_accumulator else 4)
    start = end - count_double_buffer_banks(size, config.accumulator_granules[kernel.has_wide_accumulator])
    return ShramLayout(ifm_end, start, ifm_end <= start)
