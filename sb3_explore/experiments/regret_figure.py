"""Cumulative regret curves: the median over seeds, in a band from the best seed to the worst."""

import os
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_explore.experiments.figures.bands import draw_band, name_entries
from sb3_explore.files import replacing


def draw_regret(axes: Axes, regrets: Mapping[str, np.ndarray], title: str, *, log: bool = False) -> None:
    """Draw a curve for each label's [seeds, episodes] array of regret.

    :param log: use a logarithmic scale above a regret of 1
    """
    lines = []
    for index, runs in enumerate(regrets.values()):
        totals = np.pad(runs.cumsum(axis=1), [(0, 0), (1, 0)])
        lines.append(draw_band(axes, index, [np.array([range(len(total)), total]) for total in totals], percentile=0))
    if log:
        axes.set_yscale("symlog", linthresh=1, linscale=0.3)
    axes.set(xlabel="Episode", ylabel="Cumulative regret", ylim=(0, None), xmargin=0)
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    legend = axes.legend(lines, [""] * len(lines), loc="upper center", bbox_to_anchor=(0.5, -0.15), frameon=False)
    name_entries(legend, regrets)


def save_regret_figure(
    path: str | os.PathLike[str], panels: Mapping[str, Mapping[str, np.ndarray]], *, log: bool = False, columns: int = 3
) -> None:
    """Save a figure with one panel of curves for each title.

    :param panels: by title, what ``compare`` returned
    :param log: give regret a logarithmic axis
    :param columns: how many panels stand side by side
    """
    columns = min(columns, len(panels))
    rows = -(-len(panels) // columns)
    height = 3.6 + 0.22 * max(map(len, panels.values()))
    figure = Figure(figsize=(max(7, 4.2 * columns), height * rows), layout="constrained")
    for index, (title, regrets) in enumerate(panels.items(), start=1):
        draw_regret(figure.add_subplot(rows, columns, index), regrets, title, log=log)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=100)
