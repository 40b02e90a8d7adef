"""Chooses the order in which a convolution traverses its weights, by the cost model."""

from dataclasses import replace

from tir_passes.block_config import select_mac_mode
from tir_passes.hardware.accelerator import Op
from tir_passes.hardware.system import System
from tir_passes.ir.layers import CpuLayer, Layer, Network
from tir_passes.rewrites.costs import RewriteCosts
from tir_passes.rewrites.mutator import replace_layers

_MAX_CYCLE_RATIO = 1.005  # A tie goes to the larger blocks, which gain where the weights are read from flash.
_MAX_SMALL_MAP_PIXELS = 32  # Any block spans a map of this size, so its weights are read once either way.
_MAX_SMALL_MAP_CYCLE_RATIO = 0.97  # Require a gain there, since the zeros that pad a group of taps take flash.


def select_weight_traversals(network: Network, system: System) -> Network:
    """Part-kernel-first traversal has shallower IFM blocks, so it may win where it takes no fewer steps."""
    costs = RewriteCosts(network, system)
    changes: dict[Layer | CpuLayer, list[Layer]] = {}
    for layer in network.layers:
        is_windowed = isinstance(layer, Layer) and layer.op == Op.CONV and layer.window.size != (1, 1)
        if (
            is_windowed
            and isinstance(layer, Layer)
            and not select_mac_mode(system.architecture, layer).is_part_kernel_first
        ):
            alternative = replace(layer, forces_part_kernel_first=True)
            is_small = layer.ofm.shape[0] * layer.ofm.shape[1] <= _MAX_SMALL_MAP_PIXELS
            max_ratio = _MAX_SMALL_MAP_CYCLE_RATIO if is_small else _MAX_CYCLE_RATIO
            changes[layer] = list(costs.select_fastest([layer], [[alternative]], max_ratio))
    return replace_layers(network, changes)
