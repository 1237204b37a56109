"""Visit counts that start again with each episode."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_explore.bonuses.fields import CheckedBonus, bins_setting, flag
from sb3_explore.core import EpisodeMemory, Observations, Transitions
from sb3_explore.core.transitions import take
from sb3_explore.features.cells import Cells
from sb3_explore.features.moments import RecentMean
from sb3_explore.features.spaces import Select, Selection

#: An episode that has visited more cells or tiles than this forgets them, so that an endless one takes bounded memory.
MOST_VISITED = 100_000


class VisitMemory(EpisodeMemory):
    """Counts each episode's visits to each cell, the first observation included.

    Values with no bounds are measured from where the episode began.
    """

    def __init__(
        self, n_envs: int, space: spaces.Space, select: Select, bins: Any, bounds: Any, first_visit_only: bool
    ) -> None:
        self._selection = Selection(space, select)
        self._cells = Cells(list(self._selection.spaces.values()), bins, bounds)
        self._first_visit_only = first_visit_only
        self._counts: list[dict[int, int]] = [{} for _ in range(n_envs)]
        #: Of each running episode; None while all have been zero.
        self._origins: np.ndarray | None = None

    def begin(self, envs: np.ndarray, observations: Observations) -> None:
        keys, origins = self._first_cells(observations)
        for env, key in zip(envs, keys, strict=True):
            self._counts[env] = {key: 1}
        if self._origins is not None:
            self._origins[envs] = origins

    def _first_cells(self, observations: Observations) -> tuple[list[int], Any]:
        """Return the keys of these first observations, and the origins of their episodes."""
        arrays = self._selection(observations)
        if (origins := self._cells.origins_at(arrays)) is not None and self._origins is None:
            self._origins = np.zeros((len(self._counts), origins.shape[1]))
        return self._cells(arrays, origins), 0 if origins is None else origins

    def visit(self, step: Transitions) -> np.ndarray:
        return self._factors(self._cells(self._selection(step.next_observations), self._origins), {})

    def visit_all(self, steps: Transitions, dones: np.ndarray, starts: Observations) -> np.ndarray:
        ended, n_envs = dones.ravel().nonzero()[0], len(self._counts)
        first_keys, first_origins = self._first_cells(take(starts, ended)) if len(ended) else ([], 0)
        origins, episodes = self._origins, None
        if origins is not None:
            # The running episodes are numbered first, and then those that begin, in order.
            origins = np.concatenate([origins, np.broadcast_to(first_origins, (len(ended), origins.shape[1]))])
            begun = np.zeros(dones.size + n_envs, np.intp)
            begun[:n_envs], begun[n_envs + ended] = np.arange(n_envs), n_envs + np.arange(len(ended))
            episodes = np.maximum.accumulate(begun.reshape(-1, n_envs)).ravel()
            self._origins, episodes = origins[episodes[-n_envs:]], episodes[:-n_envs]
        keys = self._cells(self._selection(steps.next_observations), origins, episodes)
        return self._factors(keys, dict(zip(ended.tolist(), first_keys, strict=True)))

    def _factors(self, keys: list[int], first_keys: dict[int, int]) -> np.ndarray:
        """:param first_keys: for each row that ends an episode, the cell in which the next episode begins"""
        visits, n_envs = [], len(self._counts)
        for row, key in enumerate(keys):
            counts = self._counts[row % n_envs]
            if len(counts) >= MOST_VISITED:
                counts.clear()
            counts[key] = count = counts.get(key, 0) + 1
            visits.append(count)
            if row in first_keys:
                self._counts[row % n_envs] = {first_keys[row]: 1}
        return np.array([count == 1 for count in visits], np.float64) if self._first_visit_only else 1 / np.sqrt(visits)


@dataclass(eq=False)
class EpisodicCount(CheckedBonus):
    """ξ = 1 on the episode's first visit to the cell of s′, and 0 on later ones.

    :param bins: cells along each continuous dimension: one number, or one a dimension
    :param bounds: (low, high) of the grid, in place of the observation space's
    :param first_visit_only: if false, the n-th visit scores 1/√n
    :param select: the indices or Dict keys that count as novel
    """

    bins: int | Sequence[int] = bins_setting()
    bounds: Any = None
    _: KW_ONLY
    first_visit_only: bool = flag(True)
    select: Select = None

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
