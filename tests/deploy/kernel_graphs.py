"""Graphs that together apply every operator. Each operator reads graph inputs, so that errors do not accumulate."""

import numpy as np
from tvm import te

from relay_patterns.dialect.foreign import TirKernel
from relay_patterns.ir.graph import Graph, GraphBuilder, make_constant
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops import layout
from relay_patterns.ops.cpu import (
    audio_features,
    detection,
    fft,
    fixed_normalization,
    float_ops,
    float_windows,
    indexing,
    scalar,
)
from relay_patterns.ops.elementwise import bitwise, int32, lstm_activations, shifts, unary
from relay_patterns.ops.reductions.cumulative_sum import CumulativeSum
from relay_patterns.ops.reductions.reduction import Product, ReduceMin
from relay_patterns.ops.tables.rsqrt import Rsqrt
from relay_patterns.ops.tables.table import FullTable
from tests.models import TfliteBuilder
from tir_passes.ir.layers import Scale
from tvm_npu.frontends.tflite.reader import import_tflite

SHAPE = (1, 4, 5, 19)  # Vectorized loops over 19 channels have both a vector body and a remainder.


def build_direct_graph():
    """Return a graph of the operators that take no tables derived from a quantization."""
    builder, rng = GraphBuilder(), np.random.default_rng(0)
    dtypes = ("float32", "float32", "int8", "int16", "int32", "int32", "bool", "bool")
    inputs = [Tensor(f"input{index}", SHAPE, dtype) for index, dtype in enumerate(dtypes)]
    x, y, int8, int16, a, b, p, q = inputs

    def apply(op, *arguments):
        return builder.apply_multi_output_op(op, *arguments, name=f"result{len(builder.nodes)}")[0]

    def draw_constant(low, high, shape, dtype="int32"):
        return make_constant(rng.integers(low, high, shape).astype(dtype))

    magnitude = apply(scalar.FORMULAS["float_abs"], x)
    for name, op in scalar.FORMULAS.items():
        if name == "select":
            apply(op, p, a, b)
        elif name == "float_clip":
            apply(op, x, y, magnitude)
        elif name.startswith("logical"):
            apply(op, *(p, q)[: 1 if name == "logical_not" else 2])
        elif name in ("float_sqrt", "float_rsqrt", "float_log"):
            apply(op, magnitude)
        elif name.removeprefix("float_") in ("add", "sub", "mul", "maximum", "minimum", "squared_difference", "prelu"):
            apply(op, x, y)
        elif name in ("float_pow", "float_atan2"):
            apply(op, magnitude, y)
        elif name.startswith("float"):
            apply(op, x)
        else:
            apply(op, x, y)
            apply(op, a, b)
    # A division by 0.5 is a doubling, which LLVM can merge into the conversion.
    for scale, dtype in ((0.5, "int8"), (0.25, "uint8"), (0.003, "int16")):
        apply(scalar.Quantize(scale, 3, dtype), x)
        apply(float_ops.QuantizeToEven(scale, 3, dtype), x)
        apply(int32.RoundToInteger(dtype, (-100, 100), 1 / scale), x)
    source = te.placeholder(SHAPE, "float32")
    # LLVM miscompiles this conversion only if the constant 1 is also in a register.
    doubled = te.compute(SHAPE, lambda *index: (source(*index) * 2).astype("int32") + 1)
    apply(TirKernel("double_to_int32", te.create_prim_func([source, doubled])), x)
    for argument, dtype in ((x, "int32"), (x, "int8"), (a, "float32"), (a, "int8"), (a, "bool")):
        apply(unary.Cast(dtype), argument)

    apply(scalar.Dequantize(0.03, 5), int8)
    apply(scalar.Comparable(5, 1 << 30, 32), int8)
    for op in (bitwise.BitwiseAnd(), bitwise.BitwiseOr(), bitwise.BitwiseXor(), bitwise.WrappingMultiply()):
        apply(op, a, b)
    for op in (bitwise.LogicalShiftRight(32), shifts.ShiftLeft(), shifts.ShiftRight(), shifts.ShiftRight(True)):
        apply(op, a, draw_constant(0, 32, SHAPE))
    apply(bitwise.LeadingZeros(), a)
    apply(int32.RequantizeChannels("int8", 1, 2), a, draw_constant(1 << 30, 1 << 31, 19), draw_constant(38, 41, 19))
    apply(int32.Int32Table(), int16, draw_constant(-30000, 30000, 513, "int16"))
    apply(int32.Int32Sum(axes=(3,)), a)
    apply(FullTable(-128), int8, draw_constant(-128, 128, 256, "int8"))
    apply(Rsqrt(0, 0, 0, Scale()), int16, draw_constant(0, 32768, 300, "int16"))
    apply(ReduceMin(axes=(1,)), int8)
    apply(Product(axes=(1,)), x)
    apply(CumulativeSum(2, 5), int8)
    apply(indexing.TopIndices(4), int8)
    apply(indexing.UpdateSlice(), int8, draw_constant(-128, 128, (1, 2, 3, 17), "int8"), draw_constant(0, 3, 4))
    apply(lstm_activations.FixedLogistic(), int16)
    apply(lstm_activations.FixedTanh(4), int16)
    norm_parameters = draw_constant(-30000, 30000, 19, "int16"), draw_constant(-9999, 9999, 19)
    apply(
        fixed_normalization.FixedLayerNorm(Scale(1 << 30, 33), 1),
        apply(layout.Reshape((20, 19)), int16),
        *norm_parameters,
    )

    for op, samples in ((fft.RealFft(40), int16), (fft.InverseRealFft(36), a), (fft.InverseRealFft(36), x)):
        apply(op, apply(layout.Reshape((10, 38)), samples), make_constant(op.make_twiddles(samples.dtype)))
    samples = apply(layout.Reshape((380,)), int16)
    apply(audio_features.AutoScale(), apply(unary.Cast("int16"), apply(layout.Reshape((380,)), int8)))
    energy = apply(audio_features.SpectrumEnergy(3, 180, 190), samples)
    taps = make_constant(rng.integers(0, (20, 190, 4096), (99, 3)).astype(np.int16).ravel())
    sums = apply(audio_features.FilterBank(20), energy, taps)
    roots = apply(audio_features.RoundedSquareRoot(), sums, make_constant(np.int32([3])))
    noise = draw_constant(0, 1 << 26, 20, "uint32")
    apply(audio_features.SpectralSubtraction((409, 983), (15975, 15401), 819, 14, 10, True), roots, noise)
    apply(audio_features.Pcan(18), roots, noise, draw_constant(0, 2000, 125, "int16"))
    apply(audio_features.ScaledLog(3, 64), roots, make_constant(audio_features.ScaledLog.make_table()))

    rows = apply(layout.Reshape((1, 20, 19)), int8)
    apply(int32.Scatter(), rows, make_constant(np.int32([[7, 2, 11]])), draw_constant(-128, 128, (1, 3, 19), "int8"))
    apply(layout.Gather(1), rows, draw_constant(0, 20, 6))
    apply(detection.GatherNd(), int8, draw_constant(0, 4, (6, 3)))
    apply(layout.Transpose((0, 3, 1, 2)), int8)
    apply(layout.Tile((1, 2, 1, 2)), int8)

    weights = draw_constant(-4, 5, (6, 3, 3, 19), "float32")
    apply(float_windows.FloatConv2d(padding=(1, 1, 1, 1)), x, weights)
    apply(float_ops.FloatTransposeConv2d(stride=(2, 2)), x, weights)
    apply(float_ops.FloatDense(), apply(layout.Reshape((20, 19)), x), draw_constant(-4, 5, (6, 19), "float32"))
    apply(float_windows.FloatMaxPool(size=(2, 3)), x)
    apply(float_windows.FloatAveragePool(size=(2, 3), padding=(1, 1, 0, 1)), x)
    apply(float_windows.FloatSum(axes=(3,)), x)
    apply(float_windows.FloatArgMax(3, "int32"), x)
    apply(float_ops.FloatSoftmax(), x)
    apply(
        float_ops.FloatResizeBilinear(), x, *(make_constant(np.arange(0, 3, step, np.float32)) for step in (0.5, 0.25))
    )

    offsets = apply(layout.Reshape((1, 95, 4)), x)
    corners = apply(detection.DecodeBoxes((10.0, 9.0, 5.0, 4.0)), offsets, draw_constant(2, 9, (95, 4), "float32"))
    scores = apply(layout.Reshape((1, 95, 4)), y)
    options = {"classes": 3, "detections": 6, "score_threshold": 0.3, "overlap_threshold": 0.3}
    for per_class in (None, 2):
        apply(detection.NonMaxSuppression(per_class=per_class, **options), corners, scores)
    outputs = [tensor for node in builder.nodes if not node.op.is_view for tensor in node.outputs]
    return Graph(tuple(inputs), tuple(outputs), tuple(builder.nodes))


