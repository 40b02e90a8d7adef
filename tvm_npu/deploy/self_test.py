"""Computes what a model's self-test expects after each step, by running it on the simulator."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from relay_patterns.ir.tensor import Tensor
from tir_passes.hardware.accelerator import Region
from tir_passes.ir.views import Array
from tvm_npu.deploy.c_text import make_identifiers
from tvm_npu.deploy.written_ranges import ByteRange, find_written_ranges
from tvm_npu.runtime.executor import ProgramRunner
from tvm_npu.runtime.program import CpuStep, InputStep, Program, Step, TensorAddress
from tvm_npu.simulator import estimate_performance
from tvm_npu.simulator.memory import Memory
from tvm_npu.support.board_log import CONFORMANCE, LINE_PREFIX, SELF_TEST

# The prefixes of the PMU events of ports 0 and 1, by the driver's product macro.
_PMU_PORTS = {"ETHOSU55": ("AXI0", "AXI1"), "ETHOSU65": ("AXI0", "AXI1"), "ETHOSU85": ("SRAM", "EXT")}
_FLOAT_TOLERANCE = 1e-4  # Relative to the sum of magnitudes. C libraries differ by a few units in the last place.
_FLOAT_LIMIT = 1e30  # The sum omits larger magnitudes, infinities and NaN.
_FLOAT_WEIGHT_PERIOD = 8  # Element i has the weight 1 + i % 8, so that the sum detects most permutations.
_MAX_LABEL_LENGTH = 48


class ElementType(StrEnum):
    """How the firmware generates and checks elements. The values are C enumerators."""

    BYTE = "TEST_BYTE"  # Also the bytes of 16-bit integers.
    BOOL = "TEST_BOOL"
    INT32 = "TEST_INT32"
    INT64 = "TEST_INT64"
    FLOAT32 = "TEST_FLOAT32"
    FLOAT64 = "TEST_FLOAT64"

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> ElementType:
        return cls.__members__.get(tensor.dtype.removeprefix("u").upper(), cls.BYTE)


class CheckedRange(NamedTuple):
    bytes: ByteRange
    type: ElementType = ElementType.BYTE  # A float type is summed instead of checksummed.


class StepCheck(NamedTuple):
    label: str
    ranges: Sequence[CheckedRange]
    checksum: int
    float_sum: float
    float_tolerance: float
    estimated_cycles: int | None  # None for a CPU operator.


class Assumption(NamedTuple):
    """It holds if the `probe` step exceeds its estimate by no larger a factor than the `baseline` step does."""

    label: str
    baseline: int
    probe: int


@dataclass(frozen=True)
class SelfTest:
    """The context of the templates in self_test/."""

    build_id: str
    constants_checksum: int
    steps: Sequence[StepCheck]
    pmu_ports: tuple[str, str]
    assumptions: Sequence[Assumption] | None  # Set for the conformance firmware, whose steps are independent.

    line_prefix, float_limit, float_weight_period = LINE_PREFIX, _FLOAT_LIMIT, _FLOAT_WEIGHT_PERIOD
    max_confirmed_percent = 115  # The estimates are within a few percent of published cycle counts.
    get_element_type = staticmethod(ElementType.from_tensor)

    @property
    def is_conformance(self) -> bool:
        return self.assumptions is not None

    @property
    def kind(self) -> str:
        return CONFORMANCE if self.is_conformance else SELF_TEST


def generate_bytes(count: int, seed: int) -> Array:
    """Return the sequence of `generate_byte` in runtime.c.j2, in which each byte depends only on its index."""
    state = (np.arange(count, dtype=np.uint32) + np.uint32(seed << 24 & 0xFFFFFFFF)) * np.uint32(0x9E3779B1)
    state = (state ^ state >> 15) * np.uint32(0x85EBCA77)
    state = (state ^ state >> 13) * np.uint32(0xC2B2AE3D)
    return np.asarray(state >> 24, np.uint8)


def _generate_tensor(tensor: Tensor, seed: int) -> Array:
    """Floats are in (0, 1] and wide integers in [0, 255], where few operators are undefined."""
    if ElementType.from_tensor(tensor) == ElementType.BYTE:
        return generate_bytes(tensor.nbytes, seed).view(tensor.dtype).reshape(tensor.shape)
    values = generate_bytes(tensor.size, seed).reshape(tensor.shape).astype(np.int64)
    is_float = np.dtype(tensor.dtype).kind == "f"
    return np.asarray(
        (values + 1) / 256 if is_float else values & 1 if tensor.dtype == "bool" else values, tensor.dtype
    )


def _generate_input(address: TensorAddress, index: int, arena: Array) -> Array:
    """An input of bytes in the arena is the arena's initial content, which lets the firmware recognize stale data."""
    tensor = address.tensor
    if address.region == Region.ARENA and ElementType.from_tensor(tensor) == ElementType.BYTE:
        return arena[address.offset : address.offset + address.nbytes].view(tensor.dtype).reshape(tensor.shape)
    return _generate_tensor(tensor, index + 1)


