"""The division of a kernel into jobs. A job covers one OFM block, one IFM depth block and one sub-kernel."""

from collections.abc import Iterator

from tir_passes.hardware.accelerator import SUB_KERNEL_SIZE, Shape
from tir_passes.hardware.kernel_shape import KernelShape
from tir_passes.support.integer_math import ceil_div
from tvm_npu.simulator.memory import Box


def split_axis(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def iterate_blocks(shape: Shape, block: Shape, reverse: bool = False) -> Iterator[Box]:
    """Yield the OFM blocks in execution order: depth first, then width, then height."""
    rows, columns, depths = (
        range(0, size, step)[:: -1 if reverse else 1] for size, step in zip(shape, block, strict=True)
    )
    for y in rows:
        for x in columns:
            for c in depths:
                yield (
                    slice(y, min(y + block.h, shape.h)),
                    slice(x, min(x + block.w, shape.w)),
                    slice(c, min(c + block.c, shape.c)),
                )


def iterate_operand_blocks(shape: KernelShape, operand_shape: Shape) -> Iterator[Box]:
    """Yield the box that each OFM block reads of an operand that is broadcast to the OFM's shape."""
    for box in iterate_blocks(shape.ofm.shape, shape.block):
        rows, columns, channels = (
            part if size > 1 else slice(0, 1) for part, size in zip(box, operand_shape, strict=True)
        )
        yield rows, columns, channels


def list_sub_kernel_inputs(shape: KernelShape, axis: int, block: slice) -> list[slice]:
    """Return the IFM slice along `axis` that each sub-kernel reads for the OFM slice `block`."""
    factor, stride, window = 2 if shape.upscale else 1, shape.stride[axis], shape.window[axis]
    inputs = []
    for taps in split_axis(window, SUB_KERNEL_SIZE):
        low = block.start * stride + taps.start - shape.pad_before[axis]
        high = (block.stop - 1) * stride + taps.stop - shape.pad_before[axis]
        inputs.append(slice(max(low // factor, 0), min(ceil_div(high, factor), shape.ifm.shape[axis])))
    return inputs
