"""Renders charts as inline SVG, with text in the page's colour and a tooltip on each shape."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, MultipleLocator, NullLocator

from tir_passes.cascader.plan import Allocation
from tir_passes.ir.views import Array
from tir_passes.memory.live_range import LiveRange
from tir_passes.support.integer_math import ceil_div
from tvm_npu.explore import text
from tvm_npu.explore.views import COLOURS, Record

_TEXT_COLOUR_PLACEHOLDER = "#010203"  # Replaced by currentColor in the SVG.
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 960, 76, 24, 34, 46  # In points, which become SVG pixels.
_PLOT_WIDTH = _WIDTH - _LEFT - _RIGHT
_CHARACTER_WIDTH = 6.6  # An upper estimate, in pixels, at the font size of the memory map labels.
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 12,
    "font.family": "sans-serif",
    "text.usetex": False,
    "text.parse_math": False,
    "legend.frameon": False,
    "axes.axisbelow": True,
    "axes.grid": False,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"), _TEXT_COLOUR_PLACEHOLDER
    ),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.major.pad": 6 for axis in "xy"},
    **{f"{axis}tick.{kind}.size": 0 for axis in "xy" for kind in ("major", "minor")},
}
_ALLOCATION_STYLES = {
    "input": ("inputs and outputs", COLOURS["output_stage"]),
    "output": ("inputs and outputs", COLOURS["output_stage"]),
    "tensor": ("tensors", COLOURS["mac"]),
    "rolling": ("rolling buffers", COLOURS["npu"]),
    "weights": ("weights", COLOURS["flash"]),
    "resident": ("resident weights", COLOURS["waiting"]),
    "state": ("state", COLOURS["dram"]),
}


class _Chart:
    def __init__(self, height: int) -> None:
        self.height = height
        self.figure = Figure(figsize=(_WIDTH / 72, height / 72))
        box = _LEFT / _WIDTH, _BOTTOM / height, _PLOT_WIDTH / _WIDTH, 1 - (_TOP + _BOTTOM) / height
        self.axes: Axes = self.figure.add_axes(box)
        self.axes.grid(axis="y", alpha=0.13)
        self.tooltips: list[str] = []

    def add_polygons(self, outlines: Sequence[Any], tooltips: Sequence[str], **style: Any) -> None:
        links = [str(len(self.tooltips) + index) for index in range(len(tooltips))]
        self.axes.add_collection(PolyCollection(outlines, urls=links, clip_on=False, **style))
        self.tooltips += tooltips

    def add_legend(self, colours: Mapping[str, str], alpha: float = 1.0) -> None:
        handles = [Patch(facecolor=colour, alpha=alpha, label=label) for label, colour in colours.items()]
        position: dict[str, Any] = {
            "loc": "lower left",
            "bbox_to_anchor": (0, 1.02),
            "borderaxespad": 0,
            "borderpad": 0.3,
        }
        self.axes.legend(handles=handles, ncols=max(1, len(handles)), handlelength=0.8, handletextpad=0.5, **position)

    def render_svg(self, label: str) -> Markup:
        buffer = io.StringIO()
        self.figure.savefig(buffer, format="svg", transparent=True)
        root = ElementTree.fromstring(buffer.getvalue().replace(_TEXT_COLOUR_PLACEHOLDER, "currentColor"))
        # Remove IDs, which would clash between charts, and references, which sanitizers drop.
        definitions = {f"#{element.attrib.pop('id')}": element for element in root.iter() if "id" in element.attrib}
        for element in list(root.iter()):
            element.tag, element.tail = element.tag.partition("}")[2], None
            element.attrib.pop("clip-path", None)
            link = element.attrib.pop("{http://www.w3.org/1999/xlink}href", "")
            if element.tag == "a":
                element.tag, element.attrib = "g", {"class": "tip"}
                ElementTree.SubElement(element, "title").text = self.tooltips[int(link)]
            elif element.tag == "use":
                transform = f"translate({element.attrib.pop('x')} {element.attrib.pop('y')})"
                element.tag, element.attrib = (
                    "path",
                    definitions[link].attrib | element.attrib | {"transform": transform},
                )
        for parent in root.findall(".//defs/.."):
            parent[:] = [child for child in parent if child.tag != "defs"]
        chart = ElementTree.Element("svg", {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": label})
        chart.attrib |= {"class": "chart", "fill": "currentColor"}
        chart.extend(root.findall("g"))
        return Markup(ElementTree.tostring(chart, encoding="unicode"))


@contextlib.contextmanager
def _create_chart(height: int) -> Iterator[_Chart]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser renders the text with its own fonts.
        yield _Chart(height)


def _configure_cycle_axis(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(5, integer=True))
    axis.set_major_formatter(EngFormatter(sep=""))
    axis.set_label_text("estimated cycles")


def _configure_byte_axis(axis: Axis, span: float) -> None:
    axis.set_major_locator(MultipleLocator(2 ** np.ceil(np.log2(max(span, 8) / 7))))
    axis.set_major_formatter(FuncFormatter(lambda value, _: text.format_size(value)))


def plot_cycles(records: Sequence[Record], bounds: Mapping[str, str]) -> Markup:
    with _create_chart(250) as chart:
        half_width = 0.4 if len(records) < 200 else 0.5
        bar_tops = [0] * len(records)
        for key, label in bounds.items():
            outlines, tooltips = [], []
            for index, record in enumerate(records):
                if record[key]:
                    x, low, high = record["number"], bar_tops[index], bar_tops[index] + record[key]
                    outlines.append(
                        [(x - half_width, low), (x - half_width, high), (x + half_width, high), (x + half_width, low)]
                    )
                    tooltips.append(
                        f"#{x} {text.truncate_name(record['name'])}\n{label}: {record[key]:,} of {record['cycles']:,}"
                    )
                    bar_tops[index] = high
            chart.add_polygons(outlines, tooltips, facecolors=COLOURS[key], linewidths=0)
        numbers = [record["number"] for record in records]
        chart.axes.set(xlim=(min(numbers) - 0.6, max(numbers) + 0.6), ylim=(0, 1.03 * max(1, *bar_tops)))
        chart.axes.set_xlabel("layer number")
        chart.axes.xaxis.set_major_locator(MaxNLocator(16, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        _configure_cycle_axis(chart.axes.yaxis)
        chart.add_legend({label: COLOURS[key] for key, label in bounds.items() if any(r[key] for r in records)})
        return chart.render_svg("Estimated cycles of each layer")


def _compute_live_range_polygon(live_range: LiveRange, address: int, times: Array) -> Array:
    """Return a step polygon that encloses `live_range`, with at most 300 steps, which exceeds the resolution."""
    live_steps = np.flatnonzero(live_range.low < live_range.high)
    starts = np.arange(0, len(live_steps), ceil_div(len(live_steps), 300))
    edges = times[live_range.start + np.append(live_steps[starts], live_steps[-1] + 1)]

    def trace_boundary(levels: Array) -> Array:
        changes = np.flatnonzero(np.diff(levels, prepend=-1))
        xs = np.repeat(np.append(edges[changes], edges[-1]), 2)[1:-1]
        return np.stack([xs, address + np.repeat(levels[changes], 2)], 1)

    low, high = (
        np.minimum.reduceat(live_range.low[live_steps], starts),
        np.maximum.reduceat(live_range.high[live_steps], starts),
    )
    return np.concatenate([trace_boundary(high), trace_boundary(low)[::-1]])


def _find_label_position(
    live_range: LiveRange, times: Array, x_scale: float, y_scale: float
) -> tuple[float, float, int] | None:
    """Return the centre and character capacity of the widest one-line box at the middle of `live_range`."""
    middle = (
        int(np.searchsorted(times, (times[live_range.start] + times[live_range.end]) / 2, "right"))
        - 1
        - live_range.start
    )
    y, half_height = (live_range.low[middle] + live_range.high[middle]) / 2, 7 / y_scale
    outside = np.flatnonzero((live_range.low > y - half_height) | (live_range.high < y + half_height))
    first = max(outside[outside <= middle], default=-1) + 1
    end = min(outside[outside >= middle], default=len(live_range.low))
    left, right = times[live_range.start + first], times[live_range.start + end]
    max_characters = int(((right - left) * x_scale - 6) / _CHARACTER_WIDTH)
    return ((left + right) / 2, y, max_characters) if max_characters >= 6 else None


def plot_memory_map(
    name: str,
    allocations: Sequence[tuple[int, Allocation]],
    size: int,
    peak_step: int,
    times: Array,
    layer_labels: Mapping[float, str],
) -> Markup:
    """Plot each allocation at its address. `times` holds the x coordinate at which each step starts."""
    with _create_chart(340) as chart:
        axes, y_limit = chart.axes, 1.1 * size
        allocations = [
            (address, allocation)
            for address, allocation in allocations
            if (allocation.live_range.low < allocation.live_range.high).any()
        ]
        colours = [_ALLOCATION_STYLES[allocation.kind][1] for _, allocation in allocations]
        chart.add_polygons(
            [_compute_live_range_polygon(allocation.live_range, address, times) for address, allocation in allocations],
            [
                f"{text.truncate_name(t.name, 80)}\n{t.kind}, {t.live_range.size:,} bytes at {t.address.offset:,}"
                for _, t in allocations
            ],
            facecolors=[(colour, 0.42) for colour in colours],
            edgecolors=colours,
            linewidths=0.6,
        )
        scales = _PLOT_WIDTH / times[-1], (chart.height - _TOP - _BOTTOM) / y_limit
        for address, allocation in allocations:
            if position := _find_label_position(allocation.live_range, times, *scales):
                x, y, max_characters = position
                label = text.truncate_name(allocation.name, min(max_characters, 40))
                if max_characters >= 14 or not label.startswith(
                    "…"
                ):  # Omit a label that is truncated to a few characters.
                    axes.text(x, address + y, label, ha="center", va="center", size=10.5)

        start, end = times[peak_step : peak_step + 2]
        peak = (start + end) / 2
        axes.axhline(size, color=COLOURS["mark"], linewidth=1, dashes=(4, 3))
        axes.axvspan(start, end, 0, 1 / 1.1, color=COLOURS["mark"], alpha=0.14, zorder=0)
        axes.plot(peak, size, color=COLOURS["mark"], marker="o", markersize=7)
        align = "left" if peak < times[-1] / 8 else "right" if peak > times[-1] * 7 / 8 else "center"
        label = f"peak: {size:,} bytes"
        axes.annotate(label, (peak, size), (0, 8), textcoords="offset points", ha=align, weight="bold")

        ticks: dict[float, str] = {}
        next_free_x = 0.0
        for start, label in layer_labels.items():
            end = start * scales[0] + 8 * len(label)
            if next_free_x <= start * scales[0] and end <= _PLOT_WIDTH + _RIGHT:
                ticks[start], next_free_x = label, end + 18
        axes.set_xticks(list(ticks), list(ticks.values()), ha="left")
        axes.set(xlim=(0, times[-1]), ylim=(0, y_limit), xlabel=f"{name} in use, by layer number")
        _configure_byte_axis(axes.yaxis, y_limit)
        kinds = {allocation.kind for _, allocation in allocations}
        chart.add_legend(dict(style for kind, style in _ALLOCATION_STYLES.items() if kind in kinds), 0.7)
        return chart.render_svg(f"The map of {name} over time")


def _configure_trade_off_axes(chart: _Chart, points: Sequence[tuple[int, int]]) -> None:
    axes = chart.axes
    min_sram, max_sram = min(sram for sram, _ in points), max(sram for sram, _ in points)
    if min_sram and max_sram > 8 * min_sram:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_locator(LogLocator(2, numticks=12))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: text.format_size(value)))
        # Start below a power of two, so that the first tick label clears the labels of the other axis.
        axes.set_xlim(2 ** np.floor(np.log2(min_sram)) / 1.4, max_sram * 1.2)
    else:
        axes.set_xlim(0, 1.08 * max_sram + 1)
        _configure_byte_axis(axes.xaxis, max_sram)
    axes.set(ylim=(0, 1.18 * max(cycles for _, cycles in points) + 1), xlabel="SRAM")
    _configure_cycle_axis(axes.yaxis)


def plot_pareto_front(records: Sequence[Record]) -> Markup:
    with _create_chart(270) as chart:
        axes = chart.axes
        [chosen] = [(r["sram_bytes"], r["cycles"]) for r in records if r["chosen"]]
        others = [(r["sram_bytes"], r["cycles"]) for r in records if not r["chosen"]]
        _configure_trade_off_axes(chart, [chosen, *others])
        axes.plot(*np.reshape(others, (-1, 2)).T, color=COLOURS["mac"], drawstyle="steps-post", marker=".")
        axes.plot(*chosen, color=COLOURS["mark"], marker="o", markersize=10)
        chart.add_legend(
            {
                "other schedules, as the search estimates them": COLOURS["mac"],
                f"this build: {text.format_size(chosen[0])}, {chosen[1]:,} cycles": COLOURS["mark"],
            }
        )
        return chart.render_svg("Estimated cycles against SRAM")


def plot_comparison(series: Mapping[str, Sequence[tuple[int, int]]]) -> Markup:
    palette = [COLOURS[key] for key in ("mac", "flash", "npu", "output_stage", "dram", "waiting")]
    with _create_chart(290) as chart:
        _configure_trade_off_axes(chart, [point for points in series.values() for point in points])
        colours = dict(zip(series, palette, strict=False))
        for label, points in series.items():
            chart.axes.plot(*zip(*points, strict=True), color=colours[label], marker="o", markersize=8, linestyle="")
        chart.add_legend(colours)
        return chart.render_svg("Estimated cycles against SRAM, for each build")
