"""Shared helpers for the tests of the output formats."""

import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from relay_patterns.ir.operator import Operator
from tests.models import assert_outputs_equal
from tests.samples import CHECKOUT
from tvm_npu import deploy
from tvm_npu.deploy import qemu
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.reference import run_reference
from tvm_npu.runtime.executor import generate_random_inputs

STUB_DRIVER_DIRECTORY = Path(deploy.__file__).parent / "templates" / "qemu"
STUB_DRIVER_SOURCES = [STUB_DRIVER_DIRECTORY / "ethosu_driver.c", STUB_DRIVER_DIRECTORY / "host.c"]
EXAMPLE_DIRECTORY = CHECKOUT / "examples" / "corstone300"
WARNING_FLAGS = ("-Wall", "-Wextra", "-Wpedantic", "-Werror")
MAX_STACK_BYTES = 1024

needs_tools = pytest.mark.skipif(bool(qemu.find_missing_packages()), reason="QEMU or the Arm compiler is not installed")
COMPILER_PARAMETERS = [
    "gcc",
    pytest.param("clang", marks=pytest.mark.skipif(not qemu.find_clang(), reason="Clang 18 or later is not installed")),
]


def run_gcc(directory, *arguments, compiler="gcc"):
    """Run the cross-compiler, and return its stderr on failure or an empty string on success."""
    command = [
        *qemu.get_compiler_command(compiler),
        *WARNING_FLAGS,
        "-I",
        STUB_DRIVER_DIRECTORY,
        "-I",
        directory,
        *arguments,
    ]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    return process.stderr if process.returncode else ""


def assert_builds_cleanly(directory, name="default"):
    sources = [f"tvmgen_{name}.c", f"tvmgen_{name}_data.c"]
    assert run_gcc(directory, "-std=c99", "-O2", "-fstack-usage", "-c", *sources) == ""
    assert run_gcc(directory, "-x", "c++", "-fsyntax-only", f"tvmgen_{name}.h") == ""
    frames = re.findall(r"\t(\d+)\tstatic", (directory / f"tvmgen_{name}.su").read_text())
    assert max(map(int, frames)) <= MAX_STACK_BYTES


def link_application(directory, main, *arguments):
    """Link `main` with the example's startup code and the stub driver, and return the image path."""
    (directory / "main.c").write_text(main)
    options = ["-O1", "-Wno-pedantic", "-nostartfiles", "--specs=rdimon.specs", "-Wl,--gc-sections"]
    sources = ["main.c", EXAMPLE_DIRECTORY / "startup.c", *STUB_DRIVER_SOURCES, *arguments]
    assert (
        run_gcc(directory, *options, "-T", EXAMPLE_DIRECTORY / "corstone300.ld", *sources, "-lm", "-o", "app.elf") == ""
    )
    return directory / "app.elf"


def run_firmware(image, accelerator):
    with qemu.launch_image(image) as connection:
        assert connection.serve_streams(accelerator) is None
        return connection.read_output()


def generate_reference_runs(model, count):
    """Return the inputs and expected outputs of `count` runs."""
    feeds = generate_random_inputs(import_tflite(model).inputs, count, seed=0)
    return [(feed, result.outputs) for feed, result in zip(feeds, run_reference(model, feeds), strict=True)]


def assert_runs_match(runner, runs):
    for run_index, (feed, expected) in enumerate(runs):
        assert_outputs_equal(runner.run(*feed), expected, f"run {run_index}")


@dataclass(frozen=True)
class CpuOnlyOperator(Operator):
    """Wraps `op` without its NPU lowering."""

    name: str
    op: Operator

    is_pointwise = property(lambda self: self.op.is_pointwise)
    operand_slice = property(lambda self: self.op.operand_slice)

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "op"), name)

    def infer(self, *args):
        return self.op.infer(*args)

    def compute(self, *args):
        return self.op.compute(*args)


def disable_offloading(graph):
    nodes = (
        node if node.op.is_view else replace(node, op=CpuOnlyOperator(node.op.name, node.op)) for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes), tflite=None)
