"""Pairs of streams that differ in one assumption of the cost model."""

from collections.abc import Callable
from typing import Any

from tir_passes.hardware.accelerator import Op, Rounding
from tir_passes.ir.layers import OperandScales, Scale, Window
from tir_passes.ir.views import View
from tvm_npu.conformance.builder import CaseBuilder, SuiteBuilder
from tvm_npu.deploy.self_test import Assumption

_REPEAT_COUNT = 4  # Of a large kernel, so that the stream's start-up cost is negligible.
_SMALL_KERNEL_COUNT = 24
_LARGE_SHAPE = 16, 32, 16


def _add_repeated(case: CaseBuilder, op: Op, ifm: View, ofm: View, **fields: Any) -> None:
    case.add_layer(op, ifm, ofm, **fields)
    case.steps += case.steps[-1:] * (_REPEAT_COUNT - 1)


def _add_large_copy(case: CaseBuilder, **layout: Any) -> None:
    """A 16-bit copy, which the memory port bounds."""
    _add_repeated(case, Op.MAX_POOL, *(case.add_map("int16", _LARGE_SHAPE, **layout) for _ in range(2)))


def _add_large_pooling(case: CaseBuilder, size: int, **fields: Any) -> None:
    """A pooling that the MAC array bounds."""
    ifm, ofm = (case.add_map(shape=(16 + margin, 16 + margin, 16), is_nhcwb16=True) for margin in (size - 1, 0))
    _add_repeated(case, Op.MAX_POOL, ifm, ofm, window=Window((size, size)), **fields)


def _probe_bandwidth(case: CaseBuilder, is_probe: bool) -> None:
    if is_probe:
        _add_large_copy(case, is_nhcwb16=True)
    else:
        _add_large_pooling(case, 8)


def _probe_burst_alignment(case: CaseBuilder, is_probe: bool) -> None:
    """Rows of 64 bytes. At offset 80, each crosses the boundary of a burst of 32, 64 or 128 bytes."""
    ifm, ofm = (case.add_map("int16", (120, 4, 16), offset=80 * is_probe)[:, :2] for _ in range(2))
    _add_repeated(case, Op.MAX_POOL, ifm, ofm)


def _probe_shared_bursts(case: CaseBuilder, is_probe: bool) -> None:
    _add_large_copy(case, is_nhcwb16=not is_probe)


def _probe_strided_views(case: CaseBuilder, is_probe: bool) -> None:
    """Both read and write runs of 32 bytes. They are the pixels of a slice, or rows of one pixel."""
    maps = (case.add_map("int16", (32, 8, 32) if is_probe else (256, 1, 32))[:, :, :16] for _ in range(2))
    _add_repeated(case, Op.MAX_POOL, *maps)


def _probe_block_overhead(case: CaseBuilder, is_probe: bool) -> None:
    _add_large_pooling(case, 2, min_block_axes="hw" * is_probe)


def _probe_add_rate(case: CaseBuilder, is_probe: bool) -> None:
    ifm, ofm = (case.add_map(shape=_LARGE_SHAPE, is_nhcwb16=True) for _ in range(2))
    scales = OperandScales() if is_probe else OperandScales(Scale(1 << 30, 11), 1, 1)
    fields = {"operand_scales": scales, "scale": Scale(1, 1 if is_probe else 20), "rounding": Rounding.NATURAL}
    _add_repeated(case, Op.ADD, ifm, ofm, ifm2=5, **fields)


def _probe_command_fetch(case: CaseBuilder, is_probe: bool) -> None:
    """The same kernels, grouped or alternating. Alternating ones rewrite most of the registers."""
    case.add_layer(Op.MAX_POOL, case.add_map(shape=(2, 2, 16)), case.add_map(shape=(2, 2, 16)))
    ifm, ofm = (case.add_map("int16", (size, size, 8), is_nhcwb16=True) for size in (2, 1))
    case.add_layer(Op.MAX_POOL, ifm, ofm, window=Window((2, 2)), clamp=(-30000, 30000))
    count = _SMALL_KERNEL_COUNT // 2
    case.steps = case.steps * count if is_probe else [step for step in case.steps for _ in range(count)]


def _probe_transfer_overhead(case: CaseBuilder, is_probe: bool) -> None:
    """The same bytes, in transfers of 256 bytes or in one."""
    count = 16 if is_probe else 1
    data = bytes(range(256)) * (16 // count)
    for _ in range(count):
        case.add_transfer(data, case.allocate_bytes(len(data)))


def _add_small_copies(case: CaseBuilder, are_dependent: bool) -> None:
    """Kernels of one block. If each reads the OFM of the one before, they cannot overlap."""
    first, second = (case.add_map(shape=(2, 8, 16), is_nhcwb16=True) for _ in range(2))
    case.add_layer(Op.MAX_POOL, first, second)
    case.add_layer(Op.MAX_POOL, *((second, first) if are_dependent else (first, second)))
    case.steps *= _SMALL_KERNEL_COUNT // 2


def _probe_kernel_overhead(case: CaseBuilder, is_probe: bool) -> None:
    if is_probe:
        _add_small_copies(case, are_dependent=True)
    else:
        _add_large_copy(case, is_nhcwb16=True)


def _probe_kernel_overlap(case: CaseBuilder, is_probe: bool) -> None:
    _add_small_copies(case, are_dependent=not is_probe)


def _probe_ifm_reuse(case: CaseBuilder, is_probe: bool) -> None:
    """A convolution whose IFM is slow to read, into several blocks of channels or into one."""
    ifm, depth = case.add_map(shape=(16, 16, 32))[:, :, :8], 64 if is_probe else 16
    ofm, weights = case.add_map(shape=(16, 16, depth), is_nhcwb16=True), case.generate_weights((depth, 1, 1, 8), 8, 8)
    fields = {"weights": weights, "rounding": Rounding.NATURAL, "buffers_constants": True}
    _add_repeated(case, Op.CONV, ifm, ofm, min_block_axes="c", **fields)


_PROBES: dict[str, Callable[[CaseBuilder, bool], None]] = {
    "full-bandwidth": _probe_bandwidth,
    "free-burst-alignment": _probe_burst_alignment,
    "pixels-share-bursts": _probe_shared_bursts,
    "free-strided-views": _probe_strided_views,
    "no-block-overhead": _probe_block_overhead,
    "fast-plain-add": _probe_add_rate,
    "command-fetch-rate": _probe_command_fetch,
    "transfer-overhead": _probe_transfer_overhead,
    "kernel-overhead": _probe_kernel_overhead,
    "kernel-overlap": _probe_kernel_overlap,
    "ifm-reuse": _probe_ifm_reuse,
}


def add_timing_cases(suite: SuiteBuilder) -> list[Assumption]:
    assumptions = []
    for label, add_steps in _PROBES.items():
        assumptions.append(Assumption(label, len(suite.cases), len(suite.cases) + 1))
        add_steps(suite.add_case(f"{label}-baseline"), False)
        add_steps(suite.add_case(f"{label}-probe"), True)
    return assumptions
