"""Converters for Relay's data movement operators."""

import itertools

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Concatenate, Gather, Slice, Tile, Transpose
from relay_patterns.qdq import layers
from relay_patterns.shapes import make_axis_index
from tir_passes.support.errors import Refusal
from tvm_npu.frontends import block_shuffle
from tvm_npu.frontends.relay.operation import RelayOp, register_converter

_COPY_DIM, _COPY_REMAINING_DIMS, _MERGE_DIMS, _SPLIT_DIM = (
    0,
    -2,
    -3,
    -4,
)  # Special values in the `newshape` of a reshape.


@register_converter("copy", "annotation.stop_fusion")
def convert_identity(op: RelayOp) -> Tensor:
    return op.x


@register_converter("shape_of")
def convert_shape_of(op: RelayOp) -> Tensor:
    return make_constant(np.array(op.x.shape, op.get_string_attr("dtype")), op.graph.name)


@register_converter("reshape")
def convert_reshape(op: RelayOp) -> Tensor:
    sizes, codes, shape = iter(op.x.shape), iter(op.get_object_attr("newshape")), list[int]()
    for code in codes:
        size = next(sizes, 1)
        if code == _COPY_REMAINING_DIMS:
            shape += [size, *sizes] if len(shape) < len(op.x.shape) else []
        elif code == _MERGE_DIMS:
            shape.append(size * next(sizes, 1))
        elif code == _SPLIT_DIM:
            first, second = itertools.islice(codes, 2)
            shape += [size // second if first == -1 else first, size // first if second == -1 else second]
        else:
            shape.append(size if code == _COPY_DIM and not op.get_int_attr("allowzero") else code)
    return op.emit_reshape(op.x, shape)


@register_converter("nn.batch_flatten")
def convert_batch_flatten(op: RelayOp) -> Tensor:
    return op.emit_reshape(op.x, (op.x.shape[0], -1))


@register_converter("squeeze")
def convert_squeeze(op: RelayOp) -> Tensor:
    axes = op.get_object_attr("axis")
    squeezed_axes = range(len(op.x.shape)) if axes is None else [op.normalize_axis(axis) for axis in axes]
    return op.emit_reshape(
        op.x, [size for axis, size in enumerate(op.x.shape) if size != 1 or axis not in squeezed_axes]
    )


def _insert_axes(op: RelayOp, x: Tensor, axis: int, count: int = 1) -> Tensor:
    axis = range(len(x.shape) + 1)[axis]
    return op.emit_reshape(x, (*x.shape[:axis], *[1] * min(count, limits.MAX_RANK + 1), *x.shape[axis:]))


@register_converter("expand_dims")
def convert_expand_dims(op: RelayOp) -> Tensor:
    return _insert_axes(op, op.x, op.get_int_attr("axis"), op.get_int_attr("num_newaxis"))


@register_converter("transpose")
def convert_transpose(op: RelayOp) -> Tensor:
    axes = op.get_object_attr("axes") or reversed(range(len(op.x.shape)))
    return op.emit_op(Transpose(tuple(map(op.normalize_axis, axes))), op.x)


@register_converter("layout_transform")
def convert_layout_transform(op: RelayOp) -> Tensor:
    return op.transform_layout(op.x, op.get_string_attr("src_layout"), op.get_string_attr("dst_layout"))


@register_converter("concatenate", "stack")
def convert_concatenate(op: RelayOp) -> Tensor:
    parts, axis = op.inputs[0], op.get_object_attr("axis") if op.code == "stack" else op.get_int_attr("axis")
    parts = [_insert_axes(op, part, axis) for part in parts] if op.code == "stack" else parts
    return op.emit_op(Concatenate(parts[0].normalize_axis(axis)), *parts)


@register_converter("split")
def convert_split(op: RelayOp) -> list[Tensor]:
    axis, indices_or_sections = op.normalize_axis(op.get_int_attr("axis")), op.get_object_attr("indices_or_sections")
    sizes = (
        indices_or_sections
        if isinstance(indices_or_sections, int)
        else np.diff([0, *indices_or_sections, op.x.shape[axis]]).tolist()
    )
    return layers.build_split(op.qdq, op.x, axis, sizes)


@register_converter("strided_slice")
def convert_strided_slice(op: RelayOp) -> Tensor:
    index = [slice(None)] * len(op.x.shape)
    is_size_mode = op.get_text_attr("slice_mode") == "size"
    bounds = itertools.zip_longest(
        op.get_object_attr("begin"), op.get_object_attr("end"), op.get_object_attr("strides") or ()
    )
    for axis, (begin, end, stride) in zip(op.get_object_attr("axes") or range(len(index)), bounds, strict=False):
        if is_size_mode:
            begin = range(op.x.shape[axis])[begin]
            end, stride = None if end < 0 else begin + end, 1
        index[axis] = slice(begin, end, stride)
    return op.emit_op(Slice.from_index(op.x.shape, index), op.x)


@register_converter("reverse")
def convert_reverse(op: RelayOp) -> Tensor:
    return op.emit_op(
        Slice.from_index(
            op.x.shape, make_axis_index(op.normalize_axis(op.get_object_attr("axis")), slice(None, None, -1))
        ),
        op.x,
    )


@register_converter("take")
def convert_take(op: RelayOp) -> Tensor:
    (x, indices), axis = op.inputs, op.get_object_attr("axis")
    x, axis = (op.emit_reshape(x, (-1,)), 0) if axis is None else (x, op.normalize_axis(axis))
    if op.get_text_attr("mode") == "wrap":
        indices = make_constant(op.get_constant_input(1) % x.shape[axis], indices.name)
    return op.emit_op(Gather(axis, op.get_object_attr("batch_dims") or 0), x, indices)


@register_converter("tile", "broadcast_to")
def convert_tile(op: RelayOp) -> Tensor:
    reps_or_shape = op.get_object_attr("reps" if op.code == "tile" else "shape")
    x = _insert_axes(op, op.x, 0, max(len(reps_or_shape) - len(op.x.shape), 0))
    reps_or_shape = [1] * (len(x.shape) - len(reps_or_shape)) + reps_or_shape
    repeats = (
        reps_or_shape
        if op.code == "tile"
        else [size // input_size for size, input_size in zip(reps_or_shape, x.shape, strict=True)]
    )
    return op.emit_op(Tile(tuple(repeats)), x)


@register_converter("nn.pad", "nn.mirror_pad")
def convert_pad(op: RelayOp) -> Tensor:
    padding = [(before, after) for before, after in op.get_object_attr("pad_width")]
    limits.check_shape(
        op.graph.name, [size + max(sum(pair), 0) for size, pair in zip(op.x.shape, padding, strict=True)]
    )
    if op.code == "nn.mirror_pad":
        return layers.build_pad(op.qdq, op.x, padding, op.get_text_attr("mode").lower())
    return layers.build_pad(
        op.qdq, op.x, padding, op.get_text_attr("pad_mode"), op.get_constant_input(1).astype(op.x.dtype).item()
    )


@register_converter("nn.depth_to_space", "nn.space_to_depth")
def convert_depth_space_shuffle(op: RelayOp) -> Tensor:
    x, block_size = op.transform_layout(op.x, op.get_text_attr("layout"), "NHWC"), op.get_int_attr("block_size")
    if op.code == "nn.space_to_depth":
        shuffle = block_shuffle.decompose_space_to_depth(x.shape, block_size)
    else:
        shuffle = block_shuffle.decompose_depth_to_space(x.shape, block_size, op.get_text_attr("mode") != "DCR")
    return op.transform_layout(shuffle.apply_to_tensor(x, op.emit_op), "NHWC", op.get_text_attr("layout"))


@register_converter("nn.space_to_batch_nd", "nn.batch_to_space_nd")
def convert_batch_space_shuffle(op: RelayOp) -> Tensor:
    if len(op.x.shape) != 4 or len(op.get_object_attr("block_shape")) != 2:
        raise Refusal("It does not have two spatial axes. Reshape its input to NHWC.")
    block_shape = op.get_object_attr("block_shape")
    if op.code == "nn.space_to_batch_nd":
        padding = [(0, 0), *map(tuple, op.get_object_attr("paddings")), (0, 0)]
        x = layers.build_pad(
            op.qdq, op.x, padding, "constant", np.array(op.get_float_attr("pad_value")).astype(op.x.dtype).item()
        )
        return block_shuffle.decompose_space_to_batch(x.shape, block_shape).apply_to_tensor(x, op.emit_op)
    x = block_shuffle.decompose_batch_to_space(op.x.shape, block_shape).apply_to_tensor(op.x, op.emit_op)
    return layers.build_pad(
        op.qdq, x, [(0, 0), *((-a, -b) for a, b in op.get_object_attr("crops")), (0, 0)], "constant"
    )
