"""The steps of a random network that transformers and recurrent networks have, as converters write them."""

import math

import numpy as np

from tests.fuzz.steps import SIGNED_DTYPES, register_step


def _get_type_range(builder, x):
    """Return the magnitude of the largest stored value of `x`."""
    return 32768 if builder.get_dtype(x) == "int16" else 128


def _has_moderate_scale(builder, x):
    """Return whether the reference kernels accept the scales that derive from that of `x`."""
    return 0.1 < builder.get_quantization(x)[0] * _get_type_range(builder, x) < 100


def _crop_feature_map(builder, x, *max_shape):
    return builder.add_slice(x, (0, 0, 0, 0), np.minimum(builder.get_shape(x), max_shape).tolist())


@register_step(1.5, SIGNED_DTYPES)
def add_normalization(builder, x):
    """Add a layer or RMS normalization."""
    if not _has_moderate_scale(builder, x):
        return x
    dtype, axes = builder.get_dtype(x), builder.choose_one([3], [3], [1, 2])
    if builder.sample_bool(0.7):
        means = builder.add_reduction("MEAN", x, axes)
        squares, x = builder.add_binary("SQUARED_DIFFERENCE", x, means), builder.add_binary("SUB", x, means)
    else:
        squares = builder.add_binary("MUL", x, x)
    variances = builder.add_reduction("MEAN", squares, axes)
    min_variance = builder.get_quantization(variances)[0] * _get_type_range(builder, x) / builder.choose_one(8, 64, 999)
    root_scale = 1 / math.sqrt(min_variance) / _get_type_range(builder, x)
    roots = builder.add_random_tensor(builder.get_shape(variances), dtype, root_scale, mostly_positive=True)
    return builder.add_binary("MUL", x, builder.add_op("RSQRT", [variances], roots))


@register_step(1, SIGNED_DTYPES)
def add_gelu(builder, x):
    return builder.add_unary("GELU", x, approximate=builder.sample_bool(0.5))


def _add_attention_mask(builder, x):
    """Return a causal mask for the tokens on axis 2, combined with a padding mask for int8 values."""
    shape = builder.get_shape(x)
    mask = builder.add_constant(np.tri(shape[2], dtype=bool))
    if builder.get_dtype(x) != "int8" or builder.sample_bool(0.3):
        return mask
    feature = builder.add_transpose(builder.add_slice(x, (0, 0, 0, 0), (*shape[:3], 1)), (0, 1, 3, 2))
    threshold = builder.add_constant_like(builder.add_random_tensor((), "int8", 0.02))
    code = builder.choose_one("NOT_EQUAL", "LESS", "GREATER_EQUAL")
    padding = builder.add_op(code, [feature, threshold], builder.add_tensor(builder.get_shape(feature), "bool"))
    if builder.sample_bool(0.5):
        padding = builder.add_op("LOGICAL_NOT", [padding], builder.add_tensor_like(padding))
    combined = builder.add_tensor((*shape[:3], shape[2]), "bool")
    return builder.add_op(builder.choose_one("LOGICAL_AND", "LOGICAL_OR"), [padding, mask], combined)


@register_step(1.5, SIGNED_DTYPES)
def add_masked_attention(builder, x):
    if not _has_moderate_scale(builder, x):
        return x
    x = _crop_feature_map(builder, x, 1, 2, 6, 24)
    shape, dtype, scale = builder.get_shape(x), builder.get_dtype(x), builder.get_quantization(x)[0]
    score_scale = scale**2 * shape[3] * _get_type_range(builder, x) / 3
    scores = builder.add_random_tensor((*shape[:3], shape[2]), dtype, score_scale)
    scores = builder.add_op("BATCH_MATMUL", [x, x], scores, adjY=True)
    score_scale, zero_point = builder.get_quantization(scores)
    fill_value = builder.add_constant(np.iinfo(dtype).min, dtype, scale=score_scale, zero_point=zero_point)
    operands = [_add_attention_mask(builder, x), scores, fill_value]
    masked = builder.add_op("SELECT_V2", operands, builder.add_tensor_like(scores))
    weights = builder.add_unary("SOFTMAX", masked, beta=5 / score_scale / _get_type_range(builder, x))
    return builder.add_op("BATCH_MATMUL", [weights, x], builder.add_random_tensor(shape, dtype, scale))


