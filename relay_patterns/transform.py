"""The Relax passes `ethos-u.Canonicalize` and `ethos-u.PartitionGraph`."""

from collections.abc import Callable
from dataclasses import replace

import tvm

from relay_patterns import CODEGEN
from relay_patterns.dialect import from_relax, to_relax
from relay_patterns.ir.graph import Graph
from relay_patterns.partition import Partition, partition_module, read_partition
from relay_patterns.partition.ordering import sort_nodes_for_min_memory
from relay_patterns.partition.small_regions import CpuCostModel
from relay_patterns.simplify import simplify_graph
from relay_patterns.target import get_current_architecture
from tir_passes.hardware.architecture import Architecture


def create_pass(name: str, transform: Callable[[tvm.IRModule], tvm.IRModule]) -> tvm.transform.Pass:
    return tvm.transform.module_pass(lambda mod, _: transform(mod), opt_level=0, name=f"{CODEGEN}.{name}")


class GraphPasses:
    """The passes for one entry function.

    Reading a module takes longer than a pass, so each pass records the graph that it wrote. The next pass reads the
    module only if another pass has replaced one of its functions.
    """

    source_graph: Graph  # The model before simplification.

    def __init__(
        self,
        architecture: Architecture,
        entry: str = "main",
        adapt_graph: Callable[[Graph], Graph] = lambda g: g,
        cost_model: CpuCostModel | None = None,
        check_graph: Callable[[Graph], None] = lambda _: None,
    ) -> None:
        """`adapt_graph` runs before simplification and `check_graph` after. `cost_model` is for `partition_module`."""
        self._architecture, self._entry, self._adapt_graph = architecture, entry, adapt_graph
        self._cost_model, self._check_graph = cost_model, check_graph
        self._graphs: dict[frozenset[object], Graph] = {}
        self._partitions: dict[frozenset[object], Partition] = {}

    def create_passes(self) -> list[tvm.transform.Pass]:
        return [create_pass("Canonicalize", self._canonicalize), create_pass("PartitionGraph", self._partition_graph)]

    def write_canonical_module(self, graph: Graph) -> tvm.IRModule:
        """Simplify and order `graph`, and convert it to a module that Canonicalize leaves unchanged."""
        self.source_graph = self._adapt_graph(graph)
        graph = simplify_graph(self.source_graph)
        graph = replace(graph, nodes=sort_nodes_for_min_memory(graph))
        self._check_graph(graph)
        mod = to_relax(graph)
        self._graphs = {_get_identity(mod): graph}
        return mod

    def get_partition(self, mod: tvm.IRModule) -> Partition:
        """Return the partition that the `Codegen` functions of `mod` describe."""
        return self._partitions.get(_get_identity(mod)) or read_partition(mod, self._architecture)

    def _canonicalize(self, mod: tvm.IRModule) -> tvm.IRModule:
        return mod if _get_identity(mod) in self._graphs else self.write_canonical_module(from_relax(mod, self._entry))

    def _partition_graph(self, mod: tvm.IRModule) -> tvm.IRModule:
        if not (graph := self._graphs.get(_get_identity(mod))):
            mod = to_relax(graph := from_relax(mod))
        partition = partition_module(mod, graph, self._architecture, self._cost_model)
        mod = partition.module()
        self._partitions = {_get_identity(mod): partition}
        return mod


def partition_graph(
    graph: Graph, architecture: Architecture | None = None, cost_model: CpuCostModel | None = None
) -> Partition:
    """Run both passes on `graph`, by default for the NPU of `Target.current()`."""
    passes = GraphPasses(architecture or get_current_architecture(), cost_model=cost_model)
    mod = passes.write_canonical_module(graph)
    return passes.get_partition(tvm.transform.Sequential(passes.create_passes(), name=CODEGEN)(mod))


def _get_identity(mod: tvm.IRModule) -> frozenset[object]:
    """Functions are immutable and hash by address, whereas a module can be modified in place."""
    return frozenset(mod.functions.values())
