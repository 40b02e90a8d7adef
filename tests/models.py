"""Builds small .tflite models and compares their results with the reference.

builder = TfliteBuilder()
x = builder.add_input((1, 8, 8, 4), scale=0.05, zero_point=3)
w = builder.add_weights((6, 3, 3, 4), axis=0)
y = builder.add_op("CONV_2D", [x, w, builder.add_bias(x, w)], builder.add_tensor((1, 8, 8, 6)), strideH=1, strideW=1)
assert_exact(builder.serialize_model(y))
"""

import copy
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

import tvm_npu
from tvm_npu.frontends.tflite import file
from tvm_npu.frontends.tflite.reader import import_tflite
from tvm_npu.reference import run_reference
from tvm_npu.runtime.executor import GraphRunner, generate_random_inputs

_ENUMS = {
    "padding": schema.Padding,
    "fusedActivationFunction": schema.ActivationFunctionType,
    "mode": schema.MirrorPadMode,
    **dict.fromkeys(("outputType", "outType", "inDataType", "outDataType"), schema.TensorType),
}


class TfliteBuilder:
    """Builds a .tflite model. Tensors are indices; options use schema names, and enums may be strings."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()])

    def add_tensor(self, shape, dtype="int8", scale=None, zero_point=0, axis=0, name=None, variable=False):
        """Add a tensor. The default scale of 8-bit and 16-bit types is 0.05; a list of scales is per channel."""
        index = len(self.graph.tensors)
        tensor = schema.TensorT(name=name or f"t{index}", shape=[int(size) for size in shape], isVariable=variable)
        tensor.type = getattr(schema.TensorType, dtype.upper())
        if scale is None and dtype in ("int8", "uint8", "int16"):
            scale = 0.05
        if scale is not None:
            scales = np.atleast_1d(scale).astype(np.float32)
            zero_points = np.broadcast_to(zero_point, scales.shape).astype(np.int64)
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=zero_points, quantizedDimension=axis
            )
        self.graph.tensors.append(tensor)
        return index

    def add_input(self, *args, **kwargs):
        self.graph.inputs.append(self.add_tensor(*args, **kwargs))
        return self.graph.inputs[-1]

    def add_constant(self, data, dtype=None, **quantization):
        """Add a constant. Python integers default to int32, and floats to float32."""
        if dtype is None and not isinstance(data, np.ndarray | np.generic):
            dtype = {"f": "float32", "b": "bool"}.get(np.asarray(data).dtype.kind, "int32")
        data = np.asarray(data, dtype)
        index = self.add_tensor(data.shape, data.dtype.name, **quantization)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(data.tobytes(), np.uint8)))
        return index

    def add_weights(self, shape, dtype="int8", scale=0.005, zero_point=0, axis=None):
        """Add random weights. With `axis`, each channel gets its own scale near `scale`."""
        data = self.rng.integers(max(np.iinfo(dtype).min, -np.iinfo(dtype).max), np.iinfo(dtype).max + 1, shape)
        if axis is not None:
            scale = scale * self.rng.uniform(0.5, 1.5, shape[axis])
        return self.add_constant(data, dtype, scale=scale, zero_point=zero_point, axis=axis or 0)

    def add_bias(self, x, weights, channels=None, dtype="int32", limit=2000):
        """Add a random bias, by default with one value per index of the weights' quantized axis."""
        stored = self.graph.tensors[weights]
        channels = channels or stored.shape[stored.quantization.quantizedDimension]
        scale = self.graph.tensors[x].quantization.scale * stored.quantization.scale
        return self.add_constant(self.rng.integers(-limit, limit + 1, channels), dtype, scale=scale)

    def add_tensor_like(self, x, shape=None):
        """Add a tensor with the type and quantization of `x`."""
        source = self.graph.tensors[x]
        index = self.add_tensor(source.shape if shape is None else shape, file.TYPES[source.type])
        self.graph.tensors[index].quantization = source.quantization
        return index

    def get_shape(self, x):
        return tuple(self.graph.tensors[x].shape)

    def add_op(self, code, inputs, outputs, intermediates=(), custom=None, **options):
        """Add a builtin, or a custom operator with the bytes `custom`, and return `outputs`. An input may be None."""
        builtin_code = getattr(schema.BuiltinOperator, code if custom is None else "CUSTOM")
        operator = schema.OperatorT(
            opcodeIndex=len(self.model.operatorCodes),
            inputs=[-1 if x is None else x for x in inputs],
            outputs=np.atleast_1d(outputs).tolist(),
            intermediates=list(intermediates),
            customOptions=custom and list(custom),
        )
        self.model.operatorCodes.append(
            schema.OperatorCodeT(
                min(builtin_code, 127), None if custom is None else code.encode(), builtinCode=builtin_code
            )
        )
        if table := file.create_default_options(code):
            for key, value in options.items():
                assert hasattr(table, key), f"{code} has the options {list(vars(table))}"
                setattr(table, key, getattr(_ENUMS[key], value) if key in _ENUMS and isinstance(value, str) else value)
            options_type = type(table).__name__.removesuffix("T")
            if hasattr(schema.BuiltinOptions, options_type):
                operator.builtinOptions, operator.builtinOptionsType = (
                    table,
                    getattr(schema.BuiltinOptions, options_type),
                )
            elif hasattr(schema.BuiltinOptions2, options_type):
                operator.builtinOptions2 = table
                operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, options_type)
        self.graph.operators.append(operator)
        return outputs

    def add_custom_op(self, code, inputs, outputs, **options):
        """Add a custom operator whose `options` are stored as a FlexBuffer map."""
        return self.add_op(code, inputs, outputs, custom=flexbuffers.Dumps(options))

    def add_resource_handle(self, name):
        """Add the handle of a resource variable, for READ_VARIABLE and ASSIGN_VARIABLE."""
        return self.add_op("VAR_HANDLE", [], self.add_tensor((), "resource"), container="", sharedName=name)

    def add_subgraph(self, add_body, *arguments):
        """Add a subgraph with inputs like `arguments`, whose outputs `add_body(*inputs)` returns. Return its index."""
        caller, index = self.graph, len(self.model.subgraphs)
        tensors = [copy.copy(caller.tensors[x]) for x in arguments]
        for tensor in tensors:
            tensor.buffer = 0
        self.graph = schema.SubGraphT(tensors=tensors, inputs=list(range(len(tensors))), operators=[])
        self.model.subgraphs.append(self.graph)
        self.graph.outputs = list(add_body(*self.graph.inputs))
        self.graph = caller
        return index

    def initialize_resources(self, **values):
        """Add the CALL_ONCE that assigns the initial `values` of resource variables."""

        def assign_values():
            for name, value in values.items():
                self.add_op("ASSIGN_VARIABLE", [self.add_resource_handle(name), self.add_constant(value)], [])
            return []

        self.add_op("CALL_ONCE", [], [], initSubgraphIndex=self.add_subgraph(assign_values))

    def serialize_model(self, *outputs):
        """Set the graph `outputs`, and return the bytes of the file."""
        self.graph.outputs = list(outputs)
        return file.serialize_model(self.model)


