"""Imports a TFLite subgraph with each operator that the NPU does not run left as it is in the file.

Imported CPU nodes cannot be used: one operator may import as several nodes, which simplification rewrites.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ai_edge_litert import schema_py_generated as schema

from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.operator import Reason
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.partition.patterns import get_fallback_reasons
from relay_patterns.simplify import simplify_graph
from tir_passes.support.errors import Refusal
from tvm_npu.backend.io_format import IOFormat
from tvm_npu.deploy.tflite_builtin import Builtin, has_builtin_equivalent, to_builtin_node
from tvm_npu.frontends.tflite import file
from tvm_npu.frontends.tflite.custom_operators import STATEFUL_CODES, has_strided_buffer, is_stateful
from tvm_npu.frontends.tflite.reader import VARIABLE_CODES, SubgraphImporter, get_supported_codes
from tvm_npu.frontends.tflite.subgraphs import get_callees
from tvm_npu.frontends.tflite.validation import check_lstm_steps
from tvm_npu.frontends.tflite.variables import VariableTable

type Reasons = tuple[Reason, ...]

_DATA_DEPENDENT_SHAPE_CODES = ("WHERE", "UNIQUE")
_REMEDY = "Register its kernel with the interpreter, or replace it with operators from docs/operators.md."
_IGNORED = Reason("listed in --ignore-ops", "listed operators do not run", "Remove it from --ignore-ops.")
_SHARED_VARIABLE = Reason("a variable shared with the CPU", "state is private to one subgraph's NPU operators", _REMEDY)
_ABORTED_INFERENCE = Reason(
    "state in a model whose CIRCULAR_BUFFER aborts inferences",
    "state changes in every inference",
    "Set the option cycles_max of each CIRCULAR_BUFFER to 1.",
)
_UNPLANNED_OPERAND = Reason("an operand of dynamic shape or unsupported type", "tensors are static integers", _REMEDY)


class ImportedSubgraph(NamedTuple):
    """`graph` omits the inputs and outputs that the interpreter allocates, and may end both with an order token."""

    graph: Graph
    input_indices: tuple[int, ...]  # The file's tensor index of each input of `graph`.
    output_indices: tuple[int, ...]


def import_subgraph(
    model: Any, index: int, io_format: IOFormat, ignored_codes: Collection[str] = ()
) -> ImportedSubgraph:
    """Return a graph whose CPU nodes, even after simplification, are all `Builtin`s."""
    operators = model.subgraphs[index].operators
    codes = [file.get_operator_code(model, operator) for operator in operators]
    cpu_reasons: dict[int, Reasons] = {i: (_IGNORED,) for i, code in enumerate(codes) if code in ignored_codes}
    if _has_shared_resources(model, index):
        cpu_reasons |= {
            i: (_SHARED_VARIABLE,) for i, op in enumerate(operators) if codes[i] in VARIABLE_CODES or get_callees(op)
        }
    if has_strided_buffer(model):
        cpu_reasons |= {
            i: (_ABORTED_INFERENCE,)
            for i, op in enumerate(operators)
            if codes[i] in VARIABLE_CODES or get_callees(op) or is_stateful(model, model.subgraphs[index], op)
        }
    check_lstm_steps(model, ((model.subgraphs[index], op) for i, op in enumerate(operators) if i not in cpu_reasons))
    while True:
        importer = _PassthroughImporter(model, index, cpu_reasons)
        importer.convert_operators()
        if sharing := importer.find_variable_users():
            cpu_reasons |= dict.fromkeys(sharing, (_SHARED_VARIABLE,))
            continue
        imported = importer.build_subgraph()
        graph = io_format.apply_to_graph(imported.graph)
        fallbacks = _find_fallbacks(simplify_graph(graph))
        if io_format != IOFormat():  # These conversions may be new, or must stay visible to `io_format`.
            fallbacks = {node: reasons for node, reasons in fallbacks.items() if not has_builtin_equivalent(node)}
        if origins := importer.find_origins(fallbacks):
            cpu_reasons |= origins
        elif unexplained := [node for node in fallbacks if not has_builtin_equivalent(node)]:
            # A rewrite left a CPU node without an origin. With fewer imported operators, it no longer applies.
            neighbours = importer.find_neighbours(unexplained) - cpu_reasons.keys()
            if not (remaining := neighbours or set(range(len(codes))) - cpu_reasons.keys()):
                raise _make_refusal(unexplained[0])
            cpu_reasons |= dict.fromkeys(remaining, fallbacks[unexplained[0]])
        else:
            return imported._replace(
                graph=convert_fallbacks(graph) if fallbacks or graph is not imported.graph else graph
            )


def convert_fallbacks(graph: Graph) -> Graph:
    """Replace the remaining CPU nodes with equivalent builtins, or refuse one that has none."""
    while fallbacks := _find_fallbacks(simplified := simplify_graph(graph)):
        for node in fallbacks:
            if not has_builtin_equivalent(node):
                raise _make_refusal(node)
        nodes = (to_builtin_node(node, fallbacks[node]) if node in fallbacks else node for node in simplified.nodes)
        graph = replace(simplified, nodes=tuple(nodes))
    return graph


def _make_refusal(node: Node) -> Refusal:
    return Refusal(
        f"The tflite format leaves CPU operators to TFLite-Micro, but {node.op.name} {node.name!r} "
        "does not come straight from a .tflite file.\nUse --output-format c, which brings their code."
    )


def _find_fallbacks(graph: Graph) -> dict[Node, Reasons]:
    nodes = (node for node in graph.nodes if not isinstance(node.op, Builtin))
    return {node: tuple(reasons) for node in nodes if (reasons := get_fallback_reasons(node.op, node.inputs))}


def _has_shared_resources(model: Any, index: int) -> bool:
    """Whether resource variables may be shared. Only those of subgraph 0 and its initializers can become state."""
    operators = model.subgraphs[0].operators
    calls = (operator for operator in operators if file.get_operator_code(model, operator) == "CALL_ONCE")
    owners = {0, *(callee for operator in calls for callee in get_callees(operator))} if index == 0 else set()
    return any(
        file.get_operator_code(model, operator) in VARIABLE_CODES
        for other, subgraph in enumerate(model.subgraphs)
        if other not in owners
        for operator in subgraph.operators
    )


def _run_unless_unsupported[T](action: Callable[[], T]) -> T | Reason:
    """Return the result of `action`, or the cause of its refusal. The refusal of a malformed file propagates."""
    try:
        return action()
    except Refusal as refusal:
        if file.MALFORMED_MESSAGE in str(refusal):
            raise
        cause = str(refusal.__cause__ if isinstance(refusal.__cause__, Refusal) else refusal)
        return Reason(cause.partition(". ")[0].rstrip("."), "there is no such operation", _REMEDY)


class _PassthroughImporter(SubgraphImporter):
    """Imports the operators in `cpu_reasons`, and those that have no conversion, as `Builtin`s.

    A tensor that a graph cannot hold (a resource, a string, a dynamic shape) is unplanned: the interpreter allocates
    it, and its users are builtins too. A one-byte order token passes through the builtins that the graph's data flow
    does not fully describe, so that none is reordered, folded or eliminated.
    """

    def __init__(self, model: Any, index: int, cpu_reasons: Mapping[int, Reasons]) -> None:
        self.model, self.subgraph, self.cpu_reasons = model, model.subgraphs[index], cpu_reasons
        self.unplanned = {i for i in self.subgraph.inputs if not self._can_decode(i)}
        super().__init__(model, index, VariableTable(), self.unplanned)
        self.tokens = [Tensor("order_token", (1,), "int8")]
        self.builtin_positions: set[int] = set()
        self.producers: dict[str, int] = {}  # The position of the imported operator that computes each tensor name.

    def add_operator(self, operator_index: int, operator: Any) -> None:
        code, start = file.get_operator_code(self.model, operator), len(self.graph.nodes)
        reasons, shapes = self.cpu_reasons.get(operator_index, ()), {}
        variables = copy.copy(self.variables)
        vars(variables).update({key: dict(table) for key, table in vars(variables).items()})
        if code not in get_supported_codes():
            reasons = (Reason(f"operator {code}", "there is no such operation", _REMEDY),)
        elif self.unplanned.intersection(operator.inputs) or (reasons and code in VARIABLE_CODES):
            reasons = reasons or (_UNPLANNED_OPERAND,)
        elif reason := _run_unless_unsupported(lambda: SubgraphImporter.add_operator(self, operator_index, operator)):
            reasons = (reason,)
        elif reasons and self.graph.nodes[start:]:
            shapes = {index: self.values[index].shape for index in operator.outputs}
        else:
            self.producers |= {x.name: operator_index for node in self.graph.nodes[start:] for x in node.outputs}
            return
        del self.graph.nodes[start:]
        self.variables = variables
        self.builtin_positions.add(operator_index)
        self._add_builtin(code, operator, reasons, shapes)

    def build_subgraph(self) -> ImportedSubgraph:
        input_indices, output_indices = (
            tuple(index for index in indices if index not in self.unplanned)
            for indices in (self.subgraph.inputs, self.subgraph.outputs)
        )
        inputs, outputs = self.inputs, tuple(map(self.get_value, output_indices))
        if len(self.tokens) > 1:
            inputs, outputs = (*inputs, self.tokens[0]), (*outputs, self.tokens[-1])
        graph = Graph(inputs, outputs, tuple(self.graph.nodes), self.variables.build_states())
        return ImportedSubgraph(graph, input_indices, output_indices)

    def find_variable_users(self) -> set[int]:
        """Return the positions of the imported operators that share a variable with a builtin."""
        keys = [self._get_variable_keys(operator) for operator in self.subgraph.operators]
        shared = {key for position in self.builtin_positions for key in keys[position]}
        users = {position for position, operator_keys in enumerate(keys) if operator_keys & shared}
        return users - self.builtin_positions - self.cpu_reasons.keys()

    def find_origins(self, fallbacks: Mapping[Node, Reasons]) -> dict[int, Reasons]:
        """Return the reasons of `fallbacks` by the position of their operator. Rewrites preserve tensor names."""
        origins: dict[int, Reasons] = {}
        for node, reasons in fallbacks.items():
            if (position := self.producers.get(node.name)) is not None and position not in self.cpu_reasons:
                origins[position] = tuple(dict.fromkeys((*origins.get(position, ()), *reasons)))
        return origins

    def find_neighbours(self, nodes: Iterable[Node]) -> set[int]:
        """Return the positions of the operators that have an operand of `nodes`."""
        names = {x.name for node in nodes for x in (*node.inputs, *node.outputs)}
        return {
            position
            for position, operator in enumerate(self.subgraph.operators)
            if any(self.subgraph.tensors[i].name in names for i in operator.inputs + operator.outputs if i >= 0)
        }

    def _get_variable_keys(self, operator: Any) -> set[int | str]:
        """All resource variables share one key, because an operator may receive any handle."""
        tensors = {index: self.subgraph.tensors[index] for index in operator.inputs if index >= 0}
        keys: set[int | str] = {index for index, tensor in tensors.items() if tensor.isVariable}
        has_handle = any(tensor.type == schema.TensorType.RESOURCE for tensor in tensors.values())
        if has_handle or file.get_operator_code(self.model, operator) in VARIABLE_CODES:
            keys.add("resources")
        return keys

    def _add_builtin(self, code: str, operator: Any, reasons: Reasons, shapes: Mapping[int, tuple[int, ...]]) -> None:
        """`shapes` has the output shapes that a conversion inferred, which the file may not declare."""
        tensors = self.subgraph.tensors
        operands = [index for index in dict.fromkeys(operator.inputs) if index >= 0]
        self.unplanned |= {index for index in operands if tensors[index].isVariable and index not in self.values}
        if code == "CIRCULAR_BUFFER":  # The kernel keeps its history in its output.
            self.unplanned.update(operator.outputs)
            for index in operator.outputs:
                tensors[index].isVariable = True
        self.unplanned |= {
            index
            for index in operator.outputs
            if not self._can_decode(index) or not (shapes or self._has_static_shape(code, tensors[index]))
        }
        inputs = {i: self.get_value(i) for i in operands if i not in self.unplanned and self._can_decode(i)}
        outputs = {
            index: replace(declared := self.decode_tensor(index), shape=shapes.get(index, declared.shape), data=None)
            for index in operator.outputs
            if index not in self.unplanned
        }
        self.values |= outputs
        arguments, results = list(inputs.values()), list(outputs.values())
        is_pure = bool(shapes) or (code in file.BUILTINS.values() and code not in VARIABLE_CODES)
        if (
            not is_pure
            or code in STATEFUL_CODES
            or get_callees(operator)
            or self.unplanned.intersection(operator.inputs + operator.outputs)
            or not any(x.data is None and x.size for x in arguments)
        ):
            arguments.append(self.tokens[-1])
            self.tokens.append(replace(self.tokens[0], name=f"{code}_{len(self.tokens)}"))
            results.append(self.tokens[-1])
        types = tuple(TensorType(x.shape, x.dtype) for x in results)
        op = Builtin(code, types, self.model, self.subgraph, operator, tuple(inputs), tuple(outputs), reasons)
        self.graph.nodes.append(Node(op, tuple(arguments), tuple(results)))

    def _can_decode(self, index: int) -> bool:
        return isinstance(_run_unless_unsupported(lambda: self.decode_tensor(index)), Tensor)

    def _has_static_shape(self, code: str, tensor: Any) -> bool:
        """Whether the declared shape of the output `tensor` is final. A dynamic batch size is as declared."""
        if not tensor.shape:  # Converters declare the unknown rank of a custom operator's output in the same way.
            return bool(tensor.hasRank) or code in file.BUILTINS.values()
        signature = [] if tensor.shapeSignature is None else list(tensor.shapeSignature)
        signatures = (self.subgraph.tensors[index].shapeSignature for index in self.subgraph.inputs)
        has_dynamic_batch = any(sizes is not None and -1 in sizes[:1] for sizes in signatures)
        return -1 not in signature[has_dynamic_batch and code not in _DATA_DEPENDENT_SHAPE_CODES :]
