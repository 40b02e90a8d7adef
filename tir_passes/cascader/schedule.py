"""Concatenates cascades, and assigns a live range and an address to every tensor and weight buffer."""

import functools
import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tir_passes.cascader.block_sequence import select_blocks_jointly
from tir_passes.cascader.constants import ConstantCache, EncodedConstants
from tir_passes.cascader.input_bands import CACHE_LINE_MARGIN, reserve_concurrent_bands
from tir_passes.cascader.kernels import OpTiming, ScheduledOp, estimate_op_timing, schedule_cascade
from tir_passes.cascader.liveness import analyze_row_liveness, choose_row_directions
from tir_passes.cascader.plan import Allocation, Cascade, Storage
from tir_passes.cascader.stripe_configs import WeightBuffering
from tir_passes.cascader.tuning import MIN_BURST_ALIGNED_BYTES, MIN_MEMORY_EFFORT_FACTOR
from tir_passes.cascader.variants import Variant
from tir_passes.hardware.accelerator import ALIGNMENT, Region
from tir_passes.hardware.system import System
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import CpuLayer
from tir_passes.ir.records import Address
from tir_passes.ir.views import Array, Buffer, Role
from tir_passes.memory.allocator import AllocationRequest, allocate_buffers
from tir_passes.memory.live_range import LiveRange, sum_live_bytes, to_rectangles


@dataclass
class WeightBuffer:
    """Constants in SRAM, reserved from `reserved_step` on. The prefetcher may allocate them earlier."""

    name: str
    constants: EncodedConstants
    reserved_step: int
    first_use: int
    last_use: int
    offset: int = 0

    @property
    def live_range(self) -> LiveRange:
        return LiveRange.from_interval(self.reserved_step, self.last_use + 1, len(self.constants.data))


@dataclass(frozen=True)
class Schedule:
    variant: Variant
    cascades: tuple[Cascade, ...]
    ops: Sequence[ScheduledOp]  # Steps are numbered from 1.
    timings: Sequence[OpTiming]
    weight_buffers: Sequence[WeightBuffer]  # Ordered by first use.
    weight_buffer_indices: Mapping[int, int]  # The weight buffer that each step reads.
    storage: dict[Buffer, Storage]
    allocations: Sequence[Allocation]  # Excludes the weight buffers.
    sizes: dict[Region, int]

    @functools.cached_property
    def sram_rectangles(self) -> Array:
        """Columns of (first step, last step, low address, high address, weight buffer index or -1), by first step."""
        weights = [
            (buffer.reserved_step, buffer.last_use, buffer.offset, buffer.offset + len(buffer.constants.data), index)
            for index, buffer in enumerate(self.weight_buffers)
        ]
        rectangles = np.array(weights, np.int64).reshape(-1, 5).T
        tensors = [a for a in self.allocations if a.address.region == self.variant.system.sram_region]
        if weights and tensors:
            occupied = to_rectangles([a.live_range for a in tensors], [a.address.offset for a in tensors])
            rectangles = np.hstack([rectangles, np.vstack([occupied, np.full(occupied.shape[1], -1)])])
        return rectangles[:, rectangles[0].argsort()]


