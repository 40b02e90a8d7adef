"""The TVM targets of the NPUs. This module is imported with `tvm`, so it imports TVM only inside functions."""

from typing import Any

from relay_patterns import CODEGEN
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.names import DEFAULT_ACCELERATOR
from tir_passes.hardware.registry import get_architecture

TAG_PREFIX = "arm/"


def get_target_config(accelerator: str) -> dict[str, Any]:
    """Python cannot register a target kind, so an NPU is an LLVM host with a key and a model."""
    return {"kind": "llvm", "keys": [CODEGEN, "cpu"], "model": accelerator}


def make_target(architecture: Architecture) -> Any:
    import tvm

    return tvm.target.Target(get_target_config(architecture.name))


def get_current_accelerator() -> str | None:
    """Return the NPU of `Target.current()`, or None for any other target."""
    import tvm

    target = tvm.target.Target.current(allow_none=True)
    return str(target.attrs["model"]) if target is not None and CODEGEN in target.keys else None


def get_current_architecture() -> Architecture:
    """Return the NPU that operator rules check against."""
    return get_architecture(get_current_accelerator() or DEFAULT_ACCELERATOR)
