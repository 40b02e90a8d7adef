"""Partitions a network into cascades by dynamic programming, minimizing cycles per SRAM limit."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tir_passes.cascader.constants import ConstantCache
from tir_passes.cascader.estimates import CascadeEstimator
from tir_passes.cascader.plan import Cascade
from tir_passes.cascader.policies import build_policies
from tir_passes.cascader.stripe_configs import estimate_dma_cycles
from tir_passes.cascader.tuning import KERNEL_COMMAND_BYTES, KERNEL_PENALTY, PEAK_BYTE_PENALTY
from tir_passes.cascader.variants import Variant
from tir_passes.ir.layers import Layer
from tir_passes.ir.views import Array


class Partition:
    """The cascades of a network. Equal partitions of one search are one object."""

    def __init__(self, search: CascadeSearch, choices: Array, peak_bytes: float, kernel_count: int) -> None:
        """`choices` holds, for each layer, the index of the candidate that ends there, or -1 within a cascade."""
        self._search, self._choices = search, choices
        self.peak_bytes, self.kernel_count = peak_bytes, kernel_count

    @functools.cached_property
    def cascades(self) -> tuple[Cascade, ...]:
        choices = enumerate(self._choices.tolist(), 1)
        return tuple(self._search.build_cascade(end, index) for end, index in choices if index >= 0)


class CascadeSearch:
    def __init__(self, variant: Variant, constants: ConstantCache, report_progress: Callable[[], object]) -> None:
        self.variant = variant
        self.policies = build_policies(variant, constants)
        estimator = CascadeEstimator(variant, self.policies)
        self._partitions: dict[bytes, Partition] = {}
        self.candidates = []
        for end in range(len(variant.dataflow.nodes)):
            self.candidates.append(estimator.estimate_candidates(end))
            report_progress()
        layers = [node.layer for node in variant.dataflow.nodes]
        self.weight_bytes = [constants.estimate_bytes(layer) if isinstance(layer, Layer) else 0 for layer in layers]
        # The useful prefetch after each layer: the maximum excess of later fetch cycles over compute cycles.
        self.max_prefetch_credit = [0.0] * len(layers)
        for end in range(len(layers) - 1, 0, -1):
            transfer_cycles = self.weight_bytes[end] and estimate_dma_cycles(variant.system, self.weight_bytes[end])
            fetch_cycles = transfer_cycles + KERNEL_COMMAND_BYTES / variant.system.constants.bytes_per_cycle
            compute_cycles = self.candidates[end].compute_cycles[self.candidates[end].start == end].min()
            if isinstance(layers[end], Layer) and isinstance(layers[end - 1], Layer):
                self.max_prefetch_credit[end - 1] = max(
                    fetch_cycles, self.max_prefetch_credit[end] + fetch_cycles - compute_cycles
                )

    def estimate_min_sram(self) -> int:
        """Return the smallest estimated peak of any partition, in bytes."""
        peaks = np.zeros(len(self.candidates) + 1)
        for end, candidates in enumerate(self.candidates):
            peaks[end + 1] = np.maximum(peaks[candidates.start], candidates.peak_bytes).min()
        return int(np.ceil(peaks[-1]))

    def adjust_peaks(self, peaks: Mapping[Cascade, int]) -> CascadeSearch:
        """Return a copy with the measured `peaks`. Other policies for the same layers get the same error."""
        search = copy.copy(self)
        search.candidates, search._partitions = list(self.candidates), {}
        for cascade, peak in peaks.items():
            candidates = self.candidates[cascade.end - 1]
            has_same_start = candidates.start == cascade.start
            matches = (i for i in np.flatnonzero(has_same_start) if self.build_cascade(cascade.end, int(i)) == cascade)
            error = max(0.0, peak - candidates.peak_bytes[next(matches)])
            search.candidates[cascade.end - 1] = candidates._replace(
                peak_bytes=candidates.peak_bytes + error * has_same_start
            )
        return search

    def add_peak_penalty(self, sram_bytes: float) -> CascadeSearch:
        """Return a copy that avoids cascades above `sram_bytes` wherever it can."""
        search = copy.copy(self)
        search._partitions = {}
        search.candidates = [
            c._replace(risk_cycles=c.risk_cycles + PEAK_BYTE_PENALTY * np.maximum(c.peak_bytes - sram_bytes, 0))
            for c in self.candidates
        ]
        return search

    def estimate_max_useful_sram(self) -> int:
        """Return the SRAM bytes above which the cycles no longer decrease."""
        peak = max(
            float(candidates.peak_bytes[candidates.start == end].max())
            for end, candidates in enumerate(self.candidates)
        )
        return int(
            peak
            + min(max(self.max_prefetch_credit) * self.variant.system.constants.bytes_per_cycle, sum(self.weight_bytes))
        )

    def find_fastest_partitions(
        self, sram_limits: Sequence[int], credit_weights: Sequence[float], kernel_penalty: float = KERNEL_PENALTY
    ) -> list[list[tuple[float, Partition]]]:
        """Return (estimated cycles, partition) by credit weight and SRAM limit. Limits are >= `estimate_min_sram()`.

        The state after each layer is the cycle count and the prefetch credit: the fetch cycles of the weights that were
        loaded into unused SRAM while the port was idle.
        """
        sram = np.tile(np.array(sram_limits, np.float32), len(credit_weights))
        credit_weight = np.repeat(np.array(credit_weights, np.float32), len(sram_limits))
        limit_indices = np.arange(len(sram))
        bytes_per_cycle = np.float32(self.variant.system.constants.bytes_per_cycle)
        cycles = np.zeros((len(self.candidates) + 1, len(sram)))
        credit = np.zeros(cycles.shape, np.float32)
        free_bytes = np.zeros(cycles.shape, np.float32)  # At the end of each layer.
        penalties = np.zeros(cycles.shape)  # What the search minimizes in addition to the cycles.
        choices = np.zeros((len(self.candidates), len(sram)), np.int32)
        for end, candidates in enumerate(self.candidates):
            (
                peak,
                final_bytes,
                weight_bytes,
                compute_cycles,
                port_cycles,
                blocking_cycles,
                tail_cycles,
                kernel_count,
                risk,
            ) = (column[:, None] for column in candidates[2:])
            credit_in = np.minimum(credit[candidates.start], (sram - (peak - weight_bytes)) / bytes_per_cycle)
            # The weights of a single kernel are prefetched only if their whole buffer fits beside the previous layer.
            credit_in *= (kernel_count > 1) | (weight_bytes <= free_bytes[candidates.start])
            stall_cycles = np.maximum(
                np.maximum(blocking_cycles, port_cycles + tail_cycles - compute_cycles) - credit_in, 0
            )
            credit_capacity = np.minimum((sram - final_bytes) / bytes_per_cycle, self.max_prefetch_credit[end])
            credit_out = np.maximum(
                np.minimum(credit_in + stall_cycles + (compute_cycles - port_cycles), credit_capacity), 0
            )
            total = np.where(peak <= sram, cycles[candidates.start] + (compute_cycles + stall_cycles), np.inf)
            penalty = penalties[candidates.start] + (kernel_penalty * kernel_count + risk)
            best = choices[end] = (total + penalty - credit_weight * credit_out).argmin(axis=0)
            free_bytes[end + 1] = sram - final_bytes[best, 0]
            penalties[end + 1] = penalty[best, limit_indices]
            cycles[end + 1], credit[end + 1] = total[best, limit_indices], credit_out[best, limit_indices]
        results = zip(cycles[-1].tolist(), self._trace_partitions(choices), strict=True)
        return list(map(list, itertools.batched(results, len(sram_limits), strict=True)))

    def _trace_partitions(self, choices: Array) -> Iterator[Partition]:
        """Each column of `choices` holds the index of the best candidate that ends at each layer."""
        next_start = np.full(choices.shape[1], len(choices))
        peak_bytes, kernel_count = np.zeros((2, choices.shape[1]))
        for end in reversed(range(len(choices))):
            candidates, best, is_end = self.candidates[end], choices[end], next_start == end + 1
            np.maximum(peak_bytes, candidates.peak_bytes[best], out=peak_bytes, where=is_end)
            kernel_count += candidates.kernel_count[best] * is_end
            np.copyto(next_start, candidates.start[best], where=is_end)
            best[~is_end] = -1
        for column, peak, count in zip(choices.T, peak_bytes.tolist(), kernel_count.tolist(), strict=True):
            key = column.tobytes()
            yield self._partitions.setdefault(key, Partition(self, np.frombuffer(key, choices.dtype), peak, int(count)))

    def build_cascade(self, end: int, index: int) -> Cascade:
        candidates = self.candidates[end - 1]
        start, selected = int(candidates.start[index]), self.policies.selected[:, candidates.policy[index]]
        return Cascade(
            start, tuple(self.policies.configs[position][selected[position]] for position in range(start, end))
        )
