"""A partition, and its form for TVM's external code generators: `Codegen` functions of `Composite` functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tvm
from tvm import relax

from relay_patterns import CODEGEN
from relay_patterns.dialect.reader import read_function
from relay_patterns.dialect.writer import finish_module, write_function
from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.operator import Reason
from relay_patterns.partition.float_remedies import add_float_remedies
from relay_patterns.partition.io_remedies import add_io_remedies
from relay_patterns.partition.patterns import get_fallback_reasons, match_patterns
from relay_patterns.partition.regions import NpuRegion, group_into_regions
from relay_patterns.partition.small_regions import CpuCostModel, find_small_regions
from relay_patterns.target import make_target
from tir_passes.hardware.architecture import Architecture

ACCELERATOR_ATTRIBUTE = "accelerator_config"  # The attribute of a `Codegen` function that names its NPU.
_UNMATCHED = Reason(
    "no registered pattern matches",
    f"an operator needs a pattern with the prefix {CODEGEN!r}",
    "Register the operator's pattern again, or leave it on the CPU.",
)


@dataclass(frozen=True)
class Partition:
    graph: Graph  # Simplified, with its nodes in execution order.
    regions: tuple[NpuRegion, ...]
    reasons: Mapping[Node, Sequence[Reason]]  # For each CPU operator; a reshape is free and has none.
    composites: Mapping[Node, relax.Function]  # The `Composite` function of each node that a pattern matched.
    architecture: Architecture

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.graph.nodes

    def module(self) -> tvm.IRModule:
        """Return the graph in Relax, with a `Codegen` function per region and a `Composite` one per node."""
        builder = relax.BlockBuilder()
        regions = {node: region for region in self.regions for node in region.nodes}
        with write_function(builder, "main", self.graph) as writer:
            for node in self.nodes:
                if node not in regions:
                    writer.write_node(node)
                elif node is (region := regions[node]).nodes[0]:
                    function = builder.add_func(self._outline_region(region), region.name)
                    writer.bind_results(function(*map(writer.get_expr, region.inputs)), region.outputs)
        return finish_module(builder, self.nodes)

    def _outline_region(self, region: NpuRegion) -> relax.Function:
        builder = relax.BlockBuilder()
        attrs = {"Codegen": CODEGEN, ACCELERATOR_ATTRIBUTE: self.architecture.name}
        with write_function(
            builder, region.name, Graph(region.inputs, region.outputs, region.nodes), **attrs
        ) as writer:
            for node in region.nodes:
                if node not in self.composites:
                    writer.write_node(node)
                    continue
                composite = builder.emit(self.composites[node], "composite")
                arguments = [writer.get_expr(tensor) for tensor in dict.fromkeys(node.inputs) if tensor.data is None]
                writer.bind_results(relax.Call(composite, arguments), node.outputs)
        return builder.get()[region.name]


def partition_module(
    mod: tvm.IRModule, graph: Graph, architecture: Architecture, cost_model: CpuCostModel | None = None
) -> Partition:
    """Offload the nodes that the registered patterns match. `mod` is `to_relax(graph)`.

    With `cost_model`, a region between two CPU operators stays on the CPU if it is faster there.
    """
    with make_target(architecture):
        composites = match_patterns(mod, graph)
        reasons = {
            node: get_fallback_reasons(node.op, node.inputs) or [_UNMATCHED]
            for node in graph.nodes
            if node not in composites and not node.op.is_view
        }
    if cost_model:
        reasons |= find_small_regions(graph, reasons, cost_model)
        reasons = {node: reasons[node] for node in graph.nodes if node in reasons}
        composites = {node: function for node, function in composites.items() if node not in reasons}
    return Partition(*group_into_regions(graph, reasons), _add_remedies(graph, reasons), composites, architecture)


def _add_remedies(graph: Graph, reasons: Mapping[Node, Sequence[Reason]]) -> dict[Node, Sequence[Reason]]:
    return add_io_remedies(graph, add_float_remedies(graph, reasons))


def read_partition(mod: tvm.IRModule, architecture: Architecture) -> Partition:
    """Offload the nodes in the `Codegen` functions of `mod`, except those that violate a rule."""
    graph, offloaded = read_function(mod)
    with make_target(architecture):
        reasons = {
            node: node_reasons or [_UNMATCHED]
            for node in graph.nodes
            if (node_reasons := get_fallback_reasons(node.op, node.inputs))
            or (node not in offloaded and not node.op.is_view)
        }
    return Partition(*group_into_regions(graph, reasons), _add_remedies(graph, reasons), {}, architecture)
