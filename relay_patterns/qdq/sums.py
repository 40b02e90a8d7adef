"""Fuses convolutions, matrix products, averages and sums with the affine operators that follow them."""

import functools
import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from relay_patterns.ir.fixed_point import get_dtype_range, quantize_scale
from relay_patterns.ir.graph import Node, make_constant
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import BYTE_TYPES, NARROW_TYPES, Quantization, Tensor
from relay_patterns.ops.cpu.float_ops import FloatDense, FloatTransposeConv2d
from relay_patterns.ops.cpu.float_windows import FloatAveragePool, FloatConv2d, FloatSum
from relay_patterns.ops.cpu.scalar import FORMULAS, Dequantize
from relay_patterns.ops.elementwise.arithmetic import Add, Multiply
from relay_patterns.ops.layout import Reshape, Transpose
from relay_patterns.ops.linear.convolution import Conv2d, DepthwiseConv2d, TransposeConv2d
from relay_patterns.ops.linear.matmul import Dense
from relay_patterns.ops.linear.weighted import MAX_WEIGHT, WeightedOperator, quantize_channel_scales
from relay_patterns.ops.reductions.reduction import Mean, Sum
from relay_patterns.ops.sampling.pooling import AveragePool
from relay_patterns.qdq.emitter import evaluate_op
from relay_patterns.qdq.int32_arithmetic import MANTISSA_BITS, FixedPointValue, emit_affine, emit_bytes, emit_scaled
from relay_patterns.qdq.int32_normalization import emit_int32_normalization
from relay_patterns.qdq.normalization import NORMALIZATION_ERROR, emit_normalization, match_normalization
from relay_patterns.qdq.operands import collapse_uniform_axes, get_quantized_operand
from relay_patterns.qdq.quantized_type import ROUNDING, TOLERANCE, QuantizedType
from relay_patterns.qdq.state import QdqState
from relay_patterns.shapes import invert_permutation
from tir_passes.ir.layers import Scale
from tir_passes.ir.views import Array

MAX_CHAIN_LENGTH = 16  # Operators between a sum and its quantize operator.
_IDENTITY_WEIGHT = 127  # Using 127 instead of 1 makes the bias resolution 127 times finer.


class _Accumulation(NamedTuple):
    """An integer sum of products. `scales` is the accumulator scale, per tensor or per output channel."""

    op_class: type[WeightedOperator]
    window_attrs: dict[str, Any]
    x: Tensor
    weights: Tensor
    scales: Array

    def make_operator(self, **output_stage: Any) -> WeightedOperator:
        weight_zero_point = self.weights.quantization.zero_point if self.weights.quantization else 0
        return self.op_class(
            input_zero=QuantizedType.from_tensor(self.x).zero_point,
            weight_zero=weight_zero_point,
            **self.window_attrs,
            **output_stage,
        )


def dequantize_accumulation(builder: QdqState, node: Node) -> Tensor | None:
    """Compute a float32 product of quantized operands as int32 NPU sums, followed by a dequantize."""
    accumulation = _match_accumulation(builder, node)
    if accumulation is None or (accumulator := _emit_int32_sums(builder, accumulation)) is None:
        return None
    if accumulation.scales.size == 1:
        return builder.emit_op(Dequantize(accumulation.scales.item(), 0), accumulator)
    scales = make_constant(accumulation.scales.astype(np.float32), "scales")
    return builder.emit_op(FORMULAS["float_mul"], builder.emit_op(Dequantize(1.0, 0), accumulator), scales)


class _AffineChain(NamedTuple):
    """`gain * x + offset`, followed by `layout_ops`."""

    x: Tensor
    gain: Array
    offset: Array
    layout_ops: list[Operator]

    @property
    def varying_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(np.broadcast_shapes(self.gain.shape, self.offset.shape)) if size > 1]

    def sink_constants(self, builder: QdqState, x: Tensor) -> _AffineChain:
        """Replace the operand with `x`, and move the layout operators before the constants if that shrinks them."""
        chains = [self._replace(x=x)]
        for op in self.layout_ops:
            x, gain, offset, layout_ops = chains[-1]
            gain, offset = (
                collapse_uniform_axes(evaluate_op(op, [np.broadcast_to(v, x.shape)])) for v in (gain, offset)
            )
            chains.append(_AffineChain(builder.emit_keeping_quantization(op, x), gain, offset, layout_ops[1:]))
        return min(chains, key=lambda chain: np.broadcast(chain.gain, chain.offset).size)

    def emit_layout_ops(self, builder: QdqState, result: Tensor | None) -> Tensor | None:
        for op in self.layout_ops:
            result = result and builder.emit_keeping_quantization(op, result)
        return result


