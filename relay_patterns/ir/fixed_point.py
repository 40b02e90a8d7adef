"""Real factors as integer multipliers and shifts, and their arithmetic in NumPy and TE."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from relay_patterns.ir.tensor import Quantization
from tir_passes.hardware.accelerator import Rounding
from tir_passes.ir.layers import Scale
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal

_MAX_SHIFT = 63
_ACTIVATION_RANGES = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
    "RELU_0_TO_1": (0, 1),
}


def get_dtype_range(dtype: str) -> tuple[int, int]:
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


def enumerate_dtype_values(dtype: str) -> Array:
    low, high = get_dtype_range(dtype)
    return np.arange(low, high + 1).astype(dtype)


def round_half_away(value: Any) -> Any:
    """Round ties away from zero, like `round` in C."""
    return np.copysign(np.floor(np.abs(np.asarray(value, np.float64)) + 0.5), value)


def get_activation_range(name: str, quantization: Quantization | None, dtype: str) -> tuple[int, int]:
    """Return the integer clamp of a TFLite fused activation, such as "RELU6" or "NONE"."""
    if name not in _ACTIVATION_RANGES:
        raise Refusal(f"The fused activation {name} has no quantized form. Export it as a separate operator.")
    quantization = quantization or Quantization(1.0, 0)
    with np.errstate(over="ignore"):
        bounds = round_half_away(np.array(_ACTIVATION_RANGES[name], np.float32) / np.float32(quantization.scale))
    low, high = np.clip(bounds + quantization.zero_point, *get_dtype_range(dtype))
    return int(low), int(high)


def quantize_scale(factor: float, bits: int = 31) -> Scale:
    """Return `factor` as a `bits`-bit multiplier and a shift, rounded as in TFLite. Underflow gives 0."""
    if abs(factor) >= (1 << bits) - 1:  # Every nonzero result saturates.
        return Scale(int(math.copysign((1 << bits) - 1, factor)), 0)
    fraction, exponent = math.frexp(factor)
    multiplier = int(math.copysign(math.floor(abs(fraction) * (1 << bits) + 0.5), fraction))
    if multiplier == 1 << bits:
        multiplier, exponent = multiplier // 2, exponent + 1
    return Scale(multiplier, bits - exponent) if multiplier and exponent >= -31 else Scale(0, bits)


def reduce_multiplier(scale: Scale) -> Scale:
    """Round the 31-bit multiplier of `scale` to 15 bits, as TFLite does for 16-bit and 64-bit values."""
    return Scale(min((scale.multiplier + (1 << 15)) >> 16, 0x7FFF), scale.shift - 16)


def get_factor_bounds(
    inputs: Array, results: Array, has_lower_bound: Array, has_upper_bound: Array
) -> tuple[Array, Array]:
    """Return the minimum and maximum factor with which each of `inputs` rounds to its result.

    A result at the limit of a clamp is bounded on one side only.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        first = np.where(has_lower_bound, results - 0.5, -np.inf) / inputs
        second = np.where(has_upper_bound, results + 0.5, np.inf) / inputs
    return np.minimum(first, second), np.maximum(first, second)


def apply_scale(value: Any, multiplier: Any, shift: Any, rounding: Rounding) -> Any:
    """Scale int64 NumPy arrays as the NPU's output stage does. Products must fit 63 bits."""
    value, shift = np.asarray(value, np.int64), np.asarray(shift, np.int64)
    half = (np.int64(1) << shift) >> 1  # At `_MAX_SHIFT` it wraps to -2^62, so that the sum cannot overflow.
    if rounding == Rounding.DOUBLE:
        half = half + np.where(shift > 31, np.where(value < 0, -(1 << 30), 1 << 30), 0)
    result = (value * multiplier + half) >> shift
    is_wrapped = shift == _MAX_SHIFT
    return result + is_wrapped if is_wrapped.any() else result


def to_int_expr(value: Any, dtype: str = "int64") -> Any:
    """Convert a Python integer or an expression to an expression of `dtype`."""
    return tirx.const(int(value), dtype) if isinstance(value, int | np.integer) else value.astype(dtype)


def bind_let(value: Any, body: Callable[[Any], Any]) -> Any:
    """Return `body(value)` inside a `Let`, so that `value` is evaluated once."""
    variable = tirx.Var("v", value.ty.dtype)
    return tirx.Let(variable, value, body(variable))


def build_bit_length(value: Any, max_bits: int) -> Any:
    return bind_let(
        value, lambda v: sum((to_int_expr(v >= to_int_expr(1 << bit)) for bit in range(max_bits)), to_int_expr(0))
    )


def shift_right_expr(value: Any, bits: int) -> Any:
    """Divide by 2^`bits`, rounding ties away from zero."""
    return (value + (1 << bits - 1) - (value < 0).astype(value.ty.dtype)) >> bits


def rescale_expr(value: Any, multiplier: Any, shift: Any, rounding: Rounding) -> Any:
    """Return `apply_scale` as an int64 expression. `multiplier` and `shift` may be expressions."""
    multiplier, bits = to_int_expr(multiplier), to_int_expr(shift)
    is_static = isinstance(shift, int | np.integer)
    # A product of two int32 minima overflows if it gets the rounding offset 2^62, so that offset is subtracted.
    carry = int(is_static and shift == _MAX_SHIFT)
    if is_static:
        half = to_int_expr((1 << int(shift) >> 1) - (carry << _MAX_SHIFT))
    else:
        half = (tirx.const(1, "uint64") << bits.astype("uint64") >> 1).astype("int64")
    if rounding != Rounding.DOUBLE or (is_static and shift <= 31):
        return ((to_int_expr(value) * multiplier + half) >> bits) + carry
    nudge = tirx.Select(bits > 31, to_int_expr(1 << 30), to_int_expr(0))
    return (
        bind_let(
            to_int_expr(value), lambda v: (v * multiplier + tirx.Select(v < 0, half - nudge, half + nudge)) >> bits
        )
        + carry
    )


def multiply_q31_expr(a: Any, b: Any) -> Any:
    """Return the rounded product of two expressions with 31 fraction bits."""
    return rescale_expr(a, b, 31, Rounding.NATURAL)


def clamp_expr(value: Any, limits: tuple[int, int], dtype: str) -> Any:
    """Clamp `value` to `limits`, then cast it to `dtype`."""
    (low, high), source_dtype = limits, str(value.ty.dtype)
    if low > get_dtype_range(source_dtype)[0]:
        value = tirx.max(value, to_int_expr(low, source_dtype))
    if high < get_dtype_range(source_dtype)[1]:
        value = tirx.min(value, to_int_expr(high, source_dtype))
    return value.astype(dtype)
