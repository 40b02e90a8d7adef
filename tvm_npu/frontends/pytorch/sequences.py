"""Converters for ATen's matrix products, attention and recurrent layers."""

from collections.abc import Sequence

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Concatenate
from relay_patterns.qdq import einsum, layers, recurrent
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.pytorch.operation import AtenOp, register_converter
from tvm_npu.frontends.pytorch.reductions import EVALUATION_HINT

# The position in PyTorch's weights of each gate of `relay_patterns.qdq.recurrent`.
_GATE_ORDERS = {"gru": (1, 0, 2), "lstm": (0, 3, 1, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}


@register_converter("linear")
def convert_linear(op: AtenOp, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = layers.build_matmul(op.builder, input, layers.swap_last_axes(op.builder, weight))
    return op.apply_formula("float_add", result, bias) if bias else result


@register_converter("matmul", "mm", "bmm", "mv", "dot")
def convert_matmul(op: AtenOp, input: Tensor, **other: Tensor) -> Tensor:
    return layers.build_matmul(op.builder, input, *other.values())


@register_converter("addmm", "baddbmm")
def convert_addmm(op: AtenOp, input: Tensor, beta: float = 1, alpha: float = 1, **matrices: Tensor) -> Tensor:
    product = layers.build_matmul(op.builder, *matrices.values())
    product = product if alpha == 1 else op.apply_formula("float_mul", product, alpha)
    if beta == 0:
        return product
    return op.apply_formula("float_add", product, input if beta == 1 else op.apply_formula("float_mul", input, beta))


@register_converter("einsum")
def convert_einsum(op: AtenOp, equation: str, tensors: Sequence[Tensor]) -> Tensor:
    return einsum.build_einsum(op.builder, equation, tensors)


@register_converter("scaled_dot_product_attention")
def convert_attention(
    op: AtenOp,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    builder = op.builder
    if dropout_p:
        raise Refusal(f"It drops values at random. {EVALUATION_HINT}")
    if enable_gqa:
        heads = make_constant(np.arange(query.shape[-3]) // (query.shape[-3] // key.shape[-3]), "heads")
        key, value = (layers.build_gather(builder, x, heads, len(x.shape) - 3) for x in (key, value))
    scores = layers.build_matmul(builder, query, layers.swap_last_axes(builder, key))
    scores = op.apply_formula("float_mul", scores, query.shape[-1] ** -0.5 if scale is None else scale)
    mask = make_constant(np.tril(np.ones(scores.shape[-2:], bool)), "mask") if is_causal else attn_mask
    if mask and mask.dtype == "bool":
        scores = op.apply_formula("select", mask, scores, np.finfo(np.float32).min)
    elif mask:
        scores = op.apply_formula("float_add", scores, mask)
    return layers.build_matmul(builder, layers.build_softmax(builder, scores, -1), value)


def _build_cell(op: AtenOp, x: Tensor, parameters: Sequence[Tensor | None]) -> tuple[Tensor, recurrent.Cell]:
    """Return the input projection of `x`, and the cell. `parameters` are w_ih, w_hh, and optionally b_ih and b_hh."""
    builder, kind = op.builder, op.code.removesuffix("_cell")
    order, row_count = _GATE_ORDERS[kind], parameters[0].shape[0] if parameters[0] else 0
    rows = make_constant(np.arange(row_count).reshape(len(order), -1)[list(order)].ravel(), "rows")
    zeros = make_constant(np.zeros(row_count, np.float32), "zeros")
    weights, cell_weights, bias, cell_bias = (
        layers.build_gather(builder, values, rows, 0) if values else zeros for values in [*parameters, None, None][:4]
    )

    options = recurrent.CellOptions(candidate_activation="relu" if kind == "rnn_relu" else "float_tanh")
    if kind == "gru":
        cell = recurrent.build_gru_cell(builder, cell_weights, cell_bias, linear_before_reset=True)
    elif kind == "lstm":
        cell = recurrent.build_lstm_cell(builder, cell_weights, cell_bias)
    else:
        cell = recurrent.build_rnn_cell(builder, cell_weights, cell_bias, options)
    return recurrent.build_projection(builder, x, weights, bias, options), cell


@register_converter(*(f"{kind}_cell" for kind in _GATE_ORDERS))
def convert_recurrent_cell(
    op: AtenOp,
    input: Tensor,
    hx: Tensor | list[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> list[Tensor]:
    projection, cell = _build_cell(op, input, [w_ih, w_hh, b_ih, b_hh])
    return cell(projection, hx if isinstance(hx, list) else [hx])


@register_converter(*_GATE_ORDERS)
def convert_recurrent(
    op: AtenOp,
    input: Tensor,
    hx: Tensor | list[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    builder, time_axis, directions = op.builder, int(batch_first), [1, -1] if bidirectional else [1]
    parameter_count = 4 if has_biases else 2
    if train and dropout:
        raise Refusal(f"It drops values at random. {EVALUATION_HINT}")
    if len(params) != parameter_count * num_layers * len(directions):
        raise Refusal("It projects its hidden state. Use a layer without proj_size.")
    limits.check_count("steps in a sequence", input.shape[time_axis], limits.MAX_TIME_STEPS)
    initial_states = [layers.build_unstack(builder, x) for x in (hx if isinstance(hx, list) else [hx])]
    x, last_states = input, list[list[Tensor]]()
    for _ in range(num_layers):
        sequences = []
        for direction in directions:
            index = len(last_states)
            projections, cell = _build_cell(op, x, params[index * parameter_count :][:parameter_count])
            state, hidden_states = [parts[index] for parts in initial_states], []
            for projection in layers.build_unstack(builder, projections, time_axis)[::direction]:
                state = cell(projection, state)
                hidden_states.append(state[0])
            sequences.append(layers.build_stack(builder, hidden_states[::direction], time_axis))
            last_states.append(state)
        x = builder.apply_op(Concatenate(2), *sequences)
    return [x, *(layers.build_stack(builder, parts, 0) for parts in zip(*last_states, strict=True))]
