"""PPO's actor and two critics, on either back end: as an actor that plays, and as one network that trains."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3_distributions
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_explore.algorithms.masking import masked
from sb3_explore.algorithms.policies import BonusCritic
from sb3_explore.algorithms.recurrent import GruTrunk, MlpGruPolicy, MultiInputGruPolicy
from sb3_explore.core import Observations
from sb3_explore.features.preprocessing import encoding_of
from sb3_explore.formulas import distributions
from sb3_explore.formulas.masks import logit_offsets
from sb3_explore.networks import AutogradNetwork, Backends, FlatNetwork, Mlp, choose_network
from sb3_explore.networks.autograd import clip_gradients, fuse, to_numpy
from sb3_explore.networks.flat import can_stack
from sb3_explore.networks.gru import FlatGru

_FLAT_DISTRIBUTIONS = (
    sb3_distributions.CategoricalDistribution,
    sb3_distributions.MultiCategoricalDistribution,
    sb3_distributions.BernoulliDistribution,
    sb3_distributions.DiagGaussianDistribution,
)

Estimates: TypeAlias = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray | None]]


class Outputs(NamedTuple):
    """What PPO's loss is a function of: one entry a row, or a loss's gradient at each.

    The gradient at the entropies is one number for all rows.
    """

    log_probs: np.ndarray
    entropies: Any
    values: np.ndarray
    bonus_values: np.ndarray | None


def with_states(observations: Any, states: np.ndarray | None) -> Any:
    """Return what a policy reads: the observations, with the states if it has a memory."""
    return observations if states is None else (observations, states)


class FlatDistribution:
    """A policy's distribution of actions, in NumPy. It draws the same random numbers from torch as stock PPO does."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self._action_shape = (-1, *(policy.action_space.shape or ()))
        self._noises: dict[tuple[int, ...], tuple[th.Tensor, np.ndarray]] = {}
        self.draw: Callable[[np.ndarray], np.ndarray]
        self.evaluate: Callable[[np.ndarray, np.ndarray], distributions.Likelihood]
        match policy.action_dist:
            case sb3_distributions.CategoricalDistribution():
                self.evaluate, self.draw = distributions.categorical, self._draw_category
            case sb3_distributions.MultiCategoricalDistribution(action_dims=sizes):
                self._columns = [slice(*ends) for ends in pairwise([0, *np.cumsum(sizes).tolist()])]
                self.evaluate = partial(distributions.multi_categorical, columns=self._columns)
                self.draw = self._draw_categories
            case sb3_distributions.BernoulliDistribution():
                self.evaluate, self.draw = distributions.bernoulli, self._draw_bits
            case _:
                self._log_std, self._drawn_with = policy.log_std.detach().numpy(), b""
                self.evaluate = partial(distributions.gaussian, log_std=self._log_std)
                self.draw = self._draw_normal
        self._action_type = np.intp if self.draw in (self._draw_category, self._draw_categories) else np.float32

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
        if (current := self._log_std.tobytes()) != self._drawn_with:  # earlier steps keep the deviation that they had
            self._drawn_with, self._std = current, np.exp(self._log_std[None])
            self.evaluate = partial(distributions.gaussian, log_std=self._log_std.copy())
        tensor, noise = self._noise(means.shape)
        tensor.normal_()
        actions = means + noise * self._std
        if math.isnan(sum(actions.ravel().tolist())):
            raise FloatingPointError(
                "The policy gave an action that is NaN. Either the environment returned such an observation, "
                "or training has diverged and needs a lower learning_rate."
            )
        return actions.reshape(self._action_shape)

    def action_rows(self, actions: Any) -> np.ndarray:
        return np.asarray(actions, dtype=self._action_type).reshape(len(actions), -1)


