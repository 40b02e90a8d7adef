"""Float functions that several importers compose from the same operators."""

from collections.abc import Callable

from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.float_windows import FloatSum
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.reductions.reduction import ReduceMax

ApplyOp = Callable[..., Tensor]  # Adds an operator with its arguments to the graph, and returns the result.


def subtract_maximum(apply_op: ApplyOp, x: Tensor, axis: int) -> Tensor:
    return apply_op(FORMULAS["float_sub"], x, apply_op(ReduceMax(axes=(axis,), keep_dims=True), x))


def build_log_softmax(apply_op: ApplyOp, x: Tensor, axis: int) -> Tensor:
    shifted = subtract_maximum(apply_op, x, axis)
    total = apply_op(FloatSum(axes=(axis,), keep_dims=True), apply_op(FORMULAS["float_exp"], shifted))
    return apply_op(FORMULAS["float_sub"], shifted, apply_op(FORMULAS["float_log"], total))
