"""The output elements that TFLite-Micro's custom kernels do not write, and the values that tvm-npu defines for them."""

from typing import Any

import numpy as np

from tir_passes.support.integer_math import ceil_div
from tvm_npu.frontends.tflite import file
from tvm_npu.frontends.tflite.custom_operators import get_option_bytes, parse_options
from tvm_npu.reference.interpreters import TensorValues

_PARTIALLY_WRITING_CODES = ("SignalEnergy", "SignalFramer", "SignalStacker")


def has_unwritten_elements(model: Any) -> bool:
    return any(file.get_operator_code(model, op) in _PARTIALLY_WRITING_CODES for op in model.subgraphs[0].operators)


def clear_unwritten_elements(model: Any, operator: Any, runs: list[TensorValues]) -> None:
    """Replace the stale arena contents in the outputs of `operator` with 0. `runs` starts at the first inference."""
    code = file.get_operator_code(model, operator)
    if code not in _PARTIALLY_WRITING_CODES:
        return
    options = parse_options(get_option_bytes(operator))
    for run_index, values in enumerate(runs):
        output = values[operator.outputs[0]]
        if code == "SignalEnergy":
            indices = np.arange(output.size)
            output[(indices < options["start_index"]) | (indices >= options["end_index"])] = 0
        elif not values[operator.outputs[1]]:
            if code == "SignalStacker":
                output[...] = 0
            else:
                invalid_count = ceil_div(options["frame_size"], options["frame_step"]) - 1
                output[..., : max(invalid_count - run_index * output.shape[-2], 0), :] = 0
