"""Encodes weights, scales and command streams for Ethos-U55 and U65."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from tir_passes.block_config import select_mac_mode
from tir_passes.hardware.accelerator import Op
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.u55.config import CONFIGS
from tir_passes.ir.layers import Layer, Weights
from tir_passes.ir.records import Operation
from tvm_npu.codegen.fields import pack_fields
from tvm_npu.codegen.u55 import translator, vela
from tvm_npu.codegen.u55.weight_order import reorder_weights
from tvm_npu.codegen.weight_stream import benefits_from_palette, compress_weight_stream

_MIN_SLICED_WEIGHT_COUNT = 4096  # Vela's encoder is quicker for fewer weights, and as good.


@dataclass(frozen=True)
class U55Encoder:
    """With two cores, each core takes every second channel and half of the block depth."""

    architecture: Architecture

    @property
    def _core_count(self) -> int:
        return CONFIGS[self.architecture.name].core_count

    def get_weight_order(self, layer: Layer, channels: range, block_depth: int) -> Hashable:
        mac_mode = select_mac_mode(self.architecture, layer)
        return layer.op, layer.ifm.itemsize, layer.window.dilation, mac_mode, min(block_depth, len(channels))

    def encode_weights(self, layer: Layer, channels: range, block_depth: int) -> list[bytes]:
        assert layer.weights
        is_part_kernel_first, streams = select_mac_mode(self.architecture, layer).is_part_kernel_first, []
        for core_channels in self._split_across_cores(channels):
            values = np.ascontiguousarray(layer.weights.values[core_channels], np.int16)
            assert values.min() >= -255 and values.max() <= 255, f"{layer.source}: weights exceed [-255, 255]"
            core_block_depth = block_depth // self._core_count
            if layer.op == Op.CONV and values.size >= _MIN_SLICED_WEIGHT_COUNT and not benefits_from_palette(values):
                config = CONFIGS[self.architecture.name]
                ordered = reorder_weights(config, layer, values, core_block_depth, is_part_kernel_first)
                streams.append(compress_weight_stream(ordered))
            else:
                options = 8 * layer.ifm.itemsize, core_block_depth, layer.op == Op.DEPTHWISE, is_part_kernel_first
                streams.append(vela.compress_weights(self.architecture, values, layer.window.dilation, *options))
        return streams

    def encode_scales(self, layer: Layer, channels: range, block_depth: int) -> list[bytes]:
        assert layer.weights
        return [_pack_scales(layer.weights, core_channels) for core_channels in self._split_across_cores(channels)]

    def encode_command_stream(self, function: tirx.PrimFunc) -> bytes:
        return translator.encode_command_stream(function, self.architecture)

    def encode_empty_stream(self) -> bytes:
        return vela.create_driver_payload(vela.generate_command_words([], self.architecture), self.architecture)

    def to_vela_objects(self, operations: Sequence[Operation]) -> list[Any]:
        return translator.to_vela_objects(operations)

    def _split_across_cores(self, channels: range) -> list[slice]:
        channel_ranges = (channels[core :: self._core_count] for core in range(self._core_count))
        return [
            slice(core_channels.start, core_channels.stop, core_channels.step)
            for core_channels in channel_ranges
            if core_channels
        ]


def _pack_scales(weights: Weights, channels: slice) -> bytes:
    """Pack 10 bytes per channel: a 40-bit bias, a 32-bit multiplier and a 6-bit shift."""
    bias, multiplier, shift = (
        np.asarray(array)[channels] for array in (weights.bias, weights.multiplier, weights.shift)
    )
    return pack_fields((bias, 40, True), (multiplier, 32, False), (shift, 6, False))
