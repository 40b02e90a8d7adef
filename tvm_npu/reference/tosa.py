"""Reference results for TOSA models, from the reference model in tosa-tools."""

from collections.abc import Sequence

import msgspec
import numpy as np

from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tosa import file
from tvm_npu.frontends.tosa.reader import TosaImporter
from tvm_npu.reference import ReferenceResult


def run_reference(
    data: bytes, runs: Sequence[Sequence[Array]], intermediates: Sequence[str] = ()
) -> list[ReferenceResult]:
    """Run the model once per input list. Also return the tensors in `intermediates` that the file defines."""
    block = file.parse_model(data)
    importer = TosaImporter(block)
    outputs = importer.build_graph().outputs
    intermediates = [name for name in intermediates if name in importer.producers and name not in block.outputs]
    dynamic_tensors = [name for name, tensor in block.tensors.items() if -1 in tensor.shape and name in importer.values]
    job = {
        "shapes": {name: importer.values[name].shape for name in dynamic_tensors},
        "intermediates": intermediates,
        "variable_dtypes": {name: file.decode_dtype(name, block.tensors[name]) for name in block.variables},
        "runs": [[(array.dtype.name.removeprefix("u"), array.tobytes()) for array in inputs] for inputs in runs],
    }
    try:
        results = msgspec.msgpack.decode(file.run_tosa_tools(data, job), type=list[list[bytes]])
    except file.TosaToolsError as failure:
        raise Refusal(f"TOSA's reference model cannot run this model on these inputs: {failure}") from failure
    tensors = [*outputs, *(importer.values[name] for name in intermediates)]
    expected = []
    for result in results:
        arrays = [np.frombuffer(raw, x.dtype).reshape(x.shape) for raw, x in zip(result, tensors, strict=True)]
        expected.append(
            ReferenceResult(arrays[: len(outputs)], dict(zip(intermediates, arrays[len(outputs) :], strict=True)))
        )
    return expected
