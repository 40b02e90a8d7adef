"""The offload decision, exposed as fallback reasons for users and as Relax dataflow patterns for TVM."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import tvm
from tvm import relax
from tvm.relax.backend import pattern_registry

from relay_patterns import CODEGEN
from relay_patterns.dialect.calls import bind_calls, read_call
from relay_patterns.dialect.foreign import ExternalCall
from relay_patterns.dialect.writer import to_relax
from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.operator import NO_SUCH_OPERATION, OPERATORS, Operator, Reason
from relay_patterns.ir.tensor import Tensor
from relay_patterns.partition.zero_points import check_int16_zero_points
from tir_passes.support.errors import Refusal

_MAX_FUSED_NODES = 256  # The time of FuseOpsByPattern grows with the square of a function's length.


def get_fallback_reasons(op: Operator, inputs: Sequence[Tensor]) -> list[Reason]:
    """Return the reasons why `op` runs on the CPU, or an empty list if the NPU computes it exactly."""
    if op.is_view:
        return []
    if isinstance(op, ExternalCall):
        return op.find_violations()
    dtypes = {result.dtype for result in op.infer_result_types(*inputs)}
    dtypes |= {tensor.dtype for tensor in inputs if tensor.data is None}
    if float_dtypes := sorted(dtype for dtype in dtypes if "float" in dtype):
        remedy = "Quantize the model to int8 or int16x8, with integer inputs and outputs."
        return [Reason(f"type {dtype}", "tensors are integers", remedy) for dtype in float_dtypes]
    if reasons := op.find_violations(*inputs):
        return reasons
    if op.has_lowering():
        return check_int16_zero_points.find_reasons(op, *inputs)
    return [NO_SUCH_OPERATION._replace(violation=f"operator {op.name}")]


def patterns() -> list[relax.transform.FusionPattern]:
    """Return each operator's pattern for `FuseOpsByPattern`. Its rules check it against `Target.current()`."""
    names = (name for name, operator in OPERATORS.items() if operator.has_lowering())
    return [relax.transform.FusionPattern(*_define_pattern(name)) for name in names]


@functools.cache
def _define_pattern(op_name: str) -> tuple[Any, ...]:
    return f"{CODEGEN}.{op_name}", relax.dpl.is_op(op_name)(varg_default_wildcard=True), {}, _is_supported


def _is_supported(context: relax.transform.PatternCheckContext) -> bool:
    return not get_fallback_reasons(*read_call(context.matched_expr))


@functools.cache
def _register_pattern(op_name: str) -> None:
    """Register the pattern once, so that a user can replace or remove it."""
    if OPERATORS[op_name].has_lowering():
        # A FusionPattern in the registry would abort the process at exit, so the entry is a tuple.
        pattern_registry.register_patterns([_define_pattern(op_name)])


def _is_builtin_pattern(pattern: relax.transform.FusionPattern) -> bool:
    return bool(pattern.pattern.same_as(_define_pattern(pattern.name.removeprefix(f"{CODEGEN}."))[1]))


def _get_registered_patterns(graph: Graph) -> dict[str, relax.transform.FusionPattern | None]:
    """Return the pattern of each operator of `graph` that has a lowering, or None if the user removed it."""
    register_patterns()
    names = dict.fromkeys(f"{CODEGEN}.{node.op.name}" for node in graph.nodes if node.op.has_lowering())
    return {name: pattern_registry.get_pattern(name) for name in names}


def has_builtin_patterns(graph: Graph) -> bool:
    """Return whether the rules alone decide which nodes of `graph` match."""
    return all(x is not None and _is_builtin_pattern(x) for x in _get_registered_patterns(graph).values())


def register_patterns() -> None:
    """Add the pattern of each operator declared so far to TVM's registry."""
    for op_name in OPERATORS:
        _register_pattern(op_name)


