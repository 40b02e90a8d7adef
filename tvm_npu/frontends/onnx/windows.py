"""Converters for convolution, matrix multiplication, pooling and resizing."""

import math
from collections.abc import Sequence

import numpy as np

from relay_patterns import limits
from relay_patterns.emit.window_axis import compute_same_padding, split_padding
from relay_patterns.ir.tensor import Tensor
from relay_patterns.qdq import layers, volumes
from relay_patterns.qdq.einsum import build_einsum
from relay_patterns.qdq.layers import WindowAttrs
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.onnx.operation import OnnxOp, register_converter

_TIE_TOLERANCE = 1e-6  # ONNX Runtime rounds a position this close to a half as a tie.


def _get_explicit_window(op: OnnxOp) -> WindowAttrs:
    ones = [1] * (len(op.inputs[0].shape) - 2)
    get_attribute = op.attributes.get
    if len(ones) not in (1, 2, 3):
        raise Refusal(f"{op.inputs[0].name!r} has {len(ones)} spatial axes. Use layers with up to three.")
    padding = get_attribute("pads") if get_attribute("auto_pad") != "VALID" else None
    return WindowAttrs(
        get_attribute("strides") or ones, get_attribute("dilations") or ones, padding or [0] * 2 * len(ones)
    )


def _resolve_window(op: OnnxOp, kernel: Sequence[int]) -> WindowAttrs:
    window, mode = _get_explicit_window(op), op.attributes.get("auto_pad", "")
    if not mode.startswith("SAME"):
        return window
    total_padding = compute_same_padding(op.inputs[0].shape[2:], kernel, window.stride, window.dilation)
    return window._replace(padding=split_padding(total_padding, mode == "SAME_UPPER"))


@register_converter("Conv")
def convert_conv(op: OnnxOp) -> Tensor:
    x, weights = op.inputs[:2]
    if x.shape[1] != weights.shape[1] * op.attributes.get("group", 1):
        raise Refusal(f"Weights of shape {weights.shape} do not match input shape {x.shape}. Export it again.")
    return (volumes.build_convolution_3d if len(x.shape) == 5 else layers.build_convolution)(
        op.builder, x, weights, op.get_optional_input(2), _resolve_window(op, weights.shape[2:])
    )


@register_converter("ConvTranspose")
def convert_conv_transpose(op: OnnxOp) -> Tensor:
    x, weights = op.inputs[:2]
    if len(x.shape) > 4:
        raise Refusal(f"{x.name!r} has {len(x.shape) - 2} spatial axes. Transpose-convolve one or two.")
    window, mode, spatial_rank = _get_explicit_window(op), op.attributes.get("auto_pad", ""), len(x.shape) - 2
    output_padding, padding = np.array(op.attributes.get("output_padding", [0] * spatial_rank)), window.padding
    if "output_shape" in op.attributes or mode.startswith("SAME"):
        input_sizes = np.array(x.shape[2:])
        output_sizes = op.attributes.get("output_shape", input_sizes * window.stride)[-spatial_rank:]
        total_padding = (input_sizes - 1) * window.stride + weights.shape[2:] + output_padding - output_sizes
        padding = split_padding(total_padding.clip(0).tolist(), mode == "SAME_UPPER")
        output_padding -= total_padding.clip(None, 0) * ("output_shape" in op.attributes)
    window = window._replace(padding=[*padding[:spatial_rank], *(padding[spatial_rank:] - output_padding).tolist()])
    groups = op.attributes.get("group", 1)
    return layers.build_transposed_convolution(op.builder, x, weights, op.get_optional_input(2), window, groups)


@register_converter("MatMul")
def convert_matmul(op: OnnxOp) -> Tensor:
    return layers.build_matmul(op.builder, *op.inputs)


@register_converter("Einsum")
def convert_einsum(op: OnnxOp) -> Tensor:
    return build_einsum(op.builder, op.attributes["equation"], op.inputs)


