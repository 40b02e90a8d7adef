"""Reshapes or transposes a layer to improve micro-block utilization of the MAC array."""

import math
from collections.abc import Callable
from dataclasses import replace

from tir_passes.hardware.accelerator import ELEMENTWISE, MAX_EXTENT, MAX_KERNEL_HEIGHT
from tir_passes.hardware.architecture import Architecture
from tir_passes.ir.layers import Layer, Window
from tir_passes.ir.views import View
from tir_passes.rewrites.mutator import map_views

_MAX_AREA_RATIO = 0.97  # Require a padded area 3% below that of the original layer.


def find_reoriented_layers(architecture: Architecture, layer: Layer) -> list[Layer]:
    """Return at most one equivalent: a reshaped pointwise layer, or a transposed layer."""
    if layer.op in ELEMENTWISE or layer.has_fixed_axes or layer.window.upscale or min(layer.ofm.strides) < 0:
        return []

    def get_padded_area(h: int, w: int) -> int:
        return math.prod(architecture.get_padded_extents(h, w))

    h, w, _ = layer.ofm.shape
    if layer.window == Window() and all(view.shape[:2] == (h, w) for view in layer.inputs):
        shapes = [(rows, h * w // rows) for rows in (2, 1, 4, 8) if h * w % rows == 0 and h * w <= MAX_EXTENT * rows]
        best = min(shapes, key=lambda shape: get_padded_area(*shape), default=(h, w))
        if get_padded_area(*best) < _MAX_AREA_RATIO * get_padded_area(h, w) and (
            reshaped := reshape_views(layer, lambda view: (*best, view.shape[2]))
        ):
            return [reshaped]
    return (
        [transposed]
        if get_padded_area(w, h) < _MAX_AREA_RATIO * get_padded_area(h, w) and (transposed := transpose_layer(layer))
        else []
    )


def reshape_views(layer: Layer, get_shape: Callable[[View], tuple[int, int, int]]) -> Layer | None:
    """Reshape all views of `layer`. Return None if strides cannot express one with contiguous channels."""
    views = {}
    for name in ("ifm", "ifm2", "ofm"):
        if isinstance(view := getattr(layer, name), View):
            reshaped = view.try_reshape(get_shape(view))
            if reshaped is None or (reshaped.shape[2] > 1 and reshaped.strides[2] != 1):
                return None
            views[name] = reshaped
    return replace(layer, **views)  # type: ignore[arg-type]


def transpose_layer(layer: Layer) -> Layer | None:
    """Swap height and width. Return None if they are fixed, or the window is wider than MAX_KERNEL_HEIGHT."""
    window = layer.window
    if window.extent[1] > MAX_KERNEL_HEIGHT or (layer.has_fixed_axes and not window.resampling):
        return None
    size, stride, dilation, pad_before = (pair[::-1] for pair in window[:4])
    return replace(
        map_views(layer, lambda view: view.transpose((1, 0, 2))),
        window=Window(
            size, stride, dilation, pad_before, window.upscale, window.resampling and window.resampling[::-1]
        ),
        weights=layer.weights and replace(layer.weights, values=layer.weights.values.swapaxes(1, 2)),
    )
