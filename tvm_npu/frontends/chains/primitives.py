"""Primitives common to TOSA and Relay, emitted as the operators that the fusion rules match."""

from typing import Any

import numpy as np

from relay_patterns.ir.fixed_point import get_dtype_range
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import NARROW_TYPES, Tensor
from relay_patterns.ops.cpu.scalar import FORMULAS, Dequantize
from relay_patterns.ops.elementwise.arithmetic import Multiply
from relay_patterns.ops.elementwise.bitwise import WrappingMultiply
from relay_patterns.ops.elementwise.int32 import RequantizeChannels
from relay_patterns.ops.elementwise.unary import Cast, Requantize
from relay_patterns.ops.linear.weighted import WeightedOperator
from tir_passes.hardware.accelerator import Rounding
from tir_passes.ir.layers import Scale
from tir_passes.ir.views import Array
from tvm_npu.frontends.chains.fusing_builder import WIDE_TYPES, FusingBuilder
from tvm_npu.frontends.common import check_branch_results

UNIT_SCALE = make_constant(np.ones(1, np.int32), "multiplier"), make_constant(np.zeros(1, np.int8), "shift")


def emit_accumulators(
    builder: FusingBuilder, op: WeightedOperator, x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Emit a convolution or matrix multiplication that returns unscaled accumulators."""
    return builder.emit_op(op, x, weights, bias or make_constant(np.zeros(1, op.dtype), "bias"), *UNIT_SCALE)


def emit_rescale(builder: FusingBuilder, x: Tensor, multiplier: Array, shift: Array, **fields: Any) -> Tensor:
    """Rescale `x` by `multiplier` and `shift`, which broadcast against it. `fields` go to `RequantizeChannels`."""
    if np.ptp(multiplier) or np.ptp(shift):
        scales = make_constant(multiplier.astype(np.int32), "multiplier"), make_constant(shift.astype(np.int8), "shift")
        return builder.emit_op(RequantizeChannels(**fields), x, *scales)
    scale = Scale(int(multiplier.flat[0]), int(shift.flat[0]))
    if scale.shift <= 31 and scale.multiplier % (1 << scale.shift) == 0:  # An integer factor needs no rounding.
        scale, fields["rounding"] = Scale(scale.multiplier >> scale.shift), Rounding.DOUBLE
    return builder.emit_op(Requantize(scale=scale, **fields), x)


def emit_clamp(builder: FusingBuilder, x: Tensor, low: float, high: float) -> Tensor:
    dtype_min, dtype_max = get_dtype_range(x.dtype)
    clamp_min, clamp_max = (int(min(max(limit, dtype_min), dtype_max)) for limit in (low, high))
    return builder.emit_op(Requantize(clamp=(clamp_min, max(clamp_min, clamp_max)), dtype=x.dtype), x)


def emit_cast(builder: FusingBuilder, x: Tensor, dtype: str) -> Tensor:
    """Cast an integer or bool tensor to `dtype`. Out-of-range values wrap around."""
    if x.dtype == dtype:
        return x
    if dtype == "float32":
        return builder.emit_op(Dequantize(1.0, 0), x)
    if x.dtype in NARROW_TYPES and dtype in WIDE_TYPES:
        return builder.emit_op(Requantize(dtype=dtype), x)
    if x.dtype in WIDE_TYPES and dtype in NARROW_TYPES and fits_dtype(builder.get_bounds(x), dtype):
        return builder.emit_op(Requantize(dtype=dtype), x)
    return builder.emit_op(Cast(dtype), x)


def emit_multiply(builder: FusingBuilder, a: Tensor, b: Tensor, dtype: str) -> Tensor:
    """Emit a wrapping product. The NPU's `Multiply` is used only if the product cannot overflow `dtype`."""
    products = [a_bound * b_bound for a_bound in builder.get_bounds(a) for b_bound in builder.get_bounds(b)]
    if dtype == "int64" or fits_dtype((min(products), max(products)), dtype):
        return builder.emit_op(Multiply(dtype=dtype), a, b)
    return builder.emit_op(WrappingMultiply(), emit_cast(builder, a, dtype), b)


def emit_branch_select(builder: FusingBuilder, condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return the result of a conditional whose branches, which were both computed, gave `first` and `second`."""
    if first is second:
        return first
    check_branch_results(first, second)
    result = builder.emit_op(FORMULAS["select"], builder.emit_reshape(condition, ()), first, second)
    if first in builder.quantizations and builder.quantizations[first] == builder.quantizations.get(second):
        builder.quantizations[result] = builder.quantizations[first]
    return result


def fits_dtype(bounds: tuple[int, int], dtype: str) -> bool:
    dtype_min, dtype_max = get_dtype_range(dtype)
    return dtype_min <= bounds[0] and bounds[1] <= dtype_max
