"""Refuses a long graph with too many layers before it is converted to Relax and partitioned, which takes longer."""

from collections import defaultdict
from collections.abc import Hashable

from relay_patterns import limits
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.ir.graph import Graph, Node
from relay_patterns.legalize.lower_graph import lower_graph, make_buffer
from relay_patterns.partition import Partition
from relay_patterns.partition.patterns import get_fallback_reasons, has_builtin_patterns
from relay_patterns.partition.regions import group_into_regions
from relay_patterns.partition.small_regions import CpuCostModel, find_small_regions
from relay_patterns.target import make_target
from tir_passes.hardware.architecture import Architecture
from tir_passes.ir.views import Role
from tir_passes.support.errors import Refusal

_MIN_NODE_COUNT = 1000  # A shorter graph reaches its lowering within a second.


def check_layer_limit(graph: Graph, architecture: Architecture, cost_model: CpuCostModel | None) -> None:
    """Lower `graph` early if an estimate exceeds the limit. Only the lowering refuses, so the estimate may err."""
    if len(graph.nodes) < _MIN_NODE_COUNT or not has_builtin_patterns(graph):
        return
    with make_target(architecture):
        if _estimate_layer_count(graph, architecture) <= limits.MAX_LAYERS:
            return
        reasons = {node: x for node in graph.nodes if (x := get_fallback_reasons(node.op, node.inputs))}
    if cost_model:
        reasons |= find_small_regions(graph, reasons, cost_model)
    lower_graph(Partition(*group_into_regions(graph, reasons), reasons, {}, architecture), architecture)


def _estimate_layer_count(graph: Graph, architecture: Architecture) -> int:
    """Assume that nodes with the same operator name and input types have as many layers as the first of them."""
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        groups[node.op.name, *((x.shape, x.dtype, x.data is None) for x in node.inputs)].append(node)
    return sum(len(nodes) * _count_layers(nodes[0], architecture) for nodes in groups.values())


def _count_layers(node: Node, architecture: Architecture) -> int:
    if get_fallback_reasons(node.op, node.inputs):
        return 1
    builder = LayerBuilder(architecture)
    buffers = (make_buffer(x, Role.TEMPORARY if x.data is None else Role.CONSTANT) for x in node.inputs)
    try:
        node.op.lower(builder, *(buffer.as_view() for buffer in buffers))
    except Refusal:  # This node alone exceeds a limit.
        return limits.MAX_LAYERS + 1
    return len(builder.layers)
