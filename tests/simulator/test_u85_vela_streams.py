"""Validates the Ethos-U85 simulator against the reference kernels, on streams that Vela compiled."""

import functools
import itertools

import numpy as np
import pytest

from tests.models import TfliteBuilder
from tests.simulator import networks
from tests.simulator.networks import add_convolution, add_input, add_output
from tests.simulator.test_vela_streams import assert_simulated_exactly, expose_logits
from tir_passes.hardware.accelerator import Op, WeightFormat
from tir_passes.hardware.u85.config import CONFIGS
from tvm_npu.simulator.commands import Dma
from tvm_npu.simulator.u85.kernel import AccumulatorSource, U85Kernel

FLASH = ("Ethos_U85_SYS_Flash_High", "Shared_Sram")
ALL_SIZES = [
    (name, optimise) for name, optimise in zip(CONFIGS, itertools.cycle(("Size", "Performance")), strict=False)
]
TWO_SIZES = [("ethos-u85-256", "Performance"), ("ethos-u85-1024", "Size")]


def run_kernels(model, outputs, targets=TWO_SIZES, inputs=None):
    """Compare the simulator with the reference, and return the decoded kernels."""
    actions = assert_simulated_exactly(model.serialize_model(*outputs), targets, inputs=inputs)
    return [action for action in actions if isinstance(action, U85Kernel)]


@pytest.mark.parametrize(("network", "dtype"), networks.CASES)
def test_small_models_on_every_size(network, dtype):
    if network is networks.build_large_windows:  # Vela cuts the multiplier of an int16 layer with an int32 bias.
        network = functools.partial(network, last_bias=None)
    assert_simulated_exactly(networks.build_model(network, dtype), ALL_SIZES)


