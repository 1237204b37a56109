"""Any other policy, through autograd."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_explore.algorithms.actor_critic.outputs import Outputs
from sb3_explore.algorithms.policies import BonusCritic
from sb3_explore.algorithms.recurrent import MlpGruPolicy
from sb3_explore.core import Observations
from sb3_explore.networks import AutogradNetwork
from sb3_explore.networks.autograd import clip_gradients, fuse, to_numpy


class AutogradActorCritic:
    """Any ``ActorCriticPolicy``, through its own methods."""

    next_states: np.ndarray | None = None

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

    def act(self, observations: Observations) -> tuple[Any, np.ndarray, th.Tensor, th.Tensor]:
        with th.no_grad():
            actions, values, log_probs, *states = self._policy(tensors := self._network.encode(observations))
        if states:
            tensors, self.next_states = tensors[0], to_numpy(states[0])
        return tensors, to_numpy(actions), values, log_probs

    def values(self, observations: Observations) -> np.ndarray:
        with th.no_grad():
            return to_numpy(self._policy.predict_values(self._network.encode(observations))).ravel()

    def bonus_values(self, observations: Observations) -> np.ndarray:
        assert self._critic is not None
        with th.no_grad():
            return to_numpy(self._critic(self._network.encode(observations))).ravel()

    def encode(self, observations: Observations, actions: th.Tensor) -> list[Any]:
        is_discrete = isinstance(self._policy.action_space, spaces.Discrete)
        return [actions.long().flatten() if is_discrete else actions, observations]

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

    def forward(self, inputs: Sequence[Any]) -> Outputs:
        log_probs, entropies, values, *bonus_values = self._network.forward(inputs)
        return Outputs(log_probs, entropies, values, bonus_values[0] if bonus_values else None)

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
        modules["features"] = [policy.features_extractor, *([policy.trunk] if isinstance(policy, MlpGruPolicy) else [])]
    else:
        modules["value"].append(policy.vf_features_extractor)
    names = {parameter: name for name, parts in modules.items() for part in parts for parameter in part.parameters()}
    groups: dict[str, list[nn.Parameter]] = defaultdict(list)
    for parameter in policy.parameters():
        groups[names.get(parameter, "policy")].append(parameter)
    return groups
