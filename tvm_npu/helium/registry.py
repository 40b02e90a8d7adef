"""Maps each operator to the function that configures its Helium kernel."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from relay_patterns.ir.graph import Node
from relay_patterns.ir.operator import Operator


class HeliumKernel(NamedTuple):
    """The body of a C function whose parameters arg0, arg1, ... are the node's inputs, outputs and scratch buffers."""

    template: str
    context: Mapping[str, Any]  # A template also gets `node`, `op`, the first input `x` and the first output `y`.
    instruction_count: float  # An estimate, fitted to the counts that scripts/cpu_kernels.py measures with GCC.


# Takes a node and its operator. It returns None if the kernel would not be exact for the node.
type KernelSelector = Callable[[Node, Any], HeliumKernel | None]

_SELECTORS: dict[str, KernelSelector] = {}


def register_kernel(*operators: type[Operator]) -> Callable[[KernelSelector], KernelSelector]:
    def register_selector(selector: KernelSelector) -> KernelSelector:
        _SELECTORS.update({operator.name: selector for operator in operators})
        return selector

    return register_selector


def select_helium_kernel(node: Node) -> HeliumKernel | None:
    """Return the kernel of `node`, or None if it has only the portable C of its TE definition."""
    selector = _SELECTORS.get(node.op.name)
    return selector(node, node.op) if selector and all(x.size for x in node.inputs + node.outputs) else None
