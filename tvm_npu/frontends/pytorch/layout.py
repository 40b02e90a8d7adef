"""Converters for ATen's data movement operators and constants."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Concatenate, Gather, Tile
from relay_patterns.qdq import indexing, layers
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tir_passes.support.integer_math import ceil_div
from tvm_npu.frontends import block_shuffle
from tvm_npu.frontends.pytorch.normalize import DROPOUT_OPERATORS, IDENTITY_OPERATORS, RESHAPE_OPERATORS
from tvm_npu.frontends.pytorch.operation import AtenOp, Operand, register_converter
from tvm_npu.frontends.pytorch.reductions import EVALUATION_HINT

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_PAD_OPERATORS = {
    f"{prefix}_pad{rank}d": mode
    for prefix, mode in (("reflection", "reflect"), ("replication", "replicate"))
    for rank in (1, 2)
}


def build_slice(op: AtenOp, x: Tensor, dim: int, item: slice) -> Tensor:
    return indexing.build_axis_slice(op.builder, x, x.normalize_axis(dim), item)


def _take_indices(op: AtenOp, x: Tensor, dim: int, indices: Array) -> Tensor:
    return layers.build_gather(op.builder, x, make_constant(indices, "indices"), x.normalize_axis(dim))


@register_converter(*IDENTITY_OPERATORS, *DROPOUT_OPERATORS, "clone", "_clone_dim_order")
def convert_identity(op: AtenOp, input: Tensor, p: float = 0, train: bool = False) -> Tensor:
    if train and p:
        raise Refusal(f"It drops values at random. {EVALUATION_HINT}")
    return input


@register_converter(*RESHAPE_OPERATORS)
def convert_reshape(op: AtenOp, input: Tensor, **shape_arguments: Any) -> Tensor:
    if input.dtype != op.dtype:
        raise Refusal(f"It reinterprets {input.dtype} as {op.dtype}. Convert the values with Tensor.to.")
    return op.reshape_result(input)


@register_converter("expand", "expand_as", "broadcast_to")
def convert_expand(op: AtenOp, input: Tensor, **shape_arguments: Any) -> Tensor:
    return layers.build_broadcast(op.builder, input, op.shape)


@register_converter("copy")
def convert_copy(op: AtenOp, src: Operand) -> Tensor:
    return layers.build_broadcast(op.builder, op.to_tensor(src), op.shape)


@register_converter(
    *(spelling for name in ("full", "zeros", "ones", "empty") for spelling in (name, f"{name}_like", f"new_{name}")),
    *("fill", "zero", "scalar_tensor"),
)
def convert_fill(op: AtenOp, input: Tensor | None = None, size: Any = None, **fill_value: Operand) -> Tensor:
    [value] = fill_value.values() or ["ones" in op.code]
    return layers.build_broadcast(op.builder, op.to_tensor(value), op.shape)


@register_converter("arange")
def convert_arange(op: AtenOp, end: float, start: float = 0, step: float = 1) -> Tensor:
    return make_constant((start + step * np.arange(*op.shape)).astype(op.dtype), op.builder.name)


@register_converter("linspace")
def convert_linspace(op: AtenOp, start: float, end: float, steps: int) -> Tensor:
    return make_constant(np.linspace(start, end, op.shape[0]).astype(op.dtype), op.builder.name)


@register_converter("eye")
def convert_eye(op: AtenOp, n: int, m: int | None = None) -> Tensor:
    return make_constant(np.eye(op.shape[0], op.shape[1], dtype=op.dtype), op.builder.name)


@register_converter("tril", "triu")
def convert_triangle(op: AtenOp, input: Tensor, diagonal: int = 0) -> Tensor:
    mask = (np.tril if op.code == "tril" else np.triu)(np.ones(input.shape[-2:], bool), diagonal)
    return op.apply_formula("select", make_constant(mask, "mask"), input, op.to_tensor(0))


@register_converter("permute", "numpy_T", "t")
def convert_permute(op: AtenOp, input: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    order = range(len(input.shape))[::-1] if dims is None else [input.normalize_axis(axis) for axis in dims]
    return layers.build_transpose(op.builder, input, order)


@register_converter("transpose", "swapaxes", "mT")
def convert_transpose(op: AtenOp, input: Tensor, **axes: int) -> Tensor:
    order, (first, second) = list(range(len(input.shape))), axes.values() or (-2, -1)
    order[first], order[second] = order[second], order[first]
    return layers.build_transpose(op.builder, input, order)


@register_converter("movedim", "moveaxis")
def convert_movedim(op: AtenOp, input: Tensor, source: Any, destination: Any) -> Tensor:
    sources, destinations = (map(input.normalize_axis, np.ravel(axes)) for axes in (source, destination))
    moved = dict(zip(destinations, sources, strict=True))
    others = [axis for axis in range(len(input.shape)) if axis not in moved.values()]
    order = [moved[axis] if axis in moved else others.pop(0) for axis in range(len(input.shape))]
    return layers.build_transpose(op.builder, input, order)


@register_converter("cat", "concat", "concatenate")
def convert_cat(op: AtenOp, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [op.to_tensor(x) for x in tensors if x.size]
    return op.builder.apply_op(Concatenate(parts[0].normalize_axis(dim)), *parts)


@register_converter("stack")
def convert_stack(op: AtenOp, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return layers.build_stack(op.builder, [op.to_tensor(x) for x in tensors], range(len(op.shape))[dim])


@register_converter("split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk")
def convert_split(op: AtenOp, input: Tensor, dim: int = 0, **size_argument: Any) -> list[Tensor]:
    [sizes], axis = size_argument.values(), input.normalize_axis(dim)
    if isinstance(sizes, int):
        length = input.shape[axis]
        step = ceil_div(length, sizes) if "chunk" in op.code else sizes
        limits.check_count("parts of a split", length // step, limits.MAX_OPERATORS)
        sizes = [min(step, length - start) for start in range(0, length, step)]
    return layers.build_split(op.builder, input, axis, sizes)


@register_converter("unbind")
def convert_unbind(op: AtenOp, input: Tensor, dim: int = 0) -> list[Tensor]:
    limits.check_count("parts of a split", input.shape[dim], limits.MAX_OPERATORS)
    return layers.build_unstack(op.builder, input, input.normalize_axis(dim))


@register_converter("slice")
def convert_slice(
    op: AtenOp, input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return build_slice(op, input, dim, slice(start, end, step))


@register_converter("narrow")
def convert_narrow(op: AtenOp, input: Tensor, dim: int, start: int, length: int) -> Tensor:
    start = range(input.shape[dim])[start]
    return build_slice(op, input, dim, slice(start, start + length))


@register_converter("select")
def convert_select(op: AtenOp, input: Tensor, dim: int, index: int) -> Tensor:
    return op.reshape_result(convert_narrow(op, input, dim, index, 1))


@register_converter("slice_scatter")
def convert_slice_scatter(
    op: AtenOp,
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    axis, length = input.normalize_axis(dim), input.shape[dim]
    targets = range(length)[start:end:step]
    if step == 1:
        before, after = (build_slice(op, input, axis, x) for x in (slice(targets.start), slice(targets.stop, None)))
        return convert_cat(op, [before, src, after], axis)
    indices = np.arange(length)
    indices[targets] = length + np.arange(len(targets))
    return _take_indices(op, convert_cat(op, [input, src], axis), axis, indices)


@register_converter("select_scatter")
def convert_select_scatter(op: AtenOp, input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    start, part = range(input.shape[dim])[index], layers.build_stack(op.builder, [src], input.normalize_axis(dim))
    return convert_slice_scatter(op, input, part, dim, start, start + 1)


@register_converter("index_select")
def convert_index_select(op: AtenOp, input: Tensor, dim: int, index: Tensor) -> Tensor:
    axis = input.normalize_axis(dim)
    if index.data is None:  # PyTorch rejects negative indices here, so they need no wrapping.
        return op.reshape_result(op.builder.apply_op(Gather(axis), input, index))
    return op.reshape_result(layers.build_gather(op.builder, input, index, axis))


@register_converter("embedding")
def convert_embedding(op: AtenOp, weight: Tensor, indices: Tensor) -> Tensor:
    return convert_index_select(op, weight, 0, indices)


@register_converter("index")
def convert_index(op: AtenOp, input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    present = {axis: index for axis, index in enumerate(indices) if index}
    first, last = min(present), max(present)
    if any(index.dtype in ("bool", "uint8") for index in present.values()):
        raise Refusal("It indexes with a mask. Use torch.where, or integer indices.")
    if first == last:
        return layers.build_gather(op.builder, input, present[first], first)
    constants = [index.data for index in present.values() if index.data is not None]
    if len(constants) <= last - first:
        raise Refusal("It indexes several axes that are not adjacent, or with computed indices. Index one at a time.")
    sizes = input.shape[first : last + 1]
    limits.check_shape(op.builder.name, np.broadcast_shapes(*(index.shape for index in constants)))
    merged_shape = (*input.shape[:first], math.prod(sizes), *input.shape[last + 1 :])
    flat_indices = np.asarray(np.ravel_multi_index(constants, sizes, "wrap"))
    return _take_indices(op, layers.build_reshape(op.builder, input, merged_shape), first, flat_indices)


@register_converter("gather")
def convert_gather(op: AtenOp, input: Tensor, dim: int, index: Tensor) -> Tensor:
    return indexing.build_gather_elements(op.builder, input, index, input.normalize_axis(dim))


@register_converter("flip")
def convert_flip(op: AtenOp, input: Tensor, dims: Sequence[int]) -> Tensor:
    return functools.reduce(lambda x, dim: build_slice(op, x, dim, slice(None, None, -1)), dims, input)


@register_converter("roll")
def convert_roll(op: AtenOp, input: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    x = input if dims else layers.build_reshape(op.builder, input, [input.size])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        start = -shift % x.shape[dim]
        x = convert_cat(op, [build_slice(op, x, dim, item) for item in (slice(start, None), slice(start))], dim)
    return op.reshape_result(x)


@register_converter("repeat", "tile")
def convert_repeat(op: AtenOp, input: Tensor, **repeat_argument: Any) -> Tensor:
    x = layers.build_reshape(op.builder, input, (1,) * (len(op.shape) - len(input.shape)) + input.shape)
    return op.builder.apply_op(Tile(tuple(size // part for size, part in zip(op.shape, x.shape, strict=True))), x)


@register_converter("repeat_interleave")
def convert_repeat_interleave(
    op: AtenOp, input: Tensor, repeats: int, dim: int | None = None, output_size: int | None = None
) -> Tensor:
    x = layers.build_reshape(op.builder, input, [input.size]) if dim is None else input
    return _take_indices(op, x, dim or 0, np.arange(op.shape[dim or 0]) // repeats)


@register_converter("unfold")
def convert_unfold(op: AtenOp, input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    axis = input.normalize_axis(dimension)
    windows = _take_indices(op, input, axis, np.arange(op.shape[axis])[:, None] * step + np.arange(op.shape[-1]))
    return convert_movedim(op, windows, axis + 1, -1)


@register_converter("pad", "constant_pad_nd", *_PAD_OPERATORS)
def convert_pad(
    op: AtenOp,
    input: Tensor,
    pad: Sequence[int] = (),
    mode: str = "constant",
    value: float | None = None,
    padding: Sequence[int] = (),
) -> Tensor:
    amounts = pad or padding  # The pair of the last axis is first.
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    pairs = [(0, 0)] * (len(input.shape) - len(pairs)) + pairs[::-1]
    limits.check_shape(op.builder.name, [size + sum(map(abs, x)) for size, x in zip(input.shape, pairs, strict=True)])
    fill_value = np.asarray(op.to_tensor(value or 0).data).item()
    return layers.build_pad(op.builder, input, pairs, _PAD_MODES[_PAD_OPERATORS.get(op.code, mode)], fill_value)


@register_converter("pixel_shuffle", "pixel_unshuffle")
def convert_pixel_shuffle(op: AtenOp, input: Tensor, **factor: int) -> Tensor:
    [block_size], to_space = factor.values(), op.code == "pixel_shuffle"
    x = layers.build_reshape(op.builder, input, (math.prod(input.shape[:-3]), *input.shape[-3:]))
    result = block_shuffle.build_nchw_shuffle(op.builder, x, block_size, to_space=to_space, channel_major=True)
    return op.reshape_result(result)


@register_converter("channel_shuffle")
def convert_channel_shuffle(op: AtenOp, input: Tensor, groups: int) -> Tensor:
    return _take_indices(op, input, 1, np.arange(input.shape[1]).reshape(groups, -1).T.ravel())
