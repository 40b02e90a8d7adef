"""Folds a `Pad` into its consumer, which avoids a padded copy of the input."""

import math
from dataclasses import replace

import numpy as np

from relay_patterns.ir.fixed_point import get_dtype_range
from relay_patterns.ir.graph import Node, make_constant
from relay_patterns.ir.tensor import BYTE_TYPES, Tensor
from relay_patterns.ops.layout import Concatenate, Pad, Reshape, Slice
from relay_patterns.ops.linear.convolution import Conv2d, DepthwiseConv2d
from relay_patterns.ops.sampling.pooling import MAX_PADDED_AVERAGE_SIZE, AveragePool, MaxPool, quantize_reciprocal
from relay_patterns.shapes import make_axis_index
from tir_passes.hardware.accelerator import BRICK_DEPTH, Rounding


def fold_pad(pad: Pad, x: Tensor, node: Node, operand_index: int, is_shared: bool) -> list[Node] | None:
    """Return nodes that replace `node` and read `x` directly. Operand `operand_index` is `pad` of `x`."""
    op = node.op
    if not x.size or "int" not in x.dtype:
        return None
    if isinstance(op, Reshape):
        return None if is_shared else _sink_pad_below_reshape(pad, x, node)
    if op.is_pointwise and len(node.inputs[op.operand_slice]) == 2:
        return None if is_shared else _split_by_channel(pad, x, node, operand_index)
    if not isinstance(op, Conv2d | MaxPool | AveragePool) or any(pad.padding[0] + pad.padding[3]):
        return None
    (top, bottom), (left, right) = pad.padding[1:3]
    padding = op.padding[0] + top, op.padding[1] + left, op.padding[2] + bottom, op.padding[3] + right
    folded = Node(replace(op, padding=padding), (x, *node.inputs[1:]), node.outputs)
    if isinstance(op, Conv2d):
        return [folded] if pad.value == op.input_zero else None
    if isinstance(op, AveragePool):
        return _convert_average_to_depthwise(op, pad, folded, padding)
    is_neutral = pad.value <= (op.clamp or get_dtype_range(x.dtype))[0]
    overlaps_input = all(amount < size for amount, size in zip(padding, op.size * 2, strict=True))
    return [folded] if is_neutral and overlaps_input and not folded.op.find_violations(x) else None


def _convert_average_to_depthwise(
    pool: AveragePool, pad: Pad, node: Node, padding: tuple[int, int, int, int]
) -> list[Node] | None:
    """Convert `pool` to a convolution, which unlike an average pool counts padding as elements."""
    [x], count = node.inputs, math.prod(pool.size)
    if any(pool.padding) or x.dtype not in BYTE_TYPES or max(pool.size) > MAX_PADDED_AVERAGE_SIZE:
        return None
    convolution = DepthwiseConv2d(
        dtype=x.dtype,
        input_zero=int(pad.value),
        output_zero=pool.output_zero,
        rounding=Rounding.NATURAL,
        clamp=pool.clamp,
        stride=pool.stride,
        padding=padding,
    )
    ones = make_constant(np.ones((x.shape[3], *pool.size, 1), np.int8), "ones")
    output_stage = [
        make_constant(np.array([n], np.int32))
        for n in (count * (pad.value - pool.input_zero), *quantize_reciprocal(count))
    ]
    return [Node(convolution, (x, ones, *output_stage), node.outputs)]


def _sink_pad_below_reshape(pad: Pad, x: Tensor, node: Node) -> list[Node] | None:
    """Swap `pad` with a reshape that preserves the padded axes, so that a window operator can fold it."""
    padded_shape, [result] = node.inputs[0].shape, node.outputs
    result_axes = {(math.prod(result.shape[:axis]), size): axis for axis, size in enumerate(result.shape)}
    padding = [(0, 0)] * len(result.shape)
    for axis, pair in enumerate(pad.padding):
        if any(pair):
            result_axis = result_axes.get((math.prod(padded_shape[:axis]), padded_shape[axis]))
            if result_axis not in (1, 2) or len(result.shape) != 4:
                return None
            padding[result_axis] = pair
    reshaped = replace(x, shape=tuple(size - sum(pair) for size, pair in zip(result.shape, padding, strict=True)))
    return [
        Node(Reshape(reshaped.shape), (x,), (reshaped,)),
        Node(replace(pad, padding=tuple(padding)), (reshaped,), node.outputs),
    ]


def _split_by_channel(pad: Pad, x: Tensor, node: Node, operand_index: int) -> list[Node] | None:
    """Split a binary operator on padded channels into one on `x` and ones with the scalar pad value."""
    other, [result], axis = node.inputs[1 - operand_index], node.outputs, len(x.shape) - 1
    if any(map(any, pad.padding[:axis])) or not other.shape == node.inputs[operand_index].shape == result.shape:
        return None
    scalar = make_constant(np.array(pad.value, x.dtype), "padding", x.quantization)
    before, after = pad.padding[axis]
    nodes: list[Node] = []
    operands_by_size = [(before, scalar), (x.shape[axis], x), (after, scalar)]
    depth, remainder = x.shape[axis], x.shape[axis] % BRICK_DEPTH
    if len(x.shape) == 4 and x.dtype in BYTE_TYPES and not before and after and depth > remainder > 0:
        # A split inside a brick would rule out NHCWB16, so pad the last brick with a convolution.
        head, tail = (
            _slice_channels(x, channels) for channels in (slice(depth - remainder), slice(depth - remainder, depth))
        )
        nodes += [head, tail, _pad_by_convolution(tail.outputs[0], after, int(pad.value))]
        operands_by_size = [(depth - remainder, head.outputs[0]), (remainder + after, nodes[-1].outputs[0])]
    parts, start = [], 0
    for size, operand in operands_by_size:
        if size:
            slice_node = _slice_channels(other, slice(start, start + size))
            [sliced] = slice_node.outputs
            part = replace(result, shape=sliced.shape)
            operands = (sliced, operand) if operand_index else (operand, sliced)
            nodes += [slice_node, Node(node.op, (*operands, *node.inputs[2:]), (part,))]
            parts.append(part)
            start += size
    return [*nodes, Node(Concatenate(axis), tuple(parts), node.outputs)]


def _slice_channels(x: Tensor, channels: slice) -> Node:
    op = Slice.from_index(x.shape, make_axis_index(len(x.shape) - 1, channels))
    return Node(op, (x,), (replace(x, shape=op.shape, data=None),))


def _pad_by_convolution(x: Tensor, channel_count: int, value: int) -> Node:
    """Return a 1x1 convolution that appends `channel_count` channels of `value` to `x`."""
    depth = x.shape[3]
    identity = np.eye(depth + channel_count, depth, dtype=np.int8)[:, None, None]
    convolution = Conv2d(dtype=x.dtype, input_zero=value, output_zero=value, rounding=Rounding.NATURAL)
    output_stage = (make_constant(np.array([n], np.int32)) for n in (0, *quantize_reciprocal(1)))
    result = replace(x, shape=(*x.shape[:3], depth + channel_count))
    return Node(convolution, (x, make_constant(identity, "identity"), *output_stage), (result,))
