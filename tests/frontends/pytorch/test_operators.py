"""Each ATen operator, between dequantize and quantize, is within 1 LSB of the NumPy reference.

tests/pytorch compares that reference with PyTorch.
"""

import numpy as np
import pytest

import tvm_npu
from tests.frontends.pytorch.models import CONVERSIONS, Pt2Builder, assert_close, build_conv_model, save_model
from tvm_npu.reference.pytorch import PyTorchComparison

IMAGE = (1, 4, 6, 5)


def make_unary_case(operator, input_shape=IMAGE, /, **arguments):
    return lambda m: m.add_call(operator, m.add_input(input_shape), **arguments)


def make_weighted_case(operator, input_shape, weight_shape, shape, **arguments):
    def add_layer(m):
        weights = m.add_weights(weight_shape, axis=int("transpose" in operator))
        bias = m.add_floats(shape[-1] if operator == "linear" else shape[1 - len(weight_shape)])
        return m.add_call(operator, m.add_input(input_shape), weight=weights, bias=bias, shape=shape, **arguments)

    return add_layer


def make_recurrent_case(operator, gate_count):
    def add_layer(m):
        shapes = [(gate_count * 2, 3), (gate_count * 2, 2), (gate_count * 2,), (gate_count * 2,)] * 2
        hx = [m.add_floats(2, 1, 2) for _ in range(2)] if operator == "lstm" else m.add_floats(2, 1, 2)
        options = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "train": False, "batch_first": True}
        params = [m.add_floats(*shape) for shape in shapes]
        return m.add_call(operator, m.add_input((1, 2, 3)), hx=hx, params=params, bidirectional=True, **options)

    return add_layer


NPU_CASES = {
    **{name: make_unary_case(name) for name in ("hardswish_", "hardsigmoid", "silu", "mish", "selu", "sign")},
    "gelu": make_unary_case("gelu", approximate="tanh"),
    "softplus": make_unary_case("softplus", beta=3, threshold=2),
    "clamp": make_unary_case("clamp", min=None, max=0.3),
    "rsub": make_unary_case("rsub", other=1, alpha=2),
    "add": lambda m: m.add_call("add_", m.add_input(IMAGE), other=m.add_input((4, 1, 1))),
    "conv_same": make_weighted_case("conv2d", IMAGE, (6, 2, 2, 4), (1, 6, 6, 5), padding="same", groups=2),
    "conv_unbatched": make_weighted_case("conv1d", (4, 9), (3, 4, 3), (3, 4), stride=[2], dilation=[2], padding=[1]),
    "conv_transpose": make_weighted_case(
        "conv_transpose2d", IMAGE, (4, 3, 3, 3), (1, 3, 12, 10), stride=[2], padding=[1], output_padding=[1]
    ),
    "linear": make_weighted_case("linear", (2, 3, 8), (5, 8), (2, 3, 5)),
    "einsum": lambda m: m.add_call("einsum", equation="bij,bkj->kbi", tensors=[m.add_input((2, n, 4)) for n in (3, 5)]),
    "max_pool": make_unary_case("max_pool2d", kernel_size=[3], stride=[2], ceil_mode=True, shape=(1, 4, 3, 2)),
    "dilated_pool": make_unary_case("max_pool2d", kernel_size=[2], padding=[1], dilation=[2], shape=(1, 4, 3, 3)),
    "avg_pool": make_unary_case("avg_pool2d", kernel_size=[3], stride=[2], padding=[1], shape=(1, 4, 3, 3)),
    "adaptive_pool": make_unary_case("adaptive_avg_pool2d", output_size=[2, 2], shape=(1, 4, 2, 2)),
    "nearest": make_unary_case("upsample_nearest2d", output_size=None, scale_factors=[1.5, 2.0], shape=(1, 4, 9, 10)),
    "bilinear": make_unary_case("upsample_bilinear2d", output_size=[12, 10], align_corners=False, shape=(1, 4, 12, 10)),
    "mean": make_unary_case("mean", dim=[-1, 2], keepdim=True),
    "cumsum": make_unary_case("cumsum", dim=1),
    "softmax": make_unary_case("softmax", dim=1),
    "reflect": make_unary_case("pad", pad=[2, 1, 0, 3], mode="reflect"),
    "crop": make_unary_case("constant_pad_nd", pad=[-1, 2], value=0.5),
    "chunk": make_unary_case("chunk", chunks=2, dim=-1, shape=(1, 4, 6, 3)),
    "select": make_unary_case("select_copy", dim=1, index=-2),
    "movedim": make_unary_case("movedim", source=[1, 2], destination=[-1, 0]),
    "roll": make_unary_case("roll", shifts=[2, -1], dims=[2, 1]),
    "unfold": make_unary_case("unfold", dimension=2, size=3, step=2),
    "pixel_shuffle": make_unary_case("pixel_shuffle", upscale_factor=2, shape=(1, 1, 12, 10)),
    "index": lambda m: m.add_call("index", m.add_input(IMAGE), indices=[None, m.add_constant(np.array([3, -4]))]),
    "scatter": lambda m: m.add_call("select_scatter", m.add_input((3, 4)), src=m.add_input((3,)), dim=1, index=2),
}
CPU_CASES = {
    "layer_norm": lambda m: m.add_call("layer_norm", m.add_input(IMAGE), normalized_shape=[5], bias=m.add_floats(5)),
    "group_norm": make_unary_case("group_norm", num_groups=2, shape=IMAGE),
    "attention": lambda m: m.add_call(
        "scaled_dot_product_attention", **{x: m.add_input((2, 3, 4)) for x in ("query", "key", "value")}, is_causal=True
    ),
    "gru": make_recurrent_case("gru", 3),
    "lstm": make_recurrent_case("lstm", 4),
}


