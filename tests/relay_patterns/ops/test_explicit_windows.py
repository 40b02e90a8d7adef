"""Window attributes that TFLite cannot express. The NPU must match the operator's TE definition."""

import numpy as np
import pytest

import tvm_npu
from relay_patterns.dialect import to_relax
from relay_patterns.ir.graph import Graph, GraphBuilder, make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.linear.convolution import Conv2d, TransposeConv2d
from relay_patterns.ops.linear.weighted import quantize_channel_scales
from relay_patterns.ops.sampling.pooling import AveragePool, MaxPool
from tests.models import assert_outputs_equal
from tests.relay_patterns.ops.windows import select_accelerator
from tir_passes.hardware.accelerator import Rounding
from tvm_npu.runtime.executor import GraphRunner, generate_random_inputs


def sample_integers(rng, low, high, count=2):
    return tuple(rng.integers(low, np.add(high, 1), count).tolist())


def make_weighted_op(rng, op_class, depth, **fields):
    channels, dtype = 6, str(rng.choice(["int8", "int16", "int32"]))
    weights = make_constant(rng.integers(-255, 256, (channels, *sample_integers(rng, 1, 4), depth), np.int16))
    bias = make_constant(rng.integers(-5000, 5000, channels, np.int32))
    op = op_class(dtype=dtype, input_zero=9, rounding=Rounding.NATURAL, stride=sample_integers(rng, 1, 5), **fields)
    return op, weights, bias, *quantize_channel_scales(rng.uniform(0.0003, 0.001, channels))


def make_convolution(rng):
    depth = int(rng.choice([1, 3, 6]))
    return make_weighted_op(
        rng, Conv2d, depth, dilation=sample_integers(rng, 1, 3), padding=sample_integers(rng, 0, 7, 4)
    )


def make_transposed_convolution(rng):
    return make_weighted_op(rng, TransposeConv2d, 6, padding=sample_integers(rng, -4, 4, 4))


def make_pooling(rng):
    size = sample_integers(rng, 1, 9)
    window = {
        "size": size,
        "stride": sample_integers(rng, 1, 4),
        "padding": sample_integers(rng, 0, np.subtract(size * 2, 1), 4),
    }
    zero_point = int(rng.choice([0, 7]))
    return (
        MaxPool(**window)
        if rng.random() < 0.3
        else AveragePool(**window, input_zero=zero_point, output_zero=-zero_point),
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("make_op", [make_convolution, make_transposed_convolution, make_pooling])
def test_explicit_padding_zero_points_and_output_types(make_op, seed):
    rng, builder = np.random.default_rng(seed), GraphBuilder()
    x = Tensor("x", (1, *sample_integers(rng, 10, 14), 6), "int8")
    op, *constants = make_op(rng)
    y = builder.apply_op(op, x, *constants, name="y")
    graph = Graph((x,), (y,), tuple(builder.nodes))
    built = tvm_npu.build(to_relax(graph), select_accelerator(seed))
    assert not built.report["cpu_ops"]
    [inputs] = generate_random_inputs(graph.inputs, 1, seed)
    assert_outputs_equal(built.run(*inputs), GraphRunner(graph).run(*inputs))
