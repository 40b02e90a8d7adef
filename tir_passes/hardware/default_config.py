"""The built-in system configurations and memory modes, with the names and figures of Vela 5.3's `Arm/vela.ini`."""

from typing import NamedTuple


class MemoryTiming(NamedTuple):
    """Each field is the suffix of an `.ini` key, such as `Sram_clock_scale`."""

    clock_scale: float
    burst_length: int
    read_latency: int
    write_latency: int
    ports_used: int = 1


class SystemTiming(NamedTuple):
    """A `System_Config` section with SRAM on AXI0."""

    clock_hz: float
    sram: MemoryTiming
    axi1_memory: str
    axi1: MemoryTiming


# Core clock in Hz, SRAM latency in cycles, SRAM port count, and the type and timing of the memory on AXI1.
_SYSTEMS = {
    "Ethos_U55_Deep_Embedded": (200e6, 8, 1, "OffChipFlash", MemoryTiming(0.0625, 64, 32, 0)),
    "Ethos_U55_High_End_Embedded": (500e6, 32, 1, "OffChipFlash", MemoryTiming(0.125, 64, 64, 0)),
    "Ethos_U65_Embedded": (500e6, 32, 1, "OffChipFlash", MemoryTiming(0.125, 64, 64, 0)),
    "Ethos_U65_Mid_End": (500e6, 16, 1, "Dram", MemoryTiming(0.46875, 128, 250, 125)),
    "Ethos_U65_High_End": (1e9, 32, 1, "Dram", MemoryTiming(0.234375, 128, 500, 250)),
    "Ethos_U65_Client_Server": (1e9, 32, 1, "Dram", MemoryTiming(0.75, 128, 500, 250)),
    "Ethos_U85_SYS_Flash_Low": (200e6, 8, 2, "OffChipFlash", MemoryTiming(0.0625, 64, 32, 0)),
    "Ethos_U85_SYS_Flash_High": (500e6, 32, 2, "OffChipFlash", MemoryTiming(0.0625, 64, 64, 0)),
    "Ethos_U85_SYS_DRAM_Low": (500e6, 16, 2, "Dram", MemoryTiming(0.46875, 128, 250, 125)),
    "Ethos_U85_SYS_DRAM_Mid": (1e9, 32, 2, "Dram", MemoryTiming(0.75, 128, 500, 250)),
    "Ethos_U85_SYS_DRAM_High": (1e9, 32, 4, "Dram", MemoryTiming(0.75, 128, 500, 250, ports_used=2)),
}
_SRAM_BURST_BYTES = 64
# The ports of the constants and of the arena. The cache is always on AXI0.
_MEMORY_MODES = {"Sram_Only": ("Axi0", "Axi0"), "Shared_Sram": ("Axi1", "Axi0"), "Dedicated_Sram": ("Axi1", "Axi1")}
_DEDICATED_SRAM_KIB = (256, 384, 512)


def build_system_section(system: SystemTiming) -> dict[str, object]:
    section: dict[str, object] = {"core_clock": system.clock_hz}
    for port, (memory, timing) in enumerate((("Sram", system.sram), (system.axi1_memory, system.axi1))):
        section[f"axi{port}_port"] = memory
        section |= {f"{memory}_{suffix}": value for suffix, value in timing._asdict().items()}
    return section


def build_default_sections() -> dict[str, dict[str, object]]:
    """Return the keys of each `.ini` section, by section name."""
    sections: dict[str, dict[str, object]] = {}
    for name, (clock_hz, sram_latency, sram_port_count, axi1_memory, axi1_timing) in _SYSTEMS.items():
        sram_timing = MemoryTiming(1.0, _SRAM_BURST_BYTES, sram_latency, sram_latency, sram_port_count)
        system = SystemTiming(clock_hz, sram_timing, axi1_memory, axi1_timing)
        sections[f"System_Config.{name}"] = build_system_section(system)
    for name, (constants_port, arena_port) in _MEMORY_MODES.items():
        sections[f"Memory_Mode.{name}"] = {
            "const_mem_area": constants_port,
            "arena_mem_area": arena_port,
            "cache_mem_area": "Axi0",
        }
    for size_kib in _DEDICATED_SRAM_KIB:
        sections[f"Memory_Mode.Dedicated_Sram_{size_kib}KB"] = {
            "inherit": "Memory_Mode.Dedicated_Sram",
            "arena_cache_size": size_kib * 1024,
        }
    return sections