def build_case(add_layer, dtype="int8"):
    m = Pt2Builder(dtype)
    results = add_layer(m)
    return m.serialize_model(*map(m.add_qdq_pair, results if isinstance(results, list) else [results]))


@pytest.mark.parametrize("name", NPU_CASES | CPU_CASES)
def test_operator_matches_reference(name, tmp_path):
    data = build_case((NPU_CASES | CPU_CASES)[name])
    partition, comparison = tvm_npu.partition(save_model(data, tmp_path)), PyTorchComparison(data)
    rng = np.random.default_rng(0)
    comparison.run_inference([rng.uniform(-1, 1, x.shape).astype(np.float32) for x in partition.graph.inputs])
    assert comparison.operator_errors
    assert not comparison.mismatches
    assert name in CPU_CASES or {node.op.name for node in partition.reasons} <= CONVERSIONS


@pytest.mark.parametrize(
    ("operator", "input_scale", "output_scale"),
    [("tanh", 2**-12, 2**-15), ("hardswish", 7e-4, 2**-12), ("reciprocal", 2**-12, 2**-12), ("mish", 3e-4, 3e-4)],
)
def test_int16_function_is_within_1_lsb_for_every_input(operator, input_scale, output_scale, tmp_path):
    m, inputs = Pt2Builder("int16"), np.arange(-32768, 32768, dtype=np.int16).reshape(64, 64, 16)
    x = m.add_call(
        "dequantize_per_tensor",
        m.add_raw_input(inputs),
        scale=input_scale,
        zero_point=0,
        quant_min=-32768,
        quant_max=32767,
    )
    y = m.add_qdq_pair(m.add_call(operator, x), scale=output_scale)
    built = tvm_npu.build(save_model(m.serialize_model(y), tmp_path), integer_io=True)
    assert not built.report["cpu_ops"]
    assert np.abs(built.run(inputs)[0] - np.rint(m.samples[y.name] / output_scale)).max() <= 1


@pytest.mark.parametrize("options", [{}, {"nhwc": True, "integer_io": True}])
def test_fused_relu_with_any_zero_point_verifies(options, tmp_path):
    built = assert_close(build_conv_model(), tmp_path, **options)
    assert built.graph.outputs[0].shape == ((1, 4, 3, 4) if options else (1, 4, 4, 3))
    assert bool(built.report["cpu_ops"]) != bool(options)


def test_reduced_quantization_range_saturates(tmp_path):
    m = Pt2Builder()
    y = m.add_qdq_pair(m.add_call("neg", m.add_input(IMAGE)), zero_point=0, quant_min=-8, quant_max=7)
    built = assert_close(m.serialize_model(y), tmp_path, integer_io=True)
    [output] = built.run(np.arange(-60, 60, dtype=np.int8).reshape(IMAGE))
    assert (output.min(), output.max()) == (-8, 7)


def test_mutated_buffer_becomes_quantized_state(tmp_path):
    m = Pt2Builder()
    history, parameters = m.add_constant(np.full((1, 2), 0.5, np.float32)), {"scale": 1 / 64, "zero_point": 3}
    parts = [m.add_qdq_pair(x, **parameters) for x in (history, m.add_raw_input(np.ones((1, 1), np.float32)))]
    window = m.add_qdq_pair(m.add_call("cat", tensors=parts, dim=1), **parameters)
    m.add_call("copy_", history, src=m.add_call("slice", window, dim=1, start=1), shape=(1, 2))
    built = assert_close(m.serialize_model(window), tmp_path, integer_io=True)
    assert [built.run(np.array([[x]], np.int8))[0].tolist() for x in (1, 2)] == [[[35, 35, 1]], [[35, 1, 2]]]


def test_later_reader_sees_in_place_result(tmp_path):
    m = Pt2Builder()
    x = m.add_input((1, 8))
    m.add_call("relu_", x)
    [output] = tvm_npu.build(save_model(m.serialize_model(x), tmp_path)).run(np.full((1, 8), -0.5, np.float32))
    assert not output.any()


def test_embedding_runs_on_u85(tmp_path):
    m = Pt2Builder()
    weights = m.add_qdq_pair(m.add_floats(9, 4))
    y = m.add_call("embedding", weight=weights, indices=m.add_raw_input(np.array([[8, 0, 3]])))
    assert_close(m.serialize_model(m.add_qdq_pair(y)), tmp_path, target="ethos-u85-256")
