"""The quantization error of each layer, against the same tensor of the float model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relay_patterns.ir.graph import Graph
from relay_patterns.ir.tensor import Tensor
from relay_patterns.qdq.quantized_type import QuantizedType
from tir_passes.ir.views import Array
from tvm_npu.evaluation.dataset import to_real_values
from tvm_npu.evaluation.float_model import TO_NCHW, TO_NHWC
from tvm_npu.explore.views import Record

MAX_SQNR_DB = 100.0  # The value for a tensor without error, since JSON has no infinity.
_MIN_MATCH_SQNR_DB = 6.0  # Tensors of different names are the same layer only if they agree at least this well.


class _Counterpart(NamedTuple):
    name: str
    axes: tuple[int, ...] | None  # The transposition to the quantized tensor's layout.


@dataclass
class _ErrorSums:
    value_count: int = 0
    signal_energy: float = 0.0
    error_energy: float = 0.0
    max_error: float = 0.0
    clipped_count: int = 0

    def add_sample(self, tensor: Tensor, actual: Array, expected: Array) -> _ErrorSums:
        quantized_type = QuantizedType.from_tensor(tensor)
        low, high = quantized_type.dequantize_values(np.add(quantized_type.clamp, [-1, 1]))
        expected = np.nan_to_num(expected.ravel()).astype(np.float64)
        errors = to_real_values(tensor, actual).ravel() - expected
        self.value_count += expected.size
        self.signal_energy += float(expected @ expected)
        self.error_energy += float(errors @ errors)
        self.max_error = max(self.max_error, float(np.abs(errors).max(initial=0)))
        self.clipped_count += int(np.count_nonzero((expected < low) | (expected > high)))
        return self

    @property
    def sqnr_db(self) -> float:
        ratio = self.signal_energy / self.error_energy if self.error_energy else math.inf
        return float(np.clip(10 * math.log10(ratio) if ratio else -math.inf, -MAX_SQNR_DB, MAX_SQNR_DB))


def list_quantized_tensors(graph: Graph) -> list[Tensor]:
    """Return the quantized result of each source operator. The nodes of one operator share its name."""
    results = {tensor.name: tensor for node in graph.nodes for tensor in node.outputs}
    return [tensor for tensor in results.values() if tensor.quantization and tensor.size]


class LayerErrorAccumulator:
    """Tensors are matched by name and otherwise, since converters rename them, by their values in the first sample."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._counterparts: dict[Tensor, _Counterpart] | None = None
        self._sums: dict[Tensor, _ErrorSums] = {}

    def add_sample(self, quantized: Mapping[str, Array], real: Mapping[str, Array]) -> None:
        if self._counterparts is None:
            self._counterparts = {
                tensor: counterpart
                for tensor in list_quantized_tensors(self._graph)
                if tensor.name in quantized and (counterpart := _find_counterpart(tensor, quantized[tensor.name], real))
            }
        for tensor, (name, axes) in self._counterparts.items():
            expected = real[name].transpose(axes) if axes else real[name]
            self._sums.setdefault(tensor, _ErrorSums()).add_sample(tensor, quantized[tensor.name], expected)

    def make_records(self, operator_names: Mapping[str, str]) -> Iterator[Record]:
        """Yield one record per matched layer. `sqnr_loss_db` is relative to its noisiest matched ancestor."""
        levels: dict[Tensor, float] = {}
        for node in self._graph.nodes:
            input_level = min((levels[x] for x in node.inputs if x in levels), default=None)
            for tensor in node.outputs:
                if not (sums := self._sums.get(tensor)):
                    levels |= {} if input_level is None else {tensor: input_level}
                    continue
                assert tensor.quantization and self._counterparts
                levels[tensor], rms_error = sums.sqnr_db, math.sqrt(sums.error_energy / sums.value_count)
                yield {
                    "name": tensor.name,
                    "operator": operator_names[node.name],
                    "float_name": self._counterparts[tensor].name,
                    "sqnr_db": sums.sqnr_db,
                    "sqnr_loss_db": None if input_level is None else input_level - sums.sqnr_db,
                    "rms_error": rms_error,
                    "rms_error_lsb": rms_error / tensor.quantization.scale,
                    "max_error": sums.max_error,
                    "clipped_share": sums.clipped_count / sums.value_count,
                }


def _find_counterpart(tensor: Tensor, actual: Array, real: Mapping[str, Array]) -> _Counterpart | None:
    has_namesake = tensor.name in real and real[tensor.name].size == tensor.size
    scores = {
        _Counterpart(name, axes): _ErrorSums()
        .add_sample(tensor, actual, values.transpose(axes) if axes else values)
        .sqnr_db
        for name, values in real.items()
        if values.size == tensor.size and (name == tensor.name or not has_namesake)
        for axes in (None, TO_NHWC, TO_NCHW)
        if axes is None or (values.ndim == 4 and values.transpose(axes).shape == tensor.shape)
    }
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and (has_namesake or scores[best] >= _MIN_MATCH_SQNR_DB) else None
