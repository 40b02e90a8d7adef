"""Parse an ONNX file, load its external data, and reject unsupported kinds of model."""

import math
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from relay_patterns import limits
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from tir_passes.support.errors import Refusal
from tir_passes.support.paths import is_file
from tvm_npu.frontends.common import MALFORMED_MESSAGE

SUPPORTED_OPSETS = range(10, 30)  # Opset 10 introduced quantization.
_DOMAIN_PREFIXES = {"": "", "ai.onnx": "", "com.microsoft": "com.microsoft."}
_SUPPORTED_DTYPES = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "float32")
_PROMOTED_DTYPES = {"int4": "int8", "uint4": "uint8"}
_QUANTIZED_CODES = ("QuantizeLinear", "DequantizeLinear", "QLinear", "QGemm")
_INTEGER_PRODUCT_CODES = ("ConvInteger", "MatMulInteger")
_QONNX_OP_TYPES = ("Quant", "IntQuant", "BipolarQuant", "FloatQuant", "Trunc", "MultiThreshold")
_QUANTIZATION_HINT = (
    "The NPU needs integer activations and weights. Quantize the float model with sample inputs:\n"
    "  onnxruntime.quantization.quantize_static('float.onnx', 'int8.onnx', a_calibration_reader, per_channel=True)"
)
_ATTENTION_HINT = "\nExport for opset 22 or lower, where attention consists of nodes that ONNX Runtime quantizes."
_RECURRENT_HINT = "\nThat skips GRU, LSTM and RNN nodes, so the model needs a linear layer before or after them."


def parse_model(data: bytes, directory: Path) -> onnx.ModelProto:
    """Parse `data`, and inline all external tensor data from `directory`."""
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise Refusal(f"This is not a complete ONNX model. {MALFORMED_MESSAGE}") from error
    if not model.graph.output:
        raise Refusal(f"The model has no outputs. {MALFORMED_MESSAGE}")
    limits.check_count("operators", len(model.graph.node), limits.MAX_OPERATORS)
    limits.check_count("constants", len(model.graph.initializer), limits.MAX_TENSORS)
    if model.functions:
        model = _inline_functions(model)
    for unused in ("functions", "training_info"):
        model.ClearField(unused)
    if any(graph.sparse_initializer for graph in iter_graphs(model.graph)):
        raise Refusal("The model has sparse constants. Export it with dense ones.")
    remaining_bytes = limits.MAX_FILE_BYTES - len(data)
    for tensor in (tensor for graph in iter_graphs(model.graph) for tensor in _iter_constant_tensors(graph)):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            remaining_bytes -= _load_external_data(tensor, directory, remaining_bytes)
    return model


def iter_graphs(graph: Any) -> Iterator[Any]:
    """Yield `graph`, which may be a function, and the subgraphs of its nodes at any depth."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for subgraph in [attribute.g] * attribute.HasField("g") + list(attribute.graphs):
            yield from iter_graphs(subgraph)


def _inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    node_counts: dict[tuple[str, str, str], int] = {}

    def count_nodes(body: Any) -> int:
        """Count the nodes after inlining, which can grow exponentially."""
        keys = [(node.domain, node.op_type, node.overload) for graph in iter_graphs(body) for node in graph.node]
        for key in keys:
            if key in functions and key not in node_counts:
                node_counts[key] = count_nodes(functions[key])
        return len(keys) + sum(node_counts.get(key, 0) for key in keys)

    try:
        limits.check_count("operators after inlining its functions", count_nodes(model.graph), limits.MAX_OPERATORS)
        return onnx.inliner.inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError) as error:  # Recursive functions raise RecursionError.
        raise Refusal(f"Its functions cannot be inlined ({error}). {MALFORMED_MESSAGE}") from error


def _iter_constant_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors, attribute.sparse_tensor.values, attribute.sparse_tensor.indices)


def _load_external_data(tensor: onnx.TensorProto, directory: Path, remaining_bytes: int) -> int:
    """Inline the external data of `tensor`, and return the number of bytes read."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    context = f"The data of {tensor.name!r} is in {entries.get('location', '')!r}"
    try:
        path = (directory / entries["location"]).resolve()
        if not path.is_relative_to(directory.resolve()):
            raise Refusal(f"{context}, outside the model's directory. Save the model with its data beside it.")
        if not is_file(path):
            raise Refusal(f"{context}, which is missing. Copy that file into the model's directory.")
        offset, size = int(entries.get("offset", 0)), path.stat().st_size
        length = int(entries.get("length", size - offset))
        if min(offset, length) < 0 or offset + length > size:
            raise Refusal(f"{context}, which is too short. {MALFORMED_MESSAGE}")
        if length > remaining_bytes:
            raise Refusal(f"With its data the model is over {limits.MAX_FILE_BYTES >> 20} MiB. Use a smaller one.")
        tensor.raw_data = np.fromfile(path, np.uint8, length, offset=offset).tobytes()
    except Refusal:
        raise
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise Refusal(f"{context}, which cannot be read ({error}). Export the model again.") from error
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    return length


def get_opset(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if _DOMAIN_PREFIXES.get(entry.domain) == ""), default=0)


def get_operator_code(node: onnx.NodeProto) -> str:
    return f"{_DOMAIN_PREFIXES.get(node.domain, f'{node.domain}.')}{node.op_type}"


