"""The limits of Ethos-U55 and U65 on a single command."""

import functools
from collections.abc import Iterator

from tir_passes.hardware.accelerator import ALIGNMENT, ELEMENTWISE, SUB_KERNEL_SIZE, WEIGHTED, Op, Region
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.kernel_shape import KernelShape
from tir_passes.hardware.u55.config import CONFIGS, MAX_BLOCK, OUTPUT_BANKS, U55Config
from tir_passes.hardware.u55.shram import compute_shram_layout
from tvm_npu.simulator.commands import UNSCALED, ActivationFunction, Dma
from tvm_npu.simulator.limits import find_common_violations, find_window_violations
from tvm_npu.simulator.u55.kernel import ShramPartition, U55Kernel

_MAX_WINDOW_HEIGHT, _MAX_WINDOW_AREA = 256, 65536
_MAX_SHIFT = 63
_NEVER_SCALED = frozenset({Op.MAX_POOL, Op.MIN, Op.MAX, Op.CLZ, Op.SHL, Op.SHR})


def find_violations(architecture: Architecture, action: U55Kernel | Dma) -> Iterator[str]:
    if isinstance(action, Dma):
        return _find_dma_violations(CONFIGS[architecture.name], action)
    return _find_kernel_violations(architecture, action)


def _find_dma_violations(config: U55Config, dma: Dma) -> Iterator[str]:
    for area in (dma.source, dma.target):
        is_shram = area.span.region == Region.SHRAM
        if area.counts and not config.is_u65:
            yield "is a 2D or 3D transfer, which Ethos-U55 does not have"
        if (is_shram or not config.is_u65) and (area.offset % ALIGNMENT or area.run_bytes % ALIGNMENT):
            yield f"moves {area.span}, which are not aligned to {ALIGNMENT}"


def _find_kernel_violations(architecture: Architecture, kernel: U55Kernel) -> Iterator[str]:
    shape = kernel.shape
    # A built-in activation has the timing of a LUT, but uses no LUT banks.
    if shape.uses_lut and not kernel.output.lut:
        shape = shape._replace(uses_lut=False)
    yield from find_window_violations(shape, kernel.pad_after)
    yield from _find_shape_violations(CONFIGS[architecture.name], shape, kernel.is_padded, kernel.banks)
    yield from find_common_violations(architecture, kernel)
    if shape.op in WEIGHTED:
        yield from _find_weight_violations(CONFIGS[architecture.name], kernel)
    if kernel.ifm2 and kernel.ifm2.dtype != kernel.ifm.dtype:
        yield f"has inputs of types {kernel.ifm.dtype} and {kernel.ifm2.dtype}, which must be equal"
    requantizes = shape.op == Op.AVERAGE_POOL and shape.window == (1, 1)
    if shape.op in (Op.MAX_POOL, Op.AVERAGE_POOL) and not requantizes and kernel.ifm.dtype != kernel.ofm.dtype:
        yield f"pools {kernel.ifm.dtype} into {kernel.ofm.dtype}; only an average of one element may change the type"
    yield from _find_scale_violations(kernel)
    yield from _find_output_violations(kernel)


@functools.lru_cache(maxsize=4096)
def _find_shape_violations(
    config: U55Config, shape: KernelShape, is_padded: bool, banks: ShramPartition
) -> tuple[str, ...]:
    return (*_find_operation_violations(shape, is_padded), *_find_block_violations(config, shape, banks))


def _find_operation_violations(shape: KernelShape, is_padded: bool) -> Iterator[str]:
    height, width = shape.window
    if height > _MAX_WINDOW_HEIGHT or height * width > _MAX_WINDOW_AREA:
        yield f"has a {height}x{width} window; the limits are {_MAX_WINDOW_HEIGHT} rows and {_MAX_WINDOW_AREA} elements"
    if shape.op == Op.AVERAGE_POOL and is_padded and max(shape.window) > SUB_KERNEL_SIZE:
        yield f"pads a {height}x{width} average; the limit is {SUB_KERNEL_SIZE}x{SUB_KERNEL_SIZE}"
    if shape.ifm.element_bytes == 4 and shape.op not in ELEMENTWISE and shape.op != Op.REDUCE_SUM:
        yield "has a 32-bit input"
    if shape.ifm.element_bytes != 4 and shape.op in (Op.CLZ, Op.SHL, Op.SHR):
        yield "needs a 32-bit input"


