"""The conformance firmware on QEMU, and the sensitivity of its cases."""

import json
import re

import numpy as np
import pytest

from tests.conformance.behaviours import find_uncovered_behaviours, list_behaviours
from tests.deploy import mock_npu
from tests.deploy.firmware import needs_tools
from tests.models import build_model
from tests.samples import SHAPES
from tir_passes.hardware.accelerator import Region
from tir_passes.hardware.system import load_system
from tvm_npu.cli.main import main
from tvm_npu.conformance import build_conformance_program
from tvm_npu.conformance.addressing import add_partial_dependency_cases
from tvm_npu.conformance.builder import SuiteBuilder
from tvm_npu.deploy.self_test import generate_bytes
from tvm_npu.simulator import Stream, StreamError, estimate_performance
from tvm_npu.simulator.commands import Kernel
from tvm_npu.simulator.decoder import decode_payload
from tvm_npu.simulator.hazards import check_hazards


@pytest.fixture(scope="module", params=["ethos-u55-128", "ethos-u85-256"])
def firmware(request, tmp_path_factory):
    directory, system = tmp_path_factory.mktemp("conformance"), load_system(request.param)
    assert main(["conformance", f"--accelerator-config={request.param}", f"--output-dir={directory}"]) == 0
    return mock_npu.link_test_firmware(directory, (directory / "conformance_main.c").read_text(), system), system


@needs_tools
def test_firmware_passes_and_judges_assumptions(firmware, tmp_path):
    image, system = firmware
    [slow_payload] = (x.payload for x in build_conformance_program(system).program.steps if x.name == "ifm_reuse_probe")

    def measure_cycles(payload):
        """A board that is uniformly slower than the estimates, and more so for one probe."""
        return (6 if payload == slow_payload else 4) * estimate_performance(payload, system).cycles

    status, log = mock_npu.run_test_firmware(image, system, measure_cycles=measure_cycles)
    assert (status, log.splitlines()[-1]) == (0, "tvm-npu: failures=0 result=pass")
    (tmp_path / "log").write_text(log)
    assert main(["explain", f"--measured={tmp_path}/log", f"--json={tmp_path}/out.json"]) == 0
    measured = json.loads((tmp_path / "out.json").read_text())["measured"]
    assert {row["step"]: row["ratio"] for row in measured["conformance"]}["unequal-operand-scales-int8"] == 4
    results = {row["assumption"]: (row["result"], row["relative_cost"]) for row in measured["assumptions"]}
    assert results.pop("ifm-reuse") == ("refuted", 1.5)
    assert list(results.values()) == [("confirmed", 1)] * 10


@needs_tools
@pytest.mark.parametrize(
    ("stream_class", "expected"),
    [
        (mock_npu.WrongRoundingStream, "first=rounding-double cause=wrong-values"),
        (mock_npu.StaleCacheLineStream, "first=arena-access cause=stale-cache"),
        (mock_npu.FlippedWeightStream, "first=weight-decoding cause=wrong-values"),
    ],
)
def test_fault_is_named(firmware, stream_class, expected):
    status, log = mock_npu.run_test_firmware(*firmware, stream_class, measure_cycles=len)
    assert status == 1
    assert expected in log
    assert len(re.findall(" step=", log)) == int(re.search(r"steps=(\d+)", log)[1])
    if stream_class is mock_npu.WrongRoundingStream:
        failures = re.findall(r"step=(\S+) .*FAIL", log)
        assert set(failures) <= {"rounding-double", "conv-rounding-double", "conv-int16-full-multiplier"}


@pytest.mark.parametrize("accelerator", ["ethos-u55-32", "ethos-u65-512", "ethos-u85-2048"])
def test_no_case_has_constant_results(accelerator):
    """A case whose results all saturate would pass on an NPU that computes something else."""
    program, degenerate = build_conformance_program(load_system(accelerator)).program, set()
    for step in program.steps:
        memory = {region: generate_bytes(size, 1) for region, size in program.region_sizes.items()}
        memory[Region.CONSTANTS] = np.frombuffer(program.constants, np.uint8)
        results = []
        Stream(step.payload).run(memory, lambda _, ofm, results=results: results.append(ofm))
        for ofm in results:
            is_saturated = np.isin(ofm, [np.iinfo(ofm.dtype).min, np.iinfo(ofm.dtype).max])
            if len(np.unique(ofm)) < 2 or is_saturated.mean() > 0.5:
                degenerate.add(step.name)
    assert not degenerate


@pytest.mark.parametrize("accelerator", ["ethos-u55-32", "ethos-u55-128", "ethos-u65-512", "ethos-u85-256"])
def test_dependency_cases_use_max_safe_blockdep(accelerator):
    """A case detects an NPU that runs one job further ahead only if its BLOCKDEP has no margin."""
    suite = SuiteBuilder(load_system(accelerator))
    add_partial_dependency_cases(suite)
    for step in suite.build_program().steps:
        architecture, commands = decode_payload(step.payload)
        for kernel in (command.action for command in commands if isinstance(command.action, Kernel)):
            kernel.block_dependency += 0 < kernel.block_dependency < architecture.limits.max_block_dependency
        with pytest.raises(StreamError, match="may run ahead of the previous kernel"):
            check_hazards(architecture, commands)


def test_uncovered_behaviour_is_detected(monkeypatch):
    """tests/test_corpus.py applies this check to the streams of the public models."""
    program = build_model(SHAPES.read_bytes(), "ethos-u55-64", sram_budget="min").program
    assert {"IFM in two tiles", "conv with stride", "LUT of 1 to 4 bytes"} <= list_behaviours(program)
    assert not find_uncovered_behaviours(program)
    monkeypatch.setattr("tvm_npu.conformance.add_addressing_cases", lambda _: None)
    assert "IFM in two tiles" in list_behaviours(program) - list_behaviours(
        build_conformance_program(program.system).program
    )
