"""Decides whether a difference from TFLite is only float32 rounding, which varies between libraries and compilers.

One ulp before a QUANTIZE can change its result by one step, and later layers amplify that step.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from relay_patterns.ir.cpu_kernels import get_tensor_value, run_node
from relay_patterns.ir.graph import Graph
from relay_patterns.ops.cpu.scalar import Dequantize
from tir_passes.ir.views import Array

_TOLERANCE = 1e-5  # Relative to the maximum magnitude in the tensor, because sums can cancel.


def has_float_arithmetic(graph: Graph) -> bool:
    nodes = (node for node in graph.nodes if not isinstance(node.op, Dequantize) and not node.op.is_view)
    return any(x.dtype == "float32" for node in nodes for x in node.outputs)


def matches_per_operator(graph: Graph, runs: Sequence[tuple[Sequence[Array], Mapping[str, Array]]]) -> bool:
    """Whether each operator, given the reference's operands, has exact integer results and close float results.

    Each run has the inputs of `graph`, and the reference's tensors by name.
    """
    state = {state.current: state.initial for state in graph.states}
    for inputs, expected_tensors in runs:
        values = state | dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            for x, actual in zip(
                node.outputs, run_node(node, [get_tensor_value(x, values) for x in node.inputs]), strict=True
            ):
                expected = expected_tensors.get(x.name, actual)
                if (expected.size, expected.dtype) != (actual.size, actual.dtype):
                    return False
                values[x] = expected = expected.reshape(actual.shape)
                magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0) if x.dtype == "float32" else 0
                if not np.allclose(actual, expected, 0, _TOLERANCE * magnitude, equal_nan=True):
                    return False
        state = {s.current: get_tensor_value(s.next, values).reshape(s.current.shape) for s in graph.states}
    return True
