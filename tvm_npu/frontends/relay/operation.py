"""The argument type of the Relay converters, and their registry."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relay_patterns.ir.operator import Operator
from relay_patterns.ir.tensor import Tensor
from relay_patterns.ops.layout import Reshape, Transpose
from relay_patterns.qdq.builder import QdqBuilder
from relay_patterns.shapes import align_to_axis, resolve_shape
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tvm_npu.frontends.chains.fusing_builder import FusingBuilder
from tvm_npu.frontends.common import ConverterRegistry, require_constant
from tvm_npu.frontends.relay.file import ObjectRef

Value = Tensor | list[Tensor]
_DYNAMIC_PREFIX = "dyn."
# The attributes that each operator's `dyn.` form takes as arguments, by position. They must fold to constants.
DYNAMIC_ATTRIBUTES = {
    "broadcast_to": {1: "shape"},
    "expand_dims": {1: "axis"},
    "full": {1: "shape"},
    "image.resize2d": {1: "size"},
    "nn.pad": {1: "pad_width"},
    "one_hot": {3: "depth"},
    "ones": {0: "shape"},
    "reshape": {1: "newshape"},
    "squeeze": {1: "axis"},
    "strided_slice": {1: "begin", 2: "end", 3: "strides"},
    "tile": {1: "reps"},
    "topk": {1: "k"},
    "zeros": {0: "shape"},
}


def get_static_code(call: ObjectRef) -> str:
    """Return the name of the operator of `call`, or that of its static form."""
    code = call["op"].text
    return static_code if (static_code := code.removeprefix(_DYNAMIC_PREFIX)) in DYNAMIC_ATTRIBUTES else code


@dataclass
class RelayOp:
    """A Relay call. Both builders append to one graph: `graph` fuses integer operators, `qdq` float ones."""

    call: ObjectRef
    values: Mapping[ObjectRef, Any]  # The `Value` of each converted expression.
    graph: FusingBuilder
    qdq: QdqBuilder
    definitions: Mapping[ObjectRef, ObjectRef]  # The expression that each `let` variable stands for.

    @property
    def code(self) -> str:
        return get_static_code(self.call)

    @property
    def inputs(self) -> list[Any]:
        attribute_positions = self._get_dynamic_attributes()
        arguments = enumerate(self.call["args"].elements)
        return [self.values[argument] for position, argument in arguments if position not in attribute_positions]

    def _get_dynamic_attributes(self) -> Mapping[int, str]:
        return DYNAMIC_ATTRIBUTES[self.code] if self.call["op"].text != self.code else {}

    def _find_dynamic_attr(self, name: str) -> Array | None:
        for position, attribute_name in self._get_dynamic_attributes().items():
            if attribute_name == name:
                return require_constant(self.values[self.call["args"].elements[position]], "Fix the module's shapes.")
        return None

    @property
    def x(self) -> Tensor:
        first: Tensor = self.inputs[0]
        return first

    def match_producer(self, *codes: str) -> RelayOp | None:
        """Return the call that produces the first argument, if its operator is in `codes`."""
        argument = self.call["args"].elements[0]
        producer = replace(self, call=self.definitions.get(argument, argument))
        return producer if producer.call.type_key == "relay.Call" and producer.code in codes else None

    def get_string_attr(self, name: str) -> str:
        """Return the attribute `name`, which is serialized inline like int and float attributes."""
        return self.call["attrs"].get_literal(name)

    def get_int_attr(self, name: str) -> int:
        value = self._find_dynamic_attr(name)
        return int(self.call["attrs"].get_literal(name, "0") if value is None else value.item())

    def get_dtype_attr(self) -> str:
        """Return the attribute `dtype`, or an empty string if it is unset."""
        dtype = self.call["attrs"].get_literal("dtype", "")
        return "" if dtype in ("", "void") else np.dtype(dtype).name

    def get_float_attr(self, name: str) -> float:
        return float(self.get_string_attr(name))

    def get_object_attr(self, name: str) -> Any:
        """Return the attribute `name`, which is serialized as an object: an integer, a list or None."""
        value = self._find_dynamic_attr(name)
        return self.call["attrs"][name].value if value is None else value.tolist()

    def get_text_attr(self, name: str) -> str:
        """Return a string attribute, such as a layout, that is inline or an object depending on the TVM release."""
        literal = self.get_string_attr(name)
        return self.call["attrs"][name].text if literal.isdecimal() else literal

    def normalize_axis(self, axis: int) -> int:
        return self.x.normalize_axis(axis)

    def get_constant_input(self, index: int) -> Array:
        return get_constant_data(self.inputs[index])

    def emit_op(self, operator: Operator, *args: Tensor) -> Tensor:
        if any(x.dtype == "float32" for x in args):
            return self.qdq.apply_op(operator, *args)
        return self.graph.emit_op(operator, *args)

    def emit_reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return self.emit_op(Reshape(resolve_shape(shape, x.size)), x)

    def transform_layout(self, x: Tensor, source_layout: str, target_layout: str) -> Tensor:
        """Transpose `x` from `source_layout` to `target_layout`."""
        if sorted(source_layout) != sorted(target_layout):
            raise Refusal(
                f"The layout {source_layout} is not supported. Save the module before `AlterOpLayout`, "
                f"as {target_layout}."
            )
        return (
            x
            if source_layout == target_layout
            else self.emit_op(Transpose(tuple(map(source_layout.index, target_layout))), x)
        )

    def broadcast_along_axis(self, values: Array, axis: int) -> Array:
        """Reshape scalar or per-`axis` `values` to broadcast against the first argument."""
        return align_to_axis(values, axis, len(self.x.shape))


def get_constant_data(x: Tensor) -> Array:
    return require_constant(x, "Bind the module's parameters before saving it.")


CONVERTERS = ConverterRegistry[Callable[[RelayOp], Value]]()
register_converter = CONVERTERS.register_codes
