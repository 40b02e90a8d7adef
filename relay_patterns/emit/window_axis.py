"""One axis of a sliding window, and its decomposition into strides and dilations that the NPU supports."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from relay_patterns import limits
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.shapes import to_slice
from tir_passes.ir.layers import Window
from tir_passes.ir.views import View
from tir_passes.support.errors import Refusal

MAX_STRIDE = 3
MAX_DILATION = 2
LAYER_OVERHEAD_CYCLES = 200  # Approximate fixed cost of one layer.

Pair = tuple[int, int]  # (y, x)
Padding = tuple[int, int, int, int]  # top, left, bottom, right


@dataclass(frozen=True)
class WindowAxis:
    """Output `outputs[i]` multiplies `taps[t]` by `inputs[i * stride + t * dilation - pad_before]`."""

    inputs: range
    outputs: range
    taps: range
    stride: int = 1
    dilation: int = 1
    pad_before: int = 0

    @property
    def extent(self) -> int:
        return (len(self.taps) - 1) * self.dilation + 1

    @property
    def pad_after(self) -> int:
        """The trailing padding, which is negative if the last window ends before the input does."""
        return (len(self.outputs) - 1) * self.stride + self.extent - self.pad_before - len(self.inputs)

    @property
    def is_padded(self) -> bool:
        return self.pad_before > 0 or self.pad_after > 0

    def is_padding_supported(self, limit: int) -> bool:
        """Return whether every window overlaps the input, with padding <= `limit` before, `limit + 1` after."""
        overlaps_input = bool(self.inputs and self.taps) and max(self.pad_before, self.pad_after) < self.extent
        return overlaps_input and self.pad_before <= limit and self.pad_after <= limit + 1

    def trim_unused(self) -> WindowAxis:
        """Remove the taps that read only padding and the inputs that no tap reads."""
        stride = self.stride if len(self.outputs) > 1 else 1
        first = max(0, -(((len(self.outputs) - 1) * stride - self.pad_before) // self.dilation))
        end = max(0, (len(self.inputs) - 1 + self.pad_before) // self.dilation + 1)
        taps, pad_before = self.taps[first:end], self.pad_before - first * self.dilation
        dilation = self.dilation if len(taps) > 1 else 1
        trimmed = WindowAxis(
            self.inputs[max(0, -pad_before) :], self.outputs, taps, stride, dilation, max(0, pad_before)
        )
        return replace(trimmed, inputs=trimmed.inputs[: trimmed.pad_after]) if -trimmed.pad_after >= stride else trimmed

    def split_into_phases(self) -> list[WindowAxis]:
        """Split into phases with a supported dilation, each with evenly spaced inputs and outputs."""
        if len(self.taps) == 1:
            step = self.stride if self.stride > MAX_STRIDE else 1
        elif self.dilation % MAX_DILATION == 0 and self.stride % self.dilation:
            step = self.dilation // MAX_DILATION
        else:
            step = self.dilation
        phase_count = step // math.gcd(step, self.stride)
        parts = []
        for phase in range(min(phase_count, len(self.outputs))):
            start, offset = divmod(phase * self.stride - self.pad_before, step)
            stride, dilation = self.stride * phase_count // step, max(1, self.dilation // step)
            part = WindowAxis(
                self.inputs[offset::step], self.outputs[phase::phase_count], self.taps, stride, dilation, -start
            )
            parts.append(part.trim_unused())
        return parts

    def split_per_output(self) -> list[WindowAxis]:
        """Return one `WindowAxis` for each output."""
        return [
            replace(self, outputs=self.outputs[i : i + 1], pad_before=self.pad_before - i * self.stride).trim_unused()
            for i in range(len(self.outputs))
        ]

    def get_input_index(self, output: Any, tap: Any) -> Any:
        return output * self.stride + tap * self.dilation - self.pad_before

    def get_bounds_checks(self, index: Any) -> list[Any]:
        """Return the TE conditions for `index` to be inside the input, omitting those that always hold."""
        return [index >= 0] * (self.pad_before > 0) + [index < len(self.inputs)] * (self.pad_after > 0)


WindowAxes = tuple[WindowAxis, WindowAxis]


def check_window_parameters(stride: Pair, dilation: Pair, padding: Padding) -> None:
    is_2d = (len(stride), len(dilation), len(padding)) == (2, 2, 4)
    if not is_2d or max(map(abs, (*stride, *dilation, *padding))) > limits.MAX_WINDOW_PARAMETER:
        raise Refusal(
            f"A window has stride {stride}, dilation {dilation} and padding {padding}. "
            f"Export it for two axes, with each of these at most {limits.MAX_WINDOW_PARAMETER:,}."
        )


def make_window_axes(
    shape: tuple[int, ...], size: Pair, stride: Pair = (1, 1), dilation: Pair = (1, 1), padding: Padding = (0, 0, 0, 0)
) -> WindowAxes:
    """Return the row and column axes of a window that slides over an NHWC tensor of `shape`."""
    check_window_parameters(stride, dilation, padding)
    if len(shape) != 4 or len(size) != 2 or min(*size, *stride, *dilation) < 1:
        raise Refusal(
            f"A window of {size} with stride {stride} and dilation {dilation} cannot slide over shape {shape}. "
            "All must be positive and the shape NHWC: export the model again."
        )

    def make_axis(axis: int) -> WindowAxis:
        length, before, after = shape[1 + axis], padding[axis], padding[2 + axis]
        output_count = (before + length + after - (size[axis] - 1) * dilation[axis] - 1) // stride[axis] + 1
        if output_count < 1:
            raise Refusal(f"A window of {size} does not fit an input of shape {shape}. Pad the input.")
        return WindowAxis(range(length), range(output_count), range(size[axis]), stride[axis], dilation[axis], before)

    return make_axis(0), make_axis(1)


def compute_same_padding(
    sizes: Sequence[int], kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> list[int]:
    """Return the total padding of each axis that gives `ceil(size / stride)` outputs."""
    axes = zip(sizes, kernel, stride, dilation, strict=True)
    return [
        max(0, (taps - 1) * axis_dilation - (size - 1) % axis_stride) for size, taps, axis_stride, axis_dilation in axes
    ]


def split_padding(totals: Sequence[int], more_after: bool = True) -> list[int]:
    """Split `totals` into the padding before each axis, followed by the padding after each axis."""
    smaller_halves, larger_halves = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return smaller_halves + larger_halves if more_after else larger_halves + smaller_halves


def make_guarded_expr(guards: list[Any], value: Any, default: int) -> Any:
    """Return a TE expression that evaluates `value` if all `guards` hold, and is `default` otherwise."""
    return tirx.if_then_else(tirx.all(*guards), value, tirx.const(default, value.ty.dtype)) if guards else value


def to_feature_map_shape(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Collapse `shape` to HWC, with a width above 1 if possible, since the NPU computes column pairs."""
    width = next((size for size in reversed(shape[:-1]) if size > 1), 1)
    return math.prod(shape[:-1]) // width, width, math.prod(shape[-1:])


