"""Random network distillation (Burda et al., 2018)."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
from torch import nn

from sb3_explore.bonuses.fields import layer_width, on_setting, seed_setting, subject
from sb3_explore.bonuses.learned import LearnedBonus
from sb3_explore.bonuses.models import Distillation, distil, distillation_errors
from sb3_explore.core import Transitions
from sb3_explore.formulas.losses import squared_error, squared_norms


@dataclass(eq=False)
class RND(LearnedBonus):
    """ξ = ‖f(s) − f̄(s)‖²: how far a trained network f still is from a frozen random one f̄.

    :param on: judge the ``"state"``, the ``"next_state"`` or the ``"state_action"`` pair
    :param seed: of the networks; derived from the model's if left out
    :param output_dim: how many numbers each network gives
    """

    on: str = on_setting()
    seed: int | None = seed_setting()
    _: KW_ONLY
    output_dim: int = layer_width(16)

    def _make_networks(self) -> dict[str, nn.Module]:
        action_dim = self.action_inputs.width if self.on == "state_action" else 0
        self.distillation = Distillation(self.inputs, self.net_arch, self.output_dim, action_dim)
        self.predictor, self.target = self.distillation.predictor, self.distillation.target
        return {"predictor": self.predictor, "target": self.target}

    def _score(self, batch: Transitions) -> np.ndarray:
        return squared_norms(distillation_errors(self.distillation, self._encode(*subject(batch, self.on))))

    def _learn(self, batch: Transitions) -> float:
        return distil(self.distillation, self._encode(*subject(batch, self.on)), squared_error)[0]
