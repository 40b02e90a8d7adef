"""Derives the expected dataflow of each command, so that the simulator detects premature overwrites."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

from tir_passes.cascader.dataflow import get_byte_range
from tir_passes.cascader.plan import Plan, Stripe, Transfer
from tir_passes.hardware.accelerator import INPUT_REGIONS, Op, Region
from tir_passes.ir.input_layer import InputLayer
from tir_passes.ir.views import Buffer, Role, View
from tir_passes.te.access import get_input_range
from tir_passes.transform.emit_records import CommandGroup, group_commands
from tvm_npu.runtime.band_check import check_banded_streams
from tvm_npu.runtime.program import NpuStep, Program
from tvm_npu.simulator import ExpectedDataflow, Span, Stream, StreamError
from tvm_npu.simulator.commands import list_operations
from tvm_npu.simulator.precedent import check_precedent


def check_streams(program: Program, plan: Plan) -> None:
    """Run all input-independent checks. A failure is a compiler bug, and the stream must not be deployed."""
    sizes = {Region.CONSTANTS: len(program.constants), **program.region_sizes}
    try:
        for stream in build_checked_streams(program, plan).values():
            check_precedent(stream.commands)
            _check_read_only_regions(stream)
            stream.check_accesses(dict(sizes.items()))
    except StreamError as error:
        raise RuntimeError(f"The compiler made an unsafe command stream: {error}") from error


def build_checked_streams(program: Program, plan: Plan) -> dict[str, Stream]:
    """Return the streams by step name, with data tagged by its buffer and the stripe that wrote it."""
    persistent: dict[Span, Hashable] = {
        Span(address.region, address.offset, address.offset + address.nbytes): Role.STATE
        for address, _ in program.states
    }
    for _, _, (region, offset), live_range, _ in plan.allocations:
        if region == Region.RESIDENT:
            end = offset + live_range.size
            persistent[Span(region, offset, end)] = program.resident_weights[offset:end]
    streams, step_index = {}, 0
    pairs = zip(group_commands(plan), program.steps, strict=True)
    for is_npu, group in itertools.groupby(pairs, lambda pair: isinstance(pair[0], CommandGroup | InputLayer)):
        planned, steps = zip(*group, strict=True)
        commands = [x for step in planned for x in (step.commands if isinstance(step, CommandGroup) else [step])]
        if is_npu:
            defined, dataflows = (
                _get_live_spans(plan, step_index) | persistent,
                _build_expected_dataflow(plan, commands),
            )
            if isinstance(steps[0], NpuStep) and len(steps) == 1:
                streams[steps[0].name] = Stream(steps[0].payload, defined, dataflows)
            else:
                streams |= check_banded_streams(program, steps, defined, dataflows)
        step_index += sum(not isinstance(command, Transfer) for command in commands)
    return streams


def _check_read_only_regions(stream: Stream) -> None:
    for index, action in list_operations(stream.commands):
        for area in action.writes:
            if area.span.region in (Region.RESIDENT, *INPUT_REGIONS):
                raise StreamError(f"Command {index} writes {area.span}, which is read-only.")


def _get_live_spans(plan: Plan, step_index: int) -> dict[Span, Hashable]:
    spans: dict[Span, Hashable] = {}
    for _, _, (region, offset), live_range, buffer in plan.allocations:
        if buffer and buffer.role != Role.STATE and live_range.get_live_bytes(step_index):
            low, high = (
                offset + int(bound[step_index - live_range.start]) for bound in (live_range.low, live_range.high)
            )
            spans[Span(region, low, high)] = buffer
    return spans


def _build_expected_dataflow(plan: Plan, commands: Sequence[Stripe | Transfer | InputLayer]) -> list[ExpectedDataflow]:
    writers: dict[tuple[Buffer, int], list[Hashable]] = defaultdict(list)  # The writers of each (buffer, row).

    def get_rows(view: View) -> list[tuple[Buffer, int]]:
        (low, high), row_bytes = get_byte_range(view), plan.storage[view.buffer].row_layout.row_bytes
        return [(view.buffer, row) for row in range(low // row_bytes, (high - 1) // row_bytes + 1)]

    def get_source_tags(step: Stripe, view: View | int | None, start: int, end: int) -> set[Hashable] | None:
        if not isinstance(view, View):
            return None
        if view.buffer.role == Role.CONSTANT:
            return {step.constants.data} if step.constants else None
        initial_tag = Role.STATE if view.buffer.role == Role.STATE else view.buffer
        return {initial_tag}.union(*(writers[row] for row in get_rows(view[start:end] if view.shape[0] > 1 else view)))

    dataflow = []
    for index, step in enumerate(commands):
        if isinstance(step, Transfer):
            dataflow.append(ExpectedDataflow(step.data))
            continue
        if isinstance(step, InputLayer):
            dataflow.append(ExpectedDataflow(index))
            for row in get_rows(step.ofm[step.rows.start : step.rows.stop]):
                writers[row].append(index)
            continue
        layer, start, end = step.layer, step.rows.start, step.rows.stop
        constants = {step.constants and step.constants.data, None if layer.lut is None else layer.lut.tobytes()}
        ifm = get_source_tags(step, layer.ifm, *get_input_range(layer, 0, start, end)[:2])
        ifm2 = get_source_tags(step, layer.ifm2, start, end)
        if layer.op == Op.GATHER:  # The source of its transfer is the table.
            ifm, ifm2 = ifm2, ifm
        if layer.reversed:  # An encoder may exchange the operands instead.
            is_untagged = ifm is None or (ifm2 is None and isinstance(layer.ifm2, View))
            ifm = ifm2 = None if is_untagged else {*(ifm or ()), *(ifm2 or ())}
        dataflow.append(ExpectedDataflow(index, ifm, ifm2, constants - {None}))
        for row in get_rows(layer.ofm[start:end]):
            writers[row].append(index)
    return dataflow
