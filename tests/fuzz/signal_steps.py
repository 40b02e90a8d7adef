"""The steps of a random network that use TFLite-Micro's custom operators."""

import numpy as np

from tests.frontends.test_tflite_compression import PER_TENSOR, add_lookup_decode
from tests.fuzz.steps import SIGNED_DTYPES, register_step
from tests.relay_patterns.ops import test_signal as signal

_MAX_SAMPLE_COUNT = 2000


def _select_samples(builder, x, *shape):
    """Return the first elements of `x` as int16 samples of `shape`. A smaller `x` is repeated."""
    count, size = int(np.prod(shape)), builder.count_elements(x)
    x = builder.add_reshape(x, -1)
    if size < count:
        repeats = -(-count // size)
        x = builder.add_op("TILE", [x, builder.add_constant([repeats])], builder.add_tensor_like(x, (size * repeats,)))
    x = builder.add_slice(x, [0], [count])
    if builder.get_dtype(x) == "int8":
        x = builder.add_op("QUANTIZE", [x], builder.add_tensor((count,), "int16", builder.get_quantization(x)[0] / 128))
    return builder.add_reshape(x, *shape)


def _to_feature_map(builder, x):
    return builder.add_reshape(x, 1, -1, 1, builder.get_shape(x)[-1])


@register_step(1, SIGNED_DTYPES)
def add_sample_buffers(builder, x):
    """Add a framer between a delay and a window, and optionally the overlap-add that joins its frames."""
    step, frame_count = builder.sample_integer(1, 20), builder.sample_integer(1, 6)
    x = _select_samples(builder, x, builder.sample_integer(1, 3), step * frame_count)
    if builder.sample_bool(0.5):
        x = builder.add_custom_op(
            "SignalDelay", [x], builder.add_tensor_like(x), delay_length=builder.sample_integer(0, 40)
        )
    size = builder.sample_integer(step, 4 * step)
    x, is_valid = signal.add_framer(builder, x, size, step, builder.sample_bool(0.6))
    builder.extra_outputs += [is_valid] * builder.sample_bool(0.3)
    if builder.sample_bool(0.5):
        operands, shift = [x, builder.add_weights((size,), "int16")], builder.sample_integer(10, 17)
        x = builder.add_custom_op("SignalWindow", operands, builder.add_tensor_like(x), shift=shift)
    if builder.sample_bool(0.5):
        x = signal.add_overlap_add(builder, x, builder.sample_integer(1, size))
    return _to_feature_map(builder, x)


@register_step(0.4, SIGNED_DTYPES)
def add_fft(builder, x):
    length = builder.choose_one(4, 6, 10, 16, 20, 32, 36, 50, 64, 120)
    x = _select_samples(builder, x, builder.sample_integer(1, 4), builder.sample_integer(length // 2, length))
    x = signal.add_fft(builder, x, length)
    return _to_feature_map(
        builder, signal.add_fft(builder, x, length, code="SignalIrfft") if builder.sample_bool(0.4) else x
    )


@register_step(0.2, SIGNED_DTYPES)
def add_audio_features(builder, x):
    features = signal.add_audio_frontend(builder, _select_samples(builder, x, 16), builder.sample_integer(1, 12))
    return _to_feature_map(builder, features)


@register_step(0.5, SIGNED_DTYPES)
def add_stacker(builder, x):
    left, right = builder.sample_integer(0, 3), builder.sample_integer(0, 2)
    frame = _select_samples(builder, x, builder.sample_integer(1, 40))
    stacked, is_valid = signal.add_stacker(builder, frame, left, right, builder.sample_integer(1, left + right + 1))
    builder.extra_outputs += [is_valid] * builder.sample_bool(0.5)
    return builder.add_reshape(stacked, 1, left + right + 1, 1, -1)


@register_step(0.7, ("int8",))
def add_circular_buffer(builder, x):
    _, _, width, depth = builder.get_shape(x)
    row = builder.add_slice(x, [0] * 4, [1, 1, width, depth])
    slot_count = builder.sample_integer(1, 6 if width * depth < _MAX_SAMPLE_COUNT else 2)
    history = builder.add_tensor_like(x, (1, slot_count, width, depth))
    return builder.add_custom_op("CIRCULAR_BUFFER", [row], history, cycles_max=1)


@register_step(0.5, SIGNED_DTYPES)
def add_compressed_convolution(builder, x):
    y = builder.add_conv(x)
    convolution = builder.graph.operators.pop()
    weights = builder.graph.tensors[convolution.inputs[1]]
    weights.buffer, axis = 0, 0 if len(weights.quantization.scale) > 1 else PER_TENSOR
    add_lookup_decode(builder, convolution.inputs[1], "int8", builder.sample_integer(1, 7), axis)
    builder.graph.operators.append(convolution)
    return y
