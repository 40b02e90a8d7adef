"""Quantized types, and the operators that commute with quantization."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from relay_patterns.ir.fixed_point import enumerate_dtype_values, get_dtype_range
from relay_patterns.ir.graph import Node, make_constant
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import BYTE_TYPES, Quantization, Tensor
from relay_patterns.ops.cpu.float_windows import FloatMaxPool
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.elementwise.arithmetic import Maximum, Minimum
from relay_patterns.ops.elementwise.unary import Requantize
from relay_patterns.ops.layout import Concatenate, Gather, Pad, Reshape, Slice, Tile, Transpose
from relay_patterns.ops.reductions.reduction import ReduceMax, ReduceMin
from relay_patterns.ops.sampling.pooling import MaxPool
from relay_patterns.ops.sampling.resize import ResizeNearest
from relay_patterns.ops.tables.table import Table
from relay_patterns.qdq.emitter import Emitter
from tir_passes.hardware.accelerator import Rounding
from tir_passes.ir.views import Array

ROUNDING = Rounding.NATURAL  # Rounds once, so it differs from ties-to-even only at a tie.
# In quantization steps of the result. An error below one step before rounding is at most one step after it.
TOLERANCE = 0.9
FLOAT_TOLERANCE = 1e-3  # The tolerance of a float output, relative to its maximum magnitude.

_SELECTION_OPS = Reshape, Transpose, Slice, Concatenate, Tile, Gather, Pad, ResizeNearest, ReduceMax, ReduceMin, MaxPool
_INTEGER_MIN_MAX_OPS: dict[Operator, Operator] = {
    FORMULAS["float_maximum"]: Maximum(),
    FORMULAS["float_minimum"]: Minimum(),
}


@dataclass(frozen=True)
class QuantizedType:
    quantization: Quantization
    dtype: str
    clamp: tuple[int, int]

    @classmethod
    def from_tensor(cls, x: Tensor) -> Self:
        assert x.quantization
        return cls(x.quantization, x.dtype, get_dtype_range(x.dtype))

    @property
    def scale(self) -> float:
        return self.quantization.scale

    @property
    def zero_point(self) -> int:
        return self.quantization.zero_point

    @property
    def max_magnitude(self) -> int:
        """The largest distance of a stored value from the zero point."""
        return max(abs(limit - self.zero_point) for limit in self.clamp)

    def quantize_values(self, values: ArrayLike) -> Array:
        """Quantize in float32 with ties to even, as ONNX Runtime does. NaN becomes the minimum."""
        with np.errstate(all="ignore"):
            rounded = np.rint(np.asarray(values, np.float32) / np.float32(self.scale))
        return np.asarray(np.fmin(np.fmax(rounded + self.zero_point, self.clamp[0]), self.clamp[1]), self.dtype)

    def dequantize_values(self, values: ArrayLike) -> Array:
        return np.asarray((np.asarray(values, np.float32) - self.zero_point) * np.float32(self.scale))

    def can_represent(self, value: float, saturating: bool = True) -> bool:
        """Return whether `value` is exactly representable or, with `saturating`, outside the range."""
        lowest, highest = self.dequantize_values(self.clamp)
        is_out_of_range = (value < 0 and value <= lowest) or (value > 0 and value >= highest)
        return bool(
            self.dequantize_values(self.quantize_values(value)) == np.float32(value) or (saturating and is_out_of_range)
        )

    def fold_clip(self, low: float, high: float) -> QuantizedType:
        """Return this type with a clamp that is equivalent to clipping to [`low`, `high`] first."""
        return replace(self, clamp=(int(self.quantize_values(min(low, high))), int(self.quantize_values(high))))

    def to_dtype(self, dtype: str) -> QuantizedType | None:
        """Return the unclamped equivalent in `dtype`, or None unless the types are equal or both 8-bit."""
        if dtype != self.dtype and not (dtype in BYTE_TYPES and self.dtype in BYTE_TYPES):
            return None
        zero_point = self.zero_point + get_dtype_range(dtype)[0] - get_dtype_range(self.dtype)[0]
        return QuantizedType(Quantization(self.scale, zero_point), dtype, get_dtype_range(dtype))

    def emit_table(self, builder: Emitter, source: Tensor, real_values: Array) -> Tensor:
        """Emit the function of the 8-bit tensor `source` whose 256 results are `real_values`."""
        table = self.quantize_values(real_values)
        if table.dtype == source.dtype and np.array_equal(table, enumerate_dtype_values(source.dtype)):
            return builder.emit_op(Reshape(source.shape), source, quantization=self.quantization)
        return builder.emit_op(Table(), source, make_constant(table, "table"), quantization=self.quantization)

    def requantize_tensor(self, builder: Emitter, x: Tensor) -> Tensor:
        """Convert the quantized tensor `x` to this type."""
        if QuantizedType.from_tensor(x) == self:
            return x
        if x.dtype in BYTE_TYPES and self.dtype in BYTE_TYPES:
            return self.emit_table(
                builder, x, QuantizedType.from_tensor(x).dequantize_values(enumerate_dtype_values(x.dtype))
            )
        op = Requantize.from_quantization(
            QuantizedType.from_tensor(x).quantization, self.quantization, self.dtype, self.clamp
        )
        return builder.emit_op(replace(op, rounding=ROUNDING), x, quantization=self.quantization)


def match_selection_op(op: Operator) -> Operator | None:
    """Return the integer form of `op` if it only selects operand values or pads, else None."""
    if isinstance(op, FloatMaxPool):
        return MaxPool(size=op.size, stride=op.stride, padding=op.padding)
    if isinstance(op, _SELECTION_OPS):
        return op
    return next((integer for formula, integer in _INTEGER_MIN_MAX_OPS.items() if op is formula), None)


def match_clip_limits(node: Node) -> tuple[float, float] | None:
    """Return the limits if `node` only clips its first argument to two scalars, else None."""
    limits = [float(x.data.item()) for x in node.inputs[1:] if x.data is not None and x.size == 1]
    if len(limits) < len(node.inputs) - 1 or node.inputs[0].shape != node.outputs[0].shape:
        return None
    if node.op is FORMULAS["float_maximum"]:
        return limits[0], math.inf
    if node.op is FORMULAS["float_minimum"]:
        return -math.inf, limits[0]
    return (limits[0], limits[1]) if node.op is FORMULAS["float_clip"] else None
