"""Layered graph layout in which each NPU region and each run of CPU operators is a horizontal band."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import fast_sugiyama
import numpy as np

BOX_WIDTH, BOX_HEIGHT = 232, 44  # In pixels.
_HORIZONTAL_GAP = 14  # Between adjacent boxes.
_EDGE_LANE_WIDTH = 2  # Of an edge that passes between two boxes.
_VIEWPORT_WIDTH = 760
_MAX_SEPARATE_INPUTS = 8  # The edges into a vertex with more inputs share one lane.
_MAX_LANE_VERTICES = 100_000  # Lanes can grow with the square of the graph, so further edges pass behind the boxes.
_SECTION_VERTICES = 1000  # The time of fast_sugiyama is quadratic, and its recursion overflows the stack at 40,000.
_ROW_PITCH, _BAND_GAP, _MARGIN = 62, 26, 14


class Layout(NamedTuple):
    boxes: list[tuple[int, int]]  # the top left corner of each vertex
    edges: str  # an SVG path
    bands: list[tuple[int, int]]  # The top and height of each band.
    width: int
    height: int
    box_width: int = BOX_WIDTH
    box_height: int = BOX_HEIGHT


def compute_layout(predecessors: Sequence[Sequence[int]], bands: Sequence[int], floating: range) -> Layout:
    """Lay out vertices sorted topologically and by band. `floating` vertices may leave their band."""
    rows = _assign_rows(predecessors, bands, floating)
    vertex_count = len(rows)
    edges = _split_long_edges(predecessors, rows)
    widths = [BOX_WIDTH] * vertex_count + [_EDGE_LANE_WIDTH] * (len(rows) - vertex_count)
    centres = _compress_centres(_compute_centres(edges, rows, widths), rows, widths)
    width = max(x + w // 2 for x, w in zip(centres, widths, strict=True)) + _MARGIN
    if centres[0] > width / 2:  # Mirror the layout, because a wide graph is initially scrolled to its left edge.
        centres = [width - x for x in centres]

    first_rows: dict[int, int] = {}
    for row, band in sorted(zip(rows[:vertex_count], bands, strict=True)):
        first_rows.setdefault(band, row)
    starts = set(first_rows.values())
    tops = list(itertools.accumulate(_ROW_PITCH + _BAND_GAP * (row in starts) for row in range(max(rows) + 1)))
    tops = [top - tops[0] + _MARGIN for top in tops]

    def format_edge_path(source: int, target: int) -> str:
        x0, y0, x1, y1 = centres[source], tops[rows[source]] + BOX_HEIGHT, centres[target], tops[rows[target]]
        middle = (y0 + y1) // 2
        line = f"V{y1}" if x0 == x1 else f"C{x0} {middle + 4} {x1} {middle - 6} {x1} {y1}"
        return f"M{x0} {y0}{line}" + (f"v{BOX_HEIGHT}" if target >= vertex_count else "m-3-4l3 4l3-4")

    limits = [*(max(0, tops[row] - _BAND_GAP - 4) for row in first_rows.values()), tops[-1] + BOX_HEIGHT + _MARGIN]
    return Layout(
        [(centres[vertex] - BOX_WIDTH // 2, tops[rows[vertex]]) for vertex in range(vertex_count)],
        "".join(itertools.starmap(format_edge_path, edges)),
        [(top, bottom - top) for top, bottom in itertools.pairwise(limits)],
        width,
        limits[-1],
    )


def _split_long_edges(predecessors: Sequence[Sequence[int]], rows: list[int]) -> list[tuple[int, int]]:
    """Split long edges at each row that they cross, and append the rows of the new vertices to `rows`.

    The edges from a vertex share one lane, as do those into a vertex with many inputs. That keeps a loop narrow.
    """
    edges = []
    # The vertices of each lane, outwards from its owner. The step is 1 below a source, and -1 above a target.
    lanes: dict[tuple[int, int], list[int]] = {}
    for target, sources in enumerate(predecessors):
        for source in sources:
            owner, other, step = (target, source, -1) if len(sources) > _MAX_SEPARATE_INPUTS else (source, target, 1)
            lane, length = lanes.setdefault((owner, step), [owner]), rows[target] - rows[source]
            while len(lane) < length and len(rows) < len(predecessors) + _MAX_LANE_VERTICES:
                edges.append((lane[-1], len(rows)) if step > 0 else (len(rows), lane[-1]))
                rows.append(rows[lane[-1]] + step)
                lane.append(len(rows) - 1)
            end = lane[min(length, len(lane)) - 1]
            edges.append((end, other) if step > 0 else (other, end))
    return edges


def _assign_rows(predecessors: Sequence[Sequence[int]], bands: Sequence[int], floating: range) -> list[int]:
    """Assign each vertex the row closest above its first consumer that its band allows."""
    rows: list[int] = []
    last_rows = {-1: -1}
    for vertex_predecessors, band in zip(predecessors, bands, strict=True):
        rows.append(1 + max([last_rows[band - 1], *(rows[source] for source in vertex_predecessors)]))
        last_rows[band] = max(last_rows.get(band, 0), rows[-1])
    max_rows: dict[int, int] = {}
    for vertex in reversed(range(len(rows))):
        if vertex in max_rows:
            rows[vertex] = max_rows[vertex] if vertex in floating else min(max_rows[vertex], last_rows[bands[vertex]])
        has_shared_lane = len(predecessors[vertex]) > _MAX_SEPARATE_INPUTS  # Its sources stay up, beside that lane.
        for source in predecessors[vertex]:
            max_row = rows[source] if has_shared_lane else rows[vertex] - 1
            max_rows[source] = min(max_rows.get(source, max_row), max_row)
    return rows


def _compute_centres(edges: list[tuple[int, int]], rows: Sequence[int], widths: Sequence[int]) -> list[int]:
    """Compact the columns of each section, which is a run of rows with about _SECTION_VERTICES vertices."""
    sections = ((np.cumsum(np.bincount(rows)) // _SECTION_VERTICES)[rows]).tolist()
    section_vertices: dict[int, list[int]] = defaultdict(list)
    section_edges: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for vertex, section in enumerate(sections):
        section_vertices[section].append(vertex)
    for source, target in edges:
        if sections[source] == sections[target] and rows[target] == rows[source] + 1:
            section_edges[sections[source]].append((source, target))
    centres, next_free_x = [0] * len(rows), [_MARGIN] * (max(rows) + 1)
    for section, vertices in section_vertices.items():
        x = 0
        for column in _assign_columns(vertices, section_edges[section]):
            x = max(x, *(next_free_x[rows[vertex]] + widths[vertex] // 2 for vertex in column))
            for vertex in column:
                centres[vertex] = max(x, next_free_x[rows[vertex]] + widths[vertex] // 2)
                next_free_x[rows[vertex]] = centres[vertex] + widths[vertex] // 2 + _HORIZONTAL_GAP
    return centres


def _assign_columns(vertices: Sequence[int], edges: list[tuple[int, int]]) -> list[list[int]]:
    """Order and align equal-sized vertices with fast_sugiyama, and return the columns from left to right."""
    columns: dict[tuple[int, float], list[int]] = defaultdict(list)
    for component, (positions, *_) in enumerate(fast_sugiyama.from_edges(edges) if edges else ()):
        for vertex, (x, _) in positions:
            columns[component, x].append(int(vertex))
    connected = {vertex for edge in edges for vertex in edge}
    return [*(columns[key] for key in sorted(columns)), *([vertex] for vertex in vertices if vertex not in connected)]


def _compress_centres(centres: list[int], rows: Sequence[int], widths: Sequence[int]) -> list[int]:
    """Limit the layout to the width of its widest row, since alignment shifts repeated blocks sideways."""
    by_row: dict[int, list[int]] = defaultdict(list)
    for vertex in sorted(range(len(rows)), key=centres.__getitem__):
        by_row[rows[vertex]].append(vertex)
    required_width = max(sum(widths[vertex] + _HORIZONTAL_GAP for vertex in row) for row in by_row.values()) + _MARGIN
    limit, end = (
        max(required_width, _VIEWPORT_WIDTH) - _MARGIN,
        max(x + w // 2 for x, w in zip(centres, widths, strict=True)),
    )
    if end <= limit:
        return centres
    compacted = [x * limit // end for x in centres]
    for row in by_row.values():
        left, right = _MARGIN, limit
        for vertex in row:
            compacted[vertex] = max(compacted[vertex], left + widths[vertex] // 2)
            left = compacted[vertex] + widths[vertex] // 2 + _HORIZONTAL_GAP
        for vertex in reversed(row):
            compacted[vertex] = min(compacted[vertex], right - widths[vertex] // 2)
            right = compacted[vertex] - widths[vertex] // 2 - _HORIZONTAL_GAP
    return compacted
