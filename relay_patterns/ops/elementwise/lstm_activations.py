"""The 16-bit fixed-point logistic and tanh of LiteRT's integer LSTM."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tvm import te, tirx

from relay_patterns.emit import alu
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.ir import fixed_functions as fixed
from relay_patterns.ir.fixed_point import (
    clamp_expr,
    get_dtype_range,
    shift_right_expr,
)
from relay_patterns.ir.operator import Operator, define_rule
from relay_patterns.ir.tensor import Tensor, TensorType
from tir_passes.hardware.accelerator import Op, Rounding
from tir_passes.ir.layers import OperandScales, Scale
from tir_passes.ir.views import View
from tir_passes.support.errors import Refusal

_Q0_ONE, _Q2_ONE = 32767, 1 << 13  # In 16 bits, a value in Qn has 15 - n fraction bits.
_MAX_EXP_INTEGER_BITS = 5  # exp(x) is 0 below -32.
_EXP_CENTER = round(math.exp(-1 / 8) * 2**15)
_NEWTON_SLOPE, _NEWTON_OFFSET = round(fixed.NEWTON_SLOPE / 2**16), round(fixed.NEWTON_OFFSET / 2**16)
MAX_OFFLOADED_STEPS = 8


def _to_q0(value: float) -> int:
    return round(value * 2**15)


def _multiply_q15(a: Any, b: Any) -> Any:
    return (a * b + (1 << 14)) >> 15


def _saturate_int16(value: Any) -> Any:
    return clamp_expr(value, get_dtype_range("int16"), "int32")


def _map_elements(function: Callable[..., Any], *tensors: te.Tensor) -> te.Tensor:
    """Add a stage. It replaces a `Let`, which TVM's bound analysis rejects in 32-bit expressions."""
    return te.compute(tensors[0].shape, lambda *index: function(*(x(*index).astype("int32") for x in tensors)))


def _compute_higher_terms(t: Any, square: Any) -> Any:
    cube_and_quartic = ((_multiply_q15(square, square) + 2) >> 2) + _multiply_q15(square, t)
    return _multiply_q15(cube_and_quartic, _to_q0(1 / 3)) + square


def _get_exp_factor(bit: int) -> int:
    return _to_q0(math.exp(-(2**bit) / 4))


def _compute_exp_of_negative(x: te.Tensor, integer_bits: int) -> te.Tensor:
    """Return exp(x) in Q0 for `x` <= 0, by the method of `fixed.compute_exp_of_negative`."""
    quarter = 1 << 13 - integer_bits

    def compute_result(value: Any, t: Any, higher_terms: Any) -> Any:
        result = _saturate_int16(_multiply_q15(t + shift_right_expr(higher_terms, 1), _EXP_CENTER) + _EXP_CENTER)
        for bit in range(min(integer_bits, _MAX_EXP_INTEGER_BITS) + 2):
            is_set = ((-1 - value) & quarter << bit) > 0
            result = _multiply_q15(result, tirx.Select(is_set, _get_exp_factor(bit), 1 << 15))
        return tirx.Select(value < -(quarter << _MAX_EXP_INTEGER_BITS + 2), 0, result)

    offsets = _map_elements(lambda value: ((value & quarter - 1) - quarter) * (1 << integer_bits) + (1 << 12), x)
    squares = _map_elements(lambda t: _multiply_q15(t, t), offsets)
    return _map_elements(compute_result, x, offsets, _map_elements(_compute_higher_terms, offsets, squares))


def _compute_doubled_logistic(x: te.Tensor, integer_bits: int) -> te.Tensor:
    """Return `2 / (1 + exp(-abs(x)))` in Q2, by Newton's method."""
    exponentials = _compute_exp_of_negative(_map_elements(lambda value: tirx.min(value, -value), x), integer_bits)
    halves = _map_elements(lambda exponential: (exponential + _Q0_ONE + 1) >> 1, exponentials)
    estimates = _map_elements(lambda half: _multiply_q15(half, _NEWTON_SLOPE) + _NEWTON_OFFSET, halves)
    for _ in range(fixed.NEWTON_ITERATIONS):
        estimates = _map_elements(
            lambda e, half: e + 4 * _multiply_q15(e, _Q2_ONE - _multiply_q15(half, e)), estimates, halves
        )
    return estimates


def _emit_weighted_sum(
    builder: LayerBuilder,
    op: Op,
    a: View,
    b: View | int,
    weights: tuple[int, int] = (1, 1),
    shift: int = 0,
    **fields: Any,
) -> View:
    """Emit the sum or the difference of int16 operands times their `weights`, shifted right with rounding."""
    fields = {"scale": Scale(1, shift), "rounding": Rounding.NATURAL, **fields}
    return alu.emit_binary(builder, op, a, b, operand_scales=OperandScales(Scale(weights[0]), weights[1]), **fields)


