"""Converters from TFLite's data movement operators to those of `relay_patterns.ops.layout`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from relay_patterns import limits
from relay_patterns.ir.fixed_point import enumerate_dtype_values, get_dtype_range, round_half_away
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import BYTE_TYPES, NARROW_TYPES, Tensor
from relay_patterns.ops.elementwise.unary import Cast
from relay_patterns.ops.layout import Concatenate, Gather, Pad, Reshape, Slice, Tile, Transpose
from relay_patterns.ops.tables.table import Table
from relay_patterns.qdq.indexing import build_dynamic_slice, build_one_hot, build_top_k, build_update_slice
from relay_patterns.shapes import make_axis_index, resolve_shape, split_axis
from tir_passes.support.errors import Refusal
from tvm_npu.frontends import block_shuffle
from tvm_npu.frontends.common import require_constant
from tvm_npu.frontends.tflite.operation import TfliteOp, register_converter


def _normalize_axis(axis: Any, rank: int) -> int:
    return range(rank)[int(np.asarray(axis).item())]


def _emit_reshape(op: TfliteOp, x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else op.add_node(Reshape(tuple(shape)), x)


def _emit_slice(op: TfliteOp, x: Tensor, index: Sequence[slice]) -> Tensor:
    return op.add_node(Slice.from_index(x.shape, index), x)


@register_converter("RESHAPE")
def convert_reshape(op: TfliteOp) -> Tensor:
    x, shape_input = op.inputs[0], op.inputs[1] if len(op.inputs) > 1 else None
    shape = list(op.outputs[0].shape)
    if math.prod(shape) != x.size or not shape:  # The declared shape is a placeholder.
        if shape_input and len(shape_input.shape) == 1:
            shape = op.get_constant_input(1)
        elif op.options.newShape is not None and list(op.options.newShape) != [0]:
            shape = [int(size) for size in op.options.newShape]
    return _emit_reshape(op, x, resolve_shape(shape, x.size))


@register_converter("SQUEEZE")
def convert_squeeze(op: TfliteOp) -> Tensor:
    [x], squeeze_dims = op.inputs, op.options.squeezeDims
    axes = {_normalize_axis(axis, len(x.shape)) for axis in (() if squeeze_dims is None else squeeze_dims)}
    axes = axes or {axis for axis, size in enumerate(x.shape) if size == 1}
    return _emit_reshape(op, x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@register_converter("EXPAND_DIMS")
def convert_expand_dims(op: TfliteOp) -> Tensor:
    return _insert_axis(op, op.inputs[0], op.get_constant_input(1))


def _insert_axis(op: TfliteOp, x: Tensor, position: Any) -> Tensor:
    axis = _normalize_axis(position, len(x.shape) + 1)
    return op.graph.apply_op(
        Reshape((*x.shape[:axis], 1, *x.shape[axis:])), x, name=op.outputs[0].name, quantization=x.quantization
    )


@register_converter("SHAPE")
def convert_shape(op: TfliteOp) -> Tensor:
    return make_constant(np.array(op.inputs[0].shape, op.outputs[0].dtype))


@register_converter("RANK")
def convert_rank(op: TfliteOp) -> Tensor:
    return make_constant(np.int32(len(op.inputs[0].shape)))


@register_converter("BROADCAST_ARGS")
def convert_broadcast_args(op: TfliteOp) -> Tensor:
    return make_constant(
        np.array(np.broadcast_shapes(op.get_constant_input(0), op.get_constant_input(1)), op.outputs[0].dtype)
    )


@register_converter("RANGE")
def convert_range(op: TfliteOp) -> Tensor:
    start, end, step = (np.asarray(op.get_constant_input(i)).item() for i in range(3))
    limits.check_shape(op.outputs[0].name, [math.ceil((end - start) / step)])
    return make_constant(np.arange(start, end, step).astype(op.outputs[0].dtype))


@register_converter("ZEROS_LIKE")
def convert_zeros_like(op: TfliteOp) -> Tensor:
    return make_constant(np.zeros(op.inputs[0].shape, op.outputs[0].dtype))


@register_converter("FILL")
def convert_fill(op: TfliteOp) -> Tensor:
    return _emit_broadcast(op, op.inputs[1], op.get_constant_input(0))


@register_converter("BROADCAST_TO")
def convert_broadcast_to(op: TfliteOp) -> Tensor:
    return _emit_broadcast(op, op.inputs[0], op.get_constant_input(1))


def _emit_broadcast(op: TfliteOp, x: Tensor, shape: Sequence[int]) -> Tensor:
    x = _emit_reshape(op, x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return op.add_node(Tile(tuple(new if old == 1 else 1 for old, new in zip(x.shape, shape, strict=True))), x)


@register_converter("TILE")
def convert_tile(op: TfliteOp) -> Tensor:
    return op.add_node(Tile(tuple(op.get_constant_input(1))), op.inputs[0])


@register_converter("TRANSPOSE")
def convert_transpose(op: TfliteOp) -> Tensor:
    x = op.inputs[0]
    return op.add_node(Transpose(tuple(_normalize_axis(axis, len(x.shape)) for axis in op.get_constant_input(1))), x)


@register_converter("REVERSE_V2")
def convert_reverse(op: TfliteOp) -> Tensor:
    x = op.inputs[0]
    axes = {_normalize_axis(axis, len(x.shape)) for axis in np.ravel(op.get_constant_input(1))}
    return _emit_slice(op, x, [slice(None, None, -1 if axis in axes else 1) for axis in range(len(x.shape))])


@register_converter("SLICE")
def convert_slice(op: TfliteOp) -> Tensor:
    x, sizes = op.inputs[0], op.get_constant_input(2)
    if op.inputs[1].data is None and -1 not in sizes:
        return build_dynamic_slice(op.builder, x, op.inputs[1], sizes)
    start = tuple(op.get_constant_input(1))
    shape = (extent - begin if size == -1 else size for extent, begin, size in zip(x.shape, start, sizes, strict=True))
    return op.add_node(Slice(start, tuple(shape), (1,) * len(start)), x)


@register_converter("STRIDED_SLICE")
def convert_strided_slice(op: TfliteOp) -> Tensor:
    x, masks = op.inputs[0], op.options
    entries = list(zip(op.get_constant_input(1), op.get_constant_input(2), op.get_constant_input(3), strict=True))
    index: list[slice] = []
    shape: list[int] = []
    for i, (begin, end, step) in enumerate(entries):
        if masks.ellipsisMask >> i & 1:
            remaining_axis_count = sum(not masks.newAxisMask >> j & 1 for j in range(i + 1, len(entries)))
            skipped = x.shape[len(index) : len(x.shape) - remaining_axis_count]
            index += [slice(None)] * len(skipped)
            shape += skipped
        elif masks.newAxisMask >> i & 1:
            shape.append(1)
        else:
            axis_range = range(x.shape[len(index)])
            start = None if masks.beginMask >> i & 1 else begin
            if masks.shrinkAxisMask >> i & 1:
                index.append(slice(axis_range[start or 0], axis_range[start or 0] + 1))
            else:
                stop = end + axis_range[start::step].start if masks.offset else end
                index.append(slice(start, None if masks.endMask >> i & 1 else stop, step))
                shape.append(len(axis_range[index[-1]]))
    return _emit_reshape(op, _emit_slice(op, x, index), [*shape, *x.shape[len(index) :]])


@register_converter("SPLIT")
def convert_split(op: TfliteOp) -> list[Tensor]:
    x, count = op.inputs[1], len(op.outputs)
    axis = _normalize_axis(op.get_constant_input(0), len(x.shape))
    return _emit_split(op, x, axis, [x.shape[axis] // count] * count)


@register_converter("SPLIT_V")
def convert_split_v(op: TfliteOp) -> list[Tensor]:
    x, sizes = op.inputs[0], op.get_constant_input(1)
    axis = _normalize_axis(op.get_constant_input(2), len(x.shape))
    return _emit_split(op, x, axis, [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes])


@register_converter("UNPACK")
def convert_unpack(op: TfliteOp) -> list[Tensor]:
    [x] = op.inputs
    axis = _normalize_axis(op.options.axis, len(x.shape))
    parts = _emit_split(op, x, axis, [1] * len(op.outputs))
    return [_emit_reshape(op, part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]


def _emit_split(op: TfliteOp, x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    return [_emit_slice(op, x, index) for index in split_axis(x.shape, axis, sizes)]


@register_converter("PACK")
def convert_pack(op: TfliteOp) -> Tensor:
    parts = [_insert_axis(op, x, op.options.axis) for x in op.inputs]
    return op.add_node(Concatenate(_normalize_axis(op.options.axis, len(parts[0].shape))), *parts)


@register_converter("CONCATENATION")
def convert_concatenation(op: TfliteOp) -> Tensor:
    if op.options.fusedActivationFunction != schema.ActivationFunctionType.NONE:
        raise Refusal("TFLite's kernels apply no activation here. Export the activation as a separate operator.")
    parts = [_requantize_to_output(op, x) for x in op.inputs if x.size] or op.inputs
    return op.add_node(
        Concatenate(_normalize_axis(op.options.axis, len(parts[0].shape)) if parts[0].shape else 0),
        *_reshape_scalars(op, parts),
    )


def _reshape_scalars(op: TfliteOp, parts: Sequence[Tensor]) -> list[Tensor]:
    return [_emit_reshape(op, x, x.shape or (1,)) for x in parts]


def _requantize_to_output(op: TfliteOp, x: Tensor) -> Tensor:
    """Requantize `x` to the output quantization, with the float32 arithmetic of TFLite's concatenation."""
    source, target = x.quantization, op.outputs[0].quantization
    if not source or not target or source == target or x.dtype not in BYTE_TYPES:
        return x
    with np.errstate(over="ignore", invalid="ignore"):
        factor = np.float32(source.scale) * (np.float32(1) / np.float32(target.scale))
        real = enumerate_dtype_values(x.dtype).astype(np.float32) * factor + np.float32(-source.zero_point) * factor
    if not np.isfinite(real).all():
        raise Refusal(
            f"Rescaling {x.name!r} from {source.scale:.3g} to {target.scale:.3g} overflows. Calibrate it again."
        )
    lut = np.clip(round_half_away(real) + target.zero_point, *get_dtype_range(x.dtype)).astype(x.dtype)
    return op.graph.apply_op(Table(), x, make_constant(lut, "table"), name=f"{x.name}/rescaled", quantization=target)


