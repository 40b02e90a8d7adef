"""Converters for QNN conversions and elementwise operators. They use TFLite's arithmetic where it exists."""

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.fixed_point import enumerate_dtype_values, get_dtype_range
from relay_patterns.ir.tensor import NARROW_TYPES, Quantization, Tensor
from relay_patterns.ops.cpu.scalar import Quantize
from relay_patterns.ops.elementwise.arithmetic import Add, Multiply, Subtract
from relay_patterns.ops.elementwise.unary import Absolute, LeakyRelu, Requantize
from relay_patterns.ops.layout import Concatenate, Reshape
from relay_patterns.ops.linear.weighted import quantize_channel_scales
from relay_patterns.ops.reductions.reduction import Mean, Sum
from relay_patterns.ops.reductions.softmax import apply_softmax
from relay_patterns.ops.tables import sigmoid
from relay_patterns.ops.tables.activations import apply_activation, compute_hard_swish
from relay_patterns.qdq import layers
from tir_passes.hardware.accelerator import Rounding
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.chains import primitives
from tvm_npu.frontends.relay.arithmetic import emit_unary_formula, get_reduction_axes
from tvm_npu.frontends.relay.operation import RelayOp, get_constant_data, register_converter

_WEIGHTED_CODES = ("qnn.conv2d", "qnn.conv2d_transpose", "qnn.dense", "qnn.batch_matmul")
_BINARY_OPERATORS = {
    "qnn.add": (Add, "float_add"),
    "qnn.subtract": (Subtract, "float_sub"),
    "qnn.mul": (Multiply, "float_mul"),
}
_LUT_ACTIVATIONS = {"exp": "EXP", "log": "LOG", "rsqrt": "RSQRT", "sqrt": "SQRT", "sigmoid": "LOGISTIC", "tanh": "TANH"}
_UNARY_FUNCTIONS = ("abs", "erf", "hardswish", *_LUT_ACTIVATIONS)


def _get_scales(op: RelayOp, index: int) -> Array:
    scales = op.get_constant_input(index)
    limits.check_scale(op.graph.name, float(scales.max()))
    if not scales.min() > 0:
        raise Refusal(f"A scale is {scales.min()}. Calibrate the model again.")
    return scales


def _is_per_tensor(op: RelayOp, *indices: int) -> bool:
    return all(np.unique(op.get_constant_input(index)).size == 1 for index in indices)


def get_quantization(op: RelayOp, index: int) -> Quantization:
    """Return the quantization in arguments `index` (scale) and `index + 1` (zero point)."""
    if not _is_per_tensor(op, index, index + 1):
        raise Refusal("A feature map has a scale or a zero point for each channel. Quantize it per tensor.")
    return Quantization(float(_get_scales(op, index).flat[0]), int(op.get_constant_input(index + 1).flat[0]))


def record_quantization(op: RelayOp, x: Tensor, quantization: Quantization) -> Tensor:
    if x.dtype in NARROW_TYPES:
        limits.check_zero_point(x.name, quantization.zero_point, get_dtype_range(x.dtype))
        op.graph.quantizations.setdefault(x, quantization)
    return x


def _attach_quantization(op: RelayOp, x: Tensor, quantization: Quantization) -> Tensor:
    """Return a view of `x` that carries `quantization`, for functions that read `Tensor.quantization`."""
    return op.graph.apply_op(
        Reshape(x.shape), record_quantization(op, x, quantization), name=x.name, quantization=quantization
    )


def dequantize_tensor(op: RelayOp, x: Tensor, index: int, axis: int = -1) -> Tensor:
    if _is_per_tensor(op, index, index + 1):
        record_quantization(op, x, get_quantization(op, index))
    return op.qdq.dequantize_tensor(
        x,
        op.broadcast_along_axis(_get_scales(op, index), axis),
        op.broadcast_along_axis(op.get_constant_input(index + 1), axis),
    )


def quantize_tensor(op: RelayOp, x: Tensor, index: int, dtype: str, axis: int = -1) -> Tensor:
    result = op.qdq.quantize_tensor(
        x,
        op.broadcast_along_axis(_get_scales(op, index), axis),
        op.broadcast_along_axis(op.get_constant_input(index + 1), axis),
        dtype,
    )
    return (
        record_quantization(op, result, get_quantization(op, index)) if _is_per_tensor(op, index, index + 1) else result
    )


