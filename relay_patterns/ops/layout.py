"""Data movement operators. On the NPU they become strided views, or copies if strides are insufficient."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import te, tirx, topi

from relay_patterns.emit.alternatives import emit_fastest
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.emit.copies import MAX_SELECTION_DEPTH
from relay_patterns.emit.gather import INDEX_TYPES, list_gather_lowerings
from relay_patterns.ir.operator import Operator, define_rule
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.shapes import (
    Permutation,
    get_static_shape,
    invert_permutation,
    make_axis_index,
    permute_sequence,
    to_slice,
)
from tir_passes.hardware.accelerator import Op
from tir_passes.ir.views import Array, View
from tir_passes.support.errors import Refusal

MAX_GATHER_RUNS = 1024  # Each run takes one kernel.
# Up to this many runs are never an indexed transfer, since later passes can eliminate or cascade their copies.
_MAX_COPIED_RUNS = 16


def _require_valid(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(f"{message}. Export the model again with fixed shapes.")


def _replace_axis(items: Sequence[Any], axis: int, *values: Any) -> tuple[Any, ...]:
    return (*items[:axis], *values, *items[axis + 1 :])


@dataclass(frozen=True)
class Reshape(Operator, name="reshape"):
    """The same elements in another shape."""

    shape: tuple[int, ...]
    is_view = True

    def infer(self, x: Tensor) -> TensorType:
        is_valid = math.prod(self.shape) == x.size and min(self.shape, default=0) >= 0
        _require_valid(is_valid, f"{x.name!r} of shape {x.shape} cannot become {self.shape}")
        return TensorType(self.shape, x.dtype)

    def compute(self, x: te.Tensor) -> te.Tensor:
        return topi.reshape(x, self.shape)

    def lower(self, builder: LayerBuilder, x: View) -> View:
        return builder.reshape_view(x, self.shape)


@dataclass(frozen=True)
class Transpose(Operator, name="transpose"):
    """Axis i of the result is axis `axes[i]` of the argument."""

    axes: tuple[int, ...]

    def infer(self, x: Tensor) -> TensorType:
        _require_valid(
            sorted(self.axes) == list(range(len(x.shape))), f"{self.axes} does not order the axes of {x.shape}"
        )
        return TensorType(permute_sequence(x.shape, self.axes), x.dtype)

    def compute(self, x: te.Tensor) -> te.Tensor:
        def compute_element(*index: Any) -> Any:
            return x(*permute_sequence(index, invert_permutation(self.axes)))

        return te.compute(permute_sequence(get_static_shape(x), self.axes), compute_element, name="transposed")

    def lower(self, builder: LayerBuilder, x: View) -> View:
        return x.transpose(self.axes)


@dataclass(frozen=True)
class Slice(Operator, name="slice"):
    """Along each axis, `shape` elements from `start` on, `step` apart. A negative step reverses."""

    start: tuple[int, ...]
    shape: tuple[int, ...]
    step: tuple[int, ...]

    @classmethod
    def from_index(cls, shape: Sequence[int], index: Sequence[slice]) -> Slice:
        """Create the slice that NumPy's `x[index]` selects from a tensor of `shape`."""
        items = [*index, *[slice(None)] * (len(shape) - len(index))]
        return cls.from_ranges([range(size)[item] for size, item in zip(shape, items, strict=True)])

    @classmethod
    def from_ranges(cls, ranges: Sequence[range]) -> Slice:
        return cls(
            tuple(indices.start for indices in ranges),
            tuple(map(len, ranges)),
            tuple(indices.step for indices in ranges),
        )

    @property
    def ranges(self) -> list[range]:
        return [range(a, a + n * step, step) for a, n, step in zip(self.start, self.shape, self.step, strict=True)]

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(map(to_slice, self.ranges))

    def infer(self, x: Tensor) -> TensorType:
        is_valid = len(x.shape) == len(self.start) == len(self.shape) == len(self.step) and all(self.step)
        is_valid = (
            is_valid and Slice.from_index(x.shape, self.index).ranges == self.ranges and min(self.shape, default=0) >= 0
        )
        _require_valid(
            is_valid, f"A slice of {self.shape} from {self.start} does not fit {x.name!r} of shape {x.shape}"
        )
        return TensorType(self.shape, x.dtype)

    def compute(self, x: te.Tensor) -> te.Tensor:
        def compute_element(*index: Any) -> Any:
            return x(*(indices.start + i * indices.step for indices, i in zip(self.ranges, index, strict=True)))

        return te.compute(self.shape, compute_element, name="sliced")

    def lower(self, builder: LayerBuilder, x: View) -> View:
        return x[self.index]

    def permute_axes(self, order: Permutation) -> Operator:
        return Slice(*(permute_sequence(values, order) for values in (self.start, self.shape, self.step)))