@register_converter("PAD", "PADV2")
def convert_pad(op: TfliteOp) -> Tensor:
    x: Tensor = op.inputs[0]
    padding = tuple(map(tuple, op.get_constant_input(1)))
    value = op.inputs[2] if len(op.inputs) > 2 else None
    if value is None or value.data is not None:
        return op.add_node(Pad(padding, _get_default_pad_value(op) if value is None else value.data.item()), x)
    for axis, pair in enumerate(padding):
        shapes = [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in pair]
        before, after = (_emit_broadcast(op, _emit_reshape(op, value, ()), shape) for shape in shapes)
        x = op.add_node(Concatenate(axis), before, x, after)
    return x


def _get_default_pad_value(op: TfliteOp) -> int:
    result = op.outputs[0]
    return result.quantization.zero_point if result.quantization and result.dtype in NARROW_TYPES else 0


@register_converter("MIRROR_PAD")
def convert_mirror_pad(op: TfliteOp) -> Tensor:
    x: Tensor = op.inputs[0]
    edge = int(op.options.mode == schema.MirrorPadMode.REFLECT)  # REFLECT does not repeat the edge element.
    for axis, (before, after) in reversed(list(enumerate(op.get_constant_input(1)))):
        if before or after:
            size = x.shape[axis]
            if min(before, after) < 0 or max(before, after) + edge > size:
                raise Refusal(f"An axis of {size} cannot be mirrored by {(before, after)}. Use less padding.")
            mirrored = _emit_slice(op, x, make_axis_index(axis, slice(None, None, -1)))
            head = _emit_slice(op, mirrored, make_axis_index(axis, slice(size - edge - before, size - edge)))
            tail = _emit_slice(op, mirrored, make_axis_index(axis, slice(edge, edge + after)))
            x = op.add_node(Concatenate(axis), head, x, tail)
    return x


