"""Figure two: visits, and the bonus as it is now. Both scales are logarithmic, so that rare cells show."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from sb3_explore.core import Bonus
from sb3_explore.experiments.figures.live import LiveFigure
from sb3_explore.experiments.figures.visits import VisitMap

_MOST_DECADES = 7


class HeatmapFigure(LiveFigure):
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
        for axis, cells in zip((axes.xaxis, axes.yaxis), self._visits.counts.shape, strict=True):
            axis.set_major_locator(MaxNLocator(6) if cells > 1 else NullLocator())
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
        (left, bottom), (width, height) = np.nan_to_num(visits.low), np.nan_to_num(visits.width, nan=1)
        images: list[Any] = self.moving
        for image, grid in zip(images, grids, strict=True):
            low, high = _decades(grid)
            if self.has_window:
                # A new scale means drawing the axes again, so a live one keeps a decade to spare and moves seldom.
                old_low, old_high = image.get_clim()
                spare = (low, high * 10) if grid is grids[0] else (low / 10, high)
                fits = old_low <= low and high <= old_high and high / low * 1000 >= old_high / old_low
                low, high = (old_low, old_high) if fits else spare
            image.set_data(np.maximum(grid.T, low))
            image.set_extent((left, left + width, bottom, bottom + height))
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