@dataclass(frozen=True)
class Concatenate(Operator, name="concatenate"):
    """Concatenates any number of tensors along `axis`."""

    axis: int
    operand_slice = slice(None)

    def infer(self, *parts: Tensor) -> TensorType:
        part_types = {(_replace_axis(part.shape, self.axis, 0), part.dtype) for part in parts}
        is_valid = len(part_types) == 1 and all(0 <= self.axis < len(part.shape) for part in parts)
        _require_valid(
            is_valid, f"{[f'{p.dtype}{list(p.shape)}' for p in parts]} cannot be joined along axis {self.axis}"
        )
        return TensorType(self._get_output_shape([part.shape for part in parts]), parts[0].dtype)

    def compute(self, *parts: te.Tensor) -> te.Tensor:
        shapes = [get_static_shape(part) for part in parts]
        starts = list(itertools.accumulate((shape[self.axis] for shape in shapes), initial=0))

        def select_part(index: Sequence[Any], first: int, end: int) -> Any:
            if end - first == 1:
                return parts[first](*_replace_axis(index, self.axis, index[self.axis] - starts[first]))
            middle = (first + end) // 2
            halves = select_part(index, first, middle), select_part(index, middle, end)
            return tirx.if_then_else(index[self.axis] < starts[middle], *halves)

        return te.compute(
            self._get_output_shape(shapes), lambda *index: select_part(index, 0, len(parts)), name="joined"
        )

    def lower(self, builder: LayerBuilder, *parts: View) -> View:
        out, start = builder.allocate_tensor(self._get_output_shape([part.shape for part in parts]), parts[0].dtype), 0
        for part in parts:
            builder.emit_copy(part, out[make_axis_index(self.axis, slice(start, start + part.shape[self.axis]))])
            start += part.shape[self.axis]
        return out

    def permute_axes(self, order: Permutation) -> Operator:
        return Concatenate(order.index(self.axis))

    def _get_output_shape(self, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        return _replace_axis(shapes[0], self.axis, sum(shape[self.axis] for shape in shapes))


@dataclass(frozen=True)
class Pad(Operator, name="pad"):
    """Adds (before, after) elements of the stored `value` to each axis."""

    padding: tuple[tuple[int, int], ...]
    value: int | float = 0

    def infer(self, x: Tensor) -> TensorType:
        is_valid = len(self.padding) == len(x.shape) and all(len(pair) == 2 and min(pair) >= 0 for pair in self.padding)
        _require_valid(is_valid, f"Padding {self.padding} does not fit {x.name!r} of shape {x.shape}")
        return TensorType(self._get_output_shape(x.shape), x.dtype)

    def compute(self, x: te.Tensor) -> te.Tensor:
        def compute_element(*index: Any) -> Any:
            input_index = [i - before for i, (before, _) in zip(index, self.padding, strict=True)]
            bounds_checks = [
                tirx.all(i >= 0, i < size)
                for i, size, pair in zip(input_index, get_static_shape(x), self.padding, strict=True)
                if any(pair)
            ]
            value = tirx.const(np.array(self.value, str(x.dtype)).item(), str(x.dtype))
            return (
                tirx.if_then_else(tirx.all(*bounds_checks), x(*input_index), value)
                if bounds_checks
                else x(*input_index)
            )

        return te.compute(self._get_output_shape(get_static_shape(x)), compute_element, name="padded")

    def lower(self, builder: LayerBuilder, x: View) -> View:
        inner = out = builder.allocate_tensor(self._get_output_shape(x.shape), x.dtype)
        leading, trailing = [], []
        for axis, ((before, _), size) in enumerate(zip(self.padding, x.shape, strict=True)):
            leading.append(inner[make_axis_index(axis, slice(before))])
            trailing.append(inner[make_axis_index(axis, slice(before + size, None))])
            inner = inner[make_axis_index(axis, slice(before, before + size))]
        for border in leading:
            builder.emit_fill(border, self.value)
        builder.emit_copy(x, inner)
        for border in reversed(trailing):
            builder.emit_fill(border, self.value)
        return out

    def permute_axes(self, order: Permutation) -> Operator:
        return replace(self, padding=permute_sequence(self.padding, order))

    def _get_output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(size + sum(pair) for size, pair in zip(shape, self.padding, strict=True))


@dataclass(frozen=True)
class Tile(Operator, name="tile"):
    """Repeats the tensor `repeats[i]` times along axis i, which broadcasts an axis of size 1."""

    repeats: tuple[int, ...]

    def infer(self, x: Tensor) -> TensorType:
        is_valid = len(self.repeats) == len(x.shape) and min(self.repeats, default=0) >= 0
        _require_valid(is_valid, f"{x.name!r} of shape {x.shape} cannot be repeated {self.repeats} times")
        return TensorType(self._get_output_shape(x.shape), x.dtype)

    def compute(self, x: te.Tensor) -> te.Tensor:
        def compute_element(*index: Any) -> Any:
            return x(*(i % max(size, 1) for i, size in zip(index, get_static_shape(x), strict=True)))

        return te.compute(self._get_output_shape(get_static_shape(x)), compute_element, name="tiled")

    def lower(self, builder: LayerBuilder, x: View) -> View:
        shape = tuple(itertools.chain(*zip(self.repeats, x.shape, strict=True)))
        strides = tuple(itertools.chain(*((0, stride) for stride in x.strides)))
        out = builder.allocate_tensor(self._get_output_shape(x.shape), x.dtype)
        builder.emit_copy(replace(x, shape=shape, strides=strides), builder.reshape_view(out, shape))
        return out

    def permute_axes(self, order: Permutation) -> Operator:
        return Tile(permute_sequence(self.repeats, order))

    def _get_output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(size * count for size, count in zip(shape, self.repeats, strict=True))


def split_into_strided_runs(indices: Array) -> Iterator[slice]:
    """Split `indices` into runs with a constant stride."""
    values, start = indices.tolist(), 0
    while start < len(values):
        step = values[start + 1] - values[start] if start + 1 < len(values) else 0
        end = start + 1
        while step and end < len(values) and values[end] - values[end - 1] == step:
            end += 1
        yield to_slice(range(values[start], values[end - 1] + (step or 1), step or 1))
        start = end


@dataclass(frozen=True)
class Gather(Operator, name="gather"):
    """Takes `indices`, clamped to range, along `axis`. Both arguments share `batch_axes` leading axes."""

    axis: int
    batch_axes: int = 0

    def infer(self, x: Tensor, indices: Tensor) -> TensorType:
        is_valid = 0 <= self.batch_axes <= self.axis < len(x.shape) and np.dtype(indices.dtype).kind in "iu"
        is_valid = (
            is_valid and x.shape[: self.batch_axes] == indices.shape[: self.batch_axes] and x.shape[self.axis] > 0
        )
        _require_valid(is_valid, f"{indices.dtype}{list(indices.shape)} cannot index axis {self.axis} of {x.shape}")
        return TensorType(self._get_output_shape(x.shape, indices.shape), x.dtype)

    def compute(self, x: te.Tensor, indices: te.Tensor) -> te.Tensor:
        end = self.axis + len(indices.shape) - self.batch_axes

        def compute_element(*index: Any) -> Any:
            raw_index = indices(*index[: self.batch_axes], *index[self.axis : end]).astype("int64")
            clamped_index = tirx.min(tirx.max(raw_index, 0), get_static_shape(x)[self.axis] - 1).astype("int32")
            return x(*index[: self.axis], clamped_index, *index[end:])

        return te.compute(
            self._get_output_shape(get_static_shape(x), get_static_shape(indices)), compute_element, name="gathered"
        )

    @define_rule(
        "indices are constant",
        "Gather in the application, or leave this operator on the CPU.",
        applies_to=lambda limits: Op.GATHER not in limits.operations,
    )
    def check_constant_indices(self, x: Tensor, indices: Tensor) -> Iterator[str]:
        if indices.data is None:
            yield f"{indices.name} is computed at run time"

    @define_rule(
        f"indices form at most {MAX_GATHER_RUNS} evenly spaced runs",
        "Reorder the weights of a neighbouring layer instead.",
        applies_to=lambda limits: Op.GATHER not in limits.operations,
    )
    def check_run_count(self, x: Tensor, indices: Tensor) -> Iterator[str]:
        if indices.data is not None and (count := self._count_runs(x.shape, indices.data)) > MAX_GATHER_RUNS:
            yield f"the indices form {count} runs"

    @define_rule(
        f"computed indices are {', '.join(INDEX_TYPES[:-1])} or {INDEX_TYPES[-1]}",
        "Cast the indices to int32.",
        applies_to=lambda limits: Op.GATHER in limits.operations,
    )
    def check_index_dtype(self, x: Tensor, indices: Tensor) -> Iterator[str]:
        if indices.data is None and indices.dtype not in INDEX_TYPES:
            yield f"{indices.name} is {indices.dtype}"

    def lower(self, builder: LayerBuilder, x: View, indices: View) -> View:
        if 0 in (shape := self._get_output_shape(x.shape, indices.shape)):
            return builder.allocate_tensor(shape, x.dtype)
        run_count = math.inf if indices.buffer.data is None else self._count_runs(x.shape, indices.to_array())
        lowerings = [lambda builder: self._lower_to_copies(builder, x, indices)] if run_count <= MAX_GATHER_RUNS else []
        if Op.GATHER in builder.architecture.limits.operations and run_count > _MAX_COPIED_RUNS:
            lowerings += list_gather_lowerings(x, indices, self.axis, self.batch_axes)
        return emit_fastest(builder, lowerings)

    def _lower_to_copies(self, builder: LayerBuilder, x: View, indices: View) -> View:
        batches = self._get_batch_indices(x.shape, indices.to_array())
        out = builder.allocate_tensor(_replace_axis(x.shape, self.axis, batches.shape[1]), x.dtype)
        can_select_channels = (
            self.axis == len(x.shape) - 1 and x.itemsize <= 2 and max(x.shape[-1], out.shape[-1]) <= MAX_SELECTION_DEPTH
        )
        axis = self.axis - self.batch_axes
        for batch, batch_indices in zip(np.ndindex(x.shape[: self.batch_axes]), batches, strict=True):
            runs, start = [x[batch][make_axis_index(axis, run)] for run in split_into_strided_runs(batch_indices)], 0
            for run in (
                [builder.select_channels(x[batch], batch_indices)] if can_select_channels and len(runs) > 2 else runs
            ):
                builder.emit_copy(run, out[batch][make_axis_index(axis, slice(start, start + run.shape[axis]))])
                start += run.shape[axis]
        return out

    def permute_axes(self, order: Permutation) -> Operator | None:
        return None if self.batch_axes else Gather(order.index(self.axis))

    def _count_runs(self, shape: Sequence[int], indices: Array) -> int:
        batches = self._get_batch_indices(shape, indices) if indices.size else ()
        return sum(len(list(split_into_strided_runs(batch))) for batch in batches)

    def _get_batch_indices(self, shape: Sequence[int], indices: Array) -> Array:
        rows = indices.astype(np.int64).reshape(math.prod(shape[: self.batch_axes]), -1)
        return np.clip(rows, 0, shape[self.axis] - 1)

    def _get_output_shape(self, shape: Sequence[int], index_shape: Sequence[int]) -> tuple[int, ...]:
        return _replace_axis(shape, self.axis, *index_shape[self.batch_axes :])
