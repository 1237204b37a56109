"""A whole study: its trials, the rerun of its finalists, and its folder."""

import math
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import optuna
from optuna.trial import TrialState
from sqlalchemy import URL

from sb3_explore.errors import UsageError, check_integer
from sb3_explore.experiments.settings import Settings
from sb3_explore.experiments.tables import flatten, nest, read_table, write_table
from sb3_explore.tuning import report
from sb3_explore.tuning.cost import has_target, run_cost
from sb3_explore.tuning.objective import FIRST_FINALIST_SEED, Objective
from sb3_explore.tuning.workers import Worker, run_in_child

MAX_WORKERS = 256
_FILES = ("study.toml", "best.toml", "trials.csv", "history.png", "importance.png")
# Not threads, which would share torch's and NumPy's random state; not forks, which would share a connection.
_PROCESSES = multiprocessing.get_context("spawn")


@dataclass
class Winner:
    trial: int
    settings: Settings
    #: On the fresh seeds, which is the honest figure: the trial's own was picked for being low.
    costs: list[float]


def cost_name(settings: Settings) -> str:
    if not has_target(settings):
        return "minus the mean return"
    return f"{'episodes' if settings.episodes else 'steps'} to the target"


def tune(
    objective: Objective,
    out: str | os.PathLike[str],
    trials: int = 50,
    workers: int = 1,
    storage: str | None = None,
    study_name: str | None = None,
    finalists: int = 3,
    finalist_seeds: int = 5,
    grace_period: int = 20,
    verbose: bool = False,
) -> Winner:
    """Run or resume a study, rerun its best trials on fresh seeds, and write the winner to ``best.toml`` in ``out``.

    :param trials: the study's total of complete or pruned trials
    :param storage: a database URL; a SQLite file in ``out`` if left out
    :param grace_period: a trial whose worker has been silent for this many seconds is run again
    """
    options = {"trials": trials, "finalists": finalists, "finalist_seeds": finalist_seeds}
    for option, value in options.items():
        check_integer(option, value)
    check_integer("workers", workers, 1, MAX_WORKERS)
    check_integer("grace_period", grace_period, 2)
    folder = Path(out)
    name = str(study_name or objective.base.name)
    definition = objective.base.to_table() | {
        "tune": options | {"seeds": objective.seeds, "default_search": False, "study_name": name},
        "search": nest(objective.space.table),
    }
    _check_folder(folder, name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot keep a study in {folder}: {error.strerror}.") from error
    if storage is None:
        storage = URL.create("sqlite", database=str(folder.resolve() / "study.db")).render_as_string()
    worker = Worker(objective, storage, name, trials, grace_period, verbose)
    study = worker.open()
    if (folder / "trials.csv").exists() and not study.trials:
        raise UsageError(
            f"{folder} holds the results of trials that this storage lacks. Pass their --storage, or another --out."
        )
    objective.check_study(study)
    write_table(folder / "study.toml", definition)
    if not study.trials:
        study.enqueue_trial(objective.starting_params, skip_if_exists=True)

    _run_workers(worker, workers)
    results = _rerun_finalists(study, objective, finalists, finalist_seeds, workers, verbose)
    report.write_trials(study, results, folder / "trials.csv")
    report.draw_history(study, cost_name(objective.base), folder / "history.png")
    report.draw_importance(study, folder / "importance.png")
    number = min(results, key=lambda number: fmean(results[number]), default=None)
    if number is None:
        causes = [trial.user_attrs["diverged"] for trial in study.trials if "diverged" in trial.user_attrs]
        if causes and not study.get_trials(states=[TrialState.COMPLETE]):
            raise FloatingPointError(f"Every trial diverged, so there is no winner. {causes[-1]}")
        raise UsageError("No trial ended an episode on every seed, so there is no winner. Raise --timesteps.")
    settings = replace(objective.settings(study.trials[number].params), seed=0, stop_when_solved=False)
    write_table(folder / "best.toml", settings.to_table())
    return Winner(number, settings, results[number])


def _check_folder(folder: Path, name: str) -> None:
    """Raise if the study would overwrite files that are not its own."""
    stored = dict(flatten(read_table(folder / "study.toml"))) if (folder / "study.toml").exists() else {}
    # Every study.toml that tune writes has both. One that a user typed seldom does.
    if stored.get("preset") is False and "tune.study_name" in stored:
        if (other := str(stored["tune.study_name"])) != name:
            raise UsageError(f"{folder} holds the results of another study, {other!r}. Choose another --out.")
    elif taken := next((file for file in _FILES if (folder / file).exists()), None):
        raise UsageError(f"{folder} already holds a {taken} from elsewhere. Choose another --out.")


def _run_workers(worker: Worker, count: int) -> None:
    lock = _PROCESSES.Lock()
    children = [_PROCESSES.Process(target=run_in_child, args=(worker, lock)) for _ in range(count if count > 1 else 0)]
    try:
        for child in children:
            child.start()
        for child in children:
            child.join()
    finally:
        for child in filter(lambda child: child.is_alive(), children):
            child.join(timeout=5)  # time to put its trial back in the queue
            child.kill()
    # Alone, this does all the work. After children, it does whatever they died before finishing.
    worker.run(_PROCESSES.Lock())


def _rerun_finalists(
    study: optuna.Study, objective: Objective, count: int, seeds: int, workers: int, verbose: bool
) -> dict[int, list[float]]:
    """Return each finalist's costs on fresh seeds. They are kept in the study, so a resumed one does not rerun them."""
    complete = [trial for trial in study.get_trials(states=[TrialState.COMPLETE]) if trial.value != math.inf]
    best = sorted(complete, key=lambda trial: trial.values)[:count]
    keys = {(t.number, seed): f"finalist:{t.number}:{seed}" for t in best for seed in range(seeds)}
    settings = {trial.number: objective.settings(trial.params) for trial in best}
    known = study.user_attrs
    missing = [job for job, key in keys.items() if key not in known]
    if verbose and missing:
        print(f"Rerunning the best {len(best)} on {seeds} fresh seeds each.", file=sys.stderr, flush=True)
    with ExitStack() as stack:
        run = map
        if workers > 1 and missing:
            pool = ProcessPoolExecutor(workers, _PROCESSES)
            stack.callback(pool.shutdown, cancel_futures=True)
            run = pool.map  # type: ignore[assignment]
        costs = run(_finalist_cost, [settings[number] for number, _ in missing], [seed for _, seed in missing])
        for job, cost in zip(missing, costs, strict=True):
            study.set_user_attr(keys[job], cost if math.isfinite(cost) else None)
    known = {key: math.inf if cost is None else cost for key, cost in study.user_attrs.items()}
    return {trial.number: [known[keys[trial.number, seed]] for seed in range(seeds)] for trial in best}


def _finalist_cost(settings: Settings, seed: int) -> float:
    try:
        return run_cost(settings, FIRST_FINALIST_SEED + seed)
    except FloatingPointError:
        return math.inf
