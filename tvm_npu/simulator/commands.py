"""The decoded commands of a stream, each with the register values that apply to it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Self

import numpy as np

from tir_passes.hardware.accelerator import ELEMENTWISE, POOLING, Op
from tir_passes.hardware.kernel_shape import KernelShape
from tir_passes.support.errors import Refusal
from tvm_npu.simulator.memory import Box, FeatureMap, StridedRange


class StreamError(Refusal):
    """The stream is malformed, or its behaviour on the NPU is undefined."""


class Scale(NamedTuple):
    multiplier: int
    shift: int


UNSCALED = (None, Scale(1, 0))


class RoundingMode(Enum):
    """How `value * multiplier >> shift` is rounded."""

    DOUBLE = auto()  # TFLite's two roundings.
    NATURAL = auto()  # Half up.
    DOUBLE_UP = auto()  # Two roundings, both half up.
    SYMMETRIC = auto()  # Half away from zero.
    TRUNCATE = auto()  # Towards zero.
    FLOOR = auto()


class ActivationFunction(Enum):
    NONE = auto()
    TANH = auto()
    SIGMOID = auto()
    LUT = auto()


class OutputStage(NamedTuple):
    """The parameters that convert accumulators to OFM elements."""

    scale: Scale | None  # None for per-channel scales or no scaling.
    rounding: RoundingMode
    clamp_dtype: np.dtype[Any]  # The OFM's type, unless ACTIVATION selects a narrower one.
    clamp: tuple[int, int] | None
    function: ActivationFunction
    lut: StridedRange | None


@dataclass(slots=True)
class Kernel(ABC):
    """The parameters that all NPU families have. Each family's subclass adds the others."""

    shape: KernelShape
    ifm: FeatureMap
    ifm2: FeatureMap | None
    ofm: FeatureMap
    pad_after: tuple[int, int]
    weights: tuple[StridedRange, ...]  # One stream for each weight decoder in use.
    scales: tuple[StridedRange, ...]
    output: OutputStage
    block_dependency: int

    @property
    def name(self) -> str:
        return self.shape.op.value

    @property
    def is_padded(self) -> bool:
        return any(self.shape.pad_before) or any(self.pad_after)

    @property
    def is_pointwise(self) -> bool:
        """Whether each OFM element depends only on the input elements at the same index."""
        shape = self.shape
        is_pooling = shape.op in POOLING and shape.op != Op.REDUCE_SUM
        return shape.op in ELEMENTWISE or (is_pooling and shape.window == shape.stride == (1, 1))

    @property
    def is_reordered(self) -> bool:
        """Whether the OFM is transposed or reversed as it is stored."""
        return False

    @property
    def members(self) -> tuple[Kernel, ...]:
        """The kernels of a chain, which runs as one. Without chaining, only this kernel."""
        return (self,)

    @property
    def inputs(self) -> tuple[FeatureMap, ...]:
        return (self.ifm, self.ifm2) if self.ifm2 else (self.ifm,)

    @property
    def constants(self) -> tuple[StridedRange, ...]:
        return self.weights + self.scales + ((self.output.lut,) if self.output.lut else ())

    @property
    def reads(self) -> tuple[StridedRange, ...]:
        return self.ifm.ranges + (self.ifm2.ranges if self.ifm2 else ()) + self.constants

    @property
    def accesses(self) -> tuple[StridedRange, ...]:
        return self.ifm.footprint + (self.ifm2.footprint if self.ifm2 else ()) + self.constants + self.writes

    @property
    def writes(self) -> tuple[StridedRange, ...]:
        return self.ofm.footprint

    @property
    def working_buffers(self) -> tuple[StridedRange, ...]:
        """The internal memory that the kernel overwrites, and that transfers can address too."""
        return ()

    def can_overlap(self, previous: Self) -> bool:
        """Return whether the NPU honours BLOCKDEP after `previous`. Otherwise it drains the pipeline."""
        return True

    @abstractmethod
    def iterate_job_boxes(self, input_index: int) -> Iterator[Box]:
        """Yield the box of `inputs[input_index]` that each job reads, in execution order."""

    @abstractmethod
    def describe_operands(self) -> dict[str, str]:
        """Return the listing's fields that are specific to the family."""

    @abstractmethod
    def find_unprecedented_features(self) -> Iterator[str]:
        """Yield each feature that the simulator can run, but that Vela's streams for the family never use."""


class DmaIndices(NamedTuple):
    """The int32 row numbers of an indexed transfer, as [plane, row]."""

    area: StridedRange
    is_scatter: bool  # Whether they select rows of the target. Otherwise they select rows of the source.


class Dma(NamedTuple):
    """With `indices`, both ranges are [plane, row, byte], and the indexed one has every row that may be selected."""

    source: StridedRange
    target: StridedRange
    indices: DmaIndices | None = None

    @property
    def name(self) -> str:
        return "dma"

    @property
    def reads(self) -> tuple[StridedRange, ...]:
        return (self.source, self.indices.area) if self.indices else (self.source,)

    @property
    def accesses(self) -> tuple[StridedRange, ...]:
        return *self.reads, self.target

    @property
    def writes(self) -> tuple[StridedRange, ...]:
        """A scatter's planes may all select from the same rows, which are then listed once."""
        target = self.target
        if self.indices and self.indices.is_scatter and not target.strides[0]:
            rows = target.counts[1], target.strides[1]
            return (StridedRange.from_axes(target.span.region, target.offset, target.run_bytes, rows),)
        return (target,)

    @property
    def run_count(self) -> int:
        """The number of rows that it moves."""
        if self.indices:
            return self.indices.area.size // 4
        return max(math.prod(self.source.counts), math.prod(self.target.counts))

    @property
    def byte_count(self) -> int:
        return self.run_count * min(self.source.run_bytes, self.target.run_bytes)


class Wait(NamedTuple):
    """Blocks the stream until at most `outstanding` kernels, or transfers, are incomplete."""

    is_dma: bool
    outstanding: int
    open_chain: tuple[Kernel, ...] = ()  # If it is inside a chain, the members that precede it.

    @property
    def name(self) -> str:
        return "dma_wait" if self.is_dma else "kernel_wait"


class Command(NamedTuple):
    action: Kernel | Dma | Wait
    start: int  # The payload offset of the first register write before the command.
    end: int  # The payload offset after the command word.


def list_operations(commands: Sequence[Command]) -> list[tuple[int, Kernel | Dma]]:
    """Return (command index, action) for each kernel and transfer."""
    return [(index, action) for index, (action, _, _) in enumerate(commands) if not isinstance(action, Wait)]


@contextmanager
def add_error_context(index: int, name: str) -> Iterator[None]:
    """Prefix any StreamError with the command's `index` and `name`."""
    try:
        yield
    except StreamError as error:
        raise StreamError(f"Command {index} ({name}) {error}.") from None
