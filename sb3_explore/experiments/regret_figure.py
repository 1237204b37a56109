"""Cumulative regret curves: the median over seeds, in a band from the best seed to the worst."""

import os
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_explore.files import replacing

MAX_POINTS = 1_000  # more than a panel has pixels
COLOURS = 10  # in matplotlib's cycle; further curves repeat them in another line style


def draw_regret(axes: Axes, regrets: Mapping[str, np.ndarray], title: str, *, log: bool = False) -> None:
    """Draw a curve for each label's [seeds, episodes] array of regret.

    :param log: use a logarithmic scale above a regret of 1
    """
    lines = []
    for index, runs in enumerate(regrets.values()):
        totals = np.pad(runs.cumsum(axis=1), [(0, 0), (1, 0)])
        episodes = np.unique(np.linspace(0, runs.shape[1], MAX_POINTS).round().astype(int))
        best, median, worst = np.quantile(totals[:, episodes], [0, 0.5, 1], axis=0)
        style = ["-", "--", ":"][index // COLOURS % 3]
        lines += axes.plot(episodes, median, style, color=f"C{index}")
        axes.fill_between(episodes, best, worst, color=f"C{index}", alpha=0.15, linewidth=0)
    if log:
        axes.set_yscale("symlog", linthresh=1, linscale=0.3)
    axes.set(xlabel="Episode", ylabel="Cumulative regret", ylim=(0, None), xmargin=0)
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    legend = axes.legend(lines, [""] * len(lines), loc="upper center", bbox_to_anchor=(0.5, -0.15), frameon=False)
    for text, label in zip(legend.get_texts(), regrets, strict=True):
        text.set(text=label, parse_math=False)


def save_regret_figure(
    path: str | os.PathLike[str], panels: Mapping[str, Mapping[str, np.ndarray]], *, log: bool = False, columns: int = 3
) -> None:
    """Save a figure with one panel of curves for each title."""
    columns = min(columns, len(panels))
    rows = -(-len(panels) // columns)
    height = 3.6 + 0.22 * max(map(len, panels.values()))
    figure = Figure(figsize=(max(7, 4.2 * columns), height * rows), layout="constrained")
    for index, (title, regrets) in enumerate(panels.items(), start=1):
        draw_regret(figure.add_subplot(rows, columns, index), regrets, title, log=log)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=100)
