"""Softmax along the last axis, in TFLite's fixed-point arithmetic."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te

from relay_patterns.emit import alu
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.emit.window_axis import to_feature_map_shape
from relay_patterns.ir import fixed_functions as fixed
from relay_patterns.ir.fixed_functions import SUM_INTEGER_BITS
from relay_patterns.ir.fixed_point import (
    apply_scale,
    bind_let,
    clamp_expr,
    get_dtype_range,
    multiply_q31_expr,
    quantize_scale,
    rescale_expr,
    to_int_expr,
)
from relay_patterns.ir.graph import GraphBuilder, make_constant
from relay_patterns.ir.operator import Operator, define_rule
from relay_patterns.ir.tensor import BYTE_TYPES, NARROW_TYPES, Quantization, Tensor, TensorType
from relay_patterns.ops.reductions.argmax import reduce_channels
from relay_patterns.ops.reductions.fast_softmax import find_fast_softmax
from relay_patterns.ops.reductions.reduction import ReduceMax
from relay_patterns.ops.tables.activations import generate_int16_lut
from relay_patterns.ops.tables.table import INT16_LUT_ENTRIES, InterpolatedTable, to_lut_segments
from relay_patterns.shapes import Permutation
from tir_passes.hardware.accelerator import MAX_EXTENT, Op, Rounding
from tir_passes.ir.layers import Scale, Weights
from tir_passes.ir.views import Array, View
from tir_passes.support.errors import Refusal


def apply_softmax(graph: GraphBuilder, x: Tensor, beta: float, name: str, dtype: str | None = None) -> Tensor:
    """Add softmax(beta * x) to the graph. The result spans 0 to 1 in `dtype`, by default the type of `x`."""
    dtype = dtype or x.dtype
    if x.quantization is None or x.dtype not in NARROW_TYPES or dtype not in NARROW_TYPES or not beta >= 0:
        raise Refusal(
            f"There is no softmax from {x.dtype} to {dtype} with beta {beta}. "
            "Quantize both sides to 8 or 16 bits, and keep beta positive."
        )
    factor = beta * x.quantization.scale
    if x.dtype == "int16":
        lut_quantization = Quantization(2 / 65535, 0)
        exponentials = make_constant(
            generate_int16_lut(np.exp, Quantization(10 / 65535, 32767), lut_quantization), "exponentials"
        )
        reciprocals = make_constant(
            generate_int16_lut(lambda v: 1 / np.float32(1 + v), Quantization(1 / 65535, -32768), lut_quantization),
            "inverse",
        )
        op = Int16Softmax(quantize_scale(factor / (10 / 65535)))
        return graph.apply_op(op, x, exponentials, reciprocals, name=name, quantization=Quantization(2**-15, 0))
    low, high = get_dtype_range(dtype)
    table = make_constant(make_exp_table(factor), "exponentials")
    return graph.apply_op(Softmax(dtype), x, table, name=name, quantization=Quantization(1 / (high - low + 1), low))


def make_exponent_table(factor: float) -> Array:
    """Return `factor * d` in Q5 for d in [-255, 0], with INT32_MIN where it might overflow."""
    multiplier, shift = quantize_scale(factor * 2**26)
    radius, distances = (31 << 26 << shift) >> 31, np.arange(-255, 1)
    exponents: Array = apply_scale(distances.clip(-radius), multiplier, shift, Rounding.DOUBLE)
    return np.where(distances >= -radius, exponents, -(1 << 31)).astype(np.int32)


def make_exp_table(factor: float) -> Array:
    """Return `exp(factor * d)` in Q0 for d in [-255, 0]."""
    return np.asarray(fixed.compute_exp_of_negative(make_exponent_table(factor).astype(np.int64), 5), np.int32)


def build_half_reciprocal(x: Any) -> Any:
    """Return `0.5 / x` in Q0 for a Q0 variable `x` in [0.5, 1]."""
    estimate = multiply_q31_expr(x, fixed.NEWTON_SLOPE) + fixed.NEWTON_OFFSET
    for _ in range(fixed.NEWTON_ITERATIONS):
        estimate = bind_let(estimate, lambda e: e + 4 * multiply_q31_expr(e, (1 << 29) - multiply_q31_expr(x, e)))
    return clamp_expr(2 * estimate, get_dtype_range("int32"), "int32")


@define_rule(f"a row has at most {MAX_EXTENT} elements", "Split the classes into groups.")
def _check_row_length(op: Operator, x: Tensor, *tables: Tensor) -> Iterator[str]:
    if x.shape[-1] > MAX_EXTENT:
        yield f"a row has {x.shape[-1]} elements"


@dataclass(frozen=True)
class SoftmaxBase(Operator):
    def permute_axes(self, order: Permutation) -> Operator | None:
        return self if order[-1] == len(order) - 1 else None

    def _validate_arguments(self, x: Tensor, dtypes: tuple[str, ...], table_type: TensorType, *tables: Tensor) -> None:
        if (
            x.dtype not in dtypes
            or not x.shape
            or any((table.shape, table.dtype) != table_type or table.data is None for table in tables)
        ):
            raise Refusal(
                f"{self.name} takes rows of {' or '.join(dtypes)} and constant tables "
                f"of {table_type.dtype}{list(table_type.shape)}, but its input is {x.dtype}{list(x.shape)}. "
                "Import it again."
            )

    @staticmethod
    def _compute_row_maxima(x: te.Tensor) -> te.Tensor:
        return ReduceMax(axes=(len(x.shape) - 1,)).compute(x)

    def _make_table_indexer(self, x: te.Tensor) -> Any:
        """Return a function from an element's index to its table index, `x - max(row) + 255`."""
        maxima = self._compute_row_maxima(x)
        return lambda *i: x(*i).astype("int32") - maxima(*i[:-1]).astype("int32") + 255

    @staticmethod
    def _compute_row_sums(x: te.Tensor, term: Any) -> tuple[te.Tensor, te.Tensor]:
        """Return each row's saturated sum of `term(*index)`, and the bit length of that sum."""
        k, bit = te.reduce_axis((0, x.shape[-1]), "k"), te.reduce_axis((0, 31), "bit")
        sums = te.compute(x.shape[:-1], lambda *row: te.sum(to_int_expr(term(*row, k)), axis=k), name="sums")
        totals = te.compute(sums.shape, lambda *row: clamp_expr(sums(*row), (1, fixed.Q0_ONE), "int32"), name="totals")
        return totals, te.compute(
            sums.shape, lambda *row: te.sum(te.min(totals(*row) >> bit, 1), axis=bit), name="bits"
        )

    @staticmethod
    def _subtract_row_maximum(builder: LayerBuilder, x: View, **fields: Any) -> View:
        """Emit `x - max(row)` in int32."""
        return alu.emit_binary(builder, Op.SUB, x, reduce_channels(builder, ReduceMax, x), "int32", **fields)

    @staticmethod
    def _emit_row_sums(builder: LayerBuilder, x: View) -> View:
        return builder.emit_layer(Op.REDUCE_SUM, x, builder.allocate_tensor((*x.shape[:2], 1), "int32"))


