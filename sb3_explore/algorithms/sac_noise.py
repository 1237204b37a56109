"""The ε in a = tanh(μ + σ·ε) while SAC collects. On a slow task, noise that changes at every step only cancels out."""

import math

import numpy as np
import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_explore.core import Observations
from sb3_explore.experience.replay import gather_observations, next_observations
from sb3_explore.features.spaces import rows_at_once

#: In draws. They lie a constant factor apart, which gives a power of about 1/f between the first and the last.
_TIME_SCALES = np.array([0.5, 2, 8, 32, 128])[:, None, None]
_KEPT = np.exp(-1 / _TIME_SCALES)
_RENEWED = np.sqrt(1 - _KEPT**2)
# In deviations of the median channel. The quickest is often a velocity, which shakes while the body stays put.
_MOVE_FOR_EACH_DRAW = 0.7
_LONGEST_AUTOMATIC_REPEAT = 4


class CollectingNoise:
    """Standard normal noise for each environment: white for the agent, and pink for the explorer."""

    def __init__(self, n_envs: int, size: int) -> None:
        self._noise = np.zeros((n_envs, size), np.float32)
        self._processes: np.ndarray | None = None
        #: For how many steps each environment has kept its noise.
        self.repeats = np.zeros(n_envs, np.uint8)

    def draw(self, is_explorers: np.ndarray | None) -> np.ndarray:
        """Return this step's noise. It is new wherever ``repeats`` is 0."""
        if 0 in (repeats := self.repeats.tolist()):
            fresh = th.randn(self._noise.shape).numpy()  # as stock SAC draws it
            if is_explorers is not None and True in is_explorers.tolist():
                fresh[is_explorers] = self._pink()[is_explorers]
            self._noise = np.where(self.repeats[:, None], self._noise, fresh) if any(repeats) else fresh
        return self._noise

    def advance(self, noise_repeat: int) -> None:
        self.repeats = (self.repeats + 1) % noise_repeat

    def _pink(self) -> np.ndarray:
        """Pink noise (Eberhard et al., 2023), as the sum of equally strong Ornstein-Uhlenbeck processes."""
        fresh = np.random.standard_normal((len(_TIME_SCALES), *self._noise.shape))
        self._processes = fresh if self._processes is None else _KEPT * self._processes + _RENEWED * fresh
        return np.add.reduce(self._processes) / math.sqrt(len(fresh))


def automatic_repeat(buffer: ReplayBuffer) -> int:
    """Return in how many of replay's steps the observation changes noticeably, or 1 if the reward is dense.

    A dense reward tells each step's effect apart, and longer windows would only blur that. So do HER's rewards.
    """
    indices = np.arange(min(buffer.size() * buffer.n_envs, rows_at_once(buffer.observation_space)))
    rewards = buffer.rewards.take(indices)
    if isinstance(buffer, HerReplayBuffer) or np.mean(rewards == np.median(rewards)) < 0.5:
        return 1
    before = _channels(gather_observations(buffer.observations, indices, buffer.observation_space))
    moves = np.sqrt(np.square(_channels(next_observations(buffer, indices)) - before).mean(axis=0))
    if not moves.any():
        return 1
    steps = _MOVE_FOR_EACH_DRAW * np.median(before.std(axis=0)[moves > 0] / moves[moves > 0])
    return max(round(min(steps, _LONGEST_AUTOMATIC_REPEAT)), 1)


def _channels(observations: Observations) -> np.ndarray:
    arrays = observations.values() if isinstance(observations, dict) else [observations]
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1, dtype=np.float64)
