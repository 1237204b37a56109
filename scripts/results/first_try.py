"""The tables and the figure of docs/first-try.md."""

from statistics import median

import numpy as np
from matplotlib.figure import Figure

from results.cells import table
from results.runs import ROOT, read_runs
from sb3_explore.experiments.comparing.packing import PackedRun
from sb3_explore.experiments.comparing.suites import Suite
from sb3_explore.experiments.figures.bands import draw_band
from sb3_explore.experiments.runs.scores import mean_so_far
from sb3_explore.experiments.settings.tables import read_table

STUDY = "first_try"
BONUS = "tile_count"
#: Judged by its success rate, which is its return plus its length.
BITS, SUCCESS_RATE = "sb3_explore/BitFlipping-v0", 0.9
#: Each column's heading, comparison and bonus.
COLUMNS = {
    "suite": [("stock PPO", "stock", "none"), ("no bonus", "suite", "none"), ("default", "suite", BONUS)],
    "held out": [("no bonus", "held_out", "none"), ("default", "held_out", BONUS)],
    "DQN": [("no bonus", "dqn_none", "none"), ("default", "dqn", BONUS)],
    "SAC": [("no bonus", "sac", "none"), ("default", "sac", BONUS)],
}


def tasks(comparison: str) -> list[str]:
    return read_table(ROOT / "studies" / STUDY / "plan.toml")[comparison].get("env") or list(Suite("first-try").tasks)


def runs_on(task: str, comparison: str, exploration: str) -> list[PackedRun]:
    return read_runs(STUDY, comparison, env="Taxi-v4" if task == "Taxi" else task, exploration=exploration)


def name(task: str) -> str:
    return task.removeprefix("sb3_explore/").removeprefix("MiniGrid-").split("-v")[0]


def threshold(run: PackedRun) -> float:
    return SUCCESS_RATE if run.config["env"] == BITS else run.config["target_return"]


def result(run: PackedRun) -> float:
    return run.figures["evaluated_return"] + (run.figures["evaluated_length"] if run.config["env"] == BITS else 0)


def passes(runs: list[PackedRun]) -> bool:
    return median(map(result, runs)) >= threshold(runs[0])


def number(value: float) -> str:
    return (f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 4) + 0:.3g}").replace("-", "−")


def cell(runs: list[PackedRun]) -> str:
    middle, seeds = number(median(map(result, runs))), sum(result(run) >= threshold(run) for run in runs)
    return f"{f'**{middle}**' if passes(runs) else middle} ({seeds}/{len(runs)})"


def task_table(title: str) -> tuple[str, list[str]]:
    """Return the table, and how many tasks each column has at their threshold."""
    columns = COLUMNS[title]
    found = {task: [runs_on(task, *column[1:]) for column in columns] for task in tasks(columns[-1][1])}
    rows = [
        [name(task), f"{arms[-1][0].config['timesteps'] // 1000}k", number(threshold(arms[-1][0])), *map(cell, arms)]
        for task, arms in found.items()
    ]
    totals = [f"{sum(map(passes, column))} of {len(found)}" for column in zip(*found.values(), strict=True)]
    return table(
        ["", "steps", "threshold", *(column[0] for column in columns)], [*rows, ["solved", "", "", *totals]]
    ), totals


def tables() -> dict[str, str]:
    made = {title: task_table(title) for title in COLUMNS}
    labels = {
        "suite": "PPO, on the tasks that the defaults were tuned on",
        "held out": "PPO, on held-out tasks",
        "DQN": "`--algorithm DQN`",
        "SAC": "`--algorithm SAC`",
    }
    rows = [[label, *made[title][1][-2:]] for title, label in labels.items()]
    in_short = table(["tasks solved", "no bonus", "default"], rows)
    return {title: text for title, (text, _) in made.items()} | {"first tries in short": in_short}


def draw() -> None:
    figure = Figure(figsize=(11, 9), layout="constrained")
    for axes, task in zip(figure.subplots(4, 4).flat, tasks("suite"), strict=True):
        for colour, (label, comparison, exploration) in zip((7, 1, 0), COLUMNS["suite"], strict=True):
            runs = runs_on(task, comparison, exploration)
            agents = [run.board.agent for run in runs if run.board.agent]
            curves = [np.array([np.divide(each.timesteps, 1000), mean_so_far(each.returns, 50)]) for each in agents]
            draw_band(axes, colour, curves, label)
        if task != BITS:
            axes.axhline(threshold(runs[0]), color="black", linewidth=0.6, linestyle="--")
        axes.set_title(name(task), fontsize="medium")
    figure.supxlabel("thousands of steps", fontsize="medium")
    figure.supylabel("return in training, mean of the last 50 episodes", fontsize="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(ROOT / "docs" / "figures" / "first-try-curves.png", dpi=100)
