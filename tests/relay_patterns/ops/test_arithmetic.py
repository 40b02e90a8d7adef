import itertools

import numpy as np
import pytest

from relay_patterns.ir.fixed_point import enumerate_dtype_values, get_dtype_range
from tests.models import TfliteBuilder, assert_exact, build_model
from tests.relay_patterns.ops.pointwise import choose_accelerator, sample_quantization

BINARY = ["ADD", "SUB", "MUL", "MINIMUM", "MAXIMUM", "SQUARED_DIFFERENCE"]
SHAPE = (1, 3, 5, 6)
OPERANDS = list(itertools.product([SHAPE, (), (6,), (1, 3, 1, 1)], [False, True]))  # Each is (shape, is_constant).
OPERAND_PAIRS = [(a, b) for a, b in itertools.product(OPERANDS, repeat=2) if not (a[1] and b[1])]


def add_binary(builder, code, a, b, dtype, **options):
    shape = np.broadcast_shapes(builder.get_shape(a), builder.get_shape(b))
    return builder.add_op(
        code, [a, b], builder.add_tensor(shape, **sample_quantization(builder.rng, dtype, 0.03, 0.2)), **options
    )


def add_operand(builder, shape, dtype, is_constant=False):
    tensor_options = sample_quantization(builder.rng, dtype)
    return builder.add_weights(shape, **tensor_options) if is_constant else builder.add_input(shape, **tensor_options)


@pytest.mark.parametrize(
    "code, dtype",
    [pair for pair in itertools.product(BINARY, ["int8", "uint8", "int16"]) if pair != ("SQUARED_DIFFERENCE", "uint8")],
)
def test_binary_on_all_8_bit_pairs_or_random_int16(code, dtype):
    builder = TfliteBuilder(len(code))
    a, b = (add_operand(builder, (1, 64, 64, 16), dtype) for _ in range(2))
    inputs = (
        None
        if dtype == "int16"
        else [x.reshape(builder.get_shape(a)) for x in np.meshgrid(*[enumerate_dtype_values(dtype)] * 2)]
    )
    assert_exact(
        builder.serialize_model(add_binary(builder, code, a, b, dtype)), choose_accelerator(builder.rng), inputs=inputs
    )


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("code", ["ADD", "SUB"])
def test_add_and_sub_across_scales(code, dtype):
    """Equal and power-of-two scales produce many rounding ties."""
    builder = TfliteBuilder(1)
    scales = [(0.5, 0.5, 1), (0.25, 0.5, 1), (0.1, 0.1, 0.2), (0.1, 0.3, 0.2), (1e-6, 0.1, 0.1), (0.1, 0.1, 0.001)]
    results = []
    for triple in [*scales, *builder.rng.uniform(0.01, 0.1, (10, 3))]:
        tensor_options = [sample_quantization(builder.rng, dtype) | {"scale": scale} for scale in triple]
        a, b, y = (
            builder.add_input((256, 1), **tensor_options[0]),
            builder.add_input((1, 256), **tensor_options[1]),
            builder.add_tensor((256, 256), **tensor_options[2]),
        )
        results.append(
            builder.add_op(code, [a, b], y, fusedActivationFunction=str(builder.rng.choice(["NONE", "RELU", "RELU6"])))
        )
    values = builder.rng.integers(-32768, 32768, 256, dtype) if dtype == "int16" else enumerate_dtype_values(dtype)
    assert_exact(builder.serialize_model(*results), cpu=False, inputs=[values[:, None], values[None]] * len(results))


def test_8_bit_add_uses_fast_mode():
    builder = TfliteBuilder()
    a, b = (add_operand(builder, (1, 32, 32, 32), "int8") for _ in range(2))
    assert build_model(builder.serialize_model(add_binary(builder, "ADD", a, b, "int8"))).report["cycles"] < 1.1 * 32**3


@pytest.mark.parametrize("code, dtype", [("SUB", "int8"), ("SUB", "int16"), ("ADD", "int16"), ("MUL", "int8")])
def test_binary_with_all_operand_pairs(code, dtype):
    builder = TfliteBuilder(2)
    results = [
        add_binary(
            builder, code, add_operand(builder, a, dtype, a_constant), add_operand(builder, b, dtype, b_constant), dtype
        )
        for (a, a_constant), (b, b_constant) in OPERAND_PAIRS
    ]
    assert_exact(builder.serialize_model(*results), cpu=False)


