"""Remedies for the float32 operators that remain in a model that is already quantized."""

from collections.abc import Mapping, Sequence

from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.operator import Reason
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.float_ops import FloatDense
from relay_patterns.ops.cpu.scalar import FORMULAS, Dequantize
from relay_patterns.ops.elementwise.int32 import RoundToInteger

_CELL_REMEDY = (
    "If this is a recurrent cell, quantize each of its steps, as PT2E's EthosUQuantizer does. A float cell of ONNX or "
    "PyTorch is offloaded only if its initial state is constant or quantized, a result is quantized to 8 bits, and its "
    "weights do not amplify rounding errors."
)
_PROJECTION_REMEDY = (
    "Quantize the input of this recurrent layer. With ONNX Runtime, put a linear layer before it, or export it with "
    "batch_first=True and quantize with extra_options={'ForceQuantizeNoInputCheck': True}."
)
_INT16_REMEDY = "Use int8 activations here: the NPU cannot reproduce this float32 arithmetic to the last bit of int16."


def add_float_remedies(graph: Graph, reasons: Mapping[Node, Sequence[Reason]]) -> dict[Node, Sequence[Reason]]:
    updated = dict(reasons)
    for nodes in _find_float_subgraphs(graph):
        if remedy := _select_remedy(nodes):
            updated |= {x: [reason._replace(remedy=remedy) for reason in reasons[x]] for x in nodes if x in reasons}
    return updated


def _find_float_subgraphs(graph: Graph) -> list[list[Node]]:
    """Group the nodes that float32 tensors connect, with a union-find structure."""
    parents: dict[Tensor, Tensor] = {}

    def find_root(x: Tensor) -> Tensor:
        while parents.setdefault(x, x) is not x:
            parents[x] = x = parents[parents[x]]
        return x

    representatives: dict[Node, Tensor] = {}
    for node in graph.nodes:
        for x in (x for x in (*node.inputs, *node.outputs) if x.dtype == "float32" and x.data is None):
            parents[find_root(x)] = find_root(representatives.setdefault(node, x))
    subgraphs: dict[Tensor, list[Node]] = {}
    for node, x in representatives.items():
        subgraphs.setdefault(find_root(x), []).append(node)
    return list(subgraphs.values())


def _select_remedy(nodes: Sequence[Node]) -> str | None:
    if any(isinstance(node.op, FloatDense) for node in nodes):
        if any(node.op is FORMULAS["float_tanh"] for node in nodes):
            return _CELL_REMEDY
        if any(isinstance(node.op, RoundToInteger) and node.op.dtype == "int32" for node in nodes):
            return _PROJECTION_REMEDY
    reads_int16 = any(isinstance(node.op, Dequantize) and node.inputs[0].dtype == "int16" for node in nodes)
    writes_int16 = any(node.outputs[0].dtype == "int16" for node in nodes)
    return _INT16_REMEDY if reads_int16 and writes_int16 else None
