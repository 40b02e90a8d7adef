"""The limits of Ethos-U85 on a single command or chain. They exclude all that Vela never emits for it."""

import functools
import math
from collections.abc import Iterator

from tir_passes.hardware.accelerator import (
    ALIGNMENT,
    BRICK_DEPTH,
    SUB_KERNEL_SIZE,
    WEIGHTED,
    Op,
    Region,
    Shape,
    WeightFormat,
)
from tir_passes.hardware.architecture import Architecture
from tir_passes.hardware.kernel_shape import KernelShape
from tir_passes.hardware.u85.blocks import fits_buffers, get_max_resize_width, get_valid_micro_blocks
from tir_passes.hardware.u85.config import MAX_BLOCK, MAX_CHAIN_LENGTH, U85Config
from tir_passes.support.integer_math import round_up
from tvm_npu.simulator.commands import Dma, RoundingMode, Scale
from tvm_npu.simulator.limits import find_common_violations, find_window_violations
from tvm_npu.simulator.u85.executor import RESULT_SHIFT
from tvm_npu.simulator.u85.kernel import IDENTITY_ORDER, AccumulatorSource, Resize, U85Kernel

_SCALE_RECORD_BYTES = 10
_MAX_ARGMAX_EXTENT = 1 << 15
_MAX_RESIZE_UNIT = 2048
_CHAIN_BUFFER_COUNT = 3
_MAX_CHAIN_INPUTS = 3  # In memory.
_ELEMENTWISE_ORDERS = (IDENTITY_ORDER, (0, 2, 1), (2, 0, 1))
_TAKES_32BIT_IFM = frozenset({Op.REDUCE_SUM, Op.MAX_POOL, Op.MIN_POOL})
_UNSCALED_INPUTS = frozenset({Op.MUL, Op.DIV, Op.SHL, Op.SHR, Op.LSR, Op.CLZ})
_UNSCALED_OUTPUT = frozenset({Op.DIV, Op.SHL, Op.SHR, Op.LSR})
_PER_CHANNEL_POOLING = frozenset({Op.AVERAGE_POOL, Op.COPY_ACCUMULATORS})


def find_violations(architecture: Architecture, action: U85Kernel | Dma) -> Iterator[str]:
    if isinstance(action, Dma):
        yield from _find_dma_violations(action)
        return
    for member in action.members:
        context = f"has a chained {member.name} that " if member.producers else ""
        yield from (context + violation for violation in _find_kernel_violations(architecture, member))


def _find_kernel_violations(architecture: Architecture, kernel: U85Kernel) -> Iterator[str]:
    yield from find_window_violations(kernel.shape, kernel.pad_after)
    yield from find_common_violations(architecture, kernel)
    yield from _find_type_violations(kernel)
    yield from _find_layout_violations(kernel)
    yield from _find_operation_violations(kernel)
    yield from _find_accumulator_violations(kernel)
    yield from _find_scale_violations(kernel)
    if kernel.shape.op in WEIGHTED:
        yield from _find_weight_violations(kernel)
    if kernel.resize:
        yield from _find_resize_violations(kernel, kernel.resize)
    if kernel.is_chained or kernel.producers or kernel.operands:
        yield from _find_chain_violations(kernel)
    if not kernel.producers:  # Later members of a chain have the blocks of the first.
        yield from _find_block_violations(kernel.config, kernel.shape, kernel.has_output)


def _find_dma_violations(dma: Dma) -> Iterator[str]:
    source, target = dma.source, dma.target
    if source.span.region == Region.SHRAM:
        yield "reads the LUT memory"
    if target.span.region == Region.SHRAM and (target.counts or target.offset % ALIGNMENT or target.size % ALIGNMENT):
        yield f"loads a LUT into {target.span}, which are not contiguous and aligned to {ALIGNMENT}"
    if min((*source.strides, *target.strides), default=0) < 0:
        yield f"has a negative stride: {source.strides} in the source and {target.strides} in the target"
    if dma.indices and any(value % 4 for value in (dma.indices.area.offset, *dma.indices.area.strides)):
        yield f"reads indices from {dma.indices.area.span}, which are not aligned to 4"


