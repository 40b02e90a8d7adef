"""Tests of the Python API and the TVM targets that the package registers."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_npu
from examples.shapes import pictures
from tests.models import TfliteBuilder, assert_outputs_equal
from tests.samples import SHAPES, make_cpu_fallback_model, make_stateful_model, save_model
from tir_passes.hardware.registry import ARCHITECTURES
from tvm_npu.backend.options import make_objective
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.reference import run_reference
from tvm_npu.runtime.executor import generate_random_inputs


def generate_reference_runs(model, count):
    runs = generate_random_inputs(import_tflite(model).inputs, count, seed=0)
    return zip(runs, (result.outputs for result in run_reference(model, runs)), strict=True)


def test_bundled_model_classifies_unseen_images():
    built = tvm_npu.build(tvm_npu.load(SHAPES), "ethos-u55-128")
    images, labels = pictures.draw(20, np.random.default_rng(5))
    assert np.mean([built.run(x[None])[0].argmax() for x in pictures.quantized(images)] == labels) >= 0.9


@pytest.mark.parametrize(
    ("target", "accelerator"),
    [
        ("ethos-u -accelerator_config=ethos-u55-64, cmsis-nn, c", "ethos-u55-64"),
        ("ethos-u --accelerator-config ethos-u55-64", "ethos-u55-64"),
        ("ethos-u --accelerator-config=ethos-u55-32,c -keys=arm_cpu,cpu -mcpu=cortex-m55", "ethos-u55-32"),
        ("ethos-u", "ethos-u55-256"),
        ("arm/ethos-u65-256", "ethos-u65-256"),
        (tvm.target.Target("arm/ethos-u55-32"), "ethos-u55-32"),
    ],
    ids=str,
)
def test_target_formats_are_parsed(tmp_path, target, accelerator):
    assert tvm_npu.build(save_model(tmp_path, make_stateful_model()), target).report["accelerator"] == accelerator


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("ethos-u -acclerator_config=ethos-u55-64", "unsupported option '-acclerator_config"),
        ("ethos-u --accelerator-config ethos-u55-64 --optimise Size", "unsupported option '--optimise=Size'"),
        ("ethos-u ethos-u55-64", "unsupported option 'ethos-u55-64'"),
        ("ethos-u -accelerator_config", "unsupported option"),
        ("ethos-u, c -accelerator_config=ethos-u55-64", "c takes only"),
        ("ethos-u, cuda", "unknown part"),
        ("ethos-u -accelerator_config=ethos-u55-64 -accelerator_config=ethos-u55-32", "2 accelerators"),
    ],
)
def test_no_part_of_a_target_string_is_dropped(target, message):
    with pytest.raises(tvm_npu.Refusal, match=message):
        tvm_npu.build(SHAPES, target)


def map_in_threads(function, arguments):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # Switch threads inside each run.
    try:
        with ThreadPoolExecutor(4) as executor:
            return list(executor.map(function, arguments))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("method", ["run", "tensors", "vm"])
def test_concurrent_runs_match_the_reference(tmp_path, method):
    module = tvm_npu.load(save_model(tmp_path, make_cpu_fallback_model()))
    built = tvm_npu.build(module)
    executable = tvm.compile(module, "arm/ethos-u55-128").jit() if method == "vm" else None

    def run(inputs):
        if method == "vm":
            return [x.numpy() for x in relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(*inputs))]
        if method == "tensors":
            tensors = built.tensors(*inputs)
            return [tensors[output["name"]] for output in built.report["outputs"]]
        return built.run(*inputs)

    runs, expected = zip(*generate_reference_runs(make_cpu_fallback_model(), 40), strict=True)
    for actual, outputs in zip(map_in_threads(run, runs), expected, strict=True):
        assert_outputs_equal(actual, outputs)


def test_threads_lose_no_state_update(tmp_path):
    built, inputs = tvm_npu.build(save_model(tmp_path, make_stateful_model())), [np.full((1, 4), 50, np.int8)]
    actual = map_in_threads(lambda _: built.run(*inputs)[0].tolist(), range(8))
    assert sorted(actual) == sorted(
        run.outputs[0].tolist() for run in run_reference(make_stateful_model(), [inputs] * 8)
    )


@pytest.mark.parametrize("size", [262144, "262144", "256KiB", "256 kB", "256K", "0.25MiB", "0x40000"])
def test_size_formats_are_parsed(size):
    assert make_objective(sram_budget=size, cycle_budget="2.5M") == make_objective("performance", 262144, 2_500_000)


def test_objective_trades_sram_for_cycles():
    performance_report, size_report = (
        tvm_npu.build(SHAPES, optimise=strategy).report for strategy in ("Performance", "Size")
    )
    assert size_report["sram_bytes"] < performance_report["sram_bytes"]
    assert size_report["cycles"] > performance_report["cycles"]
    budget = (size_report["sram_bytes"] + performance_report["sram_bytes"]) // 2
    assert tvm_npu.build(SHAPES, sram_budget=budget).report["sram_bytes"] <= budget


def test_reset_restores_initial_state(tmp_path):
    built = tvm_npu.build(tvm_npu.load(save_model(tmp_path, make_stateful_model())))
    for _ in range(2):
        for inputs, outputs in generate_reference_runs(make_stateful_model(), 3):
            assert_outputs_equal(built.run(*inputs), outputs)
        built.reset()


def test_report_lists_fallback_reasons(tmp_path):
    report = tvm_npu.build(save_model(tmp_path, make_cpu_fallback_model())).report
    assert report["npu_regions"] == 2
    assert "qnn.float_sin" in [op["op"] for op in report["cpu_ops"]]
    assert all("float32" in op["reasons"][0] for op in report["cpu_ops"])


def test_importing_tvm_registers_targets():
    code = (
        f"import sys, tvm; [tvm.target.Target('arm/' + name) for name in {list(ARCHITECTURES)}];"
        "assert not any(m.startswith('relay_patterns.ops') for m in sys.modules)"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda mod: tvm.compile(mod, target="arm/ethos-u55-128"),
        lambda mod: relax.build(mod, "arm/ethos-u65-512"),
        lambda mod: tvm.compile(mod, "llvm", relax_pipeline=relax.get_pipeline("ethos-u", optimise="Size")),
    ],
    ids=["compile", "build", "pipeline"],
)
def test_vm_runs_regions_and_cpu_operators(tmp_path, build):
    executable = build(tvm_npu.load(save_model(tmp_path, make_cpu_fallback_model())))
    assert len(re.findall("call +tvm_npu.run_stream", executable.as_text())) == 2
    vm = relax.VirtualMachine(executable, tvm.cpu())
    for inputs, outputs in generate_reference_runs(make_cpu_fallback_model(), 2):
        assert_outputs_equal([x.numpy() for x in vm["main"](*map(tvm.runtime.tensor, inputs))], outputs)


@pytest.mark.skipif(not tvm.support.cc.get_cc(), reason="export_library needs a C compiler to link with")
def test_exported_library_runs_with_state(tmp_path):
    mod = tvm_npu.load(save_model(tmp_path, make_stateful_model()))
    tvm.compile(mod, target="arm/ethos-u55-64").export_library(str(tmp_path / "model.so"))
    vm = relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "model.so")), tvm.cpu())
    state = vm["initial_state"]()
    for [x], outputs in generate_reference_runs(make_stateful_model(), 5):
        y, *state = vm["main"](tvm.runtime.tensor(x), *state)
        assert_outputs_equal([y.numpy()], outputs)


def test_npu_target_refuses_cpu_only_compilation(tmp_path):
    builder = TfliteBuilder()
    float_model = builder.serialize_model(
        builder.add_op("DEQUANTIZE", [builder.add_input((4,))], builder.add_tensor((4,), "float32"))
    )
    with pytest.raises(tvm_npu.Refusal, match="No operator"):
        tvm.compile(tvm_npu.load(save_model(tmp_path, float_model)), "arm/ethos-u55-128")
    target = tvm.target.Target("arm/ethos-u55-128")
    with pytest.raises(tvm_npu.Refusal, match="pipeline"):
        tvm.compile(tvm_npu.load(SHAPES), target, relax_pipeline=relax.get_default_pipeline(target))


def test_cpu_target_is_not_offloaded():
    executable = tvm.compile(tvm_npu.load(SHAPES), "llvm")
    assert "tvm_npu.run_stream" not in executable.as_text()
    [([x], outputs)] = generate_reference_runs(SHAPES.read_bytes(), 1)
    assert_outputs_equal([relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(x)).numpy()], outputs)
