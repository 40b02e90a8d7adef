"""The base class of elementwise operators that define one formula for both TE and NumPy."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from tvm import te, tirx

from relay_patterns.ir.fixed_point import apply_scale, bind_let, clamp_expr, get_dtype_range, rescale_expr, to_int_expr
from relay_patterns.ir.operator import Operator, Rule, define_rule
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.shapes import broadcast_element, broadcast_shape
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal


class ArithmeticOps(NamedTuple):
    """The primitives that a formula needs besides Python's operators, on int64 values.

    `let` binds a value that is used more than once.
    """

    scale: Callable[..., Any]
    minimum: Callable[..., Any]
    maximum: Callable[..., Any]
    where: Callable[..., Any]
    let: Callable[..., Any]
    constant: Callable[..., Any]

    def clamp_value(self, value: Any, limits: tuple[int, int]) -> Any:
        return self.minimum(self.maximum(value, self.constant(limits[0])), self.constant(limits[1]))


NUMPY_OPS = ArithmeticOps(apply_scale, np.minimum, np.maximum, np.where, lambda value, body: body(value), np.int64)
TE_OPS = ArithmeticOps(rescale_expr, tirx.min, tirx.max, tirx.Select, bind_let, to_int_expr)


def make_dtype_rule(dtypes: Sequence[str]) -> Rule:
    @define_rule(f"tensors are {', '.join(dtypes[:-1])} or {dtypes[-1]}", "Quantize the operator to int8 or int16.")
    def check_dtypes(op: Any, *args: Tensor) -> Iterator[str]:
        actual_dtypes = dict.fromkeys([*(arg.dtype for arg in args), op.infer(*args).dtype])
        return (f"a tensor is {dtype}" for dtype in actual_dtypes if dtype not in dtypes)

    return check_dtypes


@dataclass(frozen=True)
class Pointwise(Operator):
    """Arguments broadcast as in NumPy. The result saturates to its type, unless `wraps` is set."""

    is_pointwise = True
    operand_slice = slice(None)
    wraps: ClassVar[bool] = False

    @abstractmethod
    def apply_formula(self, ops: ArithmeticOps, *values: Any, **unused: Any) -> Any:
        """Return one element of the result, before it is cast to the result type."""

    def get_result_dtype(self, dtype: str) -> str:
        """Return the result type, given the `dtype` of the first argument."""
        return dtype

    def get_result_range(self, dtype: str) -> tuple[int, int]:
        """Return the minimum and maximum of a result of `dtype`."""
        return get_dtype_range("int64" if self.wraps else dtype)

    def infer(self, *args: Tensor) -> TensorType:
        try:
            inspect.signature(self.apply_formula).bind(NUMPY_OPS, *args)
        except TypeError:
            raise Refusal(f"{self.name} cannot take {len(args)} operand(s). Export the model again.") from None
        if self.get_result_dtype(args[0].dtype) == "bool":
            raise Refusal(f"{self.name} cannot take bool operands. Cast {args[0].name!r} to an integer type.")
        return TensorType(broadcast_shape(*(arg.shape for arg in args)), self.get_result_dtype(args[0].dtype))

    def evaluate_numpy(self, *args: Array) -> Array:
        dtype = self.get_result_dtype(args[0].dtype.name)
        result = self.apply_formula(NUMPY_OPS, *(arg.astype(np.int64) for arg in args))
        return np.asarray(NUMPY_OPS.clamp_value(result, self.get_result_range(dtype))).astype(dtype)

    def compute(self, *args: te.Tensor) -> te.Tensor:
        dtype = self.get_result_dtype(str(args[0].dtype))

        def compute_element(*index: Any) -> Any:
            result = self.apply_formula(TE_OPS, *(to_int_expr(broadcast_element(arg, index)) for arg in args))
            return clamp_expr(result, self.get_result_range(dtype), dtype)

        return te.compute(broadcast_shape(*(arg.shape for arg in args)), compute_element)
