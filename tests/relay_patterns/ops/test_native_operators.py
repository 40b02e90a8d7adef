"""The operators that an Ethos-U85 runs with its own operations are exact, and do use those operations."""

import numpy as np
import pytest

from tests.models import TfliteBuilder, assert_exact, build_model
from tests.relay_patterns.ops.windows import add_feature_map, add_matmul, add_resize
from tir_passes.cascader.plan import Stripe
from tir_passes.hardware.accelerator import Op

NEAREST, BILINEAR = "RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR"


def assert_exact_on_u85(builder, *outputs, mac_count=256, **options):
    """Return the stripes of the plan."""
    built = assert_exact(builder.serialize_model(*outputs), f"ethos-u85-{mac_count}", cpu=False, runs=1, **options)
    return [step for step in built.compilation.plan.steps if isinstance(step, Stripe)]


def get_operations(stripes):
    return {stripe.layer.op for stripe in stripes}


@pytest.mark.parametrize(
    ("dtype", "adjoint", "mac_count"),
    [("int8", (False, False), 128), ("int8", (True, True), 2048), ("int16", (False, True), 512)],
)
def test_matmul_reads_weights_from_second_input(dtype, adjoint, mac_count):
    builder = TfliteBuilder()
    y = add_matmul(builder, (2, 21, 40), (2, 40, 37), dtype, adjoint)
    assert Op.MATMUL in get_operations(assert_exact_on_u85(builder, y, mac_count=mac_count))


@pytest.mark.parametrize(
    ("code", "dtype", "index_dtype"), [("ARG_MAX", "int8", "int32"), ("ARG_MIN", "uint8", "int64")]
)
def test_arg_reduction_returns_first_extremum(code, dtype, index_dtype):
    builder = TfliteBuilder()
    inputs = [add_feature_map(builder, (3, 300, 20), dtype), builder.add_constant([1])]
    y = builder.add_op(code, inputs, builder.add_tensor((3, 20), index_dtype), outputType=index_dtype.upper())
    values = builder.rng.choice([0, 1, 127, 128, 255], (3, 300, 20)).astype(dtype)
    assert Op.ARGMAX_X in get_operations(assert_exact_on_u85(builder, y, inputs=[values]))


@pytest.mark.parametrize(("code", "index_dtype"), [("ARG_MAX", "int64"), ("ARG_MIN", "int32")])
def test_arg_reduction_of_channels_is_transposed(code, index_dtype):
    builder = TfliteBuilder()
    inputs = [add_feature_map(builder, (1, 20, 65, 21), "int8"), builder.add_constant([3])]
    y = builder.add_op(code, inputs, builder.add_tensor((1, 20, 65), index_dtype), outputType=index_dtype.upper())
    stripes = assert_exact_on_u85(builder, y)
    assert {stripe.layer.ifm.shape[2] for stripe in stripes if stripe.layer.op == Op.ARGMAX_X} == {65}


@pytest.mark.parametrize(
    ("code", "size", "corners", "dtype"),
    [
        (BILINEAR, (24, 28), "centred", "int8"),
        (BILINEAR, (41, 49), "aligned", "uint8"),
        (BILINEAR, (24, 28), "", "int16"),
        (NEAREST, (17, 20), "centred", "int8"),
    ],
)
def test_resize_uses_resize_unit(code, size, corners, dtype):
    builder = TfliteBuilder()
    y = add_resize(builder, code, (1, 6, 7, 24), size, corners, dtype)
    assert get_operations(assert_exact_on_u85(builder, y)) == {Op.RESIZE}


def test_resize_is_exact_in_stripes():
    builder = TfliteBuilder()
    x = add_resize(builder, BILINEAR, (1, 12, 8, 32), (48, 32), "centred")
    weights = builder.add_weights((2, 3, 3, 32), axis=0)
    inputs, options = [x, weights, builder.add_bias(x, weights)], {"strideH": 1, "strideW": 1, "padding": "SAME"}
    y = builder.add_op("CONV_2D", inputs, builder.add_tensor((1, 48, 32, 2), scale=0.2), **options)
    stripes = assert_exact_on_u85(builder, y, sram_budget="min")
    assert sum(stripe.layer.op == Op.RESIZE for stripe in stripes) > 4


