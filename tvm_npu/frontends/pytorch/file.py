"""Reads the archive that `torch.export.save` writes. It needs no torch, and unpickles nothing."""

import io
import lzma
import math
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from relay_patterns import limits
from relay_patterns.ir.tensor import TensorType
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import MALFORMED_MESSAGE, add_error_context
from tvm_npu.frontends.pytorch.program import (
    SUPPORTED_DTYPES,
    AtenProgram,
    Call,
    Value,
    make_call,
    make_dynamic_shape_refusal,
)

SCHEMA_MAJOR_VERSION = 8
DTYPE_NAMES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 7: "float32", 12: "bool"}
DTYPE_NAMES |= {6: "float16", 8: "float64", 10: "complex64", 13: "bfloat16", 28: "uint16"}
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, ValueError)
_EXPORT_HINT = (
    "In PyTorch, quantize the model with prepare_pt2e and convert_pt2e, and save it with:\n"
    "  torch.export.save(torch.export.export(quantized_model, example_inputs), 'model.pt2')"
)
_CHECKPOINT_MESSAGE = f"This is a checkpoint from torch.save, which holds pickled objects and no graph. {_EXPORT_HINT}"

type _Union = dict[str, Any]  # A tagged union of the schema: its single key selects the variant.


class _TensorMeta(msgspec.Struct):
    dtype: int
    sizes: list[_Union]
    strides: list[_Union]
    storage_offset: _Union


class _Payload(msgspec.Struct):
    path_name: str
    use_pickle: bool
    tensor_meta: _TensorMeta | None = None


class _PayloadConfig(msgspec.Struct):
    config: dict[str, _Payload]


class _NamedArgument(msgspec.Struct):
    name: str
    arg: _Union


class _Node(msgspec.Struct):
    target: str
    inputs: list[_NamedArgument]
    outputs: list[_Union]
    metadata: dict[str, str] = {}


class _Graph(msgspec.Struct):
    nodes: list[_Node]
    tensor_values: dict[str, _TensorMeta]


class _Signature(msgspec.Struct):
    input_specs: list[_Union]
    output_specs: list[_Union]


class _GraphModule(msgspec.Struct):
    graph: _Graph
    signature: _Signature


class _Model(msgspec.Struct):
    graph_module: _GraphModule


class _SchemaVersion(msgspec.Struct):
    major: int


class _Header(msgspec.Struct):
    schema_version: _SchemaVersion


def parse_model(data: bytes) -> AtenProgram:
    members = _read_members(data)
    with add_error_context("The program"):
        model_name = _find_model(members)
        text = _get_member(members, f"models/{model_name}.json")
        try:
            if (major := msgspec.json.decode(text, type=_Header).schema_version.major) != SCHEMA_MAJOR_VERSION:
                raise Refusal(
                    f"Its schema has version {major}; tvm-npu reads version {SCHEMA_MAJOR_VERSION}. "
                    "Save it with another release of PyTorch, or pass the ExportedProgram to tvm_npu.build."
                )
            module = msgspec.json.decode(text, type=_Model).graph_module
            payloads = {kind: _read_payloads(members, model_name, kind) for kind in ("weights", "constants")}
        except msgspec.DecodeError as error:
            raise Refusal(f"Its JSON does not follow the schema ({error}). {MALFORMED_MESSAGE}") from error
        return _decode_program(module, payloads, members)


def _read_members(data: bytes) -> dict[str, bytes]:
    """Return the content of each member, by its path below the archive's top directory."""
    if data.startswith(b"\x80"):
        raise Refusal(_CHECKPOINT_MESSAGE)
    if data[4:6] == b"ET":
        raise Refusal(f"This is an ExecuTorch program, which is already compiled. {_EXPORT_HINT}")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            infos = {info.filename.split("/", 1)[-1]: info for info in archive.infolist()}
            _check_archive_kind(infos)
            limits.check_count("unpacked bytes", sum(info.file_size for info in infos.values()), limits.MAX_FILE_BYTES)
            return {path: archive.read(info) for path, info in infos.items() if "sample_inputs" not in path}
    except Refusal:
        raise
    except _ZIP_ERRORS as error:
        raise Refusal(f"This is not a complete .pt2 archive ({error}). {MALFORMED_MESSAGE}") from error


def _check_archive_kind(paths: Mapping[str, object]) -> None:
    if "constants.pkl" in paths or "bytecode.pkl" in paths:
        raise Refusal(f"This is a TorchScript file, which is not an exported program. {_EXPORT_HINT}")
    if "data.pkl" in paths:
        raise Refusal(_CHECKPOINT_MESSAGE)
    if "serialized_exported_program.json" in paths or "data/weights/model.pt" in paths:
        raise Refusal(
            "This archive has an older layout, whose weights are pickled and could run arbitrary code. "
            "Save the program again with torch.export.save of a current PyTorch."
        )


def _find_model(members: Mapping[str, bytes]) -> str:
    if members.get("byteorder", b"little") != b"little":
        raise Refusal("Its weights are not little-endian. Save it on a little-endian computer.")
    names = [path[7:-5] for path in members if path.startswith("models/") and path.endswith(".json")]
    if len(names) != 1:
        raise Refusal(f"The archive holds {len(names)} exported programs instead of one. {_EXPORT_HINT}")
    return names[0]


def _get_member(members: Mapping[str, bytes], path: str) -> bytes:
    if path not in members:
        raise Refusal(f"The archive lacks {path!r}. {MALFORMED_MESSAGE}")
    return members[path]


