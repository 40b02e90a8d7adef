"""Splits layers that write backwards, for an NPU that reverses one axis of an OFM in place of negative strides."""

from collections.abc import Iterator
from dataclasses import replace

from tir_passes.hardware.accelerator import ELEMENTWISE, Op
from tir_passes.ir.layers import Layer
from tir_passes.ir.views import Buffer, View


def split_reversals(layer: Layer) -> Iterator[Layer]:
    """Yield `layer`, followed by a copy for each reversed axis that it cannot write itself."""
    ofm = layer.ofm
    axes = [axis for axis in (0, 1) if ofm.strides[axis] < 0 and ofm.shape[axis] > 1]
    if len(axes) <= (layer.op not in ELEMENTWISE):
        yield layer
        return
    temporary = Buffer(layer.source, ofm.shape, ofm.dtype).as_view()
    # The copy reverses the last of the axes. The temporary already has any other axis in the OFM's order.
    flips = tuple(slice(None, None, -1 if axis in axes[:-1] else 1) for axis in (0, 1))
    yield from split_reversals(replace(layer, ofm=temporary[flips]))
    yield Layer(layer.source, Op.MAX_POOL, _to_copyable_view(temporary), _to_copyable_view(ofm[flips]))


def _to_copyable_view(view: View) -> View:
    return replace(view, strides=(*view.strides[:2], 1)).reinterpret("int16") if view.itemsize > 2 else view
