"""Reads a Relax function as a graph."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax

from relay_patterns import CODEGEN
from relay_patterns.dialect.calls import Label, decode_labels, decode_operator, read_signature_attribute, to_tensor
from relay_patterns.dialect.foreign import ExternalCall, TirKernel, expose_temporaries
from relay_patterns.dialect.source_file import read_source_file
from relay_patterns.ir.cpu_kernels import run_node
from relay_patterns.ir.graph import Graph, Node, State
from relay_patterns.ir.operator import OPERATORS, Operator
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.ops.layout import Concatenate, Reshape, Transpose
from relay_patterns.qdq import relax_calls, relax_kernels
from relay_patterns.qdq.builder import QdqBuilder
from tir_passes.support.errors import Refusal

type Value = Tensor | list[Value]
type Scope = dict[Any, Value]  # by Relax variable

_RESHAPE_OPS = frozenset({"relax.reshape", "relax.flatten", "relax.squeeze", "relax.expand_dims"})


def _flatten_value(value: Value) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    else:
        for item in value:
            yield from _flatten_value(item)


def _match_layout_op(call: relax.Call, name: str) -> Operator | None:
    """Return the `qnn` form of a Relax data movement operator, so that it can join an NPU region."""
    if call.op.name not in _RESHAPE_OPS | {"relax.permute_dims", "relax.concat"}:
        return None
    shape = to_tensor(call, Label(name)).shape
    axes = range(len(shape))
    if call.op.name == "relax.permute_dims":
        return Transpose(tuple(axes[::-1] if call.attrs.axes is None else (axes[int(a)] for a in call.attrs.axes)))
    if call.op.name == "relax.concat":
        return None if call.attrs.axis is None else Concatenate(axes[int(call.attrs.axis)])
    return Reshape(shape)


def from_relax(mod: tvm.IRModule, entry: str = "main") -> Graph:
    """Convert a Relax function with static shapes and no control flow to a graph, inlining its calls."""
    return read_function(mod, entry)[0]


def read_function(mod: tvm.IRModule, entry: str = "main") -> tuple[Graph, set[Node]]:
    """Return the graph of `entry`, and those of its nodes that were in `Codegen` functions for the NPU."""
    functions = {
        var.name_hint: candidate for var, candidate in mod.functions_items() if isinstance(candidate, relax.Function)
    }
    if entry not in functions and len(functions) != 1:
        raise Refusal(f"The module has no Relax function {entry!r}. Give that name to the function to compile.")
    function = _bind_weights(functions[entry] if entry in functions else next(iter(functions.values())))
    labels = decode_labels(function, "parameters")
    if len(labels) != len(function.params):  # The function has no labels, or a pass has bound some parameters.
        labels_by_name = {label.name: label for label in labels}
        labels = [labels_by_name.get(var.name, Label(str(var.name))) for var in function.params]
    parameters = [to_tensor(var, label) for var, label in zip(function.params, labels, strict=True)]
    reader = _RelaxReader(mod)
    if relax_calls.is_quantized(mod):
        reader.qdq, function = QdqBuilder(reader.nodes), relax_calls.remove_avg_pool_casts(function)
    results = list(_flatten_value(reader.inline_function(function, parameters)))
    for i, (result, label) in enumerate(zip(results, decode_labels(function, "results"), strict=False)):
        if result.data is not None:
            results[i] = Tensor(label.name, result.shape, result.dtype, label.quantization, result.data)
    initial_values = [value.value.numpy() for value in function.attrs.get("initial_state", ())]
    input_count, output_count = len(parameters) - len(initial_values), len(results) - len(initial_values)
    states = tuple(map(State, parameters[input_count:], results[output_count:], initial_values, strict=True))
    graph = Graph(tuple(parameters[:input_count]), tuple(results[:output_count]), tuple(reader.nodes), states)
    graph = reader.qdq.finalize_graph(graph) if reader.qdq else graph
    signature = read_signature_attribute(function, input_count, output_count)
    return replace(graph, signature=signature, tflite=read_source_file(mod)), reader.offloaded


def _bind_weights(function: relax.Function) -> relax.Function:
    """Bind the parameters after `num_input`, which TVM's frontends use for weights."""
    weights = list(function.params)[int(function.attrs.get("num_input", len(function.params))) :]
    if not weights:
        return function
    values = function.attrs.get("params", ())
    if len(values) != len(weights) or not all(isinstance(weight.ty, relax.TensorType) for weight in weights):
        raise Refusal(
            f"The function takes {len(weights)} weight parameter(s) after `num_input`, first {weights[0].name!r}, but "
            "the NPU needs constant weights. Bind them with relax.transform.BindParams, before any BundleModelParams."
        )
    return function.bind_params(dict(zip(weights, values, strict=True))).without_attr("params")


