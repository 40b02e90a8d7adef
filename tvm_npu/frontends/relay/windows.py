"""Converters for Relay's convolution, matrix multiplication, pooling and resizing, in unblocked layouts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.fixed_point import round_half_away
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import NARROW_TYPES, Quantization, Tensor
from relay_patterns.ops.linear.convolution import Conv2d, DepthwiseConv2d, TransposeConv2d
from relay_patterns.ops.linear.matmul import Dense
from relay_patterns.qdq import layers
from relay_patterns.qdq.volumes import build_convolution_3d, build_pool_3d
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.chains import primitives
from tvm_npu.frontends.relay.operation import RelayOp, get_constant_data, register_converter
from tvm_npu.frontends.relay.quantized import dequantize_tensor, quantize_tensor, record_quantization


def _get_padding(op: RelayOp) -> tuple[int, int, int, int]:
    """Return (top, left, bottom, right) from a padding attribute of length 1, 2 or 4."""
    top, left, bottom, right = (op.get_object_attr("padding") * 4)[:4]
    return top, left, bottom, right


def _get_window(op: RelayOp) -> layers.WindowAttrs:
    return layers.WindowAttrs(op.get_object_attr("strides"), op.get_object_attr("dilation") or (1, 1), _get_padding(op))


def _prepare_weights(op: RelayOp, weights: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """Return `weights` (output channels first) minus any per-channel zero points, and the `Weighted` fields."""
    fields: dict[str, Any] = {"dtype": "int64" if op.get_string_attr("out_dtype") == "int64" else "int32"}
    if not op.code.startswith("qnn."):
        if op.get_string_attr("out_dtype") != fields["dtype"]:
            raise Refusal(f"It accumulates in {op.x.dtype}. Give it the out_dtype int32.")
        return weights, fields
    weight_zero_points = op.get_constant_input(3)
    fields["input_zero"] = int(op.get_constant_input(2).item())
    record_quantization(op, op.x, Quantization(float(op.get_constant_input(4).flat[0]), fields["input_zero"]))
    if not np.ptp(weight_zero_points):
        return weights, fields | {"weight_zero": int(weight_zero_points.flat[0])}
    values = get_constant_data(weights) - weight_zero_points.reshape(-1, *[1] * (len(weights.shape) - 1))
    return make_constant(values.astype(np.int16), weights.name), fields


def _get_output_layout(op: RelayOp, name: str) -> str:
    return op.get_text_attr("out_layout") or op.get_text_attr(name)


@register_converter("qnn.conv2d", "nn.conv2d")
def convert_conv2d(op: RelayOp) -> Tensor:
    layout, groups, window = op.get_text_attr("data_layout"), op.get_int_attr("groups"), _get_window(op)
    weights = op.transform_layout(op.inputs[1], op.get_text_attr("kernel_layout"), "OIHW")
    is_depthwise = groups == op.x.shape[layout.index("C")] > 1
    if is_depthwise:  # Axis 1 of the weights may be the depth multiplier.
        weights = op.emit_reshape(weights, (-1, 1, *weights.shape[2:]))
    if op.x.dtype == "float32":
        result = layers.build_convolution(op.qdq, op.transform_layout(op.x, layout, "NCHW"), weights, None, window)
        return op.transform_layout(result, "NCHW", _get_output_layout(op, "data_layout"))
    weights, fields = _prepare_weights(op, op.transform_layout(weights, "OIHW", "OHWI"))
    stride, dilation, padding = window.to_2d()
    operator = (DepthwiseConv2d if is_depthwise else Conv2d)(
        stride=stride, dilation=dilation, padding=padding, **fields
    )
    accumulators = primitives.emit_accumulators(op.graph, operator, op.transform_layout(op.x, layout, "NHWC"), weights)
    return op.transform_layout(accumulators, "NHWC", _get_output_layout(op, "data_layout"))


def _get_channels_first_window(op: RelayOp, layout: str) -> tuple[str, layers.WindowAttrs]:
    """Return the spatial axes of `layout` in the order of the attributes, and the window over them."""
    axes = "".join(axis for axis in "DHW" if axis in layout)
    padding = (op.get_object_attr("padding") * 2 * len(axes))[: 2 * len(axes)]
    return axes, layers.WindowAttrs(
        op.get_object_attr("strides"), op.get_object_attr("dilation") or [1] * len(axes), padding
    )


@register_converter("nn.conv1d", "nn.conv3d", "nn.conv2d_transpose")
def convert_float_convolution(op: RelayOp) -> Tensor:
    layout = op.get_text_attr("data_layout")
    axes, window = _get_channels_first_window(op, layout)
    x, is_transposed = op.transform_layout(op.x, layout, f"NC{axes}"), op.code.endswith("transpose")
    weights = op.transform_layout(
        op.inputs[1], op.get_text_attr("kernel_layout"), ("IO" if is_transposed else "OI") + axes
    )
    if is_transposed:
        extensions = [0] * len(axes) + (op.get_object_attr("output_padding") * len(axes))[: len(axes)]
        window = window._replace(padding=np.subtract(window.padding, extensions).tolist())
        result = layers.build_transposed_convolution(op.qdq, x, weights, None, window, op.get_int_attr("groups"))
    else:
        result = (build_convolution_3d if len(axes) == 3 else layers.build_convolution)(
            op.qdq, x, weights, None, window
        )
    return op.transform_layout(result, f"NC{axes}", _get_output_layout(op, "data_layout"))


@register_converter("nn.max_pool1d", "nn.avg_pool1d", "nn.max_pool3d", "nn.avg_pool3d")
def convert_line_or_volume_pool(op: RelayOp) -> Tensor:
    return _emit_pool(
        op, op.x, op.get_object_attr("pool_size"), _get_channels_first_window(op, op.get_text_attr("layout"))[1]
    )


@register_converter("qnn.conv2d_transpose")
def convert_conv2d_transpose(op: RelayOp) -> Tensor:
    stride, dilation, (top, left, bottom, right) = _get_window(op).to_2d()
    if op.get_int_attr("groups") != 1 or dilation != (1, 1):
        raise Refusal("It has groups or a dilation. Use a transposed convolution without them.")
    extra_rows, extra_columns = (op.get_object_attr("output_padding") * 2)[:2]
    weights, fields = _prepare_weights(op, op.transform_layout(op.inputs[1], op.get_text_attr("kernel_layout"), "OHWI"))
    operator = TransposeConv2d(stride=stride, padding=(top, left, bottom - extra_rows, right - extra_columns), **fields)
    accumulators = primitives.emit_accumulators(
        op.graph, operator, op.transform_layout(op.x, op.get_text_attr("data_layout"), "NHWC"), weights
    )
    return op.transform_layout(accumulators, "NHWC", _get_output_layout(op, "data_layout"))


@register_converter("qnn.dense", "qnn.batch_matmul", "nn.dense", "nn.batch_matmul", "nn.matmul")
def convert_dense(op: RelayOp) -> Tensor:
    x, weights = op.inputs[:2]
    if op.code in ("nn.batch_matmul", "nn.matmul"):
        x = layers.swap_last_axes(op.qdq, x) if op.get_int_attr("transpose_a") else x
        weights = weights if op.get_int_attr("transpose_b") else layers.swap_last_axes(op.qdq, weights)
    if x.dtype == "float32":
        return layers.build_matmul(op.qdq, x, layers.swap_last_axes(op.qdq, weights))
    weights, fields = _prepare_weights(op, weights)
    return primitives.emit_accumulators(op.graph, Dense(**fields), x, weights)


def _emit_pool(op: RelayOp, x: Tensor, size: Sequence[int], window: layers.WindowAttrs) -> Tensor:
    """Emit pooling. If an importer cast the input to int32, pool the original with TFLite's rounding."""
    widening = op.match_producer("cast")
    source = widening.x if widening and x.dtype == "int32" and widening.x.dtype in NARROW_TYPES else x
    options = {
        "ceil_mode": bool(op.get_int_attr("ceil_mode")),
        "counts_padding": bool(op.get_int_attr("count_include_pad")),
    }
    channels_first, build_pool = "NC" + "DHW"[-len(size) :], build_pool_3d if len(size) == 3 else layers.build_pool
    transposed = op.transform_layout(source, op.get_text_attr("layout"), channels_first)
    pooled = build_pool(op.qdq, transposed, size, window, average="avg" in op.code, **options)
    pooled = op.transform_layout(pooled, channels_first, _get_output_layout(op, "layout"))
    return pooled if source is x else primitives.emit_cast(op.graph, pooled, x.dtype)


