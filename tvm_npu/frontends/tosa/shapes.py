"""TOSA's shape arithmetic, which is evaluated at import because every size is fixed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import require_constant
from tvm_npu.frontends.tosa.file import Operation

_MAX_EXPONENT = 62
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ADD_SHAPE": np.add,
    "SUB_SHAPE": np.subtract,
    "MUL_SHAPE": np.multiply,
    "DIV_FLOOR_SHAPE": np.floor_divide,
    "DIV_CEIL_SHAPE": lambda a, b: -(-a // b),
    "MOD_SHAPE": np.mod,
    "MAX_SHAPE": np.maximum,
    "MIN_SHAPE": np.minimum,
    "EXP2_SHAPE": lambda sizes: 1 << sizes.clip(0, _MAX_EXPONENT),
    "LOG2_FLOOR_SHAPE": lambda sizes: [size.bit_length() - 1 for size in sizes.tolist()],
    "LOG2_CEIL_SHAPE": lambda sizes: [(size - 1).bit_length() for size in sizes.tolist()],
    "CONCAT_SHAPE": lambda *parts: np.concatenate(parts),
    "SLICE_SHAPE": lambda sizes, start, count: sizes[start.item() :][: count.item()],
}
SHAPE_CODES = (*_FUNCTIONS, "DIM", "ASSERT_EQUAL_SHAPE")


def evaluate_shape_operation(operation: Operation, inputs: list[Tensor]) -> list[Tensor]:
    """Return the results of `operation`, whose code is in `SHAPE_CODES`."""
    if operation.code == "DIM":
        sizes = [inputs[0].shape[operation.attributes["axis"]]]
    else:
        operands = [require_constant(x, "Export the model with fixed shapes.") for x in inputs]
        if operation.code == "ASSERT_EQUAL_SHAPE":
            first, second = operands
            can_broadcast = operation.attributes["allow_broadcast"] & ((first == 1) | (second == 1))
            if not ((first == second) | can_broadcast).all():
                raise Refusal(f"The shapes {first.tolist()} and {second.tolist()} differ. Export it with fixed shapes.")
            return []
        sizes = _FUNCTIONS[operation.code](*operands)
    return [make_constant(np.array(sizes, np.int64), operation.outputs[0])]
