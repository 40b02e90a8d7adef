"""The bit-exact arithmetic that all NPU families share."""

import numpy as np

from tir_passes.hardware.accelerator import Op, Upscale
from tvm_npu.simulator.commands import UNSCALED, Kernel, RoundingMode, StreamError
from tvm_npu.simulator.memory import Array, Memory, StridedRange
from tvm_npu.simulator.weights import Weights

_MAX_PATCH_ELEMENTS = 1 << 20  # The approximate size limit of a convolution's im2col buffer.
_MAX_POOL_PADDING = -(1 << 40)
_SATURATION_LIMIT = 1 << 62  # Exceeds the range of every accumulator.


def extract_windows(values: Array, kernel: Kernel, padding: int = 0) -> Array:
    """Upscale and pad the IFM, and view it as [row, column, tap row, tap column, channel]."""
    shape = kernel.shape
    height, width = ((shape.ofm.shape[i] - 1) * shape.stride[i] + shape.window[i] for i in (0, 1))
    if shape.upscale == Upscale.NEAREST:
        values = values.repeat(2, axis=0).repeat(2, axis=1)
    elif shape.upscale == Upscale.ZEROS:
        upscaled = np.zeros((2 * values.shape[0], 2 * values.shape[1], values.shape[2]), values.dtype)
        upscaled[::2, ::2] = values
        values = upscaled
    if shape.upscale or values.shape[:2] != (height, width):
        padded = np.full((height, width, values.shape[2]), padding, values.dtype)
        (top, left), (bottom, right) = shape.pad_before, kernel.pad_after
        interior = padded[top : height - bottom, left : width - right]
        interior[...] = values[: interior.shape[0], : interior.shape[1]]
        values = padded
    row, column, channel = values.strides
    strides = (
        row * shape.stride[0],
        column * shape.stride[1],
        row * shape.dilation[0],
        column * shape.dilation[1],
        channel,
    )
    return np.ndarray((*shape.ofm.shape[:2], *shape.taps, values.shape[2]), values.dtype, values, 0, strides)


def get_sum_bound(kernel: Kernel, weights: Weights) -> int:
    """Return a bound on the magnitude of every partial sum of a convolution."""
    return weights.max_l1_norm * ((1 << 8 * kernel.ifm.dtype.itemsize) + abs(kernel.ifm.zero_point))


def convolve(kernel: Kernel, memory: Memory, weights: Weights) -> Array:
    """Return the int64 accumulators of a convolution, without the bias."""
    # Floats allow BLAS, and are exact while every partial sum fits in the mantissa.
    dtype = np.float32 if get_sum_bound(kernel, weights) < 1 << 24 else np.float64
    windows = extract_windows(kernel.ifm.load(memory, dtype), kernel)
    taps: Array = weights.values.astype(dtype)
    if kernel.shape.op == Op.DEPTHWISE:
        return np.asarray(np.einsum("hwyxc,yxc->hwc", windows, taps[:, :, 0]), np.int64)
    sums, matrix = np.empty(kernel.shape.ofm.shape, np.int64), taps.reshape(-1, taps.shape[-1])
    step = max(1, _MAX_PATCH_ELEMENTS // windows[0].size)
    for row in range(0, len(sums), step):
        patches = np.ascontiguousarray(windows[row : row + step]).reshape(-1, len(matrix))
        sums[row : row + step] = (patches @ matrix).reshape(-1, *sums.shape[1:])
    return sums


def check_accumulators(sums: Array, bits: int) -> None:
    if sums.min() < -(1 << bits - 1) or sums.max() >= 1 << bits - 1:
        raise StreamError(f"overflows its {bits}-bit accumulators")


def compute_window_maxima(ifm: Array, kernel: Kernel) -> Array:
    return np.asarray(extract_windows(ifm, kernel, _MAX_POOL_PADDING).max(axis=(2, 3)))


def compute_window_sums(ifm: Array, kernel: Kernel) -> Array:
    values = ifm.sum(axis=2, keepdims=True) if kernel.shape.op == Op.REDUCE_SUM else ifm
    return np.asarray(extract_windows(values, kernel).sum(axis=(2, 3)))


def divide_by_window_counts(sums: Array, kernel: Kernel) -> Array:
    """Divide by the number of non-padding elements in each window. The NPU is assumed to round like TFLite."""
    counts = np.maximum(compute_window_sums(np.ones((*kernel.ifm.shape[:2], 1), np.int64), kernel), 1)
    return np.asarray(np.sign(sums) * ((np.abs(sums) + counts // 2) // counts))


def count_leading_zeros(values: Array) -> Array:
    return np.where(values < 0, 0, 32 - np.frexp(values)[1]).astype(np.int64)


def check_shifts(shifts: Array, max_shift: int) -> None:
    if shifts.min() < 0 or shifts.max() > max_shift:
        raise StreamError(f"shifts by {shifts.min()} to {shifts.max()} bits, which is out of range")


def rescale(
    values: Array, multiplier: Array | int, shift: Array | int, rounding: RoundingMode, left_shift: int = 0
) -> Array:
    """Return `values * multiplier >> shift`, rounded, for int64 `values`.

    Double rounding first rounds as if `values` had been shifted left by `left_shift`, and `shift` raised by as much.
    """
    max_magnitude = max(int(values.max()), -int(values.min()))
    needs_bigint = max_magnitude * int(np.max(multiplier)) >= 1 << 61
    product: Array = (values.astype(object) if needs_bigint else values) * multiplier
    half = (1 << shift) >> 1 if isinstance(shift, int) else np.where(shift, 1 << shift - 1, 0)
    if rounding == RoundingMode.TRUNCATE:
        product += (values < 0) * np.maximum(half - 1 + half, 0)
    elif rounding == RoundingMode.SYMMETRIC:
        product += half - ((values < 0) & (shift > 0))
    elif rounding in (RoundingMode.DOUBLE, RoundingMode.DOUBLE_UP) and np.any(shift > 31 - left_shift):
        nudge = (shift > 31 - left_shift) * (1 << 30 - left_shift)
        product += half + nudge
        if rounding == RoundingMode.DOUBLE:
            product -= (values >> 63) & 2 * nudge
    elif rounding != RoundingMode.FLOOR:
        product += half
    product >>= shift
    return product.clip(-_SATURATION_LIMIT, _SATURATION_LIMIT).astype(np.int64) if needs_bigint else product


def apply_output_scale(values: Array, kernel: Kernel) -> Array:
    scale = kernel.output.scale
    return values if not scale or scale in UNSCALED else rescale(values, *scale, kernel.output.rounding)


def clamp_in_place(values: Array, low: int, high: int) -> None:
    np.minimum(np.maximum(values, low, out=values), high, out=values)


def interpolate_lut(values: Array, lut: StridedRange, memory: Memory, fraction_bits: int) -> Array:
    """Look up `values` in 512 (base, slope) pairs. Both `values` and the result have `fraction_bits`."""
    base, slope = lut.get_view(memory, np.dtype("<i2")).reshape(-1, 2).T.astype(np.int64)
    index = (values >> fraction_bits) + 256
    return np.asarray((base[index] << fraction_bits) + slope[index] * (values & (1 << fraction_bits) - 1))
