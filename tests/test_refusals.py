"""Refusals and remedies name the true cause."""

import pytest

import tvm_npu
from tests.models import TfliteBuilder, build_model
from tvm_npu.frontends.tflite.reader import import_tflite


def test_hybrid_layer_is_named():
    model = TfliteBuilder()
    x = model.add_op(
        "FULLY_CONNECTED", [model.add_input((1, 4)), model.add_weights((4, 4)), None], model.add_tensor((1, 4))
    )
    real = model.add_op("DEQUANTIZE", [x], model.add_tensor((1, 4), "float32"))
    y = model.add_op(
        "FULLY_CONNECTED", [real, model.add_weights((4, 4)), None], model.add_tensor((1, 4), "float32", name="head")
    )
    with pytest.raises(tvm_npu.Refusal, match=r"^1 layer.*float activations.*FULLY_CONNECTED 'head'"):
        import_tflite(model.serialize_model(y))


def test_attention_mask_is_named():
    model = TfliteBuilder()
    scores = model.add_input((1, 4), scale=1.3e36, zero_point=127)
    y = model.add_op("SOFTMAX", [scores], model.add_tensor((1, 4), scale=1 / 256, zero_point=-128), beta=1.0)
    with pytest.raises(tvm_npu.Refusal, match=r"(?s)attention mask.*keras.ops.where"):
        import_tflite(model.serialize_model(y))


def build_float_io_model(is_transposed):
    model = TfliteBuilder()
    x = model.add_input((1, 4, 4, 4), "float32")
    if is_transposed:
        x = model.add_op("TRANSPOSE", [x, model.add_constant([0, 2, 3, 1])], model.add_tensor_like(x))
    quantized = model.add_op("QUANTIZE", [x], model.add_tensor((1, 4, 4, 4)))
    y = model.add_op("MEAN", [quantized, model.add_constant([1, 2])], model.add_tensor((1, 4)))
    return model.serialize_model(model.add_op("DEQUANTIZE", [y], model.add_tensor((1, 4), "float32")))


@pytest.mark.parametrize(("keyword", "flag", "op_count"), [("integer_io", "--integer-io", 2), ("nhwc", "--nhwc", 1)])
def test_remedy_names_option_that_removes_operator(keyword, flag, op_count):
    model = build_float_io_model(is_transposed=keyword == "nhwc")
    cpu_ops = build_model(model).report["cpu_ops"]
    remedies = [remedy for op in cpu_ops for remedy in op["remedies"] if "--" in remedy]
    assert [flag in remedy for remedy in remedies] == [True] * op_count
    assert len(build_model(model, **{keyword: True}).report["cpu_ops"]) == len(cpu_ops) - op_count
