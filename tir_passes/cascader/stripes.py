"""Orders the stripes of a cascade on demand: each runs only when a later layer needs its rows."""

import bisect
import heapq
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tir_passes.cascader.dataflow import Dataflow, DataflowNode, Operand
from tir_passes.cascader.plan import Cascade
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import Layer
from tir_passes.te.access import can_split_at, get_input_position


class _Traversal(NamedTuple):
    """A layer whose rows are numbered in traversal order."""

    node: DataflowNode
    is_bottom_up: bool

    def to_physical_rows(self, rows: range) -> range:
        return range(self.node.height - rows.stop, self.node.height - rows.start) if self.is_bottom_up else rows

    def get_accessed_rows(self, operand: Operand, rows: range) -> tuple[int, int]:
        rows = self.to_physical_rows(rows)
        start, end = self.node.get_accessed_rows(operand, rows.start, rows.stop)
        return (
            (operand.row_layout.row_count - end, operand.row_layout.row_count - start)
            if self.is_bottom_up
            else (start, end)
        )

    def get_written_rows(self, rows: range) -> tuple[int, int]:
        return self.get_accessed_rows(self.node.writes[0], rows) if self.node.writes else (0, 1)


def interleave_stripes(dataflow: Dataflow, cascade: Cascade, is_bottom_up: bool) -> list[tuple[int, range]]:
    """Return (layer position, rows) for each stripe, in execution order."""
    [config, *others], height = cascade.configs, dataflow.nodes[cascade.start].height
    if not others and (config.height if config else 1) >= height:
        return [(cascade.start, range(height))]
    traversals = {
        position: _Traversal(dataflow.nodes[position], is_bottom_up) for position in range(cascade.start, cascade.end)
    }
    readers = {
        producer: next(
            (
                consumer
                for write in traversal.node.writes
                for consumer in write.row_layout.readers
                if producer < consumer < cascade.end
            ),
            None,
        )
        for producer, traversal in traversals.items()
    }
    stripes: dict[int, list[range]] = {}
    for position, config in zip(reversed(traversals), reversed(cascade.configs), strict=True):
        reader, height = readers[position], config.height if config else 1
        required_counts = (
            _count_required_rows(traversals[position], traversals[reader], stripes[reader]) if reader else []
        )
        stripes[position] = _split_into_stripes(traversals[position], height, required_counts)
    return [
        (position, traversals[position].to_physical_rows(rows))
        for position, rows in _schedule_stripes(traversals, stripes, readers)
    ]


def _schedule_stripes(
    traversals: Mapping[int, _Traversal], stripes: Mapping[int, Sequence[range]], readers: Mapping[int, int | None]
) -> list[tuple[int, range]]:
    # The first buffer row that each stripe writes, followed by a sentinel beyond all rows.
    first_rows = {
        p: [*(traversal.get_written_rows(rows)[0] for rows in stripes[p]), 1 << 60]
        for p, traversal in traversals.items()
    }
    # Earlier writers of the output are dependencies too, to preserve the order of writes to a buffer.
    sources = {
        p: [
            (operand, writers)
            for operand in (*traversal.node.reads, *traversal.node.writes)
            if (writers := [w for w in operand.row_layout.writers if w in traversals and w < p])
        ]
        for p, traversal in traversals.items()
    }
    emitted_counts = dict.fromkeys(traversals, 0)
    order: list[tuple[int, range]] = []

    def emit_next_stripe(position: int) -> None:
        rows = stripes[position][emitted_counts[position]]
        dependencies = [
            (writer, traversals[position].get_accessed_rows(operand, rows)[1], operand.row_layout.row_count)
            for operand, writers in sources[position]
            for writer in writers
        ]
        # Advance the writer with the lowest progress, so that shared inputs are freed incrementally.
        while pending := [
            (first_rows[w][emitted_counts[w]] / row_count, w)
            for w, end, row_count in dependencies
            if first_rows[w][emitted_counts[w]] < end
        ]:
            emit_next_stripe(min(pending)[1])
        order.append((position, rows))
        emitted_counts[position] += 1

    def compute_progress(position: int) -> list[tuple[float, int, int]]:
        traversal = traversals[position]
        row_count = traversal.node.writes[0].row_layout.row_count if traversal.node.writes else 1
        return [
            (traversal.get_written_rows(rows)[1] / row_count, position, i) for i, rows in enumerate(stripes[position])
        ]

    sinks = [position for position, reader in readers.items() if reader is None]
    remaining = ((0.0, p, i) for p in traversals for i in range(len(stripes[p])))  # Rows that only later cascades read.
    for _, position, index in itertools.chain(heapq.merge(*map(compute_progress, sinks)), remaining):
        if emitted_counts[position] == index:
            emit_next_stripe(position)
    return order


def _split_into_stripes(traversal: _Traversal, height: int, required_counts: Sequence[int]) -> list[range]:
    """Return stripes aligned to `required_counts`, so that no row is produced before it is needed."""
    layer, row_count = traversal.node.layer, traversal.node.height
    if height >= row_count or not isinstance(layer, Layer | InputLayer):
        return [range(row_count)]

    def to_physical_row(boundary: int) -> int:
        return row_count - boundary if traversal.is_bottom_up else boundary

    first_height = (
        max((end for end in required_counts if end <= height), default=(required_counts[0] - 1) % height + 1)
        if required_counts
        else height
    )
    if isinstance(layer, InputLayer):
        return [range(*ends) for ends in itertools.pairwise([0, *range(first_height, row_count, height), row_count])]
    if layer.window.upscale and get_input_position(layer.window, 0, to_physical_row(first_height), 0) % 2:
        first_height += 1 if first_height < height else -1
    boundaries = [
        position
        for position in range(first_height, row_count, height)
        if can_split_at(layer, 0, to_physical_row(position))
    ]
    return [range(start, end) for start, end in itertools.pairwise([0, *boundaries, row_count])]


def _count_required_rows(writer: _Traversal, reader: _Traversal, stripes: Sequence[range]) -> list[int]:
    """Return how many writer rows each of the reader's first stripes needs, omitting none and all."""
    read = next(operand for operand in reader.node.reads if operand.row_layout is writer.node.writes[0].row_layout)
    rows = range(writer.node.height)
    ends = (reader.get_accessed_rows(read, stripe)[1] for stripe in stripes[:16])
    counts = (bisect.bisect_left(rows, end, key=lambda y: writer.get_written_rows(range(y, y + 1))[0]) for end in ends)
    return [count for count in counts if 0 < count < len(rows)]
