"""The options of a compilation, which every entry point parses in the same way."""

import inspect
import re
from dataclasses import dataclass, field
from fractions import Fraction

from tir_passes.cascader.objective import Objective
from tir_passes.hardware.config_files import ConfigPaths
from tir_passes.hardware.system import System, load_system
from tir_passes.support.errors import Refusal
from tvm_npu.backend.io_format import IOFormat
from tvm_npu.backend.memory_options import MemoryOptions
from tvm_npu.backend.target import parse_accelerator_name

MIN_SRAM_BUDGET = "min"
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
# As in linker scripts and microcontroller data sheets, 64K and 64KB are 65,536 bytes.
_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: 1024 ** (power + 1) for power, prefix in enumerate("kmg") for suffix in ("", "b", "ib")
}


@dataclass(frozen=True)
class CompileOptions:
    system: System
    objective: Objective = field(default_factory=Objective)
    io_format: IOFormat = field(default_factory=IOFormat)
    signature: str | None = None
    memory: MemoryOptions = field(default_factory=MemoryOptions)


def parse_options(
    target: object = None,
    *,
    signature: str | None = None,
    board: str | None = None,
    config: ConfigPaths = None,
    system_config: str | None = None,
    memory_mode: str | None = None,
    optimise: str = Objective.optimise,
    sram_budget: int | str | None = None,
    cycle_budget: int | str | None = None,
    flash_budget: int | str | None = None,
    nhwc: bool = False,
    integer_io: bool = False,
    streamed_input: bool = False,
    external_inputs: bool = False,
    resident_weights: bool = False,
) -> CompileOptions:
    """These keywords are those of `build`, `explain`, `compare` and the TVM pipeline, and the command's flags."""
    accelerator = None if target is None else parse_accelerator_name(target)
    system = load_system(accelerator, config, system_config, memory_mode, board)
    return CompileOptions(
        system,
        make_objective(optimise, sram_budget, cycle_budget, flash_budget),
        IOFormat(nhwc, integer_io),
        signature,
        MemoryOptions(streamed_input, external_inputs, resident_weights),
    )


OPTION_NAMES = tuple(inspect.signature(parse_options).parameters)[1:]


def make_objective(
    optimise: str = Objective.optimise,
    sram_budget: int | str | None = None,
    cycle_budget: int | str | None = None,
    flash_budget: int | str | None = None,
) -> Objective:
    minimize_sram = str(sram_budget).strip().lower() == MIN_SRAM_BUDGET
    return Objective(
        optimise.capitalize(),
        _parse_quantity(
            None if minimize_sram else sram_budget,
            _BYTE_UNITS,
            f"an SRAM budget. Give bytes, such as 262144, 0x40000 or 256KiB, or {MIN_SRAM_BUDGET}",
        ),
        _parse_quantity(cycle_budget, _COUNT_UNITS, "a cycle budget. Give a count, such as 2500000 or 2.5M"),
        _parse_quantity(flash_budget, _BYTE_UNITS, "a flash budget. Give bytes, such as 1048576, 0x100000 or 1MiB"),
        minimize_sram,
    )


def _parse_quantity(value: int | str | None, units: dict[str, int], expected: str) -> int | None:
    if value is None:
        return None
    text = str(value).strip().lower().replace("_", "")
    if re.fullmatch(r"0x[0-9a-f]{1,16}", text):
        return int(text, 16)
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?(?:e\+?[0-9]{1,2})?) *([a-z]*)", text)
    if not match or match[2] not in units:
        raise Refusal(f"{value!r} is not {expected}.")
    return int(Fraction(match[1]) * units[match[2]])
