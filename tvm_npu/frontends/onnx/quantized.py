"""Converters for QuantizeLinear, DequantizeLinear and QOperator nodes (dequantize, float node, quantize)."""

from dataclasses import replace

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.tensor import Tensor
from relay_patterns.qdq import layers
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.onnx import file
from tvm_npu.frontends.onnx.operation import CONVERTERS, OnnxOp, register_converter

_CONTRIB_PREFIX = "com.microsoft."


def _get_quantization_parameters(op: OnnxOp, x: Tensor, index: int, axis: int) -> tuple[Array, Array]:
    """Return the scale (input `index`) and zero point (input `index + 1`), broadcastable against `x`."""
    scale = op.get_constant_input(index)
    zero_point = op.get_constant_input(index + 1) if op.get_optional_input(index + 1) else np.zeros((), np.int32)
    limits.check_scale(x.name, float(np.abs(scale).max()))
    if zero_point.dtype.kind not in "iu":
        raise Refusal(f"The zero point of {x.name!r} is {zero_point.dtype}. Quantize it to int8, uint8 or int16.")

    def broadcast_parameter(values: Array) -> Array:
        if values.size == 1:
            return values.reshape(())
        if block_size := op.attributes.get("block_size"):
            return np.asarray(values.take(np.arange(x.shape[axis]) // block_size, axis))
        shape = [1] * len(x.shape)
        shape[axis] = x.shape[axis]
        return values.reshape(shape)

    return broadcast_parameter(scale), broadcast_parameter(zero_point)


def _dequantize_input(op: OnnxOp, index: int, axis: int = 1) -> Tensor:
    """Dequantize input `index` with the scale and zero point in the next two inputs."""
    x = op.inputs[index]
    return op.builder.dequantize_tensor(x, *_get_quantization_parameters(op, x, index + 1, axis))


def _quantize_result(op: OnnxOp, x: Tensor, index: int, dtype: str, axis: int = 1) -> Tensor:
    """Quantize `x` with the scale at input `index`, to the dtype of the zero point if present, else `dtype`."""
    zero_point = op.get_optional_input(index + 1)
    return op.builder.quantize_tensor(
        x, *_get_quantization_parameters(op, x, index, axis), zero_point.dtype if zero_point else dtype
    )


def _convert_as_float(op: OnnxOp, code: str, *inputs: Tensor | None) -> Tensor:
    result = CONVERTERS[code](replace(op, code=code, inputs=list(inputs)))
    assert isinstance(result, Tensor)
    return result


@register_converter("DequantizeLinear", f"{_CONTRIB_PREFIX}DequantizeLinear")
def convert_dequantize_linear(op: OnnxOp) -> Tensor:
    if op.attributes.get("output_dtype"):
        file.decode_dtype(op.builder.name, op.attributes["output_dtype"])
    return _dequantize_input(op, 0, op.attributes.get("axis", 1))


@register_converter("QuantizeLinear", f"{_CONTRIB_PREFIX}QuantizeLinear")
def convert_quantize_linear(op: OnnxOp) -> Tensor:
    declared = op.attributes.get("output_dtype")
    dtype = file.decode_dtype(op.builder.name, declared) if declared else "uint8"
    return _quantize_result(op, op.inputs[0], 1, dtype, op.attributes.get("axis", 1))


def _dequantize_bias(op: OnnxOp, index: int, alpha: float = 1) -> Tensor | None:
    """Dequantize the optional bias at input `index`. Its scale is input scale * weight scale."""
    if (bias := op.get_optional_input(index)) is None:
        return None
    scale = op.get_constant_input(1).ravel() * op.get_constant_input(4).ravel()
    return op.builder.apply_formula(
        "float_mul", op.builder.dequantize_tensor(bias, scale, np.zeros((), np.int32)), alpha
    )


@register_converter("QLinearConv")
def convert_qlinear_conv(op: OnnxOp) -> Tensor:
    result = _convert_as_float(
        op, "Conv", _dequantize_input(op, 0), _dequantize_input(op, 3, axis=0), _dequantize_bias(op, 8)
    )
    return _quantize_result(op, result, 6, op.inputs[0].dtype)


@register_converter("QLinearMatMul")
def convert_qlinear_matmul(op: OnnxOp) -> Tensor:
    result = layers.build_matmul(op.builder, _dequantize_input(op, 0, axis=-2), _dequantize_input(op, 3, axis=-1))
    return _quantize_result(op, result, 6, op.inputs[0].dtype)


@register_converter(f"{_CONTRIB_PREFIX}QGemm")
def convert_qgemm(op: OnnxOp) -> Tensor:
    weights = _dequantize_input(op, 3, axis=0 if op.attributes.get("transB") else 1)
    result = _convert_as_float(
        op, "Gemm", _dequantize_input(op, 0), weights, _dequantize_bias(op, 6, op.attributes.get("alpha", 1))
    )
    return _quantize_result(op, result, 7, op.inputs[0].dtype) if op.get_optional_input(7) else result


@register_converter(*(f"{_CONTRIB_PREFIX}QLinear{code}" for code in ("Add", "Mul")))
def convert_qlinear_binary(op: OnnxOp) -> Tensor:
    result = _convert_as_float(
        op, op.code.removeprefix(f"{_CONTRIB_PREFIX}QLinear"), _dequantize_input(op, 0), _dequantize_input(op, 3)
    )
    return _quantize_result(op, result, 6, op.inputs[0].dtype)


@register_converter(
    *(f"{_CONTRIB_PREFIX}QLinear{code}" for code in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"))
)
def convert_qlinear_unary(op: OnnxOp) -> Tensor:
    x, code = _dequantize_input(op, 0), op.code.removeprefix(f"{_CONTRIB_PREFIX}QLinear")
    if op.attributes.get("channels_last"):
        channels_first = layers.build_transpose(op.builder, x, (0, len(x.shape) - 1, *range(1, len(x.shape) - 1)))
        result = layers.build_transpose(
            op.builder, _convert_as_float(op, code, channels_first), (0, *range(2, len(x.shape)), 1)
        )
    else:
        result = _convert_as_float(op, code, x)
    return _quantize_result(op, result, 3, op.inputs[0].dtype)


@register_converter(f"{_CONTRIB_PREFIX}QLinearSoftmax")
def convert_qlinear_softmax(op: OnnxOp) -> Tensor:
    softmax_op = replace(op, opset=op.attributes["opset"], attributes={"axis": -1} | op.attributes)
    return _quantize_result(
        op, _convert_as_float(softmax_op, "Softmax", _dequantize_input(op, 0)), 3, op.inputs[0].dtype
    )


@register_converter(f"{_CONTRIB_PREFIX}QLinearConcat")
def convert_qlinear_concat(op: OnnxOp) -> Tensor:
    parts = [_dequantize_input(op, index) for index in range(2, len(op.inputs), 3)]
    return _quantize_result(op, _convert_as_float(op, "Concat", *parts), 0, op.inputs[2].dtype)


@register_converter(f"{_CONTRIB_PREFIX}QLinearWhere")
def convert_qlinear_where(op: OnnxOp) -> Tensor:
    result = _convert_as_float(op, "Where", op.inputs[0], _dequantize_input(op, 1), _dequantize_input(op, 4))
    return _quantize_result(op, result, 7, op.inputs[1].dtype)
