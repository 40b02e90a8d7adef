"""Tracks the last writer of each byte, to detect out-of-bounds accesses and reads of wrong data."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tir_passes.hardware.accelerator import Region
from tir_passes.hardware.architecture import Architecture
from tvm_npu.simulator.commands import Command, Dma, Kernel, StreamError, add_error_context, list_operations
from tvm_npu.simulator.memory import Span, StridedRange, find_overlap


class ExpectedDataflow(NamedTuple):
    """The data that one kernel or transfer is expected to read and write, identified by tags.

    Each byte read outside the constants must last have been written with one of the tags of that input; None accepts
    any tag. Per-stripe tags also detect a rolling buffer that wraps too early.
    """

    writes: Hashable = None
    ifm: Collection[Hashable] | None = None  # also the source of a transfer
    ifm2: Collection[Hashable] | None = None  # Also the operands of a chain, and the indices of a transfer.
    constants: Collection[Hashable] | None = None  # Weights, scales and LUT.


class _Origin(NamedTuple):
    tag: Hashable
    writer: str


_UNWRITTEN, _CLOBBERED, _UNTAGGED = range(3)  # Reserved origin indices.


def check_contents(
    architecture: Architecture,
    commands: Sequence[Command],
    sizes: Mapping[int, int],
    defined: Mapping[Span, Hashable] | None,
    dataflows: Sequence[ExpectedDataflow] | None,
) -> None:
    actions = list_operations(commands)
    if dataflows is not None and len(dataflows) != len(actions):
        raise StreamError(f"The stream has {len(actions)} kernels and transfers, but {len(dataflows)} were described.")
    shadow = _ShadowMemory({**sizes, Region.SHRAM: architecture.lut_memory.end}, defined)
    for (index, action), dataflow in zip(actions, dataflows or [ExpectedDataflow()] * len(actions), strict=True):
        with add_error_context(index, action.name):
            shadow.check_addresses(action)
            if isinstance(action, Dma):
                shadow.check_read("source", [action.source], dataflow.ifm)
                if action.indices:
                    shadow.check_read("indices", [action.indices.area], dataflow.ifm2)
                    if action.indices.is_scatter:  # The rows that it does not select keep their contents.
                        shadow.check_read("target", action.writes, None)
                written = action.writes
            else:
                shadow.check_read("IFM", action.ifm.ranges, dataflow.ifm)
                for operand in action.inputs[1:]:
                    shadow.check_read("IFM2", operand.ranges, dataflow.ifm2)
                shadow.check_read("weights or scales", action.weights + action.scales, dataflow.constants)
                shadow.check_read("table", [x.output.lut for x in action.members if x.output.lut], dataflow.constants)
                written = action.ofm.ranges
                shadow.set_origin(action.working_buffers, _CLOBBERED)
                if action.writes != written:
                    shadow.set_origin(action.writes, _CLOBBERED)
            shadow.record_write(written, _Origin(dataflow.writes, f"command {index}"))


class _ShadowMemory:
    def __init__(self, sizes: Mapping[int, int], defined: Mapping[Span, Hashable] | None) -> None:
        self.sizes = sizes
        self.origins = [_Origin(None, "the caller")] * (_UNTAGGED + 1)
        self.origin_indices = {
            region: np.zeros(size, np.int32) for region, size in sizes.items() if region != Region.CONSTANTS
        }
        if defined is None:
            for region in self.origin_indices.keys() - {Region.SHRAM}:
                self.origin_indices[region][:] = _UNTAGGED
        for span, tag in (defined or {}).items():
            if span.region in self.origin_indices:
                self.origin_indices[span.region][span.start : span.end] = len(self.origins)
                self.origins.append(_Origin(tag, "the caller"))

    def check_addresses(self, action: Kernel | Dma) -> None:
        for area in action.accesses:
            region, start, end = area.span
            if start < 0 or end > self.sizes.get(region, 0):
                raise StreamError(f"is out of bounds: it touches {area.span}, which has {self.sizes.get(region, 0)}")
        for area in action.writes:
            if area.span.region == Region.CONSTANTS:
                raise StreamError(f"writes to the constants, within {area.span}")
        for number, area in enumerate(action.writes):
            if area.has_self_overlap or find_overlap([area], action.writes[:number]):
                raise StreamError(f"writes some bytes twice, in no defined order, within {area.span}")

    def record_write(self, areas: Sequence[StridedRange], origin: _Origin) -> None:
        self.set_origin(areas, len(self.origins))
        self.origins.append(origin)

    def set_origin(self, areas: Sequence[StridedRange], origin_index: int) -> None:
        for area in areas:
            area.get_byte_view(self.origin_indices)[...] = origin_index

    def check_read(self, role: str, areas: Sequence[StridedRange], expected: Collection[Hashable] | None) -> None:
        for area in areas:
            if area.span.region == Region.CONSTANTS:
                continue
            origin_indices = area.get_byte_view(self.origin_indices)
            min_index = int(origin_indices.min())
            if min_index == _UNWRITTEN:
                raise StreamError(f"reads unwritten data as its {role}, within {area.span}")
            if min_index == _CLOBBERED:
                cause = "a kernel's buffers" if area.span.region == Region.SHRAM else "the spare channels of a brick"
                raise StreamError(f"reads its {role} from {area.span}, where {cause} left undefined data")
            if expected is None:
                continue
            flat = origin_indices.ravel()
            for origin_index in {min_index, int(flat[0]), *flat[1:][flat[1:] != flat[:-1]].tolist()}:
                tag, writer = self.origins[origin_index]
                if tag not in expected:
                    raise StreamError(
                        f"reads overwritten data as its {role}: within {area.span} it finds {tag!r}, "
                        f"written by {writer}, in place of {', '.join(sorted(map(repr, expected)))}"
                    )
