"""The lowerings and rules of the scalar formulas that some NPUs can compute."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.emit.logic import emit_division, emit_logical, emit_negated_comparison, emit_select
from relay_patterns.ir.operator import Operator, Rule, define_rule, require_operation
from relay_patterns.ir.tensor import NPU_TYPES, Tensor
from tir_passes.hardware.accelerator import Op
from tir_passes.ir.views import View

_ALL_TYPES = ("bool", *NPU_TYPES)


def make_operand_rule(operation: Op, dtypes: Sequence[str]) -> Rule:
    """Return the rule for the operand types on each NPU that has `operation`."""

    @define_rule(
        f"operands are {' or '.join(filter(None, (', '.join(dtypes[:-1]), dtypes[-1])))}",
        f"Cast the operands to {dtypes[-1]}.",
        applies_to=lambda limits: operation in limits.operations,
    )
    def check_operand_dtypes(op: Operator, *args: Tensor) -> Iterator[str]:
        return (f"an operand is {dtype}" for dtype in dict.fromkeys(x.dtype for x in args) if dtype not in dtypes)

    return check_operand_dtypes


def _make_members(
    operation: Op | None, emit: Callable[..., View], dtypes: Sequence[str] = _ALL_TYPES
) -> dict[str, Any]:
    """`operation` is the one that `emit` requires, if some NPUs lack it."""

    def lower(self: Operator, builder: LayerBuilder, *args: View) -> View:
        return emit(builder, *args)

    rules = {"check_operation": require_operation(operation)} if operation else {}
    return {"lower": lower, **rules, "check_dtypes": make_operand_rule(operation or Op.ADD, dtypes)}


def _make_comparison(negation: Op, is_swapped: bool = False) -> dict[str, Any]:
    """`a compare b` is `not (a negation b)`, or `not (b negation a)` if `is_swapped`."""

    def emit_comparison(builder: LayerBuilder, a: View, b: View) -> View:
        return emit_negated_comparison(negation, builder, *((b, a) if is_swapped else (a, b)))

    return _make_members(negation, emit_comparison)


NPU_MEMBERS = {  # The class members that each formula gains.
    "div": _make_members(Op.DIV, emit_division, ("int32",)),
    "equal": _make_comparison(Op.NE),
    "not_equal": _make_comparison(Op.EQ),
    "less": _make_comparison(Op.GE),
    "less_equal": _make_comparison(Op.GT),
    "greater": _make_comparison(Op.GE, is_swapped=True),
    "greater_equal": _make_comparison(Op.GT, is_swapped=True),
    "logical_and": _make_members(None, functools.partial(emit_logical, Op.AND), ("bool",)),
    "logical_or": _make_members(None, functools.partial(emit_logical, Op.OR), ("bool",)),
    "logical_not": _make_members(None, functools.partial(emit_logical, Op.XOR), ("bool",)),
    "select": _make_members(None, emit_select),
}