@register_converter("GATHER")
def convert_gather(op: TfliteOp) -> Tensor:
    x, indices = op.inputs
    batch_axes = op.options.batchDims + len(indices.shape) * (op.options.batchDims < 0)
    return _emit_gather(op, x, indices, _normalize_axis(op.options.axis, len(x.shape)), batch_axes)


@register_converter("EMBEDDING_LOOKUP")
def convert_embedding_lookup(op: TfliteOp) -> Tensor:
    indices, table = op.inputs
    if table.dtype == op.outputs[0].dtype:
        return _emit_gather(op, table, indices, axis=0, batch_axes=0)
    rows = op.builder.emit_op(Cast("float32"), _emit_gather(op, table, indices, axis=0, batch_axes=0))
    scales = make_constant(op.get_scales(1).reshape(-1, *[1] * (len(table.shape) - 1)), "scales")
    row_scales = _emit_gather(op, scales, indices, axis=0, batch_axes=0) if scales.size > 1 else scales
    return op.builder.apply_formula("float_mul", rows, row_scales)


@register_converter("DYNAMIC_UPDATE_SLICE")
def convert_dynamic_update_slice(op: TfliteOp) -> Tensor:
    return build_update_slice(op.builder, *op.inputs)


@register_converter("TOPK_V2")
def convert_top_k(op: TfliteOp) -> list[Tensor]:
    return build_top_k(op.builder, op.inputs[0], np.asarray(op.get_constant_input(1)).item(), -1, op.outputs[1].dtype)


