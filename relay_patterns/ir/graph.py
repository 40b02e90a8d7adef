"""A `qnn` function as plain Python values, built by an importer or read from Relax."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Quantization, Tensor
from tir_passes.ir.views import Array


@dataclass(frozen=True, eq=False)
class Node:
    op: Operator
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @property
    def name(self) -> str:
        """The name of the first output, since models name tensors and not operators."""
        return self.outputs[0].name


class State(NamedTuple):
    """A tensor that persists between inferences: each reads `current`, and replaces it with `next`."""

    current: Tensor
    next: Tensor
    initial: Array


@dataclass(frozen=True)
class Signature:
    """A named entry point of a TFLite model, with its key for each of the graph's inputs and outputs."""

    name: str
    input_keys: tuple[str, ...]
    output_keys: tuple[str, ...]


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]  # In topological order.
    states: tuple[State, ...] = ()
    tflite: bytes | None = field(default=None, repr=False)  # The source file, if it is a .tflite.
    signature: Signature | None = None

    @property
    def parameters(self) -> tuple[Tensor, ...]:
        return *self.inputs, *(state.current for state in self.states)

    @property
    def results(self) -> tuple[Tensor, ...]:
        return *self.outputs, *(state.next for state in self.states)


@dataclass
class GraphBuilder:
    """Collects the nodes of a graph, infers their result types and checks the size limits."""

    nodes: list[Node] = field(default_factory=list)
    _foldable: set[Tensor] = field(default_factory=set, init=False)  # Results that depend only on constants.
    _folded_bytes: int = field(default=0, init=False)

    def apply_multi_output_op(
        self, op: Operator, *args: Tensor, name: str, quantization: Quantization | None = None
    ) -> list[Tensor]:
        types = op.infer_result_types(*args)
        outputs = [
            Tensor(f"{name}:{i}" if i else name, *tensor_type, quantization) for i, tensor_type in enumerate(types)
        ]
        limits.check_count("steps", len(self.nodes), limits.MAX_TENSORS)
        for output in outputs:
            limits.check_shape(output.name, output.shape)
        if all(x.data is not None or x in self._foldable for x in args):
            self._foldable.update(outputs)
            self._folded_bytes += sum(x.nbytes for x in outputs)
            limits.check_count("bytes of computed constants", self._folded_bytes, limits.MAX_FOLDED_BYTES)
        self.nodes.append(Node(op, args, tuple(outputs)))
        return outputs

    def apply_op(self, op: Operator, *args: Tensor, name: str, quantization: Quantization | None = None) -> Tensor:
        [output] = self.apply_multi_output_op(op, *args, name=name, quantization=quantization)
        return output


def make_constant(data: Array | np.generic, name: str = "constant", quantization: Quantization | None = None) -> Tensor:
    array = np.asarray(data)
    return Tensor(name, array.shape, array.dtype.name, quantization, array)
