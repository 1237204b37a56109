"""RND's scale for intrinsic rewards (Burda et al., 2018)."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_explore.features.moments import Moments


@dataclass
class ReturnScale:
    """Follows the deviation of each environment's running sum, R ← γ·R + ξ, which no episode's end resets."""

    moments: Moments = field(default_factory=Moments)
    sums: Any = 0.0

    def update(self, scores: np.ndarray, gamma: float) -> float:
        """Take in a rollout's scores, as [steps, environments], and return the deviation."""
        sums = self.sums if np.shape(self.sums) == scores.shape[1:] else 0.0
        self.moments.update(np.concatenate([sums := gamma * sums + row for row in scores]))
        self.sums = sums
        return math.sqrt(self.moments.variance) or 1.0

    def state_dict(self) -> dict[str, Any]:
        return self.moments.state_dict() | {"sums": self.sums}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "ReturnScale":
        return cls(Moments(state["count"], state["mean"], state["variance"]), state["sums"])
