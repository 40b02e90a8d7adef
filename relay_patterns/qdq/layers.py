"""Builds ONNX and Relax layers from the dialect's NHWC operators.

Input and output feature maps are channels-first, with one or two spatial axes. `simplify_graph` cancels the transposes.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_patterns.ir.fixed_point import get_dtype_range
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import NARROW_TYPES, Tensor
from relay_patterns.ops.cpu.float_ops import FloatDense, FloatResizeBilinear, FloatSoftmax, FloatTransposeConv2d
from relay_patterns.ops.cpu.float_windows import FloatAveragePool, FloatConv2d, FloatMaxPool, FloatSum
from relay_patterns.ops.elementwise.unary import Cast, Requantize
from relay_patterns.ops.layout import Concatenate, Gather, Pad, Reshape, Slice, Tile, Transpose
from relay_patterns.ops.sampling.pooling import AveragePool, MaxPool
from relay_patterns.ops.sampling.resize import ResizeNearest
from relay_patterns.qdq.builder import QdqBuilder
from relay_patterns.shapes import invert_permutation, split_axis
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tir_passes.support.integer_math import ceil_div


class WindowAttrs(NamedTuple):
    """One entry per spatial axis. `padding` lists all leading amounts, then all trailing amounts."""

    stride: Sequence[int]
    dilation: Sequence[int]
    padding: Sequence[int]

    def to_2d(self) -> tuple[Any, Any, Any]:
        """Return the 2D stride, dilation and padding. A 1D axis becomes the rows, which can be striped."""
        if min(*self.stride, *self.dilation) < 1:
            raise Refusal(f"The strides are {self.stride} and the dilations {self.dilation}. Make them positive.")
        if len(self.stride) == 1:
            before, after = self.padding
            return (*self.stride, 1), (*self.dilation, 1), (before, 0, after, 0)
        return tuple(self.stride), tuple(self.dilation), tuple(self.padding)


def build_reshape(builder: QdqBuilder, x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else builder.apply_op(Reshape(tuple(shape)), x)


def build_transpose(builder: QdqBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return x if list(axes) == list(range(len(x.shape))) else builder.apply_op(Transpose(tuple(axes)), x)


def _to_nhwc(builder: QdqBuilder, x: Tensor) -> Tensor:
    if len(x.shape) not in (3, 4):
        raise Refusal(f"{x.name!r} has {len(x.shape) - 2} spatial axes. Use layers with one or two.")
    x = build_transpose(builder, x, (0, *range(2, len(x.shape)), 1))
    return x if len(x.shape) == 4 else build_reshape(builder, x, (*x.shape[:2], 1, x.shape[2]))


def _apply_in_nhwc(builder: QdqBuilder, x: Tensor, build_layer: Callable[[Tensor], Tensor]) -> Tensor:
    result, last_axis = build_layer(_to_nhwc(builder, x)), len(x.shape) - 1
    result = build_reshape(builder, result, (*result.shape[:last_axis], result.shape[3]))
    return build_transpose(builder, result, (0, last_axis, *range(1, last_axis)))


def _add_bias(builder: QdqBuilder, x: Tensor, bias: Tensor | None) -> Tensor:
    return builder.apply_formula("float_add", x, bias) if bias else x


def build_convolution(
    builder: QdqBuilder, x: Tensor, weights: Tensor, bias: Tensor | None, window: WindowAttrs
) -> Tensor:
    """Build a convolution. `weights` has the shape (outputs, inputs per group, *kernel)."""
    kernel = _to_nhwc(builder, weights)
    op = FloatConv2d(*window.to_2d())
    return _apply_in_nhwc(builder, x, lambda x: _add_bias(builder, builder.apply_op(op, x, kernel), bias))


def build_transposed_convolution(
    builder: QdqBuilder, x: Tensor, weights: Tensor, bias: Tensor | None, window: WindowAttrs, groups: int
) -> Tensor:
    """Build a transposed convolution. `weights` has the shape (inputs, outputs per group, *kernel).

    The padding crops the result, or extends it if negative.
    """
    stride, dilation, padding = window.to_2d()
    if dilation != (1, 1):
        raise Refusal(f"The dilation is {list(window.dilation)}. Use a transposed convolution without dilation.")
    op = FloatTransposeConv2d(stride=stride, padding=padding)
    kernels = build_split(builder, build_transpose(builder, _to_nhwc(builder, weights), (3, 1, 2, 0)), 3, groups)
    biases = build_split(builder, bias, 0, groups) if bias else [None] * groups

    def build_layer(x: Tensor) -> Tensor:
        group_operands = zip(build_split(builder, x, 3, groups), kernels, biases, strict=True)
        parts = [_add_bias(builder, builder.apply_op(op, part, kernel), bias) for part, kernel, bias in group_operands]
        return builder.apply_op(Concatenate(3), *parts)

    return _apply_in_nhwc(builder, x, build_layer)


def build_pool(
    builder: QdqBuilder,
    x: Tensor,
    size: Sequence[int],
    window: WindowAttrs,
    *,
    average: bool,
    ceil_mode: bool,
    counts_padding: bool = False,
) -> Tensor:
    """Build a pool. With `ceil_mode`, a last window that starts before the trailing padding may exceed it."""
    (stride, dilation, padding), (height, width) = window.to_2d(), (*size, 1)[:2]
    if dilation != (1, 1):
        raise Refusal(f"The dilation is {list(window.dilation)}. Use pooling without dilation.")

    def get_ceil_padding(length: int, extent: int, step: int, before: int, after: int) -> int:
        extra = -(before + length + after - extent) % step if ceil_mode else 0
        return extra if after + extra < extent else 0

    def build_layer(x: Tensor) -> Tensor:
        top, left, bottom, right = padding
        extra_bottom, extra_right = map(
            get_ceil_padding, x.shape[1:3], (height, width), stride, (top, left), (bottom, right), strict=False
        )
        if average and counts_padding and any(padding):
            x = builder.apply_op(Pad(((0, 0), (top, bottom), (left, right), (0, 0))), x)
            top = left = bottom = right = 0
        pool_classes = (FloatMaxPool, FloatAveragePool) if x.dtype == "float32" else (MaxPool, AveragePool)
        op = pool_classes[average](
            size=(height, width), stride=stride, padding=(top, left, bottom + extra_bottom, right + extra_right)
        )
        return builder.apply_op(op, x)

    return _apply_in_nhwc(builder, x, build_layer)


def build_matmul(builder: QdqBuilder, a: Tensor, b: Tensor) -> Tensor:
    """Build a matrix product with the semantics of `np.matmul`."""
    left = build_reshape(builder, a, (1, *a.shape)) if len(a.shape) == 1 else a
    right = build_reshape(builder, b, (1, *b.shape)) if len(b.shape) == 1 else swap_last_axes(builder, b)
    result = builder.apply_op(FloatDense(), left, right)
    *batch, rows, columns = result.shape
    return build_reshape(builder, result, [*batch, *[rows] * (len(a.shape) > 1), *[columns] * (len(b.shape) > 1)])


def swap_last_axes(builder: QdqBuilder, x: Tensor) -> Tensor:
    *batch_axes, rows, columns = range(len(x.shape))
    return build_transpose(builder, x, (*batch_axes, columns, rows))


def build_softmax(builder: QdqBuilder, x: Tensor, axis: int) -> Tensor:
    order = list(range(len(x.shape)))
    order.append(order.pop(axis))
    return build_transpose(
        builder, builder.apply_op(FloatSoftmax(), build_transpose(builder, x, order)), invert_permutation(tuple(order))
    )


def build_mean(builder: QdqBuilder, x: Tensor, axes: tuple[int, ...], keep_dims: bool) -> Tensor:
    total = builder.apply_op(FloatSum(axes=axes, keep_dims=keep_dims), x)
    return builder.apply_formula("div", total, math.prod(x.shape[axis] for axis in axes))


def build_split(builder: QdqBuilder, x: Tensor, axis: int, sizes: int | Sequence[int]) -> list[Tensor]:
    """Split `x` into parts of `sizes`. An int is a number of equal parts, of which the last may be shorter."""
    length = x.shape[axis]
    if isinstance(sizes, int):
        if sizes > max(length, 1):
            raise Refusal(f"Axis {axis} of {list(x.shape)} does not divide into {sizes} pieces. Export it again.")
        size = ceil_div(length, sizes)
        sizes = [*[size] * (sizes - 1), length - size * (sizes - 1)]
    return [builder.apply_op(Slice.from_index(x.shape, index), x) for index in split_axis(x.shape, axis, sizes)]


def build_unstack(builder: QdqBuilder, x: Tensor, axis: int = 0) -> list[Tensor]:
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return [build_reshape(builder, part, shape) for part in build_split(builder, x, axis, x.shape[axis])]


def build_stack(builder: QdqBuilder, parts: Sequence[Tensor], axis: int) -> Tensor:
    expanded = (build_reshape(builder, x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts)
    return builder.apply_op(Concatenate(axis), *expanded)


def build_broadcast(builder: QdqBuilder, x: Tensor, shape: Sequence[int]) -> Tensor:
    shape = np.broadcast_shapes(x.shape, tuple(shape))
    x = build_reshape(builder, x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    repeats = tuple(output_size if size == 1 else 1 for size, output_size in zip(x.shape, shape, strict=True))
    return builder.apply_op(Tile(repeats), x)


def build_gather(builder: QdqBuilder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Build `np.take`. A negative index counts from the end."""
    size = x.shape[axis]
    if indices.data is None:
        indices = builder.apply_formula("floor_mod", indices, make_constant(np.array(size, indices.dtype)))
    elif ((indices.data < -size) | (indices.data >= size)).any():
        raise Refusal(f"An index in {indices.name!r} is outside an axis of {size}. Correct the model.")
    else:
        indices = make_constant((indices.data % size).astype(np.int32), indices.name)
    return builder.apply_op(Gather(axis), x, indices)


