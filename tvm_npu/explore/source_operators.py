"""Names each layer by the operators of the user's model, which the compiler may have split, merged or tabulated."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from relay_patterns.ir.fixed_point import enumerate_dtype_values
from relay_patterns.ir.graph import Graph, Node
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.tables.table import Table
from relay_patterns.qdq.quantized_type import QuantizedType
from tir_passes.ir.views import Array
from tvm_npu.frontends.tflite import file

_MAX_MERGED_NAMES = 4
# In LSB of the result. An activation that is composed of quantized operators rounds several times.
_MAX_ACTIVATION_ERROR = 3
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {  # Of equally close functions, the first wins.
    "requantize": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: x.clip(0, 6),
    "abs": np.abs,
    "neg": np.negative,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "hard_swish": lambda x: x * (x + 3).clip(0, 6) / 6,
    "hard_sigmoid": lambda x: (x + 3).clip(0, 6) / 6,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "exp": np.exp,
    "square": np.square,
    "sqrt": lambda x: np.sqrt(x.clip(0)),
}


def get_op_name(node: Node) -> str:
    return node.op.name.removeprefix("qnn.")


def get_source_operators(imported: Graph, simplified: Graph) -> dict[str, str]:
    """Return the operator label of each node name in `simplified`, which derives from `imported`."""
    codes = _read_tflite_codes(imported)
    producers = {tensor.name: node for node in imported.nodes for tensor in node.outputs}
    nodes_by_name: dict[str, list[Node]] = defaultdict(list)
    for node in simplified.nodes:
        nodes_by_name[node.name].append(node)

    def get_label(node: Node) -> str:
        if not isinstance(node.op, Table):
            return codes.get(node.name) or get_op_name(node)
        merged = dict.fromkeys(_trace_merged_nodes(node.name, node.inputs[0], producers))
        names = list(dict.fromkeys(codes.get(x.name) or _identify_table(x) or get_op_name(x) for x in merged))
        if len(names) == 1:
            return names[0]
        return _identify_table(node) or " + ".join(names[-_MAX_MERGED_NAMES:]) or get_op_name(node)

    return {
        name: " + ".join(dict.fromkeys(map(get_label, [node for node in nodes if not node.op.is_view] or nodes)))
        for name, nodes in nodes_by_name.items()
    }


def _read_tflite_codes(graph: Graph) -> dict[str, str]:
    """Return the TFLite operator of each node name."""
    if not graph.tflite:
        return {}
    model = file.parse_model(graph.tflite)
    main = model.subgraphs[0]
    output_codes = {
        main.tensors[index].name: file.get_operator_code(model, operator).lower()
        for operator in main.operators
        for index in operator.outputs
    }
    # An intermediate result has the name of the operator's output and a suffix.
    return {
        node.name: code
        for node in graph.nodes
        if (code := output_codes.get(node.name) or output_codes.get(node.name.rpartition("/")[0]))
    }


def _trace_merged_nodes(name: str, source: Tensor, producers: Mapping[str, Node]) -> Iterator[Node]:
    """Return the pointwise nodes between `source` and the tensor `name`, in execution order."""
    pending, visited = [name], dict[str, Node]()
    for current in pending:
        node = producers.get(current)
        if node and current not in visited and (node.op.is_pointwise or node.op.is_view):
            visited[current] = node
            pending += [x.name for x in node.inputs if x.data is None and x.name != source.name]
    return (node for node in reversed(visited.values()) if not node.op.is_view)


def _identify_table(node: Node) -> str | None:
    """Return the name of the activation function whose values the table holds."""
    x, y, table = node.inputs[0], node.outputs[0], node.inputs[-1].data
    if not (isinstance(node.op, Table) and x.quantization and y.quantization and table is not None):
        return None
    input_type, output_type = QuantizedType.from_tensor(x), QuantizedType.from_tensor(y)
    inputs = input_type.dequantize_values(enumerate_dtype_values(x.dtype)).astype(np.float64)
    with np.errstate(all="ignore"):
        candidates = {name: function(inputs) for name, function in _ACTIVATIONS.items()}
        slope = output_type.dequantize_values(table[0]) / inputs[0]
        candidates["leaky_relu"] = np.where(inputs < 0, slope * inputs, inputs)
    errors = {
        name: np.abs(output_type.quantize_values(values) - table.astype(int)) for name, values in candidates.items()
    }
    best = min(errors, key=lambda name: errors[name].sum())
    return best if errors[best].max() <= _MAX_ACTIVATION_ERROR else None
