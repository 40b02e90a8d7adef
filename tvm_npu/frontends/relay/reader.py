"""Traverse the calls of a Relay function, and dispatch each to its registered converter."""

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from relay_patterns import limits
from relay_patterns.ir.graph import Graph, make_constant
from relay_patterns.ir.operator import to_list
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.sampling.pooling import Pool
from relay_patterns.qdq.builder import QdqBuilder
from relay_patterns.qdq.float_outputs import fold_float_outputs
from relay_patterns.qdq.quantized_type import match_selection_op
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.chains import primitives
from tvm_npu.frontends.chains.fusing_builder import FusingBuilder
from tvm_npu.frontends.chains.fusion import FUSION_RULES
from tvm_npu.frontends.common import LOOP_REMEDY, MALFORMED_MESSAGE, add_error_context
from tvm_npu.frontends.relay import (  # noqa: F401 (they register converters)
    arithmetic,
    file,
    indexing,
    layout,
    normalization,
    quantized,
    windows,
)
from tvm_npu.frontends.relay.file import ObjectRef
from tvm_npu.frontends.relay.operation import CONVERTERS, RelayOp, get_static_code

_SUPPORTED_DTYPES = ("bool", "int8", "uint8", "int16", "int32", "int64", "float32")
_LEAF_TYPES = ("relay.Var", "relay.Constant")
_CHILD_FIELDS = {
    "relay.Function": ("body",),
    "relay.If": ("cond", "true_branch", "false_branch"),
    "relay.Let": ("value", "body"),
    "relay.TupleGetItem": ("tuple_value",),
}
_MAX_BRANCH_DEPTH = 32  # Of conditions that are computed at run time. A loop with such a condition has no end.
_MAX_STEP_COUNT = 3 * limits.MAX_TENSORS  # Of expressions after unrolling, most of which are not tensors.

type Scope = ChainMap[ObjectRef, Any]  # The value of each evaluated expression, with one map for each call.


class _Closure(NamedTuple):
    function: ObjectRef
    scope: Scope


def import_relay(data: bytes) -> Graph:
    with add_error_context("The module"):
        functions, parameters = file.parse_model(data)
        main = functions["main"]
        evaluator = _Evaluator(functions)
        scope = evaluator.global_scope.new_child({x: _decode_argument(x, parameters) for x in main["params"].elements})
        inputs, graph = [x for x in scope.values() if x.data is None], evaluator.graph
        result = evaluator.evaluate_expression(main["body"], scope)
    _propagate_quantizations(graph)
    with add_error_context("The list of outputs"):
        outputs = to_list(result)
        names_attribute = main["attrs"]["__dict__"].entries.get("output_tensor_names")
        output_names = [name.text for name in names_attribute.elements] if names_attribute else []
        if len(set(output_names)) != len(outputs):
            output_names = [f"output_{index}" for index in range(len(outputs))]
        if not outputs:
            raise Refusal("It is empty. Save a function that has a result.")
        folded = fold_float_outputs(evaluator.qdq, Graph(tuple(inputs), tuple(outputs), tuple(graph.nodes)))
        graph.nodes[:] = folded.nodes
        return graph.build_graph(inputs, dict(zip(output_names, folded.outputs, strict=True)))


