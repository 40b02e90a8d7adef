"""The output stage of Ethos-U55 and U65: zero point, clamp and activation function."""

import functools

import numpy as np

from tvm_npu.simulator.arithmetic import clamp_in_place, interpolate_lut
from tvm_npu.simulator.commands import ActivationFunction, Kernel
from tvm_npu.simulator.memory import Array, Memory


def apply_output_stage(values: Array, kernel: Kernel, memory: Memory) -> Array:
    """Convert the scaled int64 `values`, which are overwritten, to OFM elements."""
    output, ofm = kernel.output, kernel.ofm
    if output.function in (ActivationFunction.TANH, ActivationFunction.SIGMOID):
        values = (_compute_tanh if output.function == ActivationFunction.TANH else _compute_sigmoid)(values)
    limits = np.iinfo(output.clamp_dtype)
    low, high = limits.min, limits.max
    if output.clamp:
        values += ofm.zero_point
        low, high = max(low, output.clamp[0]), min(high, output.clamp[1])
    clamp_in_place(values, low, high)
    if output.lut and output.clamp_dtype.itemsize == 1:
        values = output.lut.get_view(memory, ofm.dtype)[values - limits.min]
    elif output.lut:
        values = interpolate_lut(values, output.lut, memory, 7) + 64 >> 7
        clamp_in_place(values, np.iinfo(ofm.dtype).min, np.iinfo(ofm.dtype).max)
    return values.astype(ofm.dtype)


# The built-in 16-bit functions take inputs in units of 1/12288. They are assumed to equal TFLite's.


@functools.cache
def _build_sigmoid_lut() -> Array:
    """Return the 16-bit sigmoid at steps of 1/24, biased so that the interpolation error is two-sided."""
    step = 1 / 24
    value = 1 / (1 + np.exp(-step * np.arange(256)))
    curvature = value * (1 - value) * (2 * value - 1)
    lut_entries: Array = np.rint(65536 * (value + curvature * step**2 / 16)).astype(np.int64)
    lut_entries[-1] = 0xFFFF  # The last segment ends at the saturated value.
    return lut_entries


def _interpolate_sigmoid(values: Array, bits: int, saturated: int) -> Array:
    lut_entries, magnitude = _build_sigmoid_lut(), np.abs(values)
    index = np.minimum(magnitude >> bits, 254)
    interpolated: Array = (lut_entries[index] << bits) + (magnitude & (1 << bits) - 1) * (
        lut_entries[index + 1] - lut_entries[index]
    )
    return np.where(magnitude >> bits > 254, saturated, interpolated)


def _compute_sigmoid(values: Array) -> Array:
    upper = _interpolate_sigmoid(values, 9, 0x7FFF << 10)
    return np.asarray(np.where(values >= 0, upper, (1 << 25) - 1 - upper) + (1 << 9) >> 10)


def _compute_tanh(values: Array) -> Array:
    upper = _interpolate_sigmoid(values, 8, 0xFFFF << 8) - (1 << 23)
    return np.asarray(np.where(values >= 0, upper, -1 - upper) + (1 << 7) >> 8)