@register_step(1, ("int8",))
def add_gru_loop(builder, x):
    """Add a GRU with coupled gates in a WHILE, whose operands and results the converter keeps in float32."""
    if not _has_moderate_scale(builder, x):
        return x
    x = builder.add_transpose(_crop_feature_map(builder, x, 1, 3, 2, 24), (1, 0, 2, 3))
    step_count, _, batch, depth = builder.get_shape(x)
    sequence, units = builder.add_reshape(x, step_count, batch, depth), builder.sample_integer(1, 20)
    input_quantization, state_quantization = builder.get_quantization(x), (1 / 127, builder.sample_integer(-3, 3))

    def add_conversion(code, y, *quantization):
        dtype = "int8" if quantization else "float32"
        return builder.add_op(code, [y], builder.add_tensor(builder.get_shape(y), dtype, *quantization))

    def add_step(index, state, rows):
        quantized_rows = add_conversion("QUANTIZE", rows, *input_quantization)
        row = builder.add_op("GATHER", [quantized_rows, index], builder.add_tensor_like(quantized_rows, (batch, depth)))
        hidden = add_conversion("QUANTIZE", state, *state_quantization)
        update, candidate = (
            builder.add_unary(code, builder.add_binary("ADD", *(builder.add_dense(y, units) for y in (row, hidden))))
            for code in ("LOGISTIC", "TANH")
        )
        change = builder.add_binary("MUL", update, builder.add_binary("SUB", hidden, candidate))
        next_index = builder.add_op("ADD", [index, builder.add_constant(1)], builder.add_tensor_like(index))
        return next_index, add_conversion("DEQUANTIZE", builder.add_binary("ADD", candidate, change)), rows

    def add_condition(index, *_):
        return [builder.add_op("LESS", [index, builder.add_constant(step_count)], builder.add_tensor((), "bool"))]

    values = [builder.add_constant(0), builder.add_constant(np.zeros((batch, units), np.float32))]
    values.append(add_conversion("DEQUANTIZE", sequence))
    condition, body = (builder.add_subgraph(function, *values) for function in (add_condition, add_step))
    results = [builder.add_tensor_like(value) for value in values]
    state = builder.add_op("WHILE", values, results, condSubgraphIndex=condition, bodySubgraphIndex=body)[1]
    return add_conversion("QUANTIZE", builder.add_reshape(state, 1, 1, batch, units), *state_quantization)


@register_step(0.5, ("int8",))
def add_lstm_variant(builder, x):
    """Add one step of an LSTM with a projection or peepholes, and possibly coupled gates."""
    if not _has_moderate_scale(builder, x):
        return x
    x = _crop_feature_map(builder, x, 1, 2, 1, 24)
    (_, batch, _, depth), units = builder.get_shape(x), builder.sample_integer(1, 20)
    x, has_projection = builder.add_reshape(x, batch, 1, depth), builder.sample_bool(0.5)
    output_depth = builder.sample_integer(1, 12) if has_projection else units
    sizes = [depth] * 4 + [output_depth] * 4
    weights = [builder.add_weights((units, size), scale=0.01 / math.sqrt(size)) for size in sizes]
    peepholes = [None if has_projection else builder.add_weights((units,), "int16", 2**-15) for _ in range(3)]
    biases = [builder.add_bias(x, w) for w in weights[:4]]
    projection = builder.add_weights((output_depth, units), scale=0.01 / math.sqrt(units)) if has_projection else None
    hidden = builder.add_tensor((batch, output_depth), "int8", 1 / 128, -3, variable=True)
    cell = builder.add_tensor((batch, units), "int16", 2.0 ** -builder.sample_integer(9, 15), variable=True)
    inputs = [x, *weights, *peepholes, *biases, projection, None, hidden, cell, *[None] * 4]
    for input_gate_index in (1, 5, 9, 12) * builder.sample_bool(0.5):
        inputs[input_gate_index] = None
    intermediates = [builder.add_tensor((0,), "int16", 2**-12) for _ in range(4)]
    intermediates.append(builder.add_tensor_like(hidden, (0,)))
    y = builder.add_tensor_like(hidden, (batch, 1, output_depth))
    builder.add_op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, y, intermediates, fusedActivationFunction="TANH")
    return builder.add_reshape(y, 1, batch, 1, output_depth)
