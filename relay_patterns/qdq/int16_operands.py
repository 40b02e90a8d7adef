"""Chooses int16 types for the unquantized operands of a pointwise function, such as a batch norm before a PReLU."""

from functools import partial

import numpy as np

from relay_patterns.ir.fixed_point import enumerate_dtype_values, get_dtype_range
from relay_patterns.ir.graph import Node
from relay_patterns.ir.tensor import Quantization, Tensor
from relay_patterns.ops.cpu.scalar import FORMULAS, Formula
from relay_patterns.qdq.bounds import get_magnitude_bound
from relay_patterns.qdq.emitter import evaluate_op
from relay_patterns.qdq.int16_functions import MAX_FORMULA_DEPTH
from relay_patterns.qdq.quantized_type import TOLERANCE, QuantizedType
from relay_patterns.qdq.state import QdqState
from tir_passes.ir.views import Array

INT16_RESULT_STEPS = 8  # The function is computed in this many int16 steps for each step of its 8-bit result.
MAX_INT16_ERROR = 1.5  # The distance of any fused int16 tensor from its real value, in its own steps.
_RANGE_MARGIN = 1.25  # Leaves the producer of an operand part of a step for its own error.
_OPERAND_TOLERANCE = TOLERANCE - MAX_INT16_ERROR / INT16_RESULT_STEPS


def make_int16_qtype(scale: float) -> QuantizedType:
    return QuantizedType(Quantization(scale, 0), "int16", get_dtype_range("int16"))


def find_int16_operands(builder: QdqState, node: Node, x: Tensor, qtype: QuantizedType) -> dict[Tensor, QuantizedType]:
    """Return the operands of `x` with their types, or none if their errors could add up to a step of `qtype`."""
    is_binary = any(node.op is FORMULAS[f"float_{name}"] for name in ("add", "sub", "mul", "prelu"))
    leaves = _find_leaves(builder, x, {})
    is_unary = len(leaves) == 1 and x not in leaves
    operands = list(leaves) if is_unary else [operand for operand in node.inputs if operand.data is None and is_binary]
    bounds = {operand: get_magnitude_bound(builder, operand) for operand in operands}
    if not all(0 < bound < np.finfo(np.float32).max for bound in bounds.values()):
        return {}
    qtypes = {operand: make_int16_qtype(bound * _RANGE_MARGIN / 32767) for operand, bound in bounds.items()}
    if is_unary:
        inputs = qtypes[operands[0]].dequantize_values(enumerate_dtype_values("int16"))
        results = _evaluate_function(builder, x, {operands[0]: inputs}).clip(*qtype.dequantize_values(qtype.clamp))
        error = 2 * float(np.abs(np.diff(results)).max())  # The operand's error spans at most two differences.
    else:
        error = MAX_INT16_ERROR * sum(
            _get_gain(builder, node, index) * qtypes[operand].scale
            for index, operand in enumerate(node.inputs)
            if operand in qtypes
        )
    return qtypes if error <= _OPERAND_TOLERANCE * qtype.scale else {}


def _get_gain(builder: QdqState, node: Node, index: int) -> float:
    """Return a bound of the derivative of the binary operator `node` by its operand `index`."""
    other_bound = get_magnitude_bound(builder, node.inputs[1 - index])
    if node.op is FORMULAS["float_prelu"]:
        return max(other_bound, 1)
    return other_bound if node.op is FORMULAS["float_mul"] else 1


def _find_leaves(builder: QdqState, x: Tensor, cache: dict[Tensor, set[Tensor]], depth: int = 0) -> set[Tensor]:
    """Return the tensors from which formulas with uniform constants compute `x`."""
    if x not in cache:
        node, cache[x] = builder.producers.get(x), {x}
        if node and isinstance(node.op, Formula) and depth < MAX_FORMULA_DEPTH:
            variables = [operand for operand in node.inputs if operand.data is None]
            is_uniform = all(y.size and y.data.min() == y.data.max() for y in node.inputs if y.data is not None)
            if is_uniform and all(operand.shape == x.shape for operand in variables):
                leaves = set().union(*map(partial(_find_leaves, builder, cache=cache, depth=depth + 1), variables))
                cache[x] = leaves if len(leaves) == 1 else {x}
    return cache[x]


def _evaluate_function(builder: QdqState, x: Tensor, values: dict[Tensor, Array]) -> Array:
    if x not in values:
        node, shape = builder.producers[x], next(iter(values.values())).shape
        arguments = [
            _evaluate_function(builder, y, values) if y.data is None else np.full(shape, y.data.flat[0])
            for y in node.inputs
        ]
        values[x] = evaluate_op(node.op, arguments)
    return values[x]
