"""Converts the standard operators of a quantized Relax module with a `QdqBuilder`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax
from tvm.relax.dpl import is_op, rewrite_call, wildcard

from relay_patterns.ir.tensor import NARROW_TYPES, Tensor
from relay_patterns.ops.cpu.float_windows import FloatSum
from relay_patterns.ops.layout import Slice
from relay_patterns.ops.reductions.reduction import ReduceMax, ReduceMin
from relay_patterns.qdq import formulas, layers
from relay_patterns.qdq.builder import QdqBuilder
from relay_patterns.qdq.layers import WindowAttrs
from relay_patterns.shapes import align_to_axis
from tir_passes.support.errors import Refusal


class RelaxCall(NamedTuple):
    builder: QdqBuilder
    name: str  # The operator's name without "relax.".
    inputs: list[Tensor]
    literals: list[Any]  # The non-tensor arguments.
    attrs: Any


Converter = Callable[[RelaxCall], Tensor | list[Tensor] | None]  # None falls back to TVM's legalization.
_CONVERTERS: dict[str, tuple[Converter, Sequence[str]]] = {}
_FORMULAS = formulas.UNARY_FORMULAS | {
    **{name: f"float_{name}" for name in ("maximum", "minimum", "rsqrt", "square")},
    "add": "float_add",
    "subtract": "float_sub",
    "multiply": "float_mul",
    "divide": "div",
    "negative": "float_neg",
    "power": "float_pow",
    "nn.gelu": "float_gelu",
    "nn.gelu_tanh": "float_gelu_tanh",
}


def is_quantized(mod: tvm.IRModule) -> bool:
    functions = (function for function in mod.functions.values() if isinstance(function, relax.Function))
    values = (
        binding.value
        for relax_function in functions
        for block in relax_function.body.blocks
        for binding in block.bindings
    )
    return any(
        getattr(getattr(value, "op", None), "name", None) in ("relax.quantize", "relax.dequantize") for value in values
    )


def remove_avg_pool_casts(function: relax.Function) -> relax.Function:
    """Remove the int32 casts that TVM's TFLite importer puts around average pools; the NPU needs none."""
    x = wildcard()
    pool = is_op("relax.nn.avg_pool2d")(is_op("relax.astype")(x).has_dtype("int32"))

    def remove_casts(call: relax.Call, matches: Any) -> relax.Expr:
        is_round_trip = str(matches[x].ty.dtype) == str(call.ty.dtype) in NARROW_TYPES
        return relax.Call(matches[pool].op, [matches[x]], matches[pool].attrs) if is_round_trip else call

    return rewrite_call(is_op("relax.astype")(pool), remove_casts, function)


def convert_call(
    builder: QdqBuilder, call: relax.Call, read_argument: Callable[[relax.Expr], Any]
) -> Tensor | list[Tensor] | None:
    """Convert `call`, or return None if no converter supports it."""
    name = call.op.name.removeprefix("relax.")
    if name not in _CONVERTERS:
        return None
    converter, dtypes = _CONVERTERS[name]
    inputs = [read_argument(arg) for arg in call.args if isinstance(arg.ty, relax.TensorType)]
    if inputs[0].dtype not in dtypes:
        return None
    try:
        literals = [_to_literal(arg) for arg in call.args if not isinstance(arg.ty, relax.TensorType)]
        result = converter(RelaxCall(builder, name, inputs, literals, call.attrs))
    except Refusal:
        return None
    if isinstance(result, Tensor) and (result.shape, result.dtype) != (
        _to_ints(call.ty.shape.values),
        str(call.ty.dtype),
    ):
        return None
    return result


def _to_literal(arg: relax.Expr) -> Any:
    if isinstance(arg, tvm.tirx.IntImm | tvm.tirx.FloatImm):
        return arg.value
    if isinstance(arg, relax.Tuple | relax.ShapeExpr):
        return [_to_literal(item) for item in (arg.fields if isinstance(arg, relax.Tuple) else arg.values)]
    raise Refusal("An argument is computed at run time.")


def _to_ints(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values))


def _register_converter(*names: str, integers: Sequence[str] = ()) -> Callable[[Converter], Converter]:
    def register_function(converter: Converter) -> Converter:
        _CONVERTERS.update(dict.fromkeys(names, (converter, ("float32", *integers))))
        return converter

    return register_function


