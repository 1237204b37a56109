"""Curves of several runs: the median over the seeds, in a band. Also the axes that all figures share."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from operator import attrgetter
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from sb3_explore.experiments.runs.scores import EXPLORER, WINDOW, PlayerRecord, Scoreboard, mean_so_far
from sb3_explore.files import replacing

_MOST_POINTS = 2_000  # more than a panel has pixels
_LEGEND_CHARACTERS, _HANDLE_CHARACTERS = 120, 10
_GUIDE = "guide"
_EXPLORERS_LINE: dict[str, Any] = {"linewidth": 0.9, "dashes": (3, 2), "label": EXPLORER, "gid": _GUIDE}


class Measure(NamedTuple):
    label: str
    values: Callable[[PlayerRecord], Sequence[float]]


MEASURES = {
    "return": Measure("return", attrgetter("returns")),
    "length": Measure("episode length", attrgetter("lengths")),
    "success": Measure("success", attrgetter("successes")),
}


class Curves(NamedTuple):
    """The runs of one experiment, which differ in their seeds.

    :param coverage: each run's history, which may be empty
    :param by_steps: the budget is in steps, so that is the axis on which the runs end together
    :param averages: by measure, the running averages of runs whose episodes are not at hand
    """

    task: str
    label: str
    boards: list[Scoreboard]
    coverage: list[list[tuple[int, int]]]
    by_steps: bool = False
    averages: Mapping[str, Sequence[np.ndarray]] = MappingProxyType({})


def save_curves(experiments: Sequence[Curves], path: str | os.PathLike[str]) -> None:
    """Save a row of panels for each task: the return, a length that is the target, any success, the coverage."""
    tasks = list(dict.fromkeys(each.task for each in experiments))
    labels = list(dict.fromkeys(each.label for each in experiments))
    columns = legend_columns(labels)
    figure = Figure(figsize=(11, 3.6 * len(tasks) + 0.5 + 0.25 * (len(labels) // columns)), layout="constrained")
    for task, row in zip(tasks, figure.subfigures(len(tasks), squeeze=False)[:, 0], strict=True):
        # By the place in the legend, so that an experiment has one colour in every task.
        shown = {labels.index(each.label): each for each in experiments if each.task == task}
        has_length = any(board.target_length is not None for each in shown.values() for board in each.boards)
        has_success = any(board.has_success for each in shown.values() for board in each.boards)
        measures = ["return", *["length"] * has_length, *["success"] * has_success]
        has_coverage = any(any(each.coverage) for each in shown.values())
        panels = row.subplots(1, len(measures) + has_coverage, squeeze=False)[0]
        row.suptitle(task, parse_math=False)
        for panel, measure in zip(panels, measures, strict=False):
            draw_averages(panel, shown, measure)
        if has_coverage:
            for index, each in shown.items():
                draw_band(panels[-1], index, [np.transpose(history) for history in each.coverage if history])
            label_coverage(panels[-1])
            panels[-1].set_ylim(bottom=0)
        for panel in panels:
            panel.set_xlim(0, max(panel.dataLim.x1, 1))
    draw_legend(figure, labels, "median and interquartile range over seeds")
    with replacing(path) as draft:
        figure.savefig(draft, dpi=100)


def legend_columns(labels: Sequence[str]) -> int:
    return max(_LEGEND_CHARACTERS // (max(map(len, labels)) + _HANDLE_CHARACTERS), 1)


def draw_legend(figure: Figure, labels: Sequence[str], title: str) -> None:
    """Name the lines of all panels beneath them."""
    drawn = [line for axes in figure.axes for line in axes.lines]
    # Apart, since a variant may be called "explorer" or "target" too.
    lines, guides = ({x.get_label(): x for x in drawn if x.get_gid() == gid} for gid in (None, _GUIDE))
    if EXPLORER in guides:  # one entry stands for those of all colours
        guides[EXPLORER] = Line2D([], [], color="0.5", **_EXPLORERS_LINE)
    entries = [(name, lines[name]) for name in labels if name in lines]
    entries += [(name, guides[name]) for name in (EXPLORER, "target") if name in guides]
    legend = figure.legend(
        [line for _, line in entries],
        [""] * len(entries),
        loc="outside lower center",
        ncols=legend_columns(labels),
        title=title,
        frameon=False,
    )
    name_entries(legend, [name for name, _ in entries])


def name_entries(legend: Legend, names: Iterable[str]) -> None:
    """Keep users' text as text. matplotlib would read a $ as mathematics, and drop a name that starts with _."""
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)


