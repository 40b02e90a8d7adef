"""Runs a float .tflite model on LiteRT's optimized kernels. A worker process imports this module."""

from collections.abc import Sequence

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from tir_passes.ir.views import Array


def run_samples(
    model: bytes, samples: Sequence[Sequence[Array]], tensor_indices: Sequence[int], preserves_tensors: bool
) -> list[list[Array]] | str:
    """Return the tensors at `tensor_indices` for each sample, or the interpreter's error message."""
    try:
        interpreter = Interpreter(model_content=model, experimental_preserve_all_tensors=preserves_tensors)
        interpreter.allocate_tensors()
        input_indices = [detail["index"] for detail in interpreter.get_input_details()]
        results = []
        for sample in samples:
            for index, values in zip(input_indices, sample, strict=True):
                interpreter.set_tensor(index, values)
            interpreter.invoke()
            results.append([np.array(interpreter.get_tensor(index)) for index in tensor_indices])
    except (MemoryError, RuntimeError, ValueError) as error:
        return str(error) or repr(error)
    return results
