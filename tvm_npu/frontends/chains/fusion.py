"""Rules that fuse an operator with its producers. Every rule is bit-exact."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from relay_patterns.emit.window_axis import to_feature_map_shape
from relay_patterns.ir.fixed_point import enumerate_dtype_values, get_dtype_range, quantize_scale
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import NARROW_TYPES, Quantization, Tensor
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.elementwise.arithmetic import Add, Maximum, Minimum, Multiply, ScaledPointwise, Subtract
from relay_patterns.ops.elementwise.int32 import FRACTION_BITS, Int32Sum, Int32Table, RequantizeChannels, is_per_channel
from relay_patterns.ops.elementwise.prelu import Prelu
from relay_patterns.ops.elementwise.unary import Absolute, Cast, LeakyRelu, Requantize
from relay_patterns.ops.layout import Reshape, Transpose
from relay_patterns.ops.linear.convolution import DepthwiseConv2d
from relay_patterns.ops.linear.weighted import WeightedOperator
from relay_patterns.ops.reductions.reduction import ReduceMax, ReduceMin, Sum
from relay_patterns.ops.sampling.pooling import Pool
from relay_patterns.ops.tables.table import InterpolatedTable
from relay_patterns.shapes import invert_permutation
from tir_passes.hardware.accelerator import Rounding
from tir_passes.ir.layers import Scale
from tvm_npu.frontends.chains.fusing_builder import WIDE_TYPES, FusingBuilder, FusionRule
from tvm_npu.frontends.chains.primitives import UNIT_SCALE, emit_accumulators, fits_dtype

FUSION_RULES: list[tuple[Any, FusionRule]] = []  # Rules are tried in registration order.
_MAX_WIDENING_DEPTH = 6  # The number of producers that _match_widening visits.
_SAME_WIDTH_DTYPES = {"int8", "uint8"}, {"int16", "uint16"}


def _register_rule(*operator_types: type[Operator]) -> Callable[[FusionRule], None]:
    return lambda rule: FUSION_RULES.append((operator_types, rule))


def _match_widening(builder: FusingBuilder, x: Tensor) -> tuple[Tensor, list[Requantize]] | None:
    """Return the 8- or 16-bit source of `x`, reshaped like `x`, and the `Requantize` chain between them."""
    shape, requantizes = x.shape, list[Requantize]()
    for _ in range(_MAX_WIDENING_DEPTH):
        if x.dtype in NARROW_TYPES:
            return builder.emit_reshape(x, shape), requantizes
        op, args = builder.match_producer(x, Requantize | Reshape)
        if not op:
            break
        x, requantizes = args[0], [op, *requantizes] if isinstance(op, Requantize) else requantizes
    return None


def _match_zero_point_subtraction(builder: FusingBuilder, x: Tensor) -> tuple[Tensor, int] | None:
    """Return (source, zero point) if `x` equals an 8- or 16-bit source minus its zero point."""
    source, requantizes = _match_widening(builder, x) or (None, [])
    if source and len(requantizes) == 1 and _has_identity_output_stage(requantizes[0]):
        return source, requantizes[0].input_zero
    return None


def _has_identity_output_stage(op: ScaledPointwise) -> bool:
    """Return whether `op` has unit scale, zero point 0 and no clamp."""
    return (op.scale, op.zero, op.clamp) == (Scale(), 0, None)


def _has_default_fields(op: ScaledPointwise) -> bool:
    return op == type(op)(dtype=op.dtype)


def _match_accumulators(builder: FusingBuilder, x: Tensor) -> tuple[Any, tuple[Tensor, ...]]:
    op, args = builder.match_producer(x, WeightedOperator, single_use=True)
    is_unscaled = op and args[3:] == UNIT_SCALE and x.dtype in WIDE_TYPES and not (op.output_zero or op.clamp)
    return (op, args) if is_unscaled and args[2].data is not None else (None, ())


def _add_to_bias(bias: Tensor, values: Any) -> Tensor:
    return make_constant((bias.data + np.ravel(values)).astype(bias.dtype), bias.name)


@_register_rule(Reshape)
def _merge_reshapes(builder: FusingBuilder, op: Reshape, x: Tensor) -> Tensor | None:
    producer, args = builder.match_producer(x, Reshape, single_use=True)
    return builder.emit_op(op, *args) if producer else None


@_register_rule(Cast)
def _cancel_inverse_casts(builder: FusingBuilder, op: Cast, x: Tensor) -> Tensor | None:
    """Eliminate a round trip between the signed and unsigned dtypes of one width."""
    producer, args = builder.match_producer(x, Cast)
    return args[0] if producer and args[0].dtype == op.dtype and {op.dtype, x.dtype} in _SAME_WIDTH_DTYPES else None


@_register_rule(Add)
def _fuse_bias(builder: FusingBuilder, op: Add, x: Tensor, bias: Tensor) -> Tensor | None:
    producer, args = _match_accumulators(builder, x)
    if not (producer and _has_default_fields(op) and is_per_channel(bias, x)):
        return None
    return emit_accumulators(builder, producer, args[0], args[1], _add_to_bias(args[2], bias.data))


@_register_rule(Requantize, RequantizeChannels)
def _fuse_accumulator_rescale(builder: FusingBuilder, op: Any, x: Tensor, *scales: Tensor) -> Tensor | None:
    producer, args = _match_accumulators(builder, x)
    if not producer or not all(is_per_channel(values, x) for values in scales):
        return None
    multiplier, shift = [np.ravel(values.data) for values in scales if values.data is not None] or op.scale
    stage_inputs = (
        _add_to_bias(args[2], -op.input_zero),
        make_constant(np.array(multiplier, np.int32, ndmin=1), "multiplier"),
        make_constant(np.array(shift, np.int8, ndmin=1), "shift"),
    )
    fields = {"dtype": op.dtype, "output_zero": op.zero, "rounding": op.rounding, "clamp": getattr(op, "clamp", None)}
    return builder.emit_op(replace(producer, **fields), *args[:2], *stage_inputs)


@_register_rule(RequantizeChannels)
def _rewrite_as_depthwise(builder: FusingBuilder, op: RequantizeChannels, x: Tensor, *scales: Tensor) -> Tensor | None:
    if x.dtype not in NARROW_TYPES or not all(is_per_channel(values, x) for values in scales):
        return None
    ones = make_constant(np.ones((x.shape[-1], 1, 1, 1), np.int8), "ones")
    feature_map = builder.emit_reshape(x, (1, *to_feature_map_shape(x.shape)))
    centered = emit_accumulators(builder, DepthwiseConv2d(dtype="int32", input_zero=op.input_zero), feature_map, ones)
    flat_scales = (builder.emit_reshape(values, (-1,)) for values in scales)
    return builder.emit_reshape(builder.emit_op(replace(op, input_zero=0), centered, *flat_scales), x.shape)


@_register_rule(Requantize)
def _fuse_clamp(builder: FusingBuilder, op: Requantize, x: Tensor) -> Tensor | None:
    """Fuse a clamp, with any narrowing and zero point offset, into the output stage of the producer."""
    dtype, offset = op.get_result_dtype(x.dtype), op.zero - op.input_zero
    low, high = op.get_result_range(dtype)
    if op.scale != Scale():
        return None
    if (dtype, offset, (low, high)) == (x.dtype, 0, get_dtype_range(dtype)):
        return x
    producer, args = builder.match_producer(x, WeightedOperator | ScaledPointwise | Pool, single_use=True)
    if not producer or ((dtype != x.dtype or offset) and (x.dtype not in WIDE_TYPES or isinstance(producer, Pool))):
        return None
    clamp_min, clamp_max = (min(max(limit + offset, low), high) for limit in producer.clamp or get_dtype_range(x.dtype))
    fields: dict[str, Any] = {
        "clamp": None if (clamp_min, clamp_max) == get_dtype_range(dtype) else (clamp_min, clamp_max)
    }
    if isinstance(producer, WeightedOperator):
        fields |= {"dtype": dtype, "output_zero": producer.output_zero + offset}
    elif isinstance(producer, ScaledPointwise):
        fields |= {"dtype": dtype, "zero": producer.zero + offset}
    if x.dtype in WIDE_TYPES and not fits_dtype((fields.get("zero", fields.get("output_zero", 0)),) * 2, dtype):
        return None
    return builder.emit_op(replace(producer, **fields), *args)


@_register_rule(Requantize)
def _fuse_output_stage(builder: FusingBuilder, op: Requantize, x: Tensor) -> Tensor | None:
    """Fuse `op` into arithmetic on 8- or 16-bit operands, which eliminates the 32- or 64-bit intermediate."""
    producer, args = builder.match_producer(x, ScaledPointwise)
    if not producer or x.dtype not in WIDE_TYPES or op.input_zero or not _has_identity_output_stage(producer):
        return None
    dtype_min, dtype_max = get_dtype_range(x.dtype)
    low, high = builder.get_bounds(x)
    duplicates_work = x in builder.shared_tensors and not isinstance(producer, Requantize)
    if duplicates_work or args[0].dtype not in NARROW_TYPES or low == dtype_min or high == dtype_max:
        return None
    stage_fields = {"zero": op.zero, "scale": op.scale, "rounding": op.rounding, "clamp": op.clamp}
    return builder.emit_op(replace(producer, dtype=op.get_result_dtype(x.dtype), **stage_fields), *args)


@_register_rule(Add, Subtract)
def _fuse_add_input_scales(builder: FusingBuilder, op: Add | Subtract, a: Tensor, b: Tensor) -> Tensor | None:
    """Fuse the rescaling of both operands to a common scale. The result is verified exhaustively."""
    if a.dtype != "int32" or not _has_default_fields(op):
        return None
    if a is b and isinstance(op, Subtract):
        return make_constant(np.zeros(a.shape, a.dtype), builder.name)
    first, second = _match_widening(builder, a), _match_widening(builder, b)
    if not (first and second) or first[0].dtype != second[0].dtype:
        return None
    dtype, identity = first[0].dtype, Quantization(1.0, 0)
    # The hardware has the first shift built in.
    for left_shift in (Add.from_quantization(identity, identity, identity, dtype).left_shift, 0):
        a_scale, b_scale = (
            _find_exact_input_scale(requantizes, dtype, left_shift) for _, requantizes in (first, second)
        )
        if a_scale and b_scale:
            zero_points: dict[str, Any] = {"a_zero": first[1][0].input_zero, "b_zero": second[1][0].input_zero}
            aligned = replace(op, dtype="int32", left_shift=left_shift, a_scale=a_scale, b_scale=b_scale, **zero_points)
            return builder.emit_op(aligned, first[0], second[0])
    return None


def _find_exact_input_scale(requantizes: list[Requantize], dtype: str, left_shift: int) -> Scale | None:
    factor = float(np.prod([requantize.scale.multiplier / 2**requantize.scale.shift for requantize in requantizes]))
    scale = quantize_scale(factor / 2**left_shift)
    values = expected = enumerate_dtype_values(dtype)
    for requantize in requantizes:
        expected = requantize.evaluate_numpy(expected)
    centered = (values.astype(np.int64) - requantizes[0].input_zero) << left_shift
    is_exact = np.array_equal(Requantize(scale=scale).evaluate_numpy(centered), expected)
    return scale if is_exact and (factor <= 2**left_shift or not left_shift) else None


@_register_rule(Multiply)
def _fuse_multiply_zero_points(builder: FusingBuilder, op: Multiply, a: Tensor, b: Tensor) -> Tensor | None:
    first, second = _match_zero_point_subtraction(builder, a), _match_zero_point_subtraction(builder, b)
    if not (first and second) or first[0].dtype != second[0].dtype or op.a_zero or op.b_zero:
        return None
    return builder.emit_op(
        replace(op, dtype=op.get_result_dtype(a.dtype), a_zero=first[1], b_zero=second[1]), first[0], second[0]
    )


@_register_rule(Absolute)
def _fuse_abs_zero_point(builder: FusingBuilder, op: Absolute, x: Tensor) -> Tensor | None:
    matched = None if op.input_zero else _match_zero_point_subtraction(builder, x)
    return matched and builder.emit_op(
        replace(op, dtype=op.get_result_dtype(x.dtype), input_zero=matched[1]), matched[0]
    )


@_register_rule(Int32Sum)
def _merge_sums(builder: FusingBuilder, op: Int32Sum, x: Tensor) -> Tensor | None:
    producer, args = builder.match_producer(x, Int32Sum, single_use=True)
    if not (producer and producer.keep_dims and op.keep_dims):
        return None
    return builder.emit_op(replace(op, axes=tuple(sorted({*op.axes, *producer.axes}))), *args)


@_register_rule(Requantize)
def _fuse_sum_rescale(builder: FusingBuilder, op: Requantize, x: Tensor) -> Tensor | None:
    producer, args = builder.match_producer(x, Int32Sum)
    source, zero_point = (producer and _match_zero_point_subtraction(builder, args[0])) or (None, 0)
    if not source or source.dtype != op.dtype or op.input_zero or op.clamp:
        return None
    stage_fields = {"input_zero": zero_point, "output_zero": op.zero, "rounding": op.rounding, **op.scale._asdict()}
    return builder.emit_op(Sum(axes=producer.axes, keep_dims=producer.keep_dims, **stage_fields), source)


@_register_rule(ReduceMax, ReduceMin)
def _sink_rescale_below_reduction(builder: FusingBuilder, op: Operator, x: Tensor) -> Tensor | None:
    """Move a widening rescale after a min or max reduction. This is exact because rescaling is monotonic."""
    producer, args = builder.match_producer(x, Requantize)
    return builder.emit_op(producer, builder.emit_op(op, *args)) if producer and x.dtype in WIDE_TYPES else None


@_register_rule(Requantize)
def _hoist_rescale_above_min_max(builder: FusingBuilder, op: Requantize, x: Tensor) -> Tensor | None:
    """Move a narrowing rescale before an elementwise min or max. This is exact because it is monotonic."""
    producer, args = builder.match_producer(x, Maximum | Minimum, single_use=True)
    if not producer or x.dtype not in WIDE_TYPES or op.dtype not in NARROW_TYPES:
        return None
    return builder.emit_op(producer, *(builder.emit_op(op, arg) for arg in args))


@_register_rule(Maximum, Minimum)
def _fuse_leaky_relu(builder: FusingBuilder, op: Maximum | Minimum, a: Tensor, b: Tensor) -> Tensor | None:
    """Fuse the min or max of two rescalings of one tensor. The result is verified exhaustively."""
    for x in (a, b, *builder.match_producer(a, Requantize)[1]):
        branches = [Requantize() if y is x else builder.match_producer(y, Requantize)[0] for y in (a, b)]
        sources = [
            y if y is x else builder.producers[y].inputs[0]
            for y, branch in zip((a, b), branches, strict=True)
            if branch
        ]
        # 8-bit operators are lowered to a LUT anyway.
        if sources != [x, x] or (x.dtype, a.dtype) != ("int16", "int16"):
            continue
        values = enumerate_dtype_values(x.dtype)
        expected = op.evaluate_numpy(*(branch.evaluate_numpy(values) for branch in branches))
        for positive, negative in (branches, branches[::-1]):
            leaky = LeakyRelu(positive.input_zero, positive.zero, positive.scale, negative.scale)
            if np.array_equal(leaky.evaluate_numpy(values), expected):
                return builder.emit_op(leaky, x)
    return None


@_register_rule(type(FORMULAS["select"]))
def _fuse_select_to_relu(
    builder: FusingBuilder, op: Operator, condition: Tensor, true_value: Tensor, false_value: Tensor
) -> Tensor | None:
    """Fuse select(x >= zero point, rescale(x), rescale(x) or x * alpha) into `LeakyRelu` or `Prelu`."""
    _, compared = builder.match_producer(condition, type(FORMULAS["greater_equal"]))
    is_sign_test = compared and compared[1].dtype == "int32" and builder.get_bounds(compared[1]) == (0, 0)
    x, input_zero_point = (_match_zero_point_subtraction(builder, compared[0]) if is_sign_test else None) or (None, 0)
    if not x or (x.shape, x.dtype) != (condition.shape, true_value.dtype):
        return None
    identity = Requantize(zero=input_zero_point, input_zero=input_zero_point), (x,)
    positive_op, source = identity if true_value is x else builder.match_producer(true_value, Requantize)
    negative_op, args = builder.match_producer(false_value, Requantize | Multiply)
    if source != (x,) or args[:1] != (x,) or not all(map(_matches_double_rounding, (positive_op, negative_op))):
        return None
    zero_points = (
        negative_op.a_zero if isinstance(negative_op, Multiply) else negative_op.input_zero,
        positive_op.input_zero,
    )
    if (
        zero_points != (input_zero_point, input_zero_point)
        or positive_op.zero != negative_op.zero
        or positive_op.clamp
        or negative_op.clamp
    ):
        return None
    if isinstance(negative_op, Multiply):
        return builder.emit_op(
            Prelu(input_zero_point, negative_op.b_zero, positive_op.zero, positive_op.scale, negative_op.scale), *args
        )
    return builder.emit_op(LeakyRelu(input_zero_point, positive_op.zero, positive_op.scale, negative_op.scale), x)


def _matches_double_rounding(op: ScaledPointwise) -> bool:
    """Return whether `op` is equivalent to double rounding. The rounding modes agree for shift <= 31."""
    return op.rounding == Rounding.DOUBLE or op.scale.shift <= 31


@_register_rule(Requantize)
def _fuse_lut_rescale(builder: FusingBuilder, op: Requantize, x: Tensor) -> Tensor | None:
    producer, args = builder.match_producer(x, Int32Table)
    multiplier, shift = op.scale
    rounds_once = op.rounding == Rounding.NATURAL or shift <= 31
    if not producer or op.input_zero or not rounds_once or multiplier << FRACTION_BITS != 1 << shift:
        return None
    lut_entries = args[1].data
    if lut_entries is None or not fits_dtype((0, int(np.abs(np.diff(lut_entries.astype(np.int32))).max())), "int16"):
        return None
    output_stage = Requantize(zero=op.zero, clamp=op.clamp, dtype=op.get_result_dtype(x.dtype))
    return builder.emit_op(output_stage, builder.emit_op(InterpolatedTable(), *args))


@_register_rule(Requantize, RequantizeChannels, Add)
def _hoist_output_stage(builder: FusingBuilder, op: Any, x: Tensor, *operands: Tensor) -> Tensor | None:
    """Move an output stage before a reshape or transpose, so that it can fuse with the producer."""
    layout_op, args = builder.match_producer(x, Reshape | Transpose, single_use=True)
    is_clamp = isinstance(op, Requantize) and op.scale == Scale() and op.dtype == x.dtype
    if not layout_op or not (is_clamp or x.dtype in WIDE_TYPES) or op.infer(x, *operands).shape != x.shape:
        return None
    if any(values.data is None for values in operands):
        return None
    [source] = args
    operands = tuple(
        builder.emit_reshape(values, (1,) * (len(x.shape) - len(values.shape)) + values.shape) for values in operands
    )
    if isinstance(layout_op, Transpose):
        operands = tuple(builder.emit_transpose(values, invert_permutation(layout_op.axes)) for values in operands)
    elif all(_is_per_source_channel(values, x, source) for values in operands):
        operands = tuple(builder.emit_reshape(values, (-1,)) for values in operands)
    else:
        return None
    return builder.emit_op(layout_op, builder.emit_op(op, source, *operands))


def _is_per_source_channel(values: Tensor, x: Tensor, source: Tensor) -> bool:
    """Return whether `values`, broadcast against `x`, is scalar or per channel of the unreshaped `source`."""
    last_axis = max((axis for axis, size in enumerate(x.shape) if size > 1), default=0)
    return bool(source.shape) and (values.size == 1 or values.size == values.shape[last_axis] == source.shape[-1])
