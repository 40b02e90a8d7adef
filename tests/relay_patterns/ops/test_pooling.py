import numpy as np
import pytest

from relay_patterns.ir.fixed_point import apply_scale
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.reductions.reduction import Sum
from relay_patterns.ops.sampling.pooling import MaxPool, quantize_reciprocal
from tests.models import TfliteBuilder, assert_exact
from tests.relay_patterns.ops import windows
from tests.relay_patterns.ops.windows import TYPES, add_pool, add_reduction
from tir_passes.hardware.accelerator import Rounding


def add_max_pool(builder, *args, **options):
    return add_pool(builder, "MAX_POOL_2D", *args, **options)


def add_average_pool(builder, *args, **options):
    return add_pool(builder, "AVERAGE_POOL_2D", *args, **options)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("add_layer", [windows.add_random_pool, windows.add_random_reduction])
def test_random_layers(add_layer, dtype):
    windows.assert_random_exact(add_layer, dtype, count=4)


CASES = {
    "the largest padded average of the hardware": lambda builder: add_average_pool(builder, (1, 10, 10, 4), (8, 8)),
    "a larger padded average": lambda builder: add_average_pool(builder, (1, 12, 12, 4), (9, 9)),
    "an average padded above and below only": lambda builder: add_average_pool(builder, (1, 40, 1, 8), (4, 1)),
    "a global average": lambda builder: add_average_pool(builder, (1, 25, 5, 20), (25, 5), (25, 5), "VALID"),
    "an average taller than a pooling": lambda builder: add_average_pool(
        builder, (1, 257, 1, 3), (257, 1), padding="VALID"
    ),
    "a large int16 average": lambda builder: add_average_pool(
        builder, (1, 63, 63, 3), (63, 63), padding="VALID", dtype="int16"
    ),
    "a maximum in two passes": lambda builder: add_max_pool(builder, (1, 13, 13, 8), (13, 13), activation="RELU6"),
    "a maximum with stride 4": lambda builder: add_max_pool(builder, (1, 32, 32, 8), (4, 4), (4, 4)),
    "a global mean": lambda builder: add_reduction(builder, "MEAN", (1, 14, 14, 24), [1, 2], keep_dims=True),
    "a mean over rows": lambda builder: add_reduction(builder, "MEAN", (1, 9, 6, 8), [1]),
    "a mean over channels": lambda builder: add_reduction(builder, "MEAN", (1, 8, 8, 16), [3]),
    "a mean over axes apart": lambda builder: add_reduction(builder, "MEAN", (3, 4, 5, 6), [0, 2]),
    "a mean of everything": lambda builder: add_reduction(builder, "MEAN", (1, 256, 400), [1, 2]),
    "a mean of a prime count": lambda builder: add_reduction(builder, "MEAN", (1, 65537), [1]),
    "a mean larger than a pooling": lambda builder: add_reduction(builder, "MEAN", (1, 260, 260, 2), [1, 2]),
    "the longest int16 sum": lambda builder: add_reduction(builder, "SUM", (65536, 2), [0], dtype="int16"),
    "a uint8 minimum": lambda builder: add_reduction(builder, "REDUCE_MIN", (2, 3, 5), [1], dtype="uint8"),
}


@pytest.mark.parametrize("name", CASES)
def test_large_and_edge_case_windows(name):
    windows.assert_case_exact(CASES, name)


@pytest.mark.parametrize(
    "add_layer",
    [
        lambda builder: add_max_pool(builder, (1, 257, 1, 3), (256, 1)),
        lambda builder: add_reduction(builder, "REDUCE_MAX", (1, 256, 256, 3), [1, 2]),
    ],
)
def test_largest_max_windows_cover_all_elements(add_layer):
    builder = TfliteBuilder()
    model = builder.serialize_model(add_layer(builder))
    # With full-range random values, the maximum would always be 127.
    x = builder.rng.integers(-128, -100, builder.get_shape(builder.graph.inputs[0]), np.int8)
    x[0, 0, 0, 0], x[0, 100, 0, 1], x[0, -1, -1, 2] = 10, 20, 30
    assert_exact(model, inputs=[x])


@pytest.mark.parametrize(
    ("add_layer", "reason"),
    [
        (lambda builder: add_max_pool(builder, (1, 258, 1, 2), (257, 1), padding="VALID"), "the window is 257x1"),
        (lambda builder: add_max_pool(builder, (1, 1, 300, 2), (1, 257)), "the padding is (0, 128, 0, 128)"),
        (
            lambda builder: add_average_pool(builder, (1, 180, 180, 1), (180, 180), padding="VALID", dtype="int16"),
            "32400 int16 elements",
        ),
        (
            lambda builder: add_reduction(builder, "SUM", (65537, 2), [0], dtype="int16"),
            "65537 int16 elements are summed",
        ),
        (lambda builder: add_reduction(builder, "REDUCE_MIN", (65537, 2), [0]), "65537 elements are compared"),
    ],
)
def test_windows_beyond_limits_fall_back(add_layer, reason):
    windows.assert_cpu_fallback(add_layer, reason)


@pytest.mark.parametrize(("count", "magnitude"), [(2, 255), (6, 255), (49, 255), (2_000_000, 255), (16000, 32768)])
def test_reciprocal_matches_division_around_ties(count, magnitude):
    sums = (np.arange(-magnitude, magnitude)[:, None] * count + count // 2 + np.arange(-1, 2)).ravel()
    expected = np.sign(sums) * ((np.abs(sums) + count // 2) // count)
    np.testing.assert_array_equal(apply_scale(sums, *quantize_reciprocal(count), Rounding.NATURAL), expected)


@pytest.mark.parametrize("op", [MaxPool(size=(2, 2)), Sum(axes=(1,))])
def test_int32_input_has_fallback_reason(op):
    assert "the input is int32" in [
        reason.violation for reason in op.find_violations(Tensor("x", (1, 2, 2, 1), "int32"))
    ]


@pytest.mark.parametrize("shape, size", [((1, 65594, 1, 1), (2, 1)), ((1, 1, 65612, 1), (1, 2))])
def test_padded_average_pool_beyond_max_extent(shape, size):
    builder = TfliteBuilder()
    assert_exact(builder.serialize_model(add_pool(builder, "AVERAGE_POOL_2D", shape, size)), cpu=False, runs=1)
