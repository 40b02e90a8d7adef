"""Measure the error of an imported QDQ model against a float32 reference, whose rounding rules out bit-exactness."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from relay_patterns.ir.cpu_kernels import get_tensor_value, run_node
from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.scalar import Dequantize
from relay_patterns.ops.layout import Reshape, Transpose
from relay_patterns.qdq.emitter import evaluate_op
from relay_patterns.qdq.quantized_type import FLOAT_TOLERANCE
from tir_passes.ir.views import Array

MAX_OPERATOR_ERROR_LSB = 1
_CELL_NOTE = (
    "The error of recurrent cells is measured on these inputs, and has no bound for others: pass real data with "
    "--inputs. If it exceeds 1 LSB, quantize each step of the cells, as PT2E's EthosUQuantizer does."
)


@dataclass
class OutputError:
    """The end-to-end error of one model output against the reference."""

    name: str
    lsb_size: float | None  # One LSB, in the units of the output.
    max_error: float = 0
    reference_extrema: list[float] = field(default_factory=list)  # The minimum and maximum of each reference run.
    quantized_range: float | None = None  # The width of the representable range, in the units of the output.

    @property
    def relative_error(self) -> float:
        """The maximum error as a fraction of the output range."""
        return self.max_error / (self.quantized_range or max(self.reference_extrema) - min(self.reference_extrema) or 1)

    def __str__(self) -> str:
        amount = f"{self.max_error / self.lsb_size:.0f} LSB" if self.lsb_size else f"{self.max_error:.3g}"
        return f"{self.name!r} by up to {amount} ({self.relative_error:.1%} of its range)"


class FloatComparison(ABC):
    """Runs the imported `graph`, and records its error. `values` holds its tensors by their names in the reference."""

    name: str
    description: str

    def __init__(self, graph: Graph, values: Mapping[str, Tensor], has_fixed_point_cells: bool) -> None:
        self._graph, self._notes = graph, [_CELL_NOTE] if has_fixed_point_cells else []
        producers = {tensor: node for node in graph.nodes for tensor in node.outputs}
        integer_tensors = ((name, x) for name, x in values.items() if x in producers and x.dtype != "float32")
        self._checked_tensors = {x: name for name, x in integer_tensors} | {x: x.name for x in graph.outputs}
        # The maximum error in LSB of each operator, on the inputs from the reference.
        self.operator_errors: dict[str, float] = {}
        self.mismatches: list[str] = []
        self.output_errors = [_create_output_error(x, producers) for x in graph.outputs]

    @abstractmethod
    def run_reference(self, inputs: Sequence[Array], names: Sequence[str]) -> Mapping[str, Array]:
        """Return the reference's value of at least the tensors in `names`."""

    def run_inference(self, inputs: Sequence[Array]) -> list[Array]:
        graph, names = self._graph, list(dict.fromkeys(self._checked_tensors.values()))
        feed = dict(zip(graph.inputs, inputs, strict=True))
        results = self.run_reference(inputs, names)
        expected = {x: np.asarray(results[name]) for x, name in self._checked_tensors.items()}
        for tensor, actual in _trace_graph(graph, feed, expected):
            if tensor in expected:
                self._check_tensor(tensor, actual, expected[tensor])
        graph_outputs = set(graph.outputs)
        values = {tensor: value for tensor, value in _trace_graph(graph, feed, {}) if tensor in graph_outputs}
        outputs = [get_tensor_value(x, values) for x in graph.outputs]
        for output_error, x, actual in zip(self.output_errors, graph.outputs, outputs, strict=True):
            output_error.max_error = max(output_error.max_error, _compute_max_error(actual, expected[x]))
            output_error.reference_extrema += [float(expected[x].min()), float(expected[x].max())]
        return outputs

    def _check_tensor(self, tensor: Tensor, actual: Array, expected: Array) -> None:
        name, difference = self._checked_tensors[tensor], _compute_max_error(actual, expected)
        if tensor.dtype == "float32":
            if difference > FLOAT_TOLERANCE * np.abs(np.nan_to_num(expected)).max(initial=0):
                self.mismatches.append(f"{name!r} differs from {self.name}'s by {difference:.3g} on the same inputs")
            return
        self.operator_errors[name] = max(difference, self.operator_errors.get(name, 0))
        if difference > MAX_OPERATOR_ERROR_LSB:
            self.mismatches.append(f"{name!r} differs from {self.name}'s by {difference:.0f} LSB on the same inputs")

    def __str__(self) -> str:
        max_error = max(self.operator_errors.values(), default=0)
        return "\n  ".join(
            [
                f"Against {self.description}, which rounds differently:",
                f"{len(self.operator_errors)} integer tensor(s) differ by up to {max_error:.0f} LSB on the same inputs",
                *(f"through the whole network, {output_error}" for output_error in self.output_errors),
                *self._notes,
            ]
        )


def _trace_graph(
    graph: Graph, feed: Mapping[Tensor, Array], overrides: Mapping[Tensor, Array]
) -> Iterator[tuple[Tensor, Array]]:
    """Yield each tensor with its computed value. Consumers read its value in `overrides`, if any."""
    values = dict(feed)
    for node in graph.nodes:
        [tensor], arguments = node.outputs, [get_tensor_value(x, values) for x in node.inputs]
        is_layout_op = isinstance(node.op, Reshape | Transpose)
        value = evaluate_op(node.op, arguments) if is_layout_op else run_node(node, arguments)[0]
        yield tensor, value
        is_overridden = tensor in overrides and overrides[tensor].shape == tensor.shape
        values[tensor] = overrides[tensor] if is_overridden else value


def _compute_max_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return np.inf
    differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    return float(np.nan_to_num(np.abs(actual[differs].astype(float) - expected[differs]), nan=np.inf).max(initial=0))


def _create_output_error(output: Tensor, producers: Mapping[Tensor, Node]) -> OutputError:
    x, lsb_size = output, 1.0
    while x.dtype == "float32" and (node := producers.get(x)) and isinstance(node.op, Reshape | Dequantize):
        x, lsb_size = node.inputs[0], getattr(node.op, "scale", 1.0)
    if not x.quantization:
        return OutputError(output.name, None)
    return OutputError(output.name, lsb_size, quantized_range=lsb_size * (256 ** np.dtype(x.dtype).itemsize - 1))
