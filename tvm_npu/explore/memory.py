"""The memory map: the address range and live range of each allocation."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from tir_passes.cascader.plan import Allocation, Stripe, Transfer
from tir_passes.hardware.accelerator import Region
from tir_passes.ir.views import Array
from tir_passes.memory.live_range import sum_live_bytes
from tvm_npu.backend.compilation import Compilation
from tvm_npu.explore import text
from tvm_npu.explore.views import Record, Table


class MemoryMap(NamedTuple):
    name: str
    allocations: Sequence[tuple[int, Allocation]]  # Each with its address in the map, where state follows the arena.
    size: int
    peak_step: int  # The step with the most live bytes.
    times: Array  # The x coordinate at which each step starts; all layers have equal width.
    layer_labels: Mapping[float, str]  # The numbers of the layers that start at each x coordinate.


def build_memory_table(compilation: Compilation, layer_numbers: Mapping[str, int]) -> Table:
    plan, program = compilation.plan, compilation.program
    steps = (step.layer if isinstance(step, Stripe) else step for step in plan.steps)
    sources = [step.source for step in steps if not isinstance(step, Transfer)]
    counts = Counter(sources)
    times = np.cumsum([0, 0.5, *(1 / counts[source] for source in sources), 0.5])
    starts = {
        times[step + 1]: label for step, label in _iter_layer_groups([layer_numbers[source] for source in sources])
    }

    def build_memory_map(name: str, bases: Mapping[int, int]) -> MemoryMap:
        allocations = [
            (bases[t.address.region] + t.address.offset, t) for t in plan.allocations if t.address.region in bases
        ]
        top = max((address + allocation.live_range.size for address, allocation in allocations), default=0)
        return MemoryMap(
            name, allocations, top, int(sum_live_bytes([t.live_range for _, t in allocations]).argmax()), times, starts
        )

    arena: dict[int, int] = {Region.ARENA: 0, Region.STATE: program.arena_bytes}
    resident: dict[int, int] = {Region.RESIDENT: program.working_sram_bytes - len(program.resident_weights)}
    has_cache = program.system.has_cache
    maps = (
        [build_memory_map("SRAM", {Region.CACHE: 0, **resident}), build_memory_map("DRAM", arena)]
        if has_cache
        else [build_memory_map("SRAM", arena | resident)]
    )
    records = [
        _make_record(memory_map, address, allocation)
        for memory_map in maps
        for address, allocation in memory_map.allocations
    ]
    if program.system.has_constants_in_sram:
        records.append(_describe_constants(program.flash_bytes, maps[0].size, len(sources) + 1))
    live_at_peak = [record for record in records if record["bytes_at_peak"] and record["memory"] == "SRAM"]
    live_at_peak.sort(key=lambda record: -record["bytes_at_peak"])

    sram = maps[0]
    note = f"The peak is {program.sram_bytes:,} bytes of SRAM."
    if program.system.has_constants_in_sram:
        note += f" The map omits {program.flash_bytes:,} bytes of constants and command streams."
    if external_bytes := sum(address.nbytes for address in program.external_inputs):
        note += f" It excludes {external_bytes:,} bytes of external inputs."
    if live_at_peak:
        peak_layers = sources[max(sram.peak_step - 1, 0) : sram.peak_step]
        peak_description = (
            "".join(f" during #{layer_numbers[source]} {text.truncate_name(source)}" for source in peak_layers)
            or " between runs"
        )
        note += (
            f" It is fullest{peak_description}, "
            f"with {sum(record['bytes_at_peak'] for record in live_at_peak):,} bytes alive."
        )
    columns = {"name": "Held at the peak", "kind": "Kind", "bytes_at_peak": "Bytes", "offset": "Offset"}
    return Table(
        "Memory over time", note, records, columns, live_at_peak, figure=functools.partial(_render_charts, maps)
    )


def _iter_layer_groups(numbers: Sequence[int]) -> Iterator[tuple[int, str]]:
    """Yield the first step and the label of each layer or group of interleaved layers."""
    last = {number: step for step, number in enumerate(numbers)}
    start = end = 0
    for step, number in enumerate(numbers):
        end = max(end, last[number])
        if step == end:
            group = numbers[start : end + 1]
            yield start, "\N{EN DASH}".join(map(str, sorted({min(group), max(group)})))
            start = end + 1


def _make_record(memory_map: MemoryMap, address: int, allocation: Allocation) -> Record:
    live_range = allocation.live_range
    return {
        "name": allocation.name,
        "kind": allocation.kind,
        "memory": memory_map.name,
        "region": Region(allocation.address.region).name.lower(),
        "offset": allocation.address.offset,
        "bytes": live_range.size,
        "top": address + live_range.size,
        "first_step": live_range.start,
        "last_step": live_range.end - 1,
        "bytes_at_peak": live_range.get_live_bytes(memory_map.peak_step),
    }


def _describe_constants(size: int, address: int, last_step: int) -> Record:
    return {
        "name": "constants and command streams",
        "kind": "constants",
        "memory": "SRAM",
        "region": Region.CONSTANTS.name.lower(),
        "offset": 0,
        "bytes": size,
        "top": address + size,
        "first_step": 0,
        "last_step": last_step,
        "bytes_at_peak": size,
    }


def _render_charts(maps: Sequence[MemoryMap]) -> Markup:
    from tvm_npu.explore import charts

    return Markup().join(charts.plot_memory_map(*memory_map) for memory_map in maps if memory_map.size)
