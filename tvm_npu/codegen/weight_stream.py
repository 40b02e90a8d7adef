"""Compresses weights into the NPU's standard stream format, without a palette.

A stream is a sequence of slices. Each codes its weights raw or in a Golomb-Rice code, with or without runs of zeros.
Zero runs cost every other weight a bit, so they pay only near the padding of a layer's depth. Choosing the code slice
by slice makes such layers up to a tenth smaller than Vela's encoder does, which chooses for a whole palette.
"""

import itertools
from typing import NamedTuple

import numpy as np

from tir_passes.ir.views import Array
from tir_passes.support.integer_math import ceil_div

_SECTION_SIZE = 64  # Weights. Slices start at multiples of this, as short as Vela's shortest.
_MAX_SLICE_SECTIONS = 256  # The header counts fewer than 32,768 weights.
_SLICE_OVERHEAD_BITS = 48  # The header, and on average half a chunk of padding.
_HEADER_BITS = 36
_CHUNK_SYMBOLS = 12
_MAX_QUOTIENT = 31
_MAX_WEIGHT_LEAD = 8  # The decoder reads no weight chunk while it has this many more weights than zero runs.
_PALETTE_SIZE = 32
_MIN_PALETTE_GAIN = 1.05  # The factor in size from which a stream is better left to an encoder with palettes.
_NO_ZERO_RUNS, _END_OF_STREAM, _RAW = 6, 7, 7  # Values of the header's divisor fields.
_DIVISORS = np.arange(6)  # As powers of two.
_STREAM_ALIGNMENT_BITS = 128


class _Slices(NamedTuple):
    start: Array
    divisor: Array  # The bits of a weight's remainder, which are all its bits in a raw slice.
    is_raw: Array
    has_zero_runs: Array


class _Chunks(NamedTuple):
    """The unary quotients of a sequence of values, in chunks that start anew in each slice."""

    symbols: Array  # Of shape (chunks, _CHUNK_SYMBOLS).
    slice_starts: Array  # The first chunk of each slice, and then the chunk count.
    value_chunks: Array  # The chunk in which each value ends,
    value_counts: Array  # and how many values end in each chunk.


def benefits_from_palette(weights: Array) -> bool:
    """Return whether numbering the weights by frequency shortens their codes, as it does for clustered weights."""
    counts = np.bincount(_to_codes(weights).reshape(-1))[1:]
    counts = counts[np.flatnonzero(counts)[0] :] if counts.any() else counts
    indices = np.arange(len(counts))
    ranked_bits, plain_bits = (
        min((frequencies * ((indices >> divisor) + 1 + divisor)).sum() for divisor in _DIVISORS)
        for frequencies in (np.sort(counts)[::-1], counts)
    )
    return bool(np.count_nonzero(counts) <= _PALETTE_SIZE or plain_bits > _MIN_PALETTE_GAIN * ranked_bits)


