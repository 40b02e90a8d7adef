"""Compile quantized neural networks for Arm Ethos-U55, U65 and U85 NPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from tir_passes.support.errors import Refusal

if TYPE_CHECKING:
    from tvm_npu.api import Built, build, compare, explain, export, load, partition

__all__ = ["Built", "Refusal", "build", "compare", "explain", "export", "load", "partition"]


def __getattr__(name: str) -> Any:
    """Import `tvm_npu.api` on first use, because importing TVM takes about a second."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("tvm_npu.api"), name)


def __dir__() -> list[str]:
    return __all__
