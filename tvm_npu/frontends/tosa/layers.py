"""Converters for TOSA's convolution, matrix multiplication, pooling, resizing and data movement."""

import math
from typing import Any

import numpy as np

from relay_patterns import limits
from relay_patterns.emit.window_axis import Padding
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.float_ops import FloatDense, FloatTransposeConv2d
from relay_patterns.ops.cpu.float_windows import FloatAveragePool, FloatConv2d, FloatMaxPool
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.elementwise.arithmetic import Add, Multiply
from relay_patterns.ops.elementwise.int32 import Scatter
from relay_patterns.ops.layout import Concatenate, Gather, Pad, Slice, Tile
from relay_patterns.ops.linear.convolution import Conv2d, DepthwiseConv2d, TransposeConv2d
from relay_patterns.ops.linear.matmul import Dense
from relay_patterns.ops.linear.weighted import get_max_magnitude
from relay_patterns.ops.sampling.pooling import AveragePool, MaxPool
from relay_patterns.ops.sampling.resize import ResizeNearest
from relay_patterns.qdq.builder import QdqBuilder
from relay_patterns.qdq.indexing import build_scatter_nd
from relay_patterns.shapes import make_axis_index
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.chains import primitives
from tvm_npu.frontends.tosa.operation import TosaOp, register_converter

_FLOAT_PRODUCTS: dict[Any, Any] = {
    **dict.fromkeys((Conv2d, DepthwiseConv2d), FloatConv2d),
    **{TransposeConv2d: FloatTransposeConv2d, Dense: FloatDense},
}
_RECIPROCAL_BITS = 30  # The precision of the reciprocal that AVG_POOL2D multiplies by.


def _decode_padding(pads: list[int]) -> Padding:
    top, bottom, left, right = pads
    return top, left, bottom, right


def _emit_product(
    op: TosaOp, operator_class: Any, x: Tensor, weights: Tensor, bias: Tensor | None = None, **window: Any
) -> Tensor:
    """Emit a convolution or matrix product. The last two inputs of `op` are the zero points."""
    if x.dtype == "float32":
        product = op.emit_op(_FLOAT_PRODUCTS[operator_class](**window), x, weights)
        return op.emit_op(FORMULAS["float_add"], product, bias) if bias else product
    zero_points = {"input_zero": op.get_scalar_input(-2), "weight_zero": op.get_scalar_input(-1)}
    operator = operator_class(dtype=op.dtype, **zero_points, **window)
    return primitives.emit_accumulators(op.graph, operator, x, weights, bias)


def _get_window_fields(op: TosaOp) -> dict[str, Any]:
    """Return the stride, dilation and padding of the last two spatial axes."""
    stride, dilation = (tuple(op.attributes[name][-2:]) for name in ("stride", "dilation"))
    return {"stride": stride, "dilation": dilation, "padding": _decode_padding(op.attributes["pad"][-4:])}


@register_converter("CONV2D")
def convert_conv2d(op: TosaOp) -> Tensor:
    return _emit_product(op, Conv2d, *op.inputs[:3], **_get_window_fields(op))


@register_converter("DEPTHWISE_CONV2D")
def convert_depthwise_conv2d(op: TosaOp) -> Tensor:
    x, weights, bias = op.inputs[:3]
    weights = op.graph.emit_transpose(op.graph.emit_reshape(weights, (1, *weights.shape[:2], -1)), (3, 1, 2, 0))
    return _emit_product(op, DepthwiseConv2d, x, weights, bias, **_get_window_fields(op))


