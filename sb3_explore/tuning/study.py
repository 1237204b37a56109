"""A whole study: its trials, the rerun of its finalists, and its folder."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import optuna
from filelock import FileLock
from optuna.trial import TrialState
from sqlalchemy import URL

from sb3_explore.errors import UsageError, check_integer
from sb3_explore.experiments.output import warning_on_failure
from sb3_explore.experiments.processes import MAX_WORKERS, map_in_processes
from sb3_explore.experiments.runs.interrupts import deferring_signals
from sb3_explore.experiments.settings import Settings
from sb3_explore.experiments.settings.tables import flatten, nest, read_table, write_table
from sb3_explore.files import refuse_taken, remove_drafts
from sb3_explore.tuning import report
from sb3_explore.tuning.finalists import rerun_finalists
from sb3_explore.tuning.objective import MAX_SEEDS, Objective
from sb3_explore.tuning.storage import naming_storage
from sb3_explore.tuning.workers import Worker

MAX_GRACE_PERIOD = 86_400
FILES = ("best.toml", "history.png", "importance.png", "study.toml", "trials.csv")


@dataclass
class Winner:
    trial: int
    settings: Settings
    #: On the fresh seeds, which is the honest figure: the trial's own was picked for being low.
    costs: list[float]


def cost_name(settings: Settings) -> str:
    if not settings.has_target:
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
    trials, finalists = check_integer("trials", trials), check_integer("finalists", finalists)
    finalist_seeds = check_integer("finalist_seeds", finalist_seeds, 1, MAX_SEEDS)
    workers = check_integer("workers", workers, 1, MAX_WORKERS)
    grace_period = check_integer("grace_period", grace_period, 2, MAX_GRACE_PERIOD)
    options = {"trials": trials, "finalists": finalists, "finalist_seeds": finalist_seeds}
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
    study, _ = worker.open()
    lock_file = folder / ".lock"
    with naming_storage(storage), deferring_signals():
        if (folder / "trials.csv").exists() and not study.trials:
            raise UsageError(
                f"{folder} holds the results of trials that this storage lacks. Pass their --storage, or another --out."
            )
        objective.check_study(study)
        with FileLock(lock_file):
            remove_drafts(folder)
            write_table(folder / "study.toml", definition)
            if not study.trials:
                study.enqueue_trial(objective.starting_params, skip_if_exists=True)

        if workers > 1:
            list(map_in_processes(partial(_work, lock_file), [worker] * workers, workers, lambda *_: None))
        # Alone, this does all the work. After other processes, it does whatever they died before finishing.
        worker.run(lock_file)
        results = rerun_finalists(study, worker, finalists, finalist_seeds, workers, folder)
        with FileLock(lock_file):
            return _write_results(study, objective, results, folder)


def _work(lock_file: Path, worker: Worker, _on_progress: object) -> None:
    worker.run(lock_file)


def _write_results(study: optuna.Study, objective: Objective, results: dict[int, list[float]], folder: Path) -> Winner:
    """Write the winner first, since the disk may not hold everything."""
    winner = None
    if results:
        number = min(results, key=lambda number: fmean(results[number]))
        settings = replace(objective.settings(study.trials[number].params), seed=0, stop_when_solved=False)
        write_table(folder / "best.toml", settings.to_table())
        winner = Winner(number, settings, results[number])
    report.write_trials(study, results, folder / "trials.csv")
    with warning_on_failure(f"Saving {folder / 'history.png'}"):
        report.draw_history(study, cost_name(objective.base), folder / "history.png")
    with warning_on_failure(f"Saving {folder / 'importance.png'}"):
        report.draw_importance(study, folder / "importance.png")
    if winner is not None:
        return winner
    causes = [trial.user_attrs["diverged"] for trial in study.trials if "diverged" in trial.user_attrs]
    if causes and not study.get_trials(states=[TrialState.COMPLETE]):
        raise FloatingPointError(f"Every trial diverged, so there is no winner. {causes[-1]}")
    raise UsageError("No trial ended an episode on every seed, so there is no winner. Raise --timesteps.")


def _check_folder(folder: Path, name: str) -> None:
    """Raise if the study would overwrite files that are not its own."""
    stored = dict(flatten(read_table(folder / "study.toml"))) if (folder / "study.toml").exists() else {}
    # Every study.toml that tune writes has both. One that a user typed seldom does.
    if stored.get("preset") is False and "tune.study_name" in stored:
        if (other := str(stored["tune.study_name"])) != name:
            raise UsageError(f"{folder} holds the results of another study, {other!r}. Choose another --out.")
    else:
        refuse_taken(folder, FILES)
