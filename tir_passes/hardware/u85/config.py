"""The hardware parameters of the five Ethos-U85 configurations."""

from dataclasses import dataclass
from typing import NamedTuple

from tir_passes.hardware.accelerator import Shape

MAX_BLOCK = Shape(128, 128, 1024)
MAX_BLOCK_DEPENDENCY = 7
MAX_CHAIN_LENGTH = 4
LUT_MEMORY_BYTES = 2048
ID_WORD = 0x20007000  # In the driver payload, after the configuration word.
MULTIPLIER_BITS = 31
WIDE_MULTIPLIER_BITS = 15  # Of a per-channel scale with 48-bit accumulators.


class OutputCycles(NamedTuple):
    """Cycles that the output stage spends on one element."""

    to_8bit: float
    to_16bit: float
    to_32bit: float
    to_64bit: float
    from_32bit: float  # Two 32-bit operands with a narrower result, or 32 bits into a chaining buffer.
    all_32bit: float  # Two 32-bit operands with a 32-bit result.


@dataclass(frozen=True, eq=False)
class U85Config:
    mac_count: int
    config_word: int
    decoder_count: int  # Of standard weight decoders, each with its own stream.
    micro_blocks: tuple[Shape, ...]  # For convolutions and elementwise operations.
    pooling_micro_block: Shape | None  # For depthwise and pooling operations; None if those have none of their own.
    ifm_buffer_bytes: int
    accumulator_bytes: int
    output_buffer_bytes: int
    chaining_buffer_bytes: int
    output_cycles: OutputCycles

    @property
    def name(self) -> str:
        return f"ethos-u85-{self.mac_count}"


def _build_config(
    mac_count: int, config_word: int, pooling_micro_block: Shape | None, buffer_kib: tuple[int, int, int]
) -> U85Config:
    depth = max(8, mac_count // 32)
    micro_blocks = (Shape(1, 2, depth),) if mac_count == 128 else (Shape(2, 2, depth), Shape(1, 4, depth))
    ifm_kib, accumulator_kib, output_kib = buffer_kib
    return U85Config(
        mac_count,
        config_word,
        decoder_count=min(4, depth // 8),
        micro_blocks=micro_blocks,
        pooling_micro_block=pooling_micro_block,
        ifm_buffer_bytes=1024 * ifm_kib,
        accumulator_bytes=1024 * accumulator_kib,
        output_buffer_bytes=1024 * output_kib,
        chaining_buffer_bytes=6 * mac_count,
        output_cycles=_OUTPUT_CYCLES[mac_count],
    )


_OUTPUT_CYCLES = {
    128: OutputCycles(1 / 2, 1 / 2, 1 / 2, 1, 1, 1),
    256: OutputCycles(1 / 4, 1 / 4, 1 / 4, 1 / 2, 1 / 2, 1 / 2),
    512: OutputCycles(1 / 8, 1 / 8, 1 / 4, 1 / 2, 1 / 4, 1 / 4),
    1024: OutputCycles(1 / 16, 1 / 8, 1 / 4, 1 / 2, 1 / 8, 1 / 4),
    2048: OutputCycles(1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 16, 1 / 8),
}
CONFIGS = {
    config.name: config
    for config in (
        _build_config(128, 0x20000117, Shape(1, 1, 16), buffer_kib=(8, 8, 2)),
        _build_config(256, 0x20000118, Shape(1, 2, 16), buffer_kib=(16, 16, 2)),
        _build_config(512, 0x20001119, None, buffer_kib=(16, 32, 4)),
        _build_config(1024, 0x2000251A, Shape(2, 4, 16), buffer_kib=(16, 64, 4)),
        _build_config(2048, 0x2000261B, Shape(4, 4, 16), buffer_kib=(32, 128, 8)),
    )
}
