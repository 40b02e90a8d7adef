"""The hardware parameters of the six Ethos-U55 and U65 configurations."""

from dataclasses import dataclass

from tir_passes.hardware.accelerator import OutputRates, Shape

MAX_BLOCK = Shape(32, 64, 128)
MAX_BLOCK_DEPENDENCY = 3
BANK_BYTES = 1024
OUTPUT_BANKS = 2  # The first banks of SHRAM.
LUT_BANKS = 2  # The last banks of SHRAM.


@dataclass(frozen=True, eq=False)
class U55Config:
    name: str
    core_count: int
    micro_block: Shape
    bank_count: int  # SHRAM banks per core.
    ifm_granule: int  # IFM buffers take a multiple of this many banks (twice as many for 32 bits).
    accumulator_granules: tuple[int, int]  # For 32-bit and 40-bit accumulators.
    output_rates: OutputRates

    @property
    def is_u65(self) -> bool:
        return "u65" in self.name

    @property
    def has_reserved_lut_banks(self) -> bool:
        """If false, a kernel without a LUT uses the LUT banks for its buffers."""
        return self.bank_count > 16


_RATES_32 = OutputRates(2, 3, 3, 3, 4, 6, 1, 2, 1)
_RATES_64 = OutputRates(1, 1.5, 1.5, 1.5, 2, 3, 0.5, 1, 1)
_RATES_128 = OutputRates(0.75, 1.25, 0.75, 0.75, 1, 1.5, 0.25, 0.5, 1)
_RATES_256 = OutputRates(0.625, 1.125, 0.5, 0.375, 0.5, 0.75, 0.125, 0.25, 1)
_RATES_512 = OutputRates(*(rate / 2 for rate in _RATES_256))
CONFIGS = {
    config.name: config
    for config in (
        U55Config("ethos-u55-32", 1, Shape(1, 1, 4), 16, 2, (4, 4), _RATES_32),
        U55Config("ethos-u55-64", 1, Shape(1, 1, 8), 16, 2, (4, 8), _RATES_64),
        U55Config("ethos-u55-128", 1, Shape(1, 2, 8), 24, 4, (8, 12), _RATES_128),
        U55Config("ethos-u55-256", 1, Shape(2, 2, 8), 48, 8, (16, 20), _RATES_256),
        U55Config("ethos-u65-256", 1, Shape(2, 2, 8), 48, 8, (16, 20), _RATES_256),
        U55Config("ethos-u65-512", 2, Shape(2, 2, 8), 48, 8, (16, 20), _RATES_512),
    )
}
