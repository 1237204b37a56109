"""Exploration by disagreement (Pathak et al., 2019)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch as th
from torch import nn

from sb3_explore.bonuses.fields import layer_width, seed_setting, whole
from sb3_explore.bonuses.learned import LearnedBonus
from sb3_explore.bonuses.models import Encoder, Model, predict, trainable
from sb3_explore.core import Transitions
from sb3_explore.formulas.losses import squared_error
from sb3_explore.networks.modules import check_widths

_KEPT_SHARE = 0.8  # of the steps, drawn anew for each model, so that the models differ in their data too


class Ensemble(Model):
    """ReLU networks of one shape that run as one product a layer: [rows, inputs] to [members, rows, outputs]."""

    def __init__(self, members: int, widths: Sequence[int]) -> None:
        super().__init__()
        check_widths(widths, members)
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
class Disagreement(LearnedBonus):
    """ξ = the variance among several models' predictions of φ(s′) from φ(s) and a, averaged over the features.

    φ is random and frozen. Where s′ is noise, every model learns its mean, so they come to agree.

    :param n_models: how many models predict
    :param feature_dim: how many numbers φ gives
    :param seed: of the networks; derived from the model's if left out
    """

    n_models: int = whole(5, 2, 1000)
    feature_dim: int = layer_width(32)
    seed: int | None = seed_setting()

    def _make_networks(self) -> dict[str, nn.Module]:
        self.encoder = Encoder(self.inputs, self.net_arch, self.feature_dim).requires_grad_(False)
        widths = [self.feature_dim + self.action_inputs.width, *self.net_arch, self.feature_dim]
        self.models = Ensemble(self.n_models, widths)
        return {"encoder": self.encoder, "models": self.models}

    def _model_inputs(self, batch: Transitions) -> np.ndarray:
        features = predict(self.encoder, self.inputs(batch.observations))
        return np.concatenate([features, self.action_inputs(batch.actions)], axis=1)

    def _score(self, batch: Transitions) -> np.ndarray:
        predictions = predict(self.models, self._model_inputs(batch))
        spread = predictions - predictions.sum(axis=0) / self.n_models
        return np.einsum("mrf,mrf->r", spread, spread) / (self.n_models * self.feature_dim)

    def _learn(self, batch: Transitions) -> float:
        models = trainable(self.models)
        errors = models.forward(self._model_inputs(batch)) - predict(self.encoder, self.inputs(batch.next_observations))
        errors *= (self.rng.random(errors.shape[:2]) < _KEPT_SHARE)[..., None]
        loss, gradient = squared_error(errors, weight=1 / errors[0].size)
        models.backward(gradient)
        models.step()
        return loss
