"""DQN's networks on either back end, its targets and its gradient step (Mnih et al., 2015)."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.dqn import policies as stock_policies
from torch import nn

from sb3_explore.algorithms.policies import DirectQNetwork, DQNMlpPolicy, DQNMultiInputPolicy
from sb3_explore.core import Observations
from sb3_explore.experience.sampler import Sample
from sb3_explore.features.preprocessing import encoding_of
from sb3_explore.formulas.losses import td_loss, td_targets
from sb3_explore.formulas.masks import allowed_values
from sb3_explore.formulas.randomized_values import optimistic_values, prior_spreads, regression_targets
from sb3_explore.networks import AutogradNetwork, Backends, FlatNetwork, Mlp, Network, choose_network, no_network

_GREEDY_POLICIES = (stock_policies.DQNPolicy, stock_policies.MultiInputPolicy, DQNMlpPolicy, DQNMultiInputPolicy)


class DQNBatch(NamedTuple):
    """The rows of one gradient step, with their observations encoded for the online network."""

    inputs: Any
    actions: np.ndarray
    targets: np.ndarray
    error_limits: np.ndarray | None


@dataclass(eq=False)
class RandomizedValues:
    """Deep exploration (Li et al., 2024): action values from a network's outputs, a frozen prior and random indices."""

    prior: Network
    index_dim: int
    prior_scale: float
    n_indices: int

    def draw_indices(self, *shape: int) -> np.ndarray:
        return np.random.standard_normal((*shape, self.n_indices, self.index_dim)).astype(np.float32)

    def _spreads(self, observations: Observations) -> np.ndarray:
        return prior_spreads(self.prior.predict(self.prior.encode(observations)), self.index_dim, self.prior_scale)

    def values(self, observations: Observations, indices: np.ndarray, *outputs: np.ndarray) -> list[np.ndarray]:
        """Return the optimistic values by each network's ``outputs`` for these observations."""
        spreads = self._spreads(observations)
        return [optimistic_values(own, spreads, self.prior_scale, indices) for own in outputs]

    def targets(self, observations: Observations, actions: np.ndarray, td_targets: np.ndarray) -> np.ndarray:
        return regression_targets(td_targets, self._spreads(observations), actions)


def dqn_targets(
    rows: Sample, rewards: np.ndarray, target: Network, chooser: Network | None, randomized: RandomizedValues | None
) -> np.ndarray:
    """Return y = r + γ·Q̄(s′, a*), where a* is the best of the actions that s′ allows.

    :param chooser: the network that picks a*, as the online one does in double DQN; None for the target network
    """
    networks = [target] if chooser is None else [target, chooser]
    values = [network.predict(network.encode(rows.next_observations)) for network in networks]
    if randomized is not None:
        values = randomized.values(rows.next_observations, randomized.draw_indices(), *values)
    choices = allowed_values(values[-1], rows.next_masks)
    targets = td_targets(rewards, rows.discounts, values[0], choices).astype(np.float32)
    return targets if randomized is None else randomized.targets(rows.observations, rows.actions.ravel(), targets)


def limits_under_masks(rows: Sample, error_limits: np.ndarray | None) -> np.ndarray | None:
    """Let a row count with no error if the mask of its s′ is not known, as at a time limit.

    Any guess could let the value of a forbidden action into the target, and nothing ever corrects such a value.
    """
    if rows.next_masks is None:
        return error_limits
    has_target = rows.next_masks.any(axis=1) | (rows.discounts == 0)
    return np.where(has_target, np.inf if error_limits is None else error_limits, 0).astype(np.float32)


def update_dqn(online: Network, batch: DQNBatch, is_huber: bool, max_grad_norm: float) -> float:
    """Descend on the error of Q(s, a) against its target, and return that loss."""
    loss, gradient = td_loss(online.forward(batch.inputs), batch.actions, batch.targets, is_huber, batch.error_limits)
    if not math.isfinite(loss):  # Huber's gradient stays finite even so
        raise FloatingPointError(
            "The loss is NaN or infinite. Either the environment returned such a reward or observation, "
            "or training has diverged and needs a lower learning_rate."
        )
    online.backward(gradient)
    online.step(max_grad_norm)
    return loss


def _through_autograd(q_net: Any, optimizer: th.optim.Optimizer | None) -> Network:
    return AutogradNetwork(q_net.all_outputs if getattr(q_net, "n_outputs", 1) > 1 else q_net, [q_net], optimizer)


def _q_net_as_mlps(q_net: Any, optimizer: th.optim.Optimizer | None) -> list[Mlp] | None:
    if type(q_net) not in (stock_policies.QNetwork, DirectQNetwork) or type(q_net.q_net) is not nn.Sequential:
        return None
    encode = encoding_of(q_net.features_extractor, q_net.observation_space, q_net.normalize_images)
    return None if encode is None else [Mlp(encode, list(q_net.q_net), optimizer)]


def _greedy_as_mlps(policy: Any) -> list[Mlp] | None:
    return _q_net_as_mlps(policy.q_net, None) if type(policy) in _GREEDY_POLICIES else None


def _q_backends() -> Backends[Network]:
    return Backends(_q_net_as_mlps, autograd=_through_autograd)


@dataclass(eq=False)
class QNetworks:
    """Gives the back ends that suit a policy's networks as they are now."""

    _acting: Backends[Any] = field(default_factory=lambda: Backends(_greedy_as_mlps, autograd=no_network))
    _online: Backends[Network] = field(default_factory=_q_backends)
    _target: Backends[Network] = field(default_factory=_q_backends)
    _prior: Backends[Network] = field(default_factory=_q_backends)

    def greedy(self, policy: nn.Module) -> FlatNetwork | None:
        """Return the network whose best action the policy takes, or None unless NumPy can do just what it does."""
        return choose_network(self._acting, policy, to_train=False)

    def online(self, q_net: nn.Module, optimizer: th.optim.Optimizer, to_train: bool = True) -> Network:
        return choose_network(self._online, q_net, optimizer, to_train=to_train)

    @property
    def latest_online(self) -> Network:
        return self._online.network

    def target(self, q_net_target: nn.Module) -> Network:
        return choose_network(self._target, q_net_target, None, to_train=False)

    def target_fingerprint(self) -> bytes | None:
        """Return what tells whether someone has written to the target network since it last gave targets."""
        target = self._target.network
        return target.fingerprint() if type(target) is FlatNetwork else None

    def prior(self, prior: nn.Module) -> Network:
        return choose_network(self._prior, prior, None, to_train=False)
