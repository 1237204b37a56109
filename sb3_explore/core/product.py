"""The product of two bonuses."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch as th

from sb3_explore.core.bonus import Bonus, EpisodeMemory, derive_seed
from sb3_explore.core.transitions import Observations, Transitions


@dataclass(eq=False)
class Product(Bonus):
    """``first * second``: the scores are multiplied, and each bonus learns as it would alone."""

    first: Bonus
    second: Bonus

    def build(self) -> None:
        for stream, bonus in enumerate((self.first, self.second)):
            bonus.setup(self.observation_space, self.action_space, derive_seed(self.seed, stream))
        self._both_episodic = self.first.make_memory(1) is not None and self.second.make_memory(1) is not None

    def score(self, batch: Transitions) -> np.ndarray:
        return self.first.score(batch) * self.second.score(self._for_second(batch))

    def update(self, batch: Transitions) -> None:
        self.first.update(batch)
        if self.second is not self.first:
            self.second.update(self._for_second(batch))

    @property
    def steps_until_change(self) -> int:  # type: ignore[override]
        return min(self.first.steps_until_change, self.second.steps_until_change)

    def _for_second(self, batch: Transitions) -> Transitions:
        # The stored factor is the product of both memories' factors, so only one bonus may apply it.
        return replace(batch, episodic_factors=None) if self._both_episodic else batch

    def make_memory(self, n_envs: int) -> EpisodeMemory | None:
        first, second = self.first.make_memory(n_envs), self.second.make_memory(n_envs)
        if first is None or second is None:
            return second if first is None else first
        return _BothMemories(first, second)

    def metrics(self) -> dict[str, float]:
        metrics = self.first.metrics()
        return metrics | {f"second_{name}" if name in metrics else name: x for name, x in self.second.metrics().items()}

    def to(self, device: th.device | str) -> "Product":
        self.first.to(device)
        self.second.to(device)
        return super().to(device)

    def state_dict(self) -> dict[str, Any]:
        return {"first": self.first.state_dict(), "second": self.second.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first.load_state_dict(state["first"])
        self.second.load_state_dict(state["second"])


@dataclass
class _BothMemories(EpisodeMemory):
    first: EpisodeMemory
    second: EpisodeMemory

    def begin(self, envs: np.ndarray, observations: Observations) -> None:
        self.first.begin(envs, observations)
        self.second.begin(envs, observations)

    def visit(self, step: Transitions) -> np.ndarray:
        return self.first.visit(step) * self.second.visit(step)

    def visit_all(self, steps: Transitions, dones: np.ndarray, starts: Observations) -> np.ndarray:
        return self.first.visit_all(steps, dones, starts) * self.second.visit_all(steps, dones, starts)
