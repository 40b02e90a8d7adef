"""The synthetic data set: noisy 32x32 greyscale images of one outline with random position, size and angle."""

import numpy as np

from tir_passes.ir.views import Array

CLASSES = ("circle", "triangle", "square", "cross")
SIZE = 32


def draw(count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return images of shape (count, 32, 32, 1) with values in [0, 1], and their labels."""

    def sample_uniform(low: float, high: float) -> Array:
        return rng.uniform(low, high, (count, 1, 1))

    rows, columns = np.mgrid[:SIZE, :SIZE]
    points = (columns - sample_uniform(12, 20) + 1j * (rows - sample_uniform(12, 20))) * np.exp(
        1j * sample_uniform(0, 2 * np.pi)
    )
    radius = sample_uniform(6, 11)

    def compute_polygon_distance(sides: int) -> Array:
        projection = np.max([(points * np.exp(2j * np.pi * side / sides)).real for side in range(sides)], axis=0)
        return np.asarray(abs(projection - radius * np.cos(np.pi / sides)))

    cross = np.maximum(np.minimum(abs(points.real), abs(points.imag)), abs(points) - radius)
    labels = rng.integers(len(CLASSES), size=count)
    distance = np.choose(
        labels[:, None, None],
        [abs(abs(points) - radius), compute_polygon_distance(3), compute_polygon_distance(4), cross],
    )
    images = (
        sample_uniform(0, 0.3)
        + sample_uniform(0.4, 0.7) * np.clip(1.4 - distance, 0, 1)
        + rng.normal(0, 0.08, points.shape)
    )
    return np.clip(images, 0, 1).astype(np.float32)[..., None], labels


def quantized(images: Array) -> Array:
    """Quantize `images` for the model's input: scale 1/255, zero point -128."""
    return np.asarray(np.round(images * 255) - 128, np.int8)
