"""Unary operators that are defined by a lookup table (LUT)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te

from relay_patterns.emit import alu
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.emit.exact_lut import emit_residuals, pack_function
from relay_patterns.ir.fixed_point import (
    apply_scale,
    clamp_expr,
    enumerate_dtype_values,
    get_dtype_range,
    get_factor_bounds,
    quantize_scale,
)
from relay_patterns.ir.operator import Operator, define_rule
from relay_patterns.ir.tensor import BYTE_TYPES, NPU_TYPES, Tensor, TensorType
from tir_passes.hardware.accelerator import Op, Rounding
from tir_passes.ir.layers import Scale
from tir_passes.ir.views import Array, View
from tir_passes.support.errors import Refusal

TABLE_TYPES = (*BYTE_TYPES, "bool")
INT16_LUT_ENTRIES = 513  # One entry per 128 inputs, plus the endpoint.
# An exact int16 function takes about 50 passes, and three more for each LUT. With more LUTs or elements than these,
# that costs far more than one lookup per element on the CPU.
MAX_RESIDUAL_LUTS, MAX_EXACT_ELEMENTS = 32, 4096


@dataclass(frozen=True)
class Table(Operator, name="table"):
    """Any function from 8 bits to 8 bits or to bool. `table` holds its 256 results in ascending input order."""

    is_pointwise = True

    def infer(self, x: Tensor, table: Tensor) -> TensorType:
        if x.dtype not in BYTE_TYPES or table.dtype not in TABLE_TYPES or table.shape != (256,) or table.data is None:
            raise Refusal(
                f"A table of {table.dtype}{list(table.shape)} does not match an input of {x.dtype}. "
                "Give an 8-bit input a constant table of 256 8-bit entries."
            )
        return TensorType(x.shape, table.dtype)

    def evaluate_numpy(self, x: Array, table: Array) -> Array:
        return np.asarray(table[x.astype(np.int64) - get_dtype_range(x.dtype.name)[0]])

    def compute(self, x: te.Tensor, table: te.Tensor) -> te.Tensor:
        lowest = get_dtype_range(str(x.dtype))[0]
        return te.compute(x.shape, lambda *i: table[x(*i).astype("int32") - lowest])

    def lower(self, builder: LayerBuilder, x: View, table: View) -> View:
        lut = table.to_array()
        return (
            emit_lut(builder, x, lut.view(np.int8)).reinterpret("bool")
            if lut.dtype == bool
            else emit_lut(builder, x, lut)
        )


def emit_lut(builder: LayerBuilder, x: View, lut: Array) -> View:
    """Lower an 8-bit LUT. A lookup is the slowest output stage, so an affine LUT becomes a rescale."""
    dtype, inputs = lut.dtype.name, enumerate_dtype_values(x.dtype)
    limits = int(lut.min()), int(lut.max())
    if dtype == x.dtype and np.array_equal(inputs.clip(*limits), lut):
        return x if limits == get_dtype_range(dtype) else alu.emit_unary(builder, Op.MAX_POOL, x, clamp=limits)
    if affine := _match_affine(inputs.astype(np.int64), lut.astype(np.int64)):
        scale, ifm_zero_point, output_zero_point = affine
        return alu.emit_rescale(
            builder,
            x,
            scale,
            dtype,
            ifm_zero_point,
            ofm_zero_point=output_zero_point,
            clamp=limits,
            rounding=Rounding.NATURAL,
        )
    return alu.emit_unary(builder, Op.MAX_POOL, x, lut=lut.view(x.dtype)).reinterpret(dtype)


def _match_affine(inputs: Array, lut: Array) -> tuple[Scale, int, int] | None:
    """Return the scale and both zero points of an increasing line that reproduces `lut`, or None."""
    low, high = lut[0], lut[-1]
    if low >= high or (np.diff(lut) < 0).any():
        return None
    input_deltas, output_deltas = inputs - inputs[:, None], lut - lut[:, None]
    lower_bounds, upper_bounds = get_factor_bounds(input_deltas, output_deltas, lut > low, lut < high)
    min_slopes, max_slopes = lower_bounds.max(axis=1), upper_bounds.min(axis=1, initial=256)
    anchor = int(np.argmax(max_slopes - min_slopes))
    scale = quantize_scale(max(0, min_slopes[anchor] + max_slopes[anchor]) / 2)
    if np.array_equal((apply_scale(input_deltas[anchor], *scale, Rounding.NATURAL) + lut[anchor]).clip(low, high), lut):
        return scale, int(inputs[anchor]), int(lut[anchor])
    return None


@dataclass(frozen=True)
class InterpolatedTable(Operator, name="interpolated_table"):
    """A piecewise linear function of int16 values, given by the 513 int16 `lut_entries`."""

    is_pointwise = True

    def infer(self, x: Tensor, lut_entries: Tensor) -> TensorType:
        if (x.dtype, lut_entries.dtype, lut_entries.shape) != (
            "int16",
            "int16",
            (INT16_LUT_ENTRIES,),
        ) or lut_entries.data is None:
            raise Refusal(
                f"A table of {lut_entries.dtype}{list(lut_entries.shape)} cannot be interpolated for an input "
                f"of {x.dtype}. "
                f"Give an int16 input a constant table of {INT16_LUT_ENTRIES} int16 entries."
            )
        return TensorType(x.shape, "int16")

    def compute(self, x: te.Tensor, lut_entries: te.Tensor) -> te.Tensor:
        def compute_element(*i: Any) -> Any:
            value = x(*i).astype("int32")
            base, next_entry = (lut_entries[(value >> 7) + 256 + step].astype("int32") for step in (0, 1))
            slope = (next_entry - base).astype("int16").astype("int32")  # This wraps, as in TFLite.
            return (base + ((slope * (value & 127) + 64) >> 7)).astype("int16")

        return te.compute(x.shape, compute_element, name="interpolated")

    @define_rule(
        "the difference of adjacent table entries fits int16",
        "Calibrate the model again: the output's range is too small.",
    )
    def check_slopes(self, x: Tensor, lut_entries: Tensor) -> Iterator[str]:
        slopes = np.diff(np.asarray(lut_entries.data, np.int32))
        yield from (f"two table entries differ by {slope}" for slope in slopes[slopes != slopes.astype(np.int16)][:1])

    def lower(self, builder: LayerBuilder, x: View, lut_entries: View) -> View:
        return alu.emit_unary(builder, Op.MAX_POOL, x, lut=to_lut_segments(lut_entries.to_array()))


@dataclass(frozen=True)
class FullTable(Operator, name="full_table"):
    """Any function of 8-bit or int16 values. `table` holds its results from `start` on; the index is clamped."""

    start: int

    is_pointwise = True

    def infer(self, x: Tensor, table: Tensor) -> TensorType:
        return TensorType(x.shape, table.dtype)

    def compute(self, x: te.Tensor, table: te.Tensor) -> te.Tensor:
        last = int(table.shape[0]) - 1
        return te.compute(x.shape, lambda *i: table[clamp_expr(x(*i).astype("int32") - self.start, (0, last), "int32")])

    def _expand_table(self, dtype: str, table: Array) -> Array:
        """Return the result for each value of `dtype`."""
        return table.take(enumerate_dtype_values(dtype).astype(np.int64) - self.start, mode="clip")

    @define_rule(
        "the table is constant, with 8-bit inputs, or with int16 inputs and results", "Quantize the operator to int8."
    )
    def check_dtypes(self, x: Tensor, table: Tensor) -> Iterator[str]:
        is_supported = table.dtype in NPU_TYPES if x.dtype in BYTE_TYPES else x.dtype == table.dtype == "int16"
        if table.data is None or not is_supported:
            yield f"the table maps {x.dtype} to {table.dtype}"

    @define_rule(
        f"an int16 function that is not linear within each segment of 128 inputs has at most {MAX_EXACT_ELEMENTS} "
        f"elements, and its differences from those segments fit {MAX_RESIDUAL_LUTS} KiB",
        "Quantize the operator to int8.",
    )
    def check_residuals(self, x: Tensor, table: Tensor) -> Iterator[str]:
        if x.dtype == table.dtype == "int16" and table.data is not None:
            if x.size > MAX_EXACT_ELEMENTS:
                yield f"the exact function is applied to {x.size} elements"
            elif (
                not (function := pack_function(self._expand_table(x.dtype, table.data)))
                or function.lut_count > MAX_RESIDUAL_LUTS
            ):
                yield f"the exact function takes a table of {table.size} entries"

    def lower(self, builder: LayerBuilder, x: View, table: View) -> View:
        results = self._expand_table(x.dtype, table.to_array())
        if x.dtype in BYTE_TYPES:
            zero_points, lut = (get_dtype_range(x.dtype)[0] + 128, 0), results.astype(np.int32)
            wide = alu.emit_binary(builder, Op.SUB, x, 0, "int32", zero_points, clamp=(-128, 127), lut=lut)
            return wide if table.dtype == "int32" else alu.emit_rescale(builder, wide, Scale(), table.dtype)
        function = pack_function(results)
        assert function
        estimates = InterpolatedTable().lower(builder, x, builder.make_constant(function.lut_entries))
        residuals = emit_residuals(builder, x, function)
        return alu.emit_binary(builder, Op.ADD, alu.emit_widening_cast(builder, estimates, "int32"), residuals, "int16")


def to_lut_segments(lut_entries: Array) -> Array:
    """Convert `lut_entries` to the NPU's (base, slope) pairs."""
    return np.stack([lut_entries[:-1], np.diff(lut_entries)], axis=1)
