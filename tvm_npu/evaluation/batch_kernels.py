"""Executes one kernel of a command stream for many samples at once, with the simulator's results.

A batch of feature maps is indexed [row, column, sample, channel]. Most kernels treat channels independently, so the
simulator computes them unchanged, with the samples as additional channels.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tir_passes.hardware.accelerator import ELEMENTWISE, WEIGHTED, Op, Shape
from tir_passes.ir.views import Array
from tvm_npu.simulator.arithmetic import extract_windows, rescale
from tvm_npu.simulator.commands import ActivationFunction, Kernel, RoundingMode
from tvm_npu.simulator.families import Executor
from tvm_npu.simulator.memory import FeatureMap, Memory, StridedRange
from tvm_npu.simulator.weights import Scales, Weights

type BatchMemory = Mapping[int, Array]  # The bytes of each region as [sample, offset].
type BatchKernel = Callable[[BatchMemory], None]

_STACKABLE_OPS = ELEMENTWISE | {Op.MAX_POOL, Op.AVERAGE_POOL, Op.REDUCE_SUM}
_NEAREST_MODES = (RoundingMode.DOUBLE, RoundingMode.DOUBLE_UP, RoundingMode.NATURAL, RoundingMode.SYMMETRIC)
_IFM_REGION, _IFM2_REGION, _OFM_REGION = range(8, 11)  # Beyond the regions that a stream can address.
_CHUNK_ELEMENTS = 1 << 15  # For an OFM of this size, a convolution's temporaries stay in the CPU's L2 cache.
_MIN_TABULATED_ELEMENTS = 1 << 14  # Per batch. For a smaller OFM, tabulating two 8-bit operands does not pay off.
_FLOAT_ERROR_MARGIN = 1e-3  # In OFM steps. Exceeds the float error of scaling a value that is not clamped.


def get_batch_view(area: StridedRange, memory: BatchMemory, dtype: np.dtype[Any]) -> Array:
    """Return `area` of every sample, as [sample, *area.counts, element]."""
    data = memory[area.span.region]
    shape = (len(data), *area.counts, area.run_bytes // dtype.itemsize)
    return np.ndarray(shape, dtype, data.base, area.offset, (data.strides[0], *area.strides, dtype.itemsize))


def select_sample(memory: BatchMemory, sample_index: int) -> Memory:
    return {region: data[sample_index] for region, data in memory.items()}


def _load_batch(feature_map: FeatureMap, memory: BatchMemory, samples: slice, dtype: Any) -> Array:
    """Return the stored elements of `samples`, without subtracting the zero point."""
    height, width, depth = feature_map.shape
    values = np.empty((height, width, len(memory[feature_map.region][samples]), depth), dtype)
    for (rows, columns, channels), area in feature_map.tiles:
        stored = get_batch_view(area, memory, feature_map.dtype)[samples].transpose(1, 2, 0, 3, 4)
        values[rows, columns, :, channels].reshape(stored.shape)[...] = stored  # Splitting one axis never copies.
    return values


def _store_batch(feature_map: FeatureMap, memory: BatchMemory, samples: slice, values: Array) -> None:
    for (rows, columns, channels), area in feature_map.tiles:
        stored = get_batch_view(area, memory, feature_map.dtype)[samples].transpose(1, 2, 0, 3, 4)
        stored[...] = values[rows, columns, :, channels].reshape(stored.shape)


def prepare_kernel(kernel: Kernel, executor: Executor[Any], memory: BatchMemory) -> BatchKernel | None:
    """Return a function that executes `kernel` on a batch, or None if it must run once per sample."""
    if kernel.is_reordered or len(kernel.members) > 1 or not kernel.ofm.ranges:
        return None
    if kernel.shape.op in WEIGHTED:
        convolution = _Convolution(kernel, *executor.read_constants(kernel, select_sample(memory, 0)))
        return convolution.run if convolution.is_supported else None
    if kernel.shape.op not in _STACKABLE_OPS or (kernel.ifm2 and kernel.shape.op not in ELEMENTWISE):
        return None
    has_byte_operands = all(operand.dtype.itemsize == 1 and operand.ranges for operand in kernel.inputs)
    element_count = len(memory[kernel.ofm.region]) * math.prod(kernel.ofm.shape)
    is_lookup = kernel.is_pointwise and not kernel.shape.upscale and not kernel.is_padded
    if is_lookup and has_byte_operands and element_count >= _MIN_TABULATED_ELEMENTS:
        return _TabulatedKernel(kernel, executor, memory).run
    return lambda batch: _run_stacked(kernel, executor, batch)


def _execute_on_arrays(
    kernel: Kernel, executor: Executor[Any], memory: BatchMemory, inputs: list[Array | None], ofm_shape: Shape
) -> Array:
    """Execute `kernel` on other operands of rank 3, and return its OFM. A scalar operand is None."""
    regions = dict(select_sample(memory, 0))

    def bind_array(feature_map: FeatureMap, values: Array | None, region: int) -> FeatureMap:
        if values is None:
            return feature_map
        regions[region] = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        shape, itemsize = Shape(*values.shape), values.itemsize
        strides = Shape(shape.w * shape.c * itemsize, shape.c * itemsize, itemsize)
        tiling: dict[str, Any] = {"bases": (0,) * 4, "left_width": shape.w, "top_heights": (shape.h, shape.h)}
        return replace(feature_map, region=region, shape=shape, is_nhcwb16=False, strides=strides, **tiling)

    resized = replace(
        kernel,
        shape=kernel.shape._replace(ofm=kernel.shape.ofm._replace(shape=ofm_shape)),
        ifm=bind_array(kernel.ifm, inputs[0], _IFM_REGION),
        ifm2=kernel.ifm2 and bind_array(kernel.ifm2, inputs[1], _IFM2_REGION),
        ofm=bind_array(kernel.ofm, np.empty(ofm_shape, kernel.ofm.dtype), _OFM_REGION),
    )
    return executor(resized, regions)


def _run_stacked(kernel: Kernel, executor: Executor[Any], memory: BatchMemory) -> None:
    (height, width, depth), sample_count = kernel.ofm.shape, len(memory[kernel.ofm.region])
    # Samples become columns where that keeps a broadcast or reduced channel axis intact, and otherwise channels.
    stacks_columns = kernel.shape.op in ELEMENTWISE or kernel.shape.op == Op.REDUCE_SUM

    def load_stacked(operand: FeatureMap) -> Array | None:
        if not operand.ranges:
            return None
        values = _load_batch(operand, memory, slice(None), operand.dtype)
        if not stacks_columns:
            return values.reshape(*values.shape[:2], -1)
        values = np.broadcast_to(values, (len(values), width, *values.shape[2:]))
        return values.reshape(len(values), width * sample_count, -1)

    shape = Shape(height, width * sample_count, depth) if stacks_columns else Shape(height, width, sample_count * depth)
    values = _execute_on_arrays(kernel, executor, memory, list(map(load_stacked, kernel.inputs)), shape)
    _store_batch(kernel.ofm, memory, slice(None), values.reshape(height, width, sample_count, depth))


class _TabulatedKernel:
    """A pointwise kernel of 8-bit operands, as the simulator's results for all operand values."""

    def __init__(self, kernel: Kernel, executor: Executor[Any], memory: BatchMemory) -> None:
        self._kernel = kernel
        shape = Shape(1, 256 if kernel.ifm2 else 1, 256)
        indices = np.indices(shape, np.uint8)[-len(kernel.inputs) :]
        operands: list[Array | None] = [values.view(x.dtype) for values, x in zip(indices, kernel.inputs, strict=True)]
        self._table = _execute_on_arrays(kernel, executor, memory, operands, shape).ravel()

    def run(self, memory: BatchMemory) -> None:
        first, *others = (_load_batch(x, memory, slice(None), x.dtype).view(np.uint8) for x in self._kernel.inputs)
        indices = first.astype(np.uint16) << 8 | others[0] if others else first
        _store_batch(self._kernel.ofm, memory, slice(None), self._table.take(indices))