@register_converter("CONV3D")
def convert_conv3d(op: TosaOp) -> Tensor:
    """Lower CONV3D to a 2-D convolution: fold kernel depth into channels, and output depth into the batch."""
    x, weights, bias = op.inputs[:3]
    stride, dilation, (output_channels, kernel_depth, *kernel_size, _) = (
        op.attributes["stride"][0],
        op.attributes["dilation"][0],
        weights.shape,
    )
    limits.check_count("taps in depth", kernel_depth, limits.MAX_OPERATORS)
    front, back = op.attributes["pad"][:2]
    x = op.emit_op(Pad(((0, 0), (front, back), (0, 0), (0, 0), (0, 0)), op.get_scalar_input(-2)), x)
    span = x.shape[1] - (kernel_depth - 1) * dilation
    slices = (slice(tap * dilation, tap * dilation + span, stride) for tap in range(kernel_depth))
    x = op.emit_op(
        Concatenate(4),
        *(op.emit_op(Slice.from_index(x.shape, make_axis_index(1, depth_slice)), x) for depth_slice in slices),
    )
    weights = op.graph.emit_reshape(
        op.graph.emit_transpose(weights, (0, 2, 3, 1, 4)), (output_channels, *kernel_size, -1)
    )
    planes = op.graph.emit_reshape(x, (-1, *x.shape[2:]))
    accumulators = _emit_product(op, Conv2d, planes, weights, bias, **_get_window_fields(op))
    return op.graph.emit_reshape(accumulators, (*x.shape[:2], *accumulators.shape[1:]))


@register_converter("TRANSPOSE_CONV2D")
def convert_transpose_conv2d(op: TosaOp) -> Tensor:
    cropping = _decode_padding([-side for side in op.attributes["out_pad"]])
    return _emit_product(op, TransposeConv2d, *op.inputs[:3], stride=tuple(op.attributes["stride"]), padding=cropping)


@register_converter("MATMUL", "MATMUL_T")
def convert_matmul(op: TosaOp) -> Tensor:
    a, b = op.inputs[:2]
    *batch_axes, rows, columns = range(len(b.shape))
    return _emit_product(
        op, Dense, a, b if op.code == "MATMUL_T" else op.graph.emit_transpose(b, (*batch_axes, columns, rows))
    )


@register_converter("MAX_POOL2D", "AVG_POOL2D", "MAX_POOL2D_ADAPTIVE", "AVG_POOL2D_ADAPTIVE")
def convert_pool(op: TosaOp) -> Tensor:
    if op.code.endswith("ADAPTIVE"):
        size, stride, pads = map(op.get_shape_input, (-3, -2, -1))
    else:
        size, stride, pads = (op.attributes[name] for name in ("kernel", "stride", "pad"))
    x, padding, is_max = op.inputs[0], _decode_padding(pads), op.code.startswith("MAX")
    window: dict[str, Any] = {"size": tuple(size), "stride": tuple(stride), "padding": padding}
    if x.dtype == "float32":
        return op.emit_op((FloatMaxPool if is_max else FloatAveragePool)(**window), x)
    if is_max:
        return op.emit_op(MaxPool(**window), x)
    # TOSA rounds its reciprocal up. This rounds ties away from zero, and in a very large window also changes results
    # that are not ties.
    count = math.prod(size)
    # A mean is either a tie or at least 1 / tie_denominator from one.
    tie_denominator = 2 * count if count % 2 or any(padding) else count
    if tie_denominator * get_max_magnitude(x.dtype, op.get_scalar_input(1)) >= 1 << _RECIPROCAL_BITS:
        raise Refusal(f"TOSA's average of {count} {x.dtype} values is not the rounded mean. Pool in two steps.")
    return op.emit_op(AveragePool(input_zero=op.get_scalar_input(1), output_zero=op.get_scalar_input(2), **window), x)


def compute_resize_positions(op: TosaOp) -> list[tuple[Array, int]]:
    """Return (fixed-point source coordinates, denominator) for the rows and for the columns."""
    x, scale = op.inputs[0], op.get_shape_input(1)
    axes = zip(x.shape[1:3], scale[::2], scale[1::2], op.get_shape_input(2), op.get_shape_input(3), strict=True)
    results = []
    for size, denominator, step, offset, border in axes:
        positions = range(offset, (size - 1) * denominator + border + 1, step)
        limits.check_shape(op.graph.name, (len(positions),))
        results.append((np.arange(offset, positions.stop, step).clip(0, (size - 1) * denominator), denominator))
    return results


