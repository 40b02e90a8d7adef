from functools import partial

import numpy as np
import pytest

from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.linear.convolution import Conv2d
from relay_patterns.ops.linear.weighted import quantize_channel_scales
from tests.models import TfliteBuilder, assert_exact
from tests.relay_patterns.ops import windows
from tests.relay_patterns.ops.windows import TYPES, add_conv, add_dense, add_matmul, add_transposed_conv
from tir_passes.support.errors import Refusal

add_depthwise = partial(add_conv, depthwise=True)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "add_layer",
    [
        windows.add_random_conv,
        windows.add_random_depthwise,
        windows.add_random_transposed_conv,
        windows.add_random_dense,
    ],
)
def test_random_layers(add_layer, dtype):
    windows.assert_random_exact(add_layer, dtype)


def test_random_matrix_products():
    windows.assert_random_exact(windows.add_random_matmul, "int8")


CASES = {
    "stride 4, folded into depth": lambda builder: add_conv(builder, (1, 30, 32, 3), 8, (7, 7), (4, 4)),
    "stride 5 along a signal": lambda builder: add_conv(builder, (1, 1, 200, 1), 8, (1, 10), (1, 5), padding="VALID"),
    "depthwise stride 4": lambda builder: add_depthwise(builder, (1, 24, 24, 8), 8, (5, 5), (4, 4)),
    "depthwise stride 7": lambda builder: add_depthwise(builder, (1, 20, 15, 8), 8, (7, 7), (7, 7)),
    "dilation 6": lambda builder: add_conv(builder, (1, 17, 17, 8), 8, (3, 3), dilation=(6, 6)),
    "dilation beyond the input": lambda builder: add_depthwise(builder, (1, 5, 5, 8), 8, (3, 3), dilation=(12, 12)),
    "the largest kernel of one layer": lambda builder: add_conv(builder, (1, 66, 65, 1), 2, (64, 64), padding="VALID"),
    "a padded kernel summed in parts": lambda builder: add_conv(builder, (1, 40, 6, 2), 2, (70, 5)),
    "a kernel summed in parts": lambda builder: add_conv(builder, (1, 67, 66, 1), 3, (65, 65), padding="VALID"),
    "a tall int16 kernel": lambda builder: add_depthwise(builder, (2, 70, 2, 3), 3, (80, 1), dtype="int16"),
    "padding beyond the registers": lambda builder: add_conv(builder, (1, 1, 90, 2), 4, (1, 81)),
    "groups": lambda builder: add_conv(builder, (1, 6, 6, 48), 24, (3, 3), groups=3),
    "depth multiplier": lambda builder: add_depthwise(builder, (1, 16, 16, 20), 60, (3, 3)),
    "batch of pointwise": lambda builder: add_conv(builder, (3, 4, 4, 8), 8, (1, 1)),
    "int16 without a bias": lambda builder: add_conv(builder, (1, 5, 5, 8), 8, (3, 3), dtype="int16", bias=None),
    "transposed to one channel": lambda builder: add_transposed_conv(builder, (1, 16, 16, 1), 16, (2, 2), (2, 2)),
    "transposed with gaps": lambda builder: add_transposed_conv(builder, (1, 12, 12, 8), 4, (2, 2), (4, 3)),
    "the greatest depth of one layer": lambda builder: add_dense(builder, (1, 65536), 2),
    "a depth summed in parts": lambda builder: add_dense(builder, (2, 65537), 2),
    "variable weights with a bias": lambda builder: add_dense(builder, (3, 20), 5, variable=True, per_channel=False),
    "int16 product": lambda builder: add_matmul(builder, (2, 3, 40), (2, 40, 5), "int16"),
    "the deepest int16 product": lambda builder: add_matmul(builder, (2, 16384), (16384, 3), "int16"),
}


@pytest.mark.parametrize("name", CASES)
def test_unsupported_parameters_are_decomposed(name):
    windows.assert_case_exact(CASES, name)


@pytest.mark.parametrize(
    ("seed", "add_layer"),
    [
        (3, lambda builder: add_dense(builder, (800, 4), 64, "int16", bias="int32", per_channel=False)),
        (7, lambda builder: add_conv(builder, (1, 100, 100, 16), 64, (1, 1), dtype="uint8")),
        (0, lambda builder: add_dense(builder, (800, 16), 64, "uint8")),
    ],
)
def test_multiplier_precision_and_rounding_match_reference(seed, add_layer):
    """This many outputs are needed to distinguish float32 from float64 scale products."""
    builder = TfliteBuilder(seed)
    assert_exact(builder.serialize_model(add_layer(builder)), accelerator=None)


