"""Progress bars for the slow steps of a compilation."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def show_progress(action: str, total: int) -> Iterator[Callable[[], object]]:
    """Yield a function that advances a bar by one. The bar appears only on a terminal, after 0.5 s."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from tqdm import tqdm

    class ProgressBar(tqdm):  # type: ignore[type-arg]
        _lock = threading.RLock()  # The default is a multiprocessing lock, which starts a resource tracker process.

    with ProgressBar(desc=action, total=total, leave=False, delay=0.5, unit="") as bar:
        yield bar.update
