"""Lowers a plan's stripes and transfers to PrimFuncs of serial records, with a buffer per tensor and constant."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import tvm

from tir_passes.block_config import get_stride_x
from tir_passes.cascader.constants import find_constant_operand, serialize_operand
from tir_passes.cascader.dataflow import get_byte_range
from tir_passes.cascader.plan import Plan, Storage, Stripe, Transfer
from tir_passes.hardware.accelerator import BRICK_DEPTH, ELEMENTWISE, REDUCES_DEPTH, UNARY, Op, Region
from tir_passes.ir import records
from tir_passes.ir.layers import ChainedOp, CpuLayer, OperandScales
from tir_passes.ir.records import Address, AddressRange
from tir_passes.ir.views import Buffer, Role, View
from tir_passes.support.integer_math import ceil_div
from tir_passes.te.access import get_input_range
from tir_passes.transform.buffers import ADDRESSES, CONSTANTS, POOL_SIZES

_Box = tuple[range, range, range]


_FIRST_BUFFER_KEY = 256  # Keys of buffers are distinct from regions, so that a missed relocation fails.
_MAX_NAME_LENGTH = 32  # Of the part of a tensor's name that labels its buffer.


def emit_records(plan: Plan) -> tvm.IRModule:
    """Return a module with one PrimFunc for each command stream of `plan`."""
    emitter = _RecordEmitter(plan)
    streams = {
        step.name: [emitter.lower_step(command) for command in step.commands]
        for step in group_commands(plan)
        if isinstance(step, CommandGroup)
    }
    functions = {name: records.to_tir(name, operations, emitter.buffers) for name, operations in streams.items()}
    pool_sizes = {region.name: size for region, size in emitter.pool_sizes.items()}
    return tvm.IRModule(functions, {CONSTANTS: emitter.constants, ADDRESSES: emitter.addresses, POOL_SIZES: pool_sizes})


class CommandGroup(NamedTuple):
    """The consecutive stripes and transfers that form one command stream."""

    name: str
    commands: tuple[Stripe | Transfer, ...]


def group_commands(plan: Plan) -> Iterator[CommandGroup | CpuLayer]:
    """Yield the steps of `plan`, with each run of NPU commands as one group."""
    names = (f"npu_{index}" for index in itertools.count())
    for is_npu, steps in itertools.groupby(plan.steps, lambda step: isinstance(step, Stripe | Transfer)):
        if is_npu:
            yield CommandGroup(next(names), tuple(cast(Iterator[Stripe | Transfer], steps)))
        else:
            yield from cast(Iterator[CpuLayer], steps)


class _RecordEmitter:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.buffers: dict[int, Any] = {}
        self.constants: list[tuple[str, Any]] = []
        self.addresses: dict[str, tuple[str, int]] = {}
        self.pool_sizes = dict(plan.sizes)
        self._add_constant = functools.cache(self._declare_constant)
        self._add_allocation = functools.cache(self._declare_allocation)
        self._get_storage = functools.cache(self._declare_storage)

    def lower_step(self, step: Stripe | Transfer) -> records.Operation:
        if isinstance(step, Transfer):
            start = step.byte_range.start
            source = self._add_constant(step.data)
            target = self._add_allocation("staged", _advance_address(step.target, -start), len(step.data))
            return records.Copy(_advance_address(source, start), _advance_address(target, start), len(step.byte_range))
        layer, rows, channels = step.layer, step.rows, step.channels
        columns = range(layer.ofm.shape[1])
        row_range, column_range = (
            get_input_range(layer, 0, rows.start, rows.stop),
            get_input_range(layer, 1, 0, len(columns)),
        )
        depth = range(layer.ifm.shape[2]) if layer.op in REDUCES_DEPTH else channels
        low, high = layer.clamp or (None, None)
        box = rows, columns, channels
        chain = tuple(self._lower_chained_op(step, member, box) for member in layer.chain)
        lut_slot = None if any(member.applies_lut for member in layer.chain) else step.lut_slot
        common_fields = (
            layer.op,
            self._lower_feature_map(
                step,
                layer.ifm,
                (range(row_range.start, row_range.end), range(column_range.end), depth),
                layer.ifm_zero_point,
            ),
            self._lower_feature_map(step, layer.ofm, box, layer.ofm_zero_point),
            records.Activation(layer.rounding, low, high, lut_slot, layer.builtin_activation),
            records.BlockConfig(*step.block),
        )
        if isinstance(table := layer.ifm2, View) and layer.op == Op.GATHER:
            table_box = range(1), range(table.shape[1]), channels
            return records.Gather(self._lower_feature_map(step, table, table_box, 0), *common_fields[1:3])
        scale = layer.scale and records.Rescale(*layer.scale)
        if layer.op in ELEMENTWISE:
            assert scale
            quantization = records.Quantization(layer.ifm.dtype, layer.ifm2_zero_point)
            ifm2 = None if layer.op in UNARY else self._lower_operand(step, layer.ifm2, quantization, box)
            operands = _lower_operand_scales(layer.operand_scales)
            return records.Elementwise(*common_fields, ifm2, layer.reversed, scale, operands, chain)
        if isinstance(matrix := layer.ifm2, View) and layer.op == Op.MATMUL:
            assert scale
            operand = self._lower_feature_map(step, matrix, (range(1), channels, depth), layer.ifm2_zero_point)
            return records.MatrixProduct(*common_fields, operand, scale, step.mac_mode.has_wide_accumulator, chain)
        if resampling := layer.window.resampling:
            row_axis = records.Resampling(*resampling[0].crop_axis(rows.start, row_range.start))
            is_bilinear = layer.window.size != (1, 1)
            return records.Resize(*common_fields, is_bilinear, row_axis, records.Resampling(*resampling[1]))
        kernel = records.Kernel(*layer.window.size, *layer.window.stride, *layer.window.dilation, layer.window.upscale)
        padding = records.Padding(
            row_range.pad_before, column_range.pad_before, row_range.pad_after, column_range.pad_after
        )
        if not layer.weights:
            return records.Pooling(*common_fields, kernel, padding, None if layer.op == Op.MAX_POOL else scale, chain)
        assert step.constants
        base = self._get_staged_constants(step) or self._add_constant(step.constants.data)
        scales_address = step.constants.private_scales and self._add_constant(step.constants.private_scales)
        weights, scales = (
            tuple(AddressRange(_advance_address(address, offset), length) for offset, length in streams)
            for address, streams in ((base, step.constants.weights), (scales_address or base, step.constants.scales))
        )
        return records.Convolution(
            *common_fields,
            kernel,
            padding,
            step.mac_mode.is_part_kernel_first,
            weights,
            scales,
            step.mac_mode.has_wide_accumulator,
            layer.weight_format,
            chain,
        )

    def _lower_chained_op(self, step: Stripe, member: ChainedOp, box: _Box) -> records.ChainedOperation:
        operand = step.layer.ifm2 if member.reads_ifm2 else member.scalar
        low, high = member.clamp or (None, None)
        return records.ChainedOperation(
            member.op,
            records.Quantization(member.dtype, member.produced_zero_point),
            member.ifm_zero_point,
            self._lower_operand(step, operand, records.Quantization(member.dtype, member.ifm2_zero_point), box),
            member.reversed,
            records.Rescale(*member.scale),
            _lower_operand_scales(member.operand_scales),
            records.Activation(member.rounding, low, high, step.lut_slot if member.applies_lut else None),
        )

    def _declare_buffer(self, label: str, byte_count: int) -> tuple[str, Address]:
        index = len(self.buffers)
        name = f"b{index}_{re.sub(r'[^A-Za-z0-9]+', '_', label)[-_MAX_NAME_LENGTH:]}"
        self.buffers[_FIRST_BUFFER_KEY + index] = records.declare_buffer(name, byte_count)
        return name, Address(_FIRST_BUFFER_KEY + index, 0)

    def _declare_constant(self, data: bytes) -> Address:
        name, address = self._declare_buffer("constant", len(data))
        self.constants.append((name, tvm.runtime.tensor(np.frombuffer(data, np.uint8))))
        return address

    def _declare_allocation(self, label: str, planned: Address, byte_count: int) -> Address:
        name, address = self._declare_buffer(label, byte_count)
        region = Region(planned.region)
        self.addresses[name] = region.name, planned.offset
        if region not in self.plan.sizes:  # The plan does not size the NPU's internal memory.
            self.pool_sizes[region] = max(self.pool_sizes.get(region, 0), planned.offset + byte_count)
        return address

    def _declare_storage(self, buffer: Buffer) -> Storage:
        """Return the planned storage of `buffer`, with a TIR buffer for each segment."""
        storage = self.plan.storage[buffer]
        pitch = storage.row_layout.get_row_pitch(storage.is_nhcwb16)
        end_slots = [slot for slot, _ in storage.segments[1:]] + [storage.slot_count]
        segments = tuple(
            (slot, self._add_allocation(buffer.name, planned, (end_slot - slot) * pitch))
            for (slot, planned), end_slot in zip(storage.segments, end_slots, strict=True)
        )
        return storage._replace(segments=segments)

    def _get_staged_constants(self, step: Stripe) -> Address | None:
        """Return the SRAM copy of the constants of `step`, or None if it reads them in place."""
        if step.constants and step.constants_address:
            return self._add_allocation("staged", step.constants_address, len(step.constants.data))
        return None

    def _lower_operand(
        self, step: Stripe, operand: View | int | None, quantization: records.Quantization, box: _Box
    ) -> records.FeatureMap | records.Scalar | None:
        """Lower the second operand of an elementwise operation. A view keeps its own type."""
        if not isinstance(operand, View):
            return None if operand is None else records.Scalar(operand, quantization)
        rows, columns, channels = (
            part if size > 1 else range(1) for part, size in zip(box, operand.shape, strict=True)
        )
        return self._lower_feature_map(step, operand, (rows, columns, channels), quantization.zero_point)

    def _lower_feature_map(self, step: Stripe, view: View, box: _Box, zero_point: int) -> records.FeatureMap:
        rows, columns, channels = box
        element_bytes, shape = view.itemsize, (len(rows), len(columns), len(channels))
        quantization = records.Quantization(view.dtype, zero_point)
        channel_stride = view.strides[2] if view.shape[2] > 1 else 1
        offset = (view.offset + rows.start * view.strides[0] + channels.start * channel_stride) * element_bytes
        stride_y = (
            view.strides[0] * element_bytes if view.shape[0] > 1 else view.shape[1] * abs(get_stride_x(view, False))
        )
        dense_strides = (stride_y, get_stride_x(view, False), channel_stride * element_bytes)
        if view.buffer.role == Role.CONSTANT:
            start = self._get_staged_constants(step) if view is find_constant_operand(step.layer) else None
            start = start or self._add_constant(serialize_operand(view))
            return records.FeatureMap(
                *shape, False, *dense_strides, quantization, _advance_address(start, offset - get_byte_range(view)[0])
            )
        storage = self._get_storage(view.buffer)
        if storage.is_dense:
            return records.FeatureMap(
                *shape, False, *dense_strides, quantization, _advance_address(storage.address, offset)
            )

        row_layout, is_nhcwb16 = storage.row_layout, storage.is_nhcwb16
        row_stride = stride_y if view.shape[0] > 1 else row_layout.row_bytes
        brick_stride = (
            row_layout.row_bytes // row_layout.pixel_format[0] * BRICK_DEPTH if row_layout.pixel_format else 0
        )
        strides = (
            row_stride * row_layout.get_row_pitch(is_nhcwb16) // row_layout.row_bytes,
            *((BRICK_DEPTH * element_bytes, brick_stride) if is_nhcwb16 else dense_strides[1:]),
        )

        def locate_row(y: int) -> tuple[Address, int]:
            """Return the address of row `y` of `box`, and the number of its contiguous rows from there."""
            row, offset_in_row = divmod(offset + y * row_stride, row_layout.row_bytes)
            address, contiguous_rows = storage.locate_row(row)
            row_count = ceil_div(contiguous_rows * row_layout.row_bytes - offset_in_row, row_stride)
            if is_nhcwb16 and row_layout.pixel_format:
                x, c = divmod(offset_in_row // element_bytes, row_layout.pixel_format[0])
                offset_in_row = c // BRICK_DEPTH * brick_stride + x * BRICK_DEPTH * element_bytes
            return _advance_address(address, offset_in_row), row_count

        start, rows_before_wrap = locate_row(0)
        feature_map = records.FeatureMap(*shape, is_nhcwb16, *strides, quantization, start)
        return (
            feature_map
            if rows_before_wrap >= len(rows)
            else feature_map._replace(wrap_row=rows_before_wrap, wrap_address=locate_row(rows_before_wrap)[0])
        )


def _lower_operand_scales(scales: OperandScales) -> records.OperandRescale:
    return records.OperandRescale(records.Rescale(*scales.a), scales.b, scales.rescaled)


def _advance_address(address: Address, byte_offset: int) -> Address:
    return Address(address.region, address.offset + byte_offset)
