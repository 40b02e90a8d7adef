"""The Ethos-U85 through the output formats, boards, memory modes and memory options."""

import pytest

import tvm_npu
from tests.backend.test_memory_options import IMAGE_MODEL, INPUT_BYTES, make_dense_model
from tests.deploy.firmware import (
    assert_runs_match,
    generate_reference_runs,
    needs_tools,
)
from tests.deploy.test_mlf import assert_application_matches_reference, export_and_extract
from tests.models import TfliteBuilder, build_model
from tests.samples import SHAPES, add_dense, make_stateful_model, save_model
from tir_passes.hardware.boards import BOARDS
from tvm_npu.cli.main import main
from tvm_npu.deploy.device import launch_on_qemu

U85 = "ethos-u85-256"
FLASH = {"system_config": "Ethos_U85_SYS_Flash_High"}


def make_embedding_model():
    builder = TfliteBuilder()
    table = builder.add_constant(builder.rng.integers(-128, 128, (300, 20)), "int8", scale=0.05)
    rows = builder.add_op("GATHER", [table, builder.add_input((6,), "int32")], builder.add_tensor_like(table, (6, 20)))
    return builder.serialize_model(add_dense(builder, rows, 8))


@needs_tools
def test_archive_builds_and_runs(tmp_path):
    built = tvm_npu.build(SHAPES, U85)
    assert U85 in str(export_and_extract(built, tmp_path))
    assert_application_matches_reference(built, tmp_path)


@pytest.mark.parametrize("name", [name for name, board in BOARDS.items() if board.accelerator == U85])
def test_board_is_exact_within_its_sram(name):
    built, board = tvm_npu.build(SHAPES, board=name), BOARDS[name]
    assert (built.report["accelerator"], built.report["memory_mode"]) == (U85, board.memory_mode)
    assert built.report["sram_bytes"] <= 1024 * board.sram_kib
    assert_runs_match(built, generate_reference_runs(SHAPES.read_bytes(), 2))


@needs_tools
@pytest.mark.parametrize("memory_mode", ["Shared_Sram", "Sram_Only", "Dedicated_Sram"])
def test_memory_mode_is_exact_in_c(memory_mode):
    models = [IMAGE_MODEL, make_stateful_model(), make_embedding_model()]
    builds = [build_model(model, U85, memory_mode=memory_mode) for model in models]
    assert all(built.report["memory_mode"] == memory_mode and not built.report["cpu_ops"] for built in builds)
    with launch_on_qemu(*(built.compilation for built in builds)) as runners:
        for runner, model in zip(runners, models, strict=True):
            assert_runs_match(runner, generate_reference_runs(model, 2))


@needs_tools
def test_memory_options_are_exact_in_c():
    streamed = build_model(IMAGE_MODEL, U85, streamed_input=True, sram_budget="min", **FLASH)
    external = build_model(IMAGE_MODEL, U85, external_inputs=True, sram_budget="min", **FLASH)
    resident = build_model(make_dense_model(), U85, resident_weights=True, sram_budget=65536, **FLASH)
    assert max(streamed.report["sram_bytes"], external.report["sram_bytes"]) < 0.6 * INPUT_BYTES
    assert 3 * resident.report["cycles"] < build_model(make_dense_model(), U85, **FLASH).report["cycles"]
    with launch_on_qemu(streamed.compilation, external.compilation, resident.compilation) as runners:
        for runner, model in zip(runners, (IMAGE_MODEL, IMAGE_MODEL, make_dense_model()), strict=True):
            assert_runs_match(runner, generate_reference_runs(model, 2))


@pytest.mark.parametrize(
    "command", ["compile --output-format tflite", "compile --output-format raw", "explain", "verify"]
)
def test_gather_passes_through_commands(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    name, *flags = command.split()
    assert main([name, str(save_model(tmp_path, make_embedding_model())), "--accelerator-config", U85, *flags]) == 0


def test_layer_view_shows_gather_as_transfer():
    explanation = build_model(make_embedding_model(), U85).explain()
    [layer] = (layer for layer in explanation.layers if "gather" in layer.op)
    assert "dma" in layer.format_ir_levels()["Commands"] and layer.cycles > 0
