"""Shapes, axis permutations and broadcasting."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal

Permutation = tuple[int, ...]  # As in `np.transpose`.


def get_static_shape(x: te.Tensor | tirx.Var) -> tuple[int, ...]:
    """Return the shape of a TE tensor or a TIR buffer as Python integers."""
    return tuple(map(int, x.shape))


def permute_sequence[T](values: Sequence[T], order: Permutation) -> tuple[T, ...]:
    return tuple(values[axis] for axis in order)


def invert_permutation(order: Permutation) -> Permutation:
    return tuple(order.index(axis) for axis in range(len(order)))


def to_slice(indices: range) -> slice:
    """Return the slice that selects the non-negative `indices`."""
    return slice(indices.start, None if indices.stop < 0 else indices.stop, indices.step) if indices else slice(0)


def make_axis_index(axis: int, item: slice) -> tuple[slice, ...]:
    """Return the NumPy index that applies `item` to `axis`."""
    return (*[slice(None)] * axis, item)


def split_axis(shape: Sequence[int], axis: int, sizes: Sequence[int]) -> list[tuple[slice, ...]]:
    """Return the NumPy indices that split `axis` into parts of `sizes`."""
    if sum(sizes) != shape[axis] or min(sizes) < 0:
        raise Refusal(f"Axis {axis} of {list(shape)} does not divide into {list(sizes)}. Export the model again.")
    return [make_axis_index(axis, slice(*pair)) for pair in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def resolve_shape(shape: Sequence[int], element_count: int) -> tuple[int, ...]:
    """Replace a size of -1 in `shape`, so that the shape has `element_count` elements."""
    known_count = math.prod(size for size in shape if size != -1)
    return tuple(element_count // known_count if size == -1 else size for size in shape)


def align_to_axis(values: Array, axis: int, rank: int) -> Array:
    """Reshape per-tensor or per-axis `values` to broadcast along `axis` of a tensor of `rank`."""
    return values.reshape(()) if values.size == 1 else values.reshape(-1, *[1] * (rank - 1 - range(rank)[axis]))


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(np.broadcast_shapes(*(tuple(map(int, shape)) for shape in shapes)))
    except ValueError:
        shape_list = " and ".join(str(list(shape)) for shape in shapes)
        raise Refusal(
            f"The shapes {shape_list} do not broadcast. Make each pair of sizes equal, or one of them 1."
        ) from None


def broadcast_index(index: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple(i if size > 1 else 0 for i, size in zip(index[len(index) - len(shape) :], shape, strict=True))


def broadcast_element(x: te.Tensor, index: tuple[Any, ...]) -> Any:
    return x(*broadcast_index(index, get_static_shape(x)))
