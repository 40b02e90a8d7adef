"""Tags the nodes of an edge program that tvm-npu's operator rules accept."""

import operator
from typing import Any

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data

from tir_passes.hardware.architecture import Architecture
from tvm_npu.frontends.pytorch.delegation import Delegation, select_regions
from tvm_npu.frontends.pytorch.fx_graph import get_output_names, read_exported_program


class TvmNpuBackend(BackendDetails):  # type: ignore[misc]
    """Marks a delegate for `lowering`, which compiles it and gives it the id that the firmware knows.

    ExecuTorch finds a backend by the name of its class, and Arm's class already has the name of that id.
    """

    @staticmethod
    def preprocess(edge_program: Any, compile_specs: Any) -> Any:
        return PreprocessResult()


class TvmNpuPartitioner(Partitioner):  # type: ignore[misc]
    """Partitions one method."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self._architecture = architecture
        self._program: Any = None
        self._preserved_operators: list[Any] = []
        self.reasons: dict[str, str] = {}

    def transform_for_pre_decomposition(self, exported_program: Any) -> Any:
        self._program = program = exported_program.run_decompositions({})  # This is a functional copy.
        _duplicate_shared_operands(program)
        # Preserve each operator that is always delegated, since the NPU may not be able to run its decomposition.
        delegated = {node for nodes in _get_region_nodes(program, self._select_regions(program)) for node in nodes}
        calls = [node for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
        operators = {node.target for node in calls} - {node.target for node in calls if node not in delegated}
        self._preserved_operators = [
            target
            for target in operators
            if target.namespace == "aten" and not any(result.alias_info for result in target._schema.returns)
        ]
        return program

    def ops_to_not_decompose(self, ep: Any) -> tuple[list[Any], None]:
        return self._preserved_operators, None

    def partition(self, exported_program: Any) -> Any:
        delegation = self._select_regions(exported_program)
        self.reasons, tags = delegation.reasons, {}
        for index, nodes in enumerate(_get_region_nodes(exported_program, delegation)):
            tags[tag := f"tvm_npu_{index}"] = DelegationSpec(TvmNpuBackend.__name__, [])
            for node in nodes:
                node.meta["delegation_tag"] = tag
        tag_constant_data(exported_program)
        return PartitionResult(exported_program, tags)

    def _select_regions(self, exported_program: Any) -> Delegation:
        # ExecuTorch passes `partition` fake weights. The scalars that it lifted keep their values in `constant`.
        buffers, nodes = exported_program.graph_signature.inputs_to_buffers, exported_program.graph.nodes
        weights = {buffers[node.name]: node.meta["val"].constant for node in nodes if node.name in buffers}
        weights |= self._program.state_dict | self._program.constants
        return select_regions(read_exported_program(exported_program, weights), self._architecture)


def _get_region_nodes(program: Any, delegation: Delegation) -> list[list[Any]]:
    indices = {name: index for index, calls in enumerate(delegation.regions) for x in calls for name in x.outputs}
    regions: list[list[Any]] = [[] for _ in delegation.regions]
    for node in program.graph.nodes:
        names = get_output_names(node.args[0] if node.target is operator.getitem else node)
        if names and names[0] in indices:
            regions[indices[names[0]]].append(node)
    return regions


def _duplicate_shared_operands(program: Any) -> None:
    """Give each user a private copy of a dequantize node or a computed constant, which cannot leave a delegate."""
    graph, signature = program.graph, program.graph_signature
    mutated = signature.buffers_to_mutate.values()
    variables = {*signature.user_inputs, *(name for name, x in signature.inputs_to_buffers.items() if x in mutated)}
    for node in graph.nodes:
        if any(operand.name in variables for operand in node.all_input_nodes):
            variables.add(node.name)
    for node in reversed(list(graph.nodes)):
        if isinstance(node.target, torch._ops.OpOverload) and (
            node.name not in variables or node.target.__name__.startswith("dequantize")
        ):
            # The signature names the outputs, so the output node keeps the original.
            for user in sorted(node.users, key=lambda user: user.op != "output")[1:]:
                with graph.inserting_after(node):
                    user.replace_input_with(node, graph.node_copy(node))
    program.graph_module.recompile()
