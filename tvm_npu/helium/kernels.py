"""Helium kernels for conversions, transposition, softmax and detection post-processing."""

import math
from typing import NamedTuple

import numpy as np

from relay_patterns.ir import fixed_functions
from relay_patterns.ir.cpu_kernels import get_cpu_kernel
from relay_patterns.ir.fixed_point import enumerate_dtype_values, get_dtype_range
from relay_patterns.ir.graph import Node
from relay_patterns.ir.tensor import BYTE_TYPES, NARROW_TYPES, TensorType
from relay_patterns.ops.cpu.detection import DecodeBoxes, NonMaxSuppression
from relay_patterns.ops.cpu.float_ops import QuantizeToEven
from relay_patterns.ops.cpu.scalar import Dequantize, Quantize
from relay_patterns.ops.layout import Transpose
from relay_patterns.ops.reductions.softmax import Softmax
from tvm_npu.helium.registry import HeliumKernel, register_kernel

# Helium flushes subnormal numbers to zero. With a scale in this range, none affects a result, and nothing overflows.
_MIN_SCALE, _MAX_SCALE = 2.0**-60, 2.0**60


@register_kernel(Quantize, QuantizeToEven)
def select_quantize(node: Node, op: Quantize) -> HeliumKernel | None:
    if op.dtype not in NARROW_TYPES or node.inputs[0].dtype != "float32" or not _MIN_SCALE <= op.scale <= _MAX_SCALE:
        return None
    scale = np.float32(op.scale)
    low, high = (np.float32(limit - op.zero_point) * scale for limit in get_dtype_range(op.dtype))
    conversion = "vcvtnq_s32_f32" if op.name == QuantizeToEven.name else "vcvtaq_s32_f32"
    context = {"low": low, "high": high, "reciprocal": np.float32(1) / scale, "conversion": conversion}
    return HeliumKernel("quantize", context, 2.3 * node.inputs[0].size)


@register_kernel(Dequantize)
def select_dequantize(node: Node, op: Dequantize) -> HeliumKernel | None:
    if node.inputs[0].dtype not in (*NARROW_TYPES, "int32") or not _MIN_SCALE <= op.scale <= _MAX_SCALE:
        return None
    return HeliumKernel("dequantize", {}, 1.3 * node.inputs[0].size)


class _CopyAxis(NamedTuple):
    extent: int
    input_stride: int
    output_stride: int

    @property
    def lane_count(self) -> int:
        """The most lanes whose offsets from the first fit a lane's width."""
        stride = max(self.input_stride, self.output_stride)
        return next((count for count in (16, 8) if (count - 1) * stride < 1 << (128 // count)), 4)

    @property
    def vectors_per_value(self) -> float:
        return math.ceil(self.extent / self.lane_count) / self.extent


@register_kernel(Transpose)
def select_transpose(node: Node, op: Transpose) -> HeliumKernel | None:
    [x], [y] = node.inputs, node.outputs
    if x.dtype not in BYTE_TYPES or x.size == 1:
        return None
    axes: list[_CopyAxis] = []
    for index, source in enumerate(op.axes):
        axis = _CopyAxis(x.shape[source], math.prod(x.shape[source + 1 :]), math.prod(y.shape[index + 1 :]))
        if axes and axes[-1].input_stride == axis.extent * axis.input_stride:  # The two are contiguous in the input.
            axes.append(axis._replace(extent=axes.pop().extent * axis.extent))
        elif axis.extent > 1:
            axes.append(axis)
    # A gather or a scatter takes a cycle for each lane, so a contiguous access breaks a tie.
    axis = min(axes, key=lambda a: (a.vectors_per_value, (a.input_stride > 1) + (a.output_stride > 1)))
    axes.remove(axis)
    context = {"axis": axis, "lanes": axis.lane_count, "outer_axes": axes}
    return HeliumKernel("transpose", context, x.size * (3 * axis.vectors_per_value + 4 / axis.extent))


@register_kernel(Softmax)
def select_softmax(node: Node, op: Softmax) -> HeliumKernel | None:
    x, exponentials = node.inputs
    if exponentials.data is None or exponentials.data.min() < 0:
        return None
    low, high = get_dtype_range(op.dtype)
    context = {"fixed": fixed_functions, "output_bits": (high - low).bit_length(), "output_zero_point": low}
    return HeliumKernel("softmax", context, 4.2 * x.size + 90 * x.size / x.shape[-1])


@register_kernel(DecodeBoxes)
def select_decode_boxes(node: Node, op: DecodeBoxes) -> HeliumKernel | None:
    if any(x.dtype != "float32" for x in node.inputs):
        return None
    return HeliumKernel("decode_boxes", {}, 140 * node.outputs[0].shape[0])


@register_kernel(NonMaxSuppression)
def select_suppression(node: Node, op: NonMaxSuppression) -> HeliumKernel | None:
    scores, scratch = node.inputs[1], get_cpu_kernel(node).scratch
    maxima = TensorType((*scores.shape[:2], 1), scores.dtype)
    if op.per_class is not None or scores.dtype not in BYTE_TYPES or maxima not in scratch or not op.scale > 0:
        return None
    values = enumerate_dtype_values(scores.dtype)
    real_values = (values.astype(np.float32) - np.float32(op.zero_point)) * np.float32(op.scale)
    context = {
        "scores": scores,
        "min_score": int(values[-1]) + 1 - int((real_values >= np.float32(op.score_threshold)).sum()),
        "maxima_index": len(node.inputs) + len(node.outputs) + scratch.index(maxima),
    }
    selection_count = 10 * op.classes * op.labels * op.detections
    return HeliumKernel("suppress_overlaps", context, scores.shape[1] * (8 + op.classes / 4) + selection_count)
