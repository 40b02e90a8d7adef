"""Prefix sums along one axis."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tvm import te, tirx

from relay_patterns.emit import alu
from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.ir.loops import make_loop_nest
from relay_patterns.ir.operator import Operator, define_rule
from relay_patterns.ir.tensor import NARROW_TYPES, Tensor, TensorType
from relay_patterns.ops.linear.weighted import check_input_dtype, get_max_magnitude
from relay_patterns.shapes import Permutation, get_static_shape, make_axis_index
from tir_passes.hardware.accelerator import Op
from tir_passes.ir.layers import Scale
from tir_passes.ir.views import View
from tir_passes.support.errors import Refusal


@dataclass(frozen=True)
class CumulativeSum(Operator, name="cumulative_sum"):
    """The inclusive prefix sums of `x - input_zero` along `axis`. Sums of 8-bit and 16-bit values are int32."""

    axis: int
    input_zero: int = 0

    check_input = check_input_dtype

    def infer(self, x: Tensor) -> TensorType:
        if x.dtype == "bool" or not 0 <= self.axis < len(x.shape):
            raise Refusal(f"{x.dtype}{list(x.shape)} has no sums along axis {self.axis}. Export the model again.")
        return TensorType(x.shape, _get_sum_dtype(x.dtype))

    def permute_axes(self, order: Permutation) -> Operator:
        return replace(self, axis=order.index(self.axis))

    def compute(self, x: te.Tensor) -> te.Tensor:
        shape, dtype = get_static_shape(x), _get_sum_dtype(str(x.dtype))

        def emit_loops(inputs: list[Any], outputs: list[Any]) -> Any:
            [values], [sums] = inputs, outputs

            def store_sum(*index: Any) -> Any:
                previous = tuple(i - 1 if axis == self.axis else i for axis, i in enumerate(index))
                total = tirx.if_then_else(index[self.axis] > 0, sums[previous], tirx.const(0, dtype))
                term = values[index].astype(dtype) - tirx.const(self.input_zero, dtype)
                return tirx.BufferStore(sums, total + term, index)

            return make_loop_nest(shape, store_sum)

        return te.extern(shape, [x], emit_loops, dtype=dtype, name="prefix_sums")

    @define_rule("a sum fits 32 bits", "Split the axis.")
    def check_sum_range(self, x: Tensor) -> Iterator[str]:
        if x.dtype in NARROW_TYPES and x.shape[self.axis] * get_max_magnitude(x.dtype, self.input_zero) >= 1 << 31:
            yield f"{x.shape[self.axis]} {x.dtype} elements are summed"

    def lower(self, builder: LayerBuilder, x: View) -> View:
        """Emit a parallel scan, in which each pass doubles the number of elements in every sum."""
        sums = alu.emit_rescale(builder, x, Scale(), "int32", self.input_zero)
        for level in range((x.shape[self.axis] - 1).bit_length()):
            distance, result = 1 << level, builder.allocate_tensor(x.shape, "int32")
            complete, incomplete, addends = (
                make_axis_index(self.axis, item) for item in (slice(distance), slice(distance, None), slice(-distance))
            )
            builder.emit_copy(sums[complete], result[complete])
            builder.emit_copy(alu.emit_binary(builder, Op.ADD, sums[incomplete], sums[addends]), result[incomplete])
            sums = result
        return sums


def _get_sum_dtype(dtype: str) -> str:
    return "int32" if dtype in NARROW_TYPES else dtype
