"""Compares the generated C on an emulated Cortex-M55 with the reference."""

from dataclasses import replace

import numpy as np
import pytest
from tvm import relax

import tvm_npu
from tests.deploy.firmware import (
    COMPILER_PARAMETERS,
    MAX_STACK_BYTES,
    assert_builds_cleanly,
    assert_runs_match,
    disable_offloading,
    generate_reference_runs,
    needs_tools,
)
from tests.models import TfliteBuilder, build_model
from tests.relay_patterns.ops.test_lstm import make_lstm_model
from tests.samples import SHAPES, make_cpu_fallback_model, make_stateful_model
from tvm_npu.cli.main import main
from tvm_npu.deploy.device import launch_on_qemu
from tvm_npu.deploy.qemu import DeviceError
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.runtime.program import CpuStep

pytestmark = needs_tools


@pytest.mark.parametrize("compiler", COMPILER_PARAMETERS)
def test_verify_runs_on_qemu(capsys, compiler):
    assert main(["verify", str(SHAPES), "--on", "qemu", "--compiler", compiler]) == 0
    assert "16 before the softmax, over 4 run(s) on QEMU" in capsys.readouterr().out


@pytest.mark.parametrize("accelerator", ["ethos-u55-64", "ethos-u65-512", "ethos-u85-1024"])
def test_models_share_arena_and_preserve_state(accelerator):
    models = [make_stateful_model(), make_cpu_fallback_model(), make_lstm_model(), SHAPES.read_bytes()]
    runs = [generate_reference_runs(model, 5) for model in models]
    with launch_on_qemu(*(build_model(model, accelerator).compilation for model in models)) as runners:
        for round_runs in zip(*runs, strict=True):
            for runner, run in zip(runners, round_runs, strict=True):
                assert_runs_match(runner, [run])
        for runner, model_runs in zip(runners, runs, strict=True):
            runner.reset()
            assert_runs_match(runner, model_runs[:2])


@pytest.mark.parametrize(
    "model", [SHAPES.read_bytes, make_stateful_model, lambda: make_lstm_model(steps=1)], ids=["cnn", "delay", "lstm"]
)
def test_integer_kernels_are_exact_in_c(tmp_path, model):
    built = tvm_npu.build(disable_offloading(import_tflite(model())))
    built.export(tmp_path)
    assert_builds_cleanly(tmp_path)
    with launch_on_qemu(built.compilation) as [runner]:
        assert_runs_match(runner, generate_reference_runs(model(), 2))
        assert 0 < runner.stack_bytes < MAX_STACK_BYTES


def test_float_constants_are_bit_exact():
    """Printed to TVM's seven digits, this scale would change, and ties would round differently."""
    builder, scale = TfliteBuilder(), np.float32(0.100000046)
    quantized = builder.add_op(
        "QUANTIZE", [builder.add_input((254,), "float32")], builder.add_tensor((254,), scale=scale)
    )
    built = build_model(
        builder.serialize_model(
            quantized, builder.add_op("DEQUANTIZE", [quantized], builder.add_tensor((254,), "float32"))
        )
    )
    ties = np.arange(-126.5, 127, dtype=np.float32) * scale
    with launch_on_qemu(built.compilation) as [runner]:
        assert [x.tobytes() for x in runner.run(ties)] == [x.tobytes() for x in built.run(ties)]


def test_integer_division_has_no_undefined_behavior():
    builder = TfliteBuilder()
    builder.add_input((1,))
    a, b = builder.add_input((6,), "int32"), builder.add_input((6,), "int32")
    built = build_model(
        builder.serialize_model(
            *(builder.add_op(code, [a, b], builder.add_tensor_like(a)) for code in ("DIV", "FLOOR_DIV", "FLOOR_MOD"))
        )
    )
    int32_min = -(1 << 31)
    operands = np.array([[int32_min, 7, -7, 7, 7, int32_min], [-1, -1, 2, -2, 0, 3]], np.int32)
    expected = [[int32_min, -7, -3, -3, 0, -715827882], [int32_min, -7, -4, -4, 0, -715827883], [0, 0, 1, -1, 0, 1]]
    with launch_on_qemu(built.compilation) as [runner]:
        for executor in (built, runner):
            assert np.array(executor.run(np.zeros(1, np.int8), *operands)).tolist() == expected


def test_standard_relax_operators_compile_to_c(tmp_path):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((3, 8), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.nn.softmax(relax.op.abs(x)))
    built = tvm_npu.build(builder.get())
    built.export(tmp_path)
    assert_builds_cleanly(tmp_path)
    values = np.linspace(-3, 2, 24, dtype=np.float32).reshape(3, 8)
    exponentials = np.exp(abs(values))
    with launch_on_qemu(built.compilation) as [runner]:
        assert_runs_match(runner, [([values], [exponentials / exponentials.sum(1, keepdims=True)])])


@pytest.mark.parametrize("channels", [3, 24])
def test_window_operators_with_channel_tiling(channels):
    builder, strides = TfliteBuilder(), {"strideH": 1, "strideW": 1}
    x = builder.add_input((1, 5, 6, channels), zero_point=7)
    w = builder.add_weights((1, 3, 3, channels), axis=3)
    results = [
        builder.add_op(
            "DEPTHWISE_CONV_2D",
            [x, w, builder.add_bias(x, w)],
            builder.add_tensor_like(x),
            depthMultiplier=1,
            **strides,
        )
    ]
    for code, height in (("MAX_POOL_2D", 3), ("AVERAGE_POOL_2D", 3), ("AVERAGE_POOL_2D", 1)):
        results.append(
            builder.add_op(code, [x], builder.add_tensor_like(x), filterHeight=height, filterWidth=2, **strides)
        )
    model = builder.serialize_model(*results)
    with launch_on_qemu(tvm_npu.build(disable_offloading(import_tflite(model))).compilation) as [runner]:
        assert_runs_match(runner, generate_reference_runs(model, 1))


def test_arena_overflow_is_detected():
    model = make_cpu_fallback_model()
    compilation = build_model(model).compilation
    program = compilation.program
    position, step = next((i, step) for i, step in enumerate(program.steps) if isinstance(step, CpuStep))
    overflowing_step = replace(step, outputs=(replace(step.outputs[0], offset=program.arena_bytes),))
    program = replace(program, steps=(*program.steps[:position], overflowing_step, *program.steps[position:]))
    with (
        launch_on_qemu(replace(compilation, program=program)) as [runner],
        pytest.raises(DeviceError, match="outside its"),
    ):
        assert_runs_match(runner, generate_reference_runs(model, 1))


@pytest.mark.parametrize(
    "name",
    [
        "ad01_int8",
        "kws_ref_model",
        "pretrainedResnet_quant",
        "vww_96_int8",
        "ds_cnn_l",
        "microwakeword_okay_nabu",
        "movenet_lightning_192",
    ],
)
def test_public_models(corpus, name):
    assert main(["verify", str(corpus / "models" / f"{name}.tflite"), "--on", "qemu"]) == 0
