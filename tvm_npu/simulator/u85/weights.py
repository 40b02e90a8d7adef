"""Decodes the weight streams and scale records of Ethos-U85 into arrays."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from tir_passes.hardware.accelerator import SUB_KERNEL_SIZE, Op, WeightFormat
from tir_passes.support.integer_math import ceil_div, round_up
from tvm_npu.simulator.commands import StreamError
from tvm_npu.simulator.jobs import split_axis
from tvm_npu.simulator.memory import Array, Memory
from tvm_npu.simulator.u85.kernel import U85Kernel
from tvm_npu.simulator.vela import decompress_weights
from tvm_npu.simulator.weights import Scales, Weights, check_weight_count, read_streams

_INTERLEAVED_CHANNELS = 4  # OFM channels go to the weight decoders in turn, this many at a time.
_FAST_WORD_BYTES = 32  # The size of the fast format's header, and the multiple that its values are padded to.
_RECORD_32 = np.dtype([("bias", "<i4"), ("multiplier", "<u4"), ("shift", "<u2")])
_RECORD_48 = np.dtype([("bias_low", "<u4"), ("bias", "<i2"), ("multiplier", "<u2"), ("shift", "<u2")])


class _WeightLayout(NamedTuple):
    """The parameters that determine the order of a kernel's weights."""

    shape: tuple[int, int, int, int]  # As `Weights.values`.
    sub_kernel: tuple[int, int]  # In taps.
    phases: tuple[int, int]  # The stride that splits the taps of a sub-kernel.
    ofm_block: int  # This and the next four are depths.
    ofm_micro_block: int
    ifm_block: int
    ifm_pass: int  # The IFM channels of one pass over the taps.
    ifm_group: int  # The consecutive IFM channels of one OFM channel.
    tap_group: int  # A sub-kernel is padded to a multiple of this many taps,
    tap_group_padding: int  # and each such group is followed by this many zero taps.
    decoder_count: int
    weight_format: WeightFormat


class ConstantReader:
    """Decodes weights and scales, cached by content, since all stripes of a layer read the same streams."""

    def __init__(self) -> None:
        self._get_weights = functools.cache(_decode_weights)
        self._get_scales = functools.cache(_decode_scales)

    def read_constants(self, kernel: U85Kernel, memory: Memory) -> tuple[Weights, Scales]:
        return self.read_weights(kernel, memory), self.read_scales(kernel, memory)

    def read_weights(self, kernel: U85Kernel, memory: Memory) -> Weights:
        return self._get_weights(read_streams(kernel.weights, memory), _get_weight_layout(kernel))

    def read_scales(self, kernel: U85Kernel, memory: Memory) -> Scales:
        [stream] = read_streams(kernel.scales, memory)
        return self._get_scales(stream, kernel.shape.ofm.shape.c, kernel.shape.has_wide_accumulator)


