"""Measure the error of an imported `.pt2` program against a NumPy interpreter of its quantize/dequantize graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relay_patterns.ir.graph import Graph
from tir_passes.ir.views import Array
from tvm_npu.frontends.common import add_error_context
from tvm_npu.frontends.pytorch import file
from tvm_npu.frontends.pytorch.normalize import normalize_program
from tvm_npu.frontends.pytorch.program import AtenProgram
from tvm_npu.frontends.pytorch.reader import AtenImporter
from tvm_npu.reference.aten import KERNELS
from tvm_npu.reference.float_comparison import FloatComparison


def run_program(program: AtenProgram, parameters: Sequence[Array]) -> dict[str, Array]:
    """Return every tensor of a normalized program. `parameters` are its inputs, followed by its states."""
    values = {**program.constants, **dict(zip((*program.inputs, *program.states), parameters, strict=True))}

    def get_argument(name: str) -> Any:
        return values[name].astype(float) if values[name].dtype.kind == "f" else values[name]

    for call in program.calls:
        with add_error_context(f"In the reference, node {call.outputs[0]!r}"), np.errstate(all="ignore"):
            results = KERNELS[call.operator](program.types[call.outputs[0]].shape, **call.map_arguments(get_argument))
            for name, value in zip(call.outputs, results if isinstance(results, list) else [results], strict=False):
                values[name] = np.asarray(value).astype(program.types[name].dtype).reshape(program.types[name].shape)
    return values


class PyTorchComparison(FloatComparison):
    """Both sides start each run from the state that the imported graph computed."""

    name = "the float program"
    description = "the program's float arithmetic in NumPy"

    def __init__(self, data: bytes) -> None:
        self._program = program = normalize_program(file.parse_model(data))
        imported = AtenImporter(program)
        graph = imported.graph
        self._state = [state.initial for state in graph.states]
        stateless_graph = Graph(graph.parameters, graph.results, graph.nodes)
        super().__init__(stateless_graph, imported.values, imported.builder.has_fixed_point_cells)

    def run_inference(self, inputs: Sequence[Array]) -> list[Array]:
        results, output_count = super().run_inference([*inputs, *self._state]), len(self._program.outputs)
        self._state = results[output_count:]
        return results[:output_count]

    def run_reference(self, inputs: Sequence[Array], names: Sequence[str]) -> Mapping[str, Array]:
        values = run_program(self._program, inputs)
        result_names = zip(self._graph.outputs, (*self._program.outputs, *self._program.states.values()), strict=True)
        return values | {x.name: values[name] for x, name in result_names}