@pytest.mark.parametrize("name", ["kws_ref_model", "person_detect", "resnet8_16x8", "rnnoise"])
def test_public_models_and_logits_are_exact(corpus, name):
    model = expose_logits((corpus / "models" / f"{name}.tflite").read_bytes())
    assert_simulated_exactly(model, [("ethos-u85-256", "Performance", FLASH), ("ethos-u85-2048", "Size")])


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_weight_formats(dtype, is_sparse):
    """Vela takes the fast format where decoding limits a layer. It has 2, 4 or 8 bits, by the number of values."""
    model, outputs = TfliteBuilder(), []
    for value_count, (size, depth) in itertools.product((3, 15, 255), ((1, 160), (3, 16))):
        values = model.rng.integers(-(value_count // 2), value_count // 2 + 1, (72, size, size, depth))
        if is_sparse:
            values *= model.rng.permuted(np.tile([0, 0, 1, 1], (values.size // 4, 1)), axis=1).reshape(values.shape)
        x = add_input(model, (1, size, size + 1, depth), dtype)
        weights = model.add_constant(values, "int8", scale=0.2 / value_count)
        bias = model.add_bias(x, weights, 72, "int64" if dtype == "int16" else "int32")
        y = add_output(model, (1, 1, 2, 72), dtype, 0.1)
        outputs.append(model.add_op("CONV_2D", [x, weights, bias], y, strideH=1, strideW=1, padding="VALID"))
    targets = [(name, "Performance", ("Ethos_U85_SYS_DRAM_High", "Sram_Only")) for name in CONFIGS]
    formats = {kernel.shape.weight_format for kernel in run_kernels(model, outputs, targets)}
    assert WeightFormat.FAST | (WeightFormat.SPARSE if is_sparse else 0) in formats


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_chains(dtype):
    model = TfliteBuilder()
    x = add_input(model, (1, 9, 10, 20), dtype)
    y = add_convolution(model, x, dtype, (3, 3), 20)
    for code, operand in [("ADD", x), ("SUB", add_input(model, (1, 1, 1, 20), dtype))]:
        y = model.add_op(code, [operand, y], add_output(model, (1, 9, 10, 20), dtype, 0.11))
    y = model.add_op("ABS", [y], model.add_tensor_like(y))
    assert max(len(kernel.producers) for kernel in run_kernels(model, [y], ALL_SIZES)) == 3


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_matrix_product(dtype):
    model = TfliteBuilder()
    a, b = add_input(model, (2, 5, 70), dtype), add_input(model, (2, 70, 19), dtype)
    y = model.add_op("BATCH_MATMUL", [a, b], model.add_tensor((2, 5, 19), dtype, 2.0 if dtype == "int8" else 2**-7))
    assert Op.MATMUL in {kernel.shape.op for kernel in run_kernels(model, [y], ALL_SIZES)}


def test_reductions():
    model = TfliteBuilder()
    x = add_input(model, (1, 5, 6, 37), "int8")
    outputs = [
        model.add_op("ARG_MAX", [x, model.add_constant(axis)], model.add_tensor(shape, "int32"), outputType="INT32")
        for axis, shape in ((1, (1, 6, 37)), (3, (1, 5, 6)))
    ]
    for code in ("REDUCE_MIN", "REDUCE_MAX"):
        y = model.add_tensor_like(x, (1, 5, 1, 37))
        outputs.append(model.add_op(code, [x, model.add_constant([2])], y, keepDims=True))
    assert {Op.ARGMAX_X, Op.MIN_POOL} <= {kernel.shape.op for kernel in run_kernels(model, outputs)}


def test_transposition_and_reversal():
    model, outputs = TfliteBuilder(), []
    for dtype in ("int8", "int16", "int32"):
        x = model.add_input((1, 5, 18, 7), dtype, 0.05)
        for order in list(itertools.permutations((1, 2, 3)))[1:]:
            y = model.add_tensor_like(x, [model.get_shape(x)[axis] for axis in (0, *order)])
            outputs.append(model.add_op("TRANSPOSE", [x, model.add_constant([0, *order])], y))
    x = add_input(model, (1, 5, 6, 37), "int8")
    outputs += [
        model.add_op("REVERSE_V2", [x, model.add_constant([axis])], model.add_tensor_like(x)) for axis in (1, 2, 3)
    ]
    shapes = [kernel.shape for kernel in run_kernels(model, outputs)]
    assert {shape.reversed_axis for shape in shapes} == {None, 0, 1, 2}
    assert len({shape.ofm_order for shape in shapes}) == 6
    assert Op.COPY_ACCUMULATORS in {shape.op for shape in shapes}


@pytest.mark.parametrize(
    ("code", "size", "options"),
    [
        ("RESIZE_BILINEAR", (20, 48), {}),
        ("RESIZE_BILINEAR", (20, 12), {"halfPixelCenters": True}),
        ("RESIZE_BILINEAR", (9, 21), {"alignCorners": True}),
        ("RESIZE_NEAREST_NEIGHBOR", (15, 24), {}),
        ("RESIZE_NEAREST_NEIGHBOR", (12, 17), {"halfPixelCenters": True}),
        ("RESIZE_NEAREST_NEIGHBOR", (9, 16), {"alignCorners": True}),
    ],
)
def test_resize(code, size, options):
    model = TfliteBuilder()
    x = add_input(model, (1, 5, 6, 21), "int8")
    y = model.add_op(code, [x, model.add_constant(size)], model.add_tensor_like(x, (1, *size, 21)), **options)
    assert {kernel.shape.op for kernel in run_kernels(model, [y])} == {Op.RESIZE}


def test_comparisons_and_selection():
    model, shape = TfliteBuilder(), (1, 6, 7, 18)
    a, b, c = (add_input(model, shape, "int8", scale) for scale in (0.05, 0.1, 0.05))
    codes = ("EQUAL", "NOT_EQUAL", "GREATER", "LESS_EQUAL")
    masks = [model.add_op(code, [a, b], model.add_tensor(shape, "bool")) for code in codes]
    masks.append(model.add_op("LOGICAL_NOT", [masks[2]], model.add_tensor(shape, "bool")))
    outputs = [model.add_op("SELECT_V2", [mask, a, c], model.add_tensor_like(a)) for mask in masks]
    ops = {kernel.shape.op for kernel in run_kernels(model, outputs)}
    assert {Op.EQ, Op.NE, Op.GT, Op.GE, Op.NOT, Op.AND, Op.AND_NOT, Op.OR} <= ops


def test_division_and_truncating_cast():
    model = TfliteBuilder()
    a, b = model.add_input((4, 33), "int32", 1.0), model.add_input((4, 33), "int32", 1.0)
    quotient = model.add_op("DIV", [a, b], model.add_tensor_like(a))
    cast = model.add_op("CAST", [a], model.add_tensor((4, 33), "int8", 1.0), inDataType="INT32", outDataType="INT8")
    inputs = [
        model.rng.integers(-(10**6), 10**6, (4, 33), np.int32),
        model.rng.integers(-50, 50, (4, 33), np.int32) | 1,
    ]
    assert Op.DIV in {kernel.shape.op for kernel in run_kernels(model, [quotient, cast], inputs=inputs)}


def test_leaky_relu():
    model = TfliteBuilder()
    x = model.add_input((1, 16, 16, 16), "int16", 2**-8)
    y = model.add_op("LEAKY_RELU", [x], model.add_tensor((1, 16, 16, 16), "int16", 2**-7), alpha=0.375)
    assert {kernel.shape.op for kernel in run_kernels(model, [y])} == {Op.LRELU}


def test_retained_accumulators():
    """Vela splits a window whose stride exceeds 3 into kernels that continue each other's sums or maxima."""
    model = TfliteBuilder()
    x = add_input(model, (1, 20, 20, 5), "int8")
    options = {"filterHeight": 5, "filterWidth": 5, "strideH": 4, "strideW": 4}
    outputs = [add_convolution(model, x, "int8", (5, 5), depth, stride=4) for depth in (20, None)]
    outputs.append(model.add_op("MAX_POOL_2D", [x], model.add_tensor_like(x, (1, 5, 5, 5)), **options))
    kernels = run_kernels(model, outputs)
    assert {x.shape.op for x in kernels if x.accumulator_source == AccumulatorSource.RETAINED} >= {Op.CONV, Op.MAX_POOL}


@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
def test_gather_and_scatter(index_dtype):
    model = TfliteBuilder()
    x, indices, updates = model.add_input((9, 7)), model.add_input((5,), index_dtype), model.add_input((2, 7))
    gathered = model.add_op("GATHER", [x, indices], model.add_tensor_like(x, (5, 7)))
    scatter_inputs = [model.add_constant([[3], [1]]), updates, model.add_constant([5, 7])]
    scattered = model.add_op("SCATTER_ND", scatter_inputs, model.add_tensor_like(x, (5, 7)))
    inputs = [model.rng.integers(-128, 128, shape, np.int8) for shape in ((9, 7), (2, 7))]
    inputs.insert(1, np.array([8, 0, 3, 3, 5], index_dtype))
    actions = assert_simulated_exactly(model.serialize_model(gathered, scattered), TWO_SIZES, inputs=inputs)
    assert {x.indices.is_scatter for x in actions if isinstance(x, Dma) and x.indices} == {False, True}
