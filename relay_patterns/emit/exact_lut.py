"""Computes any function of int16 values exactly, as an interpolated LUT plus residuals from a packed bit stream.

The inputs form blocks of 256. Each block has a minimum residual, and a field width that is 0 if all its residuals are
equal. The stream is stored in int32 LUTs, of which every input reads one word.
"""

from typing import NamedTuple

import numpy as np

from relay_patterns.emit import alu
from relay_patterns.emit.builder import LayerBuilder
from tir_passes.hardware.accelerator import Op
from tir_passes.ir.views import Array, View

_BLOCK_BITS, _SEGMENT_BITS, _WORD_INDEX_BITS = 8, 7, 5
_MIN_INPUT = -(1 << 15)
_FIELD_WIDTHS = np.array([0, 1, 2, 4, 8, 16])  # These divide 32, so no field spans two words.
_WORDS_PER_LUT = 254  # The first and last entries are 0, for the indices that belong to other LUTs.


class PackedFunction(NamedTuple):
    lut_entries: Array
    minima: Array  # One for each block, like `widths` and `origins`.
    widths: Array
    origins: Array  # The field of the input `x` starts at bit `origin + width * x`.
    words: Array

    @property
    def lut_count(self) -> int:
        return -(-len(self.words) // _WORDS_PER_LUT)


def pack_function(results: Array) -> PackedFunction | None:
    """Pack the 65,536 `results` of a function, or return None if the residuals of a block exceed 16 bits."""
    results = results.astype(np.int64)
    entries = np.append(results[:: 1 << _SEGMENT_BITS], results[-1])
    for index in range(1, len(entries)):  # The slope of a segment is an int16.
        entries[index] = np.clip(entries[index], entries[index - 1] - 32767, entries[index - 1] + 32767)
    steps = (np.diff(entries)[:, None] * np.arange(1 << _SEGMENT_BITS) + (1 << _SEGMENT_BITS - 1)) >> _SEGMENT_BITS
    residuals = (results - (entries[:-1, None] + steps).ravel()).reshape(-1, 1 << _BLOCK_BITS)
    minima, spans = residuals.min(axis=1), np.ptp(residuals, axis=1)
    if spans.max() >> _FIELD_WIDTHS[-1]:
        return None
    widths = _FIELD_WIDTHS[np.searchsorted(1 << _FIELD_WIDTHS, spans, side="right")]
    bits = [
        (block[:, None] >> np.arange(width) & 1).ravel()
        for block, width in zip(residuals - minima[:, None], widths, strict=True)
    ]
    starts = (np.cumsum(widths) - widths) << _BLOCK_BITS
    origins = starts - widths * (_MIN_INPUT + (np.arange(len(widths)) << _BLOCK_BITS))
    words = np.packbits(np.concatenate(bits), bitorder="little").view("<i4")
    return PackedFunction(
        entries.astype(np.int16), *(values.astype(np.int32) for values in (minima, widths, origins, words))
    )


def emit_residuals(builder: LayerBuilder, x: View, function: PackedFunction) -> View:
    """Emit the int32 difference between `function` and its interpolated LUT."""
    x = alu.emit_widening_cast(builder, x, "int32")
    minima, widths, origins = (
        alu.emit_binned_lookup(builder, x, _MIN_INPUT, _BLOCK_BITS, lut)
        for lut in (function.minima, function.widths, function.origins)
    )
    positions = alu.emit_binary(builder, Op.ADD, alu.emit_binary(builder, Op.MUL, x, widths), origins)
    word = None
    for start in range(0, len(function.words), _WORDS_PER_LUT):
        words = function.words[start : start + _WORDS_PER_LUT]
        lut = np.pad(words, (1, _WORDS_PER_LUT + 1 - len(words)))
        term = alu.emit_binned_lookup(builder, positions, start - 1 << _WORD_INDEX_BITS, _WORD_INDEX_BITS, lut)
        word = alu.emit_binary(builder, Op.ADD, word, term) if word else term
    if word is None:
        return minima
    fields = _emit_floor_shift(builder, word, _emit_low_bits(builder, positions, _WORD_INDEX_BITS))
    return alu.emit_binary(builder, Op.ADD, _emit_low_bits(builder, fields, widths), minima)


def _emit_floor_shift(builder: LayerBuilder, x: View, bits: View | int) -> View:
    """Emit `x >> bits`, by cancelling the rounding offset that SHR adds."""
    if isinstance(bits, int):
        return alu.emit_shift_right(builder, alu.emit_binary(builder, Op.SUB, x, 1 << bits - 1), bits)
    offsets = alu.emit_shift_right(builder, -(1 << 30), alu.emit_binary(builder, Op.SUB, 31, bits))
    return alu.emit_shift_right(builder, alu.emit_binary(builder, Op.ADD, x, offsets), bits)


def _emit_low_bits(builder: LayerBuilder, x: View, bits: View | int) -> View:
    return alu.emit_binary(
        builder, Op.SUB, x, alu.emit_binary(builder, Op.SHL, _emit_floor_shift(builder, x, bits), bits)
    )
