"""What `tvm-npu` and `tvm-npu-vela` share: error reporting, `--version` and the set-up of the process."""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
import traceback
from collections.abc import Buffer, Callable
from typing import Any, NoReturn

from tir_passes.support.errors import Refusal
from tvm_npu.cli.command import ExitStatus
from tvm_npu.cli.tvm_import import TvmFinder
from tvm_npu.signals import get_terminating_handlers
from tvm_npu.support.garbage_collection import COLLECTION_THRESHOLD

# Once a block of this size has been freed, glibc reuses the memory of NumPy's temporaries instead of remapping it.
_LARGE_BLOCK_BYTES = 31 << 20


class VersionAction(argparse.Action):
    """Prints the package version, which is looked up only if `--version` is passed."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version

        print(f"tvm-npu {version('tvm-npu')}")
        parser.exit()


def run_action(program: str, action: Callable[[], int]) -> int:
    """Return the exit status of `action`, and report its errors under the name `program`."""
    try:
        return int(action())
    except Refusal as refusal:
        print(f"{program}: {refusal}", file=sys.stderr)
        return ExitStatus.REFUSED
    except KeyboardInterrupt:
        return ExitStatus.INTERRUPTED
    except Exception:  # Python's default exit status, 1, would be mistaken for ExitStatus.MISMATCH.
        traceback.print_exc()
        print(f"{program}: this is a fault in tvm-npu. Please report it, with the model if you can.", file=sys.stderr)
        return ExitStatus.INTERNAL_ERROR


class _StandardStream(io.FileIO):
    """Records a write error instead of raising it, so that the command finishes and keeps its exit status."""

    error: OSError | None = None

    def write(self, data: Buffer, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = error
            return memoryview(data).nbytes


def _wrap_standard_stream(name: str) -> _StandardStream:
    """Replace `sys.stdout` or `sys.stderr`, which is None if the process started with it closed."""
    original = getattr(sys, name)
    stream = _StandardStream(original.fileno(), "w", closefd=False) if original else _StandardStream(os.devnull, "w")
    # A model's names need not fit the terminal's encoding.
    encoding, errors = original and original.encoding, "backslashreplace"
    setattr(sys, name, io.TextIOWrapper(io.BufferedWriter(stream), encoding, errors, line_buffering=True))
    return stream


def run_main(program: str, main: Callable[[], int]) -> NoReturn:
    """Run `main` as the whole process, with a faster start and exit than Python's and TVM's defaults."""
    status: int | str | None = None
    atexit.register(lambda: _skip_finalization(status))  # The first handler to be registered runs last.
    gc.set_threshold(COLLECTION_THRESHOLD)
    bytes(_LARGE_BLOCK_BYTES)
    sys.meta_path.insert(0, TvmFinder())
    # Matrix products are small, and OpenBLAS threads spin under load.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    stdout = _wrap_standard_stream("stdout")
    _wrap_standard_stream("stderr")
    for signal_number, handler in get_terminating_handlers().items():
        if handler is signal.SIG_DFL:  # Unwinding removes temporary files and stops child processes.
            signal.signal(signal_number, lambda received, _: sys.exit(128 + received))
    try:
        status = main()
    except SystemExit as request:  # --help and --version
        status = request.code
    sys.stdout.flush()
    if stdout.error and not isinstance(stdout.error, BrokenPipeError):  # `head` closes its pipe on purpose.
        print(f"{program}: Cannot write to standard output: {stdout.error.strerror}. Redirect it.", file=sys.stderr)
        status = status or ExitStatus.REFUSED
    sys.exit(status)


def _skip_finalization(status: int | str | None) -> None:
    """Exit without freeing each object and module, which takes 5% of a small compilation."""
    if isinstance(status, int):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
