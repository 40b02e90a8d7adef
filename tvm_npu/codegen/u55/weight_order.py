"""Orders a convolution's weights as the MAC array of Ethos-U55 and U65 consumes them."""

import itertools
from collections.abc import Iterator

import numpy as np

from tir_passes.hardware.accelerator import SUB_KERNEL_SIZE
from tir_passes.hardware.u55.config import U55Config
from tir_passes.ir.layers import Layer
from tir_passes.ir.views import Array

_IFM_GROUP_DEPTH = 8


def reorder_weights(
    config: U55Config, layer: Layer, values: Array, block_depth: int, is_part_kernel_first: bool
) -> Array:
    """Return the OHWI `values` of one core in stream order, with zeros as padding."""
    ofm_group, element_bytes = config.micro_block.c, layer.ifm.itemsize
    ifm_block_depth = 16 if is_part_kernel_first else 32 // element_bytes
    ifm_multiple, tap_multiple = (
        (_IFM_GROUP_DEPTH, 4 // element_bytes) if is_part_kernel_first else (ifm_block_depth, 1)
    )
    values = _pad_axis(_pad_axis(values, 0, ofm_group), 3, ifm_multiple)
    step_y, step_x = (SUB_KERNEL_SIZE // dilation for dilation in layer.window.dilation)
    # From (OFM block, OFM group, OFM channel, tap, IFM block, IFM group, IFM channel).
    axes = (0, 4, 5, 1, 3, 2, 6) if is_part_kernel_first else (0, 4, 1, 3, 5, 2, 6)

    def reorder_blocks(part: Array, ofm_count: int, ifm_count: int) -> Array:
        sub_kernels = []
        for y, x in itertools.product(range(0, part.shape[1], step_y), range(0, part.shape[2], step_x)):
            taps = part[:, y : y + step_y, x : x + step_x].reshape(len(part), -1, part.shape[3])
            taps = _pad_axis(taps, 1, tap_multiple)
            groups = len(part) // ofm_count // ofm_group
            blocks = taps.reshape(ofm_count, groups, ofm_group, taps.shape[1], ifm_count, -1, _IFM_GROUP_DEPTH)
            sub_kernels.append(blocks.transpose(axes).reshape(ofm_count, ifm_count, -1))
        return np.concatenate(sub_kernels, axis=2).reshape(ofm_count, -1)

    streams = []
    for ofm_channels, ofm_count in _split_blocks(len(values), block_depth):
        ifm_parts = _split_blocks(values.shape[3], ifm_block_depth)
        parts = [reorder_blocks(values[ofm_channels, ..., channels], ofm_count, count) for channels, count in ifm_parts]
        streams.append(np.concatenate(parts, axis=1).reshape(-1))
    return np.concatenate(streams)


def _split_blocks(depth: int, block_depth: int) -> Iterator[tuple[slice, int]]:
    """Yield the channels and the count of the full blocks, then those of the remainder."""
    full_count, remainder = divmod(depth, block_depth)
    if full_count:
        yield slice(depth - remainder), full_count
    if remainder:
        yield slice(depth - remainder, depth), 1


def _pad_axis(values: Array, axis: int, multiple: int) -> Array:
    shape = (*values.shape[:axis], -values.shape[axis] % multiple, *values.shape[axis + 1 :])
    return np.concatenate([values, np.zeros(shape, values.dtype)], axis) if shape[axis] else values
