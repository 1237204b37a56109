"""A whole comparison: its folder, the runs that it lacks, and its report."""

import os
import pickle
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from operator import attrgetter
from pathlib import Path
from typing import Any

from sb3_explore.errors import UsageError, check_integer
from sb3_explore.experiments.comparing.jobs import (
    ERROR,
    EVALUATION_EPISODES,
    Outcomes,
    connect_to_cluster,
    is_trained,
    recall_runs,
    run_locally,
    run_on_cluster,
)
from sb3_explore.experiments.comparing.plan import Experiment, Job, check_goes_on, plan
from sb3_explore.experiments.comparing.results import Comparison, RunResult, score
from sb3_explore.experiments.figures.bands import Curves, save_curves
from sb3_explore.experiments.output import warning_on_failure
from sb3_explore.experiments.processes import MAX_WORKERS
from sb3_explore.experiments.runs.callbacks import as_list, check_callbacks, pickled
from sb3_explore.experiments.runs.folder import locked
from sb3_explore.experiments.runs.interrupts import deferring_signals
from sb3_explore.experiments.runs.progress import RunsBar
from sb3_explore.experiments.settings import Settings
from sb3_explore.experiments.settings.tables import Table, read_text
from sb3_explore.files import refuse_taken, remove_drafts, replacing

MAX_SEEDS = 1_000
FILES = RESULTS, CURVES = "results.csv", "curves.png"
_FIRST_COLUMNS = "env,algorithm,exploration,seed,final_return,"


def compare(
    *layers: Mapping[str, Any],
    out: str | os.PathLike[str],
    seeds: int = 5,
    workers: int = 1,
    scheduler: str | None = None,
    progress_bar: bool = False,
    evaluate: int = 0,
    callbacks: Any = None,
    **settings: Any,
) -> Comparison:
    """Train each combination of task, algorithm and bonus on several seeds, and write results.csv and curves.png.

    Runs that ``out`` holds already are kept or resumed, with their stored settings wherever none is named here.

    The result prints as the table. Its ``runs`` are the rows of results.csv, its ``scores`` those of the table, and
    ``failed`` holds the runs that failed.

    :param layers: tables of settings, each laid over the last
    :param seeds: how many, counting up from the setting ``seed``
    :param workers: processes on this machine. With more than one, call this under ``if __name__ == "__main__":``.
    :param scheduler: the address of a ``dask.distributed`` cluster, which runs everything in place of ``workers``
    :param evaluate: how many fresh episodes each run's best agent is judged by. With 0, it is as many as the stored
        runs were judged by, or else 20.
    :param callbacks: as ``train`` takes them. Each run gets a copy of its own.
    :param settings: more settings. ``env``, ``algorithm`` and ``exploration`` may be lists.
    """
    seeds, workers = check_integer("seeds", seeds, 1, MAX_SEEDS), check_integer("workers", workers, 1, MAX_WORKERS)
    if scheduler is not None and workers > 1:
        raise UsageError("Give --workers or --scheduler, not both. A cluster has its own workers.")
    folder, evaluate = Path(out), check_integer("evaluate", evaluate, 0)
    experiments, copies = plan([*layers, settings], seeds, folder), pickled(callbacks)
    for experiment in experiments:  # a mistake must not wait for each run to meet it
        check_callbacks([*as_list(experiment.settings.callbacks), *as_list(callbacks)])
    if workers > 1 or scheduler is not None:
        pickle.dumps([experiment.settings.env for experiment in experiments])  # a task that cannot travel says so now
    with deferring_signals(), locked(folder), ExitStack() as stack:
        _check_folder(folder)
        played = (len(run.read_evaluation()) for experiment in experiments for run in experiment.stored_runs())
        evaluate = evaluate or max(played, default=0) or EVALUATION_EPISODES
        jobs = [job._replace(callbacks=copies) for job in _missing_jobs(experiments, evaluate)]
        client = stack.enter_context(connect_to_cluster(scheduler)) if scheduler is not None and jobs else None
        recall_runs(folder)
        remove_drafts(folder)
        total = seeds * len(experiments)
        with closing(RunsBar(total, total - len(jobs), is_shown=progress_bar)) as bar:
            outcomes = run_on_cluster(client, jobs, folder) if client else run_locally(jobs, workers, bar.advance)
            errors = _collect(outcomes, bar)
        return _report(experiments, errors, evaluate, folder)


