"""The fixed-point functions that define TFLite's 8-bit kernels, on int64 NumPy arrays of 32-bit values.

A value in Qn has n integer bits, so 1.0 is 2^(31 - n). These functions generate lookup tables at compile time; they
never run on the device.
"""

import math
from typing import Any

import numpy as np

from relay_patterns.ir.fixed_point import apply_scale, get_dtype_range
from tir_passes.hardware.accelerator import Rounding

Q0_ONE = (1 << 31) - 1  # Q0 cannot represent 1.0, so this is its maximum.
SUM_INTEGER_BITS = 12  # Softmax accumulates its exponentials in Q12.
NEWTON_ITERATIONS, RSQRT_ITERATIONS = 3, 5
NEWTON_OFFSET, NEWTON_SLOPE = round(48 / 17 * 2**29), round(-32 / 17 * 2**29)  # Minimax line for 1/x on [0.5, 1].


def multiply_q31(a: Any, b: Any) -> Any:
    """Multiply a Qm value by a Qn value, and return the product in Q(m + n)."""
    return apply_scale(a, b, 31, Rounding.NATURAL)


def divide_by_power_of_two(x: Any, bits: Any) -> Any:
    """Divide `x` by 2^`bits`, rounding ties away from zero."""
    return np.sign(x) * apply_scale(np.abs(x), 1, bits, Rounding.NATURAL)


def saturate_to_dtype(x: Any, dtype: str = "int32") -> Any:
    return np.clip(x, *get_dtype_range(dtype))


def compute_exp_of_negative(x: Any, integer_bits: int) -> Any:
    """Return exp(x) in Q0 for x <= 0 in Q`integer_bits`.

    A Taylor series around -1/8 covers x modulo 1/4, and each higher bit contributes a constant factor.
    """
    quarter = 1 << (29 - integer_bits)
    remainder = x % quarter - quarter
    t = (remainder << integer_bits) + (1 << 28)
    square = multiply_q31(t, t)
    higher_terms = (
        multiply_q31(divide_by_power_of_two(multiply_q31(square, square), 2) + multiply_q31(square, t), to_q0(1 / 3))
        + square
    )
    result = to_q0(math.exp(-1 / 8)) + multiply_q31(
        to_q0(math.exp(-1 / 8)), t + divide_by_power_of_two(higher_terms, 1)
    )
    for bit in range(integer_bits + 2):
        result = np.where(
            (remainder - x) & (quarter << bit), multiply_q31(result, to_q0(math.exp(-(2**bit) / 4))), result
        )
    return np.where(x == 0, Q0_ONE, result)


def compute_reciprocal(x: Any) -> Any:
    """Return 1/x in Q2 for a Q0 value in [0.5, 1]."""
    estimate = NEWTON_OFFSET + multiply_q31(x, NEWTON_SLOPE)
    for _ in range(NEWTON_ITERATIONS):
        estimate = estimate + 4 * multiply_q31(estimate, (1 << 29) - multiply_q31(x, estimate))
    return estimate


def compute_softmax_output(exponential: Any, total: Any, bits: int) -> Any:
    """Return the Q0 `exponential` divided by the Q12 `total`, in units of 2^-`bits`."""
    length = get_bit_length(total)
    inverse = saturate_to_dtype(2 * compute_reciprocal(total << (31 - length)))
    return divide_by_power_of_two(multiply_q31(exponential, inverse), length + SUM_INTEGER_BITS - 1 - bits)


def compute_logistic(x: Any) -> Any:
    """Return logistic(x) in Q0 for `x` in Q4."""
    positive_result = saturate_to_dtype(
        2 * compute_reciprocal((compute_exp_of_negative(-np.abs(x), 4) + Q0_ONE + 1) >> 1)
    )
    return np.select([x > 0, x < 0], [positive_result, Q0_ONE - positive_result], 1 << 30)


def compute_tanh(x: Any) -> Any:
    """Return tanh(x) in Q0 for `x` in Q4. Reinterpreting Q4 as Q5 doubles the exponent."""
    return np.sign(x) * saturate_to_dtype(
        4 * (compute_reciprocal((compute_exp_of_negative(-np.abs(x), 5) + Q0_ONE + 1) >> 1) - (1 << 29))
    )


def compute_rsqrt(x: Any) -> Any:
    """Return 1/sqrt(x) with 20 fraction bits for positive 16-bit `x`, by five Newton iterations in Q3."""
    bit_pairs = (29 - get_bit_length(x)) // 2
    half = divide_by_power_of_two(x << 2 * bit_pairs >> 1, 1)
    root = np.full_like(x, 1 << 28)
    for _ in range(RSQRT_ITERATIONS):
        cube = saturate_to_dtype(multiply_q31(multiply_q31(root, root), root) << 6)
        root = saturate_to_dtype((multiply_q31(3 << 27, root) - multiply_q31(half, cube)) << 3)
    right_shift = 11 - bit_pairs
    root = multiply_q31(root, to_q0(math.sqrt(0.5))) << np.maximum(-right_shift, 0)
    return np.where(x == 1, 1 << 20, apply_scale(1, root, 11 + np.maximum(right_shift, 0), Rounding.NATURAL))


def get_bit_length(x: Any) -> Any:
    return np.frexp(x)[1].astype(np.int64)


def to_q0(value: float) -> int:
    return round(value * 2**31)