def fuse_affine(builder: QdqState, x: Tensor, qtype: QuantizedType) -> Tensor | None:
    """Return `x` in `qtype` if it is `gain * sums + offset` for sums of quantized values, else None."""
    chain = _match_affine_chain(builder, x)
    if not (np.isfinite(chain.gain).all() and np.isfinite(chain.offset).all()):
        return None
    source = builder.quantized_sources.get(chain.x)
    if normalization := match_normalization(builder, chain.x):
        max_error = NORMALIZATION_ERROR * normalization.max_magnitude / 2**15 * np.abs(chain.gain).max()
        if not normalization.has_int32_sum or max_error > TOLERANCE * qtype.scale:
            return None
        chain = chain.sink_constants(builder, emit_normalization(builder, normalization))
        source = chain.x
    if not source:
        return chain.emit_layout_ops(builder, _fuse_into_producer(builder, chain, qtype))
    if len(chain.varying_axes) > 1 or not source.shape:
        return None
    axis = max(chain.varying_axes, default=-1)
    return chain.emit_layout_ops(
        builder, _emit_channelwise_affine(builder, source, axis, chain.gain, chain.offset, qtype)
    )


def fuse_int32_affine(builder: QdqState, x: Tensor, qtype: QuantizedType) -> Tensor | None:
    """Like `fuse_affine`, but through int32 values: slower, more precise, and for constants of any shape."""
    chain = _match_affine_chain(builder, x)
    if not np.isfinite(chain.gain).all() or np.isnan(chain.offset).any() or not x.size:
        return None
    if source := builder.quantized_sources.get(chain.x):
        source_qtype = QuantizedType.from_tensor(source)
        values = emit_scaled(builder, source, 1, zero_point=source_qtype.zero_point)
        value = FixedPointValue(values, source_qtype.scale, source_qtype.scale * source_qtype.max_magnitude)
    elif normalization := match_normalization(builder, chain.x):
        value = emit_int32_normalization(builder, normalization)
    elif (node := builder.producers.get(chain.x)) and (accumulation := _match_accumulation(builder, node)):
        if (sums := _emit_fixed_point_sums(builder, accumulation)) is None:
            return None
        value, chain = sums, chain._replace(gain=chain.gain * accumulation.scales)
    else:
        return None
    chain = chain.sink_constants(builder, value.tensor)
    result = emit_affine(builder, value._replace(tensor=chain.x), chain.gain, chain.offset, qtype)
    return chain.emit_layout_ops(builder, result)


def _match_affine_chain(builder: QdqState, x: Tensor) -> _AffineChain:
    gain, offset = np.ones((1,) * len(x.shape)), np.zeros((1,) * len(x.shape))
    layout_ops: list[Operator] = []
    for _ in range(MAX_CHAIN_LENGTH):
        if (node := builder.producers.get(x)) is None:
            break
        if isinstance(node.op, Reshape | Transpose):
            gain, offset = (_invert_layout_op(node, values) for values in (gain, offset))
            layout_ops.insert(0, node.op)
            x = node.inputs[0]
        elif affine := _match_affine(node):
            x, factor, term = affine
            with np.errstate(invalid="ignore"):  # The callers reject NaN.
                gain, offset = collapse_uniform_axes(gain * factor), collapse_uniform_axes(offset + gain * term)
        else:
            break
    return _AffineChain(x, gain, offset, layout_ops)


def _invert_layout_op(node: Node, values: Array) -> Array:
    if isinstance(node.op, Transpose):
        return values.transpose(invert_permutation(node.op.axes))
    return collapse_uniform_axes(np.broadcast_to(values, node.outputs[0].shape).reshape(node.inputs[0].shape))


def _match_affine(node: Node) -> tuple[Tensor, Any, Any] | None:
    """Return (x, factor, term) if `node` computes `x * factor + term` with constants, else None."""
    if len(node.inputs) != 2:
        return None
    is_first = node.inputs[0].data is None
    x, other = node.inputs if is_first else node.inputs[::-1]
    if other.data is None or x.shape != node.outputs[0].shape:
        return None
    value = other.data.astype(np.float64)
    if node.op is FORMULAS["float_add"]:
        return x, 1, value
    if node.op is FORMULAS["float_sub"]:
        return (x, 1, -value) if is_first else (x, -1, value)
    if node.op is FORMULAS["float_mul"]:
        return x, value, 0
    return (x, 1 / value, 0) if node.op is FORMULAS["div"] and is_first and value.all() else None


