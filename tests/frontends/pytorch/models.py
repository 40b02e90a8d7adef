"""Build small `.pt2` archives without torch.

m = Pt2Builder()
y = m.add_call("conv2d", m.add_input((1, 4, 8, 8)), weight=m.add_weights((6, 4, 3, 3)), shape=(1, 6, 6, 6))
assert_close(m.serialize_model(m.add_qdq_pair(y)), tmp_path)
"""

import io
import json
import zipfile

import numpy as np

import tvm_npu
from tvm_npu.frontends.pytorch.file import DTYPE_NAMES
from tvm_npu.frontends.pytorch.program import Value, make_call
from tvm_npu.reference.aten import KERNELS
from tvm_npu.verification import verify

DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}
CONVERSIONS = {"qnn.quantize_to_even", "qnn.dequantize"}


def pack_archive(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in members.items():
            archive.writestr(zipfile.ZipInfo(f"model/{path}"), content)
    return buffer.getvalue()


def unpack_archive(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {path.removeprefix("model/"): archive.read(path) for path in archive.namelist()}


def _encode_meta(array):
    sizes, strides = ([{"as_int": x} for x in xs] for xs in (array.shape, [x // array.itemsize for x in array.strides]))
    return {"dtype": DTYPE_CODES[array.dtype.name], "sizes": sizes, "strides": strides, "storage_offset": {"as_int": 0}}


def _encode_argument(value):
    match value:
        case Value(name):
            return {"as_tensor": {"name": name}}
        case list() if any(isinstance(item, Value) for item in value):
            return {"as_optional_tensors": [_encode_argument(item) for item in value]}
        case list():
            return {"as_floats" if value and isinstance(value[0], float) else "as_ints": value}
        case None:
            return {"as_none": True}
    return {"as_string" if isinstance(value, str) else f"as_{type(value).__name__}": value}


class Pt2Builder:
    """Builds a program, and evaluates it on one sample to obtain shapes and quantization ranges."""

    def __init__(self, dtype="int8", seed=0):
        self.rng, self.dtype, self.module = np.random.default_rng(seed), dtype, ""
        self.nodes, self.inputs, self.constants, self.samples = [], [], [], {}

    def _add_value(self, prefix, sample):
        name = f"{prefix}_{len(self.samples)}"
        self.samples[name] = np.array(sample, order="C")
        return Value(name)

    def add_raw_input(self, sample):
        self.inputs.append(self._add_value("input", sample))
        return self.inputs[-1]

    def add_input(self, shape):
        """Add a float input in [-1, 1], which is the range of `verify`, and quantize and dequantize it."""
        return self.add_qdq_pair(self.add_raw_input(self.rng.uniform(-1, 1, shape).astype(np.float32)))

    def add_constant(self, values):
        self.constants.append(self._add_value("buffer", values))
        return self.constants[-1]

    def add_floats(self, *shape, low=-1):
        return self.add_constant(self.rng.uniform(low, 1, shape).astype(np.float32))

    def add_weights(self, shape, axis=0):
        return self.add_call(
            "dequantize_per_channel",
            self.add_constant(self.rng.integers(-127, 128, shape, np.int8)),
            scales=self.add_constant(self.rng.uniform(0.002, 0.01, shape[axis])),
            zero_points=self.add_constant(np.zeros(shape[axis], np.int64)),
            **{"axis": axis, "quant_min": -127, "quant_max": 127},
        )

    def add_call(self, operator, input=None, /, *, shape=None, dtype="float32", **arguments):
        """Add a call, and return its result or results. `shape` is needed if the reference kernel reads it."""
        arguments = arguments if input is None else {"self": input, **arguments}
        call = make_call("aten", operator, arguments, [], "")
        kernel = KERNELS.get(operator) or KERNELS.get(operator.removesuffix("_").removesuffix("_copy"))
        with np.errstate(all="ignore"):
            samples = kernel(shape, **call.map_arguments(self.samples.get)) if kernel else self.samples[input.name]
        is_list = isinstance(samples, list)
        arrays = [np.asarray(x) for x in (samples if is_list else [samples])]
        results = [self._add_value(operator, x.astype(dtype) if x.dtype.kind == "f" else x) for x in arrays]
        namespace = "quantized_decomposed" if "quantize" in operator or "qparams" in operator else "aten"
        self.nodes.append(
            {
                "target": f"torch.ops.{namespace}.{operator}.default",
                "inputs": [{"name": name, "arg": _encode_argument(value)} for name, value in arguments.items()],
                "outputs": [_encode_argument(result) for result in results],
                "metadata": {"nn_module_stack": f"L__self__,,Model;key,{self.module},Layer"},
            }
        )
        return results if is_list else results[0]

    def add_qdq_pair(self, x, **overrides):
        """Quantize `x` with calibrated parameters, and dequantize it."""
        values = self.samples[x.name][np.isfinite(self.samples[x.name])]
        low, high, limits = min(float(values.min()), 0), max(float(values.max()), 1e-3), np.iinfo(self.dtype)
        if self.dtype == "int16":
            parameters = {"scale": max(high, -low) / limits.max, "zero_point": 0, "quant_min": -limits.max}
        else:
            scale = (high - low) / 255
            parameters = {"scale": scale, "zero_point": limits.min - round(low / scale), "quant_min": limits.min}
        parameters |= {"scale": float(np.float32(parameters["scale"])), "quant_max": limits.max} | overrides
        quantized = self.add_call("quantize_per_tensor", x, dtype=self.dtype, **parameters)
        return self.add_call("dequantize_per_tensor", quantized, **parameters)

    def serialize_model(self, *outputs):
        input_specs = [{"buffer": {"arg": {"name": x.name}, "buffer_name": x.name}} for x in self.constants]
        signature = {
            "input_specs": input_specs + [{"user_input": {"arg": _encode_argument(x)}} for x in self.inputs],
            "output_specs": [{"user_output": {"arg": _encode_argument(x)}} for x in outputs],
        }
        metas = {name: _encode_meta(sample) for name, sample in self.samples.items()}
        graph_module = {"graph": {"nodes": self.nodes, "tensor_values": metas}, "signature": signature}
        config = {
            x.name: {"path_name": x.name, "use_pickle": False, "tensor_meta": metas[x.name]} for x in self.constants
        }
        return pack_archive(
            {
                "archive_format": "pt2",
                "byteorder": "little",
                "models/model.json": json.dumps({"schema_version": {"major": 8}, "graph_module": graph_module}),
                "data/weights/model_weights_config.json": json.dumps({"config": config}),
                "data/constants/model_constants_config.json": json.dumps({"config": {}}),
                **{f"data/weights/{x.name}": self.samples[x.name].tobytes() for x in self.constants},
            }
        )


def build_conv_model():
    m = Pt2Builder()
    x, m.module = m.add_input((1, 3, 6, 5)), "stem.conv"
    y = m.add_call("conv2d", x, weight=m.add_weights((4, 3, 3, 3)), bias=m.add_floats(4), shape=(1, 4, 4, 3))
    m.module = "stem.relu"
    return m.serialize_model(m.add_qdq_pair(m.add_call("relu_", y), zero_point=-15))


def save_model(data, directory):
    path = directory / "model.pt2"
    path.write_bytes(data)
    return path


def assert_close(data, directory, on_npu=True, **options):
    """Assert that each operator is within 1 LSB of the float program, and the simulator matches the CPU kernels."""
    path = save_model(data, directory)
    built = tvm_npu.build(path, **options)
    result = verify(built, path, count=2)
    assert result.is_exact, str(result)
    assert not (on_npu and {op["op"] for op in built.report["cpu_ops"]} - CONVERSIONS), built.report["cpu_ops"]
    return built
