"""Orders and compresses weights, and packs scales, as Ethos-U85 streams them."""

import itertools
from typing import NamedTuple

import numpy as np
from ethosu import mlw_codec

from tir_passes.hardware.accelerator import SUB_KERNEL_SIZE, WeightFormat
from tir_passes.hardware.u85.config import MULTIPLIER_BITS, WIDE_MULTIPLIER_BITS, U85Config
from tir_passes.ir.layers import Weights
from tir_passes.ir.views import Array
from tir_passes.support.integer_math import round_up
from tvm_npu.codegen.fields import pack_fields
from tvm_npu.codegen.weight_stream import benefits_from_palette, compress_weight_stream

_CHANNELS_PER_DECODER = 4  # OFM channels go to the decoders in turn, this many at a time.
_FAST_ALIGNMENT = 32  # Bytes of the fast format's header, and the multiple to which its values are padded.
_PALETTE_SIZE, _SMALL_PALETTE_SIZE = 16, 4
_PADDING_TAP = -1
_MIN_SLICED_WEIGHT_COUNT = 4096  # Smaller layers gain nothing from choosing the code slice by slice.


class WeightOrder(NamedTuple):
    """All that the weight streams of a range of OFM channels depend on."""

    is_depthwise: bool
    is_part_kernel_first: bool
    is_16bit: bool
    stride: tuple[int, int]
    dilation: tuple[int, int]
    block_depth: int
    micro_block_depth: int
    weight_format: WeightFormat

    @property
    def is_sparse(self) -> bool:
        return WeightFormat.SPARSE in self.weight_format

    @property
    def ifm_block_depth(self) -> int:
        if self.is_depthwise:
            return 1
        if self.is_part_kernel_first:
            return 16
        return 128 if self.is_sparse and not self.is_16bit else 64

    @property
    def ifm_group_depth(self) -> int:
        """The IFM channels of one tap that follow each other."""
        return 8 if self.is_part_kernel_first and self.is_16bit and not self.is_sparse else self.ifm_block_depth

    @property
    def tap_group_size(self) -> int:
        if self.is_part_kernel_first and not (self.is_16bit or self.is_sparse):
            return 5
        return 10 if self.is_part_kernel_first or self.is_depthwise else 1


def encode_weights(config: U85Config, order: WeightOrder, values: Array) -> list[bytes]:
    """Return the streams of OHWI `values`: one for each standard decoder, or one for the fast decoder."""
    streams = _reorder_weights(config, order, values)
    if WeightFormat.FAST not in order.weight_format:
        if not order.is_depthwise and values.size >= _MIN_SLICED_WEIGHT_COUNT and not benefits_from_palette(values):
            return [compress_weight_stream(stream) for stream in streams]
        return [bytes(mlw_codec.encode(stream.tolist())) for stream in streams]
    run_length = order.micro_block_depth * order.ifm_group_depth * order.tap_group_size // len(streams)
    interleaved = streams.reshape(len(streams), -1, run_length).swapaxes(0, 1).ravel()
    return [_compress_fast(interleaved, allows_palette=not order.is_sparse)]  # Like Vela.


