"""Bounds the magnitude of float tensors, for any values of the quantized tensors that they derive from."""

import math
from collections.abc import Callable

import numpy as np

from relay_patterns.ir.graph import Node
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.float_ops import FloatDense, FloatTransposeConv2d
from relay_patterns.ops.cpu.float_windows import FloatAveragePool, FloatConv2d, FloatSum
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.qdq.normalization import match_normalization
from relay_patterns.qdq.quantized_type import QuantizedType, match_clip_limits, match_selection_op
from relay_patterns.qdq.state import QdqState

_FORMULA_BOUNDS: dict[str, Callable[..., float]] = {
    "float_add": lambda a, b: a + b,
    "float_sub": lambda a, b: a + b,
    "float_mul": lambda a, b: a * b,
    "float_logistic": lambda _: 1,
    "float_tanh": lambda _: 1,
}


def get_magnitude_bound(builder: QdqState, x: Tensor) -> float:
    """Return a bound of `abs(x)`, which may be infinite."""
    if x.data is not None:
        return float(np.abs(x.data.astype(np.float64)).max(initial=0))
    if function := builder.functions.get(x):
        return float(np.nan_to_num(np.abs(function.values.astype(np.float64)).max(), nan=math.inf))
    if source := builder.quantized_sources.get(x):
        qtype = QuantizedType.from_tensor(source)
        return qtype.max_magnitude * qtype.scale
    return builder.bounds.get(x, math.inf)


def infer_magnitude_bound(builder: QdqState, node: Node, result: Tensor) -> float:
    """Return a bound of the float `result` of `node`, from the bounds of its operands."""
    op, operands = node.op, node.inputs[node.op.operand_slice]
    if normalization := match_normalization(builder, result):
        return normalization.max_magnitude
    bounds = [get_magnitude_bound(builder, x) for x in operands]
    if get_bound := next((rule for name, rule in _FORMULA_BOUNDS.items() if op is FORMULAS[name]), None):
        return get_bound(*bounds) if all(bounds) or op is not FORMULAS["float_mul"] else 0
    if isinstance(op, FloatDense | FloatConv2d | FloatTransposeConv2d):
        weights = node.inputs[1]
        if weights.data is None:
            return (
                bounds[0]
                * get_magnitude_bound(builder, weights)
                * (weights.shape[-1] if isinstance(op, FloatDense) else math.prod(weights.shape[1:]))
            )
        return bounds[0] * float(
            np.abs(weights.data).sum(-1 if isinstance(op, FloatDense) else (1, 2, 3)).max(initial=0)
        )
    if isinstance(op, FloatSum):
        return bounds[0] * operands[0].size / max(result.size, 1)
    if op is FORMULAS["div"] and (divisors := operands[1].data) is not None and divisors.size and divisors.all():
        return bounds[0] / float(np.abs(divisors).min())
    if limits := match_clip_limits(node):
        return float(np.abs(np.clip([-bounds[0], bounds[0]], min(limits), limits[1])).max())
    if match_selection_op(op) or isinstance(op, FloatAveragePool):
        return max(*bounds, abs(getattr(op, "value", 0)))
    return math.inf
