"""What the bonuses that count have in common."""

from abc import abstractmethod
from collections import Counter
from itertools import repeat
from typing import Any

import numpy as np

from sb3_explore.core import Bonus, Transitions
from sb3_explore.features.moments import RecentMean
from sb3_explore.features.spaces import rows_at_once


class CountingBonus(Bonus):
    """ξ = 1/√max(n, 1), where n counts the earlier steps with the same key. Only visited keys take memory."""

    def build(self) -> None:
        self.counts: Counter[int] = Counter()
        self._rows_at_once = rows_at_once(self.observation_space)
        self._new_share = RecentMean()

    @abstractmethod
    def keys(self, batch: Transitions) -> list[int]:
        """Return the key of each row's cell."""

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
