"""A compiled network: a sequence of command streams and CPU kernels that share one arena."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm import tirx

from relay_patterns.ir.graph import Node
from relay_patterns.ir.tensor import Tensor
from tir_passes.hardware.accelerator import ALIGNMENT, INPUT_REGIONS, Region
from tir_passes.hardware.system import System
from tir_passes.ir.views import Array
from tir_passes.support.integer_math import round_up
from tir_passes.transform.assign_addresses import move_state_into_arena
from tvm_npu.codegen.encoder import get_encoder


@dataclass(frozen=True)
class TensorAddress:
    """The region and byte offset of a contiguous row-major tensor. Constant operands have no address."""

    tensor: Tensor
    region: Region  # ARENA or STATE, or one of INPUT_REGIONS for an input that the caller keeps.
    offset: int

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes


@dataclass(frozen=True)
class NpuStep:
    name: str
    function: tirx.PrimFunc  # Serial records with final addresses.
    payload: bytes  # The driver payload.


@dataclass(frozen=True)
class CpuStep:
    node: Node
    inputs: tuple[TensorAddress | Tensor, ...]  # One per node input; constants remain Tensors.
    outputs: tuple[TensorAddress, ...]
    scratch: tuple[TensorAddress, ...]  # Intermediate buffers of the kernel.


class RowRange(NamedTuple):
    """Consecutive rows of a streamed input, which are contiguous in the arena from `offset` on."""

    first_row: int
    row_count: int
    offset: int


@dataclass(frozen=True)
class InputStep:
    """The application supplies one band of the streamed input."""

    ranges: tuple[RowRange, ...]  # Two if the band wraps around the end of its buffer.
    is_concurrent: bool  # The preceding NpuStep writes no cache line of the band, and reads none of its bytes.


class InputCopy(NamedTuple):
    """What the application's callback does: it copies rows of the input into the arena."""

    source: TensorAddress
    target: TensorAddress


@dataclass(frozen=True)
class StreamedInput:
    address: TensorAddress  # The whole input, which exists only on the host.
    row_count: int
    # CPU operators on one row. The callback writes the first one's input; the last one's output is at offset 0.
    conversions: tuple[CpuStep, ...]

    @property
    def row_bytes(self) -> int:
        """The size of a row as the application writes it."""
        return self.address.nbytes // self.row_count

    @property
    def stored_row_bytes(self) -> int:
        """The size of a row as the NPU reads it."""
        return self.conversions[-1].outputs[0].nbytes if self.conversions else self.row_bytes

    @property
    def staging_offset(self) -> int:
        """The arena offset of the row that the first conversion reads."""
        return next(x.offset for x in self.conversions[0].inputs if isinstance(x, TensorAddress))

    def expand_step(self, step: InputStep) -> Iterator[InputCopy | CpuStep]:
        """Yield the callbacks and the conversions of `step`, as the generated C runs them."""

        def copy_rows(first_row: int, row_count: int, offset: int) -> InputCopy:
            rows = Tensor("rows", (row_count * self.row_bytes,), "uint8")
            source = TensorAddress(rows, self.address.region, first_row * self.row_bytes)
            return InputCopy(source, TensorAddress(rows, Region.ARENA, offset))

        if not self.conversions:
            yield from itertools.starmap(copy_rows, step.ranges)
            return
        *earlier, last = self.conversions
        for first_row, row_count, offset in step.ranges:
            for index in range(row_count):
                yield copy_rows(first_row + index, 1, self.staging_offset)
                yield from earlier
                yield replace(last, outputs=(replace(last.outputs[0], offset=offset + index * self.stored_row_bytes),))


type Step = NpuStep | CpuStep | InputStep


