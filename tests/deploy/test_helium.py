"""The Helium kernels on QEMU against the host, with tails, ties, saturation and every form of quantization."""

import numpy as np
import pytest

import tvm_npu
from relay_patterns.ir.fixed_point import get_dtype_range
from relay_patterns.ir.graph import Graph, GraphBuilder, make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.cpu.detection import DecodeBoxes, NonMaxSuppression
from relay_patterns.ops.cpu.float_ops import QuantizeToEven
from relay_patterns.ops.cpu.scalar import Dequantize, Quantize
from relay_patterns.ops.layout import Transpose
from relay_patterns.ops.linear.convolution import Conv2d, DepthwiseConv2d, TransposeConv2d
from relay_patterns.ops.linear.matmul import Dense
from relay_patterns.ops.reductions.softmax import Softmax, make_exp_table
from tests.deploy.firmware import COMPILER_PARAMETERS, WARNING_FLAGS, disable_offloading, needs_tools
from tests.models import assert_outputs_equal
from tir_passes.hardware.accelerator import Rounding
from tvm_npu.backend.cpu_cycles import estimate_instructions
from tvm_npu.deploy.c import CModel
from tvm_npu.deploy.device import RunFlags, launch_on_qemu
from tvm_npu.helium import select_helium_kernel
from tvm_npu.runtime.executor import GraphRunner


class KernelModel:
    """Builds a graph of independent operators, together with the values of its inputs."""

    def __init__(self, seed=0):
        self.builder, self.rng, self.inputs = GraphBuilder(), np.random.default_rng(seed), {}

    def draw_integers(self, shape, dtype):
        return self.rng.integers(*get_dtype_range(dtype), shape, dtype, endpoint=True)

    def add_input(self, values):
        tensor = Tensor(f"input{len(self.inputs)}", values.shape, values.dtype.name)
        self.inputs[tensor] = values
        return tensor

    def apply_op(self, op, *arguments):
        tensors = (self.add_input(x) if isinstance(x, np.ndarray) else x for x in arguments)
        return self.builder.apply_multi_output_op(op, *tensors, name=f"result{len(self.builder.nodes)}")[0]

    def add_product(self, op_type, shape, weight_shape, dtypes=("int8", "int8"), shifts=(39, 42), **options):
        """`dtypes` are those of the operands and of the result. `shifts` is the range of the per-channel shifts."""
        weights = self.draw_integers(weight_shape, dtypes[0])
        channels = weight_shape[-2 if op_type is Dense else 0]
        scale_count = 1 if options.pop("is_per_tensor", False) else channels
        bias = self.rng.integers(-9999, 9999, channels, np.int32)
        multiplier = self.rng.integers(1 << 30, 1 << 31, scale_count, np.int32)
        multiplier[1::2] = 1 << 30  # A power of two makes ties frequent.
        shift = np.linspace(*shifts, scale_count).astype(np.int8)
        self.apply_op(
            op_type(dtype=dtypes[1], **{"input_zero": -128, "output_zero": 7} | options),
            self.draw_integers(shape, dtypes[0]),
            weights if len(weight_shape) > 2 and op_type is Dense else make_constant(weights),
            *map(make_constant, (bias, multiplier, shift)),
        )

    def compile_graph(self):
        outputs = tuple(tensor for node in self.builder.nodes for tensor in node.outputs)
        self.graph = Graph(tuple(self.inputs), outputs, tuple(self.builder.nodes))
        self.compilation = tvm_npu.build(disable_offloading(self.graph)).compilation
        self.expected = GraphRunner(self.graph).run(*self.inputs.values())
        return self

    def assert_matches_host(self, runner):
        actual = runner.run(*self.inputs.values(), calling_mode=RunFlags.MAPPED)
        nodes = [node for node in self.graph.nodes for _ in node.outputs]
        for node, result, expected in zip(nodes, actual, self.expected, strict=True):
            assert_outputs_equal([result], [expected], f"{node.op} of {node.inputs[0].shape}")


