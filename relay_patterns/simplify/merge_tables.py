"""Merges all pointwise operators that depend on a single 8-bit tensor into one exact lookup table."""

from dataclasses import replace

from relay_patterns.ir.cpu_kernels import run_node
from relay_patterns.ir.fixed_point import enumerate_dtype_values, get_dtype_range
from relay_patterns.ir.graph import Graph, Node, make_constant
from relay_patterns.ir.tabulation import TabulatedFunction, compose_functions
from relay_patterns.ir.tensor import BYTE_TYPES, NARROW_TYPES, Tensor
from relay_patterns.ops.cpu.scalar import Quantize, ScalarOperator
from relay_patterns.ops.elementwise.pointwise import Pointwise
from relay_patterns.ops.elementwise.unary import Cast
from relay_patterns.ops.tables.table import TABLE_TYPES, FullTable, Table
from tir_passes.ir.views import Array


def merge_tables(graph: Graph) -> Graph:
    """Replace pointwise subgraphs with tables. The caller must eliminate the dead nodes."""
    all_functions = _tabulate_graph(graph, set())
    # A tensor that is materialized anyway is the better table input for the operators after it.
    # If it is float32, those operators stay on the CPU with the others that read it.
    materialized = {x for node in graph.nodes if node.outputs[0] not in all_functions for x in node.inputs} | {
        *graph.results
    }
    functions = _tabulate_graph(graph, materialized)

    def convert_to_table(node: Node) -> Node:
        function = functions.get(node.outputs[0])
        if function and isinstance(node.op, Quantize) and node.op.dtype == "int16":
            table = FullTable(get_dtype_range(function.source.dtype)[0])
            return Node(table, (function.source, make_constant(function.values, "table")), node.outputs)
        if function is None or function.values.dtype.name not in TABLE_TYPES:
            return node
        if isinstance(node.op, Table) and node.inputs[0] is function.source:
            return node
        return Node(Table(), (function.source, make_constant(function.values, "table")), node.outputs)

    return replace(graph, nodes=tuple(map(convert_to_table, graph.nodes)))


def _find_requantized_tensors(graph: Graph) -> set[Tensor]:
    """Return the tensors from which pointwise operators compute 8-bit, 16-bit or bool values, and those values.

    Other results of CPU operators cannot become a table, and tabulating one compiles a kernel.
    """
    tensors: set[Tensor] = set()
    for node in reversed(graph.nodes):
        if node.op.is_pointwise and (node.outputs[0].dtype in (*NARROW_TYPES, "bool") or node.outputs[0] in tensors):
            tensors.update(node.inputs, node.outputs)
    return tensors


def _tabulate_graph(graph: Graph, sources: set[Tensor]) -> dict[Tensor, TabulatedFunction]:
    functions: dict[Tensor, TabulatedFunction] = {}
    requantized = _find_requantized_tensors(graph)
    for node in graph.nodes:
        if isinstance(node.op, ScalarOperator) and node.outputs[0] not in requantized:
            continue
        input_functions = {
            x: functions[x]
            for x in node.inputs
            if x in functions and not (x in sources and x.dtype in (*BYTE_TYPES, "float32"))
        }
        if function := _tabulate_node(node, input_functions):
            functions[node.outputs[0]] = function
    return functions


def _tabulate_node(node: Node, functions: dict[Tensor, TabulatedFunction]) -> TabulatedFunction | None:
    if not isinstance(node.op, Pointwise | Table | Cast | ScalarOperator):
        return None
    operands = node.inputs[node.op.operand_slice]
    tables = [x.data for x in node.inputs[len(operands) :] if x.data is not None]

    def get_function(x: Tensor) -> TabulatedFunction | None:
        if x not in functions and x.dtype in BYTE_TYPES:
            return TabulatedFunction(x, enumerate_dtype_values(x.dtype))
        return functions.get(x)

    def run_kernel(*values: Array) -> Array:
        result = replace(node.outputs[0], shape=values[0].shape)
        return run_node(Node(node.op, tuple(map(make_constant, values)), (result,)), values)[0]

    is_float = any(x.dtype == "float32" for x in node.inputs)  # NumPy and C convert floats differently.
    evaluate = run_kernel if is_float or isinstance(node.op, ScalarOperator) else node.op.evaluate_numpy
    return compose_functions(operands, node.outputs[0], get_function, lambda values: evaluate(*values, *tables))
