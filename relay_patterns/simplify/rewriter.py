"""Rebuilds a graph under rewrite rules, with constant folding and dead node elimination."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from relay_patterns.ir.cpu_kernels import run_node
from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Reshape, Slice, Transpose
from tir_passes.ir.views import Array


class GraphRewriter:
    """Rebuilds a graph node by node. A rule sees a node and its predecessors, and may replace the node."""

    def __init__(self, graph: Graph, rules: Sequence[RewriteRule]) -> None:
        self._rules = rules
        self._nodes: list[Node] = []
        self._substitutions: dict[Tensor, Tensor] = {}  # The tensor that consumers read instead of each key.
        self._layout_results: dict[tuple[Operator, tuple[Tensor, ...]], Tensor] = {}
        self.producer: dict[Tensor, Node] = {}
        self.uses = Counter([*graph.results, *(tensor for node in graph.nodes for tensor in node.inputs)])
        unsliced = (tensor for node in graph.nodes if not isinstance(node.op, Slice) for tensor in node.inputs)
        self.fully_read = {*graph.results, *unsliced}  # Tensors that are needed whole.
        for node in graph.nodes:
            self._add_node(node)
        outputs = tuple(map(self._attach_folded_data, graph.outputs))
        states = tuple(state._replace(next=self._attach_folded_data(state.next)) for state in graph.states)
        self.graph = eliminate_dead_nodes(Graph(graph.inputs, outputs, tuple(self._nodes), states))

    def _attach_folded_data(self, tensor: Tensor) -> Tensor:
        data = self._substitutions.get(tensor, tensor).data
        return tensor if data is None else replace(tensor, data=data)

    def _add_node(self, node: Node) -> None:
        inputs = tuple(self._substitutions.get(tensor, tensor) for tensor in node.inputs)
        node = node if inputs == node.inputs else replace(node, inputs=inputs)
        if values := fold_constants(node):
            self._substitutions |= {
                output: replace(output, data=value) for output, value in zip(node.outputs, values, strict=True)
            }
            return
        for rule in self._rules:
            if replacement := rule(self, node):
                for new_node in replacement:
                    self._add_node(new_node)
                return
        self._substitutions |= {
            output: replace(output, data=np.empty(output.shape, output.dtype))
            for output in node.outputs
            if not output.size
        }
        if isinstance(node.op, Reshape | Transpose | Slice):
            is_identity = node.op == Reshape(inputs[0].shape)
            canonical = (
                inputs[0] if is_identity else self._layout_results.setdefault((node.op, inputs), node.outputs[0])
            )
            self._substitutions[node.outputs[0]] = canonical  # The node is retained only if it defines a graph result.
        self._nodes.append(node)
        self.producer.update(dict.fromkeys(node.outputs, node))


RewriteRule = Callable[[GraphRewriter, Node], Sequence[Node] | None]


def eliminate_dead_nodes(graph: Graph) -> Graph:
    live_tensors, nodes = set(graph.results), []
    for node in reversed(graph.nodes):
        if live_tensors.intersection(node.outputs):
            live_tensors.update(node.inputs)
            nodes.append(node)
    return replace(graph, nodes=tuple(reversed(nodes)))


def evaluate_layout_op(op: Operator, x: Array) -> Array | None:
    """Evaluate a reshape, transpose or slice in NumPy, without compiling a kernel; else return None."""
    if isinstance(op, Reshape):
        return x.reshape(op.shape)
    if isinstance(op, Transpose):
        return x.transpose(op.axes)
    return np.asarray(x[op.index]) if isinstance(op, Slice) else None


def fold_constants(node: Node) -> list[Array] | None:
    if not any(tensor.size for tensor in node.outputs):
        return [np.empty(tensor.shape, tensor.dtype) for tensor in node.outputs]
    arguments = [tensor.data for tensor in node.inputs if tensor.data is not None]
    if len(arguments) < len(node.inputs):
        return None
    layout_result = evaluate_layout_op(node.op, arguments[0]) if arguments else None
    return run_node(node, arguments) if layout_result is None else [layout_result.copy(order="C")]