def _fuse_into_producer(builder: QdqState, chain: _AffineChain, qtype: QuantizedType) -> Tensor | None:
    (x, gain, offset, _), varying_axes = chain, chain.varying_axes
    if (node := builder.producers.get(x)) is None or varying_axes not in ([], [len(x.shape) - 1]):
        return None
    if accumulation := _match_accumulation(builder, node):
        return _emit_weighted_op(builder, accumulation, gain, offset, qtype)
    if varying_axes or offset.any() or gain.item() <= 0:
        return None
    if isinstance(node.op, FloatSum):
        return _fuse_sums(builder, node.inputs[0], node.op.axes, gain.item(), x.shape, qtype)
    source = builder.quantized_sources.get(node.inputs[0])
    if source and isinstance(node.op, FloatAveragePool):
        return _emit_average_pool(builder, source, node.op, gain.item(), qtype)
    return None


def _fuse_sums(
    builder: QdqState, x: Tensor, axes: tuple[int, ...], gain: float, shape: tuple[int, ...], qtype: QuantizedType
) -> Tensor | None:
    """Fuse `gain * sum(x, axes)`, of `shape`, with the sums and means that compute `x`, as in `x.mean(3).mean(2)`."""
    if source := builder.quantized_sources.get(x):
        result = _emit_sum(builder, source, axes, len(shape) == len(x.shape), gain, qtype)
        return result and builder.emit_keeping_quantization(Reshape(shape), result)
    chain = _match_affine_chain(builder, x)
    node = builder.producers.get(chain.x)
    is_scaling = not (chain.layout_ops or chain.varying_axes or chain.offset.any()) and 0 < chain.gain.item() < math.inf
    if not (is_scaling and node and isinstance(node.op, FloatSum)):
        return None
    [operand], inner = node.inputs, node.op
    result_axes = [axis for axis in range(len(operand.shape)) if inner.keep_dims or axis not in inner.axes]
    axes = tuple(sorted({*inner.axes, *(result_axes[axis] for axis in axes)}))
    return _fuse_sums(builder, operand, axes, gain * chain.gain.item(), shape, qtype)


def _match_accumulation(builder: QdqState, node: Node) -> _Accumulation | None:
    op = node.op
    if not isinstance(op, FloatConv2d | FloatTransposeConv2d | FloatDense):
        return None
    real_x, real_weights = node.inputs
    variable_operand = builder.quantized_sources.get(real_x if real_x.data is None else real_weights)
    if variable_operand is None or (x := get_quantized_operand(builder, real_x, variable_operand.dtype)) is None:
        return None
    if real_weights.data is None:
        weights = get_quantized_operand(builder, real_weights, x.dtype)
        weights_and_scales = weights and (weights, np.array([QuantizedType.from_tensor(weights).scale]))
    else:
        weights_and_scales = _quantize_constant_weights(builder, real_weights, -2 if isinstance(op, FloatDense) else 0)
    if not weights_and_scales:
        return None
    weights, scales = weights_and_scales[0], weights_and_scales[1] * QuantizedType.from_tensor(x).scale
    if isinstance(op, FloatDense):
        return _Accumulation(Dense, {}, x, weights, scales)
    window_attrs = {"stride": op.stride, "padding": op.padding}
    if isinstance(op, FloatTransposeConv2d):
        return _Accumulation(TransposeConv2d, window_attrs, x, weights, scales)
    op_class = DepthwiseConv2d if weights.shape[3] == 1 < x.shape[3] else Conv2d
    return _Accumulation(op_class, window_attrs | {"dilation": op.dilation}, x, weights, scales)


def _quantize_constant_weights(builder: QdqState, weights: Tensor, axis: int) -> tuple[Tensor, Array] | None:
    """Return integer `weights` without zero points, and the scale of each output channel along `axis`."""
    if weights.data is None or weights not in builder.constant_scales:
        return None
    scales = collapse_uniform_axes(builder.constant_scales[weights])
    values = np.rint(weights.data / scales)
    if scales.size != scales.shape[axis] or np.abs(values).max() > MAX_WEIGHT:
        return None
    return _make_weight_constant(values, weights.name), scales.ravel().astype(np.float64)


def _make_weight_constant(values: Array, name: str) -> Tensor:
    return make_constant(values.astype(np.int8 if values.min() >= -128 and values.max() < 128 else np.int16), name)


