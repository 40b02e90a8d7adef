"""Relay operators compared with TFLite's reference kernels, or with NumPy if TFLite has no equivalent."""

import math

import numpy as np
import pytest

import tvm_npu
from relay_patterns.dialect import to_relax
from tests.frontends.relay.modules import RelayModuleBuilder, StringObject
from tests.models import TfliteBuilder, assert_outputs_equal
from tvm_npu.frontends.relay.reader import import_relay
from tvm_npu.frontends.tflite import file
from tvm_npu.reference import run_reference
from tvm_npu.runtime.executor import GraphRunner, generate_random_inputs

INPUT_SHAPE = (1, 6, 8, 4)
INPUT_QUANTIZATION, OUTPUT_QUANTIZATION = (0.05, 3), (0.11, -7)


def compile_for_npu(data):
    built = tvm_npu.build(to_relax(import_relay(data)), "ethos-u55-128")
    assert not built.report["cpu_ops"]
    return built


def assert_matches_tflite(relay_model, tflite_model, expected_ops=None):
    built = compile_for_npu(relay_model)
    assert (
        expected_ops is None
        or [x.op.name[4:] for x in built.compilation.partition.nodes if not x.op.is_view] == expected_ops
    )
    runs = generate_random_inputs(built.graph.inputs, 2, seed=0)
    for inputs, expected in zip(runs, run_reference(tflite_model, runs), strict=True):
        assert_outputs_equal(built.run(*inputs), expected.outputs)


def create_builder_pair(dtype="int8", source=INPUT_QUANTIZATION):
    tflite_builder, relay_builder = TfliteBuilder(), RelayModuleBuilder()
    return (
        tflite_builder,
        tflite_builder.add_input(INPUT_SHAPE, dtype, *source),
        relay_builder,
        relay_builder.add_input(INPUT_SHAPE, dtype),
    )


def read_constant(tflite_builder, index):
    """Return the values and scales of constant `index` in a TFLite model."""
    tensor = tflite_builder.graph.tensors[index]
    values = tflite_builder.model.buffers[tensor.buffer].data.view(file.TYPES[tensor.type])
    return values.reshape(tensor.shape), tensor.quantization.scale


def make_layout_attributes(data_layout, kernel_layout):
    return {
        "data_layout": StringObject(data_layout),
        "kernel_layout": StringObject(kernel_layout),
        "out_layout": StringObject(""),
        "dilation": [1, 1],
    }


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize(("data", "kernel"), [("NHWC", "HWIO"), ("NCHW", "OIHW")])
def test_convolution_in_nhwc_and_nchw(dtype, data, kernel):
    zero_point, accumulator_dtype = (3, "int32") if dtype == "int8" else (0, "int64")
    tflite_builder, tflite_x, relay_builder, x = create_builder_pair(dtype, (0.05, zero_point))
    tflite_weights = tflite_builder.add_weights((5, 3, 3, 4), axis=0)
    tflite_bias, tflite_output = (
        tflite_builder.add_bias(tflite_x, tflite_weights, dtype=accumulator_dtype),
        tflite_builder.add_tensor((1, 3, 4, 5), dtype, 0.11, zero_point),
    )
    tflite_builder.add_op(
        "CONV_2D",
        [tflite_x, tflite_weights, tflite_bias],
        tflite_output,
        strideH=2,
        strideW=2,
        fusedActivationFunction="RELU",
    )
    (weights, scales), axis = read_constant(tflite_builder, tflite_weights), data.index("C")
    x = relay_builder.add_call("transpose", x, axes=["NHWC".index(letter) for letter in data])
    weights = weights.transpose(["OHWI".index(letter) for letter in kernel])
    window = {
        "strides": [2, 2],
        "padding": [0, 0, 1, 1],
        "groups": 1,
        "out_dtype": accumulator_dtype,
        **make_layout_attributes(data, kernel),
    }
    y = relay_builder.add_call(
        "nn.bias_add",
        relay_builder.add_call("qnn.conv2d", x, weights, zero_point, 0, 0.05, scales, **window),
        read_constant(tflite_builder, tflite_bias)[0],
        axis=axis,
    )
    # TVM's PyTorch importer ends a layer with requantize, clip and cast.
    y = relay_builder.add_call(
        "qnn.requantize", y, scales * np.float32(0.05), 0, 0.11, zero_point, axis=axis, out_dtype="int32"
    )
    y = relay_builder.add_call(
        "cast", relay_builder.add_call("clip", y, a_min=zero_point, a_max=np.iinfo(dtype).max), dtype=dtype
    )
    y = relay_builder.add_call("transpose", y, axes=[data.index(letter) for letter in "NHWC"])
    assert_matches_tflite(relay_builder.serialize_model(y), tflite_builder.serialize_model(tflite_output), ["conv2d"])


