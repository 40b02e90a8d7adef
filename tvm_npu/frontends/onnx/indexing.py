"""Converters for the operators that select, reorder or overwrite elements by index."""

import numpy as np

from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.elementwise.arithmetic import Add
from relay_patterns.qdq import formulas, indexing, layers
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import require_constant
from tvm_npu.frontends.onnx import file
from tvm_npu.frontends.onnx.operation import OnnxOp, register_converter


@register_converter("TopK")
def convert_top_k(op: OnnxOp) -> list[Tensor]:
    count, is_ascending = op.get_constant_input(1).item(), not op.attributes.get("largest", 1)
    return indexing.build_top_k(op.builder, op.inputs[0], count, op.get_axis(-1), "int64", is_ascending)


@register_converter("GatherElements")
def convert_gather_elements(op: OnnxOp) -> Tensor:
    x, indices = op.inputs
    return indexing.build_gather_elements(op.builder, x, indices, op.get_axis(0))


@register_converter("GatherND")
def convert_gather_nd(op: OnnxOp) -> Tensor:
    x, coordinates = op.inputs
    return indexing.build_gather_nd(op.builder, x, coordinates, op.attributes.get("batch_dims", 0))


@register_converter("ScatterND", "ScatterElements", "Scatter")
def convert_scatter(op: OnnxOp) -> Tensor:
    x, indices, updates = op.inputs
    if (reduction := op.attributes.get("reduction", "none")) != "none":
        raise Refusal(f"It combines its updates by {reduction!r}. Export it with reduction='none'.")
    if op.code == "ScatterND":
        return indexing.build_scatter_nd(op.builder, x, indices, updates)
    return indexing.build_scatter_elements(op.builder, x, indices, updates, op.get_axis(0))


@register_converter("CumSum")
def convert_cumulative_sum(op: OnnxOp) -> Tensor:
    x, exclusive, reverse = op.inputs[0], bool(op.attributes.get("exclusive")), bool(op.attributes.get("reverse"))
    axis = x.normalize_axis(op.get_constant_input(1).item())
    return indexing.build_cumulative_sum(op.builder, x, axis, exclusive=exclusive, reverse=reverse)


@register_converter("OneHot")
def convert_one_hot(op: OnnxOp) -> Tensor:
    builder, depth = op.builder, int(op.get_constant_input(1).item())
    indices, zero = layers.build_cast(builder, op.inputs[0], "int64"), make_constant(np.int64(0))
    wrapped = builder.emit_op(Add(), indices, make_constant(np.int64(depth)))
    indices = builder.apply_formula("select", builder.apply_formula("less", indices, zero), wrapped, indices)
    off, on = layers.build_unstack(builder, op.inputs[2])
    return indexing.build_one_hot(builder, indices, depth, op.attributes.get("axis", -1), on, off)


@register_converter("Hardmax")
def convert_hardmax(op: OnnxOp) -> Tensor:
    rows, axis = op.get_softmax_rows()
    indices = formulas.build_arg_extremum(op.builder, rows, axis, is_max=True, keep_dims=False)
    on, off = make_constant(np.float32(1)), make_constant(np.float32(0))
    result = indexing.build_one_hot(op.builder, indices, rows.shape[axis], axis, on, off)
    return layers.build_reshape(op.builder, result, op.inputs[0].shape)


@register_converter("Trilu")
def convert_trilu(op: OnnxOp) -> Tensor:
    x, diagonal = op.inputs[0], np.asarray(op.get_parameter("k", 1, 0)).item()
    mask = (np.triu if op.attributes.get("upper", 1) else np.tril)(np.ones(x.shape[-2:], bool), diagonal)
    return op.builder.apply_formula("select", make_constant(mask, "mask"), x, make_constant(np.zeros((), x.dtype)))


@register_converter("EyeLike")
def convert_eye_like(op: OnnxOp) -> Tensor:
    [x], name = op.inputs, op.builder.name
    dtype = file.decode_dtype(name, op.attributes["dtype"]) if "dtype" in op.attributes else x.dtype
    rows, columns = x.shape
    return make_constant(np.eye(rows, columns, op.attributes.get("k", 0), dtype), name)


@register_converter("NonZero")
def convert_non_zero(op: OnnxOp) -> Tensor:
    remedy = "The number of results would depend on its values: use Where or TopK, which have fixed shapes."
    return make_constant(
        np.argwhere(require_constant(op.inputs[0], remedy)).T.astype(np.int64, order="C"), op.builder.name
    )


@register_converter("Size")
def convert_size(op: OnnxOp) -> Tensor:
    return make_constant(np.int64(op.inputs[0].size), op.builder.name)
