"""The logarithm of softmax along the last axis, in TFLite's fixed-point arithmetic. It runs on the CPU."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from relay_patterns.ir.fixed_functions import SUM_INTEGER_BITS, to_q0
from relay_patterns.ir.fixed_point import (
    bind_let,
    clamp_expr,
    get_dtype_range,
    multiply_q31_expr,
    rescale_expr,
    to_int_expr,
)
from relay_patterns.ir.graph import GraphBuilder, make_constant
from relay_patterns.ir.tensor import BYTE_TYPES, Quantization, Tensor, TensorType
from relay_patterns.ops.reductions.softmax import (
    SoftmaxBase,
    build_half_reciprocal,
    make_exp_table,
    make_exponent_table,
)
from tir_passes.hardware.accelerator import Rounding
from tir_passes.support.errors import Refusal

_FOURTH_ROOT_OF_2 = 2**0.25


def apply_log_softmax(graph: GraphBuilder, x: Tensor, name: str) -> Tensor:
    """Add log_softmax(x) to `graph`. The result's range is [-16, 0]."""
    if x.quantization is None or x.dtype not in BYTE_TYPES:
        raise Refusal(f"There is no log-softmax of {x.dtype} values. Quantize its input to 8 bits.")
    tables = (
        make_constant(make_table(x.quantization.scale), "table") for make_table in (make_exponent_table, make_exp_table)
    )
    return graph.apply_op(
        LogSoftmax(), x, *tables, name=name, quantization=Quantization(1 / 16, get_dtype_range(x.dtype)[1])
    )


@dataclass(frozen=True)
class LogSoftmax(SoftmaxBase, name="log_softmax"):
    """Log-softmax of 8-bit values.

    The tables hold the Q5 exponent and the Q0 exponential of each difference from the row maximum.
    """

    def infer(self, x: Tensor, exponents: Tensor, exponentials: Tensor) -> TensorType:
        self._validate_arguments(x, BYTE_TYPES, TensorType((256,), "int32"), exponents, exponentials)
        return TensorType(x.shape, x.dtype)

    def compute(self, x: te.Tensor, exponents: te.Tensor, exponentials: te.Tensor) -> te.Tensor:
        get_table_index, dtype = self._make_table_indexer(x), str(x.dtype)
        totals, bit_lengths = self._compute_row_sums(
            x, lambda *i: rescale_expr(exponentials[get_table_index(*i)], 1, SUM_INTEGER_BITS, Rounding.NATURAL)
        )
        logs = te.compute(
            totals.shape, lambda *row: _compute_log(to_int_expr(totals(*row)), to_int_expr(bit_lengths(*row))), "logs"
        )

        def compute_element(*i: Any) -> Any:
            scaled = _divide_by_power_of_two(
                to_int_expr(exponents[get_table_index(*i)]) - to_int_expr(logs(*i[:-1])), 22
            )
            return clamp_expr(scaled + get_dtype_range(dtype)[1], get_dtype_range(dtype), dtype)

        return te.compute(x.shape, compute_element, name="log_softmax")


def _divide_by_power_of_two(value: Any, bits: int) -> Any:
    return bind_let(
        value, lambda v: (v + tirx.Select(v < 0, to_int_expr(-1), to_int_expr(0)) + (1 << bits - 1)) >> bits
    )


def _compute_log(total: Any, bit_length: Any) -> Any:
    """Return log(total) in Q5 for `total` in Q12.

    `total` is a power of sqrt(2) times a mantissa, whose logarithm is approximated by a rational function.
    """
    sqrt_half, integer_exponent = to_q0(math.sqrt(0.5)), (bit_length + SUM_INTEGER_BITS - 32) << 25

    def combine_terms(lost_bit: Any) -> Any:  # `lost_bit` is 1 if dividing by sqrt(2) shortens `total`.
        mantissas = (
            2 * multiply_q31_expr(total << (31 - bit_length), sqrt_half),
            total << (31 - bit_length + lost_bit),
        )
        exponent = integer_exponent + tirx.max(to_int_expr(1 << 23), ((1 - lost_bit) << 25) - (1 << 23))
        mantissa = clamp_expr(tirx.min(*mantissas), get_dtype_range("int32"), "int64")
        return (
            2 * (multiply_q31_expr(exponent, to_q0(math.log(2))) + bind_let(mantissa, _compute_mantissa_log))
        ).astype("int32")

    return bind_let(1 - (multiply_q31_expr(total, sqrt_half) >> (bit_length - 1)), combine_terms)


def _compute_mantissa_log(mantissa: Any) -> Any:
    """Return the logarithm of `mantissa` in Q6."""
    center = to_q0(1 / _FOURTH_ROOT_OF_2)

    def evaluate_rational(q: Any) -> Any:
        numerator = multiply_q31_expr(q, mantissa) + multiply_q31_expr(
            multiply_q31_expr(q, multiply_q31_expr(q, q)), to_q0(11 / 240 * _FOURTH_ROOT_OF_2)
        )
        factor = (
            to_q0(2 / _FOURTH_ROOT_OF_2 - _FOURTH_ROOT_OF_2)
            + q
            + multiply_q31_expr(multiply_q31_expr(q, q), to_q0(_FOURTH_ROOT_OF_2 / 20))
        )
        excess = multiply_q31_expr((mantissa + center + 1) >> 1, factor) + multiply_q31_expr(
            q, to_q0(_FOURTH_ROOT_OF_2 / 4)
        )
        return multiply_q31_expr(
            _divide_by_power_of_two(numerator, 6), bind_let((excess + to_int_expr(1 << 31)) >> 1, build_half_reciprocal)
        )

    return bind_let(2 * (mantissa - center), evaluate_rational)
