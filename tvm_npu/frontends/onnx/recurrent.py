"""Converters that unroll RNN, GRU and LSTM."""

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.qdq import layers, recurrent
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.onnx.operation import OnnxOp, register_converter

_ACTIVATIONS = {b"sigmoid": "float_logistic", b"tanh": "float_tanh", b"relu": "relu"}
_ACTIVATION_FIELDS = {
    "RNN": ("candidate_activation",),
    "GRU": ("gate_activation", "candidate_activation"),
    "LSTM": ("gate_activation", "candidate_activation", "output_activation"),
}
_BIAS_INDEX, _STATE_INDICES, _PEEPHOLE_INDEX = 3, (5, 6), 7


@register_converter(*_ACTIVATION_FIELDS)
def convert_recurrent(op: OnnxOp) -> list[Tensor]:
    builder, is_batch_major = op.builder, bool(op.attributes.get("layout"))
    directions = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[op.attributes.get("direction", "forward")]
    x = layers.build_transpose(builder, op.inputs[0], (1, 0, 2)) if is_batch_major else op.inputs[0]
    limits.check_count("steps in a sequence", x.shape[0], limits.MAX_TIME_STEPS)
    if (np.ravel(op.get_parameter("sequence_lens", 4, [])) != x.shape[0]).any():
        raise Refusal(f"It has sequences of several lengths. Export it for sequences of {x.shape[0]} steps only.")
    zeros = make_constant(np.zeros((x.shape[1], op.inputs[2].shape[2]), np.float32), "zeros")

    sequences, last_states = [], []
    for direction_index, direction in enumerate(directions):
        weights = layers.build_unstack(builder, op.inputs[1])[direction_index]
        biases = _get_direction_input(op, _BIAS_INDEX, direction_index) or make_constant(
            np.zeros(2 * weights.shape[0], np.float32), "zeros"
        )
        bias, recurrent_bias = layers.build_split(builder, biases, 0, 2)
        options = _get_cell_options(op, direction_index)
        cell = _build_cell(op, direction_index, recurrent_bias, options)
        projections = recurrent.build_projection(builder, x, weights, bias, options)
        state = [
            _get_direction_input(op, index, direction_index, axis=int(is_batch_major)) or zeros
            for index in _STATE_INDICES[: 1 + (op.code == "LSTM")]
        ]
        hidden_states = []
        for projection in layers.build_unstack(builder, projections)[::direction]:
            state = cell(projection, state)
            hidden_states.append(state[0])
        sequences.append(layers.build_stack(builder, hidden_states[::direction], int(is_batch_major)))
        last_states.append(state)
    return [
        layers.build_stack(builder, sequences, 1 + is_batch_major),
        *(layers.build_stack(builder, parts, int(is_batch_major)) for parts in zip(*last_states, strict=True)),
    ]


def _get_direction_input(op: OnnxOp, index: int, direction_index: int, axis: int = 0) -> Tensor | None:
    x = op.get_optional_input(index)
    return x and layers.build_unstack(op.builder, x, axis)[direction_index]


def _get_cell_options(op: OnnxOp, direction_index: int) -> recurrent.CellOptions:
    fields = _ACTIVATION_FIELDS[op.code]
    names = [name.lower() for name in op.attributes.get("activations", ())][direction_index * len(fields) :]
    if unsupported := [name for name in names if name not in _ACTIVATIONS]:
        raise Refusal(
            f"It has the activation {unsupported[0].decode()!a}. Use Sigmoid, Tanh or Relu, or export it unrolled."
        )
    return recurrent.CellOptions(
        **{field: _ACTIVATIONS[name] for field, name in zip(fields, names, strict=False)},
        clip=op.attributes.get("clip"),
        peepholes=_get_direction_input(op, _PEEPHOLE_INDEX, direction_index),
        couples_gates=bool(op.attributes.get("input_forget")),
    )


def _build_cell(op: OnnxOp, direction_index: int, bias: Tensor, options: recurrent.CellOptions) -> recurrent.Cell:
    weights = layers.build_unstack(op.builder, op.inputs[2])[direction_index]
    if op.code == "GRU":
        return recurrent.build_gru_cell(
            op.builder, weights, bias, bool(op.attributes.get("linear_before_reset")), options
        )
    return (recurrent.build_lstm_cell if op.code == "LSTM" else recurrent.build_rnn_cell)(
        op.builder, weights, bias, options
    )
