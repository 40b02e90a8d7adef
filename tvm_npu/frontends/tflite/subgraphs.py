"""The references between the subgraphs of a TFLite model."""

from collections.abc import Callable
from typing import Any

# Besides these, every option whose name ends in `SubgraphIndex` is a reference.
_OTHER_REFERENCE_OPTIONS = ("subgraph", "branchSubgraphIndices", "calledComputations")


def replace_callees(operator: Any, get_new_index: Callable[[int], int]) -> None:
    """Replace the index of each subgraph that `operator` calls."""
    for options, name in _find_reference_options(operator):
        value = getattr(options, name)
        setattr(options, name, get_new_index(value) if isinstance(value, int) else [*map(get_new_index, value)])


def get_callees(operator: Any) -> list[int]:
    """Return the indices of the subgraphs that `operator` calls, such as the condition and body of a WHILE."""
    values = (getattr(options, name) for options, name in _find_reference_options(operator))
    return [int(index) for value in values for index in ([value] if isinstance(value, int) else value)]


def get_entry_points(model: Any) -> list[int]:
    """Return the indices of the subgraphs that an application can invoke: those that no operator calls."""
    called = {index for subgraph in model.subgraphs for op in subgraph.operators for index in get_callees(op)}
    exported = {0, *(definition.subgraphIndex for definition in model.signatureDefs or ())}
    return [index for index in range(len(model.subgraphs)) if index in exported or index not in called]


def _find_reference_options(operator: Any) -> list[tuple[Any, str]]:
    return [
        (options, name)
        for options in (operator.builtinOptions, operator.builtinOptions2)
        for name, value in getattr(options, "__dict__", {}).items()
        if value is not None and (name.endswith("SubgraphIndex") or name in _OTHER_REFERENCE_OPTIONS)
    ]
