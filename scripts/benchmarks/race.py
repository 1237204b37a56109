"""Timing contestants in turns, each in a process of its own."""

import multiprocessing
import platform
import resource
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from statistics import median
from typing import NamedTuple

from benchmarks.contestants import Entry, make

TURNS = 5
_PROCESSES = multiprocessing.get_context("spawn")


class Result(NamedTuple):
    rates: list[float]  # steps a CPU-second, one a turn
    peak_mib: float

    @property
    def rate(self) -> float:
        return median(self.rates)

    def over(self, other: "Result") -> float:
        """Return the median ratio of turns that were played one after the other."""
        return median(own / theirs for own, theirs in zip(self.rates, other.rates, strict=True))


def _serve(connection: Connection, source: str | None) -> None:
    if source is not None:
        sys.path.insert(0, source)
    while (request := connection.recv()) is not None:
        if isinstance(request, Entry):
            play = make(request)
            connection.send(None)
            continue
        started = time.process_time()
        rate = play() / (time.process_time() - started)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if platform.system() == "Darwin" else 2**10)
        connection.send((rate, peak))


@contextmanager
def player(source: str | None = None) -> Iterator[Connection]:
    """Start a process. With a ``source`` folder, it imports sb3_explore from there."""
    ours, theirs = _PROCESSES.Pipe()
    process = _PROCESSES.Process(target=_serve, args=(theirs, source), daemon=True)
    process.start()
    theirs.close()
    yield ours
    ours.send(None)
    process.join()


def race(
    entries: Mapping[str, Entry],
    players: Mapping[str, Connection] | None = None,
    turns: int = TURNS,
    seconds: float = 0,
) -> dict[str, Result]:
    """Time the entries. Without ``players``, each gets a fresh process, so that its peak memory is its own.

    :param seconds: short turns go on for this long, since five of them would give a noisy ratio
    """
    with ExitStack() as stack:
        players = players or {label: stack.enter_context(player()) for label in entries}

        def ask(label: str, request: object) -> tuple[float, float]:
            players[label].send(request)
            return players[label].recv()

        for label, entry in entries.items():
            ask(label, entry)
        played: list[dict[str, tuple[float, float]]] = []
        end = time.monotonic() + seconds
        while len(played) < turns or time.monotonic() < end:
            played.append({label: ask(label, "play") for label in entries})
    return {label: Result([turn[label][0] for turn in played], played[-1][label][1]) for label in entries}