def pack_scales(weights: Weights, channels: range, has_wide_accumulator: bool, channel_multiple: int) -> bytes:
    """Pack 10 bytes per channel, followed by zero records up to a multiple of `channel_multiple`."""
    bias, multiplier, shift = (
        np.asarray(array)[channels] for array in (weights.bias, weights.multiplier, weights.shift)
    )
    bias_bits, multiplier_bits = (48, WIDE_MULTIPLIER_BITS) if has_wide_accumulator else (32, MULTIPLIER_BITS)
    data = pack_fields((bias, bias_bits, True), (multiplier, multiplier_bits, False), (shift, 16, False))
    return data.ljust(len(data) // len(channels) * round_up(len(channels), channel_multiple), b"\0")


def _reorder_weights(config: U85Config, order: WeightOrder, values: Array) -> Array:
    """Return the weights in decoding order, as one row for each standard decoder."""
    ofm_depth, height, width, ifm_depth = values.shape
    stream_count, micro_depth, group_depth = config.decoder_count, order.micro_block_depth, order.ifm_group_depth
    lane_count = min(group_depth, 16 if order.is_sparse else 8)
    padded = np.zeros(
        (round_up(ofm_depth, micro_depth), height * width + 1, round_up(ifm_depth, group_depth)), np.int16
    )
    padded[:ofm_depth, :-1, :ifm_depth] = values.reshape(ofm_depth, -1, ifm_depth)
    micro_block_count, group_count = len(padded) // micro_depth, padded.shape[2] // group_depth
    sub_kernels = []  # Each is indexed by (stream, IFM group, micro-block, position).
    for taps in _list_sub_kernel_taps(config, order, height, width):
        ofm_axes = micro_block_count, -1, stream_count, _CHANNELS_PER_DECODER
        split = padded[:, taps].reshape(*ofm_axes, len(taps), group_count, group_depth // lane_count, lane_count)
        sub_kernels.append(
            split.transpose(2, 5, 0, 4, 6, 1, 3, 7).reshape(stream_count, group_count, micro_block_count, -1)
        )
    ofm_blocks = _split_range(micro_block_count, order.block_depth // micro_depth)
    ifm_blocks = _split_range(group_count, order.ifm_block_depth // group_depth)
    parts = [
        sub_kernel[:, groups, micro_blocks].reshape(stream_count, -1)
        for index, micro_blocks in enumerate(ofm_blocks)
        for groups in ifm_blocks[:: -1 if index % 2 else 1]
        for sub_kernel in sub_kernels
    ]
    return np.concatenate(parts, axis=1)


def _split_range(count: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, count, step)]


def _list_sub_kernel_taps(config: U85Config, order: WeightOrder, height: int, width: int) -> list[list[int]]:
    """Return each sub-kernel's row-major tap indices in decoding order, with `_PADDING_TAP` for zeros."""
    indices = np.arange(height * width).reshape(height, width)
    rows, columns = (
        _split_range(size, SUB_KERNEL_SIZE // step) for size, step in zip((height, width), order.dilation, strict=True)
    )
    stride_y, stride_x = order.stride if order.tap_group_size > 1 else (1, 1)
    padded_group_size = order.tap_group_size + (_count_depthwise_padding(config, order) if order.is_depthwise else 0)
    sub_kernels = []
    for xs, ys in itertools.product(columns, rows):
        taps = [
            tap
            for y, x in itertools.product(range(stride_y), range(stride_x))
            for row_index, row in enumerate(indices[ys, xs][y::stride_y, x::stride_x].tolist())
            for tap in row[:: -1 if row_index % 2 else 1]
        ]
        groups = (taps[group] for group in _split_range(len(taps), order.tap_group_size))
        sub_kernels.append(
            [tap for group in groups for tap in group + [_PADDING_TAP] * (padded_group_size - len(group))]
        )
    return sub_kernels


def _count_depthwise_padding(config: U85Config, order: WeightOrder) -> int:
    """Return the number of zero taps after each group of a depthwise convolution."""
    return 6 if config.mac_count >= 1024 else 2 if config.mac_count == 512 or order.is_16bit else 0


def _compress_fast(values: Array, allows_palette: bool) -> bytes:
    """Return a header and fixed-width values: indices into a palette if there are few, else bytes with an offset."""
    palette, indices = np.unique(values, return_inverse=True)
    if len(palette) > _PALETTE_SIZE or not allows_palette:
        low, high = int(palette[0]), int(palette[-1])
        assert high - low < 256, f"the fast format cannot hold weights from {low} to {high}"
        offset = max(-128 - low, 0) + min(127 - high, 0)
        header, body = 1 | (offset & 0xFF) << 104, (values + offset).astype(np.int8)
    else:
        is_small = len(palette) <= _SMALL_PALETTE_SIZE
        entries = (abs(value) << 1 | (value < 0) for value in palette.tolist())
        header = is_small << 1 | sum(entry << 112 + 9 * index for index, entry in enumerate(entries))
        bit_count = 2 if is_small else 4
        body = (indices.reshape(-1, 8 // bit_count) << np.arange(0, 8, bit_count)).sum(axis=1).astype(np.uint8)
    return header.to_bytes(_FAST_ALIGNMENT, "little") + body.tobytes().ljust(
        round_up(body.size, _FAST_ALIGNMENT), b"\0"
    )
