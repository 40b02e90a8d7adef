"""Builds the operators that select, reorder or overwrite elements by index."""

import math
from collections.abc import Sequence

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.indexing import TopIndices, UpdateSlice
from relay_patterns.ops.cpu.scalar import Dequantize
from relay_patterns.ops.elementwise.arithmetic import Add, Multiply
from relay_patterns.ops.elementwise.int32 import Int32Sum, Scatter
from relay_patterns.ops.layout import Concatenate, Gather, Pad, Slice
from relay_patterns.ops.reductions.cumulative_sum import CumulativeSum
from relay_patterns.qdq import layers
from relay_patterns.qdq.builder import QdqBuilder
from relay_patterns.qdq.operands import collapse_uniform_axes
from relay_patterns.shapes import make_axis_index
from tir_passes.ir.views import compute_dense_strides
from tir_passes.support.errors import Refusal


def build_axis_slice(builder: QdqBuilder, x: Tensor, axis: int, item: slice) -> Tensor:
    return builder.apply_op(Slice.from_index(x.shape, make_axis_index(axis, item)), x)


def build_move_axis(builder: QdqBuilder, x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(len(x.shape)))
    order.insert(x.normalize_axis(destination), order.pop(source))
    return layers.build_transpose(builder, x, order)


def build_top_k(
    builder: QdqBuilder, x: Tensor, count: int, axis: int, index_dtype: str, is_ascending: bool = False
) -> list[Tensor]:
    """Return the `count` largest values along `axis`, or the smallest if `is_ascending`, and their indices."""
    rows, last_axis = build_move_axis(builder, x, axis, -1), len(x.shape) - 1
    indices = builder.emit_op(TopIndices(count, is_ascending), builder.quantized_sources.get(rows, rows))
    results = (
        builder.apply_op(Gather(last_axis, last_axis), rows, indices),
        layers.build_cast(builder, indices, index_dtype),
    )
    return [build_move_axis(builder, result, -1, axis) for result in results]


