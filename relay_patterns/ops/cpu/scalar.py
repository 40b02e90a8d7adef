"""Elementwise conversions, float arithmetic, division and comparison. Most run only on the CPU."""

import operator
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from tvm import te, tirx

from relay_patterns.emit.alu import emit_rescale
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.ir.fixed_point import get_dtype_range, rescale_expr
from relay_patterns.ir.operator import Operator, require_operation
from relay_patterns.ir.tensor import NARROW_TYPES, Tensor, TensorType
from relay_patterns.ops.logic_lowering import NPU_MEMBERS, make_operand_rule
from relay_patterns.shapes import broadcast_element, broadcast_shape
from tir_passes.hardware.accelerator import Op, Rounding
from tir_passes.ir.layers import Scale
from tir_passes.ir.views import View
from tir_passes.support.errors import Refusal


@dataclass(frozen=True)
class ScalarOperator(Operator):
    """An operator defined by a scalar TIR expression. Arguments broadcast as in NumPy."""

    operand_slice = slice(None)
    is_pointwise = True

    def compute_element(self, *values: Any, **unused: Any) -> Any:
        raise NotImplementedError

    def infer(self, *args: Tensor) -> TensorType:
        shape = broadcast_shape(*(x.shape for x in args))
        return TensorType(shape, str(self.compute_element(*(tirx.Var("x", x.dtype) for x in args)).ty.dtype))

    def compute(self, *args: te.Tensor) -> te.Tensor:
        def compute_at_index(*index: Any) -> Any:
            return self.compute_element(*(broadcast_element(x, index) for x in args))

        return te.compute(broadcast_shape(*(x.shape for x in args)), compute_at_index, name="result")


def to_float_expr(value: float) -> Any:
    return tirx.const(value, "float32")


@dataclass(frozen=True)
class Quantize(ScalarOperator, name="quantize"):
    """Quantizes float32 with ties away from zero."""

    scale: float
    zero_point: int
    dtype: str

    @staticmethod
    def round_to_int32(value: Any) -> Any:
        return tirx.call_pure_extern("float32", "roundf", value).astype("int32")  # tirx.round rounds ties to even

    def compute_element(self, x: Any) -> Any:
        low, high = (to_float_expr(limit - self.zero_point) for limit in get_dtype_range(self.dtype))
        clamped = tirx.min(tirx.max(x / to_float_expr(self.scale), low), high)
        return (self.round_to_int32(clamped) + self.zero_point).astype(self.dtype)


@dataclass(frozen=True)
class Dequantize(ScalarOperator, name="dequantize"):
    scale: float
    zero_point: int

    def compute_element(self, x: Any) -> Any:
        return (x.astype("int32") - self.zero_point).astype("float32") * to_float_expr(self.scale)


@dataclass(frozen=True)
class Comparable(ScalarOperator, name="comparable"):
    """Rescales a quantized value to an int32 in a common scale, for comparisons."""

    zero_point: int
    multiplier: int
    shift: int
    left_shift: int = 8

    check_operation = require_operation(Op.EQ)
    check_dtypes = make_operand_rule(Op.EQ, NARROW_TYPES)

    def compute_element(self, x: Any) -> Any:
        shifted = (x.astype("int32") - self.zero_point) * (1 << self.left_shift)
        return rescale_expr(shifted, self.multiplier, self.shift, Rounding.DOUBLE).astype("int32")

    def lower(self, builder: LayerBuilder, x: View) -> View:
        shifted = emit_rescale(builder, x, Scale(1 << self.left_shift), "int32", self.zero_point)
        return emit_rescale(builder, shifted, Scale(self.multiplier, self.shift))


@dataclass(frozen=True)
class Formula(ScalarOperator):
    """An operator without attributes. `FORMULAS` has one subclass for each."""

    formula: ClassVar[Callable[..., Any]]

    def infer(self, *args: Tensor) -> TensorType:
        dtypes = [x.dtype for x in args]
        if dtypes != self._get_expected_dtypes(dtypes):
            raise Refusal(f"{self.name} cannot take operands of {', '.join(dtypes)}. Export the model again.")
        return super().infer(*args)

    def _get_expected_dtypes(self, dtypes: list[str]) -> list[str]:
        kind = self.name.removeprefix("qnn.").split("_")[0]
        if kind == "select":
            return ["bool", dtypes[-1], dtypes[-1]]
        return [{"logical": "bool", "float": "float32"}.get(kind, dtypes[0])] * len(dtypes)

    def compute_element(self, *values: Any) -> Any:
        return type(self).formula(*values)


