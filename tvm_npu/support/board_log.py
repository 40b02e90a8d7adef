"""Reads the output of a self-test or conformance firmware, as a serial terminal saves it."""

import codecs
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tir_passes.support.errors import Refusal

LINE_PREFIX = "tvm-npu:"
SELF_TEST, CONFORMANCE = "self-test", "conformance"
# Every line ends with `result`, so a truncated one does not match.
_LINE = re.compile(
    rf"{LINE_PREFIX}((?: \w{{1,32}}=[\w.-]{{1,80}})+) result=(started|pass|FAIL|confirmed|refuted|unmeasured)", re.ASCII
)
_TERMINAL_NOISE = re.compile(r"\x1b\[[0-9;?]{0,16}[A-Za-z]|\x00")
_INTEGER_KEYS = ("steps", "cycles", "estimate", "read0", "write0", "read1", "percent")

type Fields = dict[str, str]


class LoggedRun(NamedTuple):
    header: Fields  # test, model, npu, build and steps
    steps: list[Fields]
    assumptions: list[Fields]


def compute_build_id(payloads: Iterable[bytes]) -> str:
    """Return the identifier by which a log is matched with the command streams that produced it."""
    return f"{zlib.crc32(b''.join(payloads)):08x}"


def parse_log(data: bytes, path: Path) -> list[LoggedRun]:
    """Return each run in the log. Timestamps, colours and the application's other output are ignored."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell redirects output.
    text = _TERMINAL_NOISE.sub("", data.decode("utf-16" if is_utf16 else "utf-8", errors="replace"))
    runs: list[LoggedRun] = []
    for match in _LINE.finditer(text):
        fields = dict(pair.split("=") for pair in match[1].split()) | {"result": match[2]}
        if not all(fields[key].isdecimal() for key in _INTEGER_KEYS if key in fields):
            continue
        if fields["result"] == "started" and fields.keys() >= {"test", "model", "npu", "build", "steps"}:
            runs.append(LoggedRun(fields, [], []))
        elif runs and "step" in fields:
            runs[-1].steps.append(fields)
        elif runs and "assumption" in fields:
            runs[-1].assumptions.append(fields)
    if not (runs := [run for run in runs if run.steps]):
        raise Refusal(
            f"{path} has no output of a self-test or of the conformance firmware. "
            f"Save the console's output from the line '{LINE_PREFIX} test=... result=started' on."
        )
    return runs
