"""Finds the NPU regions between CPU operators that the CPU computes in less time than an NPU invocation takes.

That includes a region of gathers at either end of a model, as after a top-k selection on the CPU.
"""

from collections.abc import Callable, Collection, Sequence

from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.operator import OpaqueOperator, Reason
from relay_patterns.ir.tensor import NARROW_TYPES, Tensor
from relay_patterns.ops.cpu.scalar import Dequantize, Quantize
from relay_patterns.ops.layout import Gather
from relay_patterns.partition.regions import group_into_regions
from tir_passes.cascader.input_bands import INVOCATION_CYCLES

type CpuCostModel = Callable[[Node], int]  # Returns the estimated cycles of a node on the CPU.

_REMEDY = "Nothing is needed. With an adjacent CPU operator on the NPU, this one runs there too."


def find_small_regions(graph: Graph, cpu_nodes: Collection[Node], cost_model: CpuCostModel) -> dict[Node, list[Reason]]:
    """Return the reason for each operator of those regions. `cpu_nodes` are the operators that the NPU cannot run."""
    if any(isinstance(node.op, OpaqueOperator) for node in cpu_nodes):
        return {}  # An interpreter runs the CPU operators, and it has no kernel for the nodes of a region.
    # Conversions of the model's inputs and outputs do not count, so that --integer-io does not change the partition.
    inputs, outputs = _expand_views(graph, graph.parameters), _expand_views(graph, graph.results)
    interior_nodes = [
        node
        for node in cpu_nodes
        if not (isinstance(node.op, Quantize) and node.inputs[0] in inputs)
        and not (isinstance(node.op, Dequantize) and node.outputs[0] in outputs)
    ]
    produced = _expand_views(graph, [tensor for node in interior_nodes for tensor in node.outputs])
    consumed = {tensor for node in interior_nodes for tensor in node.inputs}
    reasons: dict[Node, list[Reason]] = {}
    for region in group_into_regions(graph, cpu_nodes)[1]:
        nodes = [node for node in region.nodes if not node.op.is_view]
        has_cpu_neighbours = not produced.isdisjoint(region.inputs), not consumed.isdisjoint(region.outputs)
        if not (all(has_cpu_neighbours) or (any(has_cpu_neighbours) and all(map(_is_computed_gather, nodes)))):
            continue
        if (cycles := _estimate_region_cycles(nodes, cost_model)) is not None:
            position = "between two CPU operators" if all(has_cpu_neighbours) else "next to a CPU operator"
            violation = f"its region {position} takes an estimated {cycles:,} cycles on the CPU"
            reason = Reason(violation, f"an invocation alone takes about {INVOCATION_CYCLES:,}", _REMEDY)
            reasons |= {node: [reason] for node in nodes}
    return reasons


def _is_computed_gather(node: Node) -> bool:
    return isinstance(node.op, Gather) and node.inputs[1].data is None


def _estimate_region_cycles(nodes: Sequence[Node], cost_model: CpuCostModel) -> int | None:
    """Return the CPU cycles of `nodes`, or None if they must stay on the NPU."""
    cycles = 0
    for node in nodes:
        # An int32 result that overflows saturates on the NPU, but may wrap on the CPU.
        if not _is_computed_gather(node) and any(tensor.dtype not in NARROW_TYPES for tensor in node.outputs):
            return None
        cycles += cost_model(node)
        if cycles >= INVOCATION_CYCLES:
            return None
    return cycles


def _expand_views(graph: Graph, tensors: Collection[Tensor]) -> set[Tensor]:
    """Return `tensors` with the tensors that they are views of, and the views of all those."""
    aliases, views = set(tensors), [node for node in graph.nodes if node.op.is_view]
    for node in (*reversed(views), *views):
        if node.inputs[0] in aliases or node.outputs[0] in aliases:
            aliases |= {node.inputs[0], node.outputs[0]}
    return aliases
