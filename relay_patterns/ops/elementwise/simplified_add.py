"""Searches for 16-bit operand multipliers that make an 8-bit ADD or SUB bit-exact with TFLite.

TFLite rounds three times. With these multipliers the NPU takes two thirds of the time. A candidate is accepted only if
it matches on all 65536 input pairs.
"""

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from relay_patterns.ir.fixed_point import apply_scale, get_factor_bounds, quantize_scale
from tir_passes.hardware.accelerator import MAX_OPERAND_SCALE, Rounding
from tir_passes.ir.layers import OperandScales, Scale
from tir_passes.ir.views import Array

_MAX_ATTEMPTS = 8
_NEAR_TIE_ERROR = 0.49  # Only pairs with a larger rounding error constrain the output multiplier.


class SimplifiedScaling(NamedTuple):
    operand_scales: OperandScales
    scale: Scale
    rounding: Rounding


def find_simplified_scaling(
    operands: tuple[Array, Array], gains: tuple[Fraction, Fraction], expected: Array, limits: tuple[int, int]
) -> SimplifiedScaling | None:
    """Return a scaling whose sum of `operands[0][i]` and `operands[1][j]`, clamped to `limits`, is `expected[i, j]`.

    `gains` are the real factors of the operands. No value includes a zero point.
    """
    if not all(gains):
        return None
    (a, b), (a_gain, b_gain), (low, high) = operands, map(float, gains), limits
    error = np.abs(np.clip(a[:, None] * a_gain + b * b_gain, low, high) - expected)
    rows, columns = np.nonzero(error > _NEAR_TIE_ERROR)
    near_ties = expected[rows, columns]
    for a_multiplier, b_multiplier in _approximate_ratio(gains[0] / gains[1]):
        sums = a[rows] * a_multiplier + b[columns] * b_multiplier
        ideal_scale = (a_gain + b_gain) / (a_multiplier + b_multiplier)
        lower_bounds, upper_bounds = get_factor_bounds(sums, near_ties, near_ties > low, near_ties < high)
        min_scale = lower_bounds.max(initial=ideal_scale * (1 - 1e-5))
        max_scale = upper_bounds.min(initial=ideal_scale * (1 + 1e-5))
        if min_scale > max_scale * (1 + 1e-9):
            continue
        scale = quantize_scale((min_scale + max_scale) / 2)
        sums = a[:, None] * a_multiplier + b * b_multiplier
        for rounding in (Rounding.NATURAL, Rounding.DOUBLE):
            if np.array_equal(apply_scale(sums, *scale, rounding).clip(low, high), expected):
                return SimplifiedScaling(OperandScales(Scale(a_multiplier), b_multiplier), scale, rounding)
    return None


def _approximate_ratio(ratio: Fraction) -> Iterator[tuple[int, int]]:
    """The fractions with terms up to `MAX_OPERAND_SCALE` that are nearest to `ratio`, nearest first."""
    proper_ratio = min(ratio, 1 / ratio)
    best = proper_ratio.limit_denominator(MAX_OPERAND_SCALE)
    if best:
        pair = best.numerator, best.denominator
        yield pair if ratio <= 1 else pair[::-1]
    denominators = np.arange(MAX_OPERAND_SCALE // 2, MAX_OPERAND_SCALE + 1)
    numerators = np.rint(denominators * float(proper_ratio))
    error = np.abs(numerators / denominators - float(proper_ratio))
    nearest = np.argpartition(error, _MAX_ATTEMPTS)[:_MAX_ATTEMPTS]
    for i in nearest[np.argsort(error[nearest], kind="stable")]:
        pair = int(numerators[i]), int(denominators[i])
        yield pair if ratio <= 1 else pair[::-1]
