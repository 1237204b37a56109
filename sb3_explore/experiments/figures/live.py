"""The two figures of a run, which are cheap to draw again, in a window or without one."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from sb3_explore.core import Bonus
from sb3_explore.experiments.figures.bands import MEASURES, draw_target, label_coverage, label_success
from sb3_explore.experiments.runs.coverage import Coverage, VisitMap
from sb3_explore.experiments.runs.scores import AGENT, EXPLORER, WINDOW, PlayerRecord, Scoreboard, mean_so_far
from sb3_explore.files import replacing

# A line with more points than these cells keeps one point in each. A cell is about the size of a dot.
_COLUMNS, _ROWS = 200, 100
_MOST_DECADES = 7


class LiveFigure:
    """Text and ticks are most of the cost of drawing, so they are kept as pixels until an axis changes.

    :param live: show it in a window, where there is a display
    """

    def __init__(self, size: tuple[float, float], live: bool) -> None:
        #: The artists that change between drawings.
        self.moving: list[Artist] = []
        #: What the latest drawing spent on everything else.
        self.seconds_on_axes = 0.0
        self._background: Any = None
        self._background_key: Any = None
        self.has_window = False
        #: No more is coming, so the axes need no room to grow.
        self.is_final = False
        if live:
            from matplotlib import pyplot as plt

            self.figure = plt.figure(figsize=size, dpi=100)
            canvas = self.figure.canvas
            self.has_window = isinstance(canvas, FigureCanvasAgg) and canvas.required_interactive_framework is not None
            if self.has_window:
                canvas.mpl_connect("close_event", lambda _: setattr(self, "has_window", False))
                self.figure.show()
            else:
                plt.close(self.figure)
        else:
            self.figure = Figure(figsize=size, dpi=100)
        self._had_window = True

    def draw(self) -> None:
        if self._had_window and not self.has_window:
            FigureCanvasAgg(self.figure)
            self._had_window, self._background_key = False, None
        canvas: Any = self.figure.canvas
        key = [self.figure.bbox.bounds, *((axes.viewLim.bounds, axes.bbox.bounds) for axes in self.figure.axes)]
        started = time.perf_counter()
        if key != self._background_key:
            for artist in self.moving:
                artist.set_visible(False)
            FigureCanvasAgg.draw(canvas)
            self._background, self._background_key = canvas.copy_from_bbox(self.figure.bbox), key
            for artist in self.moving:
                artist.set_visible(True)
        self.seconds_on_axes = time.perf_counter() - started
        canvas.restore_region(self._background)
        for artist in self.moving:
            self.figure.draw_artist(artist)
        if self.has_window:
            canvas.blit(self.figure.bbox)

    def process_events(self) -> None:
        """Let the window answer the mouse."""
        if self.has_window:
            self.figure.canvas.flush_events()

    def save(self, path: Path) -> None:
        """Write what was last drawn."""
        canvas: Any = self.figure.canvas
        with replacing(path) as draft:
            imsave(draft, np.asarray(canvas.buffer_rgba()), pil_kwargs={"compress_level": 1})

    def close(self) -> None:
        if self.has_window:
            from matplotlib import pyplot as plt

            plt.close(self.figure)
            self.has_window = False


def _round_up(count: int) -> int:
    decade = 10 ** int(np.log10(max(count, 10)))
    return next(step * decade for step in (1, 2, 3, 4, 6, 8, 10) if step * decade >= count)


def _extend(line: Line2D, episodes: Sequence[int], values: Any) -> None:
    """Add the latest episodes' values to a line. Its size stays bounded, and a rare value stays visible."""
    x, y = np.append(line.get_xdata(), episodes), np.append(line.get_ydata(), values)
    if len(x) > _COLUMNS * _ROWS:
        rows = np.floor((y - y.min()) / (np.ptp(y) or 1) * (_ROWS - 1))
        kept = np.sort(np.unique(x * (_COLUMNS - 1) // episodes[-1] * _ROWS + rows, return_index=True)[1])
        x, y = x[kept], y[kept]
    line.set_data(x, y)


class _PlayerLines:
    """One player's episodes as dots, and their running average, at the episode numbers of the whole run."""

    def __init__(self, axes: Axes, record: PlayerRecord, measure: str, colours: tuple[str, str]) -> None:
        self._numbers, self._values = record.numbers, MEASURES[measure].values(record)
        (self.dots,) = axes.plot([], [], ".", color=colours[0], markersize=3, alpha=0.5)
        (self.average,) = axes.plot([], [], color=colours[1], linewidth=2)
        self._drawn = 0

    def label(self, owner: str = "") -> None:
        self.dots.set_label(f"{owner}'s episodes" if owner else "each episode")
        self.average.set_label(f"{owner}'s mean of {WINDOW}" if owner else f"mean of the last {WINDOW}")

    def catch_up(self) -> Sequence[float]:
        """Add the new episodes, and return their values."""
        drawn, self._drawn = self._drawn, len(self._values)
        if new := self._values[drawn:]:
            _extend(self.dots, self._numbers[drawn:], new)
            averages = mean_so_far(self._values[max(drawn - WINDOW + 1, 0) :])
            _extend(self.average, self._numbers[drawn:], averages[-len(new) :])
        return new


class ReturnFigure(LiveFigure):
    """Each episode's return with each player's running average, and beside it any success rate and the coverage."""

    def __init__(self, board: Scoreboard, coverage: Coverage, title: str, live: bool) -> None:
        super().__init__((10.8, 4.4), live)
        self._board, self._coverage = board, coverage
        self._measure = "return" if board.target_length is None else "length"
        name, target = MEASURES[self._measure].label, getattr(board, f"target_{self._measure}")
        self._axes = axes = self.figure.add_axes((0.08, 0.19, 0.56, 0.73), xlabel="episode", ylabel=name)
        axes.set_title(title, parse_math=False)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5]))
        agent = _PlayerLines(axes, board.agent, self._measure, ("C0", "C1"))
        agent.label()
        self._players = [agent]
        self._success: _PlayerLines | None = None
        draw_target(axes, target)
        self._draw_legend()
        self._coverage_axes = self.figure.add_axes((0.725, 0.19, 0.25, 0.73))
        label_coverage(self._coverage_axes)
        (self._cells,) = self._coverage_axes.plot([], [], color="C2", linewidth=2)
        self.moving = [agent.dots, agent.average, self._cells]
        self._low: float = np.inf if target is None else target
        self._high: float = -np.inf if target is None else target

    def _draw_legend(self) -> None:
        self.figure.legends.clear()
        handles = [line for player in self._players for line in (player.dots, player.average)]
        handles += [line for line in self._axes.lines if line not in handles]
        self.figure.legend(handles=handles, loc="lower left", bbox_to_anchor=(0.07, 0), ncols=5, frameon=False)
        self._background_key = None

    def _add_explorer(self) -> None:
        (agent,), explorer = (
            self._players,
            _PlayerLines(self._axes, self._board.explorer, self._measure, ("C7", "C4")),
        )
        agent.label(AGENT)
        explorer.label(EXPLORER)
        self._players.append(explorer)
        # The agent lies over the explorer, and the averages over all dots.
        self.moving = [explorer.dots, agent.dots, explorer.average, *self.moving[1:]]
        self._draw_legend()

    def _end(self, count: int, least: int = 0) -> int:
        return max(count, 1) if self.is_final else _round_up(max(count, least))

    def _add_success(self) -> None:
        self._axes.set_position((0.07, 0.19, 0.37, 0.73))
        self._coverage_axes.set_position((0.79, 0.19, 0.185, 0.73))
        axes = self.figure.add_axes((0.52, 0.19, 0.195, 0.73), xlabel="episode", ylabel="the agent's success rate")
        axes.xaxis.set_major_locator(MaxNLocator(3, integer=True, steps=[1, 2, 5]))
        label_success(axes)
        draw_target(axes, self._board.target_success)
        self._success = _PlayerLines(axes, self._board.agent, "success", ("C0", "C1"))
        self._success.dots.remove()
        self._success_axes = axes
        self.moving.append(self._success.average)

    def draw(self) -> None:
        if self._board.has_success and self._success is None:
            self._add_success()
        if self._board.explorer and len(self._players) == 1:
            self._add_explorer()
        for player in self._players:
            if new := player.catch_up():
                self._low, self._high = min(self._low, *new), max(self._high, *new)
        low, high = (self._low, self._high) if self._low <= self._high else (0.0, 0.0)
        # Round limits change seldom, so the axes seldom need drawing again.
        ticks = MaxNLocator(6).tick_values(low, high if high > low else high + (abs(high) / 10 or 1))
        margin = 0.03 * (ticks[-1] - ticks[0])
        self._axes.set_ylim(ticks[0] - margin, ticks[-1] + margin)
        self._axes.set_xlim(0, self._end(len(self._board), WINDOW if self.has_window else 0))
        if self._success is not None:
            self._success.catch_up()
            self._success_axes.set_xlim(self._axes.get_xlim())
        coverage = self._coverage
        self._cells.set_data(*zip(*coverage.history, strict=True))
        self._coverage_axes.set(xlim=(0, self._end(coverage.timesteps)), ylim=(0, 1.03 * self._end(coverage.cells)))
        super().draw()


