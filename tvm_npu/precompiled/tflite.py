"""A .tflite file with `ethos-u` operators: its sizes, and its execution in the arena that it plans."""

import copy
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from relay_patterns.ir.tensor import Tensor
from relay_patterns.limits import MAX_BUFFER_BYTES, check_count
from tir_passes.hardware.accelerator import Region
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import add_error_context
from tvm_npu.frontends.tflite import file
from tvm_npu.precompiled.model import InferenceResult, PrecompiledModel, make_softmax_observer
from tvm_npu.reference import isolate_operator, run_reference
from tvm_npu.runtime.executor import check_inputs
from tvm_npu.simulator import Stream

NPU_OPERATOR_CODE = "ethos-u"
_PAYLOAD_OPERAND, _ARENA_OPERAND, _CACHE_OPERAND = 0, 2, 3  # Operand n + 1 of an `ethos-u` operator is region n.
_MAX_REGION_COUNT = 8
_PLAN_HEADER_WORDS = 3  # The version, the subgraph count and the tensor count.
_CONTROL_FLOW_CODES = ("IF", "WHILE", "STABLEHLO_COMPOSITE", "STABLEHLO_WHILE")
_POISON_BYTE = 0xA5  # Exposes reads of uninitialized memory.


class TfliteModel(PrecompiledModel):
    def __init__(self, model: Any) -> None:
        self._model = model
        self._main = main = model.subgraphs[0]
        codes = [file.get_operator_code(model, operator) for operator in main.operators]
        operands = [op.inputs for op, code in zip(main.operators, codes, strict=True) if code == NPU_OPERATOR_CODE]
        self.payloads = [_read_payload(model, main, inputs) for inputs in operands]
        self.output_count = len(main.outputs)
        self.cpu_ops = [
            {"name": main.tensors[operator.outputs[0]].name if operator.outputs else "", "op": code}
            for operator, code in zip(main.operators, codes, strict=True)
            if code != NPU_OPERATOR_CODE
        ]
        buffers = {tensor.buffer: file.get_buffer_data(model, tensor) for tensor in main.tensors}
        self.flash_bytes = sum(len(data) for data in buffers.values() if data is not None)
        self.cache_bytes = max(_count_tensor_bytes(main.tensors[inputs[_CACHE_OPERAND]]) for inputs in operands)
        arenas = {inputs[_ARENA_OPERAND] for inputs in operands}
        # The driver substitutes its fast memory for the cache, so the cache's planned offset is not used.
        caches = {main.tensors[inputs[_CACHE_OPERAND]] for inputs in operands if inputs[_CACHE_OPERAND] not in arenas}
        self._offsets = {tensor: offset for tensor, offset in _read_memory_plan(model).items() if tensor not in caches}
        self.arena_bytes = max(
            [
                *(_count_tensor_bytes(main.tensors[index]) for index in arenas),
                *(offset + _count_tensor_bytes(tensor) for tensor, offset in self._offsets.items()),
            ]
        )
        check_count("bytes of tensors", self.arena_bytes + self.cache_bytes, MAX_BUFFER_BYTES)

    @property
    def input_names(self) -> list[str]:
        return [self._main.tensors[index].name for index in self._main.inputs]

    @property
    def interface_tensors(self) -> Sequence[Tensor]:
        return [file.decode_tensor(self._model, self._main.tensors[i]) for i in self._main.inputs + self._main.outputs]

    def check_inputs(self, inputs: Sequence[ArrayLike]) -> list[Array]:
        return check_inputs(self.interface_tensors[: len(self._main.inputs)], inputs)

    def run_inference(self, inputs: Sequence[ArrayLike], output_types: Sequence[Tensor] = ()) -> InferenceResult:
        return self._interpreter.run_main(self.check_inputs(inputs))

    @functools.cached_property
    def _interpreter(self) -> _Interpreter:
        return _Interpreter(self._model, self._offsets, self.arena_bytes)


def _read_payload(model: Any, subgraph: Any, inputs: Sequence[int]) -> bytes:
    has_regions = len(inputs) > _CACHE_OPERAND and min(inputs) >= 0
    data = file.get_buffer_data(model, subgraph.tensors[inputs[_PAYLOAD_OPERAND]]) if has_regions else None
    if data is None:
        raise Refusal(f"An ethos-u operator has no command stream or no arena. {file.MALFORMED_MESSAGE}")
    return data.tobytes()


def _count_tensor_bytes(tensor: Any) -> int:
    dtype = file.TYPES.get(tensor.type, "")
    return math.prod(tensor.shape) * (np.dtype(dtype).itemsize if dtype in np.sctypeDict else 0)


