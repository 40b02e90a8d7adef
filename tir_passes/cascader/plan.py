"""The cascader's result: ordered stripes and transfers, and allocations with row-level live ranges."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tir_passes.cascader.constants import EncodedConstants
from tir_passes.cascader.dataflow import RowLayout
from tir_passes.cascader.stripe_configs import StripeConfig
from tir_passes.cascader.variants import Variant
from tir_passes.hardware.accelerator import Region, Shape
from tir_passes.hardware.kernel_shape import MacMode
from tir_passes.ir.layers import CpuLayer, Layer
from tir_passes.ir.records import Address
from tir_passes.ir.views import Buffer
from tir_passes.memory.live_range import LiveRange


class Cascade(NamedTuple):
    """Consecutive layers whose stripes interleave. An unstriped layer is a cascade of one stripe."""

    start: int  # the first layer's position
    configs: tuple[StripeConfig | None, ...]  # None for a CPU layer.
    keeps_direction: bool = False  # It runs in the direction of the cascade before it. See `choose_row_directions`.

    @property
    def end(self) -> int:
        return self.start + len(self.configs)

    def is_internal(self, row_layout: RowLayout) -> bool:
        """Return whether only this cascade uses the buffer."""
        return self.start <= row_layout.first_use and row_layout.last_use < self.end


class Stripe(NamedTuple):
    """One kernel: a range of rows and channels of a layer's output."""

    layer: Layer
    rows: range
    channels: range
    block: Shape
    mac_mode: MacMode
    constants: EncodedConstants | None  # its weights, or its constant operand
    constants_address: Address | None = None  # In SRAM, or None if the constants are read in place.
    lut_slot: int | None = None


class Transfer(NamedTuple):
    """A DMA transfer of `byte_range` of a constant, concurrent with the preceding stripes."""

    data: bytes
    byte_range: range
    target: Address  # The destination of `byte_range`.


class Storage(NamedTuple):
    """Row `y` is in slot `(y + shift) % slot_count`. Only a buffer with a slot for each row has several segments."""

    row_layout: RowLayout
    is_nhcwb16: bool
    slot_count: int
    shift: int
    segments: tuple[tuple[int, Address], ...] = ()  # (first slot, address) of each segment.
    margin: int = 0  # Unused bytes of its allocation before the first slot and after the last.

    @property
    def address(self) -> Address:
        return self.segments[0][1]

    @property
    def is_dense(self) -> bool:
        return not self.is_nhcwb16 and self.slot_count == self.row_layout.row_count and len(self.segments) == 1

    def locate_row(self, row: int) -> tuple[Address, int]:
        """Return the address of `row`, and the number of contiguous rows from there."""
        slot, end = (row + self.shift) % self.slot_count, self.slot_count
        for start, (region, offset) in reversed(self.segments):
            if slot >= start:
                return Address(
                    region, offset + (slot - start) * self.row_layout.get_row_pitch(self.is_nhcwb16)
                ), end - slot
            end = start
        raise AssertionError("the first segment must start at slot 0")


class Allocation(NamedTuple):
    """A memory map entry. Steps count stripes and CPU layers from 1; the caller writes inputs at step 0."""

    name: str
    kind: str  # input, output, state, tensor, rolling, weights or resident
    address: Address
    live_range: LiveRange
    buffer: Buffer | None = None


@dataclass(frozen=True, eq=False)
class Plan:
    variant: Variant
    steps: tuple[Stripe | Transfer | CpuLayer, ...]
    cascades: tuple[Cascade, ...]
    storage: Mapping[Buffer, Storage]
    allocations: tuple[Allocation, ...]
    sizes: Mapping[Region, int]  # Bytes of each region but the constants.
    sram_bytes: int  # without constants and command streams
    cycles: float  # The planner's estimate. The simulator estimates the final streams separately.
    resident_weights: bytes = b""  # The content of Region.RESIDENT.

    @property
    def constant_bytes(self) -> int:
        """The bytes of weights, scales, constant operands and lookup tables."""
        return count_constant_bytes(step for step in self.steps if isinstance(step, Stripe))


def count_constant_bytes(stripes: Iterable[Stripe]) -> int:
    """Return the size of the distinct constants that `stripes` read."""
    constants: set[bytes] = set()
    for stripe in stripes:
        if stripe.constants:
            constants |= {stripe.constants.data, stripe.constants.private_scales}
        if stripe.layer.lut is not None:
            constants.add(stripe.layer.lut.tobytes())
    return sum(map(len, constants))
