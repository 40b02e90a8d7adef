"""Runs side branches, such as a detector's heads, as soon as their input exists, so that it can be freed."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tir_passes.ir.layers import CpuLayer, Layer, Network
from tir_passes.ir.views import Buffer, Role
from tir_passes.rewrites.mutator import BufferUses

_MAX_MEMORY_RATIO = 0.97  # Require this gain, because another order also changes which layers can be cascaded.


def run_short_branches_first(network: Network) -> Network:
    """Reorder the layers between CPU layers if that lowers the live bytes. State fixes the order."""
    if network.states:
        return network
    runs = itertools.groupby(network.layers, lambda layer: isinstance(layer, Layer))
    layers = [layer for is_npu, run in runs for layer in (_sort_by_height(list(run)) if is_npu else run)]
    reordered = replace(network, layers=tuple(layers))
    (old_peak, old_total), (peak, total) = map(_summarize_live_bytes, (network, reordered))
    return reordered if peak <= old_peak and total < _MAX_MEMORY_RATIO * old_total else network


def _sort_by_height(layers: Sequence[Layer | CpuLayer]) -> Iterator[Layer | CpuLayer]:
    """Yield, of the layers whose inputs are complete, the one with the shortest path to the end."""
    writers: dict[Buffer, list[int]] = {}
    sources: list[set[int]] = []
    for index, layer in enumerate(layers):
        # The parts of a concatenation are independent, unless one is read in between.
        sources.append({writer for view in layer.inputs for writer in writers.get(view.buffer, ())})
        sources[-1] |= {
            w for view in layer.outputs for w in writers.get(view.buffer, ()) if layers[w].source == layer.source
        }
        for view in layer.outputs:
            writers.setdefault(view.buffer, []).append(index)
    heights, users = [0] * len(layers), [list[int]() for _ in layers]
    for index in reversed(range(len(layers))):
        for source in sources[index]:
            heights[source] = max(heights[source], heights[index] + 1)
            users[source].append(index)
    ready = sorted((heights[index], index) for index in range(len(layers)) if not sources[index])
    while ready:
        _, index = heapq.heappop(ready)
        yield layers[index]
        for user in users[index]:
            sources[user].remove(index)
            if not sources[user]:
                heapq.heappush(ready, (heights[user], user))


def _summarize_live_bytes(network: Network) -> tuple[int, int]:
    """Return the maximum and the sum of the written bytes that are live between two layers."""
    uses, changes = BufferUses(network), [0] * (len(network.layers) + 1)
    for position, layer in enumerate(network.layers):
        for view in layer.outputs:
            changes[position] += view.size * view.itemsize
            readers = uses.readers[view.buffer] if view.buffer.role == Role.TEMPORARY else []
            changes[max(position, uses.position[readers[-1]]) if readers else -1] -= view.size * view.itemsize
    live_bytes = list(itertools.accumulate(changes))
    return max(live_bytes), sum(live_bytes)
