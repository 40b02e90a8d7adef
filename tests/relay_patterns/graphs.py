"""Random graphs of layout operators, with NumPy as their reference."""

import numpy as np

from relay_patterns.ir.graph import Graph, GraphBuilder, State, make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Concatenate, Gather, Pad, Reshape, Slice, Tile, Transpose

_NUMPY_REFERENCES = {
    Reshape: lambda op, x: x.reshape(op.shape),
    Transpose: lambda op, x: x.transpose(op.axes),
    Slice: lambda op, x: x[np.ix_(*op.ranges)],
    Concatenate: lambda op, *parts: np.concatenate(parts, op.axis),
    Pad: lambda op, x: np.pad(x, op.padding, constant_values=op.value),
    Tile: lambda op, x: np.tile(x, op.repeats),
    Gather: lambda op, x, indices: x.take(indices, op.axis, mode="clip"),
}


def evaluate_graph(graph, runs):
    """Yield the outputs of consecutive `runs`, computed with NumPy."""
    state = {state.current: state.initial for state in graph.states}
    for inputs in runs:
        values = state | dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            values[node.outputs[0]] = _NUMPY_REFERENCES[type(node.op)](
                node.op, *(values.get(x, x.data) for x in node.inputs)
            )
        state = {s.current: values.get(s.next, s.next.data) for s in graph.states}
        yield [values.get(x, x.data) for x in graph.outputs]


def generate_random_graph(seed, size=10, cpu_op_rate=0.1):
    """Return a graph with two states. Outputs may be inputs, constants or duplicates; dynamic gathers use the CPU."""
    rng, builder = np.random.default_rng(seed), GraphBuilder()
    dtype = str(rng.choice(["int8", "int8", "uint8", "int16", "int32"]))
    shape = (*rng.integers(1, 6, rng.integers(1, 4)).tolist(), int(rng.choice([1, 3, 4, 8, 16])))

    def generate_values():
        return rng.integers(0, 100, shape).astype(dtype)

    def pick_recent(items):
        return items[-min(int(rng.geometric(0.4)), len(items))]

    x, first, second = (Tensor(name, shape, dtype) for name in ("x", "first", "second"))
    indices = Tensor("indices", (3,), "int8")
    tensors = [make_constant(generate_values()), first, second, x]
    for index in range(size):
        y = pick_recent([tensor for tensor in tensors if tensor.size < 3000])
        rank = len(y.shape)
        axis = int(rng.integers(rank))
        compatible = [
            t for t in tensors if np.delete(y.shape, axis).tolist() == [*t.shape[:axis], *t.shape[axis + 1 :]]
        ]
        compatible = [t for t in compatible if len(t.shape) == rank]
        factor = int(rng.choice([n for n in (1, 2, 3, 4) if y.shape[axis] % n == 0]))
        steps = rng.choice([1, 1, 1, 2, -1], rank).tolist()
        choices = [
            (Reshape((*y.shape[:axis], factor, y.shape[axis] // factor, *y.shape[axis + 1 :])[: rank + 1]), y),
            (Reshape(y.shape[::-1] if rank < 4 else (y.shape[0], y.size // y.shape[0])), y),
            (Transpose(tuple(rng.permutation(rank).tolist())), y),
            (Transpose(tuple(rng.permutation(rank).tolist())), y),
            (
                Slice.from_index(
                    y.shape,
                    [slice(min(1, n - 1) if s > 0 else None, None, s) for n, s in zip(y.shape, steps, strict=True)],
                ),
                y,
            ),
            (Concatenate(axis), y, pick_recent(compatible)),
            (Concatenate(axis), pick_recent(compatible), y, pick_recent(compatible)),
            (Pad(tuple(map(tuple, rng.choice([0, 0, 0, 1, 2], (rank, 2)).tolist())), 9), y),
            (Tile(tuple(rng.choice([1, 1, 1, 2, 3], rank).tolist())), y),
            (Gather(axis), y, make_constant(rng.integers(0, y.shape[axis], y.shape[axis]))),
        ]
        op, *args = (Gather(axis), y, indices) if rng.random() < cpu_op_rate else choices[rng.integers(len(choices))]
        tensors.append(builder.apply_op(op, *args, name=f"t{index}"))

    def add_next_state(name):
        y = rng.choice(np.array([tensor for tensor in tensors if tensor.size >= x.size], object))
        flat = builder.apply_op(Reshape((y.size,)), y, name=name)
        return builder.apply_op(
            Reshape(shape), builder.apply_op(Slice((y.size - x.size,), (x.size,), (1,)), flat, name=name), name=name
        )

    states = (
        State(first, add_next_state("first'"), generate_values()),
        State(second, add_next_state("second'"), generate_values()),
    )
    outputs = (tensors[-1], pick_recent(tensors), tensors[rng.integers(len(tensors))])
    return Graph((x, indices), outputs, tuple(builder.nodes), states)
