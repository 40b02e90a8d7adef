"""`run`, `verify --compiled` and `compare` on files that Vela or tvm-npu compiled."""

import numpy as np
import pytest
from ethosu.vela import vela

import tvm_npu
from tests.models import TfliteBuilder, assert_outputs_equal
from tests.samples import SHAPES, add_dense, make_cpu_fallback_model, make_stateful_model, save_model
from tvm_npu.cli.main import main
from tvm_npu.frontends import read_graph
from tvm_npu.frontends.tflite import file
from tvm_npu.reference import run_reference
from tvm_npu.runtime.executor import generate_random_inputs


def compile_file(path, compiler, output_format="tflite", accelerator="ethos-u55-128"):
    directory = path.parent / f"{compiler}-{output_format}"
    if compiler == "tvm-npu":
        return tvm_npu.build(path, accelerator).export(directory, output_format)[0]
    flags = [f"--accelerator-config={accelerator}", f"--output-format={output_format}", f"--output-dir={directory}"]
    assert vela.main([str(path), *flags]) == 0
    return directory / f"{path.stem}_vela.{'npz' if output_format == 'raw' else 'tflite'}"


def make_unsigned_model():
    builder = TfliteBuilder()
    x = builder.add_input((1, 24), "uint8", zero_point=100)
    return builder.serialize_model(builder.add_op("ADD", [x, x], builder.add_tensor((1, 24), "uint8", 0.1, 90)))


def make_two_region_model():
    builder = TfliteBuilder()
    first = add_dense(builder, builder.add_input((2, 24)), 16)
    real = builder.add_op("DEQUANTIZE", [first], builder.add_tensor((2, 16), "float32"))
    scores = builder.add_op("SOFTMAX", [real], builder.add_tensor_like(real), beta=1.0)
    quantized = builder.add_op("QUANTIZE", [scores], builder.add_tensor((2, 16), scale=1 / 128))
    return builder.serialize_model(add_dense(builder, quantized, 5), first)


def make_saturated_classifier(bias_offset=0):
    """Class 0 always has probability 1, so the output hides `bias_offset`, which changes the logit of class 1."""
    builder = TfliteBuilder()
    x, weights = builder.add_input((1, 16)), builder.add_weights((4, 16))
    bias = builder.add_constant([100_000, -20_000 + bias_offset, -20_000, -20_000], scale=0.05 * 0.005)
    logits = builder.add_op("FULLY_CONNECTED", [x, weights, bias], builder.add_tensor((1, 4), scale=0.25))
    scores = builder.add_tensor((1, 4), scale=1 / 256, zero_point=-128)
    return builder.serialize_model(builder.add_op("SOFTMAX", [logits], scores, beta=1.0))


@pytest.mark.parametrize(
    ("compiler", "make_model", "output_format", "accelerator"),
    [
        ("tvm-npu", make_cpu_fallback_model, "tflite", "ethos-u55-128"),
        ("tvm-npu", make_stateful_model, "tflite", "ethos-u65-256"),
        ("tvm-npu", make_stateful_model, "raw", "ethos-u55-64"),
        ("tvm-npu", make_unsigned_model, "raw", "ethos-u65-512"),
        ("vela", make_two_region_model, "tflite", "ethos-u65-256"),
        ("vela", make_two_region_model, "tflite", "ethos-u85-256"),
        ("vela", make_unsigned_model, "raw", "ethos-u85-128"),
    ],
)
def test_run_matches_reference(tmp_path, compiler, make_model, output_format, accelerator):
    path = save_model(tmp_path, make_model())
    compiled = compile_file(path, compiler, output_format, accelerator)
    runs = generate_random_inputs(read_graph(path).inputs, 3, seed=0)
    np.savez(tmp_path / "in.npz", *map(np.stack, zip(*runs, strict=True)))
    assert (
        main(["run", str(compiled), "--sequence", f"--inputs={tmp_path}/in.npz", f"--outputs={tmp_path}/out.npz"]) == 0
    )
    results = run_reference(path.read_bytes(), runs)
    expected = list(map(np.stack, zip(*(result.outputs for result in results), strict=True)))
    with np.load(tmp_path / "out.npz") as outputs:
        actual = [
            x.reshape(y.shape) if output_format == "raw" else x for x, y in zip(outputs.values(), expected, strict=True)
        ]
    assert_outputs_equal(actual, expected)


