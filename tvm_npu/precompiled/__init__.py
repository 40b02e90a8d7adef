"""Reads and runs models that are already compiled, by Vela or by tvm-npu. No file is ever unpickled."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tir_passes.cascader.objective import Objective
from tir_passes.support.errors import Refusal
from tvm_npu.frontends import TFLITE, read_file
from tvm_npu.frontends.tflite import file
from tvm_npu.precompiled.model import PrecompiledModel
from tvm_npu.precompiled.raw import RawModel
from tvm_npu.precompiled.tflite import NPU_OPERATOR_CODE, TfliteModel
from tvm_npu.simulator import RawNetwork

SYSTEM_OPTIONS = ("board", "config", "system_config", "memory_mode")  # A compiled file does not record these.


def find_precompiled_model(path: str | Path) -> PrecompiledModel | None:
    """Return the model at `path`, or None if it is neither a raw file nor a .tflite with `ethos-u` operators."""
    data = read_file(path)
    if not TFLITE.matches_content(data):
        is_raw = Path(path).suffix.lower() == ".npz" or (data.startswith(b"PK") and b"cmd_data.npy" in data[:64])
        return RawModel(RawNetwork.load(path)) if is_raw else None
    if NPU_OPERATOR_CODE.encode() not in data:
        return None
    try:
        model = file.parse_model(data)
        codes = (file.get_operator_code(model, operator) for operator in model.subgraphs[0].operators)
        return TfliteModel(model) if NPU_OPERATOR_CODE in codes else None
    except Refusal as refusal:
        raise Refusal(f"{path}: {refusal}") from refusal


def check_options(path: str | Path, options: Mapping[str, Any]) -> None:
    """Refuse a keyword of `build` that would have to change the compiled model at `path`."""
    for key, value in options.items():
        if key not in SYSTEM_OPTIONS and value and value != getattr(Objective, key, None):
            raise Refusal(f"{path} is already compiled, so {key} cannot change it. Give the model it was made from.")


def read_precompiled_model(path: str | Path) -> PrecompiledModel:
    if model := find_precompiled_model(path):
        return model
    raise Refusal(
        f"{path} is not a compiled model. Give a .tflite with ethos-u operators or a raw .npz, from Vela or tvm-npu."
    )