def build_pad(
    builder: QdqBuilder, x: Tensor, padding: Sequence[tuple[int, int]], mode: Any, value: float = 0
) -> Tensor:
    """Pad `x` with an `np.pad` `mode`. Negative padding crops."""
    if min(map(min, padding), default=0) < 0:
        crops = [slice(max(-a, 0), size + min(b, 0)) for size, (a, b) in zip(x.shape, padding, strict=True)]
        x, padding = builder.apply_op(Slice.from_index(x.shape, crops), x), [(max(a, 0), max(b, 0)) for a, b in padding]
    if mode == "constant":
        return builder.apply_op(Pad(tuple(padding), value), x)
    for axis, pair in enumerate(padding):
        if any(pair):
            indices = np.pad(np.arange(x.shape[axis], dtype=np.int32), pair, mode)
            x = builder.apply_op(Gather(axis), x, make_constant(indices, "indices"))
    return x


def compute_resize_coordinates(input_size: int, output_size: int, scale: float, convention: str) -> Array:
    """Return the input coordinate of each output. `convention` is an ONNX coordinate transformation mode."""
    outputs, factor, half = np.arange(output_size, dtype=np.float32), np.float32(scale), np.float32(0.5)
    half_pixel = (outputs + half) / factor - half
    offset = np.float32(input_size / 2) * (1 - np.float32(output_size) / (factor * np.float32(input_size)))
    conventions = {
        "asymmetric": outputs / factor,
        "align_corners": outputs * np.float32(input_size - 1) / np.float32(max(output_size - 1, 1)),
        "half_pixel": half_pixel,
        "half_pixel_symmetric": (offset + (outputs.astype(np.float64) + 0.5) / factor - 0.5).astype(np.float32),
        "pytorch_half_pixel": half_pixel if output_size > 1 else outputs,
        "tf_half_pixel_for_nn": (outputs + half) / factor,
    }
    _check_convention(convention, conventions)
    return np.asarray(np.clip(conventions[convention], 0, input_size - 1))


