"""DQN's two networks."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.dqn import policies as stock_policies
from torch import nn

from sb3_explore.algorithms.deep_exploration import RandomizedValues
from sb3_explore.algorithms.distinct_pairs import DistinctPairs
from sb3_explore.algorithms.lookahead import Batch
from sb3_explore.algorithms.policies import DirectQNetwork, DQNMlpPolicy, DQNMultiInputPolicy
from sb3_explore.features.preprocessing import encoding_of
from sb3_explore.networks import AutogradNetwork, Backends, Mlp, Network

_GREEDY_POLICIES = (stock_policies.DQNPolicy, stock_policies.MultiInputPolicy, DQNMlpPolicy, DQNMultiInputPolicy)


def _backends() -> Backends[Network]:
    return Backends(_as_mlps, autograd=_through_autograd)


@dataclass(eq=False)
class QNetworks:
    """The online and the target network as they were last chosen, and the batches that were prepared with them."""

    rows_at_once: int
    online_backends: Backends[Network] = field(default_factory=_backends)
    target_backends: Backends[Network] = field(default_factory=_backends)
    prior_backends: Backends[Network] = field(default_factory=_backends)
    online: Network = field(init=False)
    target: Network = field(init=False)
    #: Only under deep exploration.
    randomized: RandomizedValues | None = None
    #: The random indices that each environment follows in its running episode.
    indices: np.ndarray | None = None
    #: Whether the policy does no more than take the online network's best action.
    acts_greedily: bool = False
    batches_ahead: list[Batch] = field(default_factory=list)
    #: What those batches depend on, and a user could change.
    conditions: Any = None
    pairs: DistinctPairs | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return QNetworks, (self.rows_at_once,)


def is_greedy(policy: stock_policies.DQNPolicy) -> bool:
    """Tell whether a policy just takes the best action of its ``q_net``."""
    return type(policy) in _GREEDY_POLICIES and vars(policy).keys().isdisjoint(("predict", "_predict"))


def _through_autograd(q_net: Any, optimizer: th.optim.Optimizer | None) -> Network:
    return AutogradNetwork(q_net.all_outputs if getattr(q_net, "n_outputs", 1) > 1 else q_net, [q_net], optimizer)


def _as_mlps(q_net: Any, optimizer: th.optim.Optimizer | None) -> list[Mlp] | None:
    if type(q_net) not in (stock_policies.QNetwork, DirectQNetwork) or type(q_net.q_net) is not nn.Sequential:
        return None
    encode = encoding_of(q_net.features_extractor, q_net.observation_space, q_net.normalize_images)
    return None if encode is None else [Mlp(encode, list(q_net.q_net), optimizer)]
