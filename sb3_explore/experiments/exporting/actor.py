"""The layers with which a policy acts, copied out of it."""

from copy import deepcopy
from typing import Any, NamedTuple

import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_explore.algorithms.recurrent import GruTrunk
from sb3_explore.errors import UsageError
from sb3_explore.experiments.runs.stock import ScaledActionsPolicy


class Actor(NamedTuple):
    """In the order in which they run. The head gives logits, Q-values, or a Box's actions before they are bounded."""

    extractor: BaseFeaturesExtractor
    trunk: GruTrunk | None
    hidden: nn.Module
    head: nn.Module


def actor_of(policy: Any) -> Actor:
    """Return a copy on the CPU, so that tracing leaves the model as it is."""
    if hasattr(policy, "lstm_actor"):
        raise UsageError("RecurrentPPO's LSTM cannot be exported. Use PPO with policy=MlpGruPolicy for a memory.")
    try:
        actor = deepcopy(_find_actor(policy))
    except AttributeError as error:
        raise UsageError(f"Cannot export {type(policy).__name__}, whose layers are not SB3's: {error}.") from error
    nn.ModuleList(part for part in actor if part is not None).cpu().eval().requires_grad_(False)
    return actor


def _find_actor(policy: Any) -> Actor:
    if hasattr(policy, "action_net"):
        weight, bias = policy.action_net.weight, policy.action_net.bias
        if isinstance(policy, ScaledActionsPolicy):
            weight, bias = weight * policy.action_scale[:, None], bias * policy.action_scale + policy.action_centre
        trunk, head = getattr(policy, "trunk", None), _linear(weight, bias)
        return Actor(policy.pi_features_extractor, trunk, policy.mlp_extractor.policy_net, head)
    if hasattr(policy, "q_net"):
        layers, count = policy.q_net.q_net, policy.action_space.n
        # Deep exploration has more outputs, after the values.
        head = _linear(layers[-1].weight[:count], layers[-1].bias[:count])
        return Actor(policy.q_net.features_extractor, None, layers[:-1], head)
    if hasattr(policy, "quantile_net"):
        layers = policy.quantile_net.quantile_net
        head = _linear(*(x.unflatten(0, (policy.n_quantiles, -1)).mean(0) for x in layers[-1].parameters()))
        return Actor(policy.quantile_net.features_extractor, None, layers[:-1], head)
    actor = policy.actor
    if hasattr(actor, "latent_pi"):
        return Actor(actor.features_extractor, None, actor.latent_pi, actor.mu)
    return Actor(actor.features_extractor, None, actor.mu[:-2], actor.mu[-2])  # TD3's ends in its tanh


def _linear(weight: th.Tensor, bias: th.Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight))
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer
