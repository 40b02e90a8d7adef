"""Builds report.json, with the costs and CPU fallbacks of a compilation, and its terminal summary."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from relay_patterns.ir.operator import OpaqueOperator
from tir_passes.cascader.defaults import FrontPoint
from tir_passes.cascader.input_bands import INVOCATION_CYCLES
from tir_passes.cascader.objective import Objective
from tir_passes.hardware.accelerator import Region
from tir_passes.hardware.system import System
from tvm_npu.backend.compilation import Compilation
from tvm_npu.backend.cpu_cycles import CYCLES_PER_INSTRUCTION, estimate_cpu_cycles
from tvm_npu.backend.options import MIN_SRAM_BUDGET
from tvm_npu.runtime.program import Program, TensorAddress

_MAX_FALLBACK_LINES = 6


def describe_settings(system: System, objective: Objective) -> dict[str, Any]:
    """Return the target and the objective under the keys of report.json."""
    return {
        "accelerator": system.architecture.name,
        "system_config": system.system_config,
        "memory_mode": system.memory_mode,
        "optimise": objective.optimise,
        "sram_budget": MIN_SRAM_BUDGET if objective.minimize_sram else objective.sram_budget,
        "cycle_budget": objective.cycle_budget,
        "flash_budget": objective.flash_budget,
    }


def make_report(compilation: Compilation) -> dict[str, Any]:
    objective, signature = compilation.options.objective, compilation.graph.signature
    program, partition, system = compilation.program, compilation.partition, compilation.program.system
    faster, smaller = compilation.front.estimate_tradeoffs(compilation.plan, objective)
    cpu_cycles = {
        node: estimate_cpu_cycles(node) for node in partition.reasons if not isinstance(node.op, OpaqueOperator)
    }
    cpu_total = sum(cpu_cycles.values()) if len(cpu_cycles) == len(partition.reasons) else None
    region_count = len(program.npu_steps) - program.extra_invocation_count
    driver_cycles = INVOCATION_CYCLES * region_count
    return {
        **describe_settings(system, objective),
        "sram_bytes": program.sram_bytes,
        "dram_bytes": program.arena_bytes + program.state_bytes if system.has_cache else 0,
        "state_bytes": program.state_bytes,
        "resident_weight_bytes": len(program.resident_weights),
        "external_input_bytes": sum(address.nbytes for address in program.external_inputs),
        "streamed_input": _describe_streamed_input(program),
        "flash_bytes": program.flash_bytes,
        "cycles": compilation.cycles,
        "cycles_note": "An estimate for the NPU alone: not measured on hardware, and without CPU operators.",
        "cpu_cycles": cpu_total,
        "driver_cycles": driver_cycles,
        "total_cycles": None if cpu_total is None else compilation.cycles + cpu_total + driver_cycles,
        "total_cycles_note": (
            "An estimate, not measured on hardware: the NPU, the driver, and CPU operators on a Cortex-M55 at the "
            f"NPU's clock with {CYCLES_PER_INSTRUCTION} cycles per instruction."
        ),
        "faster_schedule": _describe_alternative(compilation, faster),
        "smaller_schedule": _describe_alternative(compilation, smaller),
        "clock_hz": system.clock_hz,
        "npu_regions": region_count,
        "npu_ops": sum(len(region.nodes) for region in partition.regions),
        "cpu_ops": [
            {
                "name": node.name,
                "op": node.op.name,
                "cycles": cpu_cycles.get(node),
                "reasons": [str(reason) for reason in reasons],
                "remedies": list(dict.fromkeys(reason.remedy for reason in reasons)),
            }
            for node, reasons in partition.reasons.items()
        ],
        "signature": signature and signature.name,
        "signature_inputs": list(signature.input_keys) if signature else None,
        "signature_outputs": list(signature.output_keys) if signature else None,
        "inputs": [_describe_tensor(address) for address in program.inputs],
        "outputs": [_describe_tensor(address) for address in program.outputs],
    }


def _describe_alternative(compilation: Compilation, point: FrontPoint | None) -> dict[str, int] | None:
    if point is None:
        return None
    constant_bytes = compilation.program.sram_bytes - compilation.plan.sram_bytes
    return {"sram_bytes": point.sram_bytes + constant_bytes, "cycles": round(point.cycles * compilation.cycles)}


def _format_total_cycles(report: Mapping[str, Any]) -> Iterator[str]:
    if report["cpu_ops"] and (total := report.get("total_cycles")):
        yield (
            f"  Total  {total:>12,} cycles, estimated ({1e3 * total / report['clock_hz']:,.2f} ms), with "
            f"{report['cpu_cycles']:,} in CPU operators and {report['driver_cycles']:,} in the driver"
        )


def _format_alternatives(report: Mapping[str, Any]) -> Iterator[str]:
    for key, label in (("faster_schedule", "More"), ("smaller_schedule", "Less")):
        if schedule := report.get(key):
            change = schedule["cycles"] / max(report["cycles"], 1) - 1
            yield f"  {label} SRAM: about {schedule['sram_bytes']:,} bytes for an estimated {change:+.0%} in cycles"


def _describe_tensor(address: TensorAddress) -> dict[str, Any]:
    tensor, quantization = address.tensor, address.tensor.quantization
    return {
        "name": tensor.name,
        "shape": list(tensor.shape),
        "dtype": tensor.dtype,
        "scale": quantization and quantization.scale,
        "zero_point": quantization and quantization.zero_point,
        "arena_offset": address.offset if address.region == Region.ARENA else None,
    }


def _describe_streamed_input(program: Program) -> dict[str, int] | None:
    if not (streamed := program.streamed_input):
        return None
    bands = program.input_steps
    return {
        "row_count": streamed.row_count,
        "row_bytes": streamed.row_bytes,
        "band_count": len(bands),
        "max_band_rows": max(sum(rows.row_count for rows in band.ranges) for band in bands),
        "concurrent_band_count": sum(band.is_concurrent for band in bands),
        "invocation_cycles": INVOCATION_CYCLES * program.extra_invocation_count,
    }


def _describe_memory_options(report: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line for each of the streamed input, external inputs and resident weights that `report` has."""
    if streamed := report.get("streamed_input"):
        yield (
            f"Input: {streamed['row_count']:,} rows in {streamed['band_count']:,} band(s) of up to "
            f"{streamed['max_band_rows']:,}, {streamed['concurrent_band_count']:,} of which can be filled while the "
            f"NPU runs; the cycles include {streamed['invocation_cycles']:,} for the extra invocations"
        )
    if byte_count := report.get("external_input_bytes"):
        yield f"External inputs: {byte_count:,} bytes in the caller's buffers, which the SRAM figure excludes"
    if byte_count := report.get("resident_weight_bytes"):
        yield f"Resident weights: {byte_count:,} bytes of the SRAM, loaded once"


