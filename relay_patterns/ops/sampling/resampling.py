"""Resizes for an NPU that has a resize unit: finds the evenly spaced positions that equal given coordinates."""

import math
from collections.abc import Iterator

import numpy as np

from relay_patterns.emit.builder import LayerBuilder
from tir_passes.hardware.accelerator import Op
from tir_passes.ir.layers import Resampling, Window
from tir_passes.ir.views import Array, View

_MAX_UNIT = 2048
_MAX_STEP = 16  # Exclusive, in input elements.


def fit_bilinear_axis(positions: Array, unit: int, size: int) -> Resampling | None:
    """Return the resampling with `positions`, which are in steps of 1 / `unit` and clamped to `size` elements."""
    steps = np.diff(positions, append=positions[-1] + (unit if len(positions) == 1 else 0))
    index = int(steps.argmax())  # Clamping only shortens steps.
    axis = Resampling(unit, int(steps[index]), int(positions[index] - index * steps[index]))
    # The sum is divided by a shift.
    is_supported = unit.bit_count() == 1 and _is_in_range(axis, len(positions), size)
    is_equal = np.array_equal(_get_positions(axis, len(positions)).clip(0, (size - 1) * unit), positions)
    return axis if is_supported and is_equal else None


def fit_nearest_axis(indices: Array, size: int) -> Resampling | None:
    """Return a resampling of `size` elements whose nearest inputs are `indices`."""
    for axis in _generate_nearest_candidates(len(indices), size):
        nearest = (_get_positions(axis, len(indices)) + axis.unit // 2) // axis.unit
        if _is_in_range(axis, len(indices), size) and np.array_equal(nearest.clip(0, size - 1), indices):
            return axis
    return None


def emit_resampling(builder: LayerBuilder, x: View, extents: tuple[int, int], window: Window) -> View:
    out = builder.allocate_tensor((x.shape[0], *extents, x.shape[3]), x.dtype)
    for batch in range(x.shape[0]):
        builder.emit_layer(Op.RESIZE, x[batch], out[batch], window=window)
    return out


def _generate_nearest_candidates(count: int, size: int) -> Iterator[Resampling]:
    """Yield the conventions of model formats: half-pixel centres, rounding down, and aligned corners."""
    for outputs, inputs in ((count, size), (max(count - 1, 1), max(size - 1, 1))):
        unit, step = (2 * extent // math.gcd(outputs, inputs) for extent in (outputs, inputs))
        yield from (Resampling(unit, step, offset) for offset in ((step - unit) // 2, -unit // 2, 0))


def _get_positions(axis: Resampling, count: int) -> Array:
    return np.arange(count) * axis.step + axis.offset


def _is_in_range(axis: Resampling, count: int, size: int) -> bool:
    """Return whether the registers can hold `axis`, and the offset of a kernel that starts at any output."""
    unit, step, offset = axis
    ends_in_input = (count - 1) * step + offset < size * unit
    return unit <= _MAX_UNIT and 0 < step < _MAX_STEP * unit and -unit <= offset < unit and ends_in_input
