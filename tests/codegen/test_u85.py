"""Ethos-U85 streams against the reference, and what the compiler does only for that NPU."""

import itertools

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_npu
from relay_patterns.dialect import to_relax
from relay_patterns.ir.graph import Graph, GraphBuilder, make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.linear.convolution import Conv2d
from relay_patterns.ops.linear.weighted import quantize_channel_scales
from scripts.architectures import ArchitectureBuilder, build_resnet
from tests.deploy.test_tflite import export_and_verify
from tests.models import TfliteBuilder, assert_exact, assert_outputs_equal, build_model
from tests.samples import add_dense, make_cpu_fallback_model, save_model
from tests.simulator import networks
from tests.simulator.networks import add_convolution, add_input, add_output
from tests.simulator.streams import build_vela_network
from tests.tir_passes.networks import build_bottleneck_model
from tir_passes.cascader import weight_formats
from tir_passes.hardware.accelerator import Op, Region, Rounding, WeightFormat
from tir_passes.hardware.u85.config import CONFIGS
from tvm_npu.runtime.executor import GraphRunner, generate_random_inputs
from tvm_npu.runtime.program import NpuStep
from tvm_npu.simulator import estimate_performance
from tvm_npu.simulator.commands import Kernel
from tvm_npu.simulator.raw import RawNetwork
from tvm_npu.simulator.stream import Stream

SIZES = list(CONFIGS)
U85 = "ethos-u85-256"


def decode_kernels(built):
    streams = (Stream(step.payload) for step in built.program.steps if isinstance(step, NpuStep))
    return [command.action for stream in streams for command in stream.commands if isinstance(command.action, Kernel)]


@pytest.mark.parametrize("index", range(len(networks.CASES)))
def test_small_models_are_exact(index):
    model = networks.build_model(*networks.CASES[index])
    assert_exact(model, SIZES[index % len(SIZES)], cpu=False, runs=1, sram_budget=(1 << 20, "min")[index % 2])


@pytest.mark.parametrize("accelerator", SIZES)
def test_weight_order_with_strides_dilation_and_several_blocks(accelerator):
    model, outputs = TfliteBuilder(), []
    for dtype in ("int8", "int16"):
        x, deep = add_input(model, (1, 13, 14, 20), dtype), add_input(model, (1, 9, 10, 130), dtype)
        outputs += [
            add_convolution(model, x, dtype, (9, 3), 40, stride=2),
            add_convolution(model, x, dtype, (4, 5), stride=3),
            add_convolution(model, x, dtype, (5, 2), dilation=(2, 1)),
            add_convolution(model, deep, dtype, (1, 1), 200),
        ]
    assert_exact(model.serialize_model(*outputs), accelerator, cpu=False, runs=1)


@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_reversal_of_two_axes_after_elementwise_operator(dtype):
    model = TfliteBuilder()
    x = model.add_input((1, 5, 6, 16), dtype)
    y = model.add_op("ADD", [x, x], model.add_tensor_like(x))
    for axis in (1, 2):
        y = model.add_op("REVERSE_V2", [y, model.add_constant([axis])], model.add_tensor_like(x))
    values = model.rng.integers(-128, 128, (1, 5, 6, 16)).astype(dtype)
    built = assert_exact(model.serialize_model(y), U85, cpu=False, inputs=[values])
    assert any(kernel.shape.reversed_axis is not None for kernel in decode_kernels(built))


@pytest.mark.parametrize("accelerator", SIZES)
def test_nearest_upscaling_uses_resize_kernels(accelerator):
    model = TfliteBuilder()
    x = model.add_input((1, 7, 37, 20))
    y = model.add_op(
        "RESIZE_NEAREST_NEIGHBOR", [x, model.add_constant([14, 74])], model.add_tensor_like(x, (1, 14, 74, 20))
    )
    built = assert_exact(model.serialize_model(y), accelerator, cpu=False, runs=1, sram_budget="min")
    assert {kernel.shape.op for kernel in decode_kernels(built)} == {Op.RESIZE}


