"""Random graphs of copies, states and CPU operators, compiled and simulated."""

import numpy as np
import pytest

from relay_patterns.dialect import to_relax
from relay_patterns.ir.graph import Graph, GraphBuilder, State
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Concatenate, Slice
from tests.models import assert_outputs_equal
from tests.relay_patterns.graphs import evaluate_graph, generate_random_graph
from tvm_npu import build
from tvm_npu.runtime.executor import generate_random_inputs


def assert_runs_agree(graph, accelerator="ethos-u55-128", **options):
    built, runs = build(to_relax(graph), accelerator, **options), generate_random_inputs(graph.inputs, 4, seed=0)
    for inputs, expected in zip(runs, evaluate_graph(graph, runs), strict=True):
        assert_outputs_equal(built.run(*inputs), expected)


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed):
    accelerator = ["ethos-u55-64", "ethos-u55-256", "ethos-u65-512"][seed % 3]
    assert_runs_agree(
        generate_random_graph(seed, size=4 + seed % 9), accelerator, optimise=["Performance", "Size"][seed % 2]
    )


def test_swapped_shifted_and_unchanged_states():
    builder = GraphBuilder()
    x, a, b, line, fixed = (Tensor(name, (4, 8), "int8") for name in ("x", "a", "b", "line", "fixed"))
    shifted = builder.apply_op(
        Slice((1, 0), (4, 8), (1, 1)), builder.apply_op(Concatenate(0), line, x, name="joined"), name="shifted"
    )
    pairs = (a, b), (b, a), (line, shifted), (fixed, fixed)
    states = tuple(State(*pair, np.full((4, 8), i, np.int8)) for i, pair in enumerate(pairs))
    assert_runs_agree(Graph((x,), (a, b, line, fixed), tuple(builder.nodes), states))