@pytest.mark.parametrize(("dtype", "permutation"), [("int8", (0, 3, 1, 2)), ("int16", (0, 1, 3, 2))])
def test_transpose_is_one_transposing_copy(dtype, permutation):
    builder = TfliteBuilder()
    shape = (1, 5, 33, 150)
    x = add_feature_map(builder, shape, dtype)
    output = builder.add_tensor_like(x, [shape[axis] for axis in permutation])
    stripes = assert_exact_on_u85(builder, builder.add_op("TRANSPOSE", [x, builder.add_constant(permutation)], output))
    assert {stripe.layer.ofm_order for stripe in stripes} == {(0, 2, 1)}


@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_comparisons_logic_and_select_run_on_npu(dtype):
    builder = TfliteBuilder()
    quantizations = [(0.02, -5), (0.01, 20)] if dtype == "int8" else [(), ()]
    a, b = builder.add_input((60, 9), dtype, *quantizations[0]), builder.add_input((9,), dtype, *quantizations[1])
    codes = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    flags = [builder.add_op(code, [a, b], builder.add_tensor((60, 9), "bool")) for code in codes]
    for code, operands in (("LOGICAL_AND", flags[3:6:2]), ("LOGICAL_OR", flags[0:3:2]), ("LOGICAL_NOT", flags[2:3])):
        flags.append(builder.add_op(code, operands, builder.add_tensor_like(flags[0])))
    selected = builder.add_op("SELECT_V2", [flags[2], a, b], builder.add_tensor_like(a))
    values = [np.iinfo(dtype).min, np.iinfo(dtype).max, -5, 0, 20, 30]
    inputs = [builder.rng.choice(values, shape).astype(dtype) for shape in ((60, 9), (9,))]
    assert_exact_on_u85(builder, *flags, selected, inputs=inputs)


def add_division(builder):
    a, b = builder.add_input((6, 1), "int32"), builder.add_input((5,), "int32")
    return builder.add_op("DIV", [a, b], builder.add_tensor_like(a, (6, 5)))


def test_division_rounds_towards_zero():
    builder = TfliteBuilder()
    inputs = [np.int32([[-(2**31) + 1], [2**31 - 1], [-20], [20], [0], [6]]), np.int32([7, -7, 1, -1, 2**31 - 1])]
    assert Op.DIV in get_operations(assert_exact_on_u85(builder, add_division(builder), inputs=inputs))


def test_division_by_zero_equals_cpu_fallback():
    builder = TfliteBuilder()
    model = builder.serialize_model(add_division(builder))
    inputs = np.arange(-3, 3, dtype=np.int32).reshape(6, 1), np.int32([0, 2, 0, -1, 0])
    u55, u85 = build_model(model, "ethos-u55-128"), build_model(model, "ethos-u85-256")
    assert "there is no such operation" in str(u55.report["cpu_ops"])
    np.testing.assert_array_equal(u85.run(*inputs), u55.run(*inputs))


def add_gather(builder, x, indices, axis=0, batch_axes=0):
    shape, index_shape = builder.get_shape(x), builder.get_shape(indices)
    result = builder.add_tensor_like(x, (*shape[:axis], *index_shape[batch_axes:], *shape[axis + 1 :]))
    return builder.add_op("GATHER", [x, indices], result, axis=axis, batchDims=batch_axes)


def add_table(builder, shape):
    return builder.add_constant(builder.rng.integers(-128, 128, shape), "int8", scale=0.05)


