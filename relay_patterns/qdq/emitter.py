"""Adds operators to a graph, and folds those whose arguments are constant."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from relay_patterns.ir.cpu_kernels import run_node
from relay_patterns.ir.graph import GraphBuilder, Node, make_constant
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Quantization, Tensor
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.elementwise.unary import Cast
from relay_patterns.ops.layout import Concatenate, Gather, Reshape, Slice, Tile, Transpose
from tir_passes.ir.views import Array

# NumPy implementations of the operators that are constant-folded most often, which avoid compiling a kernel.
_NUMPY_KERNELS: dict[type[Operator], Callable[..., Any]] = {
    Reshape: lambda op, x: x.reshape(op.shape),
    Transpose: lambda op, x: x.transpose(op.axes),
    Slice: lambda op, x: x[op.index],
    Tile: lambda op, x: np.tile(x, op.repeats),
    Gather: lambda op, x, indices: x.take(indices, op.axis, mode="clip"),
    Concatenate: lambda op, *parts: np.concatenate(parts, op.axis),
    Cast: lambda op, x: x.astype(op.dtype),
    type(FORMULAS["float_add"]): lambda op, a, b: a + b,
    type(FORMULAS["float_sub"]): lambda op, a, b: a - b,
    type(FORMULAS["float_mul"]): lambda op, a, b: a * b,
}


def evaluate_op(op: Operator, arguments: Sequence[Array]) -> Array:
    if type(op) in _NUMPY_KERNELS:
        with np.errstate(all="ignore"):
            return np.asarray(_NUMPY_KERNELS[type(op)](op, *arguments))
    graph = GraphBuilder()
    graph.apply_op(op, *map(make_constant, arguments), name="result")
    return run_node(graph.nodes[0], arguments)[0]


class Emitter:
    def __init__(self, nodes: list[Node]) -> None:
        self.graph = GraphBuilder(nodes)
        self.name = "result"  # The name of the nodes that are added next.

    def set_name(self, name: str) -> Self:
        self.name = name
        return self

    def emit_op(self, op: Operator, *args: Tensor, quantization: Quantization | None = None) -> Tensor:
        """Add `op` without pattern matching, or fold it if its arguments are constant."""
        result = self.graph.apply_op(op, *args, name=self.name, quantization=quantization)
        constant_arguments = [x.data for x in args if x.data is not None]
        if len(constant_arguments) < len(args):
            return result
        self.graph.nodes.pop()
        return replace(result, data=np.asarray(evaluate_op(op, constant_arguments), order="C"))

    def emit_annotation(self, x: Tensor, quantization: Quantization) -> Tensor:
        """Return the stored values of `x` with another `quantization`."""
        return self.emit_op(Reshape(x.shape), x, quantization=quantization)

    def emit_keeping_quantization(self, op: Operator, *args: Tensor) -> Tensor:
        """Call `emit_op`, and give the result the quantization of the first argument."""
        return self.emit_op(op, *args, quantization=args[0].quantization)