def build_quantized_graph(dtype):
    """Return a graph of the operators whose attributes and tables the TFLite importer derives."""
    model, outputs = TfliteBuilder(), []
    unit, zero_point = (1 / 256, 0) if dtype == "int16" else (1, 3)
    x, y = (model.add_input(SHAPE, dtype, scale * unit, zero_point) for scale in (0.03, 0.02))

    def apply(code, inputs, shape=SHAPE, quantization=(0.05 * unit, zero_point), **options):
        outputs.append(model.add_op(code, inputs, model.add_tensor(shape, dtype, *quantization), **options))

    def apply_preserving(code, inputs, shape, **options):
        apply(code, inputs, shape, (0.03 * unit, zero_point), **options)

    for code in ("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE"):
        apply(code, [x, y])
    for code in ("QUANTIZE", "ABS", "EXP"):
        apply(code, [x])
    apply("LEAKY_RELU", [x], alpha=0.3)
    for code, int8_quantization in {
        "SOFTMAX": (1 / 256, -128),
        "LOGISTIC": (1 / 256, -128),
        "TANH": (1 / 128, 0),
    }.items():
        options = {"beta": 1.0} if code == "SOFTMAX" else {}
        apply(code, [x], SHAPE, (2**-15, 0) if dtype == "int16" else int8_quantization, **options)
    for code in ("MINIMUM", "MAXIMUM"):
        apply_preserving(code, [x, model.add_weights((19,), dtype, 0.03 * unit, zero_point)], SHAPE)
    if dtype == "int8":
        apply("PRELU", [x, model.add_weights((19,))])
        apply("L2_NORMALIZATION", [x], SHAPE, (1 / 128, 0))
        apply("LOG_SOFTMAX", [x], SHAPE, (1 / 16, 127))

    def draw_weights(shape, axis):
        weights = model.add_weights(shape, scale=0.001, axis=axis)
        return weights, model.add_bias(x, weights, dtype="int64" if dtype == "int16" else "int32")

    strides = {"strideH": 1, "strideW": 1}
    apply("CONV_2D", [x, *draw_weights((6, 3, 3, 19), 0)], (1, 4, 5, 6), **strides)
    apply("DEPTHWISE_CONV_2D", [x, *draw_weights((1, 3, 3, 19), 3)], depthMultiplier=1, **strides)
    apply("FULLY_CONNECTED", [x, *draw_weights((6, 19), 0)], (20, 6))
    weights, bias = draw_weights((6, 3, 3, 19), 0)
    apply("TRANSPOSE_CONV", [model.add_constant([1, 8, 10, 6]), weights, x, bias], (1, 8, 10, 6), strideH=2, strideW=2)
    for code in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        apply_preserving(code, [x], SHAPE, filterHeight=3, filterWidth=2, **strides)
    for code in ("SUM", "MEAN", "REDUCE_MAX"):
        apply_preserving(code, [x, model.add_constant([1, 2])], (1, 19))
    for code in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        apply_preserving(code, [x, model.add_constant([7, 9])], (1, 7, 9, 19))
    for code in ("ARG_MAX", "ARG_MIN"):
        outputs.append(
            model.add_op(code, [x, model.add_constant([3])], model.add_tensor(SHAPE[:3], "int32"), outputType="INT32")
        )
    apply_preserving("PAD", [x, model.add_constant([[0, 0], [1, 0], [0, 2], [0, 0]])], (1, 5, 7, 19))
    apply_preserving("SLICE", [x, model.add_constant([0, 1, 1, 2]), model.add_constant([1, 2, 3, 17])], (1, 2, 3, 17))
    apply_preserving("CONCATENATION", [x, x], (1, 4, 5, 38), axis=3)
    if dtype == "int8":  # TFLite interpolates uint8 in float32, which is another kernel.
        image = model.add_input(SHAPE, "uint8")
        outputs.append(
            model.add_op(
                "RESIZE_BILINEAR", [image, model.add_constant([7, 9])], model.add_tensor_like(image, (1, 7, 9, 19))
            )
        )
    return import_tflite(model.serialize_model(*outputs))