def make_window(rows: WindowAxis, columns: WindowAxis) -> Window:
    return Window(
        (len(rows.taps), len(columns.taps)),
        (rows.stride, columns.stride),
        (rows.dilation, columns.dilation),
        (rows.pad_before, columns.pad_before),
    )


def emit_window_layers(
    builder: LayerBuilder,
    x: View,
    out: View,
    axes: WindowAxes,
    emit_part: Callable[[View, View, WindowAxis, WindowAxis], object],
) -> None:
    """Split an NHWC window operation into layers, and call `emit_part` with the IFM and OFM of each.

    An unsupported stride takes either one layer per output, or a smaller stride followed by subsampling.
    """

    def estimate_cycles(factors: tuple[int, ...]) -> float:
        layer_count = math.prod(
            len(_split_for_hardware(_upsample_outputs(axis, axis_factor)))
            for axis, axis_factor in zip(axes, factors, strict=True)
        )
        tap_count = max(8, math.prod(len(axis.taps) for axis in axes))
        throughput = builder.architecture.throughput
        compute_cycles = (
            math.prod(factors) * out.size * tap_count / (throughput.pixels_per_step * throughput.channels_per_step)
        )
        return layer_count * out.shape[0] * LAYER_OVERHEAD_CYCLES + compute_cycles

    factors = min(itertools.product(*map(_list_oversampling_factors, axes)), key=estimate_cycles)
    rows, columns = (_upsample_outputs(axis, factor) for axis, factor in zip(axes, factors, strict=True))
    oversampled = out
    if max(factors) > 1:
        oversampled = builder.allocate_tensor(
            (out.shape[0], len(rows.outputs), len(columns.outputs), out.shape[3]), out.dtype
        )
    for batch, row, column in itertools.product(
        range(out.shape[0]), _split_for_hardware(rows), _split_for_hardware(columns)
    ):
        ifm = x[batch, to_slice(row.inputs), to_slice(column.inputs)]
        emit_part(ifm, oversampled[batch, to_slice(row.outputs), to_slice(column.outputs)], row, column)
    if oversampled is not out:
        builder.emit_copy(oversampled[:, :: factors[0], :: factors[1]], out)


def can_pad_in_hardware(axes: WindowAxes, limit: int) -> bool:
    """Return whether every layer that `emit_window_layers` may emit has padding within `limit`."""
    return all(
        part.is_padding_supported(limit)
        for axis in axes
        for factor in _list_oversampling_factors(axis)
        for part in _split_for_hardware(_upsample_outputs(axis, factor))
    )


def _list_oversampling_factors(axis: WindowAxis) -> list[int]:
    if all(phase.stride <= MAX_STRIDE for phase in axis.trim_unused().split_into_phases()):
        return [1]
    return [1, axis.stride // max(stride for stride in range(1, MAX_STRIDE + 1) if axis.stride % stride == 0)]


def _upsample_outputs(axis: WindowAxis, factor: int) -> WindowAxis:
    if factor == 1:
        return axis
    return replace(axis, outputs=range((len(axis.outputs) - 1) * factor + 1), stride=axis.stride // factor)


def _split_for_hardware(axis: WindowAxis) -> list[WindowAxis]:
    phases = axis.trim_unused().split_into_phases()
    return [part for phase in phases for part in (phase.split_per_output() if phase.stride > MAX_STRIDE else [phase])]
