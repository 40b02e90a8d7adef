"""Lists the hardware behaviours that a command stream relies on, from its decoded commands alone."""

import functools
import itertools

from tir_passes.hardware.accelerator import ELEMENTWISE, SUB_KERNEL_SIZE, WEIGHTED, Op, Region
from tvm_npu.conformance import build_conformance_program
from tvm_npu.simulator.commands import UNSCALED, ActivationFunction, Dma, Kernel
from tvm_npu.simulator.decoder import decode_payload
from tvm_npu.simulator.memory import find_overlap


def list_behaviours(program):
    behaviours = set()
    for step in program.npu_steps:
        actions = [command.action for command in decode_payload(step.payload)[1]]
        behaviours.update(*map(_describe_action, actions))
        kernels = (action for action in actions if isinstance(action, Kernel))
        behaviours.update(*itertools.starmap(_describe_dependency, itertools.pairwise(kernels)))
    return behaviours


def find_uncovered_behaviours(program):
    """Return the behaviours of `program` that the conformance firmware for its system does not have."""
    return list_behaviours(program) - _list_covered_behaviours(program.system)


@functools.cache
def _list_covered_behaviours(system):
    return list_behaviours(build_conformance_program(system).program)


def _describe_action(action):
    if isinstance(action, Dma):
        yield f"transfer to {'LUT memory' if action.target.span.region == Region.SHRAM else 'RAM'}"
        if action.run_count > 1:
            yield "indexed transfer" if action.indices else "strided transfer"
    elif isinstance(action, Kernel):
        for position, kernel in enumerate(action.members):
            yield from _describe_arithmetic(kernel)
            yield from _describe_addressing(kernel)
            if position:
                yield from (f"chain of {position + 1}", f"chain from {_get_kind(action.members[0])}")
    else:
        yield action.name


def _get_kind(kernel):
    return "elementwise" if kernel.shape.op in ELEMENTWISE else "weighted" if kernel.shape.op in WEIGHTED else "pooling"


def _describe_arithmetic(kernel):
    shape, output, kind = kernel.shape, kernel.output, _get_kind(kernel)
    op = "dividing average_pool" if shape.op == Op.AVERAGE_POOL and kernel.is_padded else shape.op
    yield f"{op} of {8 * kernel.ifm.dtype.itemsize} to {8 * kernel.ofm.dtype.itemsize} bits"
    operands = getattr(kernel, "operands", None)
    scale_mode = getattr(operands, "rescaled", None) if shape.op in (Op.ADD, Op.SUB) else None
    features = {
        f"{kind} with unsigned IFM": kernel.ifm.dtype.kind == "u",
        f"{kind} with unsigned OFM": kernel.ofm.dtype.kind == "u",
        f"{8 * kernel.ifm.dtype.itemsize}-bit IFM with zero point": kernel.ifm.zero_point,
        f"{8 * kernel.ofm.dtype.itemsize}-bit OFM with zero point": kernel.ofm.zero_point,
        f"{kind} rounding {output.rounding.name}": kernel.scales or output.scale not in UNSCALED or op == Op.SHR,
        f"{output.function.name} of {output.clamp_dtype.itemsize} to {kernel.ofm.dtype.itemsize} bytes": (
            output.function != ActivationFunction.NONE
        ),
        f"{op} with padding": kernel.is_padded,
        f"{op} with stride": max(shape.stride) > 1,
        f"{op} with dilation": max(shape.dilation) > 1,
        f"{op} with sub-kernels": max(shape.window) > SUB_KERNEL_SIZE,
        f"{op} with {shape.upscale.name} upscaling": shape.upscale,
        f"{kind if shape.op in ELEMENTWISE else op} with wide accumulators": shape.has_wide_accumulator,
        f"{'part-kernel' if shape.is_part_kernel_first else 'depth'}-first of {shape.ifm.element_bytes} bytes": op
        == Op.CONV,
        f"weight format {shape.weight_format!r}": shape.weight_format,
        f"{8 * kernel.ifm.dtype.itemsize}-bit operand scaling mode {scale_mode}": scale_mode,
        "unequal operand scales": scale_mode == 0 and operands.scale_a.multiplier != operands.scale_b.multiplier,
    }
    yield from (name for name, is_used in features.items() if is_used)
    for field, value in kernel.describe_operands().items():  # What only this family has.
        word = value.split()[0].strip(",")
        yield f"{field}: {word}" if word.isalpha() else field


def _describe_addressing(kernel):
    for role, feature_map in zip(("OFM", "IFM", "IFM2"), (kernel.ofm, *kernel.inputs), strict=False):
        if not feature_map.ranges:
            continue
        (height, width, _), strides = feature_map.shape, feature_map.strides
        features = {
            "in NHCWB16": feature_map.is_nhcwb16,
            "in the constants": feature_map.region == Region.CONSTANTS,
            "in two tiles": feature_map.top_heights[0] < height,
            "in tiles side by side": feature_map.left_width < width,
            "with a negative row stride": height > 1 and strides.h < 0,
            "with a negative column stride": width > 1 and strides.w < 0,
            "transposed by strides": height > 1 and width > 1 and abs(strides.h) < abs(strides.w),
            "at an unaligned address": feature_map.bases[0] % 16,
            "in place": role != "OFM" and find_overlap(feature_map.ranges, kernel.ofm.ranges),
        }
        if kernel.shape.op in ELEMENTWISE:
            axes = zip("HWC", feature_map.shape, kernel.shape.ofm.shape, strict=True)
            features |= {f"broadcast along {axis}": size < extent for axis, size, extent in axes if role != "OFM"}
        yield from (f"{role} {name}" for name, is_used in features.items() if is_used)
    if kernel.weights:
        yield " and ".join(
            f"{name} in {'the constants' if areas[0].span.region == Region.CONSTANTS else 'RAM'}"
            for name, areas in (("weights", kernel.weights), ("scales", kernel.scales))
        )


def _describe_dependency(previous, kernel):
    if not kernel.block_dependency:
        return
    yield "BLOCKDEP above 0"
    ofm = previous.ofm
    for ifm in kernel.inputs:
        if find_overlap(ifm.ranges, ofm.ranges):
            features = {
                "has other rows": ifm.shape.h != ofm.shape.h,
                "has other channels": ifm.shape.c != ofm.shape.c,
                "has other strides": ifm.strides != ofm.strides,
                "is in two tiles": ifm.top_heights[0] < ifm.shape.h,
                "is written in two tiles": ofm.top_heights[0] < ofm.shape.h,
            }
            yield from (f"BLOCKDEP above 0 for an input that {name}" for name, is_used in features.items() if is_used)