def compress_weight_stream(weights: Array) -> bytes:
    """Compress int16 `weights` in stream order. Their count is a multiple of _SECTION_SIZE."""
    codes = _to_codes(weights)
    slices = _choose_slices(codes)
    lengths = np.diff(slices.start, append=len(codes))
    is_coded = (codes != 0) | ~np.repeat(slices.has_zero_runs, lengths)
    is_coded[slices.start] = True  # A slice has at least one weight.
    positions = np.flatnonzero(is_coded)
    first_values = np.searchsorted(positions, slices.start)
    value_counts = np.diff(first_values, append=len(positions))
    values, divisors = codes[positions], np.repeat(slices.divisor.astype(np.uint16), value_counts)
    quotients = values >> divisors
    weight_chunks = _pack_quotients((quotients >> 1) + 1, quotients & 1, 2, value_counts)

    # Each weight is followed by a run of zeros, and the first is also preceded by one, which is empty.
    in_run_slice = np.repeat(slices.has_zero_runs, value_counts)
    run_counts = (value_counts + 1) * slices.has_zero_runs
    runs = (np.diff(positions, append=len(codes)) - 1)[in_run_slice]
    runs = np.insert(runs, (np.cumsum(value_counts * slices.has_zero_runs) - value_counts)[slices.has_zero_runs], 0)
    run_divisors = _choose_run_divisors(runs, run_counts)
    run_bits = np.repeat(run_divisors, run_counts)
    run_chunks = _pack_quotients((runs >> run_bits) + 1, 0, 1, run_counts)

    header_steps, weight_steps, run_steps = _interleave_chunks(weight_chunks, run_chunks)
    chunk_counts = np.diff(weight_chunks.slice_starts)
    is_unary, nonzero_bits = np.repeat(~slices.is_raw, chunk_counts), _pack_chunks(weight_chunks.symbols)
    # Each step of the decoder reads these fields: header, weight unary 0, run unary, weight unary 1, and the weight
    # and run remainders of the step before.
    widths = np.zeros((weight_steps[-1] + 2 + len(run_steps), 6), np.int64)
    widths[header_steps, 0] = _HEADER_BITS
    widths[weight_steps, 1] = _CHUNK_SYMBOLS * is_unary
    widths[run_steps, 2] = _CHUNK_SYMBOLS
    widths[weight_steps, 3] = np.bitwise_count(nonzero_bits)
    widths[weight_steps + 1, 4] = weight_chunks.value_counts * np.repeat(slices.divisor, chunk_counts)
    widths[run_steps + 1, 5] = run_chunks.value_counts * np.repeat(run_divisors, np.diff(run_chunks.slice_starts))
    offsets = np.cumsum(widths).reshape(widths.shape) - widths

    zero_divisor = np.where(slices.has_zero_runs, run_divisors, _NO_ZERO_RUNS)
    # The header starts a new, empty palette, whose entry width is that of a raw weight.
    header = zero_divisor | (value_counts - 1) << 3 | np.where(slices.is_raw, _RAW, slices.divisor) << 18
    palette_header = 1 | np.where(slices.is_raw, slices.divisor - 2, 7) << 11
    fields = [
        (offsets[header_steps, 0], header),
        (offsets[header_steps, 0] + 22, palette_header),
        (offsets[weight_steps, 1], nonzero_bits),
        (offsets[run_steps, 2], _pack_chunks(run_chunks.symbols)),
        (offsets[weight_steps, 3], _extract_bits(_pack_chunks(weight_chunks.symbols >> 1), nonzero_bits)),
        (_locate_remainders(offsets[weight_steps + 1, 4], weight_chunks, divisors), values - (quotients << divisors)),
        (_locate_remainders(offsets[run_steps + 1, 5], run_chunks, run_bits), runs & (1 << run_bits) - 1),
    ]
    return _pack_fields(fields, int(widths.sum()))


def _to_codes(weights: Array) -> Array:
    """Return the magnitudes with the sign as lowest bit."""
    return np.asarray(np.abs(weights) << 1 | (weights < 0), np.uint16)


def _choose_slices(codes: Array) -> _Slices:
    """Split `codes` recursively in halves wherever that saves more than a slice's overhead."""
    sections = codes.reshape(-1, _SECTION_SIZE)
    raw_bits, zero_counts = max(2, int(codes.max()).bit_length()), (sections == 0).sum(axis=1)
    rice_bits = np.array([(sections >> d).sum(axis=1, dtype=np.uint16) + _SECTION_SIZE * (1.0 + d) for d in range(6)])
    rice_bits[sections.max(axis=1) >> _DIVISORS[:, None] > _MAX_QUOTIENT] = np.inf
    run_bits = np.minimum(_SECTION_SIZE, 3 * (_SECTION_SIZE - zero_counts) + zero_counts / 4)
    with_runs = rice_bits - zero_counts * (1 + _DIVISORS[:, None]) + run_bits
    # One row for each code: Rice codes, raw, then Rice codes with zero runs.
    bits = np.vstack([rice_bits, np.full(len(sections), raw_bits * _SECTION_SIZE), with_runs])
    bits = np.hstack([bits, np.zeros((len(bits), -len(sections) % _MAX_SLICE_SECTIONS))])
    modes, split_bits = bits.argmin(axis=0), bits.min(axis=0) + _SLICE_OVERHEAD_BITS
    while bits.shape[1] * _MAX_SLICE_SECTIONS > len(modes):
        bits, split_bits = bits[:, ::2] + bits[:, 1::2], split_bits[::2] + split_bits[1::2]
        whole_bits = bits.min(axis=0) + _SLICE_OVERHEAD_BITS
        is_merged = whole_bits <= split_bits
        modes.reshape(len(is_merged), -1)[is_merged] = bits.argmin(axis=0)[is_merged, None]
        split_bits = np.minimum(whole_bits, split_bits)
    is_start = np.diff(modes[: len(sections)], prepend=-1) != 0
    is_start[::_MAX_SLICE_SECTIONS] = True
    starts = np.flatnonzero(is_start)
    modes, raw_mode = modes[starts], len(_DIVISORS)
    divisors = np.where(modes == raw_mode, raw_bits, modes % (raw_mode + 1))
    return _Slices(starts * _SECTION_SIZE, divisors, modes == raw_mode, modes > raw_mode)


