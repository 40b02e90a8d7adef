"""Tiles the first layers of a network with external inputs into column strips, which the cascader splits into rows.

An external input can be read once per strip at no cost in SRAM, so the strips can be narrow and extend through
residual blocks, until the feature maps are small. Each strip recomputes the columns that it shares with its neighbours.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tir_passes.ir.layers import Layer, Network
from tir_passes.ir.views import Buffer, Role, View
from tir_passes.rewrites.mutator import BufferUses, map_views
from tir_passes.te.access import can_split_at, crop_layer, get_input_range

_STRIP_COUNTS = (2, 3, 4, 6, 8)
_MAX_TILED_LAYERS = 32  # A strip must fit in one cascade, and each of its layers adds search time.
_MAX_PEAK_RATIO = 0.9  # Tile only if the estimated peak falls by at least 10%.
_PEAK_TOLERANCE = 1.03  # Among the tilings within this factor of the lowest peak, the one with the least work wins.
_MAX_WORK_RATIO = 2.5  # Recomputed columns may multiply the output elements of the tiled layers by this factor.


def tile_external_inputs(network: Network) -> Network:
    if not network.external_inputs:
        return network
    uses = BufferUses(network)
    live_bytes, later_peaks = _estimate_untiled_peaks(network, uses)
    tilings: list[tuple[int, int, int, list[Layer]]] = []
    for length in range(2, _count_tileable_layers(network, uses) + 1):
        layers = [layer for layer in network.layers[:length] if isinstance(layer, Layer)]
        written = {layer.ofm.buffer for layer in layers}
        results = {buffer for buffer in written if _get_last_use(buffer, uses) >= length}
        if later_peaks[length] > _MAX_PEAK_RATIO * later_peaks[0] or results != {layers[-1].ofm.buffer}:
            continue
        for count in _STRIP_COUNTS:
            if strips := _split_into_strips(layers, count):
                rolling_bytes = max(_sum_rolling_bytes(strip) for strip in strips)
                peak = max(live_bytes[length] + rolling_bytes, later_peaks[length])
                work, tiled_work = (
                    sum(layer.ofm.size for layer in part) for part in (layers, itertools.chain(*strips))
                )
                if peak < _MAX_PEAK_RATIO * later_peaks[0] and tiled_work <= _MAX_WORK_RATIO * work:
                    tilings.append((peak, tiled_work - work, length, list(itertools.chain(*strips))))
    if not tilings:
        return network
    max_peak = _PEAK_TOLERANCE * min(tiling[0] for tiling in tilings)
    _, _, length, tiled = min((tiling for tiling in tilings if tiling[0] <= max_peak), key=lambda tiling: tiling[1])
    return replace(network, layers=(*tiled, *network.layers[length:]))


def _get_last_use(buffer: Buffer, uses: BufferUses) -> int:
    if buffer.role != Role.TEMPORARY:
        return len(uses.position)
    return max(uses.position[layer] for layer in (*uses.readers[buffer], *uses.writers[buffer]))


def _estimate_untiled_peaks(network: Network, uses: BufferUses) -> tuple[list[int], list[int]]:
    """Return, for each of the first layer positions, the bytes live before it and the lowest peak from it on.

    The peak covers only the layers that could be tiled and those next to them, since feature maps shrink with depth.
    """
    layers = network.layers[: 2 * _MAX_TILED_LAYERS]
    written = {view.buffer for layer in layers for view in layer.outputs}
    spans = [(uses.position[uses.writers[x][0]], _get_last_use(x, uses), x.nbytes) for x in written]
    live_bytes = [sum(size for first, last, size in spans if first < cut <= last) for cut in range(len(layers) + 1)]
    peaks = [0] * (len(layers) + 1)
    for start in reversed(range(len(layers))):
        cascade = list(itertools.takewhile(_has_rows, layers[start : start + _MAX_TILED_LAYERS]))
        # A cascade's output overwrites the rows of its input that it has consumed.
        peaks[start] = min(
            max(
                peaks[start + count],
                max(live_bytes[start], live_bytes[start + count]) + _sum_rolling_bytes(cascade[:count]),
            )
            for count in range(1, max(len(cascade), 1) + 1)
        )
    return live_bytes, peaks


def _has_rows(layer: object) -> bool:
    return isinstance(layer, Layer) and layer.ofm.shape[0] > 1


def _sum_rolling_bytes(layers: Sequence[object]) -> int:
    """Estimate the bytes of the rolling buffers of one cascade of `layers`."""
    npu_layers = [layer for layer in layers if isinstance(layer, Layer)]
    written, sizes = {layer.ofm.buffer for layer in npu_layers}, dict[Buffer, int]()
    for layer in npu_layers:
        for view in layer.inputs:
            if view.buffer in written:
                row_count = min(layer.window.extent[0] if view is layer.ifm else 1, view.shape[0])
                sizes[view.buffer] = max(sizes.get(view.buffer, 0), view.buffer.nbytes // view.shape[0] * row_count)
    return sum(sizes.values())


def _count_tileable_layers(network: Network, uses: BufferUses) -> int:
    """Return how many of the first layers read only external inputs and whole rows of each other's results."""

    def is_channel_slice(view: View) -> bool:
        height, width, _ = view.shape
        depth = view.buffer.nbytes // view.itemsize // (height * width)
        is_dense = view.strides[:2] == (width * depth, depth) and view.offset + view.shape[2] <= depth
        first_write = uses.writers[view.buffer][0].outputs[0]
        return is_dense and (first_write.shape[:2], first_write.itemsize) == ((height, width), view.itemsize)

    def can_tile(layer: object) -> bool:
        if not isinstance(layer, Layer) or not _has_rows(layer) or layer.window.upscale or layer.window.resampling:
            return False
        views = [x for x in layer.inputs if x.buffer.role != Role.CONSTANT and x.buffer not in network.external_inputs]
        return (
            all(view.buffer.role in (Role.TEMPORARY, Role.OUTPUT) for view in (*views, layer.ofm))
            and all(uses.writers[view.buffer] and is_channel_slice(view) for view in (*views, layer.ofm))
            and all(view is layer.ifm or view.shape[:2] == layer.ofm.shape[:2] for view in views)
        )

    return len(list(itertools.takewhile(can_tile, network.layers[:_MAX_TILED_LAYERS])))


