"""The operands for which TFLite's kernels report an error, and the results that tvm-npu defines for them.

Random inputs can produce such operands inside a network, such as a negative value before RSQRT. The reference then
computes every other element.
"""

from typing import Any, NamedTuple

import numpy as np

from relay_patterns.ir.tensor import Tensor
from tir_passes.ir.views import Array
from tvm_npu.frontends.tflite import file
from tvm_npu.reference.interpreters import TensorValues

_ROOT_CODES = ("RSQRT", "SQRT")
_DIVISION_CODES = ("DIV", "FLOOR_DIV", "FLOOR_MOD")
# The position of the operand whose values can be invalid.
_RESTRICTED_OPERANDS = dict.fromkeys((*_ROOT_CODES, "EMBEDDING_LOOKUP"), 0) | dict.fromkeys(
    (*_DIVISION_CODES, "GATHER", "GATHER_ND"), 1
)


class RestrictedOperands(NamedTuple):
    feed: TensorValues
    is_undefined: Array | bool = False  # Broadcasts against the result.
    fill_value: int = 0

    def fill_undefined(self, result: Array) -> Array:
        return np.where(self.is_undefined, np.array(self.fill_value, result.dtype), result)


def find_root_operands(data: bytes) -> set[str]:
    """Return the names of the tensors whose square root the .tflite file takes. A graph has only tables there."""
    model = file.parse_model(data)
    return {
        subgraph.tensors[operator.inputs[0]].name
        for subgraph in model.subgraphs
        for operator in subgraph.operators
        if operator.inputs and file.get_operator_code(model, operator) in _ROOT_CODES
    }


def restrict_to_domain(model: Any, feed: TensorValues) -> RestrictedOperands:
    """Replace the invalid values in `feed`, the operands of the only operator of `model`."""
    [operator], tensors = model.subgraphs[0].operators, model.subgraphs[0].tensors
    code = file.get_operator_code(model, operator)
    position = _RESTRICTED_OPERANDS.get(code)
    if position is None or (index := operator.inputs[position]) not in feed or feed[index].dtype.kind == "f":
        return RestrictedOperands(feed)
    values, output = feed[index], file.decode_tensor(model, tensors[operator.outputs[0]])
    zero_point = _get_zero_point(file.decode_tensor(model, tensors[index]))
    if code in _ROOT_CODES:  # RSQRT saturates upwards, as it does at 0, and SQRT downwards.
        limits = np.iinfo(values.dtype)
        return RestrictedOperands(
            feed | {index: np.maximum(values, zero_point)},
            values < zero_point,
            limits.max if code == "RSQRT" else limits.min,
        )
    if code in _DIVISION_CODES:
        zero_point, fill_value = (zero_point, _get_zero_point(output)) if code == "DIV" else (0, 0)
        is_zero = values == zero_point
        return RestrictedOperands(feed | {index: np.where(is_zero, values ^ 1, values)}, is_zero, fill_value)
    shape = tensors[operator.inputs[1 - position]].shape
    sizes = shape[: values.shape[-1]] if code == "GATHER_ND" else shape[getattr(operator.builtinOptions, "axis", 0)]
    return RestrictedOperands(feed | {index: values.clip(0, np.subtract(sizes, 1)).astype(values.dtype)})


def _get_zero_point(x: Tensor) -> int:
    return x.quantization.zero_point if x.quantization else 0
