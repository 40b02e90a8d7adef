"""A compilation with its report, as the exporters and the views read it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from relay_patterns.ir.graph import Graph
from tvm_npu.backend.compilation import Compilation
from tvm_npu.backend.options import CompileOptions
from tvm_npu.backend.report import make_report
from tvm_npu.runtime.program import Program


@dataclass(frozen=True, eq=False, repr=False)
class Build:
    compilation: Compilation

    @property
    def graph(self) -> Graph:
        return self.compilation.graph

    @property
    def options(self) -> CompileOptions:
        return self.compilation.options

    @property
    def program(self) -> Program:
        return self.compilation.program

    @cached_property
    def report(self) -> dict[str, Any]:
        """The content of report.json."""
        return make_report(self.compilation)
