"""A whole study: its trials, the rerun of its finalists on fresh seeds, and its folder."""

import math
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
from filelock import FileLock
from optuna.trial import TrialState
from sqlalchemy import URL

from sb3_explore.errors import UsageError, check_integer, unknown
from sb3_explore.experiments.comparing.jobs import Failure, run_locally
from sb3_explore.experiments.comparing.plan import Job
from sb3_explore.experiments.output import say, warning_on_failure
from sb3_explore.experiments.processes import MAX_WORKERS, map_in_processes
from sb3_explore.experiments.runs.evaluation import evaluate
from sb3_explore.experiments.runs.folder import RunFolder, locked
from sb3_explore.experiments.runs.interrupts import deferring_signals
from sb3_explore.experiments.settings import Settings, names_in, resolve_stored, with_defaults
from sb3_explore.experiments.settings.naming import DEFAULT_ENV
from sb3_explore.experiments.settings.tables import (
    Table,
    differences,
    flatten,
    fold_keys,
    merge,
    nest,
    read_table,
    without,
    write_table,
)
from sb3_explore.files import refuse_taken, remove_drafts
from sb3_explore.tuning import report
from sb3_explore.tuning.objective import (
    FIRST_FINALIST_SEED,
    MAX_SEEDS,
    NOT_THE_OBJECTIVE,
    Objective,
    cost,
    count_reached,
    describe_cost,
)
from sb3_explore.tuning.workers import Worker, naming_storage

TRIALS = 50
#: What a table ``tune`` may hold for the objective. The rest is for the study.
OF_THE_OBJECTIVE = ("seeds", "default_search")
MAX_GRACE_PERIOD = 86_400
FILES = ("best.toml", "history.png", "importance.png", "study.toml", "trials.csv")


@dataclass
class Winner:
    trial: int
    settings: Settings
    #: On the fresh seeds, which is the honest figure: the trial's own was picked for being low.
    costs: list[float]

    @property
    def reached(self) -> int | None:
        """How many of its runs on the fresh seeds reached the target, or None if there is no target."""
        return count_reached(self.settings, self.costs)

    def __str__(self) -> str:
        cost = describe_cost(self.settings, self.costs)
        return f"Trial {self.trial} wins on {len(self.costs)} fresh seeds, with {cost}."


