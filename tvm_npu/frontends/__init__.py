"""Importers that convert a model file to a `qnn` graph."""

import pkgutil
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from relay_patterns.limits import MAX_FILE_BYTES
from tir_passes.support.errors import Refusal
from tir_passes.support.paths import is_file

if TYPE_CHECKING:
    from relay_patterns.ir.graph import Graph


class Importer(NamedTuple):
    suffixes: tuple[str, ...]
    matches_content: Callable[[bytes], bool]  # A content match takes precedence over the suffix.
    entry_point: str  # The `module:function` that converts file bytes to a Graph. It is imported lazily.
    takes_directory: bool = False  # If true, the second argument is the directory of external data files.


TFLITE = Importer(
    (".tflite", ".lite"), lambda data: data[4:8] == b"TFL3", "tvm_npu.frontends.tflite.reader:import_tflite"
)
ONNX = Importer(
    (".onnx",),
    # Match the protobuf ir_version field, followed by the tag of a known field.
    lambda data: bool(re.match(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]", data)),
    "tvm_npu.frontends.onnx.reader:import_onnx",
    takes_directory=True,
)
TOSA = Importer((".tosa",), lambda data: data[4:8] == b"TOSA", "tvm_npu.frontends.tosa.reader:import_tosa")
RELAY = Importer(
    (".json", ".tar"),
    lambda data: bool(re.match(rb'\s*{\s*"root"', data)) or data[257:262] == b"ustar",
    "tvm_npu.frontends.relay.reader:import_relay",
)
RELAX = Importer(
    (".json",), lambda data: bool(re.match(rb"\s*{", data)) and b'"root_index"' in data, "tvm_npu.frontends.relax:read"
)
PYTORCH = Importer(
    (".pt2", ".pt", ".pth", ".pte"),  # The importer refuses all but the first, with the step that is missing.
    lambda data: data.startswith(b"PK\3\4") and (b"/archive_format" in data or b"/data.pkl" in data),
    "tvm_npu.frontends.pytorch.reader:import_pt2",
)
IMPORTERS = (TFLITE, ONNX, PYTORCH, TOSA, RELAY, RELAX)


def read_file(path: str | Path) -> bytes:
    path = Path(path)
    try:
        if not is_file(path):
            raise Refusal(f"There is no file {path}. Check the path.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise Refusal(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB. Use a smaller one.")
        data = path.read_bytes()
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    if not data:
        raise Refusal(f"{path} is empty. Export or download it again.")
    if data.startswith(b"version https://git-lfs"):
        raise Refusal(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    return data


def select_importer(path: str | Path, data: bytes) -> Importer:
    by_content = [importer for importer in IMPORTERS if importer.matches_content(data)]
    by_suffix = [importer for importer in IMPORTERS if Path(path).suffix.lower() in importer.suffixes]
    if not by_content + by_suffix:
        supported_suffixes = ", ".join(dict.fromkeys(importer.suffixes[0] for importer in IMPORTERS))
        raise Refusal(
            f"{path} is in no format that tvm-npu reads. Export a quantized model as one of: {supported_suffixes}."
        )
    return (by_content + by_suffix)[0]


def check_signature(graph: Graph, signature: str | None) -> Graph:
    """Return `graph`, unless `signature` names another signature than the one that it was imported from."""
    if signature is not None and graph.signature is None:
        raise Refusal(f"The model has no signatures, so {signature!r} cannot be selected. Omit --signature.")
    if signature is not None and graph.signature and graph.signature.name != signature:
        raise Refusal(
            f"The module holds only the signature {graph.signature.name!r}. "
            f"Load the .tflite file again with signature={signature!r}."
        )
    return graph


@contextmanager
def add_path_context(path: str | Path) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        refusal.args = (f"{path}: {refusal}",)
        raise


def read_graph(path: str | Path, signature: str | None = None) -> Graph:
    data = read_file(path)
    importer = select_importer(path, data)
    with add_path_context(path):
        import_model: Callable[..., Graph] = pkgutil.resolve_name(importer.entry_point)
        if importer is TFLITE:
            graph = import_model(data, signature)
        else:
            graph = import_model(data, Path(path).parent) if importer.takes_directory else import_model(data)
        check_signature(graph, signature)
    if not any(tensor.size for tensor in graph.outputs):
        raise Refusal(f"{path}: Every output is empty. Export the model again with fixed, positive sizes.")
    dtypes = {x.dtype for x in (*graph.inputs, *(x for node in graph.nodes for x in node.outputs))}
    if "float32" in dtypes and not dtypes & {"int8", "uint8", "int16"}:
        if "uint16" in dtypes:
            raise Refusal(
                f"{path}: Its activations are uint16, and the NPU's 16-bit type is signed. Quantize it to int16: in "
                "ONNX Runtime, with activation_type=QuantType.QInt16 and extra_options={'ActivationSymmetric': True}."
            )
        raise Refusal(
            f"{path}: This is a float model, or only its weights are quantized. The NPU needs integer activations too. "
            "Quantize it with sample inputs (static or full-integer quantization), and export it again."
        )
    return graph
