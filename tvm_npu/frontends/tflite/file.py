"""Parse and validate a TFLite FlatBuffer. This module does not depend on TVM."""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from relay_patterns import limits
from relay_patterns.ir.tensor import Quantization, Tensor
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import MALFORMED_MESSAGE as MALFORMED_MESSAGE

IDENTIFIER = b"TFL3"


def get_enum_names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if isinstance(value, int) and name[0] != "_"}


BUILTINS = get_enum_names(schema.BuiltinOperator)
TYPES = {value: name.lower() for value, name in get_enum_names(schema.TensorType).items()}
_SUPPORTED_DTYPES = {
    "bool",
    "float16",
    "float32",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}

_OPTIONS_CLASSES = {
    name.removesuffix("OptionsT").upper(): cls for name, cls in vars(schema).items() if "OptionsT" in name
}
_SHARED_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), "POOL2D"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL"), "REDUCER"),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "MAXIMUMMINIMUM"),
    "L2_NORMALIZATION": "L2NORM",
}


def create_default_options(code: str) -> Any:
    """Return a new options object for the builtin operator `code`, or None if it has no options."""
    cls = _OPTIONS_CLASSES.get(_SHARED_OPTIONS.get(code, code.replace("_", "")))
    return cls and cls()


def parse_model(data: bytes) -> Any:
    """Return a `ModelT` with validated indices, lists of ints for vectors and unique `str` tensor names."""
    if data[4:8] != IDENTIFIER:
        raise Refusal("This is not a TFLite file: it lacks the TFL3 identifier. Export or download it again.")
    try:
        root = schema.Model.GetRootAs(data)
        _check_counts(root)
        model = schema.ModelT.InitFromObj(root)
        for buffer in model.buffers or ():
            if buffer.offset > 1:  # The data is stored after the FlatBuffer.
                buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        for subgraph in model.subgraphs or ():
            _normalize_subgraph(model, subgraph)
            for operator in subgraph.operators:
                if (offset := operator.largeCustomOptionsOffset) > 1:
                    operator.customOptions = np.frombuffer(data, np.uint8, operator.largeCustomOptionsSize, offset)
                    operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0
    except Refusal:
        raise
    except (struct.error, IndexError, OverflowError, TypeError, ValueError) as error:
        raise Refusal(f"Its TFLite tables are truncated or point outside the file. {MALFORMED_MESSAGE}") from error
    if not model.subgraphs or not model.subgraphs[0].outputs:
        raise Refusal("The model has no outputs. Export it again with at least one.")
    return model


def serialize_model(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), IDENTIFIER)
    return bytes(builder.Output())


def _check_counts(root: Any) -> None:
    limits.check_count("subgraphs", root.SubgraphsLength(), limits.MAX_OPERATORS)
    limits.check_count("buffers", root.BuffersLength(), 2 * limits.MAX_TENSORS)
    subgraphs = [root.Subgraphs(i) for i in range(root.SubgraphsLength())]
    limits.check_count("operators", sum(subgraph.OperatorsLength() for subgraph in subgraphs), limits.MAX_OPERATORS)
    limits.check_count("tensors", sum(subgraph.TensorsLength() for subgraph in subgraphs), limits.MAX_TENSORS)


def _to_int_list(vector: Array | None) -> list[int]:
    return [] if vector is None else list(vector.tolist())


def _check_indices(indices: Iterable[int], min_index: int, count: int) -> None:
    if not all(min_index <= index < count for index in indices):
        raise IndexError


def _normalize_subgraph(model: Any, subgraph: Any) -> None:
    subgraph.tensors, subgraph.operators = subgraph.tensors or [], subgraph.operators or []
    subgraph.inputs, subgraph.outputs = _to_int_list(subgraph.inputs), _to_int_list(subgraph.outputs)
    _check_indices(subgraph.inputs + subgraph.outputs, 0, len(subgraph.tensors))
    if len(set(subgraph.inputs)) < len(subgraph.inputs):
        raise Refusal(f"An input is listed twice. {MALFORMED_MESSAGE}")
    for operator in subgraph.operators:
        operator.inputs, operator.outputs = _to_int_list(operator.inputs), _to_int_list(operator.outputs)
        operator.intermediates = _to_int_list(operator.intermediates)
        _check_indices(operator.inputs, -1, len(subgraph.tensors))
        _check_indices(operator.outputs + operator.intermediates, 0, len(subgraph.tensors))
        _check_indices([operator.opcodeIndex], 0, len(model.operatorCodes))
    names: set[str] = set()
    for index, tensor in enumerate(subgraph.tensors):
        _check_indices([tensor.buffer], 0, len(model.buffers))
        tensor.stored_name = tensor.name  # A compiled .tflite file repeats it byte for byte.
        tensor.name = (tensor.name or b"").decode(errors="replace") or f"tensor_{index}"
        while tensor.name in names:
            tensor.name += f"_{index}"
        names.add(tensor.name)
        tensor.shape = [1 if size == -1 else size for size in _to_int_list(tensor.shape)]
        limits.check_shape(tensor.name, tensor.shape)
        # Old converters copied the quantized axis of the weights to the bias.
        if tensor.quantization and len(tensor.shape) == 1:
            tensor.quantization.quantizedDimension = 0