@dataclass(frozen=True)
class Program:
    system: System
    steps: tuple[Step, ...]
    constants: bytes  # Region.CONSTANTS, shared by all NPU steps.
    inputs: tuple[TensorAddress, ...]  # A run may overwrite those in the arena.
    outputs: tuple[TensorAddress, ...]
    states: tuple[tuple[TensorAddress, Array], ...]  # The address and initial value of each state tensor.
    arena_bytes: int
    cache_bytes: int
    state_bytes: int
    resident_weights: bytes = b""  # Region.RESIDENT, which is loaded from flash once.
    streamed_input: StreamedInput | None = None

    @property
    def npu_steps(self) -> list[NpuStep]:
        return [step for step in self.steps if isinstance(step, NpuStep)]

    @property
    def cpu_steps(self) -> list[CpuStep]:
        conversions = self.streamed_input.conversions if self.streamed_input else ()
        return [*conversions, *(step for step in self.steps if isinstance(step, CpuStep))]

    @property
    def input_steps(self) -> list[InputStep]:
        return [step for step in self.steps if isinstance(step, InputStep)]

    @property
    def external_inputs(self) -> list[TensorAddress]:
        """The inputs that are read in the caller's buffers."""
        return [] if self.streamed_input else [address for address in self.inputs if address.region in INPUT_REGIONS]

    @property
    def extra_invocation_count(self) -> int:
        """The number of command streams that only a band of the input separates from the previous one."""
        triples = zip(self.steps, self.steps[1:], self.steps[2:], strict=False)
        return sum(tuple(map(type, triple)) == (NpuStep, InputStep, NpuStep) for triple in triples)

    @property
    def region_sizes(self) -> dict[int, int]:
        """The size in bytes of each region but the constants."""
        sizes: dict[int, int] = {
            Region.ARENA: self.arena_bytes,
            Region.CACHE: self.cache_bytes,
            Region.STATE: self.state_bytes,
        }
        if self.resident_weights:
            sizes[Region.RESIDENT] = len(self.resident_weights)
        return {
            **sizes,
            **{address.region: address.nbytes for address in self.inputs if address.region in INPUT_REGIONS},
        }

    @property
    def flash_bytes(self) -> int:
        """Command streams and all constants, without the code of CPU operators."""
        payloads = sum(len(step.payload) for step in self.npu_steps)
        tensors = {x for step in self.cpu_steps for x in step.inputs if isinstance(x, Tensor)}
        weights = len(self.constants) + len(self.resident_weights)
        return weights + payloads + sum(x.data.nbytes for x in tensors if x.data is not None)

    @property
    def sram_bytes(self) -> int:
        return self.working_sram_bytes + (self.flash_bytes if self.system.has_constants_in_sram else 0)

    @property
    def working_sram_bytes(self) -> int:
        """The SRAM that a run writes: the resident weights, and the cache or the arena and the state."""
        pool_bytes = self.cache_bytes if self.system.has_cache else self.arena_bytes + self.state_bytes
        return pool_bytes + len(self.resident_weights)

    def expand_step(self, step: Step) -> Iterator[NpuStep | CpuStep | InputCopy]:
        if not isinstance(step, InputStep):
            return iter([step])
        assert self.streamed_input
        return self.streamed_input.expand_step(step)

    def drop_records(self) -> Program:
        """Return the program without PrimFuncs, which are slow to serialize, unless its state may need relocating."""
        steps = (replace(step, function=None) if isinstance(step, NpuStep) else step for step in self.steps)
        return self if self.states else replace(self, steps=tuple(steps))

    def merge_state_into_arena(self) -> Program:
        """Return the program with its state appended to the arena, for formats without a state region."""
        if not self.states:
            return self
        state_offset = round_up(self.arena_bytes, max(ALIGNMENT, self.system.tensor_alignment))
        arena_bytes, encoder = state_offset + self.state_bytes, get_encoder(self.system.architecture)

        def relocate_address(address: TensorAddress) -> TensorAddress:
            is_state = address.region == Region.STATE
            return TensorAddress(address.tensor, Region.ARENA, state_offset + address.offset) if is_state else address

        def relocate_step(step: Step) -> Step:
            if isinstance(step, InputStep):
                return step
            if isinstance(step, NpuStep):
                function = move_state_into_arena(step.function, state_offset, arena_bytes)
                return replace(step, function=function, payload=encoder.encode_command_stream(function))
            inputs = tuple(relocate_address(x) if isinstance(x, TensorAddress) else x for x in step.inputs)
            return replace(step, inputs=inputs, outputs=tuple(map(relocate_address, step.outputs)))

        states = tuple((relocate_address(address), initial) for address, initial in self.states)
        steps = tuple(map(relocate_step, self.steps))
        return replace(self, steps=steps, states=states, arena_bytes=arena_bytes, state_bytes=0)
