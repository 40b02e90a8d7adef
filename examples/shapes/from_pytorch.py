"""From a PyTorch model, through ONNX quantization, to C for an Ethos-U55.

pip install '.[onnx]' torch onnxscript
python examples/shapes/from_pytorch.py OUTPUT_DIR
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from onnxruntime import quantization
from pictures import CLASSES, SIZE, draw
from torch import nn

import tvm_npu
from tir_passes.ir.views import Array

STEP_COUNT, BATCH_SIZE = 800, 32


def make_conv_block(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU()
    )


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(make_conv_block(1, 16, 2), make_conv_block(16, 32, 2))
        self.residual = make_conv_block(32, 32, 1)
        self.head = nn.Sequential(
            make_conv_block(32, 32, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(CLASSES))
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = self.stem(image)
        return self.head(features + self.residual(features))


def to_nchw(images: Array) -> Array:
    return images.transpose(0, 3, 1, 2)


def train_network(rng: np.random.Generator) -> Network:
    network = Network()
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEP_COUNT)
    for _ in range(STEP_COUNT):
        images, labels = draw(BATCH_SIZE, rng)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(torch.tensor(to_nchw(images))), torch.tensor(labels)).backward()
        optimizer.step()
        schedule.step()
    return network.eval()


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, images: Array) -> None:
        self.samples = ({"picture": image[None]} for image in to_nchw(images))

    def get_next(self) -> dict[str, Array] | None:
        return next(self.samples, None)


def main(output_directory: Path) -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    network = train_network(rng)

    output_directory.mkdir(parents=True, exist_ok=True)
    float_path, int8_path = output_directory / "float.onnx", output_directory / "int8.onnx"
    example = (torch.zeros(1, 1, SIZE, SIZE),)
    torch.onnx.export(network, example, float_path, input_names=["picture"], output_names=["scores"], verbose=False)
    quantization.quantize_static(float_path, int8_path, CalibrationReader(draw(200, rng)[0]), per_channel=True)

    built = tvm_npu.build(int8_path, "ethos-u55-128", nhwc=True, integer_io=True)
    built.export(output_directory / "firmware", format="c", name="shapes")
    print(built)

    images, labels = draw(200, rng)
    [input_info] = built.report["inputs"]
    quantized_images = np.clip(np.rint(images / input_info["scale"]) + input_info["zero_point"], -128, 127).astype(
        np.int8
    )
    simulated = np.array([built.run(image[None])[0].argmax() for image in quantized_images])
    original = network(torch.tensor(to_nchw(images))).argmax(dim=1).numpy()
    print(
        f"Correct of {len(labels)}: {sum(original == labels)} in PyTorch, {sum(simulated == labels)} on the simulator"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train, quantize and compile a small classifier.")
    parser.add_argument("output_dir", type=Path)
    main(parser.parse_args().output_dir)
