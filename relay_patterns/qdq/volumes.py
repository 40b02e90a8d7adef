"""Builds convolutions and pools with three spatial axes from those with two. Feature maps are channels-first."""

from collections.abc import Sequence

from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Concatenate
from relay_patterns.qdq import layers
from relay_patterns.qdq.builder import QdqBuilder
from relay_patterns.qdq.indexing import build_axis_slice
from relay_patterns.qdq.layers import WindowAttrs
from tir_passes.support.errors import Refusal

_SWAP_CHANNELS_AND_DEPTH = (0, 2, 1, 3, 4)


def _split_window(window: WindowAttrs) -> tuple[WindowAttrs, WindowAttrs]:
    """Return the window along the depth, and the window over the height and width."""
    stride, dilation, (front, top, left, back, bottom, right) = window
    return (
        WindowAttrs(stride[:1], dilation[:1], (front, back)),
        WindowAttrs(stride[1:], dilation[1:], (top, left, bottom, right)),
    )


def _merge_depth_into_batch(builder: QdqBuilder, x: Tensor) -> Tensor:
    planes = layers.build_transpose(builder, x, (0, 2, 3, 4, 1))
    planes = layers.build_reshape(builder, planes, (x.shape[0] * x.shape[2], *planes.shape[2:]))
    return layers.build_transpose(builder, planes, (0, 3, 1, 2))


def _split_depth_from_batch(builder: QdqBuilder, x: Tensor, batch_size: int) -> Tensor:
    planes = layers.build_transpose(builder, x, (0, 2, 3, 1))
    planes = layers.build_reshape(builder, planes, (batch_size, x.shape[0] // batch_size, *planes.shape[1:]))
    return layers.build_transpose(builder, planes, (0, 4, 1, 2, 3))


def build_convolution_3d(
    builder: QdqBuilder, x: Tensor, weights: Tensor, bias: Tensor | None, window: WindowAttrs
) -> Tensor:
    """Concatenate the planes that the depth taps read along the channels, which leaves a 2D convolution."""
    ([stride], [dilation], padding), plane_window = _split_window(window)
    output_channels, group_channels, tap_count, *kernel_size = weights.shape
    x = layers.build_pad(builder, x, [(0, 0), (0, 0), (padding[0], padding[1]), (0, 0), (0, 0)], "constant")
    start_count = x.shape[2] - (tap_count - 1) * dilation
    if min(start_count, stride, dilation) < 1:
        raise Refusal(f"A kernel of {list(weights.shape[2:])} does not fit {list(x.shape[2:])}. Pad the input.")
    taps = [
        _merge_depth_into_batch(builder, build_axis_slice(builder, x, 2, slice(start, start + start_count, stride)))
        for start in range(0, tap_count * dilation, dilation)
    ]
    if group_channels == x.shape[1]:
        planes = builder.apply_op(Concatenate(1), *taps)
        weights = layers.build_transpose(builder, weights, _SWAP_CHANNELS_AND_DEPTH)
    else:  # The channels of each group must stay adjacent.
        planes = layers.build_stack(builder, taps, 2)
        planes = layers.build_reshape(builder, planes, (planes.shape[0], x.shape[1] * tap_count, *x.shape[3:]))
    kernel = layers.build_reshape(builder, weights, (output_channels, group_channels * tap_count, *kernel_size))
    return _split_depth_from_batch(
        builder, layers.build_convolution(builder, planes, kernel, bias, plane_window), x.shape[0]
    )


def build_pool_3d(builder: QdqBuilder, x: Tensor, size: Sequence[int], window: WindowAttrs, **options: bool) -> Tensor:
    """Pool each plane, and then along the depth. `options` are those of `layers.build_pool`."""
    ([stride], [dilation], (front, back)), plane_window = _split_window(window)
    planes = layers.build_pool(builder, _merge_depth_into_batch(builder, x), size[1:], plane_window, **options)
    x = _split_depth_from_batch(builder, planes, x.shape[0])
    rows = layers.build_reshape(builder, x, (*x.shape[:3], x.shape[3] * x.shape[4]))
    depth_window = WindowAttrs((stride, 1), (dilation, 1), (front, 0, back, 0))
    rows = layers.build_pool(builder, rows, (size[0], 1), depth_window, **options)
    return layers.build_reshape(builder, rows, (*rows.shape[:3], *x.shape[3:]))
