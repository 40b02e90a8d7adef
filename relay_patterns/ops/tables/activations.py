"""Activation functions as lookup tables, for all importers. Registering a function here is sufficient."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from relay_patterns.ir import fixed_functions as fixed
from relay_patterns.ir.fixed_point import (
    apply_scale,
    enumerate_dtype_values,
    get_dtype_range,
    quantize_scale,
    reduce_multiplier,
    round_half_away,
)
from relay_patterns.ir.graph import GraphBuilder, make_constant
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import BYTE_TYPES, Quantization, Tensor
from relay_patterns.ops.tables.rsqrt import MIN_RSQRT_FACTOR, Rsqrt
from relay_patterns.ops.tables.table import INT16_LUT_ENTRIES, FullTable, InterpolatedTable, Table
from tir_passes.hardware.accelerator import Rounding
from tir_passes.ir.layers import Scale
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal

RealFunction = Callable[..., Any]  # Takes float64 values and keyword options.
IntegerKernel = Callable[[Array, float, float], Array]  # Maps centered inputs and both scales to centered results.
ACTIVATIONS: dict[str, RealFunction] = {}
_INTEGER_KERNELS: dict[tuple[str, str], IntegerKernel] = {}
_float32 = np.float32  # Marks TFLite's intermediate float32 roundings, which affect int16 tables.


def register_activation(name: str) -> Callable[[RealFunction], RealFunction]:
    """Register a function under its TFLite name. Its keyword arguments are that operator's options."""
    return lambda function: ACTIVATIONS.setdefault(name, function)


def _register_kernel(name: str, *dtypes: str) -> Callable[[IntegerKernel], IntegerKernel]:
    """Register TFLite's arithmetic for `dtypes`, where it differs from rounding the real function."""

    def register_function(kernel: IntegerKernel) -> IntegerKernel:
        _INTEGER_KERNELS.update({(name, dtype): kernel for dtype in dtypes})
        return kernel

    return register_function


def apply_activation(
    graph: GraphBuilder, function: str, x: Tensor, result: Quantization, name: str, **options: Any
) -> Tensor:
    """Add the registered `function` of `x` to `graph`, bit-exact with TFLite."""
    if x.quantization is None or x.dtype not in (*BYTE_TYPES, "int16"):
        raise Refusal(f"{function} of {x.dtype} values has no table. Quantize its input to 8 or 16 bits.")

    def evaluate_function(values: Array) -> Any:
        return ACTIVATIONS[function](values, **options)

    def apply_table(operator: Operator, table: Array) -> Tensor:
        return graph.apply_op(operator, x, make_constant(table, "table"), name=name, quantization=result)

    inputs = enumerate_dtype_values(x.dtype).astype(np.int64) - x.quantization.zero_point
    with np.errstate(all="ignore"):
        if kernel := _INTEGER_KERNELS.get((function, x.dtype)):
            quantized = kernel(inputs, x.quantization.scale, result.scale)
        elif x.dtype == "int16":
            return apply_table(InterpolatedTable(), generate_int16_lut(evaluate_function, x.quantization, result))
        else:
            values = _sample_function(evaluate_function, _float32(x.quantization.scale) * inputs.astype(_float32))
            quantized = round_half_away(values * (1 / _float32(result.scale)))
    table = _saturate_entries(quantized + result.zero_point, x.dtype)
    if x.dtype in BYTE_TYPES:
        return apply_table(Table(), table)
    first, last = int(np.argmax(table[1:] != table[0])), len(table) - int(np.argmax(table[-2::-1] != table[-1]))
    start = get_dtype_range(x.dtype)[0] + first
    if function == "RSQRT":
        scale = _get_rsqrt_scale(x.quantization.scale, result.scale)
        if scale.multiplier / 2**scale.shift >= MIN_RSQRT_FACTOR:
            return apply_table(Rsqrt(start, x.quantization.zero_point, result.zero_point, scale), table[first:last])
    return apply_table(FullTable(start), table[first:last])


def generate_int16_lut(function: RealFunction, x: Quantization, result: Quantization) -> Array:
    """Generate TFLite's int16 LUT, in which each entry is offset by half of its segment's midpoint error."""
    int16_range = np.array(get_dtype_range("int16"))
    first, last = _float32(x.scale) * (int16_range - x.zero_point).astype(_float32)
    lowest, highest = _float32(result.scale) * (int16_range - result.zero_point).astype(_float32)
    step, gain = (last - first) / (INT16_LUT_ENTRIES - 1), 65536 / (highest - lowest)
    points = first + np.arange(INT16_LUT_ENTRIES, dtype=_float32) * step
    with np.errstate(all="ignore"):
        values, midpoints, end = (
            np.nan_to_num(_sample_function(function, inputs), nan=lowest, neginf=lowest, posinf=highest) * gain
            for inputs in (points, points[:-1] + step / 2, last)
        )
        samples = round_half_away(values[:-1]).astype(_float32)
        errors = round_half_away((values[1:] + samples) / 2) - round_half_away(midpoints)
        return _saturate_entries(
            np.append(samples - round_half_away(np.nan_to_num(errors) / 2), round_half_away(end)), "int16"
        )


