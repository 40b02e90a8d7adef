"""Matrix products: fully connected layers and batched products of two feature maps."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te

from relay_patterns.emit.alternatives import emit_fastest
from relay_patterns.emit.alu import emit_binary, emit_shift_right
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.emit.copies import is_readable
from relay_patterns.emit.window_axis import LAYER_OVERHEAD_CYCLES, make_window_axes, to_feature_map_shape
from relay_patterns.ir.operator import define_rule
from relay_patterns.ir.tensor import NARROW_TYPES, Tensor, TensorType
from relay_patterns.ops.linear.conv_lowering import ConvLowering
from relay_patterns.ops.linear.weighted import MAX_WEIGHT, WeightedOperator, get_max_magnitude
from relay_patterns.shapes import broadcast_index, get_static_shape
from tir_passes.hardware.accelerator import MAX_EXTENT, Op, Rounding
from tir_passes.ir.layers import Scale, Weights
from tir_passes.ir.views import Array, View
from tir_passes.support.errors import Refusal

LIMB_BITS = 16  # Sums that exceed 32 bits are split into limbs of this width.
MAX_MULTI_LIMB_DEPTH = 16384
MAX_BYTE_PRODUCTS = 256  # A sum of this many products of an int16 and an int8 value is at most 2^30.
BURST_CYCLES = 4


@dataclass(frozen=True, kw_only=True)
class Dense(WeightedOperator, name="dense"):
    """`x` of shape (..., rows, depth) by `weights` of shape (..., channels, depth), which need not be constant.

    Leading axes broadcast. With weights of rank 2, `x` may have any rank.
    """

    def infer(self, x: Tensor, weights: Tensor, *output_stage: Tensor) -> TensorType:
        has_valid_ranks = len(weights.shape) >= 2 and len(x.shape) >= min(2, len(weights.shape) - 1) and weights.size
        batches = zip(x.shape[-3::-1], weights.shape[-3::-1], strict=False)
        if (
            not has_valid_ranks
            or x.shape[-1] != weights.shape[-1]
            or any(a != b and 1 not in (a, b) for a, b in batches)
        ):
            raise Refusal(
                f"{x.name} of shape {x.shape} cannot be multiplied by {weights.name} of shape {weights.shape}. "
                "Export the model again."
            )
        self.validate_output_stage(weights.shape[-2], *output_stage)
        return TensorType(_get_output_shape(x.shape, weights.shape), self.dtype)

    def compute(self, x: te.Tensor, weights: te.Tensor, bias: te.Tensor, *scales: te.Tensor) -> te.Tensor:
        shape, weight_shape = get_static_shape(x), get_static_shape(weights)
        k = te.reduce_axis((0, shape[-1]), "k")

        def compute_sum(*index: Any) -> Any:
            value = x[(*broadcast_index(index[:-1], shape[:-1]), k)]
            weight = weights[(*broadcast_index(index[:-2], weight_shape[:-2]), index[-1], k)]
            return te.sum(self.compute_product(value, weight, bias), axis=k)

        return self.requantize_sums(
            te.compute(_get_output_shape(shape, weight_shape), compute_sum, name="sums"), bias, *scales
        )

    def needs_partial_sums(self, weights: Tensor) -> bool:
        return weights.shape[-1] > MAX_EXTENT

    def flatten_weights(self, weights: Array) -> Array:
        return weights

    @define_rule(
        f"a product of two feature maps has operands of one type and a depth of at most {MAX_EXTENT}",
        "Quantize both operands to 8 bits.",
    )
    def check_feature_map_operands(self, x: Tensor, weights: Tensor, *output_stage: Tensor) -> Iterator[str]:
        if weights.data is None and weights.dtype != x.dtype:
            yield f"the operands are {x.dtype} and {weights.dtype}"
        if weights.data is None and x.shape[-1] > MAX_EXTENT:
            yield f"the depth is {x.shape[-1]}"

    @define_rule(
        "a product of two feature maps has 32-bit sums, or is int16 as in TFLite's BATCH_MATMUL, "
        f"with a depth of at most {MAX_MULTI_LIMB_DEPTH} and a scale below 0.5",
        "Quantize both operands to 8 bits.",
    )
    def check_feature_map_accumulator(self, x: Tensor, weights: Tensor, *output_stage: Tensor) -> Iterator[str]:
        arrays = [tensor.data for tensor in output_stage if tensor.data is not None]
        if weights.data is not None or len(arrays) < len(output_stage) or x.dtype not in NARROW_TYPES:
            return
        bits = self._get_accumulator_bits(x.dtype, x.shape[-1], arrays[0])
        if bits > 32 and not self._can_rescale_in_limbs(x, *arrays):
            yield f"a sum of {x.shape[-1]} products may need {bits} bits"

    def can_split_weights(self, x: Tensor, weights: Tensor, *output_stage: Tensor) -> bool:
        arrays = [tensor.data for tensor in output_stage if tensor.data is not None]
        return weights.dtype == "int16" and len(arrays) == len(output_stage) and self._can_rescale_in_limbs(x, *arrays)

    def _can_rescale_in_limbs(self, x: Tensor, *output_stage: Array) -> bool:
        scale = _get_uniform_scale(*output_stage)
        is_symmetric_int16 = x.dtype == self.dtype == "int16" and not (self.input_zero or self.weight_zero)
        has_reduced_scale = scale is not None and scale.multiplier < 1 << 15 and scale.shift >= LIMB_BITS
        has_natural_rounding = self.rounding == Rounding.NATURAL
        return is_symmetric_int16 and has_reduced_scale and has_natural_rounding and x.shape[-1] <= MAX_MULTI_LIMB_DEPTH

    def lower(self, builder: LayerBuilder, x: View, weights: View, *output_stage: View) -> View:
        out = builder.allocate_tensor(_get_output_shape(x.shape, weights.shape), self.dtype)
        if math.prod(weights.shape[:-2]) == 1:
            matrix = builder.reshape_view(weights, weights.shape[-2:])
            self._lower_single_matrix(builder, x, matrix, out, *output_stage)
        elif weights.buffer.data is None and x.shape[:-2] == weights.shape[:-2]:
            x, weights, destination = (_flatten_batch_axes(builder, view) for view in (x, weights, out))
            self._lower_dynamic_weights(builder, x, weights, destination, *output_stage)
        else:
            for index in np.ndindex(out.shape[:-2]):
                left, right = (view[broadcast_index(index, view.shape[:-2])] for view in (x, weights))
                self._lower_single_matrix(builder, left, right, out[index], *output_stage)
        return out

    def _lower_single_matrix(
        self, builder: LayerBuilder, x: View, weights: View, out: View, *output_stage: View
    ) -> None:
        if weights.buffer.data is None:
            x, weights, out = (
                builder.reshape_view(operand, (1, math.prod(operand.shape[:-1]), operand.shape[-1]))
                for operand in (x, weights, out)
            )
            self._lower_dynamic_weights(builder, x, weights, out, *output_stage)
        else:
            x, out = (builder.reshape_view(view, (1, *to_feature_map_shape(view.shape))) for view in (x, out))
            layer_weights = self.make_layer_weights(weights.to_array()[:, None, None], *output_stage)
            if np.abs(layer_weights.values.astype(np.int32)).max() > MAX_WEIGHT:
                self._lower_int16_weights(builder, x, layer_weights, out)
            else:
                axes = make_window_axes(x.shape, (1, 1))
                self.make_conv_lowering(builder).emit_convolution(x, out, layer_weights, axes)

    def _lower_int16_weights(self, builder: LayerBuilder, x: View, weights: Weights, out: View) -> None:
        """Convolve with the high and the low bytes of `weights`, and combine the sums in two limbs."""
        high_bytes, low_bytes = np.divmod(weights.values.astype(np.int32) + 128, 256)
        lowering = ConvLowering(builder, 0, 0, Rounding.NATURAL, None)
        unit_stage = np.tile([[0], [1], [0]], len(weights.values))
        high_terms, low_terms = [], []
        for start in range(0, x.shape[-1], MAX_BYTE_PRODUCTS):
            index = *[slice(None)] * 3, slice(start, start + MAX_BYTE_PRODUCTS)
            for values, shift in ((high_bytes, 8), (low_bytes - 128, 0)):
                sums = builder.allocate_tensor(out.shape, "int32")
                byte_weights = Weights(values[index].astype(np.int16), *unit_stage)
                lowering.emit_convolution(x[index], sums, byte_weights, make_window_axes(x.shape, (1, 1)))
                high_terms.append(emit_shift_right(builder, sums, LIMB_BITS - shift))
                rounded_sums = emit_binary(builder, Op.SHL, high_terms[-1], LIMB_BITS - shift)
                remainders = emit_binary(builder, Op.SUB, sums, rounded_sums)
                low_terms.append(emit_binary(builder, Op.SHL, remainders, shift) if shift else remainders)
        emit_sum = functools.partial(emit_binary, builder, Op.ADD)
        high, low = functools.reduce(emit_sum, high_terms), functools.reduce(emit_sum, low_terms)
        value, carry = _rescale_in_limbs(builder, high, low, Scale(int(weights.multiplier[0]), int(weights.shift[0])))
        builder.emit_layer(Op.ADD, value[0], out[0], ifm2=carry[0], **self._get_output_fields(builder))

    def _lower_dynamic_weights(
        self, builder: LayerBuilder, x: View, weights: View, out: View, *output_stage: View
    ) -> None:
        """Multiply (batch, rows, depth) by (batch, channels, depth)."""
        lowerings = [self._lower_elementwise]
        bias, multiplier, shift = (view.to_array() for view in output_stage)
        # The 48-bit accumulators of an int16 product take only a short multiplier, and no bias.
        scale = _get_uniform_scale(bias, multiplier, shift)
        fits_scale = scale and scale.multiplier.bit_length() <= builder.architecture.limits.wide_multiplier_bits
        if Op.MATMUL in builder.architecture.limits.operations and (x.itemsize == 1 or fits_scale):
            lowerings.insert(0, self._lower_natively)
        emit_fastest(builder, lowerings, x, weights, out, *output_stage)

    def _lower_natively(self, builder: LayerBuilder, x: View, weights: View, out: View, *output_stage: View) -> None:
        bias, multiplier, shift = (np.broadcast_to(view.to_array(), out.shape[2]) for view in output_stage)
        scale = _get_uniform_scale(bias, multiplier, shift)
        sums = out if scale else builder.allocate_tensor(out.shape, "int32")
        fields = self._get_output_fields(builder) | {"scale": scale} if scale else {}
        fields |= {"ifm_zero_point": self.input_zero, "ifm2_zero_point": self.weight_zero}
        x, weights = (view if is_readable(view) else builder.emit_copy(view) for view in (x, weights))
        for batch in (slice(index, index + 1) for index in range(out.shape[0])):
            builder.emit_layer(Op.MATMUL, x[batch], sums[batch], ifm2=weights[batch], **fields)
        if not scale:
            self._emit_channel_scales(builder, sums, out, bias, multiplier, shift)

    def _get_output_fields(self, builder: LayerBuilder) -> dict[str, Any]:
        clamp = self.make_conv_lowering(builder).clamp
        return {"ofm_zero_point": self.output_zero, "rounding": self.rounding, "clamp": clamp}

    def _emit_channel_scales(
        self, builder: LayerBuilder, sums: View, out: View, bias: Array, multiplier: Array, shift: Array
    ) -> None:
        biased = emit_binary(builder, Op.ADD, sums, builder.make_constant(bias.astype(np.int32)))
        self.make_conv_lowering(builder).emit_output_stage(biased, out, multiplier, shift)

    def _lower_elementwise(self, builder: LayerBuilder, x: View, weights: View, out: View, *output_stage: View) -> None:
        """Multiply elementwise and then reduce, for a MAC array that accepts only encoded constant weights."""
        bias, multiplier, shift = (np.broadcast_to(view.to_array(), out.shape[2]) for view in output_stage)
        scale, output_fields = _get_uniform_scale(bias, multiplier, shift), self._get_output_fields(builder)
        if scale and self._get_accumulator_bits(x.dtype, x.shape[2], bias) > 32:
            high, low = (builder.allocate_tensor(out.shape, "int32") for _ in range(2))
            for high_products, destination in self._emit_products(builder, x, weights, high, LIMB_BITS):
                builder.emit_layer(Op.REDUCE_SUM, high_products, destination)
            low_half_weights = Weights(
                np.tile(np.array([1, 0], np.int16), (1, 1, 1, x.shape[2])), *np.array([[0], [1], [0]])
            )
            for value, destination in self._emit_products(builder, x, weights, low):
                builder.emit_layer(
                    Op.CONV,
                    value.reinterpret("int16"),
                    destination,
                    weights=low_half_weights,
                    rounding=Rounding.NATURAL,
                )
            value, carry = _rescale_in_limbs(builder, high, low, scale)
            builder.emit_layer(Op.ADD, value, out, ifm2=carry, **output_fields)
        elif scale:
            for products, destination in self._emit_products(builder, x, weights, out):
                builder.emit_layer(Op.REDUCE_SUM, products, destination, scale=scale, **output_fields)
        else:
            sums = builder.allocate_tensor(out.shape, "int32")
            for products, destination in self._emit_products(builder, x, weights, sums):
                builder.emit_layer(Op.REDUCE_SUM, products, destination)
            self._emit_channel_scales(builder, sums, out, bias, multiplier, shift)

    def _emit_products(
        self, builder: LayerBuilder, x: View, weights: View, sums: View, shift: int = 0
    ) -> Iterator[tuple[View, View]]:
        """Yield, for each vector of one operand, its products with the other and the view for their sums."""
        full_operand, sliced_operand, zero_points = x, weights, (self.input_zero, self.weight_zero)
        # Iterating over the rows of `x` writes contiguous sums; iterating over columns costs one burst per sum.
        if (x.shape[1] - weights.shape[1]) * 2 * LAYER_OVERHEAD_CYCLES < sums.size * BURST_CYCLES:
            full_operand, sliced_operand, zero_points, sums = (
                sliced_operand,
                full_operand,
                zero_points[::-1],
                sums.transpose((0, 2, 1)),
            )
        sliced_operand = (
            sliced_operand if is_readable(sliced_operand) else builder.emit_copy(sliced_operand)
        )  # Copy once, not per vector.
        dtype = "int16" if self._get_max_product(x.dtype) >> shift < 1 << 15 else "int32"
        for i in range(sliced_operand.shape[1]):
            products = builder.emit_layer(
                Op.MUL,
                full_operand,
                builder.allocate_tensor(full_operand.shape, dtype),
                ifm2=sliced_operand[:, i : i + 1],
                ifm_zero_point=zero_points[0],
                ifm2_zero_point=zero_points[1],
                scale=Scale(1, shift),
                rounding=Rounding.NATURAL,
            )
            yield products, sums[:, :, i : i + 1]

    def _get_max_product(self, dtype: str) -> int:
        return get_max_magnitude(dtype, self.input_zero) * get_max_magnitude(dtype, self.weight_zero)

    def _get_accumulator_bits(self, dtype: str, depth: int, bias: Array) -> int:
        return (self._get_max_product(dtype) * depth + int(np.abs(bias.astype(np.int64)).max())).bit_length() + 1


def _get_uniform_scale(bias: Array, multiplier: Array, shift: Array) -> Scale | None:
    """Return the scale of a per-tensor output stage without a bias, or None for any other stage."""
    return None if bias.any() or np.ptp(multiplier) or np.ptp(shift) else Scale(int(multiplier[0]), int(shift[0]))


def _rescale_in_limbs(builder: LayerBuilder, high: View, low: View, scale: Scale) -> tuple[View, View]:
    """Return two int32 feature maps whose sum is `(high * 2**LIMB_BITS + low) * multiplier >> shift`.

    This is long multiplication with natural rounding: each step splits off the lowest limb, and keeps only the carry of
    its product.
    """
    remaining, carry = low, None
    for shifted_bits in range(0, scale.shift, LIMB_BITS):
        bits = min(LIMB_BITS, scale.shift - shifted_bits)
        upper = emit_shift_right(builder, remaining, bits)
        product = emit_binary(
            builder,
            Op.MUL,
            emit_binary(builder, Op.SUB, remaining, emit_binary(builder, Op.SHL, upper, bits)),
            scale.multiplier,
        )
        if carry:
            product = emit_binary(builder, Op.ADD, product, carry)
        if shifted_bits + bits < scale.shift:  # Only the last step rounds; this offset makes the others floor.
            product = emit_binary(builder, Op.SUB, product, 1 << (bits - 1))
        carry = emit_shift_right(builder, product, bits)
        remaining = upper if shifted_bits else emit_binary(builder, Op.ADD, upper, high)
    assert carry
    saturated = emit_binary(
        builder, Op.ADD, remaining, 0, "int16"
    )  # Larger values saturate the output, and could overflow here.
    return emit_binary(builder, Op.MUL, saturated, scale.multiplier, "int32"), carry


def _get_output_shape(x: tuple[int, ...], weights: tuple[int, ...]) -> tuple[int, ...]:
    return (*np.broadcast_shapes(x[:-2], weights[:-2]), *x[-2:-1], weights[-2])


def _flatten_batch_axes(builder: LayerBuilder, x: View) -> View:
    return builder.reshape_view(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))