@pytest.mark.parametrize(
    ("shape", "dtype", "index_shape", "index_dtype", "axis", "batch_axes"),
    [
        ((30, 7), "int8", (2, 5), "int32", 0, 0),
        ((30, 7), "int32", (1,), "int64", 0, 0),
        ((3, 10, 40), "int16", (6,), "int16", 1, 0),
        ((4, 50, 9), "int8", (12,), "int32", 2, 0),
        ((2, 3, 10, 5), "uint8", (2, 4), "int64", 2, 1),
        ((5, 1), "int8", (70000,), "int32", 0, 0),
        ((3, 70000), "int8", (2,), "int32", 0, 0),
    ],
)
def test_gather_with_computed_indices_is_indexed_transfer(shape, dtype, index_shape, index_dtype, axis, batch_axes):
    builder = TfliteBuilder()
    x, indices = builder.add_input(shape, dtype, 0.05), builder.add_input(index_shape, index_dtype)
    inputs = [
        builder.rng.integers(0, 128, shape, dtype),
        builder.rng.integers(0, shape[axis], index_shape, index_dtype),
    ]
    y = add_gather(builder, x, indices, axis, batch_axes)
    assert Op.GATHER in get_operations(assert_exact_on_u85(builder, y, inputs=inputs))


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
def test_gather_clamps_indices_like_cpu_fallback(dtype):
    limits = [bound for bits in (15, 31, 63) for bound in (2**bits - 1, -(2**bits))]
    candidates = [0, 3, 8, 9, -1, 2**31, 2**32 + 2, 2 - 2**32, *limits]
    indices = np.array([index for index in candidates if np.iinfo(dtype).min <= index <= np.iinfo(dtype).max], dtype)
    builder = TfliteBuilder()
    x = builder.add_input((9, 4), "int8", 0.05)
    model = builder.serialize_model(add_gather(builder, x, builder.add_input(indices.shape, dtype)))
    table = np.arange(36, dtype=np.int8).reshape(9, 4)
    u55, u85 = build_model(model, "ethos-u55-128"), build_model(model, "ethos-u85-256")
    assert "is computed at run time" in str(u55.report["cpu_ops"]) and not u85.report["cpu_ops"]
    for built in (u55, u85):
        np.testing.assert_array_equal(built.run(table, indices), [table[indices.clip(0, 8)]])


def test_embedding_table_stays_in_flash_and_activation_is_not_fused():
    builder = TfliteBuilder()
    rows = add_gather(builder, add_table(builder, (2000, 48)), builder.add_input((1, 10), "int32"))
    y = builder.add_op("RELU", [rows], builder.add_tensor_like(rows))
    built = assert_exact(builder.serialize_model(y), "ethos-u85-256")
    assert built.report["sram_bytes"] < 2000


@pytest.mark.parametrize(("index_count", "is_transfer"), [(6, False), (200, True), (3000, True)])
def test_constant_gather_is_transfer_if_runs_are_many(index_count, is_transfer):
    builder = TfliteBuilder()
    indices = builder.add_constant(builder.rng.integers(0, 50, index_count))
    y = add_gather(builder, builder.add_input((50, 24), "int8", 0.05), indices)
    assert (Op.GATHER in get_operations(assert_exact_on_u85(builder, y))) == is_transfer


@pytest.mark.parametrize(("depth", "is_on_npu"), [(4, False), (20000, True)])
def test_gather_after_cpu_operator_is_offloaded_by_cost(depth, is_on_npu):
    builder = TfliteBuilder()
    scores = builder.add_input((6,), "int8", 0.05)
    outputs = [builder.add_tensor_like(scores, (3,)), builder.add_tensor((3,), "int32")]
    _, indices = builder.add_op("TOPK_V2", [scores, builder.add_constant(3)], outputs)
    y = add_gather(builder, builder.add_input((6, depth), "int8", 0.05), indices)
    built = assert_exact(builder.serialize_model(y), "ethos-u85-256", on_npu=False, cpu=False)
    assert ("gather" not in str(built.report["cpu_ops"]).lower()) == is_on_npu