def build_model(model, accelerator="ethos-u55-128", **options):
    """Call `tvm_npu.build` on the bytes of a .tflite file."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.tflite")
        path.write_bytes(model)
        return tvm_npu.build(path, accelerator, **options)


def assert_outputs_equal(actual, expected, label=""):
    """Assert that integer arrays are equal, and float arrays equal within float32 tolerance."""
    for position, (actual_array, expected_array) in enumerate(zip(actual, expected, strict=True)):
        message = f"{label}, output {position}"
        if expected_array.dtype.kind == "f":
            np.testing.assert_allclose(actual_array, expected_array, rtol=1e-5, atol=1e-6, err_msg=message, strict=True)
        else:
            np.testing.assert_array_equal(actual_array, expected_array, err_msg=message, strict=True)


def assert_exact(
    model, accelerator="ethos-u55-128", on_npu=True, cpu=True, inputs=None, runs=2, engine=None, **options
):
    """Compare the reference with the TE definitions (if `cpu`) and the compiled model, and return the build.

    `on_npu=True` requires every operator to be offloaded, False requires a CPU fallback, and None allows either.
    `accelerator=None` skips compilation. `inputs` holds the arrays of one run and replaces `runs` random runs. `engine`
    selects `reference.MICRO` or `reference.LITERT`.
    """
    graph = import_tflite(model)
    feeds = [inputs] if inputs is not None else generate_random_inputs(graph.inputs, runs, seed=0)
    expected = run_reference(model, feeds, engine=engine)
    runners = {"TE definitions": GraphRunner(graph)} if cpu else {}
    built = accelerator and build_model(model, accelerator, **options)
    if built:
        cpu_ops = built.report["cpu_ops"]
        assert on_npu is None or on_npu == (not cpu_ops), f"on the CPU: {cpu_ops}"
        runners[accelerator] = built
    for label, runner in runners.items():
        for run_index, (feed, result) in enumerate(zip(feeds, expected, strict=True)):
            assert_outputs_equal(runner.run(*feed), result.outputs, f"{label}, run {run_index}")
    return built
