"""Replaces a network's input by an `InputLayer`, which the planner splits into bands of rows."""

import math
from dataclasses import replace
from typing import NoReturn

from relay_patterns.ir.cpu_kernels import get_cpu_kernel
from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.tensor import Tensor
from relay_patterns.legalize.lower_graph import LoweredGraph
from relay_patterns.ops.layout import Transpose
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import CpuLayer, Layer
from tir_passes.ir.views import Buffer, Role
from tir_passes.rewrites.mutator import BufferUses, substitute_buffers
from tir_passes.rewrites.transpose_network import transpose_layers
from tir_passes.support.errors import Refusal
from tir_passes.te.access import get_input_range


def insert_input_layer(graph: Graph, lowered: LoweredGraph) -> LoweredGraph:
    """Raise `Refusal` unless `graph` has one input that the NPU can consume row by row.

    Pointwise CPU operators before the NPU, such as the quantization of a float input, run on each row as it arrives.
    """
    if len(graph.inputs) != 1:
        raise Refusal(
            f"--streamed-input needs a model with one input, and this one has {len(graph.inputs)}. "
            "Use --external-inputs to keep several inputs out of the arena."
        )
    network, uses, [tensor] = lowered.network, BufferUses(lowered.network), graph.inputs
    [source], conversions = network.inputs, list[CpuLayer]()
    while len(uses.readers[source]) == 1 and isinstance(layer := uses.readers[source][0], CpuLayer):
        if source in network.outputs or not _is_pointwise_conversion(layer, lowered.nodes[layer], source):
            break
        conversions.append(layer)
        source = layer.outputs[0].buffer
    if cpu_readers := [layer for layer in uses.readers[source] if isinstance(layer, CpuLayer)]:
        node = lowered.nodes[cpu_readers[0]]
        _refuse_input(tensor, f"{node.op.name} {node.name!r} reads it whole on the CPU")
    readers = [layer for layer in uses.readers[source] if isinstance(layer, Layer)]
    if not readers or source in network.outputs or source.role == Role.STATE:
        _refuse_input(tensor, "it is stored whole as an output or a state" if readers else "no NPU layer reads it")
    if all(_reads_single_row(layer, source) for layer in readers):
        # A sequence, as of a 1D convolution, is lowered to one row, but only rows can be striped.
        single_rows = [x for x in network.layers if isinstance(x, Layer) and x.ifm.shape[0] == x.ofm.shape[0] == 1]
        network = transpose_layers(network, [layer for layer in single_rows if layer.ifm.shape[1] > 1])
        readers = [layer for layer in BufferUses(network).readers[source] if isinstance(layer, Layer)]
    row_count = _count_rows(graph, source, readers)

    rows = Buffer(tensor.name, (row_count, 1, tensor.size // row_count), source.dtype)
    nodes = tuple(_make_row_node(lowered.nodes[layer], tensor, row_count) for layer in conversions)
    arguments = (next(x for x in node.inputs if x.data is None) for node in nodes)
    scratch = (Buffer(f"one row of {x.name}", x.shape, x.dtype).as_view() for x in arguments)
    layers: list[Layer | CpuLayer] = []
    for layer in network.layers:
        if layer is readers[0]:
            layers.append(InputLayer(tensor.name, (), (rows.as_view(), *scratch), range(row_count)))
        if layer not in conversions:
            layers.append(substitute_buffers(layer, {source: rows}) if isinstance(layer, Layer) else layer)
    views = {x: replace(view, buffer=rows) if view.buffer is source else view for x, view in lowered.views.items()}
    return replace(
        lowered, network=replace(network, layers=tuple(layers), inputs=()), views=views, row_conversions=nodes
    )


def _refuse_input(tensor: Tensor, reason: str, remedy: str = "Use --external-inputs, or neither option.") -> NoReturn:
    raise Refusal(f"Input {tensor.name!r} {tensor.dtype}{list(tensor.shape)} cannot be streamed: {reason}. {remedy}")


def _is_pointwise_conversion(layer: CpuLayer, node: Node, source: Buffer) -> bool:
    """Return whether `node` maps all of `source` to one result, with operands that vary only along the last axis."""
    constants = (x for x in node.inputs[node.op.operand_slice] if x.data is not None)
    return (
        node.op.is_pointwise
        and len(layer.outputs) == 1
        and not get_cpu_kernel(node).scratch
        and all(view.buffer is source and view.covers_buffer for view in layer.inputs)
        and layer.outputs[0].covers_buffer
        and layer.outputs[0].size == layer.inputs[0].size
        and all(math.prod(x.shape[:-1]) == 1 for x in constants)
    )


def _reads_single_row(layer: Layer, source: Buffer) -> bool:
    return all(view.shape[0] == 1 and view.covers_buffer for view in layer.inputs if view.buffer is source)


def _count_rows(graph: Graph, source: Buffer, readers: list[Layer]) -> int:
    """Return the extent of the input's first axis above 1. The first layer divides a vector into rows."""
    [tensor] = graph.inputs
    permutations = _find_input_permutations(graph)
    if (0, 2, 3, 1) in permutations and len(tensor.shape) == 4 and tensor.shape[1] > 1:
        _refuse_input(tensor, "it is NCHW, so the pixels of a row are not adjacent", "Add --nhwc.")
    views = [(layer, view) for layer in readers for view in layer.inputs if view.buffer is source]
    # A batch of images is one sequence of rows.
    shape = (tensor.shape[0] * tensor.shape[1], *tensor.shape[2:]) if len(tensor.shape) == 4 else tensor.shape
    extents = [extent for extent in shape if extent > 1]
    row_strides = (view.strides[0] * view.itemsize for _, view in views if view.shape[0] > 1)
    row_count = extents[0] if len(extents) > 1 else source.nbytes // math.gcd(source.nbytes, *row_strides)

    def is_read_whole(layer: Layer, view_size: int) -> bool:
        first_rows = get_input_range(layer, 0, 0, 1)
        return view_size == tensor.size and first_rows.end - first_rows.start == layer.ifm.shape[0]

    if row_count == 1 or tensor.size % row_count or all(is_read_whole(layer, view.size) for layer, view in views):
        if (0, 2, 1) in permutations:
            remedy = "Export the model with an input of shape [1, steps, channels], or use --external-inputs."
            _refuse_input(tensor, "the model transposes it, so the channels of a time step are not adjacent", remedy)
        _refuse_input(tensor, f"layer {readers[0].source!r} needs all of it at once")
    return row_count


def _find_input_permutations(graph: Graph) -> set[tuple[int, ...]]:
    """Return the axes of each transposition of an input, directly or after pointwise operators."""
    tensors, permutations = set(graph.inputs), set()
    for node in graph.nodes:
        if node.op.is_pointwise and tensors.intersection(node.inputs):
            tensors.update(node.outputs)
        elif isinstance(node.op, Transpose) and node.inputs[0] in tensors:
            permutations.add(tuple(node.op.axes))
    return permutations


def _make_row_node(node: Node, tensor: Tensor, row_count: int) -> Node:
    """Return the pointwise `node` for one of the `row_count` rows of `tensor`."""
    positions = range(len(node.inputs))[node.op.operand_slice]
    depth = max((x.size for x in node.inputs[node.op.operand_slice] if x.data is not None), default=1)
    if tensor.size // row_count % depth:
        _refuse_input(tensor, f"{node.op.name} {node.name!r} has other constants for each row")
    shape = (tensor.size // row_count // depth, depth) if depth > 1 else (tensor.size // row_count,)

    def make_row_tensor(x: Tensor) -> Tensor:
        return replace(x, shape=shape) if x.data is None else replace(x, shape=(x.size,), data=x.data.reshape(-1))

    inputs = (make_row_tensor(x) if position in positions else x for position, x in enumerate(node.inputs))
    return Node(node.op, tuple(inputs), tuple(map(make_row_tensor, node.outputs)))
