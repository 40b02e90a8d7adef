"""Recognize sequences of TOSA operators that are bit-exactly equivalent to one `qnn` operator."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from relay_patterns.ir import fixed_functions as fixed
from relay_patterns.ir.fixed_point import apply_scale, get_dtype_range
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.scalar import Dequantize
from relay_patterns.ops.elementwise.int32 import RoundToInteger
from relay_patterns.ops.elementwise.unary import Requantize
from relay_patterns.ops.reductions.softmax import Softmax
from relay_patterns.ops.sampling.resize import ResizeBilinear
from relay_patterns.shapes import invert_permutation
from tir_passes.hardware.accelerator import Rounding
from tir_passes.ir.views import Array
from tvm_npu.frontends.chains.fusing_builder import FusingBuilder
from tvm_npu.frontends.tosa.layers import compute_resize_positions
from tvm_npu.frontends.tosa.operation import TosaOp
from tvm_npu.frontends.tosa.values import ValueTable

_MAX_RESIZE_DENOMINATOR = 1 << 12  # The limit on the product of the row and column coordinate denominators.


class CallPattern(NamedTuple):
    """An operator pattern. An argument is a `CallPattern`, a required constant value, or a variable name.

    A lowercase variable binds a tensor name. An uppercase variable binds the value of a one-element constant. "_" is a
    wildcard.
    """

    code: str
    args: tuple[Any, ...]
    attributes: dict[str, Any]  # Each is a required value or an uppercase variable.
    label: str = "_"

    def bind_to(self, label: str) -> CallPattern:
        return self._replace(label=label)


def _make_pattern(code: str, *args: Any, **attributes: Any) -> CallPattern:
    return CallPattern(code, args, attributes)


def _match_pattern(table: ValueTable, pattern: Any, name: str, bindings: dict[str, Any]) -> bool:
    def try_bind(term: Any, value: Any) -> bool:
        return bool(term == "_" or (bindings.setdefault(term, value) if isinstance(term, str) else term) == value)

    if isinstance(pattern, CallPattern):
        operation = table.producers.get(name)
        if not operation or (operation.code, len(operation.inputs)) != (pattern.code, len(pattern.args)):
            return False
        return (
            try_bind(pattern.label, name)
            and all(try_bind(term, operation.attributes.get(key)) for key, term in pattern.attributes.items())
            and all(_match_pattern(table, *pair, bindings) for pair in zip(pattern.args, operation.inputs, strict=True))
        )
    if isinstance(pattern, str) and not pattern.isupper():
        return try_bind(pattern, name)
    x = table.values[name]
    return x.data is not None and x.size == 1 and try_bind(pattern, x.data.item())


type Idiom = Callable[[ValueTable, TosaOp, dict[str, Any]], Tensor | None]
_IDIOMS: list[tuple[CallPattern, Idiom]] = []


def _register_idiom(pattern: CallPattern) -> Callable[[Idiom], None]:
    return lambda idiom: _IDIOMS.append((pattern, idiom))


def rewrite_idiom(table: ValueTable, op: TosaOp) -> Tensor | None:
    """Return the result of `op` if it is the root of a registered idiom, else None."""
    name = op.graph.name
    for pattern, idiom in _IDIOMS:
        bindings: dict[str, Any] = {}
        if _match_pattern(table, pattern, name, bindings) and (result := idiom(table, op, bindings)):
            return result
    return None


def _make_rescale_pattern(
    x: Any, multiplier: Any, shift: Any, input_zero_point: Any, output_zero_point: Any
) -> CallPattern:
    return _make_pattern(
        "RESCALE",
        x,
        multiplier,
        shift,
        input_zero_point,
        output_zero_point,
        input_unsigned=False,
        output_unsigned="UNSIGNED",
    )


def _make_shift_right_pattern(x: Any, bits: Any) -> CallPattern:
    return _make_pattern("ARITHMETIC_RIGHT_SHIFT", x, bits, round=True)


def _make_softmax_pattern() -> CallPattern:
    """Return the softmax of MLIR's TFLite legalization, where four LUTs give the bytes of each exponential."""
    widened = _make_rescale_pattern("x", 1 << 30, 30, "_", 0)
    differences = _make_pattern("SUB", widened, _make_pattern("REDUCE_MAX", widened, axis="AXIS")).bind_to(
        "differences"
    )
    lookup = _make_pattern("TABLE", _make_rescale_pattern(differences, "STEP", "STEP_SHIFT", 0, 0), "_")
    parts = [
        *(_make_pattern("LOGICAL_LEFT_SHIFT", lookup, bits) for bits in (17, 9, 1)),
        _make_shift_right_pattern(lookup, 7),
    ]
    exponentials = functools.reduce(functools.partial(_make_pattern, "ADD"), parts).bind_to("exponentials")
    leading_zeros = _make_pattern(
        "CLZ",
        _make_pattern(
            "REDUCE_SUM", _make_shift_right_pattern("exponentials", fixed.SUM_INTEGER_BITS), axis="AXIS"
        ).bind_to("total"),
    )
    normalized = _make_pattern("LOGICAL_LEFT_SHIFT", "total", _make_pattern("SUB", leading_zeros, 1))
    estimate = _make_pattern("ADD", _make_pattern("MUL", normalized, fixed.NEWTON_SLOPE, 31), fixed.NEWTON_OFFSET)
    for _ in range(fixed.NEWTON_ITERATIONS):
        error = _make_pattern("SUB", 1 << 29, _make_pattern("MUL", estimate, normalized, 31))
        estimate = _make_pattern("ADD", estimate, _make_pattern("MUL", _make_pattern("MUL", estimate, error, 31), 4, 0))
    probabilities = _make_shift_right_pattern(
        _make_pattern("MUL", exponentials, estimate, 30),
        _make_pattern("SUB", fixed.SUM_INTEGER_BITS + 23, leading_zeros),
    )
    return _make_rescale_pattern(probabilities, 1 << 30, 30, 0, -128)


