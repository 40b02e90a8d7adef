"""Compares the NPU with the TE definition for attributes that only non-TFLite importers produce."""

import numpy as np
import pytest

import tvm_npu
from relay_patterns.dialect import to_relax
from relay_patterns.ir.fixed_point import get_dtype_range, quantize_scale
from relay_patterns.ir.graph import Graph, GraphBuilder
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.elementwise.arithmetic import Add, Multiply, Subtract
from relay_patterns.ops.elementwise.shifts import ShiftLeft, ShiftRight
from relay_patterns.ops.elementwise.unary import LeakyRelu, Requantize
from relay_patterns.ops.reductions.argmax import ArgMax, ArgMin
from tests.models import assert_outputs_equal
from tir_passes.hardware.accelerator import Rounding
from tir_passes.ir.layers import Scale
from tvm_npu.runtime.executor import GraphRunner

SHAPE = (1, 24, 20, 9)
INPUT_RESCALING = {
    "a_zero": 3,
    "b_zero": 5,
    "a_scale": quantize_scale(0.37),
    "b_scale": quantize_scale(0.81),
    "left_shift": 6,
}
OUTPUT_RESCALING = {"scale": quantize_scale(0.011), "zero": 7}


@pytest.mark.parametrize(
    "op, dtypes, reason",
    [
        (Add(**INPUT_RESCALING, **OUTPUT_RESCALING), ["uint8"] * 2, None),
        (Add(**INPUT_RESCALING, **OUTPUT_RESCALING, dtype="int16"), ["int8"] * 2, None),
        (Subtract(**INPUT_RESCALING, **OUTPUT_RESCALING, rounding=Rounding.NATURAL), ["int16"] * 2, None),
        (Subtract(**INPUT_RESCALING, **OUTPUT_RESCALING), ["int32"] * 2, None),
        (Subtract(a_zero=-9, dtype="int32"), ["int8"] * 2, None),
        (Add(), ["int8", "int16"], "int8 and int16"),
        (Multiply(scale=Scale(1, 9), rounding=Rounding.NATURAL), ["int32"] * 2, None),
        (Multiply(scale=Scale(3, 9)), ["int32"] * 2, "multiplier 3"),
        (Multiply(dtype="int32", a_zero=4), ["int8"] * 2, None),
        (Multiply(dtype="int32", zero=4), ["int8"] * 2, "zero points are 0, 0 and 4"),
        (Requantize(**OUTPUT_RESCALING, rounding=Rounding.NATURAL, dtype="uint8", input_zero=-70), ["int32"], None),
        (LeakyRelu(100, -3000, quantize_scale(1.3), quantize_scale(-2.1)), ["int16"], None),
        (ShiftRight(rounds=True), ["int16"] * 2, None),
        (ShiftLeft(), ["uint8"] * 2, None),
        (ArgMax(3), ["int16"], None),
        (ArgMin(1, "int64"), ["int16"], None),
    ],
)
def test_npu_matches_te_definition(op, dtypes, reason):
    rng, builder = np.random.default_rng(0), GraphBuilder()
    inputs = tuple(Tensor(f"x{i}", SHAPE, dtype) for i, dtype in enumerate(dtypes))
    result = builder.apply_op(op, *inputs, name="y")
    graph = Graph(inputs, (result,), tuple(builder.nodes))
    values = [
        rng.integers(*get_dtype_range(dtype.replace("32", "16")), SHAPE, dtype) >> rng.integers(0, 12, SHAPE, dtype)
        for dtype in dtypes
    ]
    built = tvm_npu.build(to_relax(graph), "ethos-u55-64", sram_budget="min")
    assert_outputs_equal(built.run(*values), GraphRunner(graph).run(*values))
    assert reason in str(built.report["cpu_ops"]) if reason else not built.report["cpu_ops"]
