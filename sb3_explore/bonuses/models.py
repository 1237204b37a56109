"""The networks that the learned bonuses are made of."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, cast

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_explore.features.extractors import GridExtractor
from sb3_explore.features.inputs import Inputs
from sb3_explore.formulas.losses import Loss
from sb3_explore.networks import Backends, Mlp, Network, choose_network
from sb3_explore.networks.modules import mlp

_initialize = partial(BasePolicy.init_weights, gain=math.sqrt(2))


class Model(nn.Module):
    """A module with its back ends. The bonus gives it an optimiser if it has weights to train."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.optimizer: th.optim.Optimizer | None = None
        self.backends: Backends[Network] = Backends(type(self).as_mlps)

    def as_mlps(self, optimizer: th.optim.Optimizer | None) -> list[Mlp] | None:
        return None


def trainable(model: Model) -> Network:
    """Return the network that runs ``model``, ready for a gradient step."""
    return choose_network(model.backends, model, model.optimizer)


def predict(model: Model, inputs: Any) -> np.ndarray:
    network = choose_network(model.backends, model, model.optimizer, to_train=False)
    return network.predict(network.encode(inputs))


class Head(Model, nn.Sequential):
    """A ReLU network on plain vectors."""

    @staticmethod
    def of_size(input_dim: int, net_arch: Sequence[int], output_dim: int) -> "Head":
        return Head(*mlp(input_dim, net_arch, output_dim).apply(_initialize))

    def as_mlps(self, optimizer: th.optim.Optimizer | None) -> list[Mlp]:
        return [Mlp(np.asarray, list(self), optimizer)]


class Encoder(Model):
    """An extractor, then a ReLU network that may read an encoded action too."""

    def __init__(self, inputs: Inputs, net_arch: Sequence[int], output_dim: int, action_dim: int = 0) -> None:
        super().__init__()
        self._inputs, self._reads_actions = inputs, action_dim > 0
        self.extractor = _own_extractor(inputs)
        self.head = mlp(self.extractor.features_dim + action_dim, net_arch, output_dim).apply(_initialize)

    def as_mlps(self, optimizer: th.optim.Optimizer | None) -> list[Mlp] | None:
        if type(extractor := self.extractor) is GridExtractor and not self._reads_actions:
            return [Mlp(lambda parts: extractor.encode(parts[0]), list(self.head), optimizer)]
        return [Mlp(np.asarray, list(self.head), optimizer)] if self._inputs.is_flat else None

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
        if isinstance(layer, nn.Linear | nn.Conv2d) and not th.equal(layer.weight, cast(nn.Linear, of_twin).weight):
            _initialize(layer)
    return extractor


class Distillation(nn.Module):
    """RND's pair: a network f that learns to match a frozen random one, f̄."""

    def __init__(self, inputs: Inputs, net_arch: Sequence[int], output_dim: int, action_dim: int = 0) -> None:
        super().__init__()
        self.predictor = Encoder(inputs, net_arch, output_dim, action_dim)
        # On pictures, the convolutions make f̄ hard enough to match. As in the paper, it then has no further layers.
        self.target = Encoder(inputs, () if inputs.reads_frames else net_arch, output_dim, action_dim).requires_grad_(
            False
        )


def distillation_errors(pair: Distillation, inputs: Any) -> np.ndarray:
    """Return f(s) − f̄(s)."""
    return predict(pair.predictor, inputs) - predict(pair.target, inputs)


def distil(pair: Distillation, inputs: Any, loss: Callable[[np.ndarray], Loss]) -> tuple[float, np.ndarray]:
    """Take a gradient step on a loss of the errors. Return that loss and the errors, both from before the step."""
    predictor = trainable(pair.predictor)
    errors = predictor.forward(predictor.encode(inputs)) - predict(pair.target, inputs)
    value, gradient = loss(errors)
    predictor.backward(gradient)
    predictor.step()
    return value, errors