def _check_folder(folder: Path) -> None:
    """Raise if the comparison would overwrite files that are not its own."""
    is_own = (folder / RESULTS).exists() and read_text(folder / RESULTS).startswith(_FIRST_COLUMNS)
    if not is_own:
        refuse_taken(folder, FILES)


def _missing_jobs(experiments: Sequence[Experiment], evaluate: int) -> list[Job]:
    """Return the runs that are not finished, seed by seed, so that every experiment has results early."""
    for experiment in experiments:
        for run in experiment.stored_runs():
            check_goes_on(run, experiment.settings)
    jobs: list[Job] = []
    for experiment in experiments:
        settings, runs = experiment.settings, {seed: experiment.folder(seed) for seed in experiment.seeds}
        if seeds := [
            s for s, run in runs.items() if len(run.read_evaluation()) != evaluate or not is_trained(run, settings)
        ]:
            experiment.check_runnable()
            config, earlier = settings.to_table(), _earlier_budgets(settings, experiments)
            jobs += [Job(config | {"seed": seed}, runs[seed].path.absolute(), evaluate, earlier) for seed in seeds]
    return sorted(jobs, key=lambda job: job.config["seed"])


def _earlier_budgets(settings: Settings, experiments: Sequence[Experiment]) -> list[Table]:
    """Return the smaller budgets that the stored runs of the same task and algorithm have had, in rising order.

    Schedules follow the budget, so a run that went straight to the larger one would not be a fair rival to those.
    """
    alike = attrgetter("env", "algorithm", "episodes", "timesteps")
    runs = [run for each in experiments if alike(each.settings) == alike(settings) for run in each.stored_runs()]
    unit = "episodes" if settings.episodes else "timesteps"
    budgets = {table.get(unit, 0) for run in runs for table in (*run.read_earlier_budgets(), run.read_config())}
    return [{unit: budget} for budget in sorted(budgets) if 0 < budget < settings.budget]


def _collect(outcomes: Outcomes, bar: RunsBar) -> dict[Path, str]:
    """Wait for the runs, and return why each failed one failed."""
    errors = {}
    with closing(outcomes):
        for job, failure in outcomes:
            bar.finish(job.path, has_failed=failure is not None)
            if failure is None:
                (job.path / ERROR).unlink(missing_ok=True)
                continue
            errors[job.path] = failure.cause
            with warning_on_failure("Saving", OSError), replacing(job.path / ERROR) as draft:
                draft.write_text(failure.details, encoding="utf-8")
    return errors


def _report(experiments: Sequence[Experiment], errors: Mapping[Path, str], evaluate: int, folder: Path) -> Comparison:
    runs, curves = [], []
    for experiment in experiments:
        settings = experiment.settings
        label = f"{settings.algorithm}, {settings.exploration}"
        curves.append(Curves(settings.env, label, [], [], by_steps=not settings.episodes))
        for seed in experiment.seeds:
            run = experiment.folder(seed)
            outcome = errors.get(run.path.absolute()) or run.read_episodes()
            runs.append(RunResult.of(experiment, seed, outcome))
            if not isinstance(outcome, str):
                curves[-1].boards.append(outcome)
                curves[-1].coverage.append(run.read_coverage())
    comparison = Comparison(runs, [score(experiment, runs) for experiment in experiments], evaluate)
    comparison.write_csv(folder / RESULTS)
    with warning_on_failure(f"Saving {folder / CURVES}"):
        save_curves(curves, folder / CURVES)
    return comparison
