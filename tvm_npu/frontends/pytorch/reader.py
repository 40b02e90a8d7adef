"""Traverses the calls of a PyTorch program, and dispatches each to its registered converter."""

from dataclasses import replace
from typing import Any

import numpy as np

from relay_patterns import limits
from relay_patterns.ir.graph import Graph, State, make_constant
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.ops.layout import Reshape
from relay_patterns.qdq.builder import QdqBuilder
from relay_patterns.simplify import simplify_graph
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import MALFORMED_MESSAGE, add_error_context
from tvm_npu.frontends.pytorch import elementwise, file, layout, quantized, reductions, sequences, windows  # noqa: F401
from tvm_npu.frontends.pytorch.normalize import assign_layer_names, normalize_program
from tvm_npu.frontends.pytorch.operation import CONVERTERS, AtenOp
from tvm_npu.frontends.pytorch.program import SUPPORTED_DTYPES, AtenProgram, Call

_QUANTIZATION_HINT = (
    "The NPU needs integer activations and weights. Quantize the model with EthosUQuantizer or XNNPACKQuantizer: "
    "call prepare_pt2e, run calibration samples, call convert_pt2e, and export the result."
)


def import_pt2(data: bytes) -> Graph:
    return import_program(file.parse_model(data))


def import_program(program: AtenProgram) -> Graph:
    _check_quantized(program)
    return convert_program(program)


def convert_program(program: AtenProgram) -> Graph:
    program = normalize_program(program)
    if unsupported := list(dict.fromkeys(call.operator for call in program.calls if call.operator not in CONVERTERS)):
        raise Refusal(
            f"There is no kernel for these operators: {', '.join(map(ascii, unsupported[:12]))}. "
            "Replace them with those in docs/pytorch.md, or decompose them with ExportedProgram.run_decompositions."
        )
    return simplify_graph(AtenImporter(program).graph)


def _check_quantized(program: AtenProgram) -> None:
    operators = {call.operator for call in program.calls}
    if dynamic := sorted(operator for operator in operators if "choose_qparams" in operator):
        raise Refusal(f"This program is quantized dynamically: it has {dynamic[0]}. {_QUANTIZATION_HINT}")
    if not any("quantize_per_" in operator for operator in operators):
        is_prepared = any("activation_post_process" in call.module for call in program.calls)
        state = "has observers, but convert_pt2e was not called" if is_prepared else "is a float model"
        raise Refusal(f"This program {state}. {_QUANTIZATION_HINT}")


def get_output_name(index: int) -> str:
    return f"output_{index}"


class AtenImporter:
    """Converts a normalized program to `graph`, which keeps its channels-first tensors. `values` maps their names."""

    def __init__(self, program: AtenProgram) -> None:
        if not program.outputs:
            raise Refusal(f"The program returns no tensor. {MALFORMED_MESSAGE}")
        self._program = program
        self.builder = QdqBuilder([])
        self._scalars: dict[tuple[TensorType, bytes], Tensor] = {}
        self._results: dict[str, list[Tensor]] = {}
        self.values = {name: Tensor(name, *self._get_type(name)) for name in (*program.inputs, *program.states)}
        parameters = dict(self.values)
        for call, layer_name in assign_layer_names(program).items():
            self.builder.name = layer_name
            with add_error_context(f"Node {call.outputs[0]!r} ({call.operator!a}, of layer {layer_name!r})"):
                self._convert_call(call)
        outputs = tuple(self._emit_result(name, get_output_name(i)) for i, name in enumerate(program.outputs))
        states = tuple(self._make_state(parameters[name], final) for name, final in program.states.items())
        inputs = tuple(parameters[name] for name in program.inputs)
        self.graph = self.builder.finalize_graph(Graph(inputs, outputs, tuple(self.builder.graph.nodes), states))

    def _get_type(self, name: str) -> TensorType:
        if name not in self._program.types:
            raise Refusal(f"{name!r} has no declared type. {MALFORMED_MESSAGE}")
        if (declared := self._program.types[name]).dtype not in SUPPORTED_DTYPES:
            raise Refusal(
                f"{name!r} is {declared.dtype}. Export the model in float32, and quantize it to 8 or 16 bits."
            )
        return declared

    def _get_value(self, name: str) -> Tensor:
        if name in self.values:
            return self.values[name]
        if (data := self._program.constants.get(name)) is None:
            self._get_type(name)
            raise Refusal(f"{name!r} is an unsupported result, such as the indices of a pool, or nothing computes it.")
        with np.errstate(over="ignore"):
            constant = make_constant(data.astype(np.float32) if data.dtype == np.float64 else data, name)
        if data.size == 1:  # Equal scalars are one tensor, so that the calls that read them can be merged.
            constant = self._scalars.setdefault((self._program.types[name], data.tobytes()), constant)
        return self.values.setdefault(name, constant)

    def _convert_call(self, call: Call) -> None:
        """Convert `call`, unless an earlier call is equivalent: PT2E's decompositions repeat subexpressions."""
        declared = self._get_type(call.outputs[0])
        key = repr((call.operator, declared, call.map_arguments(lambda name: ("tensor", id(self._get_value(name))))))
        if key not in self._results:
            arguments: dict[str, Any] = call.map_arguments(self._get_value)
            converted = CONVERTERS[call.operator](AtenOp(call.operator, *declared, self.builder), **arguments)
            self._results[key] = [converted] if isinstance(converted, Tensor) else list(converted)
            limits.check_count("operators", len(self._results), limits.MAX_TENSORS)
        for name, result in zip(call.outputs, self._results[key], strict=False):
            self._check_type(name, result)
            self.values[name] = result

    def _check_type(self, name: str, x: Tensor) -> None:
        if (x.shape, x.dtype) != (declared := self._get_type(name)):
            raise Refusal(
                f"{name!r} is declared as {declared.dtype}{list(declared.shape)}, "
                f"but computed as {x.dtype}{list(x.shape)}. {MALFORMED_MESSAGE}"
            )

    def _emit_result(self, name: str, result_name: str) -> Tensor:
        x = self._get_value(name)
        if x.data is not None:
            return replace(x, name=result_name)
        return self.builder.graph.apply_op(Reshape(x.shape), x, name=result_name, quantization=x.quantization)

    def _make_state(self, current: Tensor, final_name: str) -> State:
        final = self._emit_result(final_name, f"{current.name}.next")
        self._check_type(current.name, final)
        return State(current, final, self._program.constants[current.name])
