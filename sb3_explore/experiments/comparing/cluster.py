"""Sending a comparison's runs to a ``dask.distributed`` cluster, whose workers write to the same folder."""

import multiprocessing
import threading
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sb3_explore.errors import UsageError
from sb3_explore.experiments.comparing.jobs import Failure, Outcomes, run_job
from sb3_explore.experiments.comparing.plan import Job
from sb3_explore.experiments.runs.interrupts import raise_if_stop_requested

_TOKEN = ".cluster-{}"
_SECONDS_TO_CONNECT = 10
_SECONDS_BETWEEN_LOOKS = 0.1
# The threads of a worker share torch's and NumPy's random state.
_ONE_RUN_AT_A_TIME = threading.Lock()


def connect(address: str) -> Any:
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
            time.sleep(_SECONDS_BETWEEN_LOOKS)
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