@register_converter("ONE_HOT")
def convert_one_hot(op: TfliteOp) -> Tensor:
    indices, _, on, off = op.inputs
    return build_one_hot(op.builder, indices, np.asarray(op.get_constant_input(1)).item(), op.options.axis, on, off)


@register_converter("WHERE")
def convert_where(op: TfliteOp) -> Tensor:
    remedy = "The number of results would depend on its values: use SELECT or TOPK_V2, which have fixed shapes."
    return make_constant(np.argwhere(require_constant(op.inputs[0], remedy)).astype(np.int64))


def _emit_gather(op: TfliteOp, x: Tensor, indices: Tensor, axis: int, batch_axes: int) -> Tensor:
    if indices.data is not None and np.any((indices.data < 0) | (indices.data >= x.shape[axis])):
        raise Refusal(f"An index in {indices.name!r} is outside 0 to {x.shape[axis] - 1}. Correct the model.")
    return op.add_node(Gather(axis, batch_axes), x, indices)


@register_converter("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def convert_depth_space_shuffle(op: TfliteOp) -> Tensor:
    decompose = (
        block_shuffle.decompose_depth_to_space
        if op.code == "DEPTH_TO_SPACE"
        else block_shuffle.decompose_space_to_depth
    )
    return decompose(op.inputs[0].shape, op.options.blockSize).apply_to_tensor(op.inputs[0], op.add_node)


@register_converter("SPACE_TO_BATCH_ND")
def convert_space_to_batch(op: TfliteOp) -> Tensor:
    x, block_shape = op.inputs[0], op.get_constant_input(1)
    trailing_shape = x.shape[len(block_shape) + 1 :]
    x = op.add_node(
        Pad(
            ((0, 0), *map(tuple, op.get_constant_input(2)), *[(0, 0)] * len(trailing_shape)),
            _get_default_pad_value(op),
        ),
        x,
    )
    return block_shuffle.decompose_space_to_batch(x.shape, block_shape).apply_to_tensor(x, op.add_node)


@register_converter("BATCH_TO_SPACE_ND")
def convert_batch_to_space(op: TfliteOp) -> Tensor:
    x, block_shape = op.inputs[0], op.get_constant_input(1)
    x = block_shuffle.decompose_batch_to_space(x.shape, block_shape).apply_to_tensor(x, op.add_node)
    spatial_shape = x.shape[1 : len(block_shape) + 1]
    crops = [
        slice(before, size - after)
        for size, (before, after) in zip(spatial_shape, op.get_constant_input(2), strict=True)
    ]
    return _emit_slice(op, x, [slice(None), *crops])
