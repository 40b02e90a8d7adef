"""Moves transposes across layout-agnostic operators, to where they cancel or are smallest.

Adjacent layout-agnostic operators form a group, which uses the axis order that minimizes the bytes transposed at its
boundary. This converts an NCHW network to NHWC.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Gather, Reshape, Transpose
from relay_patterns.shapes import Permutation, invert_permutation, permute_sequence


def requires_data_movement(shape: Sequence[int], order: Permutation) -> bool:
    """Return whether transposing `shape` by `order` is more than a reshape."""
    nontrivial_axes = [axis for axis in order if shape[axis] != 1]
    return nontrivial_axes != sorted(nontrivial_axes)


def propagate_transposes(graph: Graph) -> Graph:
    """Surround each operator whose axis order changes with transposes, which `simplify_graph` merges."""
    if not any(isinstance(node.op, Transpose) for node in graph.nodes):
        return graph
    search = _LayoutSearch(graph)
    search.optimize_orders()
    nodes = (new_node for node in graph.nodes for new_node in _permute_node(node, search.orders.get(node)))
    return replace(graph, nodes=tuple(nodes))


def _get_operands(node: Node) -> tuple[Tensor, ...]:
    return node.inputs[node.op.operand_slice]


def _get_rank(node: Node) -> int:
    return max((len(tensor.shape) for tensor in _get_operands(node)), default=0)


def _is_layout_agnostic(node: Node) -> bool:
    """Return whether `node` can change its axis order. Float nodes cannot: CPU transposes are slow."""
    if len(node.outputs) != 1 or any("float" in tensor.dtype for tensor in (*node.inputs, *node.outputs)):
        return False
    if isinstance(node.op, Gather) and len(node.inputs[1].shape) != 1:
        return False
    return _get_rank(node) > 1 and node.op.permute_axes(tuple(range(_get_rank(node)))) is not None


def _get_result_order(node: Node, order: Permutation) -> Permutation:
    retained_axes = [axis for axis in order if axis not in node.op.get_dropped_axes()]
    return tuple(sorted(retained_axes).index(axis) for axis in retained_axes)


class _LayoutSearch:
    """A local search for the axis order of each layout-agnostic node."""

    def __init__(self, graph: Graph) -> None:
        self.orders = {node: tuple(range(_get_rank(node))) for node in graph.nodes if _is_layout_agnostic(node)}
        self.producer = {node.outputs[0]: node for node in self.orders}
        self.transpose_roots: dict[
            Tensor, tuple[Tensor, Permutation]
        ] = {}  # The source and order of each transposed tensor.
        self.uses: dict[Tensor, list[tuple[Node | None, Permutation]]] = defaultdict(list)  # Keyed by root tensor.
        for node in graph.nodes:
            if isinstance(node.op, Transpose):
                root, order = self._get_root(node.inputs[0])
                self.transpose_roots[node.outputs[0]] = root, permute_sequence(order, node.op.axes)
                continue
            for tensor in node.inputs:
                follows_node_order = (
                    node in self.orders and tensor in _get_operands(node) and len(tensor.shape) == _get_rank(node)
                )
                self._add_use(tensor, node if follows_node_order else None)
        for tensor in graph.results:
            self._add_use(tensor, None)

    def _get_root(self, tensor: Tensor) -> tuple[Tensor, Permutation]:
        return self.transpose_roots.get(tensor) or (tensor, tuple(range(len(tensor.shape))))

    def _add_use(self, tensor: Tensor, user: Node | None) -> None:
        root, order = self._get_root(tensor)
        if root.data is None:
            self.uses[root].append((user, order))

    def _get_stored_order(self, root: Tensor) -> Permutation:
        node = self.producer.get(root)
        return _get_result_order(node, self.orders[node]) if node else tuple(range(len(root.shape)))

    def _get_required_orders(self, root: Tensor) -> list[Permutation]:
        return [permute_sequence(order, self.orders[user]) if user else order for user, order in self.uses[root]]

    def _count_transposed_bytes(self, root: Tensor) -> int:
        """Return the bytes that are transposed between the producer of `root` and its users."""
        orders = {
            tuple(axis for axis in order if root.shape[axis] != 1)
            for order in (self._get_stored_order(root), *self._get_required_orders(root))
        }
        return (len(orders) - 1) * root.nbytes

    def _find_groups(self) -> list[list[Node]]:
        group_of = {node: [node] for node in self.orders}
        for node in self.orders:
            for tensor in _get_operands(node):
                other = self.producer.get(tensor)
                if (
                    other
                    and _get_rank(other) == len(tensor.shape) == _get_rank(node)
                    and group_of[other] is not group_of[node]
                ):
                    small, large = sorted((group_of[node], group_of[other]), key=len)
                    large += small
                    group_of.update(dict.fromkeys(small, large))
        return list({id(group): group for group in group_of.values()}.values())

    def optimize_orders(self) -> None:
        groups = self._find_groups()
        while sum(self._optimize_group(group) for group in groups):
            pass

    def _optimize_group(self, group: Sequence[Node]) -> bool:
        current = self.orders[group[0]]
        inputs = [self._get_root(tensor) for node in group for tensor in _get_operands(node) if tensor.data is None]
        outputs = [node.outputs[0] for node in group]
        candidates = [
            permute_sequence(invert_permutation(order), self._get_stored_order(root)) for root, order in inputs
        ]
        candidates += [order for tensor in outputs for order in self._get_required_orders(tensor)]
        affected_roots = {*outputs, *(root for root, _ in inputs)}

        def evaluate_order(order: Permutation) -> int:
            self.orders.update(dict.fromkeys(group, order))
            return sum(map(self._count_transposed_bytes, affected_roots))

        valid_orders = [
            order
            for order in dict.fromkeys([current, *candidates])
            if len(order) == len(current) and all(node.op.permute_axes(order) for node in group)
        ]
        best = min(valid_orders, key=evaluate_order)
        self.orders.update(dict.fromkeys(group, best))
        return best != current


def _permute_node(node: Node, order: Permutation | None) -> Iterator[Node]:
    if order is None or order == tuple(sorted(order)):
        yield node
        return
    inputs = list(node.inputs)
    for index in range(len(inputs))[node.op.operand_slice]:
        tensor = inputs[index]
        if tensor.size > 1 or len(tensor.shape) == len(order):
            expanded = replace(tensor, shape=(1,) * (len(order) - len(tensor.shape)) + tensor.shape, data=None)
            inputs[index] = replace(expanded, shape=permute_sequence(expanded.shape, order))
            yield Node(Reshape(expanded.shape), (tensor,), (expanded,))
            yield Node(Transpose(order), (expanded,), (inputs[index],))
    op, [output], result_order = node.op.permute_axes(order), node.outputs, _get_result_order(node, order)
    assert op
    result = replace(output, shape=permute_sequence(output.shape, result_order))
    yield Node(op, tuple(inputs), (result,))
    yield Node(Transpose(invert_permutation(result_order)), (result,), (output,))
