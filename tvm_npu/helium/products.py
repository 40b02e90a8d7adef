"""Helium kernels for 8-bit convolutions and matrix products."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_patterns.ir.fixed_point import get_dtype_range
from relay_patterns.ir.graph import Node
from relay_patterns.ir.tensor import BYTE_TYPES, NARROW_TYPES
from relay_patterns.ops.linear.convolution import Conv2d, DepthwiseConv2d, TransposeConv2d
from relay_patterns.ops.linear.matmul import Dense
from relay_patterns.ops.linear.weighted import WeightedOperator
from tir_passes.hardware.accelerator import Rounding
from tir_passes.support.integer_math import ceil_div
from tvm_npu.helium.registry import HeliumKernel, register_kernel

_LANE_COUNT = 4  # The int32 sums in a vector.
# A left shift of the sum may saturate. From this multiplier on, the exact result then saturates 16 bits too.
_MIN_SATURATING_MULTIPLIER = 1 << 18
_MAX_SHIFT = 62  # The largest that an importer derives. Above it, the TE definition's rounding term overflows.
# Summing the weights at run time costs as much as one output pixel. Up to this many pixels, the sums are stored.
_MAX_PIXELS_FOR_STORED_SUMS = 4


class _SpatialAxis(NamedTuple):
    input_size: int
    output_size: int
    kernel_size: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0  # Before the first input; for a transposed convolution, the outputs that are cropped there.
    is_transposed: bool = False

    @property
    def is_padded(self) -> bool:
        last_index = (self.output_size - 1) * self.stride + (self.kernel_size - 1) * self.dilation - self.padding
        return self.is_transposed or self.padding > 0 or last_index >= self.input_size


class _BatchAxis(NamedTuple):
    """A loop over independent products: a batch axis, or the groups of a convolution."""

    extent: int
    input_stride: int
    weight_stride: int
    output_stride: int
    channel_stride: int = 0  # The stride in the bias and the scales.


@register_kernel(Conv2d, DepthwiseConv2d, TransposeConv2d)
def select_convolution(node: Node, op: Conv2d | TransposeConv2d) -> HeliumKernel | None:
    (x, weights, *_), [y] = node.inputs, node.outputs
    is_transposed, dilation = op.name == TransposeConv2d.name, getattr(op, "dilation", (1, 1))
    rows, columns = (
        _SpatialAxis(
            x.shape[1 + a],
            y.shape[1 + a],
            weights.shape[1 + a],
            op.stride[a],
            dilation[a],
            op.padding[a],
            is_transposed,
        )
        for a in (0, 1)
    )
    depth = weights.shape[3]
    if depth == 1:
        if not (context := _make_context(node, op, y.shape[3], rows, columns)):
            return None
        vector_count = y.size // y.shape[3] * ceil_div(y.shape[3], _LANE_COUNT)
        return HeliumKernel("depthwise", context, vector_count * (23 + 9 * rows.kernel_size * columns.kernel_size))
    group_count = x.shape[3] // depth
    channels = y.shape[3] // group_count
    batches = [
        _BatchAxis(x.shape[0], x.size // x.shape[0], 0, y.size // y.shape[0]),
        _BatchAxis(group_count, depth, weights.size // group_count, channels, channels),
    ]
    return _select_dot_products(node, op, channels, rows, columns, batches)


@register_kernel(Dense)
def select_dense(node: Node, op: Dense) -> HeliumKernel | None:
    (x, weights, *_), [y] = node.inputs, node.outputs
    batch_shape = y.shape[:-2] if len(weights.shape) > 2 else ()
    row_count = y.size // y.shape[-1] // math.prod(batch_shape)

    def get_stride(shape: tuple[int, ...], axis: int) -> int:
        return math.prod(shape[axis + 1 :]) if len(shape) >= -axis and shape[axis] > 1 else 0

    batches = [
        _BatchAxis(extent, *(get_stride(tensor.shape, axis) for tensor in (x, weights, y)))
        for axis, extent in enumerate(batch_shape, -len(y.shape))
    ]
    return _select_dot_products(node, op, y.shape[-1], _SpatialAxis(1, 1), _SpatialAxis(row_count, row_count), batches)


def _select_dot_products(
    node: Node,
    op: WeightedOperator,
    channels: int,
    rows: _SpatialAxis,
    columns: _SpatialAxis,
    batches: Sequence[_BatchAxis],
) -> HeliumKernel | None:
    x, weights = node.inputs[:2]
    if x.dtype != weights.dtype or not (context := _make_context(node, op, channels, rows, columns)):
        return None
    depth, tap_count = weights.shape[-1], rows.kernel_size * columns.kernel_size
    context |= {"depth": depth, "batches": [batch for batch in batches if batch.extent > 1]}
    pixel_count = rows.output_size * columns.output_size
    context["weight_sums"] = None
    if op.input_zero and weights.data is not None and pixel_count <= _MAX_PIXELS_FOR_STORED_SUMS:
        context["weight_sums"] = weights.data.reshape(-1, tap_count * depth).sum(axis=1, dtype=np.int32)
    block_count = math.prod(batch.extent for batch in batches) * ceil_div(channels, _LANE_COUNT)
    vector_count = tap_count * ceil_div(depth, 16)
    pixel_instructions = 15 + 12 * tap_count + 15 * vector_count
    block_instructions = 20 + pixel_count * pixel_instructions
    return HeliumKernel("dot_products", context, block_count * block_instructions)


def _make_context(
    node: Node, op: WeightedOperator, channels: int, rows: _SpatialAxis, columns: _SpatialAxis
) -> dict[str, Any] | None:
    """Return the context of weighted.j2, or None unless its 32-bit arithmetic is exact for `node`."""
    x, weights, bias, multiplier, shift = node.inputs
    if (
        multiplier.data is None
        or shift.data is None
        or op.dtype not in NARROW_TYPES
        or (bias.dtype, multiplier.dtype) != ("int32", "int32")
        or shift.dtype not in ("int8", "int32")
        or not all(
            tensor.dtype in BYTE_TYPES and np.iinfo(tensor.dtype).min <= zero_point <= np.iinfo(tensor.dtype).max
            for tensor, zero_point in ((x, op.input_zero), (weights, op.weight_zero))
        )
    ):
        return None
    is_double_rounding = op.rounding == Rounding.DOUBLE
    shifts_left = shift.data < (31 if is_double_rounding else 32)
    is_small = (multiplier.data > 0) & (multiplier.data < _MIN_SATURATING_MULTIPLIER)
    if multiplier.data.min() < 0 or shift.data.max() > _MAX_SHIFT or (shifts_left & is_small).any():
        return None
    return {
        "channels": channels,
        "lanes": min(channels, _LANE_COUNT),
        "rows": rows,
        "columns": columns,
        "is_double_rounding": is_double_rounding,
        "has_left_shift": shifts_left.any(),
        "clamp": op.clamp or get_dtype_range(op.dtype),
    }
