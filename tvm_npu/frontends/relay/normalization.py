"""Converters for Relay's normalizations, which become integer operators between dequantize and quantize."""

import math

import numpy as np

from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.float_windows import FloatSum
from relay_patterns.qdq import formulas, indexing, layers
from tvm_npu.frontends.relay.arithmetic import get_reduction_axes
from tvm_npu.frontends.relay.operation import RelayOp, register_converter


def _get_affine_parameters(op: RelayOp) -> tuple[Tensor | None, Tensor | None]:
    """Return gamma and beta, aligned to the attribute `axis`, or None for one that is disabled."""
    shape = (-1, *[1] * (len(op.x.shape) - 1 - op.normalize_axis(op.get_int_attr("axis"))))
    scale, bias = (
        op.emit_reshape(values, shape) if op.get_int_attr(flag) else None
        for values, flag in zip(op.inputs[1:3], ("scale", "center"), strict=True)
    )
    return scale, bias


@register_converter("nn.layer_norm", "nn.instance_norm")
def convert_normalization(op: RelayOp) -> Tensor:
    axis = op.normalize_axis(op.get_int_attr("axis"))
    axes = (axis,) if op.code == "nn.layer_norm" else tuple(i for i in range(1, len(op.x.shape)) if i != axis)
    return formulas.build_normalization(op.qdq, op.x, axes, op.get_float_attr("epsilon"), *_get_affine_parameters(op))


@register_converter("nn.group_norm")
def convert_group_normalization(op: RelayOp) -> Tensor:
    axis = op.normalize_axis(op.get_int_attr("axis"))
    x = indexing.build_move_axis(op.qdq, op.x, axis, 1)
    groups = op.emit_reshape(x, (x.shape[0], op.get_int_attr("num_groups"), -1))
    normalized = formulas.build_normalization(op.qdq, groups, (2,), op.get_float_attr("epsilon"), None, None)
    restored = indexing.build_move_axis(op.qdq, op.emit_reshape(normalized, x.shape), 1, axis)
    return formulas.build_scale_and_bias(op.qdq, restored, *_get_affine_parameters(op))


@register_converter("nn.batch_norm")
def convert_batch_normalization(op: RelayOp) -> list[Tensor]:
    (x, scale, bias, mean, variance), axis = op.inputs, op.normalize_axis(op.get_int_attr("axis"))
    scale = scale if op.get_int_attr("scale") else make_constant(np.ones(mean.shape, np.float32))
    bias = bias if op.get_int_attr("center") else make_constant(np.zeros(mean.shape, np.float32))
    channels_first = indexing.build_move_axis(op.qdq, x, axis, 1)
    result = formulas.build_batch_norm(
        op.qdq, channels_first, scale, bias, mean, variance, op.get_float_attr("epsilon")
    )
    return [indexing.build_move_axis(op.qdq, result, 1, axis), mean, variance]


@register_converter("variance")
def convert_variance(op: RelayOp) -> Tensor:
    axes, apply = get_reduction_axes(op), op.qdq.apply_formula
    squares = apply("float_square", apply("float_sub", *op.inputs))
    total = op.emit_op(FloatSum(axes=axes, keep_dims=bool(op.get_int_attr("keepdims"))), squares)
    return apply("div", total, math.prod(op.x.shape[axis] for axis in axes) - op.get_int_attr("unbiased"))


@register_converter("nn.l2_normalize")
def convert_l2_normalization(op: RelayOp) -> Tensor:
    norm = formulas.build_l2_norm(op.qdq, op.x, get_reduction_axes(op), True)
    divisor = op.qdq.apply_formula("float_maximum", norm, math.sqrt(op.get_float_attr("eps")))
    return op.qdq.apply_formula("div", op.x, divisor)


@register_converter("nn.lrn")
def convert_local_response_normalization(op: RelayOp) -> Tensor:
    axis, size = op.normalize_axis(op.get_int_attr("axis")), op.get_int_attr("size")
    bias, alpha, beta = map(op.get_float_attr, ("bias", "alpha", "beta"))
    return formulas.build_local_response_norm(op.qdq, op.x, axis, size, bias, alpha / size, beta)


@register_converter("nn.log_softmax")
def convert_log_softmax(op: RelayOp) -> Tensor:
    return formulas.build_log_softmax(op.qdq, op.x, op.normalize_axis(op.get_int_attr("axis")))


@register_converter("nn.dropout")
def convert_dropout(op: RelayOp) -> list[Tensor]:
    """At inference, the input is unchanged and the mask is all ones."""
    return [op.x, layers.build_broadcast(op.qdq, make_constant(np.ones((), op.x.dtype)), op.x.shape)]
