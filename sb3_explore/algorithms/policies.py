"""DQN's policies with optional layer normalisation, and the bonus critics. Stored models name these classes."""

import math
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common import policies
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn import policies as dqn_policies
from torch import nn

from sb3_explore.algorithms.masking import predict_with_masks
from sb3_explore.algorithms.recurrent import MlpGruPolicy
from sb3_explore.errors import check_bool, check_integer

_MOST_INDEX_DIM = 1024

# Format 1 models name PPO's policies by these names.
PPOMlpPolicy = policies.ActorCriticPolicy
PPOCnnPolicy = policies.ActorCriticCnnPolicy
PPOMultiInputPolicy = policies.MultiInputActorCriticPolicy


class DirectQNetwork(dqn_policies.QNetwork):
    """SB3's ``QNetwork``, with layer normalisation if it is asked for.

    :param n_outputs: for each action. The first is its value, and deep exploration uses the others.
    """

    def __init__(self, *args: Any, layer_norm: bool = False, n_outputs: int = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.layer_norm, self.n_outputs = layer_norm, n_outputs
        if layer_norm or n_outputs > 1:
            sizes = self.features_dim, n_outputs * int(self.action_space.n), self.net_arch
            norms: list[type[nn.Module]] = [nn.LayerNorm] if layer_norm else []
            self.q_net = nn.Sequential(*create_mlp(*sizes, self.activation_fn, post_linear_modules=norms))

    def all_outputs(self, obs: PyTorchObs) -> th.Tensor:
        return super().forward(obs)

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        outputs = super().forward(obs)
        return outputs if self.n_outputs == 1 else outputs[:, : int(self.action_space.n)]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"layer_norm": self.layer_norm, "n_outputs": self.n_outputs}


class DQNMlpPolicy(dqn_policies.DQNPolicy):
    """SB3's ``DQNPolicy``.

    :param layer_norm: normalise each hidden layer before its activation
    :param index_dim: how many numbers the random index of deep exploration has; 0 for none
    """

    def __init__(self, *args: Any, layer_norm: bool = False, index_dim: int = 0, **kwargs: Any) -> None:
        self.layer_norm = check_bool("layer_norm", layer_norm)
        self.index_dim = check_integer("index_dim", index_dim, 0, _MOST_INDEX_DIM)
        super().__init__(*args, **kwargs)
        if self.index_dim:
            self.prior = self._make_network(self.index_dim).requires_grad_(False).eval()
            for layer in self.prior.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                    nn.init.zeros_(layer.bias)  # or it would be much the same in every state

    def _make_network(self, n_outputs: int) -> DirectQNetwork:
        net_args = self._update_features_extractor(self.net_args, features_extractor=None)
        return DirectQNetwork(layer_norm=self.layer_norm, n_outputs=n_outputs, **net_args).to(self.device)

    def make_q_net(self) -> DirectQNetwork:
        return self._make_network(1 + self.index_dim)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the best actions, among those that any ``action_masks`` allow."""
        return predict_with_masks(super().predict, self, action_masks, observation, state, episode_start, deterministic)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"layer_norm": self.layer_norm, "index_dim": self.index_dim}


class DQNCnnPolicy(DQNMlpPolicy, dqn_policies.CnnPolicy):
    pass


class DQNMultiInputPolicy(DQNMlpPolicy, dqn_policies.MultiInputPolicy):
    pass


class BonusCritic(nn.Module):
    """The value of the intrinsic rewards. It is shaped like the policy's critic, and reads the same features.

    It stays outside the policy, so that any policy class works, and stock PPO can load that policy.

    :param has_own_extractor: as the critics of format 1 models have
    """

    policy: policies.ActorCriticPolicy

    def __init__(self, policy: policies.ActorCriticPolicy, has_own_extractor: bool = False) -> None:
        super().__init__()
        vars(self)["policy"] = policy  # not by assignment, or torch would count its parameters as ours
        self.features_extractor = policy.make_features_extractor() if has_own_extractor else None
        net_arch = policy.net_arch.get("vf", []) if isinstance(policy.net_arch, dict) else policy.net_arch
        self.value_net = nn.Sequential(*create_mlp(self.extractor.features_dim, 1, net_arch, policy.activation_fn))
        if policy.ortho_init:
            self.value_net.apply(partial(policy.init_weights, gain=math.sqrt(2)))
        # Starting at zero, it adds no noise to the advantage before it has learned anything.
        for parameter in self.value_net[-1].parameters():
            nn.init.zeros_(parameter)
        self.to(policy.device).eval()
        settings: dict[str, Any] = policy.optimizer_kwargs | {"lr": policy.optimizer.param_groups[0]["lr"]}
        self.optimizer = policy.optimizer_class(self.parameters(), **settings)

    @property
    def extractor(self) -> Any:
        """The module whose outputs it reads."""
        own, policy = self.features_extractor, self.policy
        if isinstance(policy, MlpGruPolicy):
            return policy.trunk
        return policy.vf_features_extractor if own is None else own

    def forward(self, obs: Any, features: th.Tensor | None = None) -> th.Tensor:
        """:param features: what the extractor made of ``obs``, if that is at hand"""
        policy = self.policy
        if features is None and isinstance(policy, MlpGruPolicy):
            features = policy.latent(obs)
        elif features is None:
            features = self.extractor(preprocess_obs(obs, policy.observation_space, policy.normalize_images))
        return self.value_net(features)


class BonusQCritic(nn.Module):
    """SAC's value of the intrinsic rewards, with its target. It is shaped like one of the task's critics.

    It reads their features, and stays outside the policy so that stock SAC can load that.
    """

    def __init__(self, policy: Any) -> None:
        super().__init__()
        inputs = policy.critic.features_extractor.features_dim + math.prod(policy.action_space.shape)
        self.q_net = nn.Sequential(*create_mlp(inputs, 1, policy.critic_kwargs["net_arch"], policy.activation_fn))
        for parameter in self.q_net[-1].parameters():
            nn.init.zeros_(parameter)
        self.q_net_target = deepcopy(self.q_net).requires_grad_(False)
        self.to(policy.device)
        settings = policy.optimizer_kwargs | {"lr": policy.critic.optimizer.param_groups[0]["lr"]}
        self.optimizer = policy.optimizer_class(self.q_net.parameters(), **settings)
