"""The TOSA operators of attention, float layers and TOSA 1.1, against its reference model."""

import numpy as np
import pytest

from tests.frontends.tosa.models import PROPAGATE, TosaModelBuilder, assert_exact, to_tosa_dtype
from tvm_npu.runtime.executor import GraphRunner


@pytest.mark.parametrize("accelerator", ["ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_products_of_feature_maps_run_on_npu(dtype, accelerator):
    m, outputs = TosaModelBuilder(), []
    zero, sum_dtype = m.add_constant([0], dtype), "int32" if dtype == "int8" else "int64"
    for code, shape in (("MATMUL", (2, 7, 5)), ("MATMUL_T", (2, 5, 7))):
        operands = [m.add_input((2, 3, 7), dtype), m.add_input(shape, dtype), zero, zero]
        sums = m.add_op(code, operands, shape=(2, 3, 5), dtype=sum_dtype)
        outputs.append(m.add_rescale(sums, 0.7 / np.iinfo(dtype).max / 3, dtype))
    assert_exact(m.serialize_model(*outputs), accelerator=accelerator)


def test_float_gelu_of_int8_becomes_table():
    m = TosaModelBuilder()
    x = m.add_op("CAST", [m.add_input((256,))], False, dtype="float32")
    x = m.add_multiply(m.add_op("SUB", [x, m.add_scalar(3, x)]), m.add_scalar(0.031, x))
    gate = m.add_op("ADD", [m.add_op("ERF", [m.add_multiply(x, m.add_scalar(0.5**0.5, x))]), m.add_scalar(1, x)])
    steps = m.add_op("ADD", [m.add_multiply(m.add_multiply(x, gate), m.add_scalar(29.3, x)), m.add_scalar(-110, x)])
    result = m.add_op("CAST", [steps], False, dtype="int8")
    built = assert_exact(m.serialize_model(result), inputs=[np.arange(-128, 128).astype(np.int8)])
    assert built.report["npu_ops"] == 1


def test_row_gather_and_adaptive_pools_run_on_npu():
    m = TosaModelBuilder()
    x, image, zero = m.add_input((1, 9, 4)), m.add_input((1, 6, 7, 3)), m.add_constant([3], "int8")
    outputs = [m.add_op("ROW_GATHER", [x, m.add_constant([[6, 0, 2]]), m.add_constant([3])], shape=(1, 9, 4))]
    window = [m.add_shape(2, 3), m.add_shape(2, 1), m.add_shape(0, 0, 1, 0)]
    outputs.append(m.add_op("MAX_POOL2D_ADAPTIVE", [image, *window], PROPAGATE, shape=(1, 3, 6, 3)))
    operands = [image, zero, zero, *window]
    outputs.append(m.add_op("AVG_POOL2D_ADAPTIVE", operands, to_tosa_dtype("int32"), shape=(1, 3, 6, 3)))
    assert_exact(m.serialize_model(*outputs))


def test_float_layers_match_reference():
    m, float_type = TosaModelBuilder(), to_tosa_dtype("float32")
    x, rows, zero = (
        m.add_input((1, 4, 5, 2), "float32"),
        m.add_input((2, 3, 3), "float32"),
        m.add_constant([0], "float32"),
    )

    def add_convolution(code, kernel_shape, shape, *window):
        weights, bias = (m.add_constant(m.rng.uniform(-1, 1, size), "float32") for size in (kernel_shape, shape[-1]))
        return m.add_op(code, [x, weights, bias, zero, zero], *window, False, float_type, shape=shape)

    window = [1, 0, 0, 1], [1, 1], [1, 1]
    outputs = [
        add_convolution("CONV2D", (3, 2, 2, 2), (1, 4, 5, 3), *window),
        add_convolution("DEPTHWISE_CONV2D", (2, 2, 2, 2), (1, 4, 5, 4), *window),
        add_convolution("TRANSPOSE_CONV2D", (3, 2, 2, 2), (1, 7, 10, 3), [-1, 0, 0, 0], [2, 2]),
        m.add_op("MAX_POOL2D", [x], [2, 2], [1, 1], window[0], PROPAGATE, shape=(1, 4, 5, 2)),
        m.add_op("AVG_POOL2D", [x, zero, zero], [2, 2], [1, 1], window[0], float_type, shape=(1, 4, 5, 2)),
        m.add_op("MATMUL", [rows, rows, zero, zero], shape=(2, 3, 3)),
        m.add_reduction("REDUCE_PRODUCT", rows, 1),
        m.add_op("ARGMAX", [rows], 1, PROPAGATE, shape=(2, 3), dtype="int32"),
    ]
    assert_exact(m.serialize_model(*outputs), on_npu=False)


@pytest.mark.parametrize("shift", [62, 63])
def test_product_with_largest_shift_is_rounded(shift):
    m, values = TosaModelBuilder(), np.int32([-(1 << 31), -(1 << 31) + 1, -1, 0, 5, 1 << 30, (1 << 31) - 1])
    product = m.add_multiply(m.add_input((7, 1), "int32"), m.add_input((1, 7), "int32"), shift)
    built = assert_exact(
        m.serialize_model(product), inputs=[values[1:].take(range(7), mode="wrap")[:, None], values[None]]
    )
    exact = [[a * b + (1 << shift - 1) >> shift for b in values.tolist()] for a in values.tolist()]
    np.testing.assert_array_equal(built.run(values[:, None], values[None])[0], exact)
    np.testing.assert_array_equal(GraphRunner(built.graph).run(values[:, None], values[None])[0], exact)