def add_conversions(model):
    for op_type, scale, zero_point, dtype in (
        (Quantize, 1 / 127.5, -1, "int8"),
        (QuantizeToEven, 0.0173, 200, "uint8"),
        (QuantizeToEven, 0.5, -128, "int8"),
        (QuantizeToEven, 2 - 2**-23, 0, "int8"),  # 1 / scale is the quotient closest to a float32 rounding boundary.
        (Quantize, 3.1e-5, 0, "int16"),
    ):
        low, high = get_dtype_range(dtype)
        ties = ((np.linspace(low - 2, high + 2, 260).round() - zero_point + 0.5) * np.float32(scale)).astype(np.float32)
        neighbours = (ties.view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32)
        extremes = np.float32([0, -0.0, 1e-42, 3e38, -3e38, np.inf, -np.inf])
        model.apply_op(op_type(scale, zero_point, dtype), np.concatenate([extremes, neighbours.ravel()]))
    for size, zero_point, dtype in ((257, -128, "int8"), (3, 131, "uint8"), (38, 0, "int16")):
        model.apply_op(Dequantize(0.0173, zero_point), model.draw_integers(size, dtype))


def add_transposes(model):
    for shape, axes in (
        ((1, 3, 9, 15), (0, 2, 3, 1)),
        ((2, 9, 15, 3), (0, 3, 1, 2)),
        ((23, 37), (1, 0)),
        ((3, 5, 31), (1, 0, 2)),
        ((7, 6, 3), (1, 0, 2)),
    ):
        model.apply_op(Transpose(axes), model.draw_integers(shape, "uint8" if len(shape) == 2 else "int8"))


def add_softmaxes(model):
    for shape, dtype, op, factor in (
        ((9, 1), "int8", Softmax("int8"), 0.1),
        ((40, 10), "uint8", Softmax("uint8", 255), 0.03),
        ((5, 35), "int8", Softmax("int16"), 0.08),
        ((1, 4503), "int8", Softmax("int8"), 1e-4),  # The sum saturates.
    ):
        model.apply_op(op, model.draw_integers(shape, dtype), make_constant(make_exp_table(factor)))


def add_detections(model):
    anchors = make_constant(model.rng.uniform(0.2, 0.8, (53, 4)).astype(np.float32))
    offsets = model.rng.normal(0, 2, (1, 53, 5)).astype(np.float32)
    corners = model.apply_op(DecodeBoxes((10.0, 9.0, 5.0, 4.0)), offsets, anchors)
    for dtype, options in (
        ("uint8", {"classes": 19, "detections": 7, "labels": 3, "score_threshold": 0.0}),
        ("int8", {"classes": 2, "detections": 40, "zero_point": -128, "score_threshold": 0.5}),
    ):
        scores = model.draw_integers((1, 53, 20), dtype) // 8 * 8  # Equal scores test the order of ties.
        model.apply_op(NonMaxSuppression(overlap_threshold=0.3, scale=1 / 256, **options), corners, scores)


def add_products(model):
    unsigned = {"dtypes": ("uint8", "uint8"), "input_zero": 121, "weight_zero": 140, "output_zero": 128}
    natural = {"rounding": Rounding.NATURAL}
    model.add_product(Conv2d, (2, 5, 6, 19), (7, 3, 3, 19), padding=(1, 0, 1, 2), stride=(2, 1), clamp=(-20, 90))
    model.add_product(Conv2d, (1, 7, 6, 6), (10, 2, 2, 3), dilation=(2, 3), padding=(0, 1, 0, 0), **unsigned)
    model.add_product(Conv2d, (1, 2, 3, 8), (6, 2, 2, 4), **natural)
    model.add_product(TransposeConv2d, (1, 3, 4, 5), (3, 3, 2, 5), stride=(2, 3), padding=(1, -1, 0, 0))
    model.add_product(TransposeConv2d, (1, 3, 4, 1), (5, 2, 2, 1), shifts=(36, 39), stride=(2, 2))
    model.add_product(DepthwiseConv2d, (2, 5, 4, 7), (7, 3, 3, 1), padding=(1, 1, 1, 1))
    model.add_product(DepthwiseConv2d, (1, 6, 6, 3), (9, 2, 1, 1), stride=(2, 2), **unsigned)
    model.add_product(DepthwiseConv2d, (1, 9, 9, 2), (2, 1, 1, 1), ("int8", "int16"), (32, 33), input_zero=0)
    model.add_product(Dense, (85,), (6, 85), is_per_tensor=True)
    model.add_product(Dense, (2, 1, 5, 17), (3, 2, 17), weight_zero=-3)
    for options in ({}, natural):
        model.add_product(Dense, (30, 2), (64, 2), ("int8", "int16"), (0, 62), **options)


