"""Detects int32 overflow in TFLite's rescaling, which C leaves undefined and tvm-npu saturates."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relay_patterns.ir.cpu_kernels import run_node
from relay_patterns.ir.fixed_functions import get_bit_length
from relay_patterns.ir.fixed_point import apply_scale, get_dtype_range
from relay_patterns.ir.graph import Node
from relay_patterns.ops.elementwise.pointwise import NUMPY_OPS, Pointwise
from relay_patterns.ops.elementwise.quotient import Quotient
from tir_passes.hardware.accelerator import Rounding
from tir_passes.ir.views import Array

_FRACTION_BITS = 31  # TFLite applies a smaller right shift as a left shift of the int32 operand.


def is_reference_overflow(node: Node, tensors: Mapping[str, Array], actual: Array, expected: Array) -> bool:
    """Whether `actual` is the saturated result of `node`, and `expected` differs only where TFLite overflows.

    `tensors` holds the reference's values by name.
    """
    if not isinstance(node.op, Pointwise | Quotient) or any(
        x.data is None and x.name not in tensors for x in node.inputs
    ):
        return False
    arguments = [tensors[x.name].reshape(x.shape) if x.data is None else x.data for x in node.inputs]
    if isinstance(node.op, Quotient):
        overflows = np.broadcast_to(_find_oversized_shifts(node.op, *arguments[:2]), actual.shape)
        return bool(overflows[actual != expected].all()) and np.array_equal(actual, run_node(node, arguments)[0])
    overflows = np.zeros(actual.shape, bool)

    def record_overflows(value: Any, multiplier: Any, shift: Any, rounding: Rounding) -> Any:
        shifted = value << np.maximum(_FRACTION_BITS - shift, 0)
        overflows[...] |= shifted != np.clip(shifted, *get_dtype_range("int32"))
        return apply_scale(value, multiplier, shift, rounding)

    node.op.apply_formula(NUMPY_OPS._replace(scale=record_overflows), *(x.astype(np.int64) for x in arguments))
    return bool(overflows[actual != expected].all()) and np.array_equal(actual, node.op.evaluate_numpy(*arguments))


def _find_oversized_shifts(op: Quotient, a: Array, b: Array) -> Array:
    """Return where TFLite's DIV shifts an int32 right by 32 bits or more, as it does for the smallest quotients."""
    divisor = b.astype(np.int64) - op.b_zero
    dividend = (a.astype(np.int64) - op.a_zero) * np.sign(divisor)
    headroom_bits = _FRACTION_BITS - get_bit_length(np.maximum(dividend, -1 - dividend))
    right_shift: Array = headroom_bits + get_bit_length(np.abs(divisor)) - 1 + op.scale.shift - _FRACTION_BITS
    return right_shift > _FRACTION_BITS
