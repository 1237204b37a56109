"""Worker processes that never outlive the command that started them."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from sb3_explore.errors import UsageError
from sb3_explore.experiments.interrupts import deferring_signals, raise_if_stop_requested, request_stop

# Not threads, which would share torch's and NumPy's random state; not forks, which would share a connection.
_PROCESSES = multiprocessing.get_context("spawn")
#: A worker that is told to stop has this long to put its trial back in the queue.
_SECONDS_TO_STOP = 5
_SECONDS_BETWEEN_LOOKS = 0.1


def run_in_processes(tasks: Sequence[Callable[[], None]]) -> None:
    """Run each task in a process of its own, and wait for all of them. The caller does whatever they leave undone."""
    children = [_PROCESSES.Process(target=_run_as_child, args=(task,)) for task in tasks]
    try:
        for child in children:
            child.start()
        for child in children:
            while child.is_alive():
                raise_if_stop_requested()
                child.join(_SECONDS_BETWEEN_LOOKS)
    finally:
        alive = [child for child in children if child.is_alive()]
        for child in alive:
            child.terminate()
        deadline = time.monotonic() + _SECONDS_TO_STOP
        for child in alive:
            child.join(max(deadline - time.monotonic(), 0))
            child.kill()


def _run_as_child(task: Callable[[], None]) -> None:
    # The parent reports these once: it hears the signal too, or meets the error when it takes over.
    with suppress(KeyboardInterrupt, UsageError, OSError), deferring_signals():
        threading.Thread(target=_stop_with_parent, daemon=True).start()
        task()


def _stop_with_parent() -> None:
    """After ``kill -9`` the parent cannot stop its workers, so each one watches it."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    request_stop(signal.SIGTERM)
    time.sleep(_SECONDS_TO_STOP)
    os._exit(1)
