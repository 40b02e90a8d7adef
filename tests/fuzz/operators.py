"""Adds valid quantized operators with random parameters. Scales are chosen to preserve dynamic range."""

import math

import numpy as np

from tests.models import TfliteBuilder
from tests.relay_patterns.ops.windows import compute_output_extents
from tvm_npu.frontends.tflite import file

MAX_ELEMENT_COUNT = 40_000
_MAX_MAC_COUNT = 1_500_000
_FIXED_RANGES = {"LOGISTIC": (0, 1), "SOFTMAX": (0, 1), "TANH": (-1, 1), "L2_NORMALIZATION": (-1, 1)}


class RandomNetworkBuilder(TfliteBuilder):
    """`feature_maps` holds the 4D tensors. `extreme_value_rate` is the rate of extreme quantization."""

    def __init__(self, seed, extreme_value_rate=0):
        super().__init__(seed)
        self.extreme_value_rate = extreme_value_rate
        self.feature_maps, self.extra_outputs, self.variables = [], [], {}

    def choose_one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def sample_integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def sample_bool(self, probability):
        return self.rng.random() < probability

    def get_dtype(self, x):
        return file.TYPES[self.graph.tensors[x].type]

    def get_quantization(self, x):
        quantization = self.graph.tensors[x].quantization
        return float(quantization.scale[0]), int(quantization.zeroPoint[0])

    def count_elements(self, x):
        return math.prod(self.get_shape(x))

    def add_random_tensor(self, shape, dtype, scale=None, mostly_positive=False):
        """Add a tensor with a scale near `scale`. With `mostly_positive`, its zero point is usually minimal."""
        if scale is None:
            scale = (
                0.04
                / (256 if dtype == "int16" else 1)
                * (10 ** self.rng.uniform(-3, 3)) ** self.sample_bool(self.extreme_value_rate)
            )
        scale *= (
            2 ** self.rng.uniform(-4, 4) if self.sample_bool(self.extreme_value_rate) else self.rng.uniform(0.8, 1.25)
        )
        if self.sample_bool(0.1):
            scale = 2.0 ** round(math.log2(scale))
        zero_point = (
            self.choose_one(-128, -127, 0, 126, 127)
            if self.sample_bool(self.extreme_value_rate)
            else self.sample_integer(-30, 30)
        )
        zero_point = -128 if mostly_positive and self.sample_bool(0.7) else zero_point
        return self.add_tensor(shape, dtype, scale, {"int8": zero_point, "uint8": zero_point + 128, "int16": 0}[dtype])

    def add_constant_like(self, tensor):
        """Add a random constant with the shape, type and quantization of `tensor`."""
        (scale, zero_point), dtype = self.get_quantization(tensor), self.get_dtype(tensor)
        return self.add_weights(self.get_shape(tensor), dtype, scale, zero_point)

    def choose_activation(self):
        return self.choose_one("NONE", "NONE", "NONE", "RELU", "RELU", "RELU6", "RELU_N1_TO_1")

    def _add_weighted_operands(self, x, kernel, axis, term_count, shape, activation, per_channel=True):
        """Add and return the weights, the bias and the output tensor."""
        dtype, (scale, zero_point) = self.get_dtype(x), self.get_quantization(x)
        result = self.add_random_tensor(shape, dtype, mostly_positive=activation in ("RELU", "RELU6"))
        offset = abs(zero_point - 128 * (dtype == "uint8"))
        gain = 2 ** self.rng.uniform(-6, 5) if self.sample_bool(self.extreme_value_rate) else 1 + offset / 200
        weight_scale = self.get_quantization(result)[0] / (scale * 73 * math.sqrt(term_count) * gain)
        if dtype == "uint8":
            zero_point = (
                self.choose_one(0, 255)
                if self.sample_bool(self.extreme_value_rate / 2)
                else self.sample_integer(125, 130)
            )
            weights = self.add_weights(kernel, dtype, weight_scale, zero_point)
        else:
            weights = self.add_weights(
                kernel, scale=weight_scale, axis=axis if per_channel and self.sample_bool(0.8) else None
            )
        if self.sample_bool(0.2):  # Prune the weights, because the encoder treats zero runs differently.
            buffer = self.model.buffers[-1]
            buffer.data = np.where(
                self.rng.random(buffer.data.size) < 0.6, self.get_quantization(weights)[1], buffer.data
            )
            buffer.data = buffer.data.astype(np.uint8)
        limit = int(
            1000
            * math.sqrt(term_count)
            * (256 if dtype == "int16" else 1)
            * 30 ** self.sample_bool(self.extreme_value_rate)
        )
        return weights, self.add_bias(x, weights, kernel[axis], "int64" if dtype == "int16" else "int32", limit), result

    def get_operand_data(self, operand):
        """Return a writable view of constant input `operand` of the last operator."""
        tensor = self.graph.tensors[self.graph.operators[-1].inputs[operand]]
        buffer = self.model.buffers[tensor.buffer]
        buffer.data = buffer.data.copy()
        return buffer.data.view(file.TYPES[tensor.type]).reshape(tensor.shape)

    def prune_channels(self, axis, channels):
        """Zero the last operator's weights for `channels` along `axis`, as weight decay does."""
        self.get_operand_data(1).swapaxes(0, axis)[channels] = self.get_quantization(
            self.graph.operators[-1].inputs[1]
        )[1]

    def choose_window(self, x, allow_dilation=True):
        """Return a random size, stride, dilation and padding that are valid for `x`."""
        size, stride, dilation = (self.choose_one(1, 3, 3, 3, 2, 5),) * 2, (self.choose_one(1, 1, 1, 2),) * 2, (1, 1)
        if self.sample_bool(0.25):
            size, stride = (
                (self.sample_integer(1, 9), self.sample_integer(1, 9)),
                (self.sample_integer(1, 4), self.sample_integer(1, 4)),
            )
        if allow_dilation and self.sample_bool(0.15):
            dilation = self.choose_one((2, 2), (2, 1), (1, 2), (3, 3), (4, 1))
        fits = min(compute_output_extents(self.get_shape(x), size, stride, dilation, "VALID")) > 0
        return size, stride, dilation, "VALID" if fits and self.sample_bool(0.3) else "SAME"

    def add_conv(self, x, channels=None, window=((1, 1), (1, 1), (1, 1), "SAME"), depthwise=False, groups=1):
        (n, _, _, depth), (size, stride, dilation, padding) = self.get_shape(x), window
        h, w = compute_output_extents(self.get_shape(x), *window)
        term_count, activation = math.prod(size) * (1 if depthwise else depth // groups), self.choose_activation()
        if channels is None:
            max_channels = min(MAX_ELEMENT_COUNT, _MAX_MAC_COUNT // term_count) // (n * h * w * groups)
            channels = groups * max(
                1, min(max_channels, self.choose_one(1, 3, 4, 8, 8, 16, 16, 24, 32, self.sample_integer(1, 70)))
            )
        kernel, axis = ((1, *size, channels), 3) if depthwise else ((channels, *size, depth // groups), 0)
        weights, bias, result = self._add_weighted_operands(
            x, kernel, axis, term_count, (n, h, w, channels), activation
        )
        options = _make_window_options(stride, padding, activation)
        options |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
        if depthwise:
            options["depthMultiplier"] = channels // depth
        return self.add_op("DEPTHWISE_CONV_2D" if depthwise else "CONV_2D", [x, weights, bias], result, **options)

    def add_transposed_conv(self, x, size, stride, padding, channels):
        (n, *extents, depth), activation = self.get_shape(x), self.choose_activation()
        output_extents = [
            e * s + (max(k - s, 0) if padding == "VALID" else 0) for e, k, s in zip(extents, size, stride, strict=True)
        ]
        shape, term_count = (n, *output_extents, channels), depth * max(1, math.prod(size) // math.prod(stride))
        weights, bias, result = self._add_weighted_operands(
            x, (channels, *size, depth), 0, term_count, shape, activation
        )
        operands = [self.add_constant(shape), weights, x, bias]
        return self.add_op("TRANSPOSE_CONV", operands, result, **_make_window_options(stride, padding, activation))

    def add_dense(self, x, channels):
        (rows, depth), activation = self.get_shape(x), self.choose_activation()
        per_channel = self.sample_bool(0.3)
        weights, bias, result = self._add_weighted_operands(
            x, (channels, depth), 0, depth, (rows, channels), activation, per_channel
        )
        return self.add_op("FULLY_CONNECTED", [x, weights, bias], result, fusedActivationFunction=activation)

    def add_pool(self, code, x, size, stride, padding):
        n, _, _, depth = self.get_shape(x)
        result = self.add_tensor_like(
            x, (n, *compute_output_extents(self.get_shape(x), size, stride, (1, 1), padding), depth)
        )
        options = _make_window_options(stride, padding, self.choose_one("NONE", "NONE", self.choose_activation()))
        return self.add_op(code, [x], result, filterHeight=size[0], filterWidth=size[1], **options)

    def add_reduction(self, code, x, axes):
        shape = [1 if axis in axes else size for axis, size in enumerate(self.get_shape(x))]
        scale = self.get_quantization(x)[0] * (self.count_elements(x) / math.prod(shape) if code == "SUM" else 1)
        rescales = code == "SUM" or (code == "MEAN" and self.sample_bool(0.7))
        result = (
            self.add_random_tensor(shape, self.get_dtype(x), 0.7 * scale)
            if rescales
            else self.add_tensor_like(x, shape)
        )
        return self.add_op(code, [x, self.add_constant(axes)], result, keepDims=True)

    def add_resize(self, code, x, size, corners=""):
        n, _, _, depth = self.get_shape(x)
        options = {"alignCorners": corners == "aligned", "halfPixelCenters": corners == "centred"}
        return self.add_op(code, [x, self.add_constant(size)], self.add_tensor_like(x, (n, *size, depth)), **options)

    def add_binary(self, code, a, b):
        shape, dtype = np.broadcast_shapes(self.get_shape(a), self.get_shape(b)), self.get_dtype(a)
        if code in ("MAXIMUM", "MINIMUM"):
            return self.add_op(code, [a, self.requantize_like(b, a)], self.add_tensor_like(a, shape))
        (a_scale, _), (b_scale, _), typical_magnitude = (
            self.get_quantization(a),
            self.get_quantization(b),
            100 * 256 ** (dtype == "int16"),
        )
        if code == "SQUARED_DIFFERENCE":
            return self.add_op(
                code,
                [a, b],
                self.add_random_tensor(
                    shape, dtype, max(a_scale, b_scale) ** 2 * typical_magnitude, mostly_positive=True
                ),
            )
        result = self.add_random_tensor(
            shape, dtype, a_scale * b_scale * typical_magnitude if code == "MUL" else math.hypot(a_scale, b_scale)
        )
        activation = self.choose_one("NONE", self.choose_activation())
        fits = self.get_quantization(result)[0] > 6 / 2**31  # Otherwise the reference rejects the clamp.
        return self.add_op(code, [a, b], result, fusedActivationFunction=activation if fits else "NONE")

    def add_unary(self, code, x, **options):
        dtype = self.get_dtype(x)
        if code not in _FIXED_RANGES:
            return self.add_op(
                code, [x], self.add_random_tensor(self.get_shape(x), dtype, self.get_quantization(x)[0]), **options
            )
        low, high = _FIXED_RANGES[code]
        zero_point = np.iinfo(dtype).min - 128 * low
        quantization = (2**-15, 0) if dtype == "int16" else ((high - low) / 256, zero_point)
        return self.add_op(code, [x], self.add_tensor(self.get_shape(x), dtype, *quantization), **options)

    def requantize_like(self, x, target):
        """Return `x` converted to the type and quantization of `target`."""
        if (self.get_dtype(x), self.get_quantization(x)) == (self.get_dtype(target), self.get_quantization(target)):
            return x
        scale = self.get_quantization(x)[0]
        if scale > 2**14 * self.get_quantization(target)[0]:  # A single step would overflow 32 bits in the reference.
            intermediate = self.add_tensor(
                self.get_shape(x), self.get_dtype(x), scale / 2**13, self.get_quantization(x)[1]
            )
            return self.requantize_like(self.add_op("QUANTIZE", [x], intermediate), target)
        return self.add_op("QUANTIZE", [x], self.add_tensor_like(target, self.get_shape(x)))

    def add_layout_op(self, code, x, operands, shape, **options):
        return self.add_op(code, [x, *map(self.add_constant, operands)], self.add_tensor_like(x, shape), **options)

    def add_reshape(self, x, *shape):
        shape = np.empty(self.get_shape(x), bool).reshape(shape).shape
        return self.add_layout_op("RESHAPE", x, [shape], shape)

    def add_transpose(self, x, order):
        return self.add_layout_op("TRANSPOSE", x, [order], [self.get_shape(x)[axis] for axis in order])

    def add_slice(self, x, begin, shape):
        return self.add_layout_op("SLICE", x, [begin, shape], shape)

    def add_pad(self, x, padding, code="PAD", **options):
        return self.add_layout_op(code, x, [padding], np.sum(padding, axis=1) + self.get_shape(x), **options)

    def add_concat(self, parts, axis):
        """Concatenate `parts`. An otherwise unused part adopts the shared quantization, as in converters."""
        shape = list(self.get_shape(parts[0]))
        shape[axis] = sum(self.get_shape(part)[axis] for part in parts)
        parts = [self._match_quantization(part, parts[0]) for part in parts]
        return self.add_op("CONCATENATION", parts, self.add_tensor_like(parts[0], shape), axis=axis)

    def _match_quantization(self, x, target):
        operators = self.graph.operators
        writers = [file.get_operator_code(self.model, op) for op in operators if x in op.outputs]
        is_unused = writers in (["CONV_2D"], ["DEPTHWISE_CONV_2D"]) and not any(x in op.inputs for op in operators)
        if is_unused and 0.3 < self.get_quantization(x)[0] / self.get_quantization(target)[0] < 3:
            self.graph.tensors[x].quantization = self.graph.tensors[target].quantization
        return self.requantize_like(x, target)


def _make_window_options(stride, padding, activation):
    return {"strideH": stride[0], "strideW": stride[1], "padding": padding, "fusedActivationFunction": activation}
