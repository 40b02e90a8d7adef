"""Reject unsupported kinds of model before any operator is converted."""

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from relay_patterns import limits
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite.file import BUILTINS, TYPES, get_buffer_data, get_operator_code, get_scales
from tvm_npu.frontends.tflite.subgraphs import get_callees

_WEIGHTED_CODES = {
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "FULLY_CONNECTED",
    "TRANSPOSE_CONV",
    "LSTM",
    "SVDF",
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
}
_MAX_LISTED_NAMES = 12
_QUANTIZED_DTYPES = {"int8", "uint8", "int16"}
_QUANTIZATION_HINT = (
    "The NPU needs integer activations and weights. Convert it again with full-integer quantization:\n"
    "  converter.optimizations = [tf.lite.Optimize.DEFAULT]\n"
    "  converter.representative_dataset = a_generator_of_sample_inputs\n"
    "  converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]"
)


class _WeightedLayer(NamedTuple):
    description: str
    dtypes: list[str | None]  # Of the input and the weights.

    @property
    def is_hybrid(self) -> bool:
        return self.dtypes[0] == "float32" and self.dtypes[-1] in ("int8", "uint8", "int4")


class NothingToOffload(Refusal):
    """The model is well formed, but it is already compiled or has no integer activations."""


def check_stored_form(model: Any) -> None:
    if any(get_operator_code(model, op) == "ethos-u" for subgraph in model.subgraphs for op in subgraph.operators):
        raise NothingToOffload(
            "This model is already compiled for an Ethos-U, as by Vela. Give the .tflite it was made from."
        )


def _list_reachable_operators(model: Any) -> list[tuple[Any, Any]]:
    """Return each operator that an inference can run, with its subgraph."""
    indices, operators = [0], []
    for index in indices:
        for operator in (subgraph := model.subgraphs[index]).operators:
            operators.append((subgraph, operator))
            indices += [
                i for i in dict.fromkeys(get_callees(operator)) if i not in indices and 0 <= i < len(model.subgraphs)
            ]
    return operators


def _list_weighted_layers(model: Any) -> list[_WeightedLayer]:
    layers = []
    for subgraph, operator in _list_reachable_operators(model):
        code = get_operator_code(model, operator)
        operands = [subgraph.tensors[i] for i in operator.inputs[code == "TRANSPOSE_CONV" :] if i >= 0][:2]
        if code in _WEIGHTED_CODES and operands and operator.outputs:
            description = f"{code} {subgraph.tensors[operator.outputs[0]].name!r}"
            layers.append(_WeightedLayer(description, [TYPES.get(tensor.type) for tensor in operands]))
    return layers


def check_quantization(model: Any) -> None:
    main, layers = model.subgraphs[0], _list_weighted_layers(model)
    if any(layer.is_hybrid for layer in layers) and not any(
        _QUANTIZED_DTYPES.issuperset(layer.dtypes[:1]) for layer in layers
    ):
        raise NothingToOffload(f"This is a dynamic-range model: only its weights are quantized. {_QUANTIZATION_HINT}")
    activation_dtypes = {TYPES.get(tensor.type) for tensor in main.tensors if get_buffer_data(model, tensor) is None}
    compute_dtypes = {dtype for layer in layers for dtype in layer.dtypes} or activation_dtypes
    if "float32" in compute_dtypes and not compute_dtypes & _QUANTIZED_DTYPES:
        raise NothingToOffload(f"This is a float model. {_QUANTIZATION_HINT}")


def validate_model(model: Any, supported_codes: Container[str]) -> None:
    check_stored_form(model)
    check_quantization(model)
    if hybrids := [layer.description for layer in _list_weighted_layers(model) if layer.is_hybrid]:
        raise Refusal(
            f"{len(hybrids)} layer(s) have integer weights and float activations, which TFLite-Micro rejects too: "
            f"{', '.join(hybrids[:_MAX_LISTED_NAMES])}. {_QUANTIZATION_HINT}"
        )
    operators = _list_reachable_operators(model)
    codes = [get_operator_code(model, operator) for _, operator in operators]
    for code, (subgraph, operator) in zip(codes, operators, strict=True):
        for tensor in (subgraph.tensors[i] for i in operator.inputs if code == "SOFTMAX" and i >= 0):
            limits.check_softmax_scale(tensor.name, float(get_scales(tensor).max(initial=0)))
    check_lstm_steps(model, operators)
    unsupported = [
        code if code in BUILTINS.values() else f"{code!r} (custom)"
        for code in dict.fromkeys(codes)
        if code not in supported_codes
    ]
    if unsupported:
        raise Refusal(
            f"There is no kernel for these operators: {', '.join(unsupported[:_MAX_LISTED_NAMES])}. "
            "Replace them, compute them in the application, or use `tvm-npu compile --output-format tflite`, "
            "which leaves them to the interpreter."
        )


def check_lstm_steps(model: Any, operators: Iterable[tuple[Any, Any]]) -> None:
    """Refuse LSTMs that together unroll past the limit on layers. `operators` holds (subgraph, operator) pairs."""
    counts = (
        _count_integer_time_steps(subgraph, operator)
        for subgraph, operator in operators
        if get_operator_code(model, operator) == "UNIDIRECTIONAL_SEQUENCE_LSTM"
    )
    # The converter refuses a longer sequence, which the tflite format then leaves to the interpreter.
    if (step_count := sum(count for count in counts if count <= limits.MAX_TIME_STEPS)) > limits.MAX_LSTM_STEPS:
        raise Refusal(
            f"The model's LSTMs have {step_count:,} time steps in all. The limit is {limits.MAX_LSTM_STEPS:,}, "
            "because they are unrolled. Export it for shorter sequences and run it repeatedly, as state persists."
        )


def _count_integer_time_steps(subgraph: Any, lstm: Any) -> int:
    inputs = [subgraph.tensors[i] for i in lstm.inputs[:1] if i >= 0]
    time_axis = 0 if getattr(lstm.builtinOptions, "timeMajor", False) else 1
    return sum(
        int(x.shape[time_axis])
        for x in inputs
        if "int" in TYPES.get(x.type, "") and x.shape is not None and len(x.shape) == 3
    )
