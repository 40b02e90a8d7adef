"""Conversion between graphs and Relax modules."""

import numpy as np
import pytest
import tvm
from tvm import relax

from relay_patterns.dialect import from_relax, to_relax
from relay_patterns.ir.graph import Graph, GraphBuilder, State, make_constant
from relay_patterns.ir.tensor import Quantization, Tensor
from relay_patterns.ops.elementwise.int32 import Int32Table
from relay_patterns.ops.layout import Pad
from relay_patterns.ops.linear.convolution import Conv2d
from relay_patterns.ops.linear.weighted import quantize_channel_scales
from relay_patterns.ops.tables.table import FullTable
from relay_patterns.transform import partition_graph
from tests.models import assert_outputs_equal
from tests.relay_patterns.graphs import evaluate_graph, generate_random_graph
from tir_passes.hardware.accelerator import Rounding
from tir_passes.support.errors import Refusal
from tvm_npu.runtime.executor import GraphRunner, generate_random_inputs


def describe_graph(graph):
    def describe_tensor(x):
        return x.name, x.shape, x.dtype, x.quantization, x.data is not None and x.data.tolist()

    nodes = [(node.op, [*map(describe_tensor, node.inputs + node.outputs)]) for node in graph.nodes]
    return nodes, [*map(describe_tensor, graph.parameters + graph.results)], [s.initial.tolist() for s in graph.states]


def run_in_vm(mod, *inputs):
    results = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"](*map(tvm.runtime.tensor, inputs))
    return [results.numpy()] if isinstance(results, tvm.runtime.Tensor) else [result.numpy() for result in results]


def build_module(body, *types):
    builder = relax.BlockBuilder()
    parameters = [relax.Var(f"x{i}", relax.TensorType(*tensor_type)) for i, tensor_type in enumerate(types)]
    with builder.function("main", parameters):
        builder.emit_func_output(body(*parameters))
    return builder.get()


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda mod: mod,
        lambda mod: tvm.script.from_source(mod.script(show_meta=True)),
        lambda mod: tvm.ir.load_json(tvm.ir.save_json(mod)),
    ],
    ids=["module", "script", "json"],
)
def test_relax_round_trip_preserves_graph(round_trip):
    builder = GraphBuilder()
    x = Tensor('größe "1"\\\n%41', (1, 4, 4, 2), "int8", Quantization(0.1234567890123, -3))
    state, float_input = Tensor("memory", x.shape, "int8"), Tensor("same", (2,), "float32")
    weights = make_constant(np.arange(4, dtype=np.int8).reshape(2, 1, 1, 2), "w/0;1", Quantization(0.5, 0))
    output_stage = make_constant(np.array([2**33 + 1], np.int64)), *quantize_channel_scales([0.3, 0.4])
    conv = Conv2d(dtype="int8", input_zero=-3, rounding=Rounding.NATURAL, clamp=(-5, 90))
    y = builder.apply_op(conv, x, weights, *output_stage, name="same", quantization=Quantization(2.0, 1))
    z = builder.apply_op(Pad(((1, 0),), -np.inf), float_input, name="padded")
    outputs = y, state, z, y, make_constant(np.ones(3, np.uint8), "fixed")
    graph = Graph((x, float_input), outputs, tuple(builder.nodes), (State(state, y, np.full(x.shape, 7, np.int8)),))
    mod = round_trip(to_relax(graph))
    relax.analysis.well_formed(mod)
    assert describe_graph(from_relax(mod)) == describe_graph(graph)


def test_unmodified_tvm_runs_dialect_with_trailing_state():
    graph = generate_random_graph(seed=3)
    [inputs] = generate_random_inputs(graph.inputs, 1, seed=0)
    first, second = evaluate_graph(graph, [inputs, inputs])
    actual = run_in_vm(to_relax(graph), *inputs, *(state.initial for state in graph.states))
    assert_outputs_equal(actual[:3], first)
    assert_outputs_equal(run_in_vm(to_relax(graph), *inputs, *actual[3:])[:3], second)


def test_standard_relax_operators_preserve_semantics():
    def build_body(x):
        halves = relax.op.split(relax.op.nn.softmax(x), 2, axis=1)
        product = relax.op.matmul(halves[1], relax.const(np.arange(6).reshape(2, 3), "float32"))
        return relax.Tuple([relax.op.concat([relax.op.permute_dims(product), halves[0]], axis=-2), halves[0]])

    mod, x = build_module(build_body, ((2, 4), "float32")), np.linspace(-2, 3, 8, dtype=np.float32).reshape(2, 4)
    graph, expected = from_relax(mod), run_in_vm(mod, x)
    names = ["relax.nn.softmax", "relax.split", "relax.matmul", "qnn.transpose", "qnn.concatenate"]
    assert [node.op.name for node in graph.nodes] == names
    assert_outputs_equal(GraphRunner(graph).run(x), expected)
    partitioned = partition_graph(graph).module()
    assert [node.op.name for node in from_relax(partitioned).nodes] == names
    assert_outputs_equal(run_in_vm(partitioned, x), expected)


@pytest.mark.parametrize(
    ("body", "shape", "message"),
    [
        (relax.op.negative, (tvm.tirx.Var("n", "int64"), 2), "not a tensor of fixed shape"),
        (lambda x: relax.If(relax.const(True, "bool"), x, x), (2,), "Only dataflow"),
        (relax.op.unique, (2,), "relax.unique"),
    ],
)
def test_unsupported_relax_is_refused(body, shape, message):
    with pytest.raises(Refusal, match=message):
        from_relax(build_module(body, (shape, "int32")))


def test_operator_names_are_unique():
    builder, x = GraphBuilder(), Tensor("x", (4,), "int16")
    lut_entries = make_constant(np.arange(513, dtype=np.int16))
    outputs = tuple(builder.apply_op(op, x, lut_entries, name="y") for op in (FullTable(0), Int32Table()))
    actual = from_relax(to_relax(Graph((x,), outputs, tuple(builder.nodes))))
    assert [node.op for node in actual.nodes] == [FullTable(0), Int32Table()]
    with pytest.raises(ValueError, match="already the name"):
        type("Duplicate", (FullTable,), {}, name="full_table")
