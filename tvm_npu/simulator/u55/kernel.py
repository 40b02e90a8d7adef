"""A decoded kernel of Ethos-U55 or U65."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self, override

from tir_passes.hardware.accelerator import ELEMENTWISE, MAX_OPERAND_SCALE, REDUCES_DEPTH, Op, Region, Upscale
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.u55.config import CONFIGS
from tir_passes.hardware.u55.shram import get_ifm_block, is_repartitioned
from tvm_npu.simulator.commands import Kernel, Scale
from tvm_npu.simulator.jobs import iterate_blocks, iterate_operand_blocks, list_sub_kernel_inputs, split_axis
from tvm_npu.simulator.memory import Box, StridedRange


class ElementwiseOperands(NamedTuple):
    """The scaling of elementwise operands A and B, which are IFM and IFM2 unless reversed."""

    scalar: int | None  # Replaces IFM2. Its zero point is already subtracted.
    is_reversed: bool
    rescaled: int  # 0: both use 16-bit multipliers. 1 or 2: A or B uses the full `scale_a`.
    scale_a: Scale
    scale_b: Scale


class ShramPartition(NamedTuple):
    """The partition of SHRAM, as bank indices."""

    ifm2_start: int
    ifm_end: int
    accumulators_start: int


@dataclass(slots=True)
class U55Kernel(Kernel):
    architecture: Architecture
    core_count: int
    operands: ElementwiseOperands | None
    banks: ShramPartition

    @property
    @override
    def working_buffers(self) -> tuple[StridedRange, ...]:
        architecture = self.architecture
        preserves_luts = architecture.lut_memory.is_persistent or self.output.lut
        size = architecture.lut_memory.address if preserves_luts else architecture.lut_memory.end
        return (StridedRange.from_axes(Region.SHRAM, 0, size),)

    @override
    def can_overlap(self, previous: Self) -> bool:
        first, second = ((banks.ifm_end, banks.accumulators_start) for banks in (previous.banks, self.banks))
        return not is_repartitioned(first, second)

    @override
    def iterate_job_boxes(self, input_index: int) -> Iterator[Box]:
        shape = self.shape
        if shape.op in ELEMENTWISE:
            yield from iterate_operand_blocks(shape, self.inputs[input_index].shape)
            return
        ifm_block_depth = get_ifm_block(CONFIGS[self.architecture.name], shape).c
        for rows, columns, channels in iterate_blocks(shape.ofm.shape, shape.block):
            depths = split_axis(shape.ifm.shape.c, ifm_block_depth) if shape.op in REDUCES_DEPTH else [channels]
            ifm_rows, ifm_columns = list_sub_kernel_inputs(shape, 0, rows), list_sub_kernel_inputs(shape, 1, columns)
            for c, y, x in itertools.product(depths, ifm_rows, ifm_columns):
                yield y, x, c

    @override
    def describe_operands(self) -> dict[str, str]:
        fields = {}
        if self.operands and self.operands.scalar is not None:
            fields["ifm2"] = f"scalar {self.operands.scalar}"
        if self.operands and self.operands.is_reversed:
            fields["operands"] = "reversed"
        return fields

    @override
    def find_unprecedented_features(self) -> Iterator[str]:
        op, operands = self.shape.op, self.operands
        if operands and operands.scalar is not None and self.ifm.dtype.itemsize == 4:
            yield "has a 32-bit scalar IFM2"
        if operands and op in (Op.ADD, Op.SUB) and not operands.rescaled:
            scales = operands.scale_a.multiplier, operands.scale_b.multiplier
            if max(scales) > MAX_OPERAND_SCALE:
                yield f"has the 16-bit operand scales {scales}, above {MAX_OPERAND_SCALE}"
        if self.shape.upscale == Upscale.NEAREST and self.is_padded and op != Op.AVERAGE_POOL:
            yield "combines nearest upscaling with padding"
