"""Cases for rounding, elementwise operations, operand scaling, activation functions and chains."""

from typing import Any

import numpy as np

from relay_patterns.ops.tables.sigmoid import build_sigmoid_lut
from tir_passes.hardware.accelerator import MAX_OPERAND_SCALE, UNARY, BuiltinActivation, Op, Rounding
from tir_passes.ir.layers import ChainedOp, OperandScales, Scale, Window
from tir_passes.ir.views import View
from tvm_npu.conformance.builder import SMALL_SHAPE, CaseBuilder, SuiteBuilder

# About 0.177. With a shift just above 31, the two roundings of TFLite differ from one in an eighth of the results.
_ROUNDING_SCALE = Scale(0x5A82799A, 33)
_ALL_WIDTHS = [(ifm_bits, ofm_bits) for ifm_bits in (8, 16, 32) for ofm_bits in (8, 16, 32)]
_EQUAL_WIDTHS = [(8, 8), (16, 16)]
_ELEMENTWISE_WIDTHS = {  # The IFM and OFM bits with which lowerings use each operation.
    Op.ADD: _ALL_WIDTHS,
    Op.SUB: _ALL_WIDTHS,
    Op.MUL: _ALL_WIDTHS,
    Op.MIN: [*_EQUAL_WIDTHS, (32, 32)],
    Op.MAX: [*_EQUAL_WIDTHS, (32, 32)],
    Op.ABS: _EQUAL_WIDTHS,
    Op.LRELU: _EQUAL_WIDTHS,
    Op.CLZ: [(32, 32)],
    Op.SHL: [(32, 32)],
    Op.SHR: [(32, 8), (32, 16), (32, 32)],
}
_INT32_OPERAND_BITS = 24  # Sums of such operands do not overflow.
_INT32_SHAPE = 3, 2, 20  # The values of 32-bit operands are stored in flash.


def _get_bits(view: View) -> int:
    return 8 * view.itemsize


def add_int32_operand(case: CaseBuilder, bits: int = _INT32_OPERAND_BITS, seed: int = 0) -> View:
    """Return values within `bits` bits. Cases with equal arguments share them in flash."""
    values = np.random.default_rng(seed).integers(-(1 << bits - 1), 1 << bits - 1, _INT32_SHAPE, np.int32)
    return case.add_initialized_map(values)


def _add_binary(case: CaseBuilder, op: Op, ifm_dtype: str = "int8", ofm_dtype: str = "int8", **fields: Any) -> None:
    defaults: dict[str, Any] = {"ifm2": case.add_map(ifm_dtype), "scale": Scale(1, 1), "rounding": Rounding.NATURAL}
    case.add_layer(op, case.add_map(ifm_dtype), case.add_map(ofm_dtype), **defaults | fields)


def add_rounding_cases(suite: SuiteBuilder) -> None:
    for rounding in (Rounding.NATURAL, Rounding.DOUBLE):
        case = suite.add_case(f"rounding-{rounding.name.lower()}")
        case.add_layer(Op.AVERAGE_POOL, case.add_map(), case.add_map(), scale=_ROUNDING_SCALE, rounding=rounding)
        _add_binary(case, Op.ADD, scale=_ROUNDING_SCALE, rounding=rounding)
    for rounding in (Rounding.TRUNCATE, *[Rounding.FLOOR] * suite.limits.can_round_down):
        _add_binary(suite.add_case(f"rounding-{rounding.name.lower()}"), Op.ADD, scale=Scale(1, 2), rounding=rounding)


def add_arithmetic_cases(suite: SuiteBuilder) -> None:
    for op, widths in _ELEMENTWISE_WIDTHS.items():
        for ifm_bits, ofm_bits in widths:
            _add_elementwise(suite.add_case(f"{op}-int{ifm_bits}-to-int{ofm_bits}"), op, ifm_bits, ofm_bits)
    _add_operand_cases(suite)
    _add_output_cases(suite)
    _add_activation_cases(suite)
    if suite.limits.max_chain_length > 1:
        _add_chain_cases(suite)


