"""Calls functions in a child process, to isolate native code that aborts on unsupported input."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO


class WorkerCrashError(Exception):
    """The child process exited during a call. The message is what it printed during that call."""


class Worker:
    """A child process that starts on the first call and restarts after a crash."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Keyed by parent PID, so that forked processes do not share pipes.
        self._children: dict[int, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}
        atexit.register(self._stop_child)

    def call_function[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        with self._lock:
            child, log = self._ensure_child()
            log.truncate(0)
            assert child.stdin and child.stdout
            try:
                pickle.dump((function, args, kwargs), child.stdin)
                child.stdin.flush()
                result: T = pickle.load(child.stdout)
            except BaseException as error:  # An interrupt also desynchronizes the pipe.
                output = self._stop_child()
                if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                    raise WorkerCrashError(output) from error
                raise
        return result

    def _ensure_child(self) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        if os.getpid() not in self._children:
            log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115  (closed with the child)
            child = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Only the parent receives SIGINT; the child exits when stdin closes.
            )
            self._children[os.getpid()] = child, log
        return self._children[os.getpid()]

    def _stop_child(self) -> str:
        """Stop the child process, and return what it printed during the last call."""
        if os.getpid() not in self._children:
            return ""
        child, log = self._children.pop(os.getpid())
        child.kill()
        child.communicate()
        with log:
            log.seek(0)
            return log.read().decode(errors="replace")


def _serve_requests() -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Redirect stdout, to which native code prints, to stderr.
    while True:
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        pickle.dump(function(*args, **kwargs), results)
        results.flush()


if __name__ == "__main__":
    _serve_requests()
