"""Recovers the quantized form of float operands."""

import numpy as np

from relay_patterns.ir.fixed_point import get_dtype_range
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import BYTE_TYPES, Quantization, Tensor
from relay_patterns.qdq.quantized_type import QuantizedType
from relay_patterns.qdq.state import QdqState
from tir_passes.ir.views import Array


def collapse_uniform_axes(values: Array) -> Array:
    """Reduce each axis along which `values` is constant to size 1."""
    for axis in reversed(range(values.ndim)):
        first = values[(slice(None),) * axis + (slice(1),)]
        if values.strides[axis] == 0 or (values == first).all():
            values = first
    return values


def get_quantized_operand(builder: QdqState, x: Tensor, dtype: str, allowed_error: float = 0) -> Tensor | None:
    """Return `x` as a quantized tensor of `dtype`, or None. A constant may change by `allowed_error`."""
    if x.data is not None:
        return _quantize_constant(x, builder.constant_scales.get(x), dtype, allowed_error)
    quantized = builder.quantized_sources.get(x)
    if quantized is None or quantized.dtype == dtype:
        return quantized
    if quantized.dtype not in BYTE_TYPES:
        return None
    qtype = QuantizedType.from_tensor(quantized)
    return (
        qtype.to_dtype(dtype) or QuantizedType(Quantization(qtype.scale, 0), dtype, get_dtype_range(dtype))
    ).requantize_tensor(builder, quantized)


def _quantize_constant(x: Tensor, scales: Array | None, dtype: str, allowed_error: float) -> Tensor | None:
    assert x.data is not None
    if not x.size or not np.isfinite(x.data).all():
        return None
    low, high = get_dtype_range(dtype)
    minimum, maximum = min(float(x.data.min()), 0), max(float(x.data.max()), 0)
    fitted_scale = (maximum - minimum) / (high - low) if dtype in BYTE_TYPES else max(maximum, -minimum) / high
    for scale in [*(() if scales is None else [float(scales.max())]), float(np.float32(fitted_scale)) or 1.0]:
        zero_point = min(low - round(minimum / scale), high) if dtype in BYTE_TYPES else 0
        qtype = QuantizedType(Quantization(scale, zero_point), dtype, (low, high))
        quantized = qtype.quantize_values(x.data)
        if np.abs(qtype.dequantize_values(quantized) - x.data).max() <= allowed_error:
            return make_constant(quantized, x.name, qtype.quantization)
    return None
