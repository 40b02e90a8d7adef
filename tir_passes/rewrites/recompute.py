"""Rematerializes the feature map of a skip connection if its sources take less memory."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from tir_passes.ir.layers import CpuLayer, Layer, Network
from tir_passes.ir.views import Buffer, Role
from tir_passes.rewrites.mutator import BufferUses, can_defer, get_window_bytes, replace_layers, substitute_buffers

_MIN_SKIP_DISTANCE = 8  # Two uses form a skip connection if they are more layers apart than this.
_MAX_SIZE_RATIO = 0.8  # The sources must take at most this fraction of the feature map's bytes.


class _RecomputeChain(NamedTuple):
    layers: Sequence[Layer] = ()  # In execution order.
    sources: Collection[Buffer] = ()


def rematerialize_skip_connections(network: Network, min_bytes: int, max_layers: int) -> Network:
    """Rematerialize feature maps of at least `min_bytes`, recomputing up to `max_layers` for each."""
    uses = BufferUses(network)
    position = uses.position
    # A 1x1 feature map, such as a squeeze-and-excitation gate, ends every cascade.
    barrier_counts = list(itertools.accumulate(_is_cascade_barrier(layer) for layer in network.layers))
    inserted_layers: dict[Layer | CpuLayer, list[Layer]] = {}
    substitutions: dict[Layer | CpuLayer, dict[Buffer, Buffer]] = {}
    retained_until: dict[Buffer, int] = {}
    for buffer in [buffer for buffer in uses.writers if buffer.nbytes >= min_bytes]:
        readers = uses.readers[buffer]
        pairs = itertools.pairwise(position[reader] for reader in readers)
        gaps = (
            i
            for i, (a, b) in enumerate(pairs, 1)
            if b - a > _MIN_SKIP_DISTANCE or barrier_counts[b - 1] > barrier_counts[a]
        )
        late_readers = readers[next(gaps, len(readers)) :]
        if not late_readers or not all(isinstance(reader, Layer) for reader in late_readers):
            continue
        use_position = position[late_readers[0]]
        retained = {source for source, until in retained_until.items() if until >= use_position}
        chain = _find_min_memory_chain(buffer, uses, use_position, retained, max_layers)
        clones = {layer.ofm.buffer: replace(layer.ofm.buffer) for layer in chain.layers}
        inserted_layers.setdefault(late_readers[0], []).extend(
            substitute_buffers(layer, clones) for layer in chain.layers
        )
        retained_until |= {source: use_position for source in chain.sources if source not in retained}
        for reader in late_readers:
            substitutions.setdefault(reader, {})[buffer] = clones.get(buffer, buffer)
    changes: dict[Layer | CpuLayer, Sequence[Layer]] = {
        reader: [*inserted_layers.get(reader, ()), substitute_buffers(reader, clones)]
        for reader, clones in substitutions.items()
        if isinstance(reader, Layer)
    }
    return replace_layers(network, changes)


def _is_cascade_barrier(layer: Layer | CpuLayer) -> bool:
    return isinstance(layer, Layer) and layer.ofm.shape[:2] == (1, 1) and layer.ofm.covers_buffer


def _find_min_memory_chain(
    buffer: Buffer, uses: BufferUses, use_position: int, retained: Collection[Buffer], max_layers: int
) -> _RecomputeChain:
    """Search the producers of `buffer`, latest first. Sources that are live anyway have no cost."""

    def get_producers(source: Buffer) -> list[Layer]:
        """Return the writers of `source`, or [] unless all are earlier NPU layers that can be deferred."""
        writers = uses.writers[source] if source.role == Role.TEMPORARY else []
        producers = [writer for writer in writers if isinstance(writer, Layer) and uses.position[writer] < use_position]
        return producers if producers == writers and all(map(can_defer, producers)) else []

    def is_live_anyway(source: Buffer) -> bool:
        return source in retained or (
            source.nbytes < buffer.nbytes and uses.position[uses.readers[source][-1]] >= use_position
        )

    best, min_bytes = _RecomputeChain(), float(buffer.nbytes)
    layers: list[Layer] = []
    sources = {buffer}
    while candidates := [producers for producers in map(get_producers, sources) if producers]:
        latest = max(candidates, key=lambda producers: uses.position[producers[-1]])
        layers = sorted([*layers, *latest], key=uses.position.__getitem__)
        if len(layers) > max_layers:
            break
        input_buffers = {view.buffer for layer in layers for view in layer.inputs if view.buffer.role != Role.CONSTANT}
        sources = input_buffers - {layer.ofm.buffer for layer in layers}
        rolling_bytes = sum(get_window_bytes(layer) for layer in layers if layer.ifm.buffer not in sources)
        size = rolling_bytes + sum(source.nbytes for source in sources if not is_live_anyway(source))
        if size <= _MAX_SIZE_RATIO * min_bytes:
            best, min_bytes = _RecomputeChain(layers, sources), size
    return best
