"""Traverse the operators of a TFLite model, and dispatch each to its registered converter."""

import importlib
import pkgutil
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.cpu_kernels import get_tensor_value
from relay_patterns.ir.graph import Graph, GraphBuilder, Node
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Reshape
from relay_patterns.simplify.rewriter import fold_constants
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends import tflite
from tvm_npu.frontends.common import add_error_context
from tvm_npu.frontends.tflite import file
from tvm_npu.frontends.tflite.aborts import AbortEmulator
from tvm_npu.frontends.tflite.compression import decompress_constants
from tvm_npu.frontends.tflite.control_flow import CONTROL_FLOW_CONVERTERS
from tvm_npu.frontends.tflite.custom_operators import get_option_bytes
from tvm_npu.frontends.tflite.operation import CONVERTERS, FLOAT_CONVERTERS, TfliteOp, select_converter
from tvm_npu.frontends.tflite.signatures import read_signature, select_signature
from tvm_npu.frontends.tflite.validation import validate_model
from tvm_npu.frontends.tflite.variables import TensorKey, VariableTable

VARIABLE_CODES = ("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
_MAX_CALL_DEPTH = 8


@cache
def get_supported_codes() -> frozenset[str]:
    for module in pkgutil.iter_modules(tflite.__path__, f"{tflite.__name__}."):
        importlib.import_module(module.name)
    return frozenset([*CONVERTERS, *FLOAT_CONVERTERS, *VARIABLE_CODES, *CONTROL_FLOW_CONVERTERS])


def import_tflite(data: bytes, signature: str | None = None) -> Graph:
    selected_data, model = select_signature(data, signature)
    decompress_constants(model)
    validate_model(model, get_supported_codes())
    variables = VariableTable()
    main = SubgraphImporter(model, 0, variables)
    main.owns_variables = True
    emulator = AbortEmulator(model, main.graph, variables)
    emulator.convert_operators(main.add_operator)
    outputs = tuple(emulator.select_output(index, main.get_value(index)) for index in main.subgraph.outputs)
    source = data if signature is None else selected_data  # By default, the .tflite output keeps every signature.
    return Graph(main.inputs, outputs, tuple(main.graph.nodes), variables.build_states(), source, read_signature(model))


class SubgraphImporter:
    name_prefix = ""  # Makes the tensor names of each inlined call unique.
    # Whether all variables become states of the graph. Otherwise an interpreter may own those that callees access.
    owns_variables = False

    def __init__(
        self, model: Any, subgraph_index: int, variables: VariableTable, skipped_inputs: Container[int] = ()
    ) -> None:
        self.model, self.subgraph, self.is_main = model, model.subgraphs[subgraph_index], subgraph_index == 0
        self.subgraph_index, self.variables = subgraph_index, variables
        self.root, self.inlined_operator_count, self.call_depth = self, 0, 0
        self.graph = GraphBuilder()
        self.values = {
            index: replace(self.decode_tensor(index), data=None)
            for index in self.subgraph.inputs
            if index not in skipped_inputs
        }
        self.inputs = tuple(self.values.values())
        self.handles: dict[int, object] = {}

    def decode_tensor(self, index: int) -> Tensor:
        tensor = file.decode_tensor(self.model, self.subgraph.tensors[index])
        return tensor if tensor.data is not None else replace(tensor, name=self.name_prefix + tensor.name)

    def get_value(self, index: int) -> Tensor:
        if index not in self.values:
            tensor = self.decode_tensor(index)
            if self.subgraph.tensors[index].isVariable:
                return self.variables.read_variable(TensorKey(self.subgraph_index, index), tensor)
            if tensor.size == 0:
                tensor = replace(tensor, data=np.empty(tensor.shape, tensor.dtype))
            if tensor.data is None:
                raise Refusal(f"Tensor {tensor.name!r} is read before anything computes it. {file.MALFORMED_MESSAGE}")
            self.values[index] = tensor
        return self.values[index]

    def convert_operators(self) -> None:
        for operator_index, operator in enumerate(self.subgraph.operators):
            self.add_operator(operator_index, operator)

    def add_operator(self, operator_index: int, operator: Any) -> None:
        code = file.get_operator_code(self.model, operator)
        output_suffix = "".join(f", computing {self.subgraph.tensors[index].name!r}" for index in operator.outputs[:1])
        with add_error_context(f"Operator {operator_index} ({code}{output_suffix})"):
            if code in CONTROL_FLOW_CONVERTERS:
                self._convert_control_flow(code, operator)
            else:
                (self._convert_variable_access if code in VARIABLE_CODES else self._convert_operator)(code, operator)

    def call_subgraph(self, index: int, arguments: Sequence[Any]) -> list[Any]:
        """Inline subgraph `index`. An argument or result is a `Tensor`, or the key of a resource variable."""
        if index <= 0 or self.call_depth >= _MAX_CALL_DEPTH:
            raise Refusal(
                f"It calls the main subgraph, or calls are nested over {_MAX_CALL_DEPTH} deep. Remove the recursion."
            )
        subgraph = self.model.subgraphs[index]
        self.root.inlined_operator_count += len(subgraph.operators) + 1
        limits.check_count("operators after unrolling its loops", self.root.inlined_operator_count, limits.MAX_TENSORS)
        callee = SubgraphImporter(self.model, index, self.variables, skipped_inputs=subgraph.inputs)
        callee.graph, callee.root, callee.call_depth = self.graph, self.root, self.call_depth + 1
        callee.name_prefix = f"call_{self.root.inlined_operator_count}/"
        callee._bind_call_values(subgraph.inputs, arguments)
        callee.convert_operators()
        return callee._get_call_values(subgraph.outputs)

    def _convert_control_flow(self, code: str, operator: Any) -> None:
        options = operator.builtinOptions or operator.builtinOptions2
        self._bind_call_values(
            operator.outputs, CONTROL_FLOW_CONVERTERS[code](self, options, self._get_call_values(operator.inputs))
        )

    def _get_call_values(self, indices: Sequence[int]) -> list[Any]:
        return [self.handles[index] if index in self.handles else self.get_value(index) for index in indices]

    def _bind_call_values(self, indices: Sequence[int], values: Sequence[Any]) -> None:
        for index, value in zip(indices, values, strict=True):
            if isinstance(value, Tensor):
                self._bind_result(index, self.decode_tensor(index), value, len(self.graph.nodes))
            else:
                self.handles[index] = value

    def _convert_variable_access(self, code: str, operator: Any) -> None:
        options = operator.builtinOptions
        if self.call_depth and not self.root.owns_variables:
            raise Refusal("A subgraph that it calls accesses a variable. Access the variable in the main subgraph.")
        if code == "CALL_ONCE":
            if not self.is_main or options.initSubgraphIndex <= 0:
                raise Refusal(f"The initializer calls itself. {file.MALFORMED_MESSAGE}")
            initializer_variables = VariableTable()
            SubgraphImporter(self.model, options.initSubgraphIndex, initializer_variables).convert_operators()
            if any(value.data is None for value in initializer_variables.current_values.values()):
                raise Refusal("A variable's initial value is not constant. Initialize variables with constants.")
            self.variables.initial_values |= initializer_variables.current_values
        elif code == "VAR_HANDLE":
            self.handles[operator.outputs[0]] = (options.container or b"", options.sharedName)
        elif code == "ASSIGN_VARIABLE":
            self.variables.current_values[self.handles[operator.inputs[0]]] = self.get_value(operator.inputs[1])
        else:
            [index] = operator.outputs
            declared = self.decode_tensor(index)
            value = self.variables.read_variable(self.handles[operator.inputs[0]], declared)
            self._bind_result(index, declared, value, len(self.graph.nodes))

    def _convert_operator(self, code: str, operator: Any) -> None:
        custom_options = get_option_bytes(operator)

        def get_variable_key(key: int | str) -> object:
            if isinstance(key, str):
                return TensorKey(self.subgraph_index, operator.outputs[0]), key
            return TensorKey(self.subgraph_index, operator.inputs[key])

        op = TfliteOp(
            code,
            [self.get_value(index) if index >= 0 else None for index in operator.inputs],
            [self.decode_tensor(index) for index in operator.outputs],
            [self.decode_tensor(index) for index in operator.intermediates],
            operator.builtinOptions or operator.builtinOptions2 or file.create_default_options(code) or custom_options,
            self.graph,
            [self.subgraph.tensors[index] if index >= 0 else None for index in operator.inputs],
            lambda name, declared: self.variables.read_variable(get_variable_key(name), declared),
        )
        start = len(self.graph.nodes)
        converted = select_converter(op)(op)
        results = [converted] if isinstance(converted, Tensor) else list(converted)
        produced = [tensor for node in self.graph.nodes[start:] for tensor in node.outputs]
        output_names, retained = {tensor.name for tensor in op.outputs}, {*results, *op.variable_updates.values()}
        # Only the results keep the output names.
        temporaries = [tensor for tensor in produced if tensor.name in output_names and tensor not in retained]
        self._substitute_tensors(
            {temporary: replace(temporary, name=f"{temporary.name}/{i}") for i, temporary in enumerate(temporaries)},
            start,
        )
        if not op.variable_updates and all(tensor is None or tensor.data is not None for tensor in op.inputs):
            results = self._fold_constants(results, start)
        for key, value in op.variable_updates.items():
            self.variables.current_values[get_variable_key(key)] = value
        for index, declared, result in zip(operator.outputs, op.outputs, results, strict=True):
            self._bind_result(index, declared, result, start)

    def _fold_constants(self, results: list[Tensor], start: int) -> list[Tensor]:
        """Evaluate and remove the nodes from index `start`, which depend only on constants."""
        values: dict[Tensor, Array] = {}
        for node in self.graph.nodes[start:]:
            constants = tuple(replace(x, data=get_tensor_value(x, values)) for x in node.inputs)
            values |= zip(node.outputs, fold_constants(replace(node, inputs=constants)) or (), strict=True)
        del self.graph.nodes[start:]
        return [replace(result, data=get_tensor_value(result, values)) for result in results]

    def _bind_result(self, index: int, declared: Tensor, result: Tensor, start: int) -> None:
        """Validate `result` against `declared`, and assign it the declared name and quantization."""
        if result.dtype != declared.dtype or not _matches_declared_shape(self.subgraph.tensors[index], result.shape):
            raise Refusal(
                f"The result is {result.dtype}{list(result.shape)}, but the file declares {declared.dtype}"
                f"{list(declared.shape)}. Export the model again with fixed input shapes."
            )
        annotated = replace(result, name=declared.name, quantization=declared.quantization)
        if (result.name, result.quantization) == (annotated.name, annotated.quantization):
            annotated = result
        elif result.data is None:
            is_new = any(result in node.outputs for node in self.graph.nodes[start:])
            if is_new and result not in (*self.variables.current_values.values(), *self.values.values()):
                self._substitute_tensors({result: annotated}, start)
            elif result.quantization == annotated.quantization and not (
                self.is_main and index in self.subgraph.outputs
            ):
                annotated = result
            else:
                self.graph.nodes.append(Node(Reshape(result.shape), (result,), (annotated,)))
        self.values[index] = annotated

    def _substitute_tensors(self, replacements: dict[Tensor, Tensor], start: int) -> None:
        self.graph.nodes[start:] = [
            Node(
                node.op, *(tuple(replacements.get(x, x) for x in operands) for operands in (node.inputs, node.outputs))
            )
            for node in self.graph.nodes[start:]
        ]


def _matches_declared_shape(schema_tensor: Any, shape: tuple[int, ...]) -> bool:
    """Compare shapes. An empty declared shape may be unknown, and -1 in the signature is dynamic."""
    if not schema_tensor.shape or (schema_tensor.shape == [1] and shape == ()):
        return True
    signature = schema_tensor.shape if schema_tensor.shapeSignature is None else schema_tensor.shapeSignature
    return len(shape) == len(schema_tensor.shape) and all(
        actual == declared or signature_size == -1
        for actual, declared, signature_size in zip(shape, schema_tensor.shape, signature, strict=True)
    )
