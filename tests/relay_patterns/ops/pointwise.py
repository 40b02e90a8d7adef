"""Random quantization and exhaustive inputs for the tests of elementwise operators."""

import numpy as np

from relay_patterns.ir.fixed_point import enumerate_dtype_values, get_dtype_range
from tir_passes.hardware.registry import ARCHITECTURES


def sample_quantization(rng, dtype, low=0.01, high=0.1):
    """Return keyword arguments for `TfliteBuilder.add_tensor`. int16 covers about the same real range as int8."""
    if dtype == "int32":
        return {"dtype": dtype}
    scale = float(np.exp(rng.uniform(np.log(low), np.log(high))))
    if dtype == "int16":
        return {"dtype": dtype, "scale": scale / 256}
    return {"dtype": dtype, "scale": scale, "zero_point": int(rng.integers(20, 236)) + get_dtype_range(dtype)[0]}


def make_exhaustive_input(dtype):
    """Return every value of `dtype` as a feature map with 16 channels."""
    return enumerate_dtype_values(dtype).reshape(1, -1, 16, 16)


def choose_accelerator(rng):
    return str(rng.choice(list(ARCHITECTURES)))
