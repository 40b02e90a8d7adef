"""Reads class predictions from a model's output."""

from dataclasses import dataclass

import numpy as np

from relay_patterns.ir.tensor import Tensor
from tir_passes.ir.views import Array
from tvm_npu.evaluation.dataset import to_real_values

_PROBABILITY_THRESHOLD = 0.5


@dataclass(frozen=True)
class Classifier:
    """The output holds class indices, one score for two classes, or scores along its last axis longer than 1."""

    output: Tensor

    @property
    def class_count(self) -> int | None:
        """None if the model outputs class indices."""
        if not self.output.quantization and np.dtype(self.output.dtype).kind != "f":
            return None
        return next((size for size in reversed(self.output.shape) if size > 1), 2)

    @property
    def prediction_count(self) -> int:
        return max(1, self.output.size // (self.class_count or 1))

    def predict_classes(self, outputs: Array) -> Array:
        """Return the classes as [sample, prediction]. Of equal scores, the first wins, as in ARG_MAX."""
        values = outputs.reshape(len(outputs), self.prediction_count, -1)
        if self.class_count is None:
            return values[..., 0].astype(np.int64)
        if self.output.size == 1:
            return (to_real_values(self.output, values[..., 0]) > _PROBABILITY_THRESHOLD).astype(np.int64)
        return np.asarray(values.argmax(-1))
