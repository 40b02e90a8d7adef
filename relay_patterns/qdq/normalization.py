"""Matches layer, instance, group, RMS and L2 normalization, and computes that of an 8-bit tensor in integers.

The patterns match the float operators of a normalization, so they also cover exporters that decompose it. Sums are
exact, and every other step has at least 20 significant bits, whatever the variance of a row.
"""

import math
from typing import NamedTuple

import numpy as np

from relay_patterns.ir.tensor import BYTE_TYPES, Quantization, Tensor
from relay_patterns.ops.cpu.float_windows import FloatSum
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.elementwise.arithmetic import Add, Multiply, Subtract
from relay_patterns.ops.layout import Reshape, Tile
from relay_patterns.ops.reductions.reduction import Sum
from relay_patterns.qdq.int32_arithmetic import (
    MANTISSA_BITS,
    NORMALIZING_ROOTS,
    ROOT_BITS,
    emit_inverse_root,
    emit_leading_zeros,
    emit_lookup,
    emit_product,
    emit_scaled,
    emit_sum,
    make_int32,
)
from relay_patterns.qdq.quantized_type import ROUNDING, TOLERANCE, QuantizedType, match_clip_limits
from relay_patterns.qdq.state import QdqState
from tir_passes.ir.layers import Scale

NORMALIZATION_ERROR = 1  # In LSB of the int16 result.
_MAX_EPSILON_RATIO = 2**20  # Of epsilon to the largest variance. The result is below 0.001 * sqrt(count) beyond it.
_MAX_INT16_COUNT = 1 << MANTISSA_BITS - 16  # An int16 deviation times this many elements fits int32.
_FRACTION_BITS = 22  # Of a deviation from the mean, which is below 256 input steps.
_FACTOR_BITS = 14  # The fraction bits of the factor that normalizes a row.
_ROOT_ERROR = 1 / 8  # Of the root of a sum of squares, in input steps. Only constant rows come near it.


class _Deviations(NamedTuple):
    """The quantized `source` minus its mean over `axes`. If `axes` is None, minus its zero point."""

    source: Tensor
    axes: tuple[int, ...] | None

    @property
    def qtype(self) -> QuantizedType:
        return QuantizedType.from_tensor(self.source)


class Variance(NamedTuple):
    """The sum of the squares of `deviations` over `axes`, divided by `divisor`."""

    deviations: _Deviations
    axes: tuple[int, ...]
    divisor: float

    @property
    def sum_scale(self) -> float:
        """The variance for a sum of one squared input step."""
        return self.deviations.qtype.scale**2 / self.divisor

    @property
    def element_count(self) -> int:
        return math.prod(self.deviations.source.shape[axis] for axis in self.axes)

    @property
    def max_sum(self) -> int:
        """A bound of the sum of squares, in squared input steps."""
        qtype = self.deviations.qtype
        half_range = (qtype.clamp[1] - qtype.clamp[0] + 1) // 2
        return self.element_count * (half_range if self.deviations.axes else qtype.max_magnitude) ** 2

    @property
    def has_int32_sum(self) -> bool:
        """Whether the operand has 8 bits, and the exact sum of its squares fits int32."""
        return self.deviations.source.dtype in BYTE_TYPES and self.max_sum < 1 << MANTISSA_BITS - 1


class Normalization(NamedTuple):
    variance: Variance
    epsilon: float

    @property
    def max_magnitude(self) -> float:
        return math.sqrt(self.variance.divisor)

    @property
    def sum_offset(self) -> float:
        """`epsilon` in the unit of the sum of squares."""
        return self.epsilon / self.variance.sum_scale

    @property
    def has_int32_sum(self) -> bool:
        return self.variance.has_int32_sum and self.sum_offset < 1 << MANTISSA_BITS - 1


def _match_formula(builder: QdqState, x: Tensor, name: str) -> tuple[Tensor, ...] | None:
    node = builder.producers.get(x)
    return node.inputs if node and node.op is FORMULAS[name] else None


def _get_scalar(x: Tensor) -> float:
    """Return the value of a one-element constant, or NaN."""
    return float(x.data.item()) if x.data is not None and x.size == 1 else math.nan


