"""Detects data races between concurrently executing commands, on exact addresses."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence

from tir_passes.hardware.architecture import Architecture
from tvm_npu.simulator.commands import Command, Dma, Kernel, StreamError, Wait, add_error_context
from tvm_npu.simulator.jobs import iterate_blocks
from tvm_npu.simulator.memory import Box, FeatureMap, StridedRange, find_overlap


def check_hazards(architecture: Architecture, commands: Sequence[Command]) -> None:
    """Check for races. A command waits for a queue slot, so only the last few of each kind are pending."""
    kernels: deque[tuple[int, Kernel]] = deque(maxlen=architecture.limits.kernel_queue_depth)
    transfers: deque[tuple[int, Dma]] = deque(maxlen=architecture.limits.dma_queue_depth)
    for index, (action, _, _) in enumerate(commands):
        with add_error_context(index, action.name):
            if isinstance(action, Wait):
                for member in action.open_chain:
                    _check_disjoint(member, transfers, "DMA_WAIT")
                queue = transfers if action.is_dma else kernels
                while len(queue) > action.outstanding:
                    queue.popleft()
            elif isinstance(action, Dma):
                if shared := find_overlap(action.reads, action.writes):
                    raise StreamError(f"overwrites its own source, within {shared}")
                transfers.append((index, action))
                _check_disjoint(action, kernels, "KERNEL_WAIT")
                _check_disjoint(action, list(transfers)[:-1], "DMA_WAIT")
            else:
                _check_in_place(action)
                _check_disjoint(action, transfers, "DMA_WAIT")
                if kernels:
                    _check_consecutive_kernels(kernels[-1][1], action)
                kernels.append((index, action))


def _check_disjoint(action: Kernel | Dma, running: Iterable[tuple[int, Kernel | Dma]], wait_name: str) -> None:
    for index, other in running:
        current_writes, other_writes = _get_clobbered_ranges(action), _get_clobbered_ranges(other)
        shared = find_overlap(action.reads + current_writes, other_writes) or find_overlap(current_writes, other.reads)
        if shared:
            raise StreamError(f"races with command {index} ({other.name}) within {shared}: a {wait_name} is missing")


def _get_clobbered_ranges(action: Kernel | Dma) -> tuple[StridedRange, ...]:
    return action.writes + action.working_buffers if isinstance(action, Kernel) else action.writes


def _check_in_place(kernel: Kernel) -> None:
    for member in kernel.members:
        for feature_map in member.inputs:
            in_place = member.is_pointwise and not kernel.is_reordered and feature_map.tiles == kernel.ofm.tiles
            if not in_place and (shared := find_overlap(feature_map.ranges, kernel.writes)):
                raise StreamError(f"overwrites its own input, other than element for element, within {shared}")
        if shared := find_overlap(member.constants, kernel.writes):
            raise StreamError(f"overwrites its own weights or scales, within {shared}")


def _check_consecutive_kernels(previous: Kernel, kernel: Kernel) -> None:
    if shared := find_overlap(kernel.constants, previous.writes):
        raise StreamError(
            f"reads weights or scales from the previous kernel, within {shared}: a KERNEL_WAIT is missing"
        )
    if kernel.block_dependency and kernel.block_dependency > (safe := _compute_safe_blockdep(previous, kernel)):
        raise StreamError(
            f"has BLOCKDEP {kernel.block_dependency}, so it may run ahead of the previous kernel; {safe} is safe"
        )


def _compute_safe_blockdep(previous: Kernel, kernel: Kernel) -> int:
    """Return the largest safe BLOCKDEP, up to that of `kernel`.

    With BLOCKDEP n, job j of `kernel` may start while the last n - j blocks of `previous` are unwritten.
    """
    if previous.output.lut and find_overlap([previous.output.lut], kernel.working_buffers):
        return 0
    safe = kernel.block_dependency
    for member, (input_index, feature_map) in ((x, y) for x in kernel.members for y in enumerate(x.inputs)):
        if not _may_overlap(feature_map.ranges, previous.ofm.ranges):
            continue
        if previous.is_reordered:  # Vela's streams do not show the order in which such blocks are stored.
            safe = 0 if find_overlap(feature_map.ranges, previous.ofm.ranges) else safe
            continue
        last_blocks = itertools.islice(iterate_blocks(previous.ofm.shape, previous.shape.block, reverse=True), safe)
        written = [_get_box_ranges(previous.ofm, box) for box in last_blocks]
        for job_index, box in enumerate(itertools.islice(member.iterate_job_boxes(input_index), safe)):
            read = _get_box_ranges(feature_map, box)
            for distance, block in enumerate(written):
                if job_index + distance < safe and find_overlap(read, block):
                    safe = job_index + distance
            if safe <= job_index + 1:
                break
    return safe


def _may_overlap(first: Sequence[StridedRange], second: Sequence[StridedRange]) -> bool:
    return any(a.span.overlaps_span(b.span) for a in first for b in second)


def _get_box_ranges(feature_map: FeatureMap, box: Box) -> list[StridedRange]:
    """Return the byte ranges of `box`, or [] if it lies entirely in the padding."""
    return [area for _, area in feature_map.split_box(box)] if all(part.start < part.stop for part in box) else []
