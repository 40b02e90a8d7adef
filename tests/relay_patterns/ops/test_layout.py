"""TFLite's layout operators against the reference, over shapes and types."""

import numpy as np
import pytest

from relay_patterns.ops.layout import MAX_GATHER_RUNS
from tests.models import TfliteBuilder, assert_exact
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.reference import LITERT

TYPES = ("int8", "uint8", "int16", "int32", "int64", "float32")
ARCHITECTURES = ["ethos-u55-32", "ethos-u55-128", "ethos-u55-256", "ethos-u65-512"]


class LayoutCaseBuilder(TfliteBuilder):
    """Builds one operator on a random input, using NumPy to compute the output shape."""

    def __init__(self, seed, dtype):
        super().__init__(seed)
        self.dtype = dtype

    def sample_shape(self, rank=None):
        rank = rank or self.rng.integers(1, 5)
        return [*self.rng.integers(1, 7, rank - 1).tolist(), int(self.rng.choice([1, 2, 3, 8, 12, 20]))]

    def add_random_input(self, shape=None):
        zero_point = 5 if "8" in self.dtype else 0
        x = self.add_input(self.sample_shape() if shape is None else shape, self.dtype, zero_point=zero_point)
        return x, np.zeros(self.get_shape(x))

    def sample_axis(self, rank):
        return int(self.rng.integers(-rank, rank))

    def add_layout_op(self, code, x, operands, result, **options):
        return [
            self.add_op(code, [x, *map(self.add_constant, operands)], self.add_tensor_like(x, result.shape), **options)
        ]


def add_reshape(builder):
    x, array = builder.add_random_input()
    return builder.add_layout_op("RESHAPE", x, [[array.shape[-1], -1]], array.reshape(array.shape[-1], -1))


def add_squeeze(builder):
    x, array = builder.add_random_input([1, *builder.sample_shape(2), 1])
    return builder.add_layout_op("SQUEEZE", x, [], array.squeeze(-1), squeezeDims=[-1])


def add_expand_dims(builder):
    x, array = builder.add_random_input()
    axis = builder.sample_axis(array.ndim + 1)
    return builder.add_layout_op("EXPAND_DIMS", x, [axis], np.expand_dims(array, axis))


def add_slice(builder):
    x, array = builder.add_random_input()
    start = builder.rng.integers(0, array.shape)
    size = builder.rng.integers(1, array.shape - start + 1)
    return builder.add_layout_op(
        "SLICE", x, [start.tolist(), np.where(start + size == array.shape, -1, size).tolist()], np.zeros(size)
    )


def add_strided_slice(builder):
    x, array = builder.add_random_input()
    while True:
        begin, end = builder.rng.integers(-8, 8, (2, array.ndim)).tolist()
        step = builder.rng.choice([1, 1, 2, 3, -1, -2], array.ndim).tolist()
        begin_mask, end_mask = builder.rng.integers(0, 1 << array.ndim, 2).tolist()
        index = [
            slice(None if begin_mask >> i & 1 else begin[i], None if end_mask >> i & 1 else end[i], step[i])
            for i in range(array.ndim)
        ]
        shrinks = (
            array.ndim > 1 and -array.shape[0] <= begin[0] < array.shape[0] and step[0] == 1 and not begin_mask & 1
        )
        result = array[(begin[0] if shrinks else index[0], *index[1:])]
        if result.size:
            masks = {"beginMask": begin_mask, "endMask": end_mask, "shrinkAxisMask": int(shrinks)}
            return builder.add_layout_op("STRIDED_SLICE", x, [begin, end, step], result, **masks)


def add_split(builder):
    shape, count = builder.sample_shape(3), int(builder.rng.integers(1, 4))
    axis = builder.sample_axis(3)
    input_shape = list(shape)
    input_shape[axis] *= count
    x, _ = builder.add_random_input(input_shape)
    return builder.add_op(
        "SPLIT",
        [builder.add_constant(axis), x],
        [builder.add_tensor_like(x, shape) for _ in range(count)],
        numSplits=count,
    )


def add_split_v(builder):
    x, array = builder.add_random_input([*builder.sample_shape(2), 11])
    outputs = [builder.add_tensor_like(x, (*array.shape[:2], size)) for size in (2, 8, 1)]
    return builder.add_op(
        "SPLIT_V", [x, builder.add_constant([2, -1, 1]), builder.add_constant(-1)], outputs, numSplits=3
    )


