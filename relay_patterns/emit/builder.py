"""The builder through which operator lowerings allocate buffers and emit NPU layers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relay_patterns import limits
from relay_patterns.emit.copies import CHANNEL_GROUP, ChannelSelection, Copy, PendingCopy, is_readable
from relay_patterns.shapes import make_axis_index
from tir_passes.hardware.accelerator import Op
from tir_passes.hardware.architecture import Architecture
from tir_passes.ir.layers import CpuLayer, Layer
from tir_passes.ir.views import Array, Buffer, Role, View, make_constant_view

Step = Layer | CpuLayer | PendingCopy

MAX_BROADCAST_KERNELS = 8


def _find_doubling_axis(x: View) -> int | None:
    """Return an axis of `x` to broadcast by repeated doubling of the output, or None.

    An IFM cannot have a stride of 0, so without doubling each repetition takes one kernel.
    """
    broadcast_axes = [axis for axis, stride in enumerate(x.strides) if stride == 0 and x.shape[axis] > 1]
    # A single convolution can broadcast a small number of channels.
    broadcast_axes = [axis for axis in broadcast_axes if not _is_short_channel_axis(x, axis)]
    if x.buffer.role == Role.CONSTANT or math.prod(x.shape[axis] for axis in broadcast_axes) <= MAX_BROADCAST_KERNELS:
        return None
    return broadcast_axes[0]


def _is_short_channel_axis(x: View, axis: int) -> bool:
    return (
        math.prod(x.shape[axis + 1 :]) * x.itemsize < CHANNEL_GROUP and math.prod(x.shape[axis:]) <= 8 * CHANNEL_GROUP
    )


class LayerBuilder:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture  # Lowerings use it to choose the fastest exact implementation.
        self.layers: list[Step] = []
        self.source = ""  # The name of the operator being lowered.
        self._copies: dict[View, View] = {}

    def allocate_tensor(self, shape: Sequence[int], dtype: str) -> View:
        buffer = Buffer(self.source, tuple(shape), dtype)
        limits.check_count(f"bytes in a buffer of {self.source!r}", buffer.nbytes, limits.MAX_BUFFER_BYTES)
        return buffer.as_view()

    def make_constant(self, data: Array) -> View:
        return make_constant_view(self.source, data)

    def reshape_view(self, x: View, shape: Sequence[int]) -> View:
        """Reshape `x`, copying it first if strides cannot express `shape`."""
        if x.size == 0:
            return self.make_constant(np.empty(shape, x.dtype))
        return x.try_reshape(shape) or self.reshape_view(self.emit_copy(x), shape)

    def emit_copy(self, x: View, destination: View | None = None) -> View:
        """Copy between views of any rank, type and strides. Redundant copies are eliminated later."""
        if destination is None:
            if x not in self._copies:
                self._copies[x] = self.emit_copy(x, self.allocate_tensor(x.shape, x.dtype))
            return self._copies[x]
        assert (x.shape, x.itemsize) == (destination.shape, destination.itemsize), f"cannot copy {x} to {destination}"
        if not x.size:
            return destination
        axis = _find_doubling_axis(x)
        if axis is None:
            self._append_step(Copy(self.source, x, destination))
            return destination
        self.emit_copy(x[make_axis_index(axis, slice(1))], destination[make_axis_index(axis, slice(1))])
        copied_count = 1
        while count := min(copied_count, x.shape[axis] - copied_count):
            self.emit_copy(
                destination[make_axis_index(axis, slice(count))],
                destination[make_axis_index(axis, slice(copied_count, copied_count + count))],
            )
            copied_count += count
        return destination

    def emit_fill(self, destination: View, value: float) -> View:
        scalar = self.make_constant(np.array(value, destination.dtype))
        return self.emit_copy(
            replace(scalar, shape=destination.shape, strides=(0,) * len(destination.shape)), destination
        )

    def select_channels(self, x: View, channels: Array) -> View:
        """Emit `x[..., channels]` for 8-bit or 16-bit data. Neither depth may exceed `MAX_SELECTION_DEPTH`."""
        out = self.allocate_tensor((*x.shape[:-1], len(channels)), x.dtype)
        self._append_step(ChannelSelection(self.source, self._ensure_readable(x), out, channels))
        return out

    def emit_layer(self, op: Op, ifm: View, ofm: View, **fields: Any) -> View:
        """Add a `Layer` on views of rank 3, and return `ofm`. An input that the NPU cannot address is copied first."""
        if isinstance(fields.get("ifm2"), View):
            fields["ifm2"] = self._ensure_readable(fields["ifm2"])
        self._append_step(Layer(self.source, op, self._ensure_readable(ifm), ofm, **fields))
        return ofm

    def _append_step(self, step: Step) -> None:
        self.layers.append(step)
        limits.check_layer_count(self.source, len(self.layers))

    def _ensure_readable(self, x: View) -> View:
        return x if is_readable(x) else self.emit_copy(x)