def test_depth_multiplier_and_transposed_convolution():
    tflite_builder, tflite_x, relay_builder, x = create_builder_pair()
    depthwise_weights, transposed_weights = (
        tflite_builder.add_weights((1, 3, 3, 8), axis=3),
        tflite_builder.add_weights((3, 3, 3, 4), axis=0),
    )
    tflite_outputs = (
        tflite_builder.add_tensor((1, 4, 6, 8), "int8", *OUTPUT_QUANTIZATION),
        tflite_builder.add_tensor((1, 12, 16, 3), "int8", *OUTPUT_QUANTIZATION),
    )
    bias = tflite_builder.add_bias(tflite_x, depthwise_weights)
    tflite_builder.add_op(
        "DEPTHWISE_CONV_2D",
        [tflite_x, depthwise_weights, bias],
        tflite_outputs[0],
        strideH=1,
        strideW=1,
        depthMultiplier=2,
        padding="VALID",
    )
    tflite_builder.add_op(
        "TRANSPOSE_CONV",
        [tflite_builder.add_constant([1, 12, 16, 3]), transposed_weights, tflite_x],
        tflite_outputs[1],
        strideH=2,
        strideW=2,
    )

    def add_convolution(code, index, reorder_weights, **window):
        weights, scales = read_constant(tflite_builder, index)
        return relay_builder.add_call(
            code, x, reorder_weights(weights), 3, 0, 0.05, scales, out_dtype="int32", **window
        )

    window = {"strides": [1, 1], "padding": [0], "groups": 4, **make_layout_attributes("NHWC", "HWOI")}
    a = add_convolution("qnn.conv2d", depthwise_weights, lambda w: w.reshape(3, 3, 4, 2), **window)
    a = relay_builder.add_call("nn.bias_add", a, read_constant(tflite_builder, bias)[0], axis=3)
    window = {
        "strides": [2, 2],
        "padding": [0, 0, 2, 1],
        "output_padding": [1, 0],
        **make_layout_attributes("NHWC", "IOHW"),
    }
    b = add_convolution(
        "qnn.conv2d_transpose", transposed_weights, lambda w: w.transpose(3, 0, 1, 2), groups=1, **window
    )
    results = [
        relay_builder.add_call(
            "qnn.requantize",
            y,
            read_constant(tflite_builder, weights)[1] * np.float32(0.05),
            0,
            *OUTPUT_QUANTIZATION,
            axis=3,
            out_dtype="int8",
        )
        for y, weights in ((a, depthwise_weights), (b, transposed_weights))
    ]
    assert_matches_tflite(relay_builder.serialize_model(results), tflite_builder.serialize_model(*tflite_outputs))


@pytest.mark.parametrize(
    ("code", "function", "dtype", "result"),
    [
        ("LOGISTIC", "sigmoid", "int8", (1 / 256, -128)),
        ("TANH", "tanh", "int16", (2**-15, 0)),
        ("SOFTMAX", "nn.softmax", "int8", (1 / 256, -128)),
        ("LEAKY_RELU", "nn.leaky_relu", "int8", OUTPUT_QUANTIZATION),
        ("ABS", "abs", "int8", OUTPUT_QUANTIZATION),
        ("HARD_SWISH", None, "int8", OUTPUT_QUANTIZATION),
    ],
)
def test_activation_between_dequantize_and_quantize(code, function, dtype, result):
    source = INPUT_QUANTIZATION if dtype == "int8" else (2**-12, 0)
    tflite_builder, tflite_x, relay_builder, x = create_builder_pair(dtype, source)
    options = {"SOFTMAX": {"beta": 1.0}, "LEAKY_RELU": {"alpha": 0.2}}.get(code, {})
    tflite_output = tflite_builder.add_op(
        code, [tflite_x], tflite_builder.add_tensor(INPUT_SHAPE, dtype, *result), **options
    )
    real = relay_builder.add_call("qnn.dequantize", x, *source, axis=-1)
    if function:
        real = relay_builder.add_call(function, real, axis=-1, alpha=0.2)
    else:
        gate = relay_builder.add_call("clip", relay_builder.add_call("add", real, 3.0), a_min=0, a_max=6)
        real = relay_builder.add_call("divide", relay_builder.add_call("multiply", real, gate), 6.0)
    assert_matches_tflite(
        relay_builder.serialize_model(relay_builder.add_call("qnn.quantize", real, *result, axis=-1, out_dtype=dtype)),
        tflite_builder.serialize_model(tflite_output),
    )