@_register_converter("quantize", "dequantize", integers=(*NARROW_TYPES, "int32"))
def _convert_quantize_dequantize(call: RelaxCall) -> Tensor | None:
    x, scale, zero_point = call.inputs
    if scale.data is None or zero_point.data is None or scale.dtype != "float32" or "int" not in zero_point.dtype:
        return None

    scales, zero_points = (
        align_to_axis(values, call.attrs.axis, len(x.shape)) for values in (scale.data, zero_point.data)
    )
    if call.name == "dequantize":
        return call.builder.dequantize_tensor(x, scales, zero_points) if "int" in x.dtype else None
    dtype = str(call.attrs.out_dtype)
    return call.builder.quantize_tensor(x, scales, zero_points, dtype) if dtype in NARROW_TYPES else None


@_register_converter(*_FORMULAS)
def _convert_formula(call: RelaxCall) -> Tensor | None:
    return None if call.literals else call.builder.apply_formula(_FORMULAS[call.name], *call.inputs)


@_register_converter("nn.relu", "clip", integers=NARROW_TYPES)
def _convert_clip(call: RelaxCall) -> Tensor:
    low, high = call.literals or (0, math.inf)
    return layers.build_clip(call.builder, call.inputs[0], low, high)


@_register_converter("nn.leakyrelu")
def _convert_leaky_relu(call: RelaxCall) -> Tensor:
    return call.builder.apply_formula("float_prelu", *call.inputs, call.attrs.alpha)


@_register_converter("nn.prelu")
def _convert_prelu(call: RelaxCall) -> Tensor:
    x, slopes = call.inputs
    shape = (slopes.size, *[1] * (len(x.shape) - 1 - x.normalize_axis(call.attrs.axis)))
    return call.builder.apply_formula("float_prelu", x, layers.build_reshape(call.builder, slopes, shape))


@_register_converter("nn.silu")
def _convert_silu(call: RelaxCall) -> Tensor:
    return formulas.build_swish(call.builder, call.inputs[0])


@_register_converter("astype", integers=(*NARROW_TYPES, "int32"))
def _convert_cast(call: RelaxCall) -> Tensor | None:
    dtype = str(call.attrs.dtype)
    return (
        layers.build_cast(call.builder, call.inputs[0], dtype) if dtype in ("float32", *NARROW_TYPES, "int32") else None
    )


@_register_converter("matmul")
def _convert_matmul(call: RelaxCall) -> Tensor:
    return layers.build_matmul(call.builder, *call.inputs)


@_register_converter("nn.softmax")
def _convert_softmax(call: RelaxCall) -> Tensor:
    return layers.build_softmax(call.builder, call.inputs[0], call.attrs.axis)


@_register_converter("mean", "sum", "max", "min")
def _convert_reduction(call: RelaxCall) -> Tensor:
    [x], keep_dims = call.inputs, bool(call.attrs.keepdims)
    all_axes = range(len(x.shape))
    axes = tuple(
        all_axes if call.attrs.axis is None else sorted({all_axes[axis] for axis in _to_ints(call.attrs.axis)})
    )
    if call.name == "mean":
        return layers.build_mean(call.builder, x, axes, keep_dims)
    op_class = FloatSum if call.name == "sum" else ReduceMax if call.name == "max" else ReduceMin
    return call.builder.apply_op(op_class(axes=axes, keep_dims=keep_dims), x)


def _transpose_layout(call: RelaxCall, x: Tensor, source_layout: str, target_layout: str) -> Tensor:
    """Transpose `x` from `source_layout` to `target_layout`. H is ignored if `x` has one spatial axis."""
    source_layout, target_layout = (
        layout.replace("H", "") if len(x.shape) == 3 else layout for layout in (str(source_layout), str(target_layout))
    )
    if sorted(source_layout) != sorted(target_layout):
        raise Refusal(f"The layout {source_layout} is blocked.")
    return layers.build_transpose(call.builder, x, [source_layout.index(axis) for axis in target_layout])


def _read_window_attrs(attrs: Any) -> WindowAttrs:
    return WindowAttrs(_to_ints(attrs.strides), _to_ints(attrs.dilation), _to_ints(attrs.padding))


@_register_converter("nn.conv1d", "nn.conv2d", "nn.conv1d_transpose", "nn.conv2d_transpose")
def _convert_convolution(call: RelaxCall) -> Tensor:
    attrs, window, is_transposed = call.attrs, _read_window_attrs(call.attrs), call.name.endswith("transpose")
    x = _transpose_layout(call, call.inputs[0], attrs.data_layout, "NCHW")
    weights = _transpose_layout(call, call.inputs[1], attrs.kernel_layout, "IOHW" if is_transposed else "OIHW")
    if is_transposed:
        padding = np.subtract(window.padding, [*[0] * len(window.stride), *_to_ints(attrs.output_padding)])
        window = window._replace(padding=padding.tolist())
        result = layers.build_transposed_convolution(call.builder, x, weights, None, window, attrs.groups)
    else:
        result = layers.build_convolution(call.builder, x, weights, None, window)
    return _transpose_layout(call, result, "NCHW", attrs.out_layout)