@pytest.mark.parametrize("compiler", ["tvm-npu", "vela"])
@pytest.mark.parametrize("output_format", ["tflite", "raw"])
def test_verify_detects_error_that_softmax_hides(tmp_path, capsys, compiler, output_format):
    path = save_model(tmp_path, make_saturated_classifier())
    compiled = compile_file(path, compiler, output_format)
    assert main(["verify", str(path), f"--compiled={compiled}"]) == 0
    assert "16 output values and 16 before the softmax" in capsys.readouterr().out
    other = save_model(tmp_path, make_saturated_classifier(bias_offset=2000), "other.tflite")
    assert main(["verify", str(other), f"--compiled={compiled}"]) == 1
    assert "in 4 place(s):\n  run 0, 't3' before the softmax" in capsys.readouterr().out


@pytest.mark.parametrize("compiler", ["tvm-npu", "vela"])
def test_verify_public_model_against_other_weights(corpus, tmp_path, compiler):
    path = save_model(tmp_path, (corpus / "models" / "kws_ref_model.tflite").read_bytes())
    compiled, model = compile_file(path, compiler), file.parse_model(path.read_bytes())
    assert main(["verify", str(path), f"--compiled={compiled}"]) == 0
    weights = model.buffers[model.subgraphs[0].tensors[model.subgraphs[0].operators[4].inputs[1]].buffer]
    weights.data = np.concatenate([weights.data[:64][::-1], weights.data[64:]])  # One output channel of one layer.
    other = save_model(tmp_path, file.serialize_model(model), "other.tflite")
    assert main(["verify", str(other), f"--compiled={compiled}"]) == 1


@pytest.mark.parametrize(
    ("name", "output_format"),
    [
        ("models/mnist_lstm_int8", "raw"),
        ("models/microwakeword_okay_nabu", "tflite"),
        ("odd/keyword_svdf_8bit", "tflite"),
    ],
)
def test_verify_vela_file_with_state(corpus, tmp_path, name, output_format):
    """The state is in variable tensors of the NPU, in resource variables, and in variable tensors of the CPU."""
    path = save_model(tmp_path, (corpus / f"{name}.tflite").read_bytes())
    assert main(["verify", str(path), "--runs=3", f"--compiled={compile_file(path, 'vela', output_format)}"]) == 0


def test_mismatched_files_and_options_are_refused(tmp_path, capsys):
    path = save_model(tmp_path, make_unsigned_model())
    compiled = compile_file(path, "tvm-npu", "raw")
    np.savez(tmp_path / "in.npz", np.zeros((1, 23), np.uint8))
    for arguments, cause in (
        (["verify", SHAPES, "--compiled", compiled], "has other inputs"),
        (["verify", path, "--compiled", path], "is not a compiled model"),
        (["verify", path, "--compiled", compiled, "--on=qemu"], "Omit one"),
        (["verify", path, "--compiled", compiled, "--sram-budget=1K"], "already compiled"),
        (["run", compiled, "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"], "8-bit integers [24]"),
    ):
        assert main(list(map(str, arguments))) == 2
        assert cause in capsys.readouterr().err
    assert not (tmp_path / "out.npz").exists()


def test_raw_file_is_never_unpickled(tmp_path, monkeypatch):
    path = save_model(tmp_path, make_unsigned_model())
    compiled = compile_file(path, "tvm-npu", "raw")
    assert main(["verify", str(path), f"--compiled={compiled}"]) == 0
    monkeypatch.setattr(np.lib._format_impl, "pickle", None)
    with pytest.raises(AttributeError):  # The file has a pickle, and NumPy can no longer load one.
        np.load(compiled, allow_pickle=True)["input_quantization"]
    assert main(["verify", str(path), f"--compiled={compiled}"]) == 0


def test_compare_lists_files_beside_builds(tmp_path):
    path = save_model(tmp_path, SHAPES.read_bytes())
    built = tvm_npu.build(path, "ethos-u55-128", memory_mode="Sram_Only")
    exported, vela_file = built.export(tmp_path, "raw")[0], compile_file(path, "vela")
    comparison = tvm_npu.compare([built, exported, vela_file])
    assert [row["source"] for row in comparison] == ["tvm-npu", str(exported), str(vela_file)]
    for key in ("memory_mode", "sram_bytes", "flash_bytes", "cycles"):
        assert comparison[1][key] == built.report[key]
    assert comparison[2]["cycles"] == tvm_npu.explain(vela_file, memory_mode="Sram_Only").summary[0]["cycles"]
    assert vela_file.name in comparison.render_html()
    assert tvm_npu.compare([built, exported], memory_mode="Shared_Sram")[1]["cycles"] > built.report["cycles"]
