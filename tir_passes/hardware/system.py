"""An accelerator with its memories, from the built-in configuration or `.ini` files in Vela's format."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tir_passes.hardware.accelerator import Region
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.boards import get_board
from tir_passes.hardware.config_files import MEMORIES, ConfigFiles, ConfigPaths, Section
from tir_passes.hardware.default_config import build_default_sections, build_system_section
from tir_passes.hardware.memory import Memory
from tir_passes.hardware.names import DEFAULT_ACCELERATOR
from tir_passes.hardware.registry import get_architecture
from tir_passes.support.errors import Refusal

_PORTS = ("Axi0", "Axi1")
VELA_DEFAULT = "internal-default"


@dataclass(frozen=True)
class System:
    architecture: Architecture
    system_config: str
    memory_mode: str
    clock_hz: float
    constants: Memory
    arena: Memory
    cache: Memory
    sram_limit: int | None  # The memory mode's `arena_cache_size`, or else the board's SRAM.
    has_constants_in_sram: bool = False  # If so, constants and command streams count as SRAM.
    tensor_alignment: int = 1  # The byte alignment that the CPU needs for inputs, outputs and its operands.
    port_memories: tuple[Memory, ...] = ()  # The memory on each AXI port, even if the memory mode does not use it.
    uses_delegate: bool = False  # As in `Board`.

    @property
    def has_cache(self) -> bool:
        """Whether the arena is outside SRAM, which then serves as `Region.CACHE`."""
        return self.arena.name != "Sram"

    @property
    def should_prefetch(self) -> bool:
        """Whether reading constants in place is slower than reading them from SRAM."""
        slow, fast = self.constants, self.cache
        return slow.bytes_per_cycle < fast.bytes_per_cycle or slow.read_latency > fast.read_latency

    @property
    def sram_region(self) -> Region:
        return Region.CACHE if self.has_cache else Region.ARENA

    def get_memory(self, region: int) -> Memory:
        """Return the memory that holds `region`. State is in the arena's memory."""
        if region == Region.CONSTANTS:
            return self.constants
        return self.cache if region in (Region.CACHE, Region.RESIDENT) else self.arena


def _refuse_problem(message: str) -> None:
    raise Refusal(message)


def load_system(
    accelerator: str | None = None,
    config: ConfigPaths = None,
    system_config: str | None = None,
    memory_mode: str | None = None,
    board: str | None = None,
    report_problem: Callable[[str], None] = _refuse_problem,
) -> System:
    """`config` is one `.ini` file or a sequence of them.

    The defaults are those of `board`, or else Vela's system for the accelerator and the memory mode that Arm's driver
    assumes. `report_problem` gets the mistakes that Vela tolerates.
    """
    base_sections = None
    if board is not None:
        preset, board = get_board(board), board.lower()
        base_sections = build_default_sections() | {f"System_Config.{board}": build_system_section(preset.timing)}
        accelerator, system_config = accelerator or preset.accelerator, system_config or board
        memory_mode = memory_mode or preset.memory_mode
    architecture = get_architecture(DEFAULT_ACCELERATOR if accelerator is None else accelerator)
    defaults = architecture.default_system
    if not system_config or system_config == VELA_DEFAULT:
        system_config = defaults.system_config
    if memory_mode == VELA_DEFAULT:
        memory_mode = defaults.vela_memory_mode
    memory_mode = memory_mode or defaults.memory_mode
    files = ConfigFiles(config, base_sections)
    system_section, mode_section = (
        Section(files, "System_Config", system_config, report_problem),
        Section(files, "Memory_Mode", memory_mode, report_problem),
    )

    def select_memory(role: str) -> Memory:
        port = _PORTS.index(mode_section.get_choice(f"{role}_mem_area", _PORTS))
        if port == 1 and role != "const" and not architecture.limits.can_write_axi1:
            report_problem(
                f"{mode_section.where} puts the {role} on the AXI1 port, which is read-only on {architecture.name}. "
                f"Choose a --memory-mode with {role}_mem_area=Axi0, such as Shared_Sram or Sram_Only."
            )
        return port_memories[port]

    def read_memory(port: int) -> Memory:
        name = system_section.get_choice(f"axi{port}_port", MEMORIES)
        port_bytes = architecture.port_bytes * max(
            1, system_section.get_number(f"{name}_ports_used", 1, may_be_zero=True)
        )
        latencies = (
            int(system_section.get_number(f"{name}_{direction}_latency", 0, may_be_zero=True))
            for direction in ("read", "write")
        )
        burst = math.ceil(system_section.get_number(f"{name}_burst_length", 1))
        return Memory(name, port, port_bytes * system_section.get_number(f"{name}_clock_scale", 1), burst, *latencies)

    port_memories = tuple(map(read_memory, range(len(_PORTS))))
    constants, arena, cache = map(select_memory, ("const", "arena", "cache"))
    if cache.name != "Sram" or arena.name not in ("Sram", "Dram"):
        raise Refusal(
            f"{files.description}: {memory_mode} on {system_config} puts the arena in {arena.name} and the cache in "
            f"{cache.name}. The arena needs Sram or Dram, and the cache Sram: "
            "choose another --memory-mode or --system-config."
        )
    system = System(
        architecture,
        system_config,
        memory_mode,
        system_section.get_number("core_clock", 1),
        constants,
        arena,
        cache,
        None if board is None else get_board(board).sram_kib * 1024,
        port_memories=port_memories,
        uses_delegate=board is not None and get_board(board).uses_delegate,
    )
    if constants.name == "Sram":  # As in Vela, model a separate memory with the speed of SRAM.
        system = replace(system, constants=constants._replace(name="OnChipFlash"), has_constants_in_sram=True)
    if "arena_cache_size" in mode_section.values:
        return replace(system, sram_limit=int(mode_section.get_number("arena_cache_size", 0, may_be_zero=True)))
    return system
