"""Which operators are offloaded, and how they are grouped."""

import pytest
from tvm import relax

import tvm_npu
from relay_patterns.dialect import from_relax, to_relax
from relay_patterns.ir.graph import Graph, GraphBuilder
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Concatenate, Gather, Reshape, Tile
from relay_patterns.partition.patterns import patterns
from relay_patterns.transform import partition_graph
from tests.models import assert_outputs_equal
from tests.relay_patterns.graphs import evaluate_graph, generate_random_graph
from tests.samples import SHAPES
from tvm_npu.runtime.executor import generate_random_inputs


def count_max_npu_entries(partitioned):
    """Return the maximum number of NPU entries on any path, a lower bound on the region count."""
    paths = {}  # Maps a tensor to the (NPU entry count, ends on NPU) of each path to it.
    for node in partitioned.nodes:
        before = {path for tensor in node.inputs for path in paths.get(tensor, [(0, False)])}
        on_npu = node not in partitioned.reasons
        after = before if node.op.is_view else {(count + (on_npu and not inside), on_npu) for count, inside in before}
        paths |= dict.fromkeys(node.outputs, after)
    return max((count for tensor_paths in paths.values() for count, _ in tensor_paths), default=0)


@pytest.mark.parametrize("seed", range(40))
def test_regions_are_acyclic_minimal_and_equivalent(seed):
    graph = generate_random_graph(seed, size=24, cpu_op_rate=0.3)
    partitioned = partition_graph(graph)
    assert len(partitioned.regions) == count_max_npu_entries(partitioned)
    offloaded = {node for region in partitioned.regions for node in region.nodes}
    assert all(
        (node in offloaded) != (node in partitioned.reasons) for node in partitioned.nodes if not node.op.is_view
    )
    mod = partitioned.module()
    relax.analysis.well_formed(mod)
    assert {var.name_hint for var in mod.get_global_vars()} == {
        "main",
        *(region.name for region in partitioned.regions),
    }
    runs = generate_random_inputs(graph.inputs, 2, seed)
    for actual, expected in zip(evaluate_graph(from_relax(mod), runs), evaluate_graph(graph, runs), strict=True):
        assert_outputs_equal(actual, expected)


def test_branches_linked_through_cpu_form_no_cycle():
    builder, x, indices = GraphBuilder(), Tensor("x", (4,), "int8"), Tensor("indices", (4,), "int32")

    def add_npu_op(*operands):
        return builder.apply_op(Concatenate(0), *operands, x, name="npu")

    def add_cpu_op(y):
        return builder.apply_op(Gather(0), y, indices, name="cpu")

    a, b = add_npu_op(x), add_npu_op(add_cpu_op(x))
    partitioned = partition_graph(
        Graph((x, indices), (add_npu_op(a, add_cpu_op(b)), add_npu_op(b, add_cpu_op(a))), tuple(builder.nodes))
    )
    assert [node.name for node in partitioned.nodes] == ["cpu", "npu", "npu", "cpu", "cpu", "npu", "npu"]
    relax.analysis.well_formed(partitioned.module())


def test_float_operators_have_fallback_reason_except_reshapes():
    builder, x = GraphBuilder(), Tensor("x", (4,), "float32")
    y = builder.apply_op(Reshape((2, 4)), builder.apply_op(Tile((2,)), x, name="tiled"), name="y")
    partitioned = partition_graph(Graph((x,), (y,), tuple(builder.nodes)))
    assert not partitioned.regions
    assert {node.name: [*map(str, reasons)] for node, reasons in partitioned.reasons.items()} == {
        "tiled": ["type float32; on the NPU, tensors are integers"]
    }


def test_dataflow_patterns_match_partition():
    partitioned = partition_graph(generate_random_graph(seed=5, size=24, cpu_op_rate=0.3))
    fused = relax.transform.FuseOpsByPattern(patterns())(to_relax(partitioned.graph))
    calls = [binding.value for binding in fused["main"].body.blocks[0].bindings]
    unfused = [call.op.name for call in calls if isinstance(call, relax.Call) and hasattr(call.op, "name")]
    assert partitioned.reasons and partitioned.regions
    assert unfused == [node.op.name for node in partitioned.reasons]


@pytest.mark.parametrize("seed", range(10))
def test_offloaded_operators_are_composite_functions(seed):
    partitioned = partition_graph(generate_random_graph(seed, size=24, cpu_op_rate=0.3))
    mod = partitioned.module()
    for region in partitioned.regions:
        function = mod[region.name]
        values = [binding.value for binding in function.body.blocks[0].bindings]
        matched = [value.attrs["Composite"] for value in values if isinstance(value, relax.Function)]
        assert function.attrs["Codegen"] == "ethos-u"
        assert matched == [f"ethos-u.{node.op.name}" for node in region.nodes]


def test_tvm_partitioned_module_builds_identical_stream():
    mod = tvm_npu.load(SHAPES)
    fused = relax.transform.FuseOpsByPattern(patterns())(mod)
    [expected], [actual] = (
        tvm_npu.build(x).program.steps for x in (mod, relax.transform.MergeCompositeFunctions()(fused))
    )
    assert actual.payload == expected.payload
