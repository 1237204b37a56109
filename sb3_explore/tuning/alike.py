"""Tuning every row of a comparison with one budget, and comparing the winners on fresh seeds."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sb3_explore.errors import UsageError, check_integer
from sb3_explore.experiments.comparing.comparison import Comparison
from sb3_explore.experiments.comparing.plan import Experiment, for_a_run
from sb3_explore.experiments.comparing.runner import OPTIONS, Runner
from sb3_explore.experiments.output import say
from sb3_explore.experiments.settings.tables import NONE, Table, flatten, fold_keys, merge, read_text, without
from sb3_explore.tuning.objective import FIRST_FINALIST_SEED, FIRST_TUNING_SEED, MAX_SEEDS, Objective
from sb3_explore.tuning.space import entries
from sb3_explore.tuning.study import OF_THE_OBJECTIVE, TRIALS, read_study, tune, tune_table

_OF_THE_STUDY = ("trials", "finalists", "finalist_seeds", "grace_period")
_STUDY = "study"


def tune_and_compare(
    *layers: Mapping[str, Any], out: str | os.PathLike[str], trials: int | None = None, **settings: Any
) -> Comparison:
    """Run a study of the same size for each variant on each task, and compare the winners on seeds that none has seen.

    :param layers: tables of settings, each laid over the last
    :param trials: of each study. If left out, it is that of the studies in ``out``, or else 50.
    :param settings: all that ``compare`` takes. ``search`` changes the search space, here or inside a variant, and
        ``tune`` is a table of ``seeds``, ``finalists``, ``finalist_seeds``, ``default_search`` and ``grace_period``.
    """
    of_the_comparison = {key: settings.pop(key) for key in OPTIONS if key in settings}
    tables = [fold_keys(layer) for layer in (*layers, settings)]
    runner = Runner([without(table, ["tune"]) for table in tables], out, **of_the_comparison)
    options = _options(merge(*tables).get("tune", {}), trials, runner.experiments)
    of_the_objective = {key: options.pop(key) for key in OF_THE_OBJECTIVE if key in options}
    # All are checked before any is run.
    objectives = [_objective(experiment, of_the_objective) for experiment in runner.experiments]
    is_verbose, winners = bool(of_the_comparison.get("progress_bar")), []
    for number, (experiment, objective) in enumerate(zip(runner.experiments, objectives, strict=True), start=1):
        if is_verbose:
            name = experiment.variant or experiment.settings.exploration
            say(f"Study {number} of {len(objectives)}: {name} on {experiment.settings.env}", sys.stderr)
        winner = tune(objective, experiment.path / _STUDY, workers=runner.workers, verbose=is_verbose, **options)
        _check_size(experiment.path / _STUDY, options["trials"])
        given = experiment.settings
        tuned = replace(winner.settings, seed=given.seed, stop_when_solved=given.stop_when_solved)
        # More trials may bring another winner, whose runs then go beside these.
        winners.append(replace(experiment, settings=tuned, path=experiment.path / f"trial-{winner.trial}"))
    runner.experiments = winners
    budget = f"{options['trials']} trial(s) of {objectives[0].seeds} seed(s)"
    return runner.run([f"Each row that was run was tuned on each task with {budget}, and judged on other seeds."])


def _options(table: Any, trials: int | None, experiments: list[Experiment]) -> Table:
    """Return what every study gets. A row that is added later gets the budget of those before it."""
    given = tune_table(table, (*OF_THE_OBJECTIVE, *_OF_THE_STUDY))
    stored = [read_study(experiment.path / _STUDY).get("tune", {}) for experiment in experiments]
    largest = max(stored, key=lambda each: each.get("trials", 0))
    options = {"trials": TRIALS} | {key: largest[key] for key in ("seeds", *_OF_THE_STUDY) if key in largest}
    options |= given | ({} if trials is None else {"trials": trials})
    options["trials"] = check_integer("trials", options["trials"])
    for experiment in experiments:
        _check_size(experiment.path / _STUDY, options["trials"])
    return options


def _check_size(folder: Path, trials: int) -> None:
    file = folder / "trials.csv"
    if file.exists() and (done := len(read_text(file).splitlines()) - 1) > trials:
        raise UsageError(f"The study in {folder} has had {done} trials, so every row needs as many. Raise --trials.")


def _objective(experiment: Experiment, options: Table) -> Objective:
    if experiment.seeds.start < FIRST_FINALIST_SEED + MAX_SEEDS and experiment.seeds.stop > FIRST_TUNING_SEED:
        raise UsageError(f"Tuning takes seeds from {FIRST_TUNING_SEED:,} up. Compare the winners on smaller ones.")
    experiment.check_runnable()
    search: Table = {}
    for layer in experiment.layers:
        if not isinstance(own := layer.get("search", {}), Mapping):
            raise UsageError(f"search must be a table, not {own!r}.")
        # What an ablation fixes stays fixed, even if the others search it.
        fixed = [] if layer.get("preset") is False else [name for name, _ in flatten(layer)]
        search = without(search, fixed) | dict(entries(own))
    if experiment.settings.exploration == NONE:
        search = {name: entry for name, entry in search.items() if not name.startswith("bonus_")}
    return Objective(*for_a_run(experiment.layers), search=search, **options)
