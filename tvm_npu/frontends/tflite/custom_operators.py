"""The options and the hidden state of TFLite-Micro's custom operators."""

from collections.abc import Sequence
from typing import Any

from flatbuffers import flexbuffers

from tvm_npu.frontends.common import add_error_context
from tvm_npu.frontends.tflite import file

# The kernels of these operators keep state that no input tensor declares.
STATEFUL_CODES = frozenset(
    (
        "CIRCULAR_BUFFER",
        "SignalDelay",
        "SignalFilterBankSpectralSubtraction",
        "SignalFramer",
        "SignalOverlapAdd",
        "SignalStacker",
    )
)
_UNSTRIDED_SLOT_COUNTS = (5, 13, 25)  # Without `cycles_max`, TFLite-Micro gives other buffers a stride of 2.


def get_option_bytes(operator: Any) -> bytes:
    return b"" if operator.customOptions is None else bytes(operator.customOptions)


def parse_options(data: bytes) -> dict[str, Any]:
    return dict(flexbuffers.Loads(data)) if data else {}


def is_stateful(model: Any, subgraph: Any, operator: Any) -> bool:
    """Whether `operator` has state of its own, as opposed to a resource variable."""
    has_variable = any(subgraph.tensors[index].isVariable for index in operator.inputs if index >= 0)
    return has_variable or file.get_operator_code(model, operator) in STATEFUL_CODES


def get_stride(model: Any, subgraph: Any, operator: Any) -> int:
    """Return n if every nth inference that reaches `operator` continues after it. Only CIRCULAR_BUFFER has n > 1."""
    if file.get_operator_code(model, operator) != "CIRCULAR_BUFFER":
        return 1
    with add_error_context("CIRCULAR_BUFFER"):
        return _get_stored_stride(operator) or (
            1 if subgraph.tensors[operator.outputs[0]].shape[1] in _UNSTRIDED_SLOT_COUNTS else 2
        )


def has_ambiguous_stride(operator: Any, output_shape: Sequence[int]) -> bool:
    """Whether TFLite-Micro's default stride depends on how many buffers the process has prepared before."""
    return not _get_stored_stride(operator) and list(output_shape[2:]) == [2, 96]


def _get_stored_stride(operator: Any) -> int:
    return max(int(parse_options(get_option_bytes(operator)).get("cycles_max", 0)), 0)


def has_strided_buffer(model: Any) -> bool:
    """Whether the interpreter may abort an inference of `model` before its last operator."""
    return any(get_stride(model, subgraph, op) > 1 for subgraph in model.subgraphs for op in subgraph.operators)


def declare_persistent_tensors(model: Any) -> None:
    """Mark as variables the tensors that an inference reads from the previous one without declaring it.

    Those are the output of each CIRCULAR_BUFFER, and the outputs of a model whose inferences may be aborted.
    """
    can_abort = has_strided_buffer(model)
    for subgraph in model.subgraphs:
        for operator in subgraph.operators:
            is_buffer = file.get_operator_code(model, operator) == "CIRCULAR_BUFFER"
            for index in operator.outputs:
                subgraph.tensors[index].isVariable |= is_buffer or (can_abort and index in subgraph.outputs)
