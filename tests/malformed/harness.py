"""Import and compile malformed files in a subprocess with memory and CPU time limits."""

import contextlib
import faulthandler
import multiprocessing
import random
import resource
import signal
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import tvm_npu
from tests.malformed.mutations import mutate_file
from tir_passes.hardware.registry import ARCHITECTURES

SUFFIXES = {"tflite": ".tflite", "onnx": ".onnx", "tosa": ".tosa", "relay": ".json", "pytorch": ".pt2"}
MEMORY_LIMIT_BYTES = 3 << 30
CPU_TIMEOUT_SECONDS = 90  # A mutated batch size can produce a valid model with several thousand layers.


class Outcome(NamedTuple):
    kind: str  # One of "compiled", "refused", or a description of the fault.
    details: str = ""

    @property
    def is_fault(self):
        return self.kind not in ("compiled", "refused")


def generate_malformed_file(format, seed_models, seed):
    rng = random.Random(f"{format} {seed}")
    return mutate_file(rng, format, rng.choice(seed_models))


def _try_compile(path, seed):
    try:
        tvm_npu.build(path, list(ARCHITECTURES)[seed % len(ARCHITECTURES)]).export(path.parent)
    except tvm_npu.Refusal as refusal:
        return Outcome("refused", str(refusal))
    except Exception as error:
        frame = [f for f in traceback.extract_tb(error.__traceback__) if "site-packages" not in f.filename][-1]
        return Outcome(f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}", traceback.format_exc())
    return Outcome("compiled")


def _serve_requests(connection, log_path):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    warnings.simplefilter("error", RuntimeWarning)  # NumPy overflow warnings would be visible to the user.
    with log_path.open("w") as log_file, contextlib.suppress(EOFError):
        faulthandler.enable(log_file)
        faulthandler.register(signal.SIGPROF, log_file, chain=True)
        while True:
            job = connection.recv()
            signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS)
            connection.send(_try_compile(*job))


class CompileWorker:
    """A context manager for the compiler subprocess, which it restarts after a crash or timeout."""

    def __enter__(self):
        self._directory = tempfile.TemporaryDirectory()
        self._log_path = Path(self._directory.name, "stack.txt")
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__, "tvm_npu.api"])
        self._start_process()
        return self

    def __exit__(self, *_):
        self._stop_process()
        self._directory.cleanup()

    def _start_process(self):
        self._log_path.write_text("")  # The process can terminate before it opens the log.
        self._connection, child_connection = self._context.Pipe()
        self._process = self._context.Process(
            target=_serve_requests, args=(child_connection, self._log_path), daemon=True
        )
        self._process.start()
        child_connection.close()

    def _stop_process(self):
        self._connection.close()
        self._process.join(1)
        self._process.kill()
        self._process.join()

    def try_compile(self, format, data, seed):
        path = Path(self._directory.name, f"model{SUFFIXES[format]}")
        path.write_bytes(data)
        kind = "hang"
        try:
            self._connection.send((path, seed))
            if self._connection.poll(5 * CPU_TIMEOUT_SECONDS):
                return self._connection.recv()
        except ConnectionError, EOFError:
            self._process.join()
            if self._process.exitcode != -signal.SIGPROF:
                kind = f"crash {self._process.exitcode}"
        self._stop_process()
        outcome = Outcome(kind, self._log_path.read_text())
        self._start_process()
        return outcome
