"""PPO's actor and two critics as one ``Network``, on either back end.

Its inputs are the encoded observations and the actions. Its outputs are each row's log-probability, entropy, value and
bonus value, the last being None with no bonus critic. The gradient at the entropies is one number for all rows.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3_distributions
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from sb3_explore.algorithms.policies import BonusCritic
from sb3_explore.core import Observations
from sb3_explore.core.transitions import map_arrays
from sb3_explore.features.preprocessing import encoding_of
from sb3_explore.formulas import distributions
from sb3_explore.networks import AutogradNetwork, Backend, FlatNetwork, Mlp
from sb3_explore.networks.autograd import clip_gradients, fuse, to_numpy

_FLAT_DISTRIBUTIONS = (
    sb3_distributions.CategoricalDistribution,
    sb3_distributions.MultiCategoricalDistribution,
    sb3_distributions.BernoulliDistribution,
    sb3_distributions.DiagGaussianDistribution,
)


class Outputs(NamedTuple):
    log_probs: np.ndarray
    entropies: Any
    values: np.ndarray
    bonus_values: np.ndarray | None


class FlatActorCritic:
    """An MLP each for the actor and the critics. It draws the same random numbers from torch as stock PPO does."""

    def __init__(self, mlps: Sequence[Mlp], policy: ActorCriticPolicy, *_: Any) -> None:
        self._actor, *self._critics = map(FlatNetwork, mlps)
        self._action_shape = (-1, *(policy.action_space.shape or ()))
        self._noises: dict[tuple[int, ...], tuple[th.Tensor, np.ndarray]] = {}
        self._evaluate: Callable[[np.ndarray, np.ndarray], distributions.Evaluation]
        match policy.action_dist:
            case sb3_distributions.CategoricalDistribution():
                self._evaluate, self._draw = distributions.categorical, self._draw_category
            case sb3_distributions.MultiCategoricalDistribution(action_dims=sizes):
                self._columns = [slice(*ends) for ends in pairwise([0, *np.cumsum(sizes).tolist()])]
                self._evaluate = partial(distributions.multi_categorical, columns=self._columns)
                self._draw = self._draw_categories
            case sb3_distributions.BernoulliDistribution():
                self._evaluate, self._draw = distributions.bernoulli, self._draw_bits
            case _:
                self._log_std = policy.log_std.detach().numpy()
                self._evaluate = partial(distributions.gaussian, log_std=self._log_std)
                self._draw = self._draw_normal
        self._action_type = np.intp if self._draw in (self._draw_category, self._draw_categories) else np.float32

    def _noise(self, shape: tuple[int, ...]) -> tuple[th.Tensor, np.ndarray]:
        if shape not in self._noises:
            self._noises[shape] = (tensor := th.empty(shape, dtype=th.float32), tensor.numpy())
        return self._noises[shape]

    def _draw_category(self, logits: np.ndarray) -> np.ndarray:
        # Sample by argmax(p / Exp(1)), as th.multinomial does.
        tensor, noise = self._noise(logits.shape)
        tensor.exponential_()
        return (logits - np.log(noise)).argmax(axis=1)

    def _draw_categories(self, logits: np.ndarray) -> np.ndarray:
        return np.array([self._draw_category(logits[:, columns]) for columns in self._columns]).T

    def _draw_bits(self, logits: np.ndarray) -> np.ndarray:
        return th.bernoulli(th.from_numpy(logits).sigmoid()).numpy()

    def _draw_normal(self, means: np.ndarray) -> np.ndarray:
        tensor, noise = self._noise(means.shape)
        tensor.normal_()
        actions = means + noise * np.exp(self._log_std)
        if math.isnan(sum(actions.ravel().tolist())):
            raise FloatingPointError(
                "The policy gave an action that is NaN. Either the environment returned such an observation, "
                "or training has diverged and needs a lower learning_rate."
            )
        return actions.reshape(self._action_shape)

    def sample(self, observations: Observations) -> np.ndarray:
        """Return actions alone. The rest can be worked out later, for many steps at once."""
        return self._draw(self._actor.predict(self._actor.encode(observations)))

    def act(self, observations: Observations) -> tuple[Any, np.ndarray, th.Tensor, th.Tensor]:
        """Return what a step of stock PPO has: the observations as tensors, actions, values and log-probabilities."""
        outputs = self._actor.predict(self._actor.encode(observations))
        actions = self._draw(outputs)
        log_probs = self._evaluate(outputs, self._action_rows(actions)).log_probs
        values = self.values(observations)[:, None]
        return map_arrays(th.from_numpy, observations), actions, th.from_numpy(values), th.from_numpy(log_probs)

    def log_probs(self, observations: Observations, actions: np.ndarray) -> np.ndarray:
        outputs = self._actor.predict(self._actor.encode(observations))
        return self._evaluate(outputs, self._action_rows(actions)).log_probs

    def values(self, observations: Observations) -> np.ndarray:
        return self._critics[0].predict(self._critics[0].encode(observations)).ravel()

    def bonus_values(self, observations: Observations) -> np.ndarray:
        return self._critics[1].predict(self._critics[1].encode(observations)).ravel()

    def _action_rows(self, actions: Any) -> np.ndarray:
        return np.asarray(actions, dtype=self._action_type).reshape(len(actions), -1)

    def encode(self, observations: Observations, actions: Any) -> list[Any]:
        encodings = [network.encode for network in (self._actor, *self._critics)]
        encoded = {encode: encode(observations) for encode in dict.fromkeys(encodings)}
        return [self._action_rows(actions), *(encoded[encode] for encode in encodings)]

    def forward(self, inputs: list[np.ndarray]) -> Outputs:
        actions, of_actor, *of_critics = inputs
        log_probs, entropies, self._through_distribution = self._evaluate(self._actor.forward(of_actor), actions)
        values = self._critics[0].forward(of_critics[0]).ravel()
        bonus_values = self._critics[1].forward(of_critics[1]).ravel() if len(of_critics) > 1 else None
        return Outputs(log_probs, entropies, values, bonus_values)

    def backward(self, gradients: Outputs) -> None:
        of_outputs, *of_log_std = self._through_distribution(gradients.log_probs, gradients.entropies)
        self._actor.backward(of_outputs, *of_log_std)
        for critic, gradient in zip(self._critics, gradients[2:], strict=False):
            critic.backward(gradient[:, None])

    def step(self, max_grad_norm: float, value_learning_rate: float | None) -> None:
        self._actor.step(max_grad_norm)
        self._critics[0].step(max_grad_norm, value_learning_rate)
        for bonus_critic in self._critics[1:]:
            bonus_critic.step(max_grad_norm)


class AutogradActorCritic:
    """Any ``ActorCriticPolicy``, through its own methods."""

    def __init__(
        self,
        policy: ActorCriticPolicy,
        optimizer: th.optim.Optimizer,
        critic: BonusCritic | None,
        critic_optimizer: th.optim.Optimizer | None,
    ) -> None:
        self._policy, self._optimizer, self._critic = policy, optimizer, critic
        self._network = AutogradNetwork(self._outputs, [policy] if critic is None else [policy, critic], optimizer)
        self._groups = parameters_by_network(policy)
        if critic is not None:
            self._groups["bonus_value"] = list(critic.parameters())
            fuse(critic.optimizer)
        # A CNN is most of the work, so the bonus critic takes the features that the policy has just made.
        self._shared = critic.extractor if critic is not None and critic.features_extractor is None else None

    def _tensors(self, observations: Observations) -> Any:
        return obs_as_tensor(observations, self._network.device)

    def act(self, observations: Observations) -> tuple[Any, np.ndarray, th.Tensor, th.Tensor]:
        with th.no_grad():
            actions, values, log_probs = self._policy(tensors := self._tensors(observations))
        return tensors, to_numpy(actions), values, log_probs

    def values(self, observations: Observations) -> np.ndarray:
        with th.no_grad():
            return to_numpy(self._policy.predict_values(self._tensors(observations))).ravel()

    def bonus_values(self, observations: Observations) -> np.ndarray:
        assert self._critic is not None
        with th.no_grad():
            return to_numpy(self._critic(self._tensors(observations))).ravel()

    def encode(self, observations: Observations, actions: th.Tensor) -> list[Any]:
        is_discrete = isinstance(self._policy.action_space, spaces.Discrete)
        return [actions.long().flatten() if is_discrete else actions, observations]

    def _outputs(self, inputs: list[Any]) -> tuple[th.Tensor, ...]:
        (actions, observations), features = inputs, []
        hook = self._shared and self._shared.register_forward_hook(lambda _, __, output: features.append(output))
        try:
            values, log_probs, entropies = self._policy.evaluate_actions(observations, actions)
        finally:
            if hook:
                hook.remove()
        # As in SB3, −log π stands in for an entropy that has no formula.
        outputs = log_probs, -log_probs if entropies is None else entropies, values.flatten()
        if self._critic is None:
            return outputs
        return *outputs, self._critic(observations, features[0] if len(features) == 1 else None).flatten()

    def forward(self, inputs: list[Any]) -> Outputs:
        return Outputs(*(*self._network.forward(inputs), None)[:4])

    def backward(self, gradients: Outputs) -> None:
        of_entropies = np.full_like(gradients.log_probs, gradients.entropies) if gradients.entropies else None
        self._network.backward(gradients._replace(entropies=of_entropies)[: 3 if self._critic is None else 4])

    def step(self, max_grad_norm: float, value_learning_rate: float | None) -> None:
        for parameters in self._groups.values():
            clip_gradients(parameters, max_grad_norm)
        if value_learning_rate is None:
            self._optimizer.step()
        else:
            others = [p for name in ("policy", "features") for p in self._groups[name]]
            _step_without(self._optimizer, self._groups["value"])
            _step_without(self._optimizer, others, value_learning_rate)
        if self._critic is not None:
            self._critic.optimizer.step()


def _step_without(optimizer: th.optim.Optimizer, left_out: list[nn.Parameter], rate: float | None = None) -> None:
    """Step the other parameters. A group of their own would do, but stock PPO could not load that optimiser."""
    gradients, rates = [p.grad for p in left_out], [group["lr"] for group in optimizer.param_groups]
    for parameter in left_out:
        parameter.grad = None
    for group in optimizer.param_groups if rate is not None else ():
        group["lr"] = rate
    optimizer.step()
    for group, own_rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = own_rate
    for parameter, gradient in zip(left_out, gradients, strict=True):
        parameter.grad = gradient


def parameters_by_network(policy: ActorCriticPolicy) -> dict[str, list[nn.Parameter]]:
    """Sort the policy's parameters into ``"value"``, shared ``"features"``, and the rest as ``"policy"``."""
    modules: dict[str, list[Any]] = {
        "value": [policy.value_net, getattr(policy.mlp_extractor, "value_net", nn.Identity())]
    }
    if policy.share_features_extractor:
        modules["features"] = [policy.features_extractor]
    else:
        modules["value"].append(policy.vf_features_extractor)
    names = {parameter: name for name, parts in modules.items() for part in parts for parameter in part.parameters()}
    groups: dict[str, list[nn.Parameter]] = defaultdict(list)
    for parameter in policy.parameters():
        groups[names.get(parameter, "policy")].append(parameter)
    return groups


