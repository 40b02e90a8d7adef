"""Folds width into channels, because layers with few channels underuse the 8-channel MAC array."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tir_passes.hardware.accelerator import BRICK_DEPTH, Op, Rounding
from tir_passes.hardware.system import System
from tir_passes.ir.layers import CpuLayer, Layer, Network, Weights, Window
from tir_passes.ir.views import Role, View
from tir_passes.rewrites.costs import RewriteCosts
from tir_passes.rewrites.mutator import create_temporary, replace_layers
from tir_passes.rewrites.orientation import reshape_views
from tir_passes.support.integer_math import ceil_div

_MAX_CYCLE_RATIO = 0.95  # Require a 5% gain, because folding enlarges the weights and rules out some later rewrites.
_MAX_FOLDED_DEPTH = 64  # channels


def fold_width_into_channels(network: Network, system: System) -> Network:
    costs = RewriteCosts(network, system)
    generators = _generate_reshaped_pointwise, _generate_folded_convolutions, _generate_im2col_convolutions
    changes: dict[Layer | CpuLayer, Sequence[Layer]] = {}
    for layer in network.layers:
        if isinstance(layer, Layer):
            equivalents = (equivalent for generate in generators for equivalent in generate(layer))
            changes[layer] = costs.select_fastest([layer], equivalents, _MAX_CYCLE_RATIO)
    return replace_layers(network, changes)


def _generate_reshaped_pointwise(layer: Layer) -> Iterator[list[Layer]]:
    """Yield equivalents of a pointwise layer whose rows are regrouped into pixels of more channels."""
    h, w, c = layer.ofm.shape
    if (
        not layer.is_pointwise
        or c == BRICK_DEPTH
        or (c % BRICK_DEPTH == 0 and layer.ofm.buffer.role == Role.TEMPORARY)
        or any(view.shape[1:] != (w, c) and view.size > 1 for view in layer.inputs)
    ):
        return

    def get_folded_shape(depth: int, view: View) -> tuple[int, int, int]:
        return (view.shape[0], w * c // depth, depth) if view.size > 1 else (1, 1, 1)

    if layer.ifm.shape[0] == h:
        depths = [d for d in range(c + 1, 2 * _MAX_FOLDED_DEPTH + 1) if w * c % d == 0]
        depths = sorted(depths, key=lambda d: (ceil_div(d, BRICK_DEPTH) * BRICK_DEPTH / d, d))[:2]
        # NHWC is written one brick of a pixel at a time, so only pixels of one brick fill whole bursts.
        for depth in [*depths, BRICK_DEPTH] if c > BRICK_DEPTH and w * c % BRICK_DEPTH == 0 else depths:
            if reshaped := reshape_views(layer, functools.partial(get_folded_shape, depth)):
                yield [reshaped]


def _is_low_depth_convolution(layer: Layer) -> bool:
    is_regular = layer.op == Op.CONV and not layer.window.upscale and layer.window.dilation == (1, 1)
    return is_regular and (layer.ifm.shape[2] < BRICK_DEPTH or layer.ofm.shape[2] < 8)


def _generate_folded_convolutions(layer: Layer) -> Iterator[list[Layer]]:
    """Yield equivalents that merge `fold` input columns, and `group` output columns, into one pixel."""
    if not _is_low_depth_convolution(layer) or not layer.weights:
        return
    (height, width), (_, stride), (top, left) = layer.window.size, layer.window.stride, layer.window.pad_before
    (_, ifm_w, ifm_c), (_, ofm_w, ofm_c) = layer.ifm.shape, layer.ofm.shape
    for group in (1, 2, 4, 8):
        fold = group * stride
        too_deep = fold * ifm_c > _MAX_FOLDED_DEPTH or (group > 1 and group * ofm_c > _MAX_FOLDED_DEPTH)
        if fold == 1 or ifm_w % fold or ofm_w % group or too_deep:
            continue
        ifm, ofm = _merge_columns(layer.ifm, fold), _merge_columns(layer.ofm, group)
        if ifm is None or ofm is None:
            continue
        pad = ceil_div(left, fold)
        start = pad * fold - left
        taps = ceil_div(start + (group - 1) * stride + width, fold)
        values = np.zeros((group, ofm_c, height, taps * fold, ifm_c), np.int16)
        for column in range(group):
            values[column, :, :, start + column * stride :][:, :, :width] = layer.weights.values
        original_weights = layer.weights
        scales = (
            np.tile(array, group)
            for array in (original_weights.bias, original_weights.multiplier, original_weights.shift)
        )
        weights = Weights(values.reshape(group * ofm_c, height, taps, fold * ifm_c), *scales)
        window = Window((height, taps), (layer.window.stride[0], 1), pad_before=(top, pad))
        yield [replace(layer, ifm=ifm, ofm=ofm, window=window, weights=weights)]


def _merge_columns(view: View, count: int) -> View | None:
    merged = view.try_reshape((view.shape[0], view.shape[1] // count, view.shape[2] * count))
    return merged if merged and (merged.shape[2] == 1 or merged.strides[2] == 1) else None


def _generate_im2col_convolutions(layer: Layer) -> Iterator[list[Layer]]:
    """Yield an im2col convolution that moves window columns into channels, then one with fewer taps."""
    if not _is_low_depth_convolution(layer) or not layer.weights:
        return
    (height, width), (stride_y, _) = layer.window.size, layer.window.stride
    for row_count in (1, 2) if stride_y == 1 else (stride_y,):  # The NPU's dilation is at most 2.
        if height > row_count and 1 < row_count * width <= _MAX_FOLDED_DEPTH // layer.ifm.shape[2]:
            yield _gather_windows(layer, layer.weights, row_count)


def _gather_windows(layer: Layer, weights: Weights, row_count: int) -> list[Layer]:
    """Return a layer that gathers `row_count` rows of each window into a pixel, and `layer` on those pixels."""
    (height, width), (stride_y, stride_x), (top, left) = layer.window.size, layer.window.stride, layer.window.pad_before
    ifm_h, _, ifm_c = layer.ifm.shape
    depth, dilation = row_count * width * ifm_c, row_count // stride_y
    # The first gathered pixel starts this far above the input. Those above it hold only padding.
    gather_top = top % stride_y + min(top, dilation - 1)
    shape = (ceil_div(ifm_h + gather_top, stride_y), layer.ofm.shape[1], depth)
    columns = create_temporary(layer, shape, layer.ifm.dtype)
    identity = np.eye(depth, dtype=np.int16).reshape(depth, row_count, width, ifm_c)
    identity_weights = Weights(identity, np.zeros(depth, np.int64), np.full(depth, 1 << 14), np.full(depth, 14))
    window = Window((row_count, width), (stride_y, stride_x), pad_before=(gather_top, left))
    zero_point = layer.ifm_zero_point
    gather = Layer(
        layer.source,
        Op.CONV,
        layer.ifm,
        columns,
        ifm_zero_point=zero_point,
        ofm_zero_point=zero_point,
        window=window,
        weights=identity_weights,
        rounding=Rounding.NATURAL,
    )
    taps = ceil_div(height, row_count)
    values = np.zeros((layer.ofm.shape[2], taps * row_count, width, ifm_c), np.int16)
    values[:, :height] = weights.values
    window = Window((taps, 1), dilation=(dilation, 1), pad_before=((top - gather_top) // stride_y, 0))
    weights = replace(weights, values=values.reshape(-1, taps, 1, depth))
    return [gather, replace(layer, ifm=columns, window=window, weights=weights)]
