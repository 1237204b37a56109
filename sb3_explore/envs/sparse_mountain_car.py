"""MountainCar where only the goal is rewarded."""

from typing import Any

import numpy as np
from gymnasium.envs.classic_control import MountainCarEnv


class SparseMountainCar(MountainCarEnv):
    """The reward is 0 a step and 1 at the goal.

    MountainCar's own −1 a step makes untried actions look good to a fresh network. This task gives no such help.
    """

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = super().step(action)
        return observation, float(terminated), terminated, truncated, info
