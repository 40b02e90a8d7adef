"""Reads a `torch.export.ExportedProgram` in memory, in the ATen dialect or in ExecuTorch's edge dialect."""

import operator
from typing import Any

import torch

from relay_patterns import limits
from relay_patterns.ir.tensor import TensorType
from relay_patterns.shapes import Permutation, invert_permutation, permute_sequence
from tvm_npu.frontends.pytorch.program import (
    SUPPORTED_DTYPES,
    AtenProgram,
    Call,
    Value,
    make_call,
    make_dynamic_shape_refusal,
)


def read_exported_program(exported: Any, weights: Any = None) -> AtenProgram:
    """Return the program, with `weights` in place of its own. Each tensor has the name of its FX node."""
    signature, nodes = exported.graph_signature, list(exported.graph.nodes)
    values = {node.name: node.meta.get("val") for node in nodes}
    calls = [_read_node(node) for node in nodes if node.op == "call_function" and node.target is not operator.getitem]
    for node in nodes:
        if isinstance(node.meta.get("val"), list | tuple) and node.op == "call_function":
            values |= dict(zip(get_output_names(node), node.meta["val"], strict=True))
    types = {name: _read_type(name, value) for name, value in values.items() if isinstance(value, torch.Tensor)}
    tensors = weights or exported.state_dict | exported.constants
    targets = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target and spec.arg.name in types}
    constants = {
        name: tensors[target].numpy(force=True).copy()
        for name, target in targets.items()
        if types[name].dtype in (*SUPPORTED_DTYPES, "float64")
    }
    buffers = {target: name for name, target in targets.items()}
    return AtenProgram(
        tuple(name for name in signature.user_inputs if name in types),
        tuple(name for name in signature.user_outputs if name in types),
        tuple(calls),
        constants,
        types,
        {buffers[target]: name for name, target in signature.buffers_to_mutate.items()},
    )


def to_memory_order(program: AtenProgram, exported: Any) -> AtenProgram:
    """Permute the inputs and outputs of `program` to the order of their axes in memory, such as channels-last."""
    orders = {node.name: node.meta["val"].dim_order() for node in exported.graph.nodes if node.name in program.types}
    types = dict(program.types)

    def declare_permuted(name: str, suffix: str) -> str:
        types[name + suffix] = types[name]._replace(shape=permute_sequence(types[name].shape, orders[name]))
        return name + suffix

    def make_permute(source: str, order: Permutation, result: str) -> Call:
        return Call("permute", {"input": Value(source), "dims": list(order)}, (result,))

    inputs = {name: declare_permuted(name, ".input") for name in program.inputs}
    outputs = {name: declare_permuted(name, ".output") for name in program.outputs}
    prologue = (make_permute(source, invert_permutation(orders[name]), name) for name, source in inputs.items())
    epilogue = (make_permute(name, orders[name], result) for name, result in outputs.items())
    calls = (*prologue, *program.calls, *epilogue)
    return AtenProgram(
        tuple(inputs.values()), tuple(map(outputs.__getitem__, program.outputs)), calls, program.constants, types
    )


def _read_type(name: str, value: Any) -> TensorType:
    if not all(isinstance(size, int) for size in value.shape):
        raise make_dynamic_shape_refusal(name)
    limits.check_shape(name, value.shape)
    return TensorType(tuple(value.shape), str(value.dtype).removeprefix("torch."))


def get_output_names(node: Any) -> list[str]:
    if not isinstance(values := node.meta.get("val"), list | tuple):
        return [node.name] if isinstance(values, torch.Tensor) else []
    items = {user.args[1]: user.name for user in node.users if user.target is operator.getitem}
    return [items.get(index, f"{node.name}[{index}]") for index in range(len(values))]


def _read_argument(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_read_argument(item) for item in argument]
    if not isinstance(argument, torch.fx.Node):
        return argument
    if argument.target is operator.getitem:  # Several nodes may select the same result.
        return Value(get_output_names(argument.args[0])[argument.args[1]])
    return Value(argument.name)


def _read_node(node: Any) -> Call:
    schema = getattr(node.target, "_schema", None)  # Higher-order operators and Python functions have none.
    namespace, name = schema.name.split("::") if schema else ("higher_order", node.target.__name__)
    names = [argument.name for argument in schema.arguments] if schema else map(str, range(len(node.args)))
    arguments = {key: _read_argument(x) for key, x in (dict(zip(names, node.args, strict=False)) | node.kwargs).items()}
    module = next((path for path, _ in reversed(node.meta.get("nn_module_stack", {}).values())), "")
    return make_call(namespace, name, arguments, get_output_names(node), module)
