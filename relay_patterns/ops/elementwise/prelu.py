"""ReLU with a learned slope for negative values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from relay_patterns.emit import alu
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.emit.window_axis import to_feature_map_shape
from relay_patterns.ir.fixed_point import apply_scale, enumerate_dtype_values, get_dtype_range, quantize_scale
from relay_patterns.ir.tensor import BYTE_TYPES, Quantization
from relay_patterns.ops.elementwise.pointwise import ArithmeticOps
from relay_patterns.ops.elementwise.unary import Rectifier
from relay_patterns.ops.linear.weighted import MAX_WEIGHT
from tir_passes.hardware.accelerator import Op, Rounding
from tir_passes.ir.layers import Scale, Weights, Window
from tir_passes.ir.views import Array, View

_MAX_ATTEMPTS = 12


@dataclass(frozen=True)
class Prelu(Rectifier, name="prelu"):
    """`x * above` at or above the zero point, and `x * slopes * below` below it."""

    input_zero: int
    slope_zero: int
    zero: int
    above: Scale
    below: Scale

    @classmethod
    def from_quantization(cls, x: Quantization, slopes: Quantization, result: Quantization) -> Self:
        above, below = quantize_scale(x.scale / result.scale), quantize_scale(x.scale * slopes.scale / result.scale)
        return cls(x.zero_point, slopes.zero_point, result.zero_point, above, below)

    def apply_formula(self, ops: ArithmeticOps, x: Any, slope: Any) -> Any:
        x = x - self.input_zero
        below = ops.scale(x * (slope - self.slope_zero), *self.below, Rounding.DOUBLE)
        return self._select_by_sign(ops, x, below)

    def lower(self, builder: LayerBuilder, x: View, slopes: View) -> View:
        is_per_channel = slopes.buffer.data is not None and slopes.shape[-1:] == x.shape[-1:] == (slopes.size,)
        if is_per_channel and x.dtype in BYTE_TYPES:
            multiplier_bits = builder.architecture.limits.multiplier_bits
            for clamp_input in (False, True):
                if weights := self._find_two_tap_weights(
                    slopes.to_array().reshape(-1), x.dtype, clamp_input, multiplier_bits
                ):
                    return self._lower_two_taps(
                        builder, builder.reshape_view(x, to_feature_map_shape(x.shape)), weights, clamp_input
                    )
        negative, zero_points = self._emit_negative_part(builder, x), (self.input_zero, self.slope_zero)
        if slopes.dtype != x.dtype:
            # The casts subtract any 8-bit zero point that the product of int16 operands cannot.
            keeps_zero_points = builder.architecture.limits.has_int16_zero_points
            x_zero, slope_zero = (
                0 if keeps_zero_points or view.itemsize > 1 else zero_point
                for view, zero_point in zip((x, slopes), zero_points, strict=True)
            )
            negative = alu.emit_widening_cast(builder, negative, "int16", x_zero)
            slopes = alu.emit_widening_cast(builder, slopes, "int16", slope_zero)
            zero_points = self.input_zero - x_zero, self.slope_zero - slope_zero
        below = alu.emit_binary(
            builder, Op.MUL, negative, slopes, x.dtype, zero_points, scale=self.below, ofm_zero_point=self.zero
        )
        above = self._make_positive_op(x.dtype).lower(builder, x)
        return self._combine_parts(builder, Op.ADD, above, below, self.zero)

    def _emit_negative_part(self, builder: LayerBuilder, x: View) -> View:
        return alu.emit_unary(builder, Op.MAX_POOL, x, clamp=(get_dtype_range(x.dtype)[0], self.input_zero))

    def _lower_two_taps(self, builder: LayerBuilder, x: View, weights: Weights, clamp_input: bool) -> View:
        """Emit one depthwise kernel that combines each row of `x`, or of its negative part, with its ReLU."""
        rows = builder.allocate_tensor((2 * x.shape[0], *x.shape[1:]), x.dtype)
        builder.emit_copy(self._emit_negative_part(builder, x) if clamp_input else x, rows[0::2])
        builder.emit_copy(self._make_positive_op(x.dtype).lower(builder, x), rows[1::2])
        fields: dict[str, Any] = {
            "window": Window((2, 1), (2, 1)),
            "ifm_zero_point": self.input_zero,
            "ofm_zero_point": self.zero,
        }
        return builder.emit_layer(
            Op.DEPTHWISE, rows, builder.allocate_tensor(x.shape, x.dtype), weights=weights, **fields
        )

    def _find_two_tap_weights(
        self, slopes: Array, dtype: str, clamp_input: bool, multiplier_bits: int
    ) -> Weights | None:
        """Return weights that are exact for every input of every channel, or None if no candidate is."""
        values = enumerate_dtype_values(dtype)
        slopes, channels = np.unique(slopes, return_inverse=True)
        expected = self.evaluate_numpy(values, slopes[:, None])
        first_tap = values.astype(np.int64) - self.input_zero
        first_tap = first_tap.clip(max=0) if clamp_input else first_tap
        second_tap = self._make_positive_op(dtype).evaluate_numpy(values).astype(np.int64) - self.zero
        parameters = np.zeros((4, len(slopes), 1), np.int64)
        is_unsolved = np.ones(len(slopes), bool)
        for candidate in self._generate_candidates(
            slopes.astype(np.int64) - self.slope_zero, clamp_input, multiplier_bits
        ):
            a, b, multiplier, shift = candidate[:, is_unsolved]
            results = apply_scale(a * first_tap + b * second_tap, multiplier, shift, Rounding.DOUBLE) + self.zero
            parameters[:, is_unsolved] = a, b, multiplier, shift
            is_unsolved[is_unsolved] = (results.clip(*get_dtype_range(dtype)) != expected[is_unsolved]).any(axis=1)
            if not is_unsolved.any():
                a, b, multiplier, shift = parameters[:, channels, 0]
                taps = np.stack([a, b], axis=1)[:, :, None, None].astype(np.int16)
                return Weights(taps, b * (self.input_zero - self.zero), multiplier, shift)
        return None

    def _generate_candidates(self, slopes: Array, clamp_input: bool, multiplier_bits: int) -> Iterator[Array]:
        """Yield both weights, the multiplier and the shift for each slope.

        The first weight gives negative inputs their exact factor. The second only has to reproduce the ReLU value,
        minus the first tap's contribution, to within half a quantization step.
        """
        above, below = (scale.multiplier / 2**scale.shift for scale in (self.above, self.below))
        yield np.broadcast_to(np.array([0, 1, 1, 0])[:, None, None], (4, len(slopes), 1))
        if not (above and below):
            return
        factors = (np.where(slopes, slopes, 1) * below)[:, None]
        gains = np.ones_like(factors) if clamp_input else 1 - factors / above
        magnitudes = np.arange(1, MAX_WEIGHT + 1)
        a, scales = np.sign(factors) * magnitudes, np.abs(factors) / magnitudes
        b = np.rint(gains / scales).clip(-MAX_WEIGHT, MAX_WEIGHT)
        # Use TFLite's shift if the multiplier allows, since the first of the two roundings depends on it.
        shifts = np.minimum(self.below.shift, multiplier_bits - np.frexp(scales)[1]).clip(0)
        candidates = np.array(
            [a, b, np.ceil(np.ldexp(scales, shifts)).clip(max=2**multiplier_bits - 1), shifts]
        ).astype(np.int64)
        for column in np.argsort(np.abs(b * scales - gains), axis=1, kind="stable").T[:_MAX_ATTEMPTS]:
            yield candidates[:, np.arange(len(slopes)), column, None]
