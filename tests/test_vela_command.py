"""`tvm-npu-vela` against the installed Vela's parser, file names and CSV headers."""

import argparse
import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ethosu.vela import vela

from tests.deploy.firmware import assert_runs_match, generate_reference_runs
from tests.deploy.interpreter import Interpreter
from tests.frontends.tosa.models import TosaModelBuilder
from tests.models import TfliteBuilder
from tests.samples import CHECKOUT, SHAPES, add_dense, make_cpu_fallback_model, make_stateful_model, save_model
from tests.tir_passes.test_system import VENDOR_INI
from tvm_npu.cli.vela import main, make_parser
from tvm_npu.simulator import RawNetwork


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def compile_model(directory, model, *flags, name="model"):
    """Return the compiled file and the row of the summary."""
    assert main([str(save_model(directory, model, f"{name}.tflite")), *flags]) == 0
    [summary] = (directory / "output").glob(f"{name}_summary_*.csv")
    return (directory / "output" / f"{name}_vela.tflite").read_bytes(), read_rows(summary)[0]


def test_parser_has_every_flag_of_vela(monkeypatch):
    def raise_parser(parser, *_):
        raise LookupError(parser)

    actual = {flag: action for action in make_parser()._actions for flag in action.option_strings}
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", raise_parser)
    with pytest.raises(LookupError) as raised:
        vela.main([])
    expected = {flag: action for action in raised.value.args[0]._actions for flag in action.option_strings}
    assert len(expected) > 40
    for flag, action in expected.items():
        assert actual[flag].nargs == action.nargs, flag
        assert not actual[flag].choices or set(actual[flag].choices) == set(map(str, action.choices)), flag
        if actual[flag].help != argparse.SUPPRESS and flag != "--version":
            assert str(actual[flag].default) == str(action.default), flag


@pytest.mark.parametrize(
    "flags",
    [
        "--accelerator-config=ethos-u55-128 --config ./vendor.ini --config ./vendor.ini --system-config Slow "
        "--memory-mode Shared --arena-cache-size=2097152",
        "--accelerator-config ethos-u65-256 --system-config internal-default --memory-mode internal-default "
        "--tensor-allocator HillClimb --max-block-dependency 3 --debug-force-regor",
        "--memory-mode Sram_Only --optimise Size",
    ],
    ids=["vendor", "u65", "sram_only"],
)
def test_output_replaces_that_of_vela(tmp_path, flags, capsys):
    (tmp_path / "vendor.ini").write_text(VENDOR_INI.replace(" ; a serial flash", ""), "utf-8")
    arguments = [str(save_model(tmp_path, SHAPES.read_bytes(), "shapes-v1.2.tflite")), *flags.split()]
    outputs, recursion_limit = [], str(sys.getrecursionlimit())  # Vela sets that of the process.
    for run_compiler in (vela.main, main):
        assert run_compiler([*arguments, "--verbose-performance", "--recursion-limit", recursion_limit]) == 0
        stdout = capsys.readouterr().out
        outputs.append({path.name: read_rows(path) for path in sorted(tmp_path.glob("output/*.csv"))})
    expected, actual = outputs
    assert len(list((tmp_path / "output").iterdir())) == 3
    assert {name: list(rows[0]) for name, rows in actual.items()} == {x: list(rows[0]) for x, rows in expected.items()}
    (layers, [summary]), (_, [vela_summary]) = actual.values(), expected.values()
    columns = list(summary)[: list(summary).index("inferences_per_second")]
    assert [summary[key] for key in columns] == [vela_summary[key] for key in columns]
    assert int(summary["nn_macs"]) == sum(int(row["MAC Count"]) for row in layers) > 0
    assert int(summary["cycles_total"]) == sum(int(row["Op Cycles"]) for row in layers) >= int(summary["cycles_npu"])
    data = (tmp_path / "output/shapes-v1.2_vela.tflite").read_bytes()
    assert b"Compiled by tvm-npu" in data
    assert_runs_match(interpreter := Interpreter(data), generate_reference_runs(SHAPES.read_bytes(), 1))
    arena_kib = float(summary["sram_memory_used"]) + float(summary["dram_memory_used"])
    constant_bytes = sum(len(buffer.data) for buffer in interpreter.model.buffers[1:-1])
    assert (
        0
        <= len(interpreter.arena) + constant_bytes * (summary["weights_storage_area"] == "DRAM") - 1024 * arena_kib
        < 32
    )
    assert "CPU operators = 0 (0.0%)" in stdout
    assert f"Total SRAM used{float(summary['sram_memory_used']):38.2f} KiB" in stdout


