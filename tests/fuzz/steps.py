"""The steps of a random network. Each takes a 4D feature map and returns one."""

import math

import numpy as np

from tests.fuzz.operators import MAX_ELEMENT_COUNT

STEPS = {}  # Maps a name to the function, its sampling weight, and the dtypes that the reference supports.
SIGNED_DTYPES = ("int8", "int16")


def register_step(weight, types=("int8", "uint8", "int16")):
    def register_function(function):
        STEPS[function.__name__.removeprefix("add_")] = function, weight, types
        return function

    return register_function


def _get_max_growth(builder, x):
    """Return the factor by which the element count of `x` may grow."""
    return max(1, MAX_ELEMENT_COUNT // builder.count_elements(x))


def _make_square_window(size, stride=1):
    return (size, size), (stride, stride), (1, 1), "SAME"


def _choose_second_operand(builder, x, is_compatible):
    """Return an earlier feature map whose shape satisfies `is_compatible`, or else `x` or a new input."""
    candidates = [
        y
        for y in builder.feature_maps
        if y != x and builder.get_dtype(y) == builder.get_dtype(x) and is_compatible(builder.get_shape(y))
    ]
    if candidates and builder.sample_bool(0.9):
        return builder.choose_one(*candidates)
    if builder.sample_bool(0.3):
        return x
    builder.graph.inputs.append(
        builder.add_random_tensor(builder.get_shape(x), builder.get_dtype(x), builder.get_quantization(x)[0])
    )
    return builder.graph.inputs[-1]


def _add_arithmetic(builder, a, b):
    codes = ["ADD", "ADD", "ADD", "SUB", "MUL"]
    if builder.get_dtype(a) != "uint8":
        codes += [builder.choose_one("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")]
    return builder.add_binary(builder.choose_one(*codes), *builder.choose_one((a, b), (b, a)))


@register_step(14)
def add_convolution(builder, x):
    depth = builder.get_shape(x)[3]
    groups = 2 if depth % 2 == 0 and builder.get_dtype(x) != "uint8" and builder.sample_bool(0.08) else 1
    return builder.add_conv(x, window=builder.choose_window(x), groups=groups)


@register_step(1, SIGNED_DTYPES)
def add_sparse_convolution(builder, x):
    """Add a convolution with 2:4 sparse weights, after one that gives it enough input channels to gain from them."""
    x = builder.add_conv(x, min(builder.choose_one(16, 30, 128), builder.get_shape(x)[3] * _get_max_growth(builder, x)))
    y = builder.add_conv(x, window=builder.choose_window(x))
    first = builder.sample_integer(0, 2)
    builder.prune_channels(3, np.isin(np.arange(builder.get_shape(x)[3]) % 4, (first, first + 1)))
    return y


@register_step(6)
def add_pointwise(builder, x):
    return builder.add_conv(x)


@register_step(7)
def add_depthwise(builder, x):
    return builder.add_conv(
        x,
        builder.get_shape(x)[3] * min(_get_max_growth(builder, x), builder.choose_one(1, 1, 1, 1, 2, 3)),
        builder.choose_window(x),
        depthwise=True,
    )


@register_step(4)
def add_bottleneck(builder, x):
    depth = builder.get_shape(x)[3]
    expanded_depth = min(builder.sample_integer(3, 12) * depth, _get_max_growth(builder, x) * depth, 160)
    y = builder.add_conv(
        builder.add_conv(x, expanded_depth),
        expanded_depth,
        _make_square_window(builder.choose_one(3, 3, 5), builder.choose_one(1, 1, 2)),
        depthwise=True,
    )
    y = builder.add_conv(y, depth)
    return builder.add_binary("ADD", x, y) if builder.get_shape(y) == builder.get_shape(x) else y


@register_step(3)
def add_dead_channels(builder, x):
    """Add a block with channels that are unread, or constant because of their weights or bias."""
    expanded_depth = min(builder.sample_integer(10, 50), _get_max_growth(builder, x) * builder.get_shape(x)[3])
    dead = builder.rng.random(expanded_depth) < 0.7
    y = builder.add_conv(x, expanded_depth)
    if builder.sample_bool(0.7):
        builder.prune_channels(0, dead)
    if builder.sample_bool(0.4):
        builder.get_operand_data(2)[dead] = builder.choose_one(0, -(1 << 20), 1 << 20)
    if builder.sample_bool(0.6):
        y = builder.add_conv(y, expanded_depth, builder.choose_window(y), depthwise=True)
        builder.prune_channels(3, dead & builder.sample_bool(0.5))
    if builder.sample_bool(0.3):
        y = add_pool(builder, y)
    y = builder.add_conv(
        y, builder.sample_integer(1, 16), builder.choose_one(_make_square_window(1), builder.choose_window(y))
    )
    builder.prune_channels(3, dead & builder.sample_bool(0.3))
    return y


@register_step(2)
def add_weight_bound_layers(builder, x):
    """Add convolutions with many weights on a small feature map."""
    n, h, w, depth = builder.get_shape(x)
    x = builder.add_pool("MAX_POOL_2D", x, *[(-(-h // 4), -(-w // 3))] * 2, "SAME") if n * h * w > 30 else x
    return builder.add_conv(
        builder.add_conv(x, min(builder.sample_integer(40, 130), 20_000 // depth + 1)),
        builder.sample_integer(20, 70),
        _make_square_window(builder.choose_one(1, 2, 3)),
    )


@register_step(2)
def add_transposed_convolution(builder, x):
    stride = builder.choose_one((2, 2), (2, 2), (1, 1), (1, 2), (3, 2)) if _get_max_growth(builder, x) > 5 else (1, 1)
    size, channels = (
        (builder.sample_integer(1, 4), builder.sample_integer(1, 4)),
        min(builder.sample_integer(1, 20), 2 * builder.get_shape(x)[3]),
    )
    return builder.add_transposed_conv(x, size, stride, builder.choose_one("SAME", "VALID"), channels)


@register_step(3)
def add_dense(builder, x):
    n, h, w, c = builder.get_shape(x)
    if h * w * c < 2000:
        return builder.add_reshape(
            builder.add_dense(
                builder.add_reshape(x, n, -1), builder.sample_integer(1, min(200, 40_000 // (h * w * c)))
            ),
            n,
            1,
            1,
            -1,
        )
    return builder.add_reshape(
        builder.add_dense(builder.add_reshape(x, -1, c), builder.sample_integer(1, min(2 * c, 40))), n, h, w, -1
    )


@register_step(1, SIGNED_DTYPES)
def add_attention(builder, x):
    n, h, w, c = builder.get_shape(x)
    x = builder.add_slice(x, (0, 0, 0, 0), (n, min(h, 2), min(w, 6), c))
    scale = builder.get_quantization(x)[0] ** 2 * c * 40 * 256 ** (builder.get_dtype(x) == "int16")
    return builder.add_op(
        "BATCH_MATMUL",
        [x, x],
        builder.add_random_tensor((*builder.get_shape(x)[:3], min(w, 6)), builder.get_dtype(x), scale),
        adjY=True,
    )


@register_step(5)
def add_pool(builder, x):
    size, stride, _, padding = builder.choose_window(x, allow_dilation=False)
    return builder.add_pool(builder.choose_one("MAX_POOL_2D", "AVERAGE_POOL_2D"), x, size, stride, padding)


@register_step(1.5)
def add_reduction(builder, x):
    axes = builder.choose_one([1, 2], [1, 2], [1], [2], [3], [2, 3])
    return builder.add_reduction(builder.choose_one("MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), x, axes)


@register_step(1)
def add_gated_skip(builder, x):
    """Add a deep feature map, computed from a shallow one, that is live before and after a mean."""
    y = builder.add_conv(x, min(_get_max_growth(builder, x), 6) * builder.get_shape(x)[3] % 90 + 1)
    for _ in range(builder.sample_integer(1, 3)):
        y = builder.add_conv(y, builder.get_shape(y)[3], _make_square_window(builder.choose_one(1, 3)), depthwise=True)
    return builder.add_conv(add_excitation(builder, y), builder.sample_integer(1, 4))


@register_step(1.5)
def add_head(builder, x):
    return builder.add_reduction(
        "MEAN",
        builder.add_conv(
            x, min(_get_max_growth(builder, x), builder.sample_integer(2, 8)) * builder.get_shape(x)[3] % 150 + 1
        ),
        [1, 2],
    )


@register_step(1.5)
def add_excitation(builder, x):
    gate = builder.add_conv(
        builder.add_conv(builder.add_reduction("MEAN", x, [1, 2]), builder.sample_integer(1, 9)),
        builder.get_shape(x)[3],
    )
    return builder.add_binary("MUL", x, builder.add_unary("LOGISTIC", gate))


@register_step(3)
def add_upsample(builder, x):
    """Add an upsampling and a consumer into which it can be fused."""
    _, h, w, _ = builder.get_shape(x)
    small = (
        x
        if _get_max_growth(builder, x) >= 4 and builder.sample_bool(0.5)
        else builder.add_conv(x, builder.get_shape(x)[3] % 33 + 1, _make_square_window(1, 2))
    )
    y = builder.add_resize("RESIZE_NEAREST_NEIGHBOR", small, [2 * size for size in builder.get_shape(small)[1:3]])
    if builder.get_shape(y)[1:3] == (h, w) and builder.sample_bool(0.6):
        return _add_arithmetic(builder, y, builder.add_conv(x, builder.get_shape(y)[3]))
    return builder.add_conv(
        y, window=builder.choose_one(_make_square_window(1), _make_square_window(3), builder.choose_window(y))
    )


@register_step(1.5)
def add_resize(builder, x):
    code = (
        builder.choose_one("RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR")
        if builder.get_dtype(x) == "int8"
        else "RESIZE_NEAREST_NEIGHBOR"
    )
    extents, corners, factor = (
        builder.get_shape(x)[1:3],
        builder.choose_one("", "aligned", "centred"),
        builder.choose_one(2, 2, 3, 4),
    )
    if _get_max_growth(builder, x) < factor**2 or builder.sample_bool(0.2):
        return builder.add_resize(code, x, [builder.sample_integer(1, min(size + 3, 12)) for size in extents], corners)
    return builder.add_resize(
        code, x, [(n - 1) * factor + 1 if corners == "aligned" else n * factor for n in extents], corners
    )


@register_step(7)
def add_join(builder, x):
    shape = builder.get_shape(x)
    return _add_arithmetic(
        builder,
        x,
        _choose_second_operand(builder, x, lambda other: all(a in (1, b) for a, b in zip(other, shape, strict=True))),
    )


@register_step(4)
def add_residual(builder, x):
    y = builder.add_conv(x, window=_make_square_window(builder.choose_one(1, 3)))
    return _add_arithmetic(
        builder,
        x,
        builder.add_conv(
            y,
            builder.get_shape(x)[3],
            _make_square_window(builder.choose_one(1, 3) if builder.count_elements(x) < 8000 else 1),
        ),
    )


@register_step(1)
def add_long_skip(builder, x):
    """Add a deep feature map with a long live range."""
    y = skip = builder.add_conv(x, min(_get_max_growth(builder, x), 4) * builder.get_shape(x)[3] % 90 + 1)
    for _ in range(7):
        y = builder.add_conv(y, builder.sample_integer(1, 4))
    y = builder.add_binary("SUB", y, builder.add_reduction("MEAN", y, [1, 2]))  # The mean ends any cascade.
    return builder.add_conv(
        builder.add_binary("ADD", skip, builder.add_conv(y, builder.get_shape(skip)[3])), builder.sample_integer(1, 8)
    )


@register_step(1.5)
def add_pyramid(builder, x):
    """Concatenate a skip connection with a path of lower resolution. The skip may also be read afterwards."""
    skip = builder.add_conv(x, builder.choose_one(3, 8, 16, 20), _make_square_window(1, 2))
    small = builder.add_conv(builder.add_conv(skip, 8, _make_square_window(3, 2)), builder.choose_one(5, 16, 32))
    upsampled = builder.add_resize("RESIZE_NEAREST_NEIGHBOR", small, builder.get_shape(skip)[1:3])
    y = builder.add_conv(builder.add_concat(builder.choose_one([skip, upsampled], [upsampled, skip]), 3), 8)
    if builder.sample_bool(0.3):
        gate = builder.add_conv(builder.add_reduction("MEAN", y, [1, 2]), builder.get_shape(skip)[3])
        return builder.add_binary("MUL", skip, gate)
    return y


@register_step(1)
def add_stacked_heads(builder, x):
    """Concatenate heads of several resolutions along their boxes, as a detector does."""
    depth, heads = builder.choose_one(1, 4, 7), []
    for _ in range(builder.sample_integer(2, 3)):
        x = builder.add_conv(x, 8, _make_square_window(3, 2))
        heads.append(builder.add_reshape(builder.add_conv(x, depth * builder.sample_integer(1, 3)), 1, -1, 1, depth))
    return builder.add_concat(heads, 1)


@register_step(1)
def add_activated_pool(builder, x):
    y = add_activation(builder, builder.add_conv(x, min(_get_max_growth(builder, x), 8) * 2))
    return builder.add_pool("MAX_POOL_2D", y, *builder.choose_one(((2, 2), (2, 2)), ((3, 3), (2, 2))), "SAME")


@register_step(3)
def add_constant_arithmetic(builder, x):
    shape = [
        size if builder.sample_bool(probability) else 1
        for size, probability in zip(builder.get_shape(x), (0.2, 0.2, 0.3, 0.7), strict=True)
    ]
    return _add_arithmetic(
        builder,
        x,
        builder.add_constant_like(
            builder.add_random_tensor(shape, builder.get_dtype(x), builder.get_quantization(x)[0] / 2)
        ),
    )


@register_step(6)
def add_activation(builder, x):
    codes = ["LOGISTIC", "TANH", "RELU", "RELU6", "LEAKY_RELU"]
    code = builder.choose_one(
        *codes, *{"int8": ["HARD_SWISH", "ABS"], "uint8": ["HARD_SWISH"], "int16": ["ABS"]}[builder.get_dtype(x)]
    )
    if code == "RELU6":
        return builder.add_op(code, [x], builder.add_tensor_like(x))
    y = builder.add_unary(code, x, **{"alpha": builder.choose_one(0.1, 0.2, 0.01, 1.5)} if code == "LEAKY_RELU" else {})
    return builder.add_binary("MUL", x, y) if code == "LOGISTIC" and builder.sample_bool(0.4) else y


@register_step(1, ("int8",))
def add_prelu(builder, x):
    slopes = builder.add_constant_like(builder.add_random_tensor((1, 1, builder.get_shape(x)[3]), "int8", 0.005))
    return builder.add_op(
        "PRELU", [x, slopes], builder.add_random_tensor(builder.get_shape(x), "int8", builder.get_quantization(x)[0])
    )


@register_step(1)
def add_softmax(builder, x):
    if builder.get_shape(x)[-1] >= 512:  # The reference aborts if the exponentials of a row sum to 512 or more.
        return x
    scale = builder.get_quantization(x)[0] * 256 ** (builder.get_dtype(x) == "int16")
    return builder.add_unary("SOFTMAX", x, beta=builder.choose_one(1.0, 0.5) if 1e-3 < scale < 4 else 0.05 / scale)


@register_step(2)
def add_requantize(builder, x):
    dtype = builder.get_dtype(x)
    other = builder.choose_one(*{"int8": ["int8", "int16", "uint8"], "uint8": ["int8"], "int16": SIGNED_DTYPES}[dtype])
    scale = builder.get_quantization(x)[0] * 256.0 ** ((dtype == "int16") - (other == "int16"))
    if {dtype, other} == {"int8", "uint8"} and builder.sample_bool(0.6):
        zero_point = builder.get_quantization(x)[1] + (128 if other == "uint8" else -128)
        return builder.add_op("QUANTIZE", [x], builder.add_tensor(builder.get_shape(x), other, scale, zero_point))
    return builder.add_op("QUANTIZE", [x], builder.add_random_tensor(builder.get_shape(x), other, scale))


@register_step(4)
def add_concatenation(builder, x):
    axis = builder.choose_one(3, 3, 3, 1, 2)
    rest = np.delete(builder.get_shape(x), axis).tolist()
    others = [
        _choose_second_operand(builder, x, lambda shape: np.delete(shape, axis).tolist() == rest)
        for _ in range(builder.choose_one(1, 1, 2))
    ]
    return (
        builder.add_concat(builder.choose_one([x, *others], [*others, x]), axis)
        if _get_max_growth(builder, x) > 1
        else x
    )


@register_step(3)
def add_inception(builder, x):
    branches = [
        builder.add_conv(x, builder.choose_one(3, 8, 16), _make_square_window(1)),
        builder.add_conv(builder.add_conv(x, 4), builder.choose_one(5, 8, 16), _make_square_window(3)),
    ]
    return builder.add_concat(
        [*branches, builder.choose_one(x, builder.add_pool("MAX_POOL_2D", x, (3, 3), (1, 1), "SAME"))][
            : builder.sample_integer(2, 3)
        ],
        3,
    )


@register_step(3)
def add_crop(builder, x):
    begin = [builder.sample_integer(0, size // 3) * builder.sample_bool(0.5) for size in builder.get_shape(x)]
    end = [size - builder.sample_integer(0, size // 3) * builder.sample_bool(0.5) for size in builder.get_shape(x)]
    strides = [builder.choose_one(1, 1, 1, 1, 2, 3) for _ in begin]
    shape = [len(range(*span)) for span in zip(begin, end, strides, strict=True)]
    return builder.add_layout_op("STRIDED_SLICE", x, [begin, end, strides], shape)


@register_step(2)
def add_split(builder, x):
    shape, axis = list(builder.get_shape(x)), builder.choose_one(3, 3, 1, 2)
    if shape[axis] % 2:
        return x
    shape[axis] //= 2
    first, second = builder.add_op(
        "SPLIT",
        [builder.add_constant(axis), x],
        [builder.add_tensor_like(x, shape), builder.add_tensor_like(x, shape)],
        numSplits=2,
    )
    builder.feature_maps.append(first)
    return second


@register_step(3)
def add_pad(builder, x):
    padding = [
        [builder.sample_integer(0, 2) * builder.sample_bool(probability) for _ in range(2)]
        for probability in (0, 0.8, 0.8, 0.2)
    ]
    if builder.get_dtype(x) == "int8" and builder.sample_bool(0.1):
        value = builder.add_constant_like(builder.add_tensor_like(x, (1,)))
        return builder.add_op(
            "PADV2",
            [x, builder.add_constant(padding), value],
            builder.add_tensor_like(x, np.sum(padding, axis=1) + builder.get_shape(x)),
        )
    if builder.get_dtype(x) == "int8" and builder.sample_bool(0.15):
        padding = np.minimum(padding, np.array(builder.get_shape(x))[:, None] - 1).tolist()
        return builder.add_pad(x, padding, "MIRROR_PAD", mode=builder.choose_one("REFLECT", "SYMMETRIC"))
    y = builder.add_pad(x, padding)
    if min(builder.get_shape(y)[1:3]) < 3 or builder.sample_bool(0.4):
        return y
    stride = (builder.choose_one(1, 2),) * 2
    if builder.sample_bool(0.4):
        return builder.add_pool(builder.choose_one("MAX_POOL_2D", "AVERAGE_POOL_2D"), y, (3, 3), stride, "VALID")
    return builder.add_conv(y, window=((3, 3), stride, (1, 1), "VALID"))


@register_step(2)
def add_transpose(builder, x):
    order = builder.choose_one([0, 2, 1, 3], [0, 2, 1, 3], [0, 3, 1, 2], [0, 1, 3, 2], [0, 3, 2, 1])
    y = builder.add_transpose(x, order)
    if builder.sample_bool(0.4):
        return builder.add_transpose(
            builder.choose_one(add_activation, add_constant_arithmetic, add_crop)(builder, y),
            np.argsort(order).tolist(),
        )
    return y


@register_step(2)
def add_reshape(builder, x):
    n, h, w, c = builder.get_shape(x)
    factor = math.gcd(c, builder.choose_one(2, 3, 4))
    if builder.sample_bool(0.3):
        return builder.add_reshape(
            builder.add_transpose(builder.add_reshape(x, n * h, w, factor, -1), [0, 1, 3, 2]), n, h, w, c
        )
    return builder.add_reshape(
        x, n, *builder.choose_one((w, h, c), (h * w, 1, c), (1, h * w, c), (h, w * factor, -1), (h * factor, w, -1))
    )


@register_step(1, ("int8",))
def add_shuffle(builder, x):
    n, h, w, c = builder.get_shape(x)
    if c % 4 == 0 and builder.sample_bool(0.6):
        return builder.add_layout_op("DEPTH_TO_SPACE", x, [], (n, 2 * h, 2 * w, c // 4), blockSize=2)
    if h % 2 == w % 2 == 0:
        return builder.add_layout_op("SPACE_TO_DEPTH", x, [], (n, h // 2, w // 2, 4 * c), blockSize=2)
    return builder.add_layout_op("REVERSE_V2", x, [[builder.sample_integer(1, 3)]], builder.get_shape(x))


@register_step(1.5)
def add_large_window(builder, x):
    """Add a window that exceeds the size, stride or dilation limit of one NPU kernel."""
    _, h, w, depth = builder.get_shape(x)
    size, stride = (
        builder.choose_one(
            (builder.sample_integer(1, h + 2), builder.sample_integer(1, 3)),
            (builder.sample_integer(1, 12), builder.sample_integer(1, w + 2)),
        ),
        (1, 1),
    )
    stride = (
        (builder.sample_integer(1, 9), builder.sample_integer(1, 9))
        if builder.sample_bool(0.6) or builder.count_elements(x) > 5000
        else stride
    )
    padding = "VALID" if size[0] <= h and size[1] <= w and builder.sample_bool(0.5) else "SAME"
    if builder.sample_bool(0.4):
        return builder.add_pool(builder.choose_one("MAX_POOL_2D", "AVERAGE_POOL_2D"), x, size, stride, padding)
    window = builder.choose_one(
        (size, stride, (1, 1), padding),
        ((3, 2), (1, 1), (builder.sample_integer(3, 40), builder.sample_integer(1, 9)), "SAME"),
    )
    return (
        builder.add_conv(x, depth, window, depthwise=True)
        if builder.sample_bool(0.5)
        else builder.add_conv(x, window=window)
    )


@register_step(1.5)
def add_mutual_broadcast(builder, x):
    """Add a binary operator that broadcasts both operands."""
    parts = [
        builder.add_slice(x, (0, 0, 0, 0), [size if builder.sample_bool(0.6) else 1 for size in builder.get_shape(x)])
        for _ in range(2)
    ]
    return _add_arithmetic(builder, *parts)


@register_step(1.5, SIGNED_DTYPES)
def add_other_rank(builder, x):
    n, h, w, c = builder.get_shape(x)
    y = builder.add_reshape(x, *builder.choose_one((-1,), (n * h, -1), (-1, c), (n, h * w, c), (n * h, w, c)))
    y = builder.choose_one(
        add_activation, add_softmax, lambda builder, y: _add_arithmetic(builder, y, add_activation(builder, y))
    )(builder, y)
    if builder.sample_bool(0.4):
        y = builder.add_transpose(y, builder.rng.permutation(len(builder.get_shape(y))).tolist())
    return builder.add_reshape(y, n, h, w, c)


@register_step(1, ("int8",))
def add_pack_or_gather(builder, x):
    shape, axis = list(builder.get_shape(x)), builder.sample_integer(1, 3)
    count = shape.pop(axis)
    if count > 8:
        gather_indices = builder.rng.integers(0, count, builder.sample_integer(1, 8)).tolist()
        return builder.add_layout_op(
            "GATHER", x, [gather_indices], (*shape[:axis], len(gather_indices), *shape[axis:]), axis=axis
        )
    parts = builder.add_op(
        "UNPACK", [x], [builder.add_tensor_like(x, shape) for _ in range(count)], num=count, axis=axis
    )
    parts, axis = (
        [builder.choose_one(*parts) for _ in range(builder.sample_integer(2, 4))],
        builder.sample_integer(1, 3),
    )
    result = builder.add_tensor_like(x, (*shape[:axis], len(parts), *shape[axis:]))
    return builder.add_op("PACK", parts, result, valuesCount=len(parts), axis=axis)


@register_step(1, ("int8",))
def add_arg_reduction(builder, x):
    """Add an int32 ARG_MAX or ARG_MIN output, and return `x` unchanged."""
    shape, axis = list(builder.get_shape(x)), builder.choose_one(3, 3, 1, 2)
    shape.pop(axis)
    result = builder.add_tensor(shape, "int32")
    builder.extra_outputs.append(
        builder.add_op(
            builder.choose_one("ARG_MAX", "ARG_MIN"), [x, builder.add_constant(axis)], result, outputType="INT32"
        )
    )
    return x


@register_step(1, ("int8",))
def add_indexed_gather(builder, x):
    """Gather from `x` or from a constant table, with many constant indices or with those of an ARG_MAX of `x`."""
    shape, axis = builder.get_shape(x), builder.sample_integer(1, 3)
    max_count = max(1, min(shape[axis] * _get_max_growth(builder, x), 60))
    if builder.sample_bool(0.25):
        indices = builder.rng.integers(0, shape[axis], max_count).tolist()
        return builder.add_layout_op("GATHER", x, [indices], (*shape[:axis], max_count, *shape[axis + 1 :]), axis=axis)
    # Each row of `scores` gives one index below `shape[axis]`.
    scores = builder.add_reshape(x, -1, shape[axis])
    count, dtype = min(builder.get_shape(scores)[0], max_count), builder.choose_one("int32", "int64")
    scores = builder.add_slice(scores, (0, 0), (count, shape[axis]))
    indices = builder.add_op(
        "ARG_MAX", [scores, builder.add_constant(1)], builder.add_tensor((count,), dtype), outputType=dtype.upper()
    )
    if builder.sample_bool(0.3):
        shape, axis = (1, shape[axis], builder.sample_integer(1, 4), builder.sample_integer(1, 40)), 1
        scale, zero_point = builder.get_quantization(x)
        x = builder.add_constant(builder.rng.integers(-128, 128, shape), "int8", scale=scale, zero_point=zero_point)
    result = builder.add_tensor_like(x, (*shape[:axis], count, *shape[axis + 1 :]))
    return builder.add_op("GATHER", [x, indices], result, axis=axis)


@register_step(1, ("int8",))
def add_comparison_and_select(builder, x):
    if builder.get_quantization(x)[0] >= 1:  # TFLite compares only tensors with a scale below 1.
        return x
    other = builder.add_op("REVERSE_V2", [x, builder.add_constant([2])], builder.add_tensor_like(x))
    code = builder.choose_one("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    mask = builder.add_op(code, [x, other], builder.add_tensor(builder.get_shape(x), "bool"))
    if builder.sample_bool(0.3):
        mask = builder.add_op("LOGICAL_NOT", [mask], builder.add_tensor_like(mask))
    return builder.add_op("SELECT_V2", [mask, x, other], builder.add_tensor_like(x))


@register_step(1, SIGNED_DTYPES)
def add_recurrent(builder, x):
    depth, units, dtype = builder.get_shape(x)[3], builder.sample_integer(1, 20), builder.get_dtype(x)
    if not 1e-3 < builder.get_quantization(x)[0] * 256 ** (dtype == "int16") < 1:
        return x
    batch, steps = (
        min(builder.get_shape(x)[1], builder.choose_one(1, 1, 2)),
        min(builder.get_shape(x)[2], builder.sample_integer(1, 3)),
    )
    x = builder.add_reshape(builder.add_slice(x, (0, 0, 0, 0), (1, batch, steps, depth)), batch, steps, depth)
    weights = [builder.add_weights((units, size), scale=0.01 / math.sqrt(size)) for size in [depth] * 4 + [units] * 4]
    biases = [builder.add_bias(x, w, dtype="int32" if dtype == "int8" else "int64") for w in weights[:4]]
    hidden = builder.add_tensor(
        (batch, units), dtype, *(1 / 128, -3) if dtype == "int8" else (1 / 30000, 0), variable=True
    )
    cell = builder.add_tensor((batch, units), "int16", 2.0 ** -builder.sample_integer(9, 15), variable=True)
    inputs = [x, *weights, None, None, None, *biases, None, None, hidden, cell, *[None] * 4]
    y = builder.add_op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        inputs,
        builder.add_tensor_like(hidden, (batch, steps, units)),
        fusedActivationFunction="TANH",
    )
    return builder.add_reshape(y, 1, batch, steps, units)


@register_step(1, ("int8",))
def add_cpu_fallback(builder, x):
    if builder.sample_bool(0.5):
        return builder.add_unary("L2_NORMALIZATION", x)
    dequantized = builder.add_op("DEQUANTIZE", [x], builder.add_tensor(builder.get_shape(x), "float32"))
    if builder.sample_bool(0.3):  # A pointwise function of 8-bit values becomes a table.
        result = builder.add_op("NEG", [dequantized], builder.add_tensor_like(dequantized))
    else:
        offsets = builder.add_constant(builder.rng.uniform(-0.5, 0.5, builder.get_shape(x)[-1]).astype(np.float32))
        result = builder.add_op("SUB", [offsets, dequantized], builder.add_tensor_like(dequantized))
    return builder.add_op("QUANTIZE", [result], builder.add_tensor_like(x))


@register_step(1, ("int8", "int16"))
def add_masked_fill(builder, x):
    mask = builder.add_constant(builder.rng.random(builder.get_shape(x)[builder.sample_integer(1, 3) :]) < 0.5)
    return builder.add_op(
        "SELECT_V2", [mask, x, builder.add_op("NEG", [x], builder.add_tensor_like(x))], builder.add_tensor_like(x)
    )


@register_step(1, ("int8",))
def add_many_term_sum(builder, x):
    shape, scale = builder.get_shape(x), builder.get_quantization(x)[0]
    if builder.sample_bool(0.5):
        terms = [
            x,
            *(builder.requantize_like(builder.add_conv(x, shape[3]), x) for _ in range(builder.sample_integer(1, 2))),
        ]
        return builder.add_op("ADD_N", terms, builder.add_random_tensor(shape, "int8", 2 * scale))
    axis = builder.sample_integer(1, 3)
    x = builder.add_slice(x, (0, 0, 0, 0), [min(size, 14) for size in shape])  # Longer sums overflow in the reference.
    options = {"exclusive": builder.sample_bool(0.3), "reverse": builder.sample_bool(0.3)}
    return builder.add_op(
        "CUMSUM",
        [x, builder.add_constant(axis)],
        builder.add_random_tensor(builder.get_shape(x), "int8", 3 * scale),
        **options,
    )


@register_step(1, SIGNED_DTYPES)
def add_update_slice(builder, x):
    shape = [builder.sample_integer(1, size) if builder.sample_bool(0.5) else size for size in builder.get_shape(x)]
    update = builder.requantize_like(builder.add_unary("TANH", builder.add_slice(x, (0, 0, 0, 0), shape)), x)
    start = builder.add_constant(builder.rng.integers(-1, builder.get_shape(x)).tolist())
    return builder.add_op("DYNAMIC_UPDATE_SLICE", [x, update, start], builder.add_tensor_like(x))


@register_step(1, SIGNED_DTYPES)
def add_control_flow(builder, x):
    """Add a loop with a fixed trip count, or a composite, around a convolution."""

    def add_layer(y):
        return builder.requantize_like(builder.add_conv(y, builder.get_shape(y)[3]), y)

    def add_counter_op(code, counter, operand, dtype):
        return builder.add_op(code, [counter, builder.add_constant(operand)], builder.add_tensor((), dtype))

    if builder.sample_bool(0.3):
        decomposition = builder.add_subgraph(lambda y: [add_layer(y)], x)
        return builder.add_op(
            "STABLEHLO_COMPOSITE",
            [x],
            builder.add_tensor_like(x),
            name="layer",
            decompositionSubgraphIndex=decomposition,
        )
    values = [builder.add_constant(0), x]
    condition = builder.add_subgraph(
        lambda i, _: [add_counter_op("LESS", i, builder.sample_integer(1, 3), "bool")], *values
    )
    body = builder.add_subgraph(lambda i, y: [add_counter_op("ADD", i, 1, "int32"), add_layer(y)], *values)
    results = [builder.add_tensor_like(value) for value in values]
    return builder.add_op("WHILE", values, results, condSubgraphIndex=condition, bodySubgraphIndex=body)[1]


@register_step(0.5, ("int8", "uint8"))
def add_division(builder, x):
    """Divide by values from 0.5 to 1. The scale of the result is small enough for the reference's shifts."""
    shape, dtype, (scale, _) = builder.get_shape(x), builder.get_dtype(x), builder.get_quantization(x)
    divisors = builder.add_unary("LOGISTIC", builder.add_unary("LOGISTIC", x))
    result = builder.add_tensor(shape, dtype, scale * builder.rng.uniform(1, 2), builder.sample_integer(0, 127))
    return builder.add_op("DIV", [x, divisors], result)


@register_step(0.3, ("int8",))
def add_top_k(builder, x):
    *outer, depth = builder.get_shape(x)
    shape = (*outer, builder.sample_integer(1, min(depth, 5)))
    results = [builder.add_tensor_like(x, shape), builder.add_tensor(shape, "int32")]
    values, indices = builder.add_op("TOPK_V2", [x, builder.add_constant(shape[-1])], results)
    builder.extra_outputs.append(indices)
    return values


@register_step(0, SIGNED_DTYPES)
def add_state(builder, x):
    """Add a delay line, a running sum, or the feature map of the previous run."""
    shape, name, kind = (
        list(builder.get_shape(x)),
        f"state{len(builder.variables)}",
        builder.choose_one("line", "line", "sum", "previous"),
    )
    axis = builder.choose_one(1, 1, 2, 3)
    if kind == "line":
        shape[axis] = builder.sample_integer(1, 4)
    builder.variables[name] = builder.rng.integers(-100, 100, shape).astype(builder.get_dtype(x))
    handle = builder.add_resource_handle(name)
    old = builder.add_op("READ_VARIABLE", [handle], builder.add_tensor_like(x, shape))
    if kind == "line":
        result = builder.add_concat([old, x], axis)
        new = builder.add_slice(result, np.subtract(builder.get_shape(result), shape).tolist(), shape)
    else:
        result = builder.add_op("ADD", [old, x], builder.add_tensor_like(x))
        new = result if kind == "sum" else x
    builder.add_op("ASSIGN_VARIABLE", [handle, new], [])
    return result