class FlatPPOActor:
    """Plays with the actor's layers alone. The rest of a step can be worked out later, for many steps at once.

    :param mlps: any GRU's trunk, and then the actor
    """

    #: For the latest step: takes outputs and actions, and gives log-probabilities, and the values if acting did.
    estimates: Estimates
    _evaluate: Any = None

    def __init__(self, mlps: Sequence[Mlp], policy: Any) -> None:
        self._trunk = FlatGru(mlps[0]) if len(mlps) > 1 else None
        self._actor, self._distribution = FlatNetwork(mlps[-1]), FlatDistribution(policy)

    def act(
        self, observations: Observations, states: np.ndarray | None, masks: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, Any]:
        """Return actions, the outputs that ``estimates`` needs, and a GRU's next states."""
        if self._trunk is None or states is None:
            inputs = self._actor.encode(observations)
        else:
            inputs = self._trunk.predict((self._trunk.encode(observations), states))
            states = inputs[:, -states.shape[1] :]
        outputs = self._actor.predict(inputs)
        if masks is not None:
            outputs = outputs + logit_offsets(masks, outputs.shape[1])
        actions = self._distribution.draw(outputs)
        if self._evaluate is not self._distribution.evaluate:
            self._evaluate = self._distribution.evaluate
            self.estimates = partial(self._estimates, self._evaluate)
        return actions, outputs, states

    def _estimates(self, evaluate: Any, outputs: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, None]:
        return evaluate(outputs, self._distribution.action_rows(actions)).log_probs, None


