"""One sum of φ for each next state: Σ e(s')·φᵀ, all that ridge regression needs to estimate μ_h.

The sums are in one table for each step, or in one table for them all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sb3_explore.errors import UsageError, check_size
from sb3_explore.tabular.agents.spaces import StateIndex


class States(NamedTuple):
    """What planning needs of a state, or of N states along a leading axis."""

    features: np.ndarray  # φ, [A, d]
    rewards: np.ndarray | None  # [A], if they are known


class ListedStates:
    """A finite space. Every state has its row from the start, so every episode costs the same."""

    def __init__(
        self, index: StateIndex, features: np.ndarray, rewards: np.ndarray | None, horizon: int, n_tables: int
    ) -> None:
        self.encode = index
        self.features = features
        self.dimension = features.shape[-1]
        check_size("horizon × states × actions", horizon, *features.shape[:2])
        check_size("horizon × states × features", horizon, len(features), self.dimension)
        self._rewards = None if rewards is None else np.broadcast_to(rewards, (horizon, *features.shape[:2]))
        self._sums = np.zeros((n_tables, len(features), self.dimension))

    def describe(self, step: int, state: Any) -> States:
        """Return the features and known rewards of a state, or of a slice of them."""
        return States(self.features[state], None if self._rewards is None else self._rewards[step, state])

    def arrivals(self, step: int) -> tuple[States, np.ndarray]:
        """Return the states that may be met at this step, and the sum of φ that led to each, [N, d]."""
        return self.describe(step, slice(None)), self._sums[step % len(self._sums)]

    def add(self, step: int, state: int, feature: np.ndarray) -> None:
        """Note that the pair with this φ led to ``state`` at ``step``."""
        self._sums[step % len(self._sums), state] += feature

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"arrival_sums": self._sums}

    def load_state_dict(self, arrays: dict[str, np.ndarray]) -> None:
        self._sums[:] = arrays["arrival_sums"]


class SeenStates:
    """Any space. A state gets its row when it is first met, and states with the same features share one."""

    def __init__(self, read: Callable[[Any], States], shape: tuple[int, int], has_rewards: bool, n_tables: int) -> None:
        self._read, self._shape, self._has_rewards = read, shape, has_rewards
        n_actions, self.dimension = shape
        # A row is φ (A·d), the known rewards (A, if any) and the sum (d). Tables double in length as they fill.
        width = n_actions * (self.dimension + has_rewards) + self.dimension
        check_size("horizon × actions × features", n_tables, *shape)
        self._tables = [np.zeros((1, width)) for _ in range(n_tables)]
        self._slots: list[dict[bytes, int]] = [{} for _ in range(n_tables)]

    def encode(self, observation: Any) -> States:
        """Return the observation's features and known rewards, which stand for it from here on."""
        state = self._read(observation)
        if state.features.shape != self._shape:
            raise UsageError(f"features must return shape [A, d] = {self._shape}, not {state.features.shape}.")
        return state

    def describe(self, step: int, state: States) -> States:
        """Return the features and known rewards of a state."""
        return state

    def arrivals(self, step: int) -> tuple[States, np.ndarray]:
        """Return the states met at this step, and the sum of φ that led to each, [N, d]."""
        step %= len(self._tables)
        table = self._tables[step][: len(self._slots[step])]
        features, rewards, sums = np.split(table, [self._shape[0] * self.dimension, -self.dimension], axis=1)
        return States(features.reshape(-1, *self._shape), rewards if self._has_rewards else None), sums

    def add(self, step: int, state: States, feature: np.ndarray) -> None:
        """Note that the pair with this φ led to ``state`` at ``step``."""
        self._add(step % len(self._tables), _flatten(state), feature)

    def _add(self, step: int, flat_state: np.ndarray, feature: np.ndarray) -> None:
        slot = self._slots[step].setdefault(flat_state.tobytes(), len(self._slots[step]))
        if slot == len(self._tables[step]):
            self._tables[step] = np.vstack([self._tables[step], np.zeros_like(self._tables[step])])
        self._tables[step][slot, : -self.dimension] = flat_state
        self._tables[step][slot, -self.dimension :] += feature

    def state_dict(self) -> dict[str, np.ndarray]:
        return {f"arrivals_{step}": self._tables[step][: len(slots)] for step, slots in enumerate(self._slots)}

    def load_state_dict(self, arrays: dict[str, np.ndarray]) -> None:
        for step in range(len(self._tables)):
            for row in arrays[f"arrivals_{step}"]:
                self._add(step, row[: -self.dimension], row[-self.dimension :])


def _flatten(state: States) -> np.ndarray:
    return np.concatenate([part.ravel() for part in state if part is not None])
