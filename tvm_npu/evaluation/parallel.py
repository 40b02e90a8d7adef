"""Maps a function over ranges of samples on all cores, with a progress bar."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from tqdm import tqdm

_PROGRESS_DELAY_SECONDS = 0.5  # A shorter job shows no bar.
_worker_function: Callable[[range], Any]  # Set only in a worker process.


def split_samples(sample_count: int, batch_size: int) -> list[range]:
    return [range(sample_count)[start : start + batch_size] for start in range(0, sample_count, batch_size)]


def track_progress(label: str, batches: Sequence[Sequence[int]]) -> Iterator[Sequence[int]]:
    """Yield `batches`, and show a bar of their samples if stderr is a terminal."""
    total = sum(map(len, batches))
    with tqdm(desc=label, total=total, unit="sample", disable=None, leave=False, delay=_PROGRESS_DELAY_SECONDS) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))


def _initialize_worker(function: Callable[[range], Any]) -> None:
    global _worker_function
    _worker_function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles an interrupt, and cancels the pending batches.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """If the parent is killed, its workers would otherwise wait for batches for ever."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _call_worker_function(batch: range) -> Any:
    return _worker_function(batch)


@contextlib.contextmanager
def map_batches[T](function: Callable[[range], T], batches: Sequence[range], is_ordered: bool) -> Iterator[Iterator[T]]:
    """Start `function` on all `batches`, and yield an iterator over the results, in order.

    With `is_ordered`, one worker runs the batches consecutively, so `function` may keep state between them.

    Forked workers inherit the compiled model, which a new process would take seconds to rebuild. Only Linux can fork
    safely, so other systems use threads, which run in parallel inside NumPy.
    """
    worker_count = 1 if is_ordered else max(1, min(len(batches), os.process_cpu_count() or 1))
    executor: Executor = ThreadPoolExecutor(worker_count)
    if sys.platform == "linux":
        context = multiprocessing.get_context("fork")
        executor = ProcessPoolExecutor(worker_count, context, _initialize_worker, (function,))
        function = _call_worker_function
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            results = executor.map(function, batches)  # Forks. The workers use no lock of tqdm's monitor thread.
        yield results
    finally:
        executor.shutdown(cancel_futures=True)
