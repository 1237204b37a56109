"""Visit counts on a grid, and what they share with other counts."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import repeat
from typing import Any

import numpy as np

from sb3_explore.bonuses.fields import CheckedBonus, bins_setting, on_setting, states
from sb3_explore.core import Observations, Transitions
from sb3_explore.core.migrations import upgraded
from sb3_explore.core.transitions import take
from sb3_explore.features.cells import Cells
from sb3_explore.features.moments import RecentMean
from sb3_explore.features.spaces import Select, Selection, rows_at_once


class CountingBonus(CheckedBonus):
    """ξ = 1/√max(n, 1), where n counts the earlier steps with the same key. Only visited keys take memory."""

    def build(self) -> None:
        self.counts: Counter[int] = Counter()
        self._rows_at_once = min(rows_at_once(self.observation_space), rows_at_once(self.action_space))
        self._new_share = RecentMean()

    @abstractmethod
    def keys(self, batch: Transitions) -> list[int]:
        """Return the key of each row's cell."""

    @abstractmethod
    def _fix_origins(self, observations: Observations) -> None:
        """Have the first observation of all say where the values that have no bounds are measured from."""

    def _all_keys(self, batch: Transitions) -> list[int]:
        self._require_setup()
        if len(batch) <= self._rows_at_once:
            return self.keys(batch)
        keys = []
        for part in batch.split(self._rows_at_once):
            keys += self.keys(part)
        return keys

    def visits(self, batch: Transitions) -> np.ndarray:
        """Return n for each row."""
        return np.fromiter(map(self.counts.get, self._all_keys(batch), repeat(0)), dtype=np.int64, count=len(batch))

    def score(self, batch: Transitions) -> np.ndarray:
        return np.reciprocal(np.sqrt(np.fromiter(map(self.counts.get, self._all_keys(batch), repeat(1)), np.float64)))

    def update(self, batch: Transitions) -> None:
        self._require_setup()
        if len(batch) and not self.counts:
            self._fix_origins(take(batch.observations, slice(1)))
        keys = self._all_keys(batch)
        known = len(self.counts)
        self.counts.update(keys)
        self._new_share.add(len(self.counts) - known, len(batch))

    def metrics(self) -> dict[str, float]:
        return {"cells": len(self.counts), "new_cell_share": self._new_share.value}

    def state_dict(self) -> dict[str, Any]:
        return {
            "keys": np.fromiter(self.counts.keys(), dtype=np.int64),
            "counts": np.fromiter(self.counts.values(), dtype=np.int64),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = Counter(dict(zip(state["keys"].tolist(), state["counts"].tolist(), strict=True)))


@dataclass(eq=False)
class CountBonus(CountingBonus):
    """ξ = 1/√max(n, 1), where n is the number of visits to the step's cell.

    :param bins: cells along each continuous dimension: one number, or one a dimension
    :param bounds: (low, high) of the grid, in place of the observation space's
    :param on: count the ``"state"``, the ``"next_state"`` or the ``"state_action"`` pair
    :param select: the indices or Dict keys that count as novel
    """

    bins: int | Sequence[int] = bins_setting()
    bounds: Any = None
    on: str = on_setting()
    _: KW_ONLY
    select: Select = None

    def build(self) -> None:
        super().build()
        self._selection = Selection(self.observation_space, self.select)
        self._cells = self._make_cells()
        self._origins: np.ndarray | None = None
        if self.on == "state_action":
            self._actions = Selection(self.action_space, name="action")
            self._action_cells = Cells(list(self._actions.spaces.values()), int(np.max(self.bins)), reads_codes=False)

    def _make_cells(self, reads_codes: bool = True) -> Cells:
        return Cells(list(self._selection.spaces.values()), self.bins, self.bounds, reads_codes)

    def _fix_origins(self, observations: Observations) -> None:
        self._origins = self._cells.origins_at(self._selection(observations))

    def keys(self, batch: Transitions) -> list[int]:
        keys = self._cells(self._selection(states(batch, self.on)), self._origins)
        if self.on == "state_action":
            return Cells.pair(keys, self._action_cells(self._actions(batch.actions)))
        return keys

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reads_codes": self._cells.reads_codes, "origins": self._origins}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state := upgraded("CountBonus", state))
        self._cells, self._origins = self._make_cells(state["reads_codes"]), state["origins"]
