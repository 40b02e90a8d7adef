"""The graph node of a CPU operator that the interpreter's own kernel executes, in the .tflite output format."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from relay_patterns.ir.graph import Node, make_constant
from relay_patterns.ir.operator import OpaqueOperator, Reason
from relay_patterns.ir.tensor import Quantization, Tensor, TensorType
from relay_patterns.ops.cpu.scalar import Dequantize, Quantize
from relay_patterns.ops.layout import Transpose
from tvm_npu.deploy.tflite_writer import create_operator_code, to_schema_tensor

_MAX_TRANSPOSE_RANK = 6  # The limit of the TRANSPOSE kernels.


@dataclass(frozen=True, eq=False)
class Builtin(OpaqueOperator):
    """A builtin or custom operator of `subgraph`. Operands without a tensor index here are copied from the file."""

    model: Any
    subgraph: Any
    operator: Any
    input_indices: tuple[int, ...]  # The tensor index of each of the node's inputs, except an order token.
    output_indices: tuple[int, ...]
    fallback_reasons: tuple[Reason, ...]

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def find_violations(self, *args: Tensor) -> list[Reason]:
        return list(self.fallback_reasons)


def has_builtin_equivalent(node: Node) -> bool:
    """Whether `node` is one of the conversions that the compiler itself inserts or moves."""
    if isinstance(node.op, Transpose):
        return len(node.op.axes) <= _MAX_TRANSPOSE_RANK
    return type(node.op) in (Quantize, Dequantize)


def to_builtin_node(node: Node, reasons: tuple[Reason, ...]) -> Node:
    """Return the equivalent of `node`, which satisfies `has_builtin_equivalent`, as an operator of a new model."""
    op, [x], [y], constants = node.op, node.inputs, node.outputs, []
    if isinstance(op, Quantize):
        name, y = "QUANTIZE", replace(y, quantization=Quantization(op.scale, op.zero_point))
    elif isinstance(op, Dequantize):
        name, x = "DEQUANTIZE", replace(x, quantization=Quantization(op.scale, op.zero_point))
    else:
        assert isinstance(op, Transpose)
        name, constants = "TRANSPOSE", [make_constant(np.array(op.axes, np.int32), f"{y.name}/axes")]
    input_indices, output_indices = tuple(range(1 + len(constants))), (1 + len(constants),)
    operator = schema.OperatorT(0, list(input_indices), list(output_indices), intermediates=[])
    subgraph = schema.SubGraphT([to_schema_tensor(tensor) for tensor in (x, *constants, y)])
    model = schema.ModelT(operatorCodes=[create_operator_code(name)], buffers=[schema.BufferT()])
    results = (TensorType(y.shape, y.dtype),)
    builtin = Builtin(name, results, model, subgraph, operator, input_indices, output_indices, reasons)
    return Node(builtin, (*node.inputs, *constants), node.outputs)
