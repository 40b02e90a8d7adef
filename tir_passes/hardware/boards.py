"""The presets of `--board`: each board's NPU, memory timings, memory mode and SRAM, with their source."""

from typing import NamedTuple

from tir_passes.hardware.default_config import MemoryTiming, SystemTiming
from tir_passes.support.errors import Refusal


class Board(NamedTuple):
    title: str
    accelerator: str
    timing: SystemTiming
    memory_mode: str
    sram_kib: int  # The largest contiguous SRAM that the NPU reaches, before the application's share.
    source: str
    is_second_hand: bool = False  # If so, the timings are not from the vendor's own files.
    uses_delegate: bool = False  # Whether a LiteRT delegate, rather than TFLite-Micro, runs its .tflite files.


_SRAM = MemoryTiming(1.0, 32, 32, 32)
_FLASH = MemoryTiming(0.125, 128, 64, 64)
_ALIF_HP_SRAM = MemoryTiming(0.762, 8, 29, 29)
_CORSTONE_U55 = SystemTiming(500e6, _SRAM, "OffChipFlash", _FLASH)
_HIGH_END_U65 = SystemTiming(1e9, _SRAM, "Dram", MemoryTiming(0.234375, 128, 500, 250))

_KIT = "github.com/alifsemi/alif_ml-embedded-evaluation-kit at b1b93fc, scripts/vela"
_ZEPHYR = "Zephyr's board files at 8dafb9a"
_CORSTONE_SOURCE = f"{_KIT}/default_vela.ini; {_ZEPHYR}"
_ALIF_SOURCE = f"{_KIT}/ensemble_vela.ini"

BOARDS = {
    "corstone-300": Board("Arm Corstone-300", "ethos-u55-128", _CORSTONE_U55, "Shared_Sram", 2048, _CORSTONE_SOURCE),
    "corstone-310": Board("Arm Corstone-310", "ethos-u55-128", _CORSTONE_U55, "Shared_Sram", 4096, _CORSTONE_SOURCE),
    "corstone-315": Board("Arm Corstone-315", "ethos-u65-256", _HIGH_END_U65, "Dedicated_Sram", 384, _CORSTONE_SOURCE),
    "corstone-320": Board(
        "Arm Corstone-320",
        "ethos-u85-256",
        SystemTiming(500e6, MemoryTiming(1.0, 64, 16, 16, 2), "Dram", MemoryTiming(0.46875, 128, 500, 250)),
        "Dedicated_Sram",
        384,
        _CORSTONE_SOURCE,
    ),
    "alif-ensemble-hp": Board(
        "Alif Ensemble, high-performance core",
        "ethos-u55-256",
        SystemTiming(400e6, _ALIF_HP_SRAM, "OffChipFlash", MemoryTiming(0.121, 16, 60, 60)),
        "Shared_Sram",
        4096,
        _ALIF_SOURCE,
    ),
    "alif-ensemble-he": Board(
        "Alif Ensemble, high-efficiency core",
        "ethos-u55-128",
        SystemTiming(160e6, MemoryTiming(1.0, 8, 13, 13), "OffChipFlash", MemoryTiming(0.303, 16, 24, 24)),
        "Shared_Sram",
        4096,
        _ALIF_SOURCE,
    ),
    "alif-e8": Board(
        "Alif Ensemble E8",
        "ethos-u85-256",
        SystemTiming(400e6, MemoryTiming(1.0, 32, 2, 2, 2), "OffChipFlash", MemoryTiming(0.121, 256, 15, 0)),
        "Shared_Sram",
        4096,
        f"{_ALIF_SOURCE}; {_ZEPHYR}",
    ),
    "openmv-ae3": Board(
        "OpenMV AE3",
        "ethos-u55-256",
        SystemTiming(400e6, _ALIF_HP_SRAM, "OffChipFlash", MemoryTiming(0.052, 16, 108, 108)),
        "Shared_Sram",
        4096,
        "github.com/openmv/openmv at cbbb877, tools/vela.ini",
    ),
    "himax-we2": Board(
        "Himax WE2, as in Grove Vision AI V2",
        "ethos-u55-64",
        SystemTiming(400e6, MemoryTiming(1.0, 32, 16, 16), "OffChipFlash", MemoryTiming(0.015625, 32, 64, 64)),
        "Shared_Sram",
        976,  # Himax advises under 1,000,000 bytes.
        "github.com/HimaxWiseEyePlus/YOLOv8_on_WE2 at 2483a5e, vela/himax_vela.ini",
    ),
    "renesas-ra8p1": Board(
        "Renesas RA8P1",
        "ethos-u55-256",
        SystemTiming(500e6, MemoryTiming(0.465, 32, 32, 32), "OnChipFlash", MemoryTiming(0.465, 128, 64, 0)),
        "Sram_Only",
        1664,
        f"a copy of Renesas's RUHMI compile script, of unconfirmed origin; {_ZEPHYR}",
        is_second_hand=True,
    ),
    "infineon-psoc-edge-e84": Board(
        "Infineon PSOC Edge E84",
        "ethos-u55-128",
        SystemTiming(400e6, MemoryTiming(0.47, 64, 12, 12), "OffChipFlash", MemoryTiming(0.025, 128, 100, 100)),
        "Sram_Only",
        5120,
        f"Infineon's ML Pack 3.0, as quoted in github.com/shinjuyeop/Infineon_FastReflex_E84; {_ZEPHYR}",
        is_second_hand=True,
    ),
    "nxp-imx93": Board(
        "NXP i.MX93",
        "ethos-u65-256",
        _HIGH_END_U65,
        "Dedicated_Sram",
        384,
        "github.com/nxp-imx/ethos-u-vela at lf-6.6.3, ethosu/vela/vela.py",
        uses_delegate=True,
    ),
    "nuvoton-m55m1": Board(
        "Nuvoton M55M1",
        "ethos-u55-256",
        SystemTiming(200e6, _SRAM, "OffChipFlash", _FLASH),
        "Shared_Sram",
        1344,
        f"github.com/OpenNuvoton/NuML_Toolkit at 299554c, vela/default_vela.ini; {_ZEPHYR}",
    ),
}


def get_board(name: str) -> Board:
    if name.lower() not in BOARDS:
        raise Refusal(f"There is no board {name!r}. Choose one of: {', '.join(BOARDS)}.")
    return BOARDS[name.lower()]


def format_boards() -> str:
    """Return the text of `tvm-npu boards`."""

    def format_timing(memory: str, timing: MemoryTiming) -> str:
        ports = f", {timing.ports_used} ports" if timing.ports_used > 1 else ""
        return (
            f"{memory} {timing.clock_scale:g}/{timing.burst_length}/{timing.read_latency}/{timing.write_latency}{ports}"
        )

    lines = []
    for name, board in BOARDS.items():
        clock_hz, sram, axi1_memory, axi1 = board.timing
        npu = f"{board.accelerator} at {clock_hz / 1e6:g} MHz"
        lines += [
            f"{name:<24}{npu}, {board.memory_mode}, {board.sram_kib:,} KiB of SRAM",
            f"    {board.title}: {format_timing('Sram', sram)}; {format_timing(axi1_memory, axi1)}",
            f"    Source{' (second-hand)' if board.is_second_hand else ''}: {board.source}",
        ]
    legend = (
        "Timings are clock scale/burst bytes/read latency/write latency. The SRAM is a hard limit, "
        "before your application's share: --sram-budget replaces it."
    )
    return "\n".join([*lines, "", legend])
