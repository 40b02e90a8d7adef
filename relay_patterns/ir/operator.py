"""The base class of `qnn` operators, and the rules that decide whether the NPU supports them."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tvm import te, tirx

from relay_patterns.emit.builder import LayerBuilder
from relay_patterns.ir.tensor import Tensor, TensorType
from relay_patterns.shapes import Permutation
from relay_patterns.target import get_current_architecture
from tir_passes.hardware.accelerator import Op
from tir_passes.hardware.architecture import Limits
from tir_passes.ir.views import Array, View
from tir_passes.support.errors import Refusal

OPERATORS: dict[str, type[Operator]] = {}


def to_list[T](results: T | list[T]) -> list[T]:
    """Wrap a single result of an operator method in a list."""
    return results if isinstance(results, list) else [results]


class Reason(NamedTuple):
    """The reason why an operator falls back to the CPU."""

    violation: str
    limit: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.violation}; on the NPU, {self.limit}"


NO_SUCH_OPERATION = Reason(
    "", "there is no such operation", "Replace it with operators from docs/operators.md, or leave it on the CPU."
)


@dataclass(frozen=True)
class Rule:
    """An NPU constraint: its check, and its text for fallback reasons and the docs."""

    limit: str
    remedy: str
    check: Callable[..., Iterable[str]]  # Takes the operator and its arguments; yields each violation.
    applies_to: Callable[[Limits], bool]  # Whether an NPU has this constraint.

    def find_reasons(self, op: Operator, *args: Tensor) -> list[Reason]:
        """Return a `Reason` for each violation on the NPU of the current target."""
        if not self.applies_to(get_current_architecture().limits):
            return []
        return [Reason(violation, self.limit, self.remedy) for violation in self.check(op, *args)]


def define_rule(
    limit: str, remedy: str, applies_to: Callable[[Limits], bool] = lambda _: True
) -> Callable[[Callable[..., Iterable[str]]], Rule]:
    return lambda check: Rule(limit, remedy, check, applies_to)


def require_operation(operation: Op) -> Rule:
    """Return the rule that keeps an operator off each NPU that lacks `operation`."""

    @define_rule(
        NO_SUCH_OPERATION.limit, NO_SUCH_OPERATION.remedy, applies_to=lambda limits: operation not in limits.operations
    )
    def check_operation(op: Operator, *args: Tensor) -> Iterator[str]:
        yield f"operator {op.name}"

    return check_operation


@dataclass(frozen=True)
class Operator(ABC):
    """Subclasses are frozen dataclasses of plain values, which become the Relax call's attributes.

    Arrays (weights, biases, tables) are constant arguments. `class Add(Operator, name="add")` declares `qnn.add`.
    """

    name: ClassVar[str]
    is_view: ClassVar[bool] = False  # A view aliases its argument, so it is free on both processors.
    # These attributes let passes move transpositions and padding across the operator.
    operand_slice: ClassVar[slice] = slice(1)  # The arguments that have the result's axes, unlike tables or weights.
    is_pointwise: ClassVar[bool] = False  # Each result depends on one element of each operand, with broadcasting.

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            cls.name = f"qnn.{name}"
            if cls.name in OPERATORS:  # A Relax call would be read back as the wrong class.
                raise ValueError(f"{cls.name} is already the name of {OPERATORS[cls.name]}")
            OPERATORS[cls.name] = cls

    @abstractmethod
    def infer(self, *args: Any, **unused: Any) -> TensorType | list[TensorType]:
        """Return the result type for `Tensor` arguments. Raise `Refusal` if they are invalid."""

    @abstractmethod
    def compute(self, *args: Any, **unused: Any) -> te.Tensor | list[te.Tensor]:
        """Return the TE definition, which is also the CPU kernel on the host and on the device."""

    def lower(self, builder: LayerBuilder, *args: Any, **unused: Any) -> View | list[View]:
        """Emit NPU layers for `View` arguments that passed every rule. CPU-only operators omit this."""
        raise NotImplementedError

    def infer_result_types(self, *args: Tensor) -> list[TensorType]:
        return to_list(self.infer(*args))

    def permute_axes(self, order: Permutation) -> Operator | None:
        """Return the equivalent operator for operands transposed by `order`, or None if there is none."""
        return self if self.is_pointwise else None

    def get_dropped_axes(self) -> tuple[int, ...]:
        """Return the operand axes that the result lacks. Needed only together with `permute_axes`."""
        return ()

    @classmethod
    def has_lowering(cls) -> bool:
        return cls.lower is not Operator.lower

    @classmethod
    @functools.cache
    def get_rules(cls) -> list[Rule]:
        return [rule for _, rule in inspect.getmembers(cls, lambda member: isinstance(member, Rule))]

    def find_violations(self, *args: Tensor) -> list[Reason]:
        """Return a `Reason` for each violation of a rule, or an empty list if the current target's NPU is exact."""
        return [reason for rule in self.get_rules() for reason in rule.find_reasons(self, *args)]


@dataclass(frozen=True, eq=False)
class OpaqueOperator(Operator):
    """An operator that other code computes. The compiler knows only its result types."""

    name: str  # type: ignore[misc]
    results: tuple[TensorType, ...]

    def infer(self, *args: Tensor) -> list[TensorType]:
        return list(self.results)

    def compute(self, *args: te.Tensor) -> list[te.Tensor]:
        def emit_extern_call(inputs: list[Any], outputs: list[Any]) -> Any:
            return tirx.call_extern("int32", self.name, *(buffer.data for buffer in inputs + outputs))

        shapes, dtypes = (list(column) for column in zip(*self.results, strict=True))
        return to_list(te.extern(shapes, list(args), emit_extern_call, dtype=dtypes))

    def run_on_host(self, arguments: Sequence[Array]) -> list[Array]:
        raise Refusal(f"{self.name} has no kernel on the host, so the model cannot be simulated.")
