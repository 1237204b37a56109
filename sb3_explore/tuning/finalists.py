"""Rerunning a study's best trials on fresh seeds. The costs are kept in the study, so none is run twice."""

import math
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import optuna
from optuna.trial import TrialState

from sb3_explore.experiments.comparing.jobs import Failure, run_locally
from sb3_explore.experiments.comparing.plan import Job
from sb3_explore.experiments.output import say
from sb3_explore.experiments.runs.evaluation import evaluate
from sb3_explore.experiments.runs.folder import RunFolder, locked
from sb3_explore.experiments.settings import Settings
from sb3_explore.tuning.cost import cost
from sb3_explore.tuning.objective import FIRST_FINALIST_SEED
from sb3_explore.tuning.workers import Worker


def rerun_finalists(
    study: optuna.Study, worker: Worker, count: int, seeds: int, workers: int, folder: Path
) -> dict[int, list[float]]:
    """Return each finalist's costs, by its trial's number. Its runs are ordinary run folders, beneath ``folder``."""
    complete = [trial for trial in study.get_trials(states=[TrialState.COMPLETE]) if trial.value != math.inf]
    best = sorted(complete, key=lambda trial: trial.values)[:count]
    # Another command on this study waits here, and then finds the costs stored.
    with locked(folder / "finalists", wait=math.inf):
        known, jobs = study.user_attrs, {}
        for trial in best:
            settings = worker.objective.settings(trial.params)
            for seed in (seed for seed in range(seeds) if _key(trial.number, seed) not in known):
                own = replace(
                    settings, seed=FIRST_FINALIST_SEED + seed, stop_when_solved=settings.has_target, live=False
                )
                path = (folder / "finalists" / f"trial-{trial.number}" / f"seed-{own.seed}").absolute()
                jobs[_key(trial.number, seed)] = Job(own.to_table(), path)
        if jobs and worker.verbose:
            say(f"Rerunning the best {len(best)} on {seeds} fresh seeds each.", sys.stderr)
        keys = {job.path: key for key, job in jobs.items()}
        with closing(run_locally(list(jobs.values()), workers, lambda *_: None)) as outcomes:
            for job, failure in outcomes:
                study.set_user_attr(keys[job.path], _cost_of(job, failure, worker.objective.plays))
    costs = {key: math.inf if cost is None else cost for key, cost in study.user_attrs.items()}
    return {trial.number: [costs[_key(trial.number, seed)] for seed in range(seeds)] for trial in best}


def _key(number: int, seed: int) -> str:
    return f"finalist:{number}:{seed}"


def _cost_of(job: Job, failure: Failure | None, plays: bool) -> float | None:
    """Return None for an infinite cost, which JSON lacks."""
    if failure is not None and not failure.has_diverged:
        raise ChildProcessError(f"The run in {job.path} failed. {failure.cause}")
    if failure is not None:
        return None
    run = RunFolder(job.path)
    player = partial(evaluate, job.path, seed=job.config["seed"]) if plays else None
    value = cost(Settings.resolve(job.config), run.read_episodes(), run.read_summary()["coverage"] or 0, player)
    return value if math.isfinite(value) else None