def test_arithmetic_reductions_and_pooling():
    tflite_builder, tflite_x, relay_builder, x = create_builder_pair()
    tflite_y, y = (
        tflite_builder.add_input((1, 1, 8, 4), "int8", 0.08, -20),
        relay_builder.add_input((1, 1, 8, 4), name="y"),
    )
    tflite_outputs = [
        tflite_builder.add_op(
            code, [tflite_x, tflite_y], tflite_builder.add_tensor(INPUT_SHAPE, "int8", *OUTPUT_QUANTIZATION)
        )
        for code in ("ADD", "SUB", "MUL")
    ]
    results = [
        relay_builder.add_call(f"qnn.{code}", x, y, *INPUT_QUANTIZATION, 0.08, -20, *OUTPUT_QUANTIZATION)
        for code in ("add", "subtract", "mul")
    ]
    x_int32 = relay_builder.add_call("cast", x, dtype="int32")
    for code, name, result in (
        ("MEAN", "mean", (0.01, 5)),
        ("SUM", "sum", (0.4, 5)),
        ("REDUCE_MAX", "max", INPUT_QUANTIZATION),
    ):
        tflite_outputs.append(
            tflite_builder.add_op(
                code,
                [tflite_x, tflite_builder.add_constant([1, 2])],
                tflite_builder.add_tensor((1, 4), "int8", *result),
            )
        )
        reduced = relay_builder.add_call(name, x_int32, axis=[0, -1], exclude=1)
        results.append(
            relay_builder.add_call("qnn.requantize", reduced, *INPUT_QUANTIZATION, *result, axis=-1, out_dtype="int8")
        )
    window = {"pool_size": [3, 3], "strides": [2, 2], "padding": [0, 0, 1, 1]}
    window |= {"layout": StringObject("NHWC"), "out_layout": StringObject("")}
    for code in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        tflite_outputs.append(
            tflite_builder.add_op(
                code,
                [tflite_x],
                tflite_builder.add_tensor_like(tflite_x, (1, 3, 4, 4)),
                strideH=2,
                strideW=2,
                filterHeight=3,
                filterWidth=3,
            )
        )
    results += [
        relay_builder.add_call("cast", relay_builder.add_call("nn.avg_pool2d", x_int32, **window), dtype="int8"),
        relay_builder.add_call("nn.max_pool2d", x, **window),
    ]
    assert_matches_tflite(relay_builder.serialize_model(results), tflite_builder.serialize_model(*tflite_outputs))


