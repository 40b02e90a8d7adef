"""Runs TFLite operators on the reference interpreters, and avoids the cases that those compute incorrectly."""

import contextlib
import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tvm_npu.frontends.tflite import file
from tvm_npu.frontends.tflite.subgraphs import get_callees
from tvm_npu.reference.interpreters import LITERT, MICRO, InterpreterError, InterpreterJob, TensorValues, run_job
from tvm_npu.reference.tflite_domains import restrict_to_domain
from tvm_npu.reference.tflite_signal import clear_unwritten_elements

_FORGET_PEEPHOLE_INDEX, _PROJECTION_INDEX = 10, 16  # Inputs of an LSTM.
_MIN_SIGMOID_SCALE = 2.0**-27  # Every int8 input is as good as 0 at this scale, and at any smaller one.


def run_on_engine(engine: str, model: Any, feeds: list[TensorValues], intermediates: list[int]) -> list[TensorValues]:
    main = model.subgraphs[0]
    for operator in main.operators:
        if fault := (_find_micro_fault if engine == MICRO else _find_litert_fault)(model, operator):
            raise InterpreterError(f"{engine} {fault}")
    arena_bytes = (1 << 20) + sum(24 * int(np.prod(tensor.shape)) + 1024 for tensor in main.tensors)
    return run_job(
        InterpreterJob(
            engine, file.serialize_model(model), arena_bytes, main.inputs, main.outputs, intermediates, feeds
        )
    )


def _find_micro_fault(model: Any, operator: Any) -> str | None:
    """Describe what TFLite-Micro computes incorrectly in `operator`, without an error."""
    code, tensors = file.get_operator_code(model, operator), model.subgraphs[0].tensors
    inputs, outputs = ([tensors[i] for i in indices if i >= 0] for indices in (operator.inputs, operator.outputs))
    if code == "TFLite_Detection_PostProcess" and not all(tensor.shape for tensor in outputs):
        return "treats an unknown output shape as a scalar, and writes out of bounds"
    if get_callees(operator) and code != "CALL_ONCE":
        return "keeps the declared shapes in a subgraph, although they may change with each call"
    match code:
        case "SPACE_TO_BATCH_ND":
            return "pads SPACE_TO_BATCH_ND with uninitialized arena memory"
        case "RELU6" if len({file.decode_tensor(model, tensor).quantization for tensor in (*inputs, *outputs)}) > 1:
            return "ignores the quantization of RELU6's output"
        case "TRANSPOSE_CONV" if [file.TYPES[tensor.type] for tensor in inputs[2:]] == ["int16", "int32"]:
            return "reads the int32 bias of an int16 TRANSPOSE_CONV as int64"
        case "DEPTHWISE_CONV_2D" if [file.TYPES[tensor.type] for tensor in inputs[::2]] == ["int16", "int32"]:
            return "reads the int32 bias of an int16 DEPTHWISE_CONV_2D as int64"
        case "GREATER" if file.TYPES[inputs[0].type] == "int16":
            return "scales the operands of an int16 GREATER by uninitialized factors"
        case "UNIDIRECTIONAL_SEQUENCE_LSTM" if file.has_lstm_variant([index >= 0 for index in operator.inputs]):
            return "has only the standard LSTM"
    if _has_tiny_sigmoid_scale(model, operator):
        return f"shifts by a negative count in {code}, whose input scale is tiny"
    if _is_per_channel_matmul(model, operator):
        return "uses one scale for the weights of BATCH_MATMUL"
    return None


def _find_litert_fault(model: Any, operator: Any) -> str | None:
    if file.get_operator_code(model, operator).endswith("LSTM") and len(operator.inputs) > _PROJECTION_INDEX:
        peephole, projection = (operator.inputs[index] for index in (_FORGET_PEEPHOLE_INDEX, _PROJECTION_INDEX))
        weights = model.subgraphs[0].tensors[projection]
        if min(peephole, projection) >= 0 and file.TYPES[weights.type] == "int8" and len(set(weights.shape)) > 1:
            return "applies the peepholes of an integer LSTM to as many cells as its projection has outputs"
    return None


def widen_int4_constants(model: Any) -> None:
    """Store 4-bit weights as int8, since TFLite-Micro lacks some of the 4-bit kernels."""
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors):
        if tensor.type == schema.TensorType.INT4 and (data := file.decode_tensor(model, tensor).data) is not None:
            tensor.type, tensor.buffer = schema.TensorType.INT8, len(model.buffers)
            model.buffers.append(schema.BufferT(data.ravel().view(np.uint8)))


def has_dynamic_shapes(tensors: Iterable[Any]) -> bool:
    """Whether a declared shape may be a placeholder. LiteRT infers the true shape, but TFLite-Micro does not."""
    return any(tensor.shapeSignature is not None and -1 in tensor.shapeSignature for tensor in tensors)


def set_output_shapes(model: Any, values: TensorValues) -> None:
    for index, value in values.items():
        tensor = model.subgraphs[0].tensors[index]
        tensor.shape, tensor.shapeSignature = list(value.shape), None


