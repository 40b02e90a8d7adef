"""TFLite's sums of many terms, operators with computed indices, and the remaining float operators."""

import numpy as np
import pytest

from tests.models import TfliteBuilder, assert_exact, build_model
from tvm_npu.reference import MICRO


def test_sums_match_tflite_micro_on_npu():
    builder, shape = TfliteBuilder(), (3, 11, 5)
    terms = [builder.add_input(shape, scale=0.031, zero_point=-9) for _ in range(3)]
    outputs = [builder.add_op("ADD_N", terms, builder.add_tensor(shape, scale=scale)) for scale in (0.062, 0.07)]
    for axis, exclusive, reverse in ((1, False, False), (0, True, False), (-1, True, True)):
        result = builder.add_tensor(shape, scale=0.124 + 0.01 * axis, zero_point=4)
        outputs.append(
            builder.add_op(
                "CUMSUM", [terms[0], builder.add_constant(axis)], result, exclusive=exclusive, reverse=reverse
            )
        )
    assert_exact(builder.serialize_model(*outputs), engine=MICRO)


def test_long_cumulative_sum_does_not_overflow():
    builder = TfliteBuilder()
    x = builder.add_input((100,), scale=1)
    y = builder.add_op("CUMSUM", [x, builder.add_constant(0)], builder.add_tensor((100,), scale=100))
    [actual] = build_model(builder.serialize_model(y)).run(np.full(100, 100, np.int8))
    np.testing.assert_array_equal(actual, np.arange(1, 101))


def test_update_at_constant_start_runs_on_npu():
    builder = TfliteBuilder()
    x, update = builder.add_input((4, 6, 5)), builder.add_input((2, 3, 5))
    y = builder.add_op(
        "DYNAMIC_UPDATE_SLICE", [x, update, builder.add_constant([1, 9, -2])], builder.add_tensor_like(x)
    )
    assert_exact(builder.serialize_model(y), cpu=False)


def test_computed_indices():
    builder = TfliteBuilder()
    x, update, start = builder.add_input((4, 6, 30)), builder.add_input((2, 3, 30)), builder.add_input((3,), "int32")
    size, on, off = builder.add_constant([2, 3, 30]), builder.add_constant(2.5), builder.add_constant(-1.0)
    top = [builder.add_tensor((4, 6, 7)), builder.add_tensor((4, 6, 7), "int32")]
    table = builder.add_weights((5, 4), scale=0.25)
    outputs = [
        builder.add_op("DYNAMIC_UPDATE_SLICE", [x, update, start], builder.add_tensor_like(x)),
        builder.add_op("SLICE", [x, start, size], builder.add_tensor_like(update)),
        *builder.add_op("TOPK_V2", [x, builder.add_constant(7)], top),
        builder.add_op(
            "ONE_HOT", [start, builder.add_constant(4), on, off], builder.add_tensor((4, 3), "float32"), axis=0
        ),
        builder.add_op("EMBEDDING_LOOKUP", [start, table], builder.add_tensor((3, 4), "float32")),
    ]
    values = [builder.rng.integers(-4, 4, builder.get_shape(tensor), np.int8) for tensor in (x, update)]  # With ties.
    assert_exact(builder.serialize_model(*outputs), None, inputs=[*values, np.int32([1, 3, 0])])


@pytest.mark.parametrize("scale", [0.01, 0.0001])
def test_int16_division(scale):
    builder = TfliteBuilder()
    a, b = (builder.add_input((40, 50), "int16", operand_scale) for operand_scale in (0.0003, 0.0002))
    assert_exact(
        builder.serialize_model(builder.add_op("DIV", [a, b], builder.add_tensor((40, 50), "int16", scale))), None
    )


def test_boolean_reductions():
    builder = TfliteBuilder()
    x = builder.add_input((30, 2), "bool")
    outputs = [
        builder.add_op(code, [x, builder.add_constant([1])], builder.add_tensor((30,), "bool"))
        for code in ("REDUCE_ALL", "REDUCE_ANY")
    ]
    assert_exact(builder.serialize_model(*outputs), None)


def test_float_operators():
    builder, shape = TfliteBuilder(), (1, 4, 5, 3)

    def add_float_op(code, inputs, result_shape=shape, **options):
        return builder.add_op(code, inputs, builder.add_tensor(result_shape, "float32"), **options)

    def add_floats(*sizes):
        return builder.add_constant(builder.rng.uniform(-0.3, 0.3, sizes).astype(np.float32))

    quantized = builder.add_input((6, 3), scale=0.01)
    weights = builder.add_weights((3, 3))
    x, volume = builder.add_input(shape, "float32"), builder.add_input((2, 4, 5, 6, 2), "float32")
    rows = add_float_op(
        "DEQUANTIZE",
        [builder.add_op("FULLY_CONNECTED", [quantized, weights, None], builder.add_tensor((6, 3)))],
        (6, 3),
    )
    state = builder.add_tensor((6, 4 * 5), "float32", variable=True)
    window = {"strideH": 2, "strideW": 1, "padding": "SAME"}
    outputs = [
        add_float_op("ADD_N", [x, x, add_float_op("SIGN", [x])]),
        add_float_op("ATAN2", [x, add_floats(*shape)]),
        add_float_op("CUMSUM", [x, builder.add_constant(2)], reverse=True),
        add_float_op("REDUCE_PROD", [x, builder.add_constant([1])], (1, 5, 3)),
        add_float_op("L2_POOL_2D", [x], (1, 2, 5, 3), filterHeight=3, filterWidth=2, **window),
        add_float_op("BATCH_MATMUL", [x, x], (1, 4, 3, 3), adjX=True),
        add_float_op("RESIZE_BILINEAR", [x, builder.add_constant([7, 6])], (1, 7, 6, 3), halfPixelCenters=True),
        add_float_op(
            "TRANSPOSE_CONV",
            [builder.add_constant([1, 8, 5, 2]), add_floats(2, 3, 2, 3), x, add_floats(2)],
            (1, 8, 5, 2),
            **window,
        ),
        add_float_op(
            "CONV_3D",
            [volume, add_floats(2, 3, 2, 2, 3), add_floats(3)],
            (2, 4, 3, 6, 3),
            strideD=1,
            dilationWFactor=2,
            **window,
        ),
        add_float_op(
            "SVDF",
            [rows, add_floats(4, 3), add_floats(4, 5), add_floats(2), state],
            (6, 2),
            rank=2,
            fusedActivationFunction="RELU",
        ),
    ]
    assert_exact(builder.serialize_model(*outputs), None, runs=3)
