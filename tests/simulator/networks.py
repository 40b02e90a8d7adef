"""Small models that together make Vela use every kind of kernel."""

import math

import numpy as np

from tests.models import TfliteBuilder


def _get_zero_point(dtype, zero_point):
    return {"int8": zero_point, "uint8": 128 + zero_point, "int16": 0}[dtype]


def add_input(model, shape, dtype, scale=0.05):
    return model.add_input(shape, dtype, scale / (256 if dtype == "int16" else 1), _get_zero_point(dtype, 3))


def add_output(model, shape, dtype, scale):
    return model.add_tensor(shape, dtype, scale / (256 if dtype == "int16" else 1), _get_zero_point(dtype, -5))


def add_convolution(model, x, dtype, window, depth=None, stride=1, dilation=(1, 1), bias=None):
    """Add a convolution, which is depthwise if `depth` is None."""
    _, h, w, c = model.get_shape(x)
    shape, axis = ((depth, *window, c), 0) if depth else ((1, *window, c), 3)
    scale = 1 / (80 * math.sqrt(math.prod(window) * (c if depth else 1)))
    if dtype == "uint8":
        weights = model.add_weights(shape, dtype, scale, zero_point=120)
    else:
        weights = model.add_weights(shape, scale=scale, axis=axis)
    biases = model.add_bias(x, weights, depth or c, bias or ("int64" if dtype == "int16" else "int32"))
    y = add_output(model, (1, -(-h // stride), -(-w // stride), depth or c), dtype, 0.07)
    options = {"strideH": stride, "strideW": stride, "dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
    if depth:
        return model.add_op("CONV_2D", [x, weights, biases], y, **options)
    return model.add_op("DEPTHWISE_CONV_2D", [x, weights, biases], y, depthMultiplier=1, **options)


def build_convolution_chain(model, dtype):
    """Build a chain that is large enough for Vela to cascade it and to stream its weights by DMA."""
    x = add_convolution(model, add_input(model, (1, 48, 40, 3), dtype), dtype, (3, 3), 37)
    x = add_convolution(model, x, dtype, (3, 3), stride=2)
    return [add_convolution(model, add_convolution(model, x, dtype, (1, 1), 70), dtype, (3, 3), 9, stride=3)]


def build_large_windows(model, dtype, last_bias="int32"):
    x = add_input(model, (1, 13, 14, 19), dtype)
    return [
        add_convolution(model, x, dtype, (9, 11), 5),
        add_convolution(model, x, dtype, (10, 3)),
        add_convolution(model, x, dtype, (5, 6), 1, dilation=(2, 1)),
        add_convolution(model, x, dtype, (3, 5), dilation=(1, 2)),
        add_convolution(model, add_input(model, (1, 9, 9, 64), dtype), dtype, (9, 2), 20, bias=last_bias),
    ]


def build_pools(model, dtype):
    x = add_input(model, (1, 9, 12, 21), dtype)

    def add_pool(code, size, stride, padding, extents):
        options = {"filterHeight": size, "filterWidth": size, "strideH": stride, "strideW": stride}
        return model.add_op(code, [x], model.add_tensor_like(x, (1, *extents, 21)), padding=padding, **options)

    return [
        add_pool("MAX_POOL_2D", 3, 2, "SAME", (5, 6)),
        add_pool("AVERAGE_POOL_2D", 2, 2, "VALID", (4, 6)),
        add_pool("AVERAGE_POOL_2D", 4, 1, "SAME", (9, 12)),
    ]


def build_arithmetic(model, dtype):
    shape = (1, 6, 7, 18)
    x, same = add_input(model, shape, dtype), add_input(model, shape, dtype)
    row, channels = add_input(model, (1, 1, 7, 1), dtype, 0.02), add_input(model, (1, 1, 1, 18), dtype, 0.09)
    pairs = [("ADD", x, same), ("ADD", x, row), ("SUB", channels, x), ("SUB", row, x), ("SUB", x, channels)]
    results = [model.add_op(code, [a, b], add_output(model, shape, dtype, 0.11)) for code, a, b in pairs]
    results += [model.add_op(code, [x, same], model.add_tensor_like(x)) for code in ("MINIMUM", "MAXIMUM")]
    if dtype != "int16":  # where Vela's multiplier is not exact
        results.append(model.add_op("MUL", [x, channels], add_output(model, shape, dtype, 0.4)))
    return results


def build_activations(model, dtype):
    """Build activations on every input value. For int16, Vela uses the NPU's built-in functions."""
    bits = np.iinfo(dtype).bits
    x = model.add_input((1, 2 ** (bits - 8), 16, 16), dtype, 2.0 ** (4 - bits))
    zero_point = -128 if dtype == "int8" else 0
    return [
        model.add_op("TANH", [x], model.add_tensor(model.get_shape(x), dtype, 2.0 ** (1 - bits))),
        model.add_op("LOGISTIC", [x], model.add_tensor(model.get_shape(x), dtype, 2.0 ** -min(bits, 15), zero_point)),
        model.add_op("ABS", [x], model.add_tensor_like(x)),
    ]


def build_softmax(model, dtype):
    scale, zero_point = (2**-8, -128) if dtype == "int8" else (2**-15, 0)
    return [
        model.add_op(
            "SOFTMAX",
            [add_input(model, (6, 37), dtype, 0.03)],
            model.add_tensor((6, 37), dtype, scale, zero_point),
            beta=1.0,
        )
    ]


def build_data_movement(model, dtype):
    x = add_input(model, (1, 5, 6, 7), dtype)
    size, doubled = model.add_constant([10, 12]), (1, 10, 12, 7)
    weights = model.add_weights((4, 3, 3, 7), scale=0.002, axis=0)
    transpose_conv_inputs = [model.add_constant([1, 10, 12, 4]), weights, x, model.add_bias(x, weights)]
    return [
        model.add_op("RESIZE_NEAREST_NEIGHBOR", [x, size], model.add_tensor_like(x, doubled)),
        model.add_op("RESIZE_BILINEAR", [x, size], model.add_tensor_like(x, doubled), halfPixelCenters=True),
        model.add_op(
            "TRANSPOSE_CONV",
            transpose_conv_inputs,
            add_output(model, (1, 10, 12, 4), dtype, 0.07),
            strideH=2,
            strideW=2,
        ),
        model.add_op("TRANSPOSE", [x, model.add_constant([0, 2, 1, 3])], model.add_tensor_like(x, (1, 6, 5, 7))),
        model.add_op(
            "MIRROR_PAD",
            [x, model.add_constant([[0, 0], [2, 2], [3, 1], [0, 0]])],
            model.add_tensor_like(x, (1, 9, 10, 7)),
            mode="REFLECT",
        ),
    ]


CASES = [
    *(
        (network, dtype)
        for network in (build_convolution_chain, build_pools, build_arithmetic)
        for dtype in ("int8", "uint8", "int16")
    ),
    *(
        (network, dtype)
        for network in (build_large_windows, build_activations, build_softmax)
        for dtype in ("int8", "int16")
    ),
    (build_data_movement, "int8"),
]


def build_model(network, dtype="int8"):
    model = TfliteBuilder()
    return model.serialize_model(*network(model, dtype))
