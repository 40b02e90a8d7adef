"""The graph drawing of long unrolled loops."""

import itertools

import pytest

from tvm_npu.explore.layout import BOX_WIDTH, compute_layout


def make_loop(step_count):
    """Each step reads the input and the step before, and passes its result through a reshape to a concatenation."""
    predecessors, state, results = [[]], 0, []
    for _ in range(step_count):
        start = len(predecessors)
        predecessors += [[0], [state], [start, start + 1], [start + 2]]
        state = start + 2
        results.append(start + 3)
    return [*predecessors, results]


def make_nested_skips(depth):
    return [[], *([i] for i in range(depth)), *([depth + i, depth - i - 1] for i in range(depth))]


@pytest.mark.parametrize(
    ("predecessors", "max_width"), [(make_loop(600), 4 * BOX_WIDTH), (make_nested_skips(100), 8 * BOX_WIDTH)]
)
def test_long_graph_is_narrow_without_overlap(monkeypatch, predecessors, max_width):
    monkeypatch.setattr("tvm_npu.explore.layout._MAX_LANE_VERTICES", 3000)
    layout = compute_layout(predecessors, [0] * len(predecessors), range(0))
    assert layout.width <= max_width
    tops = [y for _, y in layout.boxes]
    assert all(tops[source] < tops[target] for target, sources in enumerate(predecessors) for source in sources)
    for (y, x), (next_y, next_x) in itertools.pairwise(sorted((y, x) for x, y in layout.boxes)):
        assert y < next_y or x + BOX_WIDTH < next_x
