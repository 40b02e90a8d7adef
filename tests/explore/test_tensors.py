"""Intermediate tensors from the simulator, and the first mismatching layer that `verify` reports."""

from dataclasses import replace

import numpy as np
import pytest

from tests.conformance.behaviours import list_behaviours
from tests.fuzz.cases import generate_case, generate_model
from tests.models import TfliteBuilder, assert_outputs_equal, build_model
from tests.samples import SHAPES, add_dense, make_cpu_fallback_model, make_stateful_model
from tvm_npu.reference import run_reference
from tvm_npu.runtime.executor import generate_random_inputs
from tvm_npu.verification import verify


@pytest.mark.parametrize("optimise", ["Size", "Performance"])
@pytest.mark.parametrize(
    ("model", "required"),
    [
        (SHAPES.read_bytes, {"stem", "reduce", "branch", "residual/sums", "residual", "pooled", "logits", "scores"}),
        (make_cpu_fallback_model, {"t2", "t4"}),
        (make_stateful_model, {"t3", "t6"}),
    ],
)
def test_intermediate_tensors_match_reference(model, required, optimise):
    built = build_model(model(), optimise=optimise)
    runs = generate_random_inputs(built.graph.inputs, 3, seed=1)
    for inputs, expected in zip(runs, run_reference(model(), runs, include_intermediates=True), strict=True):
        actual = built.tensors(*inputs)
        assert required <= actual.keys()
        assert_outputs_equal(actual.values(), [expected.tensors[name] for name in actual])


@pytest.mark.parametrize("step", ["activated_pool", "pyramid", "stacked_heads"])
def test_rewrites_keep_intermediate_tensors(step):
    for seed in range(3):
        model = generate_model(generate_case(0)._replace(shape=(1, 16, 16, 8), dtype="int8", steps=((step, seed),)))
        built = build_model(model, sram_budget="min")
        runs = generate_random_inputs(built.graph.inputs, 1, seed=0)
        actual, [expected] = built.tensors(*runs[0]), run_reference(model, runs, include_intermediates=True)
        assert_outputs_equal(actual.values(), [expected.tensors[name] for name in actual])


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_tensors_include_result_of_indexed_transfer(dtype):
    builder, order = TfliteBuilder(), np.random.default_rng(0).permutation(40)
    x = builder.add_input((40, 6), dtype)
    rows = builder.add_op(
        "GATHER", [x, builder.add_constant(order.tolist())], builder.add_tensor((40, 6), dtype, name="rows")
    )
    doubled = builder.add_op("ADD", [rows, rows], builder.add_tensor((40, 6), dtype, 0.1, name="doubled"))
    built = build_model(builder.serialize_model(doubled), "ethos-u85-256")
    assert "indexed transfer" in list_behaviours(built.program)
    [[values]] = generate_random_inputs(built.graph.inputs, 1, seed=0)
    actual = built.tensors(values)
    assert_outputs_equal([actual["rows"], actual["doubled"]], [values[order], *built.run(values)])


def test_chain_result_belongs_to_last_operator():
    builder = TfliteBuilder()
    x = builder.add_input((16, 32))
    first = add_dense(builder, x, 32)
    total = builder.add_op("ADD", [first, x], builder.add_tensor((16, 32), scale=0.2, name="total"))
    model = builder.serialize_model(add_dense(builder, total, 4))
    built = build_model(model, "ethos-u85-256")
    assert "chain of 2" in list_behaviours(built.program)
    runs = generate_random_inputs(built.graph.inputs, 1, seed=0)
    actual, [expected] = built.tensors(*runs[0]), run_reference(model, runs, include_intermediates=True)
    assert "total" in actual
    assert_outputs_equal(actual.values(), [expected.tensors[name] for name in actual])


@pytest.mark.parametrize("name", ["reduce", "residual/sums", "logits"])
def test_verify_reports_first_mismatching_layer(min_sram_build, name):
    layer = min_sram_build.explain().layer(name)
    copies = [record for record in layer.records if hasattr(record, "target")]
    [scales] = next(record.scales for record in layer.records if hasattr(record, "scales"))
    offset = scales.start.offset + (copies[0].source.offset - copies[0].target.offset if scales.start.region else 0)
    constants = bytearray(min_sram_build.program.constants)
    constants[offset + 1] ^= 0x40  # Corrupt the bias of the first channel.
    program = replace(min_sram_build.program, constants=bytes(constants))
    corrupted = replace(min_sram_build, compilation=replace(min_sram_build.compilation, program=program))
    images = [[np.full((1, 32, 32, 1), level, np.int8)] for level in (-100, -60)]
    result = verify(corrupted, SHAPES, images + generate_random_inputs(min_sram_build.graph.inputs, 4, seed=0))
    assert not result.is_exact
    assert f"The first layer that differs is #{layer.number}, {layer.op} {name!r} on the NPU" in str(result)
