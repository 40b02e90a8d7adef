"""Version 7 of microTVM's Model Library Format: the C sources in a tar archive, with their metadata."""

import io
import json
import struct
import tarfile
from collections.abc import Sequence
from typing import Any

from tir_passes.support.integer_math import round_up
from tvm_npu.backend.build import Build
from tvm_npu.backend.stored_build import StoredBuild
from tvm_npu.deploy.c import CModel, IOTensor
from tvm_npu.deploy.c_text import render_directory
from tvm_npu.deploy.ownership import GENERATED_MARKER

_CPU_DEVICE_TYPE = 1  # DLPack's kDLCPU.
_CACHE_LINE_BYTES = 32  # The default of TVMGEN_CACHE_LINE in the generated header.
_EMPTY_PARAMS = struct.pack("<4Q", 0xF7E58D4F05049CB7, 0, 0, 0)  # TVM's magic number, followed by an empty dictionary.


def generate_files(built: Build | StoredBuild, name: str, has_self_test: bool = False) -> dict[str, bytes]:
    model = CModel(built.program, name, has_self_test)
    header, code, data = model.render_sources().values()
    members = {
        f"codegen/host/include/{model.prefix}.h": header,
        f"codegen/host/src/{name}_lib0.c": code,
        f"codegen/host/src/{name}_lib1.c": data,
        "metadata.json": json.dumps(_build_metadata(built, model), indent=2, sort_keys=True),
        f"src/{name}.relax": built.compilation.partition.module().script(),
        **render_directory("mlf", mark=GENERATED_MARKER),
    }
    contents = {path: text.encode() for path, text in members.items()} | {f"parameters/{name}.params": _EMPTY_PARAMS}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path, content in sorted(contents.items()):
            entry = tarfile.TarInfo(f"./{path}")  # Omit the owner and mtime so that the archive is reproducible.
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return {f"{name}.tar": archive.getvalue()}


def _build_metadata(built: Build | StoredBuild, model: CModel) -> dict[str, Any]:
    def describe_tensors(io_tensors: Sequence[IOTensor]) -> dict[str, Any]:
        return {io_tensor.member: {"dtype": io_tensor.tensor.dtype, "size": io_tensor.size} for io_tensor in io_tensors}

    program = model.program
    main = {
        "device": _CPU_DEVICE_TYPE,
        "constants_size_bytes": built.report["flash_bytes"],
        "workspace_size_bytes": sum(
            round_up(size, _CACHE_LINE_BYTES) for size in (program.arena_bytes, program.cache_bytes)
        ),
        "io_size_bytes": sum(io_tensor.size for io_tensor in model.inputs + model.outputs),
        "inputs": describe_tensors(model.inputs),
        "outputs": describe_tensors(model.outputs),
    }
    functions = [*(f"{model.prefix}_{stream.name}" for stream in model.streams), *model.functions.values()]
    operators = [
        {"function_name": function_name, "workspace": [{"device": _CPU_DEVICE_TYPE, "workspace_size_bytes": 0}]}
        for function_name in functions
    ]
    module = {
        "model_name": model.name,
        "export_datetime": "1970-01-01 00:00:00Z",
        "executors": ["aot"],
        "style": "full-model",
        "target": [f"ethos-u -accelerator_config={model.system.architecture.name}", "c -keys=cpu"],
        "external_dependencies": [],
        "memory": {"functions": {"main": [main], "operator_functions": operators}},
    }
    return {"version": 7, "modules": {model.name: module}}
