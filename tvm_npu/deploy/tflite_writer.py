"""Assembles a .tflite file with offline-planned tensor offsets in the TFLite-Micro arena."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from relay_patterns.ir.tensor import Tensor
from tir_passes.hardware.accelerator import ALIGNMENT
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite import file

UNPLANNED = -1  # The offset of a constant, or of a tensor that the interpreter allocates.
_SCHEMA_VERSION = 3
_PLAN_NAME = b"OfflineMemoryAllocation"


class _AlignedBuffer(schema.BufferT):  # type: ignore[misc]
    """An aligned buffer. The NPU reads streams and weights in place, and the schema's packer does not align."""

    def Pack(self, builder: Any) -> Any:
        builder.Prep(ALIGNMENT, len(self.data))
        return super().Pack(builder)


def to_schema_tensor(tensor: Tensor) -> Any:
    stored = schema.TensorT(name=tensor.name, shape=list(tensor.shape))
    stored.type = getattr(schema.TensorType, tensor.dtype.upper())
    if quantization := tensor.quantization:
        stored.quantization = schema.QuantizationParametersT(
            scale=[quantization.scale], zeroPoint=[quantization.zero_point]
        )
    return stored


def create_operator_code(name: str) -> Any:
    number = getattr(schema.BuiltinOperator, name)
    short = min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return schema.OperatorCodeT(short, builtinCode=number)


class TfliteWriter:
    """Appends tensors and operators to the most recently started subgraph.

    The subgraphs of the `source` model keep their indices and names, and stay empty unless they are started.
    """

    def __init__(self, source: Any | None) -> None:
        self._model = schema.ModelT(_SCHEMA_VERSION, [], [], "Compiled by tvm-npu", [schema.BufferT()])
        self._offsets: list[list[int]] = []  # By subgraph.
        self._buffers = {b"": 0}
        self._codes: dict[tuple[Any, ...], int] = {}
        self._current_index = 0
        for name in [subgraph.name for subgraph in source.subgraphs] if source else ["main"]:
            self.add_subgraph(name)
        self._model.signatureDefs = []
        self._model.metadata = [
            schema.MetadataT(entry.name, self._copy_buffer(source, entry.buffer))
            for entry in (source and source.metadata) or ()
            if entry.name != _PLAN_NAME
        ]
        if source and source.metadataBuffer is not None:
            self._model.metadataBuffer = [self._copy_buffer(source, index) for index in source.metadataBuffer]

    def add_subgraph(self, name: str | bytes | None) -> int:
        self._model.subgraphs.append(schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name=name))
        self._offsets.append([])
        return len(self._offsets) - 1

    def start_subgraph(self, index: int) -> Any:
        self._current_index = index
        return self._model.subgraphs[index]

    def add_tensor(self, stored: Any, offset: int = UNPLANNED, data: bytes = b"") -> int:
        tensors, stored = self._model.subgraphs[self._current_index].tensors, copy.copy(stored)
        stored.buffer, stored.name = self._add_buffer(data), getattr(stored, "stored_name", stored.name)
        tensors.append(stored)
        self._offsets[self._current_index].append(offset)
        return len(tensors) - 1

    def copy_tensor(self, model: Any, stored: Any) -> int:
        """Add a tensor of `model` with its data, for the interpreter to allocate."""
        data = file.get_buffer_data(model, stored)
        return self.add_tensor(stored, UNPLANNED, b"" if data is None else data.tobytes())

    def copy_subgraph(self, model: Any, index: int) -> None:
        source, target = model.subgraphs[index], self.start_subgraph(index)
        target.inputs, target.outputs = source.inputs, source.outputs
        for stored in source.tensors:
            self.copy_tensor(model, stored)
        for operator in source.operators:
            self.add_operator(model.operatorCodes[operator.opcodeIndex], operator, operator.inputs, operator.outputs)

    def copy_signature(self, model: Any, definition: Any) -> None:
        """Add a signature of `model`. Its subgraph is complete, with inputs and outputs in their original order."""
        source, target = (owner.subgraphs[definition.subgraphIndex] for owner in (model, self._model))

        def convert_entries(role: str) -> list[Any]:
            indices = dict(zip(getattr(source, role), getattr(target, role), strict=True))
            entries = (entry for entry in getattr(definition, role) or () if entry.tensorIndex in indices)
            return [schema.TensorMapT(entry.name, indices[entry.tensorIndex]) for entry in entries]

        signature = copy.copy(definition)
        signature.inputs, signature.outputs = convert_entries("inputs"), convert_entries("outputs")
        self._model.signatureDefs.append(signature)

    def add_operator(self, code: Any, operator: Any, inputs: Sequence[int], outputs: Sequence[int] = ()) -> None:
        operator = copy.copy(operator)
        operator.opcodeIndex = self._codes.setdefault(tuple(vars(code).values()), len(self._codes))
        if operator.opcodeIndex == len(self._model.operatorCodes):
            self._model.operatorCodes.append(code)
        operator.inputs, operator.outputs = list(inputs), list(outputs)
        self._model.subgraphs[self._current_index].operators.append(operator)

    def add_builtin(self, name: str, inputs: Sequence[int], outputs: Sequence[int] = (), **options: Any) -> None:
        table = file.create_default_options(name)
        vars(table).update(options)
        options_type = getattr(schema.BuiltinOptions, type(table).__name__.removesuffix("T"))
        operator = schema.OperatorT(builtinOptionsType=options_type, builtinOptions=table)
        self.add_operator(create_operator_code(name), operator, inputs, outputs)

    def serialize_model(self) -> bytes:
        offsets = [offset for subgraph_offsets in self._offsets for offset in subgraph_offsets]
        plan = np.array([0, len(self._model.subgraphs), len(offsets), *offsets], "<i4")
        self._model.metadata.append(schema.MetadataT(_PLAN_NAME, self._add_buffer(plan.tobytes())))
        return file.serialize_model(self._model)

    def _copy_buffer(self, model: Any, index: int) -> int:
        if not 0 <= index < len(model.buffers):
            raise Refusal(f"A metadata entry names buffer {index} of {len(model.buffers)}. {file.MALFORMED_MESSAGE}")
        data = model.buffers[index].data
        return self._add_buffer(b"" if data is None else data.tobytes())

    def _add_buffer(self, data: bytes) -> int:
        if data not in self._buffers:
            self._buffers[data] = len(self._model.buffers)
            self._model.buffers.append(_AlignedBuffer(np.frombuffer(data, np.uint8)))
        return self._buffers[data]