def test_resize_and_block_shuffles():
    tflite_builder, tflite_x, relay_builder, x = create_builder_pair()
    size, block, padding = tflite_builder.add_constant([12, 16]), tflite_builder.add_constant([2, 2]), [[1, 1], [0, 2]]
    batches = tflite_builder.add_op(
        "SPACE_TO_BATCH_ND",
        [tflite_x, block, tflite_builder.add_constant(padding)],
        tflite_builder.add_tensor_like(tflite_x, (4, 4, 5, 4)),
    )
    tflite_outputs = [
        tflite_builder.add_op(
            "RESIZE_NEAREST_NEIGHBOR", [tflite_x, size], tflite_builder.add_tensor_like(tflite_x, (1, 12, 16, 4))
        ),
        tflite_builder.add_op(
            "RESIZE_BILINEAR",
            [tflite_x, size],
            tflite_builder.add_tensor_like(tflite_x, (1, 12, 16, 4)),
            halfPixelCenters=True,
        ),
        tflite_builder.add_op(
            "DEPTH_TO_SPACE", [tflite_x], tflite_builder.add_tensor_like(tflite_x, (1, 12, 16, 1)), blockSize=2
        ),
        tflite_builder.add_op(
            "SPACE_TO_DEPTH", [tflite_x], tflite_builder.add_tensor_like(tflite_x, (1, 3, 4, 16)), blockSize=2
        ),
        batches,
        tflite_builder.add_op(
            "BATCH_TO_SPACE_ND",
            [batches, block, tflite_builder.add_constant([[0, 1], [1, 0]])],
            tflite_builder.add_tensor_like(tflite_x, (1, 7, 9, 4)),
        ),
    ]

    def add_resize(x, method, coordinate_mode):
        options = {"method": method, "coordinate_transformation_mode": coordinate_mode, "rounding_method": ""}
        return relay_builder.add_call("image.resize2d", x, size=[12, 16], layout="NHWC", **options)

    linear = add_resize(relay_builder.add_call("qnn.dequantize", x, *INPUT_QUANTIZATION), "linear", "half_pixel")
    batches = relay_builder.add_call(
        "nn.space_to_batch_nd", x, block_shape=[2, 2], paddings=padding, pad_value=INPUT_QUANTIZATION[1]
    )
    results = [
        add_resize(x, "nearest_neighbor", "asymmetric"),
        relay_builder.add_call("qnn.quantize", linear, *INPUT_QUANTIZATION, out_dtype="int8"),
        *(
            relay_builder.add_call(f"nn.{code}", x, block_size=2, layout="NHWC", mode="DCR")
            for code in ("depth_to_space", "space_to_depth")
        ),
        batches,
        relay_builder.add_call("nn.batch_to_space_nd", batches, block_shape=[2, 2], crops=[[0, 1], [1, 0]]),
    ]
    assert_matches_tflite(relay_builder.serialize_model(results), tflite_builder.serialize_model(*tflite_outputs))


def test_data_movement_and_integer_ops_match_numpy():
    relay_builder, values = RelayModuleBuilder(), np.random.default_rng(0).integers(-128, 128, INPUT_SHAPE, np.int8)
    x, padding, planes = relay_builder.add_input(INPUT_SHAPE), [[0, 0], [1, 2], [2, 0], [0, 0]], values.reshape(6, 8, 4)
    parts, rows = (
        relay_builder.add_call("split", x, axis=2, indices_or_sections=[1, 5]),
        relay_builder.add_call("squeeze", x, axis=None),
    )
    bounds = {"begin": [-2, 1], "end": [0, 99], "strides": [-2, 1], "axes": [1, 3]}
    cases = [
        (relay_builder.add_call("reshape", x, newshape=[0, -3, -4, 2, -1]), values.reshape(1, 48, 2, 2)),
        (relay_builder.add_call("reshape", x, newshape=[-3, -2]), planes),
        (relay_builder.add_call("nn.batch_flatten", x), values.reshape(1, -1)),
        (relay_builder.add_call("expand_dims", rows, axis=-1, num_newaxis=1), planes[..., None]),
        (relay_builder.add_call("transpose", x, axes=None), values.T),
        (
            relay_builder.add_call("stack", [rows, rows], axis=relay_builder.add_object(1)),
            np.stack([planes, planes], 1),
        ),
        (relay_builder.add_node("relay.TupleGetItem", {"tuple_value": parts, "index": 1}), values[:, :, 1:5]),
        (
            relay_builder.add_call("strided_slice", x, slice_mode=StringObject("end"), **bounds),
            values[:, -2:0:-2, :, 1:],
        ),
        (
            relay_builder.add_call("strided_slice", x, begin=[0, 1], end=[-1, 2], slice_mode=StringObject("size")),
            values[:, 1:3],
        ),
        (relay_builder.add_call("reverse", x, axis=relay_builder.add_object(2)), values[:, :, ::-1]),
        (
            relay_builder.add_call(
                "take", x, np.int32([5, -1]), axis=relay_builder.add_object(3), mode=StringObject("wrap")
            ),
            values[..., [1, 3]],
        ),
        (relay_builder.add_call("tile", x, reps=[2, 1]), np.tile(values, (2, 1))),
        (
            relay_builder.add_call("nn.pad", x, -3.0, pad_width=padding, pad_mode=StringObject("constant")),
            np.pad(values, padding, constant_values=-3),
        ),
        (
            relay_builder.add_call("nn.mirror_pad", x, pad_width=padding, mode="SYMMETRIC"),
            np.pad(values, padding, "symmetric"),
        ),
        (relay_builder.add_call("argmax", x, axis=[3], keepdims=1), values.argmax(3, keepdims=True).astype(np.int32)),
        (relay_builder.add_call("add", x, x), values + values),
        (relay_builder.add_call("multiply", x, x), values * values),
        (relay_builder.add_call("nn.relu", x), values.clip(0)),
        (
            relay_builder.add_call("qnn.batch_matmul", rows, rows, 1, -2, 1.0, 1.0, out_dtype="int32"),
            (planes.astype(np.int32) - 1) @ (planes.astype(np.int32) + 2).transpose(0, 2, 1),
        ),
        (
            relay_builder.add_call(
                "qnn.dense", rows, planes[0], 1, np.arange(8, dtype=np.int32), 1.0, 1.0, out_dtype="int32"
            ),
            (planes.astype(np.int32) - 1) @ (planes[0].T - np.arange(8, dtype=np.int32)),
        ),
    ]
    results, expected = zip(*cases, strict=True)
    assert_outputs_equal(compile_for_npu(relay_builder.serialize_model(list(results))).run(values), expected)


