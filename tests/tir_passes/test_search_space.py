import pytest

from scripts.architectures import ArchitectureBuilder
from tests.models import assert_exact, build_model
from tir_passes.cascader.plan import Stripe, Transfer
from tir_passes.cascader.stripe_configs import WeightBuffering
from tir_passes.hardware.accelerator import Op, Region
from tir_passes.support.errors import Refusal
from tvm_npu.backend.options import parse_options
from tvm_npu.deploy.tflite_build import compile_file


def list_stripes(built):
    return [step for step in built.compilation.plan.steps if isinstance(step, Stripe)]


def test_large_window_uses_part_kernel_first_traversal():
    builder = ArchitectureBuilder(0)
    x = builder.add_convolution(builder.add_input((1, 25, 40, 1)), 64)
    result = builder.add_convolution(x, 30, (10, 4), (2, 1))
    built = assert_exact(builder.serialize_model(result), cpu=False, runs=1, sram_budget="1MiB")
    assert list_stripes(built)[-1].mac_mode.is_part_kernel_first


def test_pages_need_fewer_than_three_rows_per_window():
    builder, layer_count, row_bytes = ArchitectureBuilder(0), 5, 8 * 32
    x = builder.add_convolution(builder.add_input((1, 24, 8, 1)), 32)
    for _ in range(layer_count):
        x = builder.add_separable(x, 32)
    model = builder.serialize_model(builder.add_convolution(x, 1))
    assert assert_exact(model, cpu=False, runs=1, sram_budget="min").report["sram_bytes"] < 3 * layer_count * row_bytes


def build_keyword_model(depth, block_count=2):
    """Return a separable network on a 25x5 map, which ends in a mean and a softmax."""
    builder = ArchitectureBuilder(0)
    x = builder.add_convolution(builder.add_input((1, 49, 10, 1)), depth, (10, 4), (2, 2))
    for _ in range(block_count):
        x = builder.add_separable(x, depth)
    x = builder.add_dense(builder.add_reshape(builder.add_global_pool(x), 1, -1), 12)
    return builder.serialize_model(builder.add_unary("SOFTMAX", x, beta=1.0))


def test_narrow_maps_are_transposed_only_where_their_width_is_padded():
    model = build_keyword_model(64)
    for accelerator, shape in (("ethos-u55-128", (5, 25, 64)), ("ethos-u55-256", (25, 5, 64))):
        built = assert_exact(model, accelerator, cpu=False, runs=1, sram_budget="1MiB")
        assert {s.layer.ofm.shape for s in list_stripes(built) if s.layer.op == Op.DEPTHWISE} == {shape}


@pytest.mark.parametrize("height", [9, 10])
def test_two_rows_of_a_tall_window_are_gathered(height):
    builder = ArchitectureBuilder(0)
    x = builder.add_convolution(builder.add_input((1, 20, 10, 1)), 128, (height, 4))
    built = assert_exact(builder.serialize_model(builder.add_convolution(x, 4)), cpu=False, runs=1, sram_budget="1MiB")
    assert any(stripe.layer.window.dilation == (2, 1) for stripe in list_stripes(built))


def test_softmax_tables_are_loaded_early():
    steps = assert_exact(build_keyword_model(32), cpu=False, runs=1, sram_budget="1MiB").compilation.plan.steps
    loads = [i for i, step in enumerate(steps) if isinstance(step, Transfer) and step.target.region == Region.SHRAM]
    first_use = next(i for i, step in enumerate(steps) if isinstance(step, Stripe) and step.lut_slot is not None)
    assert len(loads) == 2
    assert sum(isinstance(step, Stripe) for step in steps[loads[-1] : first_use]) >= 2


def test_weights_stream_through_one_buffer_where_two_do_not_fit():
    builder = ArchitectureBuilder(0)
    x = builder.add_input((1, 1, 130, 4))
    for depth in (144, 144, 4):
        x = builder.add_convolution(x, depth)
    built = assert_exact(builder.serialize_model(x), cpu=False, runs=1, sram_budget=38_400)
    configs = [config for cascade in built.compilation.plan.cascades for config in cascade.configs]
    assert WeightBuffering.SERIAL in {config.buffering for config in configs}


def test_weights_fit_beside_a_chain_of_overlapping_tensors():
    built = assert_exact(build_keyword_model(64, 4), cpu=False, runs=1, sram_budget=15_000)
    pointwise = [s for s in list_stripes(built) if s.layer.op == Op.CONV and s.layer.ifm.shape[2] == 64]
    assert all(stripe.constants_address for stripe in pointwise if stripe.layer.ofm.size > 64)


def test_mean_of_a_small_input_is_summed_as_a_tree():
    built = assert_exact(build_keyword_model(64), cpu=False, runs=1, sram_budget="min")
    assert {s.layer.ofm.shape[0] for s in list_stripes(built) if s.layer.ofm.dtype == "int16"} == {25, 9, 3}


def test_head_runs_before_backbone_to_free_its_input():
    builder = ArchitectureBuilder(0)
    x = feature = builder.add_convolution(builder.add_input((1, 12, 12, 1)), 64)
    gate = builder.add_convolution(builder.add_global_pool(builder.add_convolution(x, 4, 3, 2)), 16)
    x = builder.add_convolution(builder.add_convolution(gate, 9216), 2)
    model = builder.serialize_model(x, builder.add_convolution(feature, 2, 3))
    built = assert_exact(model, cpu=False, runs=1, sram_budget="min")
    assert built.report["sram_bytes"] < 1.2 * 9216


def test_input_projections_are_batched_with_more_sram(corpus):
    model = (corpus / "models" / "mnist_lstm_int8.tflite").read_bytes()
    built = assert_exact(model, cpu=False, runs=2, sram_budget="64KiB")
    assert max(stripe.layer.ofm.shape[1] for stripe in list_stripes(built) if stripe.layer.weights) == 16


def test_many_parallel_branches_share_one_cascade(corpus):
    model = (corpus / "stress" / "branches_28.tflite").read_bytes()
    assert build_model(model, sram_budget="min").report["sram_bytes"] < 40_000


def test_too_many_lstm_steps_are_refused_with_their_count(corpus):
    with pytest.raises(Refusal, match="LSTMs have 3,000 time steps"):
        build_model((corpus / "stress" / "lstm_3x1000.tflite").read_bytes())


def test_too_many_lstm_steps_are_refused_in_tflite_format(corpus):
    with pytest.raises(Refusal, match="LSTMs have 3,000 time steps"):
        compile_file(corpus / "stress" / "lstm_3x1000.tflite", parse_options(None))
