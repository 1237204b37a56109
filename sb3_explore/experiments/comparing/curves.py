"""What ``sb3-explore plot`` draws: it finds stored runs, and tells which are seeds of one experiment."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from matplotlib.backend_bases import FigureCanvasBase

from sb3_explore.errors import UsageError
from sb3_explore.experiments.algorithms import ALGORITHMS, algorithm_name
from sb3_explore.experiments.comparing.packing import EPISODES, PackedRun, unpack
from sb3_explore.experiments.figures.bands import Curves, save_curves
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.settings import BUDGETS, NOT_OF_LEARNING, with_defaults
from sb3_explore.experiments.settings.tables import Table, flatten, without

Run: TypeAlias = RunFolder | PackedRun

# Runs that differ only in these are seeds of one experiment.
_NOT_THE_EXPERIMENT = (*NOT_OF_LEARNING, "seed", "figure", "figure_dimensions")


def plot_runs(paths: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str]) -> list[Curves]:
    """Draw the runs in and beneath ``paths`` to the file ``out``, and return them by experiment."""
    # PGF is source for TeX, and needs it installed.
    if Path(out).suffix.lower().lstrip(".") not in FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}:
        raise UsageError(f"{out} must be a picture's file name, such as comparison.png.")
    experiments = group_runs(find_runs(paths))
    save_curves(experiments, out)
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


def group_runs(runs: Sequence[Run]) -> list[Curves]:
    """Name each task and each experiment, with whatever settings tell it from its namesakes."""
    configs = [_experiment(run) for run in runs]
    of_tasks = [{key: value for key, value in config.items() if key.startswith("env_kwargs.")} for config in configs]
    tasks = _tell_apart([config["env"] for config in configs], of_tasks)
    names = [
        f"{task}\n{config['algorithm']}, {config['exploration']}" for task, config in zip(tasks, configs, strict=True)
    ]
    groups = defaultdict(list)
    for run, task, name in zip(runs, tasks, _tell_apart(names, configs), strict=True):
        groups[task, name.removeprefix(f"{task}\n")].append(run)
    return [_read_curves(task, label, seeds) for (task, label), seeds in groups.items()]


def _tell_apart(names: Sequence[str], configs: Sequence[Mapping[str, str]]) -> list[str]:
    longer = []
    for name, config in zip(names, configs, strict=True):
        namesakes = [other for other, other_name in zip(configs, names, strict=True) if other_name == name]
        telling = [f"{k}={v}" for k, v in config.items() if any(other.get(k) != v for other in namesakes)]
        longer.append(", ".join([name, *telling]))
    return longer


def _read_curves(task: str, label: str, runs: Sequence[Run]) -> Curves:
    """Leave out a run that is only the start of another with its seed, which would count that seed twice."""
    seeds, boards = [run.read_config().get("seed") for run in runs], [run.read_episodes() for run in runs]
    kept: list[int] = []
    for index in sorted(range(len(runs)), key=lambda index: len(boards[index]), reverse=True):
        starts = [boards[other].episodes[: len(boards[index])] for other in kept if seeds[other] == seeds[index]]
        if boards[index].episodes not in starts:
            kept.append(index)
    kept.sort()
    by_steps = any("timesteps" in run.read_config() for run in runs)
    return Curves(task, label, [boards[i] for i in kept], [runs[i].read_coverage() for i in kept], by_steps)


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