def _read_payloads(members: Mapping[str, bytes], model_name: str, kind: str) -> dict[str, _Payload]:
    text = _get_member(members, f"data/{kind}/{model_name}_{kind}_config.json")
    payloads = msgspec.json.decode(text, type=_PayloadConfig).config
    if pickled := [name for name, payload in payloads.items() if payload.use_pickle]:
        raise Refusal(
            f"{pickled[0]!r} is pickled, and could run arbitrary code. It is a tensor subclass or a custom object, "
            f"as torchao's quantize_ makes. {_EXPORT_HINT}"
        )
    return payloads


def _decode_program(
    module: _GraphModule, payloads: Mapping[str, Mapping[str, _Payload]], members: Mapping[str, bytes]
) -> AtenProgram:
    limits.check_count("operators", len(module.graph.nodes), limits.MAX_TENSORS)
    types = {name: _decode_type(name, meta) for name, meta in module.graph.tensor_values.items()}
    inputs, outputs, constants, buffers, states = [], [], {}, {}, {}
    constant_element_count = 0
    for variant, spec in map(_unpack_union, module.signature.input_specs):
        if variant == "user_input" and isinstance(value := _decode_argument(spec["arg"]), Value):
            inputs.append(value.name)
        elif variant in ("parameter", "buffer", "tensor_constant"):
            name, key = spec["arg"]["name"], spec[f"{variant}_name"]
            kind = "weights" if key in payloads["weights"] else "constants"
            payload, buffers[key] = payloads[kind][key], name
            constant_element_count += math.prod(types[name].shape)
            limits.check_count("constant values", constant_element_count, limits.MAX_FILE_BYTES)
            if types[name].dtype in (*SUPPORTED_DTYPES, "float64"):  # Another type is refused if a call reads it.
                storage = _get_member(members, f"data/{kind}/{payload.path_name}")
                constants[name] = _decode_constant(key, payload.tensor_meta, storage, types[name])
    for variant, spec in map(_unpack_union, module.signature.output_specs):
        if variant == "buffer_mutation":
            states[buffers[spec["buffer_name"]]] = spec["arg"]["name"]
        elif variant == "user_output" and isinstance(value := _decode_argument(spec["arg"]), Value):
            outputs.append(value.name)
    calls = tuple(map(_decode_node, module.graph.nodes))
    return AtenProgram(tuple(inputs), tuple(outputs), calls, constants, types, states)


def _unpack_union(union: _Union) -> tuple[str, Any]:
    [item] = union.items()
    return item


def _decode_sizes(name: str, sizes: list[_Union]) -> tuple[int, ...]:
    if any("as_expr" in size for size in sizes):
        raise make_dynamic_shape_refusal(name)
    return tuple(msgspec.convert([size["as_int"] for size in sizes], list[int]))


def _decode_type(name: str, meta: _TensorMeta) -> TensorType:
    shape = _decode_sizes(name, meta.sizes)
    limits.check_shape(name, shape)
    return TensorType(shape, DTYPE_NAMES.get(meta.dtype, f"of type {meta.dtype}"))


def _decode_constant(name: str, meta: _TensorMeta | None, storage: bytes, declared: TensorType) -> Array:
    """Return a copy of the strided view of `storage`, which several tensors may share."""
    if meta is None or _decode_type(name, meta) != declared:
        raise Refusal(f"The data of {name!r} has another type than the graph declares. {MALFORMED_MESSAGE}")
    if 0 in declared.shape:
        return np.zeros(*declared)
    offset, *strides = _decode_sizes(name, [meta.storage_offset, *meta.strides])
    last_index = offset + sum((size - 1) * stride for size, stride in zip(declared.shape, strides, strict=True))
    itemsize = np.dtype(declared.dtype).itemsize
    if min(offset, *strides, 0) < 0 or (last_index + 1) * itemsize > len(storage):
        raise Refusal(f"The data of {name!r} exceeds its {len(storage):,} bytes of storage. {MALFORMED_MESSAGE}")
    storage_dtype = "uint8" if declared.dtype == "bool" else declared.dtype
    view = np.ndarray(declared.shape, storage_dtype, storage, offset * itemsize, [x * itemsize for x in strides])
    return view.astype(declared.dtype, order="C")


def _decode_argument(argument: _Union) -> Any:
    variant, value = _unpack_union(argument)
    match variant:
        case "as_tensor":
            return Value(str(value["name"]))
        case "as_tensors":
            return [Value(str(item["name"])) for item in value]
        case "as_optional_tensor":
            return _decode_argument(value)
        case "as_optional_tensors" | "as_sym_ints":
            return [_decode_argument(item) for item in value]
        case "as_float":  # Infinity and NaN are strings.
            return float(value)
        case "as_floats":
            return [float(item) for item in value]
        case "as_int":
            return msgspec.convert(value, int)
        case "as_ints":
            return msgspec.convert(value, list[int])
        case "as_bool" | "as_string":
            return msgspec.convert(value, bool | str)
        case "as_name" | "as_sym_int" | "as_sym_float" | "as_sym_bool":
            raise make_dynamic_shape_refusal(str(value))
    return None  # Other variants occur in ignored arguments and in unsupported operators.


def _decode_node(node: _Node) -> Call:
    namespace, name, *_ = *node.target.removeprefix("torch.ops.").split("."), ""
    results = (_decode_argument(output) for output in node.outputs)
    values = (value for result in results for value in (result if isinstance(result, list) else [result]))
    # Each entry of the module stack is "key,path,class".
    _, module, *_ = *node.metadata.get("nn_module_stack", "").split(";")[-1].split(","), ""
    arguments = {argument.name: _decode_argument(argument.arg) for argument in node.inputs}
    return make_call(namespace, name, arguments, [value.name for value in values if isinstance(value, Value)], module)
