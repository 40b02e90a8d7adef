"""Parse a TOSA FlatBuffer into Python values. This module does not depend on TVM."""

import importlib.util
import math
import struct
from typing import Any, NamedTuple

import flatbuffers
import msgspec
import numpy as np

from relay_patterns import limits
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import MALFORMED_MESSAGE
from tvm_npu.frontends.tosa.tools import handle_request
from tvm_npu.support.worker import Worker, WorkerCrashError

TYPES = {
    **dict.fromkeys(("INT4", "INT8"), "int8"),
    **dict.fromkeys(("INT48", "SHAPE"), "int64"),
    **{"BOOL": "bool", "INT16": "int16", "INT32": "int32", "FP32": "float32"},
}
_MAX_MESSAGE_LENGTH = 300
_worker = Worker()


class TensorDeclaration(NamedTuple):
    shape: tuple[int, ...]  # A dynamic dimension is -1.
    type: str
    data: bytes
    is_unranked: bool


class Operation(NamedTuple):
    code: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Block(msgspec.Struct):
    inputs: list[str]
    outputs: list[str]
    tensors: dict[str, TensorDeclaration]
    shapes: dict[str, bytes]
    operators: list[Operation]
    variables: dict[str, str]  # The variable's name for each tensor that is one.
    callees: dict[str, Block] = {}  # Only the main block lists the others.

    def list_operators(self) -> list[Operation]:
        """Return the operators of this block and of `callees`."""
        return [operation for block in (self, *self.callees.values()) for operation in block.operators]


class TosaToolsError(Exception):
    """tosa-tools failed. The message is its error output."""


def run_tosa_tools(data: bytes, job: dict[str, Any] | None = None) -> bytes:
    """Run the tosa-tools worker on `data`, and return its MessagePack response."""
    if not importlib.util.find_spec("tosa_tools"):
        raise Refusal('Reading TOSA needs the tosa-tools package. Install it: pip install "tvm-npu[tosa]".')
    try:
        return _worker.call_function(handle_request, data, job)
    except WorkerCrashError as crash:
        lines = str(crash).splitlines() or ["it crashed"]
        words = " ".join(lines[-1:] if "Traceback" in lines[0] else lines).split()
        raise TosaToolsError(" ".join(words)[:_MAX_MESSAGE_LENGTH]) from crash


def parse_model(data: bytes) -> Block:
    major, minor = _read_version(data)
    if major != 1:
        raise Refusal(f"This is TOSA {major}.{minor}, and only 1.x is supported. Export the model as TOSA 1.0 or 1.1.")
    try:
        block = msgspec.msgpack.decode(run_tosa_tools(data), type=Block)
    except (TosaToolsError, msgspec.DecodeError) as error:
        raise Refusal(
            f"tosa-tools cannot read this TOSA {major}.{minor} file ({error}). "
            "Export or download it again, or upgrade tosa-tools if it is older than the file."
        ) from error
    limits.check_count("tensors", len(block.tensors) + len(block.shapes), limits.MAX_TENSORS)
    limits.check_count("operators", sum(bool(op.inputs) for op in block.list_operators()), limits.MAX_OPERATORS)
    if not block.outputs:
        raise Refusal("The model has no outputs. Export it again with at least one.")
    return block


def _read_version(data: bytes) -> tuple[int, int]:
    """Return (major, minor) from the version table, which is the same field in every schema version."""
    if data[4:8] != b"TOSA":
        raise Refusal("This is not a TOSA FlatBuffer: it lacks the identifier. Convert MLIR with tosa-translate.")
    try:
        root = flatbuffers.Table(data, int.from_bytes(data[:4], "little"))
        version = flatbuffers.Table(data, root.Indirect(root.Pos + root.Offset(4)))
        major, minor = (version.GetSlot(slot, 0, flatbuffers.number_types.Int32Flags) for slot in (4, 6))
    except (struct.error, TypeError) as error:
        raise Refusal(f"Its TOSA tables are truncated or point outside the file. {MALFORMED_MESSAGE}") from error
    return major, minor


def decode_dtype(name: str, tensor: TensorDeclaration) -> str:
    if tensor.type not in TYPES:
        raise Refusal(f"Tensor {name!r} is {tensor.type}, which is not supported. Quantize the model to int8 or int16.")
    return TYPES[tensor.type]


def decode_constant(name: str, tensor: TensorDeclaration) -> Array:
    limits.check_shape(name, tensor.shape)
    count, raw = math.prod(tensor.shape), np.frombuffer(tensor.data, np.uint8)
    values: Array
    if tensor.type == "INT4":  # The low nibble comes first.
        values = np.stack([raw << 4, raw], axis=1).view(np.int8).ravel() >> 4
    elif tensor.type == "INT48":
        values = np.pad(raw[: 6 * count].reshape(-1, 6), ((0, 0), (2, 0))).view("<i8") >> 16
    elif tensor.type == "BOOL":
        values = raw != 0
    else:
        values = np.frombuffer(tensor.data, decode_dtype(name, tensor))
    if values.size < count:
        raise Refusal(
            f"Constant {name!r} has {values.size} of its {count} values. Export it with the constants inside."
        )
    return np.reshape(values.ravel()[:count], tensor.shape)
