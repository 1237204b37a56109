"""A bonus in units of its own deviation."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_explore.bonuses.names import BonusLike, make_bonus
from sb3_explore.core import Bonus, EpisodeMemory, Transitions
from sb3_explore.features.moments import Moments

# Scores that have all been alike, as counts are at first, would otherwise be divided by zero.
_LEAST_DEVIATION_OVER_MEAN = 0.1


class Normalized(Bonus):
    """Divides a bonus by the standard deviation of the scores that new steps have had so far.

    The result has a known size, but it fades more slowly than the bonus itself.

    :param bonus: a bonus, or its class, name or import path
    :param bonus_kwargs: keywords for a bonus given by class or name
    """

    def __init__(self, bonus: BonusLike, bonus_kwargs: dict[str, Any] | None = None) -> None:
        self.bonus = make_bonus(bonus, bonus_kwargs)
        self.moments = Moments()
        self._call = ((self.bonus,), {})  # saved as the bonus itself, since loading follows no import path

    def build(self) -> None:
        self.bonus.setup(self.observation_space, self.action_space, self.seed)

    @property
    def deviation(self) -> float:
        return max(math.sqrt(self.moments.variance), _LEAST_DEVIATION_OVER_MEAN * abs(self.moments.mean)) or 1.0

    def score(self, batch: Transitions) -> np.ndarray:
        return np.asarray(self.bonus.score(batch)) / self.deviation

    def update(self, batch: Transitions) -> None:
        self.moments.update(np.asarray(self.bonus.score(batch)))
        self.bonus.update(batch)

    def make_memory(self, n_envs: int) -> EpisodeMemory | None:
        return self.bonus.make_memory(n_envs)

    def metrics(self) -> dict[str, float]:
        return self.bonus.metrics() | {"deviation": self.deviation}

    def to(self, device: th.device | str) -> "Normalized":
        self.bonus.to(device)
        return super().to(device)

    def state_dict(self) -> dict[str, Any]:
        return {"bonus": self.bonus.state_dict(), "moments": self.moments.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.bonus.load_state_dict(state["bonus"])
        self.moments = Moments(**state["moments"])
