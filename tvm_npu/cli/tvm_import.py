"""Makes `import tvm` four times as fast in a command's process, by omitting the parts of TVM that no command uses."""

import functools
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_AUTOLOAD_VARIABLE = "TVM_DEVICE_BACKEND_AUTOLOAD"
_DEFERRED_MODULES = {
    *(f"tvm.relax.backend.{name}" for name in ("adreno", "cpu_generic", "cuda", "gpu_generic", "metal", "rocm")),
    "tvm.relax.distributed",
    "tvm.relax.frontend",
    "tvm.relax.op._op_gradient",
    "tvm.relax.training",
    "tvm.s_tir.dlight",
    "tvm.s_tir.meta_schedule",
}


class _TvmLoader(SourceFileLoader):
    """Omits the distributed runtime, which TVM treats as optional, and the GPU backends.

    Importing either throws a C++ exception, for whose backtrace TVM indexes the symbols of its library: 0.3 s, 60 MiB.
    """

    def exec_module(self, module: ModuleType) -> None:
        from tvm_ffi import registry

        # TVM lists the 2,000 global functions again for each of its 40 modules that bind some of them.
        list_names = registry.list_global_func_names
        registry.list_global_func_names = functools.cache(list_names)
        sys.modules["tvm.runtime.disco"] = None  # type: ignore[assignment]
        user_setting = os.environ.get(_AUTOLOAD_VARIABLE)
        os.environ[_AUTOLOAD_VARIABLE] = "0"
        try:
            super().exec_module(module)
        finally:
            registry.list_global_func_names = list_names
            if user_setting is None:
                del os.environ[_AUTOLOAD_VARIABLE]
            else:
                os.environ[_AUTOLOAD_VARIABLE] = user_setting
        importlib.import_module("tvm_npu.plugin").install()


class TvmFinder:
    """An entry for `sys.meta_path`, so that a command that does not need TVM still does not import it."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (name != "tvm" and name not in _DEFERRED_MODULES) or not (spec := PathFinder.find_spec(name, path)):
            return None
        assert spec.origin and spec.loader
        spec.loader = _TvmLoader(name, spec.origin) if name == "tvm" else importlib.util.LazyLoader(spec.loader)
        return spec
