"""Generates self-contained C99 with the microTVM interface, and its build files."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from relay_patterns.ir.tensor import Tensor
from tir_passes.cascader.input_bands import CACHE_LINE_MARGIN
from tir_passes.hardware.accelerator import Region
from tir_passes.ir.views import Array
from tvm_npu.backend.build import Build
from tvm_npu.backend.stored_build import StoredBuild
from tvm_npu.deploy.c_kernels import CKernel, generate_c_kernel
from tvm_npu.deploy.c_text import make_identifiers, render_directory, render_template, to_c_type
from tvm_npu.deploy.ownership import GENERATED_MARKER
from tvm_npu.deploy.self_test import build_self_test
from tvm_npu.deploy.state import get_state_fills, serialize_initial_state
from tvm_npu.runtime.program import CpuStep, InputStep, NpuStep, Program, RowRange, Step, TensorAddress
from tvm_npu.support.board_log import compute_build_id

_RESERVED_MACRO_STEMS = (
    "workspace",
    "arena_workspace_pool",
    "cache_workspace_pool",
)  # Each gets a _SIZE macro, as tensors do.


class IOTensor(NamedTuple):
    """A model input or output: its struct member name, and its offset and size in bytes within `region`."""

    member: str
    tensor: Tensor
    offset: int
    size: int
    region: Region

    @property
    def is_in_arena(self) -> bool:
        return self.region == Region.ARENA


class DriverRegion(NamedTuple):
    """The C expressions for one of the base addresses that the driver takes, and for its size."""

    base: str
    size: str


class BandRead(NamedTuple):
    """The entries of `CModel.row_ranges` that form one band of a streamed input."""

    first_range: int
    range_count: int
    is_concurrent: bool


class AxiRoute(NamedTuple):
    """A driver macro that selects the AXI port of a region: 0 and 1 mean AXI0, 2 and 3 mean AXI1."""

    macro: str
    content: str
    port: int
    default_port: int | None  # None if it depends on the driver's version
    region: int  # the index that ethosu_config_select() takes: -1 for the command stream


class CFunction(NamedTuple):
    kernel: CKernel
    input_count: int  # The number of leading read-only parameters.
    is_disjoint: bool  # No output overlaps another argument.


class KernelCall(NamedTuple):
    step: CpuStep
    function: str
    arguments: list[str]


class CModel:
    """The template context of one model."""

    cache_line_margin = CACHE_LINE_MARGIN

    def __init__(self, program: Program, name: str, has_self_test: bool = False) -> None:
        build_id = compute_build_id(step.payload for step in program.npu_steps)
        self.name, self.prefix = name, f"tvmgen_{name}"
        self.code_file = _get_code_file_name(name)
        self.system = program.system
        self.state = serialize_initial_state(program)
        self.state_fills = get_state_fills(program)
        # Arm's driver accesses the state region through AXI0. If the arena is on AXI1, state is copied in and out.
        self.copies_state = bool(self.state) and self.system.arena.port != 0
        self.program = program = program.merge_state_into_arena() if self.copies_state else program
        members = iter(
            make_identifiers(
                (address.tensor.name for address in program.inputs + program.outputs), _RESERVED_MACRO_STEMS
            )
        )
        self.inputs, self.outputs = (
            [
                IOTensor(next(members), address.tensor, address.offset, address.nbytes, address.region)
                for address in addresses
            ]
            for addresses in (program.inputs, program.outputs)
        )
        self.macro_stems = [*(port.member for port in self.inputs + self.outputs), *_RESERVED_MACRO_STEMS]
        self.streams = [step for step in program.steps if isinstance(step, NpuStep)]
        self.functions: dict[CFunction, str] = {}
        self.constants: dict[tuple[str, bytes], tuple[str, Array]] = {}
        self.row_ranges: list[RowRange] = []
        self.row_conversions = self._make_row_conversions()
        self.steps = list(map(self._convert_step, program.steps))
        self.self_test = build_self_test(program, build_id) if has_self_test else None

    @cached_property
    def regions(self) -> list[DriverRegion]:
        """The regions by index, up to the highest that the NPU uses. Unused ones are empty, at the arena's address."""
        program, prefix, macro = self.program, self.prefix, self.prefix.upper()
        used = {
            Region.CONSTANTS: DriverRegion(f"{prefix}_weights", str(len(program.constants))),
            Region.ARENA: DriverRegion("pools->arena", f"{macro}_ARENA_WORKSPACE_POOL_SIZE"),
        }
        if program.cache_bytes:
            used[Region.CACHE] = DriverRegion("pools->cache", f"{macro}_CACHE_WORKSPACE_POOL_SIZE")
        if program.state_bytes:
            used[Region.STATE] = DriverRegion(f"{prefix}_state", f"sizeof {prefix}_state")
        if program.resident_weights:
            used[Region.RESIDENT] = DriverRegion(f"{prefix}_resident", f"sizeof {prefix}_resident")
        for port in self._external_inputs:
            used[port.region] = DriverRegion(f"inputs->{port.member}", str(port.size))
        return [used.get(Region(index), DriverRegion("pools->arena", "0")) for index in range(max(used) + 1)]

    @property
    def region_count(self) -> int:
        return len(self.regions)

    @property
    def _external_inputs(self) -> list[IOTensor]:
        return [port for port in self.inputs if self.program.external_inputs and not port.is_in_arena]

    @cached_property
    def axi_routes(self) -> list[AxiRoute]:
        system = self.system
        routes = [
            AxiRoute("NPU_QCONFIG", "command streams", system.constants.port, 1, -1),
            AxiRoute("NPU_REGIONCFG_0", "weights", system.constants.port, 1, Region.CONSTANTS),
            AxiRoute(
                "NPU_REGIONCFG_1",
                "arena",
                system.arena.port,
                system.architecture.driver.default_arena_port,
                Region.ARENA,
            ),
        ]
        if self.program.cache_bytes:
            routes.append(AxiRoute("NPU_REGIONCFG_2", "cache", system.cache.port, 0, Region.CACHE))
        if self.program.state_bytes:
            routes.append(AxiRoute("NPU_REGIONCFG_3", "state", system.arena.port, 0, Region.STATE))
        if self.program.resident_weights:
            routes.append(AxiRoute("NPU_REGIONCFG_4", "resident weights", system.cache.port, 0, Region.RESIDENT))
        for region in sorted(port.region for port in self._external_inputs):
            routes.append(AxiRoute(f"NPU_REGIONCFG_{region:d}", "external inputs", system.arena.port, 0, region))
        return routes

    @property
    def ram_region_mask(self) -> int:
        """Bit n is set if the CPU or the NPU writes region n."""
        return sum(1 << route.region for route in self.axi_routes if route.region > Region.CONSTANTS)

    @property
    def writable_region_mask(self) -> int:
        """Bit n is set if the NPU writes region n."""
        return self.ram_region_mask & ((1 << Region.RESIDENT) - 1)

    @property
    def min_max_helpers(self) -> list[tuple[str, str]]:
        return sorted({helper for function in self.functions for helper in function.kernel.min_max_helpers})

    def render_sources(self) -> dict[str, str]:
        """Return the header, the code and the data, by file name."""
        names = {".h": f"{self.prefix}.h", ".c": self.code_file, "_data.c": f"{self.prefix}_data.c"}
        return {
            name: render_template(f"c/model{suffix}.j2", model=self, mark=GENERATED_MARKER)
            for suffix, name in names.items()
        }

    def _convert_step(self, step: Step) -> NpuStep | KernelCall | BandRead:
        if isinstance(step, InputStep):
            self.row_ranges += step.ranges
            return BandRead(len(self.row_ranges) - len(step.ranges), len(step.ranges), step.is_concurrent)
        return step if isinstance(step, NpuStep) else self._make_kernel_call(step)

    def _make_row_conversions(self) -> list[KernelCall]:
        """Return the calls that convert one row of a streamed input. The last writes to the C variable `row`."""
        if not (streamed := self.program.streamed_input) or not streamed.conversions:
            return []
        *earlier, last = streamed.conversions
        last = replace(last, outputs=(replace(last.outputs[0], region=streamed.address.region),))
        return list(map(self._make_kernel_call, (*earlier, last)))

    def _make_kernel_call(self, step: CpuStep) -> KernelCall:
        is_disjoint = _is_disjoint(step.inputs, step.outputs + step.scratch)
        kernel, arguments = generate_c_kernel(step.node, is_disjoint), (*step.inputs, *step.outputs, *step.scratch)
        function = CFunction(kernel, len(step.inputs), is_disjoint)
        [stem] = make_identifiers([f"cpu_{len(self.functions)}_{step.node.op.name.removeprefix('qnn.')}"])
        name = self.functions.setdefault(function, stem)
        return KernelCall(
            step, name, [self._format_pointer(arguments[position]) for position, _, _ in kernel.parameters]
        )

    def _format_pointer(self, argument: TensorAddress | Tensor) -> str:
        if isinstance(argument, TensorAddress):
            memories = {Region.ARENA: "arena", Region.STATE: f"{self.prefix}_state"}
            memories |= {port.region: f"(uint8_t*)inputs->{port.member}" for port in self._external_inputs}
            memory = memories.get(argument.region, "row")
            return f"({to_c_type(argument.tensor.dtype)}*)(void*)({memory} + {argument.offset})"
        assert argument.data is not None
        entry = f"{self.prefix}_constant_{len(self.constants)}", argument.data
        return self.constants.setdefault((argument.dtype, argument.data.tobytes()), entry)[0]