def test_counts_of_dense_layer(tmp_path):
    builder = TfliteBuilder()
    _, summary = compile_model(tmp_path, builder.serialize_model(add_dense(builder, builder.add_input((1, 48)), 32)))
    keys = ("nn_macs", "total_original_weights", "sram_feature_map_read_bytes", "sram_feature_map_write_bytes")
    assert [int(summary[key]) for key in keys] == [48 * 32, 48 * 32, 48, 32]
    assert summary["off_chip_flash_weight_read_bytes"] == summary["total_npu_encoded_weights"]


@pytest.mark.parametrize("memory_mode", ["Shared_Sram", "Sram_Only"])
def test_arena_cache_size_is_soft_cap_in_sram(tmp_path, capsys, memory_mode):
    builder = TfliteBuilder()
    x = builder.add_input((1, 16, 8, 8))
    for depth in (32, 8):
        weights = builder.add_weights((depth, 3, 3, builder.get_shape(x)[-1]), axis=0)
        operands = [x, weights, builder.add_bias(x, weights)]
        x = builder.add_op("CONV_2D", operands, builder.add_tensor((1, 16, 8, depth)), strideH=1, strideW=1)
    source = builder.serialize_model(x)

    def measure_sram_bytes(*flags):
        flags = "--memory-mode", memory_mode, *flags
        return 1024 * float(compile_model(tmp_path, source, *flags)[1]["sram_memory_used"])

    default_bytes = measure_sram_bytes()
    assert measure_sram_bytes("--arena-cache-size", "2097152") == default_bytes
    assert measure_sram_bytes("--arena-cache-size", str(int(default_bytes))) == default_bytes
    assert measure_sram_bytes("--arena-cache-size", str(int(default_bytes) - 1)) < default_bytes
    assert not capsys.readouterr().err
    assert 100 < measure_sram_bytes("--arena-cache-size", "100") < default_bytes
    assert "exceeds the arena cache size of 100" in capsys.readouterr().err


def test_arena_cache_size_is_hard_limit_of_cache(tmp_path):
    flags = "--accelerator-config", "ethos-u65-256", "--arena-cache-size", "0"
    assert float(compile_model(tmp_path, SHAPES.read_bytes(), *flags)[1]["sram_memory_used"]) == 0


def test_ignored_operators_run_on_cpu_at_requested_alignment(tmp_path, capsys):
    builder = TfliteBuilder()
    x = add_dense(builder, builder.add_input((1, 24)), 21)
    begin, size = builder.add_constant([0, 3]), builder.add_constant([1, 18])
    tail = builder.add_op("SLICE", [x, begin, size], builder.add_tensor_like(x, (1, 18)))
    total = builder.add_op("ADD", [tail, builder.add_input((1, 18))], builder.add_tensor_like(tail))
    source = builder.serialize_model(add_dense(builder, total, 5), x)
    flags = "--ignore-ops", "add,ARGMAX", "--ignore-ops=NO_SUCH", "--cpu-tensor-alignment=256", "--show-cpu-operations"
    interpreter = Interpreter(compile_model(tmp_path, source, *flags)[0])
    assert interpreter.operator_codes == ["ethos-u", "ADD", "ethos-u"]
    assert [offset for offset in interpreter.offsets.values() if offset % 256] == []
    assert_runs_match(interpreter, generate_reference_runs(source, 2))
    output = capsys.readouterr()
    assert "CPU: ADD = t" in output.out and "lists NO_SUCH, but" in output.err


def test_ignored_variable_operator_keeps_state(tmp_path):
    data, _ = compile_model(tmp_path, make_stateful_model(), "--ignore-ops", "READ_VARIABLE")
    assert_runs_match(Interpreter(data), generate_reference_runs(make_stateful_model(), 4))