def _sample_function(function: RealFunction, points: Any) -> Array:
    return np.asarray(function(np.asarray(points, np.float64)), _float32)


def _saturate_entries(entries: Array, dtype: str) -> Array:
    """Saturate `entries` to `dtype`. NaN, where the function is undefined, becomes the minimum."""
    return np.asarray(fixed.saturate_to_dtype(np.nan_to_num(entries, nan=-np.inf), dtype), dtype)


@register_activation("ELU")
def compute_elu(x: Array) -> Any:
    return np.where(x < 0, _float32(np.exp(x)) - 1, x)


@register_activation("EXP")
def compute_exp(x: Array) -> Any:
    return np.exp(x)


@register_activation("GELU")
def compute_gelu(x: Array, *, approximate: bool = False) -> Any:
    x = x.astype(_float32)
    if approximate:
        inner = _float32(math.sqrt(2 / math.pi)) * (x + _float32(0.044715) * x * x * x)
        return x / 2 * (1 + _sample_function(np.tanh, inner))
    return x / 2 * _sample_function(np.vectorize(math.erfc), x * _float32(-math.sqrt(0.5)))


@register_activation("HARD_SWISH")
def compute_hard_swish(x: Array) -> Any:
    return x * np.clip(x + 3, 0, 6) / 6


@register_activation("LOG")
def compute_log(x: Array) -> Any:
    return np.log(x)


@register_activation("LOGISTIC")
def compute_logistic(x: Array) -> Any:
    return 1 / (1 + _float32(np.exp(-x)))


@register_activation("RSQRT")
def compute_rsqrt(x: Array) -> Any:
    return 1 / _sample_function(np.sqrt, np.maximum(x, 0))


@register_activation("SQRT")
def compute_sqrt(x: Array) -> Any:
    return np.sqrt(x)


@register_activation("TANH")
def compute_tanh(x: Array) -> Any:
    return np.tanh(x)


def _apply_saturating(function: Callable[[Array], Array], x: Array, scale: float) -> Array:
    """Apply a Q4 to Q0 `function`, and saturate to -1 or 1 where its input might overflow."""
    multiplier, shift = quantize_scale(scale * 2**27)
    radius = (15 << 27 << shift) >> 31
    in_range_results = function(apply_scale(x.clip(-radius, radius), multiplier, shift, Rounding.DOUBLE))
    return np.select([x <= -radius, x >= radius], [-fixed.Q0_ONE, fixed.Q0_ONE], in_range_results)


@_register_kernel("LOGISTIC", "int8")
def _compute_integer_logistic(x: Array, scale: float, result_scale: float) -> Any:
    return fixed.divide_by_power_of_two(_apply_saturating(fixed.compute_logistic, x, scale), 23)


@_register_kernel("TANH", "int8")
def _compute_integer_tanh(x: Array, scale: float, result_scale: float) -> Any:
    return fixed.divide_by_power_of_two(_apply_saturating(fixed.compute_tanh, x, scale), 24)


@_register_kernel("HARD_SWISH", *BYTE_TYPES)
def _compute_integer_hard_swish(x: Array, scale: float, result_scale: float) -> Any:
    """Compute hard swish with 16-bit intermediates."""

    def quantize_int16_scale(target_scale: float) -> tuple[int, int]:
        multiplier, shift = reduce_multiplier(quantize_scale(scale / 128 / target_scale))
        return multiplier, 15 - shift

    multiplier, exponent = quantize_int16_scale(3 / 32768)
    gate = fixed.saturate_to_dtype(x << 7 << max(exponent - 1, 0), "int16")
    gate = apply_scale(gate, multiplier, 15, Rounding.NATURAL)
    gate = fixed.saturate_to_dtype(2 * gate, "int16") if exponent > 0 else fixed.divide_by_power_of_two(gate, -exponent)
    multiplier, exponent = quantize_int16_scale(result_scale)
    product = ((gate + (1 << 15)) >> 1) * apply_scale(x << 7, multiplier, 15, Rounding.NATURAL)
    return fixed.divide_by_power_of_two(
        np.sign(product) * (np.abs(product) >> 15) << max(exponent, 0), max(-exponent, 0)
    )


def _get_rsqrt_scale(scale: float, result_scale: float) -> Scale:
    multiplier, shift = quantize_scale(1 / (math.sqrt(scale) * result_scale))
    return Scale(multiplier, min(shift + 20, 62))


@_register_kernel("RSQRT", "int8", "int16")
def _compute_integer_rsqrt(x: Array, scale: float, result_scale: float) -> Any:
    roots = fixed.compute_rsqrt(np.maximum(x, 1))
    quantized = apply_scale(roots, *_get_rsqrt_scale(scale, result_scale), Rounding.DOUBLE)
    return np.where(x > 0, quantized, np.inf)


@_register_kernel("SQRT", "int8", "int16")
def _compute_integer_sqrt(x: Array, scale: float, result_scale: float) -> Any:
    """Compute the square root, rounded down."""
    return np.floor(np.sqrt(x.astype(_float32) * _float32(scale)) / _float32(result_scale))
