"""The TFLite operators of sequence models that need more than one NPU operation: masks, int16 roots and weights."""

import numpy as np
import pytest

from tests.models import TfliteBuilder, assert_exact

ACCELERATORS = ["ethos-u55-128", "ethos-u85-256"]


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
def test_select_runs_on_u55(dtype):
    builder = TfliteBuilder()
    x, fill, mask = (
        builder.add_input((2, 6, 9), dtype),
        builder.add_input((9,), dtype),
        builder.add_input((6, 1), "bool"),
    )
    causal_mask = builder.add_constant(np.tri(6, 9, dtype=bool))
    outputs = [
        builder.add_op("SELECT_V2", [flags, x, fill], builder.add_tensor_like(x)) for flags in (mask, causal_mask)
    ]
    assert_exact(builder.serialize_model(*outputs), cpu=False)


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize("depth", [16, 600])
def test_int16_weights_run_on_npu(depth, accelerator):
    builder = TfliteBuilder()
    x = builder.add_input((1, 5, depth), "int16", 1e-4, 0)
    weights = builder.rng.integers(-32768, 32768, (depth, 7))
    weights[:, :2] = -32768, 32767
    operands = [x, builder.add_constant(weights, "int16", scale=3e-5, zero_point=0)]
    y = builder.add_op("BATCH_MATMUL", operands, builder.add_tensor((1, 5, 7), "int16", 1e-4 * depth**0.5, 0))
    values = builder.rng.integers(-32768, 32768, (1, 5, depth), np.int16)
    values[0, 0] = -32768
    assert_exact(builder.serialize_model(y), accelerator, cpu=False, inputs=[values])


@pytest.mark.parametrize(("accelerator", "scale"), [("ethos-u55-128", 2**-13), ("ethos-u85-256", 2**-8)])
def test_int16_rsqrt_is_exact_for_all_inputs(accelerator, scale):
    """The first `scale` keeps every bit of the reference's root from 1,024 on, and the second one does not saturate."""
    builder, values = TfliteBuilder(), np.arange(32768, dtype=np.int16).reshape(1, 512, 64)
    x = builder.add_input(values.shape, "int16", 2**-14, 0)
    y = builder.add_op("RSQRT", [x], builder.add_tensor(values.shape, "int16", scale, 0))
    built = assert_exact(builder.serialize_model(y), accelerator, cpu=False, inputs=[values])
    assert (built.run(-values)[0] == 32767).all()


@pytest.mark.parametrize(("dtype", "scale"), [("int8", 0.01), ("int16", 4e-5)])
def test_pointwise_float_subgraph_becomes_table(dtype, scale):
    builder, shape = TfliteBuilder(), (1, 256)
    y = builder.add_op("DEQUANTIZE", [builder.add_input(shape)], builder.add_tensor(shape, "float32"))
    for code in ("SIN", "NEG"):
        y = builder.add_op(code, [y], builder.add_tensor_like(y))
    y = builder.add_op("QUANTIZE", [y], builder.add_tensor(shape, dtype, scale, 0))
    assert_exact(builder.serialize_model(y), cpu=False, inputs=[np.arange(-128, 128, dtype=np.int8)[None]])


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_padding_mask_runs_on_npu(accelerator):
    model, shape = TfliteBuilder(), (16, 16)

    def add_mask(code, *inputs):
        return model.add_op(code, inputs, model.add_tensor(shape, "bool"))

    x, causal_mask = model.add_input(shape, zero_point=5), model.add_constant(np.tri(16, dtype=bool))
    is_padding = add_mask("LESS", x, model.add_constant(np.int8(-30), scale=0.03))
    mask = add_mask("LOGICAL_AND", add_mask("LOGICAL_OR", is_padding, causal_mask), model.add_input(shape, "bool"))
    fill_value = model.add_constant(np.int8(-128), zero_point=5)
    y = model.add_op("SELECT_V2", [add_mask("LOGICAL_NOT", mask), x, fill_value], model.add_tensor_like(x))
    assert_exact(model.serialize_model(y, is_padding), accelerator)


def test_float_selection_between_tables_runs_on_npu():
    """The converter writes the concatenation for a rotary embedding, and the selection for an IF."""
    builder = TfliteBuilder()

    def add_float_op(code, inputs, shape=(4, 6), **options):
        return builder.add_op(code, inputs, builder.add_tensor(shape, "float32"), **options)

    a, b, c = (add_float_op("DEQUANTIZE", [builder.add_input((4, n), scale=n / 99)], (4, n)) for n in (2, 4, 6))
    joined = add_float_op("CONCATENATION", [add_float_op("NEG", [a], (4, 2)), b], axis=1)
    selected = add_float_op("SELECT_V2", [builder.add_input((4, 1), "bool"), joined, add_float_op("SIN", [c])])
    assert_exact(builder.serialize_model(builder.add_op("QUANTIZE", [selected], builder.add_tensor((4, 6)))), cpu=False)


@pytest.mark.parametrize(("accelerator", "is_constant"), list(zip(ACCELERATORS, (False, True), strict=True)))
def test_division_is_exact_for_all_pairs(accelerator, is_constant):
    builder, values = TfliteBuilder(), np.arange(-128, 128, dtype=np.int8)
    divisors, quantization = values[None, values != 17], {"scale": 0.0213, "zero_point": 17}
    a = builder.add_input((256, 1), "int8", 0.0317, 100)
    b = builder.add_constant(divisors, **quantization) if is_constant else builder.add_input((1, 255), **quantization)
    y = builder.add_op(
        "DIV", [a, b], builder.add_tensor((256, 255), "int8", 0.0109, -9), fusedActivationFunction="RELU"
    )
    inputs = [values[:, None]] if is_constant else [values[:, None], divisors]
    assert_exact(builder.serialize_model(y), accelerator, cpu=False, inputs=inputs)
