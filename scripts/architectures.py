"""Write seeded .tflite networks of common architecture families, with random sizes and weights.

    python scripts/architectures.py OUTPUT_DIR [--count 36] [--seed 0]

They let `benchmark.py` compare the compilers on networks that the search was not tuned on.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.fuzz.operators import RandomNetworkBuilder

Pair = tuple[int, int]
_WEIGHT_DEVIATION = 30  # Trained int8 weights are roughly normal with this deviation, so they compress by a tenth.
_UNIFORM_DEVIATION = 73  # Of the uniform weights that the base class chooses its scales for.


class ArchitectureBuilder(RandomNetworkBuilder):
    """Adds the building blocks that the families share. Tensors are indices."""

    def add_weights(
        self, shape: tuple[int, ...], dtype: str = "int8", scale: float = 0.005, zero_point: int = 0, axis: None = None
    ) -> int:
        index: int = super().add_weights(shape, dtype, scale * _UNIFORM_DEVIATION / _WEIGHT_DEVIATION, zero_point, axis)
        values = self.rng.normal(0, _WEIGHT_DEVIATION, shape).round().clip(-127, 127).astype(np.int8)
        self.model.buffers[-1].data = values.reshape(-1).view(np.uint8)
        return index

    def choose_activation(self) -> str:
        return "RELU"

    def get_depth(self, x: int) -> int:
        return int(self.get_shape(x)[3])

    def add_image(self, *sizes: int) -> int:
        height = self.choose_one(*sizes)
        return int(self.add_input((1, height, self.choose_one(height, height, height * 3 // 2), self.choose_one(1, 3))))

    def add_convolution(
        self, x: int, depth: int | None, size: int | Pair = 1, stride: int | Pair = 1, dilation: Pair = (1, 1)
    ) -> int:
        """A `depth` of None adds a depthwise convolution."""
        size, stride = ((value, value) if isinstance(value, int) else value for value in (size, stride))
        return int(self.add_conv(x, depth or self.get_depth(x), (size, stride, dilation, "SAME"), depth is None))

    def add_separable(self, x: int, depth: int, size: int | Pair = 3, stride: int | Pair = 1) -> int:
        return self.add_convolution(self.add_convolution(x, None, size, stride), depth)

    def add_max_pool(self, x: int, size: int = 2, stride: int = 2) -> int:
        return int(self.add_pool("MAX_POOL_2D", x, (size, size), (stride, stride), "SAME"))

    def add_upsampling(self, x: int) -> int:
        return int(self.add_resize("RESIZE_NEAREST_NEIGHBOR", x, [2 * size for size in self.get_shape(x)[1:3]]))

    def add_residual(self, x: int, y: int) -> int:
        return int(self.add_binary("ADD", x, y)) if self.get_shape(x) == self.get_shape(y) else y

    def add_global_pool(self, x: int) -> int:
        return int(self.add_pool("AVERAGE_POOL_2D", x, self.get_shape(x)[1:3], (1, 1), "VALID"))

    def add_classifier(self, x: int, *depths: int) -> int:
        x = self.add_reshape(x, 1, -1)
        for depth in (*depths, self.choose_one(2, 10, 12, 35)):
            x = self.add_dense(x, depth)
        return int(self.add_unary("SOFTMAX", x, beta=1.0)) if self.sample_bool(0.6) else x


def build_vgg(model: ArchitectureBuilder) -> list[int]:
    x, depth = model.add_image(32, 48, 64), model.choose_one(8, 16, 24)
    for stage in range(model.sample_integer(3, 4)):
        for _ in range(model.sample_integer(1, 2)):
            x = model.add_convolution(x, depth << min(stage, 2), model.choose_one(3, 3, 5))
        x = model.add_max_pool(x)
    return [model.add_classifier(x, model.choose_one(32, 64))]


def build_resnet(model: ArchitectureBuilder) -> list[int]:
    depth = model.choose_one(12, 16, 32)
    x = model.add_convolution(model.add_image(32, 64), depth, model.choose_one(3, 7), model.choose_one(1, 2))
    for stage in range(3):
        for block in range(model.sample_integer(1, 2)):
            stride = 2 if stage and not block else 1
            y = model.add_convolution(model.add_convolution(x, depth << stage, 3, stride), depth << stage, 3)
            x = model.add_residual(model.add_convolution(x, depth << stage, 1, 2) if stride == 2 else x, y)
    return [model.add_classifier(model.add_global_pool(x))]


def build_mobilenet(model: ArchitectureBuilder) -> list[int]:
    depth = model.choose_one(8, 12, 16)
    x = model.add_convolution(model.add_image(64, 96, 128), depth, 3, 2)
    for stage in range(1, 5):
        for block in range(model.sample_integer(1, 3)):
            x = model.add_separable(x, depth << stage, 3, 2 if stage > 1 and not block else 1)
    return [model.add_classifier(model.add_global_pool(x))]


def build_inverted_residual(model: ArchitectureBuilder, has_gates: bool = False) -> list[int]:
    x = model.add_separable(model.add_convolution(model.add_image(64, 96, 128), 16, 3, 2), model.choose_one(8, 16))
    for depth in (model.choose_one(16, 24), model.choose_one(24, 40), model.choose_one(48, 80)):
        for block in range(model.sample_integer(1, 3)):
            y = model.add_convolution(x, model.get_depth(x) * model.choose_one(3, 4, 6))
            y = model.add_convolution(y, None, model.choose_one(3, 3, 5), 1 if block else 2)
            if has_gates and depth > 24:
                y = model.add_unary("HARD_SWISH", y)
                gate = model.add_convolution(model.add_global_pool(y), model.get_depth(y) // 4)
                gate = model.add_unary("LOGISTIC", model.add_convolution(gate, model.get_depth(y)))
                y = model.add_binary("MUL", y, gate)
            x = model.add_residual(x, model.add_convolution(y, depth))
    return [model.add_classifier(model.add_global_pool(model.add_convolution(x, 192)))]


def build_squeeze_excite(model: ArchitectureBuilder) -> list[int]:
    return build_inverted_residual(model, has_gates=True)


def build_squeezenet(model: ArchitectureBuilder) -> list[int]:
    x, depth = model.add_convolution(model.add_image(64, 96), 32, 3, 2), model.choose_one(8, 16)
    for stage in range(1, 4):
        x = model.add_max_pool(x, 3)
        for _ in range(model.sample_integer(1, 2)):
            squeezed = model.add_convolution(x, depth * stage)
            x = model.add_concat([model.add_convolution(squeezed, 4 * depth * stage, size) for size in (1, 3)], 3)
    return [model.add_classifier(model.add_global_pool(x))]


def build_densenet(model: ArchitectureBuilder) -> list[int]:
    x, growth = model.add_convolution(model.add_image(32, 64), 16, 3, 2), model.choose_one(8, 12, 16)
    for _ in range(2):
        for _ in range(model.sample_integer(2, 4)):
            x = model.add_concat([x, model.add_convolution(model.add_convolution(x, 2 * growth), growth, 3)], 3)
        x = model.add_max_pool(model.add_convolution(x, model.get_depth(x) // 2))
    return [model.add_classifier(model.add_global_pool(x))]


def build_unet(model: ArchitectureBuilder) -> list[int]:
    x, depth, skips = model.add_image(48, 64, 96), model.choose_one(8, 12, 16), []
    for stage in range(model.sample_integer(2, 3)):
        skips.append(model.add_convolution(x, depth << stage, 3))
        x = model.add_max_pool(skips[-1])
    for skip in reversed(skips):
        x = model.add_upsampling(model.add_convolution(x, model.get_depth(skip), 3))
        x = model.add_concat([x, skip], 3) if model.sample_bool(0.5) else model.add_residual(x, skip)
    return [model.add_convolution(x, model.choose_one(1, 2, 4), 3)]


def build_detector(model: ArchitectureBuilder) -> list[int]:
    depth = model.choose_one(8, 16)
    x, features = model.add_convolution(model.add_image(64, 128, 192), depth, 3, 2), []
    for stage in range(2, 6):
        x = model.add_separable(x, depth * stage, 3, 2)
        x = model.add_residual(x, model.add_separable(x, depth * stage, model.choose_one(3, 5)))
        features.append(x)
    if model.sample_bool(0.5):
        features[-2] = model.add_concat([model.add_upsampling(x), features[-2]], 3)
    return [model.add_separable(feature, outputs) for feature in features[-3:] for outputs in (12, 6)]


def build_keyword_spotter(model: ArchitectureBuilder) -> list[int]:
    x, depth = model.add_input((1, model.choose_one(49, 98), model.choose_one(10, 40), 1)), model.choose_one(28, 64, 76)
    x = model.add_convolution(x, depth, (10, 4), model.choose_one((2, 2), (2, 1)))
    if model.sample_bool(0.4):
        return [model.add_classifier(model.add_convolution(x, 30, (10, 4), (2, 1)), 16, 128)]
    for _ in range(model.sample_integer(3, 5)):
        x = model.add_separable(x, depth)
    return [model.add_classifier(model.add_global_pool(x))]


def build_temporal_convolution(model: ArchitectureBuilder) -> list[int]:
    x, depth = (
        model.add_input((1, 1, model.choose_one(128, 256, 500), model.choose_one(3, 6, 40))),
        model.choose_one(32, 48),
    )
    x = model.add_convolution(x, depth, (1, model.choose_one(3, 5, 9)))
    for _ in range(model.sample_integer(2, 4)):
        y = model.add_convolution(model.add_convolution(x, depth, (1, 3), 1, (1, 2)), depth, (1, 3))
        x = model.add_pool("MAX_POOL_2D", model.add_residual(x, y), (1, 2), (1, 2), "SAME")
    return [model.add_classifier(model.add_global_pool(x))]


def build_autoencoder(model: ArchitectureBuilder) -> list[int]:
    x, depth = model.add_image(32, 64), model.choose_one(8, 16, 32)
    for factor in (1, 2, 2):
        x = model.add_convolution(x, depth * factor, 3, 2)
    for channels in (2 * depth, depth, model.choose_one(1, 3)):
        x = model.add_transposed_conv(x, (3, 3), (2, 2), "SAME", channels)
    return [x]


FAMILIES: tuple[Callable[[ArchitectureBuilder], list[int]], ...] = (
    build_vgg,
    build_resnet,
    build_mobilenet,
    build_inverted_residual,
    build_squeeze_excite,
    build_squeezenet,
    build_densenet,
    build_unet,
    build_detector,
    build_keyword_spotter,
    build_temporal_convolution,
    build_autoencoder,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--count", type=int, default=3 * len(FAMILIES))
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first network")
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    for seed in range(args.seed, args.seed + args.count):
        build_family, model = FAMILIES[seed % len(FAMILIES)], ArchitectureBuilder(seed)
        path = args.output_directory / f"{build_family.__name__.removeprefix('build_')}_{seed}.tflite"
        path.write_bytes(model.serialize_model(*build_family(model)))


if __name__ == "__main__":
    main()