class Scheduler:
    """Schedules one variant. Kernels are cached per cascade, since nearby proposals share most cascades."""

    def __init__(self, variant: Variant, constants: ConstantCache) -> None:
        self.variant = variant
        self._schedule_cascade = functools.cache(functools.partial(schedule_cascade, constants, variant))
        self.get_ops = functools.cache(self._build_ops)
        self._get_requests = functools.lru_cache(maxsize=2)(
            lambda cascades, paged: _build_requests(variant, cascades, self.get_ops(cascades)[0], paged)
        )
        self.compute_peaks = functools.cache(self._compute_peaks)
        self.get_schedule = functools.cache(self._build_schedule)

    def _build_ops(self, cascades: tuple[Cascade, ...]) -> tuple[list[ScheduledOp], list[OpTiming]]:
        bottom_up_flags, _ = choose_row_directions(self.variant, cascades)
        ops = [
            op
            for cascade_ops in map(self._schedule_cascade, cascades, bottom_up_flags, strict=False)
            for op in cascade_ops
        ]
        ops = select_blocks_jointly(self.variant.system.architecture, ops)
        return ops, [estimate_op_timing(self.variant.system, *pair) for pair in zip([None, *ops], ops, strict=False)]

    def _compute_peaks(
        self, cascades: tuple[Cascade, ...], paged: frozenset[Cascade] = frozenset()
    ) -> dict[Cascade, int]:
        """Return the peak live bytes of the SRAM region in each cascade, a lower bound on any allocation."""
        ops, _ = self.get_ops(cascades)
        requests_by_region = self._get_requests(cascades, paged)[self.variant.system.sram_region]
        live_ranges = [request.live_range for _, request in requests_by_region] + [
            weight_buffer.live_range for weight_buffer in _collect_weight_buffers(ops)[0]
        ]
        bytes_by_step = np.zeros(len(ops) + 1, int)
        totals = sum_live_bytes(live_ranges)[: len(bytes_by_step)]
        bytes_by_step[: len(totals)] = totals
        positions = np.array([-1, *(op.position for op in ops)])
        by_layer = np.zeros(len(self.variant.dataflow.nodes) + 1, int)
        np.maximum.at(by_layer, positions, bytes_by_step)
        return {cascade: int(by_layer[cascade.start : cascade.end].max()) for cascade in cascades}

    def _build_schedule(
        self, cascades: tuple[Cascade, ...], target_bytes: int, paged: frozenset[Cascade] = frozenset()
    ) -> Schedule:
        """Schedule and allocate `cascades`. The allocator stops once SRAM is at most `target_bytes`.

        The cascades in `paged` have pages in place of rolling buffers: see `RowLiveness.split_into_pages`.
        """
        ops, timings = self.get_ops(cascades)
        weight_buffers, buffer_indices = _collect_weight_buffers(ops)
        requests_by_region = self._get_requests(cascades, paged)
        storage, allocations, sizes = _allocate_regions(
            self.variant.system, requests_by_region, weight_buffers, target_bytes
        )
        storage |= {output: storage[input_buffer] for output, input_buffer in self.variant.dataflow.network.aliases}
        return Schedule(
            self.variant, cascades, ops, timings, weight_buffers, buffer_indices, storage, allocations, sizes
        )


def _collect_weight_buffers(ops: Sequence[ScheduledOp]) -> tuple[list[WeightBuffer], dict[int, int]]:
    weight_buffers: list[WeightBuffer] = []
    buffer_indices: dict[int, int] = {}
    resident: dict[object, int] = {}
    for step_index, (position, _, step, _, buffering, _) in enumerate(ops, 1):
        if isinstance(step, CpuLayer):
            if not isinstance(step, InputLayer):  # A cascade continues after a band, with its weights.
                resident.clear()
        elif step.constants and buffering not in (WeightBuffering.FLASH, WeightBuffering.PERSISTENT):
            layer_key = position if buffering == WeightBuffering.RESIDENT else step.constants.data
            key = (position, step_index) if buffering.is_sliced else layer_key
            if resident.setdefault(key, len(weight_buffers)) == len(weight_buffers):
                # A slice is loaded while the previous slice is in use, so their live ranges overlap.
                weight_buffers.append(
                    WeightBuffer(
                        step.layer.source,
                        step.constants,
                        step_index - (step.channels.start > 0 and buffering != WeightBuffering.SERIAL),
                        step_index,
                        step_index,
                    )
                )
            buffer_indices[step_index] = resident[key]
            weight_buffers[buffer_indices[step_index]].last_use = step_index
    return weight_buffers, buffer_indices


