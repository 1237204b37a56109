"""PPO's actor and two critics as one network, on either back end.

It has the methods of a ``Network``. Its inputs are the encoded observations and actions, and it gives ``Outputs``.
For a GRU policy, observations come paired with states, and acting leaves the next ones in ``next_states``.
"""

from typing import Any, TypeAlias

from sb3_explore.algorithms.actor_critic.autograd import AutogradActorCritic, parameters_by_network
from sb3_explore.algorithms.actor_critic.flat import FlatActorCritic, as_mlps
from sb3_explore.algorithms.actor_critic.outputs import Outputs
from sb3_explore.algorithms.actor_critic.recurrent import FlatGruActorCritic, gru_as_mlps
from sb3_explore.algorithms.recurrent import MlpGruPolicy
from sb3_explore.networks import Backends, Mlp

__all__ = ["ActorCritic", "FlatActorCritic", "Outputs", "actor_critic_backends", "parameters_by_network"]

ActorCritic: TypeAlias = FlatActorCritic | AutogradActorCritic


def actor_critic_backends() -> Backends[ActorCritic]:
    """These run the policy, its optimiser, the bonus critic and that critic's optimiser."""
    return Backends(_describe, _flat, AutogradActorCritic)


def _describe(policy: Any, *others: Any) -> list[Mlp] | None:
    return gru_as_mlps(policy, *others) if isinstance(policy, MlpGruPolicy) else as_mlps(policy, *others)


def _flat(mlps: list[Mlp], policy: Any, *_: Any) -> FlatActorCritic:
    return FlatGruActorCritic(mlps, policy) if isinstance(policy, MlpGruPolicy) else FlatActorCritic(mlps, policy)
