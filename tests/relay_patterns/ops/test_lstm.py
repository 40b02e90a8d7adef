import pytest

import tvm_npu
from relay_patterns.ir.fixed_point import enumerate_dtype_values
from relay_patterns.ir.graph import Graph, GraphBuilder
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.elementwise.lstm_activations import FixedLogistic, FixedTanh
from tests.models import TfliteBuilder, assert_exact, assert_outputs_equal
from tests.simulator.streams import build_vela_network
from tir_passes.hardware.accelerator import Region
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.reference import MICRO
from tvm_npu.runtime.executor import GraphRunner
from tvm_npu.simulator import estimate_performance


def make_lstm_model(
    dtype="int8", batch=1, steps=3, time_major=False, cell_scale=2**-11, clip=0.0, projects=False, depth=7
):
    builder, units = TfliteBuilder(steps), 10
    scale, zero_point = (1 / 128, -3) if dtype == "int8" else (1 / 30000, 0)
    leading_shape = (steps, batch) if time_major else (batch, steps)
    x = builder.add_input((*leading_shape, depth), dtype, 3 * scale, 2 * zero_point)
    weights = [
        builder.add_weights((units, size), scale=builder.rng.uniform(0.003, 0.01)) for size in [depth] * 4 + [units] * 4
    ]
    biases = [builder.add_bias(x, w, dtype="int32" if dtype == "int8" else "int64") for w in weights[:4]]
    hidden = builder.add_tensor((batch, units), dtype, scale, zero_point, variable=True)
    cell = builder.add_tensor((batch, units), "int16", cell_scale, variable=True)
    projection = builder.add_weights((units, units)) if projects else None
    inputs = [x, *weights, None, None, None, *biases, projection, None, hidden, cell, *[None] * 4]
    options = {"fusedActivationFunction": "TANH", "timeMajor": time_major, "cellClip": clip}
    return builder.serialize_model(
        builder.add_op(
            "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, builder.add_tensor_like(hidden, (*leading_shape, units)), **options
        )
    )


@pytest.mark.parametrize(
    "accelerator, options",
    [
        ("ethos-u55-128", {"steps": 5}),
        ("ethos-u55-32", {"steps": 1, "cell_scale": 2**-15}),
        ("ethos-u65-512", {"batch": 2, "clip": 0.8, "cell_scale": 2**-12}),
        ("ethos-u55-256", {"batch": 3, "time_major": True, "cell_scale": 2**-9}),
        ("ethos-u65-256", {"dtype": "int16", "clip": 10.0}),
        ("ethos-u55-64", {"steps": 2, "depth": 1700}),
    ],
)
def test_state_stays_exact_over_many_runs(accelerator, options):
    assert_exact(make_lstm_model(**options), accelerator, runs=20, engine=MICRO, cpu=options.get("steps") == 5)


@pytest.mark.parametrize("name", ["dtln", "mnist_lstm_int8", "nnse_lstm_16x8"])
def test_public_lstm_sram_and_cycles_do_not_exceed_vela(corpus, name):
    path, accelerator = corpus / "models" / f"{name}.tflite", "ethos-u55-128"
    built = tvm_npu.build(path, accelerator, optimise="Size")
    vela_estimate = estimate_performance(
        build_vela_network(path.read_bytes(), accelerator, "Size").payload, built.program.system
    )
    assert built.report["sram_bytes"] <= vela_estimate.region_extents[Region.ARENA]
    assert built.report["cycles"] <= vela_estimate.cycles


