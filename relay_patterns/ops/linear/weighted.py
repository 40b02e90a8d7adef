"""The arguments, output stage and limits that convolutions and matrix products share."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tvm import te

from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.ir.fixed_point import (
    clamp_expr,
    get_dtype_range,
    quantize_scale,
    reduce_multiplier,
    rescale_expr,
    to_int_expr,
)
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.operator import Operator, define_rule
from relay_patterns.ir.tensor import NARROW_TYPES, Tensor
from relay_patterns.ops.linear.conv_lowering import ConvLowering
from relay_patterns.target import get_current_architecture
from tir_passes.hardware.accelerator import Rounding
from tir_passes.ir.layers import Weights
from tir_passes.ir.views import Array, View
from tir_passes.support.errors import Refusal

MAX_WEIGHT = 255
MAX_SHIFT = 63


@define_rule("the input is int8, uint8 or int16", "Quantize this part of the model to 8 or 16 bits.")
def check_input_dtype(op: Operator, x: Tensor, *other_args: Tensor) -> Iterator[str]:
    if x.dtype not in NARROW_TYPES:
        yield f"the input is {x.dtype}"


def quantize_channel_scales(factors: ArrayLike, *, reduce_to_int16: bool = False) -> tuple[Tensor, Tensor]:
    """Return the `multiplier` and `shift` arguments for per-tensor or per-channel real `factors`.

    `reduce_to_int16` reduces the multipliers to 16 bits, as TFLite does for int64 sums, which it rounds as
    `Rounding.NATURAL`.
    """
    scales = [quantize_scale(factor) for factor in np.ravel(factors).tolist()]
    if reduce_to_int16:
        # With a shift below 16, every nonzero result saturates.
        scales = [scale if scale.shift < 16 else reduce_multiplier(scale) for scale in scales]
    multiplier, shift = np.array(scales, np.int32).T
    return make_constant(multiplier.copy(), "multiplier"), make_constant(shift.astype(np.int8), "shift")


def check_shifts(shifts: ArrayLike) -> None:
    for bits in (np.asarray(shifts).min(), np.asarray(shifts).max()):
        if not 0 <= bits <= MAX_SHIFT:
            raise Refusal(f"A scale shifts by {bits} bits, outside 0 to {MAX_SHIFT}. Calibrate the model again.")


def subtract_zero_point(value: Any, zero_point: int, dtype: str) -> Any:
    """Cast the TE expression `value` to `dtype`, and subtract `zero_point`."""
    return value.astype(dtype) - to_int_expr(zero_point, dtype)


def get_max_magnitude(dtype: str, zero_point: int) -> int:
    low, high = get_dtype_range(dtype)
    return max(zero_point - low, high - zero_point)


def _get_max_bias(bias: Array) -> int:
    return int(np.abs(bias.astype(np.int64)).max())


@dataclass(frozen=True, kw_only=True)
class WeightedOperator(Operator):
    """`clamp(((sum((x - input_zero) * (weights - weight_zero)) + bias) * multiplier >> shift) + output_zero)`

    The arguments are `x`, `weights`, `bias`, `multiplier` and `shift`. The last three hold one value, or one for each
    output channel. Sums have the type of the bias: int32 or int64.
    """

    dtype: str
    input_zero: int = 0
    weight_zero: int = 0
    output_zero: int = 0
    rounding: Rounding = Rounding.DOUBLE
    clamp: tuple[int, int] | None = None

    check_input = check_input_dtype

    @abstractmethod
    def needs_partial_sums(self, weights: Tensor) -> bool:
        """Return whether the lowering accumulates partial sums in int32 feature maps."""

    def can_split_weights(self, x: Tensor, weights: Tensor, *output_stage: Tensor) -> bool:
        """Return whether the lowering can multiply by the two bytes of int16 weights separately."""
        return False

    def flatten_weights(self, weights: Array) -> Array:
        """Return `weights` with one row for each sum."""
        return weights.reshape(len(weights), -1)

    @define_rule(
        "the output is int8, uint8 or int16, or int32 without a zero point or a clamp",
        "Quantize the output to 8 or 16 bits.",
    )
    def check_output(self, *args: Tensor) -> Iterator[str]:
        if self.dtype not in (*NARROW_TYPES, "int32"):
            yield f"the output is {self.dtype}"
        elif self.dtype == "int32" and (self.output_zero or self._clamp):
            yield f"the int32 output has zero point {self.output_zero} and clamp {self._clamp}"

    @define_rule("the bias and the scales are constant", "Freeze the model's variables before converting it.")
    def check_constant_output_stage(self, x: Tensor, weights: Tensor, *output_stage: Tensor) -> Iterator[str]:
        yield from (f"{tensor.name} is computed at run time" for tensor in output_stage if tensor.data is None)

    @define_rule(
        f"weights minus their zero point are within ±{MAX_WEIGHT}, except in an int16 BATCH_MATMUL",
        "Quantize the weights to 8 bits.",
    )
    def check_weight_range(self, x: Tensor, weights: Tensor, *output_stage: Tensor) -> Iterator[str]:
        if weights.data is not None and weights.size and not self.can_split_weights(x, weights, *output_stage):
            max_magnitude = max(int(weights.data.max()) - self.weight_zero, self.weight_zero - int(weights.data.min()))
            if max_magnitude > MAX_WEIGHT:
                yield f"a weight has magnitude {max_magnitude}"

    @define_rule(
        "a sum of products fits 32 bits, or 40 bits for an int16 input with a kernel that fits one layer",
        "Split the operator into several with fewer weights each.",
    )
    def check_accumulator_range(self, x: Tensor, weights: Tensor, bias: Tensor, *scales: Tensor) -> Iterator[str]:
        if weights.data is None or bias.data is None or x.dtype not in NARROW_TYPES:
            return
        if self.can_split_weights(x, weights, bias, *scales):
            return
        max_sum, max_bias = self._get_max_sum(x, weights.data), _get_max_bias(bias.data)
        if self.needs_partial_sums(weights):
            bound, accumulator_bits = max_sum + max_bias, 32
        else:
            bound, accumulator_bits = max_sum, 40 if x.dtype == "int16" else 32
        if bound.bit_length() >= accumulator_bits:
            yield f"a sum may need {bound.bit_length() + 1} bits"

    @define_rule(
        "an int64 bias and a sum of products fit 32 bits, unless the input is int16 and multipliers have 15 bits",
        "Quantize the bias to int32, or the scales to 16 bits.",
        applies_to=lambda limits: limits.wide_multiplier_bits < limits.multiplier_bits,
    )
    def check_narrow_accumulator_range(
        self, x: Tensor, weights: Tensor, bias: Tensor, multiplier: Tensor, shift: Tensor
    ) -> Iterator[str]:
        if bias.dtype != "int64" or bias.data is None or multiplier.data is None or x.dtype not in NARROW_TYPES:
            return
        multiplier_bits = int(multiplier.data.max()).bit_length()
        if x.dtype != "int16" or multiplier_bits > get_current_architecture().limits.wide_multiplier_bits:
            max_sum = 0 if weights.data is None else self._get_max_sum(x, weights.data)
            if (bit_count := max(max_sum, _get_max_bias(bias.data)).bit_length() + 1) > 32:
                yield f"sums need {bit_count} bits, with an {x.dtype} input and {multiplier_bits}-bit multipliers"

    def _get_max_sum(self, x: Tensor, weights: Array) -> int:
        magnitudes = np.abs(self.flatten_weights(weights).astype(np.int32) - self.weight_zero)
        return int(magnitudes.sum(axis=-1).max()) * get_max_magnitude(x.dtype, self.input_zero)

    @define_rule("the bias fits 40 bits", "Calibrate the model again: a bias is far larger than its scale allows.")
    def check_bias_range(self, x: Tensor, weights: Tensor, bias: Tensor, *scales: Tensor) -> Iterator[str]:
        if bias.data is not None:
            extremes = {int(bias.data.min()), int(bias.data.max())}
            yield from (f"a bias is {value}" for value in extremes if not -(1 << 39) <= value < 1 << 39)

    @property
    def _clamp(self) -> tuple[int, int] | None:
        return None if self.clamp == get_dtype_range(self.dtype) else self.clamp

    def validate_output_stage(self, channel_count: int, *output_stage: Tensor) -> None:
        for tensor in output_stage:
            if tensor.shape not in ((1,), (channel_count,)):
                raise Refusal(
                    f"{tensor.name} has shape {tensor.shape}, but there are {channel_count} output channels. "
                    "Export the model again."
                )
        if output_stage[-1].data is not None:
            check_shifts(output_stage[-1].data)

    def compute_product(self, value: Any, weight: Any, bias: te.Tensor) -> Any:
        # One product fits 32 bits even where the sum does not, and a Cortex-M multiplies those faster.
        return (
            subtract_zero_point(value, self.input_zero, "int32")
            * subtract_zero_point(weight, self.weight_zero, "int32")
        ).astype(bias.dtype)

    def requantize_sums(self, sums: te.Tensor, *output_stage: te.Tensor) -> te.Tensor:
        def compute_element(*index: Any) -> Any:
            bias, multiplier, shift = (tensor[index[-1] if int(tensor.shape[0]) > 1 else 0] for tensor in output_stage)
            scaled = rescale_expr(sums[index] + bias, multiplier, shift, self.rounding)
            return clamp_expr(
                scaled + to_int_expr(self.output_zero), self.clamp or get_dtype_range(self.dtype), self.dtype
            )

        return te.compute(sums.shape, compute_element, name="requantized")

    def make_conv_lowering(self, builder: LayerBuilder) -> ConvLowering:
        return ConvLowering(builder, self.input_zero, self.output_zero, Rounding(self.rounding), self._clamp)

    def make_layer_weights(self, values: Array, *output_stage: View) -> Weights:
        """Return `Weights` for OHWI `values`, subtracting their zero point."""
        per_channel = (np.broadcast_to(view.to_array().astype(np.int64), len(values)) for view in output_stage)
        return Weights(values.astype(np.int16) - np.int16(self.weight_zero), *per_channel)
