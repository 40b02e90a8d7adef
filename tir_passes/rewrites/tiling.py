"""Tiles the first layers into column strips. Each strip is a cascade that recomputes its halo.

Rolling buffers shrink with the strip width, but the input stays live until the last strip. This is profitable where a
small input feeds wide feature maps with many channels.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tir_passes.ir.layers import Layer, Network
from tir_passes.ir.views import Role
from tir_passes.rewrites.mutator import BufferUses, create_temporary, get_window_bytes
from tir_passes.te.access import can_split_at, crop_layer, get_input_range

_STRIP_COUNTS = (2, 3, 4)
_MAX_CHAIN_LENGTH = 12
_MAX_PEAK_RATIO = 0.85  # Tile only if the estimated peak falls by at least 15%.


def tile_into_column_strips(network: Network) -> Network:
    chain = _find_initial_chain(network)
    best: tuple[float, int, list[list[Layer]]] | None = None
    for length in range(2, len(chain) + 1):
        layers = chain[:length]
        input_bytes, output_bytes = layers[0].ifm.buffer.nbytes, layers[-1].ofm.buffer.nbytes
        untiled_peak = min(
            max(input_bytes, output_bytes) + _sum_rolling_bytes(layers),
            max(layer.ofm.buffer.nbytes for layer in layers),
        )
        for count in _STRIP_COUNTS:
            if strips := _split_into_strips(layers, count):
                peak = input_bytes + output_bytes + max(map(_sum_rolling_bytes, strips))
                if peak < _MAX_PEAK_RATIO * untiled_peak and (best is None or peak < best[0]):
                    best = peak, length, strips
    if best is None:
        return network
    _, length, strips = best
    return replace(network, layers=(*itertools.chain(*strips), *network.layers[length:]))


def _find_initial_chain(network: Network) -> list[Layer]:
    """Return the longest prefix of layers in which each feeds only the next."""
    uses = BufferUses(network)
    chain: list[Layer] = []
    for layer in network.layers[:_MAX_CHAIN_LENGTH]:
        if not isinstance(layer, Layer) or len(layer.inputs) > 1 or layer.window.upscale:
            break
        if layer.ofm.buffer.role == Role.STATE or (chain and uses.find_sole_reader(chain[-1]) is not layer):
            break
        chain.append(layer)
    return chain


def _sum_rolling_bytes(layers: Sequence[Layer]) -> int:
    return sum(map(get_window_bytes, layers[1:]))


def _split_into_strips(layers: Sequence[Layer], count: int) -> list[list[Layer]]:
    """Return the layers of each of `count` strips, or [] if `layers` cannot be split."""
    width = layers[-1].ofm.shape[1]
    boundaries = sorted({width * i // count for i in range(count + 1)})
    strips = [list(_crop_strip(layers, start, end))[::-1] for start, end in itertools.pairwise(boundaries)]
    return strips if len(strips) == count and all(len(strip) == len(layers) for strip in strips) else []


def _crop_strip(layers: Sequence[Layer], start: int, end: int) -> Iterator[Layer]:
    """Yield `layers` in reverse order, each cropped to the columns that its consumer reads."""
    ofm = None
    for layer in reversed(layers):
        if not all(can_split_at(layer, 1, column) for column in (start, end) if 0 < column < layer.ofm.shape[1]):
            return
        cropped = crop_layer(layer, 1, start, end)
        h, w, c = cropped.ifm.shape
        ifm = cropped.ifm if layer is layers[0] else create_temporary(layer, (h, w, c), cropped.ifm.dtype)
        yield replace(cropped, ifm=ifm, ofm=ofm or cropped.ofm)
        ofm = ifm
        start, end, _, _ = get_input_range(layer, 1, start, end)
