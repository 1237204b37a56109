"""A whole comparison: its plan, the runs that its folder lacks, and then its report."""

import os
import pickle
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from operator import attrgetter
from pathlib import Path
from typing import Any

from sb3_explore.errors import UsageError, check_bool, check_integer
from sb3_explore.experiments.comparing import report
from sb3_explore.experiments.comparing.comparison import Comparison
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
from sb3_explore.experiments.comparing.plan import Experiment, Job, check_goes_on, plan, suite_in
from sb3_explore.experiments.comparing.published import published_beside
from sb3_explore.experiments.output import warning_on_failure
from sb3_explore.experiments.processes import MAX_WORKERS
from sb3_explore.experiments.runs.callbacks import as_list, check_callbacks, pickled
from sb3_explore.experiments.runs.folder import locked
from sb3_explore.experiments.runs.interrupts import deferring_signals
from sb3_explore.experiments.runs.progress import RunsBar
from sb3_explore.experiments.settings import Settings
from sb3_explore.experiments.settings.tables import Table
from sb3_explore.files import remove_drafts, replacing

MAX_SEEDS = 1_000


def compare(
    *layers: Mapping[str, Any],
    out: str | os.PathLike[str],
    seeds: int = 5,
    workers: int = 1,
    scheduler: str | None = None,
    progress_bar: bool = False,
    evaluate: int = 0,
    callbacks: Any = None,
    published: bool = True,
    **settings: Any,
) -> Comparison:
    """Train each bonus or variant on each task over several seeds, and write the tables and figures into ``out``.

    Runs that ``out`` holds already are kept or resumed, with their stored settings wherever none is named here.

    :param layers: tables of settings, each laid over the last
    :param seeds: how many, counting up from the setting ``seed``
    :param workers: processes on this machine. With more than one, call this under ``if __name__ == "__main__":``.
    :param scheduler: the address of a ``dask.distributed`` cluster, which runs everything in place of ``workers``
    :param evaluate: how many fresh episodes each run's best agent is judged by. With 0, it is as many as the stored
        runs were judged by, or else the suite's number, or 20.
    :param callbacks: as ``train`` takes them. Each run gets a copy of its own.
    :param published: show a suite's published results beside these
    :param settings: more settings. ``env``, ``algorithm`` and ``exploration`` may be lists. ``suite`` names a set of
        tasks, and ``variants`` holds by name each variant's settings, or the path of a file of them.
    """
    options = {"seeds": seeds, "workers": workers, "scheduler": scheduler, "progress_bar": progress_bar}
    return Runner(
        [*layers, settings], out, **options, evaluate=evaluate, callbacks=callbacks, published=published
    ).run()


#: What ``compare`` takes beside the settings, with the defaults.
OPTIONS: Table = dict(compare.__kwdefaults__ or {})


class Runner:
    """Making one checks the plan, and writes nothing.

    :param options: any of ``OPTIONS``
    """

    def __init__(self, layers: Sequence[Mapping[str, Any]], out: str | os.PathLike[str], **options: Any) -> None:
        options = OPTIONS | options
        seeds, scheduler = check_integer("seeds", options["seeds"], 1, MAX_SEEDS), options["scheduler"]
        self.workers = check_integer("workers", options["workers"], 1, MAX_WORKERS)
        if scheduler is not None and self.workers > 1:
            raise UsageError("Give --workers or --scheduler, not both. A cluster has its own workers.")
        self.folder, self._evaluate = Path(out), check_integer("evaluate", options["evaluate"], 0)
        self._scheduler, self._progress_bar = scheduler, options["progress_bar"]
        self._callbacks = pickled(callbacks := options["callbacks"])
        self._suite, self._published = suite_in(layers), check_bool("published", options["published"])
        self.experiments = plan(layers, seeds, self.folder)
        for experiment in self.experiments:  # a mistake must not wait for each run to meet it
            check_callbacks([*as_list(experiment.settings.callbacks), *as_list(callbacks)])
        if self.workers > 1 or scheduler is not None:
            pickle.dumps([each.settings.env for each in self.experiments])  # a task that cannot travel says so now
        report.check_folder(self.folder)

    def run(self, notes: Sequence[str] = ()) -> Comparison:
        """:param notes: go beneath the tables"""
        experiments, folder = self.experiments, self.folder
        with deferring_signals(), locked(folder):
            played = (len(run.read_evaluation()) for experiment in experiments for run in experiment.stored_runs())
            usual = (self._suite and self._suite.evaluate) or EVALUATION_EPISODES
            evaluate = self._evaluate or max(played, default=0) or usual
            entries = report.read_entries(experiments, self._train(evaluate), folder)
            if self._suite and self._published:
                ours, about_ours = published_beside(self._suite, entries)
                entries, notes = entries + ours, [*notes, *about_ours]
            comparison = report.judge(experiments, entries, evaluate, notes)
            report.write_tables(comparison, folder)
            report.save_figures(comparison, entries, folder)
            return comparison

    def _train(self, evaluate: int) -> dict[Path, str]:
        """Finish the runs, and return why each failed one failed."""
        folder, total = self.folder, sum(len(experiment.seeds) for experiment in self.experiments)
        jobs = [job._replace(callbacks=self._callbacks) for job in _missing_jobs(self.experiments, evaluate)]
        with ExitStack() as stack:
            is_remote = self._scheduler is not None and jobs
            client = stack.enter_context(connect_to_cluster(str(self._scheduler))) if is_remote else None
            recall_runs(folder)
            remove_drafts(folder)
            bar = stack.enter_context(closing(RunsBar(total, total - len(jobs), is_shown=self._progress_bar)))
            outcomes = run_on_cluster(client, jobs, folder) if client else run_locally(jobs, self.workers, bar.advance)
            return _collect(outcomes, bar)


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