def _find_type_violations(kernel: U85Kernel) -> Iterator[str]:
    op, ifm, ifm2, ofm = kernel.shape.op, kernel.ifm, kernel.ifm2, kernel.ofm
    max_ifm_bytes = 8 if op == Op.COPY_ACCUMULATORS else 4 if kernel.operands or op in _TAKES_32BIT_IFM else 2
    if ifm.dtype.itemsize > max_ifm_bytes:
        yield f"has a {8 * ifm.dtype.itemsize}-bit input"
    if op == Op.CLZ and ifm.dtype.itemsize != 4:
        yield "needs a 32-bit input"
    if ifm2 and kernel.accumulator_source != AccumulatorSource.IFM2 and ifm2.dtype.itemsize != ifm.dtype.itemsize:
        yield f"has inputs of types {ifm.dtype} and {ifm2.dtype}, which must have the same width"
    for name, feature_map in (("IFM", ifm), ("IFM2", ifm2), ("OFM", ofm)):
        if feature_map and feature_map.zero_point:
            dtype, zero_point = feature_map.dtype, feature_map.zero_point
            has_8bit_range = dtype.itemsize == 1 or name == "OFM"
            is_8bit = zero_point in (range(-128, 128) if dtype.kind == "i" else range(256))
            if not (has_8bit_range and is_8bit) and (dtype.name, zero_point) != ("uint16", 32768):
                yield f"has the zero point {zero_point} for its {dtype} {name}"


def _find_layout_violations(kernel: U85Kernel) -> Iterator[str]:
    shape, reversed_axis = kernel.shape, kernel.shape.reversed_axis
    for name, feature_map in (("IFM", kernel.ifm), ("IFM2", kernel.ifm2), ("OFM", kernel.ofm)):
        if feature_map and min(feature_map.strides) < 0:
            yield f"has the negative {name} strides {tuple(feature_map.strides)}"
    if shape.upscale:
        yield "upscales its input, where Vela uses a resize kernel"
    if reversed_axis is not None and (kernel.operands or shape.ofm_order != IDENTITY_ORDER):
        yield "reverses its OFM, which an elementwise or transposing kernel cannot do"
    if reversed_axis == 2 and shape.block.c > BRICK_DEPTH:
        yield f"reverses its channels with block depth {shape.block.c}; the limit is {BRICK_DEPTH}"
    if shape.ofm_order != IDENTITY_ORDER and (
        kernel.resize
        or kernel.ofm.dtype.itemsize == 8
        or (kernel.operands and shape.ofm_order not in _ELEMENTWISE_ORDERS)
    ):
        yield f"stores its {kernel.ofm.dtype} OFM in the axis order {shape.ofm_order}, which is not defined for it"


def _find_operation_violations(kernel: U85Kernel) -> Iterator[str]:
    shape, op = kernel.shape, kernel.shape.op
    if kernel.is_average and max(shape.window) > SUB_KERNEL_SIZE:
        yield f"averages a window of {shape.window}; the limit is {SUB_KERNEL_SIZE}x{SUB_KERNEL_SIZE}"
    is_unit_window = shape.window == shape.stride == (1, 1) and not kernel.is_padded
    if op in (Op.MATMUL, Op.COPY_ACCUMULATORS) and not is_unit_window:
        yield f"has window {shape.window} and stride {shape.stride}, but needs 1x1 without padding"
    if op == Op.MATMUL and shape.ofm.shape.h > 1:
        yield f"has {shape.ofm.shape.h} OFM rows; Vela's matrix products have one"
    if op == Op.MATMUL and (shape.is_part_kernel_first or shape.weight_format):
        yield "needs depth-first traversal and the standard weight format"
    if op not in WEIGHTED and shape.dilation != (1, 1):
        yield f"has dilation {shape.dilation} without weights"
    if op in (Op.ARGMAX_X, Op.ARGMAX_Y):
        axis = int(op == Op.ARGMAX_X)
        spans_axis = shape.ofm.shape[axis] == shape.window[1 - axis] == 1 and shape.stride == (1, 1)
        if not spans_axis or kernel.is_padded or shape.window[axis] > _MAX_ARGMAX_EXTENT:
            yield f"has window {shape.window}, which must span exactly one axis of up to {_MAX_ARGMAX_EXTENT} elements"
        if kernel.ofm.dtype.itemsize < 4:
            yield f"writes {kernel.ofm.dtype} indices, not int32 or int64"
    if len(kernel.operands) == 2 and all(operand.scalar is not None for operand in kernel.operands):
        yield "has two scalar inputs, but there is only one OP_SCALAR"