def run_operator(model: Any, operator: Any, runs: list[TensorValues]) -> None:
    """Run `operator` in isolation, and add its outputs to the values of each run."""
    isolated_model, indices = isolate_operator(model, operator, runs[0])
    if _has_tiny_sigmoid_scale(model, operator):
        x = isolated_model.subgraphs[0].tensors[0]
        x.quantization = schema.QuantizationParametersT(scale=[_MIN_SIGMOID_SCALE], zeroPoint=x.quantization.zeroPoint)
    feeds = [{i: values[indices[i]] for i in isolated_model.subgraphs[0].inputs} for values in runs]
    restricted = [restrict_to_domain(isolated_model, feed) for feed in feeds]
    run = _run_per_channel_matmul if _is_per_channel_matmul(model, operator) else _run_isolated_model
    results = run(isolated_model, [operands.feed for operands in restricted])
    for values, operands, outputs in zip(runs, restricted, results, strict=True):
        values.update({indices[i]: operands.fill_undefined(value) for i, value in outputs.items()})
    clear_unwritten_elements(model, operator, runs)


def _run_isolated_model(model: Any, feeds: list[TensorValues]) -> list[TensorValues]:
    if has_dynamic_shapes(model.subgraphs[0].tensors):
        with contextlib.suppress(InterpreterError):
            set_output_shapes(model, run_on_engine(LITERT, model, feeds[:1], [])[0])
    if all(0 not in tensor.shape for tensor in model.subgraphs[0].tensors):  # TFLite-Micro cannot allocate those.
        with contextlib.suppress(InterpreterError):
            return run_on_engine(MICRO, model, feeds, [])
    return run_on_engine(LITERT, model, feeds, [])


def _has_tiny_sigmoid_scale(model: Any, operator: Any) -> bool:
    if file.get_operator_code(model, operator) not in ("TANH", "LOGISTIC"):
        return False
    x = model.subgraphs[0].tensors[operator.inputs[0]]
    return file.TYPES[x.type] == "int8" and bool((file.get_scales(x) < _MIN_SIGMOID_SCALE).any())


def _is_per_channel_matmul(model: Any, operator: Any) -> bool:
    is_matmul = file.get_operator_code(model, operator) == "BATCH_MATMUL"
    return is_matmul and file.get_scales(model.subgraphs[0].tensors[operator.inputs[1]]).size > 1


def _run_per_channel_matmul(model: Any, feeds: list[TensorValues]) -> list[TensorValues]:
    """Compute each output channel separately, because neither interpreter supports more than one weight scale."""
    main = model.subgraphs[0]
    [operator], [output_index] = main.operators, main.outputs
    weights, output = main.tensors[operator.inputs[1]], main.tensors[output_index]
    data, axis = np.asarray(file.decode_tensor(model, weights).data), weights.quantization.quantizedDimension
    columns = []
    for channel, scale in enumerate(file.get_scales(weights)):
        column = data.take([channel], axis)
        weights.shape, output.shape = list(column.shape), [*output.shape[:-1], 1]
        weights.quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[0])
        model.buffers[weights.buffer] = schema.BufferT(column.ravel().view(np.uint8))
        columns.append([result[output_index] for result in _run_isolated_model(model, feeds)])
    return [{output_index: np.concatenate(parts, -1)} for parts in zip(*columns, strict=True)]


def isolate_operator(model: Any, operator: Any, known_values: TensorValues) -> tuple[Any, list[int]]:
    """Return a model that contains only `operator`, and the index in `model` of each of its tensors."""
    indices = [i for i in dict.fromkeys(operator.inputs + operator.outputs + operator.intermediates) if i >= 0]
    isolated_model, subgraph, operator = copy.copy(model), copy.copy(model.subgraphs[0]), copy.copy(operator)
    subgraph.tensors = [copy.copy(subgraph.tensors[index]) for index in indices]
    isolated_model.buffers = [model.buffers[0], *(model.buffers[tensor.buffer] for tensor in subgraph.tensors)]
    for local_index, (index, tensor) in enumerate(zip(indices, subgraph.tensors, strict=True)):
        tensor.buffer = local_index + 1
        tensor.isVariable &= index not in known_values  # The consumers of a CIRCULAR_BUFFER only read its output.
        if index in known_values:
            tensor.shape, tensor.shapeSignature = list(known_values[index].shape), None
    subgraph.inputs = [local_index for local_index, index in enumerate(indices) if index in known_values]
    for field_name in ("inputs", "outputs", "intermediates"):
        setattr(operator, field_name, [indices.index(i) if i >= 0 else i for i in getattr(operator, field_name)])
    isolated_model.operatorCodes, operator.opcodeIndex = [model.operatorCodes[operator.opcodeIndex]], 0
    subgraph.operators, subgraph.outputs = [operator], operator.outputs
    isolated_model.subgraphs, isolated_model.metadata, isolated_model.metadataBuffer, isolated_model.signatureDefs = (
        [subgraph],
        None,
        None,
        None,
    )
    return isolated_model, indices
