"""Converters for arithmetic and activations on integer tensors."""

import inspect

import numpy as np

from relay_patterns.ir.fixed_point import get_activation_range
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import NARROW_TYPES, Quantization, Tensor
from relay_patterns.ops.elementwise import arithmetic, shifts, unary
from relay_patterns.ops.elementwise.bitwise import BitwiseXor
from relay_patterns.ops.elementwise.prelu import Prelu
from relay_patterns.ops.reductions.argmax import ArgMax, ArgMin
from relay_patterns.ops.reductions.log_softmax import apply_log_softmax
from relay_patterns.ops.reductions.softmax import apply_softmax
from relay_patterns.ops.tables import sigmoid
from relay_patterns.ops.tables.activations import ACTIVATIONS, apply_activation
from tvm_npu.frontends.tflite.operation import TfliteOp, register_converter


def get_quantization(tensor: Tensor) -> Quantization:
    """Return the quantization of `tensor`, or scale 1 and zero point 0 if it has none."""
    return tensor.quantization or Quantization(1.0, 0)


def _get_operand_quantizations(op: TfliteOp) -> list[Quantization]:
    return [get_quantization(tensor) for tensor in (*op.inputs, *op.outputs)]


@register_converter("ADD", "SUB")
def convert_add_or_sub(op: TfliteOp) -> Tensor:
    operator_class, dtype = arithmetic.Add if op.code == "ADD" else arithmetic.Subtract, op.outputs[0].dtype
    if dtype not in NARROW_TYPES:
        return op.add_node(operator_class(clamp=get_activation_range(op.fused_activation, None, dtype)), *op.inputs)
    a, b, result = _get_operand_quantizations(op)
    return op.add_node(operator_class.from_quantization(a, b, result, dtype, op.get_output_clamp()), *op.inputs)


@register_converter("MUL")
def convert_mul(op: TfliteOp) -> Tensor:
    dtype = op.outputs[0].dtype
    if dtype not in NARROW_TYPES:
        return op.add_node(
            arithmetic.Multiply(clamp=get_activation_range(op.fused_activation, None, dtype)), *op.inputs
        )
    a, b, result = _get_operand_quantizations(op)
    return op.add_node(arithmetic.Multiply.from_quantization(a, b, result, dtype, op.get_output_clamp()), *op.inputs)


@register_converter("SQUARED_DIFFERENCE")
def convert_squared_difference(op: TfliteOp) -> Tensor:
    operator_class, dtype = arithmetic.SquaredDifference, op.outputs[0].dtype
    a, b, result = _get_operand_quantizations(op)
    return op.add_node(
        operator_class.from_quantization(a, b, result, dtype) if dtype in NARROW_TYPES else operator_class(), *op.inputs
    )


@register_converter("BITWISE_XOR")
def convert_bitwise_xor(op: TfliteOp) -> Tensor:
    return op.add_node(BitwiseXor(), *op.inputs)


@register_converter("MINIMUM", "MAXIMUM")
def convert_min_max(op: TfliteOp) -> Tensor:
    return op.add_node(arithmetic.Minimum() if op.code == "MINIMUM" else arithmetic.Maximum(), *op.inputs)


@register_converter("RIGHT_SHIFT", "STABLEHLO_SHIFT_LEFT")
def convert_shift(op: TfliteOp) -> Tensor:
    return op.add_node(shifts.ShiftRight() if op.code == "RIGHT_SHIFT" else shifts.ShiftLeft(), *op.inputs)


@register_converter("QUANTIZE", "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
def convert_requantize(op: TfliteOp) -> Tensor:
    (source, result), dtype = _get_operand_quantizations(op), op.outputs[0].dtype
    clamp = None if op.code == "QUANTIZE" else get_activation_range(op.code, result, dtype)
    return op.add_node(unary.Requantize.from_quantization(source, result, dtype, clamp), *op.inputs)


@register_converter("CAST")
def convert_cast(op: TfliteOp) -> Tensor:
    return op.add_node(unary.Cast(op.outputs[0].dtype), *op.inputs)


@register_converter("ABS")
def convert_abs(op: TfliteOp) -> Tensor:
    source, result = _get_operand_quantizations(op)
    return op.add_node(unary.Absolute.from_quantization(source, result, op.outputs[0].dtype), *op.inputs)


@register_converter("NEG")
def convert_neg(op: TfliteOp) -> Tensor:
    """Convert NEG. TFLite ignores the quantization, and the dtype's minimum wraps to itself."""
    [x] = op.inputs
    subtract = arithmetic.Subtract(dtype="int32" if x.dtype in NARROW_TYPES else None)
    negated = op.graph.apply_op(subtract, make_constant(np.zeros((), x.dtype), "zero"), x, name=f"{x.name}/negated")
    return op.add_node(unary.Cast(x.dtype), negated)


@register_converter("LEAKY_RELU")
def convert_leaky_relu(op: TfliteOp) -> Tensor:
    source, result = _get_operand_quantizations(op)
    return op.add_node(unary.LeakyRelu.from_quantization(source, result, op.options.alpha), *op.inputs)


@register_converter("PRELU")
def convert_prelu(op: TfliteOp) -> Tensor:
    return op.add_node(Prelu.from_quantization(*_get_operand_quantizations(op)), *op.inputs)


@register_converter(*ACTIVATIONS)
def convert_lut_activation(op: TfliteOp) -> Tensor:
    [x], [result] = op.inputs, op.outputs
    if x.dtype == "int16" and op.code in ("LOGISTIC", "TANH"):
        operator_class = sigmoid.Logistic if op.code == "LOGISTIC" else sigmoid.Tanh
        return operator_class.from_input_scale(get_quantization(x).scale).add_to_graph(op.graph, x, result.name)
    options = {name: getattr(op.options, name) for name in inspect.getfullargspec(ACTIVATIONS[op.code]).kwonlyargs}
    return apply_activation(op.graph, op.code, x, get_quantization(result), result.name, **options)


@register_converter("SOFTMAX")
def convert_softmax(op: TfliteOp) -> Tensor:
    [x], [result] = op.inputs, op.outputs
    return apply_softmax(op.graph, x, op.options.beta, result.name, result.dtype)


@register_converter("LOG_SOFTMAX")
def convert_log_softmax(op: TfliteOp) -> Tensor:
    return apply_log_softmax(op.graph, op.inputs[0], op.outputs[0].name)


@register_converter("ARG_MAX", "ARG_MIN")
def convert_arg_min_max(op: TfliteOp) -> Tensor:
    x, axis = op.inputs
    if x.dtype == "bool":  # TVM cannot compare booleans.
        x = op.graph.apply_op(unary.Cast("int8"), x, name=f"{x.name}/int8")
    operator_class = ArgMax if op.code == "ARG_MAX" else ArgMin
    return op.add_node(operator_class(x.normalize_axis(axis.data.item()), op.outputs[0].dtype), x)