@register_converter("Gemm")
def convert_gemm(op: OnnxOp) -> Tensor:
    builder, get_attribute = op.builder, op.attributes.get
    a, b = (
        layers.swap_last_axes(builder, x) if get_attribute(f"trans{operand_name}") else x
        for operand_name, x in zip("AB", op.inputs, strict=False)
    )
    result = layers.build_matmul(builder, a, b)
    if get_attribute("alpha", 1) != 1:
        result = builder.apply_formula("float_mul", result, get_attribute("alpha", 1))
    if bias := op.get_optional_input(2):
        bias = (
            bias
            if get_attribute("beta", 1) == 1
            else builder.apply_formula("float_mul", bias, get_attribute("beta", 1))
        )
        result = builder.apply_formula("float_add", result, bias)
    return result


@register_converter("MaxPool", "AveragePool")
def convert_pool(op: OnnxOp) -> Tensor:
    size = op.attributes["kernel_shape"]
    return (volumes.build_pool_3d if len(size) == 3 else layers.build_pool)(
        op.builder,
        op.inputs[0],
        size,
        _resolve_window(op, size),
        average=op.code == "AveragePool",
        ceil_mode=bool(op.attributes.get("ceil_mode")),
        counts_padding=bool(op.attributes.get("count_include_pad")),
    )


def _get_resize_positions(op: OnnxOp, size: int, resized: int, scale: float) -> Array:
    """The input position of each output along one axis, as ONNX Runtime computes it."""
    get_attribute, is_old = op.attributes.get, op.opset < 11
    convention = "asymmetric" if is_old else get_attribute("coordinate_transformation_mode", "half_pixel")
    positions = layers.compute_resize_coordinates(size, resized, scale, convention)
    if scale == 1:
        return np.arange(size, dtype=np.float32)
    if get_attribute("mode", "nearest") != "nearest":
        return positions
    if is_old:  # Opset 10 rounds up on each axis that shrinks, and down on the others.
        return np.ceil(positions) if scale < 1 else positions
    ties = np.floor(positions) + 0.5
    return np.where(np.abs(positions - ties) <= _TIE_TOLERANCE, ties, positions)


@register_converter("Resize")
def convert_resize(op: OnnxOp) -> Tensor:
    x, get_attribute, is_opset_10 = op.inputs[0], op.attributes.get, op.opset < 11
    mode = get_attribute("mode", "nearest")
    if (
        mode not in ("nearest", "linear")
        or get_attribute("antialias")
        or get_attribute("keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        raise Refusal("Only plain nearest and linear resizing is supported. Use one of those, without antialiasing.")
    axes = [x.normalize_axis(axis) for axis in get_attribute("axes", range(len(x.shape)))]
    shape, scales = list(x.shape), [1.0] * len(x.shape)
    if sizes := op.get_parameter("sizes", 3):
        for axis, size in zip(axes, sizes, strict=True):
            shape[axis], scales[axis] = size, size / shape[axis]
    else:
        for axis, scale in zip(axes, op.get_constant_input(1 if is_opset_10 else 2), strict=True):
            if not 0 < scale <= limits.MAX_RESIZED_EXTENT:
                raise Refusal(
                    f"It resizes by {scale:.3g}. Use a positive factor of at most {limits.MAX_RESIZED_EXTENT:,}."
                )
            shape[axis], scales[axis] = math.floor(np.float32(shape[axis]) * scale), float(scale)
    limits.check_shape(op.builder.name, shape)
    is_nhwc = len(shape) == 4 and scales[1] != 1 == scales[3]
    order = (0, 3, 1, 2) if is_nhwc else range(len(shape))
    if any(scales[axis] != 1 for axis in order[:2]):
        raise Refusal(f"It resizes {list(x.shape)} to {shape}. Resize only the height and the width.")
    if tuple(shape) == x.shape:  # ONNX Runtime copies the input, even if a scale is not 1.
        scales = [1.0] * len(shape)
    positions = [_get_resize_positions(op, x.shape[axis], shape[axis], scales[axis]) for axis in order[2:]]
    rounding = "floor" if is_opset_10 else get_attribute("nearest_mode", "round_prefer_floor")
    x = layers.build_transpose(op.builder, x, order)
    result = layers.build_resize(op.builder, x, positions, rounding if mode == "nearest" else None)
    return layers.build_transpose(op.builder, result, (0, 2, 3, 1)) if is_nhwc else result
