"""Ctrl-C, SIGTERM and SIGHUP as a request to stop, which training answers between two steps.

Signals belong to the whole process, so the request is kept in this module.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_requests: list[int] = []


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work, which was saved first."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.signal_number = signal_number


def request_stop(signal_number: int, _frame: Any = None) -> None:
    """Note a signal. A second Ctrl-C acts at once; the others often come twice, from a scheduler or a shell."""
    if signal_number == signal.SIGINT and signal.SIGINT in _requests:
        raise KeyboardInterrupt
    _requests.append(signal_number)


def stop_requested() -> bool:
    return bool(_requests)


def raise_if_stop_requested() -> None:
    if _requests:
        raise Interrupted(_requests[0])


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Turn the signals into a request to stop, and raise :class:`Interrupted` for it at the end of the block."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP, and nohup asks for it to be ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, request_stop) for number in numbers}
    try:
        yield
        raise_if_stop_requested()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _requests.clear()
