"""Cases for the operations that only some NPUs have."""

import numpy as np

from tir_passes.hardware.accelerator import SUB_KERNEL_SIZE, Op, Rounding, Upscale
from tir_passes.ir.layers import Resampling, Scale, Window
from tvm_npu.conformance.arithmetic import add_int32_operand
from tvm_npu.conformance.builder import SMALL_SHAPE, SuiteBuilder
from tvm_npu.conformance.windows import add_window_layer

_COMPARISONS = Op.EQ, Op.NE, Op.GE, Op.GT
_BITWISE_OPS = Op.AND, Op.OR, Op.XOR, Op.AND_NOT
_ARGMAX_SCALE = Scale(1, 16)  # The index is above 16 bits of the value.


def add_extension_cases(suite: SuiteBuilder) -> None:
    _add_logic_cases(suite)
    operations = suite.limits.operations
    for dtype in ("int8", "int16"):
        bits = 8 * np.dtype(dtype).itemsize
        for ofm_dtype in (dtype, "int32") * (Op.MATMUL in operations):
            case = suite.add_case(f"matmul-{dtype}-to-{ofm_dtype}")
            ifm, matrix = (case.add_map(dtype, (1, row_count, 24)) for row_count in (6, 20))
            scale = Scale(0x5A82, 15 + (bits + 1 if ofm_dtype == dtype else 4))
            ofm = case.add_map(ofm_dtype, (1, 6, 20))
            case.add_layer(Op.MATMUL, ifm, ofm, ifm2=matrix, scale=scale, rounding=Rounding.NATURAL)
        if Op.ARGMAX_X in operations:
            case, (height, width, depth) = suite.add_case(f"argmax-{dtype}"), SMALL_SHAPE
            for extent in (width, 2 * SUB_KERNEL_SIZE + 3):  # The index must carry over between sub-kernels.
                ifm, ofm = case.add_map(dtype, (height, extent, depth)), case.add_map("int32", (height, 1, depth))
                window = Window((1, extent))
                case.add_layer(Op.ARGMAX_X, ifm, ofm, window=window, scale=_ARGMAX_SCALE, rounding=Rounding.FLOOR)
        if Op.RESIZE in operations:
            _add_resize_cases(suite, dtype)
        if Op.GATHER in operations:
            _add_gather_case(suite, dtype)
        if suite.limits.can_transpose:
            case, (height, width, depth) = suite.add_case(f"transposing-copy-{dtype}"), SMALL_SHAPE
            ofm = case.add_map(dtype, (height, depth, width)).transpose((0, 2, 1))
            case.add_layer(Op.MAX_POOL, case.add_map(dtype), ofm)


def _add_logic_cases(suite: SuiteBuilder) -> None:
    for op in (op for op in (*_COMPARISONS, *_BITWISE_OPS) if op in suite.limits.operations):
        case = suite.add_case(str(op))
        for dtype in ("int8", "int16", "int32"):
            # A comparison needs operands that are sometimes equal.
            values = np.random.default_rng(0).integers(-2, 2, (2, 2, 2, 20)).astype(dtype)
            ifm, ifm2 = (case.add_initialized_map(x) if op in _COMPARISONS else case.add_map(dtype) for x in values)
            for ofm_dtype in dict.fromkeys((dtype, "int8") if op in _COMPARISONS else (dtype,)):
                case.add_layer(op, ifm, case.add_map(ofm_dtype, ifm.shape), ifm2=ifm2)
    for op, (low, high) in {Op.DIV: (-999, 0), Op.LSR: (0, 32)}.items():
        if op in suite.limits.operations:
            case = suite.add_case(str(op))
            ifm = add_int32_operand(case)
            ifm2 = case.add_initialized_map(case.rng.integers(low, high, ifm.shape, np.int32))
            case.add_layer(op, ifm, case.add_map("int32", ifm.shape), ifm2=ifm2)


def _add_resize_cases(suite: SuiteBuilder, dtype: str) -> None:
    height, width, depth = SMALL_SHAPE
    case = suite.add_case(f"resize-nearest-{dtype}")
    add_window_layer(case, Op.MAX_POOL, Window(upscale=Upscale.NEAREST), dtypes=(dtype, dtype))
    case = suite.add_case(f"resize-bilinear-{dtype}")
    window = Window((2, 2), resampling=(Resampling(4, 2, -1), Resampling(4, 1, 0)))
    for wrap_row in (0, 1):  # Vela has no resize in a cascade, where feature maps wrap.
        ofm = case.add_map(dtype, (2 * height, 4 * width, depth), wrap_row=wrap_row)
        case.add_layer(Op.RESIZE, case.add_map(dtype, wrap_row=wrap_row), ofm, window=window)


def _add_gather_case(suite: SuiteBuilder, dtype: str) -> None:
    """A kernel clamps random indices, and transfers gather unaligned rows of a constant and of a feature map."""
    case, table_shape, count = suite.add_case(f"gather-{dtype}"), (1, 11, 7), 20
    nonnegative = case.add_layer(
        Op.AND, case.add_map("int32", (1, 1, count)), case.add_map("int32", (1, 1, count)), ifm2=15
    )
    clamped = case.add_layer(Op.MIN, nonnegative, case.add_map("int32", (1, 1, count)), ifm2=table_shape[1] - 1)
    indices = clamped.transpose((0, 2, 1))
    case.add_layer(
        Op.GATHER, indices, case.add_map(dtype, (1, count, 7)), ifm2=case.add_constant_map(dtype, table_shape)
    )
    table = case.add_map(dtype, table_shape)
    # The rows of this table and of this result are strided. A single row is a one-dimensional transfer.
    case.add_layer(Op.GATHER, indices, case.add_map(dtype, (1, count, 9))[:, :, 1:6], ifm2=table[:, :, 2:])
    case.add_layer(Op.GATHER, indices[:, 3:4], case.add_map(dtype, (1, 1, 7)), ifm2=table)
