"""Build small ONNX models, and compare them with ONNX Runtime.

m = OnnxModelBuilder()
y = m.add_op("Conv", m.add_input((1, 4, 8, 8)), m.add_weights((6, 4, 3, 3)), pads=[1, 1, 1, 1])
assert_close(m.build_model(m.add_quantize(y)), tmp_path)
"""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tvm_npu
from tvm_npu.verification import verify


class OnnxModelBuilder:
    """Builds an ONNX model. Tensors are identified by name."""

    def __init__(self, opset=21, dtype="int8", seed=0):
        self.rng, self.opset, self.dtype = np.random.default_rng(seed), opset, dtype
        self.nodes, self.constants, self.inputs, self.samples = [], [], [], {}

    def add_raw_input(self, shape, dtype):
        name = f"input{len(self.inputs)}"
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        sizes = [size if isinstance(size, int) else 1 for size in shape]
        self.samples[name] = (
            self.rng.uniform(-1, 1, sizes).astype(dtype) if dtype == "float32" else self.generate_integers(sizes, dtype)
        )
        return name

    def generate_integers(self, shape, dtype):
        return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    def add_input(self, shape, scale=0.031, zero_point=7, dtype=None):
        """Add an integer input, and dequantize it. `zero_point` is relative to the midpoint of `dtype`."""
        dtype = dtype or self.dtype
        zero_point = np.array(zero_point + 128 * (dtype == "uint8"), dtype)
        return self.add_op("DequantizeLinear", self.add_raw_input(shape, dtype), np.float32(scale), zero_point)

    def add_weights(self, shape, axis=0, dtype="int8"):
        """Add dequantized random weights, with per-channel scales on `axis`, or one scale if it is None."""
        scale_shape = () if axis is None else shape[axis]
        scales = self.rng.uniform(0.002, 0.01, scale_shape).astype(np.float32)
        zero_points = (
            np.zeros(scale_shape, dtype) if dtype == "int8" else self.rng.integers(100, 150, scale_shape).astype(dtype)
        )
        return self.add_op(
            "DequantizeLinear", self.generate_integers(shape, dtype), scales, zero_points, axis=axis or 0
        )

    def generate_floats(self, *shape, low=-1):
        return self.rng.uniform(low, 1, shape).astype(np.float32)

    def add_op(self, code, *inputs, outputs=1, domain="", **attributes):
        """Add a node. Inputs that are not strings become constants."""
        names = [x if isinstance(x, str) else self.add_constant(x) for x in inputs]
        results = [f"{code}{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(code, names, results, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def add_constant(self, value):
        array = np.float32(value) if isinstance(value, float) else value
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def calibrate_tensor(self, x, dtype=None):
        """Return the scale and zero point that cover the sampled range of the float tensor `x`."""
        dtype = dtype or self.dtype
        [values] = run_onnx_runtime(self.build_model(x), self.samples)
        low, high, limits = min(values.min(), 0), max(values.max(), 0), np.iinfo(dtype)
        if dtype == "int16":
            return np.float32(max(high, -low) / limits.max), np.int16(0)
        scale = np.float32((high - low) / 255)
        return scale, np.array(limits.min - round(low / scale), dtype)

    def add_quantize(self, x, dtype=None):
        return self.add_op("QuantizeLinear", x, *self.calibrate_tensor(x, dtype))

    def add_qdq_pair(self, x):
        """Quantize `x` with calibrated parameters, and dequantize it."""
        parameters = self.calibrate_tensor(x)
        return self.add_op("DequantizeLinear", self.add_op("QuantizeLinear", x, *parameters), *parameters)

    def build_model(self, *outputs):
        declared = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, declared, self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def run_onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def save_model(model, directory):
    path = directory / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def assert_close(model, directory, on_npu=True, **options):
    """Assert that each operator is within 1 LSB of ONNX Runtime, and the simulator matches the CPU kernels."""
    path = save_model(model, directory)
    built = tvm_npu.build(path, **options)
    result = verify(built, path, count=2)
    assert result.is_exact, str(result)
    assert not (on_npu and built.report["cpu_ops"]), built.report["cpu_ops"]
    return built
