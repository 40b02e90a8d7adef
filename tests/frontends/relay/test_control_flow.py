"""Relay's functions, `let`, `if`, loops and dynamic operators, against NumPy and the unrolled module."""

import numpy as np
import pytest

from tests.frontends.relay.modules import RelayModuleBuilder, StringObject
from tests.frontends.relay.test_operators import compile_for_npu
from tests.models import assert_outputs_equal
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.relay.reader import import_relay
from tvm_npu.runtime.executor import GraphRunner

VALUES = np.random.default_rng(0).integers(-128, 128, (3, 8), np.int8)


def add_recurrent_step(m, x, index, state, history):
    """Add a quantized tanh cell, and append its state to `history`, as TVM's importer does for a scan output."""
    row = m.add_call("take", x, index, axis=m.add_object(0), mode=StringObject("clip"))
    joined = m.add_call("concatenate", [m.add_call("expand_dims", row, axis=0, num_newaxis=1), state], axis=1)
    weights = np.random.default_rng(1).integers(-127, 128, (4, 12), np.int8)
    sums = m.add_call("qnn.dense", joined, weights, 0, 0, 2**-7, 0.004, out_dtype="int32")
    gate = m.add_call("qnn.requantize", sums, 2**-7 * 0.004, 0, 0.02, 0, axis=-1, out_dtype="int8")
    state = m.add_call("qnn.tanh", gate, 0.02, 0, 2**-7, 0)
    return m.add_call("add", index, 1), state, m.add_call("concatenate", [history, state], axis=0)


def test_recurrent_loop_equals_unrolled_module():
    looped, unrolled = RelayModuleBuilder(), RelayModuleBuilder()
    initial = 0, np.zeros((1, 4), np.int8), np.zeros((0, 4), np.int8)
    x = looped.add_input(VALUES.shape)
    results = looped.add_while_loop(
        lambda index, *_: looped.add_call("less", index, 3), lambda *v: add_recurrent_step(looped, x, *v), *initial
    )
    actual = compile_for_npu(looped.serialize_model(looped.add_item(results, 2))).run(VALUES)
    x, values = unrolled.add_input(VALUES.shape), initial
    for _ in range(3):
        values = add_recurrent_step(unrolled, x, *values)
    assert actual[0].shape == (3, 4) and len(np.unique(actual[0])) > 6
    assert_outputs_equal(actual, GraphRunner(import_relay(unrolled.serialize_model(values[2]))).run(VALUES))


def build_counting_loop(count):
    m = RelayModuleBuilder()
    x = m.add_input((), "int32")
    results = m.add_while_loop(
        lambda index, _: m.add_call("less", index, x if count is None else count),
        lambda index, total: (m.add_call("add", index, 1), m.add_call("add", total, index)),
        *(0, 0),
    )
    return m.serialize_model(m.add_call("add", x, m.add_item(results, 1)))


def test_long_loop_needs_no_recursion():
    assert GraphRunner(import_relay(build_counting_loop(1000))).run(np.int32(7))[0] == 7 + 999 * 500


@pytest.mark.parametrize(("count", "message"), [(None, "fixed number of iterations"), (1 << 30, "the limit is 1,000")])
def test_unbounded_loop_is_refused(count, message):
    with pytest.raises(Refusal, match=message):
        import_relay(build_counting_loop(count))


def test_conditional_calls_global_function():
    m = RelayModuleBuilder()
    x, flag = m.add_input(VALUES.shape), m.add_input((), "bool", "flag")
    parameter, clipped = m.add_variable(), m.add_variable()
    function = m.add_node("relay.Function", {"params": [parameter], "body": m.add_call("nn.relu", parameter)})
    call = m.add_function_call(m.add_node("GlobalVar", {"name_hint": StringObject("rectify")}), clipped)
    result = m.add_let(clipped, m.add_call("clip", x, a_min=-20, a_max=50), m.add_if(flag, [call, x], [clipped, x]))
    built = compile_for_npu(m.serialize_model(result, rectify=function))
    for value, low in ((True, 0), (False, -20)):
        assert_outputs_equal(built.run(VALUES, np.array(value)), [VALUES.clip(low, 50), VALUES])


def test_dynamic_operators_fold_their_shapes():
    m = RelayModuleBuilder()
    x = m.add_input(VALUES.shape)
    shape = m.add_call("shape_of", x, dtype="int32")
    size = m.add_call("prod", shape, axis=None, keepdims=1)
    halves = m.add_call("divide", shape, np.int32([1, 2]))
    bounds = np.int32([0, 1]), halves, np.int32([2, 1])
    cases = [
        (m.add_call("dyn.reshape", x, size), VALUES.ravel()),
        (m.add_call("dyn.strided_slice", x, *bounds, slice_mode=StringObject("end")), VALUES[::2, 1:4]),
        (m.add_call("dyn.tile", x, halves), np.tile(VALUES, (3, 4))),
        (m.add_call("dyn.expand_dims", x, np.int64([1]), num_newaxis=1), VALUES[:, None]),
        (m.add_call("maximum", x, m.add_call("dyn.full", np.int8(3), shape, dtype="int8")), np.maximum(VALUES, 3)),
        (
            m.add_call("dyn.nn.pad", x, np.int32([[1, 0], [0, 2]]), np.int8(5), pad_mode=StringObject("constant")),
            np.pad(VALUES, [(1, 0), (0, 2)], constant_values=5),
        ),
    ]
    calls, expected = zip(*cases, strict=True)
    assert_outputs_equal(compile_for_npu(m.serialize_model(list(calls))).run(VALUES), expected)
