"""Exploration by disagreement (Pathak et al., 2019)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch as th
from torch import nn

from sb3_explore.bonuses.network import Encoder, NetworkBonus
from sb3_explore.core import Transitions
from sb3_explore.errors import check_integer

_KEPT_SHARE = 0.8  # of the steps, drawn anew for each model, so that the models differ in their data too


class Ensemble(nn.Module):
    """ReLU networks of one shape that run as one product a layer: [rows, inputs] to [members, rows, outputs]."""

    def __init__(self, members: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            th.stack([nn.init.orthogonal_(th.empty(shape), math.sqrt(2)) for _ in range(members)])
            for shape in pairwise(widths)
        )
        self.biases = nn.ParameterList(th.zeros(members, 1, width) for width in widths[1:])

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        values = inputs.expand(len(self.biases[0]), -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = th.baddbmm(bias, values.relu() if layer else values, weight)
        return values


@dataclass(eq=False, kw_only=True)
class Disagreement(NetworkBonus):
    """ξ = the variance among several models' predictions of φ(s′) from φ(s) and a, averaged over the features.

    φ is random and frozen. Where s′ is noise, every model learns its mean, so they come to agree.

    :param n_models: how many models predict
    :param feature_dim: how many numbers φ gives
    :param seed: of the networks; derived from the model's if left out
    """

    n_models: int = 5
    feature_dim: int = 32
    seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("n_models", self.n_models, 2)
        check_integer("feature_dim", self.feature_dim)

    def _make_networks(self) -> dict[str, nn.Module]:
        self.encoder = Encoder(self.inputs, self.net_arch, self.feature_dim).requires_grad_(False)
        self.models = Ensemble(self.n_models, [self.feature_dim + self.action_dim, *self.net_arch, self.feature_dim])
        return {"encoder": self.encoder, "models": self.models}

    def _predict(self, batch: Transitions) -> th.Tensor:
        features = self.encoder(self._encode(batch.observations))
        return self.models(th.cat([features, self._encode_actions(batch.actions)], dim=1))

    def _score(self, batch: Transitions) -> th.Tensor:
        predictions = self._predict(batch)
        return (predictions - predictions.mean(dim=0)).square().mean(dim=(0, 2))

    def _loss(self, batch: Transitions) -> th.Tensor:
        errors = (self._predict(batch) - self.encoder(self._encode(batch.next_observations))).square().mean(dim=2)
        return (errors * self._tensor(self.rng.random(errors.shape) < _KEPT_SHARE)).mean()
