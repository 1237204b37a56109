"""Figure one: each episode's return with the running average, and beside it the coverage."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from sb3_explore.experiments.figures.bands import draw_target, label_coverage
from sb3_explore.experiments.figures.live import LiveFigure
from sb3_explore.experiments.runs.scores import WINDOW, Scoreboard, running_average

if TYPE_CHECKING:  # it loads torch, which plotting does without
    from sb3_explore.experiments.runs.coverage import Coverage

# A line with more points than these cells keeps one point in each. A cell is about the size of a dot.
_COLUMNS, _ROWS = 200, 100


def _judged_values(board: Scoreboard) -> tuple[str, Sequence[float], float | None]:
    """Return what a run is judged by: its name, its value in each episode, and its target."""
    if board.target_length is not None:
        return "episode length", board.lengths, board.target_length
    return "return", board.returns, board.target_return


def _round_up(count: int) -> int:
    decade = 10 ** int(np.log10(max(count, 10)))
    return next(step * decade for step in (1, 2, 3, 4, 6, 8, 10) if step * decade >= count)


def _extend(line: Line2D, values: Any, last_episode: int) -> None:
    """Add the latest episodes' values to a line. Its size stays bounded, and a rare value stays visible."""
    episodes = np.arange(last_episode - len(values), last_episode) + 1
    x, y = np.append(line.get_xdata(), episodes), np.append(line.get_ydata(), values)
    if len(x) > _COLUMNS * _ROWS:
        rows = np.floor((y - y.min()) / (np.ptp(y) or 1) * (_ROWS - 1))
        kept = np.sort(np.unique(x * (_COLUMNS - 1) // last_episode * _ROWS + rows, return_index=True)[1])
        x, y = x[kept], y[kept]
    line.set_data(x, y)


class ReturnFigure(LiveFigure):
    def __init__(self, board: Scoreboard, coverage: "Coverage", title: str, live: bool) -> None:
        super().__init__((10.8, 4.4), live)
        self._board, self._coverage = board, coverage
        name, _, target = _judged_values(board)
        self._axes = axes = self.figure.add_axes((0.08, 0.19, 0.56, 0.73), xlabel="episode", ylabel=name)
        axes.set_title(title, parse_math=False)
        (self._dots,) = axes.plot([], [], ".", markersize=3, alpha=0.5, label="each episode")
        (self._average,) = axes.plot([], [], linewidth=2, label=f"mean of the last {WINDOW}")
        draw_target(axes, target)
        self.figure.legend(loc="lower center", bbox_to_anchor=(0.36, 0), ncols=3, frameon=False)
        self._coverage_axes = self.figure.add_axes((0.725, 0.19, 0.25, 0.73))
        label_coverage(self._coverage_axes)
        (self._cells,) = self._coverage_axes.plot([], [], color="C2", linewidth=2)
        self.moving = [self._dots, self._average, self._cells]
        self._episodes, self._low, self._high = 0, *([np.inf, -np.inf] if target is None else [target] * 2)

    def draw(self) -> None:
        _, values, _ = _judged_values(self._board)
        if (drawn := self._episodes) < len(values):
            self._episodes, new = len(values), values[drawn:]
            self._low, self._high = min(self._low, *new), max(self._high, *new)
            _extend(self._dots, new, len(values))
            _extend(self._average, running_average(values[max(drawn - WINDOW + 1, 0) :]), len(values))
        low, high = (self._low, self._high) if self._low <= self._high else (0.0, 0.0)
        # Round limits change seldom, so the axes seldom need drawing again.
        ticks = MaxNLocator(6).tick_values(low, high if high > low else high + (abs(high) / 10 or 1))
        margin = 0.03 * (ticks[-1] - ticks[0])
        self._axes.set_ylim(ticks[0] - margin, ticks[-1] + margin)
        self._axes.set_xlim(0, _round_up(max(len(values), WINDOW if self.has_window else 0)))
        coverage = self._coverage
        self._cells.set_data(*zip(*coverage.history, strict=True))
        self._coverage_axes.set(xlim=(0, _round_up(coverage.timesteps)), ylim=(0, 1.03 * _round_up(coverage.cells)))
        super().draw()
