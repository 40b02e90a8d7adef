"""Vela's summary and per-layer CSV files, and its summary on standard output."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tir_passes.hardware.system import System
from tir_passes.ir.layers import Layer
from tir_passes.memory.live_range import sum_live_bytes
from tvm_npu.api import Built
from tvm_npu.cli.vela_statistics import COLUMN_PREFIXES, count_operations
from tvm_npu.deploy.tflite_build import TfliteBuild
from tvm_npu.frontends.tflite.file import get_operator_code

type Row = dict[str, Any]

KIB = 1024
_MEMORY_LABELS = {"Sram": "SRAM", "Dram": "DRAM", "OnChipFlash": "On-chip Flash", "OffChipFlash": "Off-chip Flash"}
_TRAFFIC_COLUMNS = ("feature_map_read", "feature_map_write", "weight_read", "weight_write")
_ACCESS_COLUMNS = dict(zip(("SRAM AC", "DRAM AC", "OnFlash AC", "OffFlash AC"), COLUMN_PREFIXES.values(), strict=True))
LAYER_COLUMNS = (
    *("Original Operator", "NNG Operator", "NPU_OP", "Target", "Staging Usage", "Peak% (Staging)", "Op Cycles"),
    *("Network% (cycles)", "NPU", *_ACCESS_COLUMNS, "MAC Count", "Network% (MAC)", "Util% (MAC)", "Name"),
)
# A spreadsheet evaluates a formula, also after a `;` where that is its separator, and converts numbers and dates.
_FORMULA_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[-=+@])")
_NUMBER_OR_DATE = re.compile(r"(?=.*\d)[\d\s.,:/%+eE-]+|true|false", re.IGNORECASE)


class OperatorEntry(NamedTuple):
    target: str  # NPU or CPU
    op: str
    name: str
    detail: str


def format_csv(columns: Sequence[str], rows: Sequence[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    for row in rows:
        writer.writerow(_escape_text(row[key]) if isinstance(row[key], str) else row[key] for key in columns)
    return text.getvalue().encode(errors="backslashreplace")


def _escape_text(text: str) -> str:
    escaped = _FORMULA_START.sub("'", text)
    return f"'{escaped}" if _NUMBER_OR_DATE.fullmatch(escaped) else escaped


def _get_builds(build: TfliteBuild | None) -> list[Built]:
    return [Built(subgraph.built.compilation) for subgraph in build.compiled.values()] if build else []


def list_copied_operators(model: Any, subgraph_indices: Iterable[int]) -> list[OperatorEntry]:
    entries = []
    for subgraph in (model.subgraphs[index] for index in subgraph_indices):
        for operator in subgraph.operators:
            code, outputs = get_operator_code(model, operator), [subgraph.tensors[i] for i in operator.outputs[:1]]
            name, target = outputs[0].name if outputs else code, "NPU" if code == "ethos-u" else "CPU"
            entries.append(OperatorEntry(target, code, name, "in an unchanged subgraph"))
    return entries


def list_operators(build: TfliteBuild | None, copied: Sequence[OperatorEntry]) -> list[OperatorEntry]:
    """`copied` has the operators of the subgraphs that are written unchanged."""
    entries = []
    for built in _get_builds(build):
        partition = built.compilation.partition
        for node in partition.nodes:
            reasons = partition.reasons.get(node, ())
            detail = "; ".join([f"outputs {list(node.outputs[0].shape)}", *map(str, reasons)])
            entries.append(OperatorEntry("CPU" if reasons else "NPU", node.op.name, node.name, detail))
    return [*entries, *copied]


def make_summary(
    name: str, system: System, arena_cache_bytes: int | None, build: TfliteBuild | None, operator_count: int
) -> Row:
    """Return the one row of the summary CSV. Every subgraph counts once, and one that is not compiled as zero."""
    builds, counts, used_bytes = _get_builds(build), Counter[str](), Counter[str]()
    for built in builds:
        for step in built.program.npu_steps:
            for operation in count_operations(step.payload, system):
                counts.update(operation)
        used_bytes[system.constants.name] += built.program.flash_bytes
    if build:
        used_bytes[system.arena.name] += build.arena_bytes
        used_bytes[system.cache.name] += max(built.program.cache_bytes for built in builds)
    layers = (layer for built in builds for layer in built.compilation.legalized.network.layers)
    weights = {id(x.weights.values): x.weights.values.size for x in layers if isinstance(x, Layer) and x.weights}
    cycles = sum(built.compilation.cycles for built in builds)
    seconds = cycles / system.clock_hz
    rate = 1 / seconds if seconds else math.nan
    bytes_per_cycle = dict.fromkeys(COLUMN_PREFIXES, float(system.architecture.port_bytes))
    bytes_per_cycle |= {x.name: x.bytes_per_cycle for x in (*system.port_memories, system.constants)}
    if arena_cache_bytes is None:  # Vela reports the address space: 32 bits with a 64-bit port, and else 40.
        arena_cache_bytes = 1 << (32 if system.architecture.port_bytes == 8 else 40)
    row: Row = {
        "experiment": "default",
        "network": name,
        "accelerator_configuration": system.architecture.name.title().replace("-", "_"),
        "system_config": system.system_config,
        "memory_mode": system.memory_mode,
        "core_clock": float(system.clock_hz),
        "arena_cache_size": arena_cache_bytes / KIB,
        **{
            f"{x}_bandwidth": bytes_per_cycle[memory] * system.clock_hz / KIB**3
            for memory, x in COLUMN_PREFIXES.items()
        },
        "weights_storage_area": _MEMORY_LABELS[system.constants.name],
        "feature_map_storage_area": _MEMORY_LABELS[system.arena.name],
        "inferences_per_second": rate,
        "batch_size": 1,
        "inference_time": seconds,
        "passes_before_fusing": operator_count,
        "passes_after_fusing": operator_count,
        **{f"{prefix}_memory_used": used_bytes[memory] / KIB for memory, prefix in COLUMN_PREFIXES.items()},
        "total_original_weights": sum(weights.values()),
        "total_npu_encoded_weights": sum(len(built.program.constants) for built in builds),
    }
    for prefix in COLUMN_PREFIXES.values():
        traffic = {key: counts[key] for key in (f"{prefix}_{column}_bytes" for column in _TRAFFIC_COLUMNS)}
        row |= traffic | {f"{prefix}_total_bytes": sum(traffic.values())}
    row |= {"nn_macs": counts["nn_macs"], "nn_tops": 2 * counts["nn_macs"] * rate / 1e12}
    row |= {key: counts[key] for key in ("cycles_npu", *(f"cycles_{x}_access" for x in COLUMN_PREFIXES.values()))}
    return row | {"cycles_total": cycles}


def make_layer_rows(build: TfliteBuild | None, copied: Sequence[OperatorEntry]) -> list[Row]:
    rows = [row for built in _get_builds(build) for row in _make_subgraph_rows(built)]
    rows += [dict.fromkeys(LAYER_COLUMNS, 0) | _describe_layer(*entry[:3]) for entry in copied]
    for share, column, reduce_values in (
        ("Peak% (Staging)", "Staging Usage", max),
        ("Network% (cycles)", "Op Cycles", sum),
        ("Network% (MAC)", "MAC Count", sum),
    ):
        total = reduce_values([0, *(row[column] for row in rows)]) or 1
        for row in rows:
            row[share] = 100 * row[column] / total
    return rows


def _describe_layer(target: str, op: str, name: str, kernels: Mapping[str, int] = {}) -> Row:
    commands = " + ".join(f"NPU_OP_{x.upper()}{f' x {count}' if count > 1 else ''}" for x, count in kernels.items())
    return {"Original Operator": op, "NNG Operator": op, "NPU_OP": commands or "N/A", "Target": target, "Name": name}


def _make_subgraph_rows(built: Built) -> Iterator[Row]:
    system, plan, explanation = built.program.system, built.compilation.plan, built.explain()
    operations = {stream: count_operations(stream.payload, system) for stream in explanation.streams}
    live_ranges = [x.live_range for x in plan.allocations if x.address.region == system.sram_region]
    live_bytes = sum_live_bytes(live_ranges).tolist()[1:] if live_ranges else []
    peak_bytes: Counter[str] = Counter()
    sources = (getattr(step, "layer", step) for step in plan.steps)
    for name, byte_count in zip((x.source for x in sources if hasattr(x, "source")), live_bytes, strict=False):
        peak_bytes[name] = max(peak_bytes[name], byte_count)
    for layer in explanation.layers:
        counts: Counter[str] = Counter()
        for step in layer.steps:
            counts.update(operations[step.stream][step.position])
        kernels = Counter(step.entry.name for step in layer.steps if step.layer)
        peak_macs = layer.cycles * system.architecture.throughput.macs_per_cycle
        yield _describe_layer("CPU" if layer.reasons else "NPU", layer.operator, layer.name, kernels) | {
            "NNG Operator": layer.op,
            "Staging Usage": peak_bytes[layer.name],
            "Op Cycles": layer.cycles,
            "NPU": counts["cycles_npu"],
            **{column: counts[f"cycles_{prefix}_access"] for column, prefix in _ACCESS_COLUMNS.items()},
            "MAC Count": counts["nn_macs"],
            "Util% (MAC)": 100 * counts["nn_macs"] / (peak_macs or 1),
        }


def format_layer_rows(rows: Sequence[Row]) -> str:
    cells = [[f"{row[x]:.2f}" if isinstance(row[x], float) else str(row[x]) for x in LAYER_COLUMNS] for row in rows]
    widths = [max(map(len, column)) for column in zip(LAYER_COLUMNS, *cells, strict=True)]
    return "\n".join(" ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in (LAYER_COLUMNS, *cells))


def format_summary(
    row: Row, operators: Sequence[OperatorEntry], show_operators: bool, show_weights: bool, show_cycles: bool
) -> str:
    """Scripts match Vela's labels and units, so its GB and MB, which are GiB and MiB, stay as they are."""

    def format_line(label: str, value: float, unit: str) -> str:
        return f"{label:<41}{value:12.2f} {unit}" if isinstance(value, float) else f"{label:<41}{value:12d} {unit}"

    prefixes = {_MEMORY_LABELS[memory]: prefix for memory, prefix in COLUMN_PREFIXES.items()}
    accessed = {label: prefix for label, prefix in prefixes.items() if row[f"{prefix}_total_bytes"]}
    lines = [
        "",
        f"Network summary for {row['network']}",
        f"Accelerator configuration        {row['accelerator_configuration']:>20}",
        f"System configuration             {row['system_config']:>20}",
        f"Memory mode                      {row['memory_mode']:>20}",
        format_line("Accelerator clock", int(row["core_clock"] / 1e6), "MHz"),
        *(
            format_line(f"Design peak {label} bandwidth", row[f"{x}_bandwidth"], "GB/s")
            for label, x in accessed.items()
        ),
        "",
    ]
    used_kib = {label: row[f"{prefix}_memory_used"] for label, prefix in prefixes.items()}
    lines += [*(format_line(f"Total {label} used", size, "KiB") for label, size in used_kib.items() if size), ""]
    for target in ("CPU", "NPU"):
        entries = [entry for entry in operators if entry.target == target]
        lines.append(f"{target} operators = {len(entries)} ({len(entries) / (len(operators) or 1):4.1%})")
        lines += [f"   {target}: {x.op} = {x.name} ({x.detail})" for x in entries if show_operators]
    lines.append("")
    for label, prefix in accessed.items():
        fm_read, fm_write, *weight, total = (row[f"{prefix}_{x}_bytes"] / KIB**2 for x in (*_TRAFFIC_COLUMNS, "total"))
        volumes = {"Input": fm_read, "Weight": sum(weight), "Output": fm_write, "Total": total}
        lines += [
            format_line(f"Average {label} bandwidth", total * row["inferences_per_second"] / KIB, "GB/s"),
            *(format_line(f"{kind:<8}{label} bandwidth", size, "MB/batch") for kind, size in volumes.items()),
            f"Total   {f'{label} bandwidth':25} per input {total:9.2f} MB/inference (batch size 1)",
            "",
        ]
    if show_weights:
        lines += [
            format_line("Original Weights Size", row["total_original_weights"] / KIB, "KiB"),
            format_line("NPU Encoded Weights Size", row["total_npu_encoded_weights"] / KIB, "KiB"),
            "",
        ]
    lines.append(format_line("Neural network macs", row["nn_macs"], "MACs/batch"))
    if show_cycles:
        columns = {
            "NPU": "npu",
            **{f"{label} Access": f"{x}_access" for label, x in prefixes.items()},
            "Total": "total",
        }
        lines += [
            "\nInfo: Cycles and times are estimates for the NPU alone, not measurements.\n",
            format_line("Network Tops/s", row["nn_tops"], "Tops/s"),
            "",
            *(format_line(f"{label} cycles", row[f"cycles_{x}"], "cycles/batch") for label, x in columns.items()),
            "",
            f"Batch Inference time              {row['inference_time'] * 1000:7.2f} ms, "
            f"{row['inferences_per_second']:7.2f} inferences/s (batch size 1)",
        ]
    return "\n".join([*lines, ""])
