"""The argument type of the ONNX converters, and their registry."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relay_patterns.ir.tensor import Tensor
from relay_patterns.qdq import layers
from relay_patterns.qdq.builder import QdqBuilder
from tir_passes.ir.views import Array
from tvm_npu.frontends.common import ConverterRegistry, require_constant


@dataclass(frozen=True)
class OnnxOp:
    code: str
    inputs: list[Any]  # Each is a Tensor, or None for an omitted optional input.
    attributes: dict[str, Any]
    output_count: int
    opset: int
    builder: QdqBuilder
    call_subgraph: Callable[[Any, Sequence[Tensor]], list[Tensor]]  # Inlines a `GraphProto` with these arguments.

    def get_optional_input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def get_constant_input(self, index: int) -> Array:
        return require_constant(self.inputs[index], "Export the model with this input as a constant.")

    def get_parameter(self, name: str, index: int | None = None, default: Any = None) -> Any:
        """Return constant input `index` as Python values if present (later opsets), else attribute `name`."""
        if index is not None and self.get_optional_input(index):
            return self.get_constant_input(index).tolist()
        return self.attributes.get(name, default)

    def get_axis(self, default: int) -> int:
        """Return the `axis` attribute as a non-negative axis of the first input."""
        x: Tensor = self.inputs[0]
        return x.normalize_axis(int(self.attributes.get("axis", default)))

    def get_softmax_rows(self) -> tuple[Tensor, int]:
        """Return the input and the axis of its rows. Before opset 13, a row spans all axes from `axis` on."""
        x, axis = self.inputs[0], self.get_axis(-1 if self.opset >= 13 else 1)
        shape = x.shape if self.opset >= 13 else (*x.shape[:axis], math.prod(x.shape[axis:]))
        return layers.build_reshape(self.builder, x, shape), axis

    def get_axes(self, index: int = 1, rank: int | None = None) -> tuple[int, ...]:
        all_axes = range(len(self.inputs[0].shape) if rank is None else rank)
        return tuple(all_axes[axis] for axis in np.ravel(self.get_parameter("axes", index, [])).tolist())


CONVERTERS = ConverterRegistry[Callable[[OnnxOp], Tensor | Sequence[Tensor]]]()
register_converter = CONVERTERS.register_codes