def test_qnn_functions_are_within_one_lsb_of_float():
    relay_builder, values = RelayModuleBuilder(), np.arange(-128, 128, dtype=np.int8).reshape(1, 8, 8, 4)
    x, real = relay_builder.add_input(values.shape), (values.astype(float) + 128) * 0.02
    window = {
        "pool_size": [2, 2],
        "strides": [2, 2],
        "padding": [0],
        "layout": StringObject("NHWC"),
        "out_layout": StringObject(""),
    }
    functions = {
        "exp": np.exp(real),
        "sqrt": np.sqrt(real),
        "tanh": np.tanh(real),
        "sigmoid": 1 / (1 + np.exp(-real)),
        "erf": np.vectorize(math.erf)(real),
        "hardswish": real * np.clip(real + 3, 0, 6) / 6,
        "softmax": np.exp(real) / np.exp(real).sum(1, keepdims=True),
        "avg_pool2d": real.reshape(1, 4, 2, 4, 2, 4).mean((2, 4)),
    }
    results = [
        relay_builder.add_call(f"qnn.{name}", x, 0.02, -128, 0.025, -100, axis=1, **window) for name in functions
    ]
    for actual, expected in zip(
        compile_for_npu(relay_builder.serialize_model(results)).run(values), functions.values(), strict=True
    ):
        np.testing.assert_allclose(actual, np.rint(expected / 0.025 - 100).clip(-128, 127), atol=1)


def test_float_io_runs_on_cpu():
    relay_builder = RelayModuleBuilder()
    quantized = relay_builder.add_call(
        "qnn.quantize", relay_builder.add_input((2, 5), "float32"), 0.25, 1, out_dtype="int8"
    )
    graph = import_relay(
        relay_builder.serialize_model(
            relay_builder.add_call("nn.softmax", relay_builder.add_call("qnn.dequantize", quantized, 0.25, 1), axis=-1)
        )
    )
    values = np.arange(10, dtype=np.float32).reshape(2, 5) / 8
    exponentials = np.exp(np.floor(values * 4 + 0.5) / 4)
    assert_outputs_equal(GraphRunner(graph).run(values), [exponentials / exponentials.sum(1, keepdims=True)])


def test_nan_pad_value_is_refused():
    relay_builder = RelayModuleBuilder()
    padding = [[0, 0], [1, 1], [1, 1], [0, 0]]
    padded = relay_builder.add_call(
        "nn.pad",
        relay_builder.add_input(INPUT_SHAPE, "int8"),
        np.float32("nan"),
        pad_width=padding,
        pad_mode="constant",
    )
    with pytest.raises(tvm_npu.Refusal, match=r"nn\.pad.*invalid value"):
        import_relay(relay_builder.serialize_model(padded))
