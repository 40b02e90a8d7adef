"""Cases for convolutions, pooling and their windows."""

from dataclasses import replace
from typing import Any

import numpy as np

from tir_passes.hardware.accelerator import WEIGHTED, Op, Rounding, Upscale, WeightFormat
from tir_passes.ir.layers import Scale, Window
from tvm_npu.conformance.arithmetic import add_int32_operand
from tvm_npu.conformance.builder import CaseBuilder, SuiteBuilder

_OFM_HEIGHT, _OFM_WIDTH = 5, 6
_POOLING_OPS = Op.MAX_POOL, Op.AVERAGE_POOL
_WINDOWS = {  # The window, the padding after the IFM, and the operations that lowerings use them with.
    "padding": (Window((3, 3), pad_before=(1, 2)), 1, (*sorted(WEIGHTED), *_POOLING_OPS)),
    "stride": (Window((3, 3), stride=(2, 3)), 0, (*sorted(WEIGHTED), *_POOLING_OPS)),
    "dilation": (Window((2, 3), dilation=(2, 2)), 0, sorted(WEIGHTED)),
    "sub-kernels": (Window((9, 10)), 0, (*sorted(WEIGHTED), *_POOLING_OPS)),
}


def add_window_layer(
    case: CaseBuilder,
    op: Op,
    window: Window = Window(),
    pad_after: int = 0,
    dtypes: tuple[str, str] = ("int8", "int8"),
    depths: tuple[int, int] = (4, 4),
    weight_limit: int = 127,
    **fields: Any,
) -> None:
    """Add a convolution or a pooling, with an IFM that leaves `pad_after` rows and columns of padding."""
    axes = zip((_OFM_HEIGHT, _OFM_WIDTH), window.stride, window.extent, window.pad_before, strict=True)
    extents = [(size - 1) * stride + extent - before - pad_after for size, stride, extent, before in axes]
    ifm = case.add_map(dtypes[0], (*(-(-extent // 2) if window.upscale else extent for extent in extents), depths[0]))
    ofm = case.add_map(dtypes[1], (_OFM_HEIGHT, _OFM_WIDTH, depths[1]))
    defaults: dict[str, Any] = {"window": window, "rounding": Rounding.NATURAL}
    if op in WEIGHTED:
        shape = depths[1], *window.size, 1 if op == Op.DEPTHWISE else depths[0]
        defaults["weights"] = case.generate_weights(shape, 8 * ifm.itemsize, 8 * ofm.itemsize, weight_limit)
    elif op == Op.AVERAGE_POOL and (pad_after or any(window.pad_before)):
        defaults["scale"] = None  # The NPU divides by the number of elements that are not padding.
    elif op != Op.MAX_POOL:
        excess_bits = 8 * max(0, ifm.itemsize - ofm.itemsize)
        defaults["scale"] = Scale((1 << 30) // (window.size[0] * window.size[1]), 30 + excess_bits)
    case.add_layer(op, ifm, ofm, **defaults | fields)


def add_window_cases(suite: SuiteBuilder) -> None:
    _add_convolution_cases(suite)
    _add_pooling_cases(suite)
    for label, (window, pad_after, ops) in _WINDOWS.items():
        for op in ops:
            dtype = "int16" if op == Op.MAX_POOL else "int8"  # The maximum of many random bytes is usually 127.
            add_window_layer(suite.add_case(f"{op}-{label}"), op, window, pad_after, (dtype, dtype))
    if suite.limits.can_upscale_windows:
        for op in (*sorted(WEIGHTED), *_POOLING_OPS):
            window = Window((2, 1) if op in WEIGHTED else (1, 1), upscale=Upscale.NEAREST)
            add_window_layer(suite.add_case(f"{op}-nearest-upscaling"), op, window)
        for op in sorted(WEIGHTED):
            window = Window((3, 3), pad_before=(1, 1), upscale=Upscale.ZEROS)
            add_window_layer(suite.add_case(f"{op}-zero-upscaling"), op, window, ifm_zero_point=9)


def _add_convolution_cases(suite: SuiteBuilder) -> None:
    add_window_layer(suite.add_case("weight-decoding"), Op.CONV, depths=(40, 20))
    # The codec has other modes for few distinct values, for runs of zeros and for 9-bit weights.
    add_window_layer(suite.add_case("weight-palette"), Op.CONV, depths=(40, 20), weight_limit=3)
    case = suite.add_case("weight-zero-runs")
    weights = case.generate_weights((20, 1, 1, 40), 8, 8)
    sparse_weights = replace(weights, values=weights.values * (case.rng.random(weights.values.shape) < 0.1))
    add_window_layer(case, Op.CONV, depths=(40, 20), weights=sparse_weights)
    add_window_layer(
        suite.add_case("weight-9-bit"), Op.CONV, dtypes=("uint8", "uint8"), weight_limit=255, ofm_zero_point=128
    )
    for weight_format in suite.limits.weight_formats:
        if weight_format != WeightFormat.STANDARD:
            _add_weight_format_case(suite, weight_format)
    add_window_layer(
        suite.add_case("weight-depth-blocks"), Op.CONV, depths=(72, 36), min_block_axes="c", weight_limit=3
    )
    add_window_layer(suite.add_case("conv-rounding-double"), Op.CONV, weight_limit=2, rounding=Rounding.DOUBLE)
    for ifm_dtype in ("int8", "int16"):
        case = suite.add_case(f"depth-first-{ifm_dtype}")
        add_window_layer(case, Op.CONV, dtypes=(ifm_dtype, ifm_dtype), depths=(64, 4))
        for op in sorted(WEIGHTED):
            for ofm_dtype in ("int8", "int16", "int32"):
                case = suite.add_case(f"{op}-{ifm_dtype}-to-{ofm_dtype}")
                add_window_layer(case, op, Window((3, 3)), dtypes=(ifm_dtype, ofm_dtype))
    case = suite.add_case("conv-int16-full-multiplier")
    weights = case.generate_weights((4, 1, 1, 4), 16, 16)
    full_weights = replace(weights, multiplier=weights.multiplier << 16 | 0x799A, shift=weights.shift + 16)
    add_window_layer(case, Op.CONV, dtypes=("int16", "int16"), weights=full_weights, rounding=Rounding.DOUBLE)


def _add_weight_format_case(suite: SuiteBuilder, weight_format: WeightFormat) -> None:
    case = suite.add_case("-".join(["weight-format", *(str(flag.name).lower() for flag in weight_format)]))
    is_sparse, depths_and_limits = WeightFormat.SPARSE in weight_format, [(24, 1), (24, 7), (24, 127)]
    if is_sparse:
        depths_and_limits.append((128, 127))  # A whole IFM block of this format.
    for depth, limit in depths_and_limits:
        weights = case.generate_weights((16, 1, 1, depth), 8, 8, limit)
        if is_sparse:
            mask = case.rng.permuted(np.tile([0, 0, 1, 1], (weights.values.size // 4, 1)), axis=1)
            weights = replace(weights, values=weights.values * mask.reshape(weights.values.shape).astype(np.int16))
        add_window_layer(case, Op.CONV, depths=(depth, 16), weights=weights, weight_format=weight_format)


def _add_pooling_cases(suite: SuiteBuilder) -> None:
    for dtype in ("int8", "uint8", "int16"):
        for op in _POOLING_OPS:
            add_window_layer(suite.add_case(f"{op}-{dtype}"), op, Window((2, 3)), dtypes=(dtype, dtype))
    case = suite.add_case("average_pool-padding-int16")
    add_window_layer(case, Op.AVERAGE_POOL, Window((2, 2)), 1, dtypes=("int16", "int16"))
    add_window_layer(suite.add_case("average_pool-padding-stride"), Op.AVERAGE_POOL, Window((3, 3), stride=(2, 2)), 1)
    for dtypes in (("int8", "int16"), ("int8", "int32"), ("int16", "int8"), ("int16", "int32")):
        add_window_layer(suite.add_case("rescale-{}-to-{}".format(*dtypes)), Op.AVERAGE_POOL, dtypes=dtypes)
    for dtype in ("int8", "int16", "int32"):
        case = suite.add_case(f"reduce_sum-{dtype}")
        ifm = add_int32_operand(case) if dtype == "int32" else case.add_map(dtype)
        shift = 31 + min(8 * ifm.itemsize, 24) - 6  # Spreads the sums over 8 bits.
        scales = {"int32": Scale(), "int16": Scale(0x5A82799A, shift - 8), "int8": Scale(0x5A82799A, shift)}
        for ofm_dtype, scale in scales.items():
            ofm = case.add_map(ofm_dtype, (*ifm.shape[:2], 1))
            case.add_layer(Op.REDUCE_SUM, ifm, ofm, scale=scale, rounding=Rounding.NATURAL)
