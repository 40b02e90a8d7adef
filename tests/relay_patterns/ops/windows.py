"""Adds one convolution, matmul, pooling, reduction or resize to a test model, with its own input."""

import math

import numpy as np

from tests.models import TfliteBuilder, assert_exact
from tir_passes.hardware.registry import ARCHITECTURES

TYPES = ("int8", "uint8", "int16")
ACTIVATIONS = ("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")


def select_accelerator(seed):
    return list(ARCHITECTURES)[seed % len(ARCHITECTURES)]


def assert_random_exact(add_layer, dtype, count=3):
    for index in range(count):
        seed = index * len(TYPES) + TYPES.index(dtype)
        builder = TfliteBuilder(seed)
        assert_exact(
            builder.serialize_model(add_layer(builder, dtype)),
            select_accelerator(seed + len(add_layer.__name__)),
            runs=1,
        )


def assert_case_exact(cases, name):
    builder = TfliteBuilder()
    assert_exact(builder.serialize_model(cases[name](builder)), select_accelerator(list(cases).index(name)), runs=1)


def assert_cpu_fallback(add_layer, reason):
    builder = TfliteBuilder()
    [cpu_op] = assert_exact(builder.serialize_model(add_layer(builder)), on_npu=False, runs=1).report["cpu_ops"]
    assert reason in str(cpu_op["reasons"])


def sample_pair(builder, low, high):
    return tuple(builder.rng.integers(low, high + 1, 2).tolist())


def sample_zero_point(builder, dtype):
    return {"int8": builder.rng.integers(-60, 60), "uint8": builder.rng.integers(70, 190), "int16": 0}[dtype]


def add_feature_map(builder, shape, dtype):
    scale = builder.rng.uniform(0.01, 0.05) / (256 if dtype == "int16" else 1)
    return builder.add_input(shape, dtype, scale=scale, zero_point=sample_zero_point(builder, dtype))


def get_scale(builder, tensor):
    return float(builder.graph.tensors[tensor].quantization.scale[0])


def _add_output(builder, shape, dtype, scale):
    return builder.add_tensor(
        shape, dtype, scale=scale * builder.rng.uniform(0.8, 1.6), zero_point=sample_zero_point(builder, dtype)
    )


def _add_weighted_operands(builder, x, dtype, kernel, axis, term_count, shape, bias="default", per_channel=True):
    """Add weights, a bias, and an output whose range fits sums of `term_count` products."""
    unsigned = dtype == "uint8"
    weights = builder.add_weights(
        kernel,
        "uint8" if unsigned else "int8",
        scale=builder.rng.uniform(0.01, 0.02) / math.sqrt(term_count),
        zero_point=builder.rng.integers(120, 136) if unsigned else 0,
        axis=axis if per_channel and not unsigned else None,
    )
    if bias == "default":
        bias = "int64" if dtype == "int16" else "int32"
    output = _add_output(
        builder, shape, dtype, get_scale(builder, x) * get_scale(builder, weights) * 150 * math.sqrt(term_count)
    )
    return weights, bias and builder.add_bias(x, weights, kernel[axis], bias), output


