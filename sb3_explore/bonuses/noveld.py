"""The novelty difference (Zhang et al., 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from sb3_explore.bonuses.episodic_count import VisitMemory
from sb3_explore.bonuses.fields import bins_setting, flag, layer_width, number, seed_setting
from sb3_explore.bonuses.learned import LearnedBonus
from sb3_explore.bonuses.models import Distillation, distil, distillation_errors
from sb3_explore.core import EpisodeMemory, Observations, Transitions
from sb3_explore.core.transitions import join, rows_differ, take
from sb3_explore.formulas.losses import distance, squared_norms

_ROWS_WORTH_COMPARING = 16


@dataclass(eq=False, kw_only=True)
class NovelD(LearnedBonus):
    """ξ = max(e(s′) − α·e(s), 0) on the episode's first visit to s′'s cell, else 0. e is RND's error, unsquared.

    :param alpha: α, the share of the novelty left behind that is taken off
    :param bins: cells along each continuous dimension: one number, or one a dimension
    :param bounds: (low, high) of the grid, in place of the observation space's
    :param episodic: if false, every visit counts, as suits a product with ``E3B``
    :param output_dim: how many numbers each network gives
    :param seed: of the networks; derived from the model's if left out
    """

    alpha: float = number(0.5)
    bins: int | Sequence[int] = bins_setting()
    bounds: Any = None
    episodic: bool = flag(True)
    output_dim: int = layer_width(16)
    seed: int | None = seed_setting()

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

    def _score(self, batch: Transitions) -> np.ndarray:
        if not self.episodic or batch.episodic_factors is None:
            return self._gains(batch.observations, batch.next_observations, len(batch))
        # A step back to a visited cell scores 0 whatever the networks say, so they are spared it.
        scores = batch.episodic_factors.astype(np.float64)
        if len(rows := scores.nonzero()[0]):
            scores[rows] *= self._gains(take(batch.observations, rows), take(batch.next_observations, rows), len(rows))
        return scores

    def _gains(self, observations: Observations, next_observations: Observations, rows: int) -> np.ndarray:
        ends = _ends_of_runs(observations, next_observations, rows)
        # Elsewhere s′ is the next row's s, as in a rollout or an n-step window, and needs no pass of its own.
        errors = distillation_errors(
            self.distillation, self.inputs(join([observations, take(next_observations, ends)]))
        )
        novelty = np.sqrt(squared_norms(errors))
        after = novelty[1 : rows + 1].copy()
        after[ends] = novelty[rows:]
        return np.maximum(after - self.alpha * novelty[:rows], 0.0)

    def _learn(self, batch: Transitions) -> float:
        return distil(self.distillation, self.inputs(batch.next_observations), distance)[0]


def _ends_of_runs(observations: Observations, next_observations: Observations, rows: int) -> np.ndarray:
    """Tell, for each row, whether its s′ is not the next row's s."""
    ends = np.ones(rows, dtype=bool)
    if rows >= _ROWS_WORTH_COMPARING:
        ends[:-1] = rows_differ(take(next_observations, slice(-1)), take(observations, slice(1, None)))
    return ends