class HeatmapFigure(LiveFigure):
    """Visits, and the bonus as it is now. Both scales are logarithmic, so that rare cells show."""

    def __init__(self, visits: VisitMap, bonus: Bonus | None, labels: Sequence[str], live: bool) -> None:
        super().__init__((5.4 if bonus is None else 10.8, 4.2), live)
        self._visits, self._bonus = visits, bonus
        self._add_panel(0, "visits (grey: none)", "viridis", labels)
        if bonus is not None:
            where = "" if visits.can_score_everywhere(bonus) else " of each cell's latest step"
            self._add_panel(1, f"current bonus{where}", "magma", labels)

    def _add_panel(self, index: int, title: str, colours: str, labels: Sequence[str]) -> None:
        share = 1 if self._bonus is None else 0.5
        axes = self.figure.add_axes(((index + 0.17) * share, 0.13, 0.63 * share, 0.78), title=title)
        axes.set_xlabel(labels[0], parse_math=False)
        axes.set_ylabel(labels[1], parse_math=False)
        image = axes.imshow(
            [[np.nan]],
            cmap=colormaps[colours].with_extremes(bad="0.9"),
            norm=LogNorm(1, 10),
            origin="lower",
            aspect="auto",
            interpolation="nearest",
            interpolation_stage="rgba",
        )
        bar_axes = self.figure.add_axes(((index + 0.82) * share, 0.13, 0.03 * share, 0.78))
        bar = self.figure.colorbar(
            image, bar_axes, ticks=LogLocator(numticks=9), format=FuncFormatter(lambda x, _: f"{x:g}")
        )
        bar.minorticks_off()
        self.moving.append(image)

    def draw(self) -> None:
        visits = self._visits
        grids = [np.where(visits.counts > 0, visits.counts, np.nan)]
        if self._bonus is not None:
            grids.append(visits.scores(self._bonus))
        x, y = visits.shown(0), visits.shown(1)
        grids = [grid[np.ix_(x.bins, y.bins)] for grid in grids]
        images: list[Any] = self.moving
        for image, grid in zip(images, grids, strict=True):
            low, high = _decades(grid)
            if self.has_window and not self.is_final:
                # A new scale means drawing the axes again, so a live one keeps a decade to spare and moves seldom.
                old_low, old_high = image.get_clim()
                spare = (low, high * 10) if grid is grids[0] else (low / 10, high)
                fits = old_low <= low and high <= old_high and high / low * 1000 >= old_high / old_low
                low, high = (old_low, old_high) if fits else spare
            image.set_data(np.maximum(grid.T, low))
            image.set_extent((*x.ends, *y.ends))
            for axis, shown in (image.axes.xaxis, x), (image.axes.yaxis, y):
                ticks = MaxNLocator(6, integer=shown.spacing == 1)
                axis.set_major_locator(ticks if len(shown.bins) > 1 else NullLocator())
            if image.get_clim() != (low, high):
                image.set_clim(low, high)
        super().draw()


def _decades(grid: np.ndarray) -> tuple[float, float]:
    """Return the powers of ten around the positive values."""
    positive = grid[np.isfinite(grid) & (grid > 0)]
    if not positive.size:
        return 1.0, 10.0
    low, high = np.floor(np.log10(positive.min())), np.ceil(np.log10(positive.max()))
    low = max(low, high - _MOST_DECADES)
    return 10.0**low, 10.0 ** max(high, low + 1)
