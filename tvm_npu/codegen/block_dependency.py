"""Computes a safe BLOCKDEP from the addresses that two consecutive kernels access."""

import functools
from collections.abc import Sequence

import numpy as np

from tir_passes.hardware.accelerator import BRICK_DEPTH, REDUCES_DEPTH, Op
from tir_passes.hardware.overlap import Box, list_blocks
from tir_passes.ir import records
from tir_passes.ir.records import FeatureMap
from tir_passes.ir.views import Array
from tvm_npu.codegen.spans import get_feature_map_ranges, has_overlap


def compute_block_dependency(
    previous: records.Compute, record: records.Compute, operands: Sequence[FeatureMap], limit: int
) -> int:
    """Return a BLOCKDEP of at most `limit` for `record`, which reads `operands` besides its IFM.

    With BLOCKDEP n, job j of a kernel may start while the last n - j blocks of the previous one are unwritten. An OFM
    block has at least one job, so counting each block as one job that reads all of its input is safe.
    """
    ofm = previous.ofm
    if min(ofm.stride_y, ofm.stride_x) < 0 or ofm.is_transposed:
        return 0
    written_ranges = get_feature_map_ranges(ofm)
    reads = []
    for index, feature_map in enumerate((record.ifm, *operands)):
        if not has_overlap(get_feature_map_ranges(feature_map), written_ranges):
            continue
        # Vela's streams do not show when a broadcast or resampled operand is read.
        if _is_resampled(record) or (index and (record.op == Op.MATMUL or feature_map.shape != record.ofm.shape)):
            return 0
        blocks = list_blocks(record.ofm.shape, record.block, limit)
        boxes = (box if index else _get_ifm_box(record, box) for box in blocks)
        reads.append(_get_row_ranges(feature_map, tuple(boxes)))
    if not reads:
        return limit
    age, written_low, written_high = _get_row_ranges(ofm, list_blocks(ofm.shape, previous.block, limit, step=-1))
    job, read_low, read_high = np.hstack(reads)[..., None]
    overlaps = (read_low < written_high) & (written_low < read_high)
    # Like Vela, do not exceed the block count of either kernel.
    return int(np.min(job + age, where=overlaps, initial=min(age[-1], job.max(initial=0)) + 1))


def _is_resampled(record: records.Compute) -> bool:
    is_upscaled = isinstance(record, records.Convolution | records.Pooling) and bool(record.kernel.upscale)
    return is_upscaled or record.op == Op.RESIZE


def _get_ifm_box(record: records.Compute, box: Box) -> Box:
    if isinstance(record, records.MatrixProduct):
        return *box[:2], range(record.ifm.depth)
    if not isinstance(record, records.Convolution | records.Pooling):
        return box
    (rows, columns, channels), kernel, ifm = box, record.kernel, record.ifm

    def get_input(outputs: range, stride: int, extent: int, padding: int, size: int) -> range:
        return range(max(outputs[0] * stride - padding, 0), min(outputs[-1] * stride + extent - padding, size))

    return (
        get_input(rows, kernel.stride_y, kernel.extent[0], record.padding.top, ifm.height),
        get_input(columns, kernel.stride_x, kernel.extent[1], record.padding.left, ifm.width),
        range(ifm.depth) if record.op in REDUCES_DEPTH else channels,
    )


@functools.lru_cache(maxsize=4096)
def _get_row_ranges(feature_map: FeatureMap, boxes: tuple[Box, ...]) -> Array:
    """Return, for each row of each box, the box's index and the byte offsets [low, high) that bound the row."""

    def get_offset(x: int, c: int) -> int:
        if feature_map.is_nhcwb16:
            brick, lane = divmod(c, BRICK_DEPTH)
            return x * feature_map.stride_x + brick * feature_map.stride_c + lane * element_bytes
        return x * feature_map.stride_x + c * feature_map.stride_c

    element_bytes, wrap_row = feature_map.quantization.element_bytes, feature_map.wrap_row or feature_map.height
    start, wrap_start = feature_map.start.offset, (feature_map.wrap_address or feature_map.start).offset
    ranges = []
    for index, (rows, columns, channels) in enumerate(boxes):
        if columns:
            low, high = get_offset(columns[0], channels[0]), get_offset(columns[-1], channels[-1]) + element_bytes
            for y in rows:
                row = (
                    start + y * feature_map.stride_y
                    if y < wrap_row
                    else wrap_start + (y - wrap_row) * feature_map.stride_y
                )
                ranges.append((index, row + low, row + high))
    return np.array(ranges, np.int64).reshape(-1, 3).T
