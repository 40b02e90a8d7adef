"""The index of the maximum or minimum along an axis."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from tvm import te, tirx

from relay_patterns.emit import alu
from relay_patterns.emit.alternatives import emit_fastest
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.emit.window_axis import to_feature_map_shape
from relay_patterns.ir.fixed_point import get_dtype_range
from relay_patterns.ir.operator import Operator, define_rule
from relay_patterns.ir.tensor import BYTE_TYPES, Tensor, TensorType
from relay_patterns.ops.linear.weighted import check_input_dtype
from relay_patterns.ops.reductions.reduction import ReduceMax, ReduceMin
from relay_patterns.shapes import Permutation
from tir_passes.hardware.accelerator import MAX_OPERAND_SCALE, Op, Rounding
from tir_passes.ir.layers import OperandScales, Scale, Weights, Window
from tir_passes.ir.views import View
from tir_passes.support.errors import Refusal

MAX_LENGTH = 1 << 15
_MAX_PACKED_LENGTH = 128
_INDEX_SHIFT = 16  # ARGMAX_X leaves the index above this many bits of the value.


@dataclass(frozen=True)
class _ArgReduction(Operator):
    axis: int  # Non-negative.
    dtype: str = "int32"

    reduction: ClassVar[type[ReduceMax | ReduceMin]]
    sign: ClassVar[int]
    check_input = check_input_dtype

    def infer(self, x: Tensor) -> TensorType:
        if self.dtype not in ("int32", "int64"):
            raise Refusal(f"A position cannot be {self.dtype}. Make it int32 or int64.")
        return TensorType(self.reduction(axes=(self.axis,)).infer(x).shape, self.dtype)

    def permute_axes(self, order: Permutation) -> Operator | None:
        return replace(self, axis=order.index(self.axis))

    def get_dropped_axes(self) -> tuple[int, ...]:
        return (self.axis,)

    def compute(self, x: te.Tensor) -> te.Tensor:
        extremes, length = self.reduction(axes=(self.axis,)).compute(x), int(x.shape[self.axis])
        k = te.reduce_axis((0, length), "k")

        def find_first_index(*i: Any) -> Any:
            is_extreme = x(*i[: self.axis], k, *i[self.axis :]) == extremes(*i)
            return te.min(tirx.Select(is_extreme, k.var, length - 1).astype(self.dtype), axis=k)

        return te.compute(extremes.shape, find_first_index, name="position")

    @define_rule(f"at most {MAX_LENGTH} elements are compared for each result", "Split the axis into groups.")
    def check_axis_length(self, x: Tensor) -> Iterator[str]:
        if x.shape[self.axis] > MAX_LENGTH:
            yield f"{x.shape[self.axis]} elements are compared"

    def lower(self, builder: LayerBuilder, x: View) -> View:
        lowerings = []
        if Op.ARGMAX_X in builder.architecture.limits.operations:
            lowerings.append(self._lower_natively)
            if 0 < self.axis == len(x.shape) - 1 and x.shape[-2] > 1:
                lowerings.append(self._lower_transposed)
        return emit_fastest(builder, [*lowerings, self._lower_with_keys], x)

    def _lower_transposed(self, builder: LayerBuilder, x: View) -> View:
        """Exchange the last two axes first, since a pooling kernel of depth 1 uses one lane of its micro-block."""
        x = builder.reshape_view(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))
        return replace(self, axis=1)._lower_natively(builder, builder.emit_copy(x.transpose((0, 2, 1))))

    def _lower_natively(self, builder: LayerBuilder, x: View) -> View:
        if self.sign < 0:
            x = alu.emit_binary(builder, Op.SUB, sum(get_dtype_range(x.dtype)), x)  # Reverses the order of all values.
        length, inner_size = x.shape[self.axis], math.prod(x.shape[self.axis + 1 :])
        x = builder.reshape_view(x, (x.size // (length * inner_size), length, inner_size))
        indices = builder.allocate_tensor((x.shape[0], 1, inner_size), "int32")
        fields = {"window": Window((1, length)), "scale": Scale(1, _INDEX_SHIFT), "rounding": Rounding.FLOOR}
        builder.emit_layer(Op.ARGMAX_X, x, indices, **fields)
        if self.dtype == "int32":
            return indices
        if inner_size > 1:  # Otherwise copy elimination lets the kernel write the low words directly.
            halves = builder.reshape_view(indices, (x.shape[0], inner_size, 1)).reinterpret("int16")
            return self._emit_index(builder, halves, 1, 0, 0)
        words = builder.allocate_tensor((indices.size, 2), "int32")
        builder.emit_copy(builder.reshape_view(indices, (indices.size,)), words[:, 0])
        builder.emit_fill(words[:, 1], 0)
        return words.reinterpret(self.dtype)

    def _lower_with_keys(self, builder: LayerBuilder, x: View) -> View:
        """Reduce int16 keys whose low bits hold the reversed index, so that ties select the first index."""
        x = x.transpose([*(axis for axis in range(len(x.shape)) if axis != self.axis), self.axis])
        x = builder.reshape_view(x, to_feature_map_shape(x.shape))
        length = x.shape[2]
        reversed_indices = np.arange(length)[::-1]
        if x.dtype in BYTE_TYPES and length <= _MAX_PACKED_LENGTH:  # The value fits the key's high byte.
            offsets = reversed_indices - 128 * (self.sign * (get_dtype_range(x.dtype)[0] + 128) + (self.sign < 0))
            weights = Weights(
                np.full((length, 1, 1, 1), 128 * self.sign, np.int16), offsets, *_make_uniform_scales(length, 2, 0)
            )
            keys = builder.emit_layer(Op.DEPTHWISE, x, builder.allocate_tensor(x.shape, "int16"), weights=weights)
            return self._decode_index(
                builder, reduce_channels(builder, ReduceMax, keys).reinterpret("uint8"), length, 1
            )
        lesser, greater = (x, reduce_channels(builder, self.reduction, x))[:: self.sign]
        non_extreme_mask = alu.emit_binary(builder, Op.SUB, lesser, greater, "int16", clamp=(-1, 0))
        # A losing key is at most 0 and a winning key at least 0, so the maximum is a winning key.
        penalty = OperandScales(Scale(MAX_OPERAND_SCALE), 1)
        keys = alu.emit_binary(
            builder,
            Op.ADD,
            non_extreme_mask,
            builder.make_constant(reversed_indices.astype(np.int16)),
            operand_scales=penalty,
        )
        return self._decode_index(builder, reduce_channels(builder, ReduceMax, keys), length, 0)

    def _decode_index(self, builder: LayerBuilder, keys: View, length: int, shift: int) -> View:
        """Decode the reversed index in channel 0 of `keys`."""
        return self._emit_index(builder, keys, -1, (length - 1) << shift, shift)

    def _emit_index(self, builder: LayerBuilder, keys: View, factor: int, offset: int, shift: int) -> View:
        """Emit `(factor * keys[..., 0] + offset) >> shift`. An int64 result adds a channel of zeros."""
        word_count = np.dtype(self.dtype).itemsize // 4
        values, bias = np.zeros((word_count, 1, 1, keys.shape[2]), np.int16), np.zeros(word_count, np.int64)
        values[0, 0, 0, 0], bias[0] = factor, offset
        weights = Weights(values, bias, *_make_uniform_scales(word_count, 1, shift))
        result = builder.allocate_tensor((*keys.shape[:2], word_count), "int32")
        return builder.emit_layer(Op.CONV, keys, result, weights=weights, rounding=Rounding.NATURAL).reinterpret(
            self.dtype
        )


def _make_uniform_scales(channels: int, multiplier: int, shift: int) -> tuple[Any, Any]:
    return np.full(channels, multiplier), np.full(channels, shift)


@dataclass(frozen=True)
class ArgMax(_ArgReduction, name="arg_max"):
    """The first index of the maximum."""

    reduction, sign = ReduceMax, 1


@dataclass(frozen=True)
class ArgMin(_ArgReduction, name="arg_min"):
    """The first index of the minimum."""

    reduction, sign = ReduceMin, -1


def reduce_channels(builder: LayerBuilder, reduction: type[ReduceMax | ReduceMin], x: View) -> View:
    """Reduce the channels of each pixel of `x`, and return a feature map of depth 1."""
    return builder.reshape_view(reduction(axes=(2,)).lower(builder, x), (*x.shape[:2], 1))
