"""The figure across tasks: interquartile means, probabilities of improvement, profiles and steps to the target."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from sb3_explore.experiments.comparing.aggregates import Aggregate
from sb3_explore.experiments.comparing.statistics import (
    FEWER_RESAMPLES,
    Estimate,
    Tasks,
    performance_profile,
    stratified_interval,
)
from sb3_explore.experiments.figures.bands import draw_legend, line_style
from sb3_explore.experiments.figures.paper import paper_figure

_POINTS = 200
# One run far below random play must not squeeze the others into a corner.
_LOWEST_SCORE = -1


def save_across_tasks(rows: Mapping[int, Aggregate], path: Path) -> None:
    """:param rows: by the index of each one's colour"""
    names, bars = [row.variant for row in rows.values()], 0.3 + 0.2 * len(rows)
    with paper_figure(path, 3.4 + bars) as figure:
        top, bottom = figure.subfigures(2, squeeze=False, height_ratios=(bars + 0.4, 2.6))[:, 0]
        (means, chances), (profiles, speeds) = top.subplots(1, 2, sharey=True), bottom.subplots(1, 2)
        scores = np.concatenate([runs for row in rows.values() for runs in row.scores.values()])
        thresholds = np.linspace(np.clip(scores.min(), _LOWEST_SCORE, 0), max(scores.max(), 1) * 1.02, _POINTS)
        shares = np.linspace(0, 1, _POINTS)
        for place, (index, row) in enumerate(rows.items()):
            _draw_estimate(means, place, index, row.score)
            if (chance := row.beats.get(row.control or "")) is not None:
                _draw_estimate(chances, place, index, chance)
            _draw_profile(profiles, index, row.variant, list(row.scores.values()), thresholds)
            if row.spent:
                _draw_profile(speeds, index, row.variant, list(row.spent.values()), shares, is_below=True)
        means.set_yticks(range(len(rows)), names, parse_math=False)
        means.set(xlabel="normalised score (IQM)", ylim=(len(rows) - 0.5, -0.5))
        chances.set(
            xlabel="probability of improvement over the control", xlim=(-0.02, 1.02), visible=chances.has_data()
        )
        chances.axvline(0.5, color="0.25", linestyle="--", linewidth=1)
        profiles.set(xlabel="normalised score τ", ylabel="runs that score above τ")
        speeds.set(xlabel="share of the budget", ylabel="runs that have reached the target", visible=speeds.has_data())
        draw_legend(figure, names, "with 95% stratified bootstrap intervals")


def _draw_estimate(axes: Axes, place: int, index: int, estimate: Estimate) -> None:
    colour = line_style(index)["color"]
    axes.barh(place, estimate.high - estimate.low, 0.6, estimate.low, color=colour, alpha=0.4)
    axes.plot(estimate.value, place, "o", color=colour, markersize=4)
    axes.use_sticky_edges = False


def _draw_profile(axes: Axes, index: int, name: str, tasks: Tasks, x: np.ndarray, is_below: bool = False) -> None:
    profile, style = partial(performance_profile, thresholds=x), line_style(index)
    above = np.vstack([profile(tasks), stratified_interval(profile, tasks, FEWER_RESAMPLES)])
    share, *ends = 1 - above if is_below else above
    axes.plot(x, share, label=name, **style)
    axes.fill_between(x, *ends, color=style["color"], alpha=0.2, linewidth=0)
    axes.set(xlim=(x[0], x[-1]), ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
