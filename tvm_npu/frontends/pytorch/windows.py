"""Converters for ATen's convolutions, pools and resizes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relay_patterns import limits
from relay_patterns.emit.window_axis import compute_same_padding, split_padding
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Concatenate, Slice
from relay_patterns.ops.reductions.reduction import ReduceMax
from relay_patterns.qdq import layers, volumes
from relay_patterns.qdq.layers import WindowAttrs
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tir_passes.support.integer_math import ceil_div
from tvm_npu.frontends.pytorch.layout import build_slice
from tvm_npu.frontends.pytorch.operation import AtenOp, register_converter

type Sizes = int | Sequence[int]
MAX_SLICED_WINDOWS = 256  # The most windows, or positions in a window, that a pool may take as separate slices.


def _expand_sizes(sizes: Sizes, rank: int) -> list[int]:
    """Return one size per spatial axis. A single size applies to all of them."""
    return [int(size) for size in np.broadcast_to(sizes, rank)]


def _make_window(rank: int, stride: Sizes, dilation: Sizes, padding: Sizes) -> WindowAttrs:
    return WindowAttrs(_expand_sizes(stride, rank), _expand_sizes(dilation, rank), _expand_sizes(padding, rank) * 2)


def _get_spatial_rank(op: AtenOp) -> int:
    return 1 if "1d" in op.code else 2


def _apply_batched(op: AtenOp, x: Tensor, rank: int, build_layer: Callable[[Tensor], Tensor]) -> Tensor:
    """Call `build_layer` on `x`, with a batch axis added for the call if `x` has none."""
    if len(x.shape) != rank + 1:
        return build_layer(x)
    return op.reshape_result(build_layer(layers.build_reshape(op.builder, x, (1, *x.shape))))


@register_converter("conv1d", "conv2d", "conv3d", "convolution", "conv_transpose1d", "conv_transpose2d")
def convert_convolution(
    op: AtenOp,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    transposed: bool = False,
    output_padding: Sizes = 0,
    groups: int = 1,
) -> Tensor:
    rank = len(weight.shape) - 2
    window = _make_window(rank, stride, dilation, 0 if isinstance(padding, str) else padding)
    if padding == "same":
        totals = compute_same_padding(input.shape[-rank:], weight.shape[2:], window.stride, window.dilation)
        window = window._replace(padding=split_padding(totals, True))
    if not (transposed or "transpose" in op.code):
        build_layer = volumes.build_convolution_3d if rank == 3 else layers.build_convolution
        return _apply_batched(op, input, rank, lambda x: build_layer(op.builder, x, weight, bias, window))
    cropping = np.subtract(window.padding, [0] * rank + _expand_sizes(output_padding, rank))
    window = window._replace(padding=cropping.tolist())
    return _apply_batched(
        op, input, rank, lambda x: layers.build_transposed_convolution(op.builder, x, weight, bias, window, groups)
    )


@register_converter("max_pool1d", "max_pool2d", "max_pool2d_with_indices")
def convert_max_pool(
    op: AtenOp,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    rank = _get_spatial_rank(op)
    size, window = _expand_sizes(kernel_size, rank), _make_window(rank, stride or kernel_size, dilation, padding)
    if max(window.dilation) > 1:
        return _build_dilated_max_pool(op, input, size, window)
    return _apply_batched(
        op, input, rank, lambda x: layers.build_pool(op.builder, x, size, window, average=False, ceil_mode=ceil_mode)
    )


def _build_dilated_max_pool(op: AtenOp, x: Tensor, size: Sequence[int], window: WindowAttrs) -> Tensor:
    """Build the maximum of one strided slice for each position in the window, one axis at a time."""
    limits.check_count("positions in a dilated pooling window", sum(size), MAX_SLICED_WINDOWS)
    for axis, extent, step, dilation, before in zip(range(-len(size), 0), size, *window, strict=False):
        span, padding = (op.shape[axis] - 1) * step + 1, [(0, 0)] * len(x.shape)
        padding[axis] = before, max(span + (extent - 1) * dilation - before - x.shape[axis], 0)
        x = layers.build_pad(op.builder, x, padding, "constant", float(np.finfo(np.float32).min))
        parts = [build_slice(op, x, axis, slice(i * dilation, i * dilation + span, step)) for i in range(extent)]
        x = functools.reduce(functools.partial(op.apply_formula, "float_maximum"), parts)
    return x


@register_converter("avg_pool1d", "avg_pool2d")
def convert_average_pool(
    op: AtenOp,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    rank = _get_spatial_rank(op)
    size, window = _expand_sizes(kernel_size, rank), _make_window(rank, stride or kernel_size, 1, padding)
    if divisor_override and ceil_mode:
        raise Refusal("It has both divisor_override and ceil_mode. Pad the input explicitly instead of ceil_mode.")
    options = {"average": True, "ceil_mode": ceil_mode, "counts_padding": count_include_pad or bool(divisor_override)}
    result = _apply_batched(op, input, rank, lambda x: layers.build_pool(op.builder, x, size, window, **options))
    return op.apply_formula("float_mul", result, math.prod(size) / divisor_override) if divisor_override else result


@register_converter(
    *(f"adaptive_{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2)), "_adaptive_avg_pool2d"
)
def convert_adaptive_pool(op: AtenOp, input: Tensor, output_size: Any) -> Tensor:
    builder, rank, is_average = op.builder, _get_spatial_rank(op), "avg" in op.code
    axes = tuple(range(len(input.shape))[-rank:])
    size, remainders = np.divmod(input.shape[-rank:], op.shape[-rank:])
    if not remainders.any() and max(op.shape[-rank:]) > 1:
        window = _make_window(rank, size.tolist(), 1, 0)
        options = {"average": is_average, "ceil_mode": False}
        return _apply_batched(
            op, input, rank, lambda x: layers.build_pool(builder, x, window.stride, window, **options)
        )
    limits.check_count("windows in an uneven adaptive pool", math.prod(op.shape[-rank:]), MAX_SLICED_WINDOWS)

    def build_windows(index: tuple[slice, ...]) -> Tensor:
        if (axis := len(index)) < len(input.shape):
            length, count = input.shape[axis], op.shape[axis]
            items = (slice(i * length // count, ceil_div((i + 1) * length, count)) for i in range(count))
            return builder.apply_op(Concatenate(axis), *(build_windows((*index, item)) for item in items))
        part = builder.apply_op(Slice.from_index(input.shape, index), input)
        if is_average:
            return layers.build_mean(builder, part, axes, True)
        return builder.apply_op(ReduceMax(axes=axes, keep_dims=True), part)

    return build_windows((slice(None),) * axes[0])


def _get_resize_positions(code: str, size: int, resized: int, factor: float | None, align_corners: bool) -> Array:
    """Return the input coordinate of each output, in ATen's float32 arithmetic."""
    outputs: Array = np.arange(resized, dtype=np.float32)
    step = np.float32(1 / factor) if factor else np.float32(size) / np.float32(resized)
    if resized == size:
        positions = outputs
    elif "exact" in code:
        positions = (outputs + 0.5) * step
    elif "nearest" in code:
        positions = outputs // 2 if resized == 2 * size else outputs * step
    elif align_corners:
        positions = outputs * (np.float32(size - 1) / np.float32(max(resized - 1, 1)))
    else:
        positions = (outputs + 0.5) * step - 0.5
    return np.asarray(positions.clip(0, size - 1))


@register_converter(
    *("upsample_nearest1d", "upsample_nearest2d", "_upsample_nearest_exact1d", "_upsample_nearest_exact2d"),
    *("upsample_linear1d", "upsample_bilinear2d"),
)
def convert_upsample(
    op: AtenOp,
    input: Tensor,
    output_size: Any,
    align_corners: bool = False,
    scale_factors: Sequence[float] | None = None,
    scales: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:
    limits.check_count("rows or columns after a resize", max(op.shape[2:]), limits.MAX_RESIZED_EXTENT)
    factors: Sequence[Any] = scale_factors or ([scales] if "1d" in op.code else [scales_h, scales_w])
    positions = [
        _get_resize_positions(op.code, size, resized, factor, align_corners)
        for size, resized, factor in zip(input.shape[2:], op.shape[2:], factors, strict=True)
    ]
    return layers.build_resize(op.builder, input, positions, "floor" if "nearest" in op.code else None)
