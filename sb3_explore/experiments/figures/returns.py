"""Figure one: each episode's return, and the running average."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from sb3_explore.experiments.figures.live import LiveFigure
from sb3_explore.experiments.scores import WINDOW, Scoreboard, running_average


def judged_values(board: Scoreboard) -> tuple[str, list[float], float | None]:
    """Return what a run is judged by: its name, its value in each episode, and its target."""
    if board.target_length is not None:
        return "episode length", [float(length) for length in board.lengths], board.target_length
    return "return", board.returns, board.target_return


def draw_target(axes: Axes, target: float | None) -> None:
    if target is not None:
        axes.axhline(target, color="0.25", linestyle="--", linewidth=1, label=f"target {target:g}".replace("-", "−"))


class ReturnFigure(LiveFigure):
    def __init__(self, board: Scoreboard, title: str, live: bool) -> None:
        super().__init__((8, 4.4), live)
        self._board = board
        name, _, target = judged_values(board)
        self._axes = axes = self.figure.add_axes((0.11, 0.19, 0.86, 0.73), xlabel="episode", ylabel=name)
        axes.set_title(title, parse_math=False)
        (self._dots,) = axes.plot([], [], ".", markersize=3, alpha=0.5, label="each episode")
        (self._average,) = axes.plot([], [], linewidth=2, label=f"mean of the last {WINDOW}")
        draw_target(axes, target)
        self.figure.legend(loc="lower center", ncols=3, frameon=False)
        self.moving = [self._dots, self._average]

    def draw(self) -> None:
        _, values, target = judged_values(self._board)
        episodes = np.arange(1, len(values) + 1)
        self._dots.set_data(episodes, values)
        self._average.set_data(episodes[WINDOW - 1 :], running_average(values))
        # Round limits change seldom, so the axes seldom need drawing again.
        shown = [*values, *([] if target is None else [target])] or [0.0]
        ticks = MaxNLocator(6).tick_values(min(shown), max(shown) + (min(shown) == max(shown)))
        margin = 0.03 * (ticks[-1] - ticks[0])
        self._axes.set_ylim(ticks[0] - margin, ticks[-1] + margin)
        decade = 10 ** int(np.log10(max(len(values), WINDOW if self.has_window else 10)))
        self._axes.set_xlim(0, next(step * decade for step in (2, 3, 4, 6, 8, 10) if step * decade >= len(values)))
        super().draw()
