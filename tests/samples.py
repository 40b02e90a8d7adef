"""Small models shared by the API and command-line tests."""

from pathlib import Path

import numpy as np

from tests.models import TfliteBuilder

CHECKOUT = Path(__file__).parents[1]
SHAPES = CHECKOUT / "examples" / "shapes" / "shapes.tflite"


def add_dense(builder, x, output_channels, dtype="int8"):
    weights = builder.add_weights(
        (output_channels, builder.get_shape(x)[-1]), dtype, zero_point=128 * (dtype == "uint8")
    )
    result = builder.add_tensor((builder.get_shape(x)[0], output_channels), dtype, 0.1, 3)
    return builder.add_op("FULLY_CONNECTED", [x, weights, builder.add_bias(x, weights)], result)


def make_cpu_fallback_model():
    """Return a model with float operators between two dense layers, and three outputs."""
    builder = TfliteBuilder()
    first = add_dense(builder, builder.add_input((2, 24)), 16)
    dequantized = builder.add_op("DEQUANTIZE", [first], builder.add_tensor((2, 16), "float32"))
    arg_max = builder.add_op(
        "ARG_MAX", [dequantized, builder.add_constant([1])], builder.add_tensor((2,), "int32"), outputType="INT32"
    )
    requantized = builder.add_op(
        "QUANTIZE",
        [builder.add_op("SIN", [dequantized], builder.add_tensor_like(dequantized))],
        builder.add_tensor((2, 16), scale=1 / 128),
    )
    return builder.serialize_model(add_dense(builder, requantized, 5), first, arg_max)


def make_stateful_model():
    """Return a model with a delay line in a resource variable with nonzero initial values."""
    builder = TfliteBuilder()
    builder.initialize_resources(line=np.arange(12, dtype=np.int8).reshape(1, 12))
    x, line = builder.add_input((1, 4)), builder.add_resource_handle("line")
    concatenated = builder.add_op(
        "CONCATENATION",
        [builder.add_op("READ_VARIABLE", [line], builder.add_tensor_like(x, (1, 12))), x],
        builder.add_tensor_like(x, (1, 16)),
        axis=1,
    )
    next_state = builder.add_op(
        "SLICE",
        [concatenated, builder.add_constant([0, 4]), builder.add_constant([1, 12])],
        builder.add_tensor_like(x, (1, 12)),
    )
    builder.add_op("ASSIGN_VARIABLE", [line, next_state], [])
    return builder.serialize_model(add_dense(builder, concatenated, 6))


def save_model(directory, model, name="model.tflite"):
    (directory / name).write_bytes(model)
    return directory / name
