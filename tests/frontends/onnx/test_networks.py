"""End-to-end ONNX tests: layout, cost, error against ONNX Runtime, and the command line."""

import numpy as np
import pytest

import tvm_npu
from relay_patterns import dialect
from tests import models as tflite
from tests.frontends.onnx.models import OnnxModelBuilder, assert_close, save_model
from tests.frontends.onnx.networks import build_residual_network, convert_tflite_to_onnx
from tvm_npu.cli import main
from tvm_npu.reference.onnx import OnnxRuntimeComparison
from tvm_npu.runtime.executor import generate_random_inputs
from tvm_npu.verification import verify

CLASSIFIERS = "micro_kws_qdq", "micro_kws_qop", "mobilenet_v2_035_qdq", "mobilenet_v2_035_qop_u8", "yamnet_256_qdq"


def list_operator_names(mod):
    return [node.op.name.removeprefix("qnn.") for node in dialect.from_relax(mod).nodes]


def assert_same_cost(data, directory, optimise):
    tflite_report = tflite.build_model(data, optimise=optimise).report
    onnx_report = tvm_npu.build(
        save_model(convert_tflite_to_onnx(data), directory), "ethos-u55-128", optimise=optimise, nhwc=True
    ).report
    assert (onnx_report["npu_regions"], onnx_report["cpu_ops"]) == (1, [])
    for key in ("sram_bytes", "cycles"):
        assert onnx_report[key] == pytest.approx(tflite_report[key], rel=0.05)


@pytest.mark.parametrize("optimise", ["Performance", "Size"])
def test_cost_matches_equivalent_tflite_model(optimise, tmp_path):
    assert_same_cost(build_residual_network(), tmp_path, optimise)


@pytest.mark.parametrize("name", ["kws_ref_model", "pretrainedResnet_quant"])
def test_public_network_cost_matches_tflite(name, corpus, tmp_path):
    assert_same_cost((corpus / "models" / f"{name}.tflite").read_bytes(), tmp_path, "Performance")


@pytest.mark.parametrize("name", [*CLASSIFIERS, "vittrack_qdq"])
def test_public_network_is_close_to_onnx_runtime(name, corpus):
    path = corpus / "onnx" / f"{name}.onnx"
    partition, comparison = tvm_npu.partition(path), OnnxRuntimeComparison(path.read_bytes(), path.parent)
    for inputs in generate_random_inputs(partition.graph.inputs, 2, seed=0):
        comparison.run_inference(inputs)
    assert not comparison.mismatches
    assert len(comparison.operator_errors) >= 15
    # On the transformer, ONNX Runtime's own results vary by 10% with its kernel selection.
    assert max(output_error.relative_error for output_error in comparison.output_errors) <= (
        0.05 if name in CLASSIFIERS else 0.1
    )
    if name in CLASSIFIERS:
        assert len(partition.regions) == 1
        assert [node.op.name for node in partition.reasons] == ["qnn.quantize_to_even", "qnn.dequantize"]


@pytest.fixture
def float_io():
    builder = OnnxModelBuilder()
    x = builder.add_qdq_pair(builder.add_raw_input(("batch", 3, 8, 6), "float32"))
    y = builder.add_qdq_pair(builder.add_op("Conv", x, builder.add_weights((4, 3, 3, 3)), pads=[1, 1, 1, 1]))
    z = builder.add_qdq_pair(builder.add_op("Concat", x, builder.add_qdq_pair(builder.add_op("Sigmoid", y)), axis=1))
    return builder.build_model(builder.add_qdq_pair(builder.add_op("Conv", z, builder.add_weights((2, 7, 1, 1)))))


def test_transposes_occur_only_at_graph_boundaries(float_io, tmp_path):
    path = save_model(float_io, tmp_path)
    operator_names = [name for name in list_operator_names(tvm_npu.load(path)) if name != "reshape"]
    assert [index for index, name in enumerate(operator_names) if name == "transpose"] == [1, len(operator_names) - 2]
    assert "transpose" not in list_operator_names(tvm_npu.load(path, nhwc=True))


def test_1d_layers_stay_channels_last(tmp_path):
    builder = OnnxModelBuilder()
    x = builder.add_qdq_pair(
        builder.add_op(
            "Conv",
            builder.add_op("Pad", builder.add_input((1, 4, 20)), [0, 0, 2, 0, 0, 0]),
            builder.add_weights((6, 4, 3)),
        )
    )
    y = builder.add_qdq_pair(
        builder.add_op(
            "Add", x, builder.add_qdq_pair(builder.add_op("Conv", x, builder.add_weights((6, 6, 3)), pads=[1, 1]))
        )
    )
    built = assert_close(
        builder.build_model(builder.add_quantize(builder.add_op("MaxPool", y, kernel_shape=[2]))), tmp_path
    )
    assert [node.op.name for node in built.graph.nodes].count("qnn.transpose") == 2


@pytest.mark.parametrize(("nhwc", "integer_io"), [(True, False), (False, True), (True, True)])
def test_io_format_options_preserve_values(nhwc, integer_io, float_io, tmp_path):
    built = assert_close(float_io, tmp_path, on_npu=integer_io, nhwc=nhwc, integer_io=integer_io)
    [x], [y] = built.graph.inputs, built.graph.outputs
    assert (x.shape, y.shape) == (((1, 8, 6, 3), (1, 8, 6, 2)) if nhwc else ((1, 3, 8, 6), (1, 2, 8, 6)))
    assert x.dtype == y.dtype == ("int8" if integer_io else "float32")
    assert (x.name, y.name) == (float_io.graph.input[0].name, float_io.graph.output[0].name)


def test_integer_io_applies_to_tflite(tmp_path):
    builder = tflite.TfliteBuilder()
    x = builder.add_op(
        "QUANTIZE", [builder.add_input((1, 9), "float32")], builder.add_tensor((1, 9), scale=0.01, zero_point=4)
    )
    y = builder.add_op("TANH", [x], builder.add_tensor((1, 9), scale=1 / 128))
    path = tmp_path / "model.tflite"
    path.write_bytes(builder.serialize_model(builder.add_op("DEQUANTIZE", [y], builder.add_tensor((1, 9), "float32"))))
    built = tvm_npu.build(path, integer_io=True)
    assert not built.report["cpu_ops"]
    assert verify(built, path).is_exact


def test_integer_io_refuses_float_output(tmp_path):
    builder = OnnxModelBuilder()
    with pytest.raises(tvm_npu.Refusal, match="computed in float32"):
        tvm_npu.load(
            save_model(builder.build_model(builder.add_op("Sin", builder.add_input((4,)))), tmp_path), integer_io=True
        )


def test_verify_reports_error_in_lsb(float_io, tmp_path, capsys):
    assert main.main(["verify", str(save_model(float_io, tmp_path)), "--nhwc", "--integer-io"]) == 0
    assert "LSB on the same inputs" in capsys.readouterr().out


def test_verify_fails_on_operator_error_above_one_lsb(float_io, tmp_path, capsys, monkeypatch):
    from relay_patterns.qdq import sums

    original = sums.quantize_channel_scales
    monkeypatch.setattr(
        sums, "quantize_channel_scales", lambda factors, **options: original(np.multiply(factors, 1.1), **options)
    )
    assert main.main(["verify", str(save_model(float_io, tmp_path))]) == 1
    assert "DIFFERENT from ONNX Runtime" in capsys.readouterr().out
