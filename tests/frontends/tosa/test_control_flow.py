"""TOSA's loops, conditionals, variables and shape arithmetic, against its reference model."""

import numpy as np
import pytest

from tests.frontends.tosa.models import TosaModelBuilder, assert_exact
from tests.models import assert_outputs_equal
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tosa.reader import import_tosa
from tvm_npu.reference.tosa import run_reference
from tvm_npu.runtime.executor import GraphRunner, generate_random_inputs


def add_call(m, code, inputs, results_like, *block_names):
    outputs = [m.add_tensor_like(x) for x in results_like]
    m.add_operator(code, inputs, outputs, *block_names)
    return outputs


def add_greater(m, a, b):
    return m.add_op("GREATER", [a, b], dtype="bool")


def build_recurrent_model(is_count_constant=True):
    """Return a loop that gathers a time step, updates a state with it, and scatters that state into the result."""
    m, step_count = TosaModelBuilder(), 3
    x = m.add_input((1, step_count, 8))
    count = m.add_constant([[step_count]]) if is_count_constant else m.add_input((1, 1), "int32")
    initial = [m.add_constant([[0]]), count, x, m.add_random_constant((1, 1, 8)), m.add_random_constant((1, 3, 8))]

    def add_body(index, count, x, state, results):
        joined = m.add_op("CONCAT", [m.add_op("GATHER", [x, index], shape=(1, 1, 8)), state], 2, shape=(1, 1, 16))
        zero = m.add_constant([0], "int8")
        sums = m.add_op(
            "MATMUL", [joined, m.add_random_constant((1, 16, 8)), zero, zero], shape=(1, 1, 8), dtype="int32"
        )
        state = m.add_op("TABLE", [m.add_rescale(sums, 0.003), m.add_random_constant(256)], shape=(1, 1, 8))
        results = m.add_op("SCATTER", [results, index, state], shape=(1, 3, 8))
        unchanged = [m.add_op("IDENTITY", [value]) for value in (count, x)]
        return m.add_op("ADD", [index, m.add_constant([[1]])]), *unchanged, state, results

    condition = m.add_block("condition", lambda index, count, *_: [add_greater(m, count, index)], *initial)
    outputs = add_call(m, "WHILE_LOOP", initial, initial, condition, m.add_block("body", add_body, *initial))
    return m.serialize_model(*outputs[3:])


def test_recurrent_loop_runs_on_npu():
    assert_exact(build_recurrent_model())


def test_loop_with_run_time_count_is_refused():
    with pytest.raises(Refusal, match=r"WHILE_LOOP.*run time.*fixed number of iterations"):
        import_tosa(build_recurrent_model(is_count_constant=False))


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("value", [False, True])
def test_conditional_matches_reference(is_constant, value):
    m = TosaModelBuilder()
    x, flag = m.add_input((2, 5)), m.add_input((1,), "bool")
    branches = [
        m.add_block(name, lambda x, factor=factor: [m.add_rescale(x, factor), m.add_clamp(x, -9, 9)], x)
        for name, factor in (("then", 0.5), ("else", 1.5))
    ]
    outputs = add_call(m, "COND_IF", [m.add_constant([value], "bool") if is_constant else flag, x], [x, x], *branches)
    inputs = [np.arange(-50, 50, 10, np.int8).reshape(2, 5), np.array([value])]
    assert_exact(m.serialize_model(*outputs), inputs=inputs)


def build_stateful_model(read_code, write_code, initial):
    m = TosaModelBuilder()
    x = m.add_input((4,), "int32")
    variable = m.add_tensor_like(x, data=initial, variable=True, variable_name="total")
    previous = m.add_op(read_code, [variable])
    m.add_operator(write_code, [m.add_op("ADD", [previous, x])], [variable])
    return m.serialize_model(m.add_op("SUB", [previous, x]))


@pytest.mark.parametrize("initial", [None, np.int32([1, -2, 3, 400])], ids=["zeros", "stored"])
def test_variables_persist_between_inferences(initial):
    """The reference model runs only the spelling with IDENTITY."""
    identity_model = build_stateful_model("IDENTITY", "IDENTITY", initial)
    assert_exact(identity_model)
    graph = import_tosa(build_stateful_model("VARIABLE_READ", "VARIABLE_WRITE", initial))
    runner, runs = GraphRunner(graph), generate_random_inputs(graph.inputs, 3, seed=0)
    results = run_reference(identity_model, runs)
    for inputs, expected in zip(runs, results, strict=True):
        assert_outputs_equal(runner.run(*inputs), expected.outputs)
    start = 0 if initial is None else initial
    np.testing.assert_array_equal(results[2].outputs[0], start + runs[0][0] + runs[1][0] - runs[2][0])


@pytest.mark.parametrize("batch_size", [1, -1])
def test_shape_arithmetic_is_folded(batch_size):
    m = TosaModelBuilder()
    x = m.add_input((batch_size, 6, 20))
    batch, rows, columns = (m.add_shape_op("DIM", [x], axis) for axis in range(3))
    size = m.add_shape_op("MUL_SHAPE", [rows, columns])
    for code, operand in {"DIV_CEIL": 7, "SUB": 5, "MOD": 8, "MAX": 2, "ADD": 4, "DIV_FLOOR": 2, "MIN": 9}.items():
        size = m.add_shape_op(f"{code}_SHAPE", [size, m.add_shape(operand)])
    exponents = [m.add_shape_op(f"LOG2_{kind}_SHAPE", [rows]) for kind in ("FLOOR", "CEIL")]
    sizes = [batch, size, m.add_shape_op("EXP2_SHAPE", exponents[:1]), exponents[1], m.add_shape(4, 5, 2)]
    joined = m.add_shape_op("CONCAT_SHAPE", sizes, rank=7)  # [1, 4, 4, 3, 4, 5, 2]
    shape = m.add_shape_op("SLICE_SHAPE", [joined, m.add_constant([3]), m.add_constant([4])], rank=4)
    m.add_operator("ASSERT_EQUAL_SHAPE", [m.add_shape_op("DIM", [x], 1), m.add_shape(6)], [], False)
    assert_exact(m.serialize_model(m.add_rescale(m.add_op("RESHAPE", [x, shape], shape=(3, 4, 5, 2)), 0.5)))


def test_failed_shape_assertion_is_refused():
    m = TosaModelBuilder()
    x = m.add_input((6,))
    m.add_operator("ASSERT_EQUAL_SHAPE", [m.add_shape_op("DIM", [x], 0), m.add_shape(1)], [], False)
    with pytest.raises(Refusal, match=r"shapes \[6\] and \[1\] differ"):
        import_tosa(m.serialize_model(m.add_rescale(x, 0.5)))
