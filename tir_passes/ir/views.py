"""Buffers and strided views, which express reshapes, slices and transposes as addressing."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@functools.cache
def _get_itemsize(dtype: str) -> int:
    return np.dtype(dtype).itemsize


class Role(Enum):
    TEMPORARY = "temporary"  # The planner chooses its layout, and may store only some rows at a time.
    INPUT = "input"  # Dense and row-major, like the roles below. May be overwritten after its last read.
    OUTPUT = "output"  # Live until the end of the run, even if it is also an input and has no writer.
    STATE = "state"  # Stored outside the arena, and preserved between runs.
    CONSTANT = "constant"


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Role = Role.TEMPORARY
    data: Array | None = None  # Set for constants only.
    has_disjoint_windows: bool = False  # No row is read for two output rows, so it is dead between stripes.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _get_itemsize(self.dtype)

    def as_view(self) -> View:
        return View(self, self.dtype, self.shape, compute_dense_strides(self.shape))


def make_constant_view(name: str, data: Array) -> View:
    data = np.asarray(data, order="C")
    return Buffer(name, data.shape, data.dtype.name, Role.CONSTANT, data).as_view()


def compute_dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """A NumPy-style view of a row-major buffer. `strides` and `offset` count elements of `dtype`."""

    buffer: Buffer
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return _get_itemsize(self.dtype)

    @property
    def is_dense(self) -> bool:
        return all(
            n == 1 or a == b
            for n, a, b in zip(self.shape, self.strides, compute_dense_strides(self.shape), strict=True)
        )

    @property
    def covers_buffer(self) -> bool:
        """Whether the view covers the entire buffer in row-major order."""
        return self.is_dense and self.size * self.itemsize == self.buffer.nbytes

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> View:
        items = index if isinstance(index, tuple) else (index,)
        items += (slice(None),) * (len(self.shape) - len(items))
        shape, strides, offset = [], [], self.offset
        for item, size, stride in zip(items, self.shape, self.strides, strict=True):
            if isinstance(item, slice):
                selected = range(size)[item]
                shape.append(len(selected))
                strides.append(stride * selected.step)
                offset += stride * selected.start
            else:
                offset += stride * range(size)[item]
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), offset)

    def transpose(self, axes: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def try_reshape(self, shape: Sequence[int]) -> View | None:
        """Return a view of the same elements with `shape`, or None if strides cannot express it."""
        assert math.prod(shape) == self.size, f"cannot reshape {self.shape} to {tuple(shape)}"
        source_axes = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        strides: list[int] = []
        remaining, step = 1, 1  # The unconsumed length and the stride of the innermost evenly spaced run.
        for size in reversed(shape):
            if remaining == 1 and size > 1:
                remaining, step = source_axes.pop()
            while remaining % size:
                if source_axes[-1][1] != remaining * step:
                    return None
                remaining *= source_axes.pop()[0]
            strides.append(step)
            remaining, step = remaining // size, step * size
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    def reinterpret(self, dtype: str) -> View:
        """Return the same bytes as `dtype`. A width change resizes the last axis, which must be contiguous."""
        old_itemsize, new_itemsize = self.itemsize, np.dtype(dtype).itemsize
        if old_itemsize == new_itemsize:
            return replace(self, dtype=dtype)
        outer_strides = tuple(stride * old_itemsize // new_itemsize for stride in self.strides[:-1])
        shape = (*self.shape[:-1], self.shape[-1] * old_itemsize // new_itemsize)
        return View(self.buffer, dtype, shape, (*outer_strides, 1), self.offset * old_itemsize // new_itemsize)

    def to_array(self) -> Array:
        """Return the elements of a view of a constant buffer."""
        assert self.buffer.data is not None
        flat = np.ascontiguousarray(self.buffer.data).reshape(-1).view(self.dtype)
        return np.lib.stride_tricks.as_strided(
            flat[self.offset :], self.shape, [stride * self.itemsize for stride in self.strides], writeable=False
        )
