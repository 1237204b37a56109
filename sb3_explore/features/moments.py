"""Running statistics."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np


@dataclass
class Moments:
    """The exact mean and variance of all rows so far. Before the first row they are 0 and 1."""

    count: int = 0
    mean: Any = 0.0
    variance: Any = 1.0

    def update(self, rows: np.ndarray) -> None:
        if len(rows) == 0:
            return
        self.count += len(rows)
        share = len(rows) / self.count
        mean = np.add.reduce(rows, dtype=np.float64) / len(rows)
        shift, variance = mean - self.mean, np.add.reduce(np.square(rows - mean)) / len(rows)
        self.mean = self.mean + share * shift
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * variance

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass
class RecentMean:
    """The mean over about the last ``window`` rows, however they were batched. Before the first row it is 0."""

    window: int = 1000
    total: float = 0.0
    rows: float = 0.0

    def add(self, total: float, rows: int) -> None:
        """Take in a batch, given as its sum and its size."""
        kept = (1 - 1 / self.window) ** rows
        self.total, self.rows = kept * self.total + float(total), kept * self.rows + rows

    @property
    def value(self) -> float:
        return self.total / self.rows if self.rows else 0.0