def _emit_exp_of_negative(builder: LayerBuilder, x: View, integer_bits: int) -> View:
    """Emit `_compute_exp_of_negative`, except for 0. LUTs would save passes, but take longer to load than those."""
    emit_add, emit_subtract = (partial(_emit_weighted_sum, builder, op) for op in (Op.ADD, Op.SUB))
    emit_q15_product = partial(alu.emit_product, builder, shift=15)

    def emit_floor_shift(values: View, bits: int) -> View:
        return emit_subtract(values, 1 << bits - 1, shift=bits)

    quarters = emit_floor_shift(x, 13 - integer_bits)
    t = emit_subtract(x, quarters, (1 << integer_bits, 1 << 13), ofm_zero_point=-(1 << 12))
    squares = emit_q15_product(t, t)
    cubes_and_quartics = emit_add(emit_q15_product(squares, squares), emit_q15_product(squares, t), (1, 4), 2)
    higher_terms = emit_add(emit_q15_product(cubes_and_quartics, _to_q0(1 / 3)), squares)
    result = emit_add(emit_q15_product(emit_add(t, higher_terms, (2, 1), 1), _EXP_CENTER), _EXP_CENTER)
    bits = alu.emit_binary(builder, Op.SUB, -1, quarters, clamp=(-1, 127))  # At 127, the last factor is already 0.
    for bit in range(min(integer_bits, _MAX_EXP_INTEGER_BITS) + 2):
        higher_bits = emit_floor_shift(bits, 1)
        factors_minus_one = emit_subtract(higher_bits, bits, (2, 1), scale=Scale((1 << 15) - _get_exp_factor(bit)))
        result, bits = emit_add(result, emit_q15_product(result, factors_minus_one)), higher_bits
    return result


def _emit_doubled_logistic(builder: LayerBuilder, x: View, integer_bits: int) -> View:
    """Emit `_compute_doubled_logistic`, except for 0."""
    negative = alu.emit_binary(builder, Op.MIN, x, alu.emit_binary(builder, Op.SUB, 0, x))
    halves = _emit_weighted_sum(
        builder, Op.ADD, _emit_exp_of_negative(builder, negative, integer_bits), _Q0_ONE, shift=1
    )
    estimates = alu.emit_binary(builder, Op.ADD, alu.emit_product(builder, halves, _NEWTON_SLOPE, 15), _NEWTON_OFFSET)
    for _ in range(fixed.NEWTON_ITERATIONS):
        errors = alu.emit_binary(builder, Op.SUB, _Q2_ONE, alu.emit_product(builder, halves, estimates, 15))
        corrections = alu.emit_product(builder, estimates, errors, 15)
        estimates = _emit_weighted_sum(builder, Op.ADD, estimates, corrections, (1, 4))
    return estimates


def _emit_sign_product(builder: LayerBuilder, magnitudes: View, x: View) -> View:
    return alu.emit_product(builder, magnitudes, alu.emit_unary(builder, Op.MAX_POOL, x, clamp=(-1, 1)))


@dataclass(frozen=True)
class _FixedActivation(Operator):
    step_count: int = field(default=1, kw_only=True)  # Of the LSTM, which repeats this operator in each step.

    is_pointwise = True

    @define_rule(
        f"the LSTM has at most {MAX_OFFLOADED_STEPS} steps, since each takes about 10 KB of NPU commands",
        "Export the LSTM for fewer steps, and run it repeatedly: its state persists.",
    )
    def check_step_count(self, x: Tensor) -> Iterator[str]:
        if self.step_count > MAX_OFFLOADED_STEPS:
            yield f"the LSTM has {self.step_count} steps"

    def infer(self, x: Tensor) -> TensorType:
        if x.dtype != "int16":
            raise Refusal(f"{self.name} takes int16 values, not {x.dtype}. Import the model again.")
        return TensorType(x.shape, "int16")


@dataclass(frozen=True)
class FixedLogistic(_FixedActivation, name="fixed_logistic"):
    """The logistic function from Q3 to Q0, in 16-bit arithmetic."""

    def compute(self, x: te.Tensor) -> te.Tensor:
        def compute_element(value: Any, doubled: Any) -> Any:
            positive = _saturate_int16(2 * doubled)
            return tirx.Select(value > 0, positive, tirx.Select(value < 0, _Q0_ONE - positive, 1 << 14)).astype("int16")

        return _map_elements(compute_element, x, _compute_doubled_logistic(x, 3))

    def lower(self, builder: LayerBuilder, x: View) -> View:
        spans = alu.emit_rescale(builder, _emit_doubled_logistic(builder, x, 3), Scale(4), ofm_zero_point=-_Q0_ONE)
        return _emit_weighted_sum(builder, Op.ADD, _emit_sign_product(builder, spans, x), _Q0_ONE, shift=1)


@dataclass(frozen=True)
class FixedTanh(_FixedActivation, name="fixed_tanh"):
    """tanh from Q`integer_bits` to Q0, in 16-bit arithmetic."""

    integer_bits: int

    def compute(self, x: te.Tensor) -> te.Tensor:
        def compute_element(value: Any, doubled: Any) -> Any:
            return (_saturate_int16(4 * (doubled - _Q2_ONE)) * tirx.max(tirx.min(value, 1), -1)).astype("int16")

        return _map_elements(compute_element, x, _compute_doubled_logistic(x, self.integer_bits + 1))

    def lower(self, builder: LayerBuilder, x: View) -> View:
        doubled = _emit_doubled_logistic(builder, x, self.integer_bits + 1)
        return _emit_sign_product(builder, alu.emit_rescale(builder, doubled, Scale(4), zero_point=_Q2_ONE), x)