def build_gather_elements(builder: QdqBuilder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Build `np.take_along_axis`. On the other axes, `indices` may be shorter than `x`."""
    crop = [slice(None if other == axis else size) for other, size in enumerate(indices.shape)]
    x, last_axis = builder.apply_op(Slice.from_index(x.shape, crop), x), len(x.shape) - 1
    if indices.data is not None and (shared := collapse_uniform_axes(indices.data)).size == shared.shape[axis]:
        return layers.build_gather(
            builder, x, make_constant(np.resize(shared, indices.shape[axis]), indices.name), axis
        )
    indices = _wrap_indices(builder, indices, x.shape[axis])
    rows, row_indices = (build_move_axis(builder, tensor, axis, -1) for tensor in (x, indices))
    return build_move_axis(builder, builder.apply_op(Gather(last_axis, last_axis), rows, row_indices), -1, axis)


def build_gather_nd(builder: QdqBuilder, x: Tensor, coordinates: Tensor, batch_rank: int = 0) -> Tensor:
    """Gather at `coordinates`, whose last axis indexes the axes of `x` after the first `batch_rank`."""
    end = batch_rank + coordinates.shape[-1]
    sizes = x.shape[batch_rank:end]
    rows = layers.build_reshape(builder, x, (*x.shape[:batch_rank], math.prod(sizes), *x.shape[end:]))
    return builder.apply_op(Gather(batch_rank, batch_rank), rows, _flatten_coordinates(builder, coordinates, sizes))


def build_scatter_nd(builder: QdqBuilder, x: Tensor, coordinates: Tensor, updates: Tensor) -> Tensor:
    """Overwrite the slices of `x` at `coordinates`, whose last axis indexes the first axes of `x`."""
    sizes = x.shape[: coordinates.shape[-1]]
    return _scatter_rows(builder, x, math.prod(sizes), _flatten_coordinates(builder, coordinates, sizes), updates)


def build_scatter_elements(builder: QdqBuilder, x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Build `np.put_along_axis`."""
    strides = compute_dense_strides(x.shape)
    grids = np.indices(indices.shape, np.int32, sparse=True)
    offsets = sum(positions * (other != axis) * strides[other] for other, positions in enumerate(grids))
    scaled = builder.emit_op(
        Multiply(), _wrap_indices(builder, indices, x.shape[axis]), make_constant(np.int32(strides[axis]))
    )
    flat_indices = builder.emit_op(Add(), scaled, make_constant(np.asarray(offsets, np.int32), "offsets"))
    return _scatter_rows(builder, x, x.size, flat_indices, updates)


def _scatter_rows(builder: QdqBuilder, x: Tensor, row_count: int, indices: Tensor, updates: Tensor) -> Tensor:
    rows = layers.build_reshape(builder, x, (1, row_count, x.size // row_count))
    updates = layers.build_reshape(builder, updates, (1, indices.size, rows.shape[2]))
    if indices.data is None:
        result = builder.apply_op(Scatter(), rows, layers.build_reshape(builder, indices, (1, indices.size)), updates)
    else:
        sources = np.arange(row_count, dtype=np.int32)
        sources[indices.data.ravel()] = row_count + np.arange(indices.size)
        joined = builder.apply_op(Concatenate(1), rows, updates)
        result = builder.apply_op(Gather(1), joined, make_constant(sources, "sources"))
    return layers.build_reshape(builder, result, x.shape)


def _wrap_indices(builder: QdqBuilder, indices: Tensor, sizes: int | Sequence[int]) -> Tensor:
    """Return `indices` as non-negative int32 values. `sizes` broadcasts against them."""
    bounds = np.array(sizes, np.int32)
    if indices.data is None:
        return builder.apply_formula("floor_mod", layers.build_cast(builder, indices, "int32"), make_constant(bounds))
    if ((indices.data < -bounds) | (indices.data >= bounds)).any():
        raise Refusal(f"An index in {indices.name!r} is outside the size {sizes}. Correct the model.")
    return make_constant((indices.data % bounds).astype(np.int32), indices.name)


def _flatten_coordinates(builder: QdqBuilder, coordinates: Tensor, sizes: Sequence[int]) -> Tensor:
    strides = make_constant(np.array(compute_dense_strides(sizes), np.int32), "strides")
    terms = builder.emit_op(Multiply(), _wrap_indices(builder, coordinates, sizes), strides)
    return builder.emit_op(Int32Sum(axes=(len(coordinates.shape) - 1,)), terms)


def build_dynamic_slice(builder: QdqBuilder, x: Tensor, start: Tensor, shape: Sequence[int]) -> Tensor:
    """Slice `shape` elements from the run-time coordinates `start`."""
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            first = build_axis_slice(builder, start, 0, slice(axis, axis + 1))
            indices = builder.emit_op(Add(), first, make_constant(np.arange(size, dtype=start.dtype), "offsets"))
            x = builder.apply_op(Gather(axis), x, indices)
    return x


def build_update_slice(builder: QdqBuilder, x: Tensor, update: Tensor, start: Tensor) -> Tensor:
    """Write `update` into `x` at `start`. With a constant `start`, this is only addressing on the NPU."""
    if start.data is None:
        return builder.emit_op(UpdateSlice(), x, update, start)
    UpdateSlice().infer(x, update, start)
    first = start.data.clip(0, np.subtract(x.shape, update.shape)).tolist()
    window = [slice(begin, begin + size) for begin, size in zip(first, update.shape, strict=True)]
    for axis in reversed(range(len(x.shape))):
        if update.shape[axis] < x.shape[axis]:
            before, after = (
                builder.apply_op(Slice.from_index(x.shape, [*window[:axis], item]), x)
                for item in (slice(window[axis].start), slice(window[axis].stop, None))
            )
            update = builder.apply_op(Concatenate(axis), before, update, after)
    return update


def build_one_hot(builder: QdqBuilder, indices: Tensor, depth: int, axis: int, on: Tensor, off: Tensor) -> Tensor:
    """Insert `axis` with `depth` elements, which are `on` at each of `indices` and `off` elsewhere."""
    axis = range(len(indices.shape) + 1)[axis]
    expanded = layers.build_reshape(builder, indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    limits.check_shape(builder.name, (indices.size, depth))
    classes = np.arange(depth).astype(indices.dtype).reshape(-1, *[1] * (len(indices.shape) - axis))
    is_match = builder.apply_formula("equal", expanded, make_constant(classes, "classes"))
    return builder.apply_formula("select", is_match, on, off)


def build_cumulative_sum(
    builder: QdqBuilder, x: Tensor, axis: int, *, exclusive: bool, reverse: bool, zero_point: int = 0
) -> Tensor:
    """Build prefix sums of `x - zero_point`. Those of 8-bit and 16-bit integers are int32."""
    if (source := builder.quantized_sources.get(x)) and source.quantization:
        quantization = source.quantization
        sums = build_cumulative_sum(
            builder, source, axis, exclusive=exclusive, reverse=reverse, zero_point=quantization.zero_point
        )
        return builder.apply_op(Dequantize(quantization.scale, 0), sums)
    if reverse:
        x = build_axis_slice(builder, x, axis, slice(None, None, -1))
    if exclusive:
        pad = Pad(tuple((int(other == axis), 0) for other in range(len(x.shape))), zero_point)
        x = builder.apply_op(pad, build_axis_slice(builder, x, axis, slice(-1)))
    sums = builder.emit_op(CumulativeSum(axis, zero_point), x)
    return build_axis_slice(builder, sums, axis, slice(None, None, -1)) if reverse else sums
