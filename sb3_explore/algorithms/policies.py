"""SB3's policies with less overhead. They hold the same parameters under the same names, and give the same numbers."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common import policies
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn import policies as dqn_policies
from torch import nn

from sb3_explore.algorithms.distributions import DirectCategorical, DirectGaussian
from sb3_explore.features.networks import DirectSequential, run_layers, set_training_mode
from sb3_explore.features.numpy_view import NumpyView
from sb3_explore.features.spaces import is_plain_box


class DirectQNetwork(dqn_policies.QNetwork):
    def __init__(self, *args: Any, layer_norm: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.layer_norm = layer_norm
        layers = list(self.q_net)
        if layer_norm:
            sizes = self.features_dim, int(self.action_space.n), self.net_arch
            layers = create_mlp(*sizes, self.activation_fn, post_linear_modules=[nn.LayerNorm])
        self.q_net = DirectSequential(*layers)
        self._is_plain_box = is_plain_box(self.observation_space)
        self._view = NumpyView(self.features_extractor, self.q_net)

    def forward(self, obs: Any) -> th.Tensor:
        if not self._is_plain_box:
            return super().forward(obs)
        if not th.is_grad_enabled() and self._view.fits(obs.shape[0]):
            return th.from_numpy(self._view(obs.numpy()))
        return self.q_net(self.features_extractor(obs.float()))

    def best_actions(self, observations: Any) -> np.ndarray:
        """``predict`` for a batch that comes straight from the environment, and so needs no checks."""
        if self._is_plain_box and self._view.fits(len(observations)):
            return self._view(observations).argmax(axis=1)
        return self.predict(observations)[0]

    def set_training_mode(self, mode: bool) -> None:
        set_training_mode(self, mode)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"layer_norm": self.layer_norm}


class DQNMlpPolicy(dqn_policies.DQNPolicy):
    """SB3's ``DQNPolicy``.

    :param layer_norm: normalise each hidden layer before its activation
    """

    q_net: DirectQNetwork

    def __init__(self, *args: Any, layer_norm: bool = False, **kwargs: Any) -> None:
        self.layer_norm = layer_norm
        super().__init__(*args, **kwargs)

    def make_q_net(self) -> DirectQNetwork:
        net_args = self._update_features_extractor(self.net_args, features_extractor=None)
        return DirectQNetwork(layer_norm=self.layer_norm, **net_args).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"layer_norm": self.layer_norm}


class DQNCnnPolicy(DQNMlpPolicy, dqn_policies.CnnPolicy):
    q_net: DirectQNetwork


class DQNMultiInputPolicy(DQNMlpPolicy, dqn_policies.MultiInputPolicy):
    q_net: DirectQNetwork


class PPOMlpPolicy(policies.ActorCriticPolicy):
    """SB3's ``ActorCriticPolicy``."""

    def _build(self, lr_schedule: Schedule) -> None:
        direct = {CategoricalDistribution: DirectCategorical, DiagGaussianDistribution: DirectGaussian}
        if cls := direct.get(type(self.action_dist)):
            self.action_dist = cls(self.action_dist.action_dim)  # type: ignore[attr-defined]
        super()._build(lr_schedule)
        # A subclass may override any of the steps that the short way skips.
        self._is_direct = bool(cls) and type(self) is PPOMlpPolicy and is_plain_box(self.observation_space)
        if self._is_direct:
            self._actor = NumpyView(self.pi_features_extractor, self.mlp_extractor.policy_net, self.action_net)
            self._critic = NumpyView(self.vf_features_extractor, self.mlp_extractor.value_net, self.value_net)

    def forward(self, obs: th.Tensor, deterministic: bool = False) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        is_acting = self._is_direct and not th.is_grad_enabled()
        if not (is_acting and self._actor.fits(obs.shape[0]) and self._critic.fits(obs.shape[0])):
            return super().forward(obs, deterministic)
        rows = obs.numpy()
        distribution = self._distribution(th.from_numpy(self._actor(rows)))
        actions = distribution.get_actions(deterministic)
        shape = self.action_space.shape or ()
        return actions.view(-1, *shape), th.from_numpy(self._critic(rows)), distribution.log_prob(actions)

    def evaluate_actions(self, obs: Any, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        if not (self._is_direct and self.share_features_extractor):
            return super().evaluate_actions(obs, actions)
        features, towers = self.features_extractor(obs.float()), self.mlp_extractor
        distribution = self._distribution(run_layers([*towers.policy_net, self.action_net], features))
        values = run_layers([*towers.value_net, self.value_net], features)
        return values, distribution.log_prob(actions), distribution.entropy()

    def _distribution(self, outputs: th.Tensor) -> Any:
        if isinstance(self.action_dist, DirectGaussian):
            return self.action_dist.proba_distribution(outputs, self.log_std)
        return self.action_dist.proba_distribution(outputs)


class PPOCnnPolicy(PPOMlpPolicy, policies.ActorCriticCnnPolicy):
    pass


class PPOMultiInputPolicy(PPOMlpPolicy, policies.MultiInputActorCriticPolicy):
    pass
