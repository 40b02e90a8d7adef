"""Encodes weights, scales and command streams for Ethos-U85."""

from collections.abc import Sequence

from tvm import tirx

from tir_passes.block_config import select_mac_mode
from tir_passes.hardware.accelerator import BRICK_DEPTH, Op, Region
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.u85.blocks import get_weight_group_depth
from tir_passes.hardware.u85.config import CONFIGS
from tir_passes.ir import records
from tir_passes.ir.layers import Layer
from tvm_npu.codegen.u85 import weights
from tvm_npu.codegen.u85.commands import CommandWriter, Operation
from tvm_npu.codegen.u85.kernels import KernelWriter
from tvm_npu.codegen.u85.synchronization import Synchronizer

_LUT_MEMORY_REGION = 0x103  # As a DMA destination.
_TWO_DIMENSIONAL, _INDEXED = 1 << 9, 1 << 11  # Flags of DMA0_SRC_REGION.


class U85Encoder:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.config = CONFIGS[architecture.name]

    def get_weight_order(self, layer: Layer, channels: range, block_depth: int) -> weights.WeightOrder:
        return weights.WeightOrder(
            layer.op == Op.DEPTHWISE,
            select_mac_mode(self.architecture, layer).is_part_kernel_first,
            layer.ifm.itemsize == 2,
            layer.window.stride,
            layer.window.dilation,
            block_depth,
            int(get_weight_group_depth(self.config, layer.op, layer.ifm.itemsize, block_depth)),
            layer.weight_format,
        )

    def encode_weights(self, layer: Layer, channels: range, block_depth: int) -> list[bytes]:
        assert layer.weights
        order = self.get_weight_order(layer, channels, block_depth)
        return weights.encode_weights(self.config, order, layer.weights.values[channels])

    def encode_scales(self, layer: Layer, channels: range, block_depth: int) -> list[bytes]:
        assert layer.weights
        channel_multiple = max(BRICK_DEPTH, self.get_weight_order(layer, channels, block_depth).micro_block_depth)
        is_wide = select_mac_mode(self.architecture, layer).has_wide_accumulator
        return [weights.pack_scales(layer.weights, channels, is_wide, channel_multiple)]

    def encode_command_stream(self, function: tirx.PrimFunc) -> bytes:
        writer = CommandWriter()
        synchronizer, kernel_writer = Synchronizer(self.architecture.limits), KernelWriter(self.config, writer)
        for record in records.from_tir(function):
            if isinstance(record, records.Copy):
                _write_transfer(writer, record, synchronizer.add_transfer(record))
            elif isinstance(record, records.Gather):
                _write_gather(writer, record, synchronizer.add_transfer(record))
            else:
                kernel_writer.write_kernel(record, *synchronizer.add_kernel(record))
        return writer.create_payload(self.config)

    def encode_empty_stream(self) -> bytes:
        return CommandWriter().create_payload(self.config)

    def to_vela_objects(self, operations: Sequence[records.Operation]) -> None:
        return None


def _write_transfer(writer: CommandWriter, record: records.Copy, waits: dict[Operation, int]) -> None:
    source, target = record.source, record.target
    writer.write_registers(
        "DMA0_",
        SRC_REGION=source.region,
        SRC=source.offset,
        DST_REGION=_LUT_MEMORY_REGION if target.region == Region.SHRAM else target.region,
        DST=target.offset,
        LEN=record.length,
        SIZE0=1,
    )
    writer.start_operation(Operation.DMA_START, 0, waits)


def _write_gather(writer: CommandWriter, record: records.Gather, waits: dict[Operation, int]) -> None:
    table, indices, ofm = record
    assert indices.stride_x == indices.quantization.element_bytes, "the indices of a transfer must be contiguous"
    writer.write_registers(
        "DMA0_",
        SRC_REGION=table.start.region | _INDEXED | (_TWO_DIMENSIONAL if ofm.width > 1 else 0),
        SRC=table.start.offset,
        SRC_STRIDE0=table.stride_x,
        DST_REGION=ofm.start.region,
        DST=ofm.start.offset,
        LEN=ofm.depth * ofm.quantization.element_bytes,
        SIZE0=ofm.width,
        IDX_REGION=indices.start.region,
        IDX=indices.start.offset,
        IDX_MAX=table.width - 1,
    )
    if ofm.width > 1:
        writer.write_registers(DMA0_DST_STRIDE0=ofm.stride_x)
    writer.start_operation(Operation.DMA_START, 0, waits)
