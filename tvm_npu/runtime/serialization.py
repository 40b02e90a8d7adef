"""Serializes programs for TVM executables, as MessagePack.

A record is stored as its class name and its fields by name. Both are a stored format: a renamed class or field needs a
migration here, and a new field needs a default.
"""

import dataclasses
import enum
import functools
import io
import pkgutil
from typing import Any

import msgspec
import numpy as np
import tvm
import tvm_ffi

import relay_patterns.ops  # noqa: F401  (declares the operators)
from relay_patterns.ir.operator import OPERATORS, Operator
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.registry import get_architecture
from tir_passes.support.errors import Refusal

_FORMAT_VERSION = 1
# The module of each class that may be stored. Its name is not stored, so the class can move.
_MODULES = {
    "relay_patterns.dialect.foreign": ("TirKernel",),
    "relay_patterns.ir.graph": ("Node",),
    "relay_patterns.ir.tensor": ("Quantization", "Tensor"),
    "tir_passes.cascader.objective": ("Objective",),
    "tir_passes.hardware.accelerator": ("Region",),
    "tir_passes.hardware.system": ("Memory", "System"),
    "tvm_npu.backend.io_format": ("IOFormat",),
    "tvm_npu.backend.memory_options": ("MemoryOptions",),
    "tvm_npu.backend.options": ("CompileOptions",),
    "tvm_npu.backend.stored_build": ("StoredBuild",),
    "tvm_npu.runtime.program": (
        "CpuStep",
        "InputStep",
        "NpuStep",
        "Program",
        "RowRange",
        "StreamedInput",
        "TensorAddress",
    ),
}
_MODULE_BY_CLASS = {name: module for module, names in _MODULES.items() for name in names}


def serialize_value(root: object) -> bytes:
    """Encode `root` as a table of objects. Shared objects stay shared, because tensors compare by identity."""
    table: list[tuple[str, Any]] = []
    indices: dict[int, tuple[int, object]] = {}  # Holding each object keeps its id from being reused.

    def encode(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or type(value) in (bool, int, float, str, bytes):
            return value
        if id(value) not in indices:
            table.append(encode_object(value))
            indices[id(value)] = len(table) - 1, value
        return [indices[id(value)][0]]

    def encode_object(value: Any) -> tuple[str, Any]:
        kind = type(value).__name__
        if type(value) in (tuple, list):
            return kind, [encode(item) for item in value]
        if type(value) is dict:
            return kind, {key: encode(item) for key, item in value.items()}
        if isinstance(value, str):
            return "str", str(value)
        if isinstance(value, np.ndarray):
            np.save(buffer := io.BytesIO(), value, allow_pickle=False)
            return "ndarray", buffer.getvalue()
        if isinstance(value, tvm_ffi.Object):
            return "tvm", str(tvm.ir.save_json(value))
        if isinstance(value, Architecture):
            return "architecture", value.name
        if isinstance(value, Operator) and OPERATORS.get(value.name) is type(value):
            return "operator", (value.name, msgspec.to_builtins(value, enc_hook=lambda scalar: scalar.item()))
        assert kind in _MODULE_BY_CLASS, f"{kind} is not in _MODULES"
        if isinstance(value, enum.Enum):
            return kind, value.value
        names = value._fields if isinstance(value, tuple) else [field.name for field in dataclasses.fields(value)]  # type: ignore[attr-defined]
        return kind, {name: encode(getattr(value, name)) for name in names}

    reference = encode(root)
    return msgspec.msgpack.encode((_FORMAT_VERSION, table, reference))


def deserialize_value(data: bytes) -> Any:
    version, table, reference = msgspec.msgpack.decode(data)
    if version > _FORMAT_VERSION:
        raise Refusal(f"The executable has program format {version}, from a later release. Upgrade tvm-npu.")

    def decode(value: Any) -> Any:
        return decode_object(value[0]) if isinstance(value, list) else value

    @functools.cache
    def decode_object(index: int) -> Any:
        match table[index]:
            case ["tuple" | "list" as kind, items]:
                return (tuple if kind == "tuple" else list)(map(decode, items))
            case ["dict", items]:
                return {key: decode(item) for key, item in items.items()}
            case ["str", text]:
                return text
            case ["ndarray", content]:
                return np.load(io.BytesIO(content), allow_pickle=False)
            case ["tvm", text]:
                return tvm.ir.load_json(text)
            case ["architecture", name]:
                return get_architecture(name)
            case ["operator", [name, fields]]:
                return msgspec.convert(fields, OPERATORS[name])
        kind, content = table[index]
        constructor = pkgutil.resolve_name(f"{_MODULE_BY_CLASS[kind]}:{kind}")
        if isinstance(content, dict):
            return constructor(**{name: decode(item) for name, item in content.items()})
        return constructor(content)

    return decode(reference)
