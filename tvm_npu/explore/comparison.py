"""Compares builds across accelerators, memory configurations and objectives."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from markupsafe import Markup
from rich.console import RenderableType
from rich.text import Text

from relay_patterns.ir.graph import Graph
from tir_passes.cascader.objective import Objective
from tir_passes.hardware.registry import ARCHITECTURES
from tir_passes.hardware.system import System
from tir_passes.support.errors import Refusal
from tvm_npu.backend.build import Build
from tvm_npu.backend.compilation import Compilation
from tvm_npu.backend.options import OPTION_NAMES, CompileOptions, parse_options
from tvm_npu.backend.pipeline import compile_model
from tvm_npu.backend.report import describe_settings
from tvm_npu.explore.compiled import CompiledExplanation
from tvm_npu.explore.explanation import BuildExplanation
from tvm_npu.explore.text import format_cell
from tvm_npu.explore.views import Record, Table
from tvm_npu.precompiled import check_options, read_precompiled_model

_MAX_SERIES_COUNT = 6  # The number of colours in the chart.
_SETTING_COLUMNS = {
    "source": "Source",
    "accelerator": "Accelerator",
    "system_config": "System",
    "memory_mode": "Memory mode",
    "optimise": "Optimised for",
    "sram_budget": "SRAM budget",
    "cycle_budget": "Cycle budget",
    "flash_budget": "Flash budget",
    "nhwc": "NHWC",
    "integer_io": "Integer I/O",
    "streamed_input": "Streamed input",
    "external_inputs": "External inputs",
    "resident_weights": "Resident weights",
}
_RESULT_COLUMNS = {
    "sram_bytes": "SRAM bytes",
    "dram_bytes": "DRAM bytes",
    "flash_bytes": "Flash bytes",
    "cycles": "Estimated cycles",
    "latency_ms": "Estimated ms",
    "cpu_ops": "CPU operators",
}


class Comparison(Table):
    """One record per build or file. `builds` holds each build, or None for a file or for unmet budgets."""

    def __init__(self, records: Sequence[Record], builds: Sequence[Build | None]) -> None:
        self.builds = builds
        varied = {
            key: label
            for key, label in _SETTING_COLUMNS.items()
            if len({record[key] or None for record in records}) > 1
        }
        results = {key: label for key, label in _RESULT_COLUMNS.items() if any(record[key] for record in records)}
        fits = {} if all(record["fits"] for record in records) else {"fits": "Fits"}
        columns = (varied or {"accelerator": "Accelerator"}) | fits | results
        figure = functools.partial(_render_chart, records, next(iter(varied), "accelerator"))
        super().__init__(
            "Builds compared", _format_recommendation(records), records, columns, None, "comparison.html", figure
        )

    def render_lines(self, max_rows: int | None = None) -> Iterator[RenderableType]:
        yield from super().render_lines(max_rows)
        for refusal in dict.fromkeys(record["refusal"].splitlines()[0] for record in self if not record["fits"]):
            yield Text(refusal, "dim")


def compare_builds(entries: Sequence[Build | str | Path], **settings: Any) -> Comparison:
    """Compare builds and compiled files. `settings` describes the memories of the files."""
    if not entries or not all(isinstance(entry, Build | str | os.PathLike) for entry in entries):
        raise Refusal("A list to compare holds results of `build` and paths of compiled files. Give those, or a model.")
    builds = [entry if isinstance(entry, Build) else None for entry in entries]
    systems = [built.program.system for built in builds if built]
    records = [
        _make_record(entry.compilation.options, entry)
        if isinstance(entry, Build)
        else _make_file_record(Path(entry), systems, settings)
        for entry in entries
    ]
    return Comparison(records, builds)


def _make_file_record(path: Path, systems: Sequence[System], settings: Mapping[str, Any]) -> Record:
    """Without `settings`, the file is taken to use the memories of the first of `systems` with its accelerator."""
    compiled = read_precompiled_model(path)
    check_options(path, settings)
    name = compiled.accelerator_name
    shared_system = next((system for system in systems if system.architecture.name == name and not settings), None)
    [summary] = CompiledExplanation(
        compiled, path.name, shared_system or parse_options(name, **settings).system
    ).summary
    results = {key: summary[key] for key in _RESULT_COLUMNS}
    return {key: summary.get(key) for key in _SETTING_COLUMNS} | {
        "source": str(path),
        "fits": True,
        **results,
        "refusal": None,
    }


def compare_options(
    graph: Graph, targets: object, settings: Mapping[str, Any], make_build: Callable[[Compilation], Build]
) -> Comparison:
    """Build every combination of `targets` and `settings`. Those that differ only in objective share one search."""
    if unknown := settings.keys() - OPTION_NAMES:
        raise Refusal(f"There is no option {min(unknown)!r} to compare. Use: {', '.join(OPTION_NAMES)}.")
    names = [name for name in OPTION_NAMES if name in settings]
    combinations = [
        parse_options(target, **dict(zip(names, values, strict=True)))
        for target, *values in itertools.product(*map(_to_sequence, [targets, *(settings[name] for name in names)]))
    ]
    if not combinations:
        raise Refusal("There is nothing to compare: a list of targets or options is empty. Give at least one value.")
    searches: dict[CompileOptions, Compilation] = {}
    records: list[Record] = []
    builds: list[Build | None] = []
    for options in combinations:
        key = replace(options, objective=Objective())
        try:
            shared = searches.get(key)
            searches[key] = shared.rebuild_for_objective(options.objective) if shared else compile_model(graph, options)
            builds.append(make_build(searches[key]))
            records.append(_make_record(options, builds[-1]))
        except Refusal as refusal:
            builds.append(None)
            records.append(_make_record(options, None, str(refusal)))
    return Comparison(records, builds)


def _to_sequence(values: Any) -> Sequence[Any]:
    return values if isinstance(values, list | tuple | range) else [values]


def _make_record(options: CompileOptions, built: Build | None, refusal: str | None = None) -> Record:
    report = BuildExplanation(built, "Build").summary[0] if built else {}
    return {
        "source": "tvm-npu",
        **describe_settings(options.system, options.objective),
        **vars(options.io_format),
        **vars(options.memory),
        "fits": built is not None,
        **{key: report.get(key) for key in _RESULT_COLUMNS},
        "refusal": refusal,
    }


def _format_recommendation(records: Sequence[Record]) -> str:
    feasible = [record for record in records if record["fits"]]
    if not feasible:
        return "No build meets its budgets."
    min_sram_bytes, min_latency_ms = (min(record[key] for record in feasible) for key in ("sram_bytes", "latency_ms"))
    note = (
        f"The least SRAM is {min_sram_bytes:,} bytes, "
        f"and the shortest estimated time {format_cell('latency_ms', min_latency_ms)} ms."
    )
    if len({record["accelerator"] for record in records}) > 1 and any(
        r["sram_budget"] or r["cycle_budget"] for r in records
    ):
        smallest = min((record["accelerator"] for record in feasible), key=list(ARCHITECTURES).index)
        return f"The smallest accelerator that meets its budgets is {smallest}. {note}"
    return note


def _render_chart(records: Sequence[Record], setting: str) -> Markup:
    """Plot one colour per value of `setting` if the labels fit in the legend."""
    from tvm_npu.explore import charts

    series = defaultdict(list)
    labels = {record[setting] for record in records}
    are_names = "budget" not in setting and all(isinstance(label, str) for label in labels)
    has_legend = are_names and len(labels) <= _MAX_SERIES_COUNT and sum(map(len, labels)) < 100
    for record in records:
        if record["fits"]:
            series[record[setting] if has_legend else "builds"].append((record["sram_bytes"], record["cycles"]))
    return charts.plot_comparison(series) if series else Markup()
