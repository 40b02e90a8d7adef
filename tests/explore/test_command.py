"""`tvm-npu explain`, and the summary of `compile`."""

import os
import subprocess
import sys

import pytest
from ethosu.vela import vela

import tvm_npu
from tests.explore.samples import make_special_names_model
from tests.models import TfliteBuilder, build_model
from tests.samples import SHAPES, add_dense, make_cpu_fallback_model, save_model
from tests.simulator.streams import compile_with_vela
from tir_passes.hardware.system import load_system
from tvm_npu.cli.main import main
from tvm_npu.simulator import RawNetwork, estimate_performance


def test_explain_prints_build_summary(capsys, min_sram_build):
    assert main(["explain", str(SHAPES), "--accelerator-config", "ethos-u55-128", "--sram-budget", "min"]) == 0
    printed = capsys.readouterr().out
    assert all(f"{min_sram_build.report[key]:,}" in printed for key in ("sram_bytes", "flash_bytes", "cycles"))
    assert all(row["name"] in printed and f"{row['cycles']:,}" in printed for row in min_sram_build.explain().cycles)


def test_explain_shows_single_layer(capsys, tmp_path):
    assert main(["explain", str(SHAPES), "--layer", "residual"]) == 0
    assert "NPU_OP_ELEMENTWISE" in capsys.readouterr().out
    assert main(["explain", str(SHAPES), "--layer", "absent", "--html", str(tmp_path / "out.html")]) == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("accelerator", "system", "mode"),
    [
        ("ethos-u55-64", "Ethos_U55_High_End_Embedded", "Shared_Sram"),
        ("ethos-u65-512", "Ethos_U65_Client_Server", "Dedicated_Sram"),
    ],
)
def test_vela_output_is_estimated_and_disassembled(capsys, tmp_path, accelerator, system, mode):
    path = compile_with_vela(SHAPES.read_bytes(), tmp_path, accelerator)
    raw = RawNetwork.load(path)
    flags = f"--accelerator-config={accelerator} --config=Arm/vela.ini --system-config={system} --memory-mode={mode}"
    assert vela.main([str(SHAPES), *flags.split(), f"--output-dir={tmp_path}"]) == 0
    tflite_path = tmp_path / "shapes_vela.tflite"
    for explanation in map(tvm_npu.explain, (path, tflite_path)):
        [summary] = explanation.summary
        assert summary["accelerator"] == accelerator
        assert summary["cycles"] == estimate_performance(raw.payload, load_system(accelerator)).cycles
        assert summary["cycles"] == sum(row["cycles"] for row in explanation.cycles)
        assert summary["sram_bytes"] + summary["dram_bytes"] == sum(raw.sizes.values())
    capsys.readouterr()
    assert main(["explain", str(tflite_path), "--disassemble", "--html", str(tmp_path / "out.html")]) == 0
    assert "NPU_OP_CONV" in capsys.readouterr().out
    assert "NPU_OP_CONV" in (tmp_path / "out.html").read_text(encoding="utf-8")
    assert main(["explain", str(tflite_path), "--sram-budget", "8K"]) == 2
    assert "already compiled" in capsys.readouterr().err


def test_summary_lists_fallbacks_in_under_15_lines():
    built = build_model(make_cpu_fallback_model(), sram_budget=4096)
    assert all(repr(op["name"]) in repr(built) for op in built.report["cpu_ops"])
    assert "within the budget of 4,096" in repr(built)
    builder = TfliteBuilder()
    x = builder.add_op(
        "DEQUANTIZE", [add_dense(builder, builder.add_input((1, 8)), 8)], builder.add_tensor((1, 8), "float32")
    )
    for _ in range(20):
        x = builder.add_op("SIN", [x], builder.add_tensor_like(x))
    summary = repr(build_model(builder.serialize_model(x), "ethos-u65-256"))
    assert "and 20 more: type float32" in summary
    assert len(summary.splitlines()) < 14


def test_ascii_terminal_gets_escape_sequences(tmp_path):
    command = [sys.executable, "-m", "tvm_npu", "explain", save_model(tmp_path, make_special_names_model())]
    process = subprocess.run(command, capture_output=True, check=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"\u7573" in process.stdout
    assert b"\x1b" not in process.stdout


def test_compile_does_not_import_views(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "tvm_npu", "compile", SHAPES, "--output-dir", tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "tvm_npu.backend.pipeline" in imported
    assert not imported & {"tvm_npu.explore", "matplotlib", "rich"}
