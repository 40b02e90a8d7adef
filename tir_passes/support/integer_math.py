"""Ceiling division and alignment, for integers and integer arrays."""

from typing import Any


def ceil_div(value: Any, divisor: Any) -> Any:
    return -(-value // divisor)


def round_up(value: Any, multiple: Any) -> Any:
    return -(-value // multiple) * multiple