def add_pack(builder):
    shape, count = builder.sample_shape(3), int(builder.rng.integers(1, 4))
    parts, arrays = zip(*(builder.add_random_input(shape) for _ in range(count)), strict=True)
    axis = builder.sample_axis(4)
    return [
        builder.add_op(
            "PACK", parts, builder.add_tensor_like(parts[0], np.stack(arrays, axis).shape), axis=axis, valuesCount=count
        )
    ]


def add_unpack(builder):
    x, array = builder.add_random_input(builder.sample_shape(3))
    axis = builder.sample_axis(3)
    outputs = [builder.add_tensor_like(x, piece.shape) for piece in np.moveaxis(array, axis, 0)]
    return builder.add_op("UNPACK", [x], outputs, axis=axis, num=len(outputs))


def add_concatenation(builder):
    shape = builder.sample_shape()
    axis, parts = builder.sample_axis(len(shape)), []
    for size in builder.rng.integers(1, 10, 3):
        shape[axis] = size
        parts.append(builder.add_random_input(shape))
    tensors, arrays = zip(*parts, parts[0], strict=True)
    return [
        builder.add_op(
            "CONCATENATION", tensors, builder.add_tensor_like(tensors[0], np.concatenate(arrays, axis).shape), axis=axis
        )
    ]


def add_pad(builder):
    x, array = builder.add_random_input()
    padding = builder.rng.choice([0, 0, 1, 2, 9], (array.ndim, 2)).tolist()
    return builder.add_layout_op("PAD", x, [padding], np.pad(array, padding))


def add_pad_v2(builder):
    x, array = builder.add_random_input(builder.sample_shape(3))
    padding = builder.rng.integers(0, 3, (3, 2)).tolist()
    zero_point = 5 if "8" in builder.dtype else 0
    value = (
        builder.add_constant([77], builder.dtype, zero_point=zero_point)
        if builder.rng.integers(2)
        else builder.add_random_input([1])[0]
    )
    return [
        builder.add_op(
            "PADV2", [x, builder.add_constant(padding), value], builder.add_tensor_like(x, np.pad(array, padding).shape)
        )
    ]


def add_mirror_pad(builder):
    x, array = builder.add_random_input()
    mode = str(builder.rng.choice(["REFLECT", "SYMMETRIC"]))
    padding = [builder.rng.integers(0, size + (mode == "SYMMETRIC"), 2).tolist() for size in array.shape]
    return builder.add_layout_op("MIRROR_PAD", x, [padding], np.pad(array, padding), mode=mode)


def add_reverse(builder):
    x, array = builder.add_random_input()
    return builder.add_layout_op("REVERSE_V2", x, [[builder.sample_axis(array.ndim) % array.ndim]], array)


def add_tile(builder):
    x, array = builder.add_random_input(builder.sample_shape(3))
    repeats = builder.rng.choice([1, 2, 5], 3).tolist()
    return builder.add_layout_op("TILE", x, [repeats], np.tile(array, repeats))


def add_broadcast_to(builder):
    shape = builder.sample_shape(4)
    x, _ = builder.add_random_input([size if builder.rng.integers(2) else 1 for size in shape[1:]])
    result = builder.add_layout_op("BROADCAST_TO", x, [shape], np.zeros(shape))
    builder.model.operatorCodes[-1].version = 3  # LiteRT supports quantized types from version 3.
    return result


def add_transpose(builder):
    x, array = builder.add_random_input(builder.sample_shape(builder.rng.integers(2, 6)))
    order = builder.rng.permutation(array.ndim).tolist()
    return builder.add_layout_op("TRANSPOSE", x, [order], array.transpose(order))


def add_gather(builder):
    x, array = builder.add_random_input(builder.sample_shape(3))
    axis = builder.sample_axis(3)
    indices = builder.rng.integers(0, array.shape[axis], [(), (7,), (2, 3)][builder.rng.integers(3)])
    return builder.add_layout_op("GATHER", x, [indices.tolist()], array.take(indices, axis), axis=axis)


def add_batched_gather(builder):
    x, array = builder.add_random_input([3, 5, *builder.sample_shape(1)])
    indices = builder.rng.integers(0, 5, (3, 4)).tolist()
    return builder.add_layout_op("GATHER", x, [indices], np.zeros((3, 4, array.shape[2])), axis=1, batchDims=1)


def add_depth_to_space(builder):
    (n, h, w, c), block = builder.sample_shape(4), int(builder.rng.integers(2, 4))
    x, _ = builder.add_random_input([n, h, w, c * block**2])
    return builder.add_layout_op("DEPTH_TO_SPACE", x, [], np.zeros((n, h * block, w * block, c)), blockSize=block)