class _RelaxReader:
    def __init__(self, mod: tvm.IRModule, legalized_op_name: str | None = None) -> None:
        self.mod = mod
        self.legalized_op_name = legalized_op_name  # Set if `mod` is the legalization of one Relax operator.
        self.nodes: list[Node] = []
        self.offloaded: set[Node] = set()
        self.constants: dict[Any, Tensor] = {}  # One tensor per constant, shared between functions.
        self.local_functions: dict[Any, relax.Function] = {}  # Keyed by variable; includes `Composite` functions.
        self.qdq: QdqBuilder | None = None  # Set if the module has `relax.quantize` or `relax.dequantize`.

    def inline_function(self, function: relax.Function, args: Sequence[Value], name: str | None = None) -> Value:
        scope: Scope = dict(zip(function.params, args, strict=True))
        for block in function.body.blocks:
            for binding in block.bindings:
                if isinstance(binding.value, relax.Function):
                    self.local_functions[binding.var] = binding.value
                else:
                    scope[binding.var] = self.read_expr(binding.value, scope, name or str(binding.var.name))
        return self.read_expr(function.body.body, scope, name or "result")

    def read_expr(self, expr: relax.Expr, scope: Scope, name: str) -> Value:
        if expr in scope:
            return scope[expr]
        if isinstance(expr, tvm.ir.GenericConst):
            return self.read_constant(expr, Label(name))
        if isinstance(expr, relax.Tuple):
            return [self.read_expr(field, scope, name) for field in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            fields = self.read_expr(expr.tuple_value, scope, name)
            assert isinstance(fields, list)
            return fields[int(expr.index)]
        if isinstance(expr, relax.Call):
            callee = self.mod[expr.op] if isinstance(expr.op, tvm.ir.GlobalVar) else self.local_functions.get(expr.op)
            if isinstance(callee, relax.Function):
                codegen = callee.attrs.get("Codegen")
                if codegen not in (None, CODEGEN) and isinstance(expr.op, tvm.ir.GlobalVar):
                    return self.read_external_call(expr, expr.op, expr.args, scope, name)
                arguments, first_index = [self.read_expr(arg, scope, name) for arg in expr.args], len(self.nodes)
                result = self.inline_function(callee, arguments)
                self.offloaded.update(self.nodes[first_index:] if codegen == CODEGEN else ())
                return result
            if isinstance(expr.op, tvm.ir.Op):
                return self.read_call(expr, scope, name)
        raise Refusal(
            f"{name!r} is a Relax {type(expr).__name__} that is not an operator on tensors. "
            "Only dataflow can be compiled: move control flow and external calls out of the function."
        )

    def read_constant(self, expr: relax.Expr, label: Label) -> Tensor:
        if expr not in self.constants:
            self.constants[expr] = to_tensor(expr, label)
        return self.constants[expr]

    def read_call(self, call: relax.Call, scope: Scope, name: str) -> Value:
        if call.op.name in OPERATORS:
            constants = [arg for arg in call.args if isinstance(arg, tvm.ir.GenericConst)]
            for constant, label in zip(constants, decode_labels(call, "constants"), strict=False):
                self.read_constant(constant, label)
            op, args = decode_operator(call), call.args
        elif call.op.name == "relax.call_dps_packed" and isinstance(call.args[0], relax.ExternFunc):
            return self.read_external_call(call, call.args[0], [call.args[1]], scope, name)
        elif call.op.name == "relax.call_tir":
            function = self.mod[call.args[0]]
            kernel_inputs = list(_flatten_value(self.read_expr(call.args[1], scope, name))) if self.qdq else []
            if self.qdq and (
                kernel_result := relax_kernels.convert_prim_func(self.qdq.set_name(name), function, kernel_inputs)
            ):
                return kernel_result
            op = TirKernel(str(function.attrs.get("op_name", call.args[0].name_hint)), expose_temporaries(function))
            args = [call.args[1]]
        elif layout_op := _match_layout_op(call, name):
            op, args = layout_op, call.args[:1]
            if self.qdq:
                return self.qdq.set_name(name).apply_op(
                    layout_op, *_flatten_value(self.read_expr(args[0], scope, name))
                )
        elif self.qdq and (
            converted := relax_calls.convert_call(
                self.qdq.set_name(name), call, lambda arg: self.read_expr(arg, scope, name)
            )
        ):
            return converted if isinstance(converted, Tensor) else [*converted]
        else:
            return self.read_foreign_call(call, scope, name)
        inputs = tuple(_flatten_value([self.read_expr(arg, scope, name) for arg in args]))
        outputs = self.add_node(op, inputs, decode_labels(call, "results"), name)
        return list(outputs[: len(call.ty.fields)]) if isinstance(call.ty, tvm.ir.TupleType) else outputs[0]

    def read_external_call(
        self, call: relax.Call, callee: Any, args: Sequence[relax.Expr], scope: Scope, name: str
    ) -> Value:
        inputs = tuple(_flatten_value([self.read_expr(arg, scope, name) for arg in args]))
        is_tuple = isinstance(call.ty, tvm.ir.TupleType)
        results = [to_tensor(relax.Var(name, ty), Label(name)) for ty in (call.ty.fields if is_tuple else [call.ty])]
        symbol = str(callee.global_symbol if isinstance(callee, relax.ExternFunc) else callee.name_hint)
        argument_types, result_types = (tuple(TensorType(x.shape, x.dtype) for x in xs) for xs in (inputs, results))
        outputs = self.add_node(ExternalCall(symbol, result_types, callee, self.mod, argument_types), inputs, [], name)
        return list(outputs) if is_tuple else outputs[0]

    def add_node(self, op: Operator, inputs: tuple[Tensor, ...], labels: list[Label], name: str) -> list[Tensor]:
        types = op.infer_result_types(*inputs)
        labels = labels or [Label(f"{name}:{i}" if i else name) for i in range(len(types))]
        outputs = [
            Tensor(label.name, *tensor_type, label.quantization)
            for tensor_type, label in zip(types, labels, strict=True)
        ]
        node, constants = Node(op, inputs, tuple(outputs)), [x.data for x in inputs if x.data is not None]
        if self.qdq and len(constants) == len(inputs):  # Fold it, so that patterns match a constant.
            return [replace(x, data=data) for x, data in zip(outputs, run_node(node, constants), strict=True)]
        self.nodes.append(node)
        return outputs

    def read_foreign_call(self, call: relax.Call, scope: Scope, name: str) -> Value:
        """Legalize one standard Relax operator with `LegalizeOps`, and read the result."""
        if self.legalized_op_name:
            raise Refusal(
                f"{name!r} needs {self.legalized_op_name}, for which TVM has no kernel of fixed shape. "
                "Compute it outside the function, or with relax.call_tir."
            )
        free_vars = list(relax.analysis.free_vars(call))
        wrapper = relax.Function(free_vars, call, call.ty)
        passes = [
            relax.transform.Normalize(),
            relax.transform.DecomposeOpsForInference(),
            relax.transform.LegalizeOps(),
        ]
        legalized = tvm.transform.Sequential(passes)(tvm.IRModule({"main": wrapper}))
        for var, function in legalized.functions_items():
            if isinstance(function, tvm.tirx.PrimFunc):
                legalized[var] = function.with_attr("op_name", call.op.name)
        reader = _RelaxReader(legalized, legalized_op_name=call.op.name)
        reader.nodes, reader.qdq = self.nodes, self.qdq
        return reader.inline_function(legalized["main"], [scope[var] for var in free_vars], name)