def _read_memory_plan(model: Any) -> dict[Any, int]:
    """Return the arena offset of each schema tensor that has one. The plan lists the subgraphs in order."""
    tensors = itertools.chain.from_iterable(subgraph.tensors for subgraph in model.subgraphs)
    for entry in model.metadata or ():
        if entry.name == b"OfflineMemoryAllocation" and entry.buffer < len(model.buffers):
            plan = file.get_buffer_data(model, entry)
            offsets = [] if plan is None else np.frombuffer(plan, "<i4", len(plan) // 4)[_PLAN_HEADER_WORDS:].tolist()
            return {tensor: offset for tensor, offset in zip(tensors, offsets, strict=False) if offset >= 0}
    return {}


class _Interpreter:
    """Follows TFLite-Micro's memory model. Streams run on the simulator, and builtins on the reference kernels."""

    def __init__(self, model: Any, offsets: dict[Any, int], arena_bytes: int) -> None:
        self._model, self._offsets = model, offsets
        self._arena = np.full(arena_bytes, _POISON_BYTE, np.uint8)
        self._arrays: dict[Any, Array] = {}  # The key is the schema tensor.
        self._handles: dict[Any, object] = {}
        self._resources: dict[object, Array] = {}
        self._initialized_subgraphs = {0}
        self._input_histories: dict[Any, list[list[Array]]] = defaultdict(list)
        self._softmax_inputs: list[Array] = []
        self._get_stream = functools.cache(Stream)
        for tensor in model.subgraphs[0].tensors:
            if tensor.isVariable:
                self._get_array(tensor)[...] = self._get_zero_point(tensor, ("int8",))

    def run_main(self, inputs: Sequence[Array]) -> InferenceResult:
        main, self._softmax_inputs = self._model.subgraphs[0], []
        for index, value in zip(main.inputs, inputs, strict=True):
            self._write_tensor(main.tensors[index], value)
        self._run_subgraph(main)
        outputs = [self._get_array(main.tensors[index]).copy() for index in main.outputs]
        return InferenceResult(outputs, self._softmax_inputs)

    def _get_array(self, tensor: Any) -> Array:
        if tensor not in self._arrays:
            decoded = file.decode_tensor(self._model, tensor)
            if decoded.data is not None:
                self._arrays[tensor] = decoded.data.copy()
            elif tensor in self._offsets:
                self._arrays[tensor] = np.ndarray(decoded.shape, decoded.dtype, self._arena, self._offsets[tensor])
            else:
                self._arrays[tensor] = np.zeros(decoded.shape, decoded.dtype)
        return self._arrays[tensor]

    def _write_tensor(self, tensor: Any, value: Array) -> None:
        array = self._get_array(tensor)
        if array.size == value.size:
            array[...] = value.reshape(array.shape)
        else:  # A custom operator, such as detection postprocessing, may declare no output shape.
            self._arrays[tensor] = value

    def _get_zero_point(self, tensor: Any, dtypes: Sequence[str]) -> int:
        return int(file.get_zero_points(tensor)[0]) if file.TYPES.get(tensor.type) in dtypes else 0

    def _run_subgraph(self, subgraph: Any) -> None:
        for operator_index, operator in enumerate(subgraph.operators):
            code = file.get_operator_code(self._model, operator)
            if code == NPU_OPERATOR_CODE:
                self._run_npu_operator(subgraph, operator)
            else:
                with add_error_context(f"Operator {operator_index} ({code})"):
                    self._run_cpu_operator(subgraph, operator, code)

    def _run_npu_operator(self, subgraph: Any, operator: Any) -> None:
        stream = self._get_stream(_read_payload(self._model, subgraph, operator.inputs))
        operands = (operator.inputs + operator.outputs)[1 : 1 + _MAX_REGION_COUNT]
        memory = {
            region: self._get_array(subgraph.tensors[index]).reshape(-1).view(np.uint8)
            for region, index in enumerate(operands, Region.CONSTANTS)
        }
        stream.run(memory, make_softmax_observer(memory, self._softmax_inputs))

    def _run_cpu_operator(self, subgraph: Any, operator: Any, code: str) -> None:
        options = operator.builtinOptions
        inputs, outputs = ([subgraph.tensors[i] for i in indices] for indices in (operator.inputs, operator.outputs))
        if code in _CONTROL_FLOW_CODES:
            raise Refusal("The simulator does not run control flow. Unroll it, and compile the model again.")
        if code == "CALL_ONCE":
            if options.initSubgraphIndex not in self._initialized_subgraphs:
                self._initialized_subgraphs.add(options.initSubgraphIndex)
                self._run_subgraph(self._model.subgraphs[options.initSubgraphIndex])
        elif code == "VAR_HANDLE":
            self._handles[outputs[0]] = options.container or b"", options.sharedName
        elif code == "ASSIGN_VARIABLE":
            self._resources[self._handles[inputs[0]]] = self._get_array(inputs[1]).copy()
        elif code == "READ_VARIABLE":
            initial = np.full_like(self._get_array(outputs[0]), self._get_zero_point(outputs[0], ("int8", "uint8")))
            self._write_tensor(outputs[0], self._resources.get(self._handles[inputs[0]], initial))
        else:
            if code.endswith("SOFTMAX"):
                self._softmax_inputs.append(self._get_array(inputs[0]).copy())
            for tensor, value in zip(outputs, self._run_builtin(subgraph, operator), strict=True):
                self._write_tensor(tensor, value)

    def _run_builtin(self, subgraph: Any, operator: Any) -> list[Array]:
        tensors = {index: subgraph.tensors[index] for index in operator.inputs if index >= 0}
        values = {
            index: self._get_array(tensor).copy()
            for index, tensor in tensors.items()
            if not tensor.isVariable and file.get_buffer_data(self._model, tensor) is None
        }
        model = copy.copy(self._model)
        model.subgraphs = [subgraph]
        isolated_model, indices = isolate_operator(model, operator, values)
        # Each reference call starts from the initial state, so a stateful operator replays all its earlier inputs.
        runs = self._input_histories[operator] if any(tensor.isVariable for tensor in tensors.values()) else []
        runs.append([values[indices[index]] for index in isolated_model.subgraphs[0].inputs])
        return run_reference(file.serialize_model(isolated_model), runs)[-1].outputs