def match_patterns(mod: tvm.IRModule, graph: Graph) -> dict[Node, relax.Function]:
    """Return the `Composite` function of each node that its registered pattern matches. `mod` is `to_relax(graph)`."""
    # TVM walks the function once for each pattern, so those that cannot match are left out.
    registered = [pattern for pattern in _get_registered_patterns(graph).values() if pattern is not None]
    replaced = {str(pattern.name) for pattern in registered if not _is_builtin_pattern(pattern)}
    if not replaced and len(graph.nodes) > _MAX_FUSED_NODES:
        return _fuse_distinct_calls(mod, graph.nodes, registered)
    # A replaced pattern can restrict what is offloaded, but cannot override the rules.
    return {
        node: function
        for node, function in _fuse_calls(mod, graph.nodes, registered).items()
        if f"{CODEGEN}.{node.op.name}" not in replaced or not get_fallback_reasons(node.op, node.inputs)
    }


def _fuse_distinct_calls(
    mod: tvm.IRModule, nodes: Sequence[Node], registered: Sequence[relax.transform.FusionPattern]
) -> dict[Node, relax.Function]:
    """Match one of each set of equivalent nodes, such as the steps of an unrolled loop, in short functions."""
    first_nodes: dict[Hashable, Node] = {}
    representatives = {x: first_nodes.setdefault(_get_match_key(x), x) for x in nodes if x.op.has_lowering()}
    composites: dict[Node, relax.Function] = {}
    for batch in itertools.batched(first_nodes.values(), _MAX_FUSED_NODES, strict=False):
        produced = dict.fromkeys(tensor for node in batch for tensor in node.outputs)
        consumed = dict.fromkeys(tensor for node in batch for tensor in node.inputs)
        inputs = tuple(tensor for tensor in consumed if tensor not in produced and tensor.data is None)
        composites |= _fuse_calls(to_relax(Graph(inputs, tuple(produced), batch)), batch, registered)
    return {
        node: _copy_composite(function, call)
        for node, call in zip(nodes, _list_calls(mod), strict=True)
        if node in representatives and (function := composites.get(representatives[node])) is not None
    }


def _get_match_key(node: Node) -> Hashable:
    """Return all that the rules and the signature of a `Composite` function depend on."""
    inputs = node.inputs
    return node.op, *(x if x.data is not None else (x.shape, x.dtype, x.quantization, inputs.index(x)) for x in inputs)


def _copy_composite(function: relax.Function, call: relax.Call) -> relax.Function:
    """Return a function like `function` that makes `call`, with new variables."""
    parameters = {arg: relax.Var(arg.name, arg.ty) for arg in call.args if isinstance(arg, relax.Var)}
    value = relax.Call(call.op, [parameters.get(arg, arg) for arg in call.args], call.attrs, ret_ty=call.ty)
    result = relax.Var("gv", call.ty)
    body = relax.SeqExpr([relax.DataflowBlock([relax.VarBinding(result, value)])], result)
    return relax.Function(list(parameters.values()), body, call.ty, attrs=function.attrs)


def _fuse_calls(
    mod: tvm.IRModule, nodes: Sequence[Node], registered: Sequence[relax.transform.FusionPattern]
) -> dict[Node, relax.Function]:
    with bind_calls(_list_calls(mod), nodes):
        fused = relax.transform.FuseOpsByPattern(registered, entry_functions=["main"])(mod)
    calls = _list_calls(fused)
    if len(calls) != len(nodes):
        raise Refusal(f"A pattern with the prefix {CODEGEN!r} matches several operators. Make it match one call.")
    composites, callees = {}, set()
    for node, call in zip(nodes, calls, strict=True):
        if isinstance(callee := call.op, tvm.ir.GlobalVar) and node.op.has_lowering():
            function = fused[callee].without_attr("Primitive")
            # TVM merges equal functions, but a variable may be bound only once in a module.
            composites[node] = relax.utils.copy_with_new_vars(function) if callee in callees else function
            callees.add(callee)
    return composites


def _list_calls(mod: tvm.IRModule) -> list[relax.Call]:
    values = (binding.value for block in mod["main"].body.blocks for binding in block.bindings)
    return [value for value in values if isinstance(value, relax.Call)]


register_patterns()