def _allocate_regions(
    system: System,
    requests_by_region: Mapping[Region, Sequence[tuple[Storage, AllocationRequest]]],
    all_weight_buffers: Sequence[WeightBuffer],
    target_bytes: int,
) -> tuple[dict[Buffer, Storage], list[Allocation], dict[Region, int]]:
    storage: dict[Buffer, Storage] = {}
    allocations, sizes = [], {}
    for region in sorted({Region.ARENA, Region.CACHE, Region.STATE, *requests_by_region}):
        region_requests, is_sram = requests_by_region[region], region == system.sram_region
        weight_buffers = all_weight_buffers if is_sram else []
        requests = [request for _, request in region_requests]
        if target_bytes:
            burst_bytes = system.get_memory(region).burst_bytes
            requests = [
                request._replace(alignment=math.lcm(request.alignment, burst_bytes))
                if request.live_range.size >= MIN_BURST_ALIGNED_BYTES and not request.live_range.size % burst_bytes
                else request
                for request in requests
            ]
        requests += [
            AllocationRequest(weight_buffer.live_range, is_movable=bool(target_bytes))
            for weight_buffer in weight_buffers
        ]
        allocated = allocate_buffers(
            requests, target_bytes * is_sram, MIN_MEMORY_EFFORT_FACTOR if is_sram and not target_bytes else 1
        )
        sizes[region] = max(
            (segment.offset + segment.live_range.size for segments in allocated for segment in segments), default=0
        )
        for weight_buffer, [segment] in zip(weight_buffers, allocated[len(region_requests) :], strict=True):
            weight_buffer.offset = segment.offset
        for (unallocated, _), segments in zip(region_requests, allocated, strict=False):
            buffer, pitch = unallocated.row_layout.buffer, unallocated.row_layout.get_row_pitch(unallocated.is_nhcwb16)
            first_slot = unallocated.segments[0][0] if unallocated.segments else 0  # Only a page has a segment yet.
            starts = tuple(
                (first_slot + segment.start // pitch, Address(region, segment.offset + unallocated.margin))
                for segment in segments
            )
            storage[buffer] = unallocated._replace(segments=storage[buffer].segments + starts if first_slot else starts)
            kind = (
                "rolling"
                if unallocated.segments or unallocated.slot_count < unallocated.row_layout.row_count
                else "tensor"
            )
            kind = kind if buffer.role == Role.TEMPORARY else buffer.role.value
            allocations += [
                Allocation(buffer.name, kind, Address(region, part.offset), part.live_range, buffer)
                for part in segments
            ]
    return storage, allocations, sizes


def _build_requests(
    variant: Variant, cascades: Sequence[Cascade], ops: Sequence[ScheduledOp], paged: Container[Cascade]
) -> dict[Region, list[tuple[Storage, AllocationRequest]]]:
    nodes, (_, high_buffers) = variant.dataflow.nodes, choose_row_directions(variant, cascades)
    cascade_by_layer = [cascade for cascade in cascades for _ in cascade.configs]
    configs = [config for cascade in cascades for config in cascade.configs]
    reoriented = {
        position for position, config in enumerate(configs) if config and config.layer is not nodes[position].layer
    }
    requests: dict[Region, list[tuple[Storage, AllocationRequest]]] = defaultdict(list)
    liveness_by_layout = analyze_row_liveness(variant.dataflow, [(op.position, op.rows) for op in ops])
    concurrent = reserve_concurrent_bands(variant.dataflow, [(op.position, op.step) for op in ops], liveness_by_layout)
    for row_layout, liveness in liveness_by_layout.items():
        is_internal = row_layout.first_use >= 0 and cascade_by_layer[row_layout.first_use].is_internal(row_layout)
        slot_count, shift, row_range = (
            liveness.compute_rolling_buffer()
            if row_layout.can_roll and is_internal
            else (row_layout.row_count, 0, liveness.to_live_range())
        )
        is_nhcwb16, is_rolling = row_layout in variant.nhcwb16_buffers, slot_count < row_layout.row_count
        pitch = row_layout.get_row_pitch(is_nhcwb16)
        may_page = is_rolling and not row_layout.is_external and cascade_by_layer[row_layout.first_use] in paged
        if may_page and (pages := liveness.split_into_pages()):
            region = variant.get_region(row_layout, is_internal)
            for row, rows in pages:
                page = Storage(row_layout, is_nhcwb16, row_layout.row_count, 0, ((row, Address(region, 0)),))
                requests[region].append(
                    (page, AllocationRequest(LiveRange(rows.start, rows.low * pitch, rows.high * pitch)))
                )
            continue
        is_splittable = (
            row_layout.can_roll and not is_rolling and reoriented.isdisjoint(row_layout.readers + row_layout.writers)
        )
        margin = CACHE_LINE_MARGIN * (row_layout in concurrent)
        margins = 2 * margin * (row_range.low < row_range.high)
        byte_live_range = LiveRange(row_range.start, row_range.low * pitch, row_range.high * pitch + margins)
        request = AllocationRequest(
            byte_live_range,
            0 if is_rolling else 2 if row_layout in high_buffers else 1,
            pitch * is_splittable,
            max(ALIGNMENT, variant.system.tensor_alignment * row_layout.is_external),
        )
        requests[variant.get_region(row_layout, is_internal)].append(
            (Storage(row_layout, is_nhcwb16, slot_count, shift, margin=margin), request)
        )
    return requests
