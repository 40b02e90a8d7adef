"""Every CPU kernel on QEMU, built by each compiler, against the host, which other tests check."""

import importlib
import pkgutil

import numpy as np
import pytest

import tvm_npu
from relay_patterns import ops
from relay_patterns.ir.operator import OPERATORS
from tests.deploy.firmware import COMPILER_PARAMETERS, disable_offloading, needs_tools
from tests.deploy.kernel_graphs import build_direct_graph, build_quantized_graph
from tests.models import assert_outputs_equal
from tvm_npu.backend.cpu_cycles import estimate_cpu_cycles
from tvm_npu.deploy.device import launch_on_qemu
from tvm_npu.runtime.executor import GraphRunner, generate_random_inputs
from tvm_npu.runtime.program import CpuStep


@pytest.fixture(scope="module", name="cases")
def build_cases():
    """Return the graph, compilation, inputs and expected outputs of each model of the firmware image."""
    cases = []
    for graph in (build_direct_graph(), build_quantized_graph("int8"), build_quantized_graph("int16")):
        [inputs] = generate_random_inputs(graph.inputs, 1, seed=0)
        # Odd multiples of 1/16 are never zero and have exact sums. Half of the values become multiples of 1/8: ties.
        for array in (array for array in inputs if array.dtype == np.float32):
            array[...] = np.floor(array * 32) / 8 + 1 / 16
            array[..., ::2] += np.copysign(1 / 16, array[..., ::2])
        cases.append(
            (graph, tvm_npu.build(disable_offloading(graph)).compilation, inputs, GraphRunner(graph).run(*inputs))
        )
    return cases


def test_firmware_covers_every_operator(cases):
    for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        importlib.import_module(module.name)
    required = {name for name, op in OPERATORS.items() if op.__module__.startswith(ops.__name__) and not op.is_view}
    steps = [step for _, compilation, _, _ in cases for step in compilation.program.steps]
    missing = required - {step.node.op.name for step in steps if isinstance(step, CpuStep)}
    assert required
    assert not missing, f"Add {sorted(missing)} to tests/deploy/kernel_graphs.py."


@needs_tools
@pytest.mark.parametrize(("optimization", "flags"), [("-O2", ["-DTVMGEN_PORTABLE_KERNELS"]), ("-Os", [])], ids=str)
@pytest.mark.parametrize("compiler", COMPILER_PARAMETERS)
def test_kernels_match_host(cases, compiler, optimization, flags):
    compilations = [compilation for _, compilation, _, _ in cases]
    with launch_on_qemu(*compilations, compiler=compiler, optimization=optimization, extra_flags=flags) as runners:
        for runner, (graph, _, inputs, outputs) in zip(runners, cases, strict=True):
            producers = {tensor: node.op.name for node in graph.nodes for tensor in node.outputs}
            for tensor, actual, expected in zip(graph.outputs, runner.run(*inputs), outputs, strict=True):
                assert_outputs_equal([actual], [expected], producers[tensor])


def test_every_operator_has_cycle_estimate(cases):
    for _, compilation, _, _ in cases:
        for step in compilation.program.cpu_steps:
            # No kernel writes more than one 16-byte vector in a cycle.
            assert estimate_cpu_cycles(step.node) > sum(output.nbytes for output in step.outputs) / 16, step.node.op