def _choose_run_divisors(runs: Array, counts: Array) -> Array:
    """Return the best divisor for each slice's runs, of the three whose chunks have _CHUNK_SYMBOLS symbols."""
    slice_indices = np.repeat(np.arange(len(counts)), counts)
    return np.asarray(np.argmin([np.bincount(slice_indices, (runs >> d) + d, len(counts)) for d in range(3)], axis=0))


def _pack_quotients(lengths: Array, last_symbols: Array | int, filler: int, value_counts: Array) -> _Chunks:
    """Write each value as `lengths` - 1 fillers and its last symbol. Slices hold `value_counts` values."""
    ends = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    boundaries = ends[np.concatenate([[0], np.cumsum(value_counts)])]
    symbol_counts = np.diff(boundaries)
    slice_starts = np.concatenate([[0], np.cumsum(ceil_div(symbol_counts, _CHUNK_SYMBOLS))])
    last_positions = ends[1:] + np.repeat(_CHUNK_SYMBOLS * slice_starts[:-1] - boundaries[:-1] - 1, value_counts)
    symbols = np.full((slice_starts[-1], _CHUNK_SYMBOLS), filler, np.uint8)
    symbols.reshape(-1)[last_positions] = last_symbols
    is_used = symbol_counts > 0
    symbols[slice_starts[1:][is_used] - 1] *= (
        np.arange(_CHUNK_SYMBOLS) <= (symbol_counts[is_used, None] - 1) % _CHUNK_SYMBOLS
    )
    value_chunks = last_positions // _CHUNK_SYMBOLS
    return _Chunks(symbols, slice_starts, value_chunks, np.bincount(value_chunks, minlength=len(symbols)))


def _pack_chunks(symbols: Array) -> Array:
    """Return a word for each chunk, in which bit i is set if symbol i is not 0."""
    return np.packbits(symbols, axis=1, bitorder="little").view("<u2")[:, 0]


def _extract_bits(words: Array, masks: Array) -> Array:
    """Return the bits of each word that its mask selects, packed from bit 0 up. `words` has no other bits set."""
    result = np.zeros_like(words)
    for bit in reversed(range(_CHUNK_SYMBOLS)):
        result = result << (masks >> bit & 1) | words >> bit & 1
    return result


def _interleave_chunks(weights: _Chunks, runs: _Chunks) -> tuple[Array, Array, Array]:
    """Return the decoder's step for each header, each weight chunk and each run chunk."""
    header_steps: list[int] = []
    weight_steps: list[int] = []
    run_steps: list[int] = []
    weight_counts, run_counts, step = weights.value_counts.tolist(), runs.value_counts.tolist(), 0
    slices = zip(*(itertools.pairwise(chunks.slice_starts.tolist()) for chunks in (weights, runs)), strict=True)
    for (weight, weight_end), (run, run_end) in slices:
        header_steps.append(step)
        lead = 0
        while run < run_end:
            reads_weights, reads_runs = lead < _MAX_WEIGHT_LEAD and weight < weight_end, lead >= 0
            if reads_weights:
                weight_steps.append(step)
                lead, weight = lead + weight_counts[weight], weight + 1
            if reads_runs:
                run_steps.append(step)
                lead, run = lead - run_counts[run], run + 1
            step += 1
        weight_steps += range(step, step + weight_end - weight)
        step += weight_end - weight + 1
    return np.array(header_steps), np.array(weight_steps), np.array(run_steps, int)


def _locate_remainders(chunk_offsets: Array, chunks: _Chunks, bit_counts: Array) -> Array:
    first_values = np.cumsum(chunks.value_counts) - chunks.value_counts
    ranks = np.arange(len(bit_counts)) - first_values[chunks.value_chunks]
    return np.asarray(chunk_offsets[chunks.value_chunks] + ranks * bit_counts)


def _pack_fields(fields: list[tuple[Array, Array]], bit_count: int) -> bytes:
    """Write (bit offsets, values below 2**21) from the lowest bit up, and end the stream with ones."""
    word_count = (
        ceil_div(bit_count + _END_OF_STREAM.bit_length(), _STREAM_ALIGNMENT_BITS) * _STREAM_ALIGNMENT_BITS // 32
    )
    # The fields do not overlap, so their sum in each word is exact in float64.
    sums = sum(
        np.bincount(offsets >> 5, values.astype(np.int64) << (offsets & 31), word_count) for offsets, values in fields
    )
    words = np.asarray(sums).astype(np.int64)
    words[1:] += words[:-1] >> 32
    words[bit_count >> 5] |= -1 << (bit_count & 31)
    words[(bit_count >> 5) + 1 :] = -1
    return words.astype("<u4").tobytes()
