"""The memories behind an NPU's AXI ports, as its cost model sees them."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np


class Memory(NamedTuple):
    name: str
    port: int  # AXI port, 0 or 1
    bytes_per_cycle: float
    burst_bytes: int
    read_latency: int
    write_latency: int


class MemoryMap(Hashable, Protocol):
    def get_memory(self, region: int) -> Memory:
        """Return the memory that holds `region`."""


def estimate_port_cycles(memory: Memory, run_count: Any, run_bytes: Any) -> Any:
    """Return the port cycles of `run_count` contiguous accesses. A partial burst costs a full one."""
    return run_count * np.maximum(run_bytes, memory.burst_bytes) / memory.bytes_per_cycle
