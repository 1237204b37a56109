"""Drawing each seed's running average."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from results.cells import steps
from sb3_explore.experiments.comparing.packing import PackedRun
from sb3_explore.experiments.runs.scores import mean_so_far


def draw_runs(axes: Axes, runs: Sequence[PackedRun], label: str, colour: str) -> None:
    for index, run in enumerate(runs):
        means, by_steps = mean_so_far(run.board.returns, run.board.target_window), "timesteps" in run.config
        x = steps(run) / 1000 if by_steps else np.arange(1, len(means) + 1)
        start = run.board.target_window // 2  # the first episodes to end are the lucky ones
        axes.plot(x[start:], means[start:], color=colour, linewidth=1, label=None if index else label)
        axes.set_xlabel("thousands of steps" if by_steps else "episodes")
