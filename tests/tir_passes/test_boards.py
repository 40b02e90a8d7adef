import json

import pytest

import tvm_npu
from tests.samples import SHAPES
from tir_passes.hardware.boards import BOARDS
from tvm_npu.backend.options import parse_options
from tvm_npu.cli.main import main


def test_boards_command_lists_sources_and_marks_second_hand_figures(capsys):
    assert main(["boards"]) == 0
    output = capsys.readouterr().out
    for name, board in BOARDS.items():
        assert parse_options(board=name).system.architecture.name == board.accelerator
        assert name in output and board.source in output
    assert output.count("second-hand") == 2


def test_board_sets_npu_timings_mode_and_budget(tmp_path):
    assert main(["compile", str(SHAPES), "--board", "himax-we2", "--output-dir", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["accelerator"], report["clock_hz"], report["memory_mode"]) == ("ethos-u55-64", 400e6, "Shared_Sram")
    assert parse_options(board="himax-we2").system.sram_limit == 976 * 1024
    assert tvm_npu.build(SHAPES, board="Himax-WE2").report == report
    assert parse_options(board="himax-we2").system.constants == ("OffChipFlash", 1, 0.125, 32, 64, 64)
    assert parse_options(board="renesas-ra8p1").system.has_constants_in_sram


def test_other_options_override_board(tmp_path):
    options = parse_options("ethos-u55-256", board="corstone-300", memory_mode="Sram_Only", sram_budget="64K")
    assert (options.system.architecture.name, options.objective.sram_budget) == ("ethos-u55-256", 65536)
    assert options.system.has_constants_in_sram
    assert parse_options(board="corstone-300", system_config="Ethos_U55_Deep_Embedded").system.clock_hz == 200e6
    (tmp_path / "board.ini").write_text("[System_Config.corstone-300]\ncore_clock=32e6\n")
    assert parse_options(board="corstone-300", config=tmp_path / "board.ini").system.clock_hz == 32e6
    options = parse_options(board="nxp-imx93", memory_mode="Dedicated_Sram_256KB")
    assert (options.objective.sram_budget, options.system.sram_limit) == (None, 256 * 1024)


def test_unknown_board_is_refused():
    with pytest.raises(tvm_npu.Refusal, match="corstone-300"):
        tvm_npu.build(SHAPES, board="corstone")
