"""TFLite's reciprocal square root of int16 values."""

import math
from dataclasses import dataclass

import numpy as np
from tvm import te

from relay_patterns.emit import alu
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.ir import fixed_functions as fixed
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.ops.tables.table import FullTable
from tir_passes.hardware.accelerator import Op, Rounding
from tir_passes.ir.layers import Scale
from tir_passes.ir.views import Array, View
from tir_passes.support.errors import Refusal

MIN_RSQRT_FACTOR = 2.0**-14  # With a smaller `scale`, the root that the NPU computes for 0 would not saturate.
_ROOT_SHIFT = 22
_MIN_ROW_SIZE = 2048  # Each stripe repeats 2 KB of commands and reloads two LUTs, so rows must be long.


@dataclass(frozen=True)
class Rsqrt(Operator, name="rsqrt"):
    """`fixed.compute_rsqrt(x - input_zero) * scale + zero`, saturated upwards for `x` <= `input_zero`.

    `table` holds the results from `start` on, for the CPU. The NPU repeats the Newton iterations instead.
    """

    start: int
    input_zero: int
    zero: int
    scale: Scale

    is_pointwise = True

    def infer(self, x: Tensor, table: Tensor) -> TensorType:
        if not x.dtype == table.dtype == "int16":
            raise Refusal(f"{self.name} takes int16 values, not {x.dtype} and {table.dtype}. Import the model again.")
        return TensorType(x.shape, "int16")

    def compute(self, x: te.Tensor, table: te.Tensor) -> te.Tensor:
        return FullTable(self.start).compute(x, table)

    def lower(self, builder: LayerBuilder, x: View, table: View) -> View:
        row_count = next(n for n in range(max(x.size // _MIN_ROW_SIZE, 1), 0, -1) if x.size % n == 0)
        rows = builder.reshape_view(x, (row_count, 1, x.size // row_count))
        clamped = alu.emit_unary(builder, Op.MAX_POOL, rows, clamp=(self.input_zero, 32767))
        values = alu.emit_widening_cast(builder, clamped, "int32", self.input_zero)
        leading_zeros = alu.emit_rescale(builder, alu.emit_unary(builder, Op.CLZ, values), Scale(), "int8")
        bit_pairs = (np.arange(-128, 128).clip(16, 31) - 3) // 2  # For each count of leading zeros.

        def emit_scaled(values: View, factors: Array, shift: int) -> View:
            lut = factors.astype(np.int32)
            return alu.emit_product(builder, values, alu.emit_int32_lookup(builder, leading_zeros, lut), shift)

        # The estimates are the reference's divided by 8, since it shifts each of them left by 3 bits.
        halves = emit_scaled(values, 4 ** (bit_pairs - 1), 0)
        estimates = alu.emit_binary(builder, Op.SUB, 3 << 24, alu.emit_shift_right(builder, halves, 3))
        for _ in range(fixed.RSQRT_ITERATIONS - 1):
            cubes = alu.emit_product(builder, alu.emit_product(builder, estimates, estimates, 25), estimates, 28)
            terms = alu.emit_product(builder, estimates, 3, 1), alu.emit_product(builder, halves, cubes, 25)
            estimates = alu.emit_binary(builder, Op.SUB, *terms)
        powers = np.where(np.arange(-128, 128) == 32, 1 << _ROOT_SHIFT, 2**bit_pairs)
        roots = emit_scaled(alu.emit_product(builder, estimates, fixed.to_q0(math.sqrt(0.5)), 28), powers, _ROOT_SHIFT)
        return alu.emit_rescale(builder, roots, self.scale, "int16", ofm_zero_point=self.zero, rounding=Rounding.DOUBLE)
