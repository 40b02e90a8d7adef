"""The limits on a single kernel that all NPU families have."""

from collections.abc import Iterator

from tir_passes.hardware.accelerator import ALIGNMENT, Op
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.kernel_shape import KernelShape
from tvm_npu.simulator.commands import Kernel
from tvm_npu.simulator.memory import FeatureMap

_MAX_STRIDE = 3
_MAX_PAD_BEFORE, _MAX_PAD_AFTER = 127, 128


def find_window_violations(shape: KernelShape, pad_after: tuple[int, int]) -> Iterator[str]:
    (height, width), padding = shape.window, (*shape.pad_before, *pad_after)
    if max(shape.stride) > _MAX_STRIDE:
        yield f"has stride {shape.stride}; the limit is {_MAX_STRIDE}"
    if (height - 1) % shape.dilation[0] or (width - 1) % shape.dilation[1]:
        yield f"has a {height}x{width} window, which dilation {shape.dilation} cannot give"
    if max(shape.pad_before) > _MAX_PAD_BEFORE or max(pad_after) > _MAX_PAD_AFTER:
        yield f"has padding {padding}; the limits are {_MAX_PAD_BEFORE} before and {_MAX_PAD_AFTER} after"
    if shape.op == Op.REDUCE_SUM and shape.ofm.shape.c != 1:
        yield f"sums into {shape.ofm.shape.c} channels, not one"


def find_common_violations(architecture: Architecture, kernel: Kernel) -> Iterator[str]:
    output, max_block_dependency = kernel.output, architecture.limits.max_block_dependency
    for name, feature_map in (("IFM", kernel.ifm), ("IFM2", kernel.ifm2), ("OFM", kernel.ofm)):
        if feature_map and not _is_aligned(feature_map):
            yield f"has a misaligned {name}: bases {feature_map.bases}, strides {tuple(feature_map.strides)}"
    for area in kernel.weights + kernel.scales:
        if area.offset % ALIGNMENT or area.run_bytes % ALIGNMENT:
            yield f"reads weights or scales from {area.span}, which are not aligned to {ALIGNMENT}"
    if kernel.block_dependency > max_block_dependency:
        yield f"has BLOCKDEP {kernel.block_dependency}; the limit is {max_block_dependency}"
    if output.clamp and output.clamp[0] > output.clamp[1]:
        yield "clamps to the empty range {} to {}".format(*output.clamp)
    if output.lut and output.lut.span.end > architecture.lut_memory.end:
        yield f"has a LUT that ends beyond SHRAM, at {output.lut.span}"


def _is_aligned(feature_map: FeatureMap) -> bool:
    multiple = ALIGNMENT if feature_map.is_nhcwb16 else feature_map.dtype.itemsize
    return not any(value % multiple for area in feature_map.ranges for value in (area.offset, *area.strides))
