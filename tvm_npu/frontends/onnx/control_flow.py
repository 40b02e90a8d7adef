"""Converters that inline the subgraphs of If, Loop and Scan."""

from collections.abc import Sequence

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.qdq import layers
from tvm_npu.frontends.common import LOOP_REMEDY, check_branch_results, require_constant
from tvm_npu.frontends.onnx.operation import OnnxOp, register_converter


@register_converter("If")
def convert_if(op: OnnxOp) -> list[Tensor]:
    """Inline the branch that a constant condition selects. Otherwise compute both, and select their results."""
    condition = layers.build_reshape(op.builder, op.inputs[0], ())
    if condition.data is not None:
        return op.call_subgraph(op.attributes["then_branch" if condition.data else "else_branch"], [])
    results = []
    for pair in zip(
        *(op.call_subgraph(op.attributes[name], []) for name in ("then_branch", "else_branch")), strict=True
    ):
        check_branch_results(*pair)
        results.append(op.builder.apply_formula("select", condition, *pair))
    return results


@register_converter("Loop")
def convert_loop(op: OnnxOp) -> list[Tensor]:
    trip_count, condition, *state = op.inputs
    max_count = require_constant(trip_count, LOOP_REMEDY).item() if trip_count else np.inf
    condition = condition or make_constant(np.True_)
    iterations: list[list[Tensor]] = []
    while len(iterations) < max_count and require_constant(condition, LOOP_REMEDY).item():
        limits.check_count("iterations in a loop", len(iterations) + 1, limits.MAX_TIME_STEPS)
        arguments = [make_constant(np.int64(len(iterations)), "iteration"), condition, *state]
        condition, *results = op.call_subgraph(op.attributes["body"], arguments)
        state = results[: len(state)]
        iterations.append(results[len(state) :])
    return [*state, *(layers.build_stack(op.builder, parts, 0) for parts in zip(*iterations, strict=True))]


@register_converter("Scan")
def convert_scan(op: OnnxOp) -> list[Tensor]:
    state_count = len(op.inputs) - op.attributes["num_scan_inputs"]
    state, sequences = op.inputs[:state_count], []
    for index, x in enumerate(op.inputs[state_count:]):
        axis, step = _get_scan_order(op, "input", index, len(x.shape))
        limits.check_count("steps in a sequence", x.shape[axis], limits.MAX_TIME_STEPS)
        sequences.append(layers.build_unstack(op.builder, x, axis)[::step])
    iterations: list[Sequence[Tensor]] = []
    for elements in zip(*sequences, strict=True):
        results = op.call_subgraph(op.attributes["body"], [*state, *elements])
        state = results[:state_count]
        iterations.append(results[state_count:])
    outputs = list(state)
    for index, parts in enumerate(zip(*iterations, strict=True)):
        axis, step = _get_scan_order(op, "output", index, len(parts[0].shape) + 1)
        outputs.append(layers.build_stack(op.builder, parts[::step], axis))
    return outputs


def _get_scan_order(op: OnnxOp, kind: str, index: int, rank: int) -> tuple[int, int]:
    """Return the axis and the step of scan input or output `index`."""
    axis, is_reversed = (op.attributes.get(f"scan_{kind}_{name}", {index: 0})[index] for name in ("axes", "directions"))
    return range(rank)[axis], -1 if is_reversed else 1
