"""Computes any pointwise function of one int16 tensor within 1 LSB, as a sum of the NPU's interpolated tables.

One table has a knot every 128 inputs, which is too coarse at a kink, a pole or a step. Each further table magnifies
a window of the inputs, and holds the error that remains there.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from relay_patterns.ir.fixed_point import enumerate_dtype_values, get_dtype_range
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tabulation import TabulatedFunction, compose_functions
from relay_patterns.ir.tensor import Quantization, Tensor
from relay_patterns.ops.cpu.scalar import Formula
from relay_patterns.ops.elementwise.arithmetic import Add, Subtract
from relay_patterns.ops.tables.table import INT16_LUT_ENTRIES, InterpolatedTable
from relay_patterns.qdq.emitter import evaluate_op
from relay_patterns.qdq.quantized_type import QuantizedType
from relay_patterns.qdq.state import QdqState
from tir_passes.ir.views import Array

MAX_TABLE_COUNT = 16  # Each costs 2 KiB of flash and, after the first, three passes over the tensor.
MAX_FORMULA_DEPTH = 16
_MAX_ERROR = 1.49  # In LSB before rounding, so at most 1 LSB from the rounded result.
_SEGMENT_BITS = 7
_LOW, _HIGH = get_dtype_range("int16")
_INPUTS = np.arange(_LOW, _HIGH + 1)
_KNOTS = np.arange(INT16_LUT_ENTRIES) * 2**_SEGMENT_BITS + _LOW
_UNIT = Quantization(1.0, 0)


class _Table(NamedTuple):
    """A table whose input is `(x - center) << shift`, saturated."""

    center: int
    shift: int
    entries: Array

    def evaluate(self) -> Array:
        segments, offsets = np.divmod(((_INPUTS - self.center) << self.shift).clip(_LOW, _HIGH) - _LOW, 128)
        return np.asarray(self.entries[segments] + ((np.diff(self.entries)[segments] * offsets + 64) >> _SEGMENT_BITS))


def fuse_int16_function(builder: QdqState, x: Tensor, qtype: QuantizedType) -> Tensor | None:
    """Return `x` in `qtype` if it is a function of one int16 tensor that few enough tables fit, else None."""
    if qtype.dtype != "int16" or (function := _tabulate_tensor(builder, x, {})) is None:
        return None
    is_defined = ~np.isnan(function.values)  # No result is specified where the float function is NaN.
    if not is_defined.any():
        return None
    real = (function.values[is_defined].astype(np.float64) / qtype.scale + qtype.zero_point).clip(_LOW, _HIGH)
    if (tables := _fit_tables(np.interp(_INPUTS, _INPUTS[is_defined], real))) is None:
        return None
    result = None
    for center, shift, entries in tables:
        index = function.source
        if shift:
            magnify = Subtract.from_quantization(_UNIT, _UNIT, Quantization(2.0**-shift, 0), "int16")
            index = builder.emit_op(magnify, index, make_constant(np.int16(center), "center"))
        table = make_constant(entries.astype(np.int16), "table")
        term = builder.emit_op(InterpolatedTable(), index, table, quantization=qtype.quantization)
        add = Add.from_quantization(_UNIT, _UNIT, _UNIT, "int16")
        result = builder.emit_keeping_quantization(add, result, term) if result else term
    return result and qtype.requantize_tensor(builder, result)


def _tabulate_tensor(
    builder: QdqState, x: Tensor, cache: dict[Tensor, TabulatedFunction | None], depth: int = 0
) -> TabulatedFunction | None:
    """Tabulate `x` on demand: 65,536 values for every int16 tensor would take too much memory."""
    if x not in cache:
        cache[x], node = None, builder.producers.get(x)
        if (source := builder.quantized_sources.get(x)) and source.dtype == "int16":
            values = QuantizedType.from_tensor(source).dequantize_values(enumerate_dtype_values("int16"))
            cache[x] = TabulatedFunction(source, values)
        elif node and isinstance(node.op, Formula) and depth < MAX_FORMULA_DEPTH:
            get_function = partial(_tabulate_tensor, builder, cache=cache, depth=depth + 1)
            cache[x] = compose_functions(node.inputs, x, get_function, partial(evaluate_op, node.op))
    return cache[x]


def _fit_tables(real: Array) -> list[_Table] | None:
    """Greedily add the table that removes the most error, until the saturating sum is within `_MAX_ERROR`."""
    tables = [_fit_table(real, 0, 0)]
    total = tables[0].evaluate()
    while (inexact := np.flatnonzero(np.abs(real - total) > _MAX_ERROR)).size:
        if len(tables) == MAX_TABLE_COUNT:
            return None
        residual = real - total
        worst = int(np.abs(residual).argmax())
        candidates = []
        for shift in range(1, _SEGMENT_BITS + 1):
            nearby = inexact[np.abs(inexact - worst) < _HIGH >> shift]
            # A kink needs a knot on it. A smooth error needs knots on those of the first table.
            centers = dict.fromkeys([worst, int(nearby[0] + nearby[-1] + 128) // 256 * 128])
            candidates += [_fit_table(residual, min(center + _LOW, _HIGH), shift) for center in centers]
        totals = [(total + table.evaluate()).clip(_LOW, _HIGH) for table in candidates]
        best = int(np.argmin([np.log(np.abs(real - x).clip(_MAX_ERROR) / _MAX_ERROR).sum() for x in totals]))
        tables.append(candidates[best])
        total = totals[best]
    return tables


def _fit_table(values: Array, center: int, shift: int) -> _Table:
    positions, half_step = center + _KNOTS / 2**shift, 64 / 2**shift
    entries = np.interp(positions, _INPUTS, values)
    if positions[-1] == _HIGH + 1:
        entries[-1] += values[-1] - values[-2]
    if shift < _SEGMENT_BITS:  # Moving each knot by half of the error beside it halves the largest error.
        errors = np.interp(positions[:-1] + half_step, _INPUTS, values) - (entries[:-1] + entries[1:]) / 2
        before, after = np.pad(errors, (1, 0), "edge"), np.pad(errors, (0, 1), "edge")
        entries += np.where(np.abs(before) < np.abs(after), before, after) / 2
    if shift:  # Inputs outside the window saturate to its ends, and must add nothing.
        entries[[0, -2, -1]] = 0
    entries = np.rint(entries).clip(_LOW, _HIGH).astype(np.int64)
    while (steep := np.flatnonzero(np.abs(np.diff(entries)) > _HIGH)).size:  # The slope of a segment is an int16.
        ends = np.union1d(steep, steep + 1)
        entries[ends] = entries[ends].clip(-(_HIGH // 2), _HIGH // 2)
    return _Table(center, shift, entries)
