import itertools

import numpy as np
import pytest

from relay_patterns.ir.fixed_point import enumerate_dtype_values, get_dtype_range
from relay_patterns.ir.graph import GraphBuilder
from relay_patterns.ir.tensor import Quantization, Tensor
from relay_patterns.ops.tables.activations import ACTIVATIONS, apply_activation
from tests.models import TfliteBuilder, assert_exact, build_model
from tests.relay_patterns.ops.pointwise import choose_accelerator, make_exhaustive_input, sample_quantization

FIXED_OUTPUTS = {
    ("LOGISTIC", "int8"): (2**-8, -128),
    ("LOGISTIC", "uint8"): (2**-8, 0),
    ("LOGISTIC", "int16"): (2**-15, 0),
    ("TANH", "int8"): (2**-7, 0),
    ("TANH", "uint8"): (2**-7, 128),
    ("TANH", "int16"): (2**-15, 0),
}
TABULATED = ["ELU", "EXP", "GELU", "HARD_SWISH", "LOG", "LOGISTIC", "RSQRT", "SQRT", "TANH"]
RECTIFIERS = ["RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "LEAKY_RELU"]
CASES = [
    *itertools.product([*TABULATED, *RECTIFIERS, "ABS", "NEG"], ["int8"]),
    *itertools.product(["GELU", "HARD_SWISH", "LOGISTIC", "TANH", *RECTIFIERS], ["uint8"]),
    *itertools.product(["EXP", "GELU", "LOG", "RSQRT", "SQRT", "LOGISTIC", "TANH"], ["int16"]),
    *itertools.product(["RELU", "RELU6", "LEAKY_RELU", "ABS", "NEG"], ["int16"]),
]


def add_activation(builder, code, x, dtype, **options):
    tensor_options = sample_quantization(builder.rng, dtype, 0.01, 0.05)
    if (code, dtype) in FIXED_OUTPUTS:
        tensor_options["scale"], tensor_options["zero_point"] = FIXED_OUTPUTS[code, dtype]
    return builder.add_op(code, [x], builder.add_tensor(builder.get_shape(x), **tensor_options), **options)


@pytest.mark.parametrize("code, dtype", CASES)
def test_activation_on_all_inputs(code, dtype):
    builder, inputs, results = TfliteBuilder(len(code)), [], []
    for index in range(4 if dtype == "int16" else 8):
        tensor_options, values = sample_quantization(builder.rng, dtype, 0.005, 0.3), make_exhaustive_input(dtype)
        if code in ("RSQRT", "SQRT"):  # The references reject negative values.
            values = values.clip(tensor_options.get("zero_point", 0))
        options = {"GELU": {"approximate": index % 2}, "LEAKY_RELU": {"alpha": [0.1, 1.7, -0.5, 0][index % 4]}}
        inputs.append(values)
        results.append(
            add_activation(
                builder, code, builder.add_input(values.shape, **tensor_options), dtype, **options.get(code, {})
            )
        )
    on_npu = (code, dtype) != ("SQRT", "int16")
    assert_exact(builder.serialize_model(*results), choose_accelerator(builder.rng), on_npu, inputs=inputs)


@pytest.mark.parametrize(("code", "dtype"), [case for case in CASES if case[1] != "int16" and "SQRT" not in case[0]])
def test_activation_near_ties_at_power_of_two_scales(code, dtype):
    builder, values = TfliteBuilder(), make_exhaustive_input(dtype)
    options = {"alpha": 0.5} if code == "LEAKY_RELU" else {}
    quantizations = itertools.product((2.0**-power for power in range(5, 13)), (get_dtype_range(dtype)[0], 100))
    results = [
        add_activation(builder, code, builder.add_input(values.shape, dtype, *tensor_options), dtype, **options)
        for tensor_options in quantizations
    ]
    assert_exact(builder.serialize_model(*results), cpu=False, inputs=[values] * len(results))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_lut_is_within_one_step_of_real_function(name):
    graph, source = GraphBuilder(), Quantization(0.03, -20)
    result = Quantization(*FIXED_OUTPUTS.get((name, "int8"), (0.04, 7)))
    apply_activation(graph, name, Tensor("x", (1,), "int8", source), result, "y")
    with np.errstate(all="ignore"):
        real = ACTIVATIONS[name](source.scale * (np.arange(-128, 128) - source.zero_point))
    errors = (real / result.scale + result.zero_point).clip(-128, 127) - graph.nodes[0].inputs[1].data
    assert np.abs(errors[np.isfinite(real)]).max() <= 1


@pytest.mark.parametrize("code", ["LOGISTIC", "TANH"])
def test_int16_sigmoids_at_power_of_two_and_extreme_scales(code):
    builder, values = TfliteBuilder(), make_exhaustive_input("int16")
    scales = [2**-12, 2**-11, 2**-12 * 1.0005, 2**-15, 1e-7, 1.0, 3.0, 5.3, 5.4, 17.1, 29.0]
    results = [
        add_activation(builder, code, builder.add_input(values.shape, "int16", scale), "int16") for scale in scales
    ]
    assert_exact(builder.serialize_model(*results), inputs=[values] * len(scales))


@pytest.mark.parametrize("accelerator", ["ethos-u55-32", "ethos-u65-512"])
def test_clamp_or_lut_after_builtin_activation_is_not_fused(accelerator):
    builder, values = TfliteBuilder(), make_exhaustive_input("int16")
    x = builder.add_input(values.shape, "int16", 2**-12)
    tanh, logistic = (add_activation(builder, code, x, "int16") for code in ("TANH", "LOGISTIC"))
    results = (
        builder.add_op("RELU", [tanh], builder.add_tensor_like(tanh)),
        add_activation(builder, "EXP", logistic, "int16"),
    )
    assert_exact(builder.serialize_model(*results), accelerator, inputs=[values])


@pytest.mark.parametrize("scale, on_npu", [(0.01, True), (0.02, False)])
def test_int16_lut_slope_limit(scale, on_npu):
    """The logarithm rises from the minimum value to above 0 within one LUT segment."""
    builder, values = TfliteBuilder(), make_exhaustive_input("int16")
    y = builder.add_op(
        "LOG", [builder.add_input(values.shape, "int16", scale)], builder.add_tensor(values.shape, "int16", 1e-4)
    )
    assert_exact(builder.serialize_model(y), on_npu=on_npu, inputs=[values])


def test_int16_tanh_with_large_scale_falls_back():
    builder, values = TfliteBuilder(), make_exhaustive_input("int16")
    y = add_activation(builder, "TANH", builder.add_input(values.shape, "int16", 2345.1), "int16")
    assert "scale is 2345" in str(
        assert_exact(builder.serialize_model(y), on_npu=False, inputs=[values]).report["cpu_ops"]
    )


@pytest.mark.parametrize("alpha", [0.3, 2.5])
def test_int16_leaky_relu_with_equal_scales(alpha):
    builder, values = TfliteBuilder(), make_exhaustive_input("int16")
    x = builder.add_input(values.shape, "int16")
    assert_exact(
        builder.serialize_model(builder.add_op("LEAKY_RELU", [x], builder.add_tensor_like(x), alpha=alpha)),
        inputs=[values],
    )


@pytest.mark.parametrize(
    "source, target",
    [
        *itertools.product(["int8"], ["int8", "uint8", "int16", "int32"]),
        *itertools.product(["uint8"], ["int8", "uint8"]),
        *itertools.product(["int16"], ["int8", "int16", "int32"]),
        *itertools.product(["int32"], ["int8", "int16"]),
    ],
)
def test_requantize(source, target):
    builder = TfliteBuilder(5)
    values = make_exhaustive_input("int16").astype(source) * 9 if source == "int32" else make_exhaustive_input(source)
    int32_options = {"dtype": "int32", "scale": 1e-5, "zero_point": 1000}
    results = []
    for ratio in (1, 0.5, None, None):
        before, after = (
            int32_options if dtype == "int32" else sample_quantization(builder.rng, dtype) for dtype in (source, target)
        )
        after = after | {"scale": before["scale"] / ratio} if ratio else after
        results.append(
            builder.add_op(
                "QUANTIZE", [builder.add_input(values.shape, **before)], builder.add_tensor(values.shape, **after)
            )
        )
    assert_exact(builder.serialize_model(*results), choose_accelerator(builder.rng), inputs=[values] * len(results))


@pytest.mark.parametrize("source", ["int8", "uint8", "int16", "int32", "int64"])
@pytest.mark.parametrize("targets, on_npu", [(["int8", "uint8", "int16", "int32"], True), (["int64", "bool"], False)])
def test_cast(source, targets, on_npu):
    builder = TfliteBuilder()
    x = builder.add_input((3, 7, 5), source)
    results = [builder.add_op("CAST", [x], builder.add_tensor(builder.get_shape(x), target)) for target in targets]
    values = builder.rng.integers(*get_dtype_range(source), builder.get_shape(x), source) * builder.rng.integers(
        0, 2, builder.get_shape(x), source
    )
    assert_exact(builder.serialize_model(*results), on_npu=on_npu, inputs=[values])


def test_pointwise_chain_fuses_into_one_lut():
    def measure_cycles(chained):
        builder = TfliteBuilder(6)
        x = builder.add_input((1, 16, 16, 16), scale=0.07, zero_point=11)
        y = add_activation(builder, "LOGISTIC", x, "int8")
        if chained:
            y = builder.add_op("MUL", [x, y], builder.add_tensor(builder.get_shape(x), scale=0.03, zero_point=-100))
            y = builder.add_op("QUANTIZE", [y], builder.add_tensor(builder.get_shape(x), "int16", 0.001))
            y = builder.add_op(
                "SUB",
                [builder.add_constant(900, "int16", scale=0.002), y],
                builder.add_tensor(builder.get_shape(x), "int16", 0.0005),
            )
            y = builder.add_op("QUANTIZE", [y], builder.add_tensor(builder.get_shape(x), scale=0.04, zero_point=30))
        return assert_exact(
            builder.serialize_model(y), inputs=[np.resize(enumerate_dtype_values("int8"), builder.get_shape(x))]
        ).report["cycles"]

    assert measure_cycles(chained=True) == measure_cycles(chained=False)


def test_activation_with_multiple_uses_fuses_into_producer():
    builder = TfliteBuilder(9)
    a, b = (builder.add_input((1, 32, 32, 32)) for _ in range(2))
    first = add_activation(builder, "ELU", builder.add_op("ADD", [a, b], builder.add_tensor_like(a)), "int8")
    built = assert_exact(builder.serialize_model(first, add_activation(builder, "TANH", first, "int8")), cpu=False)
    assert built.report["cycles"] < 2.2 * 32**3


@pytest.mark.parametrize(
    "code, dtype, rate", [("QUANTIZE", "uint8", 0.5), ("RELU", "int8", 0.5), ("PRELU", "int8", 1.5)]
)
def test_cycles_per_element(code, dtype, rate):
    builder = TfliteBuilder()
    x = builder.add_input((1, 64, 64, 32), scale=0.05, zero_point=-20)
    inputs = [x, builder.add_weights((32,), scale=0.02)] if code == "PRELU" else [x]
    built = build_model(
        builder.serialize_model(
            builder.add_op(code, inputs, builder.add_tensor(builder.get_shape(x), dtype, 0.04, 10))
        ),
        sram_budget="1MiB",
    )
    assert built.report["cycles"] < 1.1 * rate * 64 * 64 * 32


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("max_slope", [0.1, 0.6, 1.5, 8])
def test_prelu_on_all_inputs_and_slopes(dtype, max_slope):
    builder, results = TfliteBuilder(7), []
    values = np.broadcast_to(enumerate_dtype_values(dtype)[:, None], (256, 256)).reshape(1, 16, 16, 256)
    for index in range(4):
        x = builder.add_input(values.shape, **sample_quantization(builder.rng, dtype, 0.03, 0.06))
        slopes = builder.add_constant(
            enumerate_dtype_values(dtype)[None, None],
            **sample_quantization(builder.rng, dtype) | {"scale": max_slope / 128},
        )
        y = (
            builder.add_tensor(values.shape, **sample_quantization(builder.rng, dtype, 0.03, 0.06))
            if index
            else builder.add_tensor_like(x)
        )
        results.append(builder.add_op("PRELU", [x, slopes], y))
    assert_exact(
        builder.serialize_model(*results), choose_accelerator(builder.rng), inputs=[values] * 4, cpu=max_slope > 2
    )


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("shape, is_constant", [((6,), True), ((3, 5, 6), True), ((1,), True), ((5, 1), False)])
def test_prelu_with_broadcast_and_variable_slopes(dtype, shape, is_constant):
    builder = TfliteBuilder(8)
    x = builder.add_input((2, 3, 5, 6), **sample_quantization(builder.rng, dtype))
    slopes = (builder.add_weights if is_constant else builder.add_input)(shape, "int8", 0.01, 9)
    assert_exact(
        builder.serialize_model(
            builder.add_op(
                "PRELU",
                [x, slopes],
                builder.add_tensor(builder.get_shape(x), **sample_quantization(builder.rng, dtype)),
            )
        )
    )