def get_operator_code(model: Any, operator: Any) -> str:
    """Return the name of a builtin operator, such as CONV_2D, or the code of a custom operator."""
    code = model.operatorCodes[operator.opcodeIndex]
    builtin_code = max(code.builtinCode, code.deprecatedBuiltinCode)
    if builtin_code == schema.BuiltinOperator.CUSTOM:
        return str((code.customCode or b"").decode(errors="replace"))
    return BUILTINS.get(builtin_code, f"number {builtin_code}")


def has_lstm_variant(is_input_present: Sequence[bool]) -> bool:
    """Return whether an LSTM has coupled gates, peepholes, a projection or layer normalization."""
    return not all(is_input_present[1:9]) or any(
        [*is_input_present[9:12], *is_input_present[16:18], *is_input_present[20:]]
    )


def get_buffer_data(model: Any, tensor: Any) -> Array | None:
    data: Array | None = model.buffers[tensor.buffer].data
    return data if data is not None and len(data) else None


def get_scales(tensor: Any) -> Array:
    scales = tensor.quantization and tensor.quantization.scale
    return np.asarray(() if scales is None else scales, np.float32)


def get_zero_points(tensor: Any) -> Array:
    zero_points = tensor.quantization and tensor.quantization.zeroPoint
    return np.asarray([0] if zero_points is None or not len(zero_points) else zero_points, np.int64)


def decode_tensor(model: Any, tensor: Any) -> Tensor:
    """Convert a schema tensor to a `Tensor`. A per-channel constant gets the quantization of channel 0."""
    stored_type, shape = TYPES.get(tensor.type, "unknown"), tuple(tensor.shape)
    dtype = "int8" if stored_type == "int4" else stored_type
    if dtype not in _SUPPORTED_DTYPES:
        raise Refusal(f"Tensor {tensor.name!r} has the type {dtype}. Export the model with integer or float32 tensors.")
    if tensor.sparsity is not None:
        raise Refusal(f"Tensor {tensor.name!r} is stored sparse. Export the model without the sparsity optimization.")
    if tensor.externalBuffer:
        raise Refusal(f"Tensor {tensor.name!r} is stored in another file. Export the model with its weights inside.")
    if tensor.quantization and tensor.quantization.detailsType:  # Quantization details override the scales.
        raise Refusal(f"Tensor {tensor.name!r} has blockwise or custom quantization. Quantize per tensor or channel.")
    data = None if tensor.isVariable else get_buffer_data(model, tensor)
    if data is not None:
        if stored_type == "int4":
            data = (np.stack([data << 4, data], -1).view(np.int8) >> 4).ravel()[: math.prod(shape)]
        if data.nbytes != math.prod(shape) * np.dtype(dtype).itemsize:
            raise Refusal(
                f"Tensor {tensor.name!r} is {dtype}{list(shape)} but holds {data.nbytes} bytes. {MALFORMED_MESSAGE}"
            )
        data = np.require(data.view(dtype).reshape(shape), requirements="A")
    return Tensor(tensor.name, shape, dtype, _decode_quantization(tensor, dtype, data is not None), data)


def _decode_quantization(tensor: Any, dtype: str, is_constant: bool) -> Quantization | None:
    scales, zero_point = get_scales(tensor), int(get_zero_points(tensor)[0])
    if np.dtype(dtype).kind not in "iu" or not scales.any():
        return None
    for scale in (scales.min(), scales.max()):
        limits.check_scale(tensor.name, float(scale))
    if len(scales) > 1 and not is_constant:
        raise Refusal(f"Tensor {tensor.name!r} is quantized per channel. Quantize only the weights that way.")
    limits.check_zero_point(tensor.name, zero_point, (np.iinfo(dtype).min, np.iinfo(dtype).max))
    return Quantization(float(scales[0]), zero_point)
