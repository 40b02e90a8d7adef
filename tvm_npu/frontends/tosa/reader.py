"""Traverse the operators of a TOSA model. Each matches an idiom or goes to its registered converter."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.graph import Graph, State, make_constant
from relay_patterns.ir.tensor import Tensor
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.chains import primitives
from tvm_npu.frontends.chains.fusing_builder import FusingBuilder
from tvm_npu.frontends.chains.fusion import FUSION_RULES
from tvm_npu.frontends.common import LOOP_REMEDY, MALFORMED_MESSAGE, add_error_context, require_constant
from tvm_npu.frontends.tosa import arithmetic, file, idioms, layers  # noqa: F401 (they register converters)
from tvm_npu.frontends.tosa.operation import CONVERTERS
from tvm_npu.frontends.tosa.shapes import SHAPE_CODES, evaluate_shape_operation
from tvm_npu.frontends.tosa.values import ValueTable

_CONSTANT_CODES = ("CONST", "CONST_SHAPE")
_CONTROL_FLOW_CODES = ("COND_IF", "WHILE_LOOP")
_OTHER_CODES = (*_CONSTANT_CODES, *_CONTROL_FLOW_CODES, *SHAPE_CODES, "VARIABLE")
_MAX_CALL_DEPTH = 8


def import_tosa(data: bytes) -> Graph:
    return TosaImporter(file.parse_model(data)).build_graph()


class TosaImporter(ValueTable):
    """Converts the main block, or inlines one call of another block into the graph of `caller`."""

    def __init__(self, block: file.Block, caller: TosaImporter | None = None) -> None:
        super().__init__(block)
        self.graph: FusingBuilder = caller.graph if caller else FusingBuilder(FUSION_RULES)
        self._root: TosaImporter = caller._root if caller else self
        self._call_depth: int = caller._call_depth + 1 if caller else 0
        # The root holds these for all calls. The keys are the names of variables.
        self._states: dict[str, State] = {}
        self._variable_values: dict[str, Tensor] = {}
        self._inlined_operator_count = 0
        self._consumers: dict[str, list[file.Operation]] = defaultdict(list)
        for operation in block.operators:
            for name in dict.fromkeys(operation.inputs):
                self._consumers[name].append(operation)

    def build_graph(self) -> Graph:
        unsupported_codes = Counter(
            op.code for op in self.block.list_operators() if op.code not in CONVERTERS and op.code not in _OTHER_CODES
        )
        if unsupported_codes:
            raise Refusal(
                f"The model has operators that are not supported: {', '.join(unsupported_codes)}. "
                "Quantize it fully, with fixed shapes, so that it conforms to TOSA's integer profile."
            )
        with add_error_context("The list of inputs"):
            inputs = [self._convert_input(name) for name in self.block.inputs]
        self._convert_operations()
        with add_error_context("The list of outputs"):
            outputs = {name: self._convert_output(name) for name in self.block.outputs}
            states = [state._replace(next=self._get_variable_value(key)) for key, state in self._states.items()]
            return self.graph.build_graph(inputs, outputs, states)

    def _read_variable(self, name: str) -> Tensor:
        """Return the current value of the variable tensor `name`. Without stored data, it starts at 0."""
        key, declared, states = self.block.variables[name], self.block.tensors[name], self._root._states
        if key not in states:
            limits.check_shape(name, declared.shape)
            current = Tensor(key, declared.shape, file.decode_dtype(name, declared))
            initial = file.decode_constant(name, declared) if declared.data else np.zeros(current.shape, current.dtype)
            states[key] = State(current, current, initial)
        return self._get_variable_value(key)

    def _get_variable_value(self, key: str) -> Tensor:
        return self._root._variable_values.get(key, self._root._states[key].current)

    def _convert_operations(self) -> None:
        for operator_index, operation in enumerate(self.block.operators):
            with add_error_context(
                f"Operator {operator_index} ({operation.code}, computing {', '.join(map(repr, operation.outputs))})"
            ):
                self._convert_operation(operation)

    def _call_block(self, name: str, arguments: Sequence[Tensor]) -> list[Tensor]:
        if self._call_depth >= _MAX_CALL_DEPTH:
            raise Refusal(f"Calls are nested over {_MAX_CALL_DEPTH} deep. Remove the recursion.")
        callee, root = TosaImporter(self._root.block.callees[name], self), self._root
        root._inlined_operator_count += len(callee.block.operators) + 1
        limits.check_count("operators after unrolling its loops", root._inlined_operator_count, limits.MAX_TENSORS)
        for parameter, argument in zip(callee.block.inputs, arguments, strict=True):
            callee._bind_result(parameter, argument)
        callee._convert_operations()
        return [callee.values[output] for output in callee.block.outputs]

    def _unroll_loop(self, attributes: dict[str, Any], values: list[Tensor]) -> list[Tensor]:
        iteration_count = 0
        while require_constant(self._call_block(attributes["cond_graph"], values)[0], LOOP_REMEDY).item():
            iteration_count += 1
            limits.check_count("iterations in a loop", iteration_count, limits.MAX_TIME_STEPS)
            values = self._call_block(attributes["body_graph"], values)
        return values

    def _inline_branches(self, attributes: dict[str, Any], values: list[Tensor]) -> list[Tensor]:
        """Inline the branch that a constant condition selects. Otherwise compute both, and select their results."""
        (condition, *arguments), root, name = values, self._root, self.graph.name
        if condition.data is not None:
            return self._call_block(attributes["then_graph" if condition.data.item() else "else_graph"], arguments)
        initial_values, branches = root._variable_values, []
        for branch in ("then_graph", "else_graph"):
            root._variable_values = dict(initial_values)
            branches.append((self._call_block(attributes[branch], arguments), root._variable_values))
        (then_results, then_values), (else_results, else_values) = branches
        self.graph.name = name
        root._variable_values = {
            key: primitives.emit_branch_select(
                self.graph, condition, then_values.get(key, state.current), else_values.get(key, state.current)
            )
            for key, state in root._states.items()
        }
        pairs = zip(then_results, else_results, strict=True)
        return [primitives.emit_branch_select(self.graph, condition, *pair) for pair in pairs]

    def _convert_input(self, name: str) -> Tensor:
        """Convert graph input `name`. A dynamic batch size is set to 1.

        TOSA has no unsigned dtypes, so the input is unsigned if all consumers set `input_unsigned`.
        """
        declared = self.block.tensors[name]
        shape = tuple(1 if (axis, size) == (0, -1) else size for axis, size in enumerate(declared.shape))
        limits.check_shape(name, (-1,) if declared.is_unranked else shape)
        signed_dtype = file.decode_dtype(name, declared)
        is_unsigned = {op.attributes.get("input_unsigned", False) for op in self._consumers[name]} == {True}
        x = Tensor(name, shape, f"u{signed_dtype}" if is_unsigned else signed_dtype)
        self.graph.name = name
        self.values[name] = primitives.emit_cast(self.graph, x, signed_dtype)
        return x

    def _convert_output(self, name: str) -> Tensor:
        x, operation = self.values[name], self.producers.get(name)
        self.graph.name = name
        is_unsigned = operation and operation.attributes.get("output_unsigned")
        return primitives.emit_cast(self.graph, x, f"u{x.dtype}") if is_unsigned else x

    def _convert_operation(self, operation: file.Operation) -> None:
        if operation.code == "VARIABLE":  # The tensor's declaration has everything.
            return
        if any(name in self.values and name not in self.block.variables for name in operation.outputs):
            raise Refusal(f"The tensor is computed twice. {MALFORMED_MESSAGE}")
        self.values |= {name: self._read_variable(name) for name in operation.inputs if name in self.block.variables}
        if missing := [x for x in operation.inputs if x not in self.values]:
            raise Refusal(f"Tensor {missing[0]!r} is read before anything computes it. {MALFORMED_MESSAGE}")
        # An idiom must not match across a variable, whose name stands for several values.
        if self.block.variables.keys().isdisjoint([*operation.inputs, *operation.outputs]):
            self.producers |= dict.fromkeys(operation.outputs, operation)
        for name, result in zip(operation.outputs, self._compute_results(operation), strict=True):
            self._bind_result(name, result)

    def _compute_results(self, operation: file.Operation) -> list[Tensor]:
        inputs = [self.values[name] for name in operation.inputs]
        if operation.code in SHAPE_CODES:
            return evaluate_shape_operation(operation, inputs)
        if operation.code in _CONTROL_FLOW_CODES:
            self.graph.name = next(iter(operation.outputs), operation.code)
            convert = self._unroll_loop if operation.code == "WHILE_LOOP" else self._inline_branches
            return convert(operation.attributes, inputs)
        [name] = operation.outputs
        if operation.code == "CONST_SHAPE":
            return [make_constant(np.frombuffer(self.block.shapes[name], np.int64), name)]
        if operation.code == "CONST":
            return [make_constant(file.decode_constant(name, self.block.tensors[name]), name)]
        op = self._create_op(self.graph, operation, self.values)
        return [idioms.rewrite_idiom(self, op) or CONVERTERS[operation.code](op)]

    def _bind_result(self, name: str, result: Tensor) -> None:
        """Validate `result` against the declaration of `name`, and make it the value of `name`."""
        if name not in self.block.shapes:
            declared = self.block.tensors[name]
            dtype, sizes = file.decode_dtype(name, declared), zip(result.shape, declared.shape, strict=False)
            is_same_rank = len(result.shape) == len(declared.shape)
            shapes_match = is_same_rank and all(size in (actual, -1) for actual, size in sizes)
            if result.dtype != dtype or not (shapes_match or declared.is_unranked):
                raise Refusal(
                    f"The result is {result.dtype}{list(result.shape)}, but the file declares "
                    f"{dtype}{list(declared.shape)}. Export the model again with fixed input shapes."
                )
        if name in self.block.variables:
            self._read_variable(name)
            self._root._variable_values[self.block.variables[name]] = result
        if len(self._consumers[name]) + (name in self.block.outputs) > 1:
            self.graph.shared_tensors.add(result)
        self.values[name] = result
