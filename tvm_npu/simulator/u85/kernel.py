"""A decoded kernel of Ethos-U85."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, override

from tir_passes.hardware.accelerator import REDUCES_DEPTH, Op, Shape
from tir_passes.hardware.kernel_shape import ChainMember
from tir_passes.hardware.u85.blocks import get_ifm_block_depth
from tir_passes.hardware.u85.config import U85Config
from tvm_npu.simulator.commands import Kernel, RoundingMode, Scale
from tvm_npu.simulator.jobs import iterate_blocks, iterate_operand_blocks, list_sub_kernel_inputs, split_axis
from tvm_npu.simulator.memory import Box, FeatureMap, StridedRange
from tvm_npu.simulator.registers import to_access

IDENTITY_ORDER = (0, 1, 2)


class AccumulatorSource(Enum):
    ZERO = auto()
    RETAINED = auto()  # From the previous kernel, which has no output.
    IFM2 = auto()


class Operand(NamedTuple):
    """The source of an elementwise input that is not in memory. Both fields are None for one that is."""

    chain_buffer: int | None = None
    scalar: int | None = None  # The zero point is not subtracted.


class OperandScale(NamedTuple):
    scale: Scale
    rounding: RoundingMode
    left_shift: int  # See `rescale`.

    @property
    def is_identity(self) -> bool:
        return self.scale.multiplier == 1 << self.scale.shift


class ResizeAxis(NamedTuple):
    """OFM index i reads the IFM at `(i * step + offset) / unit`."""

    unit: int
    step: int
    offset: int
    block_step: int  # From the first index of a block to the last.


class Resize(NamedTuple):
    is_bilinear: bool  # Otherwise nearest.
    axes: tuple[ResizeAxis, ResizeAxis]  # Rows, then columns.


@dataclass(slots=True)
class U85Kernel(Kernel):
    """`shape.ofm` has the extents before transposition, and `ofm` those after it."""

    config: U85Config
    accumulator_source: AccumulatorSource
    has_output: bool  # If false, the accumulators are kept for the next kernel.
    chain_buffer: int | None  # Receives the OFM.
    producers: tuple[U85Kernel, ...]  # The earlier members of the chain.
    operands: tuple[Operand, ...] = ()  # One for each input of an elementwise kernel.
    operand_scales: tuple[OperandScale, ...] = ()  # LRELU has two: for values from 0 up, and for negative ones.
    is_average: bool = False  # Whether AVERAGE_POOL divides by the element count. Otherwise it scales the sum.
    resize: Resize | None = None

    @property
    @override
    def is_reordered(self) -> bool:
        return self.shape.ofm_order != IDENTITY_ORDER or self.shape.reversed_axis is not None

    @property
    def is_chained(self) -> bool:
        return self.chain_buffer is not None

    @property
    def micro_block(self) -> Shape:
        assert self.shape.micro_block
        return self.shape.micro_block

    @property
    def ifm_block_depth(self) -> int:
        return int(get_ifm_block_depth(self.config, self.shape, self.micro_block))

    @property
    @override
    def members(self) -> tuple[U85Kernel, ...]:
        return (self,)

    @override
    def iterate_job_boxes(self, input_index: int) -> Iterator[Box]:
        shape = self.shape
        if self.operands or shape.op == Op.COPY_ACCUMULATORS or (input_index and shape.op != Op.MATMUL):
            yield from iterate_operand_blocks(shape, self.inputs[input_index].shape)
            return
        for rows, columns, channels in iterate_blocks(shape.ofm.shape, shape.block):
            if self.resize:
                yield self._get_resize_input(0, rows), self._get_resize_input(1, columns), channels
                continue
            depths = [channels]
            if shape.op in REDUCES_DEPTH:  # Odd OFM depth blocks visit the IFM depth blocks in descending order.
                direction = -1 if channels.start // shape.block.c % 2 else 1
                depths = split_axis(shape.ifm.shape.c, self.ifm_block_depth)[::direction]
            ifm_rows, ifm_columns = list_sub_kernel_inputs(shape, 0, rows), list_sub_kernel_inputs(shape, 1, columns)
            for c, x, y in itertools.product(depths, ifm_columns, ifm_rows):
                yield (slice(0, 1), channels, c) if input_index else (y, x, c)

    def _get_resize_input(self, axis: int, block: slice) -> slice:
        assert self.resize
        (unit, step, offset, _), size = self.resize.axes[axis], self.ifm.shape[axis]
        first, last = ((index * step + offset) // unit for index in (block.start, block.stop - 1))
        return slice(min(max(first, 0), size - 1), min(last + 2, size))

    @override
    def describe_operands(self) -> dict[str, str]:
        shape, fields = self.shape, {}
        for name, feature_map, operand in zip(("ifm", "ifm2"), self.inputs, self.operands, strict=False):
            if not feature_map.is_in_memory:
                source = (
                    f"chain buffer {operand.chain_buffer}" if operand.scalar is None else f"scalar {operand.scalar}"
                )
                fields[name] = f"{source}, {feature_map.dtype}, zero point {feature_map.zero_point}"
        for name, operand_scale in zip(("ifm", "ifm2"), self.operand_scales, strict=False):
            if not operand_scale.is_identity:
                fields[f"{name} scale"] = "{} >> {}".format(*operand_scale.scale)
        if self.is_chained:
            fields["ofm"] = f"chain buffer {self.chain_buffer}, {self.ofm.dtype}, zero point {self.ofm.zero_point}"
        elif not self.has_output:
            fields["ofm"] = "kept in the accumulators"
        if self.accumulator_source != AccumulatorSource.ZERO:
            fields["accumulators"] = self.accumulator_source.name.lower()
        if shape.ofm_order != IDENTITY_ORDER:
            fields["stored order"] = "".join("HWC"[axis] for axis in shape.ofm_order)
        if self.shape.reversed_axis is not None:
            fields["reversed axis"] = "HWC"[self.shape.reversed_axis]
        if shape.weight_format:
            fields["weight format"] = ", ".join(str(flag.name).lower() for flag in shape.weight_format)
        if shape.op == Op.AVERAGE_POOL:
            fields["mode"] = "average" if self.is_average else "sum"
        if self.resize:
            fields["mode"] = "bilinear" if self.resize.is_bilinear else "nearest"
            for name, axis in zip(("row", "column"), self.resize.axes, strict=True):
                fields[f"ifm {name}"] = f"({name} * {axis.step} + {axis.offset}) / {axis.unit}"
        return fields | {"micro-block": "x".join(map(str, self.micro_block))}

    @override
    def find_unprecedented_features(self) -> Iterator[str]:
        """Yield nothing: the limits of Ethos-U85 already reject such features."""
        yield from ()


@dataclass(slots=True)
class Chain(U85Kernel):
    """Chained kernels, which run as one: the first member, with the OFM of the last and the inputs of all."""

    kernels: tuple[U85Kernel, ...] = ()

    @classmethod
    def from_last_member(cls, last: U85Kernel) -> Chain:
        head, *successors = kernels = (*last.producers, last)
        members = tuple(
            ChainMember(
                member.shape.op,
                member.ifm.dtype.itemsize,
                member.ofm.dtype.itemsize,
                next((to_access(operand) for operand in member.inputs if operand.is_in_memory), None),
            )
            for member in successors
        )
        values = {field.name: getattr(head, field.name) for field in dataclasses.fields(head)}
        values |= {"shape": head.shape._replace(ofm=last.shape.ofm, chain=members), "ofm": last.ofm}
        return cls(**values, kernels=kernels)

    @property
    @override
    def members(self) -> tuple[U85Kernel, ...]:
        return self.kernels

    @property
    @override
    def inputs(self) -> tuple[FeatureMap, ...]:
        return tuple(feature_map for member in self.kernels for feature_map in member.inputs)

    @property
    @override
    def constants(self) -> tuple[StridedRange, ...]:
        return tuple(area for member in self.kernels for area in member.constants)

    @property
    @override
    def reads(self) -> tuple[StridedRange, ...]:
        return tuple(area for member in self.kernels for area in member.reads)

    @property
    @override
    def accesses(self) -> tuple[StridedRange, ...]:
        return tuple(area for member in self.kernels for area in member.accesses)
