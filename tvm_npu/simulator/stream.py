"""Runs a driver payload on caller-owned memory."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from tir_passes.hardware.accelerator import Region
from tvm_npu.simulator.commands import Dma, Kernel, StreamError, add_error_context, list_operations
from tvm_npu.simulator.contents import ExpectedDataflow, check_contents
from tvm_npu.simulator.decoder import decode_payload
from tvm_npu.simulator.families import get_family
from tvm_npu.simulator.hazards import check_hazards
from tvm_npu.simulator.memory import Array, Memory, Span

# Receives each kernel with its OFM as [h, w, c], and each indexed transfer with the bytes of its target.
Observer = Callable[[Kernel | Dma, Array], None]


class Stream:
    """A payload that is decoded and checked once, and can run many times. Violations raise StreamError.

    `defined` maps the initially valid writable spans to tags; by default all bytes are valid. `dataflows` holds the
    expected dataflow of each kernel and transfer, in order.
    """

    def __init__(
        self,
        payload: bytes,
        defined: Mapping[Span, Hashable] | None = None,
        dataflows: Sequence[ExpectedDataflow] | None = None,
    ) -> None:
        self.architecture, self.commands = decode_payload(payload)
        family = get_family(self.architecture)
        for index, action in list_operations(self.commands):
            for violation in family.find_violations(self.architecture, action):
                with add_error_context(index, action.name):
                    raise StreamError(violation)
        check_hazards(self.architecture, self.commands)
        self._defined, self._dataflows = defined, dataflows
        self._checked_sizes: dict[int, int] | None = None
        self._execute_kernel = family.create_executor()

    def check_accesses(self, sizes: Mapping[int, int]) -> None:
        """Check every access against the region `sizes` without executing. `run` calls this too."""
        if sizes != self._checked_sizes:
            check_contents(self.architecture, self.commands, sizes, self._defined, self._dataflows)
            self._checked_sizes = dict(sizes)

    def run(self, memory: Memory, observer: Observer | None = None) -> None:
        """Execute the commands on `memory`, which maps each region to its bytes."""
        self.check_accesses({region: len(data) for region, data in memory.items()})
        memory = {**memory, Region.SHRAM: np.zeros(self.architecture.lut_memory.end, np.uint8)}
        for index, action in list_operations(self.commands):
            with add_error_context(index, action.name):
                if isinstance(action, Dma):
                    execute_dma(action, memory)
                    values = action.target.get_byte_view(memory).copy() if action.indices else None
                else:
                    values = self._execute_kernel(action, memory)
            if observer and values is not None:
                observer(action, values)


def execute_dma(dma: Dma, memory: Memory) -> None:
    source, target = dma.source.get_byte_view(memory), dma.target.get_byte_view(memory)
    if not dma.indices:
        target[...] = source.reshape(target.shape)
        return
    rows = dma.indices.area.get_view(memory, np.dtype("<i4"))
    row_count = (target if dma.indices.is_scatter else source).shape[1]
    if rows.min() < 0 or rows.max() >= row_count:
        raise StreamError(f"has indices from {rows.min()} to {rows.max()}, but DMA0_IDX_MAX is {row_count - 1}")
    planes = np.arange(len(rows))[:, None]
    if dma.indices.is_scatter:
        target[planes, rows] = source
    else:
        target[...] = source[planes, rows]
