"""Emits the int32 fixed-point steps that normalizations, softmax and int16 products share."""

import math
from typing import NamedTuple

import numpy as np

from relay_patterns.ir.fixed_point import get_dtype_range, quantize_scale
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Quantization, Tensor
from relay_patterns.ops.elementwise.arithmetic import Add, Multiply, Subtract
from relay_patterns.ops.elementwise.bitwise import LeadingZeros
from relay_patterns.ops.elementwise.int32 import Int32Sum
from relay_patterns.ops.elementwise.unary import Cast, Requantize
from relay_patterns.ops.tables.table import INT16_LUT_ENTRIES, FullTable, InterpolatedTable
from relay_patterns.qdq.emitter import Emitter
from relay_patterns.qdq.quantized_type import ROUNDING, TOLERANCE, QuantizedType
from tir_passes.ir.layers import Scale
from tir_passes.ir.views import Array

MANTISSA_BITS = 30  # Values stay within 2^30, so that the sum of two fits int32.
ROOT_BITS = 26  # The fraction bits of the result of `emit_inverse_root`.
# For each count of leading zeros, the factor whose square brings the value between 2^28 and 2^30.
NORMALIZING_ROOTS = 2 ** ((np.arange(32).clip(2) - 2) // 2)
_ESTIMATE_BITS = 13
_AFFINE_ERROR = 3  # Of the factor, the product and the offset in `emit_affine`, in units of its int32 sum.
_MAX_SHIFT = 62


class FixedPointValue(NamedTuple):
    """An int32 `tensor` that approximates `real value / scale`."""

    tensor: Tensor
    scale: float
    max_magnitude: float  # A bound of the real value.
    absolute_error: float = 0  # In real units.
    relative_error: float = 0


def make_int32(value: float) -> Tensor:
    return make_constant(np.int32(round(value)))


def emit_scaled(builder: Emitter, x: Tensor, factor: float, dtype: str = "int32", zero_point: int = 0) -> Tensor:
    """Emit `(x - zero_point) * factor`."""
    return builder.emit_op(
        Requantize(scale=quantize_scale(factor), rounding=ROUNDING, dtype=dtype, input_zero=zero_point), x
    )


def emit_product(builder: Emitter, a: Tensor, b: Tensor, shift: int = 0) -> Tensor:
    return builder.emit_op(Multiply(scale=Scale(1, shift), rounding=ROUNDING, dtype="int32"), a, b)


def emit_sum(builder: Emitter, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return builder.emit_op(Int32Sum(axes=axes, keep_dims=True), x)


def emit_lookup(builder: Emitter, indices: Tensor, values: Array) -> Tensor:
    table = make_constant(values.astype(np.int32), "table")
    return builder.emit_op(FullTable(get_dtype_range(indices.dtype)[0] if len(values) == 256 else 0), indices, table)


def emit_leading_zeros(builder: Emitter, x: Tensor) -> Tensor:
    """Emit the int8 index into `NORMALIZING_ROOTS` for positive `x`."""
    return emit_scaled(builder, builder.emit_op(LeadingZeros(), x), 1, "int8")


def emit_inverse_root(builder: Emitter, x: Tensor) -> Tensor:
    """Emit `1 / sqrt(x)` to 22 bits, for `x` from 1/16 to 1 with `MANTISSA_BITS`: a LUT and one Newton step."""
    positions = emit_scaled(builder, x, 2 ** (16 - MANTISSA_BITS), "int16", 1 << MANTISSA_BITS - 1)
    entries = np.rint(2**_ESTIMATE_BITS / np.sqrt(np.linspace(0, 1, INT16_LUT_ENTRIES).clip(1 / 16))).clip(max=32767)
    estimates = builder.emit_op(InterpolatedTable(), positions, make_constant(entries.astype(np.int16), "table"))
    estimates = emit_scaled(builder, estimates, 2 ** (ROOT_BITS - _ESTIMATE_BITS))
    almost_one = emit_product(builder, emit_product(builder, x, estimates, MANTISSA_BITS), estimates, ROOT_BITS)
    return emit_product(
        builder, estimates, builder.emit_op(Subtract(), make_int32(3 << ROOT_BITS), almost_one), ROOT_BITS + 1
    )


def emit_bytes(builder: Emitter, x: Tensor) -> tuple[Tensor, Tensor]:
    """Emit the uint8 quotient and remainder of `(x + 32768) / 256`, for int16 `x`."""
    floor_division = Requantize(128, Scale(1, 8), ROUNDING, dtype="uint8", input_zero=128)
    return builder.emit_op(floor_division, x), builder.emit_op(Cast("uint8"), x)


def emit_affine(
    builder: Emitter, value: FixedPointValue, gain: Array, offset: Array, qtype: QuantizedType
) -> Tensor | None:
    """Emit `gain * value + offset` in `qtype`, or return None if the error could exceed `TOLERANCE`.

    `gain` and `offset` may vary along any axes, and `offset` may be infinite.
    """
    max_gain = float(np.abs(gain).max()) / qtype.scale
    max_product = max_gain * value.max_magnitude
    max_offset = max_product + qtype.max_magnitude + 1  # A larger offset saturates the result too.
    offset = (offset / qtype.scale).clip(-max_offset, max_offset)
    max_unsaturated_product = min(max_product, qtype.max_magnitude + float(np.abs(offset).max()))
    bits = MANTISSA_BITS - math.ceil(max_product + float(np.abs(offset).max())).bit_length()
    error = max_gain * value.absolute_error + max_unsaturated_product * value.relative_error + _AFFINE_ERROR / 2**bits
    factors = gain / qtype.scale * value.scale * 2**bits
    shift = min(MANTISSA_BITS - math.frexp(float(np.abs(factors).max()))[1], _MAX_SHIFT)
    if error > TOLERANCE or shift < 0:
        return None
    multipliers, terms = (np.rint(x).astype(np.int32) for x in (factors * 2**shift, offset * 2**bits))
    result = emit_product(builder, value.tensor, make_constant(multipliers, "gain"), shift)
    quantization = Quantization(qtype.scale / 2**bits, 0)
    return qtype.requantize_tensor(
        builder, builder.emit_op(Add(), result, make_constant(terms, "offset"), quantization=quantization)
    )