def _find_accumulator_violations(kernel: U85Kernel) -> Iterator[str]:
    shape, source = kernel.shape, kernel.accumulator_source
    is_partial = source != AccumulatorSource.ZERO or not kernel.has_output
    if is_partial and (kernel.operands or kernel.resize or kernel.is_average or shape.op in (Op.ARGMAX_X, Op.ARGMAX_Y)):
        yield "loads or keeps accumulators, which is not defined for it"
    if (source == AccumulatorSource.RETAINED or not kernel.has_output) and any(
        extent > size for extent, size in zip(shape.ofm.shape, shape.block, strict=True)
    ):
        yield f"keeps the accumulators of a {tuple(shape.ofm.shape)} OFM, more than its block {tuple(shape.block)}"
    if source == AccumulatorSource.IFM2:
        dtype = (kernel.ifm2 or kernel.ifm).dtype
        if shape.op == Op.MATMUL or dtype.itemsize != (8 if shape.has_wide_accumulator else 4):
            yield f"cannot load its accumulators from an IFM2 of {dtype}"
    elif shape.op == Op.COPY_ACCUMULATORS:
        yield "needs IFM2 as the source of its accumulators"
    if shape.op == Op.REDUCE_SUM and shape.has_wide_accumulator:
        yield "needs 32-bit accumulators"


def _find_scale_violations(kernel: U85Kernel) -> Iterator[str]:
    op, scale, rounding = kernel.shape.op, kernel.output.scale, kernel.output.rounding
    if (op in _UNSCALED_INPUTS or kernel.ifm.dtype.itemsize == 4 or kernel.ifm.dtype == "<u2") and not all(
        operand_scale.is_identity for operand_scale in kernel.operand_scales
    ):
        yield f"scales its {kernel.ifm.dtype} inputs, which is not defined for it"
    if scale is None:
        yield from _find_scale_stream_violations(kernel)
    elif op in WEIGHTED:
        yield "has one scale for all channels, which is defined only for kernels without weights"
    elif (op in _UNSCALED_OUTPUT or kernel.is_average) and scale.multiplier != 1 << scale.shift:
        yield f"has the output scale {scale}, which is not defined for it"
    if kernel.is_average and rounding != RoundingMode.NATURAL:
        yield f"rounds an average in mode {rounding.name}, not NATURAL"
    if op in (Op.ARGMAX_X, Op.ARGMAX_Y) and (scale, rounding) != (Scale(1, RESULT_SHIFT), RoundingMode.FLOOR):
        yield f"has {scale} in mode {rounding.name}, but needs a shift of {RESULT_SHIFT} in mode FLOOR"


def _find_scale_stream_violations(kernel: U85Kernel) -> Iterator[str]:
    shape = kernel.shape
    if kernel.is_average or shape.op not in WEIGHTED | _PER_CHANNEL_POOLING:
        yield "has a scale for each channel, which is not defined for it"
    required = _SCALE_RECORD_BYTES * round_up(shape.ofm.shape.c, round_up(kernel.micro_block.c, BRICK_DEPTH))
    if (actual := sum(area.size for area in kernel.scales)) != required:
        yield f"needs {required} bytes of scales but has {actual}"


def _find_weight_violations(kernel: U85Kernel) -> Iterator[str]:
    shape = kernel.shape
    if shape.op == Op.DEPTHWISE and shape.weight_format:
        yield "has fast or sparse weights, which a depthwise kernel cannot have"
    required = 1 if WeightFormat.FAST in shape.weight_format else kernel.config.decoder_count
    if len(kernel.weights) != required:
        yield f"has {len(kernel.weights)} weight streams, not {required}"


def _find_resize_violations(kernel: U85Kernel, resize: Resize) -> Iterator[str]:
    block, scale = kernel.shape.block, kernel.output.scale
    for (unit, step, offset, block_step), block_extent in zip(resize.axes, block, strict=False):
        if unit > _MAX_RESIZE_UNIT or not -unit <= offset < unit or not step:
            yield f"resizes by {unit}/{step} at offset {offset}, but needs -n <= offset < n <= {_MAX_RESIZE_UNIT}"
            return
        if block_step != step * (block_extent - 1):
            yield f"has the block step {block_step}/{unit}, but its block spans {step * (block_extent - 1)}/{unit}"
    max_width = get_max_resize_width(kernel.config, kernel.shape)
    if block.h != 1 or block.w > max_width or block.c > BRICK_DEPTH:
        yield f"has block {tuple(block)}; the limit for its resize is {(1, max_width, BRICK_DEPTH)}"
    if scale and (scale.multiplier != 1 or scale.shift < RESULT_SHIFT):
        yield f"has the output scale {scale}, but needs a shift of at least {RESULT_SHIFT} and no multiplier"


