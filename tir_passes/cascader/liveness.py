"""Row-level liveness analysis, which determines the sizes of rolling buffers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tir_passes.cascader.dataflow import Dataflow, RowLayout
from tir_passes.cascader.plan import Cascade
from tir_passes.cascader.variants import Variant
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.views import Array, Role
from tir_passes.memory.live_range import LiveRange


@dataclass
class RowLiveness:
    """The steps of the first write and the last use of each row."""

    first_write: list[int]
    last_use: list[int]
    first_stripe: range = range(0)
    max_accessed_rows: int = 0  # By one step.

    def to_live_range(self) -> LiveRange:
        """Return the live range in rows: at each step, an interval that contains all live rows."""
        row_count, first, last = len(self.first_write), self.first_write[0], self.last_use[0]
        if first <= last and self.first_write.count(first) == self.last_use.count(last) == row_count:
            return LiveRange.from_interval(first, last + 1, row_count)
        first_write, last_use = np.array(self.first_write), np.array(self.last_use)
        start = int(min(first_write.min(), last_use.max()))
        steps = np.arange(start, last_use.max() + 1)

        def count_leading_dead_rows(first_write: Array, last_use: Array) -> Array:
            unwritten_count = (-np.minimum.accumulate(first_write)).searchsorted(-steps)
            return np.maximum(unwritten_count, np.maximum.accumulate(last_use).searchsorted(steps))

        low, high = (
            count_leading_dead_rows(first_write, last_use),
            len(first_write) - count_leading_dead_rows(first_write[::-1], last_use[::-1]),
        )
        return LiveRange(start, low * (low < high), high * (low < high))

    def split_into_pages(self) -> list[tuple[int, LiveRange]]:
        """Return the first row and the live range of each page, or [] if pages would save nothing.

        A rolling buffer keeps the slot of a row that has been consumed until its next row is written. If each page of
        rows has its own address, other buffers can use that memory. No access spans more than two pages.
        """
        live_range = self.to_live_range()
        live_counts, page_rows = live_range.high - live_range.low, max(self.max_accessed_rows - 1, 1)
        if not live_counts.all() or not all(self.last_use):
            return []
        pages = (slice(row, row + page_rows) for row in range(0, len(self.last_use), page_rows))
        return [
            (page.start, RowLiveness(self.first_write[page], self.last_use[page]).to_live_range()) for page in pages
        ]

    def compute_rolling_buffer(self) -> tuple[int, int, LiveRange]:
        """Return the minimum slot count, the shift from rows to slots, and the live range in slots."""
        live_range = self.to_live_range()
        slot_count, is_live = int((live_range.high - live_range.low).max()), live_range.low < live_range.high
        if slot_count == len(self.first_write):
            return slot_count, 0, live_range
        # Align the first stripe to slot 0. If each stripe is consumed before the next is produced, align the second
        # stripe instead: it has full height, so no stripe wraps.
        first = self.first_stripe
        if first.start == 0:
            shift = 0 if is_live.all() else -first.stop % slot_count
        else:
            shift = -(first.stop if is_live.all() else first.start) % slot_count
        low = (live_range.low + shift) % slot_count
        high = low + live_range.high - live_range.low
        # After the first wrap, treat all slots as live.
        has_wrapped = np.logical_or.accumulate(
            (high > slot_count) | ((live_range.low + shift) // slot_count != (first.start + shift) // slot_count)
        )
        return (
            slot_count,
            shift,
            LiveRange(
                live_range.start,
                np.where(has_wrapped | ~is_live, 0, low),
                np.where(has_wrapped, slot_count, high) * is_live,
            ),
        )


def analyze_row_liveness(dataflow: Dataflow, stripes: Sequence[tuple[int, range]]) -> dict[RowLayout, RowLiveness]:
    """Compute row liveness. `stripes` holds (layer position, rows) for each step, starting at step 1."""
    end = len(stripes) + 1
    live_out = {
        row_layout
        for row_layout in dataflow.row_layouts.values()
        if row_layout.is_live_out or row_layout.buffer.role == Role.STATE
    }
    result = {}
    for row_layout in dataflow.row_layouts.values():
        first_write = 0 if row_layout.buffer.role in (Role.INPUT, Role.STATE) or not row_layout.writers else end
        result[row_layout] = RowLiveness(
            [first_write] * row_layout.row_count, [end if row_layout in live_out else 0] * row_layout.row_count
        )
    for step, (position, rows) in enumerate(stripes, 1):
        node = dataflow.nodes[position]
        for operand in (*node.writes, *node.reads):
            liveness = result[operand.row_layout]
            start, stop = node.get_accessed_rows(operand, rows.start, rows.stop)
            liveness.max_accessed_rows = max(liveness.max_accessed_rows, stop - start)
            liveness.first_stripe = liveness.first_stripe or range(start, stop)
            # A row that is read but never written, such as a gap in a strided view, also needs memory.
            liveness.first_write[start:stop] = [
                first_write if first_write < step else step for first_write in liveness.first_write[start:stop]
            ]
            if operand.row_layout not in live_out:
                liveness.last_use[start:stop] = [step] * (stop - start)
    return result


def choose_row_directions(variant: Variant, cascades: Iterable[Cascade]) -> tuple[list[bool], set[RowLayout]]:
    """Return which cascades run bottom-up, and which buffers should get high addresses.

    An output that overlaps its input starts slightly below it, or slightly above it in a bottom-up cascade. Alternating
    the direction keeps the addresses of a chain of such buffers from drifting. A cascade with `keeps_direction` instead
    continues a short shift of the one before it, which had needed the rest of the memory for its weights.
    """
    high_buffers = {
        row_layout for row_layout in variant.dataflow.row_layouts.values() if row_layout.buffer.role == Role.INPUT
    }
    bottom_up_flags: list[bool] = []
    for cascade in cascades:
        nodes = variant.dataflow.nodes[cascade.start : cascade.end]
        inputs = [read.row_layout for node in nodes for read in node.reads if read.row_layout.first_use < cascade.start]
        main_input = max(
            inputs,
            key=lambda row_layout: (
                variant.get_buffer_bytes(row_layout) * (4 if row_layout.last_use < cascade.end else 1)
            ),
            default=None,
        )
        has_input_layer = any(isinstance(node.layer, InputLayer) for node in nodes)  # Its rows arrive top-down.
        is_bottom_up = main_input is not None and main_input not in high_buffers
        bottom_up_flags.append(
            (bottom_up_flags[-1] if cascade.keeps_direction else is_bottom_up) and not has_input_layer
        )
        if bottom_up_flags[-1]:
            outputs = (
                write.row_layout
                for node in nodes
                for write in node.writes
                if write.row_layout.first_use >= cascade.start
            )
            high_buffers.update(row_layout for row_layout in outputs if not cascade.is_internal(row_layout))
    return bottom_up_flags, high_buffers
