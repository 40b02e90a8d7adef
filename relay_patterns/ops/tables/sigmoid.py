"""TFLite's int16 logistic and tanh, which interpolate a 256-entry logistic table with 9 fraction bits.

The NPU's int16 LUTs have only 7 fraction bits, so the lowering uses its built-in activations. Their exact results are
undocumented: like Vela, this assumes that they equal TFLite's.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from tvm import te, tirx

from relay_patterns.emit import alu
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.ir.fixed_point import (
    apply_scale,
    clamp_expr,
    enumerate_dtype_values,
    get_dtype_range,
    quantize_scale,
    rescale_expr,
)
from relay_patterns.ir.graph import GraphBuilder, make_constant
from relay_patterns.ir.operator import Operator, define_rule
from relay_patterns.ir.tensor import Quantization, Tensor, TensorType
from tir_passes.hardware.accelerator import MAX_OPERAND_SCALE, BuiltinActivation, Op, Rounding
from tir_passes.ir.layers import OperandScales, Scale
from tir_passes.ir.views import Array, View
from tir_passes.support.errors import Refusal
from tir_passes.support.integer_math import ceil_div

_INPUT_ONE = 3 * 4096  # The scaled input that represents 1.0.
_SEGMENT_BITS = 9
_SATURATION_INPUT = 255 << _SEGMENT_BITS  # Both functions are constant from this input on.
_MAX_OPERAND_MULTIPLIER = 1 << 14  # The limit for an int16 operand of ADD.


def _make_segment_table() -> Tensor:
    """Return the intercepts and slopes of logistic(x) - 1/2 for x >= 0, with 25 fraction bits."""
    samples = 65536 / (1 + np.exp(-np.arange(513) * (1 << _SEGMENT_BITS) / _INPUT_ONE / 2))
    midpoint_errors = samples[1::2] - (samples[:-1:2] + samples[2::2]) / 2
    entries = np.rint(samples[:-1:2] + midpoint_errors / 2).astype(np.int32) - 32768
    entries[-1] = 32767
    slopes = np.diff(entries, append=entries[-1])
    return make_constant(
        np.stack([(entries - np.arange(256) * slopes) << _SEGMENT_BITS, slopes]).astype(np.int32), "lines"
    )


SEGMENT_TABLE = _make_segment_table()


def build_sigmoid_lut(activation: BuiltinActivation) -> Array:
    """Return the (base, slope) pairs of logistic(x) - 1/2 that an NPU without a table of its own interpolates."""
    assert SEGMENT_TABLE.data is not None
    intercepts, slopes = SEGMENT_TABLE.data
    entries = (intercepts >> _SEGMENT_BITS) + np.arange(256) * slopes
    values = np.concatenate([-entries[-1:], -entries[:0:-1], entries, entries[-1:]])
    lut = np.stack([values[:-1], np.diff(values)], axis=1).astype(np.int16)
    if activation == BuiltinActivation.SIGMOID:
        lut[0, 1] = lut[1, 1]  # As in Vela's table.
    return lut


@dataclass(frozen=True)
class _Sigmoid(Operator):
    """`scale` converts the input to units of 1/12288, `segments` is `SEGMENT_TABLE`, and the result is Q0.15.

    As in TFLite, the scaled input wraps at 32 bits, which requires an input scale above 5.3.
    """

    scale: Scale

    is_pointwise = True
    input_factor: ClassVar[int]  # tanh(x) = 2 * logistic(2x) - 1.
    output_offset: ClassVar[int]
    builtin_activation: ClassVar[BuiltinActivation]

    @classmethod
    def from_input_scale(cls, scale: float) -> Self:
        """Create the operator. Like TFLite, snap a `scale` within 0.07% of 2^-12 (tanh: also 2^-11) to it."""
        for multiplier in {3, 3 * cls.input_factor}:
            if abs(math.log2(scale * _INPUT_ONE / multiplier)) < 1e-3:
                return cls(Scale(multiplier, 0))
        shift = next((bits for bits in range(31) if scale * _INPUT_ONE * 2**bits > 32767 / 2), 31)
        return cls(Scale(min(int(scale * _INPUT_ONE * 2**shift), (1 << 31) - 1), shift))

    def add_to_graph(self, graph: GraphBuilder, x: Tensor, name: str) -> Tensor:
        return graph.apply_op(self, x, SEGMENT_TABLE, name=name, quantization=Quantization(2**-15, 0))

    @property
    def _output_range(self) -> tuple[int, int]:
        return 2 * self.output_offset - 32767, 32767

    @property
    def _result_shift(self) -> int:
        return 11 - self.input_factor

    def infer(self, x: Tensor, segments: Tensor) -> TensorType:
        if (
            x.dtype != "int16"
            or (segments.shape, segments.dtype) != (SEGMENT_TABLE.shape, SEGMENT_TABLE.dtype)
            or segments.data is None
        ):
            raise Refusal(f"{self.name} takes int16 values and its own table, not {x.dtype}. Import the model again.")
        return TensorType(x.shape, "int16")

    def compute(self, x: te.Tensor, segments: te.Tensor) -> te.Tensor:
        def rescale_input(*i: Any) -> Any:
            wrapped = rescale_expr(x(*i), *self.scale, Rounding.NATURAL).astype("int32")
            end = _SATURATION_INPUT // self.input_factor
            return clamp_expr(wrapped, (-end, end), "int32") * self.input_factor

        def compute_element(*i: Any) -> Any:
            magnitude = tirx.max(positions(*i), -positions(*i))
            interpolated = segments[0, magnitude >> _SEGMENT_BITS] + magnitude * segments[1, magnitude >> _SEGMENT_BITS]
            deviation = rescale_expr(interpolated, 1, self._result_shift, Rounding.NATURAL)
            return clamp_expr(
                deviation * tirx.Select(positions(*i) < 0, -1, 1) + self.output_offset, self._output_range, "int16"
            )

        positions = te.compute(x.shape, rescale_input, name="positions")
        return te.compute(x.shape, compute_element, name="sigmoid")

    @define_rule(
        "the input's scale is at most 5.3, or the NPU can reproduce TFLite's overflow beyond that (mostly up to 100)",
        "Calibrate the model again.",
    )
    def check_input_scale(self, x: Tensor, segments: Tensor) -> Iterator[str]:
        if self._may_overflow and not _find_wrap_emulation(self.scale):
            yield f"the input's scale is {self.scale.multiplier / (_INPUT_ONE << self.scale.shift):.4g}"

    @property
    def _may_overflow(self) -> bool:
        return self.scale.multiplier << 15 > 1 << 31 + self.scale.shift

    def lower(self, builder: LayerBuilder, x: View, segments: View) -> View:
        lut = None if builder.architecture.limits.has_activation_tables else build_sigmoid_lut(self.builtin_activation)
        activation: dict[str, Any] = {"builtin_activation": self.builtin_activation, "lut": lut}
        if not self._may_overflow:
            return alu.emit_rescale(builder, x, self.scale, **activation)
        emulation = _find_wrap_emulation(self.scale)
        assert emulation
        wrap_counts = alu.emit_rescale(builder, x, emulation.wrap_count_scale, rounding=Rounding.NATURAL)
        remainder = x
        for remaining in range(emulation.period, 0, -MAX_OPERAND_SCALE):
            operand_scales = OperandScales(Scale(), min(remaining, MAX_OPERAND_SCALE))
            remainder = alu.emit_binary(builder, Op.SUB, remainder, wrap_counts, operand_scales=operand_scales)
        return alu.emit_binary(
            builder,
            Op.ADD,
            remainder,
            wrap_counts,
            operand_scales=emulation.operand_scales,
            scale=emulation.scale,
            **activation,
        )


class _WrapEmulation(NamedTuple):
    """Parameters that emulate TFLite's 32-bit wraparound on the NPU, which saturates.

    For each wrap of 2^32, `period` is subtracted from the input. `period` is rounded up, so a weighted sum with the
    wrap count corrects the excess.
    """

    wrap_count_scale: Scale
    period: int
    operand_scales: OperandScales
    scale: Scale


@functools.cache
def _find_wrap_emulation(scale: Scale) -> _WrapEmulation | None:
    """Return parameters that reproduce TFLite's scaled input for every int16 value, or None."""
    modulus = 1 << 32 + scale.shift
    period = ceil_div(modulus, scale.multiplier)
    excess = (period - Fraction(modulus, scale.multiplier)).limit_denominator(_MAX_OPERAND_MULTIPLIER)
    wrap_count_scale = Scale(scale.multiplier, 32 + scale.shift)
    output_scale = quantize_scale(scale.multiplier / (excess.denominator << scale.shift))
    x = enumerate_dtype_values("int16").astype(np.int64)
    wrap_counts = apply_scale(x, *wrap_count_scale, Rounding.NATURAL)
    remainder = (x - period * wrap_counts).clip(*get_dtype_range("int16"))
    actual = apply_scale(
        remainder * excess.denominator + wrap_counts * excess.numerator, *output_scale, Rounding.DOUBLE
    )
    expected = apply_scale(x, *scale, Rounding.NATURAL).astype(np.int32)
    if period >> 16 or not np.array_equal(
        actual.clip(-_SATURATION_INPUT, _SATURATION_INPUT), expected.clip(-_SATURATION_INPUT, _SATURATION_INPUT)
    ):
        return None
    return _WrapEmulation(
        wrap_count_scale, period, OperandScales(Scale(excess.denominator), excess.numerator), output_scale
    )


@dataclass(frozen=True)
class Logistic(_Sigmoid, name="logistic"):
    """1 / (1 + exp(-x)) of int16 values. Like Vela, this assumes that the NPU's built-in equals TFLite's."""

    input_factor, output_offset, builtin_activation = 1, 1 << 14, BuiltinActivation.SIGMOID


@dataclass(frozen=True)
class Tanh(_Sigmoid, name="tanh"):
    """tanh(x) of int16 values. Like Vela, this assumes that the NPU's built-in equals TFLite's."""

    input_factor, output_offset, builtin_activation = 2, 0, BuiltinActivation.TANH