def _find_chain_violations(kernel: U85Kernel) -> Iterator[str]:
    chain = (*kernel.producers, kernel)
    head = chain[0]
    if len(chain) > MAX_CHAIN_LENGTH:
        yield f"is member {len(chain)} of a chain; the limit is {MAX_CHAIN_LENGTH}"
    if (count := sum(x.is_in_memory for member in chain for x in member.inputs)) > _MAX_CHAIN_INPUTS:
        yield f"gives its chain {count} inputs in memory; the limit is {_MAX_CHAIN_INPUTS}"
    if (kernel.is_chained or kernel.producers) and (
        kernel.is_reordered or head.resize or head.shape.op == Op.COPY_ACCUMULATORS
    ):
        yield "is in a chain, which cannot resize, transpose, reverse or copy accumulators"
    current, first = (
        (x.shape.ofm.shape, x.shape.block, x.shape.micro_block, x.block_dependency) for x in (kernel, head)
    )
    if current != first:
        yield f"has the OFM shape, block, micro-block and BLOCKDEP {current}, but its chain has {first}"
    if kernel.chain_buffer is not None and (
        kernel.chain_buffer >= _CHAIN_BUFFER_COUNT or kernel.chain_buffer in [x.chain_buffer for x in kernel.producers]
    ):
        yield f"writes chain buffer {kernel.chain_buffer}, which is not an unused one of the {_CHAIN_BUFFER_COUNT}"
    # Each member reads the output of the one before it, once.
    actual = [
        (operand.chain_buffer, feature_map.shape, feature_map.dtype.itemsize)
        for operand, feature_map in zip(kernel.operands, kernel.inputs, strict=False)
        if operand.chain_buffer is not None
    ]
    expected = [(x.chain_buffer, x.ofm.shape, x.ofm.dtype.itemsize) for x in kernel.producers[-1:]]
    if actual != expected:
        yield f"reads the (chain buffer, shape, element bytes) {actual}, but the previous kernel wrote {expected}"


@functools.lru_cache(maxsize=4096)
def _find_block_violations(config: U85Config, shape: KernelShape, has_output: bool) -> tuple[str, ...]:
    block, micro_block, violations = shape.block, shape.micro_block, []
    assert micro_block
    restores_accumulators = shape.op == Op.COPY_ACCUMULATORS and not has_output  # For a kernel of any kind.
    if not restores_accumulators and micro_block not in get_valid_micro_blocks(config, shape):
        violations.append(f"has micro-block {tuple(micro_block)}, which is not defined for it")
    units = [micro_block.h, micro_block.w, BRICK_DEPTH]
    if shape.op in (Op.CONV, Op.MATMUL):  # Only these can have a depth other than 16 as the unit.
        units[2] = micro_block.c if block.c >= shape.ofm.shape.c else max(micro_block.c, BRICK_DEPTH)
    elif block.c >= shape.ofm.shape.c:
        units[2] = min(micro_block.c, BRICK_DEPTH)
    if shape.ofm.is_nhcwb16 and shape.ofm_order[2] != 2:
        units[shape.ofm_order[2]] = BRICK_DEPTH
    if shape.op != Op.RESIZE and any(size % unit for size, unit in zip(block, units, strict=True)):
        violations.append(f"has block {tuple(block)}, not a multiple of {tuple(units)}")
    if any(block[axis] > limit for axis, limit in zip(shape.ofm_order, MAX_BLOCK, strict=True)):
        violations.append(f"has block {tuple(block)}, which exceeds {tuple(MAX_BLOCK)} as it is stored")
    if not _fits_buffers(config, shape, micro_block):
        violations.append(f"has block {tuple(block)}, which does not fit in the input buffer or the accumulators")
    return tuple(violations)


def _fits_buffers(config: U85Config, shape: KernelShape, micro_block: Shape) -> bool:
    """For depthwise and pooling kernels, Vela relies on the padding of a block taking no space in the input buffer."""
    if fits_buffers(config, shape, micro_block):
        return True
    ifm_bytes = math.prod(shape.ifm.shape) * shape.ifm.element_bytes
    accumulator_bytes = math.prod(shape.block) * (8 if shape.has_wide_accumulator else 4)
    is_small = ifm_bytes <= config.ifm_buffer_bytes and accumulator_bytes <= config.accumulator_bytes
    return is_small and shape.op not in (Op.CONV, Op.MATMUL)
