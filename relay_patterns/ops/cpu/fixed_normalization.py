"""TFLite's L2 normalization and the layer normalization of LiteRT's integer LSTM, in their fixed-point arithmetic."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from relay_patterns.ir import fixed_functions as fixed
from relay_patterns.ir.fixed_point import (
    bind_let,
    build_bit_length,
    clamp_expr,
    get_dtype_range,
    multiply_q31_expr,
    rescale_expr,
    shift_right_expr,
    to_int_expr,
)
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import BYTE_TYPES, Tensor, TensorType
from tir_passes.hardware.accelerator import Rounding
from tir_passes.ir.layers import Scale
from tir_passes.support.errors import Refusal

_MAX_ROW_LENGTH = 8192  # Keeps a sum of squares below 2^29.
_NORMALIZED_FRACTION_BITS = 10


@dataclass(frozen=True)
class L2Normalize(Operator, name="l2_normalize"):
    """Scales each row to an L2 norm of 128 quantization steps, centered in the range of the type."""

    input_zero: int

    def infer(self, x: Tensor) -> TensorType:
        if x.dtype not in BYTE_TYPES or not x.shape or x.shape[-1] > _MAX_ROW_LENGTH:
            raise Refusal(
                f"Only 8-bit rows of up to {_MAX_ROW_LENGTH} values can be normalized, not {x.dtype}{list(x.shape)}. "
                "Leave this operator in float32."
            )
        return TensorType(x.shape, x.dtype)

    def compute(self, x: te.Tensor) -> te.Tensor:
        dtype, rows, k = str(x.dtype), x.shape[:-1], te.reduce_axis((0, x.shape[-1]), "k")

        def load_centered(*index: Any) -> Any:
            return to_int_expr(x(*index)) - self.input_zero

        square_sums = te.compute(
            rows, lambda *row: te.sum(load_centered(*row, k) * load_centered(*row, k), k), "squares"
        )
        bit_pairs = te.compute(
            rows, lambda *row: (29 - build_bit_length(square_sums(*row), 29)) >> to_int_expr(1), "pairs"
        )
        inverse_roots = te.compute(rows, lambda *row: _build_rsqrt(square_sums(*row) << 2 * bit_pairs(*row)), "roots")

        def compute_element(*index: Any) -> Any:
            row = index[:-1]
            is_unit, exponent = square_sums(*row) <= 1, 11 - bit_pairs(*row)
            multiplier = tirx.Select(is_unit, to_int_expr(fixed.Q0_ONE), inverse_roots(*row) << tirx.max(-exponent, 0))
            shift = 31 + tirx.Select(is_unit, to_int_expr(0), tirx.max(exponent, 0))
            # TFLite's int8 kernel multiplies by 128 within the shift, and its uint8 kernel before it.
            if dtype == "int8":
                scaled = rescale_expr(load_centered(*index), multiplier, shift - 7, Rounding.DOUBLE)
            else:
                scaled = rescale_expr(load_centered(*index) * 128, multiplier, shift, Rounding.DOUBLE) + 128
            return clamp_expr(scaled, get_dtype_range(dtype), dtype)

        return te.compute(x.shape, compute_element, "normalized")


@dataclass(frozen=True)
class FixedLayerNorm(Operator, name="fixed_layer_norm"):
    """Normalizes each row of int16 values, applies int16 `weights` and int32 `bias`, and multiplies by `scale`."""

    scale: Scale
    min_variance: int  # Replaces a variance below 1.

    def infer(self, x: Tensor, weights: Tensor, bias: Tensor) -> TensorType:
        if x.dtype != "int16" or len(x.shape) != 2 or not weights.shape == bias.shape == x.shape[1:]:
            raise Refusal(f"Weights of shape {weights.shape} cannot normalize {x.dtype}{list(x.shape)}. Export again.")
        return TensorType(x.shape, "int16")

    def compute(self, x: te.Tensor, weights: te.Tensor, bias: te.Tensor) -> te.Tensor:
        rows, length, one = x.shape[:1], int(x.shape[1]), 1 << _NORMALIZED_FRACTION_BITS
        j, k = te.reduce_axis((0, length), "j"), te.reduce_axis((0, length), "k")
        sums = te.compute(rows, lambda row: te.sum(to_int_expr(x[row, j]), j), "sums")
        square_sums = te.compute(rows, lambda row: te.sum(to_int_expr(x[row, k]) * x[row, k], k), "square_sums")
        means = te.compute(rows, lambda row: tirx.truncdiv(sums(row) * one, to_int_expr(length)), "means")

        def compute_variance(row: Any) -> Any:
            variance = (square_sums(row) * (one * one // length) - means(row) * means(row)) // (one * one)
            return bind_let(variance, lambda v: tirx.Select(v < 1, to_int_expr(self.min_variance), v))

        variances = te.compute(rows, compute_variance, "variances")
        bit_pairs = te.compute(rows, lambda row: (29 - build_bit_length(variances(row), 31)) // 2, "bit_pairs")
        inverse_roots = te.compute(
            rows, lambda row: _build_rsqrt(variances(row) << 2 * bit_pairs(row) + 2 >> 2), "roots"
        )

        def compute_element(row: Any, column: Any) -> Any:
            centered, exponent = to_int_expr(x[row, column]) * one - means(row), 11 - bit_pairs(row)
            scaled = rescale_expr(
                centered, inverse_roots(row) << tirx.max(-exponent, 0), 31 + tirx.max(exponent, 0), Rounding.DOUBLE
            )
            normalized = tirx.Select(variances(row) > 1, scaled, centered)
            affine = bind_let(
                normalized * weights[column] + bias[column],
                lambda v: shift_right_expr(v, _NORMALIZED_FRACTION_BITS),
            )
            return clamp_expr(rescale_expr(affine, *self.scale, Rounding.DOUBLE), get_dtype_range("int16"), "int16")

        return te.compute(x.shape, compute_element, "normalized")


def _build_rsqrt(value: Any) -> Any:
    """Build the Newton iterations of `fixed.compute_rsqrt` in TE, for `value` normalized to 28 or 29 bits."""

    def saturate_int32(x: Any) -> Any:
        return clamp_expr(x, get_dtype_range("int32"), "int64")

    def refine_root(half: Any, root: Any, iterations: int) -> Any:
        if not iterations:
            return multiply_q31_expr(root, round(math.sqrt(0.5) * 2**31))
        cube = saturate_int32(multiply_q31_expr(multiply_q31_expr(root, root), root) * 64)
        next_root = saturate_int32((multiply_q31_expr(3 << 27, root) - multiply_q31_expr(half, cube)) * 8)
        return bind_let(next_root, lambda root: refine_root(half, root, iterations - 1))

    return bind_let(
        ((value >> to_int_expr(1)) + 1) >> to_int_expr(1),
        lambda half: refine_root(half, to_int_expr(1 << 28), fixed.RSQRT_ITERATIONS),
    )
