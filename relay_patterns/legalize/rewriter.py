"""Rewrites a list of steps, mainly by relocating a temporary buffer into another buffer."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from relay_patterns.emit.builder import Step
from relay_patterns.emit.copies import (
    Copy,
    CopyAxis,
    PendingCopy,
    coalesce_axes,
    flip_negative_strides,
    get_copy_axes,
    is_readable,
)
from tir_passes.ir.layers import CpuLayer
from tir_passes.ir.views import Buffer, Role, View


class Relocation:
    """Maps the elements of `old`, which covers its whole buffer, to the addresses of `new`."""

    def __init__(self, old: View, new: View) -> None:
        old, new = flip_negative_strides(old, new)
        itemsize = old.itemsize
        axes = [
            CopyAxis(size, read_stride * itemsize, write_stride * itemsize)
            for size, read_stride, write_stride in get_copy_axes(old, new)
        ]
        self.axes = coalesce_axes(
            [*sorted(axes, key=lambda axis: -axis.read_stride), CopyAxis(itemsize, 1, 1)]
        )  # Strides are in bytes.
        self.buffer, self.start = new.buffer, new.offset * itemsize

    def __call__(self, view: View) -> View | None:
        """Return the relocated `view`, or None if strides cannot express it."""
        itemsize = view.itemsize
        first_address = view.offset * itemsize
        low = high = origin = self._to_coordinates(first_address)
        strides = []
        for size, stride in zip((*view.shape, itemsize), (*(s * itemsize for s in view.strides), 1), strict=True):
            next_coordinates = self._to_coordinates(first_address + stride) if size > 1 else origin
            deltas = [b - a for a, b in zip(origin, next_coordinates, strict=True)]
            low = [bound + min(delta, 0) * (size - 1) for bound, delta in zip(low, deltas, strict=True)]
            high = [bound + max(delta, 0) * (size - 1) for bound, delta in zip(high, deltas, strict=True)]
            strides.append(self._to_byte_offset(deltas) if size > 1 else stride)
        start = self.start + self._to_byte_offset(origin)
        if min(low) < 0 or any(bound >= axis.size for bound, axis in zip(high, self.axes, strict=True)):
            return None
        if strides.pop() != 1 or any(distance % itemsize for distance in (start, *strides)):
            return None
        return View(
            self.buffer, view.dtype, view.shape, tuple(stride // itemsize for stride in strides), start // itemsize
        )

    def _to_coordinates(self, address: int) -> list[int]:
        return [address // axis.read_stride % axis.size for axis in self.axes]

    def _to_byte_offset(self, deltas: Sequence[int]) -> int:
        return sum(delta * axis.write_stride for delta, axis in zip(deltas, self.axes, strict=True))


def covers_buffer(view: View) -> bool:
    """Return whether `view` addresses each element of its buffer exactly once, in any order."""
    view, _ = flip_negative_strides(view, view)
    return view.transpose(sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis])).covers_buffer


def _relocate_step(step: Step, buffer: Buffer, relocation: Relocation) -> Step | None:
    """Return `step` with its views of `buffer` relocated, or None if it cannot address them."""
    views = []
    for view in (*step.inputs, *step.outputs):
        if view.buffer is buffer:
            relocated = relocation(view)
            if relocated is None or not _can_address(step, relocated):
                return None
            view = relocated
        views.append(view)
    inputs, outputs = views[: len(step.inputs)], views[len(step.inputs) :]
    if isinstance(step, CpuLayer):
        return replace(step, inputs=tuple(inputs), outputs=tuple(outputs))
    if isinstance(step, PendingCopy) or len(inputs) == 1:
        return replace(step, ifm=inputs[0], ofm=outputs[0])
    return replace(step, ifm=inputs[0], ifm2=inputs[1], ofm=outputs[0])


def is_cpu_addressable(view: View, alignment: int) -> bool:
    return view.is_dense and view.buffer.role != Role.CONSTANT and view.offset * view.itemsize % alignment == 0


def _can_address(step: Step, view: View) -> bool:
    if isinstance(step, CpuLayer):
        return is_cpu_addressable(view, step.alignment)
    return isinstance(step, Copy) or is_readable(view)


class StepRewriter:
    """Holds steps under stable indices, and tracks the readers and writers of each buffer."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.relocations: dict[Buffer, Relocation] = {}
        self.reset_steps(steps)

    def reset_steps(self, steps: Sequence[Step]) -> None:
        self.steps: dict[int, Step] = {}
        self.readers: dict[Buffer, set[int]] = defaultdict(set)
        self.writers: dict[Buffer, set[int]] = defaultdict(set)
        for index, step in enumerate(steps):
            self.set_step(index, step)

    def set_step(self, index: int, step: Step) -> None:
        if index in self.steps:
            self._remove_uses(index)
        self.steps[index] = step
        for view in step.inputs:
            self.readers[view.buffer].add(index)
        for view in step.outputs:
            self.writers[view.buffer].add(index)

    def remove_step(self, index: int) -> None:
        self._remove_uses(index)
        del self.steps[index]

    def _remove_uses(self, index: int) -> None:
        for view in self.steps[index].inputs:
            self.readers[view.buffer].discard(index)
        for view in self.steps[index].outputs:
            self.writers[view.buffer].discard(index)

    def resolve_view(self, view: View) -> View | None:
        """Return an original `view` after all relocations, or None if it is no longer materialized."""
        resolved: View | None = view
        while resolved and resolved.buffer in self.relocations:
            resolved = self.relocations[resolved.buffer](resolved)
        return (
            resolved if resolved and (resolved.buffer.role != Role.TEMPORARY or self.writers[resolved.buffer]) else None
        )

    def is_fully_written(self, buffer: Buffer, index: int) -> bool:
        """Return whether every element of `buffer` is initialized before the step at `index`."""
        if buffer.role not in (Role.TEMPORARY, Role.OUTPUT):
            return True
        written = (
            view for step_index in self.writers[buffer] if step_index < index for view in self.steps[step_index].outputs
        )
        return sum(view.size * view.itemsize for view in written if view.buffer is buffer) == buffer.nbytes

    def relocate_buffer(self, index: int, old: View, new: View, preserves_values: bool = True) -> bool:
        """Try to remove the step at `index` by relocating the temporary that `old` covers to `new`."""
        buffer = old.buffer
        if buffer.role != Role.TEMPORARY or buffer is new.buffer or not covers_buffer(old):
            return False
        if new.buffer.role == Role.STATE and not self._can_alias_state(index, buffer, new.buffer):
            return False
        relocation = Relocation(old, new)
        replacements = {}
        for user in (self.readers[buffer] | self.writers[buffer]) - {index}:
            if (step := _relocate_step(self.steps[user], buffer, relocation)) is None:
                return False
            replacements[user] = step
        self.remove_step(index)
        for user, step in replacements.items():
            self.set_step(user, step)
        if preserves_values:
            self.relocations[buffer] = relocation
        return True

    def _can_alias_state(self, index: int, temporary: Buffer, state: Buffer) -> bool:
        """Return whether `temporary` can alias `state` without a step reading an overwritten value."""
        if index in self.readers[state]:
            return min(self.writers[state], default=math.inf) > max(self.readers[temporary], default=index)
        return min(self.writers[temporary]) > max(
            (step_index for step_index in self.readers[state] if step_index < index), default=-1
        )
