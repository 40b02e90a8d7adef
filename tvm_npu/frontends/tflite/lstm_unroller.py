"""The operands of TFLite's LSTM operators, and the loop over their time steps."""

from abc import ABC, abstractmethod

from relay_patterns import limits
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Concatenate, Reshape, Slice, Transpose
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite.operation import TfliteOp

GATES = ("input", "forget", "update", "output")
# Indices into the operator's inputs, in the order of GATES. The update gate has no peephole.
INPUT_WEIGHT_INDICES, RECURRENT_WEIGHT_INDICES, BIAS_INDICES = range(1, 5), range(5, 9), range(12, 16)
PEEPHOLE_INDICES, LAYER_NORM_INDICES = (9, 10, None, 11), range(20, 24)
PROJECTION_WEIGHT_INDEX, PROJECTION_BIAS_INDEX, HIDDEN_STATE_INDEX, CELL_STATE_INDEX = range(16, 20)


class LstmUnroller(ABC):
    def __init__(self, op: TfliteOp) -> None:
        if getattr(op.options, "diagonalRecurrentTensors", False):
            raise Refusal("The LSTM has diagonal recurrent weights. Use a standard LSTM, or export it unrolled.")
        self.op, self.step_count = op, 1
        self.hidden: Tensor = op.inputs[HIDDEN_STATE_INDEX]
        self.cell: Tensor = op.inputs[CELL_STATE_INDEX]

    @abstractmethod
    def emit_time_step(self, step: int, x: Tensor) -> None:
        """Advance `hidden` and `cell` by the input rows `x`."""

    def unroll_sequence(self) -> Tensor:
        x = self.op.inputs[0]
        if self.op.code == "LSTM":  # This operator takes one step.
            self.emit_time_step(0, x)
            result = self.add_node("result", Reshape(self.hidden.shape), self.hidden)
        elif self.op.options.timeMajor:
            result = self._emit_time_steps(x)
        else:
            sequence = self._emit_time_steps(self.add_node("by time", Transpose((1, 0, 2)), x))
            result = self.add_node("by batch", Transpose((1, 0, 2)), sequence)
        self.op.update_variable(HIDDEN_STATE_INDEX, self.hidden)
        self.op.update_variable(CELL_STATE_INDEX, self.cell)
        return result

    def _emit_time_steps(self, x: Tensor) -> Tensor:
        limits.check_count("steps in a sequence", x.shape[0], limits.MAX_TIME_STEPS)
        self.step_count, results = x.shape[0], []
        for step in range(self.step_count):
            step_input = self.add_node(f"{step}/slice", Slice.from_index(x.shape, [slice(step, step + 1)]), x)
            self.emit_time_step(step, self.add_node(f"{step}/rows", Reshape(x.shape[1:]), step_input))
            results.append(self.add_node(f"{step}/result", Reshape((1, *self.hidden.shape)), self.hidden))
        return self.add_node("steps", Concatenate(0), *results)

    def get_optional_input(self, index: int | None) -> Tensor | None:
        return self.op.inputs[index] if index is not None and index < len(self.op.inputs) else None

    def add_node(self, name: str, operator: Operator, *args: Tensor) -> Tensor:
        return self.op.graph.apply_op(operator, *args, name=f"{self.op.outputs[0].name}/{name}")
