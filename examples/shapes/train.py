"""Trains shapes.tflite with NumPy alone, and quantizes it to int8. Run `python -m examples.shapes.train`."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from tqdm import trange

from examples.shapes.pictures import CLASSES, SIZE, draw, quantized
from tests.models import TfliteBuilder
from tir_passes.ir.views import Array
from tvm_npu.reference import run_reference

STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 1800, 24, 0.004


class Conv(NamedTuple):
    """A 3x3 convolution with SAME padding, followed by ReLU."""

    source: str
    channels: int
    stride: int = 1
    shortcut: str | None = None  # added before the ReLU


LAYERS = {
    "stem": Conv("picture", 8),
    "reduce": Conv("stem", 16, stride=2),
    "branch": Conv("reduce", 16),
    "residual": Conv("branch", 16, shortcut="reduce"),
    "features": Conv("residual", 32, stride=2),
}
Values = dict[str, Array]


def initialize_parameters(rng: np.random.Generator) -> Values:
    depths = {"picture": 1} | {name: layer.channels for name, layer in LAYERS.items()}
    shapes = {name: (layer.channels, 9 * depths[layer.source]) for name, layer in LAYERS.items()}
    parameters = {}
    for name, shape in (shapes | {"logits": (len(CLASSES), depths["features"])}).items():
        parameters[name] = rng.normal(0, (2 / shape[1]) ** 0.5, shape).astype(np.float32)
        parameters[f"{name}/bias"] = np.zeros(shape[0], np.float32)
    return parameters


def get_padding(layer: Conv) -> tuple[int, int]:
    return 2 - layer.stride, 1


def run_forward(parameters: Values, images: Array) -> Values:
    values = {"picture": images}
    for name, layer in LAYERS.items():
        padded = np.pad(values[layer.source], [(0, 0), get_padding(layer), get_padding(layer), (0, 0)])
        windows = sliding_window_view(padded, (3, 3), (1, 2))[:, :: layer.stride, :: layer.stride]
        patches = values[f"{name}/patches"] = np.moveaxis(windows, 3, 5).reshape(-1, parameters[name].shape[1])
        sums = (patches @ parameters[name].T + parameters[f"{name}/bias"]).reshape(*windows.shape[:3], -1)
        values[f"{name}/sums"] = sums
        values[name] = np.maximum(sums + values[layer.shortcut] if layer.shortcut else sums, 0)
    values["pooled"] = values["features"].mean((1, 2))
    values["logits"] = values["pooled"] @ parameters["logits"].T + parameters["logits/bias"]
    return values


def compute_gradients(parameters: Values, values: Values, labels: Array) -> Values:
    """Return the gradients of the mean cross-entropy loss."""
    exponentials = np.exp(values["logits"] - values["logits"].max(1, keepdims=True))
    error = (exponentials / exponentials.sum(1, keepdims=True) - np.eye(len(CLASSES), dtype=np.float32)[labels]) / len(
        labels
    )
    gradients = {"logits": error.T @ values["pooled"], "logits/bias": error.sum(0)}
    errors = {name: np.zeros_like(values[name]) for name in ("picture", *LAYERS)}
    errors["features"] += (error @ parameters["logits"])[:, None, None] / values["features"].shape[1] ** 2
    for name, layer in reversed(LAYERS.items()):
        error = errors[name] * (values[name] > 0)
        if layer.shortcut:
            errors[layer.shortcut] += error
        rows = error.reshape(-1, layer.channels)
        gradients[name], gradients[f"{name}/bias"] = rows.T @ values[f"{name}/patches"], rows.sum(0)
        patch_errors = (rows @ parameters[name]).reshape(*error.shape[:3], 3, 3, -1)
        count, size, _, depth = values[layer.source].shape
        padded_error, pad_before = np.zeros((count, size + 2, size + 2, depth), np.float32), get_padding(layer)[0]
        for y, x in np.ndindex(3, 3):
            padded_error[:, y : y + size : layer.stride, x : x + size : layer.stride] += patch_errors[:, :, :, y, x]
        errors[layer.source] += padded_error[:, pad_before : pad_before + size, pad_before : pad_before + size]
    return gradients


def train_network(rng: np.random.Generator) -> Values:
    """Train with Adam, warm-up and linear decay, on new images at every step."""
    parameters = initialize_parameters(rng)
    first_moments, second_moments = (
        {name: np.zeros_like(value) for name, value in parameters.items()} for _ in range(2)
    )
    for step in trange(1, STEP_COUNT + 1, disable=None):
        images, labels = draw(BATCH_SIZE, rng)
        rate = LEARNING_RATE * min(step / 100, 1 - step / STEP_COUNT) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        for name, gradient in compute_gradients(parameters, run_forward(parameters, images), labels).items():
            first_moments[name] += 0.1 * (gradient - first_moments[name])
            second_moments[name] += 0.01 * (gradient**2 - second_moments[name])
            parameters[name] -= rate * first_moments[name] / (np.sqrt(second_moments[name]) + 1e-8)
    return parameters


def quantize_network(parameters: Values, calibration: Values) -> bytes:
    builder: Any = TfliteBuilder()

    def add_activation(name: str) -> Any:
        low, high = min(calibration[name].min(), 0), calibration[name].max()
        scale = (high - low) / 255
        return builder.add_tensor(
            (1, *calibration[name].shape[1:]), "int8", scale, round(-128 - low / scale), name=name
        )

    def add_weighted_operands(name: str, x: int, shape: tuple[int, ...]) -> list[Any]:
        scales = abs(parameters[name]).max(1) / 127
        bias_scales = scales * builder.graph.tensors[x].quantization.scale
        weights = np.round(parameters[name] / scales[:, None]).reshape(shape)
        bias = np.round(parameters[f"{name}/bias"] / bias_scales)
        return [
            x,
            builder.add_constant(weights, "int8", scale=scales),
            builder.add_constant(bias, "int32", scale=bias_scales),
        ]

    tensors = {"picture": builder.add_input((1, SIZE, SIZE, 1), "int8", 1 / 255, -128, name="picture")}
    for name, layer in LAYERS.items():
        inputs = add_weighted_operands(name, tensors[layer.source], (layer.channels, 3, 3, -1))
        strides, relu = {"strideH": layer.stride, "strideW": layer.stride}, {"fusedActivationFunction": "RELU"}
        if layer.shortcut:
            sums = builder.add_op("CONV_2D", inputs, add_activation(f"{name}/sums"), **strides)
            tensors[name] = builder.add_op("ADD", [sums, tensors[layer.shortcut]], add_activation(name), **relu)
        else:
            tensors[name] = builder.add_op("CONV_2D", inputs, add_activation(name), **strides, **relu)
    pooled = builder.add_op("MEAN", [tensors["features"], builder.add_constant([1, 2])], add_activation("pooled"))
    logits = builder.add_op(
        "FULLY_CONNECTED", add_weighted_operands("logits", pooled, (len(CLASSES), -1)), add_activation("logits")
    )
    scores = builder.add_tensor((1, len(CLASSES)), "int8", 1 / 256, -128, name="scores")
    return bytes(builder.serialize_model(builder.add_op("SOFTMAX", [logits], scores, beta=1.0)))


def main() -> None:
    rng = np.random.default_rng(0)
    parameters = train_network(rng)
    model = quantize_network(parameters, run_forward(parameters, draw(256, rng)[0]))
    Path(__file__).with_name("shapes.tflite").write_bytes(model)
    images, labels = draw(1000, rng)
    float_predictions = run_forward(parameters, images)["logits"].argmax(1)
    int8_predictions = [
        result.outputs[0].argmax() for result in run_reference(model, [[x[None]] for x in quantized(images)])
    ]
    print(f"Accuracy on 1000 new pictures: {np.mean(float_predictions == labels):.1%} in float32, ", end="")
    print(f"{np.mean(int8_predictions == labels):.1%} in int8")


if __name__ == "__main__":
    main()
