"""Relay's indexing, normalization and attention operators, against NumPy."""

import math

import numpy as np
import pytest

import tvm_npu
from tests.frontends.relay.modules import RelayModuleBuilder, StringObject
from tests.frontends.relay.test_operators import compile_for_npu
from tests.models import assert_outputs_equal
from tvm_npu.frontends.relay.reader import import_relay
from tvm_npu.runtime.executor import GraphRunner

RNG = np.random.default_rng(0)
VALUES = RNG.integers(-128, 128, (2, 6, 16), np.int8)
SCALE, BIAS = RNG.uniform(0.5, 1.5, (2, 16)).astype(np.float32)
AFFINE = {"center": 1, "scale": 1, "epsilon": 1e-5}


def assert_cases_match(m, cases, *inputs):
    calls, expected = zip(*cases, strict=True)
    actual = GraphRunner(import_relay(m.serialize_model(list(calls)))).run(*inputs)
    assert_outputs_equal(actual, [np.asarray(x) for x in expected])


def normalize_values(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + np.float32(1e-5))


def test_indexing_matches_numpy():
    m, values = RelayModuleBuilder(), VALUES[0]
    x, indices = m.add_input(values.shape), m.add_input((2, 3), "int32", "indices")
    call, positions = m.add_call, np.int32([[4, 0, 2], [1, 5, 3]])
    order, updates = np.argsort(-values.astype(int), 1, stable=True).astype(np.int32), VALUES[1, :2, :3]
    scattered, overwritten = values.copy(), values.copy()
    scattered[positions, np.arange(3)], overwritten[*positions] = updates, updates[0]
    top = call("topk", x, k=m.add_object(3), axis=-1, is_ascend=0, ret_type="both", dtype="int32")
    axis_0, axis_1, update = m.add_object(0), m.add_object(1), StringObject("update")
    cases = [
        (call("gather", x, indices, axis=axis_1), np.take_along_axis(values[:2], positions, 1)),
        (call("gather_nd", x, indices), values[*positions]),
        (call("scatter_elements", x, indices, updates, axis=axis_0, reduction=update), scattered),
        (call("scatter_nd", x, indices, updates[0], mode=update), overwritten),
        (m.add_item(top, 0), np.take_along_axis(values, order[:, :3], 1)),
        (m.add_item(top, 1), order[:, :3]),
        (call("sort", x, axis=0, is_ascend=1), np.sort(values, 0)),
        (call("argsort", x, axis=1, is_ascend=0, dtype="int32"), order),
        (call("cumsum", x, axis=axis_1, dtype="int32", exclusive=axis_1), values.cumsum(1, np.int32) - values),
        (call("cumsum", x, axis=None, dtype="void"), values.cumsum(dtype=np.int8)),
        (call("one_hot", indices, 1, 0, depth=6, axis=-1, dtype="int32"), np.eye(6, dtype=np.int32)[positions]),
        (call("trilu", x, 1, upper=0), np.tril(values, 1)),
        (call("repeat", x, repeats=m.add_object(2), axis=axis_0), values.repeat(2, 0)),
        (call("slice_like", x, indices, axes=[-1]), values[:, :3]),
        (call("reshape_like", updates.ravel(), indices), updates),
        (call("broadcast_to_like", updates[0], indices), updates[[0, 0]]),
        (call("add", indices, call("arange", 7, 1, -2, dtype="int32")), positions + np.int32([7, 5, 3])),
        (call("add", call("ones_like", indices), call("ndarray_size", x, dtype="int32")), 0 * positions + 97),
    ]
    assert_cases_match(m, cases, values, positions)