@pytest.mark.parametrize(
    ("is_short", "input_zero", "reason"),
    [(True, 0, None), (False, 0, "sums need 33 bits"), (True, 300, "an int16 input has the zero point 300")],
)
def test_int16_convolution_rules_differ_between_npus(is_short, input_zero, reason):
    builder, x = GraphBuilder(), Tensor("x", (1, 3, 3, 8), "int16")
    weights = make_constant(np.random.default_rng(0).integers(-127, 128, (2, 1, 1, 8), np.int8), "weights")
    bias = make_constant(np.int64([1 << 31, 7]), "bias")
    op = Conv2d(dtype="int16", input_zero=input_zero, rounding=Rounding.NATURAL)
    y = builder.apply_op(
        op, x, weights, bias, *quantize_channel_scales([3e-7, 2e-3], reduce_to_int16=is_short), name="y"
    )
    graph = Graph((x,), (y,), tuple(builder.nodes))
    [inputs] = generate_random_inputs(graph.inputs, 1, seed=0)
    for accelerator, expected_reason in (("ethos-u55-256", None), (U85, reason)):
        built = tvm_npu.build(to_relax(graph), accelerator)
        assert_outputs_equal(built.run(*inputs), GraphRunner(graph).run(*inputs))
        assert expected_reason in str(built.report["cpu_ops"]) if expected_reason else not built.report["cpu_ops"]


@pytest.mark.parametrize("memory_mode", ["Shared_Sram", "Dedicated_Sram"])
def test_tflite_and_raw_outputs_run(tmp_path, memory_mode):
    export_and_verify(tmp_path, make_cpu_fallback_model(), U85, memory_mode=memory_mode)
    built = build_model(build_bottleneck_model(16, 1), U85, memory_mode=memory_mode)
    path, _ = built.export(tmp_path / "raw", "raw")
    [inputs] = generate_random_inputs(built.compilation.graph.inputs, 1, seed=0)
    for actual, expected in zip(RawNetwork.load(path).run(*inputs), built.run(*inputs), strict=True):
        np.testing.assert_array_equal(actual.ravel(), expected.ravel())


def test_tvm_compile_accepts_tag(tmp_path):
    path = save_model(tmp_path, build_bottleneck_model(16, 1))
    built = tvm_npu.build(path, U85)
    [[values]] = generate_random_inputs(built.compilation.graph.inputs, 1, seed=0)
    machine = relax.VirtualMachine(tvm.compile(tvm_npu.load(path), f"arm/{U85}"), tvm.cpu())
    assert_outputs_equal([machine["main"](tvm.runtime.tensor(values)).numpy()], built.run(values))


def test_layer_view_has_commands_but_no_vela_objects():
    layer = next(layer for layer in build_model(build_bottleneck_model(16, 1), U85).explain().layers if layer.steps)
    levels = layer.format_ir_levels()
    assert "conv" in levels["Commands"] and "Vela objects" not in levels and not layer.vela_objects