@_register_converter("nn.max_pool1d", "nn.max_pool2d", "nn.avg_pool1d", "nn.avg_pool2d", integers=NARROW_TYPES)
def _convert_pool(call: RelaxCall) -> Tensor:
    attrs = call.attrs
    result = layers.build_pool(
        call.builder,
        _transpose_layout(call, call.inputs[0], attrs.layout, "NCHW"),
        _to_ints(attrs.pool_size),
        _read_window_attrs(attrs),
        average="avg" in call.name,
        ceil_mode=bool(attrs.ceil_mode),
        counts_padding=bool(attrs.count_include_pad),
    )
    return _transpose_layout(call, result, "NCHW", attrs.out_layout)


@_register_converter("nn.adaptive_avg_pool1d", "nn.adaptive_avg_pool2d")
def _convert_adaptive_pool(call: RelaxCall) -> Tensor | None:
    x = _transpose_layout(call, call.inputs[0], call.attrs.layout, "NCHW")
    size, remainder = np.divmod(x.shape[2:], _to_ints(call.attrs.output_size or x.shape[2:]))
    if remainder.any():
        return None
    if _to_ints(size) == x.shape[2:]:
        result = layers.build_mean(call.builder, x, tuple(range(2, len(x.shape))), True)
    else:
        window = WindowAttrs(_to_ints(size), [1] * len(size), [0] * 2 * len(size))
        result = layers.build_pool(call.builder, x, _to_ints(size), window, average=True, ceil_mode=False)
    return _transpose_layout(call, result, "NCHW", call.attrs.out_layout)


@_register_converter("image.resize2d", integers=NARROW_TYPES)
def _convert_resize(call: RelaxCall) -> Tensor | None:
    attrs, x = call.attrs, _transpose_layout(call, call.inputs[0], call.attrs.layout, "NCHW")
    convention, sizes = str(attrs.coordinate_transformation_mode), list(zip(x.shape[2:], call.literals[0], strict=True))
    if attrs.method == "linear" and x.dtype == "float32":
        positions = [
            layers.compute_resize_coordinates(size, resized, resized / size, convention) for size, resized in sizes
        ]
        return _transpose_layout(call, layers.build_resize(call.builder, x, positions, None), "NCHW", attrs.layout)
    # For other factors, the nearest input can depend on the last bit of TVM's arithmetic.
    is_integer_upscale = all(resized % size == 0 for size, resized in sizes) and convention != "align_corners"
    if attrs.method != "nearest_neighbor" or not is_integer_upscale:
        return None
    rounding = str(attrs.rounding_method) or "floor"
    positions = [layers.get_tvm_nearest_positions(size, resized, convention, rounding) for size, resized in sizes]
    return _transpose_layout(call, layers.build_resize(call.builder, x, positions, rounding), "NCHW", attrs.layout)


@_register_converter("nn.pad", integers=NARROW_TYPES)
def _convert_pad(call: RelaxCall) -> Tensor:
    [x], widths = call.inputs, _to_ints(call.attrs.pad_width)
    mode = {"replicate": "edge", "circular": "wrap"}.get(call.attrs.pad_mode, str(call.attrs.pad_mode))
    value = np.array(call.attrs.pad_value).astype(x.dtype).item()
    return layers.build_pad(call.builder, x, list(zip(widths[::2], widths[1::2], strict=True)), mode, value)


@_register_converter("strided_slice", integers=NARROW_TYPES)
def _convert_strided_slice(call: RelaxCall) -> Tensor:
    [x], (axes, *bounds) = call.inputs, call.literals
    index = [slice(None)] * len(x.shape)
    for axis, *item in zip(axes, *bounds, strict=True):
        index[axis] = slice(*item)
    return call.builder.apply_op(Slice.from_index(x.shape, index), x)


@_register_converter("split", integers=NARROW_TYPES)
def _convert_split(call: RelaxCall) -> list[Tensor]:
    [x], indices_or_sections = call.inputs, call.attrs.indices_or_sections
    axis = x.normalize_axis(call.attrs.axis)
    if isinstance(indices_or_sections, tvm.tirx.IntImm):
        return layers.build_split(call.builder, x, axis, int(indices_or_sections))
    return layers.build_split(
        call.builder, x, axis, _to_ints(np.diff([0, *_to_ints(indices_or_sections), x.shape[axis]]))
    )