@register_converter("RESIZE")
def convert_resize(op: TosaOp) -> Tensor:
    x, axes = op.inputs[0], compute_resize_positions(op)
    if op.attributes["mode"] == "NEAREST":
        return op.emit_op(
            ResizeNearest(),
            x,
            *(
                _make_index_constant((2 * coordinates + denominator) // (2 * denominator))
                for coordinates, denominator in axes
            ),
        )
    op.require_integers()
    x = primitives.emit_cast(op.graph, x, op.dtype)
    for axis, (positions, denominator) in enumerate(axes, start=1):
        low, fraction = np.divmod(positions, denominator)
        terms = []
        for sources, weights in ((low, denominator - fraction), (np.minimum(low + 1, x.shape[axis] - 1), fraction)):
            factors = make_constant(weights.astype(op.dtype).reshape(-1, *[1] * (3 - axis)), "weights")
            terms.append(op.emit_op(Multiply(), op.emit_op(Gather(axis), x, _make_index_constant(sources)), factors))
        x = op.emit_op(Add(), *terms)
    return x


def _make_index_constant(values: Array) -> Tensor:
    return make_constant(values.astype(np.int32), "indices")


@register_converter("IDENTITY", "VARIABLE_READ", "VARIABLE_WRITE")
def convert_identity(op: TosaOp) -> Tensor:
    return op.inputs[0]


@register_converter("RESHAPE")
def convert_reshape(op: TosaOp) -> Tensor:
    return op.graph.emit_reshape(op.inputs[0], op.get_shape_input(1))


@register_converter("TRANSPOSE")
def convert_transpose(op: TosaOp) -> Tensor:
    return op.graph.emit_transpose(op.inputs[0], op.attributes["perms"])


@register_converter("CONCAT")
def convert_concat(op: TosaOp) -> Tensor:
    return op.emit_op(Concatenate(op.attributes["axis"]), *op.inputs)


@register_converter("PAD")
def convert_pad(op: TosaOp) -> Tensor:
    pads = op.get_shape_input(1)
    return op.emit_op(Pad(tuple(zip(pads[::2], pads[1::2], strict=True)), op.get_scalar_input(2)), op.inputs[0])


@register_converter("SLICE")
def convert_slice(op: TosaOp) -> Tensor:
    slices = (
        slice(start, None if size == -1 else start + size)
        for start, size in zip(op.get_shape_input(1), op.get_shape_input(2), strict=True)
    )
    return op.emit_op(Slice.from_index(op.inputs[0].shape, list(slices)), op.inputs[0])


@register_converter("REVERSE")
def convert_reverse(op: TosaOp) -> Tensor:
    [x] = op.inputs
    return op.emit_op(
        Slice.from_index(x.shape, make_axis_index(x.normalize_axis(op.attributes["axis"]), slice(None, None, -1))), x
    )


@register_converter("TILE")
def convert_tile(op: TosaOp) -> Tensor:
    return op.emit_op(Tile(tuple(op.get_shape_input(1))), op.inputs[0])


@register_converter("GATHER", "ROW_GATHER")
def convert_gather(op: TosaOp) -> Tensor:
    x, indices = op.inputs[:2]
    if op.code == "ROW_GATHER":  # Each index starts a run of rows.
        limits.check_shape(op.graph.name, (indices.size, row_count := op.get_scalar_input(2)))
        offsets = make_constant(np.arange(row_count, dtype=indices.dtype), "offsets")
        rows = op.emit_op(Add(), op.graph.emit_reshape(indices, (*indices.shape, 1)), offsets)
        indices = op.graph.emit_reshape(rows, (indices.shape[0], -1))
    if x.shape[0] == indices.shape[0] == 1:
        return op.emit_op(Gather(1), x, op.graph.emit_reshape(indices, (-1,)))
    return op.emit_op(Gather(1, batch_axes=1), x, indices)


@register_converter("SCATTER")
def convert_scatter(op: TosaOp) -> Tensor:
    """With constant indices, as in an unrolled loop, this is a gather that the NPU runs."""
    x, indices, updates = op.inputs
    if indices.data is None or indices.data.min() < 0 or indices.data.max() >= x.shape[1]:
        return op.emit_op(Scatter(), *op.inputs)
    Scatter().infer(*op.inputs)
    coordinates = np.stack(np.broadcast_arrays(np.arange(x.shape[0])[:, None], indices.data), -1)
    builder = QdqBuilder(op.graph.nodes).set_name(op.graph.name)
    return build_scatter_nd(builder, x, _make_index_constant(coordinates), updates)