def add_space_to_depth(builder):
    (n, h, w, c), block = builder.sample_shape(4), int(builder.rng.integers(2, 4))
    x, _ = builder.add_random_input([n, h * block, w * block, c])
    return builder.add_layout_op("SPACE_TO_DEPTH", x, [], np.zeros((n, h, w, c * block**2)), blockSize=block)


def add_space_to_batch(builder):
    n, h, w, c = builder.sample_shape(4)
    x, _ = builder.add_random_input([n, 2 * h - 1, 3 * w + 1, c])
    return builder.add_layout_op("SPACE_TO_BATCH_ND", x, [[2, 3], [[1, 0], [1, 1]]], np.zeros((6 * n, h, w + 1, c)))


def add_batch_to_space(builder):
    n, h, w, c = builder.sample_shape(4)
    x, _ = builder.add_random_input([6 * n, h, w, c])
    return builder.add_layout_op(
        "BATCH_TO_SPACE_ND", x, [[2, 3], [[1, 0], [1, 1]]], np.zeros((n, 2 * h - 1, 3 * w - 2, c))
    )


def add_embedding_lookup(builder):
    x, array = builder.add_random_input(builder.sample_shape(2))
    indices = builder.rng.integers(0, len(array), 5)
    return [
        builder.add_op(
            "EMBEDDING_LOOKUP",
            [builder.add_constant(indices.tolist()), x],
            builder.add_tensor_like(x, array[indices].shape),
        )
    ]


