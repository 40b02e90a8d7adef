"""Loads and runs a network in Vela's raw format, from any compiler."""

import itertools
import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tir_passes.hardware.accelerator import Region
from tir_passes.support.errors import Refusal
from tvm_npu.simulator.memory import Array, Memory, Span
from tvm_npu.simulator.stream import Observer, Stream

_UNUSED_OFFSET = 1 << 63  # An unused input has an offset of at least this value.

_MAX_BYTES = 512 << 20
_READ_ERRORS = (OSError, EOFError, KeyError, MemoryError, TypeError, ValueError, zipfile.BadZipFile, zlib.error)


class RawTensor(NamedTuple):
    """Dense and row-major. The format does not record whether its elements are signed."""

    shape: tuple[int, ...]
    element_bytes: int
    span: Span | None  # None for an unused input.


@dataclass(frozen=True)
class RawNetwork:
    payload: bytes
    constants: bytes
    sizes: Mapping[int, int]  # Bytes of each writable region.
    inputs: tuple[RawTensor, ...]
    outputs: tuple[RawTensor, ...]
    variables: tuple[RawTensor, ...]
    variable_data: tuple[bytes, ...]  # each variable's initial value; empty if the file has none

    @classmethod
    def load(cls, path: str | Path | BinaryIO) -> RawNetwork:
        """Load a raw `.npz` file. The quantization entries are pickles, and are never read."""
        try:
            with np.load(path, allow_pickle=False) as raw:
                if sum(member.file_size for member in raw.zip.infolist()) > _MAX_BYTES:
                    raise ValueError(f"it unpacks to over {_MAX_BYTES >> 20} MiB")
                inputs, outputs, variables = (_read_tensors(raw, role) for role in ("input", "output", "variable"))
                sizes = {int(raw[f"{name}_region"]): int(raw[f"{name}_size"]) for name in ("scratch_fast", "scratch")}
                constant_region = int(raw["weight_region"])
                payload, constants = raw["cmd_data"].tobytes(), raw["weight_data"].tobytes()
                variable_data = _read_variable_data(raw, variables)
        except _READ_ERRORS as error:
            raise Refusal(f"{path} is not a network in raw format ({error}). Use --output-format raw.") from None
        if constant_region != Region.CONSTANTS:
            raise Refusal(f"{path} keeps its constants in region {constant_region}. The simulator needs them in 0.")
        sizes.pop(constant_region, None)  # An unused fast scratch has the constants' region number.
        declared = {constant_region, *sizes}
        for region, _, end in _collect_spans(inputs + outputs + variables):
            if region not in declared:
                sizes[region] = max(sizes.get(region, 0), end)
        return cls(payload, constants, sizes, inputs, outputs, variables, variable_data)

    @cached_property
    def stream(self) -> Stream:
        return Stream(self.payload, dict.fromkeys(_collect_spans(self.inputs + self.variables), "inputs and variables"))

    def create_memory(self, zero_points: Sequence[int] | None = None) -> Memory:
        """Return the initial memory. Variables without recorded values are set to `zero_points`, or 0."""
        memory = {region: np.zeros(size, np.uint8) for region, size in self.sizes.items()}
        memory[Region.CONSTANTS] = np.frombuffer(self.constants, np.uint8)
        for tensor, zero_point in zip(self.variables, zero_points or [0] * len(self.variables), strict=True):
            _get_tensor_view(tensor, memory, f"<i{tensor.element_bytes}")[...] = np.array(zero_point)
        # Variables can share an address, so recorded values are written last.
        for tensor, data in zip(self.variables, self.variable_data, strict=True):
            variable = _get_tensor_view(tensor, memory, f"<i{tensor.element_bytes}")
            variable.reshape(-1).view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
        return memory

    def run(
        self,
        inputs: Sequence[Array],
        output_types: Sequence[DTypeLike] | None = None,
        memory: Memory | None = None,
        observer: Observer | None = None,
    ) -> list[Array]:
        """Return the outputs, signed unless `output_types` is set. Pass `memory` to preserve variables."""
        actual = [(array.size, array.itemsize) for array in inputs]
        expected = [(math.prod(tensor.shape), tensor.element_bytes) for tensor in self.inputs]
        if actual != expected:
            raise Refusal(f"The network takes inputs of (elements, bytes in each) {expected}, not {actual}.")
        memory = memory or self.create_memory()
        for tensor, array in zip(self.inputs, inputs, strict=True):
            if tensor.span:
                _get_tensor_view(tensor, memory, array.dtype)[...] = array.reshape(tensor.shape)
        self.stream.run(memory, observer)
        types = output_types or [f"<i{tensor.element_bytes}" for tensor in self.outputs]
        return [
            _get_tensor_view(tensor, memory, dtype).copy() for tensor, dtype in zip(self.outputs, types, strict=True)
        ]


def _read_tensors(raw: Mapping[str, Array], role: str) -> tuple[RawTensor, ...]:
    columns = (raw.get(f"{role}_{key}", np.empty(0)).tolist() for key in ("shape", "elem_size", "region", "offset"))
    tensors = []
    for shape, element_bytes, region, offset in zip(*columns, strict=True):
        span = Span(region, int(offset), int(offset) + math.prod(shape) * element_bytes)
        tensors.append(RawTensor(tuple(shape), element_bytes, span if 0 <= offset < _UNUSED_OFFSET else None))
    return tuple(tensors)


def _read_variable_data(raw: Mapping[str, Array], variables: Sequence[RawTensor]) -> tuple[bytes, ...]:
    data = raw.get("variable_data", np.empty(0))
    capacities = [math.prod(tensor.shape) * tensor.element_bytes for tensor in variables]
    if "variable_data_size" not in raw:  # Earlier releases wrote one flat array, and Vela before 5.3 none.
        offsets = itertools.pairwise(itertools.accumulate(capacities, initial=0))
        return tuple(data.tobytes()[start:end] for start, end in offsets)
    sizes = raw["variable_data_size"].tolist()
    entries = list(zip(data.astype(np.bytes_).tolist(), sizes, capacities, strict=True))
    if sum(sizes) > _MAX_BYTES or not all(len(entry) <= size <= capacity for entry, size, capacity in entries):
        raise ValueError(f"variable_data_size {sizes} does not fit variable_data or the variables")
    return tuple(entry.ljust(size, b"\0") for entry, size, _ in entries)


def _collect_spans(tensors: Sequence[RawTensor]) -> list[Span]:
    return [tensor.span for tensor in tensors if tensor.span]


def _get_tensor_view(tensor: RawTensor, memory: Memory, dtype: DTypeLike) -> Array:
    span = tensor.span
    if span is None or span.end > len(memory[span.region]):
        raise Refusal(f"The network has a tensor outside its memory ({span}). Compile it again.")
    return memory[span.region][span.start : span.end].view(dtype).reshape(tensor.shape)
