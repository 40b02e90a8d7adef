"""Views of a build's schedule: its cascades and its Pareto front."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from markupsafe import Markup

from tir_passes.cascader.objective import Objective
from tir_passes.cascader.plan import Plan, Stripe
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import Layer
from tir_passes.ir.views import View
from tir_passes.support.integer_math import ceil_div
from tvm_npu.backend.compilation import Compilation
from tvm_npu.explore import text
from tvm_npu.explore.views import Record, Table

TIMELINE_WIDTH = 240  # The width of a layer's stripe timeline; must match cascades.html.


def build_cascades_table(plan: Plan, layer_numbers: Mapping[str, int], source_operators: Mapping[str, str]) -> Table:
    """Return one record per NPU layer. Only striped layers are displayed."""
    # The position of each stripe, or band of a streamed input, in execution order.
    stripe_indices: dict[Layer | View, list[int]] = defaultdict(list)
    layers = (step.layer if isinstance(step, Stripe) and not step.channels.start else step for step in plan.steps)
    for stripe_index, striped in enumerate(layer for layer in layers if isinstance(layer, Layer | InputLayer)):
        stripe_indices[_get_layer_key(striped)].append(stripe_index)
    records: list[Record] = []
    rows: list[Record] = []
    for number, cascade in enumerate(plan.cascades, 1):
        configs = [config for config in cascade.configs if config]
        cascade_indices = [
            stripe_index for config in configs for stripe_index in stripe_indices[_get_layer_key(config.layer)]
        ]
        for config in configs:
            layer, height = config.layer, config.layer.ofm.shape[0]
            layer_indices = stripe_indices[_get_layer_key(layer)]
            records.append(
                {
                    "cascade": number,
                    "number": layer_numbers[layer.source],
                    "name": layer.source,
                    "operator": source_operators.get(layer.source, "copy" if isinstance(layer, Layer) else "input"),
                    "kernel": str(layer.op) if isinstance(layer, Layer) else "input",
                    "stripes": len(layer_indices),
                    "stripe_rows": min(config.height, height),
                    "rows": height,
                    "weights": config.buffering.value if layer.weights else None,
                }
            )
            if len(cascade_indices) > len(configs):
                rows.append(
                    records[-1]
                    | {"turns": _format_timeline_path(layer_indices, min(cascade_indices), len(cascade_indices))}
                )
    striped_count = len({row["cascade"] for row in rows})
    note = (
        f"In {text.format_count(striped_count, 'cascade')}, layers work on a few rows at a time, so that their tensors "
        "need not be whole in memory. The others run in one piece."
        if rows
        else "Every layer runs in one piece. A smaller SRAM budget may make layers work on a few rows at a time."
    )
    columns = {"cascade": "Cascade", "number": "#", "name": "Layer", "operator": "Operator", "stripes": "Stripes"}
    columns |= {"stripe_rows": "Rows", "weights": "Weights"}
    return Table("Cascades", note, records, columns, rows, "cascades.html")


def _get_layer_key(layer: Layer | InputLayer) -> Layer | View:
    """Each band is a copy of the `InputLayer`, with the same output."""
    return layer.ofm if isinstance(layer, InputLayer) else layer


def _format_timeline_path(stripe_indices: Sequence[int], first: int, count: int) -> str:
    """Return an SVG path with one mark per stripe."""
    width = max(1, TIMELINE_WIDTH // count - 1)
    x_positions = dict.fromkeys((stripe_index - first) * TIMELINE_WIDTH // count for stripe_index in stripe_indices)
    return "".join(f"M{x} 0h{width}v12H{x}z" for x in x_positions)


def build_front_table(compilation: Compilation, objective: Objective) -> Table:
    """Tabulate the Pareto front. Unselected points are search estimates, as scheduling all is too slow."""
    # This build's constants and command streams in SRAM stand for those of the other schedules.
    constant_bytes = compilation.program.sram_bytes - compilation.program.working_sram_bytes
    points = [(sram + constant_bytes, round(cycles), False) for sram, cycles in compilation.front.estimate_front()]
    chosen = compilation.program.sram_bytes, compilation.cycles, True
    if objective.minimize_sram:  # Points with less SRAM were tried and failed allocation.
        points = [point for point in points if point[0] > chosen[0]]
    records = [dict(zip(("sram_bytes", "cycles", "chosen"), p, strict=True)) for p in sorted([*points, chosen])]
    note = "The search's rough estimates of other schedules. Build with an SRAM budget for the full figures of one."
    columns = {"sram_bytes": "SRAM bytes", "cycles": "Estimated cycles", "chosen": "This build"}
    step = ceil_div(len(records), 8)
    rows = [record for index, record in enumerate(records) if index % step == 0 or record["chosen"]]
    figure = functools.partial(_render_chart, records)
    return Table("SRAM against cycles", note, records, columns, rows, "chart.html", figure)


def _render_chart(records: Sequence[Record]) -> Markup:
    from tvm_npu.explore import charts

    return charts.plot_pareto_front(records)
