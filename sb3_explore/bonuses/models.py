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

from sb3_explore.core import Observations, Transitions
from sb3_explore.core.transitions import join
from sb3_explore.features.extractors import GridExtractor
from sb3_explore.features.inputs import Inputs
from sb3_explore.formulas.losses import Loss, cross_entropy, squared_error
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
    for layer, twin_layer in zip(extractor.modules(), twin.modules(), strict=True):
        # Weights that come out the same twice were given or loaded, and not drawn.
        if isinstance(layer, nn.Linear | nn.Conv2d) and not th.equal(layer.weight, cast(nn.Linear, twin_layer).weight):
            _initialize(layer)
    return extractor


class Distillation(nn.Module):
    """RND's pair: a network f that learns to match a frozen random one, f̄."""

    def __init__(self, inputs: Inputs, net_arch: Sequence[int], output_dim: int, action_dim: int = 0) -> None:
        super().__init__()
        self.predictor = Encoder(inputs, net_arch, output_dim, action_dim)
        # On pictures, the convolutions make f̄ hard enough to match. As in the paper, it then has no further layers.
        target_arch = () if inputs.reads_frames else net_arch
        self.target = Encoder(inputs, target_arch, output_dim, action_dim).requires_grad_(False)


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


def action_loss(predicted: np.ndarray, actions: np.ndarray, inputs: Inputs) -> Loss:
    """Return the loss on actions that ``inputs`` coded: each one-hot block's cross-entropy, or else squared error."""
    sizes = inputs.block_sizes
    return cross_entropy(predicted, actions, sizes) if sizes else squared_error(predicted - actions)


class Dynamics:
    """Features φ, from which an inverse model tells a, given φ(s) and φ(s′). Nothing makes φ keep anything else.

    These are the features of Pathak et al., 2017.

    :param forward_weight: how much the error of a forward model F, which predicts φ(s′) from φ(s) and a, shapes φ.
        The inverse model's error counts 1. With None there is no forward model.
    """

    def __init__(
        self,
        inputs: Inputs,
        action_inputs: Inputs,
        net_arch: Sequence[int],
        feature_dim: int,
        forward_weight: float | None = None,
    ) -> None:
        self._inputs, self._action_inputs, self._forward_weight = inputs, action_inputs, forward_weight
        self.encoder = Encoder(inputs, net_arch, feature_dim)
        self.inverse_model = Head.of_size(2 * feature_dim, net_arch, action_inputs.width)
        self.networks: dict[str, nn.Module] = {"encoder": self.encoder, "inverse_model": self.inverse_model}
        if forward_weight is not None:
            self.forward_model = Head.of_size(feature_dim + action_inputs.width, net_arch, feature_dim)
            self.networks["forward_model"] = self.forward_model

    def features(self, observations: Observations) -> np.ndarray:
        """Return φ as it is now, one row an observation."""
        return predict(self.encoder, self._inputs(observations)).astype(np.float64)

    def before_and_after(self, batch: Transitions) -> tuple[np.ndarray, np.ndarray]:
        """Return φ(s) and φ(s′)."""
        both = predict(self.encoder, self._inputs(join([batch.observations, batch.next_observations])))
        return both[: len(batch)], both[len(batch) :]

    def forward_errors(self, batch: Transitions) -> np.ndarray:
        """Return F(φ(s), a) − φ(s′)."""
        before, after = self.before_and_after(batch)
        return predict(self.forward_model, np.concatenate([before, self._action_inputs(batch.actions)], axis=1)) - after

    def learn(self, batch: Transitions) -> float:
        """Take one gradient step with each network, and return the sum of the models' losses."""
        encoder, inverse_model = trainable(self.encoder), trainable(self.inverse_model)
        both = encoder.encode(self._inputs(join([batch.observations, batch.next_observations])))
        before, after = np.split(encoder.forward(both), 2)
        actions = self._action_inputs(batch.actions)
        predicted = inverse_model.forward(np.hstack([before, after]), needs_input_gradients=True)
        loss, gradient = action_loss(predicted, actions, self._action_inputs)
        inverse_model.backward(gradient)
        grad_before, grad_after = np.hsplit(inverse_model.input_gradients(), 2)
        trained = [encoder, inverse_model]
        if self._forward_weight is not None:
            forward_model = trainable(self.forward_model)
            predicted = forward_model.forward(np.hstack([before, actions]), needs_input_gradients=True)
            forward_loss, gradient = squared_error(predicted - after, weight=0.5)
            # F itself learns at full pace, whatever share of its gradient reaches φ.
            forward_model.backward(gradient)
            grad_before = grad_before + self._forward_weight * forward_model.input_gradients()[:, : before.shape[1]]
            grad_after = grad_after - self._forward_weight * gradient
            loss += forward_loss
            trained.append(forward_model)
        encoder.backward(np.vstack([grad_before, grad_after]))
        for network in trained:
            network.step()
        return loss
