"""CPU-only detection post-processing: gather by coordinates, box decoding and non-maximum suppression."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from relay_patterns.ir.fixed_point import bind_let, clamp_expr
from relay_patterns.ir.loops import make_if, make_loop
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.ops.cpu.scalar import to_float_expr
from tir_passes.support.errors import Refusal

_BOX, _CLASS, _CONFLICTS = range(3)  # The columns of the table of selected detections.


@dataclass(frozen=True)
class GatherNd(Operator, name="gather_nd"):
    """The last axis of `indices` holds coordinates in the first axes of `x`. They are clamped to range."""

    def infer(self, x: Tensor, indices: Tensor) -> TensorType:
        if not x.size or np.dtype(indices.dtype).kind != "i" or not indices.shape or indices.shape[-1] > len(x.shape):
            raise Refusal(f"{indices.dtype}{list(indices.shape)} cannot index {x.shape}. Export the model again.")
        return TensorType(indices.shape[:-1] + x.shape[indices.shape[-1] :], x.dtype)

    def compute(self, x: te.Tensor, indices: te.Tensor) -> te.Tensor:
        sizes, (*outer, depth) = [int(size) for size in x.shape], map(int, indices.shape)

        def compute_element(*index: Any) -> Any:
            coordinates = [
                clamp_expr(indices(*index[: len(outer)], k), (0, sizes[k] - 1), "int32") for k in range(depth)
            ]
            return x(*coordinates, *index[len(outer) :])

        return te.compute((*outer, *sizes[depth:]), compute_element, name="gathered")


@dataclass(frozen=True)
class DecodeBoxes(Operator, name="decode_boxes"):
    """Decodes offsets (1, N, >= 4) and anchors (N, 4), both (y, x, height, width), to corners (N, 4)."""

    divisors: tuple[float, float, float, float]

    def infer(self, offsets: Tensor, anchors: Tensor) -> TensorType:
        if offsets.shape[:-1] != (1, *anchors.shape[:1]) or anchors.shape[1:] != (4,) or offsets.shape[-1] < 4:
            raise Refusal(f"Boxes of shape {offsets.shape} do not match anchors of {anchors.shape}. Export it again.")
        return TensorType(anchors.shape, "float32")

    def compute(self, offsets: te.Tensor, anchors: te.Tensor) -> te.Tensor:
        def compute_corner(box: Any, column: Any) -> Any:
            """Compute in float64 until the last step, as TFLite does."""
            axis = column % 2

            def load_offset(first_column: int) -> Any:
                y_divisor, x_divisor = (
                    tirx.FloatImm("float64", value) for value in self.divisors[first_column : first_column + 2]
                )
                return offsets[0, box, first_column + axis].astype("float64") / tirx.Select(
                    axis < 1, y_divisor, x_divisor
                )

            center, size = (anchors[box, first_column + axis].astype("float64") for first_column in (0, 2))
            half_size = (tirx.exp(load_offset(2)) * size * tirx.FloatImm("float64", 0.5)).astype("float32")
            return (load_offset(0) * size + center).astype("float32") + half_size * tirx.Select(
                column < 2, to_float_expr(-1), to_float_expr(1)
            )

        return te.compute(anchors.shape, compute_corner, name="corners")


@dataclass(frozen=True, kw_only=True)
class NonMaxSuppression(Operator, name="suppress_overlaps"):
    """Greedy non-maximum suppression of corners (N, 4) by scores (1, N, C), which may stay quantized.

    The results are boxes, classes, scores and their count, padded with zeros. Ties are ordered by class, then by box.
    """

    classes: int  # The last `classes` scores are used; earlier ones are background.
    detections: int
    score_threshold: float
    overlap_threshold: float  # A threshold on the intersection over union.
    per_class: int | None = None  # Maximum detections per class; None suppresses across all classes.
    labels: int = 1  # Without `per_class`, the number of top classes to list for each box.
    scale: float = 1.0
    zero_point: int = 0

    def infer(self, corners: Tensor, scores: Tensor) -> list[TensorType]:
        is_valid = scores.shape[:-1] == (1, corners.shape[0]) and 1 <= self.labels <= self.classes <= scores.shape[-1]
        if not is_valid or not corners.size or self.detections < 1:
            raise Refusal(f"Scores of shape {scores.shape} do not match {self}. Export the model again.")
        row_count = self.detections * self.labels
        return [TensorType(shape, "float32") for shape in ((1, row_count, 4), (1, row_count), (1, row_count), (1,))]

    def compute(self, corners: te.Tensor, scores: te.Tensor) -> list[te.Tensor]:
        background_count, row_count = int(scores.shape[2]) - self.classes, self.detections * self.labels
        candidates = scores
        if self.per_class is None:
            k = te.reduce_axis((0, self.classes), "k")
            candidates = te.compute(
                (1, corners.shape[0], 1), lambda _, b, c: te.max(scores[0, b, background_count + k], k)
            )
        selected = te.extern(
            (self.detections, 3), [corners, candidates], self._select_detections, dtype="int32", name="picks"
        )

        def get_box(row: Any) -> Any:
            return tirx.max(selected[row // self.labels, _BOX], 0)

        def get_score(row: Any, label: Any) -> Any:
            return scores[0, get_box(row), background_count + label]

        def fill_unused_row(row: Any, value: Any) -> Any:
            return tirx.Select(selected[row // self.labels, _BOX] < 0, to_float_expr(0), value.astype("float32"))

        if self.per_class is None:
            label = self._select_top_classes(get_score, row_count)
        else:
            label = te.compute((row_count,), lambda row: selected[row, _CLASS], name="label")
        d = te.reduce_axis((0, self.detections), "d")
        return [
            te.compute(
                (1, row_count, 4),
                lambda _, row, column: fill_unused_row(row, corners[get_box(row), column]),
                name="boxes",
            ),
            te.compute((1, row_count), lambda _, row: fill_unused_row(row, label[row]), name="classes"),
            te.compute(
                (1, row_count),
                lambda _, row: fill_unused_row(row, self._dequantize_score(get_score(row, label[row]))),
                name="scores",
            ),
            te.compute((1,), lambda _: te.sum((selected[d, _BOX] >= 0).astype("float32"), d), name="count"),
        ]

    def _dequantize_score(self, score: Any) -> Any:
        return (score.astype("float32") - to_float_expr(self.zero_point)) * to_float_expr(self.scale)

    def _select_top_classes(self, get_score: Callable[[Any, Any], Any], row_count: int) -> te.Tensor:
        """Return the class of each row: the class whose score has rank `row % labels` within the row's box."""
        other, label = te.reduce_axis((0, self.classes), "other"), te.reduce_axis((0, self.classes), "label")

        def compute_rank(row: Any, current: Any) -> Any:
            other_score, current_score = get_score(row, other), get_score(row, current)
            return te.sum(
                tirx.Select(other < current, other_score >= current_score, other_score > current_score).astype("int32"),
                other,
            )

        rank = te.compute((row_count, self.classes), compute_rank, name="rank")
        return te.compute(
            (row_count,),
            lambda row: te.max(tirx.Select(tirx.EQ(rank[row, label], row % self.labels), label.var, 0), label),
        )

    def _select_detections(self, inputs: list[Any], outputs: list[Any]) -> Any:
        """Select the best unsuppressed candidate in each iteration, which needs no sort and no mask."""
        (corners, scores), [selected] = inputs, outputs
        classes, class_limit = (1, self.detections) if self.per_class is None else (self.classes, self.per_class)
        first_class = int(scores.shape[2]) - classes
        iteration, label, box, earlier = (tirx.Var(name, "int32") for name in ("iteration", "label", "box", "earlier"))

        def make_store(column: int, value: Any) -> Any:
            return tirx.BufferStore(selected, tirx.convert(value), [iteration, column])

        earlier_box = selected[earlier, _BOX]
        is_suppressed = tirx.any(
            tirx.EQ(earlier_box, box), _compute_iou(corners, earlier_box, box) > to_float_expr(self.overlap_threshold)
        )
        count_conflict = make_if(
            tirx.EQ(selected[earlier, _CLASS], label),
            make_store(_CONFLICTS, selected[iteration, _CONFLICTS] + tirx.Select(is_suppressed, class_limit, 1)),
        )
        score = scores[0, box, first_class + label]
        best_score = scores[0, tirx.max(selected[iteration, _BOX], 0), first_class + selected[iteration, _CLASS]]
        test_candidate = make_if(
            tirx.all(
                tirx.any(selected[iteration, _BOX] < 0, score > best_score),
                self._dequantize_score(score) >= to_float_expr(self.score_threshold),
            ),
            make_store(_CONFLICTS, 0),
            make_loop(earlier, iteration, count_conflict),
            make_if(selected[iteration, _CONFLICTS] < class_limit, make_store(_BOX, box), make_store(_CLASS, label)),
        )
        should_continue = tirx.any(iteration < 1, selected[tirx.max(iteration - 1, 0), _BOX] >= 0)
        search = make_if(should_continue, make_loop(label, classes, make_loop(box, scores.shape[1], test_candidate)))
        return make_loop(iteration, self.detections, tirx.stmt_seq(make_store(_BOX, -1), make_store(_CLASS, 0), search))


def _compute_iou(corners: Any, a: Any, b: Any) -> Any:
    """Return the intersection over union of boxes `a` and `b`, which is 0 if either is empty."""

    def compute_area(box: Any) -> Any:
        return (corners[box, 2] - corners[box, 0]) * (corners[box, 3] - corners[box, 1])

    def compute_overlap(axis: int) -> Any:
        end, start = tirx.min(corners[a, axis + 2], corners[b, axis + 2]), tirx.max(corners[a, axis], corners[b, axis])
        return tirx.max(end - start, to_float_expr(0))

    return bind_let(
        compute_overlap(0) * compute_overlap(1),
        lambda intersection: tirx.Select(
            intersection > to_float_expr(0),
            intersection / (compute_area(a) + compute_area(b) - intersection),
            to_float_expr(0),
        ),
    )
