"""Emulates the inferences that TFLite-Micro aborts at a CIRCULAR_BUFFER with a stride.

Every operator is computed in every inference. After such a buffer, states and outputs take their new values only in the
inferences that TFLite-Micro continues.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from relay_patterns.ir.graph import GraphBuilder, make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.scalar import FORMULAS
from relay_patterns.ops.elementwise.arithmetic import Add
from relay_patterns.ops.layout import Reshape
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import add_error_context
from tvm_npu.frontends.tflite.custom_operators import get_stride, has_ambiguous_stride
from tvm_npu.frontends.tflite.variables import VariableTable

_MAX_STRIDE = np.iinfo(np.int16).max
_COMPUTED_SUFFIX = "/computed"  # The name of an output passes to its selected value.
_REMEDY = "or use `--output-format tflite`, which leaves it to the interpreter."


class AbortEmulator:
    """Wraps the conversion of the operators of the main subgraph of `model`."""

    def __init__(self, model: Any, graph: GraphBuilder, variables: VariableTable) -> None:
        self._model, self._graph, self._variables = model, graph, variables
        self._is_running: Tensor | None = None  # None stands for a constant true.
        self._conditions: dict[int, Tensor | None] = {}  # `_is_running` at the producer of each tensor index.
        for subgraph in model.subgraphs[1:]:
            if any(get_stride(model, subgraph, operator) > 1 for operator in subgraph.operators):
                raise Refusal(
                    f"A called subgraph has a CIRCULAR_BUFFER with a stride. Move it to the main one, {_REMEDY}"
                )

    def convert_operators(self, add_operator: Callable[[int, Any], None]) -> None:
        main, values = self._model.subgraphs[0], self._variables
        for position, operator in enumerate(main.operators):
            previous_values = dict(values.current_values) if self._is_running else {}
            stride = get_stride(self._model, main, operator)
            if self._is_running:
                for index in set(operator.outputs).intersection(main.outputs):
                    main.tensors[index].name += _COMPUTED_SUFFIX
            add_operator(position, operator)
            with add_error_context(f"Operator {position}"):
                is_due = self._count_inference(operator, stride) if stride > 1 else None
                if self._is_running:
                    for key, value in values.current_values.items():
                        previous = previous_values.get(key) or values.get_state_input(key, value)
                        values.current_values[key] = self._select_value(self._is_running, value, previous)
            self._conditions |= dict.fromkeys(operator.outputs, self._is_running)
            if is_due and self._is_running:
                is_due = self._graph.apply_op(
                    FORMULAS["logical_and"], self._is_running, is_due, name=f"{is_due.name}/all"
                )
            self._is_running = is_due or self._is_running

    def select_output(self, index: int, value: Tensor) -> Tensor:
        """Return the output with the tensor index `index`, which keeps its previous value in an aborted inference."""
        if (condition := self._conditions.get(index)) is None:
            return value
        key, name = ("output", index), value.name.removesuffix(_COMPUTED_SUFFIX)
        if key not in self._variables.current_values:  # A tensor may be listed as several outputs.
            previous = self._variables.get_state_input(key, replace(value, name=f"{name}/previous"))
            self._variables.current_values[key] = self._select_value(condition, value, previous)
        selected = self._variables.current_values[key]
        return self._graph.apply_op(Reshape(value.shape), selected, name=name, quantization=value.quantization)

    def _count_inference(self, operator: Any, stride: int) -> Tensor:
        """Advance the counter of the buffer `operator`, and return whether the inference continues after it."""
        output, apply = self._model.subgraphs[0].tensors[operator.outputs[0]], self._graph.apply_op
        if stride > _MAX_STRIDE or has_ambiguous_stride(operator, output.shape):
            raise Refusal(f"Its stride is unspecified or over {_MAX_STRIDE}. Set its option cycles_max, {_REMEDY}")
        key, name = ("phase", operator.outputs[0]), f"{output.name}/phase"
        zero, one, last = (make_constant(np.int16(value), "count") for value in (0, 1, stride - 1))
        phase = self._variables.read_variable(key, Tensor(name, (1,), "int16"))
        is_due = apply(FORMULAS["equal"], phase, last, name=f"{name}/is_last")
        incremented = apply(Add(), phase, one, name=f"{name}/incremented")
        self._variables.current_values[key] = apply(FORMULAS["select"], is_due, zero, incremented, name=f"{name}/next")
        return apply(Reshape(()), is_due, name=f"{name}/is_due")

    def _select_value(self, condition: Tensor, value: Tensor, previous: Tensor) -> Tensor:
        if value is previous:
            return value
        name, apply = f"{value.name}/selected_{len(self._graph.nodes)}", self._graph.apply_op
        previous = apply(Reshape(value.shape), previous, name=f"{name}/previous")
        return apply(FORMULAS["select"], condition, value, previous, name=name, quantization=value.quantization)