@dataclass(frozen=True)
class Softmax(SoftmaxBase, name="softmax"):
    """Softmax of 8-bit values. `exponentials` holds the Q0 exponentials of `x - max(row)` in [-255, 0]."""

    dtype: str
    steps: int | None = None  # The inverse of the output scale, if it is less than the type's value count.

    check_row_length = _check_row_length

    @property
    def _output_bits(self) -> int:
        return 8 * np.dtype(self.dtype).itemsize

    def infer(self, x: Tensor, exponentials: Tensor) -> TensorType:
        self._validate_arguments(x, BYTE_TYPES, TensorType((256,), "int32"), exponentials)
        return TensorType(x.shape, self.dtype)

    def compute(self, x: te.Tensor, exponentials: te.Tensor) -> te.Tensor:
        get_table_index, limits = self._make_table_indexer(x), get_dtype_range(self.dtype)

        def compute_element(*i: Any) -> Any:
            shift = bit_lengths(*i[:-1]) + (SUM_INTEGER_BITS - 1 - self._output_bits)
            scaled = rescale_expr(
                multiply_q31_expr(exponentials[get_table_index(*i)], inverses(*i[:-1])), 1, shift, Rounding.NATURAL
            )
            return clamp_expr(scaled + limits[0], limits, self.dtype)

        def compute_inverse(*row: Any) -> Any:
            value = bind_let(totals(*row) << (31 - bit_lengths(*row)), build_half_reciprocal)
            return (
                rescale_expr(value, self.steps, self._output_bits, Rounding.NATURAL).astype("int32")
                if self.steps
                else value
            )

        totals, bit_lengths = self._compute_row_sums(
            x, lambda *i: rescale_expr(exponentials[get_table_index(*i)], 1, SUM_INTEGER_BITS, Rounding.NATURAL)
        )
        inverses = te.compute(totals.shape, compute_inverse, "inverses")
        return te.compute(x.shape, compute_element, name="softmax")

    def lower(self, builder: LayerBuilder, x: View, exponentials: View) -> View:
        x, lut = builder.reshape_view(x, to_feature_map_shape(x.shape)), exponentials.to_array()
        has_default_8_bit_output = self.dtype in BYTE_TYPES and not self.steps
        if (
            x.shape[2] == 2
            and has_default_8_bit_output
            and (result := self._lower_two_classes(builder, x, lut.astype(np.int64)))
        ):
            return result
        fast_softmax = find_fast_softmax(lut, x.shape[2]) if has_default_8_bit_output else None
        lut = fast_softmax.exponentials if fast_softmax else lut
        exp_values = self._subtract_row_maximum(builder, x, ofm_zero_point=127, clamp=get_dtype_range("int8"), lut=lut)
        totals = self._emit_row_sums(builder, alu.emit_shift_right(builder, exp_values, SUM_INTEGER_BITS))
        return (
            fast_softmax.lower(builder, exp_values, totals, self.dtype)
            if fast_softmax
            else self._emit_normalization(builder, exp_values, totals)
        )

    def _emit_normalization(self, builder: LayerBuilder, exp_values: View, totals: View) -> View:
        """Divide `exp_values` by `totals` with TFLite's exact sequence of operations."""
        leading_zeros = alu.emit_unary(builder, Op.CLZ, totals)
        normalized = alu.emit_binary(builder, Op.SHL, totals, alu.emit_binary(builder, Op.SUB, leading_zeros, 1))
        estimate = alu.emit_binary(
            builder, Op.ADD, _emit_q31_multiply(builder, normalized, fixed.NEWTON_SLOPE), fixed.NEWTON_OFFSET
        )
        for _ in range(fixed.NEWTON_ITERATIONS):
            error = alu.emit_binary(builder, Op.SUB, 1 << 29, _emit_q31_multiply(builder, normalized, estimate))
            estimate = alu.emit_binary(
                builder,
                Op.ADD,
                estimate,
                alu.emit_binary(builder, Op.MUL, _emit_q31_multiply(builder, estimate, error), 4),
            )
        shifts = alu.emit_binary(builder, Op.SUB, SUM_INTEGER_BITS + 31 - self._output_bits, leading_zeros)
        inverses = alu.emit_saturating_double(builder, estimate)
        if self.steps:
            inverses = alu.emit_binary(
                builder, Op.MUL, inverses, self.steps, scale=Scale(1, self._output_bits), rounding=Rounding.NATURAL
            )
        probabilities = _emit_q31_multiply(builder, exp_values, inverses)
        return alu.emit_shift_right(
            builder, probabilities, shifts, self.dtype, ofm_zero_point=get_dtype_range(self.dtype)[0]
        )

    def _lower_two_classes(self, builder: LayerBuilder, x: View, lut: Array) -> View | None:
        """Lower two classes as a LUT of their difference, which a convolution computes for several pairs."""
        terms = fixed.divide_by_power_of_two(lut, SUM_INTEGER_BITS)
        smaller_results, larger_results = (
            fixed.compute_softmax_output(exponential, terms + terms[-1], 8).clip(0, 255)
            for exponential in (lut, lut[-1])
        )
        results = np.concatenate([smaller_results, larger_results[-2::-1]])  # Indexed by differences from -255 to 255.
        pair_count = math.gcd(x.shape[1], 4)
        x = builder.reshape_view(x, (x.shape[0], x.shape[1] // pair_count, 2 * pair_count))
        values = np.kron(np.eye(pair_count), [[1, -1], [-1, 1]]).astype(np.int16)[:, None, None]
        weights = Weights(values, *(np.full(2 * pair_count, value) for value in (0, 1, 0)))
        low = get_dtype_range(self.dtype)[0]

        def emit_differences(x: View, zero_point: int, entries: Array | None = None) -> View:
            entries = None if entries is None else (entries + low).astype(self.dtype)
            out = builder.allocate_tensor(x.shape, self.dtype)
            return builder.emit_layer(Op.CONV, x, out, weights=weights, ofm_zero_point=zero_point + low, lut=entries)

        if not np.ptp(results[:128]) and not np.ptp(results[-129:]):
            return emit_differences(x, 128, results[127:-128])
        if (
            np.array_equal(larger_results, (128 + smaller_results[-1] - smaller_results).clip(0, 255))
            and smaller_results[-1] == 128
        ):
            return emit_differences(emit_differences(x, 255, smaller_results), 128)
        return None


def _emit_q31_multiply(builder: LayerBuilder, a: View, b: View | int) -> View:
    return alu.emit_binary(builder, Op.MUL, a, b, scale=Scale(1, 31))


@dataclass(frozen=True)
class Int16Softmax(SoftmaxBase, name="wide_softmax"):
    """Softmax of int16 values, with LUTs of exp on [-10, 0] and of 1/x on [1, 2].

    `scale` maps differences from the row maximum to the input range of the exp LUT.
    """

    scale: Scale

    check_row_length = _check_row_length

    def infer(self, x: Tensor, exponentials: Tensor, reciprocals: Tensor) -> TensorType:
        self._validate_arguments(x, ("int16",), TensorType((INT16_LUT_ENTRIES,), "int16"), exponentials, reciprocals)
        return TensorType(x.shape, "int16")

    def compute(self, x: te.Tensor, exponentials: te.Tensor, reciprocals: te.Tensor) -> te.Tensor:
        maxima = self._compute_row_maxima(x)

        def look_up_values(shape: Any, position: Any, table: te.Tensor) -> te.Tensor:
            positions = te.compute(
                shape, lambda *i: clamp_expr(position(*i), get_dtype_range("int16"), "int16"), "positions"
            )
            return InterpolatedTable().compute(positions, table)

        def compute_difference(*i: Any) -> Any:
            return rescale_expr(to_int_expr(x(*i)) - to_int_expr(maxima(*i[:-1])), *self.scale, Rounding.DOUBLE) + 32767

        def normalize_sum(*row: Any) -> Any:
            return rescale_expr(totals(*row), 1 << 17, bit_lengths(*row), Rounding.NATURAL) - (3 << 15)

        def compute_element(*i: Any) -> Any:
            scaled = rescale_expr(exp_values(*i), inverses(*i[:-1]), bit_lengths(*i[:-1]) - 1, Rounding.NATURAL)
            return clamp_expr(scaled, (0, 32767), "int16")

        exp_values = look_up_values(x.shape, compute_difference, exponentials)
        totals, bit_lengths = self._compute_row_sums(x, exp_values)
        inverses = look_up_values(totals.shape, normalize_sum, reciprocals)
        return te.compute(x.shape, compute_element, name="softmax")

    def lower(self, builder: LayerBuilder, x: View, exponentials: View, reciprocals: View) -> View:
        differences = alu.emit_rescale(
            builder,
            self._subtract_row_maximum(builder, builder.reshape_view(x, to_feature_map_shape(x.shape))),
            self.scale,
        )
        exp_values = alu.emit_binary(
            builder, Op.ADD, differences, 32767, "int16", lut=to_lut_segments(exponentials.to_array())
        )
        totals = self._emit_row_sums(builder, exp_values)
        leading_zeros = alu.emit_unary(builder, Op.CLZ, totals)
        normalized = alu.emit_binary(builder, Op.SHL, totals, alu.emit_binary(builder, Op.SUB, leading_zeros, 1))
        scale, lut = Scale(1, 14), to_lut_segments(reciprocals.to_array())
        inverses = alu.emit_binary(
            builder, Op.SUB, normalized, 3 << 29, "int16", scale=scale, rounding=Rounding.NATURAL, lut=lut
        )
        probabilities = alu.emit_binary(builder, Op.MUL, exp_values, inverses, "int32")
        return alu.emit_shift_right(
            builder, probabilities, alu.emit_binary(builder, Op.SUB, 31, leading_zeros), "int16", clamp=(0, 32767)
        )
