"""The variables of a TFLite model, which become the states of its graph."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from relay_patterns.ir.graph import State
from relay_patterns.ir.tensor import Tensor
from tir_passes.support.errors import Refusal


class TensorKey(NamedTuple):
    subgraph_index: int
    tensor_index: int


class VariableTable:
    """Variable tensors keyed by subgraph and tensor index, and resource variables keyed by name."""

    def __init__(self) -> None:
        self.initial_values: dict[object, Tensor] = {}
        self.state_inputs: dict[object, Tensor] = {}
        self.current_values: dict[object, Tensor] = {}

    def read_variable(self, key: object, declared: Tensor) -> Tensor:
        if key not in self.current_values:
            self.current_values[key] = self.get_state_input(key, declared)
        return self.current_values[key]

    def get_state_input(self, key: object, declared: Tensor) -> Tensor:
        """Return the value of the variable at the start of an inference."""
        shape = self.initial_values[key].shape if key in self.initial_values else declared.shape
        return self.state_inputs.setdefault(key, replace(declared, shape=shape, data=None))

    def build_states(self) -> tuple[State, ...]:
        return tuple(self._build_state(key, current) for key, current in self.state_inputs.items())

    def _build_state(self, key: object, current: Tensor) -> State:
        values = [self.current_values[key], self.initial_values.get(key, current)]
        if any((value.size, value.dtype) != (current.size, current.dtype) for value in values):
            raise Refusal(f"Variable {current.name!r} changes its size or type. Give it one fixed shape and type.")
        # TFLite-Micro fills a resource variable with its zero point, but a variable tensor only if it is int8.
        starts_at_zero_point = current.dtype == "int8" or (current.dtype == "uint8" and not isinstance(key, TensorKey))
        fill_value = current.quantization.zero_point if current.quantization and starts_at_zero_point else 0
        initial_data = values[1].data
        return State(
            current,
            values[0],
            np.full(current.shape, fill_value if initial_data is None else initial_data, current.dtype),
        )
