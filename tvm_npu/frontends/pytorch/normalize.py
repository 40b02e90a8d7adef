"""Rewrites a program so that no call mutates a tensor, every call is live, and each operator has one spelling."""

from collections import Counter
from dataclasses import replace

import numpy as np

from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import MALFORMED_MESSAGE, add_error_context
from tvm_npu.frontends.pytorch.program import AtenProgram, Call, Value

RESHAPE_OPERATORS = (
    "view",
    "_unsafe_view",
    "view_as",
    "reshape",
    "reshape_as",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
)
IDENTITY_OPERATORS = ("alias", "contiguous", "detach", "lift_fresh")
DROPOUT_OPERATORS = ("dropout", "feature_dropout", "alpha_dropout")
# The results of these operators may share memory with their input.
_VIEW_OPERATORS = frozenset(
    """as_strided chunk expand expand_as mT moveaxis movedim narrow numpy_T permute select slice split split_with_sizes
    swapaxes t to transpose type_as unbind unfold unsafe_chunk unsafe_split""".split()  # noqa: SIM905
) | {*RESHAPE_OPERATORS, *IDENTITY_OPERATORS, *DROPOUT_OPERATORS}
_FUSED_ACTIVATIONS = ("relu", "relu6", "hardtanh", "clamp")


def normalize_program(program: AtenProgram) -> AtenProgram:
    program = _remove_dead_calls(_remove_mutations(program))
    for name in program.states:
        with add_error_context(f"The buffer {name!r}"):
            program = _quantize_state(program, name)
    return program


def _remove_dead_calls(program: AtenProgram) -> AtenProgram:
    live_names, calls = {*program.outputs, *program.states.values()}, []
    for call in reversed(program.calls):
        if live_names.intersection(call.outputs):
            if call.operator == "copy":  # The destination gives only the type.
                call = replace(call, arguments={"src": call.arguments.get("src")})
            live_names.update(call.operands)
            view = call.operator.removesuffix("_copy")
            calls.append(replace(call, operator=view) if view in _VIEW_OPERATORS else call)
    constants = {name: data for name, data in program.constants.items() if name in live_names or name in program.states}
    return replace(program, calls=tuple(reversed(calls)), constants=constants)


def _remove_mutations(program: AtenProgram) -> AtenProgram:
    """Replace each in-place call with its functional form, and redirect later readers to its result."""
    successors: dict[str, str] = {}  # The next version of each tensor that a call mutated.
    storages: dict[str, str] = {}  # The tensor whose memory each view shares.
    versions: dict[str, int] = {}  # The number of writes to its storage that each tensor reflects.
    write_counts = Counter[str]()

    def get_latest(name: str) -> str:
        while name in successors:
            name = successors[name]
        if versions.get(name, 0) != write_counts[storages.get(name, name)]:
            raise Refusal(
                f"{name!r} is modified in place through a view. "
                "Remove the mutation before you save: program = program.run_decompositions({})"
            )
        return name

    calls, defined = [], {*program.inputs, *program.constants}
    for call in program.calls:
        if defined.intersection(call.outputs) or set(call.outputs).intersection(call.operands):
            raise Refusal(f"{call.outputs[0]!r} is defined twice. {MALFORMED_MESSAGE}")
        defined.update(call.outputs, call.operands)
        if not call.outputs:  # An assertion.
            continue
        call = replace(call, arguments=call.map_arguments(lambda name: Value(get_latest(name))))
        is_in_place = call.operator.endswith("_") and not call.operator.endswith("__")
        call = replace(call, operator=call.operator[:-1]) if is_in_place else call
        if (is_in_place or call.operator in _VIEW_OPERATORS) and call.operands:
            source = call.operands[0]
            storage = storages.get(source, source)
            if is_in_place:
                successors[source] = call.outputs[0]
                write_counts[storage] += call.operator not in _VIEW_OPERATORS
            storages |= dict.fromkeys(call.outputs, storage)
            versions |= dict.fromkeys(call.outputs, write_counts[storage])
        calls.append(call)
    states = {name: get_latest(name) for name in program.constants if write_counts[name]}
    outputs = tuple(map(get_latest, program.outputs))
    return replace(program, outputs=outputs, calls=tuple(calls), states={**program.states, **states})


def _quantize_state(program: AtenProgram, name: str) -> AtenProgram:
    """Store a float buffer as integers, if every call that reads it quantizes it in the same way."""
    readers = [call for call in program.calls if name in call.operands]
    is_result = name in (*program.outputs, *program.states.values())
    if is_result or not readers or readers[0].operator != "quantize_per_tensor" or readers[0].operands != [name]:
        return program
    first, quantized_type = readers[0], program.types[readers[0].outputs[0]]
    if any((call.operator, call.arguments) != (first.operator, first.arguments) for call in readers):
        return program
    arguments, final_name = first.arguments, f"{name}.next"
    with np.errstate(over="ignore"):
        rounded = np.rint(program.constants[name] * np.float32(1 / arguments["scale"])) + arguments["zero_point"]
    initial = rounded.clip(arguments["quant_min"], arguments["quant_max"]).astype(quantized_type.dtype)
    calls = [Call("alias", {"input": Value(name)}, call.outputs) if call in readers else call for call in program.calls]
    calls.append(replace(first, arguments={**arguments, "input": Value(program.states[name])}, outputs=(final_name,)))
    return replace(
        program,
        calls=tuple(calls),
        constants={**program.constants, name: initial},
        types={**program.types, name: quantized_type, final_name: quantized_type},
        states={**program.states, name: final_name},
    )


def assign_layer_names(program: AtenProgram) -> dict[Call, str]:
    """Name each call after its module, with its own name appended if the module has several calls.

    A quantize call becomes the integer form of the layer before it, so it takes that layer's name.
    """
    layer_counts = Counter(call.module for call in program.calls if "quantize_per_" not in call.operator)
    producers = {name: call for call in program.calls for name in call.outputs}
    names: dict[Call, str] = {}
    for call in program.calls:
        source = producers.get(call.operands[0]) if call.operands else None
        is_fused = call.operator in _FUSED_ACTIVATIONS and source and "quantize_per_" not in source.operator
        if "quantize_per_" in call.operator or is_fused:
            names[call] = names[source] if source in names else call.outputs[0]
        elif call.module and layer_counts[call.module] == 1:
            names[call] = call.module
        else:
            names[call] = ".".join(filter(None, [call.module, call.outputs[0]]))
    return names