_TVM_EPSILON = np.float32(1e-5)  # TVM's floor and ceil take a position this close to an integer for that integer.


def get_tvm_nearest_positions(size: int, resized: int, convention: str, rounding: str) -> Array:
    """`source_positions` in TVM's float32 arithmetic, whose last bit decides which input `rounding` selects."""
    outputs, step = np.arange(resized, dtype=np.float32), np.float32(size) / np.float32(resized)
    centred = (outputs + 0.5) * step - 0.5
    is_integer_division = resized % size == 0 and rounding == "floor"
    conventions = {
        "asymmetric": outputs // (resized // size) if is_integer_division else outputs * step,
        "align_corners": outputs * (np.float32(size - 1) / np.float32(max(resized - 1, 1))),
        "half_pixel": centred,
        "pytorch_half_pixel": centred if resized > 1 else outputs,
        "tf_half_pixel_for_nn": (outputs + 0.5) * step,
    }
    _check_convention(convention, conventions)
    return np.clip(
        conventions[convention] + {"floor": _TVM_EPSILON, "ceil": -_TVM_EPSILON}.get(rounding, 0), 0, size - 1
    )


def _check_convention(convention: str, conventions: Collection[str]) -> None:
    if convention not in conventions:
        raise Refusal(f"The coordinates are {convention!r}. Use one of: {', '.join(conventions)}.")


_NEAREST_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5),
}


def build_resize(builder: QdqBuilder, x: Tensor, positions: Sequence[Array], nearest: str | None) -> Tensor:
    """Resize `x` with one array of `positions` per spatial axis. `nearest` is a rounding; None is linear."""
    if not nearest and x.dtype in NARROW_TYPES:
        identity_quantization = np.ones((), np.float32), np.zeros((), np.int32)
        return builder.quantize_tensor(
            build_resize(builder, builder.dequantize_tensor(x, *identity_quantization), positions, None),
            *identity_quantization,
            x.dtype,
        )
    axes = [*positions, np.zeros(1, np.float32)][:2]
    arguments = [
        make_constant(_NEAREST_ROUNDINGS[nearest](axis).astype(np.int32) if nearest else axis, "positions")
        for axis in axes
    ]
    op = ResizeNearest() if nearest else FloatResizeBilinear()
    return _apply_in_nhwc(builder, x, lambda x: builder.apply_op(op, x, *arguments))


def build_cast(builder: QdqBuilder, x: Tensor, dtype: str) -> Tensor:
    if x.dtype == dtype:
        return x
    if dtype == "float32" and x.dtype in NARROW_TYPES:  # For example image pixels, with a scale of 1.
        return builder.dequantize_tensor(x, np.ones((), np.float32), np.zeros((), np.int32))
    return builder.emit_op(Cast(dtype), x)


def build_clip(builder: QdqBuilder, x: Tensor, low: float, high: float) -> Tensor:
    """Clip floats or stored integers. `low` and `high` may be infinite."""
    if x.dtype == "float32":
        return builder.apply_formula("float_clip", x, *np.nan_to_num(np.array([low, high], np.float32)))
    dtype_min, dtype_max = get_dtype_range(x.dtype)
    low, high = (int(min(max(limit, dtype_min), dtype_max)) for limit in (min(low, high), high))
    return builder.emit_keeping_quantization(Requantize(clamp=(low, high)), x)