def test_float_and_compiled_models_are_copied(tmp_path, capsys):
    builder = TfliteBuilder()
    source = builder.serialize_model(
        builder.add_op("SIN", [builder.add_input((4,), "float32")], builder.add_tensor((4,), "float32"))
    )
    assert compile_model(tmp_path, source, "--verbose-all")[0] == source
    output = capsys.readouterr()
    assert "CPU operators = 1 (100.0%)" in output.out and "float model" in output.err
    compiled, _ = compile_model(tmp_path, make_cpu_fallback_model())
    assert compile_model(tmp_path, compiled)[0] == compiled
    assert "already compiled" in capsys.readouterr().err


def test_raw_output_from_tosa_loads_as_in_executorch(tmp_path):
    builder = TosaModelBuilder()
    save_model(tmp_path, builder.serialize_model(builder.add_rescale(builder.add_input((4, 10)), 0.5)), "out.tosa")
    flags = "--output-format=raw", "--debug-force-regor", "--separate-persistent-region", "--verbose-all"
    assert main(["--config=Arm/vela.ini", *flags, "--output-dir=output", "out.tosa"]) == 0
    with np.load("output/out_vela.npz", allow_pickle=False) as arrays:
        assert isinstance(arrays["scratch_shape"][0], np.int64) and arrays["cmd_data"].tobytes().startswith(b"COP1")
        assert arrays["input_shape"].tolist() == arrays["output_shape"].tolist() == [[1, 1, 1, 1, 4, 10]]
    values = np.arange(-40, 40, 2, dtype=np.int8).reshape(4, 10)
    [actual] = RawNetwork.load("output/out_vela.npz").run([values])
    assert actual.view(np.int8).ravel().tolist() == list(range(-20, 20))


def test_mistakes_that_vela_tolerates_are_warnings(tmp_path, capsys):
    text = VENDOR_INI.replace("OffChipFlash", "Dram").replace("arena_mem_area=Axi0", "arena_mem_area=Axi1")
    (tmp_path / "vendor.ini").write_text(text + "notes = tuned for\n  revision B\n", "utf-8")
    flags = "--config", "vendor.ini", "--system-config", "Slow", "--memory-mode", "Shared"
    data, _ = compile_model(tmp_path, SHAPES.read_bytes(), *flags)
    assert_runs_match(Interpreter(data), generate_reference_runs(SHAPES.read_bytes(), 1))
    error = capsys.readouterr().err
    assert "unknown key 'notes'" in error and "read-only" in error


@pytest.mark.parametrize(("name", "expected"), [("=1+1", "'=1+1"), ("007", "'007"), ('a,"b;@c', "a,\"b;'@c")])
def test_names_stay_text_in_csv(tmp_path, name, expected):
    builder = TfliteBuilder()
    x = builder.add_input((1, 8))
    source = builder.serialize_model(builder.add_op("ADD", [x, x], builder.add_tensor((1, 8), name=name)))
    assert compile_model(tmp_path, source, "--verbose-performance", name=name)[1]["network"] == expected
    assert [row["Name"] for row in read_rows(f"output/{name}_per-layer.csv")] == [expected]


@pytest.mark.parametrize(
    "flags",
    [
        "--cop-format COP2",
        "--separate-io-regions",
        "--separate-persistent-region",
        "--separate-persistent-region --output-format raw",
        "--experimental-softmax-int16-neg-exp-range 8",
        "--supported-ops-report",
        "--api-version",
        "--cpu-tensor-alignment 24",
    ],
)
def test_unsupported_flag_is_refused_by_name(tmp_path, flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([str(save_model(tmp_path, make_stateful_model())), *flags.split()])
    assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "output").exists()


def test_module_lists_configurations(capsys):
    command = [sys.executable, "-m", "tvm_npu.cli.vela", "--list-config-files"]
    assert "Arm/vela.ini" in subprocess.check_output(command, cwd=CHECKOUT, text=True).splitlines()
    assert main(["--list-configs", "Arm/vela.ini"]) == 0
    assert "   Memory_Mode.Shared_Sram" in capsys.readouterr().out.splitlines()
