"""Transposes height and width in a whole network: to shorten its rows, or to fill the micro-blocks of the MAC array."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tir_passes.hardware.accelerator import ELEMENTWISE, Op
from tir_passes.hardware.system import System
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import Layer, Network
from tir_passes.ir.views import Buffer, Role, View
from tir_passes.rewrites.costs import RewriteCosts
from tir_passes.rewrites.mutator import BufferUses, map_views, replace_layers
from tir_passes.rewrites.orientation import transpose_layer

_MIN_ASPECT_RATIO = 1.5  # Width divided by height.
_MIN_WIDTH = 16  # Feature maps with fewer columns gain nothing from transposition.
_MAX_CYCLE_RATIO = 0.98  # A further variant costs compile time, so it must be estimated to save 2% of the cycles.
_MAX_SKIPPED_LAYERS = 2  # The first layers may keep their orientation, since a strided read of few channels is slow.


def transpose_for_speed(network: Network, system: System) -> Network:
    """Transpose the network if its widths pad the MAC array's micro-blocks more than its heights would."""
    layers = [layer for layer in network.layers if isinstance(layer, Layer)]
    shapes = [layer.ofm.shape for layer in layers if layer.op not in ELEMENTWISE]
    padded_size, transposed_size = (
        sum(math.prod(system.architecture.get_padded_extents(*shape[:2][::step])) * shape[2] for shape in shapes)
        for step in (1, -1)
    )
    if transposed_size >= _MAX_CYCLE_RATIO * padded_size:
        return network

    def estimate_cycles(candidate: Network) -> float:
        cycles = RewriteCosts(candidate, system).estimate_cycles(x for x in candidate.layers if isinstance(x, Layer))
        return cycles * (_MAX_CYCLE_RATIO if candidate is network else 1)

    candidates = (transpose_layers(network, layers[start:]) for start in range(_MAX_SKIPPED_LAYERS + 1))
    return min(network, *candidates, key=estimate_cycles)


def transpose_network(network: Network) -> Network:
    """Transpose a network of wide feature maps, such as audio, so that its rolling buffers hold shorter rows."""
    layers = [layer for layer in network.layers if isinstance(layer, Layer)]
    total_elements = sum(layer.ofm.size for layer in layers)
    wide_elements = sum(
        layer.ofm.size
        for layer in layers
        if layer.ofm.shape[1] >= max(_MIN_ASPECT_RATIO * layer.ofm.shape[0], _MIN_WIDTH)
    )
    return network if 2 * wide_elements <= total_elements else transpose_layers(network, layers)


def transpose_layers(network: Network, layers: Sequence[Layer]) -> Network:
    """Transpose those of `layers` that can be, and store the buffers that only they use column-major."""
    uses = BufferUses(network)
    # A streamed input arrives by rows.
    band_readers = {
        x for layer in network.layers if isinstance(layer, InputLayer) for x in uses.readers[layer.ofm.buffer]
    }
    transposed_layers = {
        layer: transposed
        for layer in layers
        if layer not in band_readers and (transposed := transpose_layer(layer)) and _can_transpose(layer)
    }
    column_major = {}
    for buffer, writers in uses.writers.items():
        users = [*writers, *uses.readers[buffer]]
        if (
            buffer.role == Role.TEMPORARY
            and len(buffer.shape) >= 3
            and all(user in transposed_layers for user in users)
        ):
            transposed_buffer = replace(
                buffer, shape=(buffer.shape[-2], math.prod(buffer.shape[:-2]), buffer.shape[-1])
            )
            views = [view for user in users for view in (*user.inputs, *user.outputs) if view.buffer is buffer]
            if min(transposed_buffer.shape[:2]) > 1 and all(
                _to_column_major(view, transposed_buffer) for view in views
            ):
                column_major[buffer] = transposed_buffer

    def to_storage_view(view: View) -> View:
        return (view.buffer in column_major and _to_column_major(view, column_major[view.buffer])) or view

    return replace_layers(
        network, {layer: [map_views(transposed, to_storage_view)] for layer, transposed in transposed_layers.items()}
    )


def _can_transpose(layer: Layer) -> bool:
    return min(layer.ofm.strides) >= 0 and layer.op != Op.REDUCE_SUM


def _to_column_major(view: View, transposed_buffer: Buffer) -> View | None:
    """Return the same elements in the column-major `transposed_buffer`, or None if `view` is not a box."""
    width, height, depth = transposed_buffer.shape
    if view.itemsize != transposed_buffer.as_view().itemsize:
        return None
    y, (x, c) = view.offset // (width * depth), divmod(view.offset % (width * depth), depth)
    strides, last_x = [], x
    for size, stride in zip(view.shape[:2], view.strides, strict=False):
        rows, columns = divmod(stride // depth, width) if size > 1 else (0, 0)
        if size > 1 and (stride % depth or stride < 0 or (rows and columns)):
            return None
        strides.append((rows + columns * height) * depth)
        last_x += (size - 1) * columns
    if last_x >= width or c + view.shape[2] > depth:
        return None
    return View(transposed_buffer, view.dtype, view.shape, (*strides, view.strides[2]), (x * height + y) * depth + c)
