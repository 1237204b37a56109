"""Features that are learned by telling which action led from one state to the next."""

from dataclasses import dataclass

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_explore.bonuses.network import Encoder, NetworkBonus
from sb3_explore.core import Observations, Transitions
from sb3_explore.errors import check_integer, check_number
from sb3_explore.features.networks import mlp
from sb3_explore.features.numpy_view import NumpyView
from sb3_explore.features.spaces import categories


def action_loss(predicted: th.Tensor, actions: th.Tensor, action_space: spaces.Space) -> th.Tensor:
    """Return the mean loss on encoded actions: squared error for a Box, else each entry's cross-entropy, summed."""
    if isinstance(action_space, spaces.Box):
        return (predicted - actions).square().sum(dim=1).mean()
    logits_by_entry = predicted.split(categories(action_space)[0].tolist(), dim=1)
    log_probs = th.cat([logits.log_softmax(dim=1) for logits in logits_by_entry], dim=1)
    return -(actions * log_probs).sum(dim=1).mean()


@dataclass(eq=False, kw_only=True)
class InverseModelBonus(NetworkBonus):
    """Learns features φ from which an inverse model can tell a, given φ(s) and φ(s′).

    Nothing makes φ keep what the agent cannot influence.

    :param feature_dim: how many numbers φ gives
    :param seed: of the networks; derived from the model's if left out
    """

    feature_dim: int = 32
    seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("feature_dim", self.feature_dim)

    def _make_networks(self) -> dict[str, nn.Module]:
        self.encoder = Encoder(self.inputs, self.net_arch, self.feature_dim)
        self.inverse_model = mlp(2 * self.feature_dim, self.net_arch, self.action_dim)
        self._view = NumpyView(self.encoder.head)
        return {"encoder": self.encoder, "inverse_model": self.inverse_model}

    def features(self, observations: Observations) -> np.ndarray:
        """Return φ as it is now, one row an observation."""
        if self.inputs.is_one_vector:
            (inputs,) = self.inputs.arrays(observations)
            if self._view.fits(len(inputs)):
                return self._view(inputs).astype(np.float64)
        with th.inference_mode():
            return self.encoder(self._encode(observations)).cpu().numpy().astype(np.float64)

    def _before_and_after(self, batch: Transitions) -> tuple[th.Tensor, th.Tensor]:
        return self.encoder(self._encode(batch.observations)), self.encoder(self._encode(batch.next_observations))

    def _inverse_loss(self, before: th.Tensor, after: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return action_loss(self.inverse_model(th.cat([before, after], dim=1)), actions, self.action_space)

    def _loss(self, batch: Transitions) -> th.Tensor:
        return self._inverse_loss(*self._before_and_after(batch), self._encode_actions(batch.actions))


@dataclass(eq=False, kw_only=True)
class ForwardModelBonus(InverseModelBonus):
    """Also learns a forward model F, which predicts φ(s′) from φ(s) and a.

    :param forward_weight: how much F's error shapes φ, where the inverse model's counts 1; it shrinks φ
    """

    forward_weight: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("forward_weight", self.forward_weight, 0)

    def _make_networks(self) -> dict[str, nn.Module]:
        self.forward_model = mlp(self.feature_dim + self.action_dim, self.net_arch, self.feature_dim)
        return super()._make_networks() | {"forward_model": self.forward_model}

    def _forward_error(self, before: th.Tensor, after: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return (self.forward_model(th.cat([before, actions], dim=1)) - after).square().sum(dim=1) / 2

    def _loss(self, batch: Transitions) -> th.Tensor:
        features, actions = self._before_and_after(batch), self._encode_actions(batch.actions)
        # The same values, with only forward_weight of the gradient. F itself learns at full pace.
        before, after = (th.lerp(part.detach(), part, self.forward_weight) for part in features)
        return self._inverse_loss(*features, actions) + self._forward_error(before, after, actions).mean()