def summarize_report(report: Mapping[str, Any], include_fallbacks: bool = True) -> str:
    cpu_ops, cycles, clock_hz = report["cpu_ops"], report["cycles"], report["clock_hz"]
    memories = {"SRAM": "sram", "DRAM": "dram", "Flash": "flash"}

    def format_budget(kind: str) -> str:
        budget = report.get(f"{kind}_budget")
        if budget == MIN_SRAM_BUDGET:
            return ", the least possible"
        return "" if budget is None else f", within the budget of {budget:,}"

    configuration = [report["accelerator"], report["system_config"], report["memory_mode"]]
    if report.get("signature"):
        configuration.append(f"signature {report['signature']!r}")
    lines = [
        ", ".join([*configuration, f"for {report['optimise']}"] if report["optimise"] else configuration),
        *(
            f"  {label:<7}{size:>12,} bytes ({size / 1024:,.1f} KiB){format_budget(kind)}"
            for label, kind in memories.items()
            if (size := report[f"{kind}_bytes"]) or label != "DRAM"
        ),
        f"  Cycles {cycles:>12,} on the NPU, estimated ({1e3 * cycles / clock_hz:,.2f} ms at {clock_hz / 1e6:g} MHz)"
        + format_budget("cycle"),
        *_format_total_cycles(report),
        *_format_alternatives(report),
        f"  Operators: {report['npu_ops']} on the NPU in {report['npu_regions']} region(s), {len(cpu_ops)} on the CPU",
    ]
    lines[-1:-1] = (f"  {line}" for line in _describe_memory_options(report))
    return "\n".join([*lines, *_format_fallback_lines(cpu_ops)] if include_fallbacks else lines)


def _format_fallback_lines(cpu_ops: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield one line per operator, or one per reason if there are more than `_MAX_FALLBACK_LINES`."""
    groups: dict[object, list[Mapping[str, Any]]] = defaultdict(list)
    for index, op in enumerate(cpu_ops):
        groups[index if len(cpu_ops) <= _MAX_FALLBACK_LINES else op["reasons"][0]].append(op)
    ordered = sorted(groups.values(), key=len, reverse=True)
    shown = ordered if len(ordered) <= _MAX_FALLBACK_LINES else ordered[: _MAX_FALLBACK_LINES - 1]
    for first, *others in shown:
        suffix = f" and {len(others)} more" if others else ""
        yield "    " + textwrap.shorten(f"{first['op']} {first['name'][-40:]!r}{suffix}: {first['reasons'][0]}", 160)
    if omitted_count := sum(map(len, ordered[len(shown) :])):
        yield f"    and {omitted_count} for other reasons, which `tvm-npu explain` gives"
