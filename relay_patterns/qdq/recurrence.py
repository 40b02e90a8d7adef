"""Computes unrolled GRU, LSTM and RNN cells in fixed point, although quantizers leave them in float32.

Values are int32 with `_FRACTION_BITS`, and weights have 17 bits. A worst-case error bound would grow exponentially with
the time steps, so the error is measured instead: each value carries its exact and its rounded result for some sample
inputs. Cells that amplify rounding errors on those samples stay in float32.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relay_patterns.ir.fixed_point import get_dtype_range
from relay_patterns.ir.graph import Node, make_constant
from relay_patterns.ir.tensor import Quantization, Tensor
from relay_patterns.ops.cpu.float_ops import FloatDense
from relay_patterns.ops.cpu.float_windows import FloatSum
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.elementwise.arithmetic import Add, Multiply, Subtract
from relay_patterns.ops.elementwise.int32 import Int32Sum, RoundToInteger
from relay_patterns.ops.layout import Concatenate, Gather, Reshape, Slice, Tile, Transpose
from relay_patterns.ops.linear.matmul import Dense
from relay_patterns.ops.linear.weighted import MAX_WEIGHT, quantize_channel_scales
from relay_patterns.ops.tables.table import INT16_LUT_ENTRIES, InterpolatedTable
from relay_patterns.qdq.bounds import get_magnitude_bound
from relay_patterns.qdq.emitter import evaluate_op
from relay_patterns.qdq.int16_operands import make_int16_qtype
from relay_patterns.qdq.int32_arithmetic import emit_scaled
from relay_patterns.qdq.quantized_type import FLOAT_TOLERANCE, ROUNDING, QuantizedType, match_clip_limits
from relay_patterns.qdq.state import QdqState
from tir_passes.ir.layers import Scale
from tir_passes.ir.views import Array

MAX_SAMPLE_ERROR = 0.4  # In steps of the result. An error below 1 keeps the bound, so this leaves a factor of 2.5.
# Three times the error of a cell that damps its errors, relative to a state of 1. In a cell that exceeds it on noise,
# other inputs were seen to give 20 times the error of the samples.
MAX_NOISE_ERROR = 2.0**-11
_FRACTION_BITS = 18
_UNIT = Quantization(2.0**-_FRACTION_BITS, 0)
_MAX_MAGNITUDE = 2.0 ** (31 - _FRACTION_BITS) - 1
# A gate saturates if its input projection exceeds this, because the other terms then sum to at most the rest of
# `_MAX_MAGNITUDE`, which is 33 less.
PROJECTION_LIMIT = 4112
_SAMPLE_PROJECTION_RANGE = -4, 4  # Gates are most sensitive within it.
_SAMPLE_AMPLITUDES = 1, 1, 0.5, 0.5, 0.25, 0.25, 0.1, 0.03  # Of uniform noise, as fractions of the input's range.
_LAYOUT_OPS = Reshape, Transpose, Slice, Concatenate, Tile, Gather
# Each function, and the input magnitude beyond which it is constant to 16 bits.
_ACTIVATIONS: dict[object, tuple[Callable[[Array], Array], float]] = {
    FORMULAS["float_logistic"]: (lambda x: 0.5 + 0.5 * np.tanh(x / 2), 11.5),
    FORMULAS["float_tanh"]: (np.tanh, 6),
}
_ARITHMETIC = {
    FORMULAS["float_add"]: (Add(), np.add),
    FORMULAS["float_sub"]: (Subtract(), np.subtract),
    FORMULAS["float_mul"]: (Multiply(scale=Scale(1, _FRACTION_BITS), rounding=ROUNDING), np.multiply),
}


class _Value(NamedTuple):
    tensor: Tensor  # Quantized, in any type.
    samples: Array  # The real values, indexed by exact or rounded arithmetic, by sample, and like `tensor`.


def fuse_recurrence(builder: QdqState, x: Tensor, qtype: QuantizedType) -> Tensor | None:
    """Return `x` in `qtype` if it derives from the states of cells, and fixed point computes it precisely enough."""
    result = _emit_if_precise(builder, x, lambda exact: qtype.scale)
    return result and qtype.requantize_tensor(builder, result)


def fuse_float_recurrence(builder: QdqState, x: Tensor) -> Tensor | None:
    """Like `fuse_recurrence`, for a float output of the model. The result has any quantized type.

    This only avoids computing cells twice: without a quantized result, they keep their float32 precision.
    """
    if not builder.has_fixed_point_cells:
        return None
    return _emit_if_precise(builder, x, lambda exact: FLOAT_TOLERANCE * float(np.abs(exact).max(initial=0)))


def _emit_if_precise(builder: QdqState, x: Tensor, get_tolerance: Callable[[Array], float]) -> Tensor | None:
    if x not in builder.recurrent_results or not (value := _FixedPointEmitter(builder).emit_tensor(x)):
        return None
    for index, (exact, rounded) in enumerate(zip(*value.samples, strict=True)):
        error, is_noise = np.abs(rounded - exact).max(initial=0), index < len(_SAMPLE_AMPLITUDES)
        is_amplified = is_noise and error > MAX_NOISE_ERROR * np.abs(exact).max(initial=1)
        if is_amplified or error > MAX_SAMPLE_ERROR * get_tolerance(exact):
            return None
    builder.has_fixed_point_cells = True
    return value.tensor


def _round_samples(samples: Array, step: float) -> Array:
    return np.stack([samples[0], np.rint(samples[1] / step) * step])


def _align_samples(samples: Array, rank: int) -> Array:
    return samples.reshape(*samples.shape[:2], *[1] * (rank + 2 - samples.ndim), *samples.shape[2:])


class _FixedPointEmitter:
    def __init__(self, builder: QdqState) -> None:
        self._builder = builder
        self._values: dict[Tensor, _Value | None] = builder.fixed_point_values
        self._conversions: dict[tuple[Tensor, float], Tensor] = {}

    def emit_tensor(self, result: Tensor) -> _Value | None:
        """Emit `result` after its operands, without recursion, since a sequence can have 1,000 steps."""
        pending = [result]
        while pending:
            x, node = pending[-1], self._builder.producers.get(pending[-1])
            if x in self._values:
                pending.pop()
            elif source := self._builder.quantized_sources.get(x):
                qtype = QuantizedType.from_tensor(source)
                self._values[x] = _Value(source, _generate_samples(x.shape, *qtype.dequantize_values(qtype.clamp)))
            elif x in self._builder.float_projections:
                self._values[x] = self._emit_projection(x)
            elif not node or not get_magnitude_bound(self._builder, x) < _MAX_MAGNITUDE:
                self._values[x] = None
            elif missing := [y for y in node.inputs if y.data is None and y not in self._values]:
                pending += missing
            else:
                has_operands = all(y.data is not None or self._values[y] for y in node.inputs)
                value = self._emit_node(node) if has_operands else None
                self._values[x] = value and value._replace(samples=value.samples.astype(np.float32))
        return self._values[result]

    def _emit_projection(self, x: Tensor) -> _Value:
        limit = PROJECTION_LIMIT << _FRACTION_BITS
        result = self._builder.emit_op(RoundToInteger("int32", (-limit, limit), 1 / _UNIT.scale), x, quantization=_UNIT)
        return _Value(result, _round_samples(_generate_samples(x.shape, *_SAMPLE_PROJECTION_RANGE), _UNIT.scale))

    def _get_value(self, x: Tensor) -> _Value:
        if x.data is None:
            value = self._values[x]
            assert value
            return value
        stored = np.rint(x.data.astype(np.float64) / _UNIT.scale)
        sample_count = 2 * len(_SAMPLE_AMPLITUDES)
        samples = np.broadcast_to(np.stack([x.data, stored * _UNIT.scale])[:, None], (2, sample_count, *x.shape))
        return _Value(make_constant(stored.astype(np.int32), x.name, _UNIT), samples)

    def _convert_value(self, value: _Value, scale: float = _UNIT.scale, dtype: str = "int32") -> _Value:
        qtype, key = QuantizedType(Quantization(scale, 0), dtype, get_dtype_range(dtype)), (value.tensor, scale)
        if key not in self._conversions:
            self._conversions[key] = qtype.requantize_tensor(self._builder, value.tensor)
        return _Value(self._conversions[key], _round_samples(value.samples, scale))

    def _emit_node(self, node: Node) -> _Value | None:
        op, operands = node.op, node.inputs
        if limits := match_clip_limits(node):
            return self._emit_clip(
                self._get_value(operands[0]), limits, get_magnitude_bound(self._builder, node.outputs[0])
            )
        indices = operands[1:] if isinstance(op, Gather) else ()
        if any(x.data is None for x in indices):
            return None
        operands = operands[: len(operands) - len(indices)]
        if not all(get_magnitude_bound(self._builder, x) < _MAX_MAGNITUDE for x in operands):
            return None
        if isinstance(op, FloatDense):
            return self._emit_dense(operands[0], operands[1], np.zeros(1))
        if op is FORMULAS["float_add"] and (bias := operands[1].data) is not None and bias.ndim == 1:
            dense = self._builder.producers.get(operands[0])
            if dense and isinstance(dense.op, FloatDense) and operands[0].shape == node.outputs[0].shape:
                return self._emit_dense(dense.inputs[0], dense.inputs[1], bias)
        values = [self._get_value(x) for x in operands]
        if op in _ACTIVATIONS:
            return self._emit_activation(values[0], *_ACTIVATIONS[op])
        if op in _ARITHMETIC:
            (integer_op, evaluate), (a, b) = _ARITHMETIC[op], map(self._convert_value, values)
            samples = evaluate(*(_align_samples(value.samples, len(node.outputs[0].shape)) for value in (a, b)))
            return _Value(
                self._builder.emit_op(integer_op, a.tensor, b.tensor, quantization=_UNIT),
                _round_samples(samples, _UNIT.scale),
            )
        if isinstance(op, FloatSum):
            value = self._convert_value(values[0])
            total = Int32Sum(axes=op.axes, keep_dims=op.keep_dims)
            samples = value.samples.sum(tuple(axis + 2 for axis in op.axes)).reshape(2, -1, *node.outputs[0].shape)
            return _Value(self._builder.emit_op(total, value.tensor, quantization=_UNIT), samples)
        if op is FORMULAS["div"] and (divisor := operands[1].data) is not None and not divisor.ndim and divisor >= 1:
            value = self._convert_value(values[0])
            result = self._builder.emit_annotation(emit_scaled(self._builder, value.tensor, 1 / float(divisor)), _UNIT)
            return _Value(result, _round_samples(value.samples / divisor, _UNIT.scale))
        if isinstance(op, _LAYOUT_OPS):
            values = [self._convert_value(value) for value in values]
            leading_shape = values[0].samples.shape[:2]
            parts = [
                evaluate_op(op, [*(value.samples[index] for value in values), *(np.asarray(x.data) for x in indices)])
                for index in np.ndindex(leading_shape)
            ]
            result = self._builder.emit_keeping_quantization(op, *(value.tensor for value in values), *indices)
            return _Value(result, np.reshape(parts, leading_shape + result.shape))
        return None

    def _emit_clip(self, value: _Value, limits: tuple[float, float], bound: float) -> _Value:
        """Clip in a conversion to int16, because the NPU cannot clamp int32. `bound` is that of the result."""
        qtype = make_int16_qtype((bound or 1) / 32767).fold_clip(*limits)
        samples = _round_samples(value.samples.clip(*limits), qtype.scale)
        return _Value(qtype.requantize_tensor(self._builder, value.tensor), samples)

    def _emit_activation(self, value: _Value, function: Callable[[Array], Array], limit: float) -> _Value:
        inputs, knots = (
            self._convert_value(value, limit / 2**15, "int16"),
            np.linspace(-limit, limit, INT16_LUT_ENTRIES),
        )
        # This offset cancels the mean error of the interpolation, which would accumulate over the time steps.
        offsets = np.pad(np.diff(function(knots), 2), 1) / 12
        entries = np.rint((function(knots) - offsets) * 2**15).clip(-32767, 32767)
        table = make_constant(entries.astype(np.int16), "table")
        result = self._builder.emit_op(InterpolatedTable(), inputs.tensor, table, quantization=Quantization(2**-15, 0))
        return _Value(
            result,
            np.stack([function(inputs.samples[0]), np.rint(np.interp(inputs.samples[1], knots, entries)) / 2**15]),
        )

    def _emit_dense(self, x: Tensor, weights: Tensor, bias: Array) -> _Value | None:
        """Add two products with 9-bit weights, of which the second has the rounding errors of the first."""
        if x.data is not None or weights.data is None or len(weights.shape) != 2:
            return None
        value = self._get_value(x)
        if value.tensor.dtype == "int32":
            value = self._convert_value(value, (get_magnitude_bound(self._builder, x) or 1) / 32767, "int16")
        source, remainder = QuantizedType.from_tensor(value.tensor), weights.data.astype(np.float64)
        bias_remainder, products = np.broadcast_to(bias.astype(np.float64), len(remainder)), []
        for _ in range(2):
            # The second term keeps the bias within 30 bits.
            steps = np.maximum(
                np.abs(remainder).max(axis=1) / MAX_WEIGHT, np.abs(bias_remainder) / source.scale / 2**29
            )
            steps = steps.clip(_UNIT.scale / source.scale / 2**16)
            # Multipliers of 15 bits are exact on every NPU, also for sums that exceed 32 bits.
            fractions, exponents = np.frexp(steps * source.scale / _UNIT.scale)
            steps = np.ldexp(np.ceil(fractions * 2**15), exponents - 15) * _UNIT.scale / source.scale
            digits, bias_digits = np.rint(remainder / steps[:, None]), np.rint(bias_remainder / steps / source.scale)
            remainder, bias_remainder = (
                remainder - digits * steps[:, None],
                bias_remainder - bias_digits * steps * source.scale,
            )
            fits_int32 = np.abs(digits).sum(axis=1).max() * source.max_magnitude < 2**30
            if not fits_int32 and source.dtype != "int16":
                return None
            products.append(
                self._builder.emit_op(
                    Dense(dtype="int32", input_zero=source.zero_point, rounding=ROUNDING),
                    value.tensor,
                    make_constant(digits.astype(np.int16), weights.name),
                    make_constant(bias_digits.astype(np.int32 if fits_int32 else np.int64), "bias"),
                    *quantize_channel_scales(steps * source.scale / _UNIT.scale, reduce_to_int16=not fits_int32),
                )
            )
        exact, rounded = value.samples
        samples = np.stack(
            [exact @ weights.data.T + bias, rounded @ (weights.data - remainder).T + bias - bias_remainder]
        )
        return _Value(self._builder.emit_op(Add(), *products, quantization=_UNIT), _round_samples(samples, _UNIT.scale))


def _generate_samples(shape: tuple[int, ...], low: float, high: float) -> Array:
    """Return noise, and sequences that repeat one row, in which rounding errors accumulate."""
    rng = np.random.default_rng(0)
    samples = [
        np.broadcast_to(rng.uniform(low, high, noise_shape) * amplitude, shape)
        for noise_shape in (shape, shape[-1:])
        for amplitude in _SAMPLE_AMPLITUDES
    ]
    return np.stack([samples] * 2)
