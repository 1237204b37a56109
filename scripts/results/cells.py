"""Figures as the cells of a Markdown table."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

from sb3_explore.experiments.comparing.packing import PackedRun


def quantile(values: np.ndarray, share: Any) -> Any:
    """The midpoint rule, by hand since NumPy's turns an unsolved seed's infinity into NaN."""
    lower, higher = (np.quantile(values, share, axis=-1, method=method) for method in ("lower", "higher"))
    return (lower + higher) / 2


def spell(count: float) -> str:
    return "never" if np.isinf(count) else f"{count:,.0f}"


def solved(runs: Sequence[PackedRun]) -> str:
    return f"{sum(run.board.solved_at is not None for run in runs)} of {len(runs)}"


def repeats(run: PackedRun) -> int:
    """Return how many of the environment's own steps each of the run's steps is, for an action that is held."""
    return math.prod(wrapper.get("repeats", 1) for wrapper in run.config["wrappers"] if isinstance(wrapper, dict))


def cost(run: PackedRun) -> float:
    """Return when a run was solved, in its budget's unit."""
    if run.board.solved_at is None:
        return np.inf
    return run.board.solved_at if "episodes" in run.config else run.board.solved_at_step * repeats(run)


def spent(*runs: PackedRun) -> str:
    """Spell the median of that."""
    value = median(map(cost, runs))
    return spell(value) if "episodes" in runs[0].config or np.isinf(value) else f"{value / 1000:,.0f}k"


def middle(values: Sequence[Any], decimals: int = 1) -> str:
    return f"{round(median(values), decimals) + 0:.{decimals}f}".replace("-", "−")


def each(values: Sequence[Any], decimals: int = 1) -> str:
    return ", ".join(middle([value], decimals) for value in values)


def table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
