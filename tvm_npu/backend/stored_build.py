"""What a `tvm.compile` result stores, so that firmware can be exported from it, also after `export_library`."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import relax

from relay_patterns.dialect.foreign import ExternalCall
from tir_passes.support.errors import Refusal
from tvm_npu.backend.compilation import Compilation
from tvm_npu.backend.options import CompileOptions
from tvm_npu.backend.pipeline import Pipeline
from tvm_npu.backend.report import make_report
from tvm_npu.runtime.program import Program
from tvm_npu.runtime.serialization import deserialize_value, serialize_value

PROGRAM_FUNCTION = "ethos_u_program"  # The VM function that returns a serialized StoredBuild.


@dataclass(frozen=True)
class StoredBuild:
    program: Program
    report: dict[str, Any]
    module_json: str
    entry: str
    options: CompileOptions

    @functools.cached_property
    def compilation(self) -> Compilation:
        """The result of compiling the module again, for the formats that need more than the program."""
        pipeline = Pipeline(self.options, self.entry)
        pipeline.run(tvm.ir.load_json(self.module_json))
        return replace(pipeline.compilation, program=self.program)


def check_exportable(program: Program) -> None:
    if calls := [step.node.op for step in program.cpu_steps if isinstance(step.node.op, ExternalCall)]:
        raise Refusal(
            f"Firmware cannot call {calls[0].name}, which belongs to another backend. "
            "Compile the module without that backend's partitioning, or run it in the Relax VM."
        )


def encode_build(compilation: Compilation, mod: tvm.IRModule, entry: str) -> bytes:
    """Serialize a `StoredBuild`, or the message with which an export must be refused."""
    try:
        check_exportable(compilation.program)
    except Refusal as refusal:
        return serialize_value(str(refusal))
    program, module_json = compilation.program.drop_records(), tvm.ir.save_json(mod)
    return serialize_value(StoredBuild(program, make_report(compilation), module_json, entry, compilation.options))


def read_build(executable: Any) -> StoredBuild:
    """`executable` is a result of `tvm.compile` or `relax.build`, or its exported library after `load_module`."""
    try:
        data = relax.VirtualMachine(executable, tvm.cpu())[PROGRAM_FUNCTION]().numpy().tobytes()
    except (AttributeError, ValueError, TypeError) as error:
        raise Refusal(
            f"This {type(executable).__name__} holds no NPU program. "
            "Give the result of tvm.compile for a target such as 'arm/ethos-u55-128'."
        ) from error
    stored: StoredBuild | str = deserialize_value(data)
    if isinstance(stored, str):
        raise Refusal(stored)
    return stored
