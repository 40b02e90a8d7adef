"""`relax.ext.ethos-u`, which `RunCodegen` calls with the `Codegen` functions of a partitioned module."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from relay_patterns.partition.partitioner import ACCELERATOR_ATTRIBUTE
from relay_patterns.target import get_current_architecture
from tir_passes.support.errors import Refusal
from tvm_npu.backend.options import parse_options
from tvm_npu.backend.pipeline import compile_model
from tvm_npu.runtime import packed_funcs
from tvm_npu.runtime.serialization import serialize_value

# These describe a whole model, whereas RunCodegen passes only its regions.
_MODEL_OPTIONS = ("signature", "nhwc", "integer_io", "streamed_input", "external_inputs", "resident_weights")


def compile_regions(
    functions: Sequence[relax.Function], options: Mapping[str, Any], _constant_names: object
) -> list[Any]:
    """Return one runtime module per function. `options` are keywords of `tvm_npu.build`."""
    keywords = dict(options or {})
    if names := [name for name in keywords if name.endswith("_budget") or name in _MODEL_OPTIONS]:
        raise Refusal(
            f"RunCodegen compiles each region by itself, so it cannot apply {names[0]!r} to the whole model. "
            "Pass that option to relax.get_pipeline('ethos-u', ...) or to tvm_npu.build."
        )
    accelerator = keywords.pop(ACCELERATOR_ATTRIBUTE, None)
    return [_compile_region(function, accelerator, keywords) for function in functions]


def _compile_region(function: relax.Function, accelerator: str | None, keywords: Mapping[str, Any]) -> Any:
    target = accelerator or function.attrs.get(ACCELERATOR_ATTRIBUTE) or get_current_architecture().name
    mod = tvm.IRModule({"main": function.without_attr("Codegen").with_attr("global_symbol", "main")})
    program = compile_model(mod, parse_options(target, **keywords)).program
    # The program is a string constant of the stub, so it survives export_library and needs no global state.
    encoded = base64.b64encode(serialize_value(program.drop_records())).decode()
    buffers = [tirx.decl_buffer(x.tensor.shape, x.tensor.dtype) for x in (*program.inputs, *program.outputs)]
    call = tirx.call_packed(packed_funcs.get_global_name(packed_funcs.run_program), encoded, *buffers)
    stub = tirx.PrimFunc(buffers, tirx.Evaluate(call)).with_attr("global_symbol", function.attrs["global_symbol"])
    return tirx.build(stub, "llvm")
