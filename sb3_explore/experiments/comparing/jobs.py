"""Taking one run of a comparison to its end, in this process or in a pool of them."""

import gc
import sys
import traceback
from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch as th

from sb3_explore.experiments.comparing.plan import Job, check_goes_on
from sb3_explore.experiments.processes import SECONDS_TO_STOP, WorkerDied, map_in_processes
from sb3_explore.experiments.runs.evaluation import evaluate
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.interrupts import raise_if_stop_requested
from sb3_explore.experiments.runs.learning import is_finished
from sb3_explore.experiments.runs.training import train
from sb3_explore.experiments.settings import Settings

#: How many episodes a final agent is judged by, unless the user says.
EVALUATION_EPISODES = 20
ERROR = "error.txt"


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
                folder.evaluation.unlink(missing_ok=True)  # it was another agent's
                train(settings, job.path, folder.config.exists(), figure_freq=sys.maxsize, on_progress=on_progress)
        if job.evaluate and len(folder.read_evaluation()) != job.evaluate:
            folder.write_evaluation(*(each.tolist() for each in evaluate(job.path, job.evaluate, job.config["seed"])))
    except (Exception, SystemExit) as error:
        return Failure.of(error)
    finally:
        gc.collect()  # a model is in reference cycles, and its replay would pile up
    return None


def run_locally(jobs: Sequence[Job], workers: int, on_progress: Callable[[Path, float], None]) -> Outcomes:
    """Run the jobs in ``workers`` processes, or with one worker in this process."""
    if workers == 1:
        for job in jobs:
            raise_if_stop_requested()
            yield job, run_job(job, partial(on_progress, job.path))
        return
    work = partial(_run_in_worker, max(th.get_num_threads() // workers, 1))
    for job, outcome in map_in_processes(work, jobs, workers, lambda job, share: on_progress(job.path, share)):
        yield job, Failure.of(outcome) if isinstance(outcome, WorkerDied) else outcome


def _run_in_worker(threads: int, job: Job, on_progress: Callable[[float], None]) -> Failure | None:
    th.set_num_threads(threads)  # or each worker with a large network would take every core
    failure = run_job(job, on_progress)
    gc.freeze()  # what is left is the libraries, which each later collection would spend 0.1 s on
    return failure
