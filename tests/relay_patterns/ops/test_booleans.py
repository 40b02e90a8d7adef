"""Reductions of bool tensors in TFLite and Relay models."""

import numpy as np
import pytest

from tests.frontends.relay.modules import RelayModuleBuilder
from tests.models import TfliteBuilder, assert_exact, assert_outputs_equal, build_model
from tvm_npu.frontends.relay.reader import import_relay
from tvm_npu.runtime.executor import GraphRunner


@pytest.mark.parametrize(
    ("code", "reduce"), [("REDUCE_MAX", np.any), ("REDUCE_MIN", np.all), ("ARG_MAX", np.argmax), ("ARG_MIN", np.argmin)]
)
def test_bool_reduction_matches_numpy(code, reduce):
    model = TfliteBuilder()
    mask = model.add_op("LESS", [model.add_input((4, 3)), model.add_input((4, 3))], model.add_tensor((4, 3), "bool"))
    dtype, options = ("int32", {"outputType": "INT32"}) if code.startswith("ARG") else ("bool", {})
    result = model.add_op(code, [mask, model.add_constant([1])], model.add_tensor((4,), dtype), **options)
    threshold = np.int8([[0, 0, 0], [0, 1, 1], [1, 1, 0], [1, 1, 1]])
    actual = build_model(model.serialize_model(result)).run(np.zeros_like(threshold), threshold)
    assert_outputs_equal(actual, [reduce(threshold > 0, axis=1).astype(dtype)])


@pytest.mark.parametrize("code", ["max", "min", "argmax", "argmin"])
def test_relay_bool_reduction_matches_numpy(code):
    module, mask = RelayModuleBuilder(), np.array([[0, 0, 0], [0, 1, 1], [1, 1, 0], [1, 1, 1]], bool)
    options = {"axis": [1], "keepdims": 0, "exclude": 0, "select_last_index": 0}
    graph = import_relay(module.serialize_model(module.add_call(code, module.add_input(mask.shape, "bool"), **options)))
    [actual] = GraphRunner(graph).run(mask)
    np.testing.assert_array_equal(actual, getattr(np, code)(mask, axis=1))


@pytest.mark.parametrize("accelerator", ["ethos-u55-128", "ethos-u85-256"])
def test_int16_comparisons_use_scales(accelerator):
    model, scales = TfliteBuilder(), (1.2345e-4, 0.377e-4)
    a, b = (model.add_input((4000,), "int16", scale) for scale in scales)
    c = model.add_input((4000,), "int16", scales[0])
    pairs = [("GREATER", a, b), ("EQUAL", a, b), ("LESS_EQUAL", b, a), ("GREATER", a, c)]
    outputs = [model.add_op(code, operands, model.add_tensor((4000,), "bool")) for code, *operands in pairs]
    values = np.arange(-2000, 2000)
    inputs = [x.astype(np.int16) for x in (values, np.rint(values * scales[0] / scales[1]), values[::-1])]
    assert_exact(model.serialize_model(*outputs), accelerator, on_npu="u85" in accelerator, inputs=inputs)


def test_basic_classifier_matches_reference():
    model = TfliteBuilder()
    operands = [model.add_input((6,), "int32"), model.add_constant([5, 0, 3]), model.add_constant([-9000, 0, 9000])]
    outputs = [model.add_tensor((3,), dtype) for dtype in ("bool", "int32")]
    assert_exact(model.serialize_model(*model.add_custom_op("BasicClassifier", operands, outputs)), on_npu=None, runs=4)
