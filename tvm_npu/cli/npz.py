"""Reads and writes the .npz files of inputs and outputs for the command line."""

import io
import lzma
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from relay_patterns.ir.graph import Graph
from relay_patterns.limits import MAX_FILE_BYTES
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends import read_file
from tvm_npu.runtime.executor import check_inputs
from tvm_npu.support.files import has_mark, write_files

_OUTPUT_MARK = "Outputs of tvm-npu run"  # the comment of the archive
_READ_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError),  # Corrupt archive.
    *(tokenize.TokenError, MemoryError, OverflowError, SyntaxError, TypeError, ValueError),  # Corrupt array header.
)
# The NumPy versions that tosa-tools allows leave this untyped.
_read_array: Callable[..., Array] = np.lib.format.read_array


def _read_arrays(path: Path) -> dict[str, Array]:
    data = read_file(path)
    try:
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            return {"arr_0": np.load(io.BytesIO(data), allow_pickle=False)}
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
                raise ValueError(f"it unpacks to over {MAX_FILE_BYTES >> 20} MiB")
            return {
                name.removesuffix(".npy"): _read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except _READ_ERRORS as error:
        raise Refusal(f"{path} is not an .npz of numeric arrays ({error}). Write it with numpy.savez.") from error


def _sort_arrays(arrays: dict[str, Array], names: Sequence[str], signature_keys: Sequence[str]) -> list[Array]:
    """Match each key to an input. Only the key of a model's single input is arbitrary."""
    if len(arrays) != len(names) or len(names) == 1:  # `check_inputs` refuses a wrong count
        return list(arrays.values())
    positional_keys = [f"arr_{index}" for index in range(len(names))]
    short_names = [re.sub(r"^serving_default_|:0$", "", name) for name in names]
    spellings = (positional_keys, short_names, names, signature_keys)  # on a conflict, the later one wins
    indices = {key: index for keys in spellings for index, key in enumerate(keys)}
    remedy = f"Use the keys {', '.join(map(repr, signature_keys or names))}, or save the arrays in order without keys."
    keys_by_index: dict[int, str] = {}
    for key in arrays:
        if key not in indices:
            raise Refusal(f"The key {key!r} names no input of the model. {remedy}")
        if (first_key := keys_by_index.setdefault(indices[key], key)) != key:
            raise Refusal(f"The keys {first_key!r} and {key!r} both name the input {names[indices[key]]!r}. {remedy}")
    return [arrays[keys_by_index[index]] for index in range(len(names))]


def read_single_array(path: Path) -> Array:
    arrays = list(_read_arrays(path).values())
    if len(arrays) != 1:
        raise Refusal(f"{path} holds {len(arrays)} arrays. Save one, with numpy.save.")
    return arrays[0]


def read_inputs(path: Path, graph: Graph) -> list[Array]:
    """Return the arrays of `path` in the order of the graph's inputs, without validating them."""
    return read_runs(path, [x.name for x in graph.inputs], False, _get_signature_keys(graph))[0]


def read_graph_runs(path: Path, graph: Graph, is_sequence: bool) -> list[list[Array]]:
    runs = read_runs(path, [x.name for x in graph.inputs], is_sequence, _get_signature_keys(graph))
    return [check_inputs(graph.inputs, run) for run in runs]


def _get_signature_keys(graph: Graph) -> Sequence[str]:
    return graph.signature.input_keys if graph.signature else ()


def read_runs(
    path: Path, names: Sequence[str], is_sequence: bool, signature_keys: Sequence[str] = ()
) -> list[list[Array]]:
    """The inputs of each run, for a model whose input tensors have these `names`."""
    arrays = _sort_arrays(_read_arrays(path), names, signature_keys)
    if not is_sequence:
        return [arrays]
    lengths = {array.shape[:1] for array in arrays}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise Refusal(f"With --sequence, all arrays in {path} need a first axis of the same length: one item a run.")
    return [list(inputs) for inputs in zip(*arrays, strict=True)]


def write_runs(path: Path, runs: Sequence[Sequence[Array]], is_sequence: bool) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, *(map(np.stack, zip(*runs, strict=True)) if is_sequence else runs[0]))
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = _OUTPUT_MARK.encode()
    write_files(path.parent, {path.name: buffer.getvalue()}, lambda old: _is_output_file(old, runs[0], is_sequence))


def _is_output_file(path: Path, outputs: Sequence[Array], is_sequence: bool) -> bool:
    """Release 0.1 wrote no mark, so a file with exactly the keys, types and shapes of `outputs` counts too."""
    if not zipfile.is_zipfile(path):
        return False
    if has_mark(path, _OUTPUT_MARK):
        return True
    try:
        arrays = _read_arrays(path)
    except Refusal:
        return False
    expected = {f"arr_{index}": (x.dtype, x.shape) for index, x in enumerate(outputs)}
    return {key: (x.dtype, x.shape[is_sequence:]) for key, x in arrays.items()} == expected
