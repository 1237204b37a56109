"""The tables and curves of docs/hard-tasks.md."""

import csv
from statistics import median
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from results.cells import middle, solved, spell, spent, table
from results.curves import draw_runs
from results.runs import ROOT, read_runs
from sb3_explore.experiments.comparing.packing import PackedRun

STUDY = "hard_tasks"
GREEDY, GREEDY_COMPARISONS = ROOT / "studies" / STUDY / "greedy.csv", ("deep_sea_50", "deep_sea_100")
#: Each task's comparison, and whatever tells its runs from the others there. Its control's name ends in _none.
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "DeepSea 50": ("deep_sea_50", {}),
    "DeepSea 100": ("deep_sea_100", {}),
    "DoorKey-8x8": ("door_key_8", {}),
    "DoorKey-16x16": ("door_key_16", {}),
    "MultiRoom-N6": ("multi_room", {}),
    "KeyCorridorS4R3": ("key_corridor_4", {}),
    "KeyCorridorS6R3": ("key_corridor_6", {}),
    "sparse swing-up": ("swing_up", {}),
    "MountainCarContinuous, PPO": ("car", {"algorithm": "PPO", "exploration": "tabular"}),
    "MountainCarContinuous, SAC": ("car", {"algorithm": "SAC", "exploration": "tabular"}),
}
PARTS = {
    "parts of PPO": {
        "the preset": ("key_corridor_4", {}),
        "no memory": ("key_corridor_4_no_memory", {}),
        "one critic": ("key_corridor_4_one_critic", {}),
        "counts in place of ETD": ("key_corridor_4_counts", {}),
        "no bonus": ("key_corridor_4_none", {}),
    },
    "parts of DQN": {
        "DeepSea 50, the preset": ("deep_sea_50", {}),
        "with counts as a bonus": ("deep_sea_50_counts", {}),
        "with uniform replay": ("deep_sea_50_uniform", {}),
        "with ε-greedy": ("deep_sea_50_none", {}),
        "sparse car, deep exploration": ("sparse_car", {"exploration": "none"}),
        "with `TileCount` as a bonus": ("sparse_car", {"exploration": "tile_count"}),
        "with ε-greedy alone": ("sparse_car_none", {}),
    },
}
HEADER = ["solved", "each seed", "last running average"]


def arms(task: str) -> tuple[list[PackedRun], list[PackedRun]]:
    """Return the preset's runs, and the control's."""
    comparison, settings = TASKS[task]
    control = comparison if comparison == "car" else f"{comparison}_none"
    return read_runs(STUDY, comparison, **settings), read_runs(STUDY, control, **settings | {"exploration": "none"})


def read_greedy(comparison: str) -> list[float]:
    rows = csv.DictReader(GREEDY.read_text("utf-8").splitlines())
    return [float(row["episodes"]) for row in rows if row["comparison"] == comparison]


def cells(runs: list[PackedRun]) -> list[str]:
    """Return a row under ``HEADER``."""
    when = ", ".join(map(spent, runs)) if any(run.board.solved_at for run in runs) else "never"
    last = [np.mean(run.board.agent.returns[-run.board.target_window :]) for run in runs if run.board.agent]
    return [solved(runs), when, middle(last, 2) if last else "-"]


def _seconds(runs: list[PackedRun]) -> str:
    times = [run.figures["seconds"] for run in runs if "seconds" in run.figures]
    return f"{median(times):,.0f}" if times else ""


def tables() -> dict[str, str]:
    rows, headlines = [], []
    for task in TASKS:
        preset, control = arms(task)
        if not preset:
            continue
        rows.append([f"**{task}**", *cells(preset), _seconds(preset)])
        if control:
            rows.append(["the control", *cells(control), _seconds(control)])
            unit = "episodes" if "episodes" in preset[0].config else "steps"
            headlines.append(
                [task, f"{spent(*preset)} {unit}".replace(f"never {unit}", "never"), solved(preset), solved(control)]
            )
    greedy = [
        [task, spell(median(found)), ", ".join(map(spell, found))]
        for task, (comparison, _) in TASKS.items()
        if (found := read_greedy(comparison))
    ]
    parts = {
        name: table(["", *HEADER], [[label, *cells(read_runs(STUDY, own, **x))] for label, (own, x) in labels.items()])
        for name, labels in PARTS.items()
    }
    return parts | {
        "hard tasks": table(["", *HEADER, "seconds a seed"], rows),
        "hard tasks in short": table(["", "median to solve", "solved", "the control"], headlines[:-2]),
        "greedy": table(["", "median", "each seed"], greedy),
    }


def draw() -> None:
    figure = Figure(figsize=(12, 8), layout="constrained")
    for place, task in enumerate(TASKS, start=1):
        axes = figure.add_subplot(3, 4, place)
        for runs, label, colour in zip(arms(task)[::-1], ("the control", "the preset"), ("C7", "C0"), strict=True):
            draw_runs(axes, runs, label, colour)
        axes.set_title(task)
        axes.set_ylim({"Mo": (-50, 100), "sp": (-40, 900)}.get(task[:2], (-0.05, 1.03)))
    figure.supylabel("running average of the return", fontsize="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(ROOT / "docs" / "figures" / "hard-tasks-curves.png", dpi=100)