def test_elementwise_operators_match_numpy():
    m, values = RelayModuleBuilder(), np.int8([[-128, -7, 0, 9], [127, 3, -1, 64]])
    reals = np.float32([-2.5, -1.5, -0.49999997, 0.5, 1.25, 2.5])
    x, y, call = m.add_input(values.shape), m.add_input(reals.shape, "float32", "y"), m.add_call
    is_positive = call("greater", x, np.int8(0))
    cases = [
        (call("abs", x), np.abs(values)),
        (call("negative", x), -values),
        (call("sign", x), np.sign(values)),
        (call("mod", x, np.int8(5)), np.fmod(values, 5)),
        (call("bitwise_not", x), ~values),
        (
            call("bitwise_xor", call("bitwise_and", x, np.int8(60)), call("bitwise_or", x, np.int8(5))),
            values & 60 ^ (values | 5),
        ),
        (call("any", is_positive, axis=[0]), (values > 0).any(0)),
        (call("all", is_positive, axis=[0]), (values > 0).all(0)),
        (call("logical_xor", is_positive, call("less", x, np.int8(5))), (values > 0) ^ (values < 5)),
        (call("cast_like", x, y), values.astype(np.float32)),
        (call("round", y), np.float32([-3, -2, 0, 1, 1, 3])),
        (call("trunc", y), np.trunc(reals)),
        (call("mod", y, -1.0), np.fmod(reals, -1)),
        (call("tan", y), np.tan(reals)),
    ]
    assert_cases_match(m, cases, values, reals)


def test_float_layers_match_numpy():
    m, values = RelayModuleBuilder(), (VALUES / 64).astype(np.float32)
    x, call, weights = m.add_input(values.shape, "float32"), m.add_call, values[0, :4]
    windows = np.lib.stride_tricks.sliding_window_view
    line = {"strides": [1], "dilation": [1], "padding": [0], "out_layout": StringObject("")}
    layouts = {"data_layout": StringObject("NWC"), "kernel_layout": StringObject("OWI")}
    volume_layouts = {"data_layout": StringObject("NDHWC"), "kernel_layout": StringObject("ODHWI")}
    volume = call("reshape", x, newshape=[1, 2, 6, 1, 16])
    cube = {"strides": [1] * 3, "dilation": [1] * 3, "padding": [0] * 3, "out_layout": StringObject("")}
    upsampling = {"strides": [2, 1], "padding": [0], "output_padding": [0, 0], "groups": 1, "out_layout": ""}
    mean = call("mean", x, axis=[1], keepdims=1)
    squares = windows(np.pad(values**2, [(0, 0), (0, 0), (1, 1)]), 3, 2).sum(-1)
    cases = [
        (call("nn.instance_norm", x, SCALE, BIAS, axis=2, **AFFINE), normalize_values(values, 1) * SCALE + BIAS),
        (
            call("nn.group_norm", x, SCALE, BIAS, axis=2, num_groups=4, **AFFINE),
            normalize_values(values.reshape(2, 6, 4, 4), (1, 3)).reshape(values.shape) * SCALE + BIAS,
        ),
        (
            m.add_item(call("nn.batch_norm", x, SCALE, BIAS, BIAS, SCALE, axis=-1, **AFFINE), 0),
            (values - BIAS) / np.sqrt(SCALE + np.float32(1e-5)) * SCALE + BIAS,
        ),
        (call("variance", x, mean, axis=[1], unbiased=1), values.var(1, ddof=1)),
        (call("nn.l2_normalize", x, axis=[2], eps=1e-12), values / np.linalg.norm(values, axis=2, keepdims=True)),
        (call("nn.lrn", x, axis=2, size=3, bias=2, alpha=0.6, beta=0.75), values / (2 + 0.2 * squares) ** 0.75),
        (call("nn.log_softmax", x, axis=1), values - np.log(np.exp(values).sum(1, keepdims=True))),
        (m.add_item(call("nn.dropout", x), 0), values),
        (call("einsum", [x, weights], equation=StringObject("abc,dc->adb")), np.einsum("abc,dc->adb", values, weights)),
        (call("nn.matmul", x, weights.T.copy()), values @ weights.T),
        (
            call("nn.conv1d", x, weights.reshape(2, 2, 16), **line, **layouts),
            np.einsum("nwck,okc->nwo", windows(values, 2, 1), weights.reshape(2, 2, 16)),
        ),
        (call("nn.max_pool1d", x, pool_size=[3], layout="NCW", **line), windows(values, 3, 2).max(-1)),
        (
            call("nn.conv3d", volume, weights.reshape(2, 2, 1, 1, 16), **cube, **volume_layouts),
            np.einsum("dhc,odc->ho", values, weights.reshape(2, 2, 16)).reshape(1, 1, 6, 1, 2),
        ),
        (
            call("nn.avg_pool3d", volume, pool_size=[2, 1, 1], layout="NDHWC", **cube),
            values.mean(0)[None, None, :, None],
        ),
        (
            call(
                "nn.conv2d_transpose",
                call("reshape", x, newshape=[1, 2, 6, 16]),
                weights.reshape(2, 2, 1, 16),
                **{"data_layout": "NHWC", "kernel_layout": "OHWI", **upsampling},
            ),
            np.einsum("hwc,okc->hkwo", values, weights.reshape(2, 2, 16)).reshape(1, 4, 6, 2),
        ),
    ]
    assert_cases_match(m, cases, values)


