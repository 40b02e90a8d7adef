"""--streamed-input, --external-inputs and --resident-weights, on the host and in generated C."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_npu
from tests.deploy.firmware import (
    EXAMPLE_DIRECTORY,
    assert_builds_cleanly,
    assert_runs_match,
    generate_reference_runs,
    link_application,
    needs_tools,
    run_firmware,
)
from tests.models import TfliteBuilder, assert_exact, assert_outputs_equal, build_model
from tests.samples import SHAPES, add_dense, make_stateful_model, save_model
from tvm_npu import Refusal
from tvm_npu.cli.main import main
from tvm_npu.deploy.device import launch_on_qemu
from tvm_npu.runtime.dataflow_check import check_streams
from tvm_npu.runtime.program import InputStep


def add_conv(builder, x, depth, stride=1):
    _, height, width, input_depth = builder.get_shape(x)
    weights = builder.add_weights((depth, 3, 3, input_depth), axis=0)
    result = builder.add_tensor((1, -(-height // stride), -(-width // stride), depth), scale=0.1)
    arguments = [x, weights, builder.add_bias(x, weights)]
    return builder.add_op("CONV_2D", arguments, result, strideH=stride, strideW=stride, padding="SAME")


def make_image_model(prologue=None, shape=(1, 24, 40, 6), dtype="int8"):
    """Return a model whose input is its largest tensor. `prologue` maps the input to the first convolution's."""
    builder = TfliteBuilder()
    x = builder.add_input(shape, dtype)
    x = prologue(builder, x) if prologue else x
    return builder.serialize_model(add_conv(builder, add_conv(builder, x, 4, 2), 2, 2))


def add_quantize(builder, x):
    return builder.add_op("QUANTIZE", [x], builder.add_tensor(builder.get_shape(x), scale=0.01))


def add_normalization(builder, x):
    mean = builder.add_constant(np.linspace(-0.3, 0.3, builder.get_shape(x)[-1], dtype=np.float32))
    return add_quantize(builder, builder.add_op("SUB", [x, mean], builder.add_tensor_like(x)))


def add_transpose(builder, x):
    n, c, h, w = builder.get_shape(x)
    return builder.add_op(
        "TRANSPOSE", [x, builder.add_constant([0, 2, 3, 1])], builder.add_tensor_like(x, (n, h, w, c))
    )


def make_dense_model(input_count=1):
    builder = TfliteBuilder()
    x, *others = (add_dense(builder, builder.add_input((1, 64 + 16 * i)), 96) for i in range(input_count))
    for other in others:
        x = builder.add_op("ADD", [x, other], builder.add_tensor_like(x))
    return builder.serialize_model(add_dense(builder, add_dense(builder, x, 128), 32))


IMAGE_MODEL, FLOAT_MODEL = make_image_model(), make_image_model(add_normalization, dtype="float32")
INPUT_BYTES = 24 * 40 * 6


@functools.cache
def build_streamed(model=IMAGE_MODEL, **options):
    return assert_exact(model, on_npu=None, cpu=False, streamed_input=True, **options or {"sram_budget": "min"})


def build_concurrent(model):
    built = build_streamed(model, sram_budget="64KiB")
    assert built.report["streamed_input"]["concurrent_band_count"] >= 3
    return built


@pytest.mark.parametrize("model", [IMAGE_MODEL, FLOAT_MODEL], ids=["int8", "float32"])
def test_streamed_input_needs_less_sram_than_its_size(model):
    built = build_streamed(model)
    assert built.report["sram_bytes"] < 0.6 * INPUT_BYTES
    ranges = [rows for band in built.program.input_steps for rows in band.ranges]
    assert [row for first, count, _ in ranges for row in range(first, first + count)] == list(range(24))
    assert built.report["inputs"][0]["arena_offset"] is None


def test_cycles_include_extra_invocations():
    built = build_streamed()
    stream_cycles = sum(estimate.cycles for estimate in built.compilation.performance_estimates)
    assert built.report["cycles"] == stream_cycles + 2000 * (len(built.program.npu_steps) - 1)
    assert built.report["npu_regions"] == 1


