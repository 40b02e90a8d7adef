import numpy as np
import pytest

from relay_patterns.ir.fixed_point import enumerate_dtype_values, get_dtype_range
from relay_patterns.ops.reductions.softmax import make_exp_table
from tests.models import TfliteBuilder, assert_exact
from tests.relay_patterns.ops.pointwise import choose_accelerator, sample_quantization


def add_softmax(builder, x, dtype, beta=1.0, is_q15=False):
    low, high = get_dtype_range(dtype)
    scale, zero_point = (2**-15, 0) if is_q15 else (1 / (high - low + 1), low)
    return builder.add_op("SOFTMAX", [x], builder.add_tensor(builder.get_shape(x), dtype, scale, zero_point), beta=beta)


@pytest.mark.parametrize(
    "source, target", [("int8", "int8"), ("uint8", "uint8"), ("int8", "int16"), ("int16", "int16")]
)
@pytest.mark.parametrize("shape", [(1, 1), (5, 3, 2), (1, 20, 30, 3), (400, 12), (2, 2, 9, 21), (6, 1001)])
def test_softmax(source, target, shape):
    builder = TfliteBuilder(shape[-1])
    x = builder.add_input(shape, **sample_quantization(builder.rng, source, 0.04, 0.3))
    y = add_softmax(builder, x, target, float(builder.rng.choice([1, 0.7, 2])), source == "int16")
    assert_exact(builder.serialize_model(y), choose_accelerator(builder.rng), cpu=shape[-1] in (1, 21))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_two_class_softmax_on_all_pairs(dtype):
    builder = TfliteBuilder()
    pairs = np.stack(np.meshgrid(*[enumerate_dtype_values(dtype)] * 2), axis=-1)[None]
    results = [
        add_softmax(builder, builder.add_input(pairs.shape, dtype, scale, 5), dtype)
        for scale in (0.001, 0.0146, 0.048, 0.06, 3)
    ]
    built = assert_exact(builder.serialize_model(*results), inputs=[pairs] * len(results), cpu=False)
    assert built.report["cycles"] < 2 * pairs.size * len(results)


@pytest.mark.parametrize("classes", [3, 4, 16, 256])
def test_power_of_two_exponential_sums(classes):
    builder = TfliteBuilder()
    rows = np.where(np.tri(classes), 127, -128).astype("int8")
    assert_exact(
        builder.serialize_model(add_softmax(builder, builder.add_input(rows.shape, scale=0.2), "int8")),
        inputs=[rows],
        cpu=classes == 256,
    )


def generate_boundary_rows(scale, classes):
    """Return rows whose sum of exponentials is adjacent to a rounding boundary of the second element."""
    exponentials = make_exp_table(float(np.float32(scale))).astype(np.int64)
    terms = (exponentials + 2048) >> 12
    sums = exponentials[:, None, None] // (8 * np.arange(1, 512, 2)[:, None]) + [0, 1]
    entries = np.broadcast_to(np.arange(256)[:, None, None], sums.shape)
    remainder = sums - terms[-1] - terms[entries]
    columns, remainder = [np.full((remainder >= 0).sum(), 255), entries[remainder >= 0]], remainder[remainder >= 0]
    for _ in range(classes - 2):
        columns.append(np.searchsorted(terms, remainder, side="right") - 1)
        remainder = remainder - terms[columns[-1]]
    return (np.stack(columns, axis=1)[remainder == 0] - 128).astype("int8")


@pytest.mark.parametrize("classes, scale", [(10, 0.17), (12, 0.1446925), (12, 0.07), (17, 0.1), (32, 0.09), (33, 0.09)])
def test_reciprocal_is_exact_at_rounding_boundaries(classes, scale):
    builder, rows = TfliteBuilder(), generate_boundary_rows(scale, classes)
    assert len(rows) > 1000
    assert_exact(
        builder.serialize_model(add_softmax(builder, builder.add_input(rows.shape, scale=scale), "int8")),
        inputs=[rows],
        cpu=classes == 33,
    )


def test_three_class_softmax_on_all_rows():
    builder = TfliteBuilder()
    rows = np.stack(np.meshgrid(*[enumerate_dtype_values("int8")] * 2, np.int8(127)), axis=-1).reshape(1, 256, 256, 3)
    assert_exact(
        builder.serialize_model(add_softmax(builder, builder.add_input(rows.shape, scale=0.03), "int8")),
        inputs=[rows],
        cpu=False,
    )


@pytest.mark.parametrize("dtype, classes, scale", [("int8", 5, 0.02), ("int8", 300, 0.3), ("uint8", 12, 0.1)])
def test_log_softmax(dtype, classes, scale):
    builder = TfliteBuilder()
    x = builder.add_input((60000 // classes, classes), dtype, scale, 9)
    y = builder.add_op(
        "LOG_SOFTMAX", [x], builder.add_tensor(builder.get_shape(x), dtype, 1 / 16, get_dtype_range(dtype)[1])
    )
    assert_exact(builder.serialize_model(y), on_npu=False)


@pytest.mark.parametrize("classes, on_npu", [(65536, True), (65537, False)])
def test_softmax_row_length_limit(classes, on_npu):
    builder = TfliteBuilder()
    row = np.full((1, classes), -128, "int8")
    row[0, [5, -1]] = 120, 127
    assert_exact(
        builder.serialize_model(add_softmax(builder, builder.add_input(row.shape, scale=0.1), "int8")),
        inputs=[row],
        on_npu=on_npu,
    )


def add_arg_reduction(builder, code, x, axis, dtype):
    return builder.add_op(
        code,
        [x, builder.add_constant(axis)],
        builder.add_tensor(np.delete(builder.get_shape(x), axis), dtype),
        outputType=dtype.upper(),
    )


@pytest.mark.parametrize("code", ["ARG_MAX", "ARG_MIN"])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    "shape, axis, result",
    [((1, 5, 7, 21), 3, "int64"), ((9, 128), -1, "int32"), ((9, 129), 1, "int64"), ((2, 30, 4), 1, "int32")],
)
def test_arg_reduction_returns_first_extremum(code, dtype, shape, axis, result):
    builder = TfliteBuilder(1)
    x = builder.add_input(shape, **sample_quantization(builder.rng, dtype))
    values = builder.rng.choice(enumerate_dtype_values(dtype)[[0, 1, 100, 127, 128, 254, 255]], shape)
    model = builder.serialize_model(add_arg_reduction(builder, code, x, axis, result))
    assert_exact(model, choose_accelerator(builder.rng), inputs=[values], cpu=dtype == "int8")
    assert_exact(model, cpu=False)


@pytest.mark.parametrize("dtype, length, on_npu", [("int8", 32768, True), ("int8", 32769, False), ("int32", 9, False)])
def test_arg_max_limits(dtype, length, on_npu):
    builder = TfliteBuilder()
    values = np.zeros((2, length), dtype)
    values[0, -1] = 1
    assert_exact(
        builder.serialize_model(
            add_arg_reduction(builder, "ARG_MAX", builder.add_input(values.shape, dtype), 1, "int32")
        ),
        on_npu=on_npu,
        inputs=[values],
    )