def validate_model(model: onnx.ModelProto, supported_codes: Container[str]) -> None:
    nodes = [node for graph in iter_graphs(model.graph) for node in graph.node]
    codes = list(dict.fromkeys(map(get_operator_code, nodes)))
    _check_quantization_format(nodes)
    _check_attention_masks(model.graph)
    has_integer_input = any(x.type.tensor_type.elem_type != onnx.TensorProto.FLOAT for x in get_graph_inputs(model))
    if not has_integer_input and not any(substring in code for code in codes for substring in _QUANTIZED_CODES):
        recurrent_hint = _RECURRENT_HINT if {"GRU", "LSTM", "RNN"}.intersection(codes) else ""
        raise Refusal(f"This is a float model. {_QUANTIZATION_HINT}{recurrent_hint}")
    if (opset := get_opset(model)) not in SUPPORTED_OPSETS:
        raise Refusal(
            f"The model has opset {opset}; tvm-npu reads {SUPPORTED_OPSETS[0]} to {SUPPORTED_OPSETS[-1]}. "
            "Export it for one of those, or convert it with onnx.version_converter."
        )
    if unsupported := [code for code in codes if code not in supported_codes]:
        attention_hint = _ATTENTION_HINT if {"Attention", "RotaryEmbedding"}.intersection(unsupported) else ""
        raise Refusal(
            f"There is no kernel for these operators: {', '.join(map(ascii, unsupported[:12]))}. "
            f"Replace them with those in docs/onnx.md, or remove them with onnx.utils.extract_model.{attention_hint}"
        )


def _check_quantization_format(nodes: Sequence[onnx.NodeProto]) -> None:
    """Refuse the representations of quantization other than QDQ and QOperator, by their names."""
    op_types = [str(op_type) for op_type in dict.fromkeys(node.op_type for node in nodes)]
    if dynamic := [op_type for op_type in op_types if op_type.startswith("DynamicQuantize")]:
        raise Refusal(f"This model is quantized dynamically: it has {dynamic[0]}. {_QUANTIZATION_HINT}")
    if "MatMulNBits" in op_types:
        raise Refusal(f"Only the weights of its MatMulNBits nodes are quantized. {_QUANTIZATION_HINT}")
    if products := [op_type for op_type in op_types if op_type.startswith(_INTEGER_PRODUCT_CODES)]:
        raise Refusal(
            f"The model has {products[0]}, whose scales are in separate float nodes. Export it in QDQ form, or with "
            "QLinearConv and QLinearMatMul, as onnxruntime.quantization.quantize_static does."
        )
    if quantizers := [node for node in nodes if node.op_type in _QONNX_OP_TYPES]:
        raise Refusal(
            f"This is a QONNX model: it has {get_operator_code(quantizers[0])!a}. Export it with QuantizeLinear and "
            "DequantizeLinear: use brevitas.export.export_onnx_qcdq, or convert it with qonnx-convert."
        )


def _check_attention_masks(graph: onnx.GraphProto) -> None:
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    scale_names = {
        node.output[0]: node.input[1]
        for node in graph.node
        if node.op_type == "DequantizeLinear" and node.output and node.input[1:]
    }
    for node in (node for node in graph.node if node.op_type in ("Softmax", "QLinearSoftmax") and node.input):
        scale_name = node.input[1] if node.input[1:] else scale_names.get(node.input[0])
        if scale_name in initializers and (scales := decode_constant(initializers[scale_name]).data) is not None:
            limits.check_softmax_scale(node.input[0], float(scales.max(initial=0)))


def get_graph_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Return the graph inputs, without the initializers that older exporters also list as inputs."""
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in initializer_names]


def decode_dtype(name: str, element_type: int, promote_4bit: bool = False) -> str:
    is_known = element_type in onnx.helper.get_all_tensor_dtypes()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type).name if is_known else f"of type {element_type}"
    dtype = _PROMOTED_DTYPES.get(dtype, dtype) if promote_4bit else dtype
    if dtype not in _SUPPORTED_DTYPES:
        raise Refusal(f"{name!r} is {dtype}. Export the model in float32, and quantize it to int8, uint8 or int16.")
    return dtype


def decode_input(value: onnx.ValueInfoProto) -> Tensor:
    """Convert a graph input to a `Tensor`. A symbolic first dimension is the batch, and is set to 1."""
    declared = value.type.tensor_type
    sizes = [size.dim_value if size.dim_value > 0 else None for size in declared.shape.dim]
    if not declared.HasField("shape") or None in sizes[1:]:
        shape = [size.dim_value or size.dim_param or "?" for size in declared.shape.dim] or "unknown"
        raise Refusal(
            f"The shape of input {value.name!r} is {shape}. Export the model with fixed sizes, "
            "or set them with: python -m onnxruntime.tools.make_dynamic_shape_fixed"
        )
    tensor = Tensor(str(value.name), tuple(size or 1 for size in sizes), decode_dtype(value.name, declared.elem_type))
    limits.check_shape(tensor.name, tensor.shape)
    return tensor


def decode_constant(proto: onnx.TensorProto, promote_4bit: bool = False) -> Tensor:
    """Convert `proto` to a constant. With `promote_4bit`, 4-bit weights become 8-bit."""
    limits.check_shape(proto.name, proto.dims)
    dtype = decode_dtype(proto.name, proto.data_type, promote_4bit)
    try:
        return make_constant(onnx.numpy_helper.to_array(proto).astype(dtype, copy=False), str(proto.name))
    except (TypeError, ValueError) as error:
        raise Refusal(
            f"{proto.name!r} does not have its {math.prod(proto.dims):,} values. {MALFORMED_MESSAGE}"
        ) from error