@register_converter("nn.max_pool2d", "nn.avg_pool2d")
def convert_pool(op: RelayOp) -> Tensor:
    return _emit_pool(op, op.x, op.get_object_attr("pool_size"), _get_window(op))


@register_converter("qnn.avg_pool2d")
def convert_qnn_avg_pool(op: RelayOp) -> Tensor:
    return quantize_tensor(
        op,
        _emit_pool(op, dequantize_tensor(op, op.x, 1), op.get_object_attr("pool_size"), _get_window(op)),
        3,
        op.x.dtype,
    )


@register_converter("nn.global_avg_pool2d", "nn.global_max_pool2d", "nn.adaptive_avg_pool2d", "nn.adaptive_max_pool2d")
def convert_adaptive_pool(op: RelayOp) -> Tensor:
    sizes = _get_spatial_sizes(op)
    output_sizes = ((op.get_object_attr("output_size") or sizes) * 2)[:2] if "adaptive" in op.code else (1, 1)
    if any(size % count for size, count in zip(sizes, output_sizes, strict=True)):
        raise Refusal(
            f"Pooling {sizes} to {output_sizes} takes windows of several sizes. Pool to a divisor of the input."
        )
    window = [size // count for size, count in zip(sizes, output_sizes, strict=True)]
    return _emit_pool(op, op.x, window, layers.WindowAttrs(window, (1, 1), (0, 0, 0, 0)))


def _get_spatial_sizes(op: RelayOp) -> list[int]:
    return [op.x.shape[op.get_text_attr("layout").index(axis)] for axis in "HW"]


@register_converter("image.resize2d", "nn.upsampling")
def convert_resize(op: RelayOp) -> Tensor:
    sizes, layout, method = _get_spatial_sizes(op), op.get_text_attr("layout"), op.get_text_attr("method")
    if op.code == "nn.upsampling":
        output_sizes = [
            int(round_half_away(size * op.get_float_attr(f"scale_{axis}")))
            for size, axis in zip(sizes, "hw", strict=True)
        ]
        coordinate_mode, rounding = "align_corners" if op.get_int_attr("align_corners") else "asymmetric", ""
    else:
        output_sizes, coordinate_mode, rounding = (
            op.get_object_attr("size"),
            op.get_string_attr("coordinate_transformation_mode"),
            op.get_string_attr("rounding_method"),
        )
    is_nearest = method == "nearest_neighbor"
    if not is_nearest and (method not in ("linear", "bilinear") or op.x.dtype != "float32"):
        raise Refusal(f"It is {method} on {op.x.dtype}. Take the nearest value, or interpolate linearly in float32.")
    limits.check_shape(op.graph.name, output_sizes)
    rounding = rounding or ("round" if coordinate_mode == "align_corners" else "floor")
    rounding = "round_prefer_ceil" if rounding == "round" else rounding  # TVM rounds ties away from zero.
    positions = [
        layers.get_tvm_nearest_positions(*pair, coordinate_mode, rounding)
        if is_nearest
        else layers.compute_resize_coordinates(*pair, pair[1] / pair[0], coordinate_mode)
        for pair in zip(sizes, output_sizes, strict=True)
    ]
    resized = layers.build_resize(
        op.qdq, op.transform_layout(op.x, layout, "NCHW"), positions, rounding if is_nearest else None
    )
    return op.transform_layout(resized, "NCHW", layout)
