"""SB3's plain policies in NumPy."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common import distributions as sb3_distributions
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_explore.algorithms.actor_critic.outputs import Outputs
from sb3_explore.algorithms.policies import BonusCritic
from sb3_explore.core import Observations
from sb3_explore.core.transitions import map_arrays
from sb3_explore.features.preprocessing import encoding_of
from sb3_explore.formulas import distributions
from sb3_explore.networks import FlatNetwork, Mlp
from sb3_explore.networks.flat import can_stack

_FLAT_DISTRIBUTIONS = (
    sb3_distributions.CategoricalDistribution,
    sb3_distributions.MultiCategoricalDistribution,
    sb3_distributions.BernoulliDistribution,
    sb3_distributions.DiagGaussianDistribution,
)


class FlatActorCritic:
    """An MLP each for the actor and the critics. It draws the same random numbers from torch as stock PPO does."""

    next_states: np.ndarray | None = None

    def __init__(self, mlps: Sequence[Mlp], policy: ActorCriticPolicy, *_: Any, may_stack: bool = True) -> None:
        self._stack = FlatNetwork(*mlps) if may_stack and can_stack(mlps) else None
        self._towers = [FlatNetwork(mlp if self._stack is None else mlp._replace(optimizer=None)) for mlp in mlps]
        self._actor, *self._critics = self._towers
        self._n_outputs = policy.action_net.out_features
        self._free_gradients = [p.grad.numpy() for p in mlps[0].free_parameters if p.grad is not None]
        self._action_shape = (-1, *(policy.action_space.shape or ()))
        self._noises: dict[tuple[int, ...], tuple[th.Tensor, np.ndarray]] = {}
        self._draw: Callable[[np.ndarray], np.ndarray]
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
        return (logits - np.log(noise)).argmax(1)

    def _draw_categories(self, logits: np.ndarray) -> np.ndarray:
        return np.array([self._draw_category(logits[:, columns]) for columns in self._columns]).T

    def _draw_bits(self, logits: np.ndarray) -> np.ndarray:
        return th.bernoulli(th.from_numpy(logits).sigmoid()).numpy()

    def _draw_normal(self, means: np.ndarray) -> np.ndarray:
        tensor, noise = self._noise(means.shape)
        tensor.normal_()
        actions = means + noise * np.exp(self._log_std[None])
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

    def estimates(self, observations: Observations, actions: np.ndarray) -> np.ndarray:
        """Return each row's value and its action's log-probability, side by side."""
        outputs = self._actor.predict(self._actor.encode(observations))
        log_probs = self._evaluate(outputs, self._action_rows(actions)).log_probs
        return np.column_stack([self.values(observations), log_probs])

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

    def forward(self, inputs: Sequence[np.ndarray]) -> Outputs:
        if self._stack is None:
            outputs: Any = [tower.forward(own) for tower, own in zip(self._towers, inputs[1:], strict=True)]
        else:
            outputs = self._stack.forward(inputs[1])
        log_probs, entropies, self._through_distribution = self._evaluate(outputs[0][:, : self._n_outputs], inputs[0])
        return Outputs(log_probs, entropies, outputs[1][:, 0], outputs[2][:, 0] if len(outputs) > 2 else None)

    def backward(self, gradients: Outputs) -> None:
        of_outputs, *of_log_std = self._through_distribution(gradients.log_probs, gradients.entropies)
        for own, gradient in zip(self._free_gradients, of_log_std, strict=False):
            own[:] = gradient
        of_critics: Any = gradients[2 : 2 + len(self._critics)]
        if self._stack is None:
            self._actor.backward(of_outputs)
            for critic, gradient in zip(self._critics, of_critics, strict=True):
                critic.backward(gradient[:, None])
        else:
            stacked = np.zeros((len(self._towers), *of_outputs.shape), np.float32)
            stacked[0] = of_outputs
            for row, gradient in enumerate(of_critics, start=1):
                stacked[row, :, 0] = gradient
            self._stack.backward(stacked)

    def step(self, max_grad_norm: float, value_learning_rate: float | None) -> None:
        rates = None, value_learning_rate, None
        if self._stack is None:
            for tower, rate in zip(self._towers, rates, strict=False):
                tower.step(max_grad_norm, (rate,))
        else:
            self._stack.step(max_grad_norm, rates)


def as_mlps(
    policy: ActorCriticPolicy,
    optimizer: th.optim.Optimizer,
    critic: BonusCritic | None,
    critic_optimizer: th.optim.Optimizer | None,
) -> list[Mlp] | None:
    """Return the actor and the critics, or None unless the policy is one of SB3's own that is made of MLPs."""
    if type(policy) not in (ActorCriticPolicy, MultiInputActorCriticPolicy):
        return None
    extractors = [policy.pi_features_extractor, policy.vf_features_extractor]
    # SB3 acts through features_extractor where it is shared, and a user may have replaced only that name.
    if policy.share_features_extractor and any(extractor is not policy.features_extractor for extractor in extractors):
        return None
    parts: list[nn.Module] = [*extractors, *([] if critic is None else [critic.extractor])]
    encodings = {part: encoding_of(part, policy.observation_space, policy.normalize_images) for part in parts}
    return towers_as_mlps(policy, optimizer, critic, critic_optimizer, [encodings[part] for part in parts])


def towers_as_mlps(
    policy: ActorCriticPolicy,
    optimizer: th.optim.Optimizer,
    critic: BonusCritic | None,
    critic_optimizer: th.optim.Optimizer | None,
    encodings: Sequence[Any],
) -> list[Mlp] | None:
    """Return the actor and the critics, each on its own one of ``encodings``, or None unless all are plain."""
    is_stock = type(policy.mlp_extractor) is MlpExtractor and type(policy.action_dist) in _FLAT_DISTRIBUTIONS
    if not is_stock or policy.squash_output or not all(encodings):
        return None
    towers: list[Any] = [policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net]
    heads: list[list[nn.Module]] = [[policy.action_net], [policy.value_net], []]
    if critic is not None:
        towers.append(critic.value_net)
    if any(type(tower) is not nn.Sequential for tower in towers):
        return None
    mlps = [
        Mlp(encode, [*tower, *head], own)
        for encode, tower, head, own in zip(
            encodings, towers, heads, [optimizer, optimizer, critic_optimizer], strict=False
        )
    ]
    if type(policy.action_dist) is sb3_distributions.DiagGaussianDistribution:
        mlps[0] = mlps[0]._replace(free_parameters=[policy.log_std])
    return mlps
