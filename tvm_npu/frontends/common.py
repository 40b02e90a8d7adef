"""Utilities shared by the importers: the converter registry and error context."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from relay_patterns.ir.tensor import Tensor
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal

MALFORMED_MESSAGE = "The file is malformed: export or download it again."
LOOP_REMEDY = "A loop is unrolled, so export it with a fixed number of iterations, or run it in the application."


class ConverterRegistry[ConverterT: Callable[..., Any]](dict[str, ConverterT]):
    """Converters, keyed by the operator name in the source format."""

    def register_codes(self, *codes: str) -> Callable[[ConverterT], ConverterT]:
        def add_converter(converter: ConverterT) -> ConverterT:
            if duplicates := sorted(self.keys() & codes):
                raise ValueError(f"A converter is already registered for {', '.join(duplicates)}")
            self.update(dict.fromkeys(codes, converter))
            return converter

        return add_converter


def require_constant(x: Tensor, remedy: str) -> Array:
    if x.data is None:
        raise Refusal(f"{x.name!r} is computed at run time. {remedy}")
    return x.data


def check_branch_results(first: Tensor, second: Tensor) -> None:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        raise Refusal(
            f"Its branches give {first.dtype}{list(first.shape)} and {second.dtype}{list(second.shape)}. "
            "Give both one shape and type, or make the condition constant."
        )


@contextmanager
def add_error_context(context: str) -> Iterator[None]:
    """Re-raise conversion errors as a `Refusal` prefixed with `context`.

    This lets converters assume a well-formed operator instead of checking each operand and attribute.
    """
    try:
        with np.errstate(divide="raise", invalid="raise"):  # By default, division by zero and NaN results only warn.
            yield
    except Refusal as refusal:
        raise Refusal(f"{context}: {refusal}") from refusal
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        struct.error,
    ) as error:
        raise Refusal(f"{context} has invalid operands or attributes ({error!r}). Export it again.") from error
