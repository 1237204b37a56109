"""SAC's actor and critics, on either back end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN, Actor
from torch import nn

from sb3_explore.core import Observations
from sb3_explore.features.preprocessing import encoding_of
from sb3_explore.formulas.distributions import Draw, squashed_gaussian
from sb3_explore.networks import AutogradNetwork, Backends, FlatNetwork, Mlp
from sb3_explore.networks.adam import FlatAdam
from sb3_explore.networks.autograd import clip_gradients, fuse, to_numpy
from sb3_explore.networks.layers import Heads


class FlatActor:
    """It draws the same random numbers from torch as stock SAC does."""

    def __init__(self, mlps: Sequence[Mlp], *_: Any) -> None:
        self.network = FlatNetwork(*mlps)

    def _draw(self, outputs: np.ndarray) -> Draw:
        noise = th.randn(len(outputs), outputs.shape[1] // 2).numpy()
        return squashed_gaussian(outputs, noise, (LOG_STD_MIN, LOG_STD_MAX))

    def predict(self, observations: Observations) -> tuple[np.ndarray, np.ndarray]:
        """Return actions in [−1, 1], and their log-probabilities."""
        return self._draw(self.network.predict(self.network.encode(observations)))[:2]

    def forward(self, observations: Observations) -> tuple[np.ndarray, np.ndarray]:
        actions, log_probs, self._backward = self._draw(self.network.forward(self.network.encode(observations)))
        return actions, log_probs

    def descend(self, of_actions: np.ndarray, of_log_prob: float) -> None:
        """Take a step on a loss with these gradients at the latest actions, and at each log-probability."""
        self.network.backward(self._backward(of_actions, of_log_prob))
        self.network.step()


class AutogradActor:
    """Any actor, through its own ``action_log_prob``."""

    def __init__(self, actor: Actor, optimizer: th.optim.Optimizer) -> None:
        self.network = AutogradNetwork(actor.action_log_prob, [actor], optimizer)
        self.predict, self.forward = self.network.predict, self.network.forward

    def descend(self, of_actions: np.ndarray, of_log_prob: float) -> None:
        self.network.backward((of_actions, np.full(len(of_actions), of_log_prob)))
        self.network.step()


class FlatCritics:
    """The task's critics, followed by the bonus's if there is one. Values and their gradients are [critics, rows]."""

    def __init__(self, mlps: Sequence[Mlp], *_: Any) -> None:
        self._networks = list(map(FlatNetwork, mlps))
        self.encode = mlps[0].encode
        self.parameters = [parameter for network in self._networks for parameter in network.parameters]

    def predict(self, features: np.ndarray, actions: np.ndarray) -> np.ndarray:
        inputs = np.concatenate([features, actions], axis=1, dtype=np.float32)
        return np.array([network.predict(inputs)[:, 0] for network in self._networks])

    def forward(self, features: np.ndarray, actions: np.ndarray) -> np.ndarray:
        inputs, self._width = np.concatenate([features, actions], axis=1, dtype=np.float32), features.shape[1]
        return np.array([network.forward(inputs)[:, 0] for network in self._networks])

    def descend(self, gradients: np.ndarray) -> None:
        for network, own in zip(self._networks, gradients, strict=True):
            network.backward(own[:, None])
            network.step()

    def action_gradients(self, gradients: np.ndarray) -> np.ndarray:
        """Take a gradient at the latest values back to their actions."""
        total: Any = 0
        for network, own in zip(self._networks, gradients, strict=True):
            network.backward(own[:, None], to_weights=False)
            total = total + network.input_gradients()[:, self._width :]
        return total


class AutogradCritics:
    """The same, for any ``ContinuousCritic``."""

    def __init__(
        self,
        critic: ContinuousCritic,
        optimizer: th.optim.Optimizer | None,
        bonus_q_net: nn.Module | None,
        bonus_optimizer: th.optim.Optimizer | None,
    ) -> None:
        self._critic, self._bonus_q_net = critic, bonus_q_net
        self._network = AutogradNetwork(self._values, [critic] if bonus_q_net is None else [critic, bonus_q_net])
        self.encode, self.parameters = self._network.encode, self._network.parameters
        self._optimizers = [own for own in (optimizer, bonus_optimizer) if own is not None]
        for own in self._optimizers:
            fuse(own)

    def _values(self, inputs: Sequence[Any]) -> th.Tensor:
        (observations, actions), features = inputs, []
        # A CNN is most of the work, so the bonus critic takes the features that the task's have just made.
        with self._critic.features_extractor.register_forward_hook(lambda _, __, output: features.append(output)):
            values = list(self._critic(observations, actions))
        if self._bonus_q_net is not None:
            values.append(self._bonus_q_net(th.cat([features[0].detach(), actions], dim=1)))
        return th.cat(values, dim=1).T

    def predict(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        return self._network.predict([observations, actions.astype(np.float32)])

    def forward(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        self._actions = self._network.tensor(actions.astype(np.float32)).requires_grad_()
        return self._network.forward([observations, self._actions])

    def descend(self, gradients: np.ndarray) -> None:
        self._network.backward(gradients)
        clip_gradients(self.parameters, np.inf)  # raises unless they are finite
        for optimizer in self._optimizers:
            optimizer.step()

    def action_gradients(self, gradients: np.ndarray) -> np.ndarray:
        self._network.backward(gradients, only=self._actions)
        return to_numpy(self._actions.grad)  # type: ignore[arg-type]


def _actor_as_mlps(actor: Any, optimizer: th.optim.Optimizer) -> list[Mlp] | None:
    is_stock = type(actor) is Actor and type(actor.action_dist) is SquashedDiagGaussianDistribution
    if not is_stock or type(actor.latent_pi) is not nn.Sequential:
        return None
    encode = encoding_of(actor.features_extractor, actor.observation_space, actor.normalize_images)
    return None if encode is None else [Mlp(encode, [*actor.latent_pi, Heads([actor.mu, actor.log_std])], optimizer)]


def _critics_as_mlps(critic: Any, optimizer: Any, bonus_q_net: Any, bonus_optimizer: Any) -> list[Mlp] | None:
    if type(critic) is not ContinuousCritic:
        return None
    encode = encoding_of(critic.features_extractor, critic.observation_space, critic.normalize_images, is_part=True)
    q_nets: list[Any] = [(q_net, optimizer) for q_net in critic.q_networks]
    q_nets += [] if bonus_q_net is None else [(bonus_q_net, bonus_optimizer)]
    if encode is None or any(type(q_net) is not nn.Sequential for q_net, _ in q_nets):
        return None
    return [Mlp(encode, list(q_net), own) for q_net, own in q_nets]


def _critics_backends() -> Backends[FlatCritics | AutogradCritics]:
    return Backends(_critics_as_mlps, FlatCritics, AutogradCritics)


@dataclass(eq=False)
class SoftNetworks:
    """The actor, the critics and their targets, as they were last chosen."""

    actor_backends: Backends[FlatActor | AutogradActor] = field(
        default_factory=lambda: Backends(_actor_as_mlps, FlatActor, AutogradActor)
    )
    critics_backends: Backends[FlatCritics | AutogradCritics] = field(default_factory=_critics_backends)
    targets_backends: Backends[FlatCritics | AutogradCritics] = field(default_factory=_critics_backends)
    actor: FlatActor | AutogradActor = field(init=False)
    critics: FlatCritics | AutogradCritics = field(init=False)
    targets: FlatCritics | AutogradCritics = field(init=False)
    #: The one that is among the critics, if any.
    bonus_critic: nn.Module | None = None
    ent_coef_adam: FlatAdam | None = None
    #: Rows that were drawn for the next gradient steps, each with its intrinsic rewards.
    batches_ahead: list[Any] = field(default_factory=list)

    def __reduce__(self) -> tuple[Any, ...]:
        return SoftNetworks, ()
