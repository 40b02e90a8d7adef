"""ONNX models in QDQ or QOperator form."""

from importlib.util import find_spec

from tir_passes.support.errors import Refusal

if not (find_spec("onnx") and find_spec("onnxruntime")):
    raise Refusal("ONNX models need the extra `onnx`. Install it with: pip install 'tvm-npu[onnx]'")
