"""Recomputes the rows that consecutive windows of a depthwise layer share, so that no rolling buffer retains them.

The expanding convolution before it then writes each window's rows anew, one slice of channels at a time. The slices are
dead between stripes and share their memory. This trades cycles for SRAM.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tir_passes.hardware.accelerator import Op
from tir_passes.ir.layers import CpuLayer, Layer, Network
from tir_passes.ir.views import Buffer
from tir_passes.rewrites.mutator import BufferUses, get_window_bytes, replace_layers
from tir_passes.support.integer_math import ceil_div, round_up
from tir_passes.te.access import crop_layer

_SLICE_COUNT = 3  # Each slice adds a layer per window row, and a cascade has a limited length.
_MAX_STRIDE = 3  # Every NPU supports this stride.
_MAX_SIZE_RATIO = 0.8  # Rewrite a pair only if its rolling buffers shrink by 20%,
_MIN_RELATIVE_SIZE = 0.7  # and only if they are within this factor of the network's largest,
_MIN_INPUT_FRACTION = 0.15  # and at least this fraction of the inputs, which bound the arena from below.


def recompute_halos(network: Network) -> Network:
    uses = BufferUses(network)
    pairs = [
        (expand, reader)
        for expand in network.layers
        if isinstance(expand, Layer) and (reader := uses.find_sole_reader(expand)) and _can_recompute(expand, reader)
    ]
    min_bytes = max(
        _MIN_RELATIVE_SIZE * max((get_window_bytes(reader) for _, reader in pairs), default=0),
        _MIN_INPUT_FRACTION * sum(buffer.nbytes for buffer in network.arena_inputs),
    )
    changes: dict[Layer | CpuLayer, Sequence[Layer]] = {}
    for expand, reader in pairs:
        depth, window_bytes = expand.ofm.shape[2], get_window_bytes(reader)
        slice_depth = round_up(ceil_div(depth, _SLICE_COUNT), 8)
        extra_input_bytes = (
            (reader.window.size[0] - 1) * expand.window.stride[0] * expand.ifm[0].size * expand.ifm.itemsize
        )
        if (
            min_bytes <= window_bytes
            and window_bytes * slice_depth / depth + extra_input_bytes < _MAX_SIZE_RATIO * window_bytes
        ):
            slices = [(start, min(start + slice_depth, depth)) for start in range(0, depth, slice_depth)]
            layers = (_emit_slice(crop_layer(expand, 2, *ends), crop_layer(reader, 2, *ends)) for ends in slices)
            changes |= {expand: [], reader: [layer for slice_layers in layers for layer in slice_layers]}
    return replace_layers(network, changes)


def _can_recompute(expand: Layer, reader: Layer) -> bool:
    window = reader.window
    return (
        (expand.op, reader.op) == (Op.CONV, Op.DEPTHWISE)
        and not (expand.window.upscale or window.upscale or window.resampling)
        and window.dilation[0] == 1
        and window.stride[0] < window.size[0] <= _MAX_STRIDE < reader.ofm.shape[0]
        and window.pad_before[0] <= window.stride[0]
        and expand.window.stride[0] * window.stride[0] <= _MAX_STRIDE
    )


def _emit_slice(expand: Layer, reader: Layer) -> Iterator[Layer]:
    """Yield a convolution for each row of the window, and `reader` with a stride that makes its windows disjoint."""
    height, width, depth = expand.ofm.shape
    tap_count, stride, top = reader.window.size[0], reader.window.stride[0], reader.window.pad_before[0]
    # For each tap, the output rows at which it reads no padding.
    outputs = [
        [row for row in range(reader.ofm.shape[0]) if 0 <= row * stride + tap - top < height]
        for tap in range(tap_count)
    ]
    row_count = max(rows[-1] * tap_count + tap - top for tap, rows in enumerate(outputs)) + 1
    windows = Buffer(expand.source, (row_count, width, depth), expand.ofm.dtype, has_disjoint_windows=True).as_view()
    for tap, rows in enumerate(outputs):
        cropped = crop_layer(expand, 0, rows[0] * stride + tap - top, rows[-1] * stride + tap - top + 1)
        window = cropped.window._replace(stride=(expand.window.stride[0] * stride, expand.window.stride[1]))
        yield replace(cropped, window=window, ofm=windows[rows[0] * tap_count + tap - top :: tap_count][: len(rows)])
    yield replace(reader, ifm=windows, window=reader.window._replace(stride=(tap_count, reader.window.stride[1])))
