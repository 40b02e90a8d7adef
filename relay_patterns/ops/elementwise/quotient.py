"""Quantized division, in TFLite's fixed-point arithmetic."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from relay_patterns.emit import alu
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.ir import fixed_functions as fixed
from relay_patterns.ir.cpu_kernels import run_node
from relay_patterns.ir.fixed_point import (
    apply_scale,
    bind_let,
    build_bit_length,
    clamp_expr,
    enumerate_dtype_values,
    get_dtype_range,
    get_factor_bounds,
    multiply_q31_expr,
    rescale_expr,
    to_int_expr,
)
from relay_patterns.ir.graph import Node, make_constant
from relay_patterns.ir.operator import Operator, define_rule
from relay_patterns.ir.tensor import BYTE_TYPES, NARROW_TYPES, Tensor, TensorType
from relay_patterns.ops.reductions.softmax import build_half_reciprocal
from relay_patterns.ops.tables.table import FullTable
from relay_patterns.shapes import broadcast_element, broadcast_shape
from tir_passes.hardware.accelerator import Op, Rounding
from tir_passes.ir.layers import Scale
from tir_passes.ir.views import Array, View
from tir_passes.support.errors import Refusal

_MAX_SHIFT = 62
_MAX_FACTOR, _FACTOR_BITS = 256, 22  # With that factor, every dividend but 0 saturates an 8-bit quotient.


@dataclass(frozen=True)
class Quotient(Operator, name="quotient"):
    """`(a - a_zero) / (b - b_zero)`, scaled. A divisor of 0 gives 0.

    For 8-bit operands, a third argument is the result of `make_reciprocal_table`.
    """

    a_zero: int
    b_zero: int
    output_zero: int
    scale: Scale
    clamp: tuple[int, int]

    @staticmethod
    def make_reciprocal_table() -> Array:
        """Return the reciprocals of 0 to 255, each normalized by its leading bit."""
        divisors = np.arange(256)
        inverses: Array = fixed.saturate_to_dtype(
            2 * fixed.compute_reciprocal(divisors << (31 - fixed.get_bit_length(divisors)))
        )
        return np.where(divisors, inverses, 0).astype(np.int32)

    def infer(self, a: Tensor, b: Tensor, *tables: Tensor) -> TensorType:
        expected_shapes = [(256,)] if a.dtype in BYTE_TYPES else []
        if a.dtype not in NARROW_TYPES or b.dtype != a.dtype or [x.shape for x in tables] != expected_shapes:
            raise Refusal(f"There is no quantized division of {a.dtype} by {b.dtype}. Use one type for both.")
        return TensorType(broadcast_shape(a.shape, b.shape), a.dtype)

    def compute(self, a: te.Tensor, b: te.Tensor, *tables: te.Tensor) -> te.Tensor:
        shape, max_bits = broadcast_shape(a.shape, b.shape), 8 * np.dtype(str(a.dtype)).itemsize

        def get_reciprocal(divisor: Any) -> Any:
            if tables:
                return tables[0][divisor.astype("int32")]
            reciprocal = bind_let(divisor << (31 - build_bit_length(divisor, max_bits)), build_half_reciprocal)
            return tirx.Select(divisor > 0, reciprocal, to_int_expr(0, "int32"))

        def load_centered(x: te.Tensor, index: Any, zero_point: int) -> Any:
            return to_int_expr(broadcast_element(x, index)) - zero_point

        def compute_dividend(*i: Any) -> Any:
            return load_centered(a, i, self.a_zero) * tirx.Select(
                load_centered(b, i, self.b_zero) < 0, to_int_expr(-1), to_int_expr(1)
            )

        numerator = te.compute(shape, compute_dividend, "dividend")
        denominator = te.compute(
            shape, lambda *i: tirx.max(load_centered(b, i, self.b_zero), -load_centered(b, i, self.b_zero)), "divisor"
        )
        headroom_bits = te.compute(
            shape, lambda *i: 31 - build_bit_length(tirx.max(numerator(*i), -1 - numerator(*i)), max_bits), "headroom"
        )
        shift = te.compute(
            shape,
            lambda *i: headroom_bits(*i) + build_bit_length(denominator(*i), max_bits) + (self.scale.shift - 1),
            "shift",
        )

        def compute_element(*i: Any) -> Any:
            unscaled = multiply_q31_expr(
                numerator(*i) * (to_int_expr(1) << headroom_bits(*i)), get_reciprocal(denominator(*i))
            )
            bits = clamp_expr(shift(*i), (0, _MAX_SHIFT), "int64")
            scaled = rescale_expr(unscaled, self.scale.multiplier, bits, Rounding.DOUBLE)
            quotient = tirx.Select(shift(*i) > _MAX_SHIFT, to_int_expr(0), scaled)
            return clamp_expr(quotient + self.output_zero, self.clamp, str(a.dtype))

        return te.compute(shape, compute_element, "quotient")

    @define_rule(
        "operands have 8 bits, and for each divisor one factor gives TFLite's rounding of all quotients",
        "Quantize the operator to int8, with calibrated scales: round ones cause ties, which TFLite rounds both ways.",
    )
    def check_factors(self, a: Tensor, b: Tensor, *tables: Tensor) -> Iterator[str]:
        if a.dtype not in BYTE_TYPES:
            yield f"the operands are {a.dtype}"
        elif _find_factors(self, a.dtype) is None:
            yield "a divisor has no exact factor"

    def lower(self, builder: LayerBuilder, a: View, b: View, *tables: View) -> View:
        table, start = _find_factors(self, a.dtype), get_dtype_range(a.dtype)[0]
        assert table is not None
        if b.buffer.data is None:
            factors = FullTable(start).lower(builder, b, builder.make_constant(table))
        else:
            factors = builder.make_constant(table[b.to_array().astype(np.intp) - start])
        dividends = alu.emit_widening_cast(builder, a, "int32", self.a_zero)
        stage: dict[str, Any] = {"ofm_zero_point": self.output_zero, "clamp": self.clamp, "rounding": Rounding.NATURAL}
        return alu.emit_binary(builder, Op.MUL, dividends, factors, a.dtype, scale=Scale(1, _FACTOR_BITS), **stage)


@functools.lru_cache
def _find_factors(op: Quotient, dtype: str) -> Array | None:
    """Return for each 8-bit divisor the factor whose rounded products equal `op` on every dividend, or None."""
    values = enumerate_dtype_values(dtype)
    arguments = values[None], values[:, None], op.make_reciprocal_table()
    node = Node(op, tuple(map(make_constant, arguments)), (Tensor("quotients", (256, 256), dtype),))
    [quotients], dividends = run_node(node, arguments), values.astype(np.int64) - op.a_zero
    lower_bounds, upper_bounds = get_factor_bounds(
        dividends, quotients.astype(np.int64) - op.output_zero, quotients > op.clamp[0], quotients < op.clamp[1]
    )
    centers = np.clip([lower_bounds.max(axis=1), upper_bounds.min(axis=1)], -_MAX_FACTOR, _MAX_FACTOR).mean(axis=0)
    factors = np.rint(centers * 2**_FACTOR_BITS).astype(np.int32)
    products = apply_scale(dividends, factors[:, None], _FACTOR_BITS, Rounding.NATURAL) + op.output_zero
    return factors if np.array_equal(products.clip(*op.clamp), quotients) else None
