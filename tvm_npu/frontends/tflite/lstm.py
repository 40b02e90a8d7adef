"""The integer LSTM, unrolled into dense and elementwise operators with TFLite-Micro's arithmetic."""

import math
from collections.abc import Sequence

import numpy as np

from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Quantization, Tensor
from relay_patterns.ops.elementwise.arithmetic import Add, Multiply
from relay_patterns.ops.layout import Slice
from relay_patterns.ops.linear.matmul import Dense
from relay_patterns.ops.linear.weighted import quantize_channel_scales
from relay_patterns.ops.tables.sigmoid import SEGMENT_TABLE, Logistic, Tanh
from tir_passes.hardware.accelerator import Rounding
from tir_passes.ir.layers import Scale
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite.elementwise import get_quantization
from tvm_npu.frontends.tflite.file import has_lstm_variant
from tvm_npu.frontends.tflite.lstm_unroller import (
    BIAS_INDICES,
    CELL_STATE_INDEX,
    GATES,
    HIDDEN_STATE_INDEX,
    INPUT_WEIGHT_INDICES,
    RECURRENT_WEIGHT_INDICES,
    LstmUnroller,
)
from tvm_npu.frontends.tflite.lstm_variants import INTERMEDIATE_COUNT, FloatLstm, LiteRtLstm
from tvm_npu.frontends.tflite.operation import TfliteOp, register_converter, register_float_converter

_PREACTIVATION_QUANTIZATION, _GATE_QUANTIZATION = Quantization(2**-12, 0), Quantization(2**-15, 0)
# Gates that share kernels. Fusing all four, or several time steps, would save a few more cycles but double the SRAM for
# pre-activations.
_FUSED_GATE_PAIRS = (("input", "update"), ("forget", "output"))
_MIN_UNFUSED_WEIGHT_COUNT = (
    16384  # From this many weights per gate, the fixed cycles per kernel do not justify the SRAM of fusion.
)

_DenseCall = tuple[Dense, *tuple[Tensor, ...]]  # A Dense operator and its constant arguments.


@register_converter("UNIDIRECTIONAL_SEQUENCE_LSTM", "LSTM")
def convert_lstm(op: TfliteOp) -> Tensor:
    """TFLite-Micro defines the arithmetic of the standard sequence LSTM, and LiteRT that of all others."""
    _check_integer_lstm(op)
    is_standard = op.code != "LSTM" and not has_lstm_variant([x is not None for x in op.inputs])
    return (_MicroLstm(op) if is_standard else LiteRtLstm(op)).unroll_sequence()


@register_float_converter("UNIDIRECTIONAL_SEQUENCE_LSTM", "LSTM")
def convert_float_lstm(op: TfliteOp) -> Tensor:
    return FloatLstm(op).unroll_sequence()


def _check_integer_lstm(op: TfliteOp) -> None:
    parameters = [
        x for index, x in enumerate(op.inputs) if x and index not in (0, HIDDEN_STATE_INDEX, CELL_STATE_INDEX)
    ]
    cell = op.inputs[CELL_STATE_INDEX] if len(op.inputs) > CELL_STATE_INDEX else None
    features = {
        "the legacy 8-bit kernel": cell is None or len(op.intermediates) > INTERMEDIATE_COUNT,
        "weights that are computed at run time": any(x.data is None for x in parameters),
        "an activation other than tanh": op.fused_activation != "TANH",
        f"a cell state of {cell and cell.dtype}": cell and cell.dtype != "int16",
    }
    if unsupported := [feature for feature, is_present in features.items() if is_present]:
        raise Refusal(f"The LSTM has {' and '.join(unsupported)}. Use a standard LSTM, or export it unrolled.")


