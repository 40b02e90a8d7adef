"""Caches compiled templates where Python caches bytecode, since compiling them takes a tenth of a small compilation."""

import contextlib
import importlib.util
import sys
import zlib
from pathlib import Path

import jinja2
from jinja2.bccache import Bucket


class TemplateCache(jinja2.FileSystemBytecodeCache):
    """Jinja checks each entry against its template's source. `options` are those of the environment."""

    def __init__(self, options: object) -> None:
        super().__init__(
            str(Path(importlib.util.cache_from_source(__file__)).parent),
            f"template.%s.{zlib.crc32(repr(options).encode()):08x}",
        )

    def dump_bytecode(self, bucket: Bucket) -> None:
        if not sys.dont_write_bytecode:
            with contextlib.suppress(OSError):  # As for Python's bytecode, the directory may be read-only.
                super().dump_bytecode(bucket)