def _emit_weighted_op(
    builder: QdqState, accumulation: _Accumulation, gain: Array, offset: Array, qtype: QuantizedType
) -> Tensor | None:
    weights, gain, offset = accumulation.weights, gain.ravel(), offset.ravel()
    if (gain <= 0).any():  # Multipliers are unsigned, so the signs move into the weights.
        if weights.data is None:
            return None
        signs = np.sign(gain).reshape(-1, *[1] * (1 if accumulation.op_class is Dense else 3))
        weights, gain = _make_weight_constant(weights.data * signs, weights.name), np.where(gain == 0, 1, np.abs(gain))
    accumulator_scales = accumulation.scales * gain
    bias, is_int16 = np.rint(offset / accumulator_scales), accumulation.x.dtype not in BYTE_TYPES
    bias_error = np.abs(bias * accumulator_scales - offset).max() / qtype.scale
    if bias_error > TOLERANCE or np.abs(bias).max() >= 2**39:
        return None
    needs_int64_sum = np.abs(bias).max() >= 2**31 - _get_accumulator_bound(accumulation)
    bias_tensor = make_constant(bias.astype(np.int64 if needs_int64_sum else np.int32), "bias")
    op = accumulation.make_operator(
        dtype=qtype.dtype, output_zero=qtype.zero_point, rounding=ROUNDING, clamp=qtype.clamp
    )
    factors, has_short_multipliers = accumulator_scales / qtype.scale, is_int16 and needs_int64_sum
    arguments = weights, bias_tensor, *quantize_channel_scales(factors, reduce_to_int16=has_short_multipliers)
    if has_short_multipliers and qtype.dtype in NARROW_TYPES:
        multipliers, shifts = (np.asarray(x.data, np.int64) for x in arguments[2:])
        scale_error = np.abs(np.ldexp(multipliers, -shifts) / factors - 1).max() * qtype.max_magnitude
        is_lowerable = not _is_feature_map_product(accumulation) or op.can_split_weights(accumulation.x, *arguments)
        if scale_error + bias_error >= 1 or not is_lowerable:
            return None
    return builder.emit_op(op, accumulation.x, *arguments, quantization=qtype.quantization)


def _is_feature_map_product(accumulation: _Accumulation) -> bool:
    return accumulation.op_class is Dense and accumulation.weights.data is None


def _get_accumulator_bound(accumulation: _Accumulation) -> int:
    weights, is_dense = accumulation.weights, accumulation.op_class is Dense
    input_magnitude = QuantizedType.from_tensor(accumulation.x).max_magnitude
    if weights.data is not None:
        return input_magnitude * int(np.abs(weights.data.astype(np.int64)).sum(-1 if is_dense else (1, 2, 3)).max())
    depth = weights.shape[-1] if is_dense else math.prod(weights.shape[1:])
    return input_magnitude * depth * QuantizedType.from_tensor(weights).max_magnitude


def _emit_int32_sums(builder: QdqState, accumulation: _Accumulation) -> Tensor | None:
    if accumulation.x.dtype not in BYTE_TYPES or _get_accumulator_bound(accumulation) >= 2**31:
        return None
    op, bias = accumulation.make_operator(dtype="int32"), make_constant(np.zeros(1, np.int32), "bias")
    return builder.emit_op(op, accumulation.x, accumulation.weights, bias, *quantize_channel_scales(1.0))


def _emit_fixed_point_sums(builder: QdqState, accumulation: _Accumulation) -> FixedPointValue | None:
    """Emit the sums without their scales, shifted right so that they fit int32."""
    x, weights, bound = accumulation.x, accumulation.weights, _get_accumulator_bound(accumulation)
    if x.dtype in BYTE_TYPES:
        sums = _emit_int32_sums(builder, accumulation) if bound <= 2**MANTISSA_BITS else None
        return FixedPointValue(sums, 1, bound) if sums else None
    step = 2 ** max(bound.bit_length() - MANTISSA_BITS, 0)
    if not _is_feature_map_product(accumulation):
        op = accumulation.make_operator(dtype="int32", rounding=ROUNDING)
        bias = make_constant(np.zeros(1, np.int64 if step > 1 else np.int32), "bias")
        scales = quantize_channel_scales(1 / step, reduce_to_int16=True)
        return FixedPointValue(builder.emit_op(op, x, weights, bias, *scales), step, bound, step / 2)

    def split_operand(operand: Tensor) -> list[tuple[Tensor, int]]:
        zero_points = divmod(QuantizedType.from_tensor(operand).zero_point + 32768, 256)
        parts = zip(emit_bytes(builder, operand), zero_points, (256, 1), strict=True)
        return [(builder.emit_annotation(part, Quantization(1.0, zero)), weight) for part, zero, weight in parts]

    terms = []
    for (a, a_weight), (b, b_weight) in itertools.product(split_operand(x), split_operand(weights)):
        if (sums := _emit_int32_sums(builder, accumulation._replace(x=a, weights=b))) is None:
            return None
        terms.append(emit_scaled(builder, sums, a_weight * b_weight / step))
    total = functools.reduce(functools.partial(builder.emit_op, Add()), terms)
    return FixedPointValue(total, step, bound, len(terms) * step / 2)