def test_nchw_input_is_streamed_only_with_nhwc():
    model = make_image_model(add_transpose, (1, 6, 24, 40))
    with pytest.raises(Refusal, match=r"it is NCHW.*Add --nhwc"):
        build_model(model, streamed_input=True)
    built = build_model(model, streamed_input=True, nhwc=True, sram_budget="min")
    assert built.report["sram_bytes"] < INPUT_BYTES
    [(feed, [expected])] = generate_reference_runs(model, 1)
    assert_outputs_equal(built.run(feed[0].transpose(0, 2, 3, 1)), [expected.transpose(0, 2, 3, 1)])


def add_sequence_conv(builder, x):
    return add_conv(
        builder,
        builder.add_op(
            "RESHAPE", [x, builder.add_constant([1, 1, 64, 40])], builder.add_tensor_like(x, (1, 1, 64, 40))
        ),
        4,
    )


@pytest.mark.parametrize(
    "add_layer", [add_sequence_conv, lambda builder, x: add_dense(builder, x, 4)], ids=["conv", "dense"]
)
def test_sequence_is_streamed_by_time_step(add_layer):
    builder = TfliteBuilder()
    report = build_streamed(builder.serialize_model(add_layer(builder, builder.add_input((64, 40))))).report
    assert report["streamed_input"]["row_count"] == 64
    assert report["sram_bytes"] < 64 * 40 / 2


def test_fast_variant_does_not_collect_streamed_input():
    """Two channels and one column pad the MAC array, so the model would be faster transposed."""
    builder = TfliteBuilder()
    model = builder.serialize_model(add_conv(builder, add_conv(builder, builder.add_input((1, 1, 800, 2)), 8, 2), 4, 3))
    assert build_model(model, "ethos-u85-256", streamed_input=True).report["streamed_input"]["band_count"] >= 4


def add_channels_first_sequence(builder, x):
    steps = builder.add_op("TRANSPOSE", [x, builder.add_constant([0, 2, 1])], builder.add_tensor_like(x, (1, 64, 6)))
    shape = 1, 64, 1, 6
    return builder.add_op("RESHAPE", [steps, builder.add_constant(shape)], builder.add_tensor_like(x, shape))


def add_float_pool(builder, x):
    options = {"strideH": 1, "strideW": 1, "filterHeight": 2, "filterWidth": 2, "padding": "SAME"}
    return add_quantize(builder, builder.add_op("MAX_POOL_2D", [x], builder.add_tensor_like(x), **options))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (make_dense_model(), "needs all of it at once"),
        (make_dense_model(2), "with one input, and this one has 2"),
        (make_image_model(add_float_pool, dtype="float32"), "reads it whole on the CPU"),
        (make_image_model(add_channels_first_sequence, (1, 6, 64)), r"transposes it.*\[1, steps, channels\]"),
    ],
    ids=["vector", "two inputs", "CPU window", "channels first"],
)
def test_unstreamable_input_is_refused_with_reason(model, reason):
    with pytest.raises(Refusal, match=reason):
        build_model(model, streamed_input=True)


def test_check_detects_misplaced_or_early_band():
    compilation = build_streamed().compilation
    steps = list(compilation.program.steps)
    index, band = [(index, step) for index, step in enumerate(steps) if isinstance(step, InputStep)][3]
    shifted = tuple(rows._replace(offset=rows.offset + 16) for rows in band.ranges)
    for faulty, message in (
        (replace(band, ranges=shifted), "reads overwritten data"),
        (replace(band, is_concurrent=True), "while the CPU writes a band"),
    ):
        steps[index] = faulty
        with pytest.raises(RuntimeError, match=message):
            check_streams(replace(compilation.program, steps=tuple(steps)), compilation.plan)


def test_external_input_is_reported_apart():
    report = assert_exact(IMAGE_MODEL, cpu=False, external_inputs=True, sram_budget="min").report
    assert report["external_input_bytes"] == INPUT_BYTES
    assert report["sram_bytes"] < INPUT_BYTES / 4


def test_external_input_is_not_computed_in_place():
    builder = TfliteBuilder()
    x = builder.add_input((1, 8, 8, 16))
    model = builder.serialize_model(builder.add_op("ADD", [x, x], builder.add_tensor((1, 8, 8, 16), scale=0.1)))
    program = assert_exact(model, cpu=False, external_inputs=True).program
    assert program.outputs[0].region != program.inputs[0].region


def test_inputs_beyond_three_largest_are_in_arena():
    report = assert_exact(make_dense_model(4), cpu=False, external_inputs=True).report
    assert report["external_input_bytes"] == 80 + 96 + 112
    assert [x["arena_offset"] is None for x in report["inputs"]] == [False, True, True, True]


