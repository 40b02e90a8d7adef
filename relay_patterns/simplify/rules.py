"""The rewrite rules of `simplify_graph`, and their order."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relay_patterns.emit.copies import MAX_SELECTION_DEPTH
from relay_patterns.ir.graph import Graph, GraphBuilder, Node, make_constant
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import BYTE_TYPES, Tensor
from relay_patterns.ops.cpu.scalar import FORMULAS, Dequantize, Quantize, ScalarOperator
from relay_patterns.ops.layout import Concatenate, Gather, Pad, Reshape, Slice, Tile, Transpose, split_into_strided_runs
from relay_patterns.shapes import make_axis_index, permute_sequence
from relay_patterns.simplify.merge_tables import merge_tables
from relay_patterns.simplify.padding import fold_pad
from relay_patterns.simplify.rewriter import GraphRewriter, eliminate_dead_nodes, evaluate_layout_op
from relay_patterns.simplify.transposes import propagate_transposes, requires_data_movement
from tir_passes.ir.views import Array

MAX_SHUFFLE_OPS = 8  # The longest chain of operators to match as a shuffle.
MAX_TABLE_DEPTH = 8  # The longest chain of selections that `_hoist_quantization` inspects.


def simplify_graph(graph: Graph) -> Graph:
    rules = [_canonicalize_layout_op, _convert_shuffle_to_gather, _slice_concatenation]
    graph = GraphRewriter(graph, [*rules, _sink_dequantization, _hoist_quantization]).graph
    graph = GraphRewriter(propagate_transposes(graph), [_canonicalize_layout_op]).graph
    return eliminate_dead_nodes(merge_tables(GraphRewriter(graph, [_canonicalize_layout_op, _fold_padding]).graph))


def _canonicalize_layout_op(rewriter: GraphRewriter, node: Node) -> list[Node] | None:
    """Merge consecutive reshapes, transposes or slices, and reduce a layout operator to its simplest form."""
    op, x, result = node.op, node.inputs[0], node.outputs[0]
    if producer := rewriter.producer.get(x):
        if isinstance(op, Reshape) and isinstance(producer.op, Reshape):
            return [replace(node, inputs=producer.inputs)]
        if isinstance(op, Transpose) and isinstance(producer.op, Transpose):
            return [Node(Transpose(permute_sequence(producer.op.axes, op.axes)), producer.inputs, node.outputs)]
        if isinstance(op, Slice) and isinstance(producer.op, Slice):
            ranges = [axis_range[item] for axis_range, item in zip(producer.op.ranges, op.index, strict=True)]
            return [Node(Slice.from_ranges(ranges), producer.inputs, node.outputs)]
    if isinstance(op, Concatenate) and not all(part.size for part in node.inputs):
        return [replace(node, inputs=tuple(part for part in node.inputs if part.size))]
    if isinstance(op, Gather) and not op.batch_axes and (indices := node.inputs[1].data) is not None:
        runs = list(split_into_strided_runs(indices.ravel().clip(0, x.shape[op.axis] - 1)))
        if len(runs) == 1:
            slice_op = Slice.from_index(x.shape, make_axis_index(op.axis, runs[0]))
            sliced = replace(result, shape=slice_op.shape)
            return [Node(slice_op, (x,), (sliced,)), Node(Reshape(result.shape), (sliced,), node.outputs)]
    is_reshape = (
        (isinstance(op, Transpose) and not requires_data_movement(x.shape, op.axes))
        or (isinstance(op, Slice) and op.ranges == [range(size) for size in x.shape])
        or (isinstance(op, Concatenate | Pad | Tile) and result.shape == x.shape)
    )
    return [Node(Reshape(result.shape), (x,), node.outputs)] if is_reshape else None


def _convert_shuffle_to_gather(rewriter: GraphRewriter, node: Node) -> list[Node] | None:
    """Replace reshapes and transposes that shuffle one axis, as in ShuffleNet, with a `Gather`.

    `propagate_transposes` can move a transpose across the `Gather`, but not across the original chain.
    """
    chain: list[Operator] = []
    current: Node | None = node
    result = node.outputs[0]
    while current and isinstance(current.op, Reshape | Transpose | Slice) and len(chain) < MAX_SHUFFLE_OPS:
        chain.insert(0, current.op)
        x = current.inputs[0]
        if len(x.shape) == len(result.shape) and {Reshape, Transpose} <= set(map(type, chain)):
            changed_axes = [axis for axis, size in enumerate(x.shape) if size != result.shape[axis]]
            if len(changed_axes) <= 1 and (
                gather := _match_gather(x.shape, chain, changed_axes or range(len(x.shape)))
            ):
                return [Node(Gather(gather[0]), (x, make_constant(gather[1], "channels")), node.outputs)]
        current = rewriter.producer.get(x)
    return None


def _match_gather(shape: tuple[int, ...], chain: Sequence[Operator], axes: Sequence[int]) -> tuple[int, Array] | None:
    before = after = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    for op in chain:
        after = np.asarray(evaluate_layout_op(op, after))
    for axis in axes:
        flat_indices = after[tuple(slice(None) if other == axis else 0 for other in range(len(shape)))]
        indices = np.unravel_index(flat_indices, shape)[axis].astype(np.int32)
        if len(indices) <= MAX_SELECTION_DEPTH and np.array_equal(before.take(indices, axis), after):
            return axis, indices
    return None


def _slice_concatenation(rewriter: GraphRewriter, node: Node) -> list[Node] | None:
    """Replace a slice of a concatenation with the parts that it covers, if it divides only constant parts.

    An unrolled loop that updates one row of a sequence per iteration then copies each row once.
    """
    x, producer = node.inputs[0], rewriter.producer.get(node.inputs[0])
    if (
        not (isinstance(node.op, Slice) and producer and isinstance(producer.op, Concatenate))
        or x in rewriter.fully_read
    ):
        return None
    axis = producer.op.axis
    selected = node.op.ranges[axis]
    if node.op != Slice.from_index(x.shape, make_axis_index(axis, slice(selected.start, selected.stop))):
        return None
    parts, start = [], 0
    for part in producer.inputs:
        overlap = range(max(selected.start - start, 0), min(selected.stop - start, part.shape[axis]))
        start += part.shape[axis]
        if len(overlap) == part.shape[axis]:
            parts.append(part)
        elif overlap and part.data is not None:
            parts.append(make_constant(part.data.take(overlap, axis), part.name, part.quantization))
        elif overlap:
            return None
    return [Node(producer.op, tuple(parts), node.outputs)]


def _sink_dequantization(rewriter: GraphRewriter, node: Node) -> list[Node] | None:
    """Move a dequantization past the layout operators before a quantization, so that the two merge into a table.

    TFLite's converter keeps the operands and results of WHILE in float32.
    """
    if not isinstance(node.op, Quantize):
        return None
    chain: list[Node] = []
    producer = rewriter.producer.get(node.inputs[0])
    while producer and isinstance(producer.op, Reshape | Transpose | Slice):
        chain.insert(0, producer)
        producer = rewriter.producer.get(producer.inputs[0])
    if not (chain and producer and isinstance(producer.op, Dequantize)):
        return None
    builder, x = GraphBuilder(), producer.inputs[0]
    for layout_node in chain:
        name = f"{layout_node.outputs[0].name}/quantized"
        x = builder.apply_op(layout_node.op, x, name=name, quantization=x.quantization)
    x = builder.apply_op(producer.op, x, name=node.inputs[0].name)
    return [*builder.nodes, replace(node, inputs=(x,))]


def _hoist_quantization(rewriter: GraphRewriter, node: Node) -> list[Node] | None:
    """Quantize the operands of an operator that only selects elements, if each quantization then becomes a table.

    TFLite's converter keeps the results of IF in float32, and a concatenation after a float32 operator.
    """
    producer = rewriter.producer.get(node.inputs[0]) if isinstance(node.op, Quantize) else None
    if not (producer and _get_selected_operands(producer) and _can_tabulate(rewriter, node.inputs[0])):
        return None
    builder, quantization = GraphBuilder(), node.outputs[0].quantization
    quantized = {
        x: builder.apply_op(node.op, x, name=f"{x.name}/quantized", quantization=quantization)
        for x in _get_selected_operands(producer)
    }
    return [*builder.nodes, Node(producer.op, tuple(quantized.get(x, x) for x in producer.inputs), node.outputs)]


def _get_selected_operands(node: Node) -> Sequence[Tensor]:
    if node.op is FORMULAS["select"]:
        return node.inputs[1:]
    return node.inputs if isinstance(node.op, Reshape | Transpose | Slice | Tile | Concatenate) else ()


def _can_tabulate(rewriter: GraphRewriter, x: Tensor, depth: int = 0) -> bool:
    """Whether each element of `x` is a constant, or a function of one element of an 8-bit tensor."""
    if x.data is not None:
        return True
    producer = rewriter.producer.get(x)
    if not producer or depth == MAX_TABLE_DEPTH or (rewriter.uses[x] > 1 and not isinstance(producer.op, Dequantize)):
        return False
    if operands := _get_selected_operands(producer):
        return all(_can_tabulate(rewriter, operand, depth + 1) for operand in operands)
    while producer and isinstance(producer.op, ScalarOperator):
        operands = list({y for y in producer.inputs if y.data is None or y.size > 1})
        if len(operands) != 1 or operands[0].dtype != "float32":
            return len(operands) == 1 and operands[0].dtype in BYTE_TYPES
        producer = rewriter.producer.get(operands[0])
    return False


def _fold_padding(rewriter: GraphRewriter, node: Node) -> Sequence[Node] | None:
    for operand_index, tensor in enumerate(node.inputs[node.op.operand_slice]):
        producer = rewriter.producer.get(tensor)
        if producer and isinstance(producer.op, Pad):
            is_shared = rewriter.uses[tensor] > 1
            if replacement := fold_pad(producer.op, producer.inputs[0], node, operand_index, is_shared):
                return replacement
    return None
