"""SB3's policies with less overhead. They hold the same parameters under the same names, and give the same numbers."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common import policies
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn import policies as dqn_policies
from torch import nn

from sb3_explore.algorithms.distributions import DirectCategorical, DirectGaussian
from sb3_explore.features.networks import DirectSequential


class DirectQNetwork(dqn_policies.QNetwork):
    def __init__(self, *args: Any, layer_norm: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.layer_norm = layer_norm
        layers = list(self.q_net)
        if layer_norm:
            size = int(self.action_space.n)
            layers = create_mlp(
                self.features_dim, size, self.net_arch, self.activation_fn, post_linear_modules=[nn.LayerNorm]
            )
        self.q_net = DirectSequential(*layers)
        self._is_plain_box = isinstance(self.observation_space, spaces.Box) and not is_image_space(
            self.observation_space
        )

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        if self._is_plain_box:
            return self.q_net(self.features_extractor(obs.float()))  # type: ignore[union-attr]
        return super().forward(obs)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"layer_norm": self.layer_norm}


class DQNMlpPolicy(dqn_policies.DQNPolicy):
    """SB3's ``DQNPolicy``.

    :param layer_norm: normalise each hidden layer before its activation
    """

    def __init__(self, *args: Any, layer_norm: bool = False, **kwargs: Any) -> None:
        self.layer_norm = layer_norm
        super().__init__(*args, **kwargs)

    def make_q_net(self) -> dqn_policies.QNetwork:
        net_args = self._update_features_extractor(self.net_args, features_extractor=None)
        return DirectQNetwork(layer_norm=self.layer_norm, **net_args).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"layer_norm": self.layer_norm}


class DQNCnnPolicy(DQNMlpPolicy, dqn_policies.CnnPolicy):
    pass


class DQNMultiInputPolicy(DQNMlpPolicy, dqn_policies.MultiInputPolicy):
    pass


class PPOMlpPolicy(policies.ActorCriticPolicy):
    """SB3's ``ActorCriticPolicy``."""

    def _build(self, lr_schedule: Schedule) -> None:
        if type(self.action_dist) is CategoricalDistribution:
            self.action_dist = DirectCategorical(self.action_dist.action_dim)
        elif type(self.action_dist) is DiagGaussianDistribution:
            self.action_dist = DirectGaussian(self.action_dist.action_dim)
        super()._build(lr_schedule)

    def _build_mlp_extractor(self) -> None:
        super()._build_mlp_extractor()
        self.mlp_extractor.policy_net = DirectSequential(*self.mlp_extractor.policy_net)
        self.mlp_extractor.value_net = DirectSequential(*self.mlp_extractor.value_net)


class PPOCnnPolicy(PPOMlpPolicy, policies.ActorCriticCnnPolicy):
    pass


class PPOMultiInputPolicy(PPOMlpPolicy, policies.MultiInputActorCriticPolicy):
    pass
