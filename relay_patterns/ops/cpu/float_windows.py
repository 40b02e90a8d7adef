"""CPU-only convolution, pooling and reduction, for the parts of a model that were left in float32."""

import operator
from dataclasses import dataclass

from tvm import te

from relay_patterns.emit.window_axis import Padding, Pair, make_window_axes
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.ops.cpu.scalar import to_float_expr
from relay_patterns.ops.linear.convolution import compute_convolution_sums
from relay_patterns.ops.reductions.argmax import ArgMax
from relay_patterns.ops.reductions.reduction import Reduction
from relay_patterns.ops.sampling.pooling import Pool
from relay_patterns.shapes import get_static_shape
from tir_passes.support.errors import Refusal

_FLOAT32_MIN = -3.4028234663852886e38


@dataclass(frozen=True)
class FloatConv2d(Operator, name="float_conv2d"):
    """NHWC by OHWI, without a bias. Weights with fewer input channels than `x` make groups."""

    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Padding = (0, 0, 0, 0)

    def infer(self, x: Tensor, weights: Tensor) -> TensorType:
        output_depth, height, width, depth = weights.shape
        rows, columns = make_window_axes(x.shape, (height, width), self.stride, self.dilation, self.padding)
        if x.shape[3] % depth or output_depth % (x.shape[3] // depth):
            raise Refusal(f"Weights of shape {weights.shape} do not match an input of {x.shape}. Export it again.")
        return TensorType((x.shape[0], len(rows.outputs), len(columns.outputs), output_depth), x.dtype)

    def compute(self, x: te.Tensor, weights: te.Tensor) -> te.Tensor:
        _, height, width, _ = get_static_shape(weights)
        axes = make_window_axes(get_static_shape(x), (height, width), self.stride, self.dilation, self.padding)
        return compute_convolution_sums(x, weights, axes, operator.mul)


@dataclass(frozen=True, kw_only=True)
class FloatMaxPool(Pool, name="float_max_pool2d"):
    def compute(self, x: te.Tensor) -> te.Tensor:
        return self._compute_reduction(x, te.max, lambda value: value, int(_FLOAT32_MIN))


@dataclass(frozen=True, kw_only=True)
class FloatAveragePool(Pool, name="float_average_pool2d"):
    """An average pool that excludes padding from the divisor."""

    def compute(self, x: te.Tensor) -> te.Tensor:
        sums, counts = (
            self._compute_reduction(x, te.sum, term, 0) for term in (lambda value: value, lambda _: to_float_expr(1))
        )
        return te.compute(sums.shape, lambda *index: sums(*index) / counts(*index), name="means")


@dataclass(frozen=True, kw_only=True)
class FloatSum(Reduction, name="float_sum"):
    def compute(self, x: te.Tensor) -> te.Tensor:
        return self._compute_reduction(x, te.sum)


@dataclass(frozen=True)
class FloatArgMax(Operator, name="float_arg_max"):
    """The first index of the maximum along `axis`."""

    axis: int
    dtype: str

    def infer(self, x: Tensor) -> TensorType:
        return TensorType(x.shape[: self.axis] + x.shape[self.axis + 1 :], self.dtype)

    def compute(self, x: te.Tensor) -> te.Tensor:
        return ArgMax(self.axis, self.dtype).compute(x)