class _Evaluator:
    """Evaluates expressions to tensors, tuples and closures. Calls are inlined, which unrolls recursive loops."""

    def __init__(self, functions: Mapping[str, ObjectRef]) -> None:
        self._functions = functions
        expressions = _sort_expressions(functions["main"]["body"], self._get_children)
        unsupported = {name for expression in expressions if (name := _find_unsupported_name(expression))}
        if unsupported:
            raise Refusal(
                f"It has operators that are not supported: {', '.join(sorted(unsupported))}. "
                "End the function before them, or give tvm-npu the model that the module was imported from."
            )
        limits.check_count("operators", sum(x.type_key == "relay.Call" for x in expressions), limits.MAX_OPERATORS)
        self._names = {expression: _get_expression_name(expression, i) for i, expression in enumerate(expressions)}
        self._use_counts = Counter(child for expression in expressions for child in self._get_children(expression))
        self._definitions = {x["var"]: x["value"] for x in expressions if x.type_key == "relay.Let"}
        self._step_count = self._branch_depth = 0
        self.global_scope: Scope = ChainMap()
        self.graph = FusingBuilder(FUSION_RULES)
        self.qdq = QdqBuilder(self.graph.nodes)

    def _get_children(self, expression: ObjectRef) -> list[ObjectRef]:
        if expression.type_key == "GlobalVar":
            if (function := self._functions.get(expression["name_hint"].text)) is None:
                raise Refusal(f"It calls a function that is not Relay, as a partitioned module does. {file.SAVE_HINT}")
            return [function]
        if expression.type_key == "relay.Call":
            return [expression["op"]] * (expression["op"].type_key != "Op") + expression["args"].elements
        if expression.type_key == "relay.Tuple":
            return expression["fields"].elements
        return [expression[name] for name in _CHILD_FIELDS.get(expression.type_key, ())]

    def evaluate_expression(self, expression: ObjectRef, scope: Scope) -> Any:
        """Return the value of `expression`. Tail calls, which form loops, take no Python stack."""
        call_count = 0
        while expression not in scope and _is_control_flow(expression):
            self._count_step()
            if expression.type_key == "relay.Let":
                scope[expression["var"]] = self._evaluate_operand(expression["value"], scope)
                expression = expression["body"]
            elif expression.type_key == "relay.Call":
                closure, *arguments = (self._evaluate_operand(x, scope) for x in self._get_children(expression))
                parameters = closure.function["params"].elements
                scope = closure.scope.new_child(dict(zip(parameters, arguments, strict=True)))
                limits.check_count("iterations in a loop", call_count, limits.MAX_TIME_STEPS)
                expression, call_count = closure.function["body"], call_count + 1
            elif (condition := self._evaluate_operand(expression["cond"], scope)).data is not None:
                expression = expression["true_branch" if condition.data.item() else "false_branch"]
            else:
                return self._evaluate_both_branches(expression, condition, scope)
        return self._evaluate_operand(expression, scope)

    def _evaluate_both_branches(self, expression: ObjectRef, condition: Tensor, scope: Scope) -> Any:
        if self._branch_depth >= _MAX_BRANCH_DEPTH:
            raise Refusal(f"{condition.name!r} is computed at run time. {LOOP_REMEDY}")
        self._branch_depth += 1
        results = [self._evaluate_operand(expression[name], scope) for name in ("true_branch", "false_branch")]
        self._branch_depth -= 1
        self.graph.name = self._names[expression]

        def select_values(first: Any, second: Any) -> Any:
            if isinstance(first, list):
                return [select_values(*pair) for pair in zip(first, second, strict=True)]
            return primitives.emit_branch_select(self.graph, condition, first, second)

        return select_values(*results)

    def _evaluate_operand(self, root: ObjectRef, scope: Scope) -> Any:
        """Evaluate the dataflow graph that ends in `root`, and store every value in `scope`."""

        def get_operands(expression: ObjectRef) -> list[ObjectRef]:
            is_deferred = _is_control_flow(expression) or expression.type_key in ("relay.Function", "GlobalVar")
            return [] if is_deferred or expression in scope else self._get_children(expression)

        for expression in _sort_expressions(root, get_operands):
            self._count_step()
            if expression not in scope:
                is_nested = _is_control_flow(expression)
                value = (self.evaluate_expression if is_nested else self._convert_expression)(expression, scope)
                (self.global_scope if expression.type_key == "relay.Constant" else scope)[expression] = value
            if isinstance(scope[expression], Tensor) and self._use_counts[expression] > 1:
                self.graph.shared_tensors.add(scope[expression])
        return scope[root]

    def _convert_expression(self, expression: ObjectRef, scope: Scope) -> Any:
        """Return the value of `expression`, whose operands are in `scope`."""
        self.graph.name = self.qdq.name = name = self._names[expression]
        with add_error_context(f"{expression['op'].text or expression.type_key}, computing {name!r}"):
            match expression.type_key:
                case "relay.Call":
                    op = RelayOp(expression, scope, self.graph, self.qdq, self._definitions)
                    return CONVERTERS[op.code](op)
                case "relay.Constant":
                    return make_constant(expression.decode_array(), name)
                case "relay.Tuple":
                    return [scope[field] for field in self._get_children(expression)]
                case "relay.TupleGetItem":
                    return scope[expression["tuple_value"]][int(expression.get_literal("index"))]
                case "relay.Function":
                    return _Closure(expression, scope)
                case "GlobalVar":
                    return _Closure(self._get_children(expression)[0], self.global_scope)
            raise Refusal(f"The variable is not bound. {MALFORMED_MESSAGE}")

    def _count_step(self) -> None:
        self._step_count += 1
        limits.check_count("expressions after unrolling its loops", self._step_count, _MAX_STEP_COUNT)


