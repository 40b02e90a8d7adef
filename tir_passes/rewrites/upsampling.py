"""Eliminates 2x nearest-neighbour upsampling layers: the consumer reads their input directly."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tir_passes.hardware.accelerator import ELEMENTWISE, SUB_KERNEL_SIZE, WEIGHTED, Upscale
from tir_passes.hardware.system import System
from tir_passes.ir.layers import CpuLayer, Layer, Network, Window
from tir_passes.ir.views import View
from tir_passes.rewrites.costs import RewriteCosts
from tir_passes.rewrites.mutator import BufferUses, create_temporary, is_plain_max_pool, map_views, replace_layers
from tir_passes.te.access import has_padding


def eliminate_upsampling(network: Network, system: System) -> Network:
    uses, costs = BufferUses(network), RewriteCosts(network, system)
    changes: dict[Layer | CpuLayer, Sequence[Layer]] = {}
    for layer in network.layers:
        reader = uses.find_sole_reader(layer)
        if reader and isinstance(layer, Layer) and _is_pure_upsampling(layer) and not {layer, reader} & changes.keys():
            best = costs.select_fastest([layer, reader], _generate_equivalents(system, layer, reader))
            changes |= {layer: [], reader: best} if best[0] is not layer else {}
    return replace_layers(network, changes)


def _is_pure_upsampling(layer: Layer) -> bool:
    h, w, c = layer.ifm.shape
    return (
        is_plain_max_pool(layer)
        and layer.window == Window(upscale=Upscale.NEAREST)
        and layer.ofm.shape == (2 * h, 2 * w, c)
        and layer.clamp is None
    )


def _generate_equivalents(system: System, upsample: Layer, reader: Layer) -> Iterator[list[Layer]]:
    window = reader.window
    if reader.op in WEIGHTED and not window.upscale and window.stride == window.dilation == (1, 1):
        if (
            system.architecture.limits.can_upscale_windows
            and max(window.size) <= SUB_KERNEL_SIZE
            and not has_padding(reader)
        ):  # Vela upscales with padding only in pools.
            yield [replace(reader, ifm=upsample.ifm, window=window._replace(upscale=Upscale.NEAREST))]
        if window == Window() and reader.ofm.itemsize < 4 and reader.ofm.shape[:2] == upsample.ofm.shape[:2]:
            low_resolution = create_temporary(reader, (*upsample.ifm.shape[:2], reader.ofm.shape[2]), reader.ofm.dtype)  # type: ignore[arg-type]
            yield [
                replace(reader, ifm=upsample.ifm, ofm=low_resolution),
                replace(upsample, ifm=low_resolution, ofm=reader.ofm),
            ]
    # A column stride of 2 rules out NHCWB16, and NHWC is slow in DRAM.
    if (
        reader.op in ELEMENTWISE
        and not system.has_cache
        and all(view.shape == reader.ofm.shape for view in reader.inputs)
    ):
        yield [_extract_phase(upsample, reader, y, x) for y, x in itertools.product((0, 1), repeat=2)]


def _extract_phase(upsample: Layer, reader: Layer, y: int, x: int) -> Layer:
    def slice_view(view: View) -> View:
        return upsample.ifm if view == upsample.ofm else view[y::2, x::2]

    return map_views(reader, slice_view)
