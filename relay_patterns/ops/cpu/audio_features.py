"""The CPU-only steps from a spectrum to audio features, in the unsigned arithmetic of TFLite-Micro's Signal library.

Operands are vectors. Arithmetic wraps, and a 32-bit shift uses the low five bits of its amount.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from tvm import te, tirx

from relay_patterns.ir.loops import StatementBuilder, compute_with_loops
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.shapes import get_static_shape
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal

_SNR_BITS, _PCAN_RESULT_BITS = 12, 6  # The fraction bits of PCAN's signal-to-noise ratio and of its result.
_GAIN_FRACTION_BITS = 10  # Of a position within one octave of PCAN's gain table.
_LOG_FRACTION_BITS, _LOG_SEGMENT_BITS = 16, 7


def _to_uint32(value: Any) -> Any:
    return tirx.const(value % (1 << 32), "uint32") if isinstance(value, int) else value.astype("uint32")


def _multiply_wide(a: Any, b: Any) -> Any:
    """Return the uint64 product of two values that are first converted to uint32."""
    return _to_uint32(a).astype("uint64") * _to_uint32(b).astype("uint64")


def _emit_floor_log2(code: StatementBuilder, value: Any) -> Any:
    """Return the position of the highest set bit of the uint32 `value`, or 0 if it is 0."""
    position = _to_uint32(0)
    for step in (16, 8, 4, 2, 1):
        trial = position + _to_uint32(step)
        position = code.bind_value(tirx.Select(value >> trial > _to_uint32(0), trial, position))
    return position


def _extract_fraction(value: Any, floor_log2: Any, bit_count: int) -> Any:
    """Return the `bit_count` bits of the uint32 `value` that follow its highest set bit."""
    return (value << (_to_uint32(31) - floor_log2) >> 31 - bit_count) & _to_uint32((1 << bit_count) - 1)


@dataclass(frozen=True)
class _VectorOperator(Operator):
    operand_dtypes: ClassVar[tuple[str, ...]]
    result_dtype: ClassVar[str] = "uint32"

    def infer(self, *args: Tensor) -> list[TensorType]:
        if [(x.dtype, len(x.shape)) for x in args] != [(dtype, 1) for dtype in self.operand_dtypes]:
            actual = ", ".join(f"{x.dtype}{list(x.shape)}" for x in args)
            raise Refusal(f"{self.name} takes vectors of {', '.join(self.operand_dtypes)}, not {actual}. Export again.")
        if not self._accepts_lengths(*(x.size for x in args)) or not args[0].size:
            raise Refusal(f"{self} cannot take vectors of {[x.size for x in args]} elements. Export the model again.")
        return self._get_result_types(args[0].size)

    def compute(self, *args: te.Tensor) -> list[te.Tensor]:
        return compute_with_loops(self._emit_body, args, self._get_result_types(*get_static_shape(args[0])))

    def _accepts_lengths(self, *lengths: int) -> bool:
        return True

    def _get_result_types(self, length: int) -> list[TensorType]:
        return [TensorType((length,), self.result_dtype)]

    @abstractmethod
    def _emit_body(self, code: StatementBuilder, *buffers: Any, **unused: Any) -> None: ...


@dataclass(frozen=True)
class AutoScale(_VectorOperator, name="auto_scale"):
    """The samples shifted left until the largest magnitude has 15 bits, and the shift."""

    operand_dtypes = ("int16",)

    def _get_result_types(self, length: int) -> list[TensorType]:
        return [TensorType((length,), "int16"), TensorType((1,), "int32")]

    def _emit_body(self, code: StatementBuilder, x: Any, scaled: Any, shift: Any) -> None:
        code.store_element(shift, [0], tirx.const(0, "int32"))  # It holds the running maximum first.
        with code.open_loop(x.shape[0]) as i:
            # TFLite-Micro's maximum is an int16, so the magnitude of -32768 wraps, and later samples replace it.
            sample, peak = code.bind_value(x[i].astype("int32")), code.bind_value(shift[0])
            magnitude = tirx.Select(sample > -32768, -sample, sample)
            code.store_element(
                shift, [0], tirx.Select(sample > peak, sample, tirx.Select(-sample > peak, magnitude, peak))
            )
        headroom = 14 - _emit_floor_log2(code, code.bind_value(_to_uint32(shift[0]))).astype("int32")
        bits = code.bind_value(tirx.Select(shift[0] > 0, headroom, 0))
        code.store_element(shift, [0], bits)
        with code.open_loop(x.shape[0]) as i:
            code.store_element(scaled, [i], _to_uint32(x[i]) << _to_uint32(bits))


@dataclass(frozen=True)
class SpectrumEnergy(_VectorOperator, name="spectrum_energy"):
    """The squared magnitude of the complex values from `start` to before `end`, and 0 for the rest of `length`."""

    start: int
    end: int
    length: int

    operand_dtypes = ("int16",)

    def _accepts_lengths(self, *lengths: int) -> bool:
        return self.start >= 0 and self.end <= min(self.length, lengths[0] // 2)

    def _get_result_types(self, length: int) -> list[TensorType]:
        return [TensorType((self.length,), "uint32")]

    def _emit_body(self, code: StatementBuilder, x: Any, energy: Any) -> None:
        with code.open_loop(self.length) as i:
            real, imaginary = _to_uint32(x[2 * i]), _to_uint32(x[2 * i + 1])
            is_selected = tirx.all(i >= self.start, i < self.end)
            value = tirx.if_then_else(is_selected, real * real + imaginary * imaginary, _to_uint32(0))
            code.store_element(energy, [i], value)


@dataclass(frozen=True)
class FilterBank(_VectorOperator, name="filter_bank"):
    """A sparse matrix times `x`. The second argument has the output index, input index and weight of each tap."""

    channel_count: int

    operand_dtypes = ("uint32", "int16")

    def _accepts_lengths(self, *lengths: int) -> bool:
        return lengths[1] % 3 == 0

    def _get_result_types(self, length: int) -> list[TensorType]:
        return [TensorType((self.channel_count,), "uint64")]

    def _emit_body(self, code: StatementBuilder, x: Any, taps: Any, sums: Any) -> None:
        with code.open_loop(self.channel_count) as channel:
            code.store_element(sums, [channel], tirx.const(0, "uint64"))
        with code.open_loop(taps.shape[0] // 3) as tap:
            channel, position, weight = (code.bind_value(taps[3 * tap + field].astype("int32")) for field in range(3))
            code.store_element(sums, [channel], sums[channel] + (x[position].astype("int64") * weight).astype("uint64"))


@dataclass(frozen=True)
class RoundedSquareRoot(_VectorOperator, name="rounded_square_root"):
    """The nearest integer to each root, shifted right by the second argument. A root of 32 bits has at most 16."""

    operand_dtypes = ("uint64", "int32")

    def _accepts_lengths(self, *lengths: int) -> bool:
        return lengths[1] == 1

    def _emit_body(self, code: StatementBuilder, x: Any, shift: Any, roots: Any) -> None:
        with code.open_loop(x.shape[0]) as i:
            value = code.bind_value(x[i])
            code.store_element(roots, [i], _to_uint32(0))
            with code.open_loop(32) as step:
                trial = code.bind_value(roots[i] | _to_uint32(1 << 31) >> _to_uint32(step))
                code.store_element(roots, [i], tirx.Select(_multiply_wide(trial, trial) <= value, trial, roots[i]))
            root = code.bind_value(roots[i])
            limit = tirx.Select(_to_uint32(value >> 32) > _to_uint32(0), _to_uint32(-1), _to_uint32(0xFFFF))
            rounds_up = tirx.all(value - _multiply_wide(root, root) > root.astype("uint64"), root < limit)
            code.store_element(roots, [i], root + _to_uint32(rounds_up) >> _to_uint32(shift[0] & 31))


@dataclass(frozen=True)
class SpectralSubtraction(_VectorOperator, name="spectral_subtraction"):
    """`x` minus a moving average of its noise, and the updated average, which is also the second argument."""

    signal_weights: tuple[int, int]  # For even and for odd channels, with `weight_bits` fraction bits.
    noise_weights: tuple[int, int]
    min_remaining: int  # The result is at least this fraction of `x`.
    weight_bits: int
    noise_bits: int  # The fraction bits of the average.
    clamps_noise: bool  # Whether the stored average is limited to the signal.

    operand_dtypes = ("uint32", "uint32")

    def _accepts_lengths(self, *lengths: int) -> bool:
        return lengths[0] == lengths[1]

    def _get_result_types(self, length: int) -> list[TensorType]:
        return [TensorType((length,), "uint32")] * 2

    def _emit_body(self, code: StatementBuilder, x: Any, noise: Any, result: Any, next_noise: Any) -> None:
        with code.open_loop(x.shape[0]) as i:
            signal_weight, noise_weight = (
                tirx.Select(i % 2 < 1, *map(_to_uint32, pair)) for pair in (self.signal_weights, self.noise_weights)
            )
            signal = code.bind_value(x[i] << self.noise_bits)
            total = _multiply_wide(signal, signal_weight) + _multiply_wide(noise[i], noise_weight)
            average = code.bind_value(_to_uint32(total >> self.weight_bits))
            subtracted = tirx.min(average, signal)
            floor = code.bind_value(_to_uint32(_multiply_wide(x[i], self.min_remaining) >> self.weight_bits))
            code.store_element(next_noise, [i], subtracted if self.clamps_noise else average)
            code.store_element(result, [i], tirx.max(signal - subtracted >> self.noise_bits, floor))


@dataclass(frozen=True)
class Pcan(_VectorOperator, name="pcan"):
    """Per-channel automatic gain control: `x` times a function of its noise, then compressed.

    The third argument defines that function: its values at 0, 1 and 2, and a quadratic for each further octave.
    """

    snr_shift: int

    operand_dtypes = ("uint32", "uint32", "int16")

    def _accepts_lengths(self, *lengths: int) -> bool:
        return lengths[0] <= lengths[1] and lengths[2] > 0

    def _emit_body(self, code: StatementBuilder, x: Any, noise: Any, table: Any, result: Any) -> None:
        def load_entry(index: Any) -> Any:  # A table may omit the octaves that the model's noise never reaches.
            return table[tirx.min(index.astype("int32"), table.shape[0] - 1)].astype("int32")

        with code.open_loop(x.shape[0]) as i:
            level = code.bind_value(noise[i])
            octave, is_tabulated = _emit_floor_log2(code, level), level <= _to_uint32(2)
            start = code.bind_value(tirx.Select(is_tabulated, level, octave * _to_uint32(4) - _to_uint32(2)))
            fraction = _extract_fraction(level, octave, _GAIN_FRACTION_BITS)
            position = code.bind_value(tirx.Select(is_tabulated, _to_uint32(0), fraction))
            constant, linear, quadratic = (load_entry(start + _to_uint32(power)) for power in range(3))
            slope = _to_uint32((quadratic * position.astype("int32") >> 5) + linear * 32)
            gain = code.bind_value(
                ((slope * position + _to_uint32(1 << 14) >> 15) + _to_uint32(constant)).astype("int16")
            )
            snr = code.bind_value(_to_uint32(_multiply_wide(x[i], gain) >> self.snr_shift))
            # The parabola snr^2 / 4 meets the line snr - 1 at snr = 2.
            parabola = snr * snr >> 2 + 2 * _SNR_BITS - _PCAN_RESULT_BITS
            line = (snr >> _SNR_BITS - _PCAN_RESULT_BITS) - _to_uint32(1 << _PCAN_RESULT_BITS)
            code.store_element(result, [i], tirx.Select(snr < _to_uint32(2 << _SNR_BITS), parabola, line))


@dataclass(frozen=True)
class ScaledLog(_VectorOperator, name="scaled_log"):
    """`output_scale * log(x << input_shift)`, or 0 below 2. The second argument is the result of `make_table`."""

    input_shift: int
    output_scale: int

    operand_dtypes = ("uint32", "int16")
    result_dtype = "int16"

    @staticmethod
    def make_table() -> Array:
        """Return `log2(1 + f) - f` at the ends of the segments of the fraction `f`."""
        fractions = np.linspace(0, 1, (1 << _LOG_SEGMENT_BITS) + 1)
        table: Array = np.rint((np.log2(1 + fractions) - fractions) * (1 << _LOG_FRACTION_BITS)).astype(np.int16)
        return table

    def _accepts_lengths(self, *lengths: int) -> bool:
        return lengths[1] > 1 << _LOG_SEGMENT_BITS

    def _emit_body(self, code: StatementBuilder, x: Any, table: Any, result: Any) -> None:
        bits, offset_bits = _LOG_FRACTION_BITS, _LOG_FRACTION_BITS - _LOG_SEGMENT_BITS
        half = _to_uint32(1 << bits - 1)
        with code.open_loop(x.shape[0]) as i:
            value = code.bind_value(x[i] << self.input_shift)
            exponent = _emit_floor_log2(code, value)
            fraction = code.bind_value(_extract_fraction(value, exponent, bits)).astype("int32")
            low, high = (table[(fraction >> offset_bits) + side].astype("int32") for side in (0, 1))
            # TFLite-Micro divides the offset by the length of the whole table, not by that of one segment.
            correction = low + ((high - low) * (fraction & (1 << offset_bits) - 1) >> bits)
            log2 = (exponent << bits) + _to_uint32(fraction + correction)
            log = _to_uint32(_multiply_wide(log2, round(math.log(2) * (1 << bits))) + half.astype("uint64") >> bits)
            scaled = tirx.min(log * _to_uint32(self.output_scale) + half >> bits, _to_uint32(32767))
            code.store_element(result, [i], scaled)
