"""The waits between kernels and transfers, and the BLOCKDEP of each kernel."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from tir_passes.hardware.accelerator import Region
from tir_passes.hardware.architecture import Limits
from tir_passes.hardware.u85.config import MAX_BLOCK_DEPENDENCY
from tir_passes.ir import records
from tir_passes.ir.records import Address, AddressRange
from tvm_npu.codegen.block_dependency import compute_block_dependency
from tvm_npu.codegen.spans import get_feature_map_ranges, has_overlap
from tvm_npu.codegen.u85.commands import Operation
from tvm_npu.codegen.u85.kernels import expand_chain, get_lut_range, get_operands


class _Accesses(NamedTuple):
    reads: Sequence[AddressRange]
    writes: Sequence[AddressRange]

    def has_conflict(self, other: _Accesses) -> bool:
        return has_overlap(self.writes, (*other.reads, *other.writes)) or has_overlap(self.reads, other.writes)


class Synchronizer:
    """Tracks the commands that may still be running. A command is issued only when its queue has a free entry."""

    def __init__(self, limits: Limits) -> None:
        self._kernels: deque[_Accesses] = deque(maxlen=limits.kernel_queue_depth)
        self._transfers: deque[_Accesses] = deque(maxlen=limits.dma_queue_depth)
        self._previous: records.Compute | None = None

    def add_transfer(self, record: records.Copy | records.Gather) -> dict[Operation, int]:
        """Return the waits that must precede the transfer."""
        if isinstance(record, records.Gather):
            table, indices, ofm = map(get_feature_map_ranges, record)
            accesses = _Accesses(table + indices, ofm)
        else:
            accesses = _Accesses(*([AddressRange(start, record.length)] for start in (record.source, record.target)))
        waits = _wait_for_conflicts(Operation.DMA_WAIT, self._transfers, accesses)
        waits |= _wait_for_conflicts(Operation.KERNEL_WAIT, self._kernels, accesses)
        self._transfers.append(accesses)
        return waits

    def add_kernel(self, record: records.Compute) -> tuple[dict[Operation, int], int]:
        """Return the waits that must precede the kernel, and its BLOCKDEP."""
        reads = [span for operand in (record.ifm, *get_operands(record)) for span in get_feature_map_ranges(operand)]
        if isinstance(record, records.Convolution):
            reads += record.weights + record.scales
        for member in expand_chain(record):
            if lut := get_lut_range(member.record):
                reads.append(AddressRange(Address(Region.SHRAM, lut.start), len(lut)))
        accesses = _Accesses(reads, get_feature_map_ranges(record.ofm))
        waits = _wait_for_conflicts(Operation.DMA_WAIT, self._transfers, accesses)
        self._kernels.append(accesses)
        previous, self._previous = self._previous, record
        if not previous:
            return waits, 0
        return waits, compute_block_dependency(previous, record, get_operands(record), MAX_BLOCK_DEPENDENCY)


def _wait_for_conflicts(wait: Operation, queue: deque[_Accesses], accesses: _Accesses) -> dict[Operation, int]:
    """Remove from `queue` the last command that conflicts with `accesses`, and all before it."""
    for outstanding, other in enumerate(reversed(queue)):
        if accesses.has_conflict(other):
            while len(queue) > outstanding:
                queue.popleft()
            return {wait: outstanding}
    return {}
