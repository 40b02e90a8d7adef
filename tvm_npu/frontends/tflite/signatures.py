"""Selects one signature of a TFLite model, so that every later stage can read subgraph 0."""

from typing import Any

from relay_patterns.ir.graph import Signature
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import add_error_context
from tvm_npu.frontends.tflite import file
from tvm_npu.frontends.tflite.subgraphs import get_callees, replace_callees

DEFAULT_SIGNATURE = "serving_default"


def select_signature(data: bytes, name: str | None) -> tuple[bytes, Any]:
    """Return a file whose subgraph 0 and only signature are the selected ones, and its parsed model."""
    model = file.parse_model(data)
    definitions = model.signatureDefs or []
    if not definitions:
        return data, model
    names = [_decode_name(definition.signatureKey) for definition in definitions]
    if name is None and (len(names) == 1 or DEFAULT_SIGNATURE in names):
        name = names[0] if len(names) == 1 else DEFAULT_SIGNATURE
    if name not in names:
        raise Refusal(
            f"The model has no signature {DEFAULT_SIGNATURE if name is None else name!r}. "
            f"Select one with --signature: {', '.join(map(repr, names))}."
        )
    definition = definitions[names.index(name)]
    if len(definitions) == 1 and definition.subgraphIndex == 0:
        return data, model
    with add_error_context(f"Signature {name!r}"):
        _extract_signature(model, definition)
        data = file.serialize_model(model)
    return data, file.parse_model(data)


def read_signature(model: Any, subgraph_index: int = 0) -> Signature | None:
    """Return the first signature of a subgraph. After `select_signature`, subgraph 0 has the only one."""
    definitions = [entry for entry in model.signatureDefs or () if entry.subgraphIndex == subgraph_index]
    if not definitions:
        return None
    definition, subgraph = definitions[0], model.subgraphs[subgraph_index]

    def get_keys(entries: Any, indices: list[int]) -> tuple[str, ...]:
        keys = {entry.tensorIndex: _decode_name(entry.name) for entry in entries or ()}
        return tuple(keys.get(index, subgraph.tensors[index].name) for index in indices)

    return Signature(
        _decode_name(definition.signatureKey),
        get_keys(definition.inputs, subgraph.inputs),
        get_keys(definition.outputs, subgraph.outputs),
    )


def _extract_signature(model: Any, definition: Any) -> None:
    """Keep only the signature's subgraph and its callees: TFLite-Micro needs kernels for every subgraph."""
    retained = [definition.subgraphIndex]
    for index in retained:
        for operator in model.subgraphs[index].operators:
            retained += [callee for callee in dict.fromkeys(get_callees(operator)) if callee not in retained]
            replace_callees(operator, retained.index)
    subgraphs = [model.subgraphs[index] for index in retained]
    model.subgraphs, model.signatureDefs, definition.subgraphIndex = subgraphs, [definition], 0
    # An offline memory plan lists the tensors of all subgraphs in their original order.
    model.metadata = [entry for entry in model.metadata or () if entry.name != b"OfflineMemoryAllocation"]


def _decode_name(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")
