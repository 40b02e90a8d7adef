"""Build small TOSA models, and compare them with TOSA's reference model."""

import numpy as np
import tosa_tools.tosa_serializer as ts

import tvm_npu
from relay_patterns.dialect import to_relax
from relay_patterns.ir.fixed_point import quantize_scale
from tests.models import assert_outputs_equal
from tvm_npu.frontends.tosa.reader import import_tosa
from tvm_npu.reference.tosa import run_reference
from tvm_npu.runtime.executor import GraphRunner, generate_random_inputs

_TYPES = {"float32": "FP32", "float16": "FP16", "int64": "INT48"}
_ATTRIBUTES = {name.removesuffix("Attribute").upper(): name for name in dir(ts.TosaSerializerAttribute)}
PROPAGATE = ts.NanPropagationMode.PROPAGATE


def to_tosa_dtype(dtype):
    return getattr(ts.DType, _TYPES.get(dtype, dtype.upper()))


class TosaModelBuilder:
    """Builds a TOSA model. Tensors are identified by name, and attributes are positional in schema order."""

    def __init__(self, seed=0, **version):
        self.rng = np.random.default_rng(seed)
        self.file = ts.TosaSerializer("", **version)
        self.region = self.file.currRegion
        self.block = self.region.currBasicBlock
        self.shapes, self.types = {}, {}

    def _declare_tensor(self, shape, dtype):
        name = f"t{len(self.shapes)}"
        self.shapes[name], self.types[name] = tuple(shape), dtype
        return name

    def add_input(self, shape, dtype="int8"):
        name = self._declare_tensor(shape, dtype)
        self.block.addTensor(name, shape, to_tosa_dtype(dtype))
        self.block.addInput(name)
        return name

    def add_constant(self, values, dtype="int32"):
        values = np.asarray(values, "int8" if dtype == "int4" else dtype)
        return self.region.addConst(
            values.shape, to_tosa_dtype(dtype), values, self._declare_tensor(values.shape, dtype)
        ).name

    def add_random_constant(self, shape, dtype="int8", limit=127):
        return self.add_constant(self.rng.integers(-limit, limit + 1, shape), dtype)

    def add_scalar(self, value, like, dtype=None):
        return self.add_constant(np.full([1] * len(self.shapes[like]), value), dtype or self.types[like])

    def add_shape(self, *values):
        return self.region.addConst(
            [len(values)], ts.DType.SHAPE, np.array(values), self._declare_tensor((), "shape")
        ).name

    def add_op(self, code, inputs, *attributes, shape=None, dtype=None):
        """Add an operator. By default the result has the first input's dtype and the inputs' broadcast shape."""
        if shape is None:
            shape = np.broadcast_shapes(*(self.shapes[x] for x in inputs))
        name = self._declare_tensor(shape, dtype or self.types[inputs[0]])
        self.block.addTensor(name, shape, to_tosa_dtype(self.types[name]))
        self.add_operator(code, inputs, [name], *attributes)
        return name

    def add_operator(self, code, inputs, outputs, *attributes):
        """Add an operator whose `outputs` are already declared."""
        table = ts.TosaSerializerAttribute()
        getattr(table, _ATTRIBUTES[code.replace("_", "")])(*attributes)
        self.block.addOperator(getattr(ts.Op, code), inputs, outputs, table)

    def add_tensor_like(self, x, **options):
        name = self._declare_tensor(self.shapes[x], self.types[x])
        self.block.addTensor(name, self.shapes[x], to_tosa_dtype(self.types[x]), **options)
        return name

    def add_shape_op(self, code, inputs, *attributes, rank=1):
        name = self._declare_tensor((), "shape")
        self.block.addShape(name, rank)
        self.add_operator(code, inputs, [name], *attributes)
        return name

    def add_block(self, name, add_body, *arguments):
        """Add a region with inputs like `arguments`, whose outputs `add_body(*inputs)` returns. Return `name`."""
        caller, caller_region = self.block, self.region
        self.file.startRegion(name)
        self.region = self.file.currRegion
        self.region.addBasicBlock(name)
        self.block = self.region.currBasicBlock
        for output in add_body(*(self.add_input(self.shapes[x], self.types[x]) for x in arguments)):
            self.block.addOutput(output)
        self.block, self.region = caller, caller_region
        return name

    def add_rescale(self, x, factors, dtype="int8", zero_points=(0, 0), rounding="DOUBLE", unsigned=(False, False)):
        bits = 15 if self.types[x] == "int64" else 31
        multiplier, shift = np.array([quantize_scale(factor, bits) for factor in np.ravel(factors)]).T
        scales = self.add_constant(multiplier, f"int{bits + 1}"), self.add_constant(shift, "int8")
        zero_point_inputs = [
            self.add_constant(np.array([zero_point]).astype(tensor_dtype), tensor_dtype)
            for zero_point, tensor_dtype in zip(zero_points, (self.types[x], dtype), strict=True)
        ]
        mode = getattr(ts.RoundingMode, f"{'SINGLE' if bits == 15 else rounding}_ROUND")
        attributes = bits == 31, mode, len(shift) > 1, *unsigned
        return self.add_op("RESCALE", [x, *scales, *zero_point_inputs], *attributes, shape=self.shapes[x], dtype=dtype)

    def widen_to_int32(self, x, zero_point=0, factor=1, **options):
        return self.add_rescale(x, factor, "int32", (zero_point, 0), **options)

    def add_clamp(self, x, low, high):
        return self.add_op(
            "CLAMP", [x], *(list(np.array(limit, self.types[x]).tobytes()) for limit in (low, high)), PROPAGATE
        )

    def add_multiply(self, a, b, shift=0):
        dtype = "float32" if self.types[a] == "float32" else "int32"
        return self.add_op("MUL", [a, b, self.add_constant([shift], "int8")], dtype=dtype)

    def add_reshape(self, x, *shape):
        return self.add_op("RESHAPE", [x, self.add_shape(*shape)], shape=shape)

    def add_reduction(self, code, x, axis):
        shape = [1 if a == axis else size for a, size in enumerate(self.shapes[x])]
        return self.add_op(code, [x], axis, *[PROPAGATE] * (code in ("REDUCE_MAX", "REDUCE_MIN")), shape=shape)

    def add_convolution(self, code, x, weights, shape, *window, zero_points=(0, 0)):
        dtype = "int64" if self.types[x] == "int16" else "int32"
        zero_point_inputs = [
            self.add_constant([zero_point], self.types[operand])
            for zero_point, operand in zip(zero_points, (x, weights), strict=True)
        ]
        inputs = [x, weights, self.add_random_constant(shape[-1:], dtype, 2000), *zero_point_inputs]
        return self.add_op(code, inputs, *window, False, to_tosa_dtype(dtype), shape=shape, dtype=dtype)

    def serialize_model(self, *outputs):
        for name in outputs:
            self.block.addOutput(name)
        return self.file.serialize()


def assert_exact(data, expected_ops=None, on_npu=True, inputs=None, accelerator="ethos-u55-128"):
    """Compare the CPU kernels and the compiled model with the reference. `expected_ops` omits views."""
    graph = import_tosa(data)
    if expected_ops is not None:
        actual_ops = [node.op.name.removeprefix("qnn.") for node in graph.nodes if not node.op.is_view]
        assert actual_ops == expected_ops, actual_ops
    runs = [inputs] if inputs else generate_random_inputs(graph.inputs, 2, seed=0)
    runner, built = GraphRunner(graph), tvm_npu.build(to_relax(graph), accelerator)
    assert not (on_npu and built.report["cpu_ops"]), built.report["cpu_ops"]
    for feed, expected in zip(runs, run_reference(data, runs), strict=True):
        assert_outputs_equal(runner.run(*feed), expected.outputs, "CPU definitions")
        assert_outputs_equal(built.run(*feed), expected.outputs, "compiled")
    return built
