"""The names of the supported NPUs, without the cost models: a command's `--help` does not import NumPy."""

from tir_passes.hardware.u55 import config as u55
from tir_passes.hardware.u85 import config as u85

ACCELERATORS = (*u55.CONFIGS, *u85.CONFIGS)
DEFAULT_ACCELERATOR = "ethos-u55-256"
