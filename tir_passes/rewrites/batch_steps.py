"""Computes the input projection of several steps of an unrolled recurrent layer at once, to read its weights once."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from tir_passes.hardware.accelerator import Op
from tir_passes.ir.layers import CpuLayer, Layer, Network, Window
from tir_passes.ir.views import Buffer, Role, View
from tir_passes.rewrites.mutator import BufferUses, create_temporary, map_views

_MAX_BATCHED_STEPS = 16  # Results stay live until their step, and more steps would save little more.


def merge_input_projections(network: Network) -> Network:
    """Merge dense layers with equal parameters whose inputs are equally spaced rows of one complete buffer."""
    uses = BufferUses(network)
    groups: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in network.layers:
        if isinstance(layer, Layer) and _is_batchable(layer, uses):
            groups[_get_parameters(layer)].append(layer)
    changes: dict[Layer | CpuLayer, Sequence[Layer]] = {}
    slots: dict[Buffer, tuple[Buffer, int]] = {}  # The merged buffer and the byte offset of each result.
    for layers in (
        batch for group in groups.values() for batch in itertools.batched(group, _MAX_BATCHED_STEPS, strict=False)
    ):
        first, strides = layers[0], {b.ifm.offset - a.ifm.offset for a, b in itertools.pairwise(layers)}
        is_complete = all(
            uses.position[writer] < uses.position[first] for writer in uses.writers[first.ifm.buffer][-1:]
        )
        if len(strides) == 1 and (stride := strides.pop()) >= first.ifm.size and is_complete:
            ifm = replace(first.ifm, shape=(1, len(layers), first.ifm.size), strides=(stride * len(layers), stride, 1))
            ofm = create_temporary(first, (1, len(layers), first.ofm.size), first.ofm.dtype)
            changes.update((layer, ()) for layer in layers)
            changes[first] = [replace(first, ifm=ifm, ofm=ofm)]
            slots |= {layer.ofm.buffer: (ofm.buffer, i * layer.ofm.buffer.nbytes) for i, layer in enumerate(layers)}

    def relocate_view(view: View) -> View:
        buffer, byte_offset = slots.get(view.buffer, (view.buffer, 0))
        return (
            view
            if buffer is view.buffer
            else replace(view, buffer=buffer, offset=view.offset + byte_offset // view.itemsize)
        )

    result = (new for layer in network.layers for new in changes.get(layer, [layer]))
    return (
        replace(network, layers=tuple(map_views(x, relocate_view) if isinstance(x, Layer) else x for x in result))
        if changes
        else network
    )


def _is_batchable(layer: Layer, uses: BufferUses) -> bool:
    ofm = layer.ofm
    return (
        layer.op == Op.CONV
        and layer.window == Window()
        and layer.ifm.shape[:2] == ofm.shape[:2] == (1, 1)
        and layer.lut is None
        and layer.ifm.buffer.role != Role.STATE
        and not layer.ifm.covers_buffer
        and ofm.buffer.role == Role.TEMPORARY
        and ofm.covers_buffer
        and len(uses.writers[ofm.buffer]) == 1
        and all(
            isinstance(reader, Layer)
            and all(view.dtype == ofm.dtype for view in reader.inputs if view.buffer is ofm.buffer)
            for reader in uses.readers[ofm.buffer]
        )
    )


def _get_parameters(layer: Layer) -> Hashable:
    weights = layer.weights
    assert weights
    arrays = tuple(array.tobytes() for array in (weights.values, weights.bias, weights.multiplier, weights.shift))
    others = tuple(value for name, value in vars(layer).items() if name not in ("source", "ifm", "ofm", "weights"))
    return layer.ifm.buffer, layer.ifm.dtype, layer.ofm.dtype, weights.values.shape, arrays, others
