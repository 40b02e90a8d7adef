"""Views of a partition: the graph, and the fallback reasons of each CPU operator."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.operator import Reason
from relay_patterns.ir.tensor import Tensor
from relay_patterns.partition import Partition
from tvm_npu.explore import text
from tvm_npu.explore.layout import Layout, compute_layout
from tvm_npu.explore.source_operators import get_op_name, get_source_operators
from tvm_npu.explore.views import Record, Table, View, render_heading

_ATTRIBUTES_SHOWN = {"size", "stride", "dilation", "padding", "axis", "axes"}


def assign_layer_numbers(partition: Partition) -> dict[str, int]:
    """Number the layers from 1 in graph order. Nodes from one source operator share a name and a number."""
    return {name: number for number, name in enumerate(dict.fromkeys(node.name for node in partition.nodes), 1)}


def summarize_partition(partition: Partition) -> str:
    npu_op_count = sum(len(region.nodes) for region in partition.regions)
    if not partition.reasons:
        return f"Everything runs on the NPU: {text.format_count(npu_op_count, 'operator')}."
    regions = text.format_count(len(partition.regions), "region")
    return (
        f"{text.format_count(npu_op_count, 'operator')} on the NPU in {regions}, "
        f"and {len(partition.reasons):,} on the CPU."
    )


class Box(NamedTuple):
    """A vertex of the drawing: an operator, or a model input, state or output."""

    kind: str  # npu, cpu, none (a reshape between CPU operators) or tensor
    label: str
    tensor: Tensor
    number: int | None = None
    node: Node | None = None
    reasons: Sequence[Reason] = ()

    @property
    def attributes(self) -> Record:
        fields = dataclasses.fields(self.node.op) if self.node else ()
        return {f.name: getattr(self.node.op, f.name) for f in fields if self.node and f.name in _ATTRIBUTES_SHOWN}


class Drawing(NamedTuple):
    boxes: list[Box]
    bands: list[tuple[str, str]]  # The kind and label of each band.
    layout: Layout


def _draw_graph(partition: Partition, records: Sequence[Record]) -> Drawing:
    graph = partition.graph
    boxes = [Box("tensor", "input" if x in graph.inputs else "state", x) for x in graph.parameters]
    groups = [("tensor", "", len(boxes))]
    for region, group in itertools.groupby(zip(graph.nodes, records, strict=True), lambda pair: pair[1]["region"]):
        group_boxes = [
            Box(
                row["processor"].lower(),
                row["operator"],
                node.outputs[0],
                row["number"],
                node,
                partition.reasons.get(node, ()),
            )
            for node, row in group
        ]
        operator_count = sum(box.kind != "none" for box in group_boxes)
        label = f"{region or 'CPU'} · {text.format_count(operator_count, 'operator')}" if operator_count else ""
        groups.append(("npu" if region else "cpu" if operator_count else "tensor", label, len(group_boxes)))
        boxes += group_boxes
    producers = {x: index for index, box in enumerate(boxes) for x in (box.node.outputs if box.node else [box.tensor])}
    reads = [box.node.inputs if box.node else () for box in boxes] + [(x,) for x in graph.outputs]
    boxes += [Box("tensor", "output", x) for x in graph.outputs]
    groups = [group for group in (*groups, ("tensor", "", len(graph.outputs))) if group[2]]
    predecessors = [list(dict.fromkeys(producers[x] for x in tensors if x in producers)) for tensors in reads]
    bands = [band for band, (_, _, count) in enumerate(groups) for _ in range(count)]
    floating = range(1, len(graph.parameters))  # Inputs and states after the first are drawn next to their consumers.
    return Drawing(boxes, [group[:2] for group in groups], compute_layout(predecessors, bands, floating))


def build_operators_table(partition: Partition, source_operators: Mapping[str, str]) -> Table:
    numbers = assign_layer_numbers(partition)
    regions = {node: region.name for region in partition.regions for node in region.nodes}
    records = [
        {
            "number": numbers[node.name],
            "name": node.name,
            "operator": source_operators[node.name],
            "op": get_op_name(node),
            "processor": "NPU" if node in regions else "CPU" if node in partition.reasons else "none",
            "region": regions.get(node),
            "shape": text.format_shape(result.shape),
            "dtype": result.dtype,
            "scale": result.quantization and result.quantization.scale,
            "zero_point": result.quantization and result.quantization.zero_point,
        }
        for node in partition.nodes
        for result in node.outputs[:1]
    ]
    columns = {
        "number": "#",
        "name": "Layer",
        "operator": "Operator",
        "processor": "Runs on",
        "shape": "Shape",
        "dtype": "Type",
    }
    figure = functools.partial(_draw_graph, partition, records)
    return Table(
        "What runs where", summarize_partition(partition), records, columns, template="graph.html", figure=figure
    )


class Fallbacks(Table):
    """CPU operators grouped by reason, since one model change often offloads a whole group."""

    def __init__(self, partition: Partition, source_operators: Mapping[str, str]) -> None:
        numbers = assign_layer_numbers(partition)
        records: list[Record] = []
        boxes = {node: index for index, node in enumerate(partition.nodes, len(partition.graph.parameters))}
        # Each record is paired with the index of its box in the drawing.
        groups: dict[Reason, list[tuple[int, Record]]] = defaultdict(list)
        for node, reasons in partition.reasons.items():
            records.append(
                {
                    "number": numbers[node.name],
                    "name": node.name,
                    "operator": source_operators[node.name],
                    "op": get_op_name(node),
                    "reasons": [str(reason) for reason in reasons],
                    "remedies": list(dict.fromkeys(reason.remedy for reason in reasons)),
                }
            )
            for reason in dict.fromkeys(reasons):
                groups[reason].append((boxes[node], records[-1]))
        self.groups = groups
        note = "Their time is not in the cycle estimates." if records else "Nothing falls back to the CPU."
        super().__init__("Operators on the CPU", note, records, {}, template="fallbacks.html")

    def render_lines(self, max_rows: int | None = None) -> Iterator[RenderableType]:
        yield from render_heading(self.title, self.note)
        for reason, rows in self.groups.items():
            names = [f"#{row['number']} {row['operator']} {text.truncate_name(row['name'])}" for _, row in rows]
            yield Padding(Text(text.escape_unprintable(str(reason)), "yellow"), (0, 2), expand=False)
            yield Padding(Text(f"Remedy: {reason.remedy}\n{', '.join(names)}"), (0, 4), expand=False)


class PartitionView(View):
    title = "Partition"

    def __init__(self, partition: Partition, imported: Graph) -> None:
        source_operators = get_source_operators(imported, partition.graph)
        self.operators = build_operators_table(partition, source_operators)
        self.fallbacks = Fallbacks(partition, source_operators)

    @property
    def parts(self) -> Sequence[Table]:
        return [self.operators, self.fallbacks] if self.fallbacks else [self.operators]

    def render_lines(self) -> Iterator[RenderableType]:
        for part in self.parts:
            yield from part.render_lines()
