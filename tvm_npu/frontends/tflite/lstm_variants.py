"""LSTMs with coupled input and forget gates, peepholes, layer normalization or a projection, and float LSTMs."""

import math
from dataclasses import replace

import numpy as np

from relay_patterns.ir.fixed_functions import Q0_ONE
from relay_patterns.ir.fixed_point import quantize_scale
from relay_patterns.ir.graph import make_constant
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Quantization, Tensor
from relay_patterns.ops.cpu.fixed_normalization import FixedLayerNorm
from relay_patterns.ops.cpu.float_ops import FloatDense
from relay_patterns.ops.elementwise.arithmetic import Add, Multiply, Subtract
from relay_patterns.ops.elementwise.lstm_activations import FixedLogistic, FixedTanh
from relay_patterns.ops.elementwise.unary import Cast
from relay_patterns.ops.linear.matmul import Dense
from relay_patterns.ops.linear.weighted import quantize_channel_scales
from relay_patterns.qdq import formulas
from tir_passes.ir.layers import Scale
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite.elementwise import get_quantization
from tvm_npu.frontends.tflite.floats import apply_fused_activation
from tvm_npu.frontends.tflite.lstm_unroller import (
    BIAS_INDICES,
    GATES,
    INPUT_WEIGHT_INDICES,
    LAYER_NORM_INDICES,
    PEEPHOLE_INDICES,
    PROJECTION_BIAS_INDEX,
    PROJECTION_WEIGHT_INDEX,
    RECURRENT_WEIGHT_INDICES,
    LstmUnroller,
)
from tvm_npu.frontends.tflite.operation import TfliteOp

INTERMEDIATE_COUNT = 5  # The intermediate tensors hold the quantization of four gates and of the unprojected output.
_INPUT, _FORGET, _UPDATE, _OUTPUT = range(len(GATES))
_GATE_INTEGER_BITS, _MAX_CELL_INTEGER_BITS = 3, 6
_FLOAT_NORM_EPSILON = 1e-8


class LiteRtLstm(LstmUnroller):
    """The int8 LSTM with an int16 cell in LiteRT's arithmetic, which derives its scales in float32."""

    def __init__(self, op: TfliteOp) -> None:
        super().__init__(op)
        self.hidden_quantization = get_quantization(self.hidden)
        self.cell_exponent = round(math.log2(get_quantization(self.cell).scale))
        is_cell_supported = 0 <= 15 + self.cell_exponent <= _MAX_CELL_INTEGER_BITS
        if op.inputs[0].dtype != "int8" or len(op.intermediates) != INTERMEDIATE_COUNT or not is_cell_supported:
            raise Refusal(
                f"Only a standard sequence LSTM can lack an int8 input, {INTERMEDIATE_COUNT} intermediate tensors "
                "or a cell scale from 2^-15 to 2^-9. Convert it again with int8 activations."
            )

    def emit_time_step(self, step: int, x: Tensor) -> None:
        options, cell_scale = self.op.options, 2.0**self.cell_exponent
        forget_gate = self._emit_gate(x, _FORGET)
        if self.get_optional_input(INPUT_WEIGHT_INDICES[_INPUT]):
            input_gate = self._emit_gate(x, _INPUT)
        else:
            input_gate = self._emit_op(Subtract(), make_constant(np.int16(32767), "one"), forget_gate)
        # A multiplier of almost 1 leaves only the second rounding, with ties away from zero.
        forget_term = self._emit_op(Multiply(scale=Scale(Q0_ONE, 31 + 15)), forget_gate, self.cell)
        input_multiply = Multiply(scale=Scale(Q0_ONE, 31 + 30 + self.cell_exponent))
        input_term = self._emit_op(input_multiply, input_gate, self._emit_gate(x, _UPDATE))
        cell_clamp = _get_symmetric_clamp(options.cellClip / cell_scale, "int16")
        self.cell = self._emit_op(Add(clamp=cell_clamp), forget_term, input_term)

        unprojected = get_quantization(self.op.intermediates[-1])
        output_scale = quantize_scale(float(np.float32(2**-30 / unprojected.scale)))
        self.hidden = self._emit_op(
            Multiply(unprojected.zero_point, output_scale, dtype="int8"),
            self._emit_gate(x, _OUTPUT),
            self._emit_op(FixedTanh(15 + self.cell_exponent, step_count=self.step_count), self.cell),
        )
        if weights := self.get_optional_input(PROJECTION_WEIGHT_INDEX):
            result = self.hidden_quantization
            dense = Dense(
                dtype="int8",
                input_zero=unprojected.zero_point,
                output_zero=result.zero_point,
                clamp=_get_symmetric_clamp(np.float32(options.projClip) / np.float32(result.scale), "int8"),
            )
            bias = self.get_optional_input(PROJECTION_BIAS_INDEX)
            self.hidden = self._emit_dense(dense, self.hidden, unprojected, weights, bias, result.scale)

    def _emit_gate(self, x: Tensor, gate: int) -> Tensor:
        inputs, norm_weights = self.op.inputs, self.get_optional_input(LAYER_NORM_INDICES[gate])
        bias = inputs[BIAS_INDICES[gate]]
        scale = (
            get_quantization(self.op.intermediates[gate]).scale if norm_weights else 2.0 ** (_GATE_INTEGER_BITS - 15)
        )
        source, state = get_quantization(inputs[0]), self.hidden_quantization
        input_dense, recurrent_dense = (
            Dense(dtype="int16", input_zero=source.zero_point),
            Dense(dtype="int32", input_zero=state.zero_point),
        )
        sums = self._emit_dense(
            input_dense, x, source, inputs[INPUT_WEIGHT_INDICES[gate]], None if norm_weights else bias, scale
        )
        terms = [
            self._emit_dense(recurrent_dense, self.hidden, state, inputs[RECURRENT_WEIGHT_INDICES[gate]], None, scale)
        ]
        if peephole := self.get_optional_input(PEEPHOLE_INDICES[gate]):
            factor = np.float32(2.0**self.cell_exponent * get_quantization(peephole).scale / scale)
            terms.append(
                self._emit_op(Multiply(scale=quantize_scale(float(factor)), dtype="int32"), self.cell, peephole)
            )
        for term in terms:  # The sum saturates after each term, but the term itself does not.
            sums = self._emit_op(Add(dtype="int16"), self._emit_op(Cast("int32"), sums), term)
        if norm_weights:
            weight_scale = get_quantization(norm_weights).scale
            normalize = FixedLayerNorm(quantize_scale(weight_scale * 2**12), max(1, int(10000 * weight_scale)))
            sums = self._emit_op(normalize, sums, norm_weights, bias)
        activation = FixedTanh(_GATE_INTEGER_BITS) if gate == _UPDATE else FixedLogistic()
        return self._emit_op(replace(activation, step_count=self.step_count), sums)

    def _emit_dense(
        self, dense: Dense, x: Tensor, source: Quantization, weights: Tensor, bias: Tensor | None, output_scale: float
    ) -> Tensor:
        factor = np.float32(get_quantization(weights).scale) * np.float32(source.scale) / np.float32(output_scale)
        bias = bias or make_constant(np.zeros(1, np.int32), "bias")
        return self._emit_op(dense, x, weights, bias, *quantize_channel_scales(factor))

    def _emit_op(self, operator: Operator, *args: Tensor) -> Tensor:
        return self.add_node(str(len(self.op.graph.nodes)), operator, *args)