def _add_elementwise(case: CaseBuilder, op: Op, ifm_bits: int, ofm_bits: int) -> None:
    value_bits = min(ifm_bits, _INT32_OPERAND_BITS)
    ifm, ifm2 = (
        add_int32_operand(case, seed=seed) if ifm_bits == 32 else case.add_map(f"int{ifm_bits}") for seed in (0, 1)
    )
    excess_bits = max(0, (2 * value_bits - 1 if op == Op.MUL else value_bits + 1) - min(ofm_bits, 31))
    scale = Scale()
    if op in (Op.SHL, Op.SHR):
        shifts = case.rng.integers(0, 7, _INT32_SHAPE, np.int32)
        ifm2 = case.add_initialized_map(shifts + np.int32(excess_bits if op == Op.SHR else 0))
    elif op in (Op.ADD, Op.SUB, Op.MUL, Op.ABS, Op.LRELU):
        # The output stage has no multiplier for 32-bit operands.
        scale = Scale(1, excess_bits) if ifm_bits == 32 else Scale(0x5A82799A, 31 + excess_bits)
    ofm = case.add_map(f"int{ofm_bits}", ifm.shape)
    case.add_layer(op, ifm, ofm, ifm2=None if op in UNARY else ifm2, scale=scale, rounding=Rounding.NATURAL)


def _add_operand_cases(suite: SuiteBuilder) -> None:
    _add_binary(suite.add_case("reversed-operands"), Op.SUB, reversed=True)
    for dtype, value in (("int8", -77), ("int16", -12345)):
        case = suite.add_case(f"scalar-{dtype}")
        for is_reversed in (False, True):
            _add_binary(case, Op.SUB, dtype, dtype, ifm2=value, reversed=is_reversed)
    if suite.limits.scalar_bits >= 32:
        case = suite.add_case("scalar-int32")
        case.add_layer(Op.ADD, add_int32_operand(case), case.add_map("int32", _INT32_SHAPE), ifm2=-123456789)
    for axis, name in enumerate(("rows", "columns", "channels")):
        case = suite.add_case(f"broadcast-{name}")
        ifm2 = case.add_map(shape=tuple(1 if index == axis else size for index, size in enumerate(SMALL_SHAPE)))
        for is_reversed in (False, True):
            _add_binary(case, Op.SUB, ifm2=ifm2, reversed=is_reversed)
    for dtype, headroom_bits in (("int8", 20), ("int16", 15)):
        for label, a, b in (("equal", 1 << 14, 1 << 14), ("unequal", MAX_OPERAND_SCALE, 12345)):
            case, scales = suite.add_case(f"{label}-operand-scales-{dtype}"), OperandScales(Scale(a), b)
            for op in (Op.ADD, Op.SUB):
                _add_binary(case, op, dtype, dtype, operand_scales=scales, scale=Scale(0x5A82799A, 46))
        for rescaled, operand in ((1, "a"), (2, "b")):
            scales = OperandScales(Scale(0x5A82799A, 32 - headroom_bits), 1, rescaled)
            case = suite.add_case(f"rescaled-operand-{operand}-{dtype}")
            _add_binary(case, Op.SUB, dtype, dtype, operand_scales=scales, scale=Scale(1 << 30, 30 + headroom_bits))


def _add_output_cases(suite: SuiteBuilder) -> None:
    zero_points = {"ifm_zero_point": 100, "ifm2_zero_point": 3, "ofm_zero_point": 57}
    for dtype in ("int8", "uint8", *["int16"] * suite.limits.has_int16_zero_points):
        _add_binary(suite.add_case(f"zero-points-{dtype}"), Op.ADD, dtype, dtype, **zero_points)
    _add_binary(suite.add_case("ofm-zero-point-int16"), Op.ADD, "int8", "int16", ofm_zero_point=-100)
    _add_binary(suite.add_case("clamp"), Op.ADD, clamp=(-20, 45))
    case = suite.add_case("int32-saturation" if suite.limits.saturates_int32 else "int32-wraparound")
    operands = add_int32_operand(case, 32, 2), add_int32_operand(case, 32, 3)
    case.add_layer(Op.ADD, operands[0], case.add_map("int32", _INT32_SHAPE), ifm2=operands[1])