OPERATORS = [
    add_reshape,
    add_squeeze,
    add_expand_dims,
    add_slice,
    add_strided_slice,
    add_split,
    add_split_v,
    add_pack,
    add_unpack,
    add_concatenation,
    add_pad,
]
OPERATORS += [
    add_pad_v2,
    add_mirror_pad,
    add_reverse,
    add_tile,
    add_broadcast_to,
    add_transpose,
    add_gather,
    add_batched_gather,
    add_embedding_lookup,
]
OPERATORS += [add_depth_to_space, add_space_to_depth, add_space_to_batch, add_batch_to_space]
UNSUPPORTED_REFERENCE_DTYPES = {
    add_unpack: {"int64"},
    add_embedding_lookup: {"int16", "int32", "int64"},
    **{
        operator: {"int16"}
        for operator in (add_depth_to_space, add_space_to_depth, add_space_to_batch, add_batch_to_space)
    },
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("operator", OPERATORS)
def test_operator_matches_reference(operator, seed):
    index = OPERATORS.index(operator)
    other_dtypes = [dtype for dtype in TYPES[1:] if dtype not in UNSUPPORTED_REFERENCE_DTYPES.get(operator, ())]
    dtype = other_dtypes[(index + 2 * seed) % len(other_dtypes)] if seed else "int8"
    builder = LayoutCaseBuilder(100 * index + seed, dtype)
    # A model without quantized tensors is refused.
    quantized_output = builder.add_op(
        "RESHAPE", [builder.add_input((2, 2)), builder.add_constant([4])], builder.add_tensor((4,))
    )
    model, accelerator = (
        builder.serialize_model(*operator(builder), quantized_output),
        ARCHITECTURES[(index + seed) % len(ARCHITECTURES)],
    )
    assert_exact(model, accelerator, on_npu=None if dtype == "float32" else True, runs=1, engine=LITERT)


def test_space_to_batch_pads_with_zero_point():
    builder = LayoutCaseBuilder(0, "int8")
    x = builder.add_input((1, 3, 3, 2), zero_point=37)
    operands = [x, builder.add_constant([2, 2]), builder.add_constant([[1, 0], [0, 1]])]
    built = assert_exact(
        builder.serialize_model(builder.add_op("SPACE_TO_BATCH_ND", operands, builder.add_tensor_like(x, (4, 2, 2, 2))))
    )
    assert set(built.run(np.zeros((1, 3, 3, 2), np.int8))[0].flat) == {0, 37}


def test_strided_slice_with_ellipsis_and_new_axis():
    builder = LayoutCaseBuilder(0, "int8")
    x, array = builder.add_random_input([3, 4, 5, 6])
    operands = [[1, 0, 0, 1], [2, 0, 0, 6], [1, 1, 1, 2]]
    y = builder.add_layout_op(
        "STRIDED_SLICE", x, operands, array[1, ..., None, 1::2], shrinkAxisMask=1, ellipsisMask=2, newAxisMask=4
    )
    assert_exact(builder.serialize_model(*y), engine=LITERT)


def test_concatenation_rescales_every_value_and_skips_empty_inputs():
    builder = TfliteBuilder()
    parts = [
        builder.add_input((2, 128), "uint8", scale, zero_point)
        for scale, zero_point in [(0.11, 7), (0.05, 130), (0.013, 255)]
    ]
    empty = builder.add_input((2, 0), "uint8", 0.05, 130)
    y = builder.add_op("CONCATENATION", [*parts, empty], builder.add_tensor((2, 384), "uint8", 0.05, 130), axis=1)
    values = np.arange(256, dtype=np.uint8).reshape(2, 128)
    assert_exact(builder.serialize_model(y), inputs=[values, values, values, values[:, :0]], engine=LITERT)


def test_gather_with_dynamic_indices_falls_back():
    builder = TfliteBuilder()
    x, indices = builder.add_input((6, 4)), builder.add_input((3,), "int32", name="chosen")
    y = builder.add_op("GATHER", [x, indices], builder.add_tensor_like(x, (3, 4)))
    inputs = [np.arange(24, dtype=np.int8).reshape(6, 4), np.array([5, 0, 2], np.int32)]
    built = assert_exact(builder.serialize_model(y), on_npu=False, inputs=inputs)
    assert "chosen is computed at run time" in str(built.report["cpu_ops"])


def test_shape_arithmetic_is_folded():
    builder = TfliteBuilder()
    x = builder.add_input((2, 3, 4))
    shape = builder.add_op("SHAPE", [x], builder.add_tensor((3,), "int32"), outType="INT32")
    operands = [builder.add_constant([value]) for value in (0, 1, 1)]
    batch = builder.add_op("STRIDED_SLICE", [shape, *operands], builder.add_tensor((), "int32"), shrinkAxisMask=1)
    packed = builder.add_op("PACK", [batch, builder.add_constant(12)], builder.add_tensor((2,), "int32"), valuesCount=2)
    filled = builder.add_op("FILL", [packed, builder.add_constant(np.int8(9))], builder.add_tensor_like(x, (2, 12)))
    flat = builder.add_op("RESHAPE", [x, packed], builder.add_tensor_like(x, (2, 12)))
    model = builder.serialize_model(
        builder.add_op("CONCATENATION", [flat, filled], builder.add_tensor_like(x, (4, 12)))
    )
    assert [node.op.name for node in import_tflite(model).nodes] == ["qnn.reshape", "qnn.concatenate"]
    assert_exact(model, engine=LITERT)


def test_constant_generating_operators_are_folded():
    builder = TfliteBuilder()
    x, bounds = builder.add_input((2, 3), "int32"), [builder.add_constant(value) for value in (7, -4, -3)]
    results = [
        builder.add_op("RANGE", bounds, builder.add_tensor((4,), "int32")),
        builder.add_op("RANK", [x], builder.add_tensor((), "int32")),
        builder.add_op("ZEROS_LIKE", [x], builder.add_tensor_like(x)),
        builder.add_op(
            "BROADCAST_ARGS",
            [builder.add_constant([4, 1, 3]), builder.add_constant([5, 1])],
            builder.add_tensor((3,), "int32"),
        ),
    ]
    assert not import_tflite(builder.serialize_model(*results)).nodes
    assert_exact(builder.serialize_model(*results), engine=LITERT)


@pytest.mark.parametrize(("runs", "on_npu"), [(MAX_GATHER_RUNS, True), (MAX_GATHER_RUNS + 1, False)])
def test_gather_run_count_limit(runs, on_npu):
    builder = LayoutCaseBuilder(0, "int8")
    x, array = builder.add_random_input([3, 4])
    indices = [2, 0] * runs
    assert_exact(
        builder.serialize_model(*builder.add_layout_op("GATHER", x, [indices], array[indices])),
        on_npu=on_npu,
        cpu=False,
        runs=1,
    )


@pytest.mark.parametrize(
    ("code", "operands", "message"),
    [
        ("SLICE", [[1, 0], [4, 6]], "does not fit"),
        ("TRANSPOSE", [[0, 0]], "does not order"),
        ("PAD", [[[0, -1], [0, 0]]], "does not fit"),
        ("GATHER", [[4]], "outside 0 to 3"),
        ("MIRROR_PAD", [[[4, 0], [0, 0]]], "cannot be mirrored"),
    ],
)
def test_invalid_operands_are_refused(code, operands, message):
    builder = LayoutCaseBuilder(0, "int8")
    x, array = builder.add_random_input([4, 6])
    with pytest.raises(Refusal, match=message):
        import_tflite(builder.serialize_model(*builder.add_layout_op(code, x, operands, array)))
