"""PyTorch programs that PT2E quantized, from a `.pt2` archive (without torch) or from an `ExportedProgram`."""

from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    from relay_patterns.ir.graph import Graph


@runtime_checkable
class ExportedProgram(Protocol):
    """Matches `torch.export.ExportedProgram` without importing torch."""

    graph_signature: Any
    state_dict: Any


def import_exported_program(exported: ExportedProgram) -> Graph:
    from tvm_npu.frontends.pytorch.fx_graph import read_exported_program
    from tvm_npu.frontends.pytorch.reader import import_program

    return import_program(read_exported_program(exported))