@register_converter("qnn.dequantize")
def convert_dequantize(op: RelayOp) -> Tensor:
    return dequantize_tensor(op, op.x, 1, op.get_int_attr("axis"))


@register_converter("qnn.quantize")
def convert_quantize(op: RelayOp) -> Tensor:
    x, dtype = op.x, op.get_string_attr("out_dtype")
    if dtype in NARROW_TYPES and _is_per_tensor(op, 1, 2):
        result = get_quantization(op, 1)
        if x.dtype == "float32" and x not in op.qdq.producers and x not in op.qdq.quantized_sources:
            return record_quantization(
                op, op.graph.emit_op(Quantize(result.scale, result.zero_point, dtype), x), result
            )
        if converted := _match_tflite_activation(op, result, dtype):
            return record_quantization(op, converted, result)
    return quantize_tensor(op, x, 1, dtype, op.get_int_attr("axis"))


def _match_tflite_activation(op: RelayOp, result: Quantization, dtype: str) -> Tensor | None:
    """Recover a TFLite integer activation that TVM imported as dequantize, float function, quantize."""
    function = op.match_producer("abs", "nn.leaky_relu", "nn.softmax", *_LUT_ACTIVATIONS)
    x = function and op.qdq.quantized_sources.get(function.x)
    if function and x and x.dtype == dtype:
        return _emit_tflite_activation(function, function.code.removeprefix("nn."), x, result)
    x, values = op.qdq.functions.get(op.x, (None, 0))
    if x and x.quantization and x.dtype == dtype:
        real = (enumerate_dtype_values(dtype).astype(float) - x.quantization.zero_point) * x.quantization.scale
        if np.allclose(values, compute_hard_swish(real), atol=1e-6):
            return apply_activation(op.graph, "HARD_SWISH", x, result, op.graph.name)
    return None