def _as_mlps(
    policy: ActorCriticPolicy,
    optimizer: th.optim.Optimizer,
    critic: BonusCritic | None,
    critic_optimizer: th.optim.Optimizer | None,
) -> list[Mlp] | None:
    is_stock = (
        type(policy) in (ActorCriticPolicy, MultiInputActorCriticPolicy) and type(policy.mlp_extractor) is MlpExtractor
    )
    if not is_stock or type(policy.action_dist) not in _FLAT_DISTRIBUTIONS or policy.squash_output:
        return None
    extractors = [policy.pi_features_extractor, policy.vf_features_extractor]
    # SB3 acts through features_extractor where it is shared, and a user may have replaced only that name.
    if policy.share_features_extractor and any(extractor is not policy.features_extractor for extractor in extractors):
        return None
    towers = [policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net]
    heads, optimizers = [[policy.action_net], [policy.value_net]], [optimizer, optimizer, critic_optimizer]
    if critic is not None:
        extractors, towers, heads = [*extractors, critic.extractor], [*towers, critic.value_net], [*heads, []]
    encodings: dict[nn.Module, Any] = {
        extractor: encoding_of(extractor, policy.observation_space, policy.normalize_images) for extractor in extractors
    }
    if not all(encodings.values()) or any(type(tower) is not nn.Sequential for tower in towers):
        return None
    mlps = [
        Mlp(encodings[extractor], [*tower, *head], own_optimizer)
        for extractor, tower, head, own_optimizer in zip(extractors, towers, heads, optimizers, strict=False)
    ]
    if type(policy.action_dist) is sb3_distributions.DiagGaussianDistribution:
        mlps[0] = mlps[0]._replace(free_parameters=[policy.log_std])
    return mlps


ActorCritic: TypeAlias = FlatActorCritic | AutogradActorCritic


def actor_critic_backend() -> Backend[ActorCritic]:
    """Call the result with the policy, its optimiser, the bonus critic and that critic's optimiser."""
    return Backend(_as_mlps, FlatActorCritic, AutogradActorCritic)
