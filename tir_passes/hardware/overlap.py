"""Estimates how far a kernel overlaps the one before it, from their shapes alone."""

import functools
import itertools
from typing import NamedTuple

from tir_passes.hardware.accelerator import REDUCES_DEPTH
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.kernel_shape import KernelShape
from tir_passes.hardware.timing import KernelCost

_JOB_DEPTH = 32  # IFM channels that one job of a convolution reads.

type Box = tuple[range, ...]  # Rows, columns and channels.


class Dependency(NamedTuple):
    """Where the OFM of the previous kernel lies in a kernel's input. It spans all columns."""

    row_count: int | None  # Input rows before its end, or None if the two views have different axes.
    channel_count: int  # Input channels before its end.


class PipelineTiming(NamedTuple):
    """The fields of `KernelCost` that decide a kernel's overlap."""

    block_cycles: float
    fill_cycles: float
    drain_cycles: float


def estimate_pipeline_gap(
    previous: KernelCost | PipelineTiming, cost: KernelCost | PipelineTiming, overlapping_jobs: int
) -> float:
    """Return the idle cycles between two queued kernels: drain plus fill, minus the jobs that overlap."""
    overlap = overlapping_jobs * min(previous.block_cycles, cost.block_cycles)
    return max(0.0, previous.drain_cycles + cost.fill_cycles - overlap)


def estimate_overlapping_jobs(
    architecture: Architecture, previous: KernelShape, kernel: KernelShape, dependency: Dependency | None
) -> int:
    """Estimate BLOCKDEP: with n, job j of `kernel` may start while the last n - j blocks of `previous` are pending."""
    if not architecture.can_overlap(previous, kernel):
        return 0
    job_count = architecture.limits.max_block_dependency
    if dependency is None:
        return job_count
    if dependency.row_count is None:
        return 0
    y, c = dependency.row_count - previous.ofm.shape.h, dependency.channel_count - previous.ofm.shape.c
    written = list_blocks(previous.ofm.shape, previous.block, job_count, step=-1)
    for index, (rows, columns, channels) in enumerate(_list_job_inputs(kernel, job_count)):
        for age, (other_rows, other_columns, other_channels) in enumerate(written[: max(job_count - index, 0)]):
            if (
                other_rows.start + y < rows.stop
                and rows.start < other_rows.stop + y
                and other_columns.start < columns.stop
                and columns.start < other_columns.stop
                and other_channels.start + c < channels.stop
                and channels.start < other_channels.stop + c
            ):
                job_count = index + age
                break
    return job_count


@functools.lru_cache(maxsize=8192)
def list_blocks(shape: tuple[int, int, int], block: tuple[int, int, int], count: int, step: int = 1) -> tuple[Box, ...]:
    """Return the first `count` blocks of an OFM, or with `step` -1 the last. Depth varies fastest."""
    axes = (
        [range(start, min(start + unit, size)) for start in range(0, size, unit)[::step][:count]]
        for size, unit in zip(shape, block, strict=True)
    )
    return tuple(itertools.islice(itertools.product(*axes), count))


@functools.lru_cache(maxsize=8192)
def _list_job_inputs(kernel: KernelShape, count: int) -> tuple[Box, ...]:
    """Return the IFM boxes of the first `count` jobs. They may extend into the padding."""
    jobs = []
    for *outputs, channels in list_blocks(kernel.ofm.shape, kernel.block, count):
        area = [
            range(output[0] * stride - padding, output[-1] * stride + extent - padding)
            for output, stride, padding, extent in zip(
                outputs, kernel.stride, kernel.pad_before, kernel.window, strict=True
            )
        ]
        depths = [range(c, c + _JOB_DEPTH) for c in range(0, kernel.ifm.shape.c, _JOB_DEPTH)[:count]]
        jobs += [(*area, depth) for depth in (depths if kernel.op in REDUCES_DEPTH else [channels])]
    return tuple(jobs[:count])
