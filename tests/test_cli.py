"""The `tvm-npu` command."""

import itertools
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tvm_npu
from tests.models import TfliteBuilder, assert_outputs_equal
from tests.samples import SHAPES, make_cpu_fallback_model, make_stateful_model, save_model
from tvm_npu import frontends
from tvm_npu.cli.main import main
from tvm_npu.reference import run_reference
from tvm_npu.simulator import RawNetwork

IMAGE = np.random.default_rng(0).integers(-128, 128, (1, 32, 32, 1), np.int8)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_cli(*args, status=0):
        actual_status = main([str(arg) for arg in args])
        captured = capsys.readouterr()
        assert actual_status == status, captured
        assert len(captured.out.splitlines()) < 15
        return captured.err if status == 2 else captured.out

    return run_cli


def read_directory(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_help_does_not_import_numpy_or_tvm():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tvm_npu", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "compile" in process.stdout
    assert "tvm_npu.cli.main" in imported
    assert not imported & {"numpy", "tvm"}


@pytest.mark.parametrize("accelerator", ["ethos-u55-32", "ethos-u65-512"])
def test_raw_output_runs_standalone(cli, accelerator):
    directory = Path("résultats finaux")
    printed = cli(
        "compile", SHAPES, "--accelerator-config", accelerator, "--output-format", "raw", "--output-dir", directory
    )
    report = json.loads((directory / "report.json").read_text())
    assert (report["accelerator"], report["npu_regions"], report["cpu_ops"]) == (accelerator, 1, [])
    assert all(f"{report[key]:,}" in printed for key in ("sram_bytes", "flash_bytes", "cycles"))
    assert "estimated" in printed
    network = RawNetwork.load(directory / "default.npz")
    assert report["flash_bytes"] == len(network.payload) + len(network.constants)
    [expected] = run_reference(SHAPES.read_bytes(), [[IMAGE]])
    assert_outputs_equal([network.run([IMAGE])[0].reshape(1, 4)], expected.outputs)


def test_raw_output_stores_state_in_scratch(cli, tmp_path):
    cli("compile", save_model(tmp_path, make_stateful_model()), "--output-format", "raw", "--name", "delay")
    network = RawNetwork.load("output/delay.npz")
    assert {variable.span.region for variable in network.variables} == {1}
    runs, memory = [[row[None, :4, 0]] for row in IMAGE[0, :5]], network.create_memory()
    for inputs, expected in zip(runs, run_reference(make_stateful_model(), runs), strict=True):
        assert_outputs_equal([network.run(inputs, memory=memory)[0].reshape(1, 6)], expected.outputs)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--sram-budget", "1KiB"], "1,?024"),
        (["--cycle-budget", "1k"], "1,?000"),
        (["--arena-cache-size", "lots"], "256KiB"),
        (["--accelerator-config", "ethos-u75-256"], "ethos-u65-512"),
        (["--memory-mode", "Shared"], "Shared_Sram"),
        (["--config", "long" * 99], "Cannot read"),
        (["--output-dir", "long" * 99], "Cannot write"),
        (["--name", "../up"], "stem of a file name"),
        (["--output-dir", "output/report.json"], "Cannot write"),
    ],
)
def test_refusal_preserves_existing_output(cli, options, cause):
    cli("compile", SHAPES)
    before = read_directory(".")
    assert re.search(cause, cli("compile", SHAPES, *options, status=2))
    assert read_directory(".") == before


def test_failed_write_preserves_existing_output(cli, monkeypatch):
    cli("compile", SHAPES)
    before, write = read_directory("."), Path.write_bytes

    def raise_disk_full(path, data):
        if b"sram_bytes" in data:
            raise OSError(28, "No space left on device")
        write(path, data)

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    assert "No space left" in cli("compile", SHAPES, "--accelerator-config", "ethos-u55-32", status=2)
    assert read_directory(".") == before


