"""A graph builder that folds constants and applies fusion rules to each emitted operator."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relay_patterns.ir.fixed_point import get_dtype_range
from relay_patterns.ir.graph import Graph, GraphBuilder, Node, State
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Quantization, Tensor
from relay_patterns.ops.elementwise.arithmetic import Add, Maximum, Minimum, Multiply, Subtract
from relay_patterns.ops.elementwise.int32 import Int32Sum
from relay_patterns.ops.elementwise.unary import Absolute, Requantize
from relay_patterns.ops.layout import Reshape, Transpose
from relay_patterns.ops.linear.weighted import WeightedOperator
from relay_patterns.shapes import resolve_shape
from relay_patterns.simplify import GraphRewriter, eliminate_dead_nodes

WIDE_TYPES = ("int32", "int64")
_INTERVAL_OPERATORS = (Requantize, Absolute, Add, Subtract, Multiply, Minimum, Maximum)
# A rule takes the builder, the operator and its arguments. It returns a cheaper equivalent, or None.
FusionRule = Callable[..., Tensor | None]


class FusingBuilder(GraphBuilder):
    """A graph builder with fusion. Fused producers remain for other consumers; `build_graph` drops dead ones."""

    def __init__(self, rules: Sequence[tuple[Any, FusionRule]] = ()) -> None:
        super().__init__()
        self.name = ""  # The name of the output of the source operator being converted.
        self.producers: dict[Tensor, Node] = {}  # This includes folded constants.
        # These have several consumers, so fusing their producers would duplicate work.
        self.shared_tensors: set[Tensor] = set()
        self.quantizations: dict[Tensor, Quantization] = {}
        self._rules = rules
        self._bounds: dict[Tensor, tuple[int, int]] = {}

    def emit_op(self, op: Operator, *args: Tensor) -> Tensor:
        if any(x.data is None for x in args):
            for operator_types, rule in self._rules:
                if isinstance(op, operator_types) and (result := rule(self, op, *args)):
                    return result
        return self.apply_op(op, *args, name=self.name)

    def apply_multi_output_op(
        self, op: Operator, *args: Tensor, name: str, quantization: Quantization | None = None
    ) -> list[Tensor]:
        [result] = super().apply_multi_output_op(op, *args, name=name, quantization=quantization)
        if all(x.data is not None for x in args):
            result = _fold_constant_node(self.nodes.pop())
        self.producers[result] = Node(op, args, (result,))
        if result.dtype in WIDE_TYPES and result.data is None:
            self._bounds[result] = self._infer_bounds(op, args, result)
        return [result]

    def emit_reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        op = Reshape(resolve_shape(shape, x.size))
        return x if op.shape == x.shape else self.emit_op(op, x)

    def emit_transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x if list(axes) == list(range(len(x.shape))) else self.emit_op(Transpose(tuple(axes)), x)

    def match_producer(
        self, x: Tensor, operator_types: Any, single_use: bool = False
    ) -> tuple[Any, tuple[Tensor, ...]]:
        """Return the producer of `x` and its inputs if it is one of `operator_types`, else (None, ()).

        With `single_use`, a shared or constant `x` does not match.
        """
        node = self.producers.get(x)
        if (
            node
            and isinstance(node.op, operator_types)
            and not (single_use and (x in self.shared_tensors or x.data is not None))
        ):
            return node.op, node.inputs
        return None, ()

    def get_bounds(self, x: Tensor) -> tuple[int, int]:
        """Return inclusive lower and upper bounds on the values of the integer tensor `x`."""
        if x.data is not None:
            return int(x.data.min()), int(x.data.max())
        return self._bounds.get(x, get_dtype_range(x.dtype))

    def _infer_bounds(self, op: Operator, args: Sequence[Tensor], result: Tensor) -> tuple[int, int]:
        dtype_min, dtype_max = get_dtype_range(result.dtype)
        if isinstance(op, Reshape | Transpose):
            return self.get_bounds(args[0])
        if isinstance(op, WeightedOperator):
            return op.clamp or (dtype_min, dtype_max)
        if isinstance(op, Int32Sum):
            low, high = (bound * (args[0].size // result.size) for bound in self.get_bounds(args[0]))
            return max(low, dtype_min), min(high, dtype_max)
        if not isinstance(op, _INTERVAL_OPERATORS) or any(x.dtype == "int64" for x in args):
            return dtype_min, dtype_max
        corners = zip(*itertools.product(*map(self.get_bounds, args)), strict=True)
        values = op.evaluate_numpy(*(np.array(corner, x.dtype) for corner, x in zip(corners, args, strict=True)))
        low, high = int(values.min()), int(values.max())
        return min(low, op.zero) if isinstance(op, Absolute) else low, high

    def build_graph(
        self, inputs: Sequence[Tensor], outputs: Mapping[str, Tensor], states: Sequence[State] = ()
    ) -> Graph:
        """Return the graph of `outputs` without dead nodes. Of tensors with equal names, the last keeps the name."""
        results = tuple(
            x
            if x.name == name
            else self.apply_op(Reshape(x.shape), x, name=name, quantization=self.quantizations.get(x))
            for name, x in outputs.items()
        )
        graph = eliminate_dead_nodes(Graph(tuple(inputs), results, tuple(self.nodes), tuple(states)))
        nodes = graph.nodes
        name_counts: Counter[str] = Counter()
        replacements: dict[Tensor, Tensor] = {}
        for x in dict.fromkeys((*graph.parameters, *results, *(node.outputs[0] for node in reversed(nodes)))):
            name = f"{x.name}/{name_counts[x.name]}" if name_counts[x.name] else x.name
            name_counts[x.name] += 1
            replacements[x] = replace(x, name=name, quantization=self.quantizations.get(x, x.quantization))

        def substitute_tensors(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
            return tuple(replacements.get(x, x) for x in tensors)

        nodes = tuple(
            Node(node.op, substitute_tensors(node.inputs), substitute_tensors(node.outputs)) for node in nodes
        )
        states = tuple(
            State(replacements[state.current], replacements.get(state.next, state.next), state.initial)
            for state in states
        )
        return Graph(substitute_tensors(inputs), substitute_tensors(results), nodes, states)


def _fold_constant_node(node: Node) -> Tensor:
    if evaluate := getattr(node.op, "evaluate_numpy", None):  # NumPy evaluation is faster than compiling a kernel.
        return replace(node.outputs[0], data=np.asarray(evaluate(*(x.data for x in node.inputs))))
    return GraphRewriter(Graph((), node.outputs, (node,)), []).graph.outputs[0]