def _emit_tflite_activation(op: RelayOp, function: str, x: Tensor, result: Quantization) -> Tensor | None:
    """Emit TFLite's kernel for `function`, or return None if none exists for the quantization `result`."""
    assert x.quantization
    (low, high), is_int16 = get_dtype_range(x.dtype), x.dtype == "int16"
    sigmoid_quantization = Quantization(2**-15, 0) if is_int16 else Quantization(1 / 256, low)
    tanh_quantization = sigmoid_quantization if is_int16 else Quantization(1 / 128, (low + high + 1) // 2)
    if result != {"softmax": sigmoid_quantization, "sigmoid": sigmoid_quantization, "tanh": tanh_quantization}.get(
        function, result
    ):
        return None
    if function == "softmax":
        is_last_axis = op.normalize_axis(op.get_int_attr("axis")) == len(x.shape) - 1
        return apply_softmax(op.graph, x, 1.0, op.graph.name) if is_last_axis else None
    if function == "abs":
        return op.graph.emit_op(Absolute.from_quantization(x.quantization, result, x.dtype), x)
    if function == "leaky_relu":
        return op.graph.emit_op(
            LeakyRelu.from_quantization(x.quantization, result, float(np.float32(op.get_float_attr("alpha")))), x
        )
    if is_int16 and function in ("sigmoid", "tanh"):
        operator_class = sigmoid.Logistic if function == "sigmoid" else sigmoid.Tanh
        return operator_class.from_input_scale(x.quantization.scale).add_to_graph(op.graph, x, op.graph.name)
    return (
        apply_activation(op.graph, _LUT_ACTIVATIONS[function], x, result, op.graph.name)
        if function in _LUT_ACTIVATIONS
        else None
    )


@register_converter(*(f"qnn.{function}" for function in (*_UNARY_FUNCTIONS, "leaky_relu", "softmax")))
def convert_activation(op: RelayOp) -> Tensor:
    function, result = op.code.removeprefix("qnn."), get_quantization(op, 3)
    if op.x.dtype in NARROW_TYPES and (
        converted := _emit_tflite_activation(
            op, function, _attach_quantization(op, op.x, get_quantization(op, 1)), result
        )
    ):
        return record_quantization(op, converted, result)
    x = dequantize_tensor(op, op.x, 1)
    x = (
        layers.build_softmax(op.qdq, x, op.get_int_attr("axis"))
        if function == "softmax"
        else emit_unary_formula(op, function, x)
    )
    return quantize_tensor(op, x, 3, op.x.dtype)


@register_converter(*_BINARY_OPERATORS)
def convert_binary(op: RelayOp) -> Tensor:
    (a, b, *_), (operator_class, formula) = op.inputs, _BINARY_OPERATORS[op.code]
    if a.dtype == b.dtype and a.dtype in NARROW_TYPES and _is_per_tensor(op, *range(2, 8)):
        a_quantization, b_quantization, result = (get_quantization(op, index) for index in (2, 4, 6))
        operator = operator_class.from_quantization(a_quantization, b_quantization, result, a.dtype)  # type: ignore[attr-defined]
        return record_quantization(
            op,
            op.graph.emit_op(
                operator, record_quantization(op, a, a_quantization), record_quantization(op, b, b_quantization)
            ),
            result,
        )
    operands = (
        dequantize_tensor(op, a, 2, op.get_int_attr("lhs_axis")),
        dequantize_tensor(op, b, 4, op.get_int_attr("rhs_axis")),
    )
    return quantize_tensor(op, op.qdq.apply_formula(formula, *operands), 6, a.dtype)


@register_converter("qnn.concatenate")
def convert_concatenate(op: RelayOp) -> Tensor:
    result, parts = get_quantization(op, 3), []
    for x, scale, zero_point in zip(*op.inputs[:3], strict=True):
        input_quantization = Quantization(get_constant_data(scale).item(), int(get_constant_data(zero_point).item()))
        record_quantization(op, x, input_quantization)
        parts.append(
            x
            if input_quantization == result
            else op.graph.emit_op(Requantize.from_quantization(input_quantization, result, x.dtype), x)
        )
    return record_quantization(
        op, op.graph.emit_op(Concatenate(parts[0].normalize_axis(op.get_int_attr("axis"))), *parts), result
    )


@register_converter("qnn.requantize")
def convert_requantize(op: RelayOp) -> Tensor:
    x, dtype, result = op.x, op.get_string_attr("out_dtype"), get_quantization(op, 3)
    if x.dtype == "float32" or dtype not in (*NARROW_TYPES, "int32") or not _is_per_tensor(op, 2):
        raise Refusal(
            f"It converts from {x.dtype} to {dtype}. Requantize integers with one zero point to 32 bits or fewer."
        )
    reduction = op.match_producer("mean", "sum")
    widening = reduction and reduction.match_producer("cast")
    if reduction and widening and widening.x.dtype == dtype:
        x, operator_class = (
            _attach_quantization(op, widening.x, get_quantization(op, 1)),
            Mean if reduction.code == "mean" else Sum,
        )
        operator = operator_class.from_quantization(
            x, result, get_reduction_axes(reduction), bool(reduction.get_int_attr("keepdims"))
        )
        return record_quantization(op, op.graph.emit_op(operator, x), result)
    if _is_per_tensor(op, 1):
        record_quantization(op, x, get_quantization(op, 1))
    weighted_op = _match_weighted_producer(op)
    rounds_once = x.dtype == "int64" or bool(
        weighted_op and (weighted_op.code, weighted_op.x.dtype) == ("qnn.dense", "uint8")
    )
    scales = quantize_channel_scales(
        _get_exact_input_scales(op, weighted_op) / result.scale, reduce_to_int16=x.dtype == "int64"
    )
    multiplier, shift = (
        op.broadcast_along_axis(get_constant_data(values), op.get_int_attr("axis")) for values in scales
    )
    fields = {"dtype": dtype, "input_zero": int(op.get_constant_input(2).flat[0]), "zero": result.zero_point}
    rounding = Rounding.NATURAL if rounds_once else Rounding.DOUBLE
    return record_quantization(
        op, primitives.emit_rescale(op.graph, x, multiplier, shift, rounding=rounding, **fields), result
    )


def _match_weighted_producer(op: RelayOp) -> RelayOp | None:
    return (op.match_producer("nn.bias_add", "add", "reshape") or op).match_producer(*_WEIGHTED_CODES)


def _get_exact_input_scales(op: RelayOp, weighted_op: RelayOp | None) -> Array:
    """Return the input scales in float64. Relay rounds input scale * weight scale to float32; TFLite does not."""
    declared = _get_scales(op, 1).astype(np.float64).ravel()
    if (
        weighted_op
        and weighted_op.get_constant_input(4).size == 1
        and weighted_op.get_constant_input(5).size in (1, declared.size)
    ):
        exact = weighted_op.get_constant_input(4).item() * weighted_op.get_constant_input(5).astype(np.float64).ravel()
        if np.allclose(exact, declared, rtol=2**-22, atol=0):
            return np.asarray(exact)
    return declared
