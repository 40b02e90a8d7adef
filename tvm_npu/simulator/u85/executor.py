"""The bit-exact arithmetic of each kernel of Ethos-U85."""

import operator
from collections.abc import Callable

import numpy as np

from tir_passes.hardware.accelerator import WEIGHTED, Op
from tvm_npu.simulator.arithmetic import (
    apply_output_scale,
    check_accumulators,
    check_shifts,
    clamp_in_place,
    compute_window_maxima,
    compute_window_sums,
    convolve,
    count_leading_zeros,
    divide_by_window_counts,
    get_sum_bound,
    interpolate_lut,
    rescale,
)
from tvm_npu.simulator.commands import ActivationFunction, StreamError
from tvm_npu.simulator.memory import Array, FeatureMap, Memory
from tvm_npu.simulator.u85.kernel import AccumulatorSource, Operand, OperandScale, Resize, U85Kernel
from tvm_npu.simulator.u85.weights import ConstantReader
from tvm_npu.simulator.weights import Weights

RESULT_SHIFT = 16  # Resize and argmax leave their result this many bits up, for OFM_SCALE to shift down.


def _divide(a: Array, b: Array) -> Array:
    if not b.all():
        raise StreamError("divides by zero")
    return np.asarray(np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b)))


def _make_comparison(compare: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: -compare(a, b).astype(np.int64)


_FUNCTIONS: dict[Op, Callable[..., Array]] = {
    Op.ABS: np.abs,
    Op.CLZ: count_leading_zeros,
    Op.NOT: operator.invert,
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: _divide,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.EQ: _make_comparison(operator.eq),
    Op.NE: _make_comparison(operator.ne),
    Op.GE: _make_comparison(operator.ge),
    Op.GT: _make_comparison(operator.gt),
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.AND_NOT: lambda a, b: a & ~b,
}


class U85Executor(ConstantReader):
    def __init__(self) -> None:
        super().__init__()
        self._chain_buffers: dict[int, Array] = {}
        self._retained_accumulators: Array = np.empty(0, np.int64)

    def __call__(self, kernel: U85Kernel, memory: Memory) -> Array:
        for member in kernel.members:
            values = self._execute_member(member, memory)
        return values

    def _execute_member(self, kernel: U85Kernel, memory: Memory) -> Array:
        if kernel.operands:
            values = self._compute_elementwise(kernel, memory)
        elif kernel.resize:
            values = apply_output_scale(_resize(kernel.ifm.load(memory, np.int64), kernel, kernel.resize), kernel)
        else:
            values = self._compute_accumulators(kernel, memory)
            if not kernel.has_output:
                self._retained_accumulators = values
                return values
            values = self._scale_accumulators(values, kernel, memory)
        values = _apply_output_stage(values, kernel, memory)
        if kernel.chain_buffer is not None:
            self._chain_buffers[kernel.chain_buffer] = values
            return values
        if kernel.shape.reversed_axis is not None:
            values = np.flip(values, kernel.shape.reversed_axis)
        values = values.transpose(kernel.shape.ofm_order)
        kernel.ofm.store(memory, values)
        return values

    def _compute_accumulators(self, kernel: U85Kernel, memory: Memory) -> Array:
        op, bits = kernel.shape.op, 48 if kernel.shape.has_wide_accumulator else 32
        initial = self._retained_accumulators if kernel.accumulator_source == AccumulatorSource.RETAINED else None
        if kernel.accumulator_source == AccumulatorSource.IFM2:
            initial = (kernel.ifm2 or kernel.ifm).load(memory, np.int64)
        if op in (Op.MAX_POOL, Op.MIN_POOL):
            sign = 1 if op == Op.MAX_POOL else -1
            maxima = compute_window_maxima(sign * kernel.ifm.load(memory, np.int64), kernel)
            return sign * (maxima if initial is None else np.maximum(maxima, sign * initial))
        if op in (Op.ARGMAX_X, Op.ARGMAX_Y):
            indices = kernel.ifm.load(memory, np.int64).argmax(axis=int(op == Op.ARGMAX_X), keepdims=True)
            return np.asarray(indices << RESULT_SHIFT)
        if op in WEIGHTED or op == Op.MATMUL:
            weights = self._load_weights(kernel, memory)
            sums = convolve(kernel, memory, weights)
            if initial is None and get_sum_bound(kernel, weights) < 1 << 31:
                return sums
        elif op == Op.COPY_ACCUMULATORS:
            sums = np.zeros(kernel.shape.ofm.shape, np.int64)
        else:
            sums = compute_window_sums(kernel.ifm.load(memory, np.int64), kernel)
        if initial is not None:
            sums += initial
        check_accumulators(sums, bits)
        return sums

    def _load_weights(self, kernel: U85Kernel, memory: Memory) -> Weights:
        if kernel.shape.op == Op.MATMUL and kernel.ifm2:
            return Weights.from_values(kernel.ifm2.load(memory, np.int64).transpose(0, 2, 1)[None])
        return self.read_weights(kernel, memory)

    def _scale_accumulators(self, values: Array, kernel: U85Kernel, memory: Memory) -> Array:
        if kernel.is_average:
            return divide_by_window_counts(values, kernel)
        if kernel.output.scale:
            return apply_output_scale(values, kernel)
        scales = self.read_scales(kernel, memory)
        values += scales.bias
        return rescale(values, scales.multiplier, scales.shift, kernel.output.rounding)

    def _compute_elementwise(self, kernel: U85Kernel, memory: Memory) -> Array:
        op, output, scales = kernel.shape.op, kernel.output, kernel.operand_scales
        inputs = [self._load_operand(*source, memory) for source in zip(kernel.inputs, kernel.operands, strict=True)]
        if op == Op.LRELU:
            [a] = inputs
            values = np.where(a < 0, _scale_operand(a, scales[1]), _scale_operand(a, scales[0]))
        elif op in (Op.SHL, Op.SHR, Op.LSR):
            a, b = np.broadcast_arrays(*inputs)
            check_shifts(b, 63 if op == Op.SHR else 31)
            if op == Op.LSR:
                a = a & (1 << 8 * kernel.ifm.dtype.itemsize) - 1
            values = a << b if op == Op.SHL else a >> b if op == Op.LSR else rescale(a, 1, b, output.rounding)
        else:
            values = _FUNCTIONS[op](*map(_scale_operand, inputs, scales, strict=True))
        if values.shape != kernel.shape.ofm.shape:
            values = np.broadcast_to(values, kernel.shape.ofm.shape).copy()
        if op == Op.MUL and output.scale and kernel.ifm.dtype.itemsize == 4:
            return rescale(values, 1, output.scale.shift, output.rounding)  # The multiplier is ignored.
        return apply_output_scale(values, kernel)

    def _load_operand(self, feature_map: FeatureMap, operand: Operand, memory: Memory) -> Array:
        if operand.chain_buffer is not None:
            stored = self._chain_buffers.pop(operand.chain_buffer).view(feature_map.dtype)
            return stored.astype(np.int64) - feature_map.zero_point
        if operand.scalar is not None:
            return np.full((1, 1, 1), operand.scalar - feature_map.zero_point, np.int64)
        return feature_map.load(memory, np.int64)


def _scale_operand(values: Array, scale: OperandScale) -> Array:
    return values if scale.is_identity else rescale(values, *scale.scale, scale.rounding, scale.left_shift)


def _resize(values: Array, kernel: U85Kernel, resize: Resize) -> Array:
    """Return the resized values. Bilinear ones are multiplied by the units of both axes."""
    for axis, (unit, step, offset, _) in enumerate(resize.axes):
        index, fraction = np.divmod(np.arange(kernel.shape.ofm.shape[axis]) * step + offset, unit)
        if resize.is_bilinear:
            weight = fraction.reshape(-1, *[1] * (2 - axis))
            before, after = (values.take(index + distance, axis, mode="clip") for distance in (0, 1))
            values = before * (unit - weight) + after * weight
        else:
            values = values.take(index + (2 * fraction >= unit), axis, mode="clip")
    return values << RESULT_SHIFT


def _apply_output_stage(values: Array, kernel: U85Kernel, memory: Memory) -> Array:
    """Convert the scaled int64 `values`, which are overwritten, to OFM elements. Only the clamp saturates."""
    output, ofm = kernel.output, kernel.ofm
    if output.lut and output.function != ActivationFunction.LUT:
        # The LUT holds 65536 * sigmoid - 32768 at steps of 1/24, and the inputs are in units of 1/12288.
        is_tanh = output.function == ActivationFunction.TANH
        fraction_bits, result_shift, offset = (8, 8, 0) if is_tanh else (9, 10, 1 << 24)
        # As in TFLite, a magnitude in the last segment or beyond it saturates.
        values = np.where(np.abs(values) >> fraction_bits < 255, values, np.sign(values) * ((256 << fraction_bits) - 1))
        interpolated = interpolate_lut(values, output.lut, memory, fraction_bits)
        values = interpolated + offset + (1 << result_shift - 1) - (values < 0) >> result_shift
    if ofm.zero_point:
        values += ofm.zero_point
    if output.clamp:
        clamp_in_place(values, *output.clamp)
    if output.lut and output.function == ActivationFunction.LUT:
        indices = values.astype(output.clamp_dtype).astype(np.int64)
        if output.clamp_dtype.itemsize == 1:
            return np.asarray(output.lut.get_view(memory, ofm.dtype)[indices - np.iinfo(output.clamp_dtype).min])
        values = interpolate_lut(indices, output.lut, memory, 7)
        if ofm.dtype.itemsize == 2:
            values = (values + 64 >> 7).clip(-32768, 32767)
    return values.astype(ofm.dtype)
