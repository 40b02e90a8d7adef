"""WHILE, IF, composites and shape arithmetic in TFLite models."""

import numpy as np
import pytest

from relay_patterns.ops.layout import Concatenate
from tests.models import TfliteBuilder, assert_exact
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.reference import LITERT


def add_like(builder, code, *inputs, **options):
    return builder.add_op(code, inputs, builder.add_tensor_like(inputs[0]), **options)


def add_less(builder, a, b):
    return builder.add_op("LESS", [a, b], builder.add_tensor((), "bool"))


def add_while(builder, add_condition, add_body, *values):
    condition, body = (builder.add_subgraph(function, *values) for function in (add_condition, add_body))
    results = [builder.add_tensor_like(x) for x in values]
    return builder.add_op("WHILE", values, results, condSubgraphIndex=condition, bodySubgraphIndex=body)


def build_recurrent_model(step_count=3, limit=None):
    """Build a loop that reads one row and writes one row in each iteration, as converters write an RNN."""
    builder = TfliteBuilder()
    x, counter = builder.add_input((step_count, 8)), builder.add_constant(0)

    def add_step(index, sequence, hidden, rows):
        row = builder.add_op("GATHER", [rows, index], builder.add_tensor((8,)))
        hidden = add_like(builder, "ADD", hidden, row)
        start = builder.add_op(
            "PACK", [index, builder.add_constant(0)], builder.add_tensor((2,), "int32"), valuesCount=2
        )
        sequence = add_like(builder, "DYNAMIC_UPDATE_SLICE", sequence, hidden, start)
        return add_like(builder, "ADD", index, builder.add_constant(1)), sequence, hidden, rows

    initial = [builder.add_constant(np.full(shape, 3, np.int8)) for shape in ((step_count, 8), (1, 8))]
    counter = builder.add_input((), "int32") if limit == "input" else counter
    end = limit if isinstance(limit, int) else step_count
    results = add_while(
        builder, lambda index, *_: [add_less(builder, index, builder.add_constant(end))], add_step, counter, *initial, x
    )
    return builder.serialize_model(*results[1:3])


@pytest.mark.parametrize("engine", [None, LITERT])
def test_loop_is_unrolled_on_npu(engine):
    built = assert_exact(build_recurrent_model(), cpu=False, engine=engine)
    copied_parts = [
        x for node in built.compilation.partition.nodes if isinstance(node.op, Concatenate) for x in node.inputs
    ]
    assert not any(x.data is not None for x in copied_parts)  # The initial sequence is never copied.


def test_float_loop_values_leave_no_cpu_operator():
    """The converter keeps the operands and results of WHILE in float32, and moves reshapes out of the integer part."""
    builder = TfliteBuilder()

    def add_dequantize(x):
        return builder.add_op("DEQUANTIZE", [x], builder.add_tensor((4, 1, 8), "float32"))

    def add_step(index, state):
        x = builder.add_op("QUANTIZE", [state], builder.add_tensor((4, 1, 8), scale=0.04))
        return add_like(builder, "ADD", index, builder.add_constant(1)), add_dequantize(add_like(builder, "MUL", x, x))

    values = builder.add_constant(0), add_dequantize(builder.add_input((4, 1, 8)))
    _, state = add_while(builder, lambda i, _: [add_less(builder, i, builder.add_constant(2))], add_step, *values)
    rows = builder.add_op("RESHAPE", [state, builder.add_constant([1, 4, 8])], builder.add_tensor((1, 4, 8), "float32"))
    assert_exact(builder.serialize_model(builder.add_op("QUANTIZE", [rows], builder.add_tensor((1, 4, 8), scale=0.07))))


