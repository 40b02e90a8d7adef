"""Represents a pointwise function of one integer tensor by a table of all its results."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from relay_patterns.ir.tensor import Tensor
from tir_passes.ir.views import Array


class TabulatedFunction(NamedTuple):
    """A tensor's value for each possible value of `source`."""

    source: Tensor
    values: Array


def compose_functions(
    operands: Sequence[Tensor],
    result: Tensor,
    get_function: Callable[[Tensor], TabulatedFunction | None],
    evaluate: Callable[[list[Array]], Array],
) -> TabulatedFunction | None:
    """Tabulate the pointwise `result` if each operand is a uniform constant or a function of the same tensor."""
    functions = {x: function for x in operands if x.data is None and (function := get_function(x))}
    sources = {function.source for function in functions.values()}
    if len(sources) != 1 or (source := sources.pop()).shape != result.shape:
        return None
    arguments = []
    for x in operands:
        if x in functions:
            arguments.append(functions[x].values)
        elif x.data is not None and x.size and x.data.min() == x.data.max():
            arguments.append(np.full(256 ** np.dtype(source.dtype).itemsize, x.data.flat[0]))
        else:
            return None
    return TabulatedFunction(source, evaluate(arguments))
