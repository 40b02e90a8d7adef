"""Traverse the nodes of an ONNX model, and dispatch each to its registered converter."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from relay_patterns import limits
from relay_patterns.ir.graph import Graph
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Reshape
from relay_patterns.qdq.builder import QdqBuilder
from relay_patterns.simplify import simplify_graph
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import MALFORMED_MESSAGE, add_error_context
from tvm_npu.frontends.onnx import (  # noqa: F401  (converters)
    activations,
    arithmetic,
    control_flow,
    file,
    indexing,
    layout,
    quantized,
    recurrent,
    windows,
)
from tvm_npu.frontends.onnx.operation import CONVERTERS, OnnxOp


def import_onnx(data: bytes, directory: Path) -> Graph:
    return simplify_graph(OnnxImporter(file.parse_model(data, directory)).graph)


class _Scope(NamedTuple):
    """The names that the main graph, or one call of a subgraph, defines."""

    values: dict[str, Tensor]
    initializers: dict[str, onnx.TensorProto]
    parent: _Scope | None
    prefix: str  # Makes the tensor names of each call unique.


class OnnxImporter:
    """Converts a model to `graph`, which keeps the channels-first ONNX tensors. `values` maps their names."""

    def __init__(self, model: onnx.ModelProto) -> None:
        file.validate_model(model, CONVERTERS)
        self._opset = file.get_opset(model)
        nodes = [node for graph in file.iter_graphs(model.graph) for node in graph.node]
        self._non_dequantize_inputs = {x for node in nodes if node.op_type != "DequantizeLinear" for x in node.input}
        self.builder = QdqBuilder([])
        self._constant_element_count = self._node_count = 0
        self.values = {value.name: file.decode_input(value) for value in file.get_graph_inputs(model)}
        inputs = tuple(self.values.values())
        scope = _Scope(self.values, {tensor.name: tensor for tensor in model.graph.initializer}, None, "")
        self._convert_nodes(model.graph, scope)
        outputs = tuple(self._emit_output(value.name, scope) for value in model.graph.output)
        self.graph = self.builder.finalize_graph(Graph(inputs, outputs, tuple(self.builder.graph.nodes)))

    def _get_value(self, name: str, scope: _Scope) -> Tensor:
        if name in scope.values:
            return scope.values[name]
        if name in scope.initializers:
            promote_4bit = name not in self._non_dequantize_inputs
            return scope.values.setdefault(name, file.decode_constant(scope.initializers[name], promote_4bit))
        if scope.parent is None:
            raise Refusal(f"{name!r} is read before anything computes it. {MALFORMED_MESSAGE}")
        return self._get_value(name, scope.parent)

    def _convert_nodes(self, graph: onnx.GraphProto, scope: _Scope) -> None:
        self._node_count += len(graph.node) + 1
        limits.check_count("nodes after unrolling its loops", self._node_count, limits.MAX_TENSORS)
        for node_index, node in enumerate(graph.node):
            output_suffix = "".join(f", computing {x!r}" for x in node.output[:1])
            with add_error_context(f"Node {node_index} ({file.get_operator_code(node)}{output_suffix})"):
                self._convert_node(node, scope)

    def _call_subgraph(self, parent: _Scope, graph: onnx.GraphProto, arguments: Sequence[Tensor]) -> list[Tensor]:
        caller_name = self.builder.name
        values = {value.name: x for value, x in zip(graph.input, arguments, strict=True)}
        initializers = {tensor.name: tensor for tensor in graph.initializer}
        scope = _Scope(values, initializers, parent, f"{caller_name}/{self._node_count}/")
        self._convert_nodes(graph, scope)
        self.builder.name = caller_name
        return [self._get_value(value.name, scope) for value in graph.output]

    def _convert_node(self, node: onnx.NodeProto, scope: _Scope) -> None:
        inputs = [self._get_value(name, scope) if name else None for name in node.input]
        attributes = {attribute.name: _decode_attribute(attribute) for attribute in node.attribute}
        code, self.builder.name = file.get_operator_code(node), f"{scope.prefix}{next(filter(None, node.output), '')}"
        call_subgraph = partial(self._call_subgraph, scope)
        converted = CONVERTERS[code](
            OnnxOp(code, inputs, attributes, len(node.output), self._opset, self.builder, call_subgraph)
        )
        results = [converted] if isinstance(converted, Tensor) else converted
        if unsupported_outputs := [name for name in node.output[len(results) :] if name]:
            raise Refusal(f"Its output {unsupported_outputs[0]!r} is not supported. Export the model without it.")
        scope.values.update(zip(node.output, results, strict=False))
        self._constant_element_count += sum(x.size for x in results if x.data is not None)
        limits.check_count("constant values", self._constant_element_count, limits.MAX_FILE_BYTES)

    def _emit_output(self, name: str, scope: _Scope) -> Tensor:
        x = self._get_value(name, scope)
        if x.data is not None:
            return replace(x, name=str(name))
        return self.builder.graph.apply_op(Reshape(x.shape), x, name=str(name), quantization=x.quantization)


def _decode_attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return file.decode_constant(value).data
    return value.decode() if isinstance(value, bytes) else value
