"""Expands a cascade into kernels, each with a block configuration, encoded constants and a cost."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tir_passes.block_config import (
    BlockOptions,
    build_kernel_shape,
    find_block_options,
    relocate_constants,
    select_mac_mode,
)
from tir_passes.cascader.constants import ConstantCache, EncodedConstants
from tir_passes.cascader.input_bands import INVOCATION_CYCLES, build_band, merge_adjacent_bands
from tir_passes.cascader.plan import Cascade, Stripe
from tir_passes.cascader.stripe_configs import StripeConfig, WeightBuffering
from tir_passes.cascader.stripes import interleave_stripes
from tir_passes.cascader.tuning import KERNEL_COMMAND_BYTES, STREAM_OVERHEAD_CYCLES
from tir_passes.cascader.variants import Variant
from tir_passes.hardware.accelerator import REDUCES_DEPTH, Region
from tir_passes.hardware.kernel_shape import KernelShape
from tir_passes.hardware.overlap import Dependency, estimate_overlapping_jobs, estimate_pipeline_gap
from tir_passes.hardware.system import System
from tir_passes.hardware.timing import KERNEL_OVERHEAD
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import CpuLayer, Layer
from tir_passes.ir.views import View
from tir_passes.te.access import get_input_range


class ScheduledOp(NamedTuple):
    """One step of a schedule: a kernel or a CPU layer."""

    position: int  # The index of the layer in the network.
    rows: range
    step: Stripe | CpuLayer
    kernel_shape: KernelShape | None = None
    buffering: WeightBuffering = WeightBuffering.FLASH
    block_options: BlockOptions | None = None  # Of the layer. The first is the best in isolation.


class OpTiming(NamedTuple):
    cycles: float
    idle_port_cycles: float  # On the port of the constants' memory.
    is_port_contended: bool  # A concurrent transfer would compete with the kernel for that port.
    transfer_slowdown: float = 0.0  # Cycles lost per cycle of a concurrent transfer, which also uses the SRAM's port.


def schedule_cascade(
    constants: ConstantCache, variant: Variant, cascade: Cascade, is_bottom_up: bool
) -> list[ScheduledOp]:
    order = merge_adjacent_bands(variant.dataflow, interleave_stripes(variant.dataflow, cascade, is_bottom_up))
    stripes: dict[int, list[range]] = defaultdict(list)
    for position, rows in order:
        stripes[position].append(rows)
    builders = {
        # The first stripe is padded and may be short, so it is representative only if it is the tallest.
        index: _StripeBuilder(
            constants, variant, cascade, index, config, max([*stripes[index][1:], stripes[index][0]], key=len)
        )
        for index, config in enumerate(cascade.configs, cascade.start)
        if config and isinstance(config.layer, Layer)
    }
    ops: list[ScheduledOp] = []
    for position, rows in order:
        config = cascade.configs[position - cascade.start]
        layer = variant.dataflow.nodes[position].layer
        if config and isinstance(config.layer, InputLayer):
            layer = build_band(config.layer, rows)
        ops += (
            [ScheduledOp(position, rows, layer)]
            if isinstance(layer, CpuLayer)
            else builders[position].build_kernels(rows)
        )
    return ops


class _StripeBuilder:
    """Builds the kernels of one layer. They share one block, since the weight encoding depends on it."""

    def __init__(
        self,
        constants: ConstantCache,
        variant: Variant,
        cascade: Cascade,
        position: int,
        config: StripeConfig,
        representative_rows: range,
    ) -> None:
        assert isinstance(config.layer, Layer)
        self.position, self.config, self.layer, layer = position, config, config.layer, config.layer
        self.is_reoriented = layer is not variant.dataflow.nodes[position].layer
        self.region = Region.CONSTANTS if config.buffering == WeightBuffering.FLASH else variant.system.sram_region
        self.placements = relocate_constants(variant.get_placements(layer, cascade.is_internal), self.region)
        self.architecture = variant.system.architecture
        self.mac_mode = select_mac_mode(self.architecture, layer)
        depth = layer.ofm.shape[2]
        constant_sizes = (
            ((self.region, constants.estimate_bytes(layer) * config.depth // depth),) if layer.weights else ()
        )
        self.block_options = find_block_options(
            variant.system,
            build_kernel_shape(
                self.architecture,
                layer,
                self.placements,
                self._get_ofm_rows(representative_rows),
                config.depth,
                constant_sizes,
            ),
        )
        self.block = self.block_options.kernels[0].block
        slices = (range(start, min(start + config.depth, depth)) for start in range(0, depth, config.depth))
        self.slices = [(channels, constants.encode_layer(layer, channels, self.block.c)) for channels in slices]
        self._get_kernel_shape = functools.cache(self._build_kernel_shape)

    def build_kernels(self, rows: range) -> Iterator[ScheduledOp]:
        for channels, encoded in self.slices:
            stripe = Stripe(self.layer, self._get_ofm_rows(rows), channels, self.block, self.mac_mode, encoded)
            kernel = self._get_kernel_shape(self._canonicalize_rows(stripe.rows), len(channels), encoded)
            yield ScheduledOp(self.position, rows, stripe, kernel, self.config.buffering, self.block_options)

    def _get_ofm_rows(self, rows: range) -> range:
        return range(self.layer.ofm.shape[0]) if self.is_reoriented else rows

    def _canonicalize_rows(self, rows: range) -> range:
        """Map unpadded stripes of equal height to one row range, since their costs are equal."""
        margin, height = self.layer.window.extent[0] - 1, self.layer.ofm.shape[0]
        start = margin + (rows.start - margin) % 2
        return range(start, start + len(rows)) if rows.start >= margin and rows.stop <= height - margin else rows

    def _build_kernel_shape(self, rows: range, depth: int, encoded: EncodedConstants | None) -> KernelShape:
        streams = []
        if encoded:
            streams += [(self.region, size) for _, size in encoded.weights]
            streams += [
                (Region.CONSTANTS if encoded.private_scales else self.region, size) for _, size in encoded.scales
            ]
        return build_kernel_shape(self.architecture, self.layer, self.placements, rows, depth, tuple(streams))._replace(
            block=self.block
        )


def estimate_op_timing(system: System, previous: ScheduledOp | None, op: ScheduledOp) -> OpTiming:
    """Return the cycles from the end of `previous` to the end of `op`, excluding DMA waits."""
    if op.kernel_shape is None:
        splits_stream = isinstance(op.step, InputLayer) and previous is not None and previous.kernel_shape is not None
        return OpTiming(INVOCATION_CYCLES * splits_stream, 0, True)
    if previous is None or previous.kernel_shape is None:
        return _estimate_kernel_timing(system, None, op.kernel_shape, None)
    return _estimate_kernel_timing(system, previous.kernel_shape, op.kernel_shape, find_dependency(previous, op))


def find_dependency(previous: ScheduledOp, op: ScheduledOp) -> Dependency | None:
    """Return the part of the input of kernel `op` that kernel `previous` writes, if any."""
    if previous.position == op.position:
        return None
    writer, reader = previous.step, op.step
    assert isinstance(writer, Stripe) and isinstance(reader, Stripe)
    layer, written = reader.layer, writer.layer.ofm
    view = layer.ifm if layer.ifm.buffer is written.buffer else layer.ifm2
    if not isinstance(view, View) or view.buffer is not written.buffer:
        return None
    if view.shape[:2] != written.shape[:2] or view.strides != written.strides:
        return Dependency(None, 0)
    first_row = get_input_range(layer, 0, reader.rows.start, reader.rows.stop).start
    first_channel = view.offset - written.offset + (0 if layer.op in REDUCES_DEPTH else reader.channels.start)
    return Dependency(writer.rows.stop - first_row, writer.channels.stop - first_channel)


@functools.lru_cache(maxsize=8192)
def _estimate_kernel_timing(
    system: System, previous: KernelShape | None, kernel: KernelShape, dependency: Dependency | None
) -> OpTiming:
    architecture = system.architecture
    cost = architecture.estimate_kernel_cost(system, kernel)
    command_cycles = KERNEL_COMMAND_BYTES / system.constants.bytes_per_cycle
    gap = cost.fill_cycles + STREAM_OVERHEAD_CYCLES
    if previous:
        overlapping_jobs = estimate_overlapping_jobs(architecture, previous, kernel, dependency)
        gap = estimate_pipeline_gap(architecture.estimate_kernel_cost(system, previous), cost, overlapping_jobs)
    busy_port_cycles = cost.port_cycles.get(system.constants.name, 0.0) + command_cycles
    cycles = max(cost.cycles + KERNEL_OVERHEAD + gap, busy_port_cycles)
    sram = system.get_memory(system.sram_region)
    transfer_load = system.constants.bytes_per_cycle / sram.bytes_per_cycle
    kernel_load = cost.port_cycles.get(sram.name, 0.0) / cost.cycles
    return OpTiming(
        cycles,
        cycles - busy_port_cycles,
        busy_port_cycles - command_cycles > cost.cycles / 2,
        max(0.0, kernel_load + transfer_load - 1) * cost.cycles / cycles,
    )