def _get_weight_layout(kernel: U85Kernel) -> _WeightLayout:
    shape, mac_count = kernel.shape, kernel.config.mac_count
    is_16bit, is_sparse = shape.ifm.element_bytes == 2, WeightFormat.SPARSE in shape.weight_format
    phases, tap_group, tap_group_padding = (1, 1), 1, 0
    if shape.op == Op.DEPTHWISE:
        ifm_depth = ifm_block = ifm_pass = ifm_group = 1
        phases, tap_group = shape.stride, 10
        tap_group_padding = 6 if mac_count >= 1024 else 2 if mac_count == 512 or is_16bit else 0
    else:
        ifm_depth, ifm_group = shape.ifm.shape.c, 16 if is_sparse else 8
        ifm_block = ifm_pass = kernel.ifm_block_depth
        if shape.is_part_kernel_first:
            phases, tap_group = shape.stride, 10 if is_16bit or is_sparse else 5
            ifm_pass = ifm_group if is_16bit else ifm_block
    return _WeightLayout(
        (*shape.taps, ifm_depth, shape.ofm.shape.c),
        (SUB_KERNEL_SIZE // shape.dilation[0], SUB_KERNEL_SIZE // shape.dilation[1]),
        phases,
        shape.block.c,
        kernel.micro_block.c,
        ifm_block,
        ifm_pass,
        ifm_group,
        tap_group,
        tap_group_padding,
        kernel.config.decoder_count,
        shape.weight_format,
    )


def _decode_weights(streams: tuple[bytes, ...], layout: _WeightLayout) -> Weights:
    count, decoder_count = _count_stream_weights(layout), layout.decoder_count
    if WeightFormat.FAST in layout.weight_format:  # One stream holds a tap group of each decoder in turn.
        group_size = layout.ofm_micro_block * layout.ifm_pass * layout.tap_group // decoder_count
        by_decoder = list(_unpack_fast_stream(streams[0], count).reshape(-1, decoder_count, group_size).swapaxes(0, 1))
    else:
        by_decoder = [decompress_weights(stream) for stream in streams]
        for part in by_decoder:
            check_weight_count(len(part), count // decoder_count)
    run_length = _INTERLEAVED_CHANNELS * layout.ifm_group
    flat = np.stack([part.reshape(-1, run_length) for part in by_decoder], axis=1).ravel()
    values = _reorder_weights(flat, layout)
    if np.count_nonzero(values) != np.count_nonzero(flat):
        raise StreamError("has non-zero padding in its weight stream")
    if WeightFormat.SPARSE in layout.weight_format and (
        np.count_nonzero(flat.reshape(-1, 4), axis=1).max() > 2 or np.abs(flat).max() > 127
    ):
        raise StreamError("has weights that are not 2:4 sparse within -127 to 127")
    return Weights.from_values(values)


def _count_stream_weights(layout: _WeightLayout) -> int:
    """Return the number of weights in all streams, padding included."""
    height, width, ifm_depth, ofm_depth = layout.shape
    slot_count = sum(
        _get_tap_slots(y.stop - y.start, x.stop - x.start, layout)[1]
        for y in split_axis(height, layout.sub_kernel[0])
        for x in split_axis(width, layout.sub_kernel[1])
    )
    padded_depth = sum(
        round_up(c.stop - c.start, layout.ofm_micro_block) for c in split_axis(ofm_depth, layout.ofm_block)
    )
    return int(slot_count * round_up(ifm_depth, layout.ifm_pass) * padded_depth)


def _reorder_weights(flat: Array, layout: _WeightLayout) -> Array:
    """Return the weights of `flat`, which is in the order of a single decoder's stream, without the padding."""
    values = np.empty(layout.shape, np.int16)
    steps = (*layout.sub_kernel, layout.ifm_block, layout.ofm_block)
    rows, columns, ifm_blocks, ofm_blocks = map(split_axis, layout.shape, steps, strict=True)
    offset = 0
    for block_index, ofm_block in enumerate(ofm_blocks):
        for ifm_block, x, y in itertools.product(ifm_blocks[:: -1 if block_index % 2 else 1], columns, rows):
            part = values[y, x, ifm_block, ofm_block]
            height, width, ifm_depth, ofm_depth = part.shape
            slots, slot_count = _get_tap_slots(height, width, layout)
            pass_count, micro_block_count = (
                ceil_div(ifm_depth, layout.ifm_pass),
                ceil_div(ofm_depth, layout.ofm_micro_block),
            )
            size = pass_count * micro_block_count * slot_count * layout.ifm_pass * layout.ofm_micro_block
            stored = flat[offset : offset + size].reshape(
                pass_count, micro_block_count, slot_count, -1, layout.ofm_micro_block, layout.ifm_group
            )
            by_slot = stored.transpose(2, 0, 3, 5, 1, 4).reshape(slot_count, pass_count * layout.ifm_pass, -1)
            part[...] = by_slot[slots, :ifm_depth, :ofm_depth]
            offset += size
    return values


@functools.lru_cache(maxsize=256)
def _get_tap_slots(height: int, width: int, layout: _WeightLayout) -> tuple[Array, int]:
    """Return the stream slot of each tap of a sub-kernel, and the number of slots, padding included."""
    ranks = np.empty((height, width), np.intp)
    count = 0
    for y, x in itertools.product(*map(range, layout.phases)):
        phase = ranks[y :: layout.phases[0], x :: layout.phases[1]]
        phase[...] = np.arange(count, count + phase.size).reshape(phase.shape)
        phase[1::2] = phase[1::2, ::-1]  # Odd rows run from right to left.
        count += phase.size
    slot_count = ceil_div(count, layout.tap_group) * (layout.tap_group + layout.tap_group_padding)
    return ranks + ranks // layout.tap_group * layout.tap_group_padding, slot_count


def _unpack_fast_stream(stream: bytes, count: int) -> Array:
    """Return the `count` weights of a stream in the fast format: bytes with an offset, or indices into a palette."""
    header = int.from_bytes(stream[:_FAST_WORD_BYTES], "little")
    bits = 8 if header & 1 else 2 if header & 2 else 4
    expected_bytes = _FAST_WORD_BYTES + round_up(ceil_div(count * bits, 8), _FAST_WORD_BYTES)
    if len(stream) != expected_bytes:
        raise StreamError(f"needs {expected_bytes} bytes for {count} fast {bits}-bit weights, but has {len(stream)}")
    packed = np.frombuffer(stream, np.int8, offset=_FAST_WORD_BYTES)
    if bits == 8:
        return packed[:count].astype(np.int16) - int.from_bytes(stream[13:14], signed=True)
    entries = np.array([header >> 112 + 9 * index & 0x1FF for index in range(16)], np.int16)
    palette = np.where(entries & 1, -(entries >> 1), entries >> 1)  # The sign is the lowest bit.
    indices = packed[:, None] >> np.arange(0, 8, bits, dtype=np.int8) & (1 << bits) - 1
    return np.asarray(palette[indices.ravel()[:count]])


def _decode_scales(stream: bytes, depth: int, is_48bit: bool) -> Scales:
    records = np.frombuffer(stream, _RECORD_48 if is_48bit else _RECORD_32, depth)
    bias, multiplier, shift = (records[name].astype(np.int64) for name in Scales._fields)
    multiplier_bits = 15 if is_48bit else 31
    if multiplier.max() >> multiplier_bits or shift.max() > 63:
        raise StreamError(
            f"has a scale record whose multiplier exceeds {multiplier_bits} bits, or whose shift exceeds 63"
        )
    return Scales(bias << 32 | records["bias_low"] if is_48bit else bias, multiplier, shift)
