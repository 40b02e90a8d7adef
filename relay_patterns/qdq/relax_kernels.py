"""Recognizes the TIR functions that TVM's ONNX importer generates for Clip and Pad."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, sym, te, tirx, topi

from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Pad
from relay_patterns.qdq.builder import QdqBuilder
from relay_patterns.shapes import get_static_shape


def convert_prim_func(builder: QdqBuilder, function: Any, inputs: Sequence[Tensor]) -> Tensor | None:
    """Convert `function` if it is structurally equal to a TOPI definition. Its name is not reliable."""
    if {x.dtype for x in inputs} != {"float32"} or len(function.params) != len(inputs) + 1:
        return None
    blocks = [
        block for block in _collect_nodes(function.body, s_tir.SBlock) if isinstance(block.body, tirx.BufferStore)
    ]
    if len(blocks) != 1 or len(inputs) > 2:
        return None
    value = blocks[0].body.value
    if len(inputs) == 2 and isinstance(value, tirx.Max | tirx.Min):
        name = "maximum" if isinstance(value, tirx.Max) else "minimum"
        is_scalar_clip = inputs[1].size == 1 and _matches_definition(function, getattr(topi, name))
        return builder.apply_formula(f"float_{name}", *inputs) if is_scalar_clip else None
    op = _match_pad(function, blocks[0]) if len(inputs) == 1 else None
    return builder.apply_op(op, *inputs) if op else None


def _match_pad(function: Any, block: Any) -> Pad | None:
    loads, values = _collect_nodes(block.body.value, tvm.ir.TensorLoad), _collect_nodes(block.body.value, tirx.FloatImm)
    source, result = (get_static_shape(buffer) for buffer in function.params)
    if len(loads) != 1 or len(values) > 1 or not len(source) == len(result) == len(block.iter_vars):
        return None
    shifts = [
        sym.Analyzer().simplify(iter_var.var - index)
        for iter_var, index in zip(block.iter_vars, loads[0].indices, strict=True)
    ]
    if not all(isinstance(shift, tirx.IntImm) for shift in shifts):
        return None
    before = [int(shift) for shift in shifts]
    after = [
        result_size - source_size - pad_before
        for result_size, source_size, pad_before in zip(result, source, before, strict=True)
    ]
    value = values[0].value if values else 0.0
    is_pad = min(before + after, default=-1) >= 0 and _matches_definition(
        function, lambda x: topi.nn.pad(x, before, after, value)
    )
    return Pad(tuple(zip(before, after, strict=True)), value) if is_pad else None


def _collect_nodes(node: Any, node_type: type) -> list[Any]:
    matches: list[Any] = []
    tvm_ffi.structural_walk(node, [(node_type, matches.append)])
    return matches


def _matches_definition(function: Any, compute: Callable[..., te.Tensor]) -> bool:
    inputs = [te.placeholder(buffer.shape, buffer.dtype) for buffer in list(function.params)[:-1]]
    expected = te.create_prim_func([*inputs, compute(*inputs)], "int64")
    return bool(tvm_ffi.structural_equal(*(tirx.PrimFunc(f.params, f.body) for f in (function, expected))))
