"""The byte ranges that commands access, and NumPy views of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tir_passes.hardware.accelerator import BRICK_DEPTH, Region, Shape

Array = NDArray[Any]
Memory = Mapping[int, NDArray[np.uint8]]  # by region
Box = tuple[slice, slice, slice]  # of rows, columns and channels


class Span(NamedTuple):
    """Consecutive bytes of a region."""

    region: int
    start: int
    end: int

    def overlaps_span(self, other: Span) -> bool:
        return self.region == other.region and self.start < other.end and other.start < self.end

    def __str__(self) -> str:
        region_name = "SHRAM" if self.region == Region.SHRAM else f"region {self.region}"
        return f"bytes {self.start} to {self.end} of {region_name}"


class StridedRange(NamedTuple):
    """Runs of `run_bytes` contiguous bytes, repeated along each axis of `counts`."""

    span: Span  # its bounds
    offset: int
    counts: tuple[int, ...]
    strides: tuple[int, ...]
    run_bytes: int

    @classmethod
    def from_axes(cls, region: int, offset: int, run_bytes: int, *axes: tuple[int, int]) -> StridedRange:
        """Create a range from one (count, stride) pair per axis."""
        start, end = offset, offset + run_bytes
        counts, strides = [], []
        for count, stride in axes:
            if stride < 0:
                start += (count - 1) * stride
            else:
                end += (count - 1) * stride
            counts.append(count)
            strides.append(stride if count > 1 else 0)  # Canonical form, so that equal ranges compare equal.
        return cls(Span(region, start, end), offset, tuple(counts), tuple(strides), run_bytes)

    @property
    def size(self) -> int:
        return math.prod(self.counts) * self.run_bytes

    @property
    def has_self_overlap(self) -> bool:
        """Whether two runs overlap, which is impossible if each stride spans all axes with smaller strides."""
        if self.size > self.span.end - self.span.start:
            return True
        extent = self.run_bytes
        for stride, count in sorted(zip(map(abs, self.strides), self.counts, strict=True)):
            if count > 1 and stride < extent:
                starts = np.dot(self.strides, np.indices(self.counts).reshape(len(self.counts), -1))
                return bool(np.diff(np.sort(starts)).min() < self.run_bytes)
            extent += (count - 1) * stride
        return False

    def get_view(self, memory: Memory, dtype: np.dtype[Any]) -> Array:
        shape = (*self.counts, self.run_bytes // dtype.itemsize)
        return np.ndarray(shape, dtype, memory[self.span.region], self.offset, (*self.strides, dtype.itemsize))

    def get_byte_view(self, regions: Mapping[int, Array]) -> Array:
        """Return a view of `regions`, whose arrays hold one element of any type per byte."""
        elements = regions[self.span.region]
        itemsize = elements.itemsize
        strides = (*[stride * itemsize for stride in self.strides], itemsize)
        return np.ndarray((*self.counts, self.run_bytes), elements.dtype, elements, self.offset * itemsize, strides)


def find_overlap(first: Sequence[StridedRange], second: Sequence[StridedRange]) -> Span | None:
    """Return bounds on the bytes that a range of `first` shares with one of `second`, or None."""
    for a in first:
        for b in second:
            if a.span.overlaps_span(b.span) and _has_common_bytes(a, b):
                return Span(a.span.region, max(a.span.start, b.span.start), min(a.span.end, b.span.end))
    return None


def _has_common_bytes(a: StridedRange, b: StridedRange) -> bool:
    """Test for exact overlap. NumPy uses only addresses, so the unbacked views are never read."""
    origin = np.empty(1, np.uint8)
    views = (as_strided(origin, (2, *x.counts, x.run_bytes), (x.offset, *x.strides, 1))[1] for x in (a, b))
    return np.shares_memory(*views)


@dataclass(frozen=True)
class FeatureMap:
    region: int
    shape: Shape
    dtype: np.dtype[Any]
    zero_point: int
    is_nhcwb16: bool  # Otherwise NHWC.
    strides: Shape  # bytes between rows, columns and bricks
    bases: tuple[int, ...]  # of the tiles: top left, top right, bottom left, bottom right
    left_width: int
    top_heights: tuple[int, int]  # of the left and the right tiles

    @classmethod
    def from_internal(cls, shape: Shape, dtype: np.dtype[Any], zero_point: int) -> FeatureMap:
        """Create a feature map without addresses: a scalar, or the contents of a chaining buffer or accumulators."""
        return cls(Region.SHRAM, shape, dtype, zero_point, False, Shape(0, 0, 0), (), shape.w, (shape.h, shape.h))

    @property
    def is_in_memory(self) -> bool:
        return bool(self.bases)

    @property
    def box(self) -> Box:
        return slice(0, self.shape.h), slice(0, self.shape.w), slice(0, self.shape.c)

    @cached_property
    def tiles(self) -> tuple[tuple[Box, StridedRange], ...]:
        return tuple(self.split_box(self.box)) if self.is_in_memory else ()

    @cached_property
    def ranges(self) -> tuple[StridedRange, ...]:
        """The byte ranges of exactly the elements."""
        return tuple(area for _, area in self.tiles)

    @cached_property
    def footprint(self) -> tuple[StridedRange, ...]:
        """The elements and the padding channels of their last bricks, which the NPU may also access."""
        if not self.is_nhcwb16 or self.shape.c % BRICK_DEPTH == 0:
            return self.ranges
        rows, columns, _ = self.box
        return tuple(
            area for _, area in self.split_box((rows, columns, slice(0, self.shape.c + -self.shape.c % BRICK_DEPTH)))
        )

    def split_box(self, box: Box) -> Iterator[tuple[Box, StridedRange]]:
        """Split `box` into parts that each have one base address and regular strides."""
        rows, columns, channels = box
        for right, (column_slice, x) in _split_at_tile_boundary(columns, self.left_width):
            for lower, (row_slice, y) in _split_at_tile_boundary(rows, self.top_heights[right]):
                base = self.bases[2 * lower + right] + y * self.strides.h + x * self.strides.w
                plane = (
                    (row_slice.stop - row_slice.start, self.strides.h),
                    (column_slice.stop - column_slice.start, self.strides.w),
                )
                for channel_slice, offset, run_count, run_bytes in self._iterate_channel_runs(channels):
                    yield (
                        (row_slice, column_slice, channel_slice),
                        StridedRange.from_axes(
                            self.region, base + offset, run_bytes, *plane, (run_count, self.strides.c)
                        ),
                    )

    def _iterate_channel_runs(self, channels: slice) -> Iterator[tuple[slice, int, int, int]]:
        """Yield (channels, byte offset, run count, bytes per run)."""
        itemsize, start = self.dtype.itemsize, channels.start
        if not self.is_nhcwb16:
            yield channels, start * itemsize, 1, (channels.stop - start) * itemsize
            return
        while start < channels.stop:
            brick, lane = divmod(start, BRICK_DEPTH)
            width = min(BRICK_DEPTH - lane, channels.stop - start)
            run_count = (channels.stop - start) // BRICK_DEPTH if width == BRICK_DEPTH else 1
            yield (
                slice(start, start + run_count * width),
                brick * self.strides.c + lane * itemsize,
                run_count,
                width * itemsize,
            )
            start += run_count * width

    def load(self, memory: Memory, dtype: type[np.number[Any]]) -> Array:
        """Return the elements minus the zero point."""
        values = np.empty(self.shape, dtype)
        for box, area in self.tiles:
            stored = area.get_view(memory, self.dtype)
            values[box].reshape(stored.shape)[...] = stored  # splitting one axis never copies
        if self.zero_point:
            values -= self.zero_point
        return values

    def store(self, memory: Memory, values: Array) -> None:
        for box, area in self.tiles:
            stored = area.get_view(memory, self.dtype)
            stored[...] = values[box].reshape(stored.shape)


def _split_at_tile_boundary(extent: slice, boundary: int) -> Iterator[tuple[int, tuple[slice, int]]]:
    """Yield (side, (part, offset in the tile)) for each side of `boundary` that `extent` covers."""
    if extent.start < boundary:
        yield 0, (slice(extent.start, min(extent.stop, boundary)), extent.start)
    if extent.stop > boundary:
        start = max(extent.start, boundary)
        yield 1, (slice(start, extent.stop), start - boundary)