@pytest.mark.parametrize(
    "a, b",
    [
        ((2, 3, 4, 5), (2, 1, 4, 1)),
        ((2, 1, 4, 1), (1, 3, 1, 5)),
        ((2, 3, 2, 4, 3), (3, 1, 1, 3)),
        ((2, 2, 3, 2, 3), (2, 1, 3, 1, 3)),
        ((70000,), (1,)),
    ],
)
def test_broadcasting_at_any_rank(a, b):
    builder = TfliteBuilder(3)
    assert_exact(
        builder.serialize_model(
            add_binary(builder, "SUB", add_operand(builder, a, "int8"), add_operand(builder, b, "int8"), "int8")
        )
    )


@pytest.mark.parametrize("code, dtype", [("RIGHT_SHIFT", "int16"), ("STABLEHLO_SHIFT_LEFT", "int32")])
def test_shifts_with_all_operand_pairs(code, dtype):
    builder, results, inputs = TfliteBuilder(5), [], []

    def add_random_operand(shape, is_constant, low, high):
        values = np.asarray(builder.rng.integers(low, high, shape, dtype, endpoint=True))
        inputs.extend([] if is_constant else [values])
        return builder.add_constant(values) if is_constant else builder.add_input(shape, dtype)

    for a, b in OPERAND_PAIRS:
        if code == "RIGHT_SHIFT" or a[0] == b[0]:  # the reference's left shift does not broadcast
            x, bits = (
                add_random_operand(*a, *get_dtype_range(dtype)),
                add_random_operand(*b, 0, np.iinfo(dtype).bits - 1),
            )
            results.append(builder.add_op(code, [x, bits], builder.add_tensor_like(x, np.broadcast_shapes(a[0], b[0]))))
    assert_exact(builder.serialize_model(*results), inputs=inputs, cpu=False)


@pytest.mark.parametrize(
    "code, dtype",
    [("RIGHT_SHIFT", "uint8"), *itertools.product(["RIGHT_SHIFT", "STABLEHLO_SHIFT_LEFT"], ["int8", "int16", "int32"])],
)
def test_shifts_by_every_amount(code, dtype):
    builder, (low, high) = TfliteBuilder(6), get_dtype_range(dtype)
    values = np.array([low, low + 1, 0, 1, high, *builder.rng.integers(low, high, 50)], dtype)
    inputs = np.meshgrid(values, np.arange(np.iinfo(dtype).bits, dtype=dtype))
    x, bits = (builder.add_input(array.shape, dtype) for array in inputs)
    assert_exact(
        builder.serialize_model(builder.add_op(code, [x, bits], builder.add_tensor_like(x))), inputs=list(inputs)
    )


@pytest.mark.parametrize("code", BINARY)
def test_int32(code):
    builder = TfliteBuilder(4)
    x, y = builder.add_input(SHAPE, "int32"), builder.add_input((6,), "int32")
    results = [add_binary(builder, code, *pair, "int32") for pair in [(x, y), (y, x), (builder.add_constant(40000), y)]]
    inputs = [builder.rng.integers(-6000, 6000, builder.get_shape(tensor), "int32") for tensor in (x, y)]
    assert_exact(builder.serialize_model(*results), inputs=inputs, on_npu=code not in ("MINIMUM", "MAXIMUM"))


@pytest.mark.parametrize(
    "dtype, activation, reason", [("int32", "RELU", "clamped to [0, 2147483647]"), ("int64", "NONE", "is int64")]
)
def test_fallback_reports_reason(dtype, activation, reason):
    builder = TfliteBuilder()
    x = builder.add_input((8,), dtype)
    y = builder.add_op(
        "MUL",
        [x, builder.add_constant([-3] * 8, dtype)],
        builder.add_tensor_like(x),
        fusedActivationFunction=activation,
    )
    built = assert_exact(builder.serialize_model(y), on_npu=False, inputs=[np.arange(-4, 4, dtype=dtype)])
    assert reason in str(built.report["cpu_ops"])
