"""The tables and curves of docs/results.md."""

import numpy as np
from matplotlib.figure import Figure

from results.cells import each, middle, quantile, spell, table
from results.runs import ROOT, read_runs
from sb3_explore.experiments.comparing.packing import PackedRun
from sb3_explore.experiments.figures.bands import Curves, draw_averages

STUDY = "mountain_car"
BONUSES = {"none": "no bonus", "tabular": "counts", "rnd": "RND"}
ALGORITHMS = ("DQN", "PPO")
RESAMPLES = 10_000


def episodes_to_solve(runs: list[PackedRun], budget: float = np.inf) -> list[str]:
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


def evaluated(runs: list[PackedRun], figure: str = "return") -> str:
    return middle([run.figures[f"evaluated_{figure}"] for run in runs])


def tables() -> dict[str, str]:
    speed = ["solved", "median episodes", "lower quartile", "upper quartile"]
    dense, whole_budget, sparse, ablations = [], [], [], []
    for algorithm in ALGORITHMS:
        for exploration, bonus in BONUSES.items():
            label = f"{algorithm}, {bonus}"
            runs, whole, on_sparse = (
                read_runs(STUDY, name, algorithm=algorithm, exploration=exploration)
                for name in ("dense", "whole_budget", "sparse")
            )
            dense.append([label, *episodes_to_solve(runs), evaluated(runs)])
            played = each([run.figures["evaluated_return"] for run in whole])
            whole_budget.append([label, each([run.board.best_return for run in whole]), played])
            sparse.append([label, *episodes_to_solve(on_sparse), evaluated(on_sparse, "length")])
        ours, theirs = {"DQN": ("scored at sample time", "stored"), "PPO": ("two critics", "one critic")}[algorithm]
        ablated = read_runs(STUDY, f"in_reward_{algorithm.lower()}_rnd")
        ablations.append([f"{label}, {ours}", *episodes_to_solve(runs[: len(ablated)], ablated[0].config["episodes"])])
        ablations.append([f"{label}, {theirs}", *episodes_to_solve(ablated)])
    return {
        "dense": table(["", *speed, "best agent's return"], dense),
        "whole budget": table(["", "best running average", "best agent's return"], whole_budget),
        "sparse": table(["", *speed, "best agent's length"], sparse),
        "ablations": table(["", *speed], ablations),
    }


def draw_task(comparison: str, file_name: str) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, algorithm in zip(figure.subplots(1, 2, sharey=True), ALGORITHMS, strict=True):
        arms = {bonus: read_runs(STUDY, comparison, algorithm=algorithm, exploration=x) for x, bonus in BONUSES.items()}
        curves = [
            Curves("", f"{bonus} ({len(runs)} seeds)", [x.board for x in runs], []) for bonus, runs in arms.items()
        ]
        draw_averages(axes, dict(enumerate(curves)), "length" if comparison == "sparse" else "return")
        axes.set(title=algorithm, xscale="log", xlim=(10, None))
        free_corner = (
            {"DQN": "upper right", "PPO": "lower left"}[algorithm] if comparison == "sparse" else "lower right"
        )
        axes.legend(frameon=False, loc=free_corner, borderaxespad=1.5)
        axes.label_outer()
    figure.savefig(ROOT / "docs" / "figures" / file_name, dpi=100)


def draw() -> None:
    draw_task("whole_budget", "mountain-car-curves.png")
    draw_task("sparse", "sparse-mountain-car-curves.png")
