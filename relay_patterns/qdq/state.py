"""The analysis state that `QdqBuilder` records for each float tensor, and that the patterns read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from relay_patterns.ir.graph import Node
from relay_patterns.ir.tabulation import TabulatedFunction
from relay_patterns.ir.tensor import Tensor
from relay_patterns.qdq.emitter import Emitter
from relay_patterns.qdq.quantized_type import QuantizedType
from tir_passes.ir.views import Array


class QdqState(Emitter):
    def __init__(self, nodes: list[Node]) -> None:
        super().__init__(nodes)
        self.producers: dict[Tensor, Node] = {}  # The model's original float node for each tensor.
        self.quantized_sources: dict[Tensor, Tensor] = {}  # The quantized tensor that each float tensor equals exactly.
        self.functions: dict[Tensor, TabulatedFunction] = {}
        self.bounds: dict[Tensor, float] = {}  # A bound of the magnitude of each float tensor.
        self.fixed_point_values: dict[Tensor, Any] = {}  # The cache of `fuse_recurrence`.
        self.recurrent_results: set[Tensor] = set()  # The states of cells, and the float tensors after them.
        self.float_projections: set[Tensor] = set()  # Unbounded inputs of cells. See `recurrent.build_projection`.
        self.has_fixed_point_cells = False  # Their error is measured, not bounded.
        self.constant_scales: dict[Tensor, Array] = {}  # Per-element scales of each dequantized constant.
        self.quantized_cache: dict[tuple[Tensor, QuantizedType], Tensor] = {}

    @contextmanager
    def assume_quantized(self, sources: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """Let the patterns treat each float key as equal to its quantized value. The caller accounts for the error."""
        exact_sources, self.quantized_sources = self.quantized_sources, self.quantized_sources | dict(sources)
        try:
            yield
        finally:
            self.quantized_sources = exact_sources