def draw_averages(
    axes: Axes, experiments: Mapping[int, Curves], measure: str = "return", with_explorers: bool = True
) -> None:
    """Draw the running averages of one of ``MEASURES``: the agent's in a band, and the explorer's dashed.

    :param experiments: by the index of each one's colour
    """
    by_steps, targets = any(each.by_steps for each in experiments.values()), set()
    for index, each in experiments.items():
        agents = list(each.averages.get(measure, ()))
        explorers: list[np.ndarray] = []
        for board, history in zip_longest(each.boards, each.coverage):
            targets.add(getattr(board, f"target_{measure}"))
            for record, curves in (board.agent, agents), (board.explorer, explorers):
                if record:
                    end = (
                        max(board.episodes[-1].timesteps, history[-1][0] if history else 0) if by_steps else len(board)
                    )
                    curves.append(average_curve(record, measure, by_steps, end))
        draw_band(axes, index, agents, each.label)
        if explorers and with_explorers:
            axes.plot(*_percentiles(explorers, 50), color=f"C{index}", **_EXPLORERS_LINE)
    if len(targets) == 1:
        draw_target(axes, targets.pop(), "target")
    axes.set(xlabel="episode", ylabel=f"{MEASURES[measure].label}, mean of the last {WINDOW}")
    if measure == "success":
        label_success(axes)
    if by_steps:
        label_steps(axes)


def average_curve(record: PlayerRecord, measure: str, by_steps: bool, end: int) -> np.ndarray:
    """Return a row of x and a row of y. The last average holds until ``end``, so that the band does not fray there."""
    x = record.timesteps if by_steps else record.numbers
    curve = np.array([x, mean_so_far(MEASURES[measure].values(record))])
    return np.column_stack([curve, (end, curve[1, -1])]) if end > x[-1] else curve


def draw_band(
    axes: Axes, index: int, curves: Sequence[np.ndarray], label: str | None = None, percentile: float = 25
) -> Line2D:
    """Draw the median of curves, each a row of x and a row of y, in a band. Return the median's line.

    Both end with the shortest run, or only the slow seeds would be left in them. Longer runs go on as thin lines.

    :param index: picks the colour and the dashes
    :param percentile: the band's lower edge, whose mirror is the upper one. With 0 it spans all curves.
    """
    colour = line_style(index)["color"]
    shared, low, median, high = _percentiles(curves, percentile, 50, 100 - percentile)
    (line,) = axes.plot(shared, median, label=label, **line_style(index))
    axes.fill_between(shared, low, high, color=colour, alpha=0.2, linewidth=0)
    for curve in curves:
        axes.plot(*_thinned(curve[:, curve[0] > shared.max(initial=0)]), color=colour, linewidth=0.6, alpha=0.6)
    return line


def line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index}", "linestyle": ("-", "-.", ":")[index // 10 % 3]}


def _percentiles(curves: Sequence[np.ndarray], *percentiles: float) -> np.ndarray:
    """Return a row of the x that all curves span, and then a row for each percentile of their y."""
    if not curves:
        return np.zeros((1 + len(percentiles), 0))
    shared = min(curves, key=lambda curve: curve[0, -1])[0]
    shared = _thinned(shared[shared >= max(x[0] for x, _ in curves)])
    values = [np.interp(shared, x, y) for x, y in curves]
    return np.vstack([shared, np.percentile(values, percentiles, axis=0).reshape(len(percentiles), -1)])


def _thinned(points: np.ndarray) -> np.ndarray:
    count = points.shape[-1]
    return points[..., np.linspace(0, count - 1, min(count, _MOST_POINTS)).round().astype(int)]


def draw_target(axes: Axes, target: float | None, label: str | None = None) -> None:
    if target is not None:
        label = label or f"target {target:g}".replace("-", "−")
        axes.axhline(target, color="0.25", linestyle="--", linewidth=1, label=label, gid=_GUIDE)


def label_steps(axes: Axes) -> None:
    axes.set_xlabel("steps")
    axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(5, integer=True, steps=[1, 2, 5]))


def label_success(axes: Axes) -> None:
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def label_coverage(axes: Axes) -> None:
    label_steps(axes)
    axes.set_ylabel("coverage (cells visited)")
    axes.yaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(6, integer=True, steps=[1, 2, 5]))
