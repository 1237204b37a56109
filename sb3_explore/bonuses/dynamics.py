"""Features that are learned by telling which action led from one state to the next (Pathak et al., 2017)."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from torch import nn

from sb3_explore.bonuses.models import Encoder, Head, predict, trainable
from sb3_explore.core import Observations, Transitions
from sb3_explore.core.transitions import join
from sb3_explore.features.inputs import Inputs
from sb3_explore.features.spaces import categories
from sb3_explore.formulas.losses import Loss, cross_entropy, squared_error


def action_loss(predicted: np.ndarray, actions: np.ndarray, action_space: spaces.Space) -> Loss:
    """Return the loss on encoded actions: squared error for a Box, else each entry's cross-entropy, summed."""
    if isinstance(action_space, spaces.Box):
        return squared_error(predicted - actions)
    return cross_entropy(predicted, actions, categories(action_space)[0].tolist())


class Dynamics:
    """Features φ, from which an inverse model tells a, given φ(s) and φ(s′). Nothing makes φ keep anything else.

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
        (self._action_space,) = action_inputs.selection.spaces.values()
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
        loss, gradient = action_loss(predicted, actions, self._action_space)
        inverse_model.backward(gradient)
        of_before, of_after = np.hsplit(inverse_model.input_gradients(), 2)
        trained = [encoder, inverse_model]
        if self._forward_weight is not None:
            forward_model = trainable(self.forward_model)
            predicted = forward_model.forward(np.hstack([before, actions]), needs_input_gradients=True)
            forward_loss, gradient = squared_error(predicted - after, weight=0.5)
            # F itself learns at full pace, whatever share of its gradient reaches φ.
            forward_model.backward(gradient)
            of_before = of_before + self._forward_weight * forward_model.input_gradients()[:, : before.shape[1]]
            of_after = of_after - self._forward_weight * gradient
            loss += forward_loss
            trained.append(forward_model)
        encoder.backward(np.vstack([of_before, of_after]))
        for network in trained:
            network.step()
        return loss
