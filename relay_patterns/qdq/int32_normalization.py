"""Computes a normalization to 20 bits, for int16 operands or results.

The deviations are exact integers. Their squares need up to 74 bits, so each row is first scaled by a power of two that
brings its sum of squares near 2^30. That power comes from a coarser sum of squares.
"""

import math

from relay_patterns.ir.tensor import Quantization, Tensor
from relay_patterns.ops.elementwise.arithmetic import Add, Subtract
from relay_patterns.ops.layout import Reshape
from relay_patterns.ops.reductions.reduction import Sum
from relay_patterns.qdq.int32_arithmetic import (
    MANTISSA_BITS,
    NORMALIZING_ROOTS,
    ROOT_BITS,
    FixedPointValue,
    emit_inverse_root,
    emit_leading_zeros,
    emit_lookup,
    emit_product,
    emit_scaled,
    emit_sum,
    make_int32,
)
from relay_patterns.qdq.normalization import Normalization, Variance, match_variance
from relay_patterns.qdq.quantized_type import TOLERANCE, QuantizedType
from relay_patterns.qdq.state import QdqState

_NORM_BITS = 29  # Scaled deviations have a Euclidean norm of at most 2^29.
_SQUARE_SHIFT = 2 * _NORM_BITS - MANTISSA_BITS
_GUARD_BITS = 8  # The extra fraction bits of the rounding errors that `_emit_square_sums` adds up.
_MAX_ROUNDED_SQUARES = 128  # The rounding errors of this many squares stay below 2^-21 of the normalized sum.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 2.0**-20, 2  # The latter is in units of the int32 result.


class _IntegerDeviations:
    """The deviations of a variance in `steps` for each input step, and the right `shift` that bounds their norm."""

    def __init__(self, variance: Variance, sum_offset: float = 0) -> None:
        self.variance, count = variance, variance.element_count
        self.multiple = count if variance.deviations.axes else 1  # This clears the denominator of the mean.
        max_norm = self.multiple * math.sqrt(variance.max_sum + sum_offset)
        exponent = math.frexp(max_norm)[1] - _NORM_BITS
        self.steps, self.shift = self.multiple << max(-exponent, 0), max(exponent, 0)

    def emit_values(self, builder: QdqState) -> Tensor:
        source, axes = self.variance.deviations
        if not axes:
            return emit_scaled(builder, source, self.steps, zero_point=self.variance.deviations.qtype.zero_point)
        sums = builder.emit_op(Sum(axes=axes, keep_dims=True, widens=True), source)
        means = emit_scaled(builder, sums, self.steps // self.multiple)
        return builder.emit_op(Subtract(), emit_scaled(builder, source, self.steps), means)


def _emit_square_sums(builder: QdqState, x: Tensor, axes: tuple[int, ...], is_precise: bool) -> Tensor:
    """Emit `sum(x * x) >> _SQUARE_SHIFT`. Each square has an error of 0.5, which `is_precise` cuts by `_GUARD_BITS`."""
    if not is_precise:
        return emit_sum(builder, emit_product(builder, x, x, _SQUARE_SHIFT), axes)
    high = emit_scaled(builder, x, 2 ** -(_SQUARE_SHIFT // 2))
    rounded = emit_scaled(builder, high, 2 ** (_SQUARE_SHIFT // 2))
    total, difference = (builder.emit_op(op, x, rounded) for op in (Add(), Subtract()))
    remainders = emit_sum(builder, emit_product(builder, total, difference, _SQUARE_SHIFT - _GUARD_BITS), axes)
    sums = emit_sum(builder, emit_product(builder, high, high), axes)
    return builder.emit_op(Add(), sums, emit_scaled(builder, remainders, 2**-_GUARD_BITS))


def emit_int32_normalization(builder: QdqState, normalization: Normalization) -> FixedPointValue:
    variance = normalization.variance
    count, deviations = variance.element_count, _IntegerDeviations(variance, normalization.sum_offset)
    values, powers = deviations.emit_values(builder), make_int32(1)

    def emit_offset(sum_offset: float) -> Tensor:
        """Emit `sum_offset` in the unit of the sums of squares, which differs for each row."""
        root = math.sqrt(sum_offset) * deviations.steps
        bits = min(MANTISSA_BITS - math.frexp(root)[1], MANTISSA_BITS - deviations.shift)
        scaled_root = emit_product(builder, make_int32(root * 2**bits), powers, bits + deviations.shift)
        return emit_product(builder, scaled_root, scaled_root, _SQUARE_SHIFT)

    # A row that is not constant has a sum of at least 1/2. For constant rows, that floor keeps `powers` within int32.
    floor, margin = max(normalization.sum_offset, 0.5), count + 2
    min_sum = floor * deviations.steps**2 / 2 ** (2 * deviations.shift + _SQUARE_SHIFT)
    squares = emit_product(builder, values, values, 2 * deviations.shift + _SQUARE_SHIFT)
    sums = emit_sum(builder, squares, variance.axes)
    while True:
        offsets = builder.emit_op(Add(), emit_offset(floor), make_int32(margin // 2))
        roots = emit_lookup(
            builder, emit_leading_zeros(builder, builder.emit_op(Add(), sums, offsets)), NORMALIZING_ROOTS
        )
        powers = roots if powers.data is not None else emit_product(builder, powers, roots)
        scaled = emit_product(builder, values, powers, deviations.shift)
        is_normalized = min_sum >= margin  # Then every scaled sum exceeds 2^27.
        sums = _emit_square_sums(builder, scaled, variance.axes, is_normalized and count > _MAX_ROUNDED_SQUARES)
        if is_normalized:
            break
        min_sum = 2 ** (MANTISSA_BITS - 2) * min_sum / (min_sum + margin)

    inverse_roots = emit_inverse_root(builder, builder.emit_op(Add(), sums, emit_offset(normalization.sum_offset)))
    result, scale = emit_product(builder, scaled, inverse_roots, ROOT_BITS), normalization.max_magnitude / 2**_NORM_BITS
    return FixedPointValue(result, scale, normalization.max_magnitude, _ABSOLUTE_ERROR * scale, _RELATIVE_ERROR)


def fuse_int32_variance(builder: QdqState, x: Tensor, qtype: QuantizedType) -> Tensor | None:
    """Return `x` in `qtype` if it is a variance or a mean square, else None."""
    if not (variance := match_variance(builder, x)):
        return None
    count, deviations = variance.element_count, _IntegerDeviations(variance)
    scale = variance.sum_scale * (2**deviations.shift / deviations.steps) ** 2 * 2**_SQUARE_SHIFT
    # The second term is the effect of rounding the shifted deviations.
    max_error = 1 + count / 2 ** (_GUARD_BITS + 1) + (2 * math.sqrt(count) if deviations.shift else 0)
    if max_error * scale > TOLERANCE * qtype.scale:
        return None
    scaled = emit_scaled(builder, deviations.emit_values(builder), 2**-deviations.shift)
    sums = _emit_square_sums(builder, scaled, variance.axes, is_precise=True)
    return qtype.requantize_tensor(
        builder, builder.emit_op(Reshape(x.shape), sums, quantization=Quantization(scale, 0))
    )
