"""The converted tensors of a TOSA block, which the reader defines and idioms inspect."""

from collections.abc import Mapping

import numpy as np

from relay_patterns.ir.tensor import Tensor
from tir_passes.ir.views import Array
from tvm_npu.frontends.chains.fusing_builder import FusingBuilder
from tvm_npu.frontends.tosa import file
from tvm_npu.frontends.tosa.operation import CONVERTERS, TosaOp


class ValueTable:
    def __init__(self, block: file.Block) -> None:
        self.block = block
        self.values: dict[str, Tensor] = {}
        self.producers: dict[str, file.Operation] = {}  # The producer of each converted value.

    def _create_op(self, graph: FusingBuilder, operation: file.Operation, values: Mapping[str, Tensor]) -> TosaOp:
        [graph.name] = operation.outputs
        dtype = file.decode_dtype(graph.name, self.block.tensors[graph.name])
        return TosaOp(operation.code, [values[x] for x in operation.inputs], operation.attributes, dtype, graph)

    def evaluate_tensor(self, name: str, bindings: dict[str, Tensor]) -> Array:
        """Evaluate tensor `name`. `bindings` supplies a constant for each non-constant leaf of its expression."""
        if name not in bindings:
            if name in self.values and self.values[name].data is not None:
                bindings[name] = self.values[name]
            else:
                operation = self.producers[name]
                for argument in operation.inputs:
                    self.evaluate_tensor(argument, bindings)
                bindings[name] = CONVERTERS[operation.code](self._create_op(FusingBuilder(), operation, bindings))
        return np.asarray(bindings[name].data)
