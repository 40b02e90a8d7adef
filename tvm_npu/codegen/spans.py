"""The byte ranges that the operands of serial records cover."""

import functools
from collections.abc import Sequence

from tir_passes.hardware.accelerator import BRICK_DEPTH
from tir_passes.ir.records import Address, AddressRange, FeatureMap


@functools.lru_cache(maxsize=4096)
def get_feature_map_ranges(feature_map: FeatureMap) -> tuple[AddressRange, ...]:
    """Return a range that bounds each tile of `feature_map`."""
    height, width, depth = feature_map.shape
    is_nhcwb16, stride_y, stride_x, stride_c = feature_map.addressing
    element_bytes = feature_map.quantization.element_bytes
    pixel_bytes = (
        (depth - 1) // BRICK_DEPTH * stride_c + stride_x if is_nhcwb16 else (depth - 1) * stride_c + element_bytes
    )
    top_height = feature_map.wrap_row or height
    ranges = []
    for start, row_count in ((feature_map.start, top_height), (feature_map.wrap_address, height - top_height)):
        if start:
            spans = (row_count - 1) * stride_y, (width - 1) * stride_x
            low = start.offset + sum(min(span, 0) for span in spans)
            ranges.append(AddressRange(Address(start.region, low), sum(map(abs, spans)) + pixel_bytes))
    return tuple(ranges)


def has_overlap(first: Sequence[AddressRange], second: Sequence[AddressRange]) -> bool:
    return any(
        a.region == b.region and a.offset < b.offset + b_length and b.offset < a.offset + a_length
        for a, a_length in first
        for b, b_length in second
    )
