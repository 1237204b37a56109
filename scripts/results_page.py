"""Write the tables and curves of docs/results.md from the stored runs: python scripts/results_page.py"""

import json
import re
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from sb3_explore.experiments.figures.comparison import draw_curves
from sb3_explore.experiments.scores import Scoreboard

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "studies" / "mountain_car" / "results"
PAGE = ROOT / "docs" / "results.md"
BONUSES = {"none": "no bonus", "tabular": "counts", "rnd": "RND"}
ALGORITHMS = ("DQN", "PPO")
RESAMPLES = 10_000


class Run(NamedTuple):
    stored: dict[str, Any]
    board: Scoreboard


def read_runs(name: str) -> list[Run]:
    runs = []
    for path in sorted((RESULTS / name).glob("*.json")):
        stored = json.loads(path.read_text())
        board = Scoreboard(stored["settings"].get("target_return"), stored["settings"].get("target_length"))
        for episode_return, length in zip(stored["returns"], stored["lengths"], strict=True):
            board.add(episode_return, length, 0)
        runs.append(Run(stored, board))
    return runs


def episodes_to_solve(runs: list[Run], budget: float = np.inf) -> list[str]:
    """Return the solved count, then the median and both quartiles, each with its 95% bootstrap interval."""
    episodes = np.array([run.board.solved_at or np.inf for run in runs], dtype=float)
    episodes[episodes > budget] = np.inf
    resampled = np.random.default_rng(0).choice(episodes, (RESAMPLES, len(episodes)))
    cells = [f"{np.isfinite(episodes).sum()} of {len(runs)}"]
    for share in (0.5, 0.25, 0.75):
        low, high = quantile(quantile(resampled, share), np.array([0.025, 0.975]))
        value = quantile(episodes, share)
        cells.append("never" if np.isinf(low) else f"{spell(value)} ({spell(low)} to {spell(high)})")
    return cells


def quantile(values: np.ndarray, share: Any) -> Any:
    """The midpoint rule, by hand since NumPy's turns an unsolved seed's infinity into NaN."""
    lower, higher = (np.quantile(values, share, axis=-1, method=method) for method in ("lower", "higher"))
    return (lower + higher) / 2


def spell(episodes: float) -> str:
    return "never" if np.isinf(episodes) else f"{episodes:,.0f}"


def one_decimal(values: list[Any]) -> str:
    return f"{median(values):.1f}".replace("-", "−")


def table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def tables() -> dict[str, str]:
    speed = ["solved", "median episodes", "lower quartile", "upper quartile"]
    dense, whole_budget, sparse, ablations = [], [], [], []
    for algorithm in ALGORITHMS:
        for exploration, bonus in BONUSES.items():
            name, label = f"{algorithm}-{exploration}", f"{algorithm}, {bonus}"
            runs = read_runs(name)
            stopped = [run.stored for run in runs if run.stored["settings"]["stop_when_solved"]]
            dense.append([label, *episodes_to_solve(runs), one_decimal([run["greedy_return"] for run in stopped])])
            whole = [run for run in runs if not run.stored["settings"]["stop_when_solved"]]
            best = [run.board.best_return for run in whole]
            each = ", ".join(one_decimal([value]) for value in best)
            whole_budget.append(
                [label, one_decimal(best), each, one_decimal([run.stored["greedy_return"] for run in whole])]
            )
            on_sparse = read_runs(f"sparse-{name}")
            lengths = one_decimal([run.stored["greedy_length"] for run in on_sparse])
            sparse.append([label, *episodes_to_solve(on_sparse), lengths])
            if exploration != "none":
                prefix, ours, theirs = {
                    "DQN": ("stored", "scored at sample time", "stored"),
                    "PPO": ("one-critic", "two critics", "one critic"),
                }[algorithm]
                ablated = read_runs(f"{prefix}-{name}")
                budget = ablated[0].stored["settings"]["episodes"]
                ablations.append([f"{label}, {ours}", *episodes_to_solve(runs[: len(ablated)], budget)])
                ablations.append([f"{label}, {theirs}", *episodes_to_solve(ablated)])
    return {
        "dense": table(["", *speed, "greedy return"], dense),
        "whole budget": table(["", "median best running average", "each seed", "greedy return"], whole_budget),
        "sparse": table(["", *speed, "greedy length"], sparse),
        "ablations": table(["", *speed], ablations),
    }


def draw(prefix: str, file_name: str, whole_budget_only: bool) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, algorithm in zip(figure.subplots(1, 2, sharey=True), ALGORITHMS, strict=True):
        experiments = {}
        for exploration, bonus in BONUSES.items():
            runs = read_runs(f"{prefix}{algorithm}-{exploration}")
            experiments[bonus] = [
                r.board for r in runs if not (whole_budget_only and r.stored["settings"]["stop_when_solved"])
            ]
        draw_curves(axes, experiments)
        axes.set(title=algorithm, xscale="log", xlim=(10, None))
        axes.legend(frameon=False, loc="lower right" if whole_budget_only else "upper right", borderaxespad=1.5)
        axes.label_outer()
    figure.savefig(ROOT / "docs" / "figures" / file_name, dpi=100)


def page_with_tables() -> str:
    """Return the page, with what stands after each ``<!-- table: NAME -->`` made afresh."""
    made = tables()
    return re.sub(
        r"(<!-- table: (.+?) -->\n)(\|.*\n)*", lambda match: match[1] + made[match[2]], PAGE.read_text("utf-8")
    )


if __name__ == "__main__":
    PAGE.write_text(page_with_tables(), "utf-8")
    draw("", "mountain-car-curves.png", whole_budget_only=True)
    draw("sparse-", "sparse-mountain-car-curves.png", whole_budget_only=False)
