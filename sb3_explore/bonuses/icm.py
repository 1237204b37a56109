"""The intrinsic curiosity module (Pathak et al., 2017)."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from sb3_explore.bonuses.fields import layer_width, number, seed_setting
from sb3_explore.bonuses.learned import LearnedBonus
from sb3_explore.bonuses.models import Dynamics
from sb3_explore.core import Transitions
from sb3_explore.formulas.losses import squared_norms


@dataclass(eq=False, kw_only=True)
class ICM(LearnedBonus):
    """ξ = ½‖F(φ(s), a) − φ(s′)‖²: how badly a forward model F predicts the step, in learned features φ.

    :param forward_weight: how much a forward model's error shapes φ, where the inverse model's counts 1
    :param feature_dim: how many numbers φ gives
    :param seed: of the networks; derived from the model's if left out
    """

    forward_weight: float = number(0.0)
    feature_dim: int = layer_width(32)
    seed: int | None = seed_setting()

    def _make_networks(self) -> dict[str, nn.Module]:
        self.dynamics = Dynamics(self.inputs, self.action_inputs, self.net_arch, self.feature_dim, self.forward_weight)
        return self.dynamics.networks

    def _score(self, batch: Transitions) -> np.ndarray:
        return squared_norms(self.dynamics.forward_errors(batch)) / 2

    def _learn(self, batch: Transitions) -> float:
        return self.dynamics.learn(batch)
