"""Builds Einstein summations from transposes, sums and matrix products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.float_ops import FloatDense
from relay_patterns.ops.cpu.float_windows import FloatSum
from relay_patterns.qdq import layers
from relay_patterns.qdq.builder import QdqBuilder
from tir_passes.support.errors import Refusal

_ELLIPSIS_LABELS = "76543210"  # The labels of the axes that "..." stands for, aligned to the right.


class _Term(NamedTuple):
    x: Tensor
    labels: str  # One for each axis.

    def get_sizes(self, labels: Sequence[str]) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in labels]


def build_einsum(builder: QdqBuilder, equation: str, operands: Sequence[Tensor]) -> Tensor:
    """Build `np.einsum`, contracting the operands from left to right."""
    subscripts, arrow, output = equation.replace(" ", "").partition("->")
    terms = [_parse_term(x, labels) for x, labels in zip(operands, subscripts.split(","), strict=True)]
    all_labels = "".join(term.labels for term in terms)
    if not arrow:
        output = "..." + "".join(
            sorted(label for label in all_labels if label.isalpha() and all_labels.count(label) == 1)
        )
    output = output.replace("...", "".join(label for label in _ELLIPSIS_LABELS if label in all_labels))
    result, *remaining = (_take_diagonals(builder, term) for term in terms)
    while remaining:
        right = remaining.pop(0)
        result = _contract_pair(builder, result, right, output + "".join(term.labels for term in remaining))
    return _arrange_axes(builder, _sum_other_axes(builder, result, output), output)


def _parse_term(x: Tensor, labels: str) -> _Term:
    ellipsis_rank = len(x.shape) - len(labels.replace("...", ""))
    expanded = labels.replace("...", _ELLIPSIS_LABELS[len(_ELLIPSIS_LABELS) - ellipsis_rank :])
    if len(expanded) != len(x.shape):
        raise Refusal(f"The subscripts {labels!r} do not match the shape {list(x.shape)}. Correct the equation.")
    return _Term(x, expanded)


def _take_diagonals(builder: QdqBuilder, term: _Term) -> _Term:
    for label in dict.fromkeys(term.labels):
        if (count := term.labels.count(label)) > 1:
            others, [size] = term.labels.replace(label, ""), term.get_sizes(label)
            x = layers.build_transpose(
                builder, term.x, sorted(range(len(term.labels)), key=lambda axis: term.labels[axis] == label)
            )
            x = layers.build_reshape(builder, x, (*x.shape[: len(others)], size**count))
            diagonal = make_constant(np.ravel_multi_index((np.arange(size),) * count, (size,) * count), "diagonal")
            term = _Term(layers.build_gather(builder, x, diagonal, len(others)), others + label)
    return term


def _sum_other_axes(builder: QdqBuilder, term: _Term, retained: str) -> _Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in retained)
    labels = "".join(label for label in term.labels if label in retained)
    return _Term(builder.apply_op(FloatSum(axes=axes), term.x), labels) if axes else term


def _arrange_axes(builder: QdqBuilder, term: _Term, labels: Sequence[str]) -> Tensor:
    return layers.build_transpose(builder, term.x, [term.labels.index(label) for label in labels])


def _contract_pair(builder: QdqBuilder, left: _Term, right: _Term, retained: str) -> _Term:
    left = _sum_other_axes(builder, left, retained + right.labels)
    right = _sum_other_axes(builder, right, retained + left.labels)
    batch = [label for label in left.labels if label in right.labels and label in retained]
    summed = [label for label in left.labels if label not in retained]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    depths = np.broadcast_shapes(left.get_sizes(summed), right.get_sizes(summed))

    def build_matrices(term: _Term, free: list[str]) -> Tensor:
        x = _arrange_axes(builder, term, batch + free + summed)
        x = x if term.get_sizes(summed) == list(depths) else layers.build_broadcast(builder, x, depths)
        return layers.build_reshape(
            builder, x, (*term.get_sizes(batch), math.prod(term.get_sizes(free)), math.prod(depths))
        )

    products = builder.apply_op(FloatDense(), build_matrices(left, rows), build_matrices(right, columns))
    shape = (*products.shape[:-2], *left.get_sizes(rows), *right.get_sizes(columns))
    return _Term(layers.build_reshape(builder, products, shape), "".join(batch + rows + columns))
