"""The argument type of the TFLite converters, and their registries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from relay_patterns import limits
from relay_patterns.ir.fixed_point import get_activation_range
from relay_patterns.ir.graph import GraphBuilder
from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Quantization, Tensor
from relay_patterns.ops.layout import Reshape
from relay_patterns.qdq.builder import QdqBuilder
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.common import ConverterRegistry, require_constant
from tvm_npu.frontends.tflite import file
from tvm_npu.frontends.tflite.custom_operators import parse_options

_ACTIVATION_NAMES = file.get_enum_names(schema.ActivationFunctionType)


@dataclass
class TfliteOp:
    """A TFLite operator with decoded operands, as passed to its converter."""

    code: str
    inputs: list[Any]  # Each is a Tensor, or None for an omitted optional input.
    outputs: list[Tensor]  # The output tensors that the file declares.
    intermediates: list[Tensor]
    options: Any  # The schema options object, or raw bytes for a custom operator.
    graph: GraphBuilder
    schema_inputs: list[Any]  # The schema tensor of each input.
    read_variable: Callable[[str, Tensor], Tensor]  # Takes the name and the type of a state of this operator.
    # The key is the position of a variable tensor among the inputs, or the name of a state of this operator.
    variable_updates: dict[int | str, Tensor] = field(default_factory=dict)

    def get_scales(self, index: int) -> Array:
        """Return the float32 scales of input `index`: one per tensor or one per channel."""
        return file.get_scales(self.schema_inputs[index])

    def get_zero_points(self, index: int) -> Array:
        return file.get_zero_points(self.schema_inputs[index])

    def get_quantized_axis(self, index: int) -> int:
        return int(self.schema_inputs[index].quantization.quantizedDimension)

    @property
    def fused_activation(self) -> str:
        return _ACTIVATION_NAMES[getattr(self.options, "fusedActivationFunction", schema.ActivationFunctionType.NONE)]

    def get_output_clamp(self) -> tuple[int, int]:
        """Return the integer range of the output under the fused activation."""
        output = self.outputs[0]
        return get_activation_range(self.fused_activation, output.quantization, output.dtype)

    @cached_property
    def builder(self) -> QdqBuilder:
        """Adds nodes through the builders that the other frontends share."""
        return QdqBuilder(self.graph.nodes).set_name(self.outputs[0].name)

    def get_constant_input(self, index: int) -> Any:
        """Return input `index`, which determines the output shape, as Python numbers."""
        return require_constant(self.inputs[index], "Export it with constant sizes and axes.").tolist()

    def add_node(self, operator: Operator, *args: Tensor) -> Tensor:
        """Add a node with the name and quantization of the first output."""
        return self.graph.apply_op(
            operator, *args, name=self.outputs[0].name, quantization=self.outputs[0].quantization
        )

    def update_variable(self, index: int, value: Tensor) -> None:
        """Set the next value of the variable tensor at input `index`."""
        self.variable_updates[index] = value

    def read_state(
        self, name: str, shape: tuple[int, ...], dtype: str, quantization: Quantization | None = None
    ) -> Tensor:
        """Return a state that TFLite-Micro keeps inside the kernel. It starts at 0, or at the zero point of int8."""
        declared = Tensor(f"{self.outputs[0].name}/{name}", shape, dtype, quantization if dtype == "int8" else None)
        limits.check_shape(declared.name, shape)
        return self.read_variable(name, declared)

    def write_state(self, name: str, value: Tensor) -> None:
        next_name = f"{self.outputs[0].name}/next_{name}"
        self.variable_updates[name] = self.graph.apply_op(Reshape(value.shape), value, name=next_name)

    def get_option(self, name: str, low: int = -(1 << 31), high: int = (1 << 31) - 1) -> int:
        """Return the integer option `name` of a custom operator, which must be from `low` to `high`."""
        value = int(parse_options(self.options)[name])
        if not low <= value <= high:
            raise Refusal(f"Its option {name} is {value}. Export it with a value from {low} to {high}.")
        return value

    def check_input_dtypes(self, *dtypes: str) -> None:
        for x in self.inputs:
            if x.dtype not in dtypes:
                raise Refusal(f"There is no kernel for it on {x.dtype} tensors. Give it {' or '.join(dtypes)}.")


Converter = Callable[[TfliteOp], Tensor | Sequence[Tensor]]
CONVERTERS = ConverterRegistry[Converter]()
FLOAT_CONVERTERS = ConverterRegistry[Converter]()  # These apply if any input or output is float.
register_converter, register_float_converter = CONVERTERS.register_codes, FLOAT_CONVERTERS.register_codes
_ANY_DTYPE_CODES = frozenset(  # These operators use one converter for all dtypes.
    """BATCH_TO_SPACE_ND BROADCAST_ARGS BROADCAST_TO CONCATENATION CUMSUM DEPTH_TO_SPACE DYNAMIC_UPDATE_SLICE
    EMBEDDING_LOOKUP EXPAND_DIMS FILL GATHER GATHER_ND MIRROR_PAD ONE_HOT PACK PAD PADV2 RANGE RANK RESHAPE
    RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SHAPE SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE
    STRIDED_SLICE TILE TOPK_V2 TRANSPOSE UNPACK WHERE ZEROS_LIKE""".split()  # noqa: SIM905
)


def select_converter(op: TfliteOp) -> Converter:
    is_uint64_supported = op.code in _ANY_DTYPE_CODES or op.code.startswith("Signal")
    if not is_uint64_supported and any(tensor and tensor.dtype == "uint64" for tensor in (*op.inputs, *op.outputs)):
        raise Refusal("There is no kernel for it on uint64 tensors. Export it with int64 or a narrower type.")
    has_float_operand = any(tensor and tensor.dtype.startswith("float") for tensor in (*op.inputs, *op.outputs))
    converters = FLOAT_CONVERTERS if has_float_operand and op.code not in _ANY_DTYPE_CODES else CONVERTERS
    if op.code not in converters:
        kind, remedy = ("float", "Quantize it") if has_float_operand else ("integer", "Leave it in float32")
        raise Refusal(f"There is no kernel for it on {kind} tensors. {remedy}, or replace it.")
    return converters[op.code]