class AutogradPPOActor:
    """The same for any policy, through its own ``forward``."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self._policy, self._network = policy, AutogradNetwork(policy, [policy])

    def act(
        self, observations: Observations, states: np.ndarray | None, masks: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, Any]:
        with masked(self._policy, masks):
            actions, values, log_probs, *following = self._network.predict(with_states(observations, states))
        return actions, np.array([log_probs.ravel(), values.ravel()]).T, following[0] if following else None

    def estimates(self, outputs: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return outputs[:, 0], outputs[:, 1]


class FlatActorCritic:
    """An MLP each for the actor and the critics, with the methods of a ``Network``. It gives :class:`Outputs`."""

    def __init__(self, mlps: Sequence[Mlp], policy: ActorCriticPolicy, may_stack: bool = True) -> None:
        self._stack = FlatNetwork(*mlps) if may_stack and can_stack(mlps) else None
        self._towers = [FlatNetwork(mlp if self._stack is None else mlp._replace(optimizer=None)) for mlp in mlps]
        self._actor, *self._critics = self._towers
        self._n_outputs = policy.action_net.out_features
        self._distribution = FlatDistribution(policy)

    def values(self, observations: Observations) -> np.ndarray:
        return self._critics[0].predict(self._critics[0].encode(observations)).ravel()

    def bonus_values(self, observations: Observations) -> np.ndarray:
        return self._critics[1].predict(self._critics[1].encode(observations)).ravel()

    def encode(self, observations: Observations, actions: Any) -> list[Any]:
        encodings = [network.encode for network in (self._actor, *self._critics)]
        encoded = {encode: encode(observations) for encode in dict.fromkeys(encodings)}
        return [self._distribution.action_rows(actions), *(encoded[encode] for encode in encodings)]

    def forward(self, inputs: Sequence[np.ndarray], masks: np.ndarray | None = None) -> Outputs:
        if self._stack is None:
            outputs: Any = [tower.forward(own) for tower, own in zip(self._towers, inputs[1:], strict=True)]
        else:
            outputs = self._stack.forward(inputs[1])
        of_actor = outputs[0][:, : self._n_outputs]
        if masks is not None:
            of_actor = of_actor + logit_offsets(masks, of_actor.shape[1])
        log_probs, entropies, self._through_distribution = self._distribution.evaluate(of_actor, inputs[0])
        return Outputs(log_probs, entropies, outputs[1][:, 0], outputs[2][:, 0] if len(outputs) > 2 else None)

    def backward(self, gradients: Outputs) -> None:
        grad_outputs, *grad_log_std = self._through_distribution(gradients.log_probs, gradients.entropies)
        for own, gradient in zip(self._actor.free_gradients, grad_log_std, strict=False):
            own[:] = gradient
        grad_critics: Any = gradients[2 : 2 + len(self._critics)]
        if self._stack is None:
            self._actor.backward(grad_outputs)
            for critic, gradient in zip(self._critics, grad_critics, strict=True):
                critic.backward(gradient[:, None])
        else:
            stacked = np.zeros((len(self._towers), *grad_outputs.shape), np.float32)
            stacked[0] = grad_outputs
            for row, gradient in enumerate(grad_critics, start=1):
                stacked[row, :, 0] = gradient
            self._stack.backward(stacked)

    def step(self, max_grad_norm: float, value_learning_rate: float | None) -> None:
        rates = None, value_learning_rate, None
        if self._stack is None:
            for tower, rate in zip(self._towers, rates, strict=False):
                tower.step(max_grad_norm, (rate,))
        else:
            self._stack.step(max_grad_norm, rates)


class FlatGruActorCritic(FlatActorCritic):
    """The trunk, and on its outputs a plain actor and critics. It takes what ``MlpGruPolicy.latent`` does."""

    def __init__(self, mlps: Sequence[Mlp], policy: MlpGruPolicy) -> None:
        self._trunk = FlatGru(mlps[0])
        super().__init__([mlp._replace(encode=self._latent) for mlp in mlps[1:]], policy, may_stack=False)

    def _latent(self, inputs: Any) -> np.ndarray:
        return self._trunk.predict((self._trunk.encode(inputs[0]), *inputs[1:]))

    def encode(self, observations: Any, actions: Any) -> list[Any]:
        return [self._distribution.action_rows(actions), self._trunk.encode(observations[0]), *observations[1:]]

    def forward(self, inputs: Sequence[np.ndarray], masks: np.ndarray | None = None) -> Outputs:
        return super().forward([inputs[0], *[self._trunk.forward(inputs[1:])] * len(self._towers)], masks)

    def backward(self, gradients: Outputs) -> None:
        super().backward(gradients)
        total = self._actor.input_gradients()
        for critic in self._critics:
            total += critic.input_gradients()
        self._trunk.backward(total)

    def step(self, max_grad_norm: float, value_learning_rate: float | None) -> None:
        super().step(max_grad_norm, value_learning_rate)
        self._trunk.step(max_grad_norm)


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
        is_usual = getattr(policy.extract_features, "__func__", None) is ActorCriticPolicy.extract_features
        self._shared = (
            critic.extractor if critic is not None and critic.features_extractor is None and is_usual else None
        )

    def values(self, observations: Observations) -> np.ndarray:
        with th.no_grad():
            return to_numpy(self._policy.predict_values(self._network.encode(observations))).ravel()

    def bonus_values(self, observations: Observations) -> np.ndarray:
        assert self._critic is not None
        with th.no_grad():
            return to_numpy(self._critic(self._network.encode(observations))).ravel()

    def encode(self, observations: Observations, actions: np.ndarray) -> list[Any]:
        is_discrete = isinstance(self._policy.action_space, spaces.Discrete)
        return [actions.astype(np.int64).ravel() if is_discrete else actions, observations]

    def _outputs(self, inputs: Sequence[Any]) -> tuple[th.Tensor, ...]:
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

    def forward(self, inputs: Sequence[Any], masks: np.ndarray | None = None) -> Outputs:
        with masked(self._policy, masks):
            log_probs, entropies, values, *bonus_values = self._network.forward(inputs)
        return Outputs(log_probs, entropies, values, bonus_values[0] if bonus_values else None)

    def backward(self, gradients: Outputs) -> None:
        grad_entropies = np.full_like(gradients.log_probs, gradients.entropies) if gradients.entropies else None
        self._network.backward(gradients._replace(entropies=grad_entropies)[: 3 if self._critic is None else 4])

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
        modules["features"] = [policy.features_extractor, *([policy.trunk] if isinstance(policy, MlpGruPolicy) else [])]
    else:
        modules["value"].append(policy.vf_features_extractor)
    names = {parameter: name for name, parts in modules.items() for part in parts for parameter in part.parameters()}
    groups: dict[str, list[nn.Parameter]] = defaultdict(list)
    for parameter in policy.parameters():
        groups[names.get(parameter, "policy")].append(parameter)
    return groups


PPOActor: TypeAlias = FlatPPOActor | AutogradPPOActor
ActorCritic: TypeAlias = FlatActorCritic | AutogradActorCritic


def _actor_critic_as_mlps(
    policy: Any, optimizer: Any, critic: BonusCritic | None, critic_optimizer: Any
) -> list[Mlp] | None:
    """Return any GRU's trunk, the actor and the critics; or None unless the policy is a known one made of MLPs."""
    if type(policy) not in (ActorCriticPolicy, MultiInputActorCriticPolicy, MlpGruPolicy, MultiInputGruPolicy):
        return None
    is_stock = type(policy.mlp_extractor) is MlpExtractor and type(policy.action_dist) in _FLAT_DISTRIBUTIONS
    extractors = [policy.pi_features_extractor, policy.vf_features_extractor]
    # SB3 acts through features_extractor where it is shared, and a user may have replaced only that name.
    is_replaced = policy.share_features_extractor and any(own is not policy.features_extractor for own in extractors)
    if not is_stock or is_replaced or policy.squash_output:
        return None
    towers = [(policy.mlp_extractor.policy_net, [policy.action_net], optimizer)]
    towers.append((policy.mlp_extractor.value_net, [policy.value_net], optimizer))
    if critic is not None:
        towers.append((critic.value_net, [], critic_optimizer))
        extractors.append(extractors[1] if isinstance(policy, MlpGruPolicy) else critic.extractor)
    codes: Any = {own: encoding_of(own, policy.observation_space, policy.normalize_images) for own in extractors}
    if not all(codes.values()) or any(type(tower) is not nn.Sequential for tower, _, _ in towers):
        return None
    mlps = [Mlp(codes[own], [*tower, *head], by) for own, (tower, head, by) in zip(extractors, towers, strict=True)]
    if type(policy.action_dist) is sb3_distributions.DiagGaussianDistribution:
        mlps[0] = mlps[0]._replace(free_parameters=[policy.log_std])
    if not isinstance(policy, MlpGruPolicy):
        return mlps
    if type(trunk := policy.trunk) is not GruTrunk or type(trunk.encoder) is not nn.Sequential:
        return None
    return [Mlp(mlps[0].encode, [*trunk.encoder, trunk.gru], optimizer), *mlps]


def _ppo_actor_as_mlps(policy: Any) -> list[Mlp] | None:
    mlps = _actor_critic_as_mlps(policy, None, None, None)
    return mlps and mlps[:-1]


def _flat_actor_critic(mlps: list[Mlp], policy: Any, *_: Any) -> FlatActorCritic:
    return FlatGruActorCritic(mlps, policy) if isinstance(policy, MlpGruPolicy) else FlatActorCritic(mlps, policy)


@dataclass(eq=False)
class PPONetworks:
    """Gives the back ends that suit the policy and the bonus critic as they are now."""

    _acting: Backends[PPOActor] = field(
        default_factory=lambda: Backends(_ppo_actor_as_mlps, FlatPPOActor, AutogradPPOActor)
    )
    _training: Backends[ActorCritic] = field(
        default_factory=lambda: Backends(_actor_critic_as_mlps, _flat_actor_critic, AutogradActorCritic)
    )

    def actor(self, policy: ActorCriticPolicy) -> PPOActor:
        return choose_network(self._acting, policy, to_train=False)

    def actor_critic(self, policy: ActorCriticPolicy, critic: BonusCritic | None) -> ActorCritic:
        return choose_network(self._training, policy, policy.optimizer, critic, critic and critic.optimizer)
