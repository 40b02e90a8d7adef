"""Formats values and user-supplied names as C source, and renders the templates."""

import binascii
import functools
import re
import textwrap
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import jinja2
import numpy as np

from tir_passes.ir.views import Array
from tir_passes.support.errors import Refusal
from tir_passes.support.integer_math import ceil_div
from tvm_npu.deploy.template_cache import TemplateCache

_WORDS_PER_LINE = 8
_C_TYPES = {"bool": "bool", "float32": "float", "float64": "double"} | {
    f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_RESERVED_IDENTIFIERS = re.compile(
    # The keywords of C and C++, then the macros of compilers, of the C library and of the driver.
    r"""alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char|char(8|16|32)_t|class|compl|concept
    |const|const(eval|expr|init|_cast)|continue|co_(await|return|yield)|decltype|default|delete|do|double|else|enum
    |(dynamic|reinterpret|static)_cast|explicit|export|extern|false|float|for|friend|goto|if|inline|int|long|mutable
    |namespace|new|noexcept|not|not_eq|nullptr|operator|or|or_eq|private|protected|public|register|requires|restrict
    |return|short|signed|sizeof|static|static_assert|struct|switch|template|this|thread_local|throw|true|try|typedef
    |typeid|typename|typeof|typeof_unqual|union|unsigned|using|virtual|void|volatile|wchar_t|while|xor|xor_eq
    |linux|unix|errno|stdin|stdout|stderr|math_errhandling|signgam|NULL|EOF|NAN|INFINITY|NDEBUG|MAXFLOAT
    |[A-Z0-9_]+_(MIN|MAX|WIDTH)|(M|FP|HUGE|MATH|NPU|TVMGEN)_[A-Z0-9_]+|ETHOSU[A-Z0-9_]*|tvmgen_\w+""",
    re.VERBOSE,
)


def to_c_type(dtype: str) -> str:
    if dtype not in _C_TYPES:
        raise Refusal(f"C99 has no type for a {dtype} tensor. Export the model with integer or float32 tensors.")
    return _C_TYPES[dtype]


def format_literal(value: float, dtype: str) -> str:
    """Return a C literal that parses to exactly `value`."""
    if not dtype.startswith("float"):
        number = int(value)
        return "INT64_MIN" if number == -(1 << 63) else f"{number}{'u' * (number >= 1 << 63)}"
    if not np.isfinite(value):
        return "NAN" if np.isnan(value) else f"{'-' * bool(value < 0)}INFINITY"
    return f"{np.float32(value)!s}f" if dtype == "float32" else repr(float(value))


def format_elements(values: Array) -> str:
    """Return the body of an array initializer for `values`."""
    items = [format_literal(value, values.dtype.name) for value in values.ravel().tolist() or [0]]
    return "\n".join(", ".join(items[start : start + 16]) + "," for start in range(0, len(items), 16))


def format_words(data: bytes) -> str:
    """Format `data` as little-endian uint32_t words, which compile four times as fast as bytes."""
    words = np.frombuffer(data.ljust(count_words(data) * 4, b"\0"), "<u4").astype(">u4")
    items = np.tile(np.frombuffer(b"0x00000000, ", np.uint8), (len(words), 1))
    items[:, 2:-2] = np.frombuffer(binascii.hexlify(words.tobytes()), np.uint8).reshape(-1, 8)
    items[_WORDS_PER_LINE - 1 :: _WORDS_PER_LINE, -1] = ord("\n")
    return items.tobytes()[:-1].decode()


def count_words(data: bytes) -> int:
    return max(1, ceil_div(len(data), 4))


def escape_text(text: str) -> str:
    """Percent-encode every character that could terminate a comment, a string or a line."""
    return quote(textwrap.shorten(text, 200) if len(text) > 200 else text, safe=" /:;,", errors="replace")


def make_identifiers(names: Iterable[str], reserved: Iterable[str] = ()) -> list[str]:
    """Return microTVM's identifiers where they are valid C, made unique in upper case for use in macros."""
    used, result = {name.upper() for name in reserved}, []
    for name in names:
        stem = re.sub(r"[^A-Za-z0-9]", "_", name)
        if re.match(r"$|\d|_[A-Z_]", stem) or _RESERVED_IDENTIFIERS.fullmatch(stem):
            stem = f"t_{stem}"
        identifier, suffix = stem, 0
        while identifier.upper() in used:
            suffix += 1
            identifier = f"{stem}_{suffix}"
        used.add(identifier.upper())
        result.append(identifier)
    return result


@functools.cache
def _get_environment() -> jinja2.Environment:
    options: dict[str, Any] = {
        "undefined": jinja2.StrictUndefined,
        "trim_blocks": True,
        "lstrip_blocks": True,
        "keep_trailing_newline": True,
        "optimized": False,  # Folding constants takes longer than rendering a template once.
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), bytecode_cache=TemplateCache(options), **options
    )
    environment.filters |= {
        f.__name__: f for f in (to_c_type, format_elements, format_literal, escape_text, count_words, format_words)
    }
    return environment


def render_template(template: str, **values: Any) -> str:
    return _get_environment().get_template(template).render(values)


def render_directory(directory: str, **values: Any) -> dict[str, str]:
    """Render every template under `directory`, keyed by its relative path without `.j2`."""
    names = (name for name in _get_environment().list_templates() if name.startswith(f"{directory}/"))
    return {name.removeprefix(f"{directory}/").removesuffix(".j2"): render_template(name, **values) for name in names}