def _list_output_ranges(step: CpuStep) -> Iterator[CheckedRange]:
    for address in step.outputs:
        is_float = np.dtype(address.tensor.dtype).kind == "f"
        element_type = ElementType.from_tensor(address.tensor) if is_float else ElementType.BYTE
        yield CheckedRange(ByteRange(address.region, address.offset, address.nbytes), element_type)


def _summarize_ranges(ranges: Sequence[CheckedRange], memory: Memory) -> tuple[int, float, float]:
    """Return the checksum, the float sum and its tolerance. Then replace the floats with generated ones.

    Floats may differ in their last bits on the device, which would otherwise spread to the checksums of later steps.
    """
    checksum, float_sum, magnitude = 0, 0.0, 0.0
    for byte_range, element_type in ranges:
        data = byte_range.get_view(memory)
        if element_type == ElementType.BYTE:
            checksum = zlib.crc32(data.tobytes(), checksum)
            continue
        values = data[0].view(element_type.name.lower())
        weights = 1 + np.arange(len(values)) % _FLOAT_WEIGHT_PERIOD
        terms = np.where(np.abs(values) < _FLOAT_LIMIT, values, 0).astype(np.float64) * weights
        float_sum, magnitude = float_sum + float(terms.sum()), magnitude + float(np.abs(terms).sum())
        values[...] = _generate_tensor(Tensor("", values.shape, values.dtype.name), 0)
    return checksum, float_sum, _FLOAT_TOLERANCE * magnitude + 1 / _FLOAT_LIMIT


def build_self_test(program: Program, build_id: str, assumptions: Sequence[Assumption] | None = None) -> SelfTest:
    written_ranges, checks = find_written_ranges(program), list[StepCheck]()

    def record_step(step: Step, memory: Memory) -> None:
        if isinstance(step, InputStep):
            return
        if isinstance(step, CpuStep):
            [label] = make_identifiers([f"cpu_{len(checks)}_{step.node.op.name.removeprefix('qnn.')}"])
            ranges, cycles = list(_list_output_ranges(step)), None
        else:
            label = step.name if assumptions is None else step.name.replace("_", "-")
            ranges = list(map(CheckedRange, written_ranges[step.name]))
            cycles = estimate_performance(step.payload, program.system).cycles
        checks.append(StepCheck(label[:_MAX_LABEL_LENGTH], ranges, *_summarize_ranges(ranges, memory), cycles))
        if assumptions is not None:
            memory[Region.ARENA][...] = generate_bytes(program.arena_bytes, len(checks))

    arena = generate_bytes(program.arena_bytes, 0)
    inputs = (_generate_input(address, index, arena) for index, address in enumerate(program.inputs))
    ProgramRunner(program).run(*inputs, step_observer=record_step)
    constants = b"".join([program.constants, program.resident_weights, *(step.payload for step in program.npu_steps)])
    pmu_ports = _PMU_PORTS[program.system.architecture.driver.product_macro]
    return SelfTest(build_id, zlib.crc32(constants), checks, pmu_ports, assumptions)
