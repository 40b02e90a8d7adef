"""ATen's operators in NumPy, written from their documentation and sharing no code with the converters.

A kernel takes the declared shape of its first result, and the arguments by their schema names. It computes in float64.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tvm_npu.frontends.common import ConverterRegistry

KERNELS = ConverterRegistry[Callable[..., Any]]()
register_kernel = KERNELS.register_codes
_erf = np.vectorize(math.erf, otypes=[float])


def _compute_sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _compute_softmax(input: Any, dim: int) -> Any:
    exponentials = np.exp(input - input.max(dim, keepdims=True))
    return exponentials / exponentials.sum(dim, keepdims=True)


def _compute_elu(input: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return scale * np.where(input > 0, input, alpha * np.expm1(input * input_scale))


def _compute_gelu(input: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return input / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)))
    return input / 2 * (1 + _erf(input / math.sqrt(2)))


def _divide(input: Any, other: Any, rounding_mode: str | None = None) -> Any:
    quotient = np.true_divide(input, other)
    return getattr(np, rounding_mode)(quotient.astype(np.float32)) if rounding_mode else quotient


def _broadcast_per_channel(values: Any, x: Any, axis: int = 1) -> Any:
    return np.reshape(values, [-1] + [1] * (x.ndim - 1 - axis % x.ndim)) if np.size(values) > 1 else np.squeeze(values)


def _to_axes(dim: Any) -> tuple[int, ...] | None:
    return None if dim in (None, []) else tuple(np.ravel(dim))


def _apply_along_axis(x: Any, dim: int, item: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), item)


def _scatter(x: Any, source: Any, dim: int, item: Any) -> Any:
    result = x.copy()
    result[_apply_along_axis(x, dim, item)] = source
    return result


def _quantize(input: Any, scale: Any, zero_point: Any, quant_min: int, quant_max: int, axis: int = 0) -> Any:
    inverse = np.float32(1 / _broadcast_per_channel(scale, input, axis))
    rounded = np.rint(np.float32(input) * inverse).astype(float) + _broadcast_per_channel(zero_point, input, axis)
    return np.fmin(np.fmax(rounded, quant_min), quant_max)


def _dequantize(input: Any, scale: Any, zero_point: Any, axis: int = 0, **limits: int) -> Any:
    offset = 0 if zero_point is None else _broadcast_per_channel(zero_point, input, axis)
    return (input.astype(float) - offset) * _broadcast_per_channel(scale, input, axis)


def _normalize(x: Any, axes: Any, eps: float, weight: Any, bias: Any) -> Any:
    return _scale_and_shift((x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps), weight, bias)


def _scale_and_shift(x: Any, weight: Any, bias: Any) -> Any:
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def _get_last_axes(shape: Any) -> tuple[int, ...]:
    return tuple(range(-len(shape), 0))


def _compute_variance(
    input: Any, dim: Any = None, unbiased: bool = True, correction: Any = None, keepdim: bool = False
) -> Any:
    return input.var(_to_axes(dim), ddof=unbiased if correction is None else correction, keepdims=keepdim)


def _make_reduction(function: Any) -> Callable[..., Any]:
    return lambda input, dim=None, keepdim=False: function(input, _to_axes(dim), keepdims=keepdim)


def _make_extremum(name: str) -> Callable[..., Any]:
    def compute_extremum(input: Any, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
        if other is not None:
            return getattr(np, f"{name}imum")(input, other)
        return [getattr(np, function)(input, dim, keepdims=keepdim) for function in (name, f"arg{name}")]

    return compute_extremum


def _compute_top_k(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Any]:
    indices = np.argsort(-input if largest else input, dim, stable=True).take(range(k), dim)
    return [np.take_along_axis(input, indices, dim), indices]


def _make_positional(function: Any) -> Callable[..., Any]:
    return lambda **arguments: function(*arguments.values())


_NUMPY_NAMES = """abs acos asin atan atanh ceil cos cosh exp expm1 floor log log10 log1p log2 sign sin sinh sqrt square
    tan tanh maximum minimum remainder where matmul tril triu tile swapaxes moveaxis dot cumsum logical_and logical_or
    logical_not bitwise_and bitwise_or bitwise_not"""
_NUMPY_FUNCTIONS = {name: name for name in _NUMPY_NAMES.split()} | {
    **{"neg": "negative", "round": "rint", "mul": "multiply", "pow": "power", "true_divide": "true_divide"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"__and__": "bitwise_and", "__or__": "bitwise_or", "__invert__": "invert", "stack": "stack", "flip": "flip"},
    **{"mm": "matmul", "bmm": "matmul", "mv": "matmul", "repeat": "tile", "movedim": "moveaxis"},
    **{"transpose": "swapaxes", "permute": "transpose", "t": "transpose", "numpy_T": "transpose"},
}
# The kernels that need no declared shape, by the space-separated names of their operators.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{code: _make_positional(getattr(np, name)) for code, name in _NUMPY_FUNCTIONS.items()},
    **{name: _make_reduction(getattr(np, name)) for name in ("sum", "mean", "amax", "amin", "any", "all")},
    **{name: _make_extremum(name) for name in ("max", "min")},
    "quantize_per_tensor": _quantize,
    "dequantize_per_tensor": _dequantize,
    "quantize_per_channel": lambda input, scales, zero_points, **rest: _quantize(input, scales, zero_points, **rest),
    "dequantize_per_channel": lambda input, scales, zero_points, **rest: _dequantize(
        input, scales, zero_points, **rest
    ),
    "alias contiguous detach lift_fresh clone _clone_dim_order": lambda input: input,
    "dropout feature_dropout alpha_dropout to _to_copy _to_dim_order_copy type_as": lambda input, **unused: input,
    "add": lambda input, other, alpha=1: input + alpha * other,
    "sub": lambda input, other, alpha=1: input - alpha * other,
    "rsub": lambda input, other, alpha=1: other - alpha * input,
    "div": _divide,
    "floor_divide": functools.partial(_divide, rounding_mode="floor"),
    "reciprocal": lambda input: 1 / input,
    "rsqrt": lambda input: 1 / np.sqrt(input),
    "erf": lambda input: _erf(input),
    "sigmoid": lambda input: _compute_sigmoid(input),
    "log_sigmoid": lambda input: -np.logaddexp(0, -input),
    "logit": lambda input, eps=None: 2 * np.atanh(2 * np.clip(input, eps, eps and 1 - eps) - 1),
    "silu": lambda input: input * _compute_sigmoid(input),
    "mish": lambda input: input * np.tanh(np.logaddexp(0, input)),
    "hardsigmoid": lambda input: np.clip(input + 3, 0, 6) / 6,
    "hardswish": lambda input: input * np.clip(input + 3, 0, 6) / 6,
    "relu": lambda input: np.maximum(input, 0),
    "relu6": lambda input: np.clip(input, 0, 6),
    "hardtanh": lambda input, min_val=-1, max_val=1: np.clip(input, min_val, max_val),
    "clamp clip clamp_min clamp_max": lambda input, min=None, max=None: np.clip(input, min, max),
    "leaky_relu": lambda input, negative_slope=0.01: np.where(input < 0, input * negative_slope, input),
    "prelu": lambda input, weight: np.where(input < 0, input * _broadcast_per_channel(weight, input), input),
    "elu": _compute_elu,
    "selu": lambda input: _compute_elu(input, 1.6732632423543772, 1.0507009873554805),
    "celu": lambda input, alpha=1: _compute_elu(input, alpha, 1, 1 / alpha),
    "gelu": _compute_gelu,
    "softplus": lambda input, beta=1, threshold=20: np.where(
        input * beta > threshold, input, np.logaddexp(0, input * beta) / beta
    ),
    "threshold": lambda input, threshold, value: np.where(input > np.float32(threshold), input, value),
    "glu": lambda input, dim=-1: np.split(input, 2, dim)[0] * _compute_sigmoid(np.split(input, 2, dim)[1]),
    "masked_fill": lambda input, mask, value: np.where(mask, value, input),
    "argmax": lambda input, dim=None, keepdim=False: np.argmax(input, dim, keepdims=keepdim),
    "argmin": lambda input, dim=None, keepdim=False: np.argmin(input, dim, keepdims=keepdim),
    "topk": _compute_top_k,
    "var": _compute_variance,
    "std": lambda **arguments: np.sqrt(_compute_variance(**arguments)),
    "linalg_vector_norm": lambda input, ord=2, dim=None, keepdim=False: (
        np.sum(np.abs(input) ** ord, _to_axes(dim), keepdims=keepdim) ** (1 / ord)
    ),
    "softmax _softmax": _compute_softmax,
    "log_softmax _log_softmax": lambda input, dim: input - np.logaddexp.reduce(input, dim, keepdims=True),
    "layer_norm native_layer_norm": lambda input, normalized_shape, weight=None, bias=None, eps=1e-5: _normalize(
        input, _get_last_axes(normalized_shape), eps, weight, bias
    ),
    "rms_norm": lambda input, normalized_shape, weight=None, eps=None: _scale_and_shift(
        input / np.sqrt(np.mean(input**2, _get_last_axes(normalized_shape), keepdims=True) + (eps or 2**-23)), weight, 0
    ),
    "linear": lambda input, weight, bias=None: _scale_and_shift(input @ weight.T, None, bias),
    "addmm baddbmm": lambda input, beta=1, alpha=1, **matrices: beta * input + alpha * np.matmul(*matrices.values()),
    "einsum": lambda equation, tensors: np.einsum(equation, *tensors),
    "mT": lambda input: input.mT,
    "cat concat concatenate": lambda tensors, dim=0: np.concatenate([x for x in tensors if x.size], dim),
    "unbind": lambda input, dim=0: list(np.moveaxis(input, dim, 0)),
    "slice": lambda input, dim=0, start=None, end=None, step=1: input[
        _apply_along_axis(input, dim, slice(start, end, step))
    ],
    "narrow": lambda input, dim, start, length: input.take(range(start, start + length), dim),
    "select index_select": lambda input, dim, index: input.take(index, dim, mode="wrap"),
    "slice_scatter": lambda input, src, dim=0, start=None, end=None, step=1: _scatter(
        input, src, dim, slice(start, end, step)
    ),
    "select_scatter": lambda input, src, dim, index: _scatter(input, src, dim, index),
    "embedding": lambda weight, indices: weight.take(indices, 0, mode="wrap"),
    "index": lambda input, indices: input[
        tuple(slice(None) if x is None else x % size for x, size in zip(indices, input.shape, strict=False))
    ],
    "gather": lambda input, dim, index: input[
        tuple(index if axis == dim % input.ndim else x for axis, x in enumerate(np.indices(index.shape)))
    ],
    "roll": lambda input, shifts, dims=None: np.roll(input, shifts, _to_axes(dims)),
    "repeat_interleave": lambda input, repeats, dim=None, output_size=None: np.repeat(input, repeats, dim),
    "unfold": lambda input, dimension, size, step: sliding_window_view(input, size, dimension)[
        _apply_along_axis(input, dimension, slice(None, None, step))
    ],
    "arange": lambda end, start=0, step=1: np.arange(start, end, step),
    "linspace": lambda start, end, steps: np.linspace(start, end, steps),
    "eye": lambda n, m=None: np.eye(n, m),
    "channel_shuffle": lambda input, groups: np.stack(np.split(input, groups, 1), 2).reshape(input.shape),
}
for _codes, _function in _FUNCTIONS.items():
    register_kernel(*_codes.split())(
        functools.partial(lambda function, _, /, **keywords: function(**keywords), _function)
    )


@register_kernel("view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "unflatten")
@register_kernel("squeeze", "unsqueeze")
def compute_reshape(shape: Any, /, input: Any, **unused: Any) -> Any:
    return input.reshape(shape)


@register_kernel("expand", "expand_as", "broadcast_to", "copy")
def compute_broadcast(shape: Any, /, **arguments: Any) -> Any:
    return np.broadcast_to(arguments["src" if "src" in arguments else "input"], shape)


@register_kernel("full", "full_like", "new_full", "fill", "scalar_tensor", "zero")
@register_kernel("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty")
def compute_full(shape: Any, /, input: Any = None, size: Any = None, **value: Any) -> Any:
    return np.full(shape, *value.values() or [0])


@register_kernel("ones", "ones_like", "new_ones")
def compute_ones(shape: Any, /, **unused: Any) -> Any:
    return np.ones(shape)


@register_kernel("split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk")
def compute_split(shape: Any, /, input: Any, dim: int = 0, **size: Any) -> Any:
    [sizes] = size.values()
    starts = range(shape[dim], input.shape[dim], shape[dim]) if isinstance(sizes, int) else np.cumsum(sizes)[:-1]
    return np.split(input, starts, dim)


def _pad(shape: Any, /, input: Any, mode: str = "constant", value: Any = None, **amounts: Any) -> Any:
    for axis, (before, after) in enumerate(np.reshape(list(amounts.values()), (-1, 2)), 1):
        length = input.shape[-axis]
        positions = np.arange(-before, length + after)
        sources = {
            "constant": positions.clip(0, length - 1),
            "replicate": positions.clip(0, length - 1),
            "reflect": length - 1 - np.abs(length - 1 - np.abs(positions)),
            "circular": positions % length,
        }[mode]
        input = input.take(sources, -axis)
        if mode == "constant":
            input[_apply_along_axis(input, -axis, sources != positions)] = value or 0
    return input


register_kernel("pad", "constant_pad_nd")(_pad)
register_kernel("reflection_pad1d", "reflection_pad2d")(functools.partial(_pad, mode="reflect"))
register_kernel("replication_pad1d", "replication_pad2d")(functools.partial(_pad, mode="replicate"))


@register_kernel("pixel_shuffle")
def compute_pixel_shuffle(shape: Any, /, input: Any, upscale_factor: int) -> Any:
    blocks = input.reshape(-1, upscale_factor, upscale_factor, *input.shape[-2:])
    return np.einsum("cijhw->chiwj", blocks).reshape(shape)


@register_kernel("pixel_unshuffle")
def compute_pixel_unshuffle(shape: Any, /, input: Any, downscale_factor: int) -> Any:
    blocks = input.reshape(-1, shape[-2], downscale_factor, shape[-1], downscale_factor)
    return np.einsum("chiwj->cijhw", blocks).reshape(shape)


@register_kernel("batch_norm", "_native_batch_norm_legit_no_training", "instance_norm")
def compute_batch_norm(shape: Any, /, input: Any, eps: float, use_input_stats: bool = False, **others: Any) -> Any:
    weight, bias, mean, variance = (
        None if others[name] is None else _broadcast_per_channel(others[name], input)
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    if use_input_stats or variance is None:
        return _normalize(input, (*range(2, input.ndim), *([] if use_input_stats else [0])), eps, weight, bias)
    return _scale_and_shift((input - mean) / np.sqrt(variance + eps), weight, bias)


@register_kernel("group_norm", "native_group_norm")
def compute_group_norm(shape: Any, /, input: Any, eps: float = 1e-5, **others: Any) -> Any:
    groups = input.reshape(shape[0], others.get("num_groups") or others["group"], -1)
    weight, bias = (
        None if others.get(key) is None else _broadcast_per_channel(others[key], input) for key in ("weight", "bias")
    )
    return _scale_and_shift(_normalize(groups, -1, eps, None, None).reshape(shape), weight, bias)


@register_kernel("scaled_dot_product_attention")
def compute_attention(shape: Any, /, query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> Any:
    if options.get("enable_gqa"):
        key, value = (x.repeat(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (options.get("scale") or query.shape[-1] ** -0.5)
    mask = np.tril(np.ones(scores.shape[-2:], bool)) if options.get("is_causal") else attn_mask
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    return _compute_softmax(scores, -1) @ value


def _run_cell(kind: str, input: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> list[Any]:
    hidden, *cell_state = hx if isinstance(hx, list) else [hx]
    x, h = _scale_and_shift(input @ w_ih.T, None, b_ih), _scale_and_shift(hidden @ w_hh.T, None, b_hh)
    if kind == "lstm":
        input_gate, forget_gate, candidate, output_gate = np.split(x + h, 4, -1)
        cell = _compute_sigmoid(forget_gate) * cell_state[0] + _compute_sigmoid(input_gate) * np.tanh(candidate)
        return [_compute_sigmoid(output_gate) * np.tanh(cell), cell]
    if kind == "gru":
        reset, update, _ = np.split(_compute_sigmoid(x + h), 3, -1)
        return [(1 - update) * np.tanh(np.split(x, 3, -1)[2] + reset * np.split(h, 3, -1)[2]) + update * hidden]
    return [np.tanh(x + h) if kind == "rnn_tanh" else np.maximum(x + h, 0)]


def _run_recurrent(kind: str, shape: Any, /, input: Any, hx: Any, params: Any, **options: Any) -> list[Any]:
    initial_states, directions = hx if isinstance(hx, list) else [hx], 1 + options["bidirectional"]
    parameter_count, last_states = 2 + 2 * options["has_biases"], []
    x = input.swapaxes(0, int(options["batch_first"]))
    for layer in range(options["num_layers"]):
        sequences = []
        for index, step in zip(range(layer * directions, (layer + 1) * directions), (1, -1), strict=False):
            state, hidden_states = [values[index] for values in initial_states], []
            for frame in x[::step]:
                state = _run_cell(kind, frame, state, *params[index * parameter_count : (index + 1) * parameter_count])
                hidden_states.append(state[0])
            sequences.append(hidden_states[::step])
            last_states.append(state)
        x = np.concatenate(sequences, -1)
    return [x.swapaxes(0, int(options["batch_first"])), *np.swapaxes(last_states, 0, 1)]


for _kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    register_kernel(_kind)(functools.partial(_run_recurrent, _kind))
    register_kernel(f"{_kind}_cell")(
        functools.partial(lambda kind, _, /, **keywords: _run_cell(kind, **keywords), _kind)
    )


def _get_tap_positions(count: int, offset: int, stride: int, dilation: int, padding: int) -> Any:
    return np.arange(count) * stride + offset * dilation - padding


def _convolve(shape: Any, /, input: Any, weight: Any, bias: Any = None, transposed: bool = False, **window: Any) -> Any:
    """Accumulate one matrix product per kernel position, over the positions that lie inside both feature maps."""
    rank, groups = weight.ndim - 2, window.get("groups", 1)
    stride, dilation = (np.broadcast_to(window.get(name, 1), rank) for name in ("stride", "dilation"))
    padding = window.get("padding", 0)
    if isinstance(padding, str):
        padding = dilation * (np.array(weight.shape[2:]) - 1) // 2 * (padding == "same")
    x = input.reshape(-1, groups, input.shape[-rank - 1] // groups, *input.shape[-rank:])
    result = np.zeros((len(x), groups, shape[-rank - 1] // groups, *shape[-rank:]))
    kernels = weight.reshape(groups, -1, *weight.shape[1:])
    dense, strided = (x, result) if transposed else (result, x)
    for tap in np.ndindex(weight.shape[2:]):
        positions = list(
            map(_get_tap_positions, dense.shape[3:], tap, stride, dilation, np.broadcast_to(padding, rank), strict=True)
        )
        valid = [(axis >= 0) & (axis < size) for axis, size in zip(positions, strided.shape[3:], strict=True)]
        dense_index = (..., *np.ix_(*valid))
        strided_index = (..., *np.ix_(*(axis[mask] for axis, mask in zip(positions, valid, strict=True))))
        source, target = (dense_index, strided_index) if transposed else (strided_index, dense_index)
        matrices, values = kernels[(..., *tap)], x[source]
        products = (matrices.mT if transposed else matrices) @ values.reshape(*x.shape[:3], math.prod(values.shape[3:]))
        result[target] += products.reshape(*result.shape[:3], *values.shape[3:])
    return result.reshape(shape) + (0 if bias is None else bias.reshape(-1, *[1] * rank))


register_kernel("conv1d", "conv2d", "conv3d", "convolution")(_convolve)
register_kernel("conv_transpose1d", "conv_transpose2d")(functools.partial(_convolve, transposed=True))


def _pool(function: Any, rank: int, shape: Any, /, input: Any, kernel_size: Any, **options: Any) -> Any:
    """Pool one axis at a time."""
    sizes = kernel_size, options.get("stride") or kernel_size, options.get("dilation", 1), options.get("padding", 0)
    override = options.get("divisor_override")
    for axis, size, stride, dilation, padding in zip(
        range(-rank, 0), *(np.broadcast_to(x, rank) for x in sizes), strict=True
    ):
        x = np.moveaxis(input, axis, -1)
        positions = np.transpose([_get_tap_positions(shape[axis], i, stride, dilation, padding) for i in range(size)])
        is_inside = (positions >= 0) & (positions < x.shape[-1])
        result = function(
            np.where(is_inside, x.take(positions, -1, mode="clip"), 0 if function is np.sum else -np.inf), -1
        )
        if function is np.sum and not override:
            result /= (positions < x.shape[-1] + padding if options.get("count_include_pad", True) else is_inside).sum(
                -1
            )
        input = np.moveaxis(result, -1, axis)
    return input / (override or 1)


def _pool_adaptively(function: Any, rank: int, shape: Any, /, input: Any, output_size: Any) -> Any:
    for axis in range(-rank, 0):
        length, count = input.shape[axis], shape[axis]
        windows = (range(i * length // count, -(-(i + 1) * length // count)) for i in range(count))
        input = np.stack([function(input.take(window, axis), axis) for window in windows], axis)
    return input


def _resize(mode: str, shape: Any, /, input: Any, output_size: Any, align_corners: bool = False, **scales: Any) -> Any:
    factors = scales.get("scale_factors") or [scales.get("scales") or scales.get("scales_h"), scales.get("scales_w")]
    for axis, factor in zip(range(2, input.ndim), factors, strict=False):
        length, count = input.shape[axis], shape[axis]
        outputs, step = np.arange(count, dtype=np.float32), np.float32(1 / factor if factor else length / count)
        if count == length:
            continue
        if mode != "linear":
            step = np.float32(0.5) if mode == "nearest" and count == 2 * length else step
            input = input.take(((outputs + 0.5 * (mode == "exact")) * step).astype(int), axis, mode="clip")
            continue
        positions = np.linspace(0, length - 1, count) if align_corners else (outputs + 0.5) * step - 0.5
        weights = np.maximum(1 - np.abs(positions.clip(0, length - 1)[:, None] - np.arange(length)), 0)
        input = np.moveaxis(np.tensordot(weights, input, (1, axis)), 0, axis)
    return input


for _rank in (1, 2):
    register_kernel(f"max_pool{_rank}d")(functools.partial(_pool, np.max, _rank))
    register_kernel(f"avg_pool{_rank}d")(functools.partial(_pool, np.sum, _rank))
    register_kernel(f"adaptive_max_pool{_rank}d")(functools.partial(_pool_adaptively, np.max, _rank))
    register_kernel(f"adaptive_avg_pool{_rank}d")(functools.partial(_pool_adaptively, np.mean, _rank))
    register_kernel(f"upsample_nearest{_rank}d")(functools.partial(_resize, "nearest"))
    register_kernel(f"_upsample_nearest_exact{_rank}d")(functools.partial(_resize, "exact"))
register_kernel("max_pool2d_with_indices")(KERNELS["max_pool2d"])
register_kernel("_adaptive_avg_pool2d")(KERNELS["adaptive_avg_pool2d"])
register_kernel("upsample_linear1d", "upsample_bilinear2d")(functools.partial(_resize, "linear"))
