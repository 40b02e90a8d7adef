"""The estimates of CPU cycles in the report, and the regions that they keep on the CPU."""

import pytest

import tvm_npu
from tests.models import TfliteBuilder, assert_outputs_equal
from tvm_npu.backend.report import summarize_report
from tvm_npu.deploy.tflite_build import convert_build
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.reference import run_reference
from tvm_npu.runtime.executor import generate_random_inputs


def build_model(size, has_divisions=True):
    """Return float32 -> QUANTIZE -> FLOOR_DIV -> ADD -> FLOOR_DIV -> DEQUANTIZE. The NPU can run only the ADD."""
    model, shape = TfliteBuilder(), (1, size)
    x = model.add_op("QUANTIZE", [model.add_input(shape, "float32")], model.add_tensor(shape, scale=0.02))
    for code in ("FLOOR_DIV", "ADD", "FLOOR_DIV") if has_divisions else ("ADD",):
        operand = model.add_constant(model.rng.integers(30, 90, shape), "int8", scale=0.02)
        operands = [x, operand] if code == "ADD" else [x, model.add_input(shape)]
        x = model.add_op(code, operands, model.add_tensor(shape, scale=0.05))
    return model.serialize_model(model.add_op("DEQUANTIZE", [x], model.add_tensor(shape, "float32")))


def test_small_region_runs_on_cpu():
    model = build_model(8)
    built = tvm_npu.build(import_tflite(model))
    [add] = (op for op in built.report["cpu_ops"] if op["op"] == "qnn.add")
    assert built.report["npu_regions"] == 0
    assert not tvm_npu.partition(built.graph).regions
    assert f"an estimated {add['cycles']:,} cycles on the CPU" in add["reasons"][0]
    [inputs] = generate_random_inputs(built.graph.inputs, 1, seed=0)
    for divisor in inputs[1:]:
        divisor[divisor == 0] = 1
    [expected] = run_reference(model, [inputs])
    assert_outputs_equal(built.run(*inputs), expected.outputs)


@pytest.mark.parametrize(("size", "has_divisions"), [(512, True), (8, False)])
def test_large_or_outermost_region_runs_on_npu(size, has_divisions):
    report = tvm_npu.build(import_tflite(build_model(size, has_divisions))).report
    assert (report["npu_regions"], report["npu_ops"]) == (1, 1)
    assert report["cpu_cycles"] == sum(op["cycles"] for op in report["cpu_ops"]) > size
    assert report["total_cycles"] == report["cycles"] + report["cpu_cycles"] + report["driver_cycles"]
    assert f"{report['total_cycles']:,} cycles, estimated" in summarize_report(report)


def test_tflite_output_keeps_small_region_on_npu():
    report = convert_build(tvm_npu.build(import_tflite(build_model(8)))).report
    assert report["npu_ops"] == 1
    assert report["cpu_cycles"] is report["total_cycles"] is None
    assert "Total" not in summarize_report(report)
