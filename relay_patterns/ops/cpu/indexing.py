"""CPU-only operators whose addresses depend on values: top-k selection and slice updates."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from relay_patterns.ir.fixed_point import clamp_expr
from relay_patterns.ir.loops import make_if, make_loop_nest
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.shapes import get_static_shape
from tir_passes.support.errors import Refusal


@dataclass(frozen=True)
class TopIndices(Operator, name="top_indices"):
    """The int32 indices of the `count` largest values along the last axis, in order. Ties select the first index."""

    count: int
    is_ascending: bool = False  # Selects the smallest values instead.

    def infer(self, x: Tensor) -> TensorType:
        if not x.shape or x.dtype == "bool" or not 0 <= self.count <= x.shape[-1]:
            raise Refusal(f"{x.dtype}{list(x.shape)} has no {self.count} largest values. Export the model again.")
        return TensorType((*x.shape[:-1], self.count), "int32")

    def compute(self, x: te.Tensor) -> te.Tensor:
        shape = (*get_static_shape(x)[:-1], self.count)
        return te.extern(shape, [x], self._select_indices, dtype="int32", name="top_indices")

    def _select_indices(self, inputs: list[Any], outputs: list[Any]) -> Any:
        """Select the best value after the previous selection in each pass, which needs no sort and no mask."""
        [x], [selected] = inputs, outputs

        def select_index(*index: Any) -> Any:
            *row, rank = index
            best, previous = selected[index], tirx.max(selected[(*row, tirx.max(rank - 1, 0))], 0)

            def is_before(first: Any, second: Any) -> Any:
                a, b = x[(*row, first)], x[(*row, second)]
                return tirx.any(a < b if self.is_ascending else a > b, tirx.all(tirx.EQ(a, b), first < second))

            def test_candidate(candidate: Any) -> Any:
                is_better = tirx.any(best < 0, is_before(candidate, tirx.max(best, 0)))
                is_unselected = tirx.any(rank < 1, is_before(previous, candidate))
                return make_if(tirx.all(is_better, is_unselected), tirx.BufferStore(selected, candidate, index))

            reset = tirx.BufferStore(selected, tirx.const(-1, "int32"), index)
            return tirx.stmt_seq(reset, make_loop_nest([x.shape[-1]], test_candidate))

        return make_loop_nest(list(selected.shape), select_index)


@dataclass(frozen=True)
class UpdateSlice(Operator, name="update_slice"):
    """`x` with `update` written at the coordinates `start`, which are clamped so that it fits."""

    def infer(self, x: Tensor, update: Tensor, start: Tensor) -> TensorType:
        fits = len(update.shape) == len(x.shape) and all(a <= b for a, b in zip(update.shape, x.shape, strict=True))
        if not fits or update.dtype != x.dtype or start.shape != (len(x.shape),) or np.dtype(start.dtype).kind != "i":
            raise Refusal(
                f"An update of {update.dtype}{list(update.shape)} at {start.dtype}{list(start.shape)} does not fit "
                f"{x.dtype}{list(x.shape)}. Export the model again."
            )
        return TensorType(x.shape, x.dtype)

    def compute(self, x: te.Tensor, update: te.Tensor, start: te.Tensor) -> te.Tensor:
        sizes = list(zip(get_static_shape(x), get_static_shape(update), strict=True))

        def compute_element(*index: Any) -> Any:
            offsets, bounds_checks = list(index), []
            for axis, (size, update_size) in enumerate(sizes):
                if update_size < size:
                    offsets[axis] = index[axis] - clamp_expr(start(axis), (0, size - update_size), "int32")
                    bounds_checks += [offsets[axis] >= 0, offsets[axis] < update_size]
            if not bounds_checks:
                return update(*index)
            return tirx.if_then_else(tirx.all(*bounds_checks), update(*offsets), x(*index))

        return te.compute(x.shape, compute_element, name="updated")
