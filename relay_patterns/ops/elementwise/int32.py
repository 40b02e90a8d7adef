"""Operators on 32-bit values that remain when an importer cannot fuse them into adjacent operators."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from relay_patterns.emit import alu
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.emit.window_axis import to_feature_map_shape
from relay_patterns.ir.fixed_point import clamp_expr, get_dtype_range, to_int_expr
from relay_patterns.ir.operator import Operator, define_rule
from relay_patterns.ir.tensor import NARROW_TYPES, Tensor, TensorType
from relay_patterns.ops.cpu.scalar import ScalarOperator, to_float_expr
from relay_patterns.ops.elementwise.pointwise import ArithmeticOps, Pointwise
from relay_patterns.ops.linear.conv_lowering import ConvLowering
from relay_patterns.ops.reductions.reduction import Reduction
from relay_patterns.ops.tables.table import InterpolatedTable
from tir_passes.hardware.accelerator import MAX_EXTENT, Op, Rounding
from tir_passes.ir.views import Array, View
from tir_passes.support.errors import Refusal

FRACTION_BITS = 7  # Interpolation precision between two entries of an int16 LUT.


def is_per_channel(values: Tensor, x: Tensor) -> bool:
    """Return whether `values` is constant, with one value or one per index of the last axis of `x`."""
    has_valid_shape = values.size == 1 or values.shape[-1:] == x.shape[-1:] == (values.size,)
    return has_valid_shape and len(values.shape) <= len(x.shape) and values.data is not None


@dataclass(frozen=True)
class RequantizeChannels(Pointwise, name="requantize_channels"):
    """`((x - input_zero) * multiplier >> shift) + zero`, where the multiplier and the shift are arguments."""

    dtype: str
    input_zero: int = 0
    zero: int = 0
    rounding: Rounding = Rounding.DOUBLE

    def get_result_dtype(self, dtype: str) -> str:
        return self.dtype

    def apply_formula(self, ops: ArithmeticOps, x: Any, multiplier: Any, shift: Any) -> Any:
        return ops.scale(x - self.input_zero, multiplier, shift, self.rounding) + self.zero

    @define_rule(
        "int32 values go to 8 or 16 bits, with a constant scale for each index of the last axis",
        "Quantize per tensor, or move the channels to the last axis.",
    )
    def check_output_stage(self, x: Tensor, *scales: Tensor) -> Iterator[str]:
        if x.dtype != "int32" or self.dtype not in NARROW_TYPES:
            yield f"{x.dtype} values go to {self.dtype}"
        if not all(is_per_channel(values, x) for values in scales):
            yield f"the scales of {list(x.shape)} have the shape {list(scales[0].shape)}, or are not constant"

    def lower(self, builder: LayerBuilder, x: View, *scales: View) -> View:
        sums = builder.reshape_view(
            alu.emit_binary(builder, Op.SUB, x, self.input_zero) if self.input_zero else x,
            to_feature_map_shape(x.shape),
        )
        out = builder.allocate_tensor(sums.shape, self.dtype)
        multiplier, shift = (np.broadcast_to(values.to_array().ravel(), sums.shape[2]) for values in scales)
        ConvLowering(builder, 0, self.zero, Rounding(self.rounding)).emit_output_stage(sums, out, multiplier, shift)
        return out


@dataclass(frozen=True)
class Int32Table(Operator, name="wide_table"):
    """An `InterpolatedTable` that keeps the fraction, in an int32 result."""

    is_pointwise = True

    def infer(self, x: Tensor, lut_entries: Tensor) -> TensorType:
        return TensorType(InterpolatedTable().infer(x, lut_entries).shape, "int32")

    def evaluate_numpy(self, x: Array, lut_entries: Array) -> Array:
        return np.asarray(self._interpolate_entries(x.astype(np.int32), lut_entries))

    def compute(self, x: te.Tensor, lut_entries: te.Tensor) -> te.Tensor:
        return te.compute(
            x.shape, lambda *i: self._interpolate_entries(x(*i).astype("int32"), lut_entries), name="interpolated"
        )

    @staticmethod
    def _interpolate_entries(value: Any, lut_entries: Any) -> Any:
        base, next_entry = (lut_entries[(value >> FRACTION_BITS) + 256 + step].astype("int32") for step in (0, 1))
        return base * (1 << FRACTION_BITS) + (next_entry - base) * (value & (1 << FRACTION_BITS) - 1)


@dataclass(frozen=True, kw_only=True)
class Int32Sum(Reduction, name="wide_sum"):
    """The sum of int32 values."""

    def compute(self, x: te.Tensor) -> te.Tensor:
        return self._compute_reduction(x, te.sum)

    @define_rule(f"at most {MAX_EXTENT} int32 values are summed for each result", "Sum 8-bit or 16-bit values.")
    def check_element_count(self, x: Tensor) -> Iterator[str]:
        if x.dtype != "int32" or self._count_reduced_elements(x.shape) > MAX_EXTENT:
            yield f"{self._count_reduced_elements(x.shape)} {x.dtype} values are summed"

    def lower(self, builder: LayerBuilder, x: View) -> View:
        retained_axes = [axis for axis in range(len(x.shape)) if axis not in self.axes]
        ofm_shape = to_feature_map_shape((*self._get_output_shape(x.shape), 1))
        rows = builder.reshape_view(
            x.transpose([*retained_axes, *self.axes]), (*ofm_shape[:2], self._count_reduced_elements(x.shape))
        )
        return builder.emit_layer(Op.REDUCE_SUM, rows, builder.allocate_tensor(ofm_shape, "int32"))


@dataclass(frozen=True)
class RoundToInteger(ScalarOperator, name="round_to_integer"):
    """Rounds float32 `x * factor` half to even within `limits`, adds `offset` and casts to `dtype`."""

    dtype: str
    limits: tuple[int, int]
    factor: float = 1.0
    offset: int = 0

    def compute_element(self, x: Any) -> Any:
        low, high = (to_float_expr(limit) for limit in self.limits)
        rounded = tirx.nearbyint(tirx.min(tirx.max(x * to_float_expr(self.factor), low), high)).astype("int64")
        return (clamp_expr(rounded, self.limits, "int64") + to_int_expr(self.offset)).astype(self.dtype)


@dataclass(frozen=True)
class Scatter(Operator, name="scatter"):
    """`x` of shape (batches, rows, channels), where row `indices[b, i]` is replaced by `updates[b, i]`."""

    def infer(self, x: Tensor, indices: Tensor, updates: Tensor) -> TensorType:
        if len(x.shape) != 3 or updates.shape != (*indices.shape, x.shape[2]) or indices.shape[:-1] != x.shape[:1]:
            raise Refusal(f"Updates {updates.shape} at {indices.shape} do not fit {x.shape}. Export the model again.")
        return TensorType(x.shape, x.dtype)

    def compute(self, x: te.Tensor, indices: te.Tensor, updates: te.Tensor) -> te.Tensor:
        k, no_update = te.reduce_axis((0, indices.shape[1]), "k"), to_int_expr(get_dtype_range("int32")[0], "int32")

        def find_update_index(b: Any, row: Any) -> Any:
            return te.max(tirx.Select(indices[b, k] == row, k.var.astype("int32"), no_update), axis=k)

        def compute_element(b: Any, row: Any, c: Any) -> Any:
            return tirx.if_then_else(update_indices[b, row] < 0, x[b, row, c], updates[b, update_indices[b, row], c])

        update_indices = te.compute(x.shape[:2], find_update_index, name="sources")
        return te.compute(x.shape, compute_element, name="scattered")
