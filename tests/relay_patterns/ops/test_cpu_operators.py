"""Compares CPU-only operators with the reference."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

from relay_patterns.ir.cpu_kernels import get_cpu_kernel
from tests.models import TfliteBuilder, assert_exact, assert_outputs_equal
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.reference import LITERT, run_reference
from tvm_npu.runtime.executor import GraphRunner, generate_random_inputs


def add_float_input(builder, shape, zero_point=3):
    """Add a dequantized input, because a model without quantized tensors is refused."""
    x = builder.add_input(shape, scale=0.031, zero_point=zero_point)
    return builder.add_op("DEQUANTIZE", [x], builder.add_tensor(shape, "float32"))


def assert_cpu_exact(builder, *outputs, **options):
    assert_exact(builder.serialize_model(*outputs), accelerator=None, **options)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_quantize_rounds_ties_away_and_saturates(dtype):
    halves = np.arange(-600, 600, dtype=np.float32) / 8
    values = np.concatenate([halves, np.nextafter(halves, 0), np.float32([1e6, -1e6])])
    builder = TfliteBuilder()
    x = builder.add_input(values.shape, "float32")
    y = builder.add_op("QUANTIZE", [x], builder.add_tensor(values.shape, dtype, 0.25, 0 if dtype == "int16" else 7))
    assert_cpu_exact(builder, y, builder.add_op("DEQUANTIZE", [y], builder.add_tensor_like(x)), inputs=[values])


def test_unary_float_operators():
    builder = TfliteBuilder()
    x, positive = add_float_input(builder, (2, 200)), add_float_input(builder, (2, 200), zero_point=-128)
    codes = "ABS NEG SQUARE EXP SIN COS FLOOR CEIL ROUND TANH LOGISTIC ELU HARD_SWISH GELU RELU RELU6 RELU_N1_TO_1"
    outputs = [
        builder.add_op(code, [x], builder.add_tensor_like(x))
        for code in [*codes.split(), "LOG_SOFTMAX", "L2_NORMALIZATION"]
    ]
    outputs += [builder.add_op(code, [positive], builder.add_tensor_like(x)) for code in ("SQRT", "RSQRT", "LOG")]
    for code, options in {"LEAKY_RELU": {"alpha": 0.3}, "GELU": {"approximate": True}, "SOFTMAX": {"beta": 2}}.items():
        outputs.append(builder.add_op(code, [x], builder.add_tensor_like(x), **options))
    assert_cpu_exact(builder, *outputs)


def test_binary_float_operators_broadcast():
    builder = TfliteBuilder()
    a, b = (
        add_float_input(builder, (2, 1, 5), zero_point=-128),
        builder.add_constant(builder.rng.uniform(-2, 2, (3, 1)), "float32"),
    )
    codes = ("ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "POW", "SQUARED_DIFFERENCE")
    outputs = [builder.add_op(code, [a, b], builder.add_tensor_like(a, (2, 3, 5))) for code in codes]
    assert_cpu_exact(
        builder,
        *outputs,
        builder.add_op("SUB", [a, b], builder.add_tensor_like(a, (2, 3, 5)), fusedActivationFunction="RELU6"),
    )


def test_float_layers_after_quantized_layers():
    builder = TfliteBuilder()
    x, w = builder.add_input((1, 7, 6, 4)), builder.add_weights((4, 1, 1, 4), axis=0)
    x = builder.add_op("CONV_2D", [x, w, builder.add_bias(x, w)], builder.add_tensor_like(x), strideH=1, strideW=1)
    x = builder.add_op("DEQUANTIZE", [x], builder.add_tensor(builder.get_shape(x), "float32"))

    def add_float_constant(*shape):
        return builder.add_constant(builder.rng.uniform(-0.1, 0.1, shape), "float32")

    stride_options = {"strideH": 2, "strideW": 2, "padding": "SAME"}
    pool_options = {"filterHeight": 3, "filterWidth": 2, **stride_options}
    depthwise_output = builder.add_tensor_like(x, (1, 4, 3, 8))
    assert_cpu_exact(
        builder,
        builder.add_op(
            "CONV_2D",
            [x, add_float_constant(5, 3, 2, 4), add_float_constant(5)],
            builder.add_tensor_like(x, (1, 4, 3, 5)),
            **stride_options,
        ),
        builder.add_op(
            "DEPTHWISE_CONV_2D",
            [x, add_float_constant(1, 3, 3, 8), add_float_constant(8)],
            depthwise_output,
            depthMultiplier=2,
            **stride_options,
        ),
        builder.add_op(
            "FULLY_CONNECTED",
            [x, add_float_constant(3, 24), add_float_constant(3)],
            builder.add_tensor_like(x, (7, 3)),
            fusedActivationFunction="RELU",
        ),
        *(
            builder.add_op(code, [x], builder.add_tensor_like(x, (1, 4, 3, 4)), **pool_options)
            for code in ("MAX_POOL_2D", "AVERAGE_POOL_2D")
        ),
        *(
            builder.add_op(code, [x, builder.add_constant([1, -2])], builder.add_tensor_like(x, (1, 4)))
            for code in ("MEAN", "SUM", "REDUCE_MAX")
        ),
        *(
            builder.add_op(
                code, [x, builder.add_constant([2])], builder.add_tensor((1, 7, 4), "int32"), outputType="INT32"
            )
            for code in ("ARG_MAX", "ARG_MIN")
        ),
    )


def test_integer_division_and_casts():
    builder = TfliteBuilder()
    a, b = builder.add_input((40, 1), "int32"), builder.add_constant([7, -7, 1, -300])
    outputs = [
        builder.add_op(code, [a, b], builder.add_tensor_like(a, (40, 4))) for code in ("DIV", "FLOOR_DIV", "FLOOR_MOD")
    ]
    outputs += [
        builder.add_op("CAST", [a], builder.add_tensor((40, 1), dtype))
        for dtype in ("float32", "int8", "int64", "bool")
    ]
    assert_cpu_exact(
        builder, *outputs, builder.add_op("CAST", [add_float_input(builder, (40, 1))], builder.add_tensor_like(a))
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("scale", [0.004, 0.011, 0.9])
def test_quantized_division_on_all_pairs(dtype, scale):
    values = np.arange(256).astype(dtype)
    divisors = values[values != 17]
    builder = TfliteBuilder()
    a, b = builder.add_input((256, 1), dtype, 0.03, 100), builder.add_input((1, 255), dtype, 0.02, 17)
    model, inputs = (
        builder.serialize_model(builder.add_op("DIV", [a, b], builder.add_tensor((256, 255), dtype, scale, 90))),
        [values[:, None], divisors[None]],
    )
    real = 0.03 * (inputs[0] - 100.0) / (0.02 * (inputs[1] - 17.0)) / scale + 90
    assert abs(GraphRunner(import_tflite(model)).run(*inputs)[0] - real.clip(values.min(), values.max())).max() < 0.51
    if scale < 0.02:  # At larger scales, the reference shifts small quotients by over 31 bits, which is undefined.
        assert_exact(model, on_npu=None, inputs=inputs)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("depth", [3, 200])
def test_quantized_normalization(dtype, depth):
    builder = TfliteBuilder()
    magnitudes = np.arange(400)[:, None] // 4  # The first rows are all zero.
    rows = (builder.rng.integers(-magnitudes, magnitudes + 1, (400, depth)) + 20).astype(dtype)
    x = builder.add_input(rows.shape, dtype, zero_point=20)
    assert_cpu_exact(
        builder,
        builder.add_op(
            "L2_NORMALIZATION", [x], builder.add_tensor(rows.shape, dtype, 1 / 128, 128 * (dtype == "uint8"))
        ),
        inputs=[rows],
    )


def test_division_by_zero_does_not_trap():
    builder = TfliteBuilder()
    a = builder.add_input((2,), "int32")
    runner = GraphRunner(
        import_tflite(
            builder.serialize_model(
                builder.add_op("FLOOR_DIV", [a, builder.add_input((2,), "int32")], builder.add_tensor_like(a))
            )
        )
    )
    assert runner.run(np.int32([5, 5]), np.int32([0, -2]))[0].tolist() == [0, -3]


@pytest.mark.parametrize("dtype", ["int8", "int32", "float32"])
def test_comparisons_and_select(dtype):
    builder = TfliteBuilder()
    if dtype == "int8":
        a, b = builder.add_input((60, 9), scale=0.02, zero_point=-5), builder.add_input((9,), scale=0.01, zero_point=20)
    else:
        a, b = (
            builder.add_op("CAST", [builder.add_input(shape)], builder.add_tensor(shape, dtype))
            for shape in ((60, 9), (9,))
        )
    codes = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    flags = [builder.add_op(code, [a, b], builder.add_tensor((60, 9), "bool")) for code in codes]
    flags += [
        builder.add_op(code, flags[3:6:2], builder.add_tensor_like(flags[0])) for code in ("LOGICAL_AND", "LOGICAL_OR")
    ]
    flags.append(builder.add_op("LOGICAL_NOT", [flags[2]], builder.add_tensor_like(flags[0])))
    assert_cpu_exact(builder, *flags, builder.add_op("SELECT_V2", [flags[2], a, b], builder.add_tensor_like(a)))


def test_gather_nd():
    builder = TfliteBuilder()
    x, indices = builder.add_input((4, 5, 3)), builder.add_input((2, 3, 2), "int32")
    inputs = [builder.rng.integers(-128, 128, (4, 5, 3), np.int8), builder.rng.integers(0, 4, (2, 3, 2), np.int32)]
    assert_cpu_exact(
        builder, builder.add_op("GATHER_ND", [x, indices], builder.add_tensor_like(x, (2, 3, 3))), inputs=inputs
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nms_score_threshold": 0.995},
        {"max_classes_per_detection": 2},
        {"use_regular_nms": True, "detections_per_class": 3},
    ],
)
def test_detection_postprocessing(options):
    builder = TfliteBuilder()
    offsets, scores = builder.add_input((1, 80, 4), "uint8", 0.02, 128), builder.add_input((1, 80, 5), "uint8", 1 / 256)
    anchors = builder.add_constant(builder.rng.integers(60, 160, (80, 4)), "uint8", scale=1 / 256)
    options = {
        **{f"{key}_scale": scale for key, scale in zip("yxhw", (10.0, 9.0, 5.0, 4.0), strict=True)},
        **{"num_classes": 4, "max_detections": 9, "max_classes_per_detection": 1},
        **{"nms_score_threshold": 0.3, "nms_iou_threshold": 0.3, **options},
    }
    outputs = [builder.add_tensor((), "float32") for _ in range(4)]
    custom = flexbuffers.Dumps(options)
    model = builder.serialize_model(
        *builder.add_op("TFLite_Detection_PostProcess", [offsets, scores, anchors], outputs, custom=custom)
    )
    graph = import_tflite(model)
    runs = generate_random_inputs(graph.inputs, 4, seed=1)
    for inputs, expected in zip(runs, run_reference(model, runs, engine=LITERT), strict=True):
        *actual, count = GraphRunner(graph).run(*inputs)
        assert count == expected.outputs[3]
        # The reference leaves the remaining rows undefined.
        rows = int(count[0]) * options["max_classes_per_detection"]
        assert_outputs_equal([x[:, :rows] for x in actual], [x[:, :rows] for x in expected.outputs[:3]])
        assert not any(x[:, rows:].any() for x in actual)


def test_accumulator_needs_no_scratch():
    builder = TfliteBuilder()
    x, w = builder.add_input((1, 32, 32, 8)), builder.add_weights((8, 3, 3, 8), axis=0)
    [node] = import_tflite(
        builder.serialize_model(
            builder.add_op("CONV_2D", [x, w, builder.add_bias(x, w)], builder.add_tensor_like(x), strideH=1, strideW=1)
        )
    ).nodes
    assert get_cpu_kernel(node).scratch == []