def test_raw_is_refused_with_cpu_operators(cli, tmp_path):
    assert "on the CPU" in cli(
        "compile", save_model(tmp_path, make_cpu_fallback_model()), "--output-format", "raw", status=2
    )
    assert "no file" in cli("compile", "absent.tflite", status=2)
    assert not Path("output").exists()


def test_run_writes_outputs_in_order(cli, tmp_path):
    x = IMAGE.reshape(-1)[:48].reshape(2, 24)
    np.savez("in.npz", anything=x)
    cli("run", save_model(tmp_path, make_cpu_fallback_model()), "--inputs", "in.npz", "--outputs", "out.npz")
    assert_outputs_equal(list(np.load("out.npz").values()), run_reference(make_cpu_fallback_model(), [[x]])[0].outputs)


def test_run_preserves_state_across_sequence(cli, tmp_path):
    xs = IMAGE.reshape(-1, 1, 4)[:5]
    np.savez("in.npz", xs)
    cli("run", save_model(tmp_path, make_stateful_model()), "--inputs", "in.npz", "--outputs", "out.npz", "--sequence")
    assert_outputs_equal(
        np.load("out.npz")["arr_0"], [run.outputs[0] for run in run_reference(make_stateful_model(), xs[:, None])]
    )


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ([IMAGE[0]], "must be int8[1, 32, 32, 1], not int8[32, 32, 1]"),
        ([IMAGE.astype(np.float32)], "Quantize it first"),
        ([IMAGE, IMAGE], "takes 1 input(s), not 2"),
        ([np.array([{}])], "not an .npz of numeric arrays"),
    ],
)
def test_invalid_inputs_are_refused(cli, arrays, cause):
    np.savez("in.npz", *arrays)
    assert cause in cli("run", SHAPES, "--inputs", "in.npz", "--outputs", "out.npz", status=2)
    assert not Path("out.npz").exists()


def test_verify_covers_logits_user_inputs_and_state(cli, tmp_path):
    np.savez("in.npz", IMAGE)
    assert "4 output values and 4 before the softmax, over 1 run" in cli("verify", SHAPES, "--inputs", "in.npz")
    assert "over 20 run" in cli("verify", save_model(tmp_path, make_stateful_model()))


def test_verify_detects_incorrect_weights(cli, tmp_path, monkeypatch):
    read_graph = frontends.read_graph

    def read_with_negated_weights(*args):
        graph = read_graph(*args)
        *preceding, last = graph.nodes
        x, weights, *rest = last.inputs
        corrupted = replace(last, inputs=(x, replace(weights, data=-weights.data), *rest))
        return replace(graph, nodes=(*preceding, corrupted))

    monkeypatch.setattr(frontends, "read_graph", read_with_negated_weights)
    assert "values differ" in cli("verify", save_model(tmp_path, make_stateful_model()), status=1)


def make_two_input_model():
    builder = TfliteBuilder()
    a, b = (builder.add_input((2, 3), name=f"serving_default_{name}:0") for name in "ab")
    return builder.serialize_model(builder.add_op("SUB", [a, b], builder.add_tensor_like(a)))


@pytest.mark.parametrize("keys", [("a", "b"), ("serving_default_a:0", "serving_default_b:0"), ("arr_0", "arr_1")])
def test_inputs_are_matched_by_name(cli, tmp_path, keys):
    a, b = IMAGE.reshape(-1)[:12].reshape(2, 2, 3)
    np.savez_compressed("in.npz", **{keys[1]: b, keys[0]: np.asfortranarray(a)})
    cli("run", save_model(tmp_path, make_two_input_model()), "--inputs", "in.npz", "--outputs", "résultat 1.npz")
    assert_outputs_equal(
        list(np.load("résultat 1.npz").values()), run_reference(make_two_input_model(), [[a, b]])[0].outputs
    )


def test_single_input_accepts_npy_file(cli):
    np.save("in.npy", IMAGE)
    cli("run", SHAPES, "--inputs", "in.npy", "--outputs", "out.npz")
    assert_outputs_equal([np.load("out.npz")["arr_0"]], run_reference(SHAPES.read_bytes(), [[IMAGE]])[0].outputs)