@pytest.mark.parametrize(("depth", "on_npu"), [(66311, True), (66312, False)])
def test_accumulator_overflow_falls_back(depth, on_npu):
    builder = TfliteBuilder()
    x = builder.add_input((1, depth), zero_point=-128)
    weights = builder.add_constant(np.full((1, depth), 127, np.int8))
    y = builder.add_op("FULLY_CONNECTED", [x, weights, None], builder.add_tensor((1, 1), scale=50000.0))
    assert_exact(builder.serialize_model(y), on_npu=on_npu)


@pytest.mark.parametrize("scale", [0.4, 0.003, 1e-5, 1e-7])
def test_int16_matmul_is_exact_at_extremes(scale):
    builder = TfliteBuilder()
    a, b = builder.add_input((4, 8), "int16", scale=1.0), builder.add_input((8, 6), "int16", scale=1.0)
    y = builder.add_op("BATCH_MATMUL", [a, b], builder.add_tensor((4, 6), "int16", scale=1 / scale))
    left, right = (builder.rng.integers(-32768, 32768, builder.get_shape(x), np.int16) for x in (a, b))
    left[0], left[1], right[:, 0], right[:, 1] = -32768 if scale < 0.1 else -9, left[1] >> 12, -32768, right[:, 1] >> 6
    left[2:] >>= 4 if scale > 0.1 else 0  # TFLite wraps a scaled sum that exceeds 32 bits
    assert_exact(builder.serialize_model(y), inputs=[left, right])


@pytest.mark.parametrize(
    ("add_layer", "reason"),
    [
        (
            lambda builder: add_matmul(builder, (1, 16385), (16385, 2), "int16"),
            "a sum of 16385 products may need 46 bits",
        ),
        (lambda builder: add_matmul(builder, (1, 65537), (65537, 2)), "the depth is 65537"),
        (
            lambda builder: add_dense(builder, (2, 9), 2, "int16", variable=True, per_channel=False),
            "operands are int16 and int8",
        ),
        (lambda builder: add_dense(builder, (1, 65537), 1, "int16"), "a sum may need 38 bits"),
    ],
)
def test_matmul_and_dense_beyond_limits_fall_back(add_layer, reason):
    windows.assert_cpu_fallback(add_layer, reason)


def test_variable_convolution_weights_fall_back():
    def add_layer(builder):
        x, weights = builder.add_input((1, 4, 4, 2)), builder.add_input((3, 2, 2, 2), scale=0.005)
        return builder.add_op(
            "CONV_2D",
            [x, weights, builder.add_bias(x, weights)],
            builder.add_tensor((1, 4, 4, 3)),
            strideH=1,
            strideW=1,
        )

    windows.assert_cpu_fallback(add_layer, "is computed at run time")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, []),
        ({"weight": 255, "bias": 2**39 - 1, "factor": 2.0**30, "dtype": "int32"}, []),
        ({"weight": -256}, ["a weight has magnitude 256"]),
        ({"bias": 2**39}, [f"a bias is {2**39}"]),
        ({"dtype": "int64"}, ["the output is int64"]),
        ({"dtype": "int32", "output_zero": 1}, ["the int32 output has zero point 1 and clamp None"]),
    ],
)
def test_fallback_reasons_include_value(overrides, expected):
    arguments = {"weight": 1, "bias": 0, "factor": 0.5, "dtype": "int8", "output_zero": 0} | overrides
    weights, bias = (
        make_constant(np.full((1, 1, 1, 1), arguments["weight"], np.int16)),
        make_constant(np.array([arguments["bias"]])),
    )
    op = Conv2d(dtype=arguments["dtype"], output_zero=arguments["output_zero"])
    reasons = op.find_violations(
        Tensor("x", (1, 2, 2, 1), "int8"), weights, bias, *quantize_channel_scales(arguments["factor"])
    )
    assert [reason.violation for reason in reasons] == expected


@pytest.mark.parametrize(
    ("kernel", "shift", "message"),
    [((4, 1, 1, 3), 0, "do not fit"), ((4, 3, 3, 4), 0, "does not fit"), ((4, 1, 1, 4), 64, "by 64 bits")],
)
def test_invalid_arguments_are_refused(kernel, shift, message):
    output_stage = [make_constant(np.array([value], np.int32)) for value in (0, 1, shift)]
    with pytest.raises(Refusal, match=message):
        Conv2d(dtype="int8").infer(
            Tensor("x", (1, 2, 2, 4), "int8"), make_constant(np.zeros(kernel, np.int8)), *output_stage
        )