@pytest.mark.parametrize(("value_count", "weight_zero"), [(3, 0), (15, 0), (255, 0), (255, 40)])
@pytest.mark.parametrize("accelerator", ["ethos-u85-256", "ethos-u85-512"])
def test_fast_weight_format_is_chosen_when_decoding_limits(accelerator, value_count, weight_zero):
    model, dtype = TfliteBuilder(), "uint8" if weight_zero else "int8"
    x = add_input(model, (1, 256), dtype)
    values = model.rng.integers(0, value_count, (96, 256)) - (0 if weight_zero else value_count // 2)
    weights = model.add_constant(values, dtype, scale=0.1 / value_count, zero_point=weight_zero)
    y = model.add_op(
        "FULLY_CONNECTED", [x, weights, model.add_bias(x, weights)], add_output(model, (1, 96), dtype, 0.1)
    )
    options = {"system_config": "Ethos_U85_SYS_Flash_High", "memory_mode": "Sram_Only", "sram_budget": 1 << 20}
    built = assert_exact(model.serialize_model(y), accelerator, cpu=False, **options)
    assert {kernel.shape.weight_format for kernel in decode_kernels(built)} == {WeightFormat.FAST}


def add_pruned_convolution(model, x, dtype, size, depth=40):
    """Add a convolution in which 2 of each 4 input channels have a weight."""
    _, height, width, input_depth = model.get_shape(x)
    values = model.rng.integers(-127, 128, (depth, size, size, input_depth))
    mask = model.rng.permuted(np.tile([0, 0, 1, 1], (depth, size, size, -(-input_depth // 4), 1)), axis=4)
    weights = model.add_constant(values * mask.reshape(depth, size, size, -1)[..., :input_depth], "int8", scale=0.001)
    bias = model.add_bias(x, weights, depth, "int64" if dtype == "int16" else "int32")
    y = add_output(model, (1, height, width, depth), dtype, 0.1)
    return model.add_op("CONV_2D", [x, weights, bias], y, strideH=1, strideW=1, padding="SAME")


@pytest.mark.parametrize("accelerator", SIZES)
@pytest.mark.parametrize("weight_format", [WeightFormat.SPARSE, WeightFormat.SPARSE | WeightFormat.FAST])
def test_sparse_weight_order(monkeypatch, accelerator, weight_format):
    monkeypatch.setattr(weight_formats, "_MAX_CYCLE_RATIO", 1e9)
    monkeypatch.setattr(weight_formats, "_can_encode", lambda _, candidate: candidate == weight_format)
    model = TfliteBuilder()
    outputs = [
        add_pruned_convolution(model, add_input(model, (1, 4, 4, depth), dtype), dtype, size)
        for dtype, (depth, size) in itertools.product(("int8", "int16"), ((22, 3), (150, 1)))
    ]
    built = assert_exact(model.serialize_model(*outputs), accelerator, cpu=False, runs=1, memory_mode="Dedicated_Sram")
    modes = {(kernel.shape.weight_format, kernel.shape.is_part_kernel_first) for kernel in decode_kernels(built)}
    assert modes == {(weight_format, False), (weight_format, True)}


@pytest.mark.parametrize("sram_budget", [None, "min"])
def test_sparse_weight_format_is_chosen_only_for_pruned_weights(sram_budget):
    model = TfliteBuilder()
    pruned = add_pruned_convolution(model, add_input(model, (1, 16, 16, 48), "int8"), "int8", 3)
    y = add_convolution(model, pruned, "int8", (3, 3), 32)
    built = assert_exact(model.serialize_model(y), U85, cpu=False, sram_budget=sram_budget)
    modes = {(x.shape.ifm.shape.c, WeightFormat.SPARSE in x.shape.weight_format) for x in decode_kernels(built)}
    assert modes == {(48, True), (40, False)}


def test_resize_joins_cascade_of_transposed_network():
    model = TfliteBuilder()
    x = add_convolution(model, add_input(model, (1, 4, 40, 2), "int8"), "int8", (3, 3), 16)
    x = model.add_op("RESIZE_BILINEAR", [x, model.add_constant([8, 80])], model.add_tensor_like(x, (1, 8, 80, 16)))
    y = add_convolution(model, x, "int8", (3, 3), 1)
    built = assert_exact(model.serialize_model(y), U85, cpu=False, sram_budget="min")
    assert Op.RESIZE in {kernel.shape.op for kernel in decode_kernels(built)}
    assert built.report["sram_bytes"] < 4 * 40 * 16 * 0.8  # The input of the resize is never stored whole.


def test_standard_weight_format_is_chosen_when_flash_limits():
    model = TfliteBuilder()
    y = add_dense(model, model.add_input((1, 200)), 96)
    built = build_model(model.serialize_model(y), U85, system_config="Ethos_U85_SYS_Flash_High")
    assert {kernel.shape.weight_format for kernel in decode_kernels(built)} == {WeightFormat.STANDARD}


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("sram_budget", ["min", 1 << 20])
def test_elementwise_operators_are_chained_to_convolution(dtype, sram_budget):
    model = TfliteBuilder()
    x = add_input(model, (1, 24, 10, 32), dtype)
    y = model.add_op(
        "SUB", [x, add_convolution(model, x, dtype, (3, 3), 32)], add_output(model, (1, 24, 10, 32), dtype, 0.11)
    )
    factor = model.add_constant([-93], dtype, scale=0.01)
    y = model.add_op("MUL", [y, factor], add_output(model, (1, 24, 10, 32), dtype, 0.1))
    y = model.add_op("TANH" if dtype == "int8" else "ABS", [y], model.add_tensor((1, 24, 10, 32), dtype, 1 / 128))
    built = assert_exact(model.serialize_model(y), U85, cpu=False, sram_budget=sram_budget)
    chains = {tuple(member.op for member in kernel.shape.chain) for kernel in decode_kernels(built)}
    # In int8, the last two operators become a LUT of the chained subtraction.
    assert chains == {(Op.SUB,) if dtype == "int8" else (Op.SUB, Op.MUL, Op.ABS)}


def test_default_size_schedule_of_residual_network_dominates_vela():
    builder = ArchitectureBuilder(1)
    data = builder.serialize_model(*build_resnet(builder))
    system = "Ethos_U85_SYS_Flash_High", "Shared_Sram"
    program = (built := build_model(data, U85, system_config=system[0], optimise="Size")).program
    vela = estimate_performance(build_vela_network(data, U85, "Size", system).payload, program.system)
    assert program.sram_bytes < vela.region_extents[Region.ARENA] and built.report["cycles"] <= vela.cycles
