"""Runs elementwise layers in place on an input that has no other reader."""

from dataclasses import replace

from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import CpuLayer, Layer, Network
from tir_passes.ir.views import Buffer, Role, View
from tir_passes.rewrites.mutator import BufferUses, replace_layers, substitute_buffers


def rewrite_in_place(network: Network) -> Network:
    """Merge the buffers of in-place inputs and outputs. Buffers that CPU layers use keep their identity."""
    uses = BufferUses(network)
    cpu_buffers = {
        view.buffer
        for layer in network.layers
        if isinstance(layer, CpuLayer)
        for view in (*layer.inputs, *layer.outputs)
    }
    read_only = {layer.ofm.buffer for layer in network.layers if isinstance(layer, InputLayer)}
    read_only.update(network.external_inputs)
    groups: dict[Buffer, list[Buffer]] = {}
    for target, layers in uses.writers.items():
        for source in dict.fromkeys(view.buffer for view in layers[0].inputs):
            group = groups.get(source, [source])
            visible = [member for member in (*group, target) if member.role != Role.TEMPORARY or member in cpu_buffers]
            if (
                source is not target
                and source not in read_only
                and source.nbytes == target.nbytes
                and source.role in (Role.TEMPORARY, Role.INPUT)
                and target.role in (Role.TEMPORARY, Role.OUTPUT)
                and (len(visible) <= 1 or cpu_buffers.isdisjoint(visible))
                and set(uses.readers[source]) == set(layers)
                and all(_can_overwrite(layer, source) for layer in layers)
                and sum(layer.outputs[0].size * layer.outputs[0].itemsize for layer in layers) <= target.nbytes
            ):
                group.append(target)
                groups[source] = groups[target] = group
                break
    # A group is represented by its network input, else its externally visible buffer, else its last buffer.
    merged = {
        buffer: max(
            reversed(group),
            key=lambda member: (member.role == Role.INPUT, member.role != Role.TEMPORARY or member in cpu_buffers),
        )
        for buffer, group in groups.items()
    }
    aliases = tuple((output, merged[output]) for output in network.outputs if merged.get(output, output) is not output)
    changes = {layer: [substitute_buffers(layer, merged)] for layer in network.layers if isinstance(layer, Layer)}
    return replace(replace_layers(network, changes), aliases=aliases)  # type: ignore[arg-type]


def _can_overwrite(layer: Layer | CpuLayer, source: Buffer) -> bool:
    if isinstance(layer, CpuLayer):
        return False
    reads = [view for view in layer.inputs if view.buffer is source]
    return layer.is_pointwise and all(_get_addressing(view) == _get_addressing(layer.ofm) for view in reads)


def _get_addressing(view: View) -> tuple[object, ...]:
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True))
    return view.itemsize, view.shape, strides, view.offset
