"""Drawing the agent's running average in each seed."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from results.cells import repeats
from sb3_explore.experiments.comparing.packing import PackedRun
from sb3_explore.experiments.runs.scores import mean_so_far


def draw_runs(axes: Axes, runs: Sequence[PackedRun], label: str, colour: str) -> None:
    for index, run in enumerate(runs):
        agent, by_steps = run.board.agent, "timesteps" in run.config
        means = mean_so_far(agent.returns, run.board.target_window)
        x = np.multiply(agent.timesteps, repeats(run)) / 1000 if by_steps else agent.numbers
        start = run.board.target_window // 2  # the first episodes to end are the lucky ones
        axes.plot(x[start:], means[start:], color=colour, linewidth=1, label=None if index else label)
        axes.set_xlabel("thousands of steps" if by_steps else "episodes")
