"""Applies a monotonic LUT after a maximum pool rather than before it, since a LUT halves the output stage's rate."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tir_passes.hardware.system import System
from tir_passes.ir.layers import CpuLayer, Layer, Network
from tir_passes.rewrites.costs import RewriteCosts
from tir_passes.rewrites.mutator import BufferUses, is_plain_max_pool, replace_layers, substitute_buffers


def sink_luts_into_pools(network: Network, system: System) -> Network:
    uses, costs = BufferUses(network), RewriteCosts(network, system)
    changes: dict[Layer | CpuLayer, Sequence[Layer]] = {}
    for layer in network.layers:
        pool = uses.find_sole_reader(layer)
        if not (pool and isinstance(layer, Layer) and layer.weights and is_plain_max_pool(pool)):
            continue
        if layer.lut is None or layer.ofm.itemsize > 1:
            continue
        lut = layer.lut.view(layer.ofm.dtype)
        if np.all(lut[:-1] <= lut[1:]):
            sunk = replace(layer, lut=None), replace(pool, clamp=None, lut=lut.clip(*pool.clamp or (None, None)))
            # The old buffer stands for the activated tensor, which is no longer computed.
            renamed = {layer.ofm.buffer: replace(layer.ofm.buffer)}
            first, second = costs.select_fastest([layer, pool], [[substitute_buffers(x, renamed) for x in sunk]])
            changes |= {layer: [first], pool: [second]}
    return replace_layers(network, changes)