def _find_block_violations(config: U55Config, shape: KernelShape, banks: ShramPartition) -> Iterator[str]:
    micro_block = config.micro_block._replace(h=1) if shape.ofm.shape.h == 1 else config.micro_block
    if any(size % unit or size > limit for size, unit, limit in zip(shape.block, micro_block, MAX_BLOCK, strict=True)):
        yield f"has block {tuple(shape.block)}, not a multiple of {tuple(micro_block)} up to {tuple(MAX_BLOCK)}"
    required = compute_shram_layout(config, shape)
    if not required.fits:
        yield f"has block {tuple(shape.block)}, which does not fit in the {config.bank_count} banks of SHRAM"
    if shape.op not in ELEMENTWISE:
        fits = required.ifm_end <= banks.ifm_end <= banks.accumulators_start <= required.accumulator_start
    elif shape.ifm2:
        last_start = banks.ifm_end - (required.ifm_end - OUTPUT_BANKS)
        fits = required.ifm_end <= banks.ifm2_start <= last_start and banks.ifm_end <= required.accumulator_start
    else:
        fits = required.ifm_end <= banks.ifm_end <= required.accumulator_start
    if not fits:
        yield f"divides SHRAM as {banks}, but block {tuple(shape.block)} needs {required}"


def _find_weight_violations(config: U55Config, kernel: U55Kernel) -> Iterator[str]:
    if kernel.core_count > config.core_count:
        yield f"runs on {kernel.core_count} cores; {config.name} has {config.core_count}"
    active_cores = min(kernel.core_count, kernel.ofm.shape.c)
    if len(kernel.weights) != active_cores or len(kernel.scales) != active_cores:
        yield f"has {len(kernel.weights)} weight and {len(kernel.scales)} scale streams, not {active_cores} of each"
    if kernel.output.scale:
        yield "has one scale for all channels, which is defined only for kernels without weights"


def _find_scale_violations(kernel: U55Kernel) -> Iterator[str]:
    op, scale, operands = kernel.shape.op, kernel.output.scale, kernel.operands
    if op in _NEVER_SCALED or (op == Op.AVERAGE_POOL and kernel.is_padded):
        if scale not in UNSCALED:
            yield f"has the output scale {scale}, which is not defined for it"
    elif scale is None and op not in WEIGHTED:
        yield "lacks an output scale: only padded average pools and kernels with weights may omit it"
    if scale and scale.shift > _MAX_SHIFT:
        yield f"shifts its output by {scale.shift}; the limit is {_MAX_SHIFT}"
    if operands and op in (Op.ADD, Op.SUB):
        if operands.rescaled > 2:
            yield f"has the undefined operand scaling mode {operands.rescaled}"
        if operands.rescaled and operands.scale_a.shift > _MAX_SHIFT:
            yield f"shifts an operand by {operands.scale_a.shift}; the limit is {_MAX_SHIFT}"
        multipliers = {operands.scale_a.multiplier, operands.scale_b.multiplier, scale.multiplier if scale else 1}
        if kernel.ifm.dtype.itemsize == 4 and (operands.rescaled or multipliers != {1}):
            yield "scales a 32-bit sum, where only a shift is defined"


def _find_output_violations(kernel: U55Kernel) -> Iterator[str]:
    output, ofm_bytes = kernel.output, kernel.ofm.dtype.itemsize
    range_bytes = output.clamp_dtype.itemsize
    if output.function in (ActivationFunction.TANH, ActivationFunction.SIGMOID) and output.clamp_dtype != "<i2":
        yield f"applies the built-in {output.function.name.lower()} to {output.clamp_dtype}, not int16"
    if output.lut and (range_bytes == 4 or output.clamp_dtype == "<u2" or ofm_bytes not in (range_bytes, 4)):
        yield f"looks up {kernel.ofm.dtype} by {output.clamp_dtype}, which no LUT format supports"
