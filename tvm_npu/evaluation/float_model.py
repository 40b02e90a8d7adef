"""The float model from which a quantized model was made, as a .tflite or ONNX file."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends import ONNX, TFLITE, read_file, select_importer
from tvm_npu.frontends.tflite import file
from tvm_npu.support.worker import Worker, WorkerCrashError

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)
_worker = Worker()

type Sample = Sequence[Array]


def convert_layout(array: Array, shape: tuple[int, ...]) -> Array:
    """Transpose `array` between NHWC and NCHW if only that gives it `shape`."""
    layouts = [array, *(array.transpose(axes) for axes in (TO_NCHW, TO_NHWC) if array.ndim == 4)]
    return next((candidate for candidate in layouts if candidate.shape == shape), array)


class FloatModel(ABC):
    input_types: list[tuple[tuple[int, ...], str]]  # The shape and dtype of each input.
    output_names: list[str]
    tensor_names: list[str]  # The float results of all operators.

    def compute_tensors(self, samples: Sequence[Sample], names: Sequence[str]) -> list[list[Array]]:
        """Return the tensors `names` for each sample of real values."""
        return self._run_samples([self.convert_sample(sample) for sample in samples], names)

    def convert_sample(self, sample: Sample) -> list[Array]:
        """Convert `sample` to this model's types and, between NHWC and NCHW, to its layout."""
        converted = [
            np.asarray(convert_layout(array, shape), dtype, order="C")
            for array, (shape, dtype) in zip(sample, self.input_types, strict=False)
        ]
        if len(converted) != len(sample) or [x.shape for x in converted] != [shape for shape, _ in self.input_types]:
            raise Refusal(
                f"The float model takes {[list(shape) for shape, _ in self.input_types]}, and the quantized model "
                f"{[list(x.shape) for x in sample]}. Give the float model that was quantized."
            )
        return converted

    @abstractmethod
    def _run_samples(self, samples: Sequence[Sample], names: Sequence[str]) -> list[list[Array]]: ...


class _TfliteFloatModel(FloatModel):
    def __init__(self, data: bytes) -> None:
        self._data, main = data, file.parse_model(data).subgraphs[0]
        self._indices = {tensor.name: index for index, tensor in enumerate(main.tensors)}
        self.input_types = [(tuple(main.tensors[i].shape), file.TYPES[main.tensors[i].type]) for i in main.inputs]
        self.output_names = [main.tensors[index].name for index in main.outputs]
        results = (main.tensors[index] for operator in main.operators for index in operator.outputs)
        self.tensor_names = [tensor.name for tensor in results if file.TYPES.get(tensor.type) == "float32"]

    def _run_samples(self, samples: Sequence[Sample], names: Sequence[str]) -> list[list[Array]]:
        from tvm_npu.evaluation.float_tflite import run_samples

        indices, preserves_tensors = [self._indices[name] for name in names], not set(names) <= set(self.output_names)
        try:
            results = _worker.call_function(run_samples, self._data, samples, indices, preserves_tensors)
        except WorkerCrashError:
            results = "it aborted"
        if isinstance(results, str):
            raise Refusal(f"LiteRT cannot run the float model: {results}. Export it again.")
        return results


class _OnnxFloatModel(FloatModel):
    def __init__(self, data: bytes, directory: Path) -> None:
        from tvm_npu.frontends.onnx.file import parse_model  # Refuses if the onnx extra is not installed.

        import onnx  # isort: skip
        import onnxruntime  # isort: skip

        model = onnx.shape_inference.infer_shapes(parse_model(data, directory))
        graph = model.graph
        self.output_names = [value.name for value in graph.output]
        results = {name for node in graph.node for name in node.output}
        inner_values = [value for value in graph.value_info if value.name in results - set(self.output_names)]
        graph.output.extend(inner_values)
        self.tensor_names = [x.name for x in graph.output if x.type.tensor_type.elem_type == onnx.TensorProto.FLOAT]
        initializers = {tensor.name for tensor in graph.initializer}
        inputs = {value.name: value.type.tensor_type for value in graph.input if value.name not in initializers}
        self._input_names = list(inputs)
        self.input_types = [
            (
                tuple(max(1, axis.dim_value) for axis in x.shape.dim),
                onnx.helper.tensor_dtype_to_np_dtype(x.elem_type).name,
            )
            for x in inputs.values()
        ]
        try:
            self._session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions have no more specific common base class.
            raise Refusal(f"ONNX Runtime cannot load the float model: {error}. Export it again.") from error

    def _run_samples(self, samples: Sequence[Sample], names: Sequence[str]) -> list[list[Array]]:
        try:
            return [self._session.run(names, dict(zip(self._input_names, x, strict=True))) for x in samples]
        except Exception as error:
            raise Refusal(f"ONNX Runtime cannot run the float model: {error}. Export it again.") from error


def read_float_model(path: Path) -> FloatModel:
    data = read_file(path)
    importer = select_importer(path, data)
    if importer not in (TFLITE, ONNX):
        raise Refusal(f"{path} cannot be the float model. Export it as a .tflite or an .onnx file.")
    model = _TfliteFloatModel(data) if importer is TFLITE else _OnnxFloatModel(data, path.parent)
    if not model.tensor_names:
        raise Refusal(f"{path} computes no float32 tensor. Give the model as it was before quantization.")
    return model
