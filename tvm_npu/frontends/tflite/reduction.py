"""Converters for reductions over axes, and for other sums."""

import functools
from dataclasses import replace

import numpy as np

from relay_patterns.ir.fixed_point import apply_scale, get_dtype_range, quantize_scale
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import NARROW_TYPES, Tensor
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.elementwise.arithmetic import Add
from relay_patterns.ops.elementwise.int32 import Int32Sum
from relay_patterns.ops.elementwise.unary import Requantize
from relay_patterns.ops.linear.weighted import get_max_magnitude
from relay_patterns.ops.reductions.reduction import Mean, Product, ReduceMax, ReduceMin, Sum
from relay_patterns.qdq.indexing import build_cumulative_sum
from tir_passes.hardware.accelerator import Rounding
from tir_passes.ir.layers import Scale
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite.operation import TfliteOp, register_converter, register_float_converter

_SUM_LEFT_SHIFT = 19
_MAX_MULTIPLIER_INCREMENT = 256  # The search reproduces the first of two roundings, which moves results away from 0.


@register_converter("MEAN", "SUM")
def convert_mean_or_sum(op: TfliteOp) -> Tensor:
    x, output_quantization = op.inputs[0], op.outputs[0].quantization
    if x.dtype in ("int32", "int64"):
        total = op.add_node(Int32Sum(axes=get_reduction_axes(op), keep_dims=bool(op.options.keepDims)), x)
        count = make_constant(np.array(x.size // total.size, x.dtype), "count")
        return total if op.code == "SUM" else op.add_node(FORMULAS["div"], total, count)
    if not (x.quantization and output_quantization):
        raise Refusal(f"The {x.dtype} input or the output has no quantization. Quantize both, or cast to float32.")
    operator_class = Mean if op.code == "MEAN" else Sum
    return op.add_node(
        operator_class.from_quantization(x, output_quantization, get_reduction_axes(op), bool(op.options.keepDims)), x
    )


@register_converter("REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL")
def convert_reduce_min_max(op: TfliteOp) -> Tensor:
    operator_class = ReduceMax if op.code in ("REDUCE_MAX", "REDUCE_ANY") else ReduceMin
    return op.add_node(operator_class(axes=get_reduction_axes(op), keep_dims=bool(op.options.keepDims)), op.inputs[0])


@register_converter("REDUCE_PROD")
@register_float_converter("REDUCE_PROD")
def convert_reduce_product(op: TfliteOp) -> Tensor:
    if (x := op.inputs[0]).dtype not in ("float32", "int32", "int64"):
        raise Refusal(f"There is no product of {x.dtype} values. Leave this operator in float32.")
    return op.add_node(Product(axes=get_reduction_axes(op), keep_dims=bool(op.options.keepDims)), x)


@register_converter("CUMSUM")
def convert_cumulative_sum(op: TfliteOp) -> Tensor:
    x, options = op.inputs[0], op.options
    axis, zero_point = x.normalize_axis(np.asarray(op.get_constant_input(1)).item()), _get_zero_point(x)
    sums = build_cumulative_sum(
        op.builder, x, axis, exclusive=bool(options.exclusive), reverse=bool(options.reverse), zero_point=zero_point
    )
    return sums if sums.dtype == x.dtype else _requantize_sums(op, sums, x.shape[axis])


@register_converter("ADD_N")
@register_float_converter("ADD_N")
def convert_add_n(op: TfliteOp) -> Tensor:
    first, terms = op.inputs[0], op.inputs
    if len({(x.dtype, x.quantization) for x in terms}) > 1:
        raise Refusal("Its inputs differ in type, scale or zero point. Quantize them alike, or use ADD.")
    if first.dtype not in NARROW_TYPES:
        add: Operator = FORMULAS["float_add"] if first.dtype == "float32" else Add()
        result: Tensor = functools.reduce(functools.partial(op.add_node, add), terms)
        return result
    fits_int16 = (len(terms) + 1) * get_max_magnitude(first.dtype, _get_zero_point(first)) < 1 << 15
    widen = Requantize(dtype="int16" if fits_int16 else "int32", input_zero=_get_zero_point(first))
    sums = functools.reduce(functools.partial(op.add_node, Add()), (op.add_node(widen, x) for x in terms))
    return _requantize_sums(op, sums, len(terms))


def _get_zero_point(x: Tensor) -> int:
    return x.quantization.zero_point if x.quantization and x.dtype in NARROW_TYPES else 0


def _requantize_sums(op: TfliteOp, sums: Tensor, term_count: int) -> Tensor:
    """Convert `sums` of centered inputs to the output, as TFLite-Micro's ADD_N and CUMSUM do.

    Those kernels subtract the input zero point once more, and rescale with `_SUM_LEFT_SHIFT` more fraction bits. That
    shift overflows for large sums, so it is used only if no scale without it has the same results.
    """
    x, output = op.inputs[0], op.outputs[0]
    if not (x.quantization and output.quantization):
        raise Refusal(f"The {x.dtype} input or the output has no quantization. Quantize both, or cast to float32.")
    multiplier, shift = quantize_scale(x.quantization.scale / output.quantization.scale)
    requantize = Requantize(output.quantization.zero_point, dtype=output.dtype, input_zero=_get_zero_point(x))
    max_sum = min((term_count + 1) * get_max_magnitude(x.dtype, _get_zero_point(x)), (1 << 31 - _SUM_LEFT_SHIFT) - 1)
    values = np.arange(-max_sum, max_sum + 1)
    shifted_scale = Scale(multiplier, min(shift + _SUM_LEFT_SHIFT, 62))
    limits = np.subtract(get_dtype_range(output.dtype), requantize.zero)
    expected = apply_scale(values << _SUM_LEFT_SHIFT, *shifted_scale, Rounding.DOUBLE).clip(*limits)
    for increment in range(min(_MAX_MULTIPLIER_INCREMENT, (1 << 31) - multiplier)):
        scale = Scale(multiplier + increment, shift)
        if np.array_equal(apply_scale(values, *scale, Rounding.NATURAL).clip(*limits), expected):
            return op.add_node(replace(requantize, scale=scale, rounding=Rounding.NATURAL), sums)
    shifted = op.add_node(
        Requantize(scale=Scale(1 << _SUM_LEFT_SHIFT), dtype="int32", input_zero=requantize.input_zero), sums
    )
    return op.add_node(replace(requantize, scale=shifted_scale, input_zero=0), shifted)


def get_reduction_axes(op: TfliteOp) -> tuple[int, ...]:
    x, axes = op.inputs
    if axes.data is None:
        raise Refusal("The axes are computed at run time. Export the model with constant axes.")
    return tuple(sorted({x.normalize_axis(axis) for axis in axes.data.flat})) if x.shape else ()
