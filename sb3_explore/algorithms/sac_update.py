"""SAC's actor and critics on either back end, and its gradient step (Haarnoja et al., 2018)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch as th
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN, Actor, MultiInputPolicy, SACPolicy
from torch import nn

from sb3_explore.algorithms.policies import BonusQCritic
from sb3_explore.core import Observations
from sb3_explore.features.preprocessing import encoding_of
from sb3_explore.formulas.distributions import Draw, squashed_gaussian
from sb3_explore.formulas.losses import lowest_value, mean_value, squared_error
from sb3_explore.networks import AutogradNetwork, Backends, FlatNetwork, Mlp, choose_network, no_network
from sb3_explore.networks.autograd import clip_gradients, fuse, to_numpy
from sb3_explore.networks.layers import Heads


class FlatSACActor:
    """It draws the same random numbers from torch as stock SAC does."""

    def __init__(self, mlps: Sequence[Mlp], *_: Any) -> None:
        self.network = FlatNetwork(*mlps)

    def _draw(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> Draw:
        noise = th.randn(len(outputs), outputs.shape[1] // 2).numpy() if noise is None else noise
        return squashed_gaussian(outputs, noise, (LOG_STD_MIN, LOG_STD_MAX))

    def predict(self, observations: Observations, noise: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return actions in [−1, 1], and their log-probabilities."""
        return self._draw(self.network.predict(self.network.encode(observations)), noise)[:2]

    def forward(self, observations: Observations) -> tuple[np.ndarray, np.ndarray]:
        actions, log_probs, self._backward = self._draw(self.network.forward(self.network.encode(observations)))
        return actions, log_probs

    def descend(self, grad_actions: np.ndarray, grad_log_prob: float) -> None:
        """Take a step on a loss with these gradients at the latest actions, and at each log-probability."""
        self.network.backward(self._backward(grad_actions, grad_log_prob))
        self.network.step()


class AutogradSACActor:
    """Any actor, through its own ``action_log_prob``."""

    def __init__(self, actor: Actor, optimizer: th.optim.Optimizer) -> None:
        self.network = AutogradNetwork(actor.action_log_prob, [actor], optimizer)
        self.predict, self.forward = self.network.predict, self.network.forward

    def descend(self, grad_actions: np.ndarray, grad_log_prob: float) -> None:
        self.network.backward((grad_actions, np.full(len(grad_actions), grad_log_prob)))
        self.network.step()


class FlatCritics:
    """The task's critics, followed by the bonus's if there is one. Values and their gradients are [critics, rows]."""

    def __init__(self, mlps: Sequence[Mlp], *_: Any) -> None:
        self._networks = list(map(FlatNetwork, mlps))
        self.encode = mlps[0].encode
        self.weights = [array for network in self._networks for array in network.weights]

    def predict(self, features: np.ndarray, actions: np.ndarray) -> np.ndarray:
        inputs = np.concatenate([features, actions], axis=1, dtype=np.float32)
        return np.array([network.predict(inputs)[:, 0] for network in self._networks])

    def forward(self, features: np.ndarray, actions: np.ndarray) -> np.ndarray:
        inputs, self._width = np.concatenate([features, actions], axis=1, dtype=np.float32), features.shape[1]
        self._shape = inputs.shape
        return np.array([network.forward(inputs)[:, 0] for network in self._networks])

    def descend(self, gradients: np.ndarray) -> None:
        for network, own in zip(self._networks, gradients, strict=True):
            network.backward(own[:, None])
            network.step()

    def action_gradients(self, gradients: np.ndarray) -> np.ndarray:
        """Take a gradient at the latest values back to their actions."""
        total = np.zeros(self._shape, np.float32)
        for network, own in zip(self._networks, gradients, strict=True):
            if len(rows := own.nonzero()[0]) == len(own):
                total += network.back_to_inputs(own[:, None])
            elif len(rows):  # of the task's critics, only a row's lowest has a gradient
                total[rows] += network.back_to_inputs(own[:, None], rows)
        return total[:, self._width :]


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
        self.encode, self.weights = self._network.encode, self._network.weights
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
        clip_gradients(self.weights, np.inf)  # raises unless they are finite
        for optimizer in self._optimizers:
            optimizer.step()

    def action_gradients(self, gradients: np.ndarray) -> np.ndarray:
        self._network.backward(gradients, only=self._actions)
        return to_numpy(self._actions.grad)  # type: ignore[arg-type]


SACActor: TypeAlias = FlatSACActor | AutogradSACActor
Critics: TypeAlias = FlatCritics | AutogradCritics


def _sac_actor_as_mlps(actor: Any, optimizer: th.optim.Optimizer | None) -> list[Mlp] | None:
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


def _sac_policy_as_mlps(policy: Any) -> list[Mlp] | None:
    return _sac_actor_as_mlps(policy.actor, None) if type(policy) in (SACPolicy, MultiInputPolicy) else None


def _critics_backends() -> Backends[Critics]:
    return Backends(_critics_as_mlps, FlatCritics, AutogradCritics)


class Temperature:
    """SB3's ``log_ent_coef`` and its optimiser. On one number, torch's step takes as long as a critic's."""

    def __init__(self) -> None:
        self._holder = nn.Module()
        self._backends: Backends[Any] = Backends(_free_parameters_as_mlps, autograd=no_network)

    def step(self, log_ent_coef: Any, optimizer: th.optim.Optimizer, surplus: float) -> dict[str, float]:
        """Return α and its loss, and then lower α by the ``surplus`` of the policy's entropy over its target."""
        before, self._holder._parameters["log_ent_coef"] = log_ent_coef.item(), log_ent_coef
        if (network := choose_network(self._backends, self._holder, optimizer)) is None:
            log_ent_coef.grad = th.full_like(log_ent_coef, surplus)
            optimizer.step()
        else:
            network.free_gradients[0].fill(surplus)
            network.step()
        return {"ent_coef": math.exp(before), "ent_coef_loss": before * surplus}


