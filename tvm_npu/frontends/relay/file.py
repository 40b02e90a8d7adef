"""Parse the output of `tvm.ir.save_json` and `TVMCModel.save`. This module does not depend on TVM."""

import base64
import io
import struct
import tarfile
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from relay_patterns import limits
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import MALFORMED_MESSAGE

SAVE_HINT = "Save the module as `relay.frontend` returns it, with `tvm.ir.save_json` or `TVMCModel.save`."
MIN_TVM_VERSION, MAX_TVM_VERSION = (0, 8), (0, 19)  # TVM removed Relay after 0.19.
_TENSOR_MAGIC, _PARAMETERS_MAGIC = 0xDD5E40F096B4A13F, 0xF7E58D4F05049CB7
_TYPE_CODES = ("int", "uint", "float")


class _Node(msgspec.Struct):
    type_key: str
    attrs: dict[str, str] = {}
    keys: list[str] = []
    data: list[int] = []
    repr_str: str = ""
    repr_b64: bytes = b""


class _Document(msgspec.Struct):
    root: int
    nodes: list[_Node]
    b64ndarrays: list[str] = []
    attrs: dict[str, str] = {}


@dataclass(frozen=True)
class ObjectRef:
    """A reference to a serialized object. All fields are strings; the caller knows which are object indices."""

    document: _Document = field(compare=False, repr=False)
    index: int  # Index 0 is the null object.

    def __bool__(self) -> bool:
        return self.index != 0

    @property
    def _node(self) -> _Node:
        return self.document.nodes[self.index]

    @property
    def type_key(self) -> str:
        return self._node.type_key

    @property
    def text(self) -> str:
        return self._node.repr_str or self._node.repr_b64.decode(errors="replace")

    @property
    def elements(self) -> list[ObjectRef]:
        return [ObjectRef(self.document, index) for index in self._node.data]

    @property
    def entries(self) -> dict[str, ObjectRef]:
        """The entries of a map whose keys are strings or global variables."""
        if self._node.keys:
            return dict(zip(self._node.keys, self.elements, strict=True))
        keys, values = self.elements[::2], self.elements[1::2]
        return {key["name_hint"].text: value for key, value in zip(keys, values, strict=True)}

    @property
    def value(self) -> Any:
        """An integer, None for null, or a list of such values."""
        if self.type_key == "Array":
            return [element.value for element in self.elements]
        return int(self.get_literal("value") if self.type_key == "IntImm" else self.text) if self else None

    def __getitem__(self, name: str) -> ObjectRef:
        """Return the object in field `name`, or null if the saving TVM release had no such field."""
        return ObjectRef(self.document, int(self.get_literal(name, "0")))

    def get_literal(self, name: str, default: str | None = None) -> str:
        return self._node.attrs[name] if default is None else self._node.attrs.get(name, default)

    def decode_array(self) -> Array:
        """Decode the data of a `relay.Constant`."""
        return _read_tensor(io.BytesIO(base64.b64decode(self.document.b64ndarrays[int(self.get_literal("data"))])))


def parse_model(data: bytes) -> tuple[dict[str, ObjectRef], dict[str, Array]]:
    """Return the global functions, among them "main", and the values that an archive binds to its arguments."""
    text, parameters = _read_archive(data) if data[257:262] == b"ustar" else (data, {})
    try:
        document = msgspec.json.decode(text, type=_Document)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal(f"This is not a saved Relay module ({error}). {SAVE_HINT}") from error
    tvm_version = document.attrs.get("tvm_version", "of an unknown version")
    if (
        not MIN_TVM_VERSION
        <= tuple(int(part) for part in tvm_version.split(".")[:2] if part.isdecimal())
        <= MAX_TVM_VERSION
    ):
        min_version, max_version = (".".join(map(str, version)) for version in (MIN_TVM_VERSION, MAX_TVM_VERSION))
        raise Refusal(
            f"TVM {tvm_version} saved this module. Save it as Relay with a release from {min_version} to {max_version}."
        )
    root = ObjectRef(document, document.root)
    definitions = root["functions"].entries if root.type_key == "IRModule" else {"main": root}
    functions = {name: function for name, function in definitions.items() if function.type_key == "relay.Function"}
    if "main" not in functions:
        raise Refusal(f"The module has no Relay function named main. {SAVE_HINT}")
    return functions, parameters


def _read_archive(data: bytes) -> tuple[bytes, dict[str, Array]]:
    """Read model.json and model.params into memory, without extracting to disk."""
    members = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            for member in archive:
                name = member.name.removeprefix("./")
                if name == "metadata.json":
                    raise Refusal(f"This archive holds a model that is already compiled. {SAVE_HINT}")
                if name in ("model.json", "model.params") and member.isfile() and not member.issparse():
                    members[name] = data[member.offset_data : member.offset_data + member.size]
    except tarfile.TarError as error:
        raise Refusal(f"The archive cannot be read ({error}). {MALFORMED_MESSAGE}") from error
    if len(members) < 2:
        raise Refusal(f"The archive lacks model.json or model.params. {SAVE_HINT}")
    return members["model.json"], _read_parameters(io.BytesIO(members["model.params"]))


def _read_struct(stream: io.BytesIO, struct_format: str) -> tuple[int, ...]:
    size = struct.calcsize(f"<{struct_format}")
    if len(raw := stream.read(size)) < size:
        raise Refusal(f"A constant is truncated. {MALFORMED_MESSAGE}")
    return struct.unpack(f"<{struct_format}", raw)


def _read_parameters(stream: io.BytesIO) -> dict[str, Array]:
    magic, _, count = _read_struct(stream, "3Q")
    if magic != _PARAMETERS_MAGIC:
        raise Refusal(f"model.params is not a list of tensors. {MALFORMED_MESSAGE}")
    limits.check_count("parameters", count, limits.MAX_TENSORS)
    names = [stream.read(*_read_struct(stream, "q")).decode(errors="replace") for _ in range(count)]
    _read_struct(stream, "Q")
    return {name: _read_tensor(stream) for name in names}


def _read_tensor(stream: io.BytesIO) -> Array:
    magic, _, _, _, rank, type_code, bits, lanes = _read_struct(stream, "QQiiIBBH")
    if magic != _TENSOR_MAGIC or rank > limits.MAX_RANK or type_code >= len(_TYPE_CODES) or lanes != 1:
        raise Refusal(f"A constant has no valid header. {MALFORMED_MESSAGE}")
    *shape, byte_count = _read_struct(stream, f"{rank + 1}q")
    limits.check_shape("constant", shape)
    return np.frombuffer(stream.read(byte_count), "bool" if bits == 1 else f"{_TYPE_CODES[type_code]}{bits}").reshape(
        shape
    )
