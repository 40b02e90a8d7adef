"""Defers the signals that end a process, so that a critical section can finish or roll back first."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_TERMINATING_NAMES = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")


def get_terminating_handlers() -> dict[int, Any]:
    """The current handler of each terminating signal, except the ignored ones, such as SIGHUP under `nohup`."""
    handlers = {
        number.value: signal.getsignal(number) for number in signal.Signals if number.name in _TERMINATING_NAMES
    }
    return {number: handler for number, handler in handlers.items() if handler not in (signal.SIG_IGN, None)}


@contextlib.contextmanager
def defer_signals() -> Iterator[Callable[[], None]]:
    """Yield a function that handles the signals received so far. It raises if one of them ends the process.

    Other signals are delivered on exit. Python lets only the main thread set handlers, so no other defers any.
    """
    handlers = get_terminating_handlers() if threading.current_thread() is threading.main_thread() else {}
    pending: list[int] = []

    def handle_pending() -> None:
        while pending:
            if handlers[pending[0]] is signal.SIG_DFL:
                raise SystemExit(
                    128 + pending[0]
                )  # The signal stays pending, and ends the process after the unwinding.
            number = pending.pop(0)
            handlers[number](number, None)

    try:
        with contextlib.ExitStack() as restore:
            for number, handler in handlers.items():
                restore.callback(signal.signal, number, handler)
                signal.signal(number, lambda received, _: pending.append(received))
            yield handle_pending
    finally:
        for number in pending:
            signal.raise_signal(number)
