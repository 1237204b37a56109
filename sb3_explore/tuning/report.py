"""A study's trials as a CSV file and two figures."""

import csv
import math
import warnings
from pathlib import Path

import numpy as np
import optuna
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.trial import TrialState

from sb3_explore.experiments.output import as_cell
from sb3_explore.experiments.settings import Settings
from sb3_explore.files import replacing
from sb3_explore.tuning.objective import count_reached, rounded
from sb3_explore.tuning.workers import FINISHED

_MARKS = {
    "complete": "C0o",
    "all runs reached the target": "C0o",
    "some reached it": "C1s",
    "none reached the target": "C3^",
}
_COMPLETE, _ALL, _SOME, _NONE = _MARKS
_COLUMNS = (
    "trial",
    "state",
    "cost",
    "seed_costs",
    "finalist_costs",
    "seconds",
    "seeds_reached",
    "finalist_seeds_reached",
)


def write_trials(study: optuna.Study, settings: Settings, finalists: dict[int, list[float]], path: Path) -> None:
    trials = study.get_trials(states=FINISHED)
    names = list(dict.fromkeys(name for trial in trials for name in trial.params))
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(as_cell, [*_COLUMNS, *names]))
        for trial in trials:
            state = "diverged" if "diverged" in trial.user_attrs else trial.state.name.lower()
            costs = (trial.user_attrs.get("costs"), finalists.get(trial.number))
            writer.writerow(
                [
                    trial.number,
                    state,
                    rounded(trial.value or 0) if trial.state == TrialState.COMPLETE else "",
                    *("" if values is None else list(map(rounded, values)) for values in costs),
                    round(trial.duration.total_seconds()) if trial.duration is not None else "",
                    *("" if values is None else count_reached(settings, values) for values in costs),
                    *(as_cell(trial.params.get(name, "")) for name in names),
                ]
            )


def draw_history(study: optuna.Study, settings: Settings, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="trial", ylabel="cost" if settings.has_target else "cost (minus the mean return)")
    complete = study.get_trials(states=[TrialState.COMPLETE])
    numbers, costs = np.array([[trial.number, rounded(trial.value or 0)] for trial in complete]).reshape(-1, 2).T
    labels = np.array([_how_many_reached(settings, trial.user_attrs["costs"]) for trial in complete])
    for label, style in _MARKS.items():
        if label in labels:
            axes.plot(numbers[labels == label], costs[labels == label], style, label=label)
    axes.step(numbers, np.minimum.accumulate(costs), "k", linewidth=1, where="post", label="best so far")
    pruned = [trial.number for trial in study.get_trials(states=[TrialState.PRUNED])]
    axes.plot(pruned, [0.97] * len(pruned), "x", color="0.5", transform=axes.get_xaxis_transform(), label="pruned")
    axes.margins(y=0.1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    _save(figure, path)


def _how_many_reached(settings: Settings, costs: list[float]) -> str:
    reached = count_reached(settings, costs)
    return _COMPLETE if reached is None else _ALL if reached == len(costs) else _SOME if reached else _NONE


def draw_importance(study: optuna.Study, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="importance (PED-ANOVA, over complete trials)")
    costs = {trial.value for trial in study.get_trials(states=[TrialState.COMPLETE]) if math.isfinite(trial.value or 0)}
    if len(costs) < 2:
        axes.text(0.5, 0.5, "This takes two complete trials with different costs.", ha="center")
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it is experimental, and that few trials say little
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
            importances = optuna.importance.get_param_importances(study, evaluator=evaluator)
        axes.barh(range(len(importances)), list(importances.values()))
        axes.set_yticks(range(len(importances)), list(importances), parse_math=False)
        axes.invert_yaxis()
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, dpi=100)
