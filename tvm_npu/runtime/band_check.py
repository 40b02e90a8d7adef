"""Checks the command streams between the bands of a streamed input as one, since rolling buffers span them."""

from collections.abc import Hashable, Mapping, Sequence

from tir_passes.cascader.input_bands import CACHE_LINE_MARGIN
from tir_passes.hardware.accelerator import Region
from tvm_npu.runtime.program import InputStep, NpuStep, Program, TensorAddress
from tvm_npu.simulator import ExpectedDataflow, Span, Stream, StreamError
from tvm_npu.simulator.commands import Command, Dma, list_operations
from tvm_npu.simulator.contents import check_contents
from tvm_npu.simulator.memory import StridedRange, find_overlap


def check_banded_streams(
    program: Program,
    steps: Sequence[NpuStep | InputStep],
    defined: Mapping[Span, Hashable],
    dataflows: Sequence[ExpectedDataflow],
) -> dict[str, Stream]:
    """Check consecutive `steps`, and return their streams by name. `dataflows` has an entry for each band too."""
    streams: dict[str, Stream] = {}
    commands: list[Command] = []
    expected, remaining = list[ExpectedDataflow](), iter(dataflows)
    for step in steps:
        if isinstance(step, NpuStep):
            stream = streams[step.name] = Stream(step.payload)
            commands += stream.commands
            expected += [next(remaining) for _ in list_operations(stream.commands)]
            continue
        staging, rows = _get_written_spans(program, step)
        if step.is_concurrent:
            _check_concurrent_writes(next(reversed(streams.values())), [*staging, *rows])
        # The CPU's writes are modelled as transfers from the constants, whose content is not checked.
        for span in (*staging, *rows):
            byte_count = span.end - span.start
            commands.append(Command(Dma(_to_range(Span(Region.CONSTANTS, 0, byte_count)), _to_range(span)), 0, 0))
        expected += [ExpectedDataflow("a staged row")] * len(staging) + [next(remaining)] * len(rows)
    sizes = {Region.CONSTANTS: max(len(program.constants), program.arena_bytes), **program.region_sizes}
    check_contents(program.system.architecture, commands, dict(sizes.items()), defined, expected)
    return streams


def _get_written_spans(program: Program, step: InputStep) -> tuple[list[Span], list[Span]]:
    """Return the rows that the conversions read, and the rows that the NPU reads."""
    streamed = program.streamed_input
    assert streamed
    staged = [x for conversion in streamed.conversions for x in conversion.inputs if isinstance(x, TensorAddress)]
    return (
        [Span(x.region, x.offset, x.offset + x.nbytes) for x in staged],
        [Span(Region.ARENA, offset, offset + count * streamed.stored_row_bytes) for _, count, offset in step.ranges],
    )


def _check_concurrent_writes(stream: Stream, spans: Sequence[Span]) -> None:
    written = list(map(_to_range, spans))
    cache_lines = [
        _to_range(Span(region, start - CACHE_LINE_MARGIN, end + CACHE_LINE_MARGIN)) for region, start, end in spans
    ]
    for index, action in list_operations(stream.commands):
        if overlap := find_overlap(written, action.reads) or find_overlap(cache_lines, action.writes):
            raise StreamError(f"Command {index} accesses {overlap} while the CPU writes a band there or next to it.")


def _to_range(span: Span) -> StridedRange:
    return StridedRange.from_axes(span.region, span.start, span.end - span.start)
