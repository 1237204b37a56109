"""The ε in a = tanh(μ + σ·ε) while SAC collects. On a slow task, noise that changes at every step only cancels out."""

import math

import numpy as np
import torch as th

from sb3_explore.algorithms.repeating import Draws

#: In draws. They lie a constant factor apart, which gives a power of about 1/f between the first and the last.
_TIME_SCALES = np.array([0.5, 2, 8, 32, 128])[:, None, None]
_KEPT = np.exp(-1 / _TIME_SCALES)
_RENEWED = np.sqrt(1 - _KEPT**2)


class CollectingNoise(Draws):
    """Standard normal noise for each environment: white for the agent, and pink for the explorer."""

    def __init__(self, n_envs: int, size: int) -> None:
        super().__init__(n_envs)
        self._shape = n_envs, size
        self._processes: np.ndarray | None = None

    def draw(self, is_explorers: np.ndarray | None) -> np.ndarray:
        """Return this step's noise. It is new wherever ``repeats`` is 0."""
        if self.are_due:
            fresh = th.randn(self._shape).numpy()  # as stock SAC draws it
            if is_explorers is not None and True in is_explorers.tolist():
                fresh[is_explorers] = self._pink()[is_explorers]
            self.renew(fresh)
        return self.latest

    def _pink(self) -> np.ndarray:
        """Pink noise (Eberhard et al., 2023), as the sum of equally strong Ornstein-Uhlenbeck processes."""
        fresh = np.random.standard_normal((len(_TIME_SCALES), *self._shape))
        self._processes = fresh if self._processes is None else _KEPT * self._processes + _RENEWED * fresh
        return np.add.reduce(self._processes) / math.sqrt(len(fresh))