def _match_scaled_sum(builder: QdqState, x: Tensor) -> tuple[Tensor, FloatSum, float] | None:
    """Return the operand, the operator and the divisor if `x` is a sum, or a sum divided by a positive constant."""
    operands = _match_formula(builder, x, "div")
    total, divisor = (operands[0], _get_scalar(operands[1])) if operands else (x, 1.0)
    node = builder.producers.get(total)
    if node and isinstance(node.op, FloatSum) and node.op.axes and x.shape == total.shape and 0 < divisor < math.inf:
        return node.inputs[0], node.op, divisor
    return None


def _match_deviations(builder: QdqState, x: Tensor) -> _Deviations | None:
    axes = None
    if (operands := _match_formula(builder, x, "float_sub")) and (mean := _match_scaled_sum(builder, operands[1])):
        x, op, divisor = mean
        if not (op.keep_dims and divisor * operands[1].size == x.size and _is_same_tensor(builder, operands[0], x)):
            return None
        axes = op.axes
    source = builder.quantized_sources.get(x)
    return _Deviations(source, axes) if source else None


def _is_same_tensor(builder: QdqState, a: Tensor, b: Tensor) -> bool:
    """Exporters may dequantize a tensor once for each consumer."""
    return builder.quantized_sources.get(a, a) is builder.quantized_sources.get(b, b)


def match_variance(builder: QdqState, x: Tensor) -> Variance | None:
    if not (scaled_sum := _match_scaled_sum(builder, x)):
        return None
    squares, op, divisor = scaled_sum
    factors = _match_formula(builder, squares, "float_square") or _match_formula(builder, squares, "float_mul")
    if not factors or not _is_same_tensor(builder, factors[0], factors[-1]):
        return None
    deviations = _match_deviations(builder, factors[0])
    if not deviations or deviations.axes not in (None, op.axes):
        return None
    variance = Variance(deviations, op.axes, divisor)
    return variance if variance.has_int32_sum or variance.element_count <= _MAX_INT16_COUNT else None


def _match_floor(builder: QdqState, x: Tensor) -> tuple[Tensor, float]:
    """Return (a, floor) such that the non-negative `x` is `max(a, floor)`."""
    node = builder.producers.get(x)
    if node and (limits := match_clip_limits(node)) and limits[1] >= np.finfo(np.float32).max:
        return node.inputs[0], max(limits[0], 0)
    return x, 0


def _match_radicand(builder: QdqState, x: Tensor, root_floor: float = 0) -> Normalization | None:
    """Match `max(variance + epsilon, floor)`, in which both constants are optional.

    `floor`, and `root_floor` on the root, must be so small that they change only constant rows, by `_ROOT_ERROR`.
    """
    (x, floor), epsilon = _match_floor(builder, x), 0.0
    if terms := _match_formula(builder, x, "float_add"):
        x, constant = terms if terms[0].data is None else terms[::-1]
        epsilon = _get_scalar(constant)
    variance = match_variance(builder, x)
    if not variance or not max(floor, root_floor**2) <= _ROOT_ERROR**2 * variance.sum_scale:
        return None
    normalization = Normalization(variance, epsilon)
    return normalization if 0 <= normalization.sum_offset <= _MAX_EPSILON_RATIO * variance.max_sum else None


def _match_root_quotient(builder: QdqState, x: Tensor) -> tuple[Tensor, Tensor, float] | None:
    """Return (a, b, floor) if `x` is `a / max(sqrt(b), floor)`. The divisor may be tiled to the shape of `a`."""
    if operands := _match_formula(builder, x, "div"):
        node = builder.producers.get(operands[1])
        root, floor = _match_floor(builder, node.inputs[0] if node and isinstance(node.op, Tile) else operands[1])
        radicand = _match_formula(builder, root, "float_sqrt")
        return (operands[0], radicand[0], floor) if radicand else None
    factors = _match_formula(builder, x, "float_mul")
    for a, factor in (factors, factors[::-1]) if factors else ():
        if radicand := _match_formula(builder, factor, "float_rsqrt"):
            return a, radicand[0], 0
        inverse = _match_formula(builder, factor, "div") and _match_root_quotient(builder, factor)
        if inverse and _get_scalar(inverse[0]) == 1:
            return a, *inverse[1:]
    return None


