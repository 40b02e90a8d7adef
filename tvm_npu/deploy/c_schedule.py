"""Loop schedules for Cortex-M. All preserve the order of accumulation."""

from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from relay_patterns.ir.cpu_kernels import SHORT_LOOP_EXTENT, get_cpu_kernel
from relay_patterns.ir.graph import Node

_CHANNEL_TILE_SIZE = 16  # The number of accumulators on the stack; also the bytes in a Helium vector.
_IF_THEN_ELSE_OP = tirx.if_then_else(tirx.Var("test", "bool"), 0, 1).op.name


def schedule_kernel(node: Node) -> Any:
    """Return the scheduled PrimFunc of `node`, with the same parameters as its unscheduled CPU kernel."""
    schedule = get_cpu_kernel(_flatten_pointwise(node)).create_schedule(_CHANNEL_TILE_SIZE)
    function = schedule.mod["main"]
    if function.body.block.name_hint != "root":  # A single `te.extern` stage has no root block, and no reduction.
        return function
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        if schedule.get(block).init is not None and _get_reduction_loops(schedule, block):
            _move_channels_innermost(schedule, block)
            # Otherwise TVM tests for the first iteration inside the loops.
            schedule.decompose_reduction(block, _get_reduction_loops(schedule, block)[0])
    return schedule.mod["main"]


def _flatten_pointwise(node: Node) -> Node:
    """Flatten the operands of a pointwise `node` to one dimension if it broadcasts only scalars."""
    operands, size = node.inputs[node.op.operand_slice], node.outputs[0].size
    if not node.op.is_pointwise or any(x.size not in (1, size) for x in operands):
        return node
    positions = range(len(node.inputs))[node.op.operand_slice]
    inputs = (replace(x, shape=(x.size,)) if i in positions else x for i, x in enumerate(node.inputs))
    return replace(node, inputs=tuple(inputs))


def _get_reduction_loops(schedule: Any, block: Any) -> list[Any]:
    realizes = _find_nodes(schedule.mod["main"].body, s_tir.SBlockRealize)
    [realize] = (candidate for candidate in realizes if candidate.block.same_as(schedule.get(block)))
    variables = {
        variable
        for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True)
        if axis.iter_type == tirx.IterVar.CommReduce
        for variable in _find_nodes(value, tirx.Var)
    }
    return [loop for loop in schedule.get_loops(block) if schedule.get(loop).loop_var in variables]


def _move_channels_innermost(schedule: Any, block: Any) -> None:
    """Move the channel loop inside a small window, to share its bounds checks and allow vectorization."""
    loops, window = schedule.get_loops(block), _get_reduction_loops(schedule, block)
    if len(loops) > len(window) > 1 and int(schedule.get(window[-1]).extent) < SHORT_LOOP_EXTENT:
        channels = loops[-len(window) - 1]
        if len(schedule.get_child_blocks(channels)) == 1:
            schedule.reorder(*window, channels)


def unswitch_loops(body: Any) -> Any:
    """Hoist loop-invariant conditions, such as padding checks, out of innermost loops."""

    def unswitch_loop(loop: Any) -> Any:
        if not isinstance(loop.body, tirx.BufferStore):
            return loop
        for conditional in _find_nodes(loop.body.value, tvm.ir.Call):
            if conditional.op.name == _IF_THEN_ELSE_OP and _is_invariant(conditional.args[0], loop):
                return tirx.IfThenElse(
                    conditional.args[0], *(_replace_call(loop, conditional, value) for value in conditional.args[1:])
                )
        return loop

    return tvm_ffi.structural_map(body, [(tirx.For, unswitch_loop)])


def _find_nodes(root: Any, kind: type) -> list[Any]:
    matches: list[Any] = []
    tvm_ffi.structural_walk(root, [(kind, matches.append)])
    return matches


def _is_invariant(condition: Any, loop: Any) -> bool:
    inner = {loop.loop_var, *(let.var for let in _find_nodes(loop.body.value, tirx.Let))}
    return not _find_nodes(condition, tvm.ir.TensorLoad) and inner.isdisjoint(_find_nodes(condition, tirx.Var))


def _replace_call(root: Any, old: Any, new: Any) -> Any:
    return tvm_ffi.structural_map(root, [(tvm.ir.Call, lambda call: new if call.same_as(old) else call)])
