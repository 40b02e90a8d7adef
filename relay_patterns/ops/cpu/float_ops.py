"""CPU-only float32 operators for the parts of a QDQ model that `relay_patterns.qdq` cannot replace."""

from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.ops.cpu.scalar import Quantize, to_float_expr
from relay_patterns.ops.linear.convolution import TransposeConv2d
from relay_patterns.ops.linear.matmul import Dense
from relay_patterns.ops.linear.weighted import WeightedOperator


@dataclass(frozen=True)
class QuantizeToEven(Quantize, name="quantize_to_even"):
    """Quantizes float32 with ties to even, as ONNX and Relax do."""

    @staticmethod
    def round_to_int32(value: Any) -> Any:
        return tirx.nearbyint(value).astype("int32")


@dataclass(frozen=True, kw_only=True)
class _FloatWeighted(WeightedOperator):
    """Reuses the loop nest of an integer operator for floats, without the output stage."""

    dtype: str = "float32"

    @classmethod
    def has_lowering(cls) -> bool:
        return False

    def validate_output_stage(self, channels: int, *output_stage: Tensor) -> None:
        """Accept any arguments, since a float operator has no output stage."""

    def compute_product(self, value: Any, weight: Any, bias: te.Tensor) -> Any:
        return value * weight

    def requantize_sums(self, sums: te.Tensor, *output_stage: te.Tensor) -> te.Tensor:
        return sums

    @classmethod
    def get_rules(cls) -> list[Any]:  # type: ignore[override]
        return []


@dataclass(frozen=True, kw_only=True)
class FloatDense(_FloatWeighted, Dense, name="float_dense"):
    def compute(self, x: te.Tensor, weights: te.Tensor) -> te.Tensor:  # type: ignore[override]
        return super().compute(x, weights, None)


@dataclass(frozen=True, kw_only=True)
class FloatTransposeConv2d(_FloatWeighted, TransposeConv2d, name="float_transpose_conv2d"):
    def compute(self, x: te.Tensor, weights: te.Tensor) -> te.Tensor:  # type: ignore[override]
        return super().compute(x, weights, None)


@dataclass(frozen=True)
class FloatSoftmax(Operator, name="float_softmax"):
    """Softmax along the last axis."""

    def infer(self, x: Tensor) -> TensorType:
        return TensorType(x.shape, x.dtype)

    def compute(self, x: te.Tensor) -> te.Tensor:
        j, k = (te.reduce_axis((0, x.shape[-1]), name) for name in "jk")
        maxima = te.compute(x.shape[:-1], lambda *row: te.max(x(*row, j), axis=j), name="peaks")

        def compute_exponential(*index: Any) -> Any:
            return tirx.exp(x(*index) - maxima(*index[:-1]))

        totals = te.compute(x.shape[:-1], lambda *row: te.sum(compute_exponential(*row, k), axis=k), name="totals")
        return te.compute(x.shape, lambda *index: compute_exponential(*index) / totals(*index[:-1]), name="shares")


@dataclass(frozen=True)
class FloatResizeBilinear(Operator, name="float_resize_bilinear"):
    """Resizes an NHWC tensor. Float32 `rows` and `columns` are the input coordinates of each output."""

    def infer(self, x: Tensor, rows: Tensor, columns: Tensor) -> TensorType:
        return TensorType((x.shape[0], rows.size, columns.size, x.shape[3]), x.dtype)

    def compute(self, x: te.Tensor, rows: te.Tensor, columns: te.Tensor) -> te.Tensor:
        def interpolate_axis(axis: int, position: Any, load: Any) -> Any:
            low = position.astype("int32")
            fraction = position - low.astype("float32")
            return (
                load(low) * (to_float_expr(1) - fraction) + load(tirx.min(low + 1, int(x.shape[axis]) - 1)) * fraction
            )

        def compute_element(n: Any, oy: Any, ox: Any, c: Any) -> Any:
            return interpolate_axis(
                1, rows[oy], lambda iy: interpolate_axis(2, columns[ox], lambda ix: x[n, iy, ix, c])
            )

        return te.compute((x.shape[0], rows.shape[0], columns.shape[0], x.shape[3]), compute_element, name="resized")
