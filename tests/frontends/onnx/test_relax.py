"""Modules with Relax's builtin quantize and dequantize, compared with stock TVM on the CPU."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op
from tvm.script import ir as I
from tvm.script import relax as R

import tvm_npu
from tests.frontends.onnx.networks import build_residual_network, convert_tflite_to_onnx
from tvm_npu.verification import describe_difference

INPUT_SHAPE = (1, 4, 8, 6)
rng = np.random.default_rng(0)


def make_float_constant(value):
    return relax.const(value, "float32")


def make_weights(*shape, axis=0):
    scales = rng.uniform(0.001, 0.002, shape[axis])
    quantized = relax.const(rng.integers(-127, 128, shape), "int8")
    return op.dequantize(quantized, make_float_constant(scales), relax.const(np.zeros(shape[axis]), "int8"), axis=axis)


def build_qdq_module(compute, shape=INPUT_SHAPE, scale=0.04):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(shape, "int8"))
    with builder.function("main", [x]):
        with builder.dataflow():
            y = compute(builder.emit(op.dequantize(x, make_float_constant(0.031), relax.const(5, "int8"))))
            y = builder.emit_output(op.quantize(y, make_float_constant(scale), relax.const(-3, "int8")))
        builder.emit_func_output(y)
    return builder.get()


def compile_and_run(mod, x, target="llvm"):
    return relax.VirtualMachine(tvm.compile(mod, target=target), tvm.cpu())["main"](tvm.runtime.tensor(x)).numpy()


def assert_close(mod, on_npu=True):
    built = tvm_npu.build(mod)
    x = rng.integers(-128, 128, built.graph.inputs[0].shape, np.int8)
    [actual], expected = built.run(x), compile_and_run(mod, x)
    assert np.ptp(expected.astype(int)) > 8
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).max() <= 1
    assert bool(built.report["cpu_ops"]) != on_npu
    return built


def make_resize_case(method, coordinate_mode, rounding="round"):
    arguments = {"method": method, "coordinate_transformation_mode": coordinate_mode, "rounding_method": rounding}
    return lambda x: op.image.resize2d(x, (16, 24), **arguments)


CASES = {
    "conv, bias and relu": lambda x: op.nn.relu(
        op.nn.conv2d(x, make_weights(5, 4, 3, 3), padding=(1, 0, 0, 2)) + op.reshape(make_weights(5), (1, 5, 1, 1))
    ),
    "depthwise in NHWC": lambda x: op.nn.conv2d(
        x,
        op.reshape(make_weights(1, 3, 3, 6, axis=3), (3, 3, 6, 1)),
        groups=6,
        data_layout="NHWC",
        kernel_layout="HWOI",
    ),
    "conv 1-D": lambda x: op.nn.conv1d(op.reshape(x, (1, 4, 48)), make_weights(3, 4, 5), strides=2, padding=(2, 1)),
    "deconv": lambda x: op.nn.conv2d_transpose(x, make_weights(4, 2, 3, 3, axis=1), (2, 2), (1, 1), (1, 0)),
    "linear": lambda x: op.matmul(x, op.permute_dims(make_weights(7, 6))),
    "shared input": lambda x: op.add(x, op.permute_dims(op.reshape(x, (1, 4, 6, 8)), (0, 1, 3, 2))),
    "max pool": lambda x: op.nn.max_pool2d(x, 3, 2, ceil_mode=True),
    "average": lambda x: op.nn.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=True),
    "average without pads": lambda x: op.nn.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive": lambda x: op.nn.adaptive_avg_pool2d(x, (4, 2)),
    "mean": lambda x: op.mean(x, [-1]),
    "silu": op.nn.silu,
    "prelu": lambda x: op.nn.prelu(x, make_float_constant([0.1, 0.2, -0.3, 0.4])),
    "softmax": lambda x: op.nn.softmax(x, 1),
    "split and concat": lambda x: op.concat([op.split(x, [1], 1)[1], op.strided_slice(x, [1], [-1], [0], [-2])], 1),
    "pad": lambda x: op.nn.pad(x, [0, 0, 0, 0, 1, 2, 3, 0], "reflect"),
    "linear resize": make_resize_case("linear", "half_pixel"),
    "nearest": make_resize_case("nearest_neighbor", "half_pixel"),
    "nearest with ties": make_resize_case("nearest_neighbor", "asymmetric"),
    "nearest with floor": make_resize_case("nearest_neighbor", "asymmetric", "floor"),
}


@pytest.mark.parametrize("case", CASES)
def test_operator_runs_on_npu(case):
    assert_close(build_qdq_module(CASES[case]))


def test_unsupported_operator_uses_tvm_kernel():
    built = assert_close(build_qdq_module(lambda x: op.atan(op.nn.conv2d(x, make_weights(2, 4, 1, 1)))), on_npu=False)
    assert built.report["npu_regions"] == 1


def test_pipeline_accepts_io_format_options():
    mod, x = build_qdq_module(CASES["max pool"]), rng.integers(-128, 128, INPUT_SHAPE, np.int8)
    executable = tvm.compile(mod, "arm/ethos-u55-128", relax_pipeline=relax.get_pipeline("ethos-u", nhwc=True))
    y = relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(x.transpose(0, 2, 3, 1).copy()))
    np.testing.assert_array_equal(y.numpy().transpose(0, 3, 1, 2), compile_and_run(mod, x))


def test_tvmscript_offloads_through_tvm_compile():
    kernel = relax.const(rng.integers(-127, 128, (4, 4, 3, 3)), "int8")

    @I.ir_module
    class Module:
        @R.function
        def main(x: R.Tensor((1, 4, 8, 6), "int8")):
            with R.dataflow():
                float_x = R.dequantize(x, R.const(0.03, "float32"), R.const(0, "int8"))
                float_kernel = R.dequantize(kernel, R.const(0.002, "float32"), R.const(0, "int8"))
                convolved = R.nn.conv2d(float_x, float_kernel, padding=(1, 1))
                quantized = R.clip(R.quantize(convolved, R.const(0.05, "float32"), R.const(0, "int8")), 0, 100)
                pooled = R.nn.avg_pool2d(R.astype(quantized, "int32"), (2, 2), (2, 2))
                y = R.astype(pooled, "int8")
                R.output(y)
            return y

    built = assert_close(Module)
    x = rng.integers(-128, 128, INPUT_SHAPE, np.int8)
    assert describe_difference(compile_and_run(Module, x, "arm/ethos-u55-128"), built.run(x)[0]) is None
    assert built.report["inputs"][0]["scale"] == pytest.approx(0.03)


@pytest.mark.filterwarnings("ignore:Field .type.")
def test_tvm_onnx_frontend_matches_direct_import(tmp_path):
    from tvm.relax.frontend.onnx import from_onnx

    model = convert_tflite_to_onnx(build_residual_network())
    via_tvm = tvm_npu.build(from_onnx(model), nhwc=True)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    direct = tvm_npu.build(tmp_path / "model.onnx", nhwc=True)
    x = rng.integers(-128, 128, direct.graph.inputs[0].shape, np.int8)
    np.testing.assert_array_equal(via_tvm.run(x), direct.run(x))
    assert not via_tvm.report["cpu_ops"]
    assert via_tvm.report["cycles"] == pytest.approx(direct.report["cycles"], rel=0.05)
