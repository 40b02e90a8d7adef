"""Converters for ATen's reductions and normalizations."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.float_windows import FloatSum
from relay_patterns.ops.reductions.reduction import ReduceMax, ReduceMin
from relay_patterns.qdq import formulas, indexing, layers
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.pytorch.elementwise import build_binary
from tvm_npu.frontends.pytorch.operation import AtenOp, Axes, normalize_axes, register_converter

EVALUATION_HINT = "Call model.eval() before the first torch.export.export."


@register_converter("sum", "mean", "amax", "amin")
def convert_reduction(op: AtenOp, input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    axes = normalize_axes(input, dim)
    if op.code in ("amax", "amin"):
        return op.builder.apply_op((ReduceMax if op.code == "amax" else ReduceMin)(axes=axes, keep_dims=keepdim), input)
    if op.code == "mean":
        return layers.build_mean(op.builder, op.to_tensor(input), axes, keepdim)
    return op.builder.apply_op(FloatSum(axes=axes, keep_dims=keepdim), op.to_tensor(input))


@register_converter("any", "all")
def convert_logical_reduction(op: AtenOp, input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    reduction = (ReduceMax if op.code == "any" else ReduceMin)(axes=normalize_axes(input, dim), keep_dims=keepdim)
    return op.to_tensor(op.builder.emit_op(reduction, op.to_tensor(op.to_tensor(input, "bool"), "int8")))


@register_converter("argmax", "argmin")
def convert_arg_extremum(op: AtenOp, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    x = layers.build_reshape(op.builder, input, [input.size]) if dim is None else input
    axis, is_max = x.normalize_axis(dim or 0), op.code == "argmax"
    return op.reshape_result(formulas.build_arg_extremum(op.builder, x, axis, is_max=is_max, keep_dims=False))


@register_converter("max", "min")
def convert_extremum(
    op: AtenOp, input: Tensor, dim: int | None = None, keepdim: bool = False, other: Tensor | None = None
) -> Tensor | list[Tensor]:
    if other:
        return build_binary(op, f"{op.code}imum", input, other)
    values = convert_reduction(replace(op, code=f"a{op.code}"), input, dim, keepdim)
    return values if dim is None else [values, convert_arg_extremum(replace(op, code=f"arg{op.code}"), input, dim)]


@register_converter("var", "std")
def convert_variance(
    op: AtenOp,
    input: Tensor,
    dim: Axes = None,
    unbiased: bool = True,
    correction: float | None = None,
    keepdim: bool = False,
) -> Tensor:
    axes = normalize_axes(input, dim)
    centered = op.apply_formula("float_sub", input, layers.build_mean(op.builder, input, axes, True))
    total = op.builder.apply_op(FloatSum(axes=axes, keep_dims=keepdim), op.apply_formula("float_square", centered))
    count = math.prod(input.shape[axis] for axis in axes) - (unbiased if correction is None else correction)
    variance = op.apply_formula("div", total, count)
    return variance if op.code == "var" else op.apply_formula("float_sqrt", variance)


@register_converter("linalg_vector_norm")
def convert_vector_norm(op: AtenOp, input: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Tensor:
    axes = normalize_axes(input, dim)
    if ord == 2:
        return formulas.build_l2_norm(op.builder, input, axes, keepdim)
    if ord != 1:
        raise Refusal(f"The norm has order {ord}. Use order 1 or 2.")
    return op.builder.apply_op(FloatSum(axes=axes, keep_dims=keepdim), op.apply_formula("float_abs", input))


@register_converter("cumsum")
def convert_cumsum(op: AtenOp, input: Tensor, dim: int) -> Tensor:
    x, axis = op.to_tensor(input, "float32"), input.normalize_axis(dim)
    return op.to_tensor(indexing.build_cumulative_sum(op.builder, x, axis, exclusive=False, reverse=False))


@register_converter("topk")
def convert_top_k(
    op: AtenOp, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Tensor]:
    return indexing.build_top_k(op.builder, input, k, input.normalize_axis(dim), "int64", is_ascending=not largest)


@register_converter("softmax", "_softmax", "log_softmax", "_log_softmax")
def convert_softmax(op: AtenOp, input: Tensor, dim: int) -> Tensor:
    build = formulas.build_log_softmax if "log" in op.code else layers.build_softmax
    return build(op.builder, input, input.normalize_axis(dim))


@register_converter("batch_norm", "_native_batch_norm_legit_no_training", "instance_norm")
def convert_batch_norm(
    op: AtenOp,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    training: bool = False,
    use_input_stats: bool = False,
) -> Tensor:
    if running_mean and running_var and not use_input_stats:
        if training:
            raise Refusal(f"It normalizes by the statistics of the batch. {EVALUATION_HINT}")
        weight, bias = weight or op.to_tensor(1), bias or op.to_tensor(0)
        return formulas.build_batch_norm(op.builder, input, weight, bias, running_mean, running_var, eps)
    weight, bias = (x and formulas.align_to_channels(op.builder, x, input) for x in (weight, bias))
    axes = (*([] if use_input_stats else [0]), *range(2, len(input.shape)))
    return formulas.build_normalization(op.builder, input, axes, eps, weight, bias)


@register_converter("layer_norm", "native_layer_norm")
def convert_layer_norm(
    op: AtenOp,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    axes = normalize_axes(input, range(-len(normalized_shape), 0))
    return formulas.build_normalization(op.builder, input, axes, eps, weight, bias)


@register_converter("group_norm")
def convert_group_norm(
    op: AtenOp,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    batch = input.shape[0]
    groups = layers.build_reshape(op.builder, input, (batch, num_groups, input.size // batch // num_groups))
    normalized = op.reshape_result(formulas.build_normalization(op.builder, groups, (2,), eps, None, None))
    weight, bias = (x and formulas.align_to_channels(op.builder, x, input) for x in (weight, bias))
    return formulas.build_scale_and_bias(op.builder, normalized, weight, bias)


@register_converter("native_group_norm")
def convert_native_group_norm(op: AtenOp, group: int, N: int, C: int, HxW: int, **others: Any) -> Tensor:
    return convert_group_norm(op, num_groups=group, **others)


@register_converter("rms_norm")
def convert_rms_norm(
    op: AtenOp, input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    axes = normalize_axes(input, range(-len(normalized_shape), 0))
    epsilon = float(np.finfo(np.float32).eps) if eps is None else eps
    return formulas.build_rms_normalization(op.builder, input, axes, epsilon, weight)
