"""The novelty difference (Zhang et al., 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch as th
from torch import nn

from sb3_explore.bonuses.distillation import Distillation
from sb3_explore.bonuses.episodic_count import VisitMemory
from sb3_explore.bonuses.network import NetworkBonus
from sb3_explore.core import EpisodeMemory, Observations, Transitions
from sb3_explore.errors import check_integer, check_number
from sb3_explore.features.cells import check_bins


@dataclass(eq=False, kw_only=True)
class NovelD(NetworkBonus):
    """ξ = max(e(s′) − α·e(s), 0) on the episode's first visit to s′'s cell, else 0. e is RND's error, unsquared.

    :param alpha: α, the share of the novelty left behind that is taken off
    :param bins: cells along each continuous dimension: one number, or one a dimension
    :param bounds: (low, high) of the grid, in place of the observation space's
    :param episodic: if false, every visit pays, as suits a product with ``E3B``
    :param output_dim: how many numbers each network gives
    :param seed: of the networks; derived from the model's if left out
    """

    alpha: float = 0.5
    bins: int | Sequence[int] = 20
    bounds: Any = None
    episodic: bool = True
    output_dim: int = 16
    seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("alpha", self.alpha, 0)
        check_bins(self.bins)
        check_integer("output_dim", self.output_dim)

    def _make_networks(self) -> dict[str, nn.Module]:
        self.distillation = Distillation(self.inputs, self.net_arch, self.output_dim)
        return {"distillation": self.distillation}

    def build(self) -> None:
        super().build()
        self.make_memory(1)  # fails now on settings that do not fit the space

    def make_memory(self, n_envs: int) -> EpisodeMemory | None:
        if not self.episodic:
            return None
        return VisitMemory(n_envs, self.observation_space, self.select, self.bins, self.bounds, first_visit_only=True)

    def _novelty(self, observations: Observations) -> th.Tensor:
        return self.distillation(self._encode(observations)).norm(dim=1)

    def _score(self, batch: Transitions) -> th.Tensor:
        gain = (self._novelty(batch.next_observations) - self.alpha * self._novelty(batch.observations)).relu()
        return gain * self._tensor(batch.factors()) if self.episodic else gain

    def _loss(self, batch: Transitions) -> th.Tensor:
        return self._novelty(batch.next_observations).mean()