def match_normalization(builder: QdqState, x: Tensor) -> Normalization | None:
    """Match `deviations / sqrt(variance + epsilon)`, or a form in which a floor replaces `epsilon`."""
    if not (quotient := _match_root_quotient(builder, x)):
        return None
    dividend, radicand, root_floor = quotient
    if not root_floor and match_variance(builder, radicand):  # A constant row gives NaN.
        return None
    normalization = _match_radicand(builder, radicand, root_floor)
    if not normalization or normalization.variance.deviations != _match_deviations(builder, dividend):
        return None
    shape = tuple(1 if axis in normalization.variance.axes else size for axis, size in enumerate(dividend.shape))
    return normalization if (x.shape, radicand.shape) == (dividend.shape, shape) else None


def _emit_means(builder: QdqState, deviations: _Deviations) -> Tensor | None:
    """Emit the mean of the stored values, with `_FRACTION_BITS`, if `deviations` subtracts it."""
    if not deviations.axes:
        return None
    count = math.prod(deviations.source.shape[axis] for axis in deviations.axes)
    sums = builder.emit_op(Sum(axes=deviations.axes, keep_dims=True, widens=True), deviations.source)
    return emit_scaled(builder, sums, 2**_FRACTION_BITS / count)


def _emit_deviations(builder: QdqState, deviations: _Deviations, means: Tensor | None) -> Tensor:
    """Emit `deviations` in input steps, with `_FRACTION_BITS`."""
    zero_point = 0 if means else deviations.qtype.zero_point
    values = emit_scaled(builder, deviations.source, 2**_FRACTION_BITS, zero_point=zero_point)
    return builder.emit_op(Subtract(), values, means) if means else values


def _emit_square_sums(builder: QdqState, variance: Variance, means: Tensor | None, bits: int) -> tuple[Tensor, Tensor]:
    """Emit the sum of squares around the rounded mean, and its excess over the true sum, with `bits` fraction bits."""
    source, zero_point, excess = variance.deviations.source, variance.deviations.qtype.zero_point, make_int32(0)
    if means:
        rounded_means = emit_scaled(builder, means, 2**-_FRACTION_BITS, source.dtype)
        source, zero_point = builder.emit_op(Subtract(dtype="int16"), source, rounded_means), 0
        offsets = builder.emit_op(Subtract(), means, emit_scaled(builder, rounded_means, 2**_FRACTION_BITS))
        squared_offsets = emit_product(builder, offsets, offsets, 2 * _FRACTION_BITS - 32)
        excess = emit_scaled(builder, squared_offsets, variance.element_count * 2 ** (bits - 32))
    squares = builder.emit_op(Multiply(dtype="int32", a_zero=zero_point, b_zero=zero_point), source, source)
    return emit_sum(builder, squares, variance.axes), excess


def _emit_mantissas(builder: QdqState, normalization: Normalization, means: Tensor | None) -> tuple[Tensor, Tensor]:
    """Emit the sum of squares plus `sum_offset`, times the square of a `NORMALIZING_ROOTS` entry, and its index."""
    variance, offset = normalization.variance, normalization.sum_offset
    bits = MANTISSA_BITS - math.ceil(max(offset, variance.element_count / 4)).bit_length()
    sums, excess = _emit_square_sums(builder, variance, means, bits)
    corrections = builder.emit_op(Subtract(), make_int32(offset * 2**bits), excess)

    # An even power of two brings each corrected sum between 2^26 and 2^30.
    upper_bounds = builder.emit_op(Add(), sums, make_int32(max(math.ceil(offset), 1)))
    leading_zeros = emit_leading_zeros(builder, upper_bounds)
    powers = emit_lookup(builder, leading_zeros, NORMALIZING_ROOTS**2)
    terms = emit_product(builder, sums, powers), emit_product(builder, corrections, powers, bits)
    return builder.emit_op(Add(), *terms), leading_zeros


def emit_normalization(builder: QdqState, normalization: Normalization) -> Tensor:
    """Emit the normalized values as int16, within `NORMALIZATION_ERROR`. This requires `has_int32_sum`."""
    deviations = normalization.variance.deviations
    means = _emit_means(builder, deviations)
    mantissas, leading_zeros = _emit_mantissas(builder, normalization, means)
    inverse_roots = emit_inverse_root(builder, mantissas)
    factors = emit_product(
        builder, inverse_roots, emit_lookup(builder, leading_zeros, NORMALIZING_ROOTS), ROOT_BITS - _FACTOR_BITS
    )
    result = Multiply(scale=Scale(1, _FRACTION_BITS + _FACTOR_BITS), rounding=ROUNDING, dtype="int16")
    quantization = Quantization(normalization.max_magnitude / 2**15, 0)
    return builder.emit_op(result, _emit_deviations(builder, deviations, means), factors, quantization=quantization)


