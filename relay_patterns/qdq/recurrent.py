"""Builds one time step of a simple RNN, a GRU or an LSTM.

Weights and biases stack their gates in ONNX's order: update, reset, candidate; or input, output, forget, candidate.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.float_ops import FloatDense
from relay_patterns.qdq import layers
from relay_patterns.qdq.bounds import get_magnitude_bound
from relay_patterns.qdq.builder import QdqBuilder
from relay_patterns.qdq.recurrence import PROJECTION_LIMIT

Cell = Callable[[Tensor, list[Tensor]], list[Tensor]]  # A cell maps (input projection, state) to the next state.


def _build_dense(builder: QdqBuilder, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    return builder.apply_formula("float_add", builder.apply_op(FloatDense(), x, weights), bias)


class CellOptions(NamedTuple):
    """The activations are keys of `FORMULAS`, or "relu". `clip` limits the magnitude of their arguments."""

    gate_activation: str = "float_logistic"
    candidate_activation: str = "float_tanh"
    output_activation: str = "float_tanh"
    clip: float | None = None
    peepholes: Tensor | None = None  # The weights of the cell state in an LSTM's input, output and forget gates.
    couples_gates: bool = False  # An LSTM's forget gate is 1 minus its input gate.


_DEFAULT_OPTIONS = CellOptions()


def build_projection(
    builder: QdqBuilder, x: Tensor, weights: Tensor, bias: Tensor, options: CellOptions = _DEFAULT_OPTIONS
) -> Tensor:
    """Build the input projection of a cell.

    If `x` has no bound, the CPU computes the projection. Fixed-point cells can clip it, since their gates saturate.
    """
    result = _build_dense(builder, x, weights, bias)
    is_saturating = "relu" not in (options.gate_activation, options.candidate_activation)
    if is_saturating and math.isinf(get_magnitude_bound(builder, x)):
        builder.float_projections.add(result)
        builder.bounds[result] = PROJECTION_LIMIT
    return result


def _build_activation(builder: QdqBuilder, name: str, x: Tensor, clip: float | None) -> Tensor:
    x = builder.apply_formula("float_clip", x, -clip, clip) if clip else x
    return builder.apply_formula("float_maximum", x, 0) if name == "relu" else builder.apply_formula(name, x)


def _record_state(builder: QdqBuilder, *state: Tensor) -> list[Tensor]:
    builder.recurrent_results.update(state)
    return list(state)


def build_rnn_cell(
    builder: QdqBuilder, recurrent_weights: Tensor, bias: Tensor, options: CellOptions = _DEFAULT_OPTIONS
) -> Cell:
    def emit_cell(projection: Tensor, state: list[Tensor]) -> list[Tensor]:
        sums = builder.apply_formula("float_add", projection, _build_dense(builder, state[0], recurrent_weights, bias))
        return _record_state(builder, _build_activation(builder, options.candidate_activation, sums, options.clip))

    return emit_cell


def build_gru_cell(
    builder: QdqBuilder,
    recurrent_weights: Tensor,
    bias: Tensor,
    linear_before_reset: bool,
    options: CellOptions = _DEFAULT_OPTIONS,
) -> Cell:
    apply, unit_count = builder.apply_formula, recurrent_weights.shape[1]
    sizes = 2 * unit_count, unit_count
    gate_parameters, candidate_parameters = zip(
        *(layers.build_split(builder, x, 0, sizes) for x in (recurrent_weights, bias)), strict=True
    )

    def emit_cell(projection: Tensor, state: list[Tensor]) -> list[Tensor]:
        [hidden], (gate_input, candidate_input) = state, layers.build_split(builder, projection, 1, sizes)
        gate_sums = apply("float_add", gate_input, _build_dense(builder, hidden, *gate_parameters))
        gates = _build_activation(builder, options.gate_activation, gate_sums, options.clip)
        update, reset = layers.build_split(builder, gates, 1, 2)
        if linear_before_reset:
            recurrent_term = apply("float_mul", reset, _build_dense(builder, hidden, *candidate_parameters))
        else:
            recurrent_term = _build_dense(builder, apply("float_mul", reset, hidden), *candidate_parameters)
        candidate_sums = apply("float_add", candidate_input, recurrent_term)
        candidate = _build_activation(builder, options.candidate_activation, candidate_sums, options.clip)
        result = apply("float_add", candidate, apply("float_mul", update, apply("float_sub", hidden, candidate)))
        if options.gate_activation == "float_logistic":  # The result lies between `hidden` and `candidate`.
            builder.bounds[result] = max(get_magnitude_bound(builder, x) for x in (hidden, candidate))
        return _record_state(builder, result)

    return emit_cell


def build_lstm_cell(
    builder: QdqBuilder, recurrent_weights: Tensor, bias: Tensor, options: CellOptions = _DEFAULT_OPTIONS
) -> Cell:
    apply = builder.apply_formula
    peepholes = layers.build_split(builder, options.peepholes, 0, 3) if options.peepholes else None

    def emit_cell(projection: Tensor, state: list[Tensor]) -> list[Tensor]:
        hidden, cell_state = state
        sums = apply("float_add", projection, _build_dense(builder, hidden, recurrent_weights, bias))
        *gate_sums, candidate_sums = layers.build_split(builder, sums, 1, 4)

        def emit_gate(index: int) -> Tensor:
            x = gate_sums[index]
            x = apply("float_add", x, apply("float_mul", cell_state, peepholes[index])) if peepholes else x
            return _build_activation(builder, options.gate_activation, x, options.clip)

        input_gate = emit_gate(0)
        forget_gate = apply("float_sub", 1, input_gate) if options.couples_gates else emit_gate(2)
        candidate = _build_activation(builder, options.candidate_activation, candidate_sums, options.clip)
        cell_state = apply(
            "float_add", apply("float_mul", forget_gate, cell_state), apply("float_mul", input_gate, candidate)
        )
        output = _build_activation(builder, options.output_activation, cell_state, None)
        return _record_state(builder, apply("float_mul", emit_gate(1), output), cell_state)

    return emit_cell
