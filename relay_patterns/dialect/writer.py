"""Writes a graph as a Relax function.

State is functional: a function with n `initial_state` values has n trailing parameters and results.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import relax

from relay_patterns.dialect.calls import (
    as_signature_attribute,
    encode_labels,
    register_relax_op,
    to_attribute,
    to_result_type,
)
from relay_patterns.dialect.foreign import ExternalCall, TirKernel, to_relax_type
from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.operator import OPERATORS
from relay_patterns.ir.tensor import Tensor


def make_initial_state(graph: Graph) -> list[relax.Expr]:
    return [relax.const(state.initial, state.current.dtype) for state in graph.states]


class FunctionWriter:
    """Writes the body of one Relax function, and maps each tensor to its Relax expression."""

    def __init__(self, builder: relax.BlockBuilder, parameters: Sequence[Tensor]) -> None:
        self.builder = builder
        self.parameters = [
            relax.Var(tensor.name, relax.TensorType(tensor.shape, tensor.dtype)) for tensor in parameters
        ]
        self.values: dict[Tensor, relax.Expr] = dict(zip(parameters, self.parameters, strict=True))

    def get_expr(self, tensor: Tensor) -> relax.Expr:
        if tensor not in self.values:
            assert tensor.data is not None, f"tensor {tensor.name} has no producer"
            self.values[tensor] = relax.const(tensor.data.copy(order="C"), tensor.dtype)
        return self.values[tensor]

    def bind_results(self, call: relax.Expr, results: Sequence[Tensor]) -> None:
        variable = self.builder.emit(call, results[0].name)
        is_tuple = isinstance(variable.ty, tvm.ir.TupleType)
        for i, result in enumerate(results):
            self.values[result] = self.builder.emit(variable[i], result.name) if is_tuple else variable

    def write_node(self, node: Node) -> None:
        args = [self.get_expr(tensor) for tensor in node.inputs]
        self.bind_results(self._build_call(node, args), node.outputs)

    def _build_call(self, node: Node, args: Sequence[relax.Expr]) -> relax.Expr:
        op = node.op
        if isinstance(op, TirKernel):
            kernel = self.builder.add_func(op.function.with_attr("op_name", op.name), "kernel")
            return relax.call_tir(kernel, args, to_relax_type(node.outputs))
        if isinstance(op, ExternalCall):
            return op.build_call(self.builder, args)
        if OPERATORS.get(op.name) is not type(op):  # Such as a TFLite operator that the firmware computes.
            return relax.call_dps_packed(op.name, args, to_relax_type(node.outputs))
        attrs = to_attribute(op) | {"results": encode_labels(node.outputs)}
        if constants := [tensor for tensor in node.inputs if tensor.data is not None]:
            attrs["constants"] = encode_labels(constants)
        return relax.Call(register_relax_op(op.name), args, attrs=attrs, ret_ty=to_result_type(node.outputs))


@contextmanager
def write_function(builder: relax.BlockBuilder, name: str, graph: Graph, **attrs: Any) -> Iterator[FunctionWriter]:
    """Add a function with the parameters and results of `graph`. The caller writes its nodes."""
    attrs |= {"parameters": encode_labels(graph.parameters), "results": encode_labels(graph.results)}
    if graph.states:
        attrs["initial_state"] = make_initial_state(graph)
    if graph.signature:
        attrs["signature"] = as_signature_attribute(graph.signature)
    writer = FunctionWriter(builder, graph.parameters)
    with builder.function(name, writer.parameters, attrs):
        with builder.dataflow():
            yield writer
            values = [writer.get_expr(tensor) for tensor in graph.results]
            output = builder.emit_output(values[0] if len(values) == 1 else values)
        builder.emit_func_output(output)


def to_relax(graph: Graph) -> tvm.IRModule:
    """Convert `graph` to the `main` function of a new module."""
    builder = relax.BlockBuilder()
    with write_function(builder, "main", graph) as writer:
        for node in graph.nodes:
            writer.write_node(node)
    return finish_module(builder, graph.nodes)


def finish_module(builder: relax.BlockBuilder, nodes: Iterable[Node]) -> tvm.IRModule:
    """Return the module of `builder`, with the attributes that the external calls among `nodes` need."""
    calls = (node.op for node in nodes if isinstance(node.op, ExternalCall))
    return builder.get().with_attrs({key: value for call in calls for key, value in call.module_attrs.items()})