def _make_comparison(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Wrap `compare` to cast booleans to int8, since TVM's LLVM backend compares them as floats."""
    return lambda a, b: compare(*(x.astype("int8") if str(x.ty.dtype) == "bool" else x for x in (a, b)))


def _make_division(
    divide_floats: Callable[[Any, Any], Any], divide_integers: Callable[[Any, Any], Any]
) -> Callable[..., Any]:
    """Return a division for which an integer divisor of 0 gives 0 instead of a possible trap."""

    def divide_values(a: Any, b: Any) -> Any:
        dtype = str(a.ty.dtype)
        if dtype == "bool":
            raise Refusal("A division cannot take bool operands. Cast them to an integer type.")
        if dtype == "float32":
            return divide_floats(a, b)
        compute_dtype = (
            "int32" if np.can_cast(dtype, "int32") else "int64"
        )  # A Cortex-M divides 32 bits in one instruction.
        result = divide_integers(a.astype(compute_dtype), b.astype(compute_dtype)).astype(dtype)
        if dtype == "int32":  # INT32_MIN / -1 overflows.
            negated = divide_integers(a.astype("int64"), tirx.const(-1, "int64")).astype(dtype)
            result = tirx.if_then_else(tirx.EQ(b, -1), negated, result)
        return tirx.if_then_else(tirx.EQ(b, tirx.const(0, dtype)), tirx.const(0, dtype), result)

    return divide_values


def _compute_float_modulo(a: Any, b: Any) -> Any:
    """Return the remainder with the sign of the divisor."""
    a, b = a.astype("float64"), b.astype("float64")  # The product is exact in float64.
    return (a - b * tirx.floor(a / b)).astype("float32")


def _compute_gelu_tanh(x: Any) -> Any:
    return (
        to_float_expr(0.5)
        * x
        * (to_float_expr(1) + tirx.tanh(to_float_expr((2 / np.pi) ** 0.5) * (x + to_float_expr(0.044715) * x * x * x)))
    )


_FORMULAS: dict[str, Callable[..., Any]] = {
    "div": _make_division(operator.truediv, tirx.truncdiv),
    "floor_div": _make_division(lambda a, b: tirx.floor(a / b), tirx.floordiv),
    "floor_mod": _make_division(_compute_float_modulo, tirx.floormod),
    "equal": _make_comparison(tirx.EQ),
    "not_equal": _make_comparison(tirx.NE),
    "less": _make_comparison(tirx.LT),
    "less_equal": _make_comparison(tirx.LE),
    "greater": _make_comparison(tirx.GT),
    "greater_equal": _make_comparison(tirx.GE),
    "logical_and": tirx.And,
    "logical_or": tirx.Or,
    "logical_not": tirx.Not,
    "select": tirx.Select,
    "float_add": operator.add,
    "float_sub": operator.sub,
    "float_mul": operator.mul,
    "float_maximum": tirx.max,
    "float_minimum": tirx.min,
    "float_pow": tirx.power,
    "float_squared_difference": lambda a, b: (a - b) * (a - b),
    "float_prelu": lambda x, slope: tirx.Select(x < to_float_expr(0), x * slope, x),
    "float_clip": lambda x, low, high: tirx.min(tirx.max(x, low), high),
    "float_abs": tirx.abs,
    "float_neg": operator.neg,
    "float_square": lambda x: x * x,
    "float_sqrt": tirx.sqrt,
    "float_rsqrt": lambda x: to_float_expr(1) / tirx.sqrt(x),
    "float_exp": tirx.exp,
    "float_erf": tirx.erf,
    "float_log": tirx.log,
    "float_sin": tirx.sin,
    "float_cos": tirx.cos,
    "float_atan2": lambda y, x: tirx.call_pure_extern("float32", "atan2f", y, x),
    "float_floor": tirx.floor,
    "float_ceil": tirx.ceil,
    "float_round": tirx.nearbyint,
    "float_tanh": tirx.tanh,
    "float_logistic": lambda x: to_float_expr(1) / (to_float_expr(1) + tirx.exp(-x)),
    "float_elu": lambda x: tirx.Select(x < to_float_expr(0), tirx.exp(x) - to_float_expr(1), x),
    "float_hard_swish": lambda x: (
        x * tirx.min(tirx.max(x + to_float_expr(3), to_float_expr(0)), to_float_expr(6)) / to_float_expr(6)
    ),
    "float_gelu": lambda x: to_float_expr(0.5) * x * (to_float_expr(1) + tirx.erf(x * to_float_expr(0.5**0.5))),
    "float_gelu_tanh": _compute_gelu_tanh,
}


def _declare_formula(name: str, formula: Callable[..., Any]) -> Formula:
    members = {"formula": formula, "__module__": __name__, **NPU_MEMBERS.get(name, {})}
    declared: Formula = types.new_class(name, (Formula,), {"name": name}, lambda body: body.update(members))()
    return declared


FORMULAS = {name: _declare_formula(name, formula) for name, formula in _FORMULAS.items()}
