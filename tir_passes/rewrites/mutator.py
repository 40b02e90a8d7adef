"""Helpers shared by the rewrites: use-def information and layer replacement."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tir_passes.hardware.accelerator import Op
from tir_passes.ir.layers import CpuLayer, Layer, Network
from tir_passes.ir.views import Buffer, Role, View


class BufferUses:
    def __init__(self, network: Network) -> None:
        self.position = {layer: index for index, layer in enumerate(network.layers)}
        self.readers: dict[Buffer, list[Layer | CpuLayer]] = defaultdict(list)
        self.writers: dict[Buffer, list[Layer | CpuLayer]] = defaultdict(list)
        for layer in network.layers:
            for buffer in dict.fromkeys(view.buffer for view in layer.inputs):
                self.readers[buffer].append(layer)
            for view in layer.outputs:
                self.writers[view.buffer].append(layer)

    def find_sole_reader(self, layer: Layer | CpuLayer) -> Layer | None:
        """Return the NPU layer that alone reads the temporary that `layer` alone writes, via the same view."""
        if not isinstance(layer, Layer) or layer.ofm.buffer.role != Role.TEMPORARY:
            return None
        readers, writers = self.readers[layer.ofm.buffer], self.writers[layer.ofm.buffer]
        if len(readers) != 1 or len(writers) != 1 or not isinstance(readers[0], Layer):
            return None
        reads = [view for view in readers[0].inputs if view.buffer is layer.ofm.buffer]
        return readers[0] if can_defer(layer) and all(view == layer.ofm for view in reads) else None


def can_defer(layer: Layer) -> bool:
    """Return whether `layer` may run later, which requires that it reads no state."""
    return all(view.buffer.role != Role.STATE for view in layer.inputs)


def is_plain_max_pool(layer: Layer) -> bool:
    """Return whether `layer` is a maximum pool whose output stage at most clamps."""
    return (
        layer.op == Op.MAX_POOL
        and (layer.ifm.dtype, layer.ifm_zero_point) == (layer.ofm.dtype, layer.ofm_zero_point)
        and layer.lut is None
        and layer.builtin_activation is None
    )


def replace_layers(network: Network, changes: Mapping[Layer | CpuLayer, Sequence[Layer]]) -> Network:
    return replace(network, layers=tuple(new for layer in network.layers for new in changes.get(layer, [layer])))


def map_views(layer: Layer, transform: Callable[[View], View]) -> Layer:
    ifm, ofm = transform(layer.ifm), transform(layer.ofm)
    ifm2 = transform(layer.ifm2) if isinstance(layer.ifm2, View) else layer.ifm2
    return (
        layer if (ifm, ifm2, ofm) == (layer.ifm, layer.ifm2, layer.ofm) else replace(layer, ifm=ifm, ifm2=ifm2, ofm=ofm)
    )


def substitute_buffers(layer: Layer, substitutions: Mapping[Buffer, Buffer]) -> Layer:
    return map_views(
        layer, lambda view: replace(view, buffer=substitutions[view.buffer]) if view.buffer in substitutions else view
    )


def get_window_bytes(layer: Layer) -> int:
    """Return the bytes of the IFM rows that one OFM row reads."""
    return min(layer.window.extent[0], layer.ifm.shape[0]) * layer.ifm[0].size * layer.ifm.itemsize


def create_temporary(layer: Layer, shape: tuple[int, int, int], dtype: str) -> View:
    return Buffer(layer.source, shape, dtype).as_view()
