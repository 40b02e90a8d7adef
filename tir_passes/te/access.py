"""The input region that a layer reads for a region of its output, which defines halos and padding."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tvm import sym, te, tirx

from tir_passes.hardware.accelerator import REDUCES_DEPTH, Op
from tir_passes.ir.layers import Layer, Window
from tir_passes.ir.views import View
from tir_passes.support.integer_math import ceil_div


def build_access_pattern(layer: Layer) -> te.Tensor:
    """Return a TE tensor in which each output is the sum of the input elements that it depends on."""
    ifm = te.placeholder(layer.ifm.shape, "int32", "ifm")
    if layer.window.resampling:
        return _define_resampling(ifm, layer)
    return _define_window(ifm, layer.ofm.shape, layer.window, layer.op in REDUCES_DEPTH, str(layer.op))


def _define_resampling(ifm: te.Tensor, layer: Layer) -> te.Tensor:
    """Each output depends on both neighbours of its position along each axis, clamped to the IFM."""
    taps = [te.reduce_axis((0, 2), f"k{axis}") for axis in "yx"]

    def compute_element(y: Any, x: Any, c: Any) -> Any:
        row, column = (
            tirx.Min(tirx.Max((position * step + offset) // unit + tap, 0), size - 1)
            for position, tap, (unit, step, offset), size in zip(
                (y, x), taps, layer.window.resampling or (), layer.ifm.shape[:2], strict=True
            )
        )
        return te.sum(ifm[row, column, c], axis=taps)

    return te.compute(layer.ofm.shape, compute_element, name=str(layer.op))


def _define_window(
    ifm: te.Tensor, ofm_shape: Sequence[Any], window: Window, reduces_depth: bool, name: str
) -> te.Tensor:
    if window.upscale:
        source, (height, width, depth) = ifm, ifm.shape
        ifm = te.compute((2 * height, 2 * width, depth), lambda y, x, c: source[y // 2, x // 2, c], name="upscaled")
    taps = [te.reduce_axis((0, size), f"k{axis}") for size, axis in zip(window.size, "yx", strict=True)]
    channels = [te.reduce_axis((0, ifm.shape[2]), "kc")] if reduces_depth else []

    def compute_element(y: Any, x: Any, c: Any) -> Any:
        row, column = (
            position * window.stride[axis] + taps[axis] * window.dilation[axis] - window.pad_before[axis]
            for axis, position in enumerate((y, x))
        )
        in_bounds = tirx.all(row >= 0, row < ifm.shape[0], column >= 0, column < ifm.shape[1])
        element = ifm[row, column, channels[0] if channels else c]
        return te.sum(tirx.if_then_else(in_bounds, element, 0), axis=taps + channels)

    return te.compute(ofm_shape, compute_element, name=name)


@functools.lru_cache(maxsize=4096)
def _get_index_coefficients(window: Window) -> list[tuple[int, ...]]:
    """Return, per axis, the input index of the TE definition as (per output position, per tap, constant)."""
    shape = [tirx.Var(name, "int32") for name in "hwc"]
    op = _define_window(te.placeholder(shape, "int32"), shape, window, False, "window").op
    _, element, _ = op.body[0].source[0].args
    return [
        tuple(
            map(int, sym.detect_linear_equation(element.args[1 + axis], [op.axis[axis].var, op.reduce_axis[axis].var]))
        )
        for axis in (0, 1)
    ]


def get_input_position(window: Window, axis: int, position: int, tap: int) -> int:
    """Return the upscaled input position that `tap` reads for output `position`."""
    stride, dilation, offset = _get_index_coefficients(window)[axis]
    return position * stride + tap * dilation + offset


class InputRange(NamedTuple):
    """The input positions [start, end) and the padding on either side."""

    start: int
    end: int
    pad_before: int
    pad_after: int


def get_input_range(layer: Layer, axis: int, start: int, end: int) -> InputRange:
    """Return the IFM range that outputs [start, end) read along `axis` (0 is height, 1 is width)."""
    window = layer.window
    if window.resampling:  # The NPU may read both neighbours of a position, also for the nearest one.
        (unit, step, offset), size = window.resampling[axis], layer.ifm.shape[axis]
        first, last = ((position * step + offset) // unit for position in (start, end - 1))
        return InputRange(min(max(first, 0), size - 1), min(last + 2, size), 0, 0)
    scale, (stride, dilation, offset) = 2 if window.upscale else 1, _get_index_coefficients(window)[axis]
    low, high = start * stride + offset, (end - 1) * stride + (window.size[axis] - 1) * dilation + offset + 1
    limit = layer.ifm.shape[axis] * scale
    return InputRange(max(low, 0) // scale, ceil_div(min(high, limit), scale), max(-low, 0), max(high - limit, 0))


def has_padding(layer: Layer) -> bool:
    reads = (get_input_range(layer, axis, 0, layer.ofm.shape[axis]) for axis in (0, 1))
    return any(read.pad_before or read.pad_after for read in reads)


def can_split_at(layer: Layer, axis: int, position: int) -> bool:
    """Return whether the outputs can be split into two kernels at `position` along `axis`."""
    if layer.op == Op.AVERAGE_POOL and layer.scale is None and not layer.window.pad_before[1 - axis]:
        return False  # Only a padded kernel divides by its element count.
    before, after = (
        get_input_range(layer, axis, 0, position),
        get_input_range(layer, axis, position, layer.ofm.shape[axis]),
    )
    splits_pair = layer.window.upscale and max(get_input_position(layer.window, axis, position, 0), 0) % 2
    return before.start < before.end and after.start < after.end and not splits_pair


def crop_layer(layer: Layer, axis: int, start: int, end: int) -> Layer:
    """Return the layer that computes outputs [start, end) along `axis`."""

    def slice_view(view: View, first: int, last: int) -> View:
        return view[(*[slice(None)] * axis, slice(first, last))]

    fields: dict[str, Any] = {"ofm": slice_view(layer.ofm, start, end)}
    if isinstance(layer.ifm2, View) and layer.op == Op.MATMUL:
        fields["ifm2"] = layer.ifm2[:, start:end] if axis == 2 else layer.ifm2
    elif isinstance(layer.ifm2, View) and layer.ifm2.shape[axis] > 1 and (layer.op != Op.GATHER or axis == 2):
        fields["ifm2"] = slice_view(layer.ifm2, start, end)
    if axis < 2:
        input_range = get_input_range(layer, axis, start, end)
        pads = list(layer.window.pad_before)
        pads[axis] = input_range.pad_before
        fields["ifm"] = slice_view(layer.ifm, input_range.start, input_range.end)
        fields["window"] = layer.window._replace(pad_before=(pads[0], pads[1]))
        if layer.window.resampling:
            axes = list(layer.window.resampling)
            axes[axis] = axes[axis].crop_axis(start, input_range.start)
            fields["window"] = layer.window._replace(resampling=(axes[0], axes[1]))
        return replace(layer, **fields)
    if layer.op not in REDUCES_DEPTH:
        fields["ifm"] = slice_view(layer.ifm, start, end)
    if layer.weights:
        fields["weights"] = layer.weights.select_channels(slice(start, end))
    return replace(layer, **fields)
