"""The exit statuses and argument helpers that all subcommands share."""

import argparse
from collections.abc import Callable
from enum import IntEnum
from typing import Any


class ExitStatus(IntEnum):
    SUCCESS = 0
    MISMATCH = 1
    REFUSED = 2
    INTERNAL_ERROR = 70  # A bug in tvm-npu.
    INTERRUPTED = 130


def get_build_options(args: argparse.Namespace) -> dict[str, Any]:
    from tvm_npu.backend.options import OPTION_NAMES

    return {key: getattr(args, key) for key in OPTION_NAMES}


def make_integer_parser(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return integer
