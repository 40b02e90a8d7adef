"""Estimates the SRAM of all cascades that end at a layer, under all policies, without scheduling.

At time `t`, a layer has written the fraction `t + lead` of its output, where its lead is the lookahead that its
readers' windows require. The live bytes of each buffer follow from the leads of its writers and readers, and their sum
peaks when some layer starts or ends.
"""

import itertools
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from tir_passes.cascader.dataflow import Operand, RowLayout
from tir_passes.cascader.policies import Policies
from tir_passes.cascader.tuning import FOOTPRINT_SAMPLE_COUNT, MAX_CASCADE_LENGTH
from tir_passes.cascader.variants import Variant
from tir_passes.hardware.accelerator import ALIGNMENT
from tir_passes.ir.layers import Layer
from tir_passes.ir.views import Array, Role
from tir_passes.support.integer_math import round_up

_EPSILON = 1e-4


class Footprint(NamedTuple):
    """SRAM bytes, in arrays of shape (first layers, policies)."""

    peak_bytes: Array
    final_bytes: Array  # when the last layer ends
    weight_bytes: Array  # The part of `peak_bytes` that holds weights.


class _ReadWindow(NamedTuple):
    position: int
    lookahead: float  # The fraction of the buffer needed beyond the reader's progress.
    lookbehind: Array  # The fraction retained before the reader's progress, per policy.


class _LiveBytes(NamedTuple):
    """Live bytes of shape (buffers, policies, times), and the first and last user of each buffer."""

    first_use: Array
    last_use: Array
    produced: Array  # if the cascade writes it
    transient: Array  # The part of `produced` that is dead between stripes, and can share memory.
    live_in: Array  # if an earlier cascade wrote it


