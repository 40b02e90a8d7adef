"""Operators of the integer profile, compared with TOSA's reference model."""

import functools

import numpy as np
import pytest
import tosa_tools.tosa_serializer as ts

from relay_patterns.ir import fixed_functions as fixed
from relay_patterns.ops.reductions.softmax import make_exp_table
from tests.frontends.tosa.models import PROPAGATE, TosaModelBuilder, assert_exact

INPUT_SHAPE = (1, 7, 9, 6)


@pytest.mark.parametrize(("dtype", "rounding"), [("int8", "DOUBLE"), ("int8", "SINGLE"), ("int16", "SINGLE")])
def test_rescale_and_clamp_fuse_into_convolution(dtype, rounding):
    m, zero_point = TosaModelBuilder(), 5 * (dtype == "int8")
    window = [1, 0, 2, 1], [2, 1], [1, 2]
    accumulators = m.add_convolution(
        "CONV2D",
        m.add_input(INPUT_SHAPE, dtype),
        m.add_random_constant((4, 2, 3, 6)),
        (1, 4, 8, 4),
        *window,
        zero_points=(zero_point, -3),
    )
    accumulators = (
        m.add_reshape(accumulators, 32, 4) if dtype == "int8" else accumulators
    )  # TOSA cannot reshape int48 tensors.
    y = m.add_rescale(accumulators, m.rng.uniform(1e-3, 3e-3, 4), dtype, (0, -zero_point), rounding)
    assert_exact(m.serialize_model(m.add_clamp(y, -20, 90)), ["conv2d"])


def test_convolution_variants_and_matmul():
    m = TosaModelBuilder()
    x, default_window = m.add_input(INPUT_SHAPE), ([0] * 4, [1, 1], [1, 1])
    b, zero_points = m.add_input((7, 6, 5)), [m.add_constant([zero_point], "int8") for zero_point in (3, -7)]
    window_3d = [1, 1, 0, 0, 1, 0], [2, 1, 1], [1, 1, 1]
    accumulators = [
        m.add_convolution(
            "DEPTHWISE_CONV2D",
            x,
            m.add_random_constant((3, 2, 6, 2)),
            (1, 5, 8, 12),
            *default_window,
            zero_points=(4, 1),
        ),
        m.add_convolution("CONV2D", x, m.add_random_constant((3, 1, 1, 6), "int4", 7), (1, 7, 9, 3), *default_window),
        m.add_convolution(
            "TRANSPOSE_CONV2D",
            x,
            m.add_random_constant((4, 3, 3, 6)),
            (1, 15, 19, 4),
            [-1, 1, 1, -1],
            [2, 2],
            zero_points=(4, 0),
        ),
        m.add_convolution(
            "CONV3D",
            m.add_reshape(x, 1, 7, 3, 3, 6),
            m.add_random_constant((4, 3, 2, 2, 6)),
            (1, 4, 2, 3, 4),
            *window_3d,
            zero_points=(9, 0),
        ),
        m.add_op("MATMUL", [m.add_reshape(x, 7, 9, 6), b, *zero_points], shape=(7, 9, 5), dtype="int32"),
    ]
    assert_exact(m.serialize_model(*(m.add_rescale(y, 0.003) for y in accumulators), accumulators[0]))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_pooling(dtype):
    m = TosaModelBuilder()
    x, zero_points = (
        m.add_input(INPUT_SHAPE, dtype),
        [m.add_constant([zero_point * (dtype == "int8")], dtype) for zero_point in (-9, 4)],
    )
    assert_exact(
        m.serialize_model(
            m.add_op("MAX_POOL2D", [x], [3, 2], [2, 1], [1, 1, 0, 1], PROPAGATE, shape=(1, 4, 9, 6)),
            m.add_op("AVG_POOL2D", [x, *zero_points], [3, 2], [2, 1], [1, 1, 0, 1], ts.DType.INT32, shape=(1, 4, 9, 6)),
            m.add_op("AVG_POOL2D", [x, *zero_points], [2, 2], [1, 1], [0] * 4, ts.DType.INT32, shape=(1, 6, 8, 6)),
        )
    )


