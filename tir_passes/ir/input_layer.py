"""The layer through which the application supplies a streamed input."""

from dataclasses import dataclass

from tir_passes.ir.layers import CpuLayer
from tir_passes.ir.views import View


@dataclass(frozen=True, eq=False)
class InputLayer(CpuLayer):
    """The application writes `rows` of `ofm`, between two command streams. The planner stripes it into bands.

    Any outputs after `ofm` hold one row each, for the CPU operators that convert a row before the NPU reads it.
    """

    rows: range
    is_concurrent: bool = False  # The rows may be written while the preceding command stream runs.

    weights = None

    @property
    def ofm(self) -> View:
        """The input, with shape (rows, 1, elements per row)."""
        return self.outputs[0]
