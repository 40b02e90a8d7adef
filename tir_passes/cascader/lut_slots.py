"""Assigns LUTs to slots of the NPU's LUT memory with least-recently-used eviction, and emits their transfers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tir_passes.cascader.kernels import OpTiming
from tir_passes.cascader.plan import Stripe, Transfer
from tir_passes.cascader.stripe_configs import estimate_dma_cycles
from tir_passes.cascader.tuning import MAX_LUT_HOIST_STEPS
from tir_passes.hardware.accelerator import LUT_SLOT_BYTES, Region
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.system import System
from tir_passes.ir.layers import CpuLayer
from tir_passes.ir.records import Address


class LutAssignment(NamedTuple):
    slot: int | None = None
    transfer: Transfer | None = None
    free_step: int = 0  # The last earlier step, counted from 1, that needs what `transfer` overwrites.


def assign_lut_slots(architecture: Architecture, steps: Iterable[Stripe | CpuLayer]) -> Iterator[LutAssignment]:
    """Yield one assignment per step. A multi-slot LUT is aligned to its size."""
    memory = architecture.lut_memory
    total_slot_count = memory.size // LUT_SLOT_BYTES
    resident: dict[bytes, range] = {}  # the least recently used first
    last_uses = [0] * total_slot_count
    for step_index, step in enumerate(steps, 1):
        if isinstance(step, CpuLayer) or step.layer.lut is None:
            # Between two streams the NPU may be powered down, or run another model.
            if isinstance(step, CpuLayer) or not memory.is_persistent:
                resident.clear()
                last_uses = [step_index] * total_slot_count
            yield LutAssignment()
            continue
        data = step.layer.lut.tobytes()
        slots, transfer = resident.pop(data, None), None
        if slots is None:
            free_slots = set(range(total_slot_count)).difference(*resident.values())
            slot_count = len(data) // LUT_SLOT_BYTES
            starts = [
                slot
                for slot in range(0, total_slot_count, slot_count)
                if free_slots.issuperset(range(slot, slot + slot_count))
            ]
            start = starts[0] if starts else next(iter(resident.values())).start // slot_count * slot_count
            slots = range(start, start + slot_count)
            resident = {other: occupied for other, occupied in resident.items() if set(occupied).isdisjoint(slots)}
            transfer = Transfer(data, range(len(data)), Address(Region.SHRAM, memory.address + start * LUT_SLOT_BYTES))
        resident[data] = slots
        yield LutAssignment(slots.start, transfer, max(last_uses[slots.start : slots.stop]))
        last_uses[slots.start : slots.stop] = [step_index] * len(slots)


def hoist_lut_transfers(
    system: System, assignments: list[LutAssignment], timings: Sequence[OpTiming]
) -> dict[int, list[Transfer]]:
    """Remove from `assignments` the transfers that an earlier kernel can hide, and return them by that kernel's step.

    Both sequences are indexed by step. A transfer waits for all queued kernels that use a LUT, so none may be queued.
    """
    hoisted: dict[int, list[Transfer]] = defaultdict(list)
    used_cycles: dict[int, float] = defaultdict(float)
    for step_index, (_, transfer, free_step) in enumerate(assignments):
        if not transfer:
            continue
        cycles = estimate_dma_cycles(system, len(transfer.data))
        for index in range(step_index - 1, max(free_step, step_index - MAX_LUT_HOIST_STEPS), -1):
            if (
                assignments[index].slot is assignments[index - 1].slot is None
                and not timings[index].is_port_contended
                and used_cycles[index] + cycles <= timings[index].idle_port_cycles
            ):
                hoisted[index].append(transfer)
                used_cycles[index] += cycles
                assignments[step_index] = assignments[step_index]._replace(transfer=None)
                break
    return hoisted
