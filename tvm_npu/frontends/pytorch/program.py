"""An exported PyTorch program as plain Python values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from relay_patterns.ir.tensor import TensorType
from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal

SUPPORTED_DTYPES = ("bool", "int8", "uint8", "int16", "int32", "int64", "float32")
_BUILTIN_NAMESPACES = ("aten", "dim_order_ops", "prims", "quantized_decomposed")
# These arguments change no value. The result type of each call is declared, which makes `dtype` redundant.
_IGNORED_ARGUMENTS = frozenset(
    """copy cudnn_enable cudnn_enabled device dim_order dtype half_to_float implicit layout memory_format momentum
    non_blocking out_dtype padding_idx path pin_memory scale_grad_by_freq sparse sparse_grad""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Value:
    """An argument that refers to a tensor."""

    name: str


@dataclass(frozen=True, eq=False)
class Call:
    operator: str  # Without its overload, and without a built-in namespace: "conv2d".
    arguments: Mapping[str, Any]  # By schema name, with `self` renamed to `input`. Defaults may be absent.
    outputs: tuple[str, ...]
    module: str = ""  # The path of the innermost module, such as "features.0".

    @property
    def operands(self) -> list[str]:
        names: list[str] = []
        self.map_arguments(names.append)
        return names

    def map_arguments(self, function: Callable[[str], Any]) -> dict[str, Any]:
        """Return the arguments, with each `Value` replaced by `function` of its name."""

        def map_argument(argument: Any) -> Any:
            if isinstance(argument, list):
                return [map_argument(item) for item in argument]
            return function(argument.name) if isinstance(argument, Value) else argument

        return {name: map_argument(argument) for name, argument in self.arguments.items()}


@dataclass(frozen=True)
class AtenProgram:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    calls: tuple[Call, ...]
    constants: Mapping[str, Array]  # Parameters, buffers and tensor constants.
    types: Mapping[str, TensorType]
    states: Mapping[str, str] = field(default_factory=dict)  # The final value of each buffer that a run updates.


def make_call(namespace: str, name: str, arguments: Mapping[str, Any], outputs: list[str], module: str) -> Call:
    relevant = {"input" if key == "self" else key: x for key, x in arguments.items() if key not in _IGNORED_ARGUMENTS}
    return Call(name if namespace in _BUILTIN_NAMESPACES else f"{namespace}.{name}", relevant, tuple(outputs), module)


def make_dynamic_shape_refusal(name: str) -> Refusal:
    return Refusal(
        f"The shape of {name!r} is dynamic. Call torch.export.export without dynamic_shapes, "
        "and remove operators whose result size depends on the data."
    )