def test_resident_weights_fill_budget_and_save_cycles():
    model = make_dense_model()
    baseline = build_model(model).report
    partial, complete = (
        assert_exact(model, cpu=False, resident_weights=True, sram_budget=budget).report for budget in (16384, 65536)
    )
    assert 0 < partial["resident_weight_bytes"] < partial["sram_bytes"] <= 16384 < complete["resident_weight_bytes"]
    assert 3 * complete["cycles"] < baseline["cycles"] and complete["cycles"] < partial["cycles"] < baseline["cycles"]
    assert complete["flash_bytes"] > complete["resident_weight_bytes"]
    assert (
        build_model(model, resident_weights=True, cycle_budget=complete["cycles"], optimise="Size").report["cycles"]
        <= complete["cycles"]
    )
    with pytest.raises(Refusal, match=f"least possible is an estimated {partial['cycles']:,}"):
        build_model(model, resident_weights=True, sram_budget=16384, cycle_budget=complete["cycles"])


def test_resident_weights_meet_cycle_budget_below_default():
    builder = TfliteBuilder()
    x, start, shape = builder.add_input((1, 30, 16, 3)), (0, 7, 2, 0), (1, 15, 11, 3)
    x = builder.add_op("SLICE", [x, *map(builder.add_constant, (start, shape))], builder.add_tensor_like(x, shape))
    model, options = builder.serialize_model(add_conv(builder, x, 8)), {"resident_weights": True}
    fastest = build_model(model, "ethos-u55-256", sram_budget="1MiB", **options).report["cycles"]
    assert build_model(model, "ethos-u55-256", cycle_budget=fastest, **options).report["cycles"] <= fastest


@pytest.mark.parametrize("flag", ["--streamed-input", "--external-inputs", "--resident-weights"])
@pytest.mark.parametrize("format", ["tflite", "raw"])
def test_format_without_option_is_refused(tmp_path, capsys, flag, format):
    model, output = save_model(tmp_path, make_image_model(shape=(1, 8, 4, 1))), tmp_path / "output"
    assert main(["compile", str(model), flag, "--output-format", format, "--output-dir", str(output)]) == 2
    assert f"cannot express {flag}" in capsys.readouterr().err
    assert not output.exists()


@pytest.mark.parametrize("option", ["streamed_input", "external_inputs"])
def test_tvm_pipeline_runs_and_exports_options(tmp_path, option):
    model = make_image_model(add_quantize, (1, 8, 40, 6), "float32")
    mod, options = (
        tvm_npu.load(save_model(tmp_path, model)),
        {option: True, "resident_weights": True},
    )
    executable = relax.build(mod, "llvm", relax_pipeline=relax.get_pipeline("ethos-u", **options))
    [(feed, expected)] = generate_reference_runs(model, 1)
    result = relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(feed[0]))
    assert_outputs_equal([result.numpy()], expected)
    exported = tvm_npu.export(executable, tmp_path / "vm")
    assert [path.read_bytes() for path in exported] == [
        path.read_bytes() for path in tvm_npu.build(mod, **options).export(tmp_path / "build")
    ]
    report = json.loads((tmp_path / "vm" / "report.json").read_text())
    assert report["resident_weight_bytes"] and (report["streamed_input"] or report["external_input_bytes"])


def test_views_show_bands_and_resident_weights():
    built = build_model(IMAGE_MODEL, streamed_input=True, resident_weights=True, optimise="Size")
    explanation = built.explain()
    [bands] = (record for record in explanation.cascades if record["kernel"] == "input")
    assert bands["stripes"] == built.report["streamed_input"]["band_count"] > 1
    assert max(record["top"] for record in explanation.memory) == built.report["sram_bytes"]
    assert all(label in explanation._repr_html_() for label in ("Streamed input", "resident weights"))
    [(feed, [expected])] = generate_reference_runs(IMAGE_MODEL, 1)
    assert_outputs_equal([built.tensors(*feed)[built.graph.outputs[0].name]], [expected])


