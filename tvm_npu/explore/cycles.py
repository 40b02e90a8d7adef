"""The breakdown of estimated cycles by layer."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence

from markupsafe import Markup

from tvm_npu.explore.layer_view import LayerView
from tvm_npu.explore.views import Record, Table

BOUNDS = {
    "mac": "MAC array",
    "output_stage": "output stage",
    "flash": "flash",
    "sram": "SRAM",
    "dram": "DRAM",
    "waiting": "waiting for transfers",
}
# Any other memory counts as flash.
_TRACE_BOUNDS = {"mac": "mac", "output": "output_stage", "Sram": "sram", "Dram": "dram"}


def build_cycles_table(layers: Iterable[LayerView]) -> Table:
    records = [_make_record(layer) for layer in layers]
    total = sum(record["cycles"] for record in records)
    for record in records:
        record["share"] = record["cycles"] / (total or 1)
    note = f"{total:,} in all"
    cycles_by_bound = {key: sum(record[key] for record in records) for key in BOUNDS}
    shares = [
        f"{BOUNDS[key]} {count / total:.0%}"
        for key, count in Counter(cycles_by_bound).most_common()
        if count > total / 200
    ]
    note += f". Bound by {', '.join(shares)}." if total else "."
    macs, moved_bytes = (sum(record[key] for record in records) for key in ("macs", "bytes_moved"))
    note += f" The NPU's layers have {macs:,} MACs and move {moved_bytes:,} bytes."
    columns = {
        "number": "#",
        "name": "Layer",
        "operator": "Operator",
        "cycles": "Cycles",
        "share": "Share",
        "macs": "MACs",
        "utilization": "Utilization",
        "bytes_moved": "Bytes moved",
        "bound": "Bound by",
    }
    slowest = sorted(records, key=lambda record: -record["cycles"])
    figure = functools.partial(_render_chart, records)
    return Table("Estimated cycles per layer", note, records, columns, slowest, "cycles.html", figure)


def _make_record(layer: LayerView) -> Record:
    cycles_by_bound = dict.fromkeys(BOUNDS, 0)
    for entry in (step.entry for step in layer.steps):
        stall_cycles = min(max(entry.stall_cycles, 0), entry.cycles)
        cycles_by_bound["waiting"] += stall_cycles
        cycles_by_bound[_TRACE_BOUNDS.get(entry.bottleneck, "flash")] += entry.cycles - stall_cycles
    bound = BOUNDS[max(cycles_by_bound, key=cycles_by_bound.__getitem__)]
    return {**layer.to_json_data(), "op": layer.op, "bound": bound, **cycles_by_bound}


def _render_chart(records: Sequence[Record]) -> Markup:
    from tvm_npu.explore import charts

    return charts.plot_cycles(records, BOUNDS)
