"""Lowers a partitioned graph to the layers that the planner schedules."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from relay_patterns import limits
from relay_patterns.emit.builder import LayerBuilder, Step
from relay_patterns.emit.copies import PendingCopy
from relay_patterns.ir.cpu_kernels import get_cpu_kernel
from relay_patterns.ir.graph import Node, State
from relay_patterns.ir.operator import to_list
from relay_patterns.ir.tensor import Tensor
from relay_patterns.legalize.cleanup import optimize_steps
from relay_patterns.legalize.dead_channels import eliminate_dead_channels
from relay_patterns.legalize.rewriter import is_cpu_addressable
from relay_patterns.partition import Partition
from tir_passes.hardware.architecture import Architecture
from tir_passes.ir.layers import CpuLayer, Layer, Network
from tir_passes.ir.views import Buffer, Role, View


@dataclass(frozen=True)
class LoweredGraph:
    network: Network
    # A layer has its node's non-constant inputs, and its node's outputs followed by the scratch buffers.
    nodes: Mapping[CpuLayer, Node]
    views: Mapping[Tensor, View]  # Only tensors that are still materialized in memory.
    row_conversions: tuple[Node, ...] = ()  # The CPU operators that run on each row of a streamed input.


def lower_graph(partition: Partition, architecture: Architecture, cpu_alignment: int = 1) -> LoweredGraph:
    lowering = _GraphLowering(partition, architecture, cpu_alignment)
    rewriter = optimize_steps(_hoist_final_copies(lowering.builder.layers, lowering.first_copy_index), architecture)
    layers = tuple(step for step in rewriter.steps.values() if not isinstance(step, PendingCopy))
    _check_network_size(layers, lowering.inputs + lowering.states)
    # Optimization relocates the views of a CPU layer, but never removes or reorders CPU layers.
    nodes = dict(zip((layer for layer in layers if isinstance(layer, CpuLayer)), lowering.cpu_nodes, strict=True))
    views = {tensor: relocated for tensor, view in lowering.views.items() if (relocated := rewriter.resolve_view(view))}
    network = eliminate_dead_channels(Network(layers, lowering.inputs, lowering.outputs, lowering.states))
    return LoweredGraph(network, nodes, views)


def _check_network_size(layers: Sequence[Layer | CpuLayer], external_buffers: Sequence[Buffer]) -> None:
    buffers = {*external_buffers, *(view.buffer for layer in layers for view in (*layer.inputs, *layer.outputs))}
    limits.check_count("bytes of tensors", sum(buffer.nbytes for buffer in buffers), limits.MAX_BUFFER_BYTES)
    row_count = sum(layer.ofm.shape[0] for layer in layers if isinstance(layer, Layer))
    limits.check_count("rows in its layers", row_count, limits.MAX_ROWS)


def _hoist_final_copies(steps: Sequence[Step], first_copy_index: int) -> list[Step]:
    """Hoist each final copy into an NPU region after the last use of its buffers, to free its source."""
    result = list(steps[:first_copy_index])
    for copy in steps[first_copy_index:]:
        copy_buffers = {view.buffer for view in (*copy.inputs, *copy.outputs)}
        uses = (
            index
            for index, step in enumerate(result)
            if any(operand.buffer in copy_buffers for operand in (*step.inputs, *step.outputs))
        )
        npu_indices = [index for index, step in enumerate(result) if not isinstance(step, CpuLayer)]
        earliest = max(uses, default=max(npu_indices, default=0)) + 1
        candidates = (max(index, earliest) for index in npu_indices if index + 1 >= earliest)
        result.insert(next(candidates, len(result)), copy)
    return result


def make_buffer(tensor: Tensor, role: Role) -> Buffer:
    return Buffer(tensor.name, tensor.shape, tensor.dtype, role, tensor.data if role == Role.CONSTANT else None)


class _GraphLowering:
    """Lowers every node, conservatively inserting copies that a later pass may eliminate."""

    def __init__(self, partition: Partition, architecture: Architecture, cpu_alignment: int) -> None:
        self.cpu_alignment = cpu_alignment
        graph = partition.graph
        self.builder = LayerBuilder(architecture)
        self.inputs = tuple(make_buffer(tensor, Role.INPUT) for tensor in graph.inputs)
        self.outputs = tuple(make_buffer(tensor, Role.OUTPUT) for tensor in graph.outputs)
        self.states = tuple(make_buffer(state.current, Role.STATE) for state in graph.states)
        self.cpu_nodes: list[Node] = []
        self.views = {
            parameter: parameter_buffer.as_view()
            for parameter, parameter_buffer in zip(graph.parameters, self.inputs + self.states, strict=True)
        }
        self.dense_views: dict[Tensor, View] = {}
        self.cpu_arguments = {tensor for node in partition.reasons for tensor in node.inputs}
        self.destinations: dict[Tensor, list[Buffer]] = defaultdict(list)
        for tensor, buffer in zip(graph.outputs, self.outputs, strict=True):
            self.destinations[tensor].append(buffer)

        for tensor in graph.parameters:
            self.dense_views[tensor] = self.views[tensor]
        for node in graph.nodes:
            self.builder.source = node.name
            results = self.lower_cpu_node(node) if node in partition.reasons else self.lower_npu_node(node)
            for tensor, view in zip(node.outputs, results, strict=True):
                self.bind_result(tensor, view)
        self.first_copy_index = len(self.builder.layers)
        self.emit_final_copies(graph.states)

    def get_view(self, tensor: Tensor) -> View:
        if tensor not in self.views:
            self.views[tensor] = make_buffer(tensor, Role.CONSTANT).as_view()
        return self.views[tensor]

    def lower_npu_node(self, node: Node) -> list[View]:
        return to_list(node.op.lower(self.builder, *map(self.get_view, node.inputs)))

    def lower_cpu_node(self, node: Node) -> list[View]:
        results = [make_buffer(tensor, Role.TEMPORARY).as_view() for tensor in node.outputs]
        scratch = [self.builder.allocate_tensor(*stage) for stage in get_cpu_kernel(node).scratch]
        arguments = tuple(self.dense_views[tensor] for tensor in node.inputs if tensor.data is None)
        self.builder.layers.append(CpuLayer(node.name, arguments, (*results, *scratch), alignment=self.cpu_alignment))
        self.cpu_nodes.append(node)
        return results

    def bind_result(self, tensor: Tensor, view: View) -> None:
        """Bind `tensor` to `view`, and emit its copies now so that they join the producer's region."""
        assert view.dtype == tensor.dtype, f"{tensor.name} was lowered to {view.dtype}, not {tensor.dtype}"
        view = self.views[tensor] = self.builder.reshape_view(view, tensor.shape)
        for buffer in self.destinations.pop(tensor, ()):
            self.builder.emit_copy(view, buffer.as_view())
        if tensor in self.cpu_arguments:
            is_cpu_readable = is_cpu_addressable(view, self.cpu_alignment)
            self.dense_views[tensor] = view if is_cpu_readable else self.builder.emit_copy(view)

    def emit_final_copies(self, states: Sequence[State]) -> None:
        """Copy inputs and constants that are outputs, and update the states."""
        for tensor, buffers in self.destinations.items():
            self.builder.source = tensor.name
            for buffer in buffers:
                self.builder.emit_copy(self.get_view(tensor), buffer.as_view())
        updates = []
        for state, buffer in zip(states, self.states, strict=True):
            self.builder.source = state.current.name
            value = self.builder.reshape_view(self.get_view(state.next), buffer.shape)
            if value != buffer.as_view():
                # States may swap or shift, so all of them are read before any is written.
                updates.append((self.builder.emit_copy(value) if value.buffer.role == Role.STATE else value, buffer))
        for value, buffer in updates:
            self.builder.source = buffer.name
            self.builder.emit_copy(value, buffer.as_view())
