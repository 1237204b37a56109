"""PPO's actor and two critics as one network, on either back end.

It has the methods of a ``Network``. Its inputs are the encoded observations and actions, and it gives ``Outputs``.
"""

from typing import TypeAlias

from sb3_explore.algorithms.actor_critic.autograd import AutogradActorCritic, parameters_by_network
from sb3_explore.algorithms.actor_critic.flat import FlatActorCritic, as_mlps
from sb3_explore.algorithms.actor_critic.outputs import Outputs
from sb3_explore.networks import Backends

__all__ = ["ActorCritic", "FlatActorCritic", "Outputs", "actor_critic_backends", "parameters_by_network"]

ActorCritic: TypeAlias = FlatActorCritic | AutogradActorCritic


def actor_critic_backends() -> Backends[ActorCritic]:
    """These run the policy, its optimiser, the bonus critic and that critic's optimiser."""
    return Backends(as_mlps, FlatActorCritic, AutogradActorCritic)
