"""Reduces the CPU work for a float output that is a sum or a recurrent state to one dequantization."""

from dataclasses import replace

from relay_patterns.ir.fixed_point import get_dtype_range
from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.tensor import Quantization, Tensor
from relay_patterns.ops.cpu.scalar import Dequantize
from relay_patterns.ops.layout import Reshape
from relay_patterns.qdq import sums
from relay_patterns.qdq.bounds import get_magnitude_bound
from relay_patterns.qdq.quantized_type import QuantizedType
from relay_patterns.qdq.recurrence import fuse_float_recurrence
from relay_patterns.qdq.state import QdqState

_SIGNIFICANT_BITS = 24  # Of the largest possible value, as in float32.


def fold_float_outputs(builder: QdqState, graph: Graph) -> Graph:
    """Return `graph` with each such output computed in int32. The nodes that this replaces become dead."""
    producers = {x: node for node in graph.nodes for x in node.outputs}
    start, replacements = len(builder.graph.nodes), {}
    for output in dict.fromkeys(graph.outputs):
        x = output
        while x not in builder.producers and (node := producers.get(x)) and isinstance(node.op, Reshape):
            x = node.inputs[0]
        bound = get_magnitude_bound(builder, x)
        if x not in builder.producers or x in builder.functions or not 0 < bound < 2.0**_SIGNIFICANT_BITS:
            continue
        qtype = QuantizedType(Quantization(bound / 2**_SIGNIFICANT_BITS, 0), "int32", get_dtype_range("int32"))
        builder.set_name(f"{output.name}/sums")
        if result := fuse_float_recurrence(builder, x) or sums.fuse_affine(builder, x, qtype):
            scale = QuantizedType.from_tensor(result).scale
            replacements[output] = builder.emit_op(Reshape(output.shape), result), scale
    outputs: dict[Tensor, Tensor] = {x: replace(x) for x in replacements}
    dequantizers = (Node(Dequantize(scale, 0), (result,), (outputs[x],)) for x, (result, scale) in replacements.items())
    nodes = (*graph.nodes, *builder.graph.nodes[start:], *dequantizers)
    return replace(graph, nodes=nodes, outputs=tuple(outputs.get(x, x) for x in graph.outputs))
