"""Keeping an action, or its noise, for several steps. Where one step changes little, single choices only cancel out."""

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_explore.errors import check_integer
from sb3_explore.experience.replay import gather_observations, next_observations
from sb3_explore.features.channels import Channels
from sb3_explore.features.spaces import rows_at_once

_LONGEST_REPEAT = 100
_LEAST_STEPS_TO_MEASURE = 256
# In deviations of the median channel. The quickest is often a velocity, which shakes while the body stays put.
_MOVE_FOR_EACH_DRAW = 0.7


class Draws:
    """What each environment drew last, and for how many steps it has kept that."""

    def __init__(self, n_envs: int) -> None:
        self.repeats = np.zeros(n_envs, np.uint8)
        self.latest = np.zeros(0)

    @property
    def are_due(self) -> bool:
        """Whether any environment needs a new one."""
        return 0 in self.repeats.tolist()

    def renew(self, fresh: np.ndarray) -> None:
        """Take these rows for the environments that need a new one."""
        if any(self.repeats.tolist()):
            is_kept = self.repeats > 0
            fresh[is_kept] = self.latest[is_kept]
        self.latest = fresh

    def advance(self, repeat: int) -> None:
        self.repeats = (self.repeats + 1) % repeat


def check_repeat(name: str, repeat: int | str) -> int | str:
    return repeat if repeat == "auto" else check_integer(name, repeat, high=_LONGEST_REPEAT)


def automatic_repeat(buffer: ReplayBuffer, longest: int) -> int | None:
    """Return in how many of replay's steps the observation changes noticeably, or None if there are too few to tell.

    It is 1 if the reward is dense, or HER makes it so. That tells each step's effect apart, which a repeat would blur.
    """
    if (stored := buffer.size() * buffer.n_envs) < _LEAST_STEPS_TO_MEASURE:
        return None
    indices = np.arange(min(stored, rows_at_once(space := buffer.observation_space)))
    rewards, channels = buffer.rewards.take(indices), Channels(space)
    if isinstance(buffer, HerReplayBuffer) or np.mean(rewards == np.median(rewards)) < 0.5:
        return 1
    before = channels.exact(gather_observations(buffer.observations, indices, space)).astype(np.float64)
    moves = np.sqrt(np.square(channels.exact(next_observations(buffer, indices)) - before).mean(axis=0))
    if not moves.any():
        return 1
    steps = _MOVE_FOR_EACH_DRAW * np.median(before.std(axis=0)[moves > 0] / moves[moves > 0])
    return max(round(min(steps, longest)), 1)
