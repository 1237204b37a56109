"""A user's own environment, for ``--env tests.cli.tasks:Own-v0``."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

OWN = ("--env", "tests.cli.tasks:Own-v0", "--episodes", 4)
LEARN = ("learning_starts=6", "buffer_size=100", "batch_size=4")


def _vector():
    return spaces.Box(-1, 1, (2,))


def _image(side):
    return spaces.Box(0, 255, (side, side, 3), np.uint8)


class Own(gym.Env):
    """Episodes of five steps, each of which pays 1, or 2 where ``option`` is None."""

    def __init__(self, kind="vector", nan_at=0, option=0):
        self.observation_space = {
            "vector": _vector(),
            "mixed": spaces.Dict(place=_vector(), room=spaces.Discrete(3)),
            "image": _image(36),
            "tiny": spaces.Dict(place=_vector(), view=_image(8)),
            "goal": spaces.Dict(observation=_vector(), achieved_goal=_vector(), desired_goal=_vector()),
        }[kind]
        self.observation_space.seed(0)
        self.action_space = spaces.Discrete(2)
        self._nan_at, self._reward, self._steps = nan_at, 2.0 if option is None else 1.0, 0

    def reset(self, seed=None, options=None):
        self._left = 5
        return self.observation_space.sample(), {}

    def step(self, action):
        self._steps, self._left = self._steps + 1, self._left - 1
        reward = np.nan if self._steps == self._nan_at else self._reward
        return self.observation_space.sample(), reward, False, not self._left, {}

    def compute_reward(self, achieved, desired, infos):
        return -np.linalg.norm(achieved - desired, axis=-1)


gym.register("Own-v0", Own)