def _is_control_flow(expression: ObjectRef) -> bool:
    is_function_call = expression.type_key == "relay.Call" and expression["op"].type_key != "Op"
    return is_function_call or expression.type_key in ("relay.Let", "relay.If")


def _find_unsupported_name(expression: ObjectRef) -> str | None:
    if expression.type_key == "relay.Call":
        return (
            None if _is_control_flow(expression) or get_static_code(expression) in CONVERTERS else expression["op"].text
        )
    is_known = expression.type_key in (*_LEAF_TYPES, *_CHILD_FIELDS, "relay.Tuple", "GlobalVar")
    return None if is_known else expression.type_key or "a null expression"


def _sort_expressions(root: ObjectRef, get_children: Callable[[ObjectRef], list[ObjectRef]]) -> list[ObjectRef]:
    """Return the expressions under `root` in depth-first post-order, which is Relay's execution order."""
    visited, post_order, stack = set[ObjectRef](), dict[ObjectRef, None](), [root]
    while stack:
        if (expression := stack[-1]) in visited:
            post_order.setdefault(stack.pop())
        else:
            visited.add(expression)
            stack += reversed(get_children(expression))
    return list(post_order)


def _decode_argument(variable: ObjectRef, parameters: dict[str, Array]) -> Tensor:
    """Convert a function parameter to a `Tensor`. A dynamic batch size is set to 1."""
    name, declared = variable["vid"]["name_hint"].text, variable["type_annotation"]
    if name in parameters:
        return make_constant(parameters[name], name)
    if declared.type_key != "relay.TensorType" or declared.get_literal("dtype") not in _SUPPORTED_DTYPES:
        raise Refusal(
            f"Argument {name!r} is not a tensor of one of: {', '.join(_SUPPORTED_DTYPES)}. Give it such a type."
        )
    sizes = declared["shape"].elements
    shape = tuple(size.value if size.type_key == "IntImm" else -1 if axis else 1 for axis, size in enumerate(sizes))
    limits.check_shape(name, shape)
    return Tensor(name, shape, declared.get_literal("dtype"))


def _get_expression_name(expression: ObjectRef, index: int) -> str:
    """Return the source tensor name that TVM's importers record in the span, or generate a name."""
    return expression["span"]["source_name"].text or f"{expression['op'].text or 'value'}_{index}"


def _propagate_quantizations(graph: FusingBuilder) -> None:
    """Propagate quantization through data movement and pooling, so that it reaches the graph's inputs and outputs.

    Relay attaches scales to operators rather than to tensors.
    """
    edges = [
        (node.inputs[0], node.outputs[0])
        for node in graph.nodes
        if match_selection_op(node.op) or isinstance(node.op, Pool)
    ]
    for source, target in [*edges, *(edge[::-1] for edge in reversed(edges))]:
        if source in graph.quantizations:
            graph.quantizations.setdefault(target, graph.quantizations[source])