def _free_parameters_as_mlps(holder: nn.Module, optimizer: th.optim.Optimizer) -> list[Mlp]:
    return [Mlp(np.asarray, [], optimizer, list(holder.parameters()))]


@dataclass(eq=False)
class SACNetworks:
    """Gives the back ends that suit the actor and the critics as they are now."""

    _acting: Backends[Any] = field(default_factory=lambda: Backends(_sac_policy_as_mlps, FlatSACActor, no_network))
    _actor: Backends[SACActor] = field(
        default_factory=lambda: Backends(_sac_actor_as_mlps, FlatSACActor, AutogradSACActor)
    )
    _critics: Backends[Critics] = field(default_factory=_critics_backends)
    _targets: Backends[Critics] = field(default_factory=_critics_backends)
    temperature: Temperature = field(default_factory=Temperature)

    def acting(self, policy: nn.Module) -> FlatSACActor | None:
        """Return the policy's actor, or None unless NumPy can do just what the policy does."""
        return choose_network(self._acting, policy, to_train=False)

    def training(self, model: Any, bonus: BonusQCritic | None) -> tuple[SACActor, Critics, Critics]:
        """Return the model's actor, its critics and their targets."""
        online, target = ((bonus.q_net, bonus.optimizer), bonus.q_net_target) if bonus else ((None, None), None)
        return (
            choose_network(self._actor, model.actor, model.actor.optimizer),
            choose_network(self._critics, model.critic, model.critic.optimizer, *online),
            choose_network(self._targets, model.critic_target, None, target, None, to_train=False),
        )


class SACBatch(NamedTuple):
    """The rows of one gradient step.

    :param bonus_rewards: without their ``weight``; None for a policy that does not follow the bonus
    :param size_of_sum: what the actor divides Q + weight·Q_bonus by
    :param is_clipped: Q is the lowest of the task's critics, as in SAC, and not their mean
    """

    observations: Observations
    actions: np.ndarray
    next_observations: Observations
    discounts: np.ndarray
    rewards: np.ndarray
    bonus_rewards: np.ndarray | None
    error_limits: np.ndarray | None
    weight: float
    size_of_sum: float
    is_clipped: bool = True

    @property
    def task_critics(self) -> slice:
        return slice(None if self.bonus_rewards is None else -1)


def update_sac(
    actor: SACActor,
    critics: Critics,
    targets: Critics,
    step_ent_coef: Callable[[float], dict[str, float]],
    batch: SACBatch,
) -> dict[str, float]:
    """Step α, then the critics, then the actor. Return SB3's figures under ``train/``, and the bonus critic's.

    :param step_ent_coef: takes the policy's entropy, and gives α as ``"ent_coef"``
    """
    batch_size, inputs = len(batch.rewards), critics.encode(batch.observations)
    actions, log_probs = actor.forward(batch.observations)
    entropy = -float(np.add.reduce(log_probs)) / batch_size
    metrics = step_ent_coef(entropy)
    ent_coef = metrics["ent_coef"]
    metrics |= update_critics(actor, critics, targets, ent_coef, batch, inputs)

    # The actor maximises min Q + weight·Q_bonus + α·entropy.
    values = critics.forward(inputs, actions)
    value, gradients = (lowest_value if batch.is_clipped else mean_value)(values[batch.task_critics])
    if batch.bonus_rewards is not None:
        value = (value + batch.weight * float(np.add.reduce(values[-1])) / batch_size) / batch.size_of_sum
        gradients = (
            np.vstack([gradients, np.full(batch_size, batch.weight / batch_size, np.float32)]) / batch.size_of_sum
        )
    actor.descend(critics.action_gradients(-gradients), ent_coef / batch_size)
    return metrics | {"actor_loss": -ent_coef * entropy - value}


def update_critics(
    actor: SACActor, critics: Critics, targets: Critics, ent_coef: float, batch: SACBatch, inputs: Any
) -> dict[str, float]:
    """The task's critics learn r + γ·(min Q̄(s′, a′) − α·log π(a′|s′)), and the bonus's learns ξ + γ·Q̄_bonus(s′, a′).

    :param inputs: the batch's observations, as the critics have encoded them
    """
    task, metrics = batch.task_critics, {}
    next_actions, next_log_probs = actor.predict(batch.next_observations)
    next_values = targets.predict(targets.encode(batch.next_observations), next_actions)
    errors = critics.forward(inputs, batch.actions).copy()
    next_value = np.minimum.reduce(next_values[task]) if batch.is_clipped else next_values[task].mean(axis=0)
    errors[task] -= batch.rewards + batch.discounts * (next_value - ent_coef * next_log_probs)
    if batch.error_limits is not None:
        errors[task] = errors[task].clip(-batch.error_limits, batch.error_limits)
    metrics["critic_loss"], gradients = squared_error(errors[task].T, weight=0.5)
    if batch.bonus_rewards is not None:
        errors[-1] -= batch.bonus_rewards + batch.discounts * next_values[-1]
        metrics["bonus_critic_loss"], grad_bonus_values = squared_error(errors[-1], weight=0.5)
        gradients = np.column_stack([gradients, grad_bonus_values])
    critics.descend(np.ascontiguousarray(gradients.T))
    return metrics