class _MicroLstm(LstmUnroller):
    def __init__(self, op: TfliteOp) -> None:
        super().__init__(op)
        self.hidden_quantization, self.cell_quantization = get_quantization(self.hidden), get_quantization(self.cell)
        is_large = (
            op.inputs[INPUT_WEIGHT_INDICES[0]].size + op.inputs[RECURRENT_WEIGHT_INDICES[0]].size
            >= _MIN_UNFUSED_WEIGHT_COUNT
        )
        groups: Sequence[tuple[str, ...]] = [(gate,) for gate in GATES] if is_large else _FUSED_GATE_PAIRS
        self.dense_calls = {group: self._build_dense_calls(group) for group in groups}

    def emit_time_step(self, step: int, x: Tensor) -> None:
        gates: dict[str, Tensor] = {}

        def get_gate(name: str) -> Tensor:
            """Emit gate `name` on first use, which minimizes the live pre-activations."""
            if name not in gates:
                gates.update(self._emit_gates(step, x, next(group for group in self.dense_calls if name in group)))
            return gates[name]

        def add_step_node(name: str, operator: Operator, *args: Tensor) -> Tensor:
            return self.add_node(f"{step}/{name}", operator, *args)

        input_multiply = Multiply.from_quantization(
            _GATE_QUANTIZATION, _GATE_QUANTIZATION, self.cell_quantization, "int16"
        )
        input_term = add_step_node("added", input_multiply, get_gate("input"), get_gate("update"))
        forget_multiply = Multiply.from_quantization(
            _GATE_QUANTIZATION, self.cell_quantization, self.cell_quantization, "int16"
        )
        forget_term = add_step_node("kept", forget_multiply, get_gate("forget"), self.cell)
        cell_clip = int(min(self.op.options.cellClip / self.cell_quantization.scale, 32767))
        self.cell = add_step_node(
            "cell",
            Add(clamp=(-cell_clip, cell_clip) if self.op.options.cellClip > 0 else None),
            forget_term,
            input_term,
        )
        input_shift = 12 + round(math.log2(self.cell_quantization.scale))
        output_gate = get_gate("output")
        cell_activation = add_step_node(
            "squashed", Tanh(Scale(3 << max(input_shift, 0), max(-input_shift, 0))), self.cell, SEGMENT_TABLE
        )
        output_multiply = Multiply.from_quantization(
            _GATE_QUANTIZATION, _GATE_QUANTIZATION, self.hidden_quantization, self.hidden.dtype
        )
        self.hidden = add_step_node("hidden", output_multiply, cell_activation, output_gate)

    def _emit_gates(self, step: int, x: Tensor, group: tuple[str, ...]) -> dict[str, Tensor]:
        def add_gate_node(name: str, operator: Operator, *args: Tensor) -> Tensor:
            return self.add_node(f"{step}/{' and '.join(group)}/{name}", operator, *args)

        def split_gates(fused: Tensor) -> list[Tensor]:
            unit_count = self.cell.shape[1]
            columns = {gate: slice(index * unit_count, (index + 1) * unit_count) for index, gate in enumerate(group)}
            return [
                add_gate_node(f"{gate} part", Slice.from_index(fused.shape, [slice(None), columns[gate]]), fused)
                for gate in group
            ]

        (input_dense, *input_parameters), (recurrent_dense, *recurrent_parameters) = self.dense_calls[group]
        input_sums = add_gate_node("input sums", input_dense, x, *input_parameters)
        sums = add_gate_node(
            "sums",
            Add(),
            input_sums,
            add_gate_node("recurrent sums", recurrent_dense, self.hidden, *recurrent_parameters),
        )
        logistic, tanh = (
            Logistic.from_input_scale(_PREACTIVATION_QUANTIZATION.scale),
            Tanh.from_input_scale(_PREACTIVATION_QUANTIZATION.scale),
        )
        if "update" not in group:
            return dict(zip(group, split_gates(add_gate_node("gates", logistic, sums, SEGMENT_TABLE)), strict=True))
        parts = zip(group, split_gates(sums), strict=True)
        return {
            gate: add_gate_node(gate, tanh if gate == "update" else logistic, part, SEGMENT_TABLE)
            for gate, part in parts
        }

    def _build_dense_calls(self, group: tuple[str, ...]) -> tuple[_DenseCall, _DenseCall]:
        """Return the input and recurrent dense calls that compute all gates in `group`."""

        def select_gate_inputs(indices: range) -> list[Tensor]:
            return [self.op.inputs[indices[GATES.index(gate)]] for gate in group]

        biases = np.concatenate([np.asarray(bias.data) for bias in select_gate_inputs(BIAS_INDICES)])
        return (
            self._build_dense_call(
                self.op.inputs[0], select_gate_inputs(INPUT_WEIGHT_INDICES), make_constant(biases, "bias")
            ),
            self._build_dense_call(
                self.hidden,
                select_gate_inputs(RECURRENT_WEIGHT_INDICES),
                make_constant(np.zeros(1, biases.dtype), "bias"),
            ),
        )

    @staticmethod
    def _build_dense_call(x: Tensor, gate_weights: list[Tensor], bias: Tensor) -> _DenseCall:
        input_quantization = get_quantization(x)
        accumulator_scales = [input_quantization.scale * get_quantization(part).scale for part in gate_weights]
        has_int64_bias = bias.dtype == "int64"
        scales = quantize_channel_scales(
            np.repeat(accumulator_scales, gate_weights[0].shape[0]) / _PREACTIVATION_QUANTIZATION.scale,
            reduce_to_int16=has_int64_bias,
        )
        weights = make_constant(np.concatenate([np.asarray(part.data) for part in gate_weights]), gate_weights[0].name)
        rounding = Rounding.NATURAL if has_int64_bias else Rounding.DOUBLE
        return Dense(dtype="int16", input_zero=input_quantization.zero_point, rounding=rounding), weights, bias, *scales