@pytest.fixture(scope="module", name="edge_cases")
def build_edge_cases():
    model = KernelModel()
    for add_operators in (add_conversions, add_transposes, add_softmaxes, add_detections, add_products):
        add_operators(model)
    return model.compile_graph()


@pytest.fixture(scope="module", name="benchmarks")
def build_benchmarks():
    """Return single-operator models, each with the limit of its instruction count."""
    models = [KernelModel() for _ in range(5)]
    values = models[0].draw_integers((8, 1024), "int8")
    models[0].apply_op(Quantize(0.03, 3, "int8"), values.astype(np.float32))
    models[1].apply_op(Dequantize(0.03, 3), values)
    models[2].apply_op(Softmax("int8"), values, make_constant(make_exp_table(0.05)))
    models[3].apply_op(Transpose((1, 0)), values.reshape(256, 32))
    models[4].add_product(Dense, (1, 256), (64, 256))
    limits = [3.5 * values.size, 2 * values.size, 6 * values.size, values.size, 0.4 * 64 * 256]
    return [(model.compile_graph(), limit) for model, limit in zip(models, limits, strict=True)]


def test_edge_cases_use_helium(edge_cases):
    functions = CModel(edge_cases.compilation.program, "model").functions
    assert len(functions) == len(edge_cases.graph.nodes)
    assert all(function.kernel.helium_body for function in functions)


@needs_tools
@pytest.mark.parametrize("optimization", ["-O2", "-Os"])
@pytest.mark.parametrize("compiler", COMPILER_PARAMETERS)
def test_helium_matches_host(edge_cases, compiler, optimization):
    options = {"compiler": compiler, "optimization": optimization, "extra_flags": [*WARNING_FLAGS, "-Wno-pedantic"]}
    with launch_on_qemu(edge_cases.compilation, **options) as [runner]:
        edge_cases.assert_matches_host(runner)


@needs_tools
@pytest.mark.parametrize("compiler", COMPILER_PARAMETERS)
def test_instruction_counts_meet_limits_and_estimates(benchmarks, compiler):
    with launch_on_qemu(*(model.compilation for model, _ in benchmarks), compiler=compiler) as runners:
        for runner, (model, limit) in zip(runners, benchmarks, strict=True):
            model.assert_matches_host(runner)
            [node] = model.graph.nodes
            assert runner.instruction_count <= limit, node.op
            assert estimate_instructions(node) == pytest.approx(runner.instruction_count, rel=0.5), node.op


def test_inexact_parameters_select_no_kernel():
    model = KernelModel()
    model.apply_op(Quantize(1e-38, 0, "int8"), np.zeros(8, np.float32))
    model.apply_op(Dequantize(1e-40, 0), np.zeros(8, np.int8))
    constants = (np.ones((4, 8), np.int8), np.int32([0]), np.int32([3]), np.int8([2]))
    model.apply_op(Dense(dtype="int8"), np.zeros((1, 8), np.int8), *map(make_constant, constants))
    assert [select_helium_kernel(node) for node in model.builder.nodes] == [None] * 3