def compute_output_extents(shape, size, stride, dilation, padding):
    margins = [0 if padding == "SAME" else (k - 1) * d for k, d in zip(size, dilation, strict=True)]
    return [-(-(n - margin) // s) for n, margin, s in zip(shape[1:3], margins, stride, strict=True)]


def _make_window_options(stride, padding, activation):
    return {"strideH": stride[0], "strideW": stride[1], "padding": padding, "fusedActivationFunction": activation}


def add_conv(
    builder,
    shape,
    channels,
    size,
    stride=(1, 1),
    dilation=(1, 1),
    padding="SAME",
    groups=1,
    dtype="int8",
    activation="NONE",
    depthwise=False,
    bias="default",
):
    x, depth = add_feature_map(builder, shape, dtype), 1 if depthwise else shape[3] // groups
    kernel, axis = ((1, *size, channels), 3) if depthwise else ((channels, *size, depth), 0)
    output_shape = (shape[0], *compute_output_extents(shape, size, stride, dilation, padding), channels)
    weights, bias, output = _add_weighted_operands(
        builder, x, dtype, kernel, axis, math.prod(size) * depth, output_shape, bias
    )
    options = _make_window_options(stride, padding, activation) | {
        "dilationHFactor": dilation[0],
        "dilationWFactor": dilation[1],
    }
    if depthwise:
        return builder.add_op(
            "DEPTHWISE_CONV_2D", [x, weights, bias], output, depthMultiplier=channels // shape[3], **options
        )
    return builder.add_op("CONV_2D", [x, weights, bias], output, **options)


def add_transposed_conv(
    builder, output_shape, depth, size, stride, padding="SAME", dtype="int8", activation="NONE", bias="default"
):
    x = add_feature_map(
        builder, (output_shape[0], *compute_output_extents(output_shape, size, stride, (1, 1), padding), depth), dtype
    )
    term_count = depth * max(1, math.prod(size) // math.prod(stride))
    weights, bias, output = _add_weighted_operands(
        builder, x, dtype, (output_shape[3], *size, depth), 0, term_count, output_shape, bias
    )
    inputs = [builder.add_constant(output_shape), weights, x, *([] if bias is None else [bias])]
    return builder.add_op("TRANSPOSE_CONV", inputs, output, **_make_window_options(stride, padding, activation))


def add_dense(builder, shape, channels, dtype="int8", activation="NONE", keep_dims=False, variable=False, **operands):
    x, depth = add_feature_map(builder, shape, dtype), shape[-1]
    output_shape = (*shape[:-1], channels) if keep_dims else (math.prod(shape[:-1]), channels)
    weights, bias, output = _add_weighted_operands(
        builder, x, dtype, (channels, depth), 0, depth, output_shape, **operands
    )
    if variable:
        builder.graph.tensors[weights].buffer = 0
        builder.graph.inputs.append(weights)
    return builder.add_op(
        "FULLY_CONNECTED", [x, weights, bias], output, fusedActivationFunction=activation, keepNumDims=keep_dims
    )


def add_matmul(builder, left, right, dtype="int8", adjoint=(False, False), constant=False):
    """Add a BATCH_MATMUL. `left` and `right` are the operand shapes after any transposition."""
    shapes = [(*s[:-2], s[-1], s[-2]) if swap else s for s, swap in zip((left, right), adjoint, strict=True)]
    x = add_feature_map(builder, shapes[0], dtype)
    y = builder.add_weights(shapes[1], dtype) if constant else add_feature_map(builder, shapes[1], dtype)
    output_shape = (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
    typical_magnitude = 150 * math.sqrt(left[-1]) * (256 if dtype == "int16" else 1)
    output = _add_output(
        builder, output_shape, dtype, get_scale(builder, x) * get_scale(builder, y) * typical_magnitude
    )
    return builder.add_op("BATCH_MATMUL", [x, y], output, adjX=adjoint[0], adjY=adjoint[1])


def add_pool(builder, code, shape, size, stride=(1, 1), padding="SAME", dtype="int8", activation="NONE"):
    x = add_feature_map(builder, shape, dtype)
    output = builder.add_tensor_like(
        x, (shape[0], *compute_output_extents(shape, size, stride, (1, 1), padding), shape[3])
    )
    return builder.add_op(
        code,
        [x],
        output,
        filterHeight=size[0],
        filterWidth=size[1],
        **_make_window_options(stride, padding, activation),
    )


def add_reduction(builder, code, shape, axes, keep_dims=False, dtype="int8"):
    reduced = {axis % len(shape) for axis in axes}
    output_shape = [
        1 if axis in reduced else size for axis, size in enumerate(shape) if keep_dims or axis not in reduced
    ]
    x, count = add_feature_map(builder, shape, dtype), math.prod(shape[axis] for axis in reduced)
    if count > 16:  # The mean of many random values is near mid-range, so a zero-point offset would saturate.
        builder.graph.tensors[x].quantization.zeroPoint[:] = 128 if dtype == "uint8" else 0
    spread = math.sqrt(count) * (1 + math.sqrt(count) / 100)
    scale = get_scale(builder, x) * spread / (count if code == "MEAN" else 1)
    output = (
        _add_output(builder, output_shape, dtype, scale)
        if code in ("MEAN", "SUM")
        else builder.add_tensor_like(x, output_shape)
    )
    return builder.add_op(code, [x, builder.add_constant(axes)], output, keepDims=keep_dims)


def add_resize(builder, code, shape, size, corners="", dtype="int8"):
    x = add_feature_map(builder, shape, dtype)
    options = {"alignCorners": corners == "aligned", "halfPixelCenters": corners == "centred"}
    return builder.add_op(
        code, [x, builder.add_constant(size)], builder.add_tensor_like(x, (shape[0], *size, shape[3])), **options
    )


def sample_window(builder, limits=(5, 6, 1)):
    """Return an input shape, a size, stride and dilation bounded by `limits`, and a padding."""
    size, stride, dilation = (sample_pair(builder, 1, limit) for limit in limits)
    padding = str(builder.rng.choice(["SAME", "VALID"]))
    min_extents = [1 if padding == "SAME" else (k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    extents = [int(n + builder.rng.integers(0, 14)) for n in min_extents]
    return (
        (int(builder.rng.choice([1, 1, 1, 2])), *extents, int(builder.rng.integers(1, 20))),
        size,
        stride,
        dilation,
        padding,
    )


def add_random_conv(builder, dtype):
    shape, size, stride, dilation, padding = sample_window(builder, (5, 6, int(builder.rng.choice([1, 2, 7]))))
    groups = 1 if dtype == "uint8" else int(builder.rng.choice([1, 1, 2, 5]))
    shape = (*shape[:3], max(1, shape[3] // groups) * groups)
    channels = groups * int(builder.rng.integers(1, 20 // groups))
    bias = str(builder.rng.choice(["int32", "int64"])) if dtype == "int16" else "int32"
    activation = str(builder.rng.choice(ACTIVATIONS))
    return add_conv(builder, shape, channels, size, stride, dilation, padding, groups, dtype, activation, bias=bias)


def add_random_depthwise(builder, dtype):
    shape, *window = sample_window(builder, (5, 6, int(builder.rng.choice([1, 2, 7]))))
    channels, activation = shape[3] * int(builder.rng.choice([1, 1, 2, 3])), str(builder.rng.choice(ACTIVATIONS))
    return add_conv(builder, shape, channels, *window, dtype=dtype, activation=activation, depthwise=True)


def add_random_transposed_conv(builder, dtype):
    shape, size, stride, _, padding = sample_window(builder, (6, 4, 1))
    bias, activation = builder.rng.choice(["default", None]), str(builder.rng.choice(ACTIVATIONS))
    return add_transposed_conv(
        builder, shape, int(builder.rng.integers(1, 20)), size, stride, padding, dtype, activation, bias
    )


def add_random_dense(builder, dtype):
    shape = (*builder.rng.integers(1, 5, builder.rng.integers(1, 4)).tolist(), int(builder.rng.integers(1, 70)))
    keep_dims, per_channel, variable = (builder.rng.random(3) < 0.4).tolist()
    bias = builder.rng.choice(["default", "int32", None])
    channels, activation = int(builder.rng.integers(1, 20)), str(builder.rng.choice(ACTIVATIONS))
    variable = variable and dtype != "int16"
    return add_dense(
        builder,
        shape,
        channels,
        dtype,
        activation,
        keep_dims,
        variable,
        bias=bias,
        per_channel=per_channel and not variable,
    )


def add_random_matmul(builder, dtype):
    rows, depth, columns = builder.rng.integers(1, 12, 3).tolist()
    batches = [((), ()), ((3,), (3,)), ((2, 2), (2, 2)), ((2,), ()), ((), (2,)), ((2, 1), (3,))][
        builder.rng.integers(6)
    ]
    *adjoint, constant = (builder.rng.random(3) < 0.4).tolist()
    return add_matmul(builder, (*batches[0], rows, depth), (*batches[1], depth, columns), dtype, adjoint, constant)


def add_random_pool(builder, dtype):
    shape, size, stride, _, padding = sample_window(
        builder, (int(builder.rng.choice([4, 11])), int(builder.rng.choice([2, 6])), 1)
    )
    code, activation = str(builder.rng.choice(["MAX_POOL_2D", "AVERAGE_POOL_2D"])), str(builder.rng.choice(ACTIVATIONS))
    return add_pool(builder, code, shape, size, stride, padding, dtype, activation)


def add_random_reduction(builder, dtype):
    shape = tuple(builder.rng.integers(1, 10, builder.rng.integers(1, 5)).tolist())
    axes = builder.rng.integers(-len(shape), len(shape), builder.rng.integers(1, 4)).tolist()
    code = str(builder.rng.choice(["MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"]))
    return add_reduction(builder, code, shape, axes, bool(builder.rng.integers(2)), dtype)


def add_random_resize(builder, dtype):
    shape = (int(builder.rng.choice([1, 1, 2])), *sample_pair(builder, 1, 6), int(builder.rng.integers(1, 20)))
    code = str(builder.rng.choice(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"]))
    corners = str(builder.rng.choice(["", "aligned", "centred"]))
    if builder.rng.random() < 0.3 and (dtype == "int8" or code != "RESIZE_BILINEAR"):
        return add_resize(builder, code, shape, sample_pair(builder, 1, 14), corners, dtype)
    factors = builder.rng.choice([1, 2, 2, 4, 8], 2) if builder.rng.integers(2) else [builder.rng.choice([2, 4, 8])] * 2
    size = [int((n - 1) * f + 1 if corners == "aligned" else n * f) for n, f in zip(shape[1:3], factors, strict=True)]
    return add_resize(builder, code, shape, size, corners, dtype)
