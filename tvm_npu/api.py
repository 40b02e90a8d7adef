"""The Python API: load, partition, build and export a model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import tvm
from numpy.typing import ArrayLike

from relay_patterns import dialect
from relay_patterns import partition as partitioning
from relay_patterns.dialect.source_file import attach_source_file
from relay_patterns.ir.graph import Graph
from relay_patterns.transform import partition_graph
from tir_passes.hardware.names import DEFAULT_ACCELERATOR
from tir_passes.hardware.registry import get_architecture
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu import deploy
from tvm_npu.backend.build import Build
from tvm_npu.backend.cpu_cycles import estimate_cpu_cycles
from tvm_npu.backend.io_format import IOFormat
from tvm_npu.backend.options import parse_options
from tvm_npu.backend.pipeline import compile_model
from tvm_npu.backend.report import summarize_report
from tvm_npu.backend.stored_build import read_build
from tvm_npu.backend.target import parse_accelerator_name
from tvm_npu.frontends import check_signature, read_graph
from tvm_npu.frontends.pytorch import ExportedProgram, import_exported_program
from tvm_npu.runtime.executor import ProgramRunner

if TYPE_CHECKING:
    from tvm_npu.explore.comparison import Comparison
    from tvm_npu.explore.explanation import BuildExplanation, Explanation
    from tvm_npu.explore.operators import PartitionView

type Model = str | Path | tvm.IRModule | Graph | ExportedProgram


@dataclass(frozen=True, repr=False)
class Partition(partitioning.Partition):
    """A partition with HTML and text representations."""

    imported: Graph  # Before simplification, with the operators of the user's model.

    def explain(self) -> PartitionView:
        """Return tables of the operators and the CPU fallbacks."""
        from tvm_npu.explore.operators import PartitionView

        return PartitionView(self, self.imported)

    def _repr_html_(self) -> str:
        return self.explain()._repr_html_()

    def __repr__(self) -> str:
        return repr(self.explain())


class Built(Build):
    """A compiled model."""

    @property
    def _runner(self) -> ProgramRunner:
        """Unlike `cached_property`, `setdefault` gives racing threads the same runner, and so the same state."""
        cache: dict[str, ProgramRunner] = vars(self)
        return cache.get("_runner") or cache.setdefault("_runner", ProgramRunner(self.program, self.compilation.plan))

    def run(self, *inputs: ArrayLike) -> list[Array]:
        """Run one inference on the simulator. Inputs and outputs are in model order; state persists."""
        return self._runner.run(*inputs)

    def tensors(self, *inputs: ArrayLike) -> dict[str, Array]:
        """Run one inference and return its intermediate tensors by name, except those optimized away."""
        from tvm_npu.explore.tensors import capture_tensors

        return {x.name: value for x, value in capture_tensors(self, self._runner, inputs).items()}

    def reset(self) -> None:
        """Reset the state tensors to their initial values."""
        self._runner.reset()

    def export(
        self,
        directory: str | Path,
        format: str = deploy.DEFAULT_FORMAT,
        name: str = "default",
        *,
        self_test: bool = False,
    ) -> list[Path]:
        """Write the files of one format and report.json, and return their paths. NAME.report.json gets a copy."""
        return deploy.export_model(self, Path(directory), format, name, self_test)

    def explain(self, title: str = "Build") -> BuildExplanation:
        """Return the views of operator placement, fallback reasons, cycles and memory."""
        from tvm_npu.explore.explanation import BuildExplanation

        return BuildExplanation(self, title)

    def _repr_html_(self) -> str:
        return self.explain()._repr_html_()

    def __repr__(self) -> str:
        return summarize_report(self.report)


def load(path: Model, *, signature: str | None = None, nhwc: bool = False, integer_io: bool = False) -> tvm.IRModule:
    """Import a model file of any supported format, or an `ExportedProgram`, as a Relax module of `qnn.*` operators."""
    graph = IOFormat(nhwc, integer_io).apply_to_graph(import_graph(path, signature))
    mod = dialect.to_relax(graph)
    return attach_source_file(mod, graph.tflite) if graph.tflite else mod


def partition(model: Model, target: object = DEFAULT_ACCELERATOR, *, signature: str | None = None) -> Partition:
    """Return the NPU regions of `model` and the fallback reasons of each CPU operator."""
    architecture = get_architecture(parse_accelerator_name(target))
    graph = import_graph(model, signature)
    return Partition(**vars(partition_graph(graph, architecture, estimate_cpu_cycles)), imported=graph)


def build(model: Model, target: object = None, **options: Any) -> Built:
    """Compile a model file or a Relax module. Raises `Refusal` if no schedule meets the budgets.

    The `options` are the command's target flags, such as `optimise` and `sram_budget`; see `parse_options`.
    """
    parsed = parse_options(target, **options)
    source = model if isinstance(model, tvm.IRModule) else import_graph(model, parsed.signature)
    return Built(compile_model(source, parsed))


def export(
    executable: Any,
    directory: str | Path,
    format: str = deploy.DEFAULT_FORMAT,
    name: str = "default",
    *,
    self_test: bool = False,
) -> list[Path]:
    """Write what `Built.export` writes, from a result of `tvm.compile` or from its loaded library."""
    return deploy.export_model(read_build(executable), Path(directory), format, name, self_test)


def explain(model: Model, target: object = None, **options: Any) -> Explanation:
    """Return `build(...).explain()`, or analyze a precompiled file, such as Vela's, for its own target."""
    from tvm_npu.explore.compiled import explain_compiled

    if not isinstance(model, str | os.PathLike):
        return build(model, target, **options).explain()
    return explain_compiled(Path(model), **options) or build(model, target, **options).explain(Path(model).name)


def compare(model: Model | Sequence[Built | str | Path], target: object = None, **options: Any) -> Comparison:
    """Compare a list of builds and compiled files, or build `model` for each combination of list-valued options."""
    from tvm_npu.explore import comparison

    if isinstance(model, list | tuple):
        return comparison.compare_builds(model, **options)
    graph = import_graph(cast(Model, model), options.pop("signature", None))
    return comparison.compare_options(graph, target, options, Built)


def import_graph(model: Model, signature: str | None = None) -> Graph:
    if isinstance(model, str | os.PathLike):
        return read_graph(Path(model), signature)
    if isinstance(model, Graph):
        return check_signature(model, signature)
    if isinstance(model, tvm.IRModule):
        return check_signature(dialect.from_relax(model), signature)
    if isinstance(model, ExportedProgram):
        return check_signature(import_exported_program(model), signature)
    raise Refusal(
        f"A model is the path of a file, a Relax IRModule or a torch ExportedProgram, not a {type(model).__name__}."
    )
