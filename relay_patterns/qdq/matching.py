"""Matches backwards from a quantize operator to find integer operators that compute its result."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from relay_patterns.ir.fixed_point import get_dtype_range
from relay_patterns.ir.graph import Node, make_constant
from relay_patterns.ir.tensor import BYTE_TYPES, NARROW_TYPES, Quantization, Tensor
from relay_patterns.ops.cpu.float_ops import FloatResizeBilinear, FloatSoftmax, QuantizeToEven
from relay_patterns.ops.cpu.scalar import FORMULAS, Dequantize
from relay_patterns.ops.elementwise.arithmetic import Add, Multiply, Subtract
from relay_patterns.ops.elementwise.prelu import Prelu
from relay_patterns.ops.layout import Pad
from relay_patterns.ops.reductions.fast_softmax import MAX_CLASSES
from relay_patterns.ops.reductions.softmax import Softmax, apply_softmax, make_exp_table
from relay_patterns.ops.sampling.resize import ResizeBilinear
from relay_patterns.ops.tables.table import FullTable
from relay_patterns.qdq import normalization, sums
from relay_patterns.qdq.int16_functions import fuse_int16_function
from relay_patterns.qdq.int16_operands import INT16_RESULT_STEPS, find_int16_operands, make_int16_qtype
from relay_patterns.qdq.int32_normalization import fuse_int32_variance
from relay_patterns.qdq.int32_softmax import emit_int32_softmax, find_logit_qtype
from relay_patterns.qdq.operands import get_quantized_operand
from relay_patterns.qdq.quantized_type import ROUNDING, TOLERANCE, QuantizedType, match_clip_limits, match_selection_op
from relay_patterns.qdq.recurrence import fuse_recurrence
from relay_patterns.qdq.state import QdqState
from tir_passes.ir.views import Array

MAX_MATCH_DEPTH = 64  # Float operators between a quantize operator and the operator that it fuses with.
MAX_RESIZE_DENOMINATOR = 1024  # Resize coordinates are rounded to fractions with at most this denominator.


def build_quantized(builder: QdqState, x: Tensor, qtype: QuantizedType, depth: int = 0) -> Tensor:
    """Return `x` in `qtype`: from integer operators if a pattern matches, else by quantizing its floats."""
    if x.data is not None:
        return make_constant(qtype.quantize_values(x.data), x.name, qtype.quantization)
    if (x, qtype) not in builder.quantized_cache:
        result = (
            _fuse_quantize(builder, x, qtype, depth)
            if qtype.dtype in NARROW_TYPES and depth < MAX_MATCH_DEPTH
            else None
        )
        if result is None:
            op = QuantizeToEven(qtype.scale, qtype.zero_point, qtype.dtype)
            result = qtype.requantize_tensor(builder, builder.emit_op(op, x, quantization=qtype.quantization))
        builder.quantized_cache[x, qtype] = result
    return builder.quantized_cache[x, qtype]


def _fuse_quantize(builder: QdqState, x: Tensor, qtype: QuantizedType, depth: int) -> Tensor | None:
    if x in builder.quantized_sources:
        return qtype.requantize_tensor(builder, builder.quantized_sources[x])
    if x in builder.functions and qtype.dtype in BYTE_TYPES:
        return qtype.emit_table(builder, *builder.functions[x])
    if (node := builder.producers.get(x)) is None:
        return None
    if isinstance(node.op, Dequantize):  # Its operand holds int32 sums.
        quantization = Quantization(node.op.scale, node.op.zero_point)
        return qtype.requantize_tensor(builder, builder.emit_annotation(node.inputs[0], quantization))
    if limits := match_clip_limits(node):
        return build_quantized(builder, node.inputs[0], qtype.fold_clip(*limits), depth + 1)
    if result := fuse_recurrence(builder, x, qtype):
        return result
    if op := match_selection_op(node.op):
        operands = [build_quantized(builder, part, qtype, depth + 1) for part in node.inputs[node.op.operand_slice]]
        op = replace(op, value=int(qtype.quantize_values(op.value))) if isinstance(op, Pad) else op
        return builder.emit_keeping_quantization(op, *operands, *node.inputs[len(operands) :])
    if node.op is FORMULAS["select"]:
        branches = (build_quantized(builder, branch, qtype, depth + 1) for branch in node.inputs[1:])
        return builder.emit_op(node.op, node.inputs[0], *branches, quantization=qtype.quantization)
    if isinstance(node.op, FloatSoftmax):
        if source := builder.quantized_sources.get(node.inputs[0]):
            return _fuse_softmax(builder, source, qtype) or emit_int32_softmax(builder, source, qtype)
        logit_qtype = find_logit_qtype(builder, node.inputs[0], qtype)
        source = _fuse_quantize(builder, node.inputs[0], logit_qtype, depth + 1) if logit_qtype else None
        return source and emit_int32_softmax(builder, source, qtype)
    if isinstance(node.op, FloatResizeBilinear):
        return _fuse_resize(builder, node, qtype) if node.inputs[0] in builder.quantized_sources else None
    return (
        _fuse_binary(builder, node, qtype, exact=True)
        or sums.fuse_affine(builder, x, qtype)
        or _fuse_binary(builder, node, qtype)
        or fuse_int16_function(builder, x, qtype)
        or normalization.fuse_variance(builder, x, qtype)
        or fuse_int32_variance(builder, x, qtype)
        or normalization.fuse_standard_deviation(builder, x, qtype)
        or normalization.fuse_scaled_deviations(builder, x, qtype)
        or _fuse_wide_table(builder, x, qtype)
        or _fuse_through_int16(builder, node, x, qtype, depth)
        or sums.fuse_int32_affine(builder, x, qtype)
    )


def _fuse_wide_table(builder: QdqState, x: Tensor, qtype: QuantizedType) -> Tensor | None:
    if not (function := builder.functions.get(x)):
        return None
    op, table = FullTable(get_dtype_range(function.source.dtype)[0]), qtype.quantize_values(function.values)
    return builder.emit_op(op, function.source, make_constant(table, "table"), quantization=qtype.quantization)


def _fuse_through_int16(builder: QdqState, node: Node, x: Tensor, qtype: QuantizedType, depth: int) -> Tensor | None:
    """Fuse a pointwise function of unquantized tensors, whose int16 form is precise enough for an 8-bit result."""
    if qtype.dtype not in BYTE_TYPES or not (operands := find_int16_operands(builder, node, x, qtype)):
        return None
    sources = {
        operand: _fuse_quantize(builder, operand, operand_qtype, depth + 1)
        for operand, operand_qtype in operands.items()
    }
    if not all(sources.values()):
        return None
    wide_qtype = make_int16_qtype(qtype.scale / INT16_RESULT_STEPS)
    with builder.assume_quantized({operand: source for operand, source in sources.items() if source}):
        result = _fuse_binary(builder, node, wide_qtype) or fuse_int16_function(builder, x, wide_qtype)
    return result and qtype.requantize_tensor(builder, result)


def _fuse_binary(builder: QdqState, node: Node, qtype: QuantizedType, exact: bool = False) -> Tensor | None:
    """Fuse a binary operator. Unless `exact`, a float constant may be rounded within `TOLERANCE`."""
    name = next((name for name in ("add", "sub", "mul", "prelu") if node.op is FORMULAS[f"float_{name}"]), None)
    variable_operands = [builder.quantized_sources.get(x) for x in node.inputs if x.data is None]
    if name is None or variable_operands[0] is None or None in variable_operands:
        return None
    first_qtype = QuantizedType.from_tensor(variable_operands[0])
    error_gain = (
        1 if name in ("add", "sub") else first_qtype.max_magnitude * first_qtype.scale
    )  # Amplifies an error in the constant.
    allowed_error = 0 if exact else TOLERANCE * qtype.scale / error_gain
    a, b = (get_quantized_operand(builder, x, first_qtype.dtype, allowed_error) for x in node.inputs)
    if a is None or b is None:
        return None
    quantizations = (
        QuantizedType.from_tensor(a).quantization,
        QuantizedType.from_tensor(b).quantization,
        qtype.quantization,
    )
    if name == "prelu":
        if (prelu_qtype := qtype.to_dtype(a.dtype)) is None:
            return None
        op = Prelu.from_quantization(*quantizations[:2], prelu_qtype.quantization)
        return qtype.requantize_tensor(builder, builder.emit_op(op, a, b, quantization=prelu_qtype.quantization))
    if name == "mul":
        multiply_op = replace(Multiply.from_quantization(*quantizations, qtype.dtype, qtype.clamp), rounding=ROUNDING)
        return builder.emit_op(multiply_op, a, b, quantization=qtype.quantization)
    add_sub_op = (Add if name == "add" else Subtract).from_quantization(*quantizations, a.dtype, qtype.clamp)
    add_sub_op = add_sub_op if qtype.dtype == a.dtype else replace(add_sub_op, dtype=qtype.dtype)
    return builder.emit_op(add_sub_op, a, b, quantization=qtype.quantization)


def _fuse_softmax(builder: QdqState, x: Tensor, qtype: QuantizedType) -> Tensor | None:
    """Fuse a softmax. The integer kernel has an output scale of 1/256, and quantizers choose 1/255.

    Up to `MAX_CLASSES`, 1/256 is used for both: it is within one step, and has much shorter lowerings.
    """
    if x.dtype not in BYTE_TYPES or qtype.dtype not in BYTE_TYPES or qtype.scale < 2**-15:
        return None
    denominator = round(1 / qtype.scale)
    if (
        qtype.zero_point != get_dtype_range(qtype.dtype)[0]
        or denominator not in (255, 256)
        or abs(denominator * qtype.scale - 1) > 1e-6
    ):
        return qtype.requantize_tensor(builder, apply_softmax(builder.graph, x, 1.0, builder.name, "int16"))
    op = Softmax(qtype.dtype, denominator if denominator == 255 and x.shape[-1] > MAX_CLASSES else None)
    table = make_constant(make_exp_table(QuantizedType.from_tensor(x).scale), "exponentials")
    return qtype.requantize_tensor(builder, builder.emit_op(op, x, table, quantization=qtype.quantization))


def _fuse_resize(builder: QdqState, node: Node, qtype: QuantizedType) -> Tensor | None:
    x = builder.quantized_sources[node.inputs[0]]
    float_positions = [axis.data for axis in node.inputs[1:] if axis.data is not None]
    units = [_find_common_denominator(positions) for positions in float_positions]
    fixed_positions = [
        np.rint(positions.astype(np.float64) * unit) for positions, unit in zip(float_positions, units, strict=True)
    ]
    position_error = sum(
        np.abs(new / unit - old).max() for new, unit, old in zip(fixed_positions, units, float_positions, strict=True)
    )
    low, high = get_dtype_range(x.dtype)
    if (0.5 + position_error * (high - low)) * QuantizedType.from_tensor(x).scale > TOLERANCE * qtype.scale:
        return None
    positions = (make_constant(axis.astype(np.int32), "positions") for axis in fixed_positions)
    return qtype.requantize_tensor(
        builder, builder.emit_keeping_quantization(ResizeBilinear((units[0], units[1])), x, *positions)
    )


def _find_common_denominator(positions: Array) -> int:
    fractions = {
        Fraction(value).limit_denominator(MAX_RESIZE_DENOMINATOR) for value in np.unique(positions % 1).tolist()
    }
    return min(math.lcm(*(fraction.denominator for fraction in fractions)), MAX_RESIZE_DENOMINATOR)
