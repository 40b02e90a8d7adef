"""Plans the bands of a streamed input: their heights, their cost, and the SRAM for filling one while the NPU runs."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tir_passes.cascader.dataflow import Dataflow, DataflowNode, RowLayout
from tir_passes.cascader.liveness import RowLiveness
from tir_passes.cascader.stripe_configs import StripeCandidate, StripeConfig, WeightBuffering
from tir_passes.cascader.tuning import MAX_STRIPE_COUNT, STREAM_OVERHEAD_CYCLES, STRIPE_HEIGHTS
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.layers import CpuLayer

# NPU cycles from the end of one command stream to the start of the next: the interrupt, the driver's reset and
# register writes, and cache maintenance. An assumption, since no measurement is published.
INVOCATION_CYCLES = 2000
# Unused bytes on both sides of a buffer that the CPU writes while the NPU runs. Cleaning a data cache line of up to
# this size then overwrites none of the NPU's results.
CACHE_LINE_MARGIN = 64
# One band of all rows would often be the fastest, but the option promises that the input is not stored whole.
_MIN_BAND_COUNT = 4


def generate_band_candidates(layer: InputLayer) -> Iterator[StripeCandidate]:
    row_count, _, depth = layer.ofm.shape
    cycles = float(INVOCATION_CYCLES + STREAM_OVERHEAD_CYCLES)
    for height in (*(h for h in STRIPE_HEIGHTS if row_count / MAX_STRIPE_COUNT <= h < row_count), row_count):
        # The negative cycles per row cancel the cost of the first band, which adds no invocation.
        config = StripeConfig(layer, height, WeightBuffering.FLASH, depth)
        yield StripeCandidate(config, cycles, -cycles / row_count, 0, 0, 0, 0, 0, 0, 0)


def filter_band_heights(
    node: DataflowNode, dataflow: Dataflow, candidates: Sequence[StripeCandidate]
) -> Sequence[StripeCandidate]:
    """Drop the candidates of a streamed input, or of a layer that reads it, that need too many of its rows at once."""
    row_layouts = (operand.row_layout for operand in (*node.reads, *node.writes))
    writers = (dataflow.nodes[x.writers[0]].layer for x in row_layouts if x.can_roll and x.writers)
    if not candidates or not any(isinstance(writer, InputLayer) for writer in writers):
        return candidates
    max_height = max(node.height / _MIN_BAND_COUNT, min(candidate.config.height for candidate in candidates))
    return [candidate for candidate in candidates if candidate.config.height <= max_height]


def merge_adjacent_bands(dataflow: Dataflow, stripes: Sequence[tuple[int, range]]) -> list[tuple[int, range]]:
    """Return the (layer position, rows) of `stripes`, with one band between two command streams."""
    merged: list[tuple[int, range]] = []
    for position, rows in stripes:
        if merged and merged[-1][0] == position and isinstance(dataflow.nodes[position].layer, InputLayer):
            rows = range(merged.pop()[1].start, rows.stop)
        merged.append((position, rows))
    return merged


def build_band(layer: InputLayer, rows: range) -> InputLayer:
    return replace(layer, rows=rows, is_concurrent=layer.is_concurrent and rows.start > 0)


def reserve_concurrent_bands(
    dataflow: Dataflow, steps: Sequence[tuple[int, object]], liveness: Mapping[RowLayout, RowLiveness]
) -> set[RowLayout]:
    """Make each concurrent band's rows live from the previous band on, and return the buffers that need a margin.

    `steps` holds (layer position, stripe or CPU layer) for each step, starting at step 1.
    """
    cpu_steps = [(index, *step) for index, step in enumerate(steps, 1) if isinstance(step[1], CpuLayer)]
    row_layouts = set()
    for (previous_index, _, _), (_, position, band) in itertools.pairwise(cpu_steps):
        if isinstance(band, InputLayer) and band.is_concurrent:
            for operand in dataflow.nodes[position].writes:
                first_write = liveness[operand.row_layout].first_write
                for row in range(*operand.get_buffer_rows(band.rows.start, band.rows.stop)):
                    first_write[row] = min(first_write[row], previous_index)
                row_layouts.add(operand.row_layout)
    return row_layouts
