"""Splits layers whose extents exceed the range of the NPU's registers."""

from collections.abc import Iterator

from tir_passes.hardware.accelerator import BRICK_DEPTH, MAX_EXTENT
from tir_passes.ir.layers import Layer
from tir_passes.support.integer_math import round_up
from tir_passes.te.access import can_split_at, crop_layer, get_input_range


def split_oversized_layer(layer: Layer) -> Iterator[Layer]:
    if not layer.ofm.size:
        return
    for axis, size in enumerate(layer.ofm.shape):
        if max(size, get_input_range(layer, axis, 0, size).end if axis < 2 else 0) > MAX_EXTENT:
            midpoint = round_up(size // 2, BRICK_DEPTH)
            midpoint += axis < 2 and not can_split_at(layer, axis, midpoint)
            yield from split_oversized_layer(crop_layer(layer, axis, 0, midpoint))
            yield from split_oversized_layer(crop_layer(layer, axis, midpoint, size))
            return
    yield layer
