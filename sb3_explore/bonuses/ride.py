"""Rewarding impact-driven exploration (Raileanu and Rocktäschel, 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from sb3_explore.bonuses.episodic_count import VisitMemory
from sb3_explore.bonuses.fields import bins_setting, flag, layer_width, number, seed_setting
from sb3_explore.bonuses.learned import LearnedBonus
from sb3_explore.bonuses.models import Dynamics
from sb3_explore.core import EpisodeMemory, Transitions
from sb3_explore.formulas.losses import squared_norms


@dataclass(eq=False, kw_only=True)
class RIDE(LearnedBonus):
    """ξ = ‖φ(s′) − φ(s)‖, how far the step moves learned features φ, on the episode's first visit to s′'s cell.

    :param bins: cells along each continuous dimension: one number, or one a dimension
    :param bounds: (low, high) of the grid, in place of the observation space's
    :param forward_weight: how much a forward model's error shapes φ, where the inverse model's counts 1
    :param feature_dim: how many numbers φ gives
    :param first_visit_only: if false, the n-th visit scores 1/√n of that, as in the paper
    :param seed: of the networks; derived from the model's if left out
    """

    bins: int | Sequence[int] = bins_setting()
    bounds: Any = None
    forward_weight: float = number(0.25)
    feature_dim: int = layer_width(32)
    first_visit_only: bool = flag(True)
    seed: int | None = seed_setting()

    def _make_networks(self) -> dict[str, nn.Module]:
        self.dynamics = Dynamics(self.inputs, self.action_inputs, self.net_arch, self.feature_dim, self.forward_weight)
        return self.dynamics.networks

    def build(self) -> None:
        super().build()
        self.make_memory(1)  # fails now on settings that do not fit the space

    def make_memory(self, n_envs: int) -> EpisodeMemory:
        return VisitMemory(n_envs, self.observation_space, self.select, self.bins, self.bounds, self.first_visit_only)

    def _score(self, batch: Transitions) -> np.ndarray:
        before, after = self.dynamics.before_and_after(batch)
        return np.sqrt(squared_norms(after - before)) * batch.factors()

    def _learn(self, batch: Transitions) -> float:
        return self.dynamics.learn(batch)