@pytest.mark.parametrize(("code", "op"), [("ADD", "add"), ("SUB", "subtract")])
@pytest.mark.parametrize("in_two_steps", [True, False])
def test_widened_add_fuses_into_one_operator(code, op, in_two_steps):
    m = TosaModelBuilder()
    a, b = m.add_input(INPUT_SHAPE), m.add_input((1, 1, 9, 6))
    a = (
        m.widen_to_int32(m.widen_to_int32(a, 7, 2**20), factor=0.1234)
        if in_two_steps
        else m.widen_to_int32(a, 7, 0.1234 * 2**20, rounding="SINGLE")
    )
    total = m.add_op(code, [a, m.widen_to_int32(b, -100, 2**19)])
    assert_exact(m.serialize_model(m.add_clamp(m.add_rescale(total, 0.7 * 2**-19, zero_points=(0, -5)), -5, 127)), [op])


def test_widened_multiply_sum_abs_and_max_fuse():
    m = TosaModelBuilder()
    a, b = m.widen_to_int32(m.add_input(INPUT_SHAPE), 3), m.widen_to_int32(m.add_input(INPUT_SHAPE), -8)
    results = {
        "multiply": m.add_rescale(m.add_multiply(a, b), 0.007, zero_points=(0, 2)),
        "sum": m.add_rescale(
            m.add_reduction("REDUCE_SUM", m.add_reduction("REDUCE_SUM", a, 1), 2), 0.05, zero_points=(0, 2)
        ),
        "absolute": m.add_rescale(m.add_op("ABS", [a]), 1.3, zero_points=(0, -128)),
        "reduce_max": m.add_rescale(m.add_reduction("REDUCE_MAX", a, 3), 1, zero_points=(0, 3)),
    }
    assert_exact(m.serialize_model(*results.values()), list(results))


def test_prelu_and_leaky_relu_fuse():
    m = TosaModelBuilder()
    x, x_int16 = m.add_input(INPUT_SHAPE), m.add_input(INPUT_SHAPE, "int16")
    centered = m.widen_to_int32(x, 12)
    is_positive = m.add_op("GREATER_EQUAL", [centered, m.add_scalar(0, centered)], dtype="bool")
    negative_branch = m.add_rescale(
        m.add_multiply(centered, m.widen_to_int32(m.add_random_constant((1, 1, 1, 6)))), 0.004, zero_points=(0, -16)
    )
    prelu = m.add_op(
        "SELECT", [is_positive, m.add_rescale(x, 1.1, zero_points=(12, -16)), negative_branch], dtype="int8"
    )
    leaky = m.add_rescale(
        m.add_op("MAXIMUM", [m.widen_to_int32(x_int16), m.widen_to_int32(x_int16, factor=0.3)], PROPAGATE), 1, "int16"
    )
    assert_exact(m.serialize_model(prelu, leaky), ["prelu", "leaky_relu"])


def test_luts_and_standalone_rescales():
    m = TosaModelBuilder()
    x, x_int16 = m.add_input(INPUT_SHAPE), m.add_input(INPUT_SHAPE, "int16")
    lookup = m.add_op(
        "TABLE", [x_int16, m.add_random_constant((513,), "int16", 16000)], shape=INPUT_SHAPE, dtype="int32"
    )
    assert_exact(
        m.serialize_model(
            m.add_op("TABLE", [x, m.add_random_constant((256,))], shape=INPUT_SHAPE),
            m.add_rescale(lookup, 2**-7, "int16", rounding="SINGLE"),
            m.add_rescale(x, m.rng.uniform(0.1, 2, 6), zero_points=(4, -9)),
            m.add_rescale(x_int16, 0.003, zero_points=(0, 5), rounding="SINGLE"),
            m.add_op("NEGATE", [x, m.add_constant([3], "int8"), m.add_constant([-20], "int8")], shape=INPUT_SHAPE),
            m.add_op("BITWISE_NOT", [x_int16]),
            m.add_op("ARGMAX", [x], 2, PROPAGATE, shape=(1, 7, 6), dtype="int32"),
        )
    )