@needs_tools
def test_generated_c_matches_reference(tmp_path):
    builds = [
        (IMAGE_MODEL, build_concurrent(IMAGE_MODEL)),
        (FLOAT_MODEL, build_concurrent(FLOAT_MODEL)),
        (FLOAT_MODEL, build_model(FLOAT_MODEL, external_inputs=True)),
        (make_dense_model(4), build_model(make_dense_model(4), external_inputs=True, resident_weights=True)),
        (
            make_stateful_model(),
            build_model(make_stateful_model(), "ethos-u65-256", external_inputs=True, resident_weights=True),
        ),
    ]
    with launch_on_qemu(*(built.compilation for _, built in builds), optimization="-O1") as runners:
        for (model, _), runner in zip(builds, runners, strict=True):
            assert_runs_match(runner, generate_reference_runs(model, 4))
    for _, built in builds[1:4]:
        built.export(tmp_path)
        assert_builds_cleanly(tmp_path)


FAILING_CALLBACK = """
#include <stdio.h>
#include "tvmgen_default.h"
static int32_t fail_at_row_12(void* call_count, uint32_t first_row, uint32_t row_count, void* destination) {
  (void)destination;
  return first_row + row_count > 12 ? ++*(int*)call_count + 40 : 0;
}
int main(void) {
  int call_count = 0;
  struct tvmgen_default_inputs inputs = tvmgen_default_map_inputs(NULL);
  struct tvmgen_default_outputs outputs = tvmgen_default_map_outputs(NULL);
  int status = tvmgen_default_run_streamed(fail_at_row_12, &call_count, &outputs, NULL);
  printf("%d %d", status, (int)tvmgen_default_run(&inputs, &outputs, NULL));
  return 0;
}
"""


@needs_tools
def test_callback_error_ends_run(tmp_path):
    built = build_concurrent(IMAGE_MODEL)
    sources = [path for path in built.export(tmp_path) if path.suffix == ".c"]
    image = link_application(tmp_path, FAILING_CALLBACK, *sources)
    assert run_firmware(image, built.program.system.architecture) == "41 -22"


@needs_tools
def test_camera_example_classifies_frame(tmp_path):
    built = tvm_npu.build(SHAPES, streamed_input=True)
    assert built.report["streamed_input"]["band_count"] > 1
    sources = [path for path in built.export(tmp_path) if path.suffix == ".c"]
    image = link_application(tmp_path, (EXAMPLE_DIRECTORY / "camera.c").read_text(), *sources)
    assert run_firmware(image, built.program.system.architecture) == "square, from 240 camera lines"


def test_external_input_is_tiled_through_residual_block():
    builder = TfliteBuilder()
    x = add_conv(builder, builder.add_input((1, 12, 64, 3)), 16)
    x = builder.add_op("ADD", [x, add_conv(builder, add_conv(builder, x, 16), 16)], builder.add_tensor_like(x))
    model = builder.serialize_model(add_conv(builder, x, 1, 2))
    built = assert_exact(model, cpu=False, runs=1, external_inputs=True, sram_budget="min")
    assert built.report["sram_bytes"] < 3 * 64 * 16  # One untiled rolling buffer.


@pytest.mark.parametrize(
    ("height", "stride", "padding"), [(12, 2, "SAME"), (11, 2, "SAME"), (9, 1, "SAME"), (10, 2, "VALID")]
)
def test_streamed_input_recomputes_rows_of_expansion(height, stride, padding):
    builder = TfliteBuilder()
    x = add_conv(builder, builder.add_input((1, height, 32, 2)), 48)
    weights, trim = builder.add_weights((1, 3, 3, 48), axis=3), 2 * (padding == "VALID")
    result = builder.add_tensor((1, -((trim - height) // stride), (32 - trim) // stride, 48), scale=0.1)
    options = {"strideH": stride, "strideW": stride, "padding": padding, "depthMultiplier": 1}
    x = builder.add_op("DEPTHWISE_CONV_2D", [x, weights, builder.add_bias(x, weights)], result, **options)
    weights = builder.add_weights((1, 1, 1, 48), axis=0)
    result = builder.add_tensor((*builder.get_shape(x)[:3], 1), scale=0.1)
    x = builder.add_op("CONV_2D", [x, weights, builder.add_bias(x, weights)], result, strideH=1, strideW=1)
    built = assert_exact(builder.serialize_model(x), cpu=False, runs=1, streamed_input=True, sram_budget="min")
    assert built.report["sram_bytes"] < 3 * 32 * 48  # The rolling buffer of the expansion.
