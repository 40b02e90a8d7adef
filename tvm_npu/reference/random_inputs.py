"""Random inputs that are valid for a model: indices are in range, and functions have arguments in their domain."""

import math
from collections.abc import Mapping

import numpy as np

from relay_patterns.ir.fixed_point import get_dtype_range
from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.detection import GatherNd
from relay_patterns.ops.cpu.indexing import UpdateSlice
from relay_patterns.ops.cpu.scalar import FORMULAS, Dequantize, Quantize
from relay_patterns.ops.elementwise.arithmetic import Add
from relay_patterns.ops.elementwise.unary import Cast
from relay_patterns.ops.layout import Concatenate, Gather, Reshape, Slice, Tile, Transpose
from tir_passes.ir.views import Array
from tvm_npu.reference.tflite_domains import find_root_operands
from tvm_npu.runtime.executor import generate_random_inputs

type Interval = tuple[float, float]  # Both ends are included.

_UNBOUNDED = -math.inf, math.inf
_MIN_POSITIVE = 1e-6
_MAX_INTEGER_MAGNITUDE = 1 << 15  # The range of `generate_random_inputs`.


def generate_valid_inputs(graph: Graph, run_count: int, seed: int) -> list[list[Array]]:
    """Return one list of arrays per run, in which each input spans the range that its consumers accept."""
    rng, intervals = np.random.default_rng(seed), _infer_intervals(graph)
    runs = generate_random_inputs(graph.inputs, run_count, seed)
    for position, x in enumerate(graph.inputs):
        low, high = intervals.get(x, _UNBOUNDED)
        if (low, high) == _UNBOUNDED or x.dtype == "bool":
            continue
        for arrays in runs:
            values: Array
            if x.dtype == "float32":
                start = low if math.isfinite(low) else min(high - 1, -1)
                values = rng.uniform(start, high if math.isfinite(high) else max(start + 1, 1), x.shape)
            else:
                minimum, maximum = get_dtype_range(x.dtype)
                first = math.ceil(max(low, minimum, -_MAX_INTEGER_MAGNITUDE))
                last = min(high if math.isfinite(high) else _MAX_INTEGER_MAGNITUDE, maximum)
                values = rng.integers(min(first, maximum), max(min(first, maximum), int(last)), x.shape, endpoint=True)
            arrays[position] = np.asarray(values, x.dtype)
    return runs


def _infer_intervals(graph: Graph) -> dict[Tensor, Interval]:
    """Propagate the constraints of operators backwards. One that contradicts an earlier one is ignored."""
    root_operands = find_root_operands(graph.tflite) if graph.tflite else set()
    intervals: dict[Tensor, Interval] = {
        x: (x.quantization.zero_point, math.inf)
        for node in graph.nodes
        for x in node.inputs
        if x.quantization and x.name in root_operands
    }
    for node in reversed(graph.nodes):
        for x, (low, high) in _get_operand_intervals(node, intervals.get(node.outputs[0], _UNBOUNDED)).items():
            previous_low, previous_high = intervals.get(x, _UNBOUNDED)
            if max(low, previous_low) <= min(high, previous_high):
                intervals[x] = max(low, previous_low), min(high, previous_high)
    return intervals


def _get_operand_intervals(node: Node, result: Interval) -> Mapping[Tensor, Interval]:
    op, inputs, (low, high) = node.op, node.inputs, result
    match op:
        case Gather():
            return {inputs[0]: result, inputs[1]: (0, inputs[0].shape[op.axis] - 1)}
        case GatherNd():
            return {inputs[1]: (0, min(inputs[0].shape[: inputs[1].shape[-1]], default=1) - 1)}
        case UpdateSlice():
            return {inputs[2]: (0, max(np.subtract(inputs[0].shape, inputs[1].shape), default=0))}
        case Reshape() | Transpose() | Slice() | Tile() | Concatenate() | Cast():
            return dict.fromkeys(inputs, result)
        case Add() if op == Add() and inputs[1].data is not None:
            return {inputs[0]: (low - inputs[1].data.min(), high - inputs[1].data.max())}
        case Dequantize():
            return {inputs[0]: (low / op.scale + op.zero_point, high / op.scale + op.zero_point)}
        case Quantize():  # A float input spans the range for which it was calibrated.
            first, last = np.clip(result, *get_dtype_range(op.dtype))
            return {inputs[0]: ((first - op.zero_point) * op.scale, (last - op.zero_point) * op.scale)}
    if op in (FORMULAS["float_sqrt"], FORMULAS["float_rsqrt"], FORMULAS["float_log"]):
        return {inputs[0]: (_MIN_POSITIVE, math.inf)}
    if op is FORMULAS["floor_mod"] and inputs[0].dtype in ("int32", "int64") and inputs[1].data is not None:
        return {
            inputs[0]: (-inputs[1].data.min(), inputs[1].data.min() - 1)
        }  # Importers wrap negative indices in this way.
    return {}
