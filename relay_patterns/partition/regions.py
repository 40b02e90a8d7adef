"""Groups the NPU's operators into as few regions as their dependencies allow."""

import itertools
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.tensor import Tensor


@dataclass(frozen=True)
class NpuRegion:
    name: str
    nodes: tuple[Node, ...]
    inputs: tuple[Tensor, ...]  # Excludes constants.
    outputs: tuple[Tensor, ...]


def group_into_regions(graph: Graph, cpu_nodes: Container[Node]) -> tuple[Graph, tuple[NpuRegion, ...]]:
    """Return `graph`, stably sorted so that each region is contiguous, and its regions."""
    phases = _assign_phases(graph.nodes, cpu_nodes)
    ordered = sorted(graph.nodes, key=phases.__getitem__)
    last_use = {tensor: phases[node] for node in ordered for tensor in node.inputs}
    results = set(graph.results)
    regions: list[NpuRegion] = []
    for phase, group in itertools.groupby(ordered, phases.__getitem__):
        if phase % 2:
            nodes = tuple(group)
            produced = dict.fromkeys(tensor for node in nodes for tensor in node.outputs)
            consumed = dict.fromkeys(tensor for node in nodes for tensor in node.inputs)
            inputs = tuple(tensor for tensor in consumed if tensor not in produced and tensor.data is None)
            outputs = tuple(tensor for tensor in produced if tensor in results or last_use.get(tensor, 0) > phase)
            regions.append(NpuRegion(f"npu_{len(regions)}", nodes, inputs, outputs))
    return replace(graph, nodes=tuple(ordered)), tuple(regions)


def _assign_phases(nodes: Iterable[Node], cpu_nodes: Container[Node]) -> dict[Node, int]:
    """Assign each node its earliest phase, which minimizes the phase count. Odd phases run on the NPU.

    No edge leads to an earlier phase, so regions cannot form a cycle.
    """
    ready_phase: dict[Tensor, int] = {}
    phases = {}
    for node in nodes:
        phase = max((ready_phase.get(tensor, 0) for tensor in node.inputs), default=0)
        if not node.op.is_view and phase % 2 == (node in cpu_nodes):
            phase += 1
        phases[node] = phase
        ready_phase.update(dict.fromkeys(node.outputs, phase))
    return phases
