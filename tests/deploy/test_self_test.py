"""`compile --self-test` on QEMU, and `explain --measured` on its output."""

import json
import re

import pytest

from tests.deploy import mock_npu
from tests.deploy.firmware import assert_builds_cleanly, needs_tools
from tests.models import TfliteBuilder, build_model
from tests.samples import SHAPES, add_dense, make_cpu_fallback_model, make_stateful_model
from tvm_npu.backend.options import parse_options
from tvm_npu.cli.main import main

pytestmark = needs_tools

MAIN = """
#include <stdio.h>
#include "tvmgen_default.h"
static void print(void* file, const char* line) { fprintf(file, "%s\\n", line); }
int main(void) {
  tvmgen_default_self_test(NULL, NULL, NULL, NULL); /* The test can be repeated, with state too. */
  return tvmgen_default_self_test(print, stdout, NULL, NULL);
}
"""


def link_self_test(built, directory):
    built.export(directory, self_test=True)
    return mock_npu.link_test_firmware(directory, MAIN, built.program.system), built.program.system


@pytest.fixture(scope="module")
def shapes_firmware(tmp_path_factory):
    directory = tmp_path_factory.mktemp("self_test")
    assert main(["compile", str(SHAPES), "--self-test", f"--output-dir={directory}"]) == 0
    assert_builds_cleanly(directory)  # Without the PMU's header.
    system = parse_options().system
    return mock_npu.link_test_firmware(directory, MAIN, system), system


@pytest.fixture(scope="module")
def shapes_log(shapes_firmware):
    status, log = mock_npu.run_test_firmware(*shapes_firmware)
    assert (status, log.splitlines()[-1]) == (0, "tvm-npu: failures=0 result=pass")
    return log


@pytest.mark.parametrize(
    ("stream_class", "cause", "recommendation"),
    [
        (mock_npu.WrongRoundingStream, "wrong-values", "run tvm-npu conformance"),
        (mock_npu.FlippedWeightStream, "wrong-values", "can reach the weights"),
        (mock_npu.StaleCacheLineStream, "stale-cache", "cache maintenance"),
        (mock_npu.UnreachableArenaStream, "unwritten-memory", "can reach the arena"),
    ],
)
def test_fault_is_detected_and_diagnosed(shapes_firmware, stream_class, cause, recommendation):
    status, log = mock_npu.run_test_firmware(*shapes_firmware, stream_class)
    assert status == 1
    assert f"failures=1 first=npu_0 cause={cause} result=FAIL" in log
    assert recommendation in log.splitlines()[-1]


def test_corrupt_flash_is_named(shapes_firmware, tmp_path):
    image, system = shapes_firmware
    data = bytearray(image.read_bytes())
    data[data.index(b"COP1") + 16] ^= 0x10  # An unused bit of a padding word.
    (tmp_path / "app.elf").write_bytes(data)
    assert "first=constants cause=constants" in mock_npu.run_test_firmware(tmp_path / "app.elf", system)[1]


def test_first_failing_region_is_named(tmp_path):
    firmware = link_self_test(
        build_model(make_cpu_fallback_model(), "ethos-u85-256", memory_mode="Shared_Sram"), tmp_path
    )
    status, log = mock_npu.run_test_firmware(*firmware)
    steps = re.findall(r"step=(\w+) .*result=pass", log)
    assert (status, steps[:3], steps[-1], len(steps)) == (0, ["constants", "npu_0", "cpu_1_dequantize"], "npu_1", 7)
    faults = iter([mock_npu.Stream, mock_npu.FlippedWeightStream] * 2)
    assert "failures=1 first=npu_1" in mock_npu.run_test_firmware(*firmware, lambda payload: next(faults)(payload))[1]


def test_wrong_float_result_is_named(tmp_path):
    built = build_model(make_cpu_fallback_model())
    built.export(tmp_path, self_test=True)
    image = mock_npu.link_test_firmware(tmp_path, MAIN, built.program.system, "-Wl,--defsym=sinf=tanhf", "-Wl,-u,tanhf")
    assert re.search(
        r"failures=1 first=cpu_\d_float_sin cause=cpu-kernel",
        mock_npu.run_test_firmware(image, built.program.system)[1],
    )


def make_mixed_input_model():
    builder = TfliteBuilder()
    real, count, flag = (builder.add_input((1, 20), dtype) for dtype in ("float32", "int32", "bool"))
    quantized = builder.add_op("QUANTIZE", [real], builder.add_tensor((1, 20), scale=1 / 128))
    square = builder.add_op("MUL", [count, count], builder.add_tensor_like(count))
    negated = builder.add_op("LOGICAL_NOT", [flag], builder.add_tensor_like(flag))
    return builder.serialize_model(add_dense(builder, quantized, 7), square, negated)


@pytest.mark.parametrize(
    ("make_model", "accelerator", "options"),
    [
        (make_stateful_model, "ethos-u55-64", {"resident_weights": True, "external_inputs": True}),
        (make_stateful_model, "ethos-u65-512", {}),
        (make_mixed_input_model, "ethos-u55-32", {}),
        (SHAPES.read_bytes, "ethos-u55-128", {"streamed_input": True, "optimise": "Size"}),
    ],
)
def test_self_test_passes_with_memory_options(tmp_path, make_model, accelerator, options):
    status, log = mock_npu.run_test_firmware(
        *link_self_test(build_model(make_model(), accelerator, **options), tmp_path)
    )
    assert (status, log.splitlines()[-1]) == (0, "tvm-npu: failures=0 result=pass")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_measured_cycles_are_read_from_terminal_log(shapes_log, tmp_path, capsys, encoding):
    lines = [f"[12:00:0{index}] \x1b[32m{line}\x1b[0m" for index, line in enumerate(shapes_log.splitlines())]
    interrupted_run = [lines[0], lines[2][: lines[2].index("cycles=") + 9]]
    (tmp_path / "log").write_text("\r\n".join(["boot \0\xff", *lines, *interrupted_run]), encoding, newline="")
    assert main(["explain", str(SHAPES), f"--measured={tmp_path}/log", f"--json={tmp_path}/out.json"]) == 0
    data = json.loads((tmp_path / "out.json").read_text())
    cycles, (_, stream) = data["summary"]["cycles"], data["measured"]["self_test"]
    assert (stream["estimated_cycles"], stream["measured_cycles"], stream["ratio"]) == (cycles, 2 * cycles, 2)
    assert [stream[f"port{key}_bytes"] for key in ("0_read", "0_written", "1_read")] == [200 * 8, 300 * 8, 400 * 8]
    assert f"{2 * cycles:,}" in capsys.readouterr().out


def test_unrelated_log_and_format_are_refused(shapes_log, tmp_path, capsys):
    (tmp_path / "log").write_text(shapes_log)
    (tmp_path / "other").write_text("hello")
    for arguments, cause in (
        (["explain", SHAPES, "--accelerator-config=ethos-u55-32", "--measured", tmp_path / "log"], "another build"),
        (["explain", "--measured", tmp_path / "other"], "has no output of a self-test"),
        (["explain"], "no MODEL"),
        (["compile", SHAPES, "--self-test", "--output-format=tflite", "--output-dir", tmp_path / "out"], "is C code"),
    ):
        assert main(list(map(str, arguments))) == 2
        assert cause in capsys.readouterr().err
