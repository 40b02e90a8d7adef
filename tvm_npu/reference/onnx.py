"""Measure the error of an imported model against ONNX Runtime."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from relay_patterns.ir.tensor import Tensor
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.onnx import file
from tvm_npu.frontends.onnx.reader import OnnxImporter
from tvm_npu.reference.float_comparison import FloatComparison


class OnnxRuntimeComparison(FloatComparison):
    name = "ONNX Runtime"
    description = f"ONNX Runtime {onnxruntime.__version__}"

    def __init__(self, data: bytes, directory: Path) -> None:
        model = file.parse_model(data, directory)
        imported = OnnxImporter(model)
        super().__init__(imported.graph, imported.values, imported.builder.has_fixed_point_cells)
        _convert_weights_to_uint8(model, imported.values)
        self._session = _create_session(model, self._checked_tensors)

    def run_reference(self, inputs: Sequence[Array], names: Sequence[str]) -> Mapping[str, Array]:
        feed = {x.name: value for x, value in zip(self._graph.inputs, inputs, strict=True)}
        try:
            return dict(zip(names, self._session.run(names, feed), strict=True))
        except Exception as error:  # ONNX Runtime's exceptions have no more specific common base class.
            raise Refusal(f"ONNX Runtime cannot run the model: {error}. Check the inputs.") from error


def _convert_weights_to_uint8(model: onnx.ModelProto, values: Mapping[str, Tensor]) -> None:
    """Convert int8 weights to uint8 where the input is uint8.

    On x86 processors without VNNI, ONNX Runtime saturates uint8 * int8 sums at 16 bits.
    """
    for node_index, node in enumerate(model.graph.node):
        if node.op_type in ("QLinearConv", "QLinearMatMul", "QGemm") and values[node.input[0]].dtype == "uint8":
            # Inputs 3 and 5 are the weights and their zero point.
            constants = {index: values[node.input[index]].data for index in (3, 5)}
            for index, signed in constants.items():
                if signed is not None and signed.dtype == np.int8 and constants[3] is not None:
                    node.input[index] = name = f"{node.input[index]}/unsigned/{node_index}"
                    unsigned = np.asarray(signed.view(np.uint8) ^ 0x80)
                    model.graph.initializer.append(onnx.numpy_helper.from_array(unsigned, name))


def _create_session(model: onnx.ModelProto, extra_outputs: Mapping[Tensor, str]) -> Any:
    declared = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in set(extra_outputs.values()) - declared)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    # Run the nodes without fusion.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.disable_telemetry_events()
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no more specific common base class.
        raise Refusal(f"ONNX Runtime cannot load the model: {error}. Export it for an older opset.") from error
