"""The NPU's elementwise kernels on views of any rank, with NumPy's broadcasting."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relay_patterns.emit.builder import LayerBuilder
from tir_passes.hardware.accelerator import Op, Rounding
from tir_passes.ir.layers import OperandScales, Scale
from tir_passes.ir.views import Array, View

_COMMUTATIVE_OPS = frozenset({Op.ADD, Op.MUL, Op.MIN, Op.MAX})


def emit_unary(builder: LayerBuilder, op: Op, x: View, dtype: str | None = None, **fields: Any) -> View:
    """Emit a unary kernel or a 1x1 pool. `fields` are passed to `Layer`."""
    result = builder.allocate_tensor(x.shape, dtype or x.dtype)
    for ofm, ifm in _iter_feature_maps(builder, result, x):
        builder.emit_layer(op, ifm, ofm, **fields)
    return result


def emit_binary(
    builder: LayerBuilder,
    op: Op,
    a: View | int,
    b: View | int,
    dtype: str | None = None,
    zero_points: tuple[int, int] = (0, 0),
    operand_scales: OperandScales = OperandScales(),
    **fields: Any,
) -> View:
    """Emit `a op b`, where an int is a scalar of the other operand's type.

    `zero_points` and `operand_scales` are in the order (a, b).
    """
    view_operand = a if isinstance(a, View) else b
    assert isinstance(view_operand, View)
    dtype = dtype or view_operand.dtype
    if not _can_add_zero_point(builder, dtype, fields.get("ofm_zero_point", 0)):
        stage = {name: fields.pop(name) for name in ("clamp", "lut") if name in fields}
        zero_point = fields.pop("ofm_zero_point")
        result = emit_binary(builder, op, a, b, "int32", zero_points, operand_scales, **fields)
        return emit_binary(builder, Op.ADD, result, zero_point, dtype, **stage)
    is_unscaled = operand_scales == OperandScales() and fields.get("scale", Scale()) == Scale()
    needs_widening = any(zero_points) and not _can_subtract_zero_point(builder, view_operand.dtype)
    if needs_widening and is_unscaled and isinstance(a, View) and isinstance(b, View):
        a, b = (emit_widening_cast(builder, x, "int32", zero) for x, zero in zip((a, b), zero_points, strict=True))
        zero_points = 0, 0
    first, second = (
        x if isinstance(x, View) else builder.make_constant(np.array(x, view_operand.dtype)) for x in (a, b)
    )
    result = builder.allocate_tensor(np.broadcast_shapes(first.shape, second.shape), dtype)
    if _get_ifm_priority(second, result) > _get_ifm_priority(first, result):
        first, second, zero_points = second, first, (zero_points[1], zero_points[0])
        if op in _COMMUTATIVE_OPS:
            operand_scales = _swap_operand_scales(operand_scales)
        else:
            fields["reversed"] = True
    if first.size < result.size:
        first = builder.emit_copy(broadcast_view(first, result.shape))
    fields |= {"ifm_zero_point": zero_points[0], "ifm2_zero_point": zero_points[1], "operand_scales": operand_scales}
    scalar = get_splat_value(second)
    if scalar is not None and 8 * second.itemsize <= builder.architecture.limits.scalar_bits:
        for ofm, ifm in _iter_feature_maps(builder, result, first):
            builder.emit_layer(op, ifm, ofm, ifm2=scalar, **fields)
    else:
        if scalar is not None:
            second = builder.make_constant(np.array(scalar, second.dtype))
        for ofm, ifm, ifm2 in _iter_feature_maps(builder, result, first, second):
            builder.emit_layer(op, ifm, ofm, ifm2=ifm2, **fields)
    return result


def emit_rescale(
    builder: LayerBuilder, x: View, scale: Scale, dtype: str | None = None, zero_point: int = 0, **fields: Any
) -> View:
    """Emit `(x - zero_point) * scale`, using the output stage."""
    dtype = dtype or x.dtype
    fits_ofm = _can_add_zero_point(builder, dtype, fields.get("ofm_zero_point", 0))
    if not fits_ofm or (zero_point and not _can_subtract_zero_point(builder, x.dtype)):
        x = emit_widening_cast(builder, x, "int32")
    if x.dtype != "int32":
        return emit_unary(builder, Op.AVERAGE_POOL, x, dtype, ifm_zero_point=zero_point, scale=scale, **fields)
    # 32-bit operands have no zero point, and their product no multiplier.
    centered = emit_binary(builder, Op.SUB, x, zero_point) if zero_point else x
    return emit_binary(builder, Op.MUL, centered, scale.multiplier, dtype, scale=Scale(1, scale.shift), **fields)


def emit_widening_cast(builder: LayerBuilder, x: View, dtype: str, zero_point: int = 0) -> View:
    """Emit `x - zero_point` as `dtype`, which must be able to represent all results."""
    if x.buffer.data is not None:
        return builder.make_constant(x.to_array().astype(dtype) - zero_point)
    return x if x.dtype == dtype and not zero_point else emit_rescale(builder, x, Scale(), dtype, zero_point)


def emit_saturating_double(builder: LayerBuilder, x: View) -> View:
    """Emit `min(2 * x, INT32_MAX)` for non-negative int32 values."""
    if builder.architecture.limits.saturates_int32:
        return emit_binary(builder, Op.ADD, x, x)
    headroom = emit_binary(builder, Op.SUB, np.iinfo(np.int32).max, x)
    return emit_binary(builder, Op.ADD, emit_binary(builder, Op.MIN, headroom, x), x)


def emit_shift_right(
    builder: LayerBuilder, x: View | int, bits: View | int, dtype: str | None = None, **fields: Any
) -> View:
    """Emit a right shift of int32 values that rounds half up."""
    return emit_binary(builder, Op.SHR, x, bits, dtype, rounding=Rounding.NATURAL, **fields)


def emit_binned_lookup(builder: LayerBuilder, x: View, start: int, bits: int, lut: Array) -> View:
    """Emit `lut[(x - start) >> bits]` for int32 `x` and 256 int32 entries, with the index clamped."""
    origin = start + (257 << bits - 1)  # Centers the index, and turns rounding into floor division.
    bins = emit_binary(builder, Op.SUB, x, origin, "int8", scale=Scale(1, bits), rounding=Rounding.NATURAL)
    return emit_int32_lookup(builder, bins, lut)


def emit_int32_lookup(builder: LayerBuilder, indices: View, lut: Array) -> View:
    """Emit `lut[indices + 128]`, as a separate kernel because Vela indexes 32-bit LUTs only with int8 operands."""
    return emit_binary(builder, Op.SUB, indices, 0, "int32", clamp=(-128, 127), lut=lut)


def emit_product(builder: LayerBuilder, a: View, b: View | int, shift: int = 0) -> View:
    """Emit `a * b >> shift`, rounded half up, in the type of `a`."""
    return emit_binary(builder, Op.MUL, a, b, scale=Scale(1, shift), rounding=Rounding.NATURAL)


def get_splat_value(x: View) -> int | None:
    """Return the value of a constant whose elements are all equal, or None."""
    if x.buffer.data is None:
        return None
    values = x.to_array()
    return int(values.flat[0]) if values.min() == values.max() else None


def broadcast_view(x: View, shape: Sequence[int]) -> View:
    """Broadcast `x` to `shape` with strides of 0."""
    strides = [0 if size == 1 else stride for size, stride in zip(x.shape, x.strides, strict=True)]
    return replace(x, shape=tuple(shape), strides=(*[0] * (len(shape) - len(strides)), *strides))


def _can_subtract_zero_point(builder: LayerBuilder, dtype: str) -> bool:
    return dtype != "int16" or builder.architecture.limits.has_int16_zero_points


def _can_add_zero_point(builder: LayerBuilder, dtype: str, zero_point: int) -> bool:
    return -128 <= zero_point <= 127 or _can_subtract_zero_point(builder, dtype)


def _get_ifm_priority(x: View, result: View) -> tuple[bool, bool]:
    """Return a sort key for choosing the IFM, which cannot broadcast and should not be a constant."""
    return x.size == result.size, x.buffer.data is None


def _swap_operand_scales(scales: OperandScales) -> OperandScales:
    if scales.rescaled:
        return scales._replace(rescaled=3 - scales.rescaled)
    return OperandScales(Scale(scales.b), scales.a.multiplier)


def _iter_feature_maps(builder: LayerBuilder, *views: View) -> Iterator[list[View]]:
    """Yield rank-3 views that cover `views`. The first has the full shape; the last may broadcast."""
    rank = max(3, len(views[0].shape))
    axes = np.array([(1,) * (rank - len(view.shape)) + view.shape for view in views]).T.tolist()
    while len(axes) > 3:
        merge_index = next((i for i in range(len(axes) - 1) if _can_merge(axes[i], axes[i + 1])), None)
        if merge_index is None:
            break
        axes[merge_index : merge_index + 2] = [np.multiply(axes[merge_index], axes[merge_index + 1]).tolist()]
    # Axes that alternate between full and broadcast do not merge: the smallest of them become a loop.
    loop_axes = sorted(range(len(axes) - 1), key=lambda axis: axes[axis][0])[: len(axes) - 3]
    order = [*loop_axes, *(axis for axis in range(len(axes)) if axis not in loop_axes)]
    shapes = zip(*axes, strict=True)
    merged_views = [
        builder.reshape_view(view, shape).transpose(order) for view, shape in zip(views, shapes, strict=True)
    ]
    for index in np.ndindex(merged_views[0].shape[: len(loop_axes)]):
        yield [view[tuple(i % size for i, size in zip(index, view.shape, strict=False))] for view in merged_views]


def _can_merge(outer: Sequence[int], inner: Sequence[int]) -> bool:
    return outer[0] == 1 or inner[0] == 1 or (outer[-1] == 1) == (inner[-1] == 1)
