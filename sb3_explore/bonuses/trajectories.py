"""The latest steps in the order in which they happened, from which ``ETD`` draws a state and a later one."""

from typing import Any

import numpy as np

from sb3_explore.core import Observations
from sb3_explore.core.transitions import join, map_arrays, rows_differ, take


class Trajectories:
    """Keeps the last ``size`` observations, each with the number of its trajectory.

    A trajectory goes on for as long as each step of an environment starts where the last one led.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._observations: Observations = None
        self._envs = self._numbers = np.zeros(0, np.int64)

    def __len__(self) -> int:
        return len(self._envs)

    def add(self, observations: Observations, next_observations: Observations, envs: np.ndarray) -> None:
        kept, rows = len(self._envs), len(envs)
        led_to = next_observations if self._observations is None else join([self._observations, next_observations])
        all_envs = np.concatenate([self._envs, envs])
        order = all_envs.argsort(kind="stable")
        before = np.empty_like(order)
        before[order] = np.roll(order, 1)
        before = before[kept:]
        is_first = (before >= np.arange(kept, kept + rows)) | (all_envs[before] != envs)
        is_first |= rows_differ(take(led_to, before), observations)
        numbers = np.concatenate(
            [self._numbers, np.where(is_first, self._numbers.max(initial=0) + is_first.cumsum(), 0)]
        )
        # Any other step takes the number of the last one in its environment that has a number.
        numbered = np.maximum.accumulate(np.where(numbers[order] > 0, np.arange(len(order)), 0))
        numbers[order] = numbers[order[numbered]]
        # A trajectory's first observation goes in just before the step from it.
        firsts = is_first.nonzero()[0]
        table = led_to, all_envs, numbers
        starts = take(observations, firsts), envs[firsts], numbers[kept + firsts]
        self._observations, self._envs, self._numbers = map_arrays(
            lambda old, new: np.insert(old, kept + firsts, new, axis=0)[-self._size :], table, starts
        )

    def draw(self, shape: tuple[int, ...], gamma: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the slots of states, and of states a geometric number of steps later, or at their trajectory's end."""
        order = self._numbers.argsort(kind="stable")
        numbers = self._numbers[order]
        starts = rng.integers(len(order), size=shape)
        ends = numbers.searchsorted(numbers[starts], side="right") - 1
        return order[starts], order[np.minimum(starts + rng.geometric(1 - gamma, shape), ends)]

    def __getitem__(self, slots: np.ndarray) -> Observations:
        return take(self._observations, slots)

    def state_dict(self) -> dict[str, Any]:
        return {"observations": self._observations, "envs": self._envs, "numbers": self._numbers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._observations, self._envs, self._numbers = state["observations"], state["envs"], state["numbers"]
