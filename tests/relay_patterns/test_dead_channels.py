"""Constant and unread channels are eliminated without changing any output."""

import numpy as np
import pytest

from tests.fuzz.operators import RandomNetworkBuilder
from tests.models import assert_exact
from tests.tir_passes.networks import make_window

DEAD_CHANNEL_MASK = np.arange(64) % 4 > 0


def get_layer_depths(built):
    return [layer.ofm.shape[2] for layer in built.compilation.legalized.network.layers]


def start_network(dtype, activation="NONE"):
    builder = RandomNetworkBuilder(0)
    builder.choose_activation = lambda: activation
    builder.graph.inputs.append(builder.add_random_tensor((1, 10, 9, 8), dtype))
    return builder, builder.add_conv(builder.graph.inputs[0], 64)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_constant_channels_fold_into_next_bias(dtype):
    builder, x = start_network(dtype)
    builder.prune_channels(0, DEAD_CHANNEL_MASK)
    assert get_layer_depths(assert_exact(builder.serialize_model(builder.add_conv(x, 8)))) == [16, 8]


def test_channels_always_clamped_by_relu_are_constant():
    builder, x = start_network("int8", "RELU")
    builder.get_operand_data(2)[DEAD_CHANNEL_MASK] = -(1 << 20)
    assert get_layer_depths(assert_exact(builder.serialize_model(builder.add_conv(x, 8, make_window(3))))) == [16, 8]


def test_constant_channels_before_padded_convolution_are_retained():
    builder, x = start_network("int8")
    builder.prune_channels(0, DEAD_CHANNEL_MASK)
    builder.get_operand_data(2)[DEAD_CHANNEL_MASK] = 3000
    assert get_layer_depths(assert_exact(builder.serialize_model(builder.add_conv(x, 8, make_window(3))))) == [64, 8]


def test_unread_channels_are_removed_from_all_producers():
    builder, x = start_network("int8")
    x = builder.add_pool(
        "MAX_POOL_2D", builder.add_conv(x, 64, make_window(3), depthwise=True), (2, 2), (2, 2), "VALID"
    )
    x = builder.add_conv(x, 8)
    builder.prune_channels(3, DEAD_CHANNEL_MASK)
    assert get_layer_depths(assert_exact(builder.serialize_model(x))) == [16, 16, 16, 8]


def test_constant_channels_propagate_through_average_pool():
    builder, x = start_network("int8")
    builder.prune_channels(0, DEAD_CHANNEL_MASK)
    x = builder.add_reshape(builder.add_pool("AVERAGE_POOL_2D", x, (10, 9), (1, 1), "VALID"), 1, 64)
    assert get_layer_depths(assert_exact(builder.serialize_model(builder.add_dense(x, 5)))) == [16, 16, 5]


def test_channels_with_consumer_or_output_are_retained():
    builder, x = start_network("int8")
    pruned = builder.add_conv(x, 8)
    builder.prune_channels(3, DEAD_CHANNEL_MASK)
    assert get_layer_depths(assert_exact(builder.serialize_model(pruned, x)))[0] == 64
    assert get_layer_depths(assert_exact(builder.serialize_model(pruned, builder.add_conv(x, 8))))[0] == 64
