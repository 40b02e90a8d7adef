"""Reference results for TFLite models, from TFLite-Micro's kernels or else LiteRT's reference kernels.

The two differ in FULLY_CONNECTED and LSTM, so a model that TFLite-Micro does not fully support runs one operator at a
time.
"""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite import file
from tvm_npu.frontends.tflite.compression import decompress_listed_tensors
from tvm_npu.frontends.tflite.custom_operators import declare_persistent_tensors, has_strided_buffer, is_stateful
from tvm_npu.frontends.tflite.subgraphs import get_callees
from tvm_npu.reference.interpreters import LITERT, MICRO, InterpreterError, TensorValues
from tvm_npu.reference.tflite_kernels import (
    has_dynamic_shapes,
    run_on_engine,
    run_operator,
    set_output_shapes,
    widen_int4_constants,
)
from tvm_npu.reference.tflite_signal import has_unwritten_elements


class ReferenceResult(NamedTuple):
    """The result of one run."""

    outputs: list[Array]
    tensors: dict[str, Array]  # The outputs of every operator by tensor name, if requested.


def run_reference(
    data: bytes, runs: Sequence[Sequence[Array]], include_intermediates: bool = False, engine: str | None = None
) -> list[ReferenceResult]:
    """Run a .tflite model once per input list, preserving state. `engine` forces MICRO or LITERT."""
    model = file.parse_model(data)
    widen_int4_constants(model)
    decompress_listed_tensors(model)  # TFLite-Micro's Python package is built without this format.
    declare_persistent_tensors(model)
    main = model.subgraphs[0]
    computed_indices = [index for operator in main.operators for index in operator.outputs]
    computed_indices = [index for index in computed_indices if file.TYPES[main.tensors[index].type] != "resource"]
    feeds = [dict(zip(main.inputs, inputs, strict=True)) for inputs in runs]
    try:
        results = _run_model(model, feeds, computed_indices if include_intermediates else [], engine)
    except InterpreterError as failure:
        raise Refusal(f"The reference kernels cannot run this model: {failure}") from failure
    return [
        ReferenceResult(
            [_get_value(model, values, i) for i in main.outputs],
            {main.tensors[i].name: values[i] for i in computed_indices if include_intermediates},
        )
        for values in results
    ]


def has_engine_dependent_rounding(data: bytes) -> bool:
    """Whether the .tflite file has an operator that LiteRT rounds differently from TFLite-Micro."""
    model = file.parse_model(data)
    codes = {file.get_operator_code(model, operator) for subgraph in model.subgraphs for operator in subgraph.operators}
    return not codes.isdisjoint(("FULLY_CONNECTED", "UNIDIRECTIONAL_SEQUENCE_LSTM"))


def _run_model(
    model: Any, feeds: list[TensorValues], intermediates: list[int], engine: str | None
) -> list[TensorValues]:
    if engine:
        return run_on_engine(engine, model, feeds, intermediates)
    main = model.subgraphs[0]
    with contextlib.suppress(InterpreterError):
        if feeds and has_dynamic_shapes(main.tensors):
            computed_indices = [index for operator in main.operators for index in operator.outputs]
            dynamic_indices = [index for index in computed_indices if has_dynamic_shapes([main.tensors[index]])]
            set_output_shapes(model, run_on_engine(LITERT, model, feeds[:1], dynamic_indices)[0])
        if not has_unwritten_elements(model):
            return run_on_engine(MICRO, model, feeds, intermediates)
    if has_strided_buffer(model):
        raise InterpreterError("its operators must run one at a time, where a CIRCULAR_BUFFER cannot abort the others")
    results = [dict(feed) for feed in feeds]
    if any(get_callees(op) or file.get_operator_code(model, op) == "VAR_HANDLE" for op in main.operators):
        interpreter = _SequentialInterpreter(model)
        for values in results:
            interpreter.run_subgraph(0, values)
    else:
        for operator in main.operators:
            run_operator(model, operator, results)
    return results


def _get_value(model: Any, values: dict[int, Any], index: int) -> Any:
    return values[index] if index in values else file.decode_tensor(model, model.subgraphs[0].tensors[index]).data


class _SequentialInterpreter:
    """Runs one inference at a time, with control flow and resource variables emulated in Python."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._variables: dict[tuple[bytes, bytes], Array] = {}
        self._initializers_run: set[int] = set()
        self._histories: dict[Any, list[TensorValues]] = defaultdict(list)  # The operands of each stateful operator.

    def run_subgraph(self, index: int, values: dict[int, Any]) -> list[Any]:
        """Add every tensor of the subgraph to `values`, and return its outputs. A resource handle is its name."""
        model = copy.copy(self._model)
        [subgraph] = model.subgraphs = [self._model.subgraphs[index]]
        for operator in subgraph.operators:
            code = file.get_operator_code(model, operator)
            if get_callees(operator) or code in ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"):
                arguments = [_get_value(model, values, i) for i in operator.inputs]
                values |= zip(operator.outputs, self._emulate_operator(model, operator, arguments), strict=True)
                continue
            history = self._histories[operator] if is_stateful(model, subgraph, operator) else []
            history.append({i: values[i] for i in operator.inputs if i in values})
            runs = [dict(operands) for operands in history]  # A stateful operator replays its earlier calls.
            run_operator(model, operator, runs)
            values |= runs[-1]
        return [_get_value(model, values, i) for i in subgraph.outputs]

    def _call_subgraph(self, index: int, arguments: Sequence[Any]) -> list[Any]:
        return self.run_subgraph(index, dict(zip(self._model.subgraphs[index].inputs, arguments, strict=True)))

    def _emulate_operator(self, model: Any, operator: Any, arguments: list[Any]) -> list[Any]:
        options = operator.builtinOptions or operator.builtinOptions2
        match code := file.get_operator_code(model, operator):
            case "VAR_HANDLE":
                return [(options.container or b"", options.sharedName)]
            case "READ_VARIABLE":
                declared = file.decode_tensor(model, model.subgraphs[0].tensors[operator.outputs[0]])
                fill_value = declared.quantization.zero_point if declared.quantization else 0
                return [self._variables.get(arguments[0], np.full(declared.shape, fill_value, declared.dtype))]
            case "ASSIGN_VARIABLE":
                self._variables[arguments[0]] = arguments[1]
                return []
            case "CALL_ONCE":
                if options.initSubgraphIndex not in self._initializers_run:
                    self._initializers_run.add(options.initSubgraphIndex)
                    self._call_subgraph(options.initSubgraphIndex, [])
                return []
            case "WHILE":
                while self._call_subgraph(options.condSubgraphIndex, arguments)[0].item():
                    arguments = self._call_subgraph(options.bodySubgraphIndex, arguments)
                return arguments
            case "IF":
                branch_index = options.thenSubgraphIndex if arguments[0].item() else options.elseSubgraphIndex
                return self._call_subgraph(branch_index, arguments[1:])
            case "STABLEHLO_COMPOSITE":
                return self._call_subgraph(options.decompositionSubgraphIndex, arguments)
        raise InterpreterError(f"{code} calls a subgraph")
