"""Layout operators fold into addressing: each model is exact and lowers to the minimum set of layers."""

import numpy as np
import pytest

from relay_patterns.legalize import lower_graph
from relay_patterns.transform import partition_graph
from tests.models import TfliteBuilder, assert_exact
from tir_passes.hardware.registry import get_architecture
from tvm_npu.frontends.tflite.reader import import_tflite

TO_NCHW, TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


class UniformNetworkBuilder(TfliteBuilder):
    """Builds networks in which every feature map has the same quantization."""

    def __init__(self, shape=(1, 6, 7, 8), dtype="int8", zero_point=-9, seed=0):
        super().__init__(seed)
        self.x = self.add_input(shape, dtype, zero_point=zero_point)

    def add_window_op(self, code, x, operands, size, depth, stride, **options):
        n, h, w, _ = self.get_shape(x)
        y = self.add_tensor_like(x, (n, (h - size) // stride + 1, (w - size) // stride + 1, depth))
        return self.add_op(code, [x, *operands], y, padding="VALID", strideH=stride, strideW=stride, **options)

    def add_conv(self, x, depth=8, size=1, stride=1):
        w = self.add_weights((depth, size, size, self.get_shape(x)[3]), scale=0.003 / size, axis=0)
        return self.add_window_op("CONV_2D", x, [w, self.add_bias(x, w)], size, depth, stride)

    def add_pool(self, code, x, size=3):
        return self.add_window_op(code, x, [], size, self.get_shape(x)[3], 2, filterHeight=size, filterWidth=size)

    def add_layout_op(self, code, x, operand, numpy_function):
        return self.add_op(
            code,
            [x, self.add_constant(operand)],
            self.add_tensor_like(x, numpy_function(np.zeros(self.get_shape(x)), operand).shape),
        )

    def add_transpose(self, x, order):
        return self.add_layout_op("TRANSPOSE", x, order, np.transpose)

    def add_reshape(self, x, shape):
        return self.add_layout_op("RESHAPE", x, list(shape), np.reshape)

    def add_pad(self, x, padding):
        return self.add_layout_op("PAD", x, padding, np.pad)

    def add_concat(self, *parts, axis=3):
        shape = np.concatenate([np.zeros(self.get_shape(part)) for part in parts], axis).shape
        return self.add_op("CONCATENATION", parts, self.add_tensor_like(parts[0], shape), axis=axis)

    def split_in_half(self, x, axis=3):
        shape = np.split(np.zeros(self.get_shape(x)), 2, axis)[0].shape
        return self.add_op(
            "SPLIT",
            [self.add_constant(axis), x],
            [self.add_tensor_like(x, shape), self.add_tensor_like(x, shape)],
            numSplits=2,
        )

    def add_elementwise(self, code, *operands):
        return self.add_op(code, operands, self.add_tensor_like(operands[0]))

    def verify_and_list_layers(self, *outputs):
        """Check the model against the reference, and return the operations of its NPU layers."""
        model = self.serialize_model(*outputs)
        assert_exact(model, cpu=False)
        layers = lower_graph(partition_graph(import_tflite(model)), get_architecture("ethos-u55-128")).network.layers
        return " ".join(layer.op + "+table" * (layer.lut is not None) for layer in layers)


SPATIAL_PADDING = [[0, 0], [1, 2], [2, 0], [0, 0]]


def test_concatenation_and_split_need_no_copy():
    builder = UniformNetworkBuilder()
    low, high = builder.split_in_half(
        builder.add_concat(builder.add_conv(builder.x, 5), builder.add_conv(builder.x, 11))
    )
    assert (
        builder.verify_and_list_layers(builder.add_concat(builder.add_conv(low), builder.add_conv(high), axis=1))
        == "conv conv conv conv"
    )


def test_tensor_in_two_concatenations_needs_one_copy():
    builder = UniformNetworkBuilder()
    shared = builder.add_conv(builder.x)
    first = builder.add_concat(shared, builder.add_conv(shared))
    assert sorted(
        builder.verify_and_list_layers(first, builder.add_concat(builder.add_conv(first), shared)).split()
    ) == ["conv"] * 3 + ["max_pool"]


def test_transposes_cancel_across_nchw_block():
    builder = UniformNetworkBuilder()
    a, b = (builder.add_transpose(builder.add_conv(builder.x), TO_NCHW) for _ in range(2))
    offsets = builder.add_constant(np.arange(8, dtype=np.int8).reshape(8, 1, 1))
    joined = builder.add_concat(
        builder.add_elementwise("ADD", a, offsets), builder.add_elementwise("HARD_SWISH", b), axis=1
    )
    padded = builder.add_pad(joined, [SPATIAL_PADDING[axis] for axis in TO_NCHW])
    layers = builder.verify_and_list_layers(builder.add_conv(builder.add_transpose(padded, TO_NHWC), size=3))
    assert sorted(layers.split()) == ["add", "conv", "conv", "conv+table"]


def test_transpose_sinks_through_reductions():
    builder = UniformNetworkBuilder()
    y = builder.add_transpose(builder.add_conv(builder.x), TO_NCHW)
    for axis in (3, 2):
        y = builder.add_op(
            "MEAN", [y, builder.add_constant([axis])], builder.add_tensor_like(y, builder.get_shape(y)[:axis])
        )
    assert "qnn.transpose" not in [
        node.op.name for node in partition_graph(import_tflite(builder.serialize_model(y))).nodes
    ]
    assert builder.verify_and_list_layers(y) == "conv average_pool average_pool"


@pytest.mark.parametrize("stride", [1, 2])
def test_padding_folds_into_convolution(stride):
    builder = UniformNetworkBuilder()
    assert (
        builder.verify_and_list_layers(
            builder.add_conv(builder.add_pad(builder.x, SPATIAL_PADDING), size=3, stride=stride)
        )
        == "conv"
    )


def test_padding_folds_through_conv1d_reshape():
    builder = UniformNetworkBuilder((1, 20, 8))
    x, w = (
        builder.add_reshape(builder.add_pad(builder.x, [[0, 0], [2, 1], [0, 0]]), (1, 1, 23, 8)),
        builder.add_weights((8, 1, 3, 8), axis=0),
    )
    y = builder.add_op(
        "CONV_2D",
        [x, w, builder.add_bias(x, w)],
        builder.add_tensor_like(x, (1, 1, 21, 8)),
        padding="VALID",
        strideH=1,
        strideW=1,
    )
    assert builder.verify_and_list_layers(y) == "conv"


@pytest.mark.parametrize(("zero_point", "folds"), [(-128, True), (100, False)])
def test_padding_folds_into_max_pool_only_for_minimum_value(zero_point, folds):
    builder = UniformNetworkBuilder(zero_point=zero_point)
    assert (
        builder.verify_and_list_layers(builder.add_pool("MAX_POOL_2D", builder.add_pad(builder.x, SPATIAL_PADDING)))
        == "max_pool"
    ) == folds


@pytest.mark.parametrize("size", [3, 4])
def test_padded_average_pool_lowers_to_depthwise(size):
    builder = UniformNetworkBuilder((1, 12, 13, 16))
    assert (
        builder.verify_and_list_layers(
            builder.add_pool("AVERAGE_POOL_2D", builder.add_pad(builder.x, SPATIAL_PADDING), size)
        )
        == "depthwise"
    )


def test_padding_with_nonzero_value_is_not_folded():
    builder = UniformNetworkBuilder()
    value = builder.add_constant(np.int8([30]), zero_point=-9)
    padded = builder.add_op(
        "PADV2",
        [builder.add_conv(builder.x), builder.add_constant(SPATIAL_PADDING), value],
        builder.add_tensor_like(builder.x, (1, 9, 9, 8)),
    )
    # One max_pool per padded border.
    assert (
        sorted(builder.verify_and_list_layers(builder.add_conv(padded, size=3)).split())
        == ["conv"] * 2 + ["max_pool"] * 3
    )


@pytest.mark.parametrize("code", ["ADD", "SUB"])
@pytest.mark.parametrize("order", [1, -1])
def test_padded_channels_need_no_copy(code, order):
    builder = UniformNetworkBuilder()
    operands = builder.add_conv(builder.x, 14), builder.add_pad(builder.x, [[0, 0], [0, 0], [0, 0], [2, 4]])
    y = builder.add_elementwise(code, *operands[::order])
    assert "qnn.pad" not in [node.op.name for node in partition_graph(import_tflite(builder.serialize_model(y))).nodes]
    assert len(builder.verify_and_list_layers(y).split()) == 4


@pytest.mark.parametrize("nchw", [False, True])
def test_channel_shuffle_folds_into_weights(nchw):
    builder = UniformNetworkBuilder()
    y = builder.add_concat(builder.add_conv(builder.x, 16), builder.add_conv(builder.x, 16))
    if nchw:
        y = builder.add_transpose(
            builder.add_reshape(builder.add_transpose(y, TO_NCHW), (1, 2, 16, 6, 7)), [0, 2, 1, 3, 4]
        )
        y = builder.add_transpose(builder.add_reshape(y, (1, 32, 6, 7)), TO_NHWC)
    else:
        y = builder.add_reshape(
            builder.add_transpose(builder.add_reshape(y, (1, 6, 7, 2, 16)), [0, 1, 2, 4, 3]), (1, 6, 7, 32)
        )
    bypassed, convolved = builder.split_in_half(y)
    # One convolution selects the bypassed half.
    assert (
        builder.verify_and_list_layers(builder.add_concat(bypassed, builder.add_conv(convolved, 16)))
        == "conv conv conv conv"
    )


def test_lut_fuses_into_all_concatenation_producers():
    builder = UniformNetworkBuilder()
    y = builder.add_concat(
        builder.add_conv(builder.x), builder.add_elementwise("ADD", builder.x, builder.add_conv(builder.x))
    )
    assert sorted(builder.verify_and_list_layers(builder.add_elementwise("HARD_SWISH", y)).split()) == [
        "add+table",
        "conv",
        "conv+table",
    ]


def test_lut_is_not_fused_when_input_has_other_uses():
    builder = UniformNetworkBuilder()
    y = builder.add_conv(builder.x)
    assert builder.verify_and_list_layers(y, builder.add_elementwise("HARD_SWISH", y)) == "conv max_pool+table"


def test_uint8_input_and_output_add_no_layers():
    builder = UniformNetworkBuilder(dtype="uint8", zero_point=120)
    y = builder.add_conv(
        builder.add_pad(
            builder.add_op("QUANTIZE", [builder.x], builder.add_tensor(builder.get_shape(builder.x), zero_point=-8)),
            SPATIAL_PADDING,
        ),
        size=3,
    )
    assert (
        builder.verify_and_list_layers(
            builder.add_op("QUANTIZE", [y], builder.add_tensor(builder.get_shape(y), "uint8", zero_point=120))
        )
        == "conv"
    )


@pytest.mark.parametrize(
    ("shape", "order"), [((1, 3, 32, 32), TO_NHWC), ((1, 3, 50, 60), TO_NHWC), ((1, 32, 32, 3), TO_NCHW)]
)
def test_image_transpose_lowers_to_few_convolutions(shape, order):
    builder = UniformNetworkBuilder(shape)
    layers = builder.verify_and_list_layers(builder.add_transpose(builder.x, order)).split()
    assert "conv" in layers and len(layers) <= 4
