"""Resizing of NHWC tensors. Constant `rows` and `columns` are the input coordinates of each output.

Model formats differ only in how they derive those coordinates, so the importers compute them.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tvm import te, tirx

from relay_patterns import limits
from relay_patterns.emit.alternatives import emit_fastest
from relay_patterns.emit.alu import emit_binary
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.emit.window_axis import LAYER_OVERHEAD_CYCLES, Pair, make_window_axes
from relay_patterns.ir.operator import Operator, define_rule
from relay_patterns.ir.tensor import NARROW_TYPES, Tensor, TensorType
from relay_patterns.ops.linear.conv_lowering import ConvLowering, make_uniform_weights
from relay_patterns.ops.linear.weighted import MAX_WEIGHT, check_input_dtype, get_max_magnitude
from relay_patterns.ops.sampling.pooling import divide_rounded, quantize_reciprocal
from relay_patterns.ops.sampling.resampling import emit_resampling, fit_bilinear_axis, fit_nearest_axis
from relay_patterns.shapes import to_slice
from tir_passes.hardware.accelerator import Op, Upscale
from tir_passes.ir.layers import Scale, Window
from tir_passes.ir.views import Array, View
from tir_passes.support.errors import Refusal

MAX_PERIOD = 64
MAX_SINGLE_PASS_LAYERS = 16  # Up to this count, one pass over both axes is faster than one pass per axis.
MAX_LARGE_SINGLE_PASS_LAYERS = 40  # The limit for a large feature map; more layers would not fit one cascade.


class ResizeRun(NamedTuple):
    """Evenly spaced `outputs`, each at an offset of `fraction` from one of the evenly spaced `inputs`."""

    outputs: range
    inputs: range
    fraction: int


@dataclass(frozen=True)
class ResizeNearest(Operator, name="resize_nearest"):
    """`x[:, rows][:, :, columns]`"""

    check_input = check_input_dtype

    def infer(self, x: Tensor, rows: Tensor, columns: Tensor) -> TensorType:
        return _infer_resized_type(x, rows, columns, (1, 1))

    def compute(self, x: te.Tensor, rows: te.Tensor, columns: te.Tensor) -> te.Tensor:
        shape = x.shape[0], rows.shape[0], columns.shape[0], x.shape[3]
        return te.compute(shape, lambda n, oy, ox, c: x[n, rows[oy], columns[ox], c], name="resized")

    def lower(self, builder: LayerBuilder, x: View, rows: View, columns: View) -> View:
        return _lower_nearest(builder, x, rows.to_array(), columns.to_array())


@dataclass(frozen=True)
class ResizeBilinear(Operator, name="resize_bilinear"):
    """Bilinear resize with integer coordinates in units of `1 / unit`. Ties round away from zero.

    With float32 coordinates the arithmetic is float32, as in TFLite's uint8 kernel.
    """

    unit: Pair = (1, 1)

    check_input = check_input_dtype

    def infer(self, x: Tensor, rows: Tensor, columns: Tensor) -> TensorType:
        return _infer_resized_type(x, rows, columns, self.unit)

    def compute(self, x: te.Tensor, rows: te.Tensor, columns: te.Tensor) -> te.Tensor:
        dtype, is_float = str(x.dtype), str(rows.dtype) == "float32"
        sum_dtype = "float32" if is_float else "int32" if _get_max_sum(dtype, self.unit) < 1 << 30 else "int64"

        def get_taps(axis: int, position: Any) -> list[tuple[Any, Any]]:
            unit = self.unit[axis]
            low = position.astype("int32") // unit
            fraction = position.astype(sum_dtype) - (low * unit).astype(sum_dtype)
            return [(low, unit - fraction), (tirx.min(low + 1, int(x.shape[1 + axis]) - 1), fraction)]

        def compute_element(n: Any, oy: Any, ox: Any, c: Any) -> Any:
            first, *others = (
                x[n, iy, ix, c].astype(sum_dtype) * wy * wx
                for (ix, wx), (iy, wy) in itertools.product(get_taps(1, columns[ox]), get_taps(0, rows[oy]))
            )
            total = sum(others, first)
            return (
                total + 0.5 if is_float else divide_rounded(total, tirx.const(math.prod(self.unit), sum_dtype))
            ).astype(dtype)

        return te.compute((x.shape[0], rows.shape[0], columns.shape[0], x.shape[3]), compute_element, name="resized")

    @define_rule("interpolation is in fixed point", "Quantize the model to int8, or resize by a power of two.")
    def check_fixed_point(self, x: Tensor, rows: Tensor, columns: Tensor) -> Iterator[str]:
        if rows.dtype == "float32":
            yield f"{x.dtype} from {x.shape[1]}x{x.shape[2]} to {rows.size}x{columns.size} interpolates in float32"

    @define_rule(
        "a weighted sum of four inputs fits 30 bits", "Quantize this part to 8 bits, or resize by a power of two."
    )
    def check_sum_range(self, x: Tensor, rows: Tensor, columns: Tensor) -> Iterator[str]:
        if rows.dtype != "float32" and x.dtype in NARROW_TYPES:
            assert rows.data is not None and columns.data is not None
            (_, unit_y), (_, unit_x) = (
                _reduce_to_lowest_terms(rows.data, self.unit[0]),
                _reduce_to_lowest_terms(columns.data, self.unit[1]),
            )
            if _get_max_sum(x.dtype, (unit_y, unit_x)) >= 1 << 29:
                yield f"{x.dtype} inputs are weighted in steps of 1/{unit_y * unit_x}"

    def lower(self, builder: LayerBuilder, x: View, rows: View, columns: View) -> View:
        ys, unit_y = _reduce_to_lowest_terms(rows.to_array(), self.unit[0])
        xs, unit_x = _reduce_to_lowest_terms(columns.to_array(), self.unit[1])
        if unit_y == unit_x == 1:
            return _lower_nearest(builder, x, ys, xs)
        lowerings = [lambda builder: self._lower_to_convolutions(builder, x, ys, xs, (unit_y, unit_x))]
        if Op.RESIZE in builder.architecture.limits.operations:
            axes = fit_bilinear_axis(ys, unit_y, x.shape[1]), fit_bilinear_axis(xs, unit_x, x.shape[2])
            if axes[0] and axes[1]:
                window = Window((2, 2), resampling=(axes[0], axes[1]))
                lowerings.insert(0, lambda builder: emit_resampling(builder, x, (len(ys), len(xs)), window))
        return emit_fastest(builder, lowerings)

    def _lower_to_convolutions(self, builder: LayerBuilder, x: View, ys: Array, xs: Array, unit: Pair) -> View:
        unit_y, unit_x = unit
        out = builder.allocate_tensor((x.shape[0], len(ys), len(xs), x.shape[3]), x.dtype)
        row_runs, column_runs = _find_runs(ys, unit_y), _merge_edge_runs(_find_runs(xs, unit_x))
        divisor = unit_y * unit_x
        max_weights = [_get_max_weight(runs, unit) for runs, unit in ((row_runs, unit_y), (column_runs, unit_x))]
        fits_one_pass = math.prod(max_weights) <= MAX_WEIGHT
        fits_two_passes = max(max_weights) <= MAX_WEIGHT and _get_max_sum(x.dtype, (1, unit_x)) <= 1 << 15
        saved_cycles = (len(row_runs) - 1) * (len(column_runs) - 1) * LAYER_OVERHEAD_CYCLES * x.shape[0]
        is_within_layer_limit = len(row_runs) * len(column_runs) <= (
            MAX_LARGE_SINGLE_PASS_LAYERS if saved_cycles < out.size // 2 else MAX_SINGLE_PASS_LAYERS
        )
        if fits_one_pass and (is_within_layer_limit or not fits_two_passes):
            _emit_bilinear(builder, x, out, (row_runs, column_runs), (unit_y, unit_x), divisor)
        elif fits_two_passes:
            intermediate = builder.allocate_tensor((*x.shape[:2], *out.shape[2:]), "int16")
            _emit_bilinear(builder, x, intermediate, (_make_identity_runs(x.shape[1]), column_runs), (1, unit_x), 1)
            _emit_bilinear(builder, intermediate, out, (row_runs, _make_identity_runs(len(xs))), (unit_y, 1), divisor)
        else:
            for batch in range(x.shape[0]):
                sums = emit_binary(builder, Op.ADD, x[batch], 0, "int32")
                sums = _interpolate_axis(builder, _interpolate_axis(builder, sums, 1, xs, unit_x), 0, ys, unit_y)
                ConvLowering(builder).emit_output_stage(
                    sums, out[batch], *(np.full(x.shape[3], value) for value in quantize_reciprocal(divisor))
                )
        return out


def _infer_resized_type(x: Tensor, rows: Tensor, columns: Tensor, unit: Pair) -> TensorType:
    if len(x.shape) != 4:
        raise Refusal(f"{x.name} of shape {x.shape} cannot be resized. Reshape it to NHWC first.")
    for positions, size, axis_unit in zip((rows, columns), x.shape[1:3], unit, strict=True):
        limits.check_count(f"rows or columns after resizing {x.name!r}", positions.size, limits.MAX_RESIZED_EXTENT)
        data = positions.data
        if data is None or data.ndim != 1 or not data.size or data.min() < 0 or data.max() > (size - 1) * axis_unit:
            raise Refusal(f"The positions for resizing {x.name} are not constants within it. Fix the output's size.")
    return TensorType((x.shape[0], rows.size, columns.size, x.shape[3]), x.dtype)


def _get_max_sum(dtype: str, unit: Pair) -> int:
    return get_max_magnitude(dtype, 0) * math.prod(unit)


def _reduce_to_lowest_terms(positions: Array, unit: int) -> tuple[Array, int]:
    common = math.gcd(unit, *positions.tolist())
    return positions // common, unit // common


def _lower_nearest(builder: LayerBuilder, x: View, rows: Array, columns: Array) -> View:
    lowerings = [lambda builder: _emit_nearest(builder, x, rows, columns)]
    # Later rewrites can eliminate a plain doubling, so it keeps its own form.
    is_doubling = (len(rows), len(columns)) == (2 * x.shape[1], 2 * x.shape[2])
    if Op.RESIZE in builder.architecture.limits.operations and not is_doubling:
        axes = fit_nearest_axis(rows, x.shape[1]), fit_nearest_axis(columns, x.shape[2])
        if axes[0] and axes[1]:
            window = Window(resampling=(axes[0], axes[1]))
            lowerings.insert(0, lambda builder: emit_resampling(builder, x, (len(rows), len(columns)), window))
    return emit_fastest(builder, lowerings)


def _emit_nearest(builder: LayerBuilder, x: View, rows: Array, columns: Array) -> View:
    if all(len(indices) > 1 and np.array_equal(indices[:-1:2], indices[1::2]) for indices in (rows, columns)):
        half = _emit_nearest(builder, x, rows[::2], columns[::2])
        out = builder.allocate_tensor((x.shape[0], 2 * half.shape[1], 2 * half.shape[2], x.shape[3]), x.dtype)
        for batch in range(x.shape[0]):
            builder.emit_layer(Op.MAX_POOL, half[batch], out[batch], window=Window(upscale=Upscale.NEAREST))
        return out[:, : len(rows), : len(columns)]
    row_runs, column_runs = _find_runs(rows, 1), _find_runs(columns, 1)
    if len(row_runs) == len(column_runs) == 1:
        return x[:, to_slice(row_runs[0].inputs), to_slice(column_runs[0].inputs)]
    if min(len(row_runs), len(column_runs)) > 1 and len(row_runs) * len(column_runs) > MAX_SINGLE_PASS_LAYERS:
        return _emit_nearest(
            builder, _emit_nearest(builder, x, np.arange(x.shape[1]), columns), rows, np.arange(len(columns))
        )
    out = builder.allocate_tensor((x.shape[0], len(rows), len(columns), x.shape[3]), x.dtype)
    for row, column in itertools.product(row_runs, column_runs):
        selected = x[:, to_slice(row.inputs), to_slice(column.inputs)]
        builder.emit_copy(selected, out[:, to_slice(row.outputs), to_slice(column.outputs)])
    return out


def _emit_bilinear(
    builder: LayerBuilder, x: View, out: View, runs: tuple[list[ResizeRun], list[ResizeRun]], unit: Pair, divisor: int
) -> None:
    """Emit a depthwise layer of up to 2x2 taps for each pair of `runs`.

    The weights are in units of `1 / unit`, and each sum is divided by `divisor`.
    """
    for row, column in itertools.product(*runs):
        ys, xs = (slice(run.inputs[0], run.inputs[-1] + 1 + bool(run.fraction)) for run in (row, column))
        source, target = x[:, ys, xs], out[:, to_slice(row.outputs), to_slice(column.outputs)]
        taps = np.outer(_get_tap_weights(row, unit[0]), _get_tap_weights(column, unit[1]))
        stride = row.inputs.step, column.inputs.step
        if taps.size == 1 and x.dtype == out.dtype:
            builder.emit_copy(source[:, :: stride[0], :: stride[1]], target)
        else:
            # An axis with one tap has weight 1, which keeps the weights small; the scale compensates.
            factor = math.prod(unit) // int(taps.sum())
            weights = make_uniform_weights(
                taps, x.shape[3], quantize_reciprocal(divisor // factor) if divisor > 1 else Scale(factor)
            )
            ConvLowering(builder).emit_convolution(
                source, target, weights, make_window_axes(source.shape, taps.shape, stride)
            )


def _interpolate_axis(builder: LayerBuilder, x: View, axis: int, positions: Array, unit: int) -> View:
    """Interpolate `axis` of an int32 feature map elementwise, for weights too large for the MAC array."""
    shape = [len(positions) if a == axis else size for a, size in enumerate(x.shape)]
    low, fraction = np.divmod(positions, unit)
    terms = []
    for sources, weights in ((low, unit - fraction), (np.minimum(low + 1, x.shape[axis] - 1), fraction)):
        terms.append(builder.allocate_tensor(shape, "int32"))
        for run in _find_runs(sources, 1):
            source, target = ((slice(None),) * axis + (to_slice(indices),) for indices in (run.inputs, run.outputs))
            factors = weights[target[-1]].astype(np.int32).reshape((1, -1, 1) if axis else (-1, 1, 1))
            builder.emit_layer(Op.MUL, x[source], terms[-1][target], ifm2=builder.make_constant(factors))
    return emit_binary(builder, Op.ADD, terms[0], terms[1])


def _get_tap_weights(run: ResizeRun, unit: int) -> list[int]:
    return [unit - run.fraction, run.fraction] if run.fraction else [1]


def _get_max_weight(runs: list[ResizeRun], unit: int) -> int:
    return max(max(_get_tap_weights(run, unit)) for run in runs)


def _make_identity_runs(size: int) -> list[ResizeRun]:
    return [ResizeRun(range(size), range(size), 0)]


def _find_runs(positions: Array, unit: int) -> list[ResizeRun]:
    """Cover all outputs with few runs. Resizing by a ratio of small integers has a short period."""
    coordinates = positions.tolist()
    best = list(_iter_periodic_runs(coordinates, unit, 1))
    for period in range(2, MAX_PERIOD + 1):
        if period < len(best):
            best = min(best, list(itertools.islice(_iter_periodic_runs(coordinates, unit, period), len(best))), key=len)
    return best


def _iter_periodic_runs(coordinates: list[int], unit: int, period: int) -> Iterator[ResizeRun]:
    for phase in range(period):
        outputs, start = range(phase, len(coordinates), period), 0
        while start < len(outputs):
            first, end = coordinates[outputs[start]], start + 1
            step = coordinates[outputs[end]] - first if end < len(outputs) else 0
            if step <= 0 or step % unit:
                step = unit
            while end < len(outputs) and coordinates[outputs[end]] == first + (end - start) * step:
                end += 1
            source = range(first // unit, (first + (end - start) * step) // unit, step // unit)
            yield ResizeRun(outputs[start:end], source, first % unit)
            start = end


def _merge_edge_runs(runs: list[ResizeRun]) -> list[ResizeRun]:
    """Pair columns that replicate the left edge with those of the right edge, so that they share layers."""
    single_runs = sorted(
        (run for run in runs if len(run.outputs) == 1 and not run.fraction), key=lambda run: run.outputs[0]
    )
    for left, right in zip(single_runs[: len(single_runs) // 2], reversed(single_runs), strict=False):
        if left.inputs[0] < right.inputs[0]:
            target, source = (range(a[0], b[0] + 1, b[0] - a[0]) for a, b in zip(left[:2], right[:2], strict=True))
            runs = [run for run in runs if run is not left and run is not right] + [ResizeRun(target, source, 0)]
    return runs