class _Convolution:
    """Scales in floating point. Only a result near a rounding boundary is recomputed in integers."""

    def __init__(self, kernel: Kernel, weights: Weights, scales: Scales) -> None:
        self._kernel, self._scales, output = kernel, scales, kernel.output
        limits, ofm_limits = np.iinfo(kernel.ifm.dtype), np.iinfo(kernel.ofm.dtype)
        sum_bound = weights.max_l1_norm * max(limits.max - kernel.ifm.zero_point, kernel.ifm.zero_point - limits.min)
        has_byte_lut = output.function == ActivationFunction.LUT and kernel.ofm.dtype.itemsize == 1
        self.is_supported = bool(
            output.clamp
            and output.rounding in _NEAREST_MODES
            and (output.function == ActivationFunction.NONE or has_byte_lut)
            and output.clamp_dtype == kernel.ofm.dtype
            and not (kernel.ifm2 or output.scale)
            and sum_bound < 1 << (39 if kernel.shape.has_wide_accumulator else 31)
        )
        # Floats are exact while every partial sum fits in the mantissa.
        is_narrow = sum_bound + np.abs(scales.bias).max() < 1 << 24 and kernel.ofm.dtype.itemsize == 1
        self._dtype = dtype = np.float32 if is_narrow else np.float64
        low, high = output.clamp or (0, 0)
        self._limits = (
            max(low, ofm_limits.min) - kernel.ofm.zero_point,
            min(high, ofm_limits.max) - kernel.ofm.zero_point,
        )
        self._taps = weights.values.astype(dtype)
        shifts = scales.shift.astype(np.float64)
        # The first of two roundings moves the boundary of the second.
        boundary_offsets = np.where(shifts > 31, 2 ** (30 - shifts), 0)
        self._channel_parameters = np.array(
            [scales.bias, scales.multiplier * 2**-shifts, 0.5 - _FLOAT_ERROR_MARGIN - boundary_offsets], dtype
        )

    def run(self, memory: BatchMemory) -> None:
        kernel = self._kernel
        step = max(1, _CHUNK_ELEMENTS // math.prod(kernel.ofm.shape))
        lut = kernel.output.lut and kernel.output.lut.get_view(select_sample(memory, 0), kernel.ofm.dtype)
        for start in range(0, len(memory[kernel.ofm.region]), step):
            samples = slice(start, start + step)
            ifm = _load_batch(kernel.ifm, memory, samples, self._dtype)
            ifm -= kernel.ifm.zero_point
            sums = self._accumulate_windows(ifm)
            values = self._requantize_sums(sums.reshape(len(sums), -1)).reshape(sums.shape)
            if lut is not None:
                values = lut.take(values.astype(np.intp) - np.iinfo(kernel.ofm.dtype).min)
            _store_batch(kernel.ofm, memory, samples, values)

    def _accumulate_windows(self, ifm: Array) -> Array:
        height, width, depth = self._kernel.ofm.shape
        sample_count, taps = ifm.shape[2], self._taps
        windows = extract_windows(ifm.reshape(*ifm.shape[:2], -1), self._kernel)
        if self._kernel.shape.op == Op.DEPTHWISE:
            # With a copy of the taps for each column, NumPy's inner loop spans a whole row.
            tiled_taps: Array = np.tile(taps, (1, 1, width, sample_count))
            sums = np.einsum("hwyxc,yxwc->hwc", windows, tiled_taps)
        else:
            patches = windows.reshape(*windows.shape[:4], sample_count, -1).transpose(0, 1, 4, 2, 3, 5)
            sums = patches.reshape(height * width * sample_count, -1) @ taps.reshape(-1, depth)
        return np.ascontiguousarray(sums).reshape(height, width, sample_count, depth)

    def _requantize_sums(self, sums: Array) -> Array:
        """Convert `sums`, whose rows hold whole pixels, to clamped OFM elements."""
        scales, depth = self._scales, len(self._scales.bias)
        bias, factor, max_distance = np.tile(self._channel_parameters, sums.shape[1] // depth)
        sums += bias
        scaled = sums * factor
        scaled.clip(*self._limits, out=scaled)
        rounded = np.rint(scaled)
        scaled -= rounded
        uncertain = np.flatnonzero(np.abs(scaled, out=scaled) > max_distance)
        if len(uncertain):
            channels, values = uncertain % depth, sums.take(uncertain).astype(np.int64)
            exact = rescale(values, scales.multiplier[channels], scales.shift[channels], self._kernel.output.rounding)
            rounded.put(uncertain, exact.clip(*self._limits))
        rounded += self._kernel.ofm.zero_point
        return np.asarray(rounded.astype(self._kernel.ofm.dtype))