def test_unsigned_inputs_and_outputs():
    m = TosaModelBuilder()
    x = m.add_rescale(m.add_input(INPUT_SHAPE), 1, zero_points=(200, 3), unsigned=(True, False))
    built = assert_exact(m.serialize_model(m.add_rescale(x, 0.9, zero_points=(3, 130), unsigned=(False, True))))
    assert [x.dtype for x in (*built.graph.inputs, *built.graph.outputs)] == ["uint8", "uint8"]


@pytest.mark.parametrize("accelerator", ["ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
def test_bitwise_shift_and_cast_operators(dtype, accelerator):
    m, info = TosaModelBuilder(), np.iinfo(dtype)
    a, b, amounts = (m.add_input((5, 40), dtype) for _ in range(3))
    results = [m.add_op(code, [a, b]) for code in ("BITWISE_AND", "BITWISE_OR", "BITWISE_XOR")]
    for bits in (amounts, m.add_scalar(3, a)):
        results += [m.add_op(code, [a, bits]) for code in ("LOGICAL_LEFT_SHIFT", "LOGICAL_RIGHT_SHIFT")]
        results += [m.add_op("ARITHMETIC_RIGHT_SHIFT", [a, bits], rounds) for rounds in (False, True)]
    results += [m.add_op("CAST", [a], dtype=other) for other in ("bool", "int8", "int16", "int32") if other != dtype]
    inputs = [m.rng.integers(*limits, (5, 40), dtype) for limits in [(info.min, info.max)] * 2 + [(0, info.bits)]]
    assert_exact(
        m.serialize_model(*results, m.add_multiply(a, b)), on_npu=False, inputs=inputs, accelerator=accelerator
    )


def test_int32_and_logical_operators():
    m = TosaModelBuilder()
    a, b = m.add_input((5, 40), "int32"), m.add_input((1, 40), "int32")
    is_greater, is_equal = (
        m.add_op("GREATER", [a, b], dtype="bool"),
        m.add_op("EQUAL", [a, m.add_op("ABS", [a])], dtype="bool"),
    )
    lut_entries = m.add_random_constant((513,), "int16", 16000)
    results = [
        m.add_multiply(a, b, 9),
        m.add_op("INTDIV", [a, m.add_scalar(-7, a)]),
        m.add_op("CLZ", [a]),
        m.add_op("MINIMUM", [a, b], PROPAGATE),
        m.add_op("SELECT", [is_greater, a, b], dtype="int32"),
        m.add_op("TABLE", [m.add_op("CAST", [a], dtype="int16"), lut_entries], shape=(5, 40), dtype="int32"),
        m.add_rescale(a, m.rng.uniform(0.001, 0.01, 40)),
        *(
            m.add_op(code, [is_greater, m.add_op("LOGICAL_NOT", [is_equal])])
            for code in ("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_XOR")
        ),
        *(m.add_reduction(code, is_greater, 0) for code in ("REDUCE_ANY", "REDUCE_ALL")),
        *(m.add_reduction(code, a, axis) for code in ("REDUCE_SUM", "REDUCE_MIN") for axis in (0, 1)),
    ]
    assert_exact(m.serialize_model(*results), on_npu=False)


def test_data_movement():
    m = TosaModelBuilder()
    x = m.add_input(INPUT_SHAPE)
    rows = m.add_reshape(x, 2, 21, 9)
    indices = m.add_constant([m.rng.permutation(21)[:4] for _ in range(2)])
    results = [
        m.add_op("PAD", [x, m.add_shape(0, 0, 1, 2, 0, 1, 3, 0), m.add_constant([-77], "int8")], shape=(1, 10, 10, 9)),
        m.add_op("SLICE", [x, m.add_shape(0, 1, 2, 3), m.add_shape(1, 4, 3, 2)], shape=(1, 4, 3, 2)),
        m.add_op("TILE", [x, m.add_shape(1, 2, 1, 3)], shape=(1, 14, 9, 18)),
        m.add_op("TRANSPOSE", [x], [0, 3, 1, 2], shape=(1, 6, 7, 9)),
        m.add_op("CONCAT", [m.add_op("IDENTITY", [x]), m.add_op("REVERSE", [x], 2)], 1, shape=(1, 14, 9, 6)),
        m.add_op("GATHER", [rows, indices], shape=(2, 4, 9)),
        m.add_op("SCATTER", [rows, indices, m.add_input((2, 4, 9))], shape=(2, 21, 9)),
    ]
    assert_exact(m.serialize_model(*results), on_npu=False)


@pytest.mark.parametrize(("dtype", "unit"), [("int8", 4), ("int8", 6), ("int16", 4)])
def test_resize(dtype, unit):
    m, shape = TosaModelBuilder(), (1, 7 * unit // 2, 9 * unit // 2, 6)
    edge = unit // 2 - 1
    inputs = [
        m.add_input(INPUT_SHAPE, dtype),
        m.add_shape(unit, 2, unit, 2),
        m.add_shape(-edge, -edge),
        m.add_shape(edge, edge),
    ]
    accumulators = m.add_op(
        "RESIZE", inputs, ts.ResizeMode.BILINEAR, shape=shape, dtype="int32" if dtype == "int8" else "int64"
    )
    results = (
        m.add_op("RESIZE", inputs, ts.ResizeMode.NEAREST, shape=shape),
        m.add_rescale(accumulators, unit**-2, dtype, rounding="SINGLE"),
    )
    assert_exact(m.serialize_model(*results), on_npu=dtype == "int8")


def test_float_input_and_output():
    m = TosaModelBuilder()
    x = m.add_input(INPUT_SHAPE, "float32")
    rounded = m.add_op("CAST", [m.add_multiply(x, m.add_scalar(100.5, x))], dtype="int32")
    y = m.add_op("CAST", [m.add_op("ADD", [rounded, m.add_scalar(9, rounded)])], dtype="int8")
    real = m.add_op("CAST", [m.add_clamp(y, -50, 50)], dtype="float32")
    real = m.add_multiply(m.add_op("SUB", [real, m.add_scalar(9, real)]), m.add_scalar(0.01, real))
    assert_exact(m.serialize_model(real), ["round_to_integer", "requantize", "dequantize"], on_npu=False)


def add_softmax(m, x, axis, newton_steps=fixed.NEWTON_ITERATIONS):
    """Add a softmax as MLIR's TFLite legalization emits it."""

    def add_scalar_op(code, x, scalar, *attributes):
        return m.add_op(code, [x, m.add_scalar(scalar, x)], *attributes)

    x_int32 = m.widen_to_int32(x, 14)
    index = m.add_rescale(m.add_op("SUB", [x_int32, m.add_reduction("REDUCE_MAX", x_int32, axis)]), 128, "int16")
    lut = np.pad(make_exp_table(0.06), (1, 256))
    parts = [m.add_constant(lut >> bits & 255, "int16") for bits in (24, 16, 8, 0)]
    *upper, lowest = (m.add_op("TABLE", [index, part], shape=m.shapes[x], dtype="int32") for part in parts)
    parts = [add_scalar_op("LOGICAL_LEFT_SHIFT", *pair) for pair in zip(upper, (17, 9, 1), strict=True)]
    parts.append(add_scalar_op("ARITHMETIC_RIGHT_SHIFT", lowest, 7, True))
    exponentials = functools.reduce(lambda a, b: m.add_op("ADD", [a, b]), parts)
    total = m.add_reduction("REDUCE_SUM", add_scalar_op("ARITHMETIC_RIGHT_SHIFT", exponentials, 12, True), axis)
    leading_zeros = m.add_op("CLZ", [total])
    normalized = m.add_op("LOGICAL_LEFT_SHIFT", [total, add_scalar_op("SUB", leading_zeros, 1)])
    estimate = add_scalar_op(
        "ADD", m.add_multiply(normalized, m.add_scalar(fixed.NEWTON_SLOPE, normalized), 31), fixed.NEWTON_OFFSET
    )
    for _ in range(newton_steps):
        error = m.add_op("SUB", [m.add_scalar(1 << 29, normalized), m.add_multiply(estimate, normalized, 31)])
        estimate = m.add_op(
            "ADD", [estimate, m.add_multiply(m.add_multiply(estimate, error, 31), m.add_scalar(4, normalized))]
        )
    bits = m.add_op("SUB", [m.add_scalar(35, leading_zeros), leading_zeros])
    return m.add_rescale(
        m.add_op("ARITHMETIC_RIGHT_SHIFT", [m.add_multiply(exponentials, estimate, 30), bits], True),
        1,
        zero_points=(0, -128),
    )


@pytest.mark.parametrize(("axis", "ops"), [(1, ["softmax"]), (0, ["transpose", "softmax", "transpose"])])
def test_softmax_idiom_is_recognized(axis, ops):
    m = TosaModelBuilder()
    assert_exact(m.serialize_model(add_softmax(m, m.add_input((30, 10)), axis)), ops)


def test_modified_softmax_is_not_rewritten():
    m = TosaModelBuilder()
    built = assert_exact(m.serialize_model(add_softmax(m, m.add_input((30, 10)), 1, newton_steps=1)), on_npu=False)
    assert "qnn.softmax" not in {node.op.name for node in built.graph.nodes}


def build_random_chain(seed):
    """Build a random sequence of fusible primitives, some of whose results have several consumers."""
    m = TosaModelBuilder(seed)
    rng, shape, dtype = m.rng, (1, 4, 5, 3), ("int8", "int16")[seed % 3 == 2]

    def pick_random(values):
        return values[rng.integers(len(values))]

    def draw_zero_point():
        return int(rng.integers(-128, 128)) * int(dtype == "int8")

    def add_widened_operand():
        scale, x = (
            pick_random([1, 1, 0.37, 16, 1000.3, 2**13]),
            pick_random([*narrow_tensors, m.add_random_constant((1, 1, 1, 3), dtype)]),
        )
        x = (
            m.add_op("CAST", [x], dtype="int32")
            if scale == 1 and rng.random() < 0.3
            else m.widen_to_int32(x, draw_zero_point(), scale)
        )
        return (m.widen_to_int32(x, factor=0.3), scale * 0.3) if scale > 1 and rng.random() < 0.4 else (x, scale)

    narrow_tensors = [m.add_input(shape, dtype) for _ in range(2)]
    for _ in range(6):
        code, (a, scale), (b, other_scale) = (
            pick_random(["ADD", "SUB", "MAXIMUM", "MINIMUM", "MUL", "ABS", "CONV"]),
            add_widened_operand(),
            add_widened_operand(),
        )
        if code == "CONV":
            window = [0] * 4, [1, 1], [1, 1]
            y, scale = (
                m.add_convolution(
                    "CONV2D",
                    pick_random(narrow_tensors[:2]),
                    m.add_random_constant((3, 1, 1, 3)),
                    shape,
                    *window,
                    zero_points=(draw_zero_point(), 0),
                ),
                150,
            )
        elif code == "MUL" and max(scale, other_scale) <= 1:
            y, scale = m.add_multiply(a, b), np.iinfo(dtype).max
        elif code in ("MUL", "ABS"):
            y = m.add_op("ABS", [a])
        else:
            y, scale = m.add_op(code, [a, b], *[PROPAGATE] * (code[0] == "M")), max(scale, other_scale)
        if (m.shapes[y], m.types[y]) == (shape, "int32") and rng.random() < 0.3:
            y = m.add_op("TRANSPOSE", [m.add_reshape(y, 1, 5, 4, 3)], [0, 2, 1, 3], shape=shape)
        for _ in range(pick_random([1, 1, 2])):
            factors = pick_random([1, rng.uniform(0.2, 1), rng.uniform(0.2, 1, 3)]) / scale
            result = m.add_rescale(y, factors, dtype, (0, draw_zero_point()), pick_random(["SINGLE", "DOUBLE"]))
            narrow_tensors.append(
                m.add_clamp(result, -100, int(rng.integers(-100, 127))) if rng.random() < 0.3 else result
            )
    return m.serialize_model(*narrow_tensors[2:])


@pytest.mark.parametrize("seed", range(3))
def test_fusion_is_bit_exact(seed):
    assert_exact(build_random_chain(seed), on_npu=False)
