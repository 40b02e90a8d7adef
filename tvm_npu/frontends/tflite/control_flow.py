"""Inlines the subgraphs of WHILE, IF and composite operators."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from relay_patterns import limits
from relay_patterns.ir.graph import GraphBuilder
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.layout import Reshape
from tvm_npu.frontends.common import LOOP_REMEDY, check_branch_results, require_constant
from tvm_npu.frontends.tflite.variables import VariableTable


class Caller(Protocol):
    """The importer of the calling subgraph. An argument or result is a `Tensor`, or the key of a resource variable."""

    graph: GraphBuilder
    variables: VariableTable

    def call_subgraph(self, index: int, arguments: Sequence[Any]) -> list[Any]: ...


def _unroll_while(caller: Caller, options: Any, values: list[Any]) -> list[Any]:
    iteration_count = 0
    while require_constant(caller.call_subgraph(options.condSubgraphIndex, values)[0], LOOP_REMEDY).item():
        iteration_count += 1
        limits.check_count("iterations in a loop", iteration_count, limits.MAX_TIME_STEPS)
        values = caller.call_subgraph(options.bodySubgraphIndex, values)
    return values


def _inline_if(caller: Caller, options: Any, values: list[Any]) -> list[Any]:
    """Inline the branch that a constant condition selects. Otherwise compute both, and select their results."""
    (condition, *arguments), variables = values, caller.variables
    if condition.data is not None:
        return caller.call_subgraph(
            options.thenSubgraphIndex if condition.data.item() else options.elseSubgraphIndex, arguments
        )
    condition = caller.graph.apply_op(Reshape(()), condition, name=f"{condition.name}/scalar")

    def select_value(first: Any, second: Any) -> Any:
        if first == second:
            return first
        check_branch_results(first, second)
        return caller.graph.apply_op(
            FORMULAS["select"], condition, first, second, name=f"{first.name}/selected", quantization=first.quantization
        )

    before = dict(variables.current_values)
    then_results = caller.call_subgraph(options.thenSubgraphIndex, arguments)
    then_variables, variables.current_values = variables.current_values, dict(before)
    else_results = caller.call_subgraph(options.elseSubgraphIndex, arguments)
    branches = then_variables, variables.current_values
    variables.current_values = {
        key: select_value(*(branch.get(key) or variables.get_state_input(key, value) for branch in branches))
        for key, value in (branches[0] | branches[1]).items()
    }
    return [select_value(*pair) for pair in zip(then_results, else_results, strict=True)]


def _inline_composite(caller: Caller, options: Any, values: list[Any]) -> list[Any]:
    return caller.call_subgraph(options.decompositionSubgraphIndex, values)


CONTROL_FLOW_CONVERTERS: dict[str, Callable[[Caller, Any, list[Any]], list[Any]]] = {
    "WHILE": _unroll_while,
    "IF": _inline_if,
    "STABLEHLO_COMPOSITE": _inline_composite,
}
