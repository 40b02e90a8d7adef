"""Resize selects the same elements as ONNX Runtime, in every opset and mode."""

import itertools

import numpy as np
import pytest

import tvm_npu
from tests.frontends.onnx.models import OnnxModelBuilder, assert_close, run_onnx_runtime, save_model
from tvm_npu.frontends.onnx.reader import OnnxImporter
from tvm_npu.runtime.executor import GraphRunner

TRANSFORMATIONS = {  # with an opset that has each
    "tf_half_pixel_for_nn": 11,
    "asymmetric": 13,
    "align_corners": 13,
    "half_pixel": 18,
    "pytorch_half_pixel": 18,
    "half_pixel_symmetric": 19,
}
NO_OPERAND = np.empty(0, np.float32)


def create_scales(height, width):
    return np.float32([1, 1, height, width])


def assert_resizes_match(opset, cases, **attributes):
    """Each case has the input's height and width, and the operands after the input."""
    model = OnnxModelBuilder(opset)
    outputs = [
        model.add_op("Resize", model.add_input((1, 2, *shape)), *operands, **attributes) for shape, operands in cases
    ]
    proto = model.build_model(*outputs)
    actual = GraphRunner(OnnxImporter(proto).graph).run(*model.samples.values())
    for case, *pair in zip(cases, actual, run_onnx_runtime(proto, model.samples), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4, err_msg=str(case), strict=True)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_opset_10_rounds_each_axis_separately(mode):
    cases = [((10, 10), [create_scales(*scales)]) for scales in itertools.product((0.6, 1, 2), (0.75, 1.04, 1.5))]
    assert_resizes_match(10, cases, mode=mode)


def test_opset_10_resize_on_npu(tmp_path):
    model = OnnxModelBuilder(10, "uint8")
    x = model.add_op("Resize", model.add_input((1, 3, 10, 10)), create_scales(2, 0.5), mode="nearest")
    assert_close(model.build_model(model.add_op("QuantizeLinear", x, 0.031, np.uint8(135))), tmp_path)


@pytest.mark.parametrize("nearest_mode", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil", None])
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_modes_match_onnx_runtime(transformation, nearest_mode):
    """Most of these sizes put a position within float32 rounding of an integer or a tie."""
    cases = [
        ((20, 10), [NO_OPERAND, create_scales(0.3, 1.2)]),
        ((21, 14), [NO_OPERAND, create_scales(0.6, 1.04)]),
        ((21, 3), [NO_OPERAND, create_scales(1.04, 1.2)]),  # The shape stays the same.
        ((7, 3), [NO_OPERAND, NO_OPERAND, [1, 2, 2, 13]]),
        ((14, 5), [NO_OPERAND, NO_OPERAND, [1, 2, 1, 5]]),
    ]
    attributes = {"mode": "nearest", "nearest_mode": nearest_mode} if nearest_mode else {"mode": "linear"}
    opset = TRANSFORMATIONS[transformation]
    assert_resizes_match(opset, cases, coordinate_transformation_mode=transformation, **attributes)


@pytest.mark.parametrize(("opset", "message"), [(9, "opset 9"), (10, "Upsample")])
def test_upsample_is_refused(tmp_path, opset, message):
    """Opset 10, the first with quantization, removed Upsample."""
    model = OnnxModelBuilder(opset)
    proto = model.build_model(model.add_op("Upsample", model.add_input((1, 1, 4, 4)), create_scales(2, 2)))
    with pytest.raises(tvm_npu.Refusal, match=message):
        tvm_npu.build(save_model(proto, tmp_path))
