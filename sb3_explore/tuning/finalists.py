"""Rerunning a study's best trials on fresh seeds. The costs are kept in the study, so none is run twice."""

import math
import sys
from collections.abc import Sequence
from functools import partial

import optuna
from optuna.trial import TrialState

from sb3_explore.experiments.output import say
from sb3_explore.experiments.processes import run_in_processes
from sb3_explore.tuning.cost import run_cost
from sb3_explore.tuning.objective import FIRST_FINALIST_SEED
from sb3_explore.tuning.storage import naming_storage
from sb3_explore.tuning.workers import Worker


def rerun_finalists(
    study: optuna.Study, worker: Worker, count: int, seeds: int, workers: int
) -> dict[int, list[float]]:
    """Return each finalist's costs, by its trial's number."""
    complete = [trial for trial in study.get_trials(states=[TrialState.COMPLETE]) if trial.value != math.inf]
    best = [trial.number for trial in sorted(complete, key=lambda trial: trial.values)[:count]]
    known = study.user_attrs
    if jobs := [(number, seed) for number in best for seed in range(seeds) if _key(number, seed) not in known]:
        if worker.verbose:
            say(f"Rerunning the best {len(best)} on {seeds} fresh seeds each.", sys.stderr)
        if (processes := min(workers, len(jobs))) > 1:
            run_in_processes([partial(_rerun, worker, jobs[index::processes]) for index in range(processes)])
        _rerun(worker, jobs)  # all of them, or those that a killed process left
    costs = {key: math.inf if cost is None else cost for key, cost in study.user_attrs.items()}
    return {number: [costs[_key(number, seed)] for seed in range(seeds)] for number in best}


def _key(number: int, seed: int) -> str:
    return f"finalist:{number}:{seed}"


def _rerun(worker: Worker, jobs: Sequence[tuple[int, int]]) -> None:
    study, _ = worker.open()
    with naming_storage(worker.url):
        for number, seed in jobs:
            if _key(number, seed) not in study.user_attrs:
                try:
                    cost = run_cost(worker.objective.settings(study.trials[number].params), FIRST_FINALIST_SEED + seed)
                except FloatingPointError:
                    cost = math.inf
                study.set_user_attr(_key(number, seed), cost if math.isfinite(cost) else None)  # JSON has no infinity
