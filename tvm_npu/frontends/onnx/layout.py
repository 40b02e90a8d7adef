"""Converters for data movement operators and constants."""

import math
from collections.abc import Sequence

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Concatenate, Slice, Tile
from relay_patterns.qdq import layers
from relay_patterns.shapes import resolve_shape
from tir_passes.support.errors import Refusal
from tvm_npu.frontends import block_shuffle
from tvm_npu.frontends.onnx.operation import OnnxOp, register_converter


@register_converter("Constant")
def convert_constant(op: OnnxOp) -> Tensor:
    [(attribute_name, value)] = op.attributes.items()
    dtypes = {"value": None, "value_float": "float32", "value_floats": "float32", "value_int": "i8", "value_ints": "i8"}
    return make_constant(np.asarray(value, dtypes[attribute_name]), op.builder.name)


@register_converter("ConstantOfShape")
def convert_constant_of_shape(op: OnnxOp) -> Tensor:
    value, shape = op.attributes.get("value", np.zeros(1, np.float32)), op.get_constant_input(0).tolist()
    limits.check_shape(op.builder.name, shape)
    return make_constant(np.full(shape, value.item(), value.dtype), op.builder.name)


@register_converter("Shape")
def convert_shape(op: OnnxOp) -> Tensor:
    sizes = op.inputs[0].shape[op.attributes.get("start") : op.attributes.get("end")]
    return make_constant(np.array(sizes, np.int64), op.builder.name)


@register_converter("Range")
def convert_range(op: OnnxOp) -> Tensor:
    start, end, step = (op.get_constant_input(index).item() for index in range(3))
    limits.check_shape(op.builder.name, [max(0, math.ceil((end - start) / step))])
    return make_constant(np.arange(start, end, step).astype(op.inputs[0].dtype), op.builder.name)


@register_converter("Identity", "Dropout")
def convert_identity(op: OnnxOp) -> Tensor:
    if op.get_parameter("training_mode", 2):
        raise Refusal("It drops values at random. Export the model in evaluation mode.")
    x: Tensor = op.inputs[0]
    return x


def _reshape_input(op: OnnxOp, shape: Sequence[int]) -> Tensor:
    return layers.build_reshape(op.builder, op.inputs[0], shape)


@register_converter("Reshape")
def convert_reshape(op: OnnxOp) -> Tensor:
    x, allow_zero = op.inputs[0], op.attributes.get("allowzero")
    shape = [
        size if size or allow_zero else x.shape[axis] for axis, size in enumerate(op.get_constant_input(1).tolist())
    ]
    return _reshape_input(op, resolve_shape(shape, x.size))


@register_converter("Flatten")
def convert_flatten(op: OnnxOp) -> Tensor:
    shape, axis = op.inputs[0].shape, op.attributes.get("axis", 1)
    return _reshape_input(op, (math.prod(shape[:axis]), math.prod(shape[axis:])))


@register_converter("Squeeze")
def convert_squeeze(op: OnnxOp) -> Tensor:
    shape = op.inputs[0].shape
    axes = op.get_axes() or [axis for axis, size in enumerate(shape) if size == 1]
    return _reshape_input(op, [size for axis, size in enumerate(shape) if axis not in axes])


@register_converter("Unsqueeze")
def convert_unsqueeze(op: OnnxOp) -> Tensor:
    shape = list(op.inputs[0].shape)
    for axis in sorted(op.get_axes(rank=len(shape) + np.size(op.get_parameter("axes", 1)))):
        shape.insert(axis, 1)
    return _reshape_input(op, shape)


@register_converter("Transpose")
def convert_transpose(op: OnnxOp) -> Tensor:
    [x] = op.inputs
    return layers.build_transpose(op.builder, x, op.attributes.get("perm", range(len(x.shape))[::-1]))


@register_converter("Concat")
def convert_concat(op: OnnxOp) -> Tensor:
    return op.builder.apply_op(Concatenate(op.get_axis(1)), *op.inputs)


@register_converter("Split")
def convert_split(op: OnnxOp) -> list[Tensor]:
    return layers.build_split(op.builder, op.inputs[0], op.get_axis(0), op.get_parameter("split", 1) or op.output_count)


@register_converter("Slice")
def convert_slice(op: OnnxOp) -> Tensor:
    x, starts, ends = op.inputs[0], op.get_constant_input(1).tolist(), op.get_constant_input(2).tolist()
    axes, steps = op.get_axes(3) or range(len(starts)), op.get_parameter("steps", 4) or [1] * len(starts)
    index = [slice(None)] * len(x.shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return op.builder.apply_op(Slice.from_index(x.shape, index), x)


@register_converter("Gather")
def convert_gather(op: OnnxOp) -> Tensor:
    x, indices = op.inputs
    return layers.build_gather(op.builder, x, indices, op.get_axis(0))


@register_converter("Pad")
def convert_pad(op: OnnxOp) -> Tensor:
    x, pads = op.inputs[0], op.get_parameter("pads", 1)
    padding, axes = [(0, 0)] * len(x.shape), op.get_axes(3) or range(len(x.shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        padding[axis] = before, after
    limits.check_shape(
        op.builder.name, [size + max(a, 0) + max(b, 0) for size, (a, b) in zip(x.shape, padding, strict=True)]
    )
    mode = {name: name for name in ("constant", "reflect", "edge", "wrap")}[op.attributes.get("mode", "constant")]
    return layers.build_pad(op.builder, x, padding, mode, np.array(op.get_parameter("value", 2, 0), x.dtype).item())


@register_converter("Tile")
def convert_tile(op: OnnxOp) -> Tensor:
    return op.builder.apply_op(Tile(tuple(op.get_constant_input(1).tolist())), op.inputs[0])


@register_converter("Expand")
def convert_expand(op: OnnxOp) -> Tensor:
    return layers.build_broadcast(op.builder, op.inputs[0], op.get_constant_input(1).tolist())


@register_converter("DepthToSpace", "SpaceToDepth")
def convert_depth_space_shuffle(op: OnnxOp) -> Tensor:
    return block_shuffle.build_nchw_shuffle(
        op.builder,
        op.inputs[0],
        op.attributes["blocksize"],
        to_space=op.code == "DepthToSpace",
        channel_major=op.attributes.get("mode") == "CRD",
    )
