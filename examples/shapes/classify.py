"""Classifies new images on the simulated NPU. Run `python -m examples.shapes.classify`."""

from pathlib import Path

import numpy as np

import tvm_npu
from examples.shapes.pictures import CLASSES, draw, quantized

MODEL = Path(__file__).with_name("shapes.tflite")


def main() -> None:
    built = tvm_npu.build(MODEL, "ethos-u55-128")
    images, labels = draw(50, np.random.default_rng(1))
    predictions = [built.run(image[None])[0].argmax() for image in quantized(images)]
    for prediction, label in zip(predictions[:4], labels, strict=False):
        print(f"a {CLASSES[label]} is read as a {CLASSES[prediction]}")
    print(f"{np.sum(predictions == labels)} of {len(labels)} new pictures are classified correctly")


if __name__ == "__main__":
    main()
