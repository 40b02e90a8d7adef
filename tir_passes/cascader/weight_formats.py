"""Chooses each convolution's weight format, on an NPU that has several."""

from dataclasses import replace

import numpy as np

from tir_passes.block_config import estimate_layer_cycles
from tir_passes.cascader.constants import ConstantCache
from tir_passes.hardware.accelerator import Op, WeightFormat
from tir_passes.hardware.system import System
from tir_passes.ir.layers import CpuLayer, Layer, Network
from tir_passes.ir.views import Array

_MAX_FAST_WEIGHT_RANGE = 255  # The fast format stores bytes.
_MAX_SPARSE_WEIGHT = 127
_SPARSE_GROUP_DEPTH, _MAX_SPARSE_GROUP_WEIGHTS = 4, 2
_MAX_CYCLE_RATIO = 0.95  # Require a 5% gain, since larger weights also take flash and SRAM.


def select_weight_formats(
    network: Network, system: System, constants: ConstantCache, allows_fast: bool = True
) -> Network:
    """Use the fast or the sparse format where it saves more cycles than fetching a larger stream costs."""
    formats = [
        weight_format
        for weight_format in system.architecture.limits.weight_formats
        if weight_format != WeightFormat.STANDARD and (allows_fast or WeightFormat.FAST not in weight_format)
    ]
    if not formats:
        return network

    def estimate_cycles(layer: Layer) -> float:
        return estimate_layer_cycles(system, layer) + constants.estimate_bytes(layer) / system.constants.bytes_per_cycle

    def select_format(layer: Layer | CpuLayer) -> Layer | CpuLayer:
        if not isinstance(layer, Layer) or layer.op != Op.CONV or not layer.weights:
            return layer
        best = layer
        for weight_format in (x for x in formats if _can_encode(layer.weights.values, x)):
            candidate = replace(layer, weight_format=weight_format)
            if estimate_cycles(candidate) < _MAX_CYCLE_RATIO * estimate_cycles(best):
                best = candidate
        return best

    return replace(network, layers=tuple(map(select_format, network.layers)))


def _can_encode(values: Array, weight_format: WeightFormat) -> bool:
    low, high = values.min(initial=0), values.max(initial=0)  # Padding adds zeros.
    if WeightFormat.FAST in weight_format and high - low > _MAX_FAST_WEIGHT_RANGE:
        return False
    return WeightFormat.SPARSE not in weight_format or (max(-low, high) <= _MAX_SPARSE_WEIGHT and _is_sparse(values))


def _is_sparse(values: Array) -> bool:
    """Return whether at most 2 of each 4 input channels of the OHWI `values` are non-zero."""
    # Most layers are dense, which their first output channel shows.
    group_starts = np.arange(0, values.shape[3], _SPARSE_GROUP_DEPTH)
    counts = (np.add.reduceat(part != 0, group_starts, axis=3, dtype=np.int8) for part in (values[:1], values))
    return all(part.max() <= _MAX_SPARSE_GROUP_WEIGHTS for part in counts)
