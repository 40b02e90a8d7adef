"""The argument type of the TOSA converters, and their registry."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.chains.fusing_builder import FusingBuilder
from tvm_npu.frontends.common import ConverterRegistry, require_constant


@dataclass
class TosaOp:
    code: str
    inputs: list[Tensor]
    attributes: dict[str, Any]  # Keys are the names in the specification. Enum values are strings.
    dtype: str  # The dtype of the result.
    graph: FusingBuilder

    def emit_op(self, operator: Operator, *args: Tensor) -> Tensor:
        return self.graph.emit_op(operator, *args)

    def get_constant_input(self, index: int) -> Array:
        """Return input `index`, which the specification requires to be a compile-time constant."""
        return require_constant(self.inputs[index], "Export the model with it as a constant.")

    def get_scalar_input(self, index: int) -> Any:
        return self.get_constant_input(index).item()

    def get_shape_input(self, index: int) -> list[int]:
        return list(self.get_constant_input(index).ravel().tolist())

    def require_integers(self) -> None:
        if self.inputs[0].dtype == "float32":
            raise Refusal("It is not supported on float tensors. Quantize this part of the model.")


CONVERTERS = ConverterRegistry[Callable[[TosaOp], Tensor]]()
register_converter = CONVERTERS.register_codes
