"""The networks that the learned bonuses are made of."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_explore.features.inputs import Inputs
from sb3_explore.formulas.losses import Loss
from sb3_explore.networks import Mlp, Network, mlp_backend
from sb3_explore.networks.modules import mlp

_initialize = partial(BasePolicy.init_weights, gain=math.sqrt(2))


class Model(nn.Module):
    """A module that chooses its own back end. The bonus gives it an optimiser if it has weights to train."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.optimizer: th.optim.Optimizer | None = None
        self._backend = mlp_backend(type(self).as_mlp)

    def as_mlp(self) -> Mlp | None:
        return None

    def network(self) -> Network:
        return self._backend(self, self.optimizer)

    def predict(self, inputs: Any) -> np.ndarray:
        return self._backend(self, self.optimizer, to_train=False).predict(inputs)


class Head(Model, nn.Sequential):
    """A ReLU network on plain vectors."""

    @staticmethod
    def of_size(input_dim: int, net_arch: Sequence[int], output_dim: int) -> "Head":
        return Head(*mlp(input_dim, net_arch, output_dim).apply(_initialize))

    def as_mlp(self) -> Mlp:
        return Mlp(np.asarray, list(self))


class Encoder(Model):
    """An extractor, then a ReLU network that may read an encoded action too."""

    def __init__(self, inputs: Inputs, net_arch: Sequence[int], output_dim: int, action_dim: int = 0) -> None:
        super().__init__()
        self._inputs, self._reads_actions = inputs, action_dim > 0
        self.extractor = _own_extractor(inputs)
        self.head = mlp(self.extractor.features_dim + action_dim, net_arch, output_dim).apply(_initialize)

    def as_mlp(self) -> Mlp | None:
        return Mlp(np.asarray, list(self.head)) if self._inputs.is_flat else None

    def forward(self, inputs: Any) -> th.Tensor:
        """:param inputs: one tensor, if all is flat; otherwise the observation's parts, followed by any action"""
        if isinstance(inputs, th.Tensor):
            return self.head(inputs)
        features = self.extractor(self._inputs.preprocess(inputs[:-1] if self._reads_actions else inputs))
        return self.head(th.cat([features, inputs[-1]], dim=1) if self._reads_actions else features)


def _own_extractor(inputs: Inputs) -> Any:
    """Return an extractor that shares no layer with the policy or another network, and keeps any pretrained weights."""
    extractor, twin = deepcopy(inputs.make_extractor()), inputs.make_extractor()
    for layer, of_twin in zip(extractor.modules(), twin.modules(), strict=True):
        # Weights that come out the same twice were given or loaded, and not drawn.
        if isinstance(layer, nn.Linear | nn.Conv2d) and not th.equal(layer.weight, of_twin.get_parameter("weight")):
            _initialize(layer)
    return extractor


class Distillation(nn.Module):
    """RND's pair: a network f that learns to match a frozen random one, f̄."""

    def __init__(self, inputs: Inputs, net_arch: Sequence[int], output_dim: int, action_dim: int = 0) -> None:
        super().__init__()
        self.predictor = Encoder(inputs, net_arch, output_dim, action_dim)
        self.target = Encoder(inputs, net_arch, output_dim, action_dim).requires_grad_(False)
        self._pair = self.predictor, self.target  # torch takes a microsecond to look up a submodule

    def errors(self, inputs: Any) -> np.ndarray:
        """Return f(s) − f̄(s)."""
        predictor, target = self._pair
        return predictor.predict(inputs) - target.predict(inputs)

    def learn(self, inputs: Any, loss: Callable[[np.ndarray], Loss]) -> tuple[float, np.ndarray]:
        """Take a gradient step on a loss of the errors. Return that loss and the errors, both from before the step."""
        predictor = self.predictor.network()
        errors = predictor.forward(inputs) - self.target.predict(inputs)
        value, gradient = loss(errors)
        predictor.backward(gradient)
        predictor.step()
        return value, errors
