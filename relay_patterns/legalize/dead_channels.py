"""Eliminates dead channels: those that are constant for every input, or that only zero weights read.

Weight decay produces them in many ReLU networks, such as a quarter of MobileNetV2's first layer. A constant channel is
folded into its consumers' biases, so results stay bit-exact.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import numpy as np

from relay_patterns.emit.copies import CHANNEL_GROUP
from relay_patterns.ir.fixed_point import apply_scale, get_dtype_range
from relay_patterns.ops.linear.conv_lowering import make_uniform_weights
from tir_passes.hardware.accelerator import Op, Rounding
from tir_passes.ir.layers import CpuLayer, Layer, Network, Weights
from tir_passes.ir.views import Array, Buffer, Role, View
from tir_passes.rewrites.mutator import BufferUses, replace_layers
from tir_passes.support.integer_math import round_up
from tir_passes.te.access import has_padding

_CHANNELWISE_OPS = (Op.DEPTHWISE, Op.AVERAGE_POOL, Op.MAX_POOL)
_ACCUMULATOR_LIMIT = 1 << 30  # Below this, neither an accumulator nor its scaling overflows.


def eliminate_dead_channels(network: Network) -> Network:
    uses = BufferUses(network)
    ranges: dict[Buffer, Array] = {}  # The minimum and maximum of each channel.
    for layer in network.layers:
        if isinstance(layer, Layer) and _has_private_output(layer, uses):
            ranges[layer.ofm.buffer] = _compute_output_range(layer, ranges)
    rewritten = {layer: layer for layer in network.layers if isinstance(layer, Layer)}
    # Iterate in reverse, since a channel may be read only by channels that are dead themselves.
    for convolution in (layer for layer in reversed(rewritten) if layer.op == Op.CONV and layer.ofm.buffer in ranges):
        chain = _collect_channelwise_chain(convolution, uses, ranges)
        readers = [reader for reader in uses.readers[chain[-1].ofm.buffer] if isinstance(reader, Layer)]
        if readers and all(reader.op == Op.CONV for reader in readers):
            low, high = ranges[chain[-1].ofm.buffer]
            is_live = np.any([_find_live_channels(rewritten[reader], low, high) for reader in readers], axis=0)
            live_channels = np.sort(
                np.argsort(~is_live, kind="stable")[: round_up(max(int(is_live.sum()), 1), CHANNEL_GROUP)]
            )
            if len(live_channels) < len(is_live):
                pruned = _prune_channels(
                    [rewritten[layer] for layer in chain],
                    [rewritten[consumer] for consumer in readers],
                    live_channels,
                    low,
                )
                rewritten |= zip([*chain, *readers], pruned, strict=True)
    return replace_layers(network, {layer: [replacement] for layer, replacement in rewritten.items()})


def _has_private_output(layer: Layer, uses: BufferUses) -> bool:
    """Return whether only `layer` writes its temporary, and only NPU layers read it, at full depth."""
    ofm = layer.ofm

    def is_compatible_view(view: View) -> bool:
        return view.covers_buffer and (view.shape[2], view.dtype) == (ofm.shape[2], ofm.dtype)

    def is_compatible_reader(reader: Layer | CpuLayer) -> bool:
        return isinstance(reader, Layer) and all(
            is_compatible_view(operand) for operand in reader.inputs if operand.buffer is ofm.buffer
        )

    is_private = ofm.buffer.role == Role.TEMPORARY and uses.writers[ofm.buffer] == [layer]
    return is_private and ofm.covers_buffer and all(map(is_compatible_reader, uses.readers[ofm.buffer]))


def _collect_channelwise_chain(convolution: Layer, uses: BufferUses, private_buffers: Container[Buffer]) -> list[Layer]:
    """Return `convolution` and the channelwise layers that follow it."""
    chain = [convolution]
    while len(readers := uses.readers[chain[-1].ofm.buffer]) == 1 and isinstance(reader := readers[0], Layer):
        if reader.op not in _CHANNELWISE_OPS or reader.ofm.buffer not in private_buffers:
            break
        chain.append(reader)
    return chain


def _reads_padding(layer: Layer) -> bool:
    return bool(layer.window.upscale) or has_padding(layer)


def _compute_output_range(layer: Layer, ranges: dict[Buffer, Array]) -> Array:
    def get_dtype_bounds(view: View) -> Array:
        return np.repeat(np.array(get_dtype_range(view.dtype))[:, None], view.shape[2], axis=1)

    bounds, weights = get_dtype_bounds(layer.ofm), _get_equivalent_weights(layer)
    if layer.lut is not None or layer.builtin_activation or layer.ofm.itemsize > 2:
        return bounds
    if layer.clamp:
        bounds = bounds.clip(*layer.clamp)
    if weights is None or layer.rounding == Rounding.TRUNCATE or _may_overflow(layer, weights):
        return bounds
    low, high = ranges.get(layer.ifm.buffer, get_dtype_bounds(layer.ifm)) - layer.ifm_zero_point
    if _reads_padding(layer):
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    if layer.op != Op.CONV:
        low, high = low[:, None], high[:, None]
    weight_sums, positive_sums = weights.values.sum(axis=(1, 2)), weights.values.clip(0).sum(axis=(1, 2))
    sums = [
        (positive_sums * a + (weight_sums - positive_sums) * b).sum(axis=1) + weights.bias
        for a, b in ((low, high), (high, low))
    ]
    scaled: Array = apply_scale(sums, weights.multiplier, weights.shift, layer.rounding) + layer.ofm_zero_point
    return scaled.clip(*bounds)


def _get_equivalent_weights(layer: Layer) -> Weights | None:
    """Return the weights of `layer`. An unpadded average pool is a depthwise convolution with ones."""
    if layer.op != Op.AVERAGE_POOL or layer.scale is None or _reads_padding(layer):
        return layer.weights
    return make_uniform_weights(np.ones(layer.window.size), layer.ofm.shape[2], layer.scale)


def _may_overflow(layer: Layer, weights: Weights) -> bool:
    l1_norms = np.abs(weights.values).sum(axis=(1, 2, 3))
    return bool(((l1_norms << 8 * layer.ifm.itemsize) + np.abs(weights.bias)).max() >= _ACCUMULATOR_LIMIT)


def _find_live_channels(reader: Layer, low: Array, high: Array) -> Array:
    """Return a mask of the input channels that `reader` needs.

    If `reader` reads padding, a channel is constant only if it equals the padding value.
    """
    assert reader.weights
    is_variable = low < high
    if _reads_padding(reader) or (not is_variable.all() and _may_overflow(reader, reader.weights)):
        is_variable |= low != reader.ifm_zero_point
    return np.asarray(is_variable & reader.weights.values.any(axis=(0, 1, 2)))


def _prune_channels(
    chain: Sequence[Layer], readers: Sequence[Layer], live_channels: Array, constants: Array
) -> Iterator[Layer]:
    def make_pruned_view(buffer: Buffer, original: View) -> View:
        view = buffer.as_view().try_reshape((*original.shape[:2], len(live_channels)))
        assert view
        return view

    ifm = chain[0].ifm
    for layer, reader in zip(chain, [*chain[1:], readers[0]], strict=True):
        buffer = Buffer(layer.ofm.buffer.name, (*layer.ofm.shape[:2], len(live_channels)), layer.ofm.dtype)
        weights = layer.weights and layer.weights.select_channels(live_channels)
        yield replace(layer, ifm=ifm, ofm=buffer.as_view(), weights=weights)
        ifm = make_pruned_view(buffer, reader.ifm)
    for reader in readers:
        assert reader.weights
        folded_values = constants - reader.ifm_zero_point
        folded_values[live_channels] = 0
        bias = reader.weights.bias + reader.weights.values.sum(axis=(1, 2)) @ folded_values
        weights = replace(reader.weights, values=reader.weights.values[..., live_channels], bias=bias)
        yield replace(reader, ifm=make_pruned_view(buffer, reader.ifm), weights=weights)