def tune(
    objective: Objective,
    out: str | os.PathLike[str],
    trials: int = TRIALS,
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
    :param workers: processes on this machine
    :param storage: a database URL; a SQLite file in ``out`` if left out
    :param study_name: by default, the algorithm, the bonus and the environment
    :param finalists: how many of the best trials are rerun
    :param finalist_seeds: how many fresh seeds each of them gets
    :param grace_period: a trial whose worker has been silent for this many seconds is run again
    """
    trials, finalists = check_integer("trials", trials), check_integer("finalists", finalists)
    finalist_seeds = check_integer("finalist_seeds", finalist_seeds, 1, MAX_SEEDS)
    workers = check_integer("workers", workers, 1, MAX_WORKERS)
    grace_period = check_integer("grace_period", grace_period, 2, MAX_GRACE_PERIOD)
    if workers > 1:
        pickle.dumps(objective.base.env)  # a task that cannot travel says so now
    options = {"trials": trials, "finalists": finalists, "finalist_seeds": finalist_seeds}
    folder = Path(out)
    if not (stored := read_study(folder).get("tune", {})):
        refuse_taken(folder, FILES)
    name = str(study_name or stored.get("study_name", objective.base.name))
    if (other := str(stored.get("study_name", name))) != name:
        raise UsageError(f"{folder} holds the results of another study, {other!r}. Choose another --out.")
    named = stored.get("named", []) if stored else list(names_in(objective.given))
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
        definition = objective.base.to_table() | {
            "tune": options | {"seeds": objective.seeds, "default_search": False, "study_name": name, "named": named},
            "search": nest(objective.space.table),
        }
        with FileLock(lock_file):
            remove_drafts(folder)
            write_table(folder / "study.toml", definition)

        if workers > 1:
            list(map_in_processes(partial(_work, lock_file), [worker] * workers, workers, lambda *_: None))
        # Alone, this does all the work. After other processes, it does whatever they died before finishing.
        worker.run(lock_file)
        results = _rerun_finalists(study, worker, finalists, finalist_seeds, workers, folder)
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
    report.write_trials(study, objective.base, results, folder / "trials.csv")
    with warning_on_failure(f"Saving {folder / 'history.png'}"):
        report.draw_history(study, objective.base, folder / "history.png")
    with warning_on_failure(f"Saving {folder / 'importance.png'}"):
        report.draw_importance(study, folder / "importance.png")
    if winner is not None:
        return winner
    causes = [trial.user_attrs["diverged"] for trial in study.trials if "diverged" in trial.user_attrs]
    if causes and not study.get_trials(states=[TrialState.COMPLETE]):
        raise FloatingPointError(f"Every trial diverged, so there is no winner. {causes[-1]}")
    raise UsageError("No trial ended an episode on every seed, so there is no winner. Raise --timesteps.")


def tune_table(table: Any, known: Sequence[str]) -> Table:
    """Return a file's table ``tune``, which may hold only these keys."""
    if not isinstance(table, Mapping):
        raise UsageError(f"tune must be a table, not {table!r}.")
    # A study.toml also records which names its first command gave.
    options = without(fold_keys(table), ["named"])
    for key in options.keys() - set(known):
        raise unknown("setting under tune", key, known)
    return options


def read_study(folder: Path) -> Table:
    """Return the definition that ``tune`` wrote in a folder, or an empty table."""
    stored = read_table(folder / "study.toml") if (folder / "study.toml").is_file() else {}
    # Every study.toml that tune writes has both. One that a user typed seldom does.
    return stored if stored.get("preset") is False and "tune.study_name" in dict(flatten(stored)) else {}


def default_folder(layers: Sequence[Mapping[str, Any]]) -> Path:
    """Return the folder that is named after the study. An earlier default algorithm or bonus gave it another name."""
    layers = [{"env": DEFAULT_ENV}, *layers]
    earlier = [folder for folder in sorted(Path("runs").glob("tune-*")) if _could_have_made(layers, folder)]
    try:
        usual = Path("runs", f"tune-{Settings.resolve(*layers).name}")
        if usual in earlier or not earlier:
            return usual
    except UsageError:  # the settings that were given for an earlier default need not suit today's
        if not earlier:
            raise
    if len(earlier) > 1:
        raise UsageError(f"This command could go on with {' or '.join(map(str, earlier))}. Choose a folder with --out.")
    return earlier[0]


def _could_have_made(layers: Sequence[Mapping[str, Any]], folder: Path) -> bool:
    with suppress(UsageError):
        stored, names = read_study(folder), names_in(merge(*layers))
        if stored and names.items() <= stored.items() and names.keys() >= set(stored["tune"].get("named", ())):
            config = without(stored, ("tune", "search"))
            tables = config, resolve_stored(folder, config, *layers).to_table()
            return not differences(*(without(with_defaults(table), NOT_THE_OBJECTIVE) for table in tables))
    return False


def _rerun_finalists(
    study: optuna.Study, worker: Worker, count: int, seeds: int, workers: int, folder: Path
) -> dict[int, list[float]]:
    """Return each finalist's costs, by its trial's number. Its runs are ordinary run folders, beneath ``folder``.

    The costs are kept in the study, so none is run twice.
    """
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
    play = partial(evaluate, job.path, seed=job.config["seed"], env=job.config["env"], return_successes=True)
    player = play if plays else None
    value = cost(Settings.resolve(job.config), run.read_episodes(), run.read_summary()["coverage"] or 0, player)
    return value if math.isfinite(value) else None
