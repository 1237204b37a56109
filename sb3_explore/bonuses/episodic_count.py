"""Visit counts that start again with each episode."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_explore.core import Bonus, EpisodeMemory, Observations, Transitions
from sb3_explore.core.transitions import take
from sb3_explore.errors import check_bool
from sb3_explore.features.cells import Cells, check_bins
from sb3_explore.features.moments import RecentMean
from sb3_explore.features.spaces import Select, Selection


class VisitMemory(EpisodeMemory):
    """Counts each episode's visits to each cell, the first observation included."""

    def __init__(
        self, n_envs: int, space: spaces.Space, select: Select, bins: Any, bounds: Any, first_visit_only: bool
    ) -> None:
        self._selection = Selection(space, select)
        self._cells = Cells(list(self._selection.spaces.values()), bins, bounds)
        self._first_visit_only = first_visit_only
        self._counts: list[dict[int, int]] = [{} for _ in range(n_envs)]

    def _keys(self, observations: Observations) -> list[int]:
        return self._cells(self._selection(observations))

    def begin(self, envs: np.ndarray, observations: Observations) -> None:
        for env, key in zip(envs, self._keys(observations), strict=True):
            self._counts[env] = {key: 1}

    def visit(self, step: Transitions) -> np.ndarray:
        return self._factors(self._keys(step.next_observations), {})

    def visit_all(self, steps: Transitions, dones: np.ndarray, starts: Observations) -> np.ndarray:
        ended = dones.ravel().nonzero()[0]
        first_keys = dict(zip(ended.tolist(), self._keys(take(starts, ended)), strict=True)) if len(ended) else {}
        return self._factors(self._keys(steps.next_observations), first_keys)

    def _factors(self, keys: list[int], first_keys: dict[int, int]) -> np.ndarray:
        """:param first_keys: for each row that ends an episode, the cell in which the next episode begins"""
        visits, n_envs = [], len(self._counts)
        for row, key in enumerate(keys):
            counts = self._counts[row % n_envs]
            counts[key] = count = counts.get(key, 0) + 1
            visits.append(count)
            if row in first_keys:
                self._counts[row % n_envs] = {first_keys[row]: 1}
        return np.array([count == 1 for count in visits], np.float64) if self._first_visit_only else 1 / np.sqrt(visits)


@dataclass(eq=False)
class EpisodicCount(Bonus):
    """ξ = 1 on the episode's first visit to the cell of s′, and 0 on later ones.

    :param bins: cells along each continuous dimension: one number, or one a dimension
    :param bounds: (low, high) of the grid, in place of the observation space's
    :param first_visit_only: if false, the n-th visit scores 1/√n
    :param select: the indices or Dict keys that count as novel
    """

    bins: int | Sequence[int] = 20
    bounds: Any = None
    _: KW_ONLY
    first_visit_only: bool = True
    select: Select = None

    def __post_init__(self) -> None:
        check_bins(self.bins)
        check_bool("first_visit_only", self.first_visit_only)

    def build(self) -> None:
        self.make_memory(1)  # fails now on settings that do not fit the space
        self._new_share = RecentMean()

    def make_memory(self, n_envs: int) -> EpisodeMemory:
        return VisitMemory(n_envs, self.observation_space, self.select, self.bins, self.bounds, self.first_visit_only)

    def score(self, batch: Transitions) -> np.ndarray:
        return batch.factors().astype(np.float64)

    def update(self, batch: Transitions) -> None:
        self._new_share.add(int(np.count_nonzero(batch.factors() == 1)), len(batch))

    def metrics(self) -> dict[str, float]:
        return {"new_cell_share": self._new_share.value}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
