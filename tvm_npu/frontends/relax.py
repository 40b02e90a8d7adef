"""Reads a Relax module that `tvm.ir.save_json` wrote."""

import json

import tvm

from relay_patterns import dialect, limits
from relay_patterns.ir.graph import Graph
from tir_passes.support.errors import Refusal
from tvm_npu.support.worker import Worker, WorkerCrashError

_DAMAGED = "This saved Relax module is damaged, or from another release of TVM"
_REMEDY = "Save it again with `tvm.ir.save_json`."
_worker = Worker()


def read(data: bytes) -> Graph:
    """A child process reads the file first, because TVM dereferences null fields of a damaged one."""
    try:
        error = _worker.call_function(_find_error, data)
    except WorkerCrashError:
        error = f"{_DAMAGED}. {_REMEDY}"
    if error:
        raise Refusal(error)
    return _read_graph(data)


def _find_error(data: bytes) -> str | None:
    try:
        _read_graph(data)
    except Refusal as refusal:
        return str(refusal)
    except Exception as error:  # TVM raises many types for a malformed node.
        return f"{_DAMAGED} ({error!r:.200}). {_REMEDY}"
    return None


def _read_graph(data: bytes) -> Graph:
    if any(node["type"].endswith(("PrimFunc", "ExternFunc")) for node in json.loads(data)["nodes"]):
        raise Refusal(
            "This Relax module has TIR or external functions, which could run arbitrary code on this computer. "
            "If you trust the file, pass the result of `tvm.ir.load_json` to `tvm_npu.build`."
        )
    module = tvm.ir.load_json(data.decode())
    if not isinstance(module, tvm.IRModule):
        raise Refusal(f"The file holds a {type(module).__name__}, not an IRModule. Save the whole module.")
    graph = dialect.from_relax(module)
    limits.check_count("steps", len(graph.nodes), limits.MAX_TENSORS)
    for tensor in (*graph.parameters, *(x for node in graph.nodes for x in node.outputs)):
        limits.check_shape(tensor.name, tensor.shape)
    return graph
