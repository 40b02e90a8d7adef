"""Converters for resizing. Source coordinates use the arithmetic of TFLite's kernels."""

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.fixed_point import round_half_away
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.float_ops import FloatResizeBilinear
from relay_patterns.ops.sampling.resize import ResizeBilinear, ResizeNearest
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite.operation import TfliteOp, register_converter, register_float_converter

FIXED_POINT_ONE = 1024  # The int8 and int16 bilinear kernels use coordinates with 10 fractional bits.
EXACT_FLOAT_DENOMINATOR = (
    256  # With this coordinate denominator, every product in the uint8 kernel is exact in float32.
)


@register_converter("RESIZE_NEAREST_NEIGHBOR")
def convert_resize_nearest(op: TfliteOp) -> Tensor:
    def compute_indices(size: int, resized: int) -> Tensor:
        positions = _compute_float_positions(op, size, resized)
        rounded = round_half_away(positions) if op.options.alignCorners else np.floor(positions)
        return make_constant(np.minimum(rounded, size - 1).astype(np.int32), "indices")

    return op.add_node(ResizeNearest(), op.inputs[0], *(compute_indices(*sizes) for sizes in _get_spatial_sizes(op)))


@register_converter("RESIZE_BILINEAR")
def convert_resize_bilinear(op: TfliteOp) -> Tensor:
    x, half_pixel_centers = op.inputs[0], op.options.halfPixelCenters

    def compute_fixed_positions(size: int, resized: int) -> Array:
        numerator, denominator = _get_resize_ratio(op, size, resized)
        step = (FIXED_POINT_ONE * numerator + denominator // 2) // denominator
        positions = np.arange(resized) * step + (step // 2 - FIXED_POINT_ONE // 2 if half_pixel_centers else 0)
        return np.clip(positions, 0, (size - 1) * FIXED_POINT_ONE).astype(np.int32)

    if x.dtype != "uint8":
        return op.add_node(
            ResizeBilinear((FIXED_POINT_ONE, FIXED_POINT_ONE)),
            x,
            *(make_constant(compute_fixed_positions(*sizes), "positions") for sizes in _get_spatial_sizes(op)),
        )
    axes = _compute_bilinear_positions(op)
    if any((positions * EXACT_FLOAT_DENOMINATOR % 1).any() for positions in axes):
        return op.add_node(ResizeBilinear(), x, *(make_constant(positions, "positions") for positions in axes))
    fixed_positions = (
        make_constant((positions * EXACT_FLOAT_DENOMINATOR).astype(np.int32), "positions") for positions in axes
    )
    return op.add_node(ResizeBilinear((EXACT_FLOAT_DENOMINATOR, EXACT_FLOAT_DENOMINATOR)), x, *fixed_positions)


@register_float_converter("RESIZE_BILINEAR")
def convert_float_resize_bilinear(op: TfliteOp) -> Tensor:
    positions = (make_constant(axis, "positions") for axis in _compute_bilinear_positions(op))
    return op.add_node(FloatResizeBilinear(), op.inputs[0], *positions)


def _compute_bilinear_positions(op: TfliteOp) -> list[Array]:
    offset = np.float32(0.5 if op.options.halfPixelCenters else 0)
    return [
        np.clip(_compute_float_positions(op, size, resized) - offset, 0, size - 1)
        for size, resized in _get_spatial_sizes(op)
    ]


def _get_spatial_sizes(op: TfliteOp) -> list[tuple[int, int]]:
    """Return (input size, output size) for the height and for the width."""
    x, size = op.inputs
    if size.data is None:
        raise Refusal("The output's size is computed at run time. Export the model with a constant size.")
    output_sizes = size.data.reshape(-1).tolist()
    if min(output_sizes) < 1:
        raise Refusal(f"The output's size is {output_sizes}. Export the model with a positive one.")
    limits.check_shape(op.outputs[0].name, (x.shape[0], *output_sizes, x.shape[-1]))
    return list(zip(x.shape[1:3], output_sizes, strict=True))


def _get_resize_ratio(op: TfliteOp, input_size: int, output_size: int) -> tuple[int, int]:
    return (
        (input_size - 1, output_size - 1) if op.options.alignCorners and output_size > 1 else (input_size, output_size)
    )


def _compute_float_positions(op: TfliteOp, input_size: int, output_size: int) -> Array:
    numerator, denominator = _get_resize_ratio(op, input_size, output_size)
    centres = np.arange(output_size, dtype=np.float32) + np.float32(0.5 if op.options.halfPixelCenters else 0)
    return centres * (np.float32(numerator) / np.float32(denominator))
