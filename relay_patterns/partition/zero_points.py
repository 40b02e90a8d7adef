"""The rule for int16 zero points, which concerns every operator on an NPU that restricts them."""

from collections.abc import Iterator

from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.ir.operator import Operator, define_rule
from relay_patterns.ir.tensor import Tensor
from relay_patterns.target import get_current_architecture
from tir_passes.ir.layers import Layer
from tir_passes.ir.views import Buffer, Role


@define_rule(
    "arithmetic on int16 values has the zero point 0 for inputs, and one from -128 to 127 for results",
    "Quantize int16 tensors symmetrically.",
    applies_to=lambda limits: not limits.has_int16_zero_points,
)
def check_int16_zero_points(op: Operator, *inputs: Tensor) -> Iterator[str]:
    """Lower `op`, since only its lowering knows which zero points reach the hardware."""
    if "int16" not in [x.dtype for x in inputs] + [result.dtype for result in op.infer_result_types(*inputs)]:
        return
    builder = LayerBuilder(get_current_architecture())
    builder.source = op.name
    buffers = (
        Buffer(x.name, x.shape, x.dtype, Role.INPUT if x.data is None else Role.CONSTANT, x.data) for x in inputs
    )
    op.lower(builder, *(buffer.as_view() for buffer in buffers))
    layers = (layer for layer in builder.layers if isinstance(layer, Layer))
    yield from dict.fromkeys(violation for layer in layers for violation in _find_violations(layer))


def _find_violations(layer: Layer) -> Iterator[str]:
    if layer.ifm.dtype == "int16":
        zero_points = filter(None, (layer.ifm_zero_point, layer.ifm2_zero_point))
        yield from (f"an int16 input has the zero point {zero_point}" for zero_point in zero_points)
    if layer.ofm.dtype == "int16" and not -128 <= layer.ofm_zero_point <= 127:
        yield f"an int16 result has the zero point {layer.ofm_zero_point}"
