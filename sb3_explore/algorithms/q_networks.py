"""DQN's two networks."""

from typing import Any

from stable_baselines3.dqn import policies as stock_policies
from torch import nn

from sb3_explore.algorithms.lookahead import Lookahead
from sb3_explore.algorithms.policies import DirectQNetwork, DQNMlpPolicy, DQNMultiInputPolicy
from sb3_explore.features.preprocessing import encoding_of
from sb3_explore.networks import Backend, FlatNetwork, Mlp, Network, mlp_backend

_GREEDY_POLICIES = (stock_policies.DQNPolicy, stock_policies.MultiInputPolicy, DQNMlpPolicy, DQNMultiInputPolicy)


class QNetworks:
    """The online and the target network, each on its back end."""

    online: Network
    target: Network

    def __init__(self, rows_at_once: int) -> None:
        self.rows_at_once = rows_at_once
        #: Whether the policy does no more than take the online network's best action.
        self.acts_greedily = False
        self.lookahead = Lookahead()
        self._online: Backend[Network] = mlp_backend(_as_mlp)
        self._target: Backend[Network] = mlp_backend(_as_mlp)

    def __reduce__(self) -> tuple[Any, ...]:
        return QNetworks, (self.rows_at_once,)

    def choose(self, online: nn.Module, target: nn.Module, policy: stock_policies.DQNPolicy) -> None:
        self.choose_online(online, policy, to_train=True)
        self.target = self._target(target, None, to_train=False)

    def choose_online(self, online: nn.Module, policy: stock_policies.DQNPolicy, to_train: bool = False) -> None:
        self.online = self._online(online, policy.optimizer, to_train=to_train)
        is_stock = type(policy) in _GREEDY_POLICIES and vars(policy).keys().isdisjoint(("predict", "_predict"))
        self.acts_greedily = type(self.online) is FlatNetwork and is_stock and policy.q_net is online


def _as_mlp(q_net: Any) -> Mlp | None:
    if type(q_net) not in (stock_policies.QNetwork, DirectQNetwork) or type(q_net.q_net) is not nn.Sequential:
        return None
    encode = encoding_of(q_net.features_extractor, q_net.observation_space, q_net.normalize_images)
    return None if encode is None else Mlp(encode, list(q_net.q_net))
