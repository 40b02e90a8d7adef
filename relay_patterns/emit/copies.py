"""Pending copies between strided views. Those that copy elimination leaves become kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tir_passes.ir.views import Array, View

CHANNEL_GROUP = 8  # A kernel processes channels in groups of this size.
MAX_SELECTION_DEPTH = 512  # Selecting channels with a convolution is quadratic in the depth.


@dataclass(frozen=True, eq=False)
class PendingCopy:
    source: str
    ifm: View
    ofm: View

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.ifm,)

    @property
    def outputs(self) -> tuple[View, ...]:
        return (self.ofm,)


class Copy(PendingCopy):
    """A copy between views of equal shape and element size, with any rank and strides."""


@dataclass(frozen=True, eq=False)
class ChannelSelection(PendingCopy):
    """`ofm = ifm[..., channels]`, between views that kernels can address."""

    channels: Array


class CopyAxis(NamedTuple):
    """One loop of a copy, with its stride in the source and in the destination."""

    size: int
    read_stride: int
    write_stride: int


def is_readable(x: View) -> bool:
    """Return whether a kernel can address `x` as an input."""
    has_positive_strides = all(size == 1 or stride > 0 for size, stride in zip(x.shape, x.strides, strict=True))
    return has_positive_strides and (not x.shape or x.shape[-1] == 1 or x.strides[-1] == 1)


def flip_negative_strides(first: View, second: View) -> tuple[View, View]:
    """Flip both views along each axis on which `first` has a negative stride."""
    flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in first.strides)
    return first[flips], second[flips]


def get_copy_axes(ifm: View, ofm: View) -> list[CopyAxis]:
    return [axis for axis in map(CopyAxis, ifm.shape, ifm.strides, ofm.strides, strict=True) if axis.size != 1]


def coalesce_axes(axes: Sequence[CopyAxis]) -> list[CopyAxis]:
    """Merge adjacent axes that are contiguous in both the source and the destination."""
    result: list[CopyAxis] = []
    for axis in axes:
        if result and result[-1][1:] == (axis.size * axis.read_stride, axis.size * axis.write_stride):
            axis = axis._replace(size=result.pop().size * axis.size)
        result.append(axis)
    return result
