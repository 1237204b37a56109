"""Rewarding impact-driven exploration (Raileanu and Rocktäschel, 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch as th

from sb3_explore.bonuses.dynamics import ForwardModelBonus
from sb3_explore.bonuses.episodic_count import VisitMemory
from sb3_explore.core import EpisodeMemory, Transitions
from sb3_explore.features.cells import check_bins


@dataclass(eq=False, kw_only=True)
class RIDE(ForwardModelBonus):
    """ξ = ‖φ(s′) − φ(s)‖/√n: how far the step moves learned features φ, on the episode's n-th visit to s′'s cell.

    :param bins: cells along each continuous dimension: one number, or one a dimension
    :param bounds: (low, high) of the grid, in place of the observation space's
    """

    bins: int | Sequence[int] = 20
    bounds: Any = None
    forward_weight: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bins(self.bins)

    def build(self) -> None:
        super().build()
        self.make_memory(1)  # fails now on settings that do not fit the space

    def make_memory(self, n_envs: int) -> EpisodeMemory:
        return VisitMemory(n_envs, self.observation_space, self.select, self.bins, self.bounds, first_visit_only=False)

    def _score(self, batch: Transitions) -> th.Tensor:
        before, after = self._before_and_after(batch)
        return (after - before).norm(dim=1) * self._tensor(batch.factors())
