"""Rewrites that avoid materializing all rows, or all channels, of a large feature map."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tir_passes.hardware.accelerator import BRICK_DEPTH, ELEMENTWISE, REDUCES_DEPTH, Op, Rounding
from tir_passes.ir.layers import CpuLayer, Layer, Network, Scale, Weights, Window
from tir_passes.ir.views import Role, View
from tir_passes.rewrites.mutator import BufferUses, create_temporary, replace_layers
from tir_passes.support.integer_math import ceil_div, round_up
from tir_passes.te.access import crop_layer

_MAX_SUMMANDS = 128  # The number of 8-bit differences that cannot overflow a 16-bit sum.
_MAX_PARTIAL_SUMS = 4096  # The number of taps in one window.
_MAX_STRIDE = 3
_MAX_DEPTH_SLICES = 8


def split_global_means(network: Network, min_bytes: int, as_tree: bool = False) -> Network:
    """Split global means of at least `min_bytes` into partial sums that can be cascaded.

    With `as_tree`, each row is summed alone and the sums are reduced further, which takes more kernels and less SRAM.
    """
    uses = BufferUses(network)
    changes: dict[Layer | CpuLayer, Sequence[Layer]] = {}
    for layer in network.layers:
        if not isinstance(layer, Layer) or layer.op != Op.AVERAGE_POOL or layer.scale is None:
            continue
        is_global = layer.window.size == layer.ifm.shape[:2] and layer.window.pad_before == (0, 0)
        is_global &= layer.ofm.shape[:2] == (1, 1)
        ifm = _reshape_signal_to_rows(layer.ifm)
        (h, w, _), buffer = ifm.shape, ifm.buffer
        is_sole_reader = buffer.role == Role.TEMPORARY and uses.readers[buffer] == [layer]
        is_profitable = (
            buffer.nbytes >= min_bytes
            and w > 1
            and 2 * _MAX_STRIDE <= h <= _MAX_PARTIAL_SUMS // ceil_div(w, _MAX_SUMMANDS)
        )
        if is_global and is_sole_reader and is_profitable and not layer.window.upscale and layer.ifm.itemsize == 1:
            changes[layer] = list(_emit_partial_sums(replace(layer, ifm=ifm), as_tree))
    return replace_layers(network, changes)


def _reshape_signal_to_rows(view: View) -> View:
    """Reshape a 1D signal so that three rows form a partial sum. Prefer power-of-two widths for dilation."""
    h, w, c = view.shape
    if min(h, w) > 1:
        return view
    widths = [width for width in range(1, _MAX_SUMMANDS // _MAX_STRIDE + 1) if h * w % width == 0]
    width = max(widths, key=lambda width: (min(width & -width, 8), width))
    return view.try_reshape((h * w // width, width, c)) or view


def _emit_partial_sums(mean: Layer, as_tree: bool) -> Iterator[Layer]:
    """Yield `mean` as depthwise layers, since a windowed pool cannot change the data type."""
    h, w, c = mean.ifm.shape
    tile_count = ceil_div(w, _MAX_SUMMANDS)
    width = ceil_div(w, tile_count)
    rows = 1 if as_tree else min(_MAX_STRIDE, _MAX_SUMMANDS // width)
    sums = create_temporary(mean, (ceil_div(h, rows), tile_count, c), "int16")
    for tile in range(tile_count):
        ifm = mean.ifm[:, tile * width : (tile + 1) * width]
        window = Window((rows, ifm.shape[1]), (rows, 1))
        partial_sum = Layer(
            mean.source, Op.DEPTHWISE, ifm, sums[:, tile : tile + 1], ifm_zero_point=mean.ifm_zero_point, window=window
        )
        yield replace(partial_sum, weights=_make_unit_weights(c, window, Scale()), rounding=Rounding.NATURAL)
    summand_count = rows * width
    while as_tree and sums.shape[0] > _MAX_STRIDE and (summand_count := summand_count * _MAX_STRIDE) <= _MAX_SUMMANDS:
        window = Window((_MAX_STRIDE, 1), (_MAX_STRIDE, 1))
        reduced = create_temporary(mean, (ceil_div(sums.shape[0], _MAX_STRIDE), tile_count, c), "int16")
        weights = _make_unit_weights(c, window, Scale())
        yield Layer(mean.source, Op.DEPTHWISE, sums, reduced, window=window, weights=weights, rounding=Rounding.NATURAL)
        sums = reduced
    window, row = Window((1, sums.shape[0] * tile_count)), sums.try_reshape((1, sums.shape[0] * tile_count, c))
    assert row and mean.scale
    yield replace(
        mean,
        op=Op.DEPTHWISE,
        ifm=row,
        ifm_zero_point=0,
        window=window,
        weights=_make_unit_weights(c, window, mean.scale),
    )


def _make_unit_weights(channels: int, window: Window, scale: Scale) -> Weights:
    bias, multiplier, shift = (np.full(channels, value, np.int64) for value in (0, *scale))
    return Weights(np.ones((channels, *window.size, 1), np.int16), bias, multiplier, shift)


def split_expansion_depth(network: Network, min_bytes: int) -> Network:
    """Split an expanding convolution and the following depthwise layer into channel slices.

    Their input and output are then fully materialized, but the intermediate feature map shrinks, and each weight is
    read once.
    """
    uses = BufferUses(network)
    changes: dict[Layer | CpuLayer, Sequence[Layer]] = {}
    for expand in network.layers:
        reader = uses.find_sole_reader(expand)
        if (
            not (reader and isinstance(expand, Layer) and expand.op == Op.CONV)
            or reader.op in REDUCES_DEPTH | ELEMENTWISE
        ):
            continue
        h, w, c = expand.ofm.shape
        depth = round_up(ceil_div(c, _MAX_DEPTH_SLICES), BRICK_DEPTH)
        rolling_bytes = min(h, reader.window.extent[0]) * w * c * expand.ofm.itemsize
        smaller, larger = sorted(view.size * view.itemsize for view in (expand.ifm, reader.ofm))
        if (
            smaller + rolling_bytes * depth // c < rolling_bytes
            and larger + rolling_bytes >= min_bytes
            and reader.ofm.shape[0] > 1
        ):
            changes |= {expand: [], reader: list(_emit_depth_slices(expand, reader, depth))}
    return replace_layers(network, changes)


def _emit_depth_slices(expand: Layer, reader: Layer, depth: int) -> Iterator[Layer]:
    h, w, c = expand.ofm.shape
    for start in range(0, c, depth):
        end = min(start + depth, c)
        intermediate = create_temporary(expand, (h, w, end - start), expand.ofm.dtype)
        yield replace(crop_layer(expand, 2, start, end), ofm=intermediate)
        yield replace(crop_layer(reader, 2, start, end), ifm=intermediate)
