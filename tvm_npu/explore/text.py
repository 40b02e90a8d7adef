"""Formats names and numbers for display."""

import re
from typing import Any

from rich.cells import cell_len, set_cell_size

from relay_patterns.ir.tensor import Tensor

_FLOAT_FORMATS = {  # By column key.
    **dict.fromkeys(("share", "utilization"), ".1%"),
    **dict.fromkeys(("accuracy", "clipped_share"), ".2%"),
    **dict.fromkeys(("sqnr_db", "sqnr_loss_db"), ".1f"),
    **dict.fromkeys(("ratio", "relative_cost", "rms_error_lsb"), ".2f"),
}


def escape_unprintable(text: str) -> str:
    """Escape control characters, which could drive a terminal or reorder the text of a page."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def truncate_name(name: str, width: int = 44) -> str:
    """Shorten `name` to its distinctive suffix. Converters join fused names with `;`, outermost first."""
    name = escape_unprintable(re.split("(?<=.);(?=.)", name)[0])
    if cell_len(name) <= width:
        return name
    tail = set_cell_size(name[::-1], width - 1)[::-1].lstrip()
    numbered = list(re.finditer(r"/[^/]*[_.]\d", name))
    # Keep the block number, which distinguishes repeated blocks.
    if numbered and numbered[-1].start() < len(name) - len(tail):
        return f"…{set_cell_size(name[numbered[-1].start() :], width - 2).rstrip()}…"
    _, slash, rest = tail.partition("/")
    return "…" + (slash + rest if 2 * len(rest) > len(tail) else tail)


def format_size(byte_count: float) -> str:
    """Format `byte_count` in B, KiB or MiB, with at most four significant digits."""
    unit, name = (1 << 20, "MiB") if byte_count >= 1 << 20 else (1024, "KiB") if byte_count >= 1024 else (1, "B")
    return f"{byte_count / unit:,.4g} {name}" if byte_count else "0"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_shape(shape: tuple[int, ...]) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, shape)) or "scalar"


def format_tensor_type(tensor: Tensor) -> str:
    quantization = tensor.quantization
    return f"{tensor.dtype} {format_shape(tensor.shape)}" + (
        f", scale {quantization.scale:.4g}, zero point {quantization.zero_point}" if quantization else ""
    )


def format_cell(key: str, value: Any) -> str:
    """Format the `value` of column `key` for a table."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return format(value, _FLOAT_FORMATS.get(key, ",.3f" if value < 1 else ",.2f"))
    if isinstance(value, list):
        return escape_unprintable("; ".join(value))
    return "" if value is None else truncate_name(value) if key == "name" else escape_unprintable(value)
