"""Several runs in one figure, with a band over the seeds of each experiment."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_explore.errors import UsageError
from sb3_explore.experiments.algorithms import ALGORITHMS, algorithm_name
from sb3_explore.experiments.comparing.packing import EPISODES, PackedRun, unpack
from sb3_explore.experiments.figures.returns import draw_target, judged_values, label_coverage
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.scores import WINDOW, Scoreboard, mean_so_far
from sb3_explore.experiments.settings import BUDGETS, NOT_OF_LEARNING, with_defaults
from sb3_explore.experiments.settings.tables import Table, flatten, without
from sb3_explore.files import replacing

Run: TypeAlias = RunFolder | PackedRun

# Runs that differ only in these are seeds of one experiment.
_NOT_THE_EXPERIMENT = (*NOT_OF_LEARNING, "seed", "figure", "figure_dimensions", "tensorboard_log")


def compare(paths: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str]) -> dict[str, list[Scoreboard]]:
    """Draw the runs in and beneath ``paths`` to the file ``out``, and return them by experiment."""
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    # PGF is source for TeX, and needs it installed.
    if Path(out).suffix.lower().lstrip(".") not in figure.canvas.get_supported_filetypes().keys() - {"pgf"}:
        raise UsageError(f"{out} must be a picture's file name, such as comparison.png.")
    groups = group_runs(find_runs(paths))
    experiments = {name: [run.read_episodes() for run in runs] for name, runs in groups.items()}
    coverage = [[run.read_coverage() for run in runs] for runs in groups.values()]
    if any(map(any, coverage)):
        axes, beside = figure.subplots(1, 2, width_ratios=(3, 2))
        draw_coverage(beside, coverage)
    else:
        axes = figure.add_subplot()
    draw_curves(axes, experiments)
    draw_legend(figure, columns=2)
    with replacing(out) as draft:
        figure.savefig(draft, dpi=100)
    return experiments


def find_runs(paths: Sequence[str | os.PathLike[str]]) -> list[Run]:
    found: dict[Path, Sequence[Run]] = {}
    for path in paths:
        folders, packs = (sorted(file.parent for file in Path(path).rglob(name)) for name in ("episodes.csv", EPISODES))
        if not folders + packs:
            raise UsageError(f"{path} holds no run: there is no episodes.csv in or beneath it.")
        found |= {folder.resolve(): [RunFolder(folder)] for folder in folders}
        found |= {folder.resolve(): unpack(folder) for folder in packs}
    return [run for runs in found.values() for run in runs]


def group_runs(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Name each experiment by its algorithm and bonus, and by whatever else tells it from its namesakes."""
    configs = [_experiment(run) for run in runs]
    has_one_env = len({config["env"] for config in configs}) == 1
    names = [", ".join([c["algorithm"], c["exploration"], *([] if has_one_env else [c["env"]])]) for c in configs]
    experiments = defaultdict(list)
    for run, config, name in zip(runs, configs, names, strict=True):
        namesakes = [other for other, other_name in zip(configs, names, strict=True) if other_name == name]
        telling = [f"{k}={v}" for k, v in config.items() if any(other.get(k) != v for other in namesakes)]
        experiments[", ".join([name, *telling])].append(run)
    return dict(experiments)


def _experiment(run: Run) -> dict[str, str]:
    """Return, as text by dotted name, all that decides what a run learns apart from its seed."""
    config = without(dict(flatten(with_defaults(run.read_config()))), _NOT_THE_EXPERIMENT)
    if not _has_schedule(config):
        # A shorter run is then the start of a longer one.
        config = without(config, BUDGETS)
    elif earlier := run.read_earlier_budgets():
        config["resumed from"] = " and ".join(f"{count} {unit}" for budget in earlier for unit, count in budget.items())
    return {
        name: str(value).removesuffix(".0") if isinstance(value, float) else str(value)
        for name, value in config.items()
    }


def _has_schedule(config: Table) -> bool:
    """Tell whether anything changes with the share of the budget that is spent."""
    ends = [(name, f"{name.removesuffix('start')}end") for name in config if name.endswith(".start")]
    if ALGORITHMS[algorithm_name(config["algorithm"])].epsilon_greedy:
        ends.append(("exploration_initial_eps", "exploration_final_eps"))
    return any(config[start] != config.get(end) for start, end in ends)


def draw_legend(figure: Figure, columns: int, title: str | None = None) -> None:
    """Name each kind of line once, beneath the panels. Users' text stays text."""
    lines = {label: line for axes in figure.axes for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    legend = figure.legend(lines.values(), lines, loc="outside lower center", ncols=columns, title=title, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)


def draw_curves(axes: Axes, experiments: Mapping[str, Sequence[Scoreboard]]) -> None:
    """Draw each experiment's running average by episode."""
    names, targets = set(), set()
    for index, (label, boards) in enumerate(experiments.items()):
        curves = []
        for board in boards:
            name, values, target = judged_values(board)
            names.add(name)
            targets.add(target)
            curves.append(np.array([np.arange(1, len(values) + 1), mean_so_far(values)]))
        draw_band(axes, index, curves, f"{label} ({len(boards)} seed{'s' * (len(boards) > 1)})")
    if len(targets) == 1:
        draw_target(axes, targets.pop())
    axes.set(xlabel="episode", ylabel=f"{' or '.join(sorted(names))}, mean of the last {WINDOW}")


def draw_coverage(axes: Axes, experiments: Sequence[Sequence[Sequence[tuple[int, int]]]]) -> None:
    """:param experiments: for each, the history of each of its runs"""
    for index, histories in enumerate(experiments):
        draw_band(axes, index, [np.transpose(history) for history in histories if history])
    label_coverage(axes)
    axes.set_ylim(bottom=0)


def draw_band(axes: Axes, index: int, curves: Sequence[np.ndarray], label: str | None = None) -> None:
    """Draw the median and the interquartile band of an experiment's curves, each a row of x and a row of y.

    These end with the shortest run, or only the slow seeds would be left in them. Longer runs go on as thin lines.

    :param index: picks the colour and the dashes
    """
    colour, style = f"C{index}", ("-", "-.", ":")[index // 10 % 3]
    shared, quartiles = np.zeros(0), np.zeros((3, 0))
    if curves and all(curve.size for curve in curves):
        shared = min(curves, key=lambda curve: curve[0, -1])[0]
        shared = shared[shared >= max(x[0] for x, _ in curves)]
        quartiles = np.percentile([np.interp(shared, x, y) for x, y in curves], (25, 50, 75), axis=0).reshape(3, -1)
    low, median, high = quartiles
    axes.plot(shared, median, style, color=colour, label=label)
    axes.fill_between(shared, low, high, color=colour, alpha=0.2, linewidth=0)
    for curve in curves:
        axes.plot(*curve[:, curve[0] > shared.max(initial=0)], color=colour, linewidth=0.6, alpha=0.6)
