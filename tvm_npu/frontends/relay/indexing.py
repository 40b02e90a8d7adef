"""Converters for the Relay operators that create constants, or select and reorder elements by index."""

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Slice
from relay_patterns.qdq import indexing, layers
from relay_patterns.qdq.einsum import build_einsum
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.relay.operation import RelayOp, Value, register_converter


@register_converter("zeros", "ones", "full", "zeros_like", "ones_like", "full_like")
def convert_fill(op: RelayOp) -> Tensor:
    kind, _, like = op.code.partition("_")
    shape, dtype = (op.x.shape, op.x.dtype) if like else (op.get_object_attr("shape"), op.get_dtype_attr())
    value = op.inputs[-1] if kind == "full" else make_constant(np.array(kind == "ones", dtype))
    return layers.build_broadcast(op.qdq, layers.build_cast(op.qdq, value, dtype or value.dtype), shape)


@register_converter("arange")
def convert_arange(op: RelayOp) -> Tensor:
    start, stop, step = (op.get_constant_input(index).item() for index in range(3))
    limits.check_shape(op.graph.name, (max(int((stop - start) / step), 0),))
    return make_constant(np.arange(start, stop, step).astype(op.get_dtype_attr()), op.graph.name)


@register_converter("ndarray_size")
def convert_size(op: RelayOp) -> Tensor:
    return make_constant(np.array(op.x.size, op.get_dtype_attr()), op.graph.name)


@register_converter("reshape_like")
def convert_reshape_like(op: RelayOp) -> Tensor:
    (x, like), (start, like_start) = op.inputs, map(op.get_int_attr, ("lhs_begin", "rhs_begin"))
    end, like_end = map(op.get_object_attr, ("lhs_end", "rhs_end"))
    trailing_shape = () if end is None else x.shape[end:]
    return op.emit_reshape(x, (*x.shape[:start], *like.shape[like_start:like_end], *trailing_shape))


@register_converter("broadcast_to_like")
def convert_broadcast_like(op: RelayOp) -> Tensor:
    return layers.build_broadcast(op.qdq, op.x, op.inputs[1].shape)


@register_converter("slice_like")
def convert_slice_like(op: RelayOp) -> Tensor:
    x, like = op.inputs
    axes = [*map(op.normalize_axis, op.get_object_attr("axes") or ())] or range(len(like.shape))
    index = [slice(like.shape[axis] if axis in axes else None) for axis in range(len(x.shape))]
    return op.emit_op(Slice.from_index(x.shape, index), x)


@register_converter("repeat")
def convert_repeat(op: RelayOp) -> Tensor:
    x, axis, count = op.x, op.normalize_axis(op.get_object_attr("axis")), op.get_object_attr("repeats")
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    expanded = op.emit_reshape(x, (*before, size, 1, *after))
    repeated = layers.build_broadcast(op.qdq, expanded, (*before, size, count, *after))
    return op.emit_reshape(repeated, (*before, size * count, *after))


@register_converter("gather")
def convert_gather(op: RelayOp) -> Tensor:
    return indexing.build_gather_elements(op.qdq, op.x, op.inputs[1], op.normalize_axis(op.get_object_attr("axis")))


@register_converter("gather_nd")
def convert_gather_nd(op: RelayOp) -> Tensor:
    coordinates = indexing.build_move_axis(op.qdq, op.inputs[1], 0, -1)
    return indexing.build_gather_nd(op.qdq, op.x, coordinates, op.get_object_attr("batch_dims") or 0)


@register_converter("scatter", "scatter_elements", "scatter_nd")
def convert_scatter(op: RelayOp) -> Tensor:
    x, indices, updates = op.inputs
    mode = "update" if op.code == "scatter" else op.get_text_attr("mode" if op.code == "scatter_nd" else "reduction")
    if mode != "update":
        raise Refusal(f"It combines its updates by {mode!r}. Export it so that updates overwrite.")
    if op.code == "scatter_nd":
        return indexing.build_scatter_nd(op.qdq, x, indexing.build_move_axis(op.qdq, indices, 0, -1), updates)
    return indexing.build_scatter_elements(op.qdq, x, indices, updates, op.normalize_axis(op.get_object_attr("axis")))


@register_converter("topk", "sort", "argsort")
def convert_top_k(op: RelayOp) -> Value:
    axis, is_ascending = op.normalize_axis(op.get_int_attr("axis")), bool(op.get_int_attr("is_ascend"))
    count = np.asarray(op.get_object_attr("k") or 0).item()
    index_dtype = "int32" if op.code == "sort" else op.get_dtype_attr() or "int32"
    values, indices = indexing.build_top_k(
        op.qdq, op.x, count if count > 0 else op.x.shape[axis], axis, index_dtype, is_ascending
    )
    result_kind = {"sort": "values", "argsort": "indices"}.get(op.code) or op.get_text_attr("ret_type")
    return [values, indices] if result_kind == "both" else {"values": values, "indices": indices}[result_kind]


@register_converter("cumsum")
def convert_cumulative_sum(op: RelayOp) -> Tensor:
    axis, dtype = op.get_object_attr("axis"), op.get_dtype_attr() or op.x.dtype
    x, axis = (op.emit_reshape(op.x, (-1,)), 0) if axis is None else (op.x, op.normalize_axis(axis))
    is_exclusive = bool(op.get_object_attr("exclusive"))
    sums = indexing.build_cumulative_sum(
        op.qdq, layers.build_cast(op.qdq, x, dtype), axis, exclusive=is_exclusive, reverse=False
    )
    return layers.build_cast(op.qdq, sums, dtype)


@register_converter("one_hot")
def convert_one_hot(op: RelayOp) -> Tensor:
    on, off = (layers.build_cast(op.qdq, value, op.get_dtype_attr()) for value in op.inputs[1:])
    return indexing.build_one_hot(op.qdq, op.x, op.get_int_attr("depth"), op.get_int_attr("axis"), on, off)


@register_converter("trilu")
def convert_triangle(op: RelayOp) -> Tensor:
    select_triangle = np.triu if op.get_int_attr("upper") else np.tril
    mask = make_constant(select_triangle(np.ones(op.x.shape[-2:], bool), op.get_constant_input(1).item()), "mask")
    return op.qdq.apply_formula("select", mask, op.x, make_constant(np.zeros((), op.x.dtype), "zero"))


@register_converter("einsum")
def convert_einsum(op: RelayOp) -> Tensor:
    return build_einsum(op.qdq, op.get_text_attr("equation"), op.inputs[0])
