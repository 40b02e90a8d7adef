"""The interface to all that differs between NPUs.

A family of NPUs implements `Architecture` in a directory of its own, and is listed in `registry`. Its `family` selects
the command stream encoder and the simulator's decoder. Other code uses only what this module declares.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tir_passes.hardware.accelerator import Op, OutputRates, WeightFormat
from tir_passes.hardware.kernel_shape import KernelShape, MacMode
from tir_passes.hardware.memory import Memory, MemoryMap
from tir_passes.hardware.timing import (
    DMA_OVERHEAD,
    BlockCandidates,
    BlockCosts,
    BlockSizes,
    KernelCost,
    get_single_candidate,
    to_kernel_cost,
)


class Limits(NamedTuple):
    """What a command stream may ask of the NPU."""

    operations: frozenset[Op]
    kernel_queue_depth: int
    dma_queue_depth: int
    max_block_dependency: int
    can_write_axi1: bool
    can_upscale_windows: bool  # Whether a convolution can read its IFM upscaled.
    max_chain_length: int  # Operations that can run as one kernel.
    weight_formats: tuple[WeightFormat, ...]
    has_negative_strides: bool  # If not, a kernel can reverse one axis of its OFM, unless it is elementwise.
    multiplier_bits: int
    wide_multiplier_bits: int  # With wider multipliers, an int16 convolution has 32-bit sums and biases.
    saturates_int32: bool  # If not, a 32-bit result wraps.
    can_round_down: bool
    scalar_bits: int  # Of the widest operand that needs no memory.
    has_int16_zero_points: bool  # If not, those of inputs are 0, and those of outputs are in the int8 range.
    has_activation_tables: bool  # If not, a built-in activation needs its table as the layer's LUT.
    can_transpose: bool = False  # Whether a copy can exchange columns and channels as it stores them.


class LutMemory(NamedTuple):
    """The part of `Region.SHRAM` that holds the lookup tables. The region ends with it."""

    address: int
    size: int
    is_persistent: bool  # If false, a kernel without a LUT overwrites it.

    @property
    def end(self) -> int:
        return self.address + self.size


class DefaultSystem(NamedTuple):
    system_config: str
    memory_mode: str  # The mode that Arm's driver assumes.
    vela_memory_mode: str  # Vela's `internal-default`.


class DriverConfig(NamedTuple):
    """How Arm's core driver is built for the NPU."""

    product_macro: str
    default_arena_port: int | None  # None if it depends on the driver's version.


class Throughput(NamedTuple):
    """Peak rates, to choose between exact lowerings before any layer exists for the cost model."""

    macs_per_cycle: int
    pixels_per_step: int  # OFM pixels that one MAC unit computes at once,
    channels_per_step: int  # and OFM channels.
    output_rates: OutputRates


@dataclass(frozen=True, eq=False)
class Architecture(ABC):
    family: ClassVar[str]

    name: str
    limits: Limits
    lut_memory: LutMemory
    default_system: DefaultSystem
    driver: DriverConfig
    throughput: Throughput
    port_bytes: int  # The width of one AXI port.

    @abstractmethod
    def get_padded_extents(self, height: int, width: int) -> tuple[int, int]:
        """Return the OFM height and width that the MAC array computes for a convolution of these extents."""

    @abstractmethod
    def select_mac_mode(
        self, op: Op, taps: tuple[int, int], ifm_depth: int, element_bytes: int, multiplier_bits: int
    ) -> MacMode:
        """Choose the traversal and accumulators for a layer whose widest scale has `multiplier_bits` bits."""

    @abstractmethod
    def enumerate_block_sizes(self, kernel: KernelShape, stripe_heights: Sequence[int], exhaustive: bool) -> BlockSizes:
        """Return the block extents to search. Combinations need not be valid: see `BlockCosts.fits`."""

    @abstractmethod
    def estimate_block_costs(self, memories: MemoryMap, kernel: KernelShape, candidates: BlockCandidates) -> BlockCosts:
        """Estimate all candidates. Their tilings override the block, heights, widths and padding of `kernel`."""

    @abstractmethod
    def can_overlap(self, previous: KernelShape, kernel: KernelShape) -> bool:
        """Return whether `kernel` may start before `previous` has drained."""

    def estimate_kernel_cost(self, memories: MemoryMap, kernel: KernelShape) -> KernelCost:
        return _estimate_kernel_cost(self, memories, kernel)

    def estimate_dma_cycles(self, source: Memory, byte_count: float) -> float:
        """Estimate a transfer from `source` to a faster memory."""
        return byte_count / source.bytes_per_cycle + source.read_latency + DMA_OVERHEAD


@functools.lru_cache(maxsize=8192)
def _estimate_kernel_cost(architecture: Architecture, memories: MemoryMap, kernel: KernelShape) -> KernelCost:
    costs = architecture.estimate_block_costs(memories, kernel, get_single_candidate(kernel))
    return to_kernel_cost(memories, kernel, costs)
