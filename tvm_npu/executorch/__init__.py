"""An ExecuTorch backend whose delegates run on the stock Ethos-U runtime."""

from importlib.util import find_spec

from tir_passes.support.errors import Refusal

if not find_spec("executorch"):
    raise Refusal("This needs the extra `executorch`. Install it with: pip install 'tvm-npu[executorch]'")

from tvm_npu.executorch.lowering import MethodReport, to_edge_transform_and_lower

__all__ = ["MethodReport", "to_edge_transform_and_lower"]
