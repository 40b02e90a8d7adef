"""Each network targets one rewrite, without which its SRAM exceeds the asserted bound."""

import pytest

from tests.fuzz.operators import RandomNetworkBuilder
from tests.models import assert_exact
from tests.tir_passes.networks import make_window


def measure_min_sram(model, result, accelerator="ethos-u55-128"):
    return assert_exact(model.serialize_model(result), accelerator, cpu=False, sram_budget="min").report["sram_bytes"]


@pytest.mark.parametrize("accelerator", ["ethos-u55-32", "ethos-u55-256"])
def test_column_strips_shrink_rolling_buffers(accelerator):
    model = RandomNetworkBuilder(0)
    x = model.add_conv(
        model.add_conv(model.add_input((1, 36, 48, 1)), 32, make_window(3)), 32, make_window(5), depthwise=True
    )
    rolling_bytes = (5 + 3) * 48 * 32  # The full-width rows that the two windows need.
    assert measure_min_sram(model, model.add_conv(x, 2, make_window(3, 2)), accelerator) < 0.7 * rolling_bytes


@pytest.mark.parametrize("height", [1, 6])
def test_wide_signal_is_transposed_and_cascaded(height):
    model = RandomNetworkBuilder(0)
    x = model.add_input((1, height, 400, 1))
    for channels, stride in ((32, 1), (32, 2), (2, 2)):
        x = model.add_conv(x, channels, ((min(height, 3), 5), (1, stride), (1, 1), "SAME"))
    assert measure_min_sram(model, x) < height * 400 * 32 / 6


def test_global_mean_does_not_materialize_input():
    model = RandomNetworkBuilder(0)
    x = model.add_conv(model.add_input((1, 31, 30, 1)), 32, make_window(3))
    assert measure_min_sram(model, model.add_reduction("MEAN", x, (1, 2))) < 31 * 30 * 32 / 5


@pytest.mark.parametrize("head", ["ARG_MAX", "SOFTMAX"])
def test_segmentation_head_sram_is_near_output_size(head):
    model = RandomNetworkBuilder(0)
    x = model.add_conv(model.add_input((1, 64, 48, 1)), 12, make_window(8, 8))
    x = model.add_resize("RESIZE_BILINEAR", x, [64, 48], "centred")
    if head == "ARG_MAX":
        y, size = (
            model.add_op(head, [x, model.add_constant(3)], model.add_tensor((1, 64, 48), "int32"), outputType="INT32"),
            64 * 48 * 4,
        )
    else:
        y, size = model.add_unary(head, x, beta=1.0), 64 * 48 * 12
    assert measure_min_sram(model, y) < 1.3 * size


def test_squeeze_excitation_input_is_rematerialized():
    model = RandomNetworkBuilder(0)
    x = model.add_input((1, 96, 32, 2))
    for _ in range(3):
        x = model.add_conv(x, 16, make_window(3))
    gate = model.add_unary("LOGISTIC", model.add_conv(model.add_reduction("MEAN", x, (1, 2)), 16))
    assert measure_min_sram(model, model.add_conv(model.add_binary("MUL", x, gate), 1)) < 96 * 32 * 16 / 2


@pytest.mark.parametrize("shape", [(1, 1, 400, 1), (1, 400, 1, 1)])
def test_1d_mean_does_not_materialize_input(shape):
    model = RandomNetworkBuilder(0)
    x = model.add_conv(model.add_input(shape), 32, make_window(3))
    assert measure_min_sram(model, model.add_reduction("MEAN", x, (1, 2))) < 400 * 32 / 3


def test_elementwise_network_runs_in_place():
    model = RandomNetworkBuilder(0)
    total = model.add_binary("ADD", model.add_input((1, 1, 8, 64)), model.add_input((1, 1, 8, 64)))
    assert measure_min_sram(model, total) == 2 * 8 * 64


@pytest.mark.parametrize("accelerator", ["ethos-u55-128", "ethos-u85-256"])
def test_skip_connection_does_not_keep_concatenation_live(accelerator):
    model = RandomNetworkBuilder(0)
    skip = model.add_conv(model.add_input((1, 16, 16, 16)), 16, make_window(3))
    small = model.add_conv(skip, 64, make_window(3, 2))
    small = model.add_binary("MUL", small, model.add_reduction("MEAN", small, (1, 2)))
    joined = model.add_concat([skip, model.add_resize("RESIZE_NEAREST_NEIGHBOR", small, [16, 16])], 3)
    assert measure_min_sram(model, model.add_conv(joined, 4), accelerator) < 16 * 16 * 80 * 0.6


def test_stacked_output_is_live_only_where_written():
    model = RandomNetworkBuilder(0)
    x = model.add_input((1, 13, 13, 16))
    first = model.add_reshape(model.add_conv(x, 12), 1, -1, 4)
    hidden = model.add_conv(x, 256, make_window(3, 2))
    hidden = model.add_conv(model.add_binary("MUL", hidden, model.add_reduction("MEAN", hidden, (1, 2))), 16)
    second = model.add_reshape(model.add_conv(hidden, 240), 1, -1, 4)
    output_bytes, hidden_bytes = 13 * 13 * 12 + 7 * 7 * 240, 7 * 7 * 256
    assert measure_min_sram(model, model.add_concat([first, second], 1)) < 0.75 * (output_bytes + hidden_bytes)


def test_signal_with_wide_window_is_cascaded():
    model = RandomNetworkBuilder(0)
    x = model.add_conv(model.add_input((1, 1, 200, 1)), 64, ((1, 40), (1, 1), (1, 1), "SAME"))
    assert measure_min_sram(model, model.add_conv(x, 2)) < 200 * 64 / 4


def test_padded_grayscale_image_overwrites_its_input():
    model = RandomNetworkBuilder(0)
    padded = model.add_pad(model.add_input((1, 60, 60, 1)), [(0, 0), (2, 2), (2, 2), (0, 0)])
    pooled = model.add_pool("MAX_POOL_2D", padded, (3, 3), (1, 1), "VALID")
    assert measure_min_sram(model, pooled) < 1.3 * 64 * 64


@pytest.mark.parametrize(("code", "is_monotonic"), [("LEAKY_RELU", True), ("HARD_SWISH", False)])
def test_monotonic_activation_costs_little_before_max_pool(code, is_monotonic):
    def measure_cycles(has_activation):
        model = RandomNetworkBuilder(0)
        model.choose_activation = lambda: "NONE"
        x = model.add_conv(model.add_input((1, 48, 48, 8), scale=0.05), 32)
        x = model.add_unary(code, x, **{"alpha": 0.1} if is_monotonic else {}) if has_activation else x
        y = model.add_pool("MAX_POOL_2D", x, (2, 2), (2, 2), "SAME")
        return assert_exact(model.serialize_model(y), cpu=False).report["cycles"]

    assert (measure_cycles(True) < 1.3 * measure_cycles(False)) == is_monotonic