@_register_idiom(_make_softmax_pattern())
def _rewrite_softmax(table: ValueTable, op: TosaOp, bindings: dict[str, Any]) -> Tensor | None:
    x = table.values[bindings["x"]]
    if (x.dtype, op.dtype, bindings["UNSIGNED"]) != ("int8", "int8", False):
        return None
    differences = np.arange(-255, 1, dtype=np.int32).reshape(-1, *[1] * len(x.shape))
    lut = table.evaluate_tensor(bindings["exponentials"], {bindings["differences"]: make_constant(differences)}).ravel()
    if lut.min() < 0 or not _is_reciprocal_saturation_exact(lut.astype(np.int64)):
        return None
    order = list(range(len(x.shape)))
    order.append(order.pop(bindings["AXIS"]))
    probabilities = op.emit_op(Softmax("int8"), op.graph.emit_transpose(x, order), make_constant(lut, "exponentials"))
    return op.graph.emit_transpose(probabilities, invert_permutation(tuple(order)))


def _is_reciprocal_saturation_exact(lut: Array) -> bool:
    """Return whether no result changes when `Softmax` saturates a reciprocal of 1.0, which TOSA represents exactly."""
    estimates = fixed.compute_reciprocal((1 << 30) + np.arange(64))
    exact = apply_scale(lut[:, None], estimates[estimates >= 1 << 30], 30, Rounding.NATURAL)
    saturated = fixed.multiply_q31(lut[:, None], fixed.Q0_ONE)
    return all(
        (fixed.divide_by_power_of_two(exact, bits) == fixed.divide_by_power_of_two(saturated, bits)).all()
        for bits in range(23, 32)
    )


@_register_idiom(
    _make_rescale_pattern(
        _make_pattern("RESIZE", "x", "scale", "offset", "border", mode="MODE").bind_to("sums"), "M", "S", "_", "_"
    )
)
def _rewrite_resize_bilinear(table: ValueTable, op: TosaOp, bindings: dict[str, Any]) -> Tensor | None:
    """Resize in uint8, where `ResizeBilinear` (ties away from zero) rounds like TOSA (ties up)."""
    inputs = [table.values[bindings[name]] for name in ("x", "scale", "offset", "border")]
    if (inputs[0].dtype, op.dtype, bindings["MODE"]) != ("int8", "int8", "BILINEAR") or bindings["UNSIGNED"]:
        return None
    positions, denominators = zip(
        *compute_resize_positions(TosaOp("RESIZE", inputs, {}, "int32", FusingBuilder())), strict=True
    )
    area = math.prod(denominators)
    if area > _MAX_RESIZE_DENOMINATOR:
        return None
    sums = np.arange(-128 * area, 127 * area + 1, dtype=np.int32)
    if not np.array_equal(
        table.evaluate_tensor(op.graph.name, {bindings["sums"]: make_constant(sums)}),
        (2 * sums + area) // (2 * area),
    ):
        return None
    unsigned = op.emit_op(Requantize(zero=128, dtype="uint8"), inputs[0])
    resized = op.emit_op(
        ResizeBilinear(denominators),
        unsigned,
        *(make_constant(axis_positions.astype(np.int32), "positions") for axis_positions in positions),
    )
    return op.emit_op(Requantize(input_zero=128, dtype="int8"), resized)


@_register_idiom(
    _make_pattern(
        "CAST",
        _make_pattern("ADD", _make_pattern("CAST", _make_pattern("MUL", "x", "FACTOR", 0)).bind_to("rounded"), "ZERO"),
    )
)
def _rewrite_quantize(table: ValueTable, op: TosaOp, bindings: dict[str, Any]) -> Tensor | None:
    x = table.values[bindings["x"]]
    if (x.dtype, table.values[bindings["rounded"]].dtype) != ("float32", "int32") or not op.dtype.startswith("int"):
        return None
    return op.emit_op(RoundToInteger(op.dtype, get_dtype_range("int32"), bindings["FACTOR"], bindings["ZERO"]), x)


@_register_idiom(_make_pattern("MUL", _make_pattern("SUB", _make_pattern("CAST", "x"), "ZERO"), "SCALE", 0))
def _rewrite_dequantize(table: ValueTable, op: TosaOp, bindings: dict[str, Any]) -> Tensor | None:
    x, zero_point = table.values[bindings["x"]], bindings["ZERO"]
    if (
        op.dtype != "float32"
        or x.dtype not in ("int8", "int16")
        or not (abs(zero_point) <= 1 << 15 and zero_point % 1 == 0)
    ):
        return None
    return op.emit_op(Dequantize(bindings["SCALE"], int(zero_point)), x)