def make_lstm_variant(features, dtype="int8", code="UNIDIRECTIONAL_SEQUENCE_LSTM", step_count=3):
    """Return an LSTM with `features`: any of "coupled", "peepholes", "normalized" and "projection"."""
    builder, is_float = TfliteBuilder(len(features)), dtype == "float32"
    leading_shape, depth, units = (2,) if code == "LSTM" else (2, step_count), 7, 12
    output_depth = 5 if "projection" in features else units

    def add_parameter(shape, stored_dtype="int8", scale=0.006, limit=127, feature=None):
        values = builder.rng.integers(-limit, limit, shape)
        if feature and feature not in features:
            return None
        return (
            builder.add_constant(values * scale, dtype)
            if is_float
            else builder.add_constant(values, stored_dtype, scale=scale)
        )

    def add_activations(shape, stored_dtype, *quantization, **options):
        return builder.add_tensor(shape, *(dtype,) if is_float else (stored_dtype, *quantization), **options)

    x = add_activations((*leading_shape, depth), "int8", 0.02, 5)
    builder.graph.inputs.append(x)
    inputs = [
        x,
        *(add_parameter((units, size)) for size in [depth] * 4 + [output_depth] * 4),
        *(add_parameter(units, "int16", 2**-15, 30000, "peepholes") for _ in range(3)),
        *(add_parameter(units, "int32", 1e-4, 4000) for _ in range(4)),
        add_parameter((output_depth, units), feature="projection"),
        add_parameter(output_depth, "int32", 4e-5, 4000, "projection"),
        hidden := add_activations((2, output_depth), "int8", 0.008, -3, variable=True),
        add_activations((2, units), "int16", 2**-11, variable=True),
        *(add_parameter(units, "int16", 4e-5, 30000, "normalized") for _ in range(4)),
    ]
    for index in (1, 5, 9, 12, 20) * ("coupled" in features):
        inputs[index] = None
    intermediates = [builder.add_tensor((0,), "int16", 0.0003) for _ in range(4)] + [
        builder.add_tensor((0,), "int8", 0.008, -3)
    ]
    y = builder.add_tensor_like(hidden, (*leading_shape, output_depth))
    options = {"fusedActivationFunction": "TANH", "cellClip": 1.5, "projClip": 0.6}
    builder.add_op(code, inputs, y, [] if is_float else intermediates, **options)
    outputs = [y]
    if is_float:  # A model needs one quantized layer.
        operands = [builder.add_input((1, 4)), builder.add_weights((4, 4)), None]
        outputs.append(builder.add_op("FULLY_CONNECTED", operands, builder.add_tensor((1, 4))))
    return builder.serialize_model(*outputs)


@pytest.mark.parametrize(
    "features, options",
    [
        (["coupled", "peepholes", "normalized"], {}),
        (["projection"], {"code": "LSTM"}),
        (["coupled", "peepholes", "normalized", "projection"], {"dtype": "float32"}),
    ],
)
def test_lstm_variant_matches_litert(features, options):
    accelerator = "ethos-u55-128" if "code" in options else None
    assert_exact(make_lstm_variant(features, **options), accelerator, runs=6)


def test_activations_of_long_lstm_variant_stay_on_cpu():
    reasons = tvm_npu.partition(import_tflite(make_lstm_variant(["projection"], step_count=9))).reasons
    assert any(
        reason.violation == "the LSTM has 9 steps" for node_reasons in reasons.values() for reason in node_reasons
    )


@pytest.mark.parametrize(
    ("op", "accelerator"),
    [(FixedLogistic(), "ethos-u55-128"), (FixedTanh(0), "ethos-u85-256"), (FixedTanh(6), "ethos-u55-128")],
)
def test_fixed_activation_is_exact_for_all_inputs(op, accelerator):
    builder, x = GraphBuilder(), Tensor("x", (1024, 64), "int16")
    y, values = builder.apply_op(op, x, name="y"), enumerate_dtype_values("int16").reshape(x.shape)
    graph = Graph((x,), (y,), tuple(builder.nodes))
    built = tvm_npu.build(graph, accelerator)
    assert not built.report["cpu_ops"]
    assert_outputs_equal(built.run(values), GraphRunner(graph).run(values))


def test_lstm_variant_without_intermediates_is_refused():
    with pytest.raises(Refusal, match="5 intermediate tensors"):
        import_tflite(make_lstm_model(projects=True))