def _get_symmetric_clamp(limit: float | np.float32, dtype: str) -> tuple[int, int] | None:
    magnitude = int(min(limit, np.iinfo(dtype).max))
    return (-magnitude, magnitude) if magnitude > 0 else None


class FloatLstm(LstmUnroller):
    def emit_time_step(self, step: int, x: Tensor) -> None:
        builder, apply = self.op.builder, self.op.builder.apply_formula
        builder.set_name(f"{self.op.outputs[0].name}/{step}")
        forget_gate = self._emit_gate(x, _FORGET)
        has_input_gate = self.get_optional_input(INPUT_WEIGHT_INDICES[_INPUT])
        input_gate = self._emit_gate(x, _INPUT) if has_input_gate else apply("float_sub", 1, forget_gate)
        input_term = apply("float_mul", input_gate, self._emit_gate(x, _UPDATE))
        self.cell = self._clip_values(
            apply("float_add", apply("float_mul", forget_gate, self.cell), input_term), self.op.options.cellClip
        )
        self.hidden = apply("float_mul", self._emit_gate(x, _OUTPUT), apply_fused_activation(self.op, self.cell))
        if weights := self.get_optional_input(PROJECTION_WEIGHT_INDEX):
            projected, bias = (
                builder.apply_op(FloatDense(), self.hidden, weights),
                self.get_optional_input(PROJECTION_BIAS_INDEX),
            )
            self.hidden = self._clip_values(
                formulas.build_scale_and_bias(builder, projected, None, bias), self.op.options.projClip
            )

    def _emit_gate(self, x: Tensor, gate: int) -> Tensor:
        builder, inputs = self.op.builder, self.op.inputs
        sums = builder.apply_formula(
            "float_add",
            builder.apply_op(FloatDense(), x, inputs[INPUT_WEIGHT_INDICES[gate]]),
            builder.apply_op(FloatDense(), self.hidden, inputs[RECURRENT_WEIGHT_INDICES[gate]]),
        )
        if peephole := self.get_optional_input(PEEPHOLE_INDICES[gate]):
            sums = builder.apply_formula("float_add", sums, builder.apply_formula("float_mul", self.cell, peephole))
        if norm_weights := self.get_optional_input(LAYER_NORM_INDICES[gate]):
            sums = formulas.build_normalization(builder, sums, (1,), _FLOAT_NORM_EPSILON, norm_weights, None)
        sums = builder.apply_formula("float_add", sums, inputs[BIAS_INDICES[gate]])
        return (
            apply_fused_activation(self.op, sums) if gate == _UPDATE else builder.apply_formula("float_logistic", sums)
        )

    def _clip_values(self, x: Tensor, limit: float) -> Tensor:
        return self.op.builder.apply_formula("float_clip", x, -limit, limit) if limit > 0 else x
