"""Remedies for the CPU operators at a model's inputs and outputs that a build option removes."""

from collections.abc import Mapping, Sequence

from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.operator import Reason
from relay_patterns.ops.cpu.scalar import Dequantize, Quantize
from relay_patterns.ops.layout import Transpose

_INTEGER_IO_REMEDY = "Pass --integer-io (integer_io=True), and convert the values in the application."
_NHWC_REMEDY = "Pass --nhwc (nhwc=True), and use NHWC inputs and outputs in the application."
_TO_NHWC, _TO_NCHW = Transpose((0, 2, 3, 1)), Transpose((0, 3, 1, 2))


def add_io_remedies(graph: Graph, reasons: Mapping[Node, Sequence[Reason]]) -> dict[Node, Sequence[Reason]]:
    output_producers = _list_output_producers(graph)
    remedies = dict.fromkeys(_find_io_conversions(graph, output_producers), _INTEGER_IO_REMEDY) | {
        node: _NHWC_REMEDY
        for node in reasons
        if (node.op == _TO_NHWC and node.inputs[0] in graph.inputs)
        or (node.op == _TO_NCHW and node in output_producers)
    }
    return {
        node: [reason._replace(remedy=remedies.get(node, reason.remedy)) for reason in node_reasons]
        for node, node_reasons in reasons.items()
    }


def _list_output_producers(graph: Graph) -> list[Node | None]:
    """Return the node that computes each float output, looking through reshapes."""
    producers = {x: node for node in graph.nodes for x in node.outputs}
    result = []
    for x in (x for x in graph.outputs if x.dtype == "float32"):
        node = producers.get(x)
        while node and node.op.is_view:
            node = producers.get(node.inputs[0])
        result.append(node)
    return result


def _find_io_conversions(graph: Graph, output_producers: Sequence[Node | None]) -> list[Node]:
    """Return the conversions of the float inputs and outputs, or none if any of those lacks one."""
    conversions = []
    for node in output_producers:
        if not (node and isinstance(node.op, Dequantize)):
            return []
        conversions.append(node)
    for x in (x for x in graph.inputs if x.dtype == "float32"):
        consumers = [node for node in graph.nodes if x in node.inputs]
        if len({node.op for node in consumers}) != 1 or not isinstance(consumers[0].op, Quantize):
            return []
        conversions += consumers
    return conversions