def _add_activation_cases(suite: SuiteBuilder) -> None:
    for dtype in ("int8", "uint8"):
        case = suite.add_case(f"lut-{dtype}")
        for _ in range(2):  # Where the NPU keeps its tables, the second one gets another slot.
            case.add_layer(
                Op.MAX_POOL, case.add_map(dtype), case.add_map(dtype), lut=case.generate_values(dtype, (256,))
            )
    case = suite.add_case("lut-int8-to-int32")
    _add_binary(
        case, Op.SUB, "int8", "int32", ofm_zero_point=27, clamp=(-128, 127), lut=case.generate_values("int32", (256,))
    )
    case = suite.add_case("lut-int16-interpolation")
    bases = case.generate_values("int16", (513,)) // 4
    lut = np.stack([bases[:-1], np.diff(bases)], axis=1)
    case.add_layer(Op.MAX_POOL, case.add_map("int16"), case.add_map("int16"), lut=lut)
    for activation in BuiltinActivation:
        case = suite.add_case(f"builtin-{activation.name.lower()}")
        table = None if suite.limits.has_activation_tables else build_sigmoid_lut(activation)
        ifm, ofm = (case.add_map("int16", (8, 8, 32)) for _ in range(2))  # Enough values to reach most segments.
        case.add_layer(
            Op.AVERAGE_POOL,
            ifm,
            ofm,
            scale=Scale(3),
            rounding=Rounding.NATURAL,
            builtin_activation=activation,
            lut=table,
        )


def _add_chain_cases(suite: SuiteBuilder) -> None:
    def make_member(op: Op, scalar: int | None, shift: int) -> ChainedOp:
        return ChainedOp(
            "int8",
            3,
            -5,
            op,
            scalar is None,
            scalar,
            7,
            False,
            Scale(1, shift),
            OperandScales(),
            Rounding.NATURAL,
            None,
            False,
        )

    members = (
        make_member(Op.ADD, None, 1),
        make_member(Op.MUL, 93, 7),
        make_member(Op.SUB, 11, 0)._replace(reversed=True),
    )
    case = suite.add_case("chain-after-convolution")
    weights = case.generate_weights((SMALL_SHAPE[2], 1, 1, SMALL_SHAPE[2]), 8, 8)
    fields: dict[str, Any] = {"weights": weights, "ifm2": case.add_map(), "rounding": Rounding.NATURAL}
    case.add_layer(Op.CONV, case.add_map(), case.add_map(), chain=members[:1], **fields)
    case = suite.add_case("chain-after-int16-convolution")
    ifm, ifm2, ofm = (case.add_map("int16") for _ in range(3))
    fields |= {"weights": case.generate_weights(weights.values.shape, 16, 16), "ifm2": ifm2}
    member = members[0]._replace(dtype="int16", produced_zero_point=0, ifm_zero_point=0, ifm2_zero_point=0)
    case.add_layer(Op.CONV, ifm, ofm, chain=(member,), **fields)
    case = suite.add_case("chain-after-pooling")
    case.add_layer(Op.MAX_POOL, case.add_map(), case.add_map(), window=Window((2, 2)), chain=members[1:])
    case = suite.add_case("chain-of-elementwise")
    last = members[2]._replace(applies_lut=True)
    chain, lut = (
        (members[1], members[1], last)[: suite.limits.max_chain_length - 1],
        case.generate_values("int8", (256,)),
    )
    _add_binary(case, Op.ADD, chain=chain, lut=lut)
    case = suite.add_case("chain-in-place")  # Vela overwrites only an input of a chain's first operation.
    operand = case.add_map()
    case.add_layer(Op.ABS, case.add_map(), operand, ifm2=operand, chain=members[:1])
