"""Chooses the execution order: the model's order, unless another has lower peak memory."""

import itertools

from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Reshape, Slice


def sort_nodes_for_min_memory(graph: Graph) -> tuple[Node, ...]:
    return min(graph.nodes, _schedule_as_late_as_possible(graph), key=lambda nodes: _estimate_peak_bytes(graph, nodes))


def _schedule_as_late_as_possible(graph: Graph) -> tuple[Node, ...]:
    """Order nodes depth-first, longest branch first. Exporters often hoist all steps of an unrolled loop."""
    producer = {tensor: node for node in graph.nodes for tensor in node.outputs}
    depth: dict[Node, int] = {}

    def get_producers(tensors: tuple[Tensor, ...]) -> list[Node]:
        return sorted((producer[tensor] for tensor in reversed(tensors) if tensor in producer), key=depth.__getitem__)

    for node in graph.nodes:
        depth[node] = 1 + max((depth[source] for source in get_producers(node.inputs)), default=0)
    scheduled: dict[Node, None] = {}
    stack = get_producers(graph.results)
    while stack:
        if pending := [source for source in get_producers(stack[-1].inputs) if source not in scheduled]:
            stack += pending
        else:
            scheduled[stack.pop()] = None
    return tuple(scheduled)


def _estimate_peak_bytes(graph: Graph, nodes: tuple[Node, ...]) -> int:
    """Return the peak size of the live tensors, assuming that each is fully materialized."""
    alias_root: dict[Tensor, Tensor] = {}  # The tensor whose storage each view aliases.
    first_write = dict.fromkeys(graph.inputs, 0)
    last_read: dict[Tensor, int] = {}
    for time, node in enumerate(nodes):
        last_read |= {alias_root.get(tensor, tensor): time for tensor in node.inputs}
        if isinstance(node.op, Reshape | Slice):
            alias_root[node.outputs[0]] = alias_root.get(node.inputs[0], node.inputs[0])
        else:
            first_write |= dict.fromkeys(node.outputs, time)
    last_read |= {alias_root.get(tensor, tensor): len(nodes) for tensor in graph.results}
    byte_deltas = [0] * (len(nodes) + 2)
    for tensor, start in first_write.items():
        size = tensor.nbytes
        byte_deltas[start] += size
        byte_deltas[last_read.get(tensor, start) + 1] -= size
    return max(itertools.accumulate(byte_deltas))
