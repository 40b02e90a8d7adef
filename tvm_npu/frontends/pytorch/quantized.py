"""Converters for the operators of `quantized_decomposed`."""

from typing import Any

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.fixed_point import get_dtype_range
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.shapes import align_to_axis
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import require_constant
from tvm_npu.frontends.pytorch.operation import AtenOp, register_converter


def _get_parameters(x: Tensor, dtype: str, scale: Any, zero_point: Any, axis: int) -> tuple[Array, Array]:
    """Return `scale` and `zero_point`, broadcastable against `x`, for quantized values of `dtype`."""
    remedy = "Quantize the model statically, with calibration."
    scales, zero_points = (
        np.asarray(require_constant(value, remedy) if isinstance(value, Tensor) else value or 0)
        for value in (scale, zero_point)
    )
    if np.dtype(dtype).kind not in "iu" or zero_points.dtype.kind not in "iu":
        raise Refusal(f"{x.name!r} is quantized to {dtype} with a zero point of {zero_points.dtype}. Use integers.")
    limits.check_scale(x.name, float(np.abs(scales).max()))
    for extreme in (zero_points.min(), zero_points.max()):
        limits.check_zero_point(x.name, int(extreme), get_dtype_range(dtype))
    rank = len(x.shape)
    return align_to_axis(scales.astype(np.float32), axis, rank), align_to_axis(zero_points.astype(np.int64), axis, rank)


@register_converter("dequantize_per_tensor")
def convert_dequantize(
    op: AtenOp, input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int, axis: int = 0
) -> Tensor:
    return op.builder.dequantize_tensor(input, *_get_parameters(input, input.dtype, scale, zero_point, axis))


@register_converter("quantize_per_tensor")
def convert_quantize(
    op: AtenOp, input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int, axis: int = 0
) -> Tensor:
    scales, zero_points = _get_parameters(input, op.dtype, scale, zero_point, axis)
    low, high = get_dtype_range(op.dtype)
    # A symmetric range, such as ±32767, is within 1 LSB of the type's, and is not worth a pass over the tensor.
    if input.data is None and (quant_min > low + 1 or quant_max < high):
        bounds = [((limit - zero_points) * scales).astype(np.float32) for limit in (quant_min, quant_max)]
        input = op.apply_formula("float_clip", input, *bounds)
    result = op.builder.quantize_tensor(input, scales, zero_points, op.dtype)
    if result.data is not None:
        return make_constant(result.data.clip(quant_min, quant_max), result.name)
    return result


@register_converter("dequantize_per_channel", "quantize_per_channel")
def convert_per_channel(op: AtenOp, input: Tensor, scales: Tensor, zero_points: Tensor | None, **others: Any) -> Tensor:
    convert = convert_quantize if op.code == "quantize_per_channel" else convert_dequantize
    return convert(op, input, scales, zero_points, **others)
