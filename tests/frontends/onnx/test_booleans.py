"""Operators on bool tensors equal ONNX Runtime's, or are refused."""

import numpy as np
import pytest
from onnx import TensorProto

import tvm_npu
from tests.frontends.onnx.models import OnnxModelBuilder, run_onnx_runtime, save_model
from tests.models import assert_outputs_equal

SHAPE = (1, 4, 4, 6)
SECOND_MASK = object()
SUPPORTED = [
    *((code, [[1]], {}) for code in ("ReduceMax", "ReduceMin")),
    *((code, [[1, 2]], {"keepdims": 0}) for code in ("ReduceMax", "ReduceMin")),
    ("ReduceMax", [], {}),
    ("ReduceMin", [], {"noop_with_empty_axes": 1}),
    *((code, [SECOND_MASK], {}) for code in ("And", "Or", "Equal")),
    *((code, [], {}) for code in ("Not", "Identity", "Flatten", "Transpose")),
    *(("Cast", [], {"to": dtype}) for dtype in (TensorProto.FLOAT, TensorProto.INT8, TensorProto.INT64)),
    ("Concat", [SECOND_MASK], {"axis": 1}),
    ("Slice", [[1], [3], [2]], {}),
    ("Gather", [[3, 0]], {"axis": 3}),
    ("Tile", [[1, 1, 2, 1]], {}),
    ("Expand", [[2, 4, 4, 6]], {}),
    ("Pad", [[0, 0, 1, 0, 0, 0, 0, 2], np.True_], {}),
]


def build_mask_model(code, operands, attributes):
    model = OnnxModelBuilder()
    first, second = (model.add_op("Greater", model.add_input(SHAPE), 0.0) for _ in range(2))
    operands = [second if operand is SECOND_MASK else operand for operand in operands]
    return model.build_model(model.add_op(code, first, *operands, **attributes)), model.samples


@pytest.mark.parametrize(("code", "operands", "attributes"), SUPPORTED)
def test_bool_operator_matches_onnx_runtime(tmp_path, code, operands, attributes):
    proto, samples = build_mask_model(code, operands, attributes)
    assert_outputs_equal(
        tvm_npu.build(save_model(proto, tmp_path)).run(*samples.values()), run_onnx_runtime(proto, samples)
    )


@pytest.mark.parametrize(
    ("code", "operands", "attributes"),
    [
        *((code, [SECOND_MASK], {}) for code in ("Max", "Min", "Mod", "Gather")),
        ("ArgMax", [], {"axis": 1}),
        ("MaxPool", [], {"kernel_shape": [2, 2]}),
    ],
)
def test_bool_arithmetic_is_refused(tmp_path, code, operands, attributes):
    proto, _ = build_mask_model(code, operands, attributes)
    with pytest.raises(tvm_npu.Refusal, match="cannot take bool operands"):
        tvm_npu.build(save_model(proto, tmp_path))
