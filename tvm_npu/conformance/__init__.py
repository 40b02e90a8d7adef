"""Firmware that checks, on a board, each hardware behaviour and each timing assumption that the compiler relies on.

It is a `Program` with one independent command stream per case, exported as a model with a self-test.
"""

from pathlib import Path
from typing import NamedTuple

from tir_passes.hardware.system import System
from tvm_npu.conformance.addressing import add_addressing_cases, add_memory_cases
from tvm_npu.conformance.arithmetic import add_arithmetic_cases, add_rounding_cases
from tvm_npu.conformance.builder import SuiteBuilder
from tvm_npu.conformance.extensions import add_extension_cases
from tvm_npu.conformance.timing import add_timing_cases
from tvm_npu.conformance.windows import add_window_cases
from tvm_npu.deploy.c import CModel, render_project
from tvm_npu.deploy.c_text import render_template
from tvm_npu.deploy.ownership import GENERATED_MARKER, is_exported_file
from tvm_npu.deploy.self_test import Assumption, build_self_test
from tvm_npu.runtime.program import Program
from tvm_npu.support.board_log import compute_build_id
from tvm_npu.support.files import write_files

_MODEL_NAME = "conformance"


class ConformanceProgram(NamedTuple):
    program: Program
    assumptions: list[Assumption]

    def export(self, directory: Path) -> list[Path]:
        model = CModel(self.program, _MODEL_NAME)
        build_id = compute_build_id(step.payload for step in self.program.npu_steps)
        model.self_test = build_self_test(self.program, build_id, self.assumptions)
        main = render_template("self_test/main.c.j2", model=model, mark=GENERATED_MARKER)
        files = render_project(model) | {f"{_MODEL_NAME}_main.c": main}
        return write_files(directory, files, lambda path: is_exported_file(path, _MODEL_NAME))


def build_conformance_program(system: System) -> ConformanceProgram:
    """Each case relies mostly on the behaviours before it, so the first failure names the fault."""
    suite = SuiteBuilder(system)
    add_memory_cases(suite)
    add_rounding_cases(suite)
    add_window_cases(suite)
    add_arithmetic_cases(suite)
    add_addressing_cases(suite)
    add_extension_cases(suite)
    assumptions = add_timing_cases(suite)
    return ConformanceProgram(suite.build_program(), assumptions)