def generate_files(built: Build | StoredBuild, name: str, has_self_test: bool = False) -> dict[str, str]:
    """Generate the sources. Only files named after the model depend on it, so models can share a directory."""
    return render_project(CModel(built.program, name, has_self_test))


def render_project(model: CModel) -> dict[str, str]:
    build_files = render_directory("project", model=model, mark=GENERATED_MARKER)
    return model.render_sources() | {path.replace("model", model.prefix): text for path, text in build_files.items()}


def find_obsolete_files(directory: Path, name: str) -> list[Path]:
    """Return the model's code file if an earlier release wrote it under another name. It would define symbols twice."""
    path = directory / f"tvmgen_{name}.c"
    if path.name == _get_code_file_name(name) or not path.is_file():
        return []
    first_lines = path.read_text(errors="replace").splitlines()[:2]
    return [path] if first_lines == [f"/* {GENERATED_MARKER} */", f'#include "tvmgen_{name}.h"'] else []


def _get_code_file_name(name: str) -> str:
    """tvmgen_kws_data.c is the data file of "kws", so the code of "kws_data" needs a character that no name has."""
    return f"tvmgen_{name}.code.c" if name.lower().endswith("_data") else f"tvmgen_{name}.c"


def _is_disjoint(read: Sequence[TensorAddress | Tensor], written: Sequence[TensorAddress]) -> bool:
    pairs = itertools.chain(itertools.product(read, written), itertools.combinations(written, 2))
    return not any(
        isinstance(a, TensorAddress)
        and a.region == b.region
        and a.offset < b.offset + b.nbytes
        and b.offset < a.offset + a.nbytes
        for a, b in pairs
    )
