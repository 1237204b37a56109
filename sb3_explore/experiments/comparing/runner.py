"""A whole comparison: its folder, the runs that it lacks, and its report."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from sb3_explore.errors import UsageError, check_integer
from sb3_explore.experiments.comparing.cluster import connect, recall_runs, run_on_cluster
from sb3_explore.experiments.comparing.jobs import Outcomes, run_locally
from sb3_explore.experiments.comparing.plan import Experiment, Job, plan
from sb3_explore.experiments.comparing.results import Comparison, RunResult, score
from sb3_explore.experiments.figures.bands import Curves, save_curves
from sb3_explore.experiments.output import warning_on_failure
from sb3_explore.experiments.processes import MAX_WORKERS
from sb3_explore.experiments.runs.folder import RunFolder, locked
from sb3_explore.experiments.runs.interrupts import deferring_signals
from sb3_explore.experiments.runs.learning import is_finished
from sb3_explore.experiments.runs.progress import RunsBar
from sb3_explore.experiments.settings.tables import read_text
from sb3_explore.files import refuse_taken, remove_drafts, replacing

MAX_SEEDS = 1_000
FILES = RESULTS, CURVES = "results.csv", "curves.png"
ERROR = "error.txt"
_FIRST_COLUMNS = "env,algorithm,exploration,seed,final_return,"


def compare(
    *layers: Mapping[str, Any],
    out: str | os.PathLike[str],
    seeds: int = 5,
    workers: int = 1,
    scheduler: str | None = None,
    progress_bar: bool = False,
    evaluate: int = 0,
    **settings: Any,
) -> Comparison:
    """Train each combination of task, algorithm and bonus on several seeds, and write results.csv and curves.png.

    Runs that ``out`` holds already are kept or resumed. A run that fails is in the result's ``failed``.

    :param layers: tables of settings, each laid over the last
    :param seeds: how many, counting up from the setting ``seed``
    :param workers: processes on this machine. With more than one, call this under ``if __name__ == "__main__":``.
    :param scheduler: the address of a ``dask.distributed`` cluster, which runs everything in place of ``workers``
    :param evaluate: judge each run by so many episodes of its best agent, in place of its last training episodes
    :param settings: more settings. ``env``, ``algorithm`` and ``exploration`` may be lists.
    """
    seeds, workers = check_integer("seeds", seeds, 1, MAX_SEEDS), check_integer("workers", workers, 1, MAX_WORKERS)
    if scheduler is not None and workers > 1:
        raise UsageError("Give --workers or --scheduler, not both. A cluster has its own workers.")
    folder = Path(out)
    experiments = plan([*layers, settings], seeds, folder, check_integer("evaluate", evaluate, 0))
    with deferring_signals(), locked(folder), ExitStack() as stack:
        _check_folder(folder)
        jobs = _missing_jobs(experiments)
        client = stack.enter_context(connect(scheduler)) if scheduler is not None and jobs else None
        recall_runs(folder)
        remove_drafts(folder)
        total = seeds * len(experiments)
        with closing(RunsBar(total, total - len(jobs), is_shown=progress_bar)) as bar:
            outcomes = run_on_cluster(client, jobs, folder) if client else run_locally(jobs, workers, bar.advance)
            errors = _collect(outcomes, bar)
        return _report(experiments, errors, folder)


def _check_folder(folder: Path) -> None:
    """Raise if the comparison would overwrite files that are not its own."""
    is_own = (folder / RESULTS).exists() and read_text(folder / RESULTS).startswith(_FIRST_COLUMNS)
    if not is_own:
        refuse_taken(folder, FILES)


def _missing_jobs(experiments: Sequence[Experiment]) -> list[Job]:
    """Return the runs that are not finished, seed by seed, so that every experiment has results early."""
    jobs: list[Job] = []
    for experiment in experiments:
        experiment.check_stored()
        if seeds := [seed for seed in experiment.seeds if not _is_done(experiment, experiment.folder(seed))]:
            experiment.check_runnable()
        jobs += map(experiment.job, seeds)
    return sorted(jobs, key=lambda job: job.config["seed"])


def _is_done(experiment: Experiment, run: RunFolder) -> bool:
    if not run.summary.exists() or (run.path / ERROR).exists():
        return False
    if experiment.evaluate and len(run.read_evaluation()) != experiment.evaluate:
        return False
    # Episodes are written ahead of the checkpoint, so only those that the summary knows of have been saved.
    summary, board = run.read_summary(), run.read_episodes()
    return summary.get("episodes") == len(board) and is_finished(experiment.settings, board, summary["timesteps"])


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


def _report(experiments: Sequence[Experiment], errors: Mapping[Path, str], folder: Path) -> Comparison:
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
    comparison = Comparison(runs, [score(experiment, runs) for experiment in experiments])
    comparison.write_csv(folder / RESULTS)
    with warning_on_failure(f"Saving {folder / CURVES}"):
        save_curves(curves, folder / CURVES)
    return comparison