def _split_into_strips(layers: Sequence[Layer], count: int) -> list[list[Layer]]:
    """Return the layers of each of `count` strips, or [] if `layers` cannot be split."""
    width = layers[-1].ofm.shape[1]
    boundaries = sorted({width * index // count for index in range(count + 1)})
    strips = [list(_crop_strip(layers, range(*ends))) for ends in itertools.pairwise(boundaries)]
    return strips if len(strips) == count and all(strips) else []


def _crop_strip(layers: Sequence[Layer], result_columns: range) -> Iterator[Layer]:
    """Yield `layers` cropped to what `result_columns` of the last one's output need, or nothing if one cannot be."""
    result = layers[-1].ofm.buffer
    columns = {result: result_columns}
    for layer in reversed(layers):
        if not (needed := columns.get(layer.ofm.buffer)) or any(view.buffer is result for view in layer.inputs):
            return
        boundaries = (column for column in (needed.start, needed.stop) if 0 < column < layer.ofm.shape[1])
        if not all(can_split_at(layer, 1, column) for column in boundaries):
            return
        for view in layer.inputs:
            start, end = (
                get_input_range(layer, 1, needed.start, needed.stop)[:2]
                if view is layer.ifm
                else (needed.start, needed.stop)
            )
            known = columns.get(view.buffer, range(start, end))
            columns[view.buffer] = range(min(start, known.start), max(end, known.stop))
    strip_buffers = {
        layer.ofm.buffer: Buffer(
            layer.ofm.buffer.name,
            (layer.ofm.shape[0], len(columns[layer.ofm.buffer]), layer.ofm.strides[1]),
            layer.ofm.dtype,
        )
        for layer in layers
        if layer.ofm.buffer is not result
    }

    def to_strip_view(view: View) -> View:
        if not (buffer := strip_buffers.get(view.buffer)):
            return view
        _, width, depth = buffer.shape
        offset = view.offset - columns[view.buffer].start * depth
        return View(buffer, view.dtype, view.shape, (width * depth, depth, 1), offset)

    for layer in layers:
        needed = columns[layer.ofm.buffer]
        yield map_views(crop_layer(layer, 1, needed.start, needed.stop), to_strip_view)