class FootprintEstimator:
    def __init__(self, variant: Variant, policies: Policies) -> None:
        self.variant, self.policies, self.nodes = variant, policies, variant.dataflow.nodes
        self.row_layouts = [
            row_layout for row_layout in variant.dataflow.row_layouts.values() if row_layout.buffer.role != Role.STATE
        ]
        self.first_use = np.array([row_layout.first_use for row_layout in self.row_layouts])
        self.last_use = np.array([min(row_layout.last_use, len(self.nodes)) for row_layout in self.row_layouts])
        self.can_roll = np.array([row_layout.can_roll for row_layout in self.row_layouts])
        self.reads: dict[RowLayout, list[_ReadWindow]] = {
            row_layout: [] for row_layout in variant.dataflow.row_layouts.values()
        }
        for position, node in enumerate(self.nodes):
            for operand in node.reads:
                self.reads[operand.row_layout].append(self._compute_read_window(position, operand))
        self.readers = [
            sorted(
                (read for write in node.writes for read in self.reads[write.row_layout] if read.position > position),
                key=attrgetter("position"),
            )
            for position, node in enumerate(self.nodes)
        ]
        sizes = np.array(
            [round_up(variant.get_buffer_bytes(row_layout), ALIGNMENT) for row_layout in self.row_layouts], np.float32
        )
        sram = variant.system.sram_region
        self.internal_bytes, self.boundary_bytes = (
            sizes * [variant.get_region(row_layout, is_internal) == sram for row_layout in self.row_layouts]
            for is_internal in (True, False)
        )
        self.written_fractions = list(map(self._compute_written_fractions, self.row_layouts))
        self.slack, self.is_transient = (
            np.array(x) for x in zip(*map(self._estimate_rolling_slack, self.row_layouts), strict=True)
        )

    def _compute_written_fractions(self, row_layout: RowLayout) -> dict[int, float]:
        """Return the fraction of a buffer's rows that is live after each layer, until its writers have spanned all."""
        fractions: dict[int, float] = {}
        low, high = row_layout.row_count, 0
        for position, next_position in itertools.pairwise(row_layout.writers):
            for write in (write for write in self.nodes[position].writes if write.row_layout is row_layout):
                start, end = write.get_buffer_rows(0, self.nodes[position].height)
                low, high = min(low, start), max(high, end)
            if high - low == row_layout.row_count or row_layout.buffer.role == Role.INPUT:
                break
            fractions |= dict.fromkeys(range(position, next_position), (high - low) / row_layout.row_count)
        return fractions

    def _compute_read_window(self, position: int, operand: Operand) -> _ReadWindow:
        node, row_fraction, row_count = (
            self.nodes[position],
            self.policies.row_fraction[position],
            operand.row_layout.row_count,
        )
        row = node.height // 2
        start, end = node.get_accessed_rows(operand, row, row + 1)
        progress = (
            node.writes[0].get_buffer_rows(row, row + 1)[1] / node.writes[0].row_layout.row_count if node.writes else 1
        )
        if node.height == 1:
            return _ReadWindow(
                position, max(0.0, end / row_count - progress), np.full_like(row_fraction, progress - start / row_count)
            )
        if not operand.stride:  # the same rows for every stripe
            return _ReadWindow(position, end / row_count, np.ones_like(row_fraction))
        assert isinstance(node.layer, Layer)
        window, rows_per_output_row = node.layer.window, operand.stride / operand.row_layout.row_bytes
        if operand.is_windowed:
            rows_per_output_row *= window.stride[0] / (2 if window.upscale else 1)
            if window.resampling:
                rows_per_output_row *= window.resampling[0].step / window.resampling[0].unit
        # Fractions of buffers with different heights are not row-aligned, so retain exactly the window.
        lookahead = max(0.0, round(end - progress * row_count) / row_count)
        rows = np.ceil(end - start + (self.policies.height[position] - 1) * rows_per_output_row)
        return _ReadWindow(position, lookahead, np.maximum(rows / row_count - lookahead, row_fraction >= 1))

    def _estimate_rolling_slack(self, row_layout: RowLayout) -> tuple[Array, Array]:
        """Return the fraction that taller stripes add to a rolling buffer, and whether it is transient."""
        row_fraction, reads = self.policies.row_fraction, self.reads[row_layout]
        users = row_fraction[max(row_layout.first_use, 0) : int(min(row_layout.last_use, len(self.nodes))) + 1]
        if not reads or len(users) > MAX_CASCADE_LENGTH:
            return np.zeros(row_fraction.shape[1]), np.zeros(row_fraction.shape[1], bool)
        if row_layout.buffer.has_disjoint_windows:  # Padding makes its writers' row fractions differ slightly.
            heights = self.policies.height[[*row_layout.writers, *row_layout.readers]]
            return users.max(axis=0) - row_fraction[reads[-1].position], np.ptp(heights, axis=0) == 0
        between = range(row_layout.first_use + 1, row_layout.first_use + len(users) - 1)
        has_lookahead = any(read.lookahead for read in reads) or any(
            read.lookahead for position in between for read in self.readers[position]
        )
        keeps_halo = any(read.lookbehind.min() > row_fraction[read.position].min() + _EPSILON for read in reads)
        max_fraction = users.max(axis=0)
        has_equal_fractions = max_fraction - users.min(axis=0) < _EPSILON
        return max_fraction - row_fraction[reads[-1].position], has_equal_fractions & (
            (max_fraction >= 1) | (not has_lookahead and not keeps_halo)
        )

    def compute_leads(self, layers: range) -> Array:
        leads = np.zeros(len(layers))
        for position in reversed(layers):
            reads = itertools.takewhile(lambda read: read.position in layers, self.readers[position])
            leads[position - layers.start] = max(
                (leads[r.position - layers.start] + r.lookahead for r in reads), default=0
            )
        return leads

    def estimate_footprint(self, layers: range, leads: Array, policies: Array) -> Footprint:
        """Return the footprint of each cascade that starts within `layers` and ends at its last layer."""
        window = slice(layers.start, layers.stop)
        row_fraction, resident, streamed = (
            a[window][:, policies, None]
            for a in (self.policies.row_fraction, self.policies.resident_bytes, self.policies.transient_bytes)
        )
        _, sampled = np.unique(leads.round(4), return_index=True)
        sampled = sampled[
            np.linspace(0, len(sampled) - 1, min(len(sampled), FOOTPRINT_SAMPLE_COUNT)).round().astype(int)
        ]
        starts = row_fraction[sampled, :, 0] - leads[sampled, None]
        ends = np.broadcast_to(1 - leads[sampled, None], starts.shape)
        times = np.concatenate([starts, ends]).T.astype(np.float32)
        first, last, produced, transient, live_in = self._compute_live_bytes(layers, leads, policies, times)

        def sum_by_layer(values: Array, starts: Array, ends: Array) -> Array:
            """Sum `values` over the buffers whose range contains each layer. Avoids BLAS, slow under CPU load."""
            sums = np.zeros((len(layers), *values.shape[1:]), np.float32)
            starts, ends = np.maximum(starts - layers.start, 0), np.maximum(ends - layers.start, 0)
            for value, start, end in zip(values, starts.tolist(), ends.tolist(), strict=True):
                sums[start:end] += value
            return sums

        progress = times + leads[:, None, None]
        running = (progress > 0) & (progress < 1 + row_fraction - _EPSILON)
        resident, streamed = compute_suffix_sums(running * resident), running * streamed
        during = sum_by_layer(transient, first, last + 1) + streamed
        later = np.maximum.accumulate(np.concatenate([during[1:], 0 * during[:1]])[::-1])[::-1]
        shared = np.maximum(later, sum_by_layer(transient, first, first + 1) + streamed)
        live = (
            compute_suffix_sums(sum_by_layer(produced - transient, first, first + 1))
            + sum_by_layer(live_in, first + 1, last + 1)
            + resident
            + shared
        )
        if self.variant.pinned_layers:
            live += np.maximum.accumulate(self.variant.pinned_bytes[window][::-1])[::-1, None, None]
        return Footprint(live.max(axis=2), live[:, :, len(sampled)], (resident + streamed).max(axis=2))

    def _compute_live_bytes(self, layers: range, leads: Array, policies: Array, times: Array) -> _LiveBytes:
        live_indices = np.flatnonzero((self.first_use < layers.stop) & (self.last_use >= layers.start))
        ends_in_cascade = (self.last_use[live_indices] < layers.stop)[:, None]
        # At time `t`, the fractions [t + tail, t + head) of a buffer are live.
        head, tail = (
            np.zeros((len(live_indices), 1), np.float32),
            np.full((len(live_indices), len(policies)), -2.0, np.float32),
        )
        for row, index in enumerate(live_indices):
            row_layout = self.row_layouts[index]
            head[row] = max((leads[w - layers.start] for w in row_layout.writers if w in layers), default=0.0)
            tails = [
                leads[r.position - layers.start] - r.lookbehind for r in self.reads[row_layout] if r.position in layers
            ]
            if tails and ends_in_cascade[row, 0]:
                tail[row] = (tails[0] if len(tails) == 1 else np.min(tails, axis=0))[policies]
        ring_fraction = np.where(
            ends_in_cascade & self.can_roll[live_indices, None], head - tail + self.slack[live_indices][:, policies], 1
        )
        written = np.clip(times + head[..., None], 0, np.minimum(ring_fraction, 1, dtype=np.float32)[..., None])
        freed = np.clip(times + tail[..., None], 0, 1)
        fractions = [self.written_fractions[index].get(layers[-1], 1) for index in live_indices]
        boundary_bytes = self.boundary_bytes[live_indices] * np.array(fractions, np.float32)
        size = np.where(ends_in_cascade[:, 0], self.internal_bytes[live_indices], boundary_bytes)
        produced = written * (freed < 1 - _EPSILON) * size[:, None, None]
        transient = produced * (ends_in_cascade & self.is_transient[live_indices][:, policies])[..., None]
        live_in = (1 - freed) * boundary_bytes[:, None, None]
        return _LiveBytes(self.first_use[live_indices], self.last_use[live_indices], produced, transient, live_in)


def compute_suffix_sums(values: Array) -> Array:
    """Return the sum from each layer to the last, along axis 0."""
    return np.flip(np.cumsum(values[::-1], axis=0), axis=0)
