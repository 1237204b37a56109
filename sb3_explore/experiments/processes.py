"""Worker processes that never outlive the command that started them."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from sb3_explore.errors import UsageError
from sb3_explore.experiments.runs.interrupts import deferring_signals, raise_if_stop_requested, request_stop

# Not threads, which would share torch's and NumPy's random state; not forks, which would share a connection.
_PROCESSES = multiprocessing.get_context("spawn")
MAX_WORKERS = 256
#: A worker that is told to stop has this long to save its run, or to put its trial back in the queue.
SECONDS_TO_STOP = 5
SECONDS_BETWEEN_LOOKS = 0.1
_READY, _PROGRESS, _RESULT = range(3)
_GUARD = 'In a script, start workers only under `if __name__ == "__main__":`.'

Item = TypeVar("Item")
Result = TypeVar("Result")


class WorkerDied(Exception):
    """An item lost its process twice, to a crash or to a kill."""


def map_in_processes(
    function: Callable[[Item, Callable[[float], None]], Result],
    items: Sequence[Item],
    workers: int,
    on_progress: Callable[[Item, float], None],
) -> Iterator[tuple[Item, Result | WorkerDied]]:
    """Yield each item with its result, as they end. A process takes one item after another, so it starts only once.

    A process that dies is replaced, and its item is tried once more.

    :param function: takes an item, and a function that passes a number on to ``on_progress``
    """
    waiting, retried = deque(range(len(items))), set()
    children: dict[Any, BaseProcess] = {}  # by their pipes
    busy: dict[Any, int] = {}
    serving: set[BaseProcess] = set()
    false_starts = 0
    with _starting_children(serving) as start, ExitStack() as pipes:
        while waiting or busy:
            while len(children) < min(workers, len(waiting) + len(busy)):
                pipe, theirs = _PROCESSES.Pipe()
                with theirs:
                    children[pipes.enter_context(pipe)] = start(partial(_serve, function, theirs))
            ready: list[Any] = wait(list(children), SECONDS_BETWEEN_LOOKS)
            raise_if_stop_requested()
            for pipe in ready:
                try:
                    kind, value = pipe.recv()
                except (EOFError, OSError):
                    cause = _cause_of_death(children.pop(pipe))
                    pipe.close()
                    if pipe not in busy:
                        if (false_starts := false_starts + 1) > workers:
                            raise UsageError(f"A worker process {cause} as it started. {_GUARD}") from None
                    elif (index := busy.pop(pipe)) in retried:
                        yield items[index], WorkerDied(f"Its worker process {cause}, at the second try too.")
                    else:
                        retried.add(index)
                        waiting.appendleft(index)
                    continue
                if kind == _PROGRESS:
                    on_progress(items[busy[pipe]], value)
                    continue
                serving.add(children[pipe])
                ended = busy.pop(pipe, None)
                if waiting:
                    busy[pipe] = waiting.popleft()
                    with suppress(OSError):  # if it has just died, the next look finds that out
                        pipe.send(items[busy[pipe]])
                else:
                    del children[pipe]
                    pipe.close()
                if ended is not None:
                    yield items[ended], value


def _serve(function: Callable[[Any, Callable[[float], None]], Any], pipe: Any) -> None:
    def report(progress: float) -> None:
        with suppress(OSError):  # the parent has gone, and a request to stop is on its way
            pipe.send((_PROGRESS, progress))

    pipe.send((_READY, None))
    with suppress(EOFError):
        while True:
            pipe.send((_RESULT, function(pipe.recv(), report)))


def _cause_of_death(child: BaseProcess) -> str:
    child.join(SECONDS_TO_STOP)
    code = child.exitcode or 0
    return f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"


@contextmanager
def _starting_children(serving: set[BaseProcess]) -> Iterator[Callable[[Callable[[], None]], BaseProcess]]:
    """Yield a function that starts a task in a process. At the end of the block, all of them are stopped.

    :param serving: those that have got as far as to ask for work. They get time to save it.
    """
    children: list[BaseProcess] = []
    # Closing a pipe asks them to stop. It works after kill -9 too, and on Windows, where terminate() kills.
    lifeline, held = _PROCESSES.Pipe(duplex=False)

    def start(task: Callable[[], None]) -> BaseProcess:
        children.append(child := _PROCESSES.Process(target=_run_as_child, args=(task, lifeline)))
        child.start()
        return child

    try:
        with lifeline, held:
            yield start
    finally:
        deadline = time.monotonic() + SECONDS_TO_STOP
        for child in children:
            child.join(max(deadline - time.monotonic(), 0) if child in serving else 0)
            child.kill()


def _run_as_child(task: Callable[[], None], lifeline: Any) -> None:
    # The parent reports these once: it hears the signal too, or meets the error when it takes over.
    with suppress(KeyboardInterrupt, UsageError, OSError), deferring_signals():
        threading.Thread(target=_stop_when_closed, args=(lifeline,), daemon=True).start()
        task()


def _stop_when_closed(lifeline: Any) -> None:
    with suppress(EOFError, OSError):
        lifeline.recv()
    request_stop(signal.SIGTERM)
    time.sleep(SECONDS_TO_STOP)
    os._exit(1)
