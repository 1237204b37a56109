"""A comparison's figure: for each task, the return and beside it the coverage, with bands over the seeds."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_explore.experiments.figures.comparison import draw_band, draw_coverage, draw_legend
from sb3_explore.experiments.figures.returns import draw_target, label_steps
from sb3_explore.experiments.runs.scores import WINDOW, Scoreboard, mean_so_far
from sb3_explore.experiments.settings import Settings
from sb3_explore.files import replacing

_LEGEND_CHARACTERS, _HANDLE_CHARACTERS = 120, 10


class Curves(NamedTuple):
    """The finished runs of one experiment."""

    settings: Settings
    boards: list[Scoreboard]
    coverage: list[list[tuple[int, int]]]

    @property
    def label(self) -> str:
        return f"{self.settings.algorithm}, {self.settings.exploration}"


def save_curves(experiments: Sequence[Curves], path: Path) -> None:
    tasks = list(dict.fromkeys(each.settings.env for each in experiments))
    labels = list(dict.fromkeys(each.label for each in experiments))
    columns = max(_LEGEND_CHARACTERS // (max(map(len, labels)) + _HANDLE_CHARACTERS), 1)
    figure = Figure(figsize=(11, 3.6 * len(tasks) + 0.5 + 0.25 * (len(labels) // columns)), layout="constrained")
    for task, row in zip(tasks, figure.subfigures(len(tasks), squeeze=False)[:, 0], strict=True):
        # By the place in the legend, so that an experiment has one colour in every task.
        shown = {labels.index(each.label): each for each in experiments if each.settings.env == task}
        has_length = any(each.settings.target_length is not None for each in shown.values())
        panels = row.subplots(1, 2 + has_length)
        row.suptitle(task, parse_math=False)
        _draw_averages(panels[0], shown, "return", lambda board: (board.returns, board.target_return))
        if has_length:
            _draw_averages(panels[1], shown, "episode length", lambda board: (board.lengths, board.target_length))
        draw_coverage(panels[-1], [shown[index].coverage if index in shown else [] for index in range(len(labels))])
    draw_legend(figure, columns, title="median and interquartile range over seeds")
    with replacing(path) as draft:
        figure.savefig(draft, dpi=100)


def _draw_averages(
    axes: Axes,
    experiments: dict[int, Curves],
    name: str,
    values_and_target: Callable[[Scoreboard], tuple[Sequence[float], float | None]],
) -> None:
    """Draw running averages along the budget's own unit, on which all runs end together."""
    by_episode = all(each.settings.episodes for each in experiments.values())
    targets = set()
    for index, each in experiments.items():
        curves = []
        for board, history in zip(each.boards, each.coverage, strict=True):
            values, target = values_and_target(board)
            targets.add(target)
            if values and by_episode:
                curves.append(np.array([range(1, len(board) + 1), mean_so_far(values)]))
            elif values:
                # The last average holds until the run's last step, so that the band does not fray at its end.
                averages, end = mean_so_far(values), history[-1][0] if history else board.timesteps[-1]
                curves.append(np.array([[*board.timesteps, end], [*averages, averages[-1]]]))
        draw_band(axes, index, curves, each.label)
    if len(targets) == 1:
        draw_target(axes, targets.pop(), label="target")
    axes.set(xlabel="episode", ylabel=f"{name}, mean of the last {WINDOW}")
    if not by_episode:
        label_steps(axes)
