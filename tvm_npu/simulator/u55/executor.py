"""The bit-exact arithmetic of each kernel of Ethos-U55 and U65."""

import numpy as np

from tir_passes.hardware.accelerator import POOLING, WEIGHTED, Op
from tvm_npu.simulator.arithmetic import (
    apply_output_scale,
    check_accumulators,
    check_shifts,
    compute_window_maxima,
    compute_window_sums,
    convolve,
    count_leading_zeros,
    divide_by_window_counts,
    get_sum_bound,
    rescale,
)
from tvm_npu.simulator.commands import RoundingMode
from tvm_npu.simulator.memory import Array, Memory
from tvm_npu.simulator.u55.kernel import ElementwiseOperands, U55Kernel
from tvm_npu.simulator.u55.output_stage import apply_output_stage
from tvm_npu.simulator.u55.weights import ConstantReader
from tvm_npu.simulator.weights import Scales, Weights


class U55Executor(ConstantReader):
    def __call__(self, kernel: U55Kernel, memory: Memory) -> Array:
        if kernel.shape.op in WEIGHTED:
            values = _compute_convolution(kernel, memory, *self.read_constants(kernel, memory))
        elif kernel.shape.op in POOLING:
            values = _compute_pooling(kernel, memory)
        else:
            values = _compute_elementwise(kernel, memory)
        values = apply_output_stage(values, kernel, memory)
        kernel.ofm.store(memory, values)
        return values


def _get_accumulator_bits(kernel: U55Kernel) -> int:
    return 40 if kernel.shape.has_wide_accumulator else 32


def _compute_convolution(kernel: U55Kernel, memory: Memory, weights: Weights, scales: Scales) -> Array:
    sums = convolve(kernel, memory, weights)
    if get_sum_bound(kernel, weights) >= 1 << 31:
        check_accumulators(sums, _get_accumulator_bits(kernel))
    sums += scales.bias
    return rescale(sums, scales.multiplier, scales.shift, kernel.output.rounding)


def _compute_pooling(kernel: U55Kernel, memory: Memory) -> Array:
    op, ifm = kernel.shape.op, kernel.ifm.load(memory, np.int64)
    if op == Op.MAX_POOL:
        return compute_window_maxima(ifm, kernel)
    sums = compute_window_sums(ifm, kernel)
    check_accumulators(sums, _get_accumulator_bits(kernel))
    if op == Op.REDUCE_SUM or not kernel.is_padded:
        return apply_output_scale(sums, kernel)
    return divide_by_window_counts(sums, kernel)


def _compute_elementwise(kernel: U55Kernel, memory: Memory) -> Array:
    op, operands, output = kernel.shape.op, kernel.operands, kernel.output
    assert operands
    a = kernel.ifm.load(memory, np.int64)
    if op == Op.ABS:
        return apply_output_scale(np.abs(a), kernel)
    if op == Op.LRELU:
        return np.where(a < 0, apply_output_scale(a, kernel), a)
    if op == Op.CLZ:
        return count_leading_zeros(a)
    b = kernel.ifm2.load(memory, np.int64) if kernel.ifm2 else np.full((1, 1, 1), operands.scalar, np.int64)
    if operands.is_reversed:
        a, b = b, a
    if op in (Op.ADD, Op.SUB):
        a, b = _rescale_operands(a, b, operands, kernel.ifm.dtype.itemsize)
        return apply_output_scale(a + b if op == Op.ADD else a - b, kernel)
    if op == Op.MUL and output.scale and kernel.ifm.dtype.itemsize == 4:
        return rescale(a * b, 1, output.scale.shift, output.rounding)  # the multiplier is ignored
    if op == Op.MUL:
        return apply_output_scale(a * b, kernel)
    if op in (Op.MIN, Op.MAX):
        extrema: Array = np.minimum(a, b) if op == Op.MIN else np.maximum(a, b)
        return extrema
    check_shifts(b, 31 if op == Op.SHL else 63)
    a, b = np.broadcast_arrays(a, b)
    return a << b if op == Op.SHL else rescale(a, 1, b, output.rounding)


def _rescale_operands(a: Array, b: Array, operands: ElementwiseOperands, element_bytes: int) -> tuple[Array, Array]:
    """Rescale the operands of an addition to a common scale."""
    if not operands.rescaled:
        return a * (operands.scale_a.multiplier & 0xFFFF), b * (operands.scale_b.multiplier & 0xFFFF)
    headroom_bits = 20 if element_bytes == 1 else 15
    multiplier, shift = operands.scale_a

    def rescale_operand(values: Array) -> Array:
        return rescale(values << headroom_bits, multiplier, min(shift + headroom_bits, 63), RoundingMode.DOUBLE)

    return (
        (rescale_operand(a), b << headroom_bits - 1)
        if operands.rescaled == 1
        else (a << headroom_bits - 1, rescale_operand(b))
    )