@pytest.mark.parametrize(
    "command",
    [
        "compile model.tflite --output-format tflite --output-dir . --name model",
        "compile model.tflite --output-dir .",
        "run model.tflite --inputs in.npz --outputs ./in.npz",
        "explain model.tflite --html model.tflite",
    ],
)
def test_user_files_are_not_overwritten(cli, tmp_path, command):
    save_model(tmp_path, SHAPES.read_bytes())
    np.savez("in.npz", IMAGE)
    Path("report.json").write_text('{"accuracy": 0.9}')
    before = read_directory(".")
    assert "overwrit" in cli(*command.split(), status=2)
    assert read_directory(".") == before


_INTERRUPT_SCRIPT = """
import pathlib, signal, sys
import tvm_npu
from tvm_npu.cli.main import run_process

number, caller, replace = signal.Signals[sys.argv.pop()], sys.argv.pop(), pathlib.Path.replace
signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
if caller == "nohup":
    signal.signal(number, signal.SIG_IGN)

def replace_and_signal(source, target):
    replace(source, target)
    signal.raise_signal(number)

pathlib.Path.replace = replace_and_signal
tvm_npu.build(sys.argv[2]).export("output") if caller == "export" else run_process()
"""


@pytest.mark.parametrize(
    ("caller", "name", "status"),
    [
        ("command", "SIGINT", 130),
        ("command", "SIGTERM", 143),
        ("command", "SIGHUP", 129),
        ("export", "SIGHUP", -1),
        ("nohup", "SIGHUP", 0),
    ],
)
def test_signal_during_write_restores_existing_files(cli, tmp_path, caller, name, status):
    """The signal follows every rename, including those of the rollback."""
    model = save_model(tmp_path, make_two_input_model())
    cli("compile", model, "--accelerator-config", "ethos-u55-32")
    Path("output/tvmgen_default.h").unlink()
    before = read_directory(".")
    process = subprocess.run(
        [sys.executable, "-c", _INTERRUPT_SCRIPT, "compile", model, caller, name], capture_output=True
    )
    assert process.returncode == status
    assert not process.stderr
    assert (read_directory(".") == before) == (caller != "nohup")
    assert not list(Path("output").glob(".tvm-npu-*"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [["--help"], ["compile", SHAPES]], ids=["help", "compile"])
def test_a_full_standard_output_is_reported(tmp_path, arguments):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "tvm_npu", *arguments]
        process = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, cwd=tmp_path)
    assert process.returncode == 2
    assert process.stderr == "tvm-npu: Cannot write to standard output: No space left on device. Redirect it.\n"


@pytest.mark.parametrize(("model", "status"), [(SHAPES, 0), ("absent.tflite", 2)], ids=["done", "refused"])
def test_a_closed_pipe_does_not_change_the_exit_status(model, status):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "w") as pipe:
        command = [sys.executable, "-m", "tvm_npu", "explain", model, "--disassemble"]
        assert subprocess.run(command, stdout=pipe, stderr=pipe).returncode == status


def test_explain_counts_the_constants_of_a_compiled_model_in_sram(cli):
    cli("compile", SHAPES, "--memory-mode", "Sram_Only", "--output-format", "raw")
    report = tvm_npu.explain("output/default.npz", memory_mode="Sram_Only").summary.report
    network = RawNetwork.load("output/default.npz")
    assert report["sram_bytes"] == sum(network.sizes.values()) + len(network.constants) + len(network.payload)


def test_repeated_config_files_are_merged(cli):
    Path("limit.ini").write_text("[Memory_Mode.Shared_Sram]\narena_cache_size=12000\n")
    for first, second in itertools.permutations(["limit.ini", "Arm/vela.ini"]):
        cli("compile", SHAPES, "--config", first, "--config", second)
        assert json.loads(Path("output/report.json").read_text())["sram_bytes"] <= 12000
