"""The first argument of the ATen converters, and their registry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.qdq import layers
from relay_patterns.qdq.builder import QdqBuilder
from tvm_npu.frontends.common import ConverterRegistry

type Operand = Tensor | float
type Axes = int | Sequence[int] | None


@dataclass(frozen=True)
class AtenOp:
    code: str
    shape: tuple[int, ...]  # The declared shape of the first result.
    dtype: str
    builder: QdqBuilder

    def to_tensor(self, x: Operand, dtype: str | None = None) -> Tensor:
        """Return a tensor or a Python scalar as a tensor of `dtype`, by default that of the result."""
        if isinstance(x, Tensor):
            return layers.build_cast(self.builder, x, dtype or self.dtype)
        with np.errstate(over="ignore"):
            return make_constant(np.array(x).astype(dtype or self.dtype))

    def apply_formula(self, name: str, *args: Any) -> Tensor:
        return self.builder.apply_formula(name, *args)

    def reshape_result(self, x: Tensor) -> Tensor:
        return layers.build_reshape(self.builder, x, self.shape)


def normalize_axes(x: Tensor, dim: Axes) -> tuple[int, ...]:
    """Return the sorted axes of a reduction. None and an empty list select all axes."""
    axes = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return tuple(sorted({x.normalize_axis(axis) for axis in axes}))


# A converter takes an `AtenOp`, and the call's arguments as keywords with the names and defaults of ATen's schema.
# It may omit trailing results, which the program must then not use.
CONVERTERS = ConverterRegistry[Callable[..., Tensor | Sequence[Tensor]]]()


def register_converter[ConverterT: Callable[..., Any]](*codes: str) -> Callable[[ConverterT], ConverterT]:
    """Register a converter and keep its type, since converters call each other."""
    return cast(Callable[[ConverterT], ConverterT], CONVERTERS.register_codes(*codes))