def add_decomposed_layer_norm(m, x):
    """Add LayerNormalization as TVM's ONNX importer writes it."""
    mean = m.add_call("mean", x, axis=[2], keepdims=1)
    deviation = m.add_call("sqrt", m.add_call("add", m.add_call("variance", x, mean, axis=[2], keepdims=1), 1e-5))
    normalized = m.add_call("multiply", m.add_call("subtract", x, mean), m.add_call("divide", 1.0, deviation))
    return m.add_call("add", m.add_call("multiply", normalized, SCALE), BIAS)


def add_rms_norm(m, x):
    mean_square = m.add_call("mean", m.add_call("power", x, 2.0), axis=[2], keepdims=1)
    return m.add_call("multiply", x, m.add_call("rsqrt", m.add_call("add", mean_square, 1e-5)))


def add_gelu(m, x):
    gate = m.add_call("add", 0.5, m.add_call("multiply", m.add_call("erf", m.add_call("multiply", x, 0.5**0.5)), 0.5))
    return m.add_call("multiply", x, gate)


ISLANDS = {
    "layer_norm": (
        lambda m, x: m.add_call("nn.layer_norm", x, SCALE, BIAS, axis=-1, **AFFINE),
        lambda x: normalize_values(x, 2) * SCALE + BIAS,
    ),
    "decomposed_layer_norm": (add_decomposed_layer_norm, lambda x: normalize_values(x, 2) * SCALE + BIAS),
    "rms_norm": (add_rms_norm, lambda x: x / np.sqrt((x * x).mean(2, keepdims=True) + 1e-5)),
    "gelu": (add_gelu, lambda x: x * (1 + np.vectorize(math.erf)(x * 0.5**0.5)) / 2),
    "batch_norm": (
        lambda m, x: m.add_item(m.add_call("nn.batch_norm", x, SCALE, BIAS, BIAS, SCALE, axis=-1, **AFFINE), 0),
        lambda x: (x - BIAS) / np.sqrt(SCALE + 1e-5) * SCALE + BIAS,
    ),
}


@pytest.mark.parametrize("name", ISLANDS)
def test_float_island_runs_on_npu_within_one_step(name):
    m, (add_layer, compute_expected) = RelayModuleBuilder(), ISLANDS[name]
    x = m.add_call("qnn.dequantize", m.add_input(VALUES.shape), 0.03, 5, axis=-1)
    result = m.add_call("qnn.quantize", add_layer(m, x), 0.04, -9, axis=-1, out_dtype="int8")
    [actual] = compile_for_npu(m.serialize_model(result)).run(VALUES)
    expected = np.rint(compute_expected((VALUES - 5.0) * 0.03) / 0.04 - 9).clip(-128, 127)
    assert np.abs(actual - expected).max() <= 1


def test_float_mean_output_leaves_one_cpu_operator():
    m = RelayModuleBuilder()
    mean = m.add_call("mean", m.add_call("qnn.dequantize", m.add_input(VALUES.shape), 0.03, 5, axis=-1), axis=[1])
    built = tvm_npu.build(import_relay(m.serialize_model(mean)))
    assert len(built.report["cpu_ops"]) == 1
    np.testing.assert_allclose(built.run(VALUES)[0], ((VALUES - 5.0) * 0.03).mean(1), atol=1e-5)


def test_int16_product_of_feature_maps_runs_on_npu():
    m, values = RelayModuleBuilder(), VALUES.astype(np.int16) * 255
    x = m.add_input(values.shape, "int16")
    sums = m.add_call("qnn.batch_matmul", x, x, 0, 0, 2**-10, 2**-10, out_dtype="int64")
    result = m.add_call("qnn.requantize", sums, 2**-20, 0, 0.25, 0, axis=-1, out_dtype="int16")
    exact = np.einsum("bik,bjk->bij", *[values.astype(np.int64)] * 2) / 2**18
    assert np.abs(compile_for_npu(m.serialize_model(result)).run(values)[0] - exact.clip(-32768, 32767)).max() <= 1
