"""Moves the long-lived parts of a channel concatenation into buffers of their own.

Producers write into a concatenation directly, so a skip connection of a U-Net or a feature pyramid keeps all of its
channels live. A separate buffer costs one copy, which can be cascaded with the concatenation's reader.
"""

from collections.abc import Sequence
from dataclasses import replace

from tir_passes.hardware.accelerator import Op
from tir_passes.ir.layers import CpuLayer, Layer, Network
from tir_passes.ir.views import Buffer, Role, View
from tir_passes.rewrites.mutator import BufferUses, map_views, replace_layers

_MIN_SAVING_RATIO = 0.05  # Of `min_bytes`. A smaller saving does not justify a copy.


def separate_concatenated_skips(network: Network, min_bytes: int) -> Network:
    """`min_bytes` is the size from which a feature map affects the minimum SRAM."""
    uses = BufferUses(network)
    for buffer, writers in list(uses.writers.items()):
        users = [*writers, *uses.readers[buffer]]
        if buffer.role != Role.TEMPORARY or len(buffer.shape) < 3 or not all(isinstance(x, Layer) for x in users):
            continue
        for channels in dict.fromkeys(_get_channels(writer.outputs[0]) for writer in writers):
            saved_bytes = buffer.nbytes * (1 - len(channels) / buffer.shape[-1])
            if saved_bytes > _MIN_SAVING_RATIO * min_bytes and (changes := _separate_part(uses, buffer, channels)):
                network = replace_layers(network, changes)
                uses = BufferUses(network)
    return network


def _get_channels(view: View) -> range:
    """Return the channels of its buffer that `view` accesses, or all of them unless it is a slice of pixels."""
    depth = view.buffer.shape[-1]
    channels = range(view.offset % depth, view.offset % depth + view.shape[2])
    is_slice = (
        view.dtype == view.buffer.dtype
        and channels.stop <= depth
        and (view.shape[2] == 1 or view.strides[2] == 1)
        and all(size == 1 or stride % depth == 0 for size, stride in zip(view.shape[:2], view.strides, strict=False))
    )
    return channels if is_slice else range(depth)


def _count_common_channels(view: View, channels: range) -> int:
    accessed = _get_channels(view)
    return len(range(max(accessed.start, channels.start), min(accessed.stop, channels.stop)))


def _separate_part(uses: BufferUses, buffer: Buffer, channels: range) -> dict[Layer | CpuLayer, Sequence[Layer]]:
    """Return the replacements that move `channels` out of `buffer`, or {} if that is impossible or gains nothing."""
    layers, depth = list(uses.position), buffer.shape[-1]
    part = Buffer(uses.writers[buffer][0].source, (*buffer.shape[:-1], len(channels)), buffer.dtype)

    def is_inside(view: View) -> bool:
        return view.buffer is buffer and _count_common_channels(view, channels) == len(_get_channels(view))

    def is_crossing(view: View) -> bool:
        return view.buffer is buffer and not is_inside(view) and _count_common_channels(view, channels) > 0

    def redirect_view(view: View) -> View:
        if not is_inside(view):
            return view
        strides = (*(stride // depth * len(channels) for stride in view.strides[:2]), view.strides[2])
        pixel, channel = divmod(view.offset, depth)
        return replace(view, buffer=part, strides=strides, offset=pixel * len(channels) + channel - channels.start)

    writers = [layer for layer in uses.writers[buffer] if is_inside(layer.outputs[0])]
    crossing_readers = [layer for layer in uses.readers[buffer] if any(map(is_crossing, layer.inputs))]
    if (
        not crossing_readers
        or part.as_view().itemsize > 2
        or any(is_crossing(layer.outputs[0]) for layer in uses.writers[buffer])
        or sum(layer.outputs[0].size for layer in writers) != part.as_view().size
        or uses.position[writers[-1]] >= uses.position[crossing_readers[0]]
    ):
        return {}
    readers = [layer for layer in uses.readers[buffer] if any(map(is_inside, layer.inputs))]
    others = [
        *layers[uses.position[writers[-1]] + 1 : uses.position[crossing_readers[0]]],
        *layers[uses.position[crossing_readers[-1]] + 1 : uses.position[(readers or writers)[-1]]],
    ]
    # Layers at the part's own resolution can join its cascade, in which the concatenation rolls.
    pixel_count = _count_pixels(buffer)
    if all(_count_pixels(layer.outputs[0].buffer) == pixel_count for layer in others):
        return {}
    shape = (pixel_count // buffer.shape[-2], buffer.shape[-2])
    source, target = part.as_view().try_reshape((*shape, len(channels))), buffer.as_view().try_reshape((*shape, depth))
    assert source and target
    changes: dict[Layer | CpuLayer, Sequence[Layer]] = {
        layer: [map_views(layer, redirect_view)]
        for layer in (*writers, *readers, crossing_readers[0])
        if isinstance(layer, Layer)
    }
    copy = Layer(buffer.name, Op.MAX_POOL, source, target[:, :, channels.start : channels.stop])
    return changes | {crossing_readers[0]: [copy, *changes[crossing_readers[0]]]}


def _count_pixels(buffer: Buffer) -> int:
    return buffer.as_view().size // max(buffer.shape[-1:] or [1])
