"""Computes a softmax to 20 bits, for int16 operands or results, and for logits that a mask keeps unquantized."""

import math

import numpy as np

from relay_patterns.ir.tensor import BYTE_TYPES, Quantization, Tensor
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.elementwise.arithmetic import Add, Subtract
from relay_patterns.ops.reductions.reduction import ReduceMax
from relay_patterns.qdq.bounds import get_magnitude_bound
from relay_patterns.qdq.int16_operands import MAX_INT16_ERROR, make_int16_qtype
from relay_patterns.qdq.int32_arithmetic import (
    MANTISSA_BITS,
    NORMALIZING_ROOTS,
    ROOT_BITS,
    emit_bytes,
    emit_inverse_root,
    emit_leading_zeros,
    emit_lookup,
    emit_product,
    emit_scaled,
    emit_sum,
)
from relay_patterns.qdq.quantized_type import TOLERANCE, QuantizedType
from relay_patterns.qdq.state import QdqState

_RECIPROCAL_ERROR = 2.0**-20
_MAX_ROUNDING_ERROR = 0.25  # In steps of the result. Beyond it, the rounding errors of the terms are summed too.
_MASK_DISTANCE = 24  # A logit this far below the maximum of its row has a probability under 2^-34.
_LOGIT_TOLERANCE = TOLERANCE - 2 * _MAX_ROUNDING_ERROR


def emit_int32_softmax(builder: QdqState, x: Tensor, qtype: QuantizedType) -> Tensor | None:
    """Emit the softmax of quantized `x` in `qtype`, or return None if its rows are too long for that precision."""
    count, axes = x.shape[-1], (len(x.shape) - 1,)
    bits, max_result = (count - 1).bit_length(), min(1 / qtype.scale, qtype.max_magnitude)
    sum_error = 2.0 ** (bits - MANTISSA_BITS) * max_result  # The effect of an error of 1 in the sum, in result steps.
    if 2 * sum_error + _RECIPROCAL_ERROR * max_result + 2.0**-ROOT_BITS / qtype.scale > TOLERANCE - _MAX_ROUNDING_ERROR:
        return None
    terms = _emit_exponentials(builder, x, axes)
    rounded_terms = emit_scaled(builder, terms, 2**-bits)
    sums = emit_sum(builder, rounded_terms, axes)
    if count / 2 * sum_error > _MAX_ROUNDING_ERROR:
        remainders = builder.emit_op(Subtract(), terms, emit_scaled(builder, rounded_terms, 2**bits))
        sums = builder.emit_op(Add(), sums, emit_scaled(builder, emit_sum(builder, remainders, axes), 2**-bits))
    powers = emit_lookup(builder, emit_leading_zeros(builder, sums), NORMALIZING_ROOTS**2)
    roots = emit_inverse_root(builder, emit_product(builder, sums, powers))
    reciprocals = emit_product(builder, emit_product(builder, roots, roots, ROOT_BITS), powers, bits)
    result = emit_product(builder, terms, reciprocals, ROOT_BITS)
    return qtype.requantize_tensor(builder, builder.emit_annotation(result, Quantization(2.0**-MANTISSA_BITS, 0)))


def _emit_exponentials(builder: QdqState, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Emit `exp(x - max(x))` with `MANTISSA_BITS`, as one factor for each byte of the difference."""
    maxima, exponents = builder.emit_op(ReduceMax(axes=axes, keep_dims=True), x), np.arange(256, dtype=np.float64)
    exponents *= -QuantizedType.from_tensor(x).scale

    def emit_factor(digits: Tensor, weight: int) -> Tensor:
        return emit_lookup(builder, digits, np.rint(np.exp(exponents * weight) * 2**MANTISSA_BITS))

    if x.dtype in BYTE_TYPES:
        return emit_factor(builder.emit_op(Subtract(dtype="uint8"), maxima, x), 1)
    high, low = emit_bytes(builder, builder.emit_op(Subtract(zero=-32768), maxima, x))
    return emit_product(builder, emit_factor(high, 256), emit_factor(low, 1), MANTISSA_BITS)


def find_logit_qtype(builder: QdqState, logits: Tensor, qtype: QuantizedType) -> QuantizedType | None:
    """Return an int16 type for `logits` in which masked values saturate, or None if it is too coarse for `qtype`."""
    scale = (_get_row_maximum_bound(builder, logits) + _MASK_DISTANCE) / 32767
    # Errors of at most e in the logits change a probability by at most e / 2.
    return make_int16_qtype(scale) if MAX_INT16_ERROR * scale / 2 <= _LOGIT_TOLERANCE * qtype.scale else None


def _get_row_maximum_bound(builder: QdqState, logits: Tensor) -> float:
    """Return a bound of the magnitude of each row's maximum, except for rows that hold only a mask's fill value."""
    node = builder.producers.get(logits)
    if node and (node.op is FORMULAS["float_add"] or node.op is FORMULAS["select"]):
        scores, mask = sorted(node.inputs[-2:], key=lambda x: x.data is not None)
        if mask.data is not None and mask.size:
            bound = get_magnitude_bound(builder, scores)
            if node.op is FORMULAS["float_add"]:
                return bound + float(np.nan_to_num(np.abs(np.atleast_1d(mask.data).max(-1)).max(), nan=math.inf))
            if mask.data.min() == mask.data.max() <= bound:
                return bound
    return get_magnitude_bound(builder, logits)
