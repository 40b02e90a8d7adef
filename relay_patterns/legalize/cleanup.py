"""Eliminates copies, channel shuffles and standalone LUT layers by changing addresses and weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relay_patterns import limits
from relay_patterns.emit.builder import Step
from relay_patterns.emit.copies import MAX_SELECTION_DEPTH, ChannelSelection, Copy, PendingCopy, is_readable
from relay_patterns.legalize.copy_kernels import extend_to_full_depth, lower_copy
from relay_patterns.legalize.fusion import fuse_activations
from relay_patterns.legalize.reversal import split_reversals
from relay_patterns.legalize.rewriter import StepRewriter, covers_buffer
from tir_passes.hardware.accelerator import Op
from tir_passes.hardware.architecture import Architecture
from tir_passes.ir.layers import CpuLayer, Layer
from tir_passes.ir.views import Array, Role, View

OUTPUT_STAGE_MACS = 64  # The output stage's time per element, expressed in MACs.


def optimize_steps(steps: Sequence[Step], architecture: Architecture) -> StepRewriter:
    """Optimize `steps` and lower the remaining copies, which leaves only `Layer`s and `CpuLayer`s."""
    rewriter = StepRewriter(steps)
    _eliminate_dead_steps(rewriter)
    for index in list(rewriter.steps):
        if isinstance(copy := rewriter.steps[index], Copy):
            _eliminate_copy(rewriter, index, copy)
    for index in list(rewriter.steps):
        if isinstance(transfer := rewriter.steps[index], PendingCopy):
            _fold_channel_shuffle(rewriter, index, transfer)
    layers: list[Step] = []
    for index, step in rewriter.steps.items():
        if isinstance(step, PendingCopy):
            layers += lower_copy(step, architecture, rewriter.is_fully_written(step.ifm.buffer, index))
            limits.check_layer_count(step.source, len(layers))
        else:
            layers.append(step)
    rewriter.reset_steps(layers)
    fuse_activations(rewriter, architecture)
    if not architecture.limits.has_negative_strides:
        splits = (split_reversals(step) if isinstance(step, Layer) else [step] for step in rewriter.steps.values())
        rewriter.reset_steps([step for split in splits for step in split])
    return rewriter


def _eliminate_dead_steps(rewriter: StepRewriter) -> None:
    for index, step in reversed(list(rewriter.steps.items())):
        is_dead = all(view.buffer.role == Role.TEMPORARY and not rewriter.readers[view.buffer] for view in step.outputs)
        if is_dead and not isinstance(step, CpuLayer):
            rewriter.remove_step(index)


def _eliminate_copy(rewriter: StepRewriter, index: int, copy: Copy) -> None:
    """Redirect the consumers to the source of `copy`, or else the producers to its destination."""
    if not rewriter.relocate_buffer(index, copy.ofm, copy.ifm):
        rewriter.relocate_buffer(index, copy.ifm, copy.ofm)


def _fold_channel_shuffle(rewriter: StepRewriter, index: int, shuffle: PendingCopy) -> None:
    """Fold a copy that selects channels into its consumers, if they are convolutions or other copies."""
    source, target = shuffle.ifm.buffer, shuffle.ofm.buffer
    if target.role != Role.TEMPORARY or source.role == Role.STATE or not covers_buffer(shuffle.ofm):
        return
    readers = {reader_index: rewriter.steps[reader_index] for reader_index in rewriter.readers[target]}
    can_fold = all(
        (isinstance(step, PendingCopy) or (isinstance(step, Layer) and step.op == Op.CONV))
        and step.ifm.itemsize == shuffle.ifm.itemsize <= 2
        for step in readers.values()
    )
    if not can_fold or not rewriter.is_fully_written(source, index):
        return
    source_addresses = np.empty(shuffle.ofm.size, np.int64)
    source_addresses[_get_addresses(shuffle.ofm)] = _get_source_addresses(shuffle)
    replacements = {}
    for reader_index, reader in readers.items():
        assert not isinstance(reader, CpuLayer)
        read_addresses = (
            _get_source_addresses(reader) if isinstance(reader, PendingCopy) else _get_addresses(reader.ifm)
        )
        selection = _match_channel_selection(
            replace(shuffle.ifm, dtype=reader.ifm.dtype), source_addresses[read_addresses]
        )
        replacement = selection and (
            _fold_into_convolution(reader, *selection)
            if isinstance(reader, Layer)
            else _fold_into_copy(reader, *selection)
        )
        if not replacement:
            return
        replacements[reader_index] = replacement
    rewriter.remove_step(index)
    for reader_index, replacement in replacements.items():
        rewriter.set_step(reader_index, replacement)


def _get_addresses(view: View) -> Array:
    offsets = np.ix_(*(np.arange(size) * stride for size, stride in zip(view.shape, view.strides, strict=True)))
    return np.asarray(sum(offsets, view.offset))


def _get_source_addresses(transfer: PendingCopy) -> Array:
    """Return the source address of each output element of `transfer`."""
    addresses = _get_addresses(transfer.ifm)
    return addresses[..., transfer.channels] if isinstance(transfer, ChannelSelection) else addresses


def _match_channel_selection(source: View, addresses: Array) -> tuple[View, Array] | None:
    """Find a readable view of the buffer of `source` such that `view[..., channels]` has `addresses`."""
    if addresses.ndim == 0:
        return None
    pixel = addresses[(0,) * (addresses.ndim - 1)]
    start, channels = int(pixel.min()), pixel - pixel.min()
    depth, plane = int(channels.max()) + 1, addresses.shape[:-1]
    strides = [int(addresses.take(min(1, size - 1), axis).flat[0] - pixel[0]) for axis, size in enumerate(plane)]
    if depth > min([MAX_SELECTION_DEPTH, *filter(None, strides)]):  # IFM pixels must not overlap.
        return None
    view = replace(source, shape=(*plane, depth), strides=(*strides, 1), offset=start)
    is_match = is_readable(view) and np.array_equal(_get_addresses(view)[..., channels], addresses)
    return (view, channels) if is_match else None


def _fold_into_copy(reader: PendingCopy, view: View, channels: Array) -> Step | None:
    is_supported = is_readable(reader.ofm) and len(channels) <= MAX_SELECTION_DEPTH
    return ChannelSelection(reader.source, view, reader.ofm, channels) if is_supported else None


def _fold_into_convolution(reader: Layer, view: View, channels: Array) -> Step | None:
    """Return `reader` with zero weights for the unselected channels, or None if a copy is cheaper."""
    assert reader.weights
    output_depth, height, width, depth = reader.weights.values.shape
    extra_macs = (view.shape[2] - depth) * output_depth * height * width * reader.ofm.shape[0] * reader.ofm.shape[1]
    if len(set(channels.tolist())) < depth or extra_macs > reader.ifm.size * (view.shape[2] + OUTPUT_STAGE_MACS):
        return None
    values = np.zeros((output_depth, height, width, view.shape[2]), np.int16)
    values[..., channels] = reader.weights.values
    return extend_to_full_depth(replace(reader, ifm=view, weights=replace(reader.weights, values=values)))
