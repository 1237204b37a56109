"""Figures at the size of a page, as PDF files that a publisher accepts."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from sb3_explore.experiments.figures.bands import MEASURES, Curves, draw_averages, draw_legend, legend_columns
from sb3_explore.experiments.runs.scores import WINDOW
from sb3_explore.files import replacing

_WIDTH = 7  # inches
_COLUMNS = 4


@contextmanager
def paper_figure(path: Path, height: float) -> Iterator[Figure]:
    """Yield a figure, and save it. Its fonts are TrueType, since conferences refuse matplotlib's Type 3."""
    with rc_context({"font.size": 8, "pdf.fonttype": 42, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(_WIDTH, height), layout="constrained")
        yield figure
        with replacing(path) as draft:
            figure.savefig(draft, metadata={"CreationDate": None})


def save_grid(experiments: Sequence[Curves], path: Path) -> None:
    """Save a panel for each task, with the agents' running average of what its target is about."""
    tasks = list(dict.fromkeys(each.task for each in experiments))
    labels = list(dict.fromkeys(each.label for each in experiments))
    measures = [_measure([each for each in experiments if each.task == task]) for task in tasks]
    columns = math.ceil(len(tasks) / (rows := math.ceil(len(tasks) / _COLUMNS)))
    height = (1.55 if columns > 2 else 2.6) * rows + 0.6 + 0.17 * (len(labels) // legend_columns(labels))
    with paper_figure(path, height) as figure:
        for place, (task, measure) in enumerate(zip(tasks, measures, strict=True), start=1):
            shown = {labels.index(each.label): each for each in experiments if each.task == task}
            axes = figure.add_subplot(rows, columns, place)
            draw_averages(axes, shown, measure, with_explorers=False)
            is_labelled = (place - 1) % columns == 0 or measure != measures[place - 2]
            axes.set(xlim=(0, max(axes.dataLim.x1, 1)), ylabel=MEASURES[measure].label if is_labelled else "")
            axes.locator_params(axis="x", nbins=3)
            axes.set_title(task, fontsize="medium", parse_math=False)
        draw_legend(figure, labels, f"mean of the last {WINDOW} episodes: median and interquartile range over seeds")


def _measure(experiments: Sequence[Curves]) -> str:
    boards = [board for each in experiments for board in each.boards]
    targets = (name for name in MEASURES for board in boards if getattr(board, f"target_{name}") is not None)
    return next(targets, "return")
