"""What `import tvm` runs: it registers the targets and operators, and imports the compiler only when one is used."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from relay_patterns import CODEGEN
from relay_patterns.target import TAG_PREFIX, get_current_accelerator, get_target_config
from tir_passes.hardware.registry import ARCHITECTURES
from tir_passes.support.errors import Refusal
from tvm_npu.operator_names import OPERATOR_NAMES

_PACKED_FUNCTIONS = ("read_tensors", "run_program", "run_region", "run_stream", "write_tensors")
_GLOBAL_FUNCTIONS = {f"tvm_npu.{name}": f"tvm_npu.runtime.packed_funcs:{name}" for name in _PACKED_FUNCTIONS} | {
    f"relax.ext.{CODEGEN}": "tvm_npu.backend.external_codegen:compile_regions"
}


def install() -> None:
    import tvm
    import tvm_ffi
    from tvm import relax

    tvm_ffi.register_error(Refusal)  # Otherwise a Refusal raised in a pass becomes a RuntimeError.
    for name in ARCHITECTURES:
        tvm.target.register_tag(TAG_PREFIX + name, get_target_config(name), override=True)
    for name, path in _GLOBAL_FUNCTIONS.items():
        tvm.register_global_func(name, functools.partial(_call_lazily, path), override=True)
    for name in sorted(set(OPERATOR_NAMES) - set(tvm.ir.Op.list_op_names())):  # `load_json` looks operators up by name.
        tvm.ir.register_op_attr(name, "FPurity", True)
        for key, hook in {"FInferType": "infer_type", "FLegalize": "legalize_call"}.items():
            tvm.ir.register_op_attr(name, key, functools.partial(_call_lazily, f"relay_patterns.dialect.calls:{hook}"))

    # TVM has no hook for a target to select its pipeline, and a tag alone would compile for the CPU.
    pipelines = relax.pipeline.PIPELINE_MAP
    pipelines[CODEGEN] = functools.partial(_make_pipeline, pipelines["default"], True)
    for name in ("default", "default_build"):
        pipelines[name] = functools.partial(_make_pipeline, pipelines[name], False)


def _make_pipeline(make_default_pipeline: Callable[[], Any], is_explicit: bool, **keywords: Any) -> Any:
    """Return a pass that offloads with the `keywords` of `tvm_npu.build`, then runs the default pipeline."""
    import tvm

    def run_pipeline(mod: Any, _context: object) -> Any:
        accelerator = get_current_accelerator()
        if not accelerator and not is_explicit:
            return make_default_pipeline()(mod)
        from tvm_npu.backend.options import parse_options
        from tvm_npu.backend.relax_vm import compile_for_vm

        arguments: dict[str, Any] = {"target": accelerator, **keywords}
        with tvm.target.Target("llvm"):
            return make_default_pipeline()(compile_for_vm(mod, parse_options(**arguments)))

    return tvm.transform.module_pass(run_pipeline, opt_level=0, name="EthosUPipeline")


_resolve_function = functools.cache(pkgutil.resolve_name)


def _call_lazily(path: str, *args: Any) -> Any:
    return _resolve_function(path)(*args)
