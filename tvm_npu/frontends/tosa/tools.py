"""The calls to tosa-tools. They run in a `Worker`, since the native code prints, and may crash on a malformed file."""

import sys
from typing import Any

import msgspec


def describe_model(model: Any) -> dict[str, Any]:
    """Return the fields of `file.Block` for the main block of `model`. Control flow names a block or its region."""
    callees = {
        name: _describe_block(block)
        for region in model.regions
        for block in reversed(region.basicBlocks)
        if block.name != _get_main_block(model).name
        for name in {region.name, block.name}
    }
    return _describe_block(_get_main_block(model)) | {"callees": callees}


def _describe_block(block: Any) -> dict[str, Any]:
    tensors = {name: block.tensors[name] for name in block.tensors.keys()}  # noqa: SIM118
    return {
        "inputs": block.inputs,
        "outputs": block.outputs,
        "tensors": {name: [x.shape, x.dtype.name, bytes(x.data), x.is_unranked] for name, x in tensors.items()},
        "shapes": {name: bytes(block.shapes[name].data) for name in block.shapes.keys()},  # noqa: SIM118
        "operators": [[op.op.name, op.inputs, op.outputs, _decode_attributes(op.attributes)] for op in block.operators],
        "variables": {name: x.variable_name or name for name, x in tensors.items() if x.is_variable},
    }


def _decode_attributes(attributes: Any) -> dict[str, Any]:
    values = {name: getattr(attributes, name) for name in dir(attributes) if not name.startswith("_")}
    return {name: getattr(value, "name", value) for name, value in values.items()}  # Enum values become their names.


def run_model(
    model: Any,
    shapes: dict[str, list[int]],
    intermediates: list[str],
    variable_dtypes: dict[str, str],
    runs: list[list[Any]],
) -> list[list[bytes]]:
    """Return the bytes of the outputs, then of `intermediates`, for each list of [dtype, bytes] inputs."""
    import numpy as np
    import tosa_tools.tosa_reference_model as reference

    block = _get_main_block(model)
    for name, shape in shapes.items():
        for axis, size in enumerate(shape):
            block.tensors[name].SetDimSize(axis, size)
    constant_shapes = {op.outputs[0] for op in block.operators if op.op.name == "CONST_SHAPE"}
    for op in block.operators:
        if op.op.name == "RESHAPE" and op.outputs[0] in shapes and op.inputs[1] in constant_shapes:
            block.shapes[op.inputs[1]].dims = shapes[op.outputs[0]]
    # The reference model starts every call from the stored variables, so each run stores the last values written.
    writes = (op for op in block.operators if op.inputs and op.outputs and op.outputs[0] in block.tensors)
    updates = {op.outputs[0]: op.inputs[0] for op in writes if block.tensors[op.outputs[0]].is_variable}
    result_names = [*block.outputs, *intermediates]
    for name in dict.fromkeys([*intermediates, *updates.values()]):
        if name not in block.outputs:
            block.addOutput(name)
    for name, dtype in variable_dtypes.items():
        if not block.tensors[name].data:
            block.tensors[name].data = np.zeros(block.tensors[name].shape, dtype)
    # Without a level, the reference model's limit on the exponent of a size is 0.
    level = "EIGHTK" if any(op.op.name.startswith(("EXP2", "LOG2")) for op in block.operators) else "NONE"
    data, results = model.serialize(), []
    for inputs in runs:
        outputs, status = reference.run(
            data, [np.frombuffer(values, dtype) for dtype, values in inputs], tosa_level=level
        )
        if status != reference.GraphStatus.TOSA_VALID:
            sys.exit(f"The graph status is {status.name}.")
        values = {name: output.tobytes() for name, output in zip(block.outputs, outputs, strict=True)}
        results.append([values[name] for name in result_names])
        for variable, source in updates.items():
            block.tensors[variable].data = np.frombuffer(values[source], variable_dtypes[variable])
        data = model.serialize() if updates else data
    return results


def _get_main_block(model: Any) -> Any:
    blocks = [block for region in model.regions for block in region.basicBlocks]
    return next((block for block in blocks if block.name == "main"), blocks[0])


def handle_request(data: bytes, job: dict[str, Any] | None) -> bytes:
    """Return the results of `run_model` for `job`, or else of `describe_model`, as MessagePack."""
    import tosa_tools.tosa_serializer as serializer

    model = serializer.TosaSerializer("")
    if not model.deserializeFlatbuffer(data):
        sys.exit(1)
    return msgspec.msgpack.encode(run_model(model, **job) if job else describe_model(model))
