"""The real FFT and its inverse, as a Stockham transform with the rounding of TFLite-Micro's Signal library.

`length` real samples are transformed as `length / 2` complex ones. A complex number is two adjacent elements. Integer
transforms divide by the radix in each pass, so both directions scale by `1 / length`, and overflow wraps.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import numpy as np
from tvm import te, tirx

from relay_patterns.ir.fixed_point import get_dtype_range, to_int_expr
from relay_patterns.ir.loops import StatementBuilder, compute_with_loops
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.shapes import get_static_shape
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal

_PRODUCT_DTYPES = {"int16": "int32", "int32": "int64", "float32": "float32"}
_MAX_LENGTH = 1 << 16


class _Complex(NamedTuple):
    real: Any
    imaginary: Any

    def add_complex(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imaginary + other.imaginary)

    def subtract_complex(self, other: _Complex) -> _Complex:
        return _Complex(self.real - other.real, self.imaginary - other.imaginary)

    def map_parts(self, function: Callable[[Any], Any]) -> _Complex:
        return _Complex(function(self.real), function(self.imaginary))

    def to_conjugate(self) -> _Complex:
        return _Complex(self.real, -self.imaginary)

    def rotate_quarter(self) -> _Complex:
        """Multiply by the imaginary unit."""
        return _Complex(-self.imaginary, self.real)


type _Load = Callable[[Any], _Complex]
type _Store = Callable[[Any, _Complex], None]


def _list_radices(length: int) -> list[int]:
    """Return the radix of each pass over `length / 2` complex values, in order. The order affects the rounding."""
    radices, remainder = [], length // 2
    for radix in (4, 2, 3, 5):
        while remainder > 1 and remainder % radix == 0:
            radices.append(radix)
            remainder //= radix
    if length % 2 or remainder != 1 or not 4 <= length <= _MAX_LENGTH:
        raise Refusal(
            f"The FFT length {length} is not an even number from 4 to {_MAX_LENGTH:,} whose prime factors are 2, 3 "
            "and 5. Use such a length, for example a power of two."
        )
    return radices[::-1]


class _FftEmitter:
    """Emits arithmetic on samples of `dtype`. Integer expressions have twice its width, and wrap when narrowed."""

    def __init__(self, code: StatementBuilder, twiddles: Any, point_count: int, is_inverse: bool) -> None:
        self.code, self.twiddles, self.point_count, self.is_inverse = code, twiddles, point_count, is_inverse
        self.dtype = str(twiddles.dtype)
        self.is_float, self.product_dtype = self.dtype == "float32", _PRODUCT_DTYPES[self.dtype]

    def make_row_accessors(self, buffer: Any, *row: Any) -> tuple[_Load, _Store]:
        def load_point(index: Any) -> _Complex:
            return self.bind_complex(_Complex(buffer[(*row, 2 * index)], buffer[(*row, 2 * index + 1)]))

        def store_point(index: Any, value: _Complex) -> None:
            for offset, part in enumerate(value):
                self.code.store_element(buffer, (*row, 2 * index + offset), part)

        return load_point, store_point

    def bind_complex(self, value: _Complex) -> _Complex:
        """Narrow `value` to the sample type, and return it widened again."""
        return value.map_parts(lambda part: self.code.bind_value(part.astype(self.dtype)).astype(self.product_dtype))

    def load_twiddle(self, index: Any) -> _Complex:
        return self.make_row_accessors(self.twiddles)[0](index)

    def round_products(self, value: _Complex) -> _Complex:
        if self.is_float:
            return self.bind_complex(value)
        bits = np.iinfo(self.dtype).bits - 1
        return self.bind_complex(value.map_parts(lambda part: (part + (1 << bits - 1)) >> bits))

    def multiply_by_real(self, value: _Complex, factor: Any) -> _Complex:
        return self.round_products(value.map_parts(lambda part: part * factor))

    def multiply_complex(self, a: _Complex, b: _Complex) -> _Complex:
        real, imaginary = a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real
        return self.round_products(_Complex(real, imaginary))

    def divide_integers(self, value: _Complex, divisor: int) -> _Complex:
        """Divide an integer `value`, so that a sum of `divisor` of them fits. A float is unchanged."""
        if self.is_float:
            return value
        return self.multiply_by_real(value, to_int_expr(get_dtype_range(self.dtype)[1] // divisor, self.product_dtype))

    def divide_by_two(self, value: _Complex) -> _Complex:
        if self.is_float:
            return value.map_parts(lambda part: part * tirx.const(0.5, "float32"))
        return value.map_parts(lambda part: part.astype("int32").astype(self.product_dtype) >> 1)

    def emit_passes(self, load: _Load, buffers: Sequence[tuple[_Load, _Store]]) -> None:
        """Transform the values of `load`. The passes alternate between both `buffers`, and end in the first."""
        radices, span = _list_radices(2 * self.point_count), 1
        for position, radix in enumerate(radices):
            next_load, store = buffers[(len(radices) - 1 - position) % 2]
            self._emit_pass(load, store, radix, span)
            load, span = next_load, span * radix

    def _emit_pass(self, load: _Load, store: _Store, radix: int, span: int) -> None:
        """Combine each `radix` transforms of `span` points into one of `radix * span` points."""
        stride = self.point_count // radix
        roots = [self.load_twiddle(power * stride) for power in range(1, radix // 2 + 1)] if radix % 2 else []
        with self.code.open_loop(span) as frequency:
            twiddles = [self.load_twiddle(term * (stride // span) * frequency) for term in range(1, radix)]
            with self.code.open_loop(stride // span) as group:
                first, *others = (
                    self.divide_integers(load(term * stride + group * span + frequency), radix) for term in range(radix)
                )
                terms = [first, *map(self.multiply_complex, others, twiddles, strict=True)]
                results = self._compute_odd_dft(terms, roots) if radix % 2 else self._compute_even_dft(terms)
                for position, result in enumerate(results):
                    store((group * radix + position) * span + frequency, result)

    def _compute_even_dft(self, terms: Sequence[_Complex]) -> list[_Complex]:
        """Return the transform of 2 or 4 `terms`, which needs no multiplication."""
        if len(terms) == 2:
            return [terms[0].add_complex(terms[1]), terms[0].subtract_complex(terms[1])]
        even, odd = self._compute_even_dft(terms[::2]), self._compute_even_dft(terms[1::2])
        sums, differences = self._compute_even_dft([even[0], odd[0]])
        forward, backward = self._compute_even_dft([even[1], odd[1].rotate_quarter()])
        return [sums, forward, differences, backward] if self.is_inverse else [sums, backward, differences, forward]

    def _compute_odd_dft(self, terms: Sequence[_Complex], roots: Sequence[_Complex]) -> list[_Complex]:
        """Pair each term with its mirror image, since their roots of unity are conjugate. `roots` start at power 1."""
        radix, pairs = len(terms), [(terms[k], terms[-k]) for k in range(1, len(roots) + 1)]
        sums = [self.bind_complex(a.add_complex(b)) for a, b in pairs]
        differences = [self.bind_complex(a.subtract_complex(b)) for a, b in pairs]
        results = {0: terms[0].add_complex(reduce(_Complex.add_complex, sums))}
        for output in range(1, len(roots) + 1):
            cosine_sum, sine_terms = terms[0], []
            for term, (total, difference) in enumerate(zip(sums, differences, strict=True), 1):
                power = term * output % radix
                root = roots[min(power, radix - power) - 1]
                if radix == 3:  # The cosine is -1/2.
                    cosine_sum = cosine_sum.subtract_complex(self.divide_by_two(total))
                else:
                    cosine_sum = cosine_sum.add_complex(self.multiply_by_real(total, root.real))
                product = self.multiply_by_real(difference, root.imaginary)
                sine_terms.append(product if power <= len(roots) else product.map_parts(lambda part: -part))
            sine_sum = reduce(_Complex.add_complex, sine_terms).rotate_quarter()
            results[output], results[radix - output] = self._compute_even_dft([cosine_sum, sine_sum])
        return [results[position] for position in range(radix)]

    def emit_mirrored_butterflies(self, load: _Load, store: _Store) -> None:
        """Convert between the real spectrum and the complex transform, at every point except 0 and `point_count`."""
        with self.code.open_loop(self.point_count // 2) as position:
            index, mirror = position + 1, self.point_count - 1 - position
            operands = load(index), self.bind_complex(load(mirror).to_conjugate())
            halves = [self.divide_integers(operand, 2) for operand in operands]
            even, difference = map(self.bind_complex, self._compute_even_dft(halves))
            odd = self.multiply_complex(difference, self.load_twiddle(self.point_count + position))
            mirrored = _Complex(even.real - odd.real, odd.imaginary - even.imaginary)
            for point, result in ((index, even.add_complex(odd)), (mirror, mirrored)):
                store(point, result if self.is_inverse else self.divide_by_two(result))


@dataclass(frozen=True)
class _Fft(Operator):
    """The arguments are a matrix, whose rows are transformed, and the result of `make_twiddles`."""

    length: int

    is_inverse: ClassVar[bool]

    def make_twiddles(self, dtype: str) -> Array:
        """Return the roots of unity of the complex transform, then the factors of the mirrored butterflies."""
        _list_radices(self.length)
        count, sign = self.length // 2, 1 if self.is_inverse else -1
        phases = [sign * 2 * math.pi * k / count for k in range(count)]
        phases += [sign * math.pi * (k / count + 0.5) for k in range(1, count // 2 + 1)]
        values = np.array([function(phase) for phase in phases for function in (math.cos, math.sin)])
        return (values if dtype == "float32" else np.floor(0.5 + get_dtype_range(dtype)[1] * values)).astype(dtype)

    def infer(self, x: Tensor, twiddles: Tensor) -> TensorType:
        widths = [self.length + 2] if self.is_inverse else range(1, self.length + 1)
        if x.dtype not in _PRODUCT_DTYPES or len(x.shape) != 2 or x.shape[1] not in widths:
            raise Refusal(
                f"An FFT of length {self.length} cannot take {x.dtype}{list(x.shape)}. Give it int16, int32 or float32 "
                f"rows of {'exactly' if self.is_inverse else 'at most'} {widths[-1]} elements."
            )
        return self._get_result_type(x.shape[0], x.dtype)

    def compute(self, x: te.Tensor, twiddles: te.Tensor) -> te.Tensor:
        row_count, dtype = get_static_shape(x)[0], str(x.dtype)

        def emit_rows(code: StatementBuilder, source: Any, table: Any, result: Any, scratch: Any) -> None:
            with code.open_loop(row_count) as row:
                self._emit_row(
                    _FftEmitter(code, table, self.length // 2, self.is_inverse), source, result, scratch, row
                )

        result_type = self._get_result_type(row_count, dtype)
        return compute_with_loops(emit_rows, [x, twiddles], [result_type, TensorType((self.length + 2,), dtype)])[0]

    def _get_result_type(self, row_count: int, dtype: str) -> TensorType:
        return TensorType((row_count, self.length if self.is_inverse else self.length + 2), dtype)

    def _emit_row(self, fft: _FftEmitter, x: Any, result: Any, scratch: Any, row: Any) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class RealFft(_Fft, name="real_fft"):
    """The `length / 2 + 1` complex frequencies of each row, which is padded with zeros to `length` samples."""

    is_inverse = False

    def _emit_row(self, fft: _FftEmitter, x: Any, result: Any, scratch: Any, row: Any) -> None:
        zero = tirx.const(0, fft.dtype)

        def load_padded(index: Any) -> _Complex:
            samples = (tirx.if_then_else(i < x.shape[1], x[row, i], zero) for i in (2 * index, 2 * index + 1))
            return fft.bind_complex(_Complex(*samples))

        (load, _), (_, store) = buffers = fft.make_row_accessors(scratch), fft.make_row_accessors(result, row)
        fft.emit_passes(load_padded, buffers)
        even_sum, odd_sum = fft.divide_integers(load(0), 2)
        store(0, _Complex(even_sum + odd_sum, zero))
        store(fft.point_count, _Complex(even_sum - odd_sum, zero))
        fft.emit_mirrored_butterflies(load, store)


@dataclass(frozen=True)
class InverseRealFft(_Fft, name="inverse_real_fft"):
    """The `length` samples of each row of `length / 2 + 1` complex frequencies."""

    is_inverse = True

    def _emit_row(self, fft: _FftEmitter, x: Any, result: Any, scratch: Any, row: Any) -> None:
        load_spectrum, _ = fft.make_row_accessors(x, row)
        buffers = fft.make_row_accessors(result, row), fft.make_row_accessors(scratch)
        load, store = buffers[len(_list_radices(self.length)) % 2]  # The first pass writes the other buffer.
        first, last = load_spectrum(0).real, load_spectrum(fft.point_count).real
        store(0, fft.divide_integers(fft.bind_complex(_Complex(first + last, first - last)), 2))
        fft.emit_mirrored_butterflies(load_spectrum, store)
        fft.emit_passes(load, buffers)
        if fft.is_float:
            with fft.code.open_loop(self.length) as i:
                fft.code.store_element(result, (row, i), result[row, i] / tirx.const(self.length, "float32"))