def _emit_channelwise_affine(
    builder: QdqState, x: Tensor, axis: int, gain: Array, offset: Array, qtype: QuantizedType
) -> Tensor | None:
    """Emit `gain * x + offset` along `axis`, such as a standalone batch norm, as a depthwise layer."""
    order = list(range(len(x.shape)))
    order.append(order.pop(axis))
    x = builder.emit_keeping_quantization(Transpose(tuple(order)), x)
    *outer, rows, columns, channels = 1, 1, *x.shape
    feature_map = builder.emit_keeping_quantization(Reshape((math.prod(outer), rows, columns, channels)), x)
    weights = make_constant(np.full((channels, 1, 1, 1), _IDENTITY_WEIGHT, np.int8), "weights")
    accumulation = _Accumulation(
        DepthwiseConv2d, {}, feature_map, weights, np.array([QuantizedType.from_tensor(x).scale / _IDENTITY_WEIGHT])
    )
    result = _emit_weighted_op(builder, accumulation, gain, offset, qtype)
    return result and builder.emit_keeping_quantization(
        Transpose(invert_permutation(tuple(order))), builder.emit_keeping_quantization(Reshape(x.shape), result)
    )


def _emit_sum(
    builder: QdqState, x: Tensor, axes: tuple[int, ...], keep_dims: bool, gain: float, qtype: QuantizedType
) -> Tensor | None:
    count, source = math.prod(x.shape[axis] for axis in axes), QuantizedType.from_tensor(x)
    widens = qtype.to_dtype(x.dtype) is None
    sum_qtype = qtype.to_dtype(x.dtype) or replace(
        qtype, quantization=Quantization(qtype.scale, 0), dtype="int32", clamp=get_dtype_range("int32")
    )
    if count * source.max_magnitude >= 2**31:
        return None
    multiplier, shift = quantize_scale(source.scale * gain / qtype.scale)
    op = (Mean if math.isclose(gain * count, 1, rel_tol=1e-6) else Sum)(
        axes=axes,
        keep_dims=keep_dims,
        input_zero=source.zero_point,
        output_zero=sum_qtype.zero_point,
        multiplier=multiplier,
        shift=shift,
        rounding=ROUNDING,
        widens=widens,
    )
    return qtype.requantize_tensor(builder, builder.emit_op(op, x, quantization=sum_qtype.quantization))


def _emit_average_pool(
    builder: QdqState, x: Tensor, op: FloatAveragePool, gain: float, qtype: QuantizedType
) -> Tensor | None:
    source = QuantizedType.from_tensor(x)
    pool = AveragePool(size=op.size, stride=op.stride, padding=op.padding, clamp=qtype.clamp)
    if (source.quantization, source.dtype, gain) == (qtype.quantization, qtype.dtype, 1):
        return builder.emit_keeping_quantization(pool, x)
    if op.size == x.shape[1:3] and not any(op.padding) and x.dtype == qtype.dtype:
        return _emit_sum(builder, x, (1, 2), True, gain / math.prod(op.size), qtype)
    ones = make_constant(np.ones((x.shape[3], *op.size, 1), np.int8), "ones")
    accumulation = _Accumulation(
        DepthwiseConv2d, {"stride": op.stride, "padding": op.padding}, x, ones, np.array([source.scale])
    )
    gains = gain / pool.get_divisors(x.shape)
    if not np.ptp(gains):
        return _emit_weighted_op(builder, accumulation, gains[:1, 0], np.zeros(1), qtype)
    # Border windows have fewer elements, so each position needs a separate factor.
    factors = gains * source.scale / qtype.scale
    shift = quantize_scale(factors.max()).shift - 1
    if shift < 0 or (accumulator := _emit_int32_sums(builder, accumulation)) is None:
        return None
    multipliers = make_constant(np.rint(factors * 2.0**shift).astype(np.int32)[None, :, :, None], "factors")
    scaling = Multiply(qtype.zero_point, Scale(1, shift), ROUNDING, qtype.clamp, qtype.dtype)
    return builder.emit_op(scaling, accumulator, multipliers, quantization=qtype.quantization)
