"""The reference implementations that `verify` compares with. The exported names are those for TFLite."""

import importlib
from typing import TYPE_CHECKING, Any

from tvm_npu.reference.interpreters import LITERT, MICRO

if TYPE_CHECKING:
    from tvm_npu.reference.tflite import ReferenceResult, has_engine_dependent_rounding, run_reference
    from tvm_npu.reference.tflite_kernels import isolate_operator

__all__ = ["LITERT", "MICRO", "ReferenceResult", "has_engine_dependent_rounding", "isolate_operator", "run_reference"]


def __getattr__(name: str) -> Any:
    """Import on first use, because the interpreters' process imports this package and does not need TVM."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "tflite_kernels" if name == "isolate_operator" else "tflite"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
