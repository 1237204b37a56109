"""The replay buffer of ``CoinFlip``."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_explore.core import Observations
from sb3_explore.features.spaces import Selection

_MOST_BYTES = 2**28


class FlipReplay:
    """The latest visits, each with its coin flips. Those that are new, or to rare states, are replayed the most.

    :param keys: the parts of a Dict observation to keep
    :param size: how many visits to keep; fewer if they would take over 256 MiB
    """

    def __init__(
        self, observation_space: spaces.Space, keys: list[str] | None, action_space: spaces.Space, flips: int, size: int
    ) -> None:
        self._parts = Selection(observation_space, keys)
        parts = [*self._parts.spaces.values(), action_space]
        row = [*(np.zeros(part.shape or (), part.dtype) for part in parts), np.zeros(flips, np.int8)]
        self.size = max(1, min(size, _MOST_BYTES // sum(field.nbytes for field in row)))
        self._columns = [np.zeros((self.size, *field.shape), field.dtype) for field in row]
        self._priorities, self._replays = np.zeros(self.size), np.zeros(self.size, np.int32)
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, self.size)

    def add(self, observations: Observations, actions: np.ndarray, flips: np.ndarray) -> None:
        slots = (self._added + np.arange(len(flips))) % self.size
        for column, values in zip(self._columns, [*self._parts(observations), actions, flips], strict=True):
            column[slots] = values.reshape(len(slots), *column.shape[1:])
        self._priorities[slots], self._replays[slots] = 1, 0
        self._added += len(slots)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return ``count`` slots, each drawn in proportion to its priority."""
        ends = self._priorities[: len(self)].cumsum()
        return ends.searchsorted(rng.random(count) * ends[-1])

    def __getitem__(self, slots: np.ndarray) -> tuple[Observations, np.ndarray, np.ndarray]:
        """Return the observations, actions and flips in these slots."""
        *parts, actions, flips = (column[slots] for column in self._columns)
        return dict(zip(self._parts.spaces, parts, strict=True)) if self._parts.is_dict else parts[0], actions, flips

    def note_replay(self, slots: np.ndarray, inverse_counts: np.ndarray) -> None:
        """Take in that these slots were replayed, and the estimate of 1/n for each."""
        self._replays[slots] += 1
        self._priorities[slots] = (1 / (self._replays[slots] + 1) + inverse_counts) / 2

    def _arrays(self) -> list[np.ndarray]:
        return [array[: len(self)] for array in (*self._columns, self._priorities, self._replays)]

    def state_dict(self) -> dict[str, Any]:
        return {"arrays": [array.copy() for array in self._arrays()], "added": self._added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._added = state["added"]
        for array, saved in zip(self._arrays(), state["arrays"], strict=True):
            array[:] = saved