def fuse_standard_deviation(builder: QdqState, x: Tensor, qtype: QuantizedType) -> Tensor | None:
    """Return `x` in `qtype` if it is a standard deviation or an L2 norm of 8-bit values, else None."""
    radicand = _match_formula(builder, x, "float_sqrt")
    normalization = _match_radicand(builder, radicand[0]) if radicand else None
    if not normalization or not normalization.has_int32_sum:
        return None
    step = math.sqrt(normalization.variance.sum_scale)
    if 2 * _ROOT_ERROR * step > TOLERANCE * qtype.scale:  # The floor adds the second `_ROOT_ERROR`.
        return None
    means = _emit_means(builder, normalization.variance.deviations)
    mantissas, leading_zeros = _emit_mantissas(builder, normalization, means)
    roots = emit_product(builder, mantissas, emit_inverse_root(builder, mantissas), ROOT_BITS)
    factors = emit_lookup(builder, leading_zeros, 2**_FACTOR_BITS // NORMALIZING_ROOTS)
    result = emit_product(builder, roots, factors, _FACTOR_BITS)
    quantization = Quantization(step / 2 ** (MANTISSA_BITS // 2), 0)
    return qtype.requantize_tensor(builder, builder.emit_op(Reshape(x.shape), result, quantization=quantization))


def fuse_variance(builder: QdqState, x: Tensor, qtype: QuantizedType) -> Tensor | None:
    """Return `x` in `qtype` if it is a variance or a mean square of 8-bit values, else None."""
    if not (variance := match_variance(builder, x)) or not variance.has_int32_sum:
        return None
    bits = MANTISSA_BITS - variance.max_sum.bit_length()
    quantization = Quantization(variance.sum_scale / 2**bits, 0)
    if quantization.scale > TOLERANCE * qtype.scale:
        return None
    sums, excess = _emit_square_sums(builder, variance, _emit_means(builder, variance.deviations), bits)
    result = builder.emit_op(Subtract(), emit_scaled(builder, sums, 2**bits), excess)
    return qtype.requantize_tensor(builder, builder.emit_op(Reshape(x.shape), result, quantization=quantization))


def fuse_scaled_deviations(builder: QdqState, x: Tensor, qtype: QuantizedType) -> Tensor | None:
    """Return `x` in `qtype` if it multiplies or divides deviations by a function of an 8-bit tensor, else None.

    This is the last step of a normalization whose variance is quantized, and also any quotient of two 8-bit tensors.
    """
    quotient, product = _match_formula(builder, x, "div"), _match_formula(builder, x, "float_mul")
    for a, b in [quotient] if quotient else [product, product[::-1]] if product else []:
        if not (deviations := _match_deviations(builder, a)) or not (function := builder.functions.get(b)):
            continue
        if function.values.dtype != np.float32 or deviations.source.dtype not in BYTE_TYPES:
            continue
        with np.errstate(divide="ignore"):
            gains = function.values.astype(np.float64) ** (-1 if quotient else 1) * deviations.qtype.scale / qtype.scale
        # With a larger gain, the smallest non-zero deviation saturates the result.
        max_gain = 2 * qtype.max_magnitude * math.prod(deviations.source.shape[axis] for axis in deviations.axes or ())
        gains = np.nan_to_num(gains.clip(-max_gain, max_gain))
        bits = min(MANTISSA_BITS - math.ceil(np.abs(gains).max()).bit_length(), 30)
        if 2.0**-bits * 255 / 2 + np.abs(gains).max() * 2 ** (1 - _FRACTION_BITS) > TOLERANCE:
            return None
        values = _emit_deviations(builder, deviations, _emit_means(builder, deviations))
        multiply = Multiply(qtype.zero_point, Scale(1, _FRACTION_BITS + bits), ROUNDING, qtype.clamp, qtype.dtype)
        factors = emit_lookup(builder, function.source, np.rint(gains * 2**bits))
        return builder.emit_op(multiply, values, factors, quantization=qtype.quantization)
    return None
