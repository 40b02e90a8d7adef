"""Converts the layout and type of a model's inputs and outputs to those that are cheaper on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.tensor import Quantization, Tensor
from relay_patterns.ops.cpu.scalar import Dequantize, Quantize
from relay_patterns.ops.layout import Reshape, Transpose
from relay_patterns.qdq.quantized_type import QuantizedType
from relay_patterns.shapes import invert_permutation, permute_sequence
from relay_patterns.simplify import simplify_graph
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal

_TO_NHWC = (0, 2, 3, 1)


@dataclass(frozen=True)
class IOFormat:
    nhwc: bool = False  # Rank-4 inputs and outputs are NCHW in the model and NHWC in the application.
    integer_io: bool = False  # The application quantizes float inputs and dequantizes float outputs.

    def apply_to_graph(self, graph: Graph) -> Graph:
        if self == IOFormat():
            return graph
        signature, graph = graph.signature, simplify_graph(graph)
        if self.nhwc and not any(len(x.shape) == 4 for x in (*graph.inputs, *graph.outputs)):
            raise Refusal("No input or output has four axes, so none can become NHWC. Leave that option out.")
        prologue: list[Node] = []
        epilogue: list[Node] = []
        inputs = tuple(self._convert_input(x, graph, prologue) for x in graph.inputs)
        producers = {x: node for node in graph.nodes for x in node.outputs}
        outputs = tuple(self._convert_output(x, producers, epilogue) for x in graph.outputs)
        replaced = {node.outputs[0] for node in prologue}
        body = (node for node in graph.nodes if node.outputs[0] not in replaced)
        return replace(
            simplify_graph(Graph(inputs, outputs, (*prologue, *body, *epilogue), graph.states)), signature=signature
        )

    def to_model_inputs(
        self, values: Sequence[Array], external: Sequence[Tensor], internal: Sequence[Tensor]
    ) -> list[Array]:
        """Convert `values` from the format of the `external` tensors to that of the model's `internal` inputs."""
        dequantized = (
            value if x.dtype == y.dtype else QuantizedType.from_tensor(x).dequantize_values(value)
            for value, x, y in zip(values, external, internal, strict=True)
        )
        return [
            np.asarray(value.transpose(invert_permutation(_TO_NHWC)) if self._needs_transpose(x) else value, order="C")
            for value, x in zip(dequantized, external, strict=True)
        ]

    def to_external_outputs(self, values: Sequence[Array], external: Sequence[Tensor]) -> list[Array]:
        """Convert the model's output `values` to the format of the `external` tensors."""
        transposed = (
            value.transpose(_TO_NHWC) if self._needs_transpose(x) else value
            for value, x in zip(values, external, strict=True)
        )
        return [
            QuantizedType.from_tensor(x).quantize_values(value) if x.quantization and value.dtype.kind == "f" else value
            for value, x in zip(transposed, external, strict=True)
        ]

    def _needs_transpose(self, x: Tensor) -> bool:
        return self.nhwc and len(x.shape) == 4

    def _make_external_tensor(self, x: Tensor, name: str) -> Tensor:
        return replace(
            x, name=name, shape=permute_sequence(x.shape, _TO_NHWC) if self._needs_transpose(x) else x.shape, data=None
        )

    def _convert_input(self, x: Tensor, graph: Graph, prologue: list[Node]) -> Tensor:
        """Quantize before transposing, so that the transpose can run on the NPU or be eliminated."""
        consumers = [node for node in graph.nodes if x in node.inputs]
        conversions = {node.op for node in consumers if isinstance(node.op, Quantize)}
        is_quantized = (
            all(node.op in conversions for node in consumers) and len(conversions) == 1 and x not in graph.results
        )
        to_model_layout = Transpose(invert_permutation(_TO_NHWC)) if self._needs_transpose(x) else Reshape(x.shape)
        if not is_quantized:
            if self.integer_io and x.dtype == "float32":
                raise Refusal(f"Input {x.name!r} is not quantized at once, with one scale. Keep float inputs.")
            prologue.append(Node(to_model_layout, (external := self._make_external_tensor(x, x.name),), (x,)))
            return external
        [op] = conversions
        external = quantized = replace(
            self._make_external_tensor(x, x.name), dtype=op.dtype, quantization=Quantization(op.scale, op.zero_point)
        )
        if not self.integer_io:
            external, quantized = self._make_external_tensor(x, x.name), replace(quantized, name=consumers[0].name)
            prologue.append(Node(op, (external,), (quantized,)))
        prologue.extend(Node(to_model_layout, (quantized,), node.outputs) for node in consumers)
        return external

    def _convert_output(self, x: Tensor, producers: dict[Tensor, Node], epilogue: list[Node]) -> Tensor:
        node = producers.get(x)
        while node and isinstance(node.op, Reshape):
            node = producers.get(node.inputs[0])
        op = node.op if node and isinstance(node.op, Dequantize) else None
        if op is None and self.integer_io and x.dtype == "float32":
            raise Refusal(f"Output {x.name!r} is computed in float32. Quantize it, or keep float outputs.")
        internal = x
        if node and op:
            internal = replace(x, dtype=node.inputs[0].dtype, quantization=Quantization(op.scale, op.zero_point))
            epilogue.append(Node(Reshape(x.shape), node.inputs, (internal,)))
        external = self._make_external_tensor(internal, x.name)
        epilogue.append(
            Node(Transpose(_TO_NHWC) if self._needs_transpose(x) else Reshape(x.shape), (internal,), (external,))
        )
        if op and not self.integer_io:
            epilogue.append(Node(op, (external,), (external := self._make_external_tensor(x, x.name),)))
        return external
