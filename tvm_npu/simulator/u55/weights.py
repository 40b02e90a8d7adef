"""Decodes a kernel's compressed weight streams and scale records into arrays."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from tir_passes.hardware.accelerator import SUB_KERNEL_SIZE, Op
from tir_passes.hardware.u55.config import CONFIGS
from tvm_npu.simulator.commands import StreamError
from tvm_npu.simulator.memory import Array, Memory
from tvm_npu.simulator.u55.kernel import U55Kernel
from tvm_npu.simulator.vela import decompress_weights
from tvm_npu.simulator.weights import Scales, Weights, check_weight_count, read_streams

_IFM_MICRO_BLOCK_DEPTH = 8
_SCALE_RECORD = np.dtype([("bias_low", "<u4"), ("bias_high", "i1"), ("multiplier", "<u4"), ("shift", "u1")])


class _WeightLayout(NamedTuple):
    """The parameters that determine the weight order within one block of OFM channels."""

    taps: tuple[int, int]
    dilation: tuple[int, int]
    ifm_depth: int
    ifm_bytes: int
    is_depthwise: bool
    is_part_kernel_first: bool
    ofm_group: int


class ConstantReader:
    """Decodes weights and scales, cached by content, since all stripes of a layer read the same streams."""

    def __init__(self) -> None:
        self._get_weights = functools.cache(_decode_weights)
        self._get_scales = functools.cache(_decode_scales)

    def read_constants(self, kernel: U55Kernel, memory: Memory) -> tuple[Weights, Scales]:
        shape = kernel.shape
        is_depthwise = shape.op == Op.DEPTHWISE
        layout = _WeightLayout(
            shape.taps,
            shape.dilation,
            1 if is_depthwise else shape.ifm.shape.c,
            shape.ifm.element_bytes,
            is_depthwise,
            shape.is_part_kernel_first,
            CONFIGS[kernel.architecture.name].micro_block.c,
        )
        weights = self._get_weights(
            read_streams(kernel.weights, memory), layout, shape.ofm.shape.c, shape.block.c // kernel.core_count
        )
        return weights, self._get_scales(read_streams(kernel.scales, memory), shape.ofm.shape.c)


def _decode_weights(streams: tuple[bytes, ...], layout: _WeightLayout, depth: int, block_depth: int) -> Weights:
    values = np.empty((*layout.taps, layout.ifm_depth, depth), np.int16)
    for core, stream in enumerate(streams):
        _reorder_weights(decompress_weights(stream), values[..., core :: len(streams)], layout, block_depth)
    return Weights.from_values(values)


def _reorder_weights(flat: Array, values: Array, layout: _WeightLayout, block_depth: int) -> None:
    """Fill `values` from one core's stream: full blocks of OFM channels, then the remainder."""
    block_count, remainder = divmod(values.shape[-1], block_depth)
    parts = [
        (count, *_compute_stream_positions(layout, depth))
        for count, depth in ((block_count, block_depth), (1, remainder))
        if count * depth
    ]
    check_weight_count(len(flat), sum(count * length for count, _, length in parts))
    for count, positions, length in parts:
        depth = count * positions.shape[-1]
        gathered = flat[: count * length].reshape(count, length)[:, positions]
        values[..., :depth] = np.moveaxis(gathered, 0, 3).reshape(*positions.shape[:3], depth)
        flat, values = flat[count * length :], values[..., depth:]


def _compute_stream_positions(layout: _WeightLayout, depth: int) -> tuple[Array, int]:
    """Return the stream position of each weight in a block of `depth` OFM channels, and its length."""
    ofm_groups = math.ceil(depth / layout.ofm_group)
    ifm_group = 1 if layout.is_depthwise else _IFM_MICRO_BLOCK_DEPTH
    ifm_block = 1 if layout.is_depthwise else 16 if layout.is_part_kernel_first or layout.ifm_bytes == 2 else 32
    tap_multiple = 4 if layout.is_depthwise else 4 // layout.ifm_bytes if layout.is_part_kernel_first else 1
    steps = [SUB_KERNEL_SIZE // dilation for dilation in layout.dilation]
    positions = np.empty((*layout.taps, layout.ifm_depth, depth), np.intp)
    length = 0
    starts = (
        range(0, layout.ifm_depth, ifm_block),
        range(0, layout.taps[0], steps[0]),
        range(0, layout.taps[1], steps[1]),
    )
    for c, y, x in itertools.product(*starts):
        part = positions[y : y + steps[0], x : x + steps[1], c : c + ifm_block]
        height, width, channels, _ = part.shape
        taps = height * width + -(height * width) % tap_multiple
        if layout.is_part_kernel_first:
            shape, axes = (math.ceil(channels / ifm_group), ofm_groups, taps), (2, 0, 4, 1, 3)
        else:
            shape, axes = (ofm_groups, taps, ifm_block // ifm_group), (1, 2, 4, 0, 3)
        size = math.prod(shape) * layout.ofm_group * ifm_group
        stored = np.arange(length, length + size).reshape(*shape, layout.ofm_group, ifm_group)
        by_tap = stored.transpose(axes).reshape(taps, -1, ofm_groups * layout.ofm_group)
        part[...] = by_tap[: height * width, :channels, :depth].reshape(part.shape)
        length += size
    return positions, length


def _decode_scales(streams: tuple[bytes, ...], depth: int) -> Scales:
    records: Array = np.empty(depth, _SCALE_RECORD)
    for core, stream in enumerate(streams):
        core_records = records[core :: len(streams)]
        if len(stream) < core_records.nbytes:
            raise StreamError(f"needs {core_records.nbytes} bytes of scales but has {len(stream)}")
        core_records[...] = np.frombuffer(stream, _SCALE_RECORD, len(core_records))
    bias = records["bias_high"].astype(np.int64) << 32 | records["bias_low"]
    return Scales(bias, records["multiplier"].astype(np.int64), (records["shift"] & 63).astype(np.int64))
