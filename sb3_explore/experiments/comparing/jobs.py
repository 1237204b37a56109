"""Taking runs to their end: in this process, in a pool of them, or on a Dask cluster that shares their folder."""

import gc
import multiprocessing
import pickle
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch as th

from sb3_explore.errors import UsageError
from sb3_explore.experiments.comparing.plan import Job, check_goes_on
from sb3_explore.experiments.processes import SECONDS_BETWEEN_LOOKS, SECONDS_TO_STOP, WorkerDied, map_in_processes
from sb3_explore.experiments.runs.evaluation import evaluate
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.interrupts import raise_if_stop_requested
from sb3_explore.experiments.runs.learning import is_finished
from sb3_explore.experiments.runs.training import train
from sb3_explore.experiments.settings import Settings

#: How many episodes a final agent is judged by, unless the user says.
EVALUATION_EPISODES = 20
ERROR = "error.txt"
_TOKEN = ".cluster-{}"
_SECONDS_TO_CONNECT = 10
# The threads of a worker share torch's and NumPy's random state.
_ONE_RUN_AT_A_TIME = threading.Lock()


class Failure(NamedTuple):
    cause: str
    details: str = ""
    has_diverged: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        first_line = str(error).partition("\n")[0]
        details = "".join(traceback.format_exception(error))
        return cls(f"{type(error).__name__}: {first_line}", details, isinstance(error, FloatingPointError))


#: Each job as it ends, with its failure if it had one.
Outcomes = Generator[tuple[Job, Failure | None], None, None]


def is_trained(run: RunFolder, settings: Settings) -> bool:
    if not run.summary.exists() or (run.path / ERROR).exists():
        return False
    # Episodes are written ahead of the checkpoint, so only those that the summary knows of have been saved.
    summary, board = run.read_summary(), run.read_episodes()
    if summary.get("best_agent", {}) is None:  # it was stopped before that was judged
        return False
    return summary.get("episodes") == len(board) and is_finished(settings, board, summary["timesteps"])


def run_job(job: Job, on_progress: Callable[[float], None]) -> Failure | None:
    """Do what a run still lacks. Its failure is returned, so that the other runs go on."""
    folder = RunFolder(job.path)
    try:
        # The worker of a killed comparison may still be saving this run.
        with folder.locked(wait=2 * SECONDS_TO_STOP):
            if folder.config.exists():
                check_goes_on(folder, Settings.resolve(job.config))
        for budget in (*job.earlier_budgets, {}):
            if not is_trained(folder, settings := Settings.resolve(job.config, budget)):
                resume, callbacks = folder.config.exists(), pickle.loads(job.callbacks)
                train(settings, job.path, resume, figure_freq=sys.maxsize, on_progress=on_progress, callbacks=callbacks)
        if job.evaluate and len(folder.read_evaluation()) != job.evaluate:
            played = evaluate(job.path, job.evaluate, job.config["seed"], env=job.config["env"], return_successes=True)
            folder.write_evaluation(*played)
    except (Exception, SystemExit) as error:
        return Failure.of(error)
    finally:
        gc.collect()  # a model is in reference cycles, and its replay would pile up
    return None


def run_locally(jobs: Sequence[Job], workers: int, on_progress: Callable[[Path, float], None]) -> Outcomes:
    """Run the jobs in ``workers`` processes, or with one worker in this process."""
    if workers == 1:
        with _sparing_what_is_loaded():
            for job in jobs:
                raise_if_stop_requested()
                yield job, run_job(job, partial(on_progress, job.path))
        return
    work = partial(_run_in_worker, max(th.get_num_threads() // workers, 1))
    for job, outcome in map_in_processes(work, jobs, workers, lambda job, share: on_progress(job.path, share)):
        yield job, Failure.of(outcome) if isinstance(outcome, WorkerDied) else outcome


@contextmanager
def _sparing_what_is_loaded() -> Iterator[None]:
    """Keep the collection after each run from going through the libraries, unless the caller has seen to that."""
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def _run_in_worker(threads: int, job: Job, on_progress: Callable[[float], None]) -> Failure | None:
    th.set_num_threads(threads)  # or each worker with a large network would take every core
    failure = run_job(job, on_progress)
    gc.freeze()  # what is left is the libraries, which each later collection would spend 0.1 s on
    return failure


def connect_to_cluster(address: str) -> Any:
    """Return a client of the scheduler at ``address``."""
    try:
        from distributed import Client
    except ImportError as error:
        raise UsageError("--scheduler needs dask.distributed. Install the dask extra.") from error
    try:
        return Client(str(address), timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot reach a Dask scheduler at {address!r}: {error}") from error


def run_on_cluster(client: Any, jobs: Sequence[Job], folder: Path) -> Outcomes:
    """Run the jobs. Dask hands a dead worker's job to another, which goes on from the checkpoint.

    A token file in ``folder`` lasts as long as this call. A worker that cannot see it at first has another file system.
    One that sees it go saves its run and stops, which is how a running task is ended: Dask itself cannot end one.
    """
    from distributed import as_completed

    token = folder.absolute() / _TOKEN.format(uuid.uuid4().hex)
    token.touch()
    try:
        futures = {client.submit(_run_on_worker, job._asdict(), token, pure=False): job for job in jobs}
        ended = as_completed(futures, loop=client.loop)
        while not ended.is_empty():
            raise_if_stop_requested()
            time.sleep(SECONDS_BETWEEN_LOOKS)
            for future in ended.next_batch(block=False):
                outcome = futures.pop(future), _failure_of(future)
                future.release()  # or Dask would run it again when the worker that holds its result dies
                yield outcome
    finally:
        token.unlink(missing_ok=True)


def recall_runs(folder: Path) -> None:
    """Stop the runs that a killed command left on a cluster."""
    for token in folder.glob(_TOKEN.format("*")):
        token.unlink()


def _failure_of(future: Any) -> Failure | None:
    try:
        return future.result()
    except UsageError:
        raise
    except Exception as error:  # it killed several workers, or the scheduler has gone
        return Failure.of(error)


def _run_on_worker(job: dict[str, Any], token: Path) -> Failure | None:
    def check_still_wanted(_share: float) -> None:
        if not token.exists():
            raise RuntimeError("The comparison was stopped.")

    with _ONE_RUN_AT_A_TIME:
        if not token.exists():
            raise UsageError(
                f"A worker of the cluster cannot see {token.parent}. "
                "--out must be on a file system that all machines share, under the same path."
            )
        # Dask's workers are daemons, which may start no processes. Those of an environment end with their parent.
        process = multiprocessing.current_process()
        was_daemon, process.daemon = process.daemon, False
        try:
            return run_job(Job(**job), check_still_wanted)
        finally:
            process.daemon = was_daemon
