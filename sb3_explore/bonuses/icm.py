"""The intrinsic curiosity module (Pathak et al., 2017)."""

from dataclasses import dataclass

import torch as th

from sb3_explore.bonuses.dynamics import ForwardModelBonus
from sb3_explore.core import Transitions


@dataclass(eq=False, kw_only=True)
class ICM(ForwardModelBonus):
    """ξ = ½‖F(φ(s), a) − φ(s′)‖²: how badly a forward model F predicts the step, in learned features φ."""

    def _score(self, batch: Transitions) -> th.Tensor:
        return self._forward_error(*self._before_and_after(batch), self._encode_actions(batch.actions))