def test_slice_in_loop_may_be_empty():
    builder = TfliteBuilder()

    def add_step(index, x, prefix):
        head = builder.add_op("SLICE", [x, builder.add_constant([0]), index], builder.add_tensor((1,)))
        builder.graph.tensors[head].shapeSignature = [-1]
        joined = builder.add_op("CONCATENATION", [head, prefix], builder.add_tensor((1,)))
        builder.graph.tensors[joined].shapeSignature = [-1]
        prefix = builder.add_op(
            "SLICE", [joined, builder.add_constant([0]), builder.add_constant([3])], builder.add_tensor((3,))
        )
        return add_like(builder, "ADD", index, builder.add_constant([1])), x, prefix

    def add_condition(index, *_):
        return [builder.add_op("LESS", [index, builder.add_constant([2])], builder.add_tensor((1,), "bool"))]

    results = add_while(
        builder, add_condition, add_step, builder.add_constant([0]), builder.add_input((4,)), builder.add_input((3,))
    )
    assert_exact(builder.serialize_model(results[2]), cpu=False)


def test_loop_without_iterations_returns_its_arguments():
    assert_exact(build_recurrent_model(limit=0), accelerator=None)


def test_data_dependent_loop_is_refused():
    with pytest.raises(Refusal, match=r"WHILE.*fixed number of iterations"):
        import_tflite(build_recurrent_model(limit="input"))


def test_infinite_loop_is_refused():
    builder = TfliteBuilder()
    results = add_while(builder, lambda _: [builder.add_constant(True)], lambda x: [x], builder.add_input((4,)))
    with pytest.raises(Refusal, match="iterations in a loop"):
        import_tflite(builder.serialize_model(*results))


def test_recursive_composite_is_refused():
    builder = TfliteBuilder()

    def add_call(x):
        return [add_like(builder, "STABLEHLO_COMPOSITE", x, decompositionSubgraphIndex=1)]

    x = builder.add_input((4,))
    builder.add_subgraph(add_call, x)
    with pytest.raises(Refusal, match="Remove the recursion"):
        import_tflite(builder.serialize_model(*add_call(x)))


@pytest.mark.parametrize("is_constant", [False, True])
def test_branch_selects_results_and_variables(is_constant):
    builder = TfliteBuilder()
    builder.initialize_resources(total=np.arange(6, dtype=np.int8))
    x = builder.add_input((6,))
    condition = builder.add_constant([True]) if is_constant else builder.add_input((1,), "bool")

    def add_accumulation(x):
        handle = builder.add_resource_handle("total")
        total = add_like(builder, "ADD", x, builder.add_op("READ_VARIABLE", [handle], builder.add_tensor_like(x)))
        builder.add_op("ASSIGN_VARIABLE", [handle, total], [])
        return [total]

    def add_composite(x):
        decomposition = builder.add_subgraph(lambda y: [add_like(builder, "MUL", y, y)], x)
        return [add_like(builder, "STABLEHLO_COMPOSITE", x, name="square", decompositionSubgraphIndex=decomposition)]

    first, second = (builder.add_subgraph(function, x) for function in (add_accumulation, add_composite))
    y = builder.add_op(
        "IF", [condition, x], builder.add_tensor_like(x), thenSubgraphIndex=first, elseSubgraphIndex=second
    )
    assert_exact(builder.serialize_model(y), on_npu=None, cpu=False, runs=8)


def test_shape_arithmetic_is_folded():
    builder = TfliteBuilder()
    x = builder.add_input((2, 5, 6))
    shape = builder.add_op("SHAPE", [x], builder.add_tensor((3,), "int32"), outType="INT32")

    def add_reduction(code, values):
        return builder.add_op(code, [values, builder.add_constant([0])], builder.add_tensor((), "int32"))

    columns = add_reduction("MEAN", builder.add_constant([1, 10]))
    rows = add_like(builder, "FLOOR_DIV", add_reduction("REDUCE_PROD", shape), columns)
    new_shape = builder.add_op("PACK", [rows, columns], builder.add_tensor((2,), "int32"), valuesCount=2)
    y = builder.add_op("RESHAPE", [x, new_shape], builder.add_tensor((1, 1)))
    result = add_like(builder, "MUL", y, y)
    for index in (y, result):
        builder.graph.tensors[index].shapeSignature = [-1, -1]
    assert assert_exact(builder.serialize_model(result), cpu=False).graph.outputs[0].shape == (12, 5)
