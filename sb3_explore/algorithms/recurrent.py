"""PPO's policies with a memory. Stored models name these classes.

The GRU is trained on sequences of steps, each from the state that it had in the rollout. That is truncated
backpropagation through time, or with sequences of one step the update of DEIR (Wan et al., 2023).
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor, create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_explore.algorithms.masking import predict_with_masks
from sb3_explore.errors import UsageError, check_bool, check_integer
from sb3_explore.networks.gru import pack

#: Observations, and the GRU's states from before them, which are [rows, gru_hidden_size]. If the rows form sequences,
#: a third tensor is true where one starts.
WithStates: TypeAlias = tuple[PyTorchObs, th.Tensor] | tuple[PyTorchObs, th.Tensor, th.Tensor]

_MOST_UNITS = 8192


class GruTrunk(nn.Module):
    """An MLP and a GRU. It gives the MLP's outputs, followed by the GRU's next state."""

    def __init__(self, encoder: Sequence[nn.Module], encoded_dim: int, hidden_size: int) -> None:
        super().__init__()
        self.encoder, self.gru = nn.Sequential(*encoder), nn.GRUCell(encoded_dim, hidden_size)
        self.features_dim = encoded_dim + hidden_size

    def forward(self, features: th.Tensor, states: th.Tensor, starts: th.Tensor | None = None) -> th.Tensor:
        """:param starts: true where a sequence starts. Any other row takes its state from the row before."""
        encoded = self.encoder(features)
        following = self.gru(encoded, states) if starts is None else self._unroll(encoded, states, starts)
        return th.cat([encoded, following], dim=1)

    def _unroll(self, encoded: th.Tensor, states: th.Tensor, starts: th.Tensor) -> th.Tensor:
        order, inverse, steps = pack(starts.numpy(force=True))
        states, outputs = states[order], []
        for inputs in encoded[order].split([rows.stop - rows.start for rows in steps]):
            outputs.append(states := self.gru(inputs, states[: len(inputs)]))
        return th.cat(outputs)[inverse]


class MlpGruPolicy(ActorCriticPolicy):
    """SB3's ``ActorCriticPolicy``, whose actor and critics all read one :class:`GruTrunk`.

    Where SB3's methods take observations, these take a pair of observations and states.

    :param gru_hidden_size: how many numbers the memory holds
    :param encoder_arch: the layers between the features extractor and the GRU
    :param layer_norm: normalise each of those layers before its activation
    """

    def __init__(
        self,
        *args: Any,
        gru_hidden_size: int = 64,
        encoder_arch: Sequence[int] = (128,),
        layer_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(encoder_arch, list | tuple):
            raise UsageError(f"encoder_arch must be a list of layer widths, not {encoder_arch!r}.")
        if not kwargs.get("share_features_extractor", True):
            raise UsageError("A GRU policy has one memory, so it needs share_features_extractor=True.")
        self.gru_hidden_size = check_integer("gru_hidden_size", gru_hidden_size, high=_MOST_UNITS)
        self.encoder_arch = [check_integer("A width in encoder_arch", n, high=_MOST_UNITS) for n in encoder_arch]
        self.layer_norm = check_bool("layer_norm", layer_norm)
        super().__init__(*args, **kwargs)

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        # Until the task gives a reward, a random critic's noise would drown the bonus's advantages.
        for parameter in self.value_net.parameters():
            nn.init.zeros_(parameter)

    def _build_mlp_extractor(self) -> None:
        norms: list[type[nn.Module]] = [nn.LayerNorm] if self.layer_norm else []
        encoder = create_mlp(self.features_dim, 0, self.encoder_arch, self.activation_fn, post_linear_modules=norms)
        self.trunk = GruTrunk(encoder, [self.features_dim, *self.encoder_arch][-1], self.gru_hidden_size)
        if self.ortho_init:
            self.trunk.encoder.apply(partial(self.init_weights, gain=math.sqrt(2)))
        self.mlp_extractor = MlpExtractor(self.trunk.features_dim, self.net_arch, self.activation_fn, self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("gru_hidden_size", "encoder_arch", "layer_norm")}
        return super()._get_constructor_parameters() | own

    def latent(self, obs: WithStates) -> th.Tensor:
        """Return what the actor and the critics read."""
        if not isinstance(obs, tuple):
            raise UsageError(f"{type(self).__name__} takes a pair of observations and states. Use it in DualCriticPPO.")
        return self.trunk(self.extract_features(obs[0]), *obs[1:])

    def _distribution(self, latent: th.Tensor) -> Distribution:
        return self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(latent))

    def _values(self, latent: th.Tensor) -> th.Tensor:
        return self.value_net(self.mlp_extractor.forward_critic(latent))

    def forward(self, obs: Any, deterministic: bool = False) -> tuple[th.Tensor, ...]:  # type: ignore[override]
        """Return actions, values, log-probabilities and the next states."""
        distribution = self._distribution(latent := self.latent(obs))
        actions = distribution.get_actions(deterministic)
        shaped = actions.reshape(-1, *self.action_space.shape or ())
        return shaped, self._values(latent), distribution.log_prob(actions), latent[:, -self.gru_hidden_size :]

    def evaluate_actions(self, obs: Any, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        distribution = self._distribution(latent := self.latent(obs))
        return self._values(latent), distribution.log_prob(actions), distribution.entropy()

    def get_distribution(self, obs: Any) -> Distribution:
        return self._distribution(self.latent(obs))

    def predict_values(self, obs: Any) -> th.Tensor:
        return self._values(self.latent(obs))

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Return the actions and the next state, as sb3-contrib's recurrent policies do.

        :param state: what the last call returned: a tuple of one array, [1, environments, gru_hidden_size]
        :param episode_start: true for the environments whose memory starts afresh
        :param action_masks: what the task's ``action_masks()`` gives, for each observation
        """
        return predict_with_masks(self._step, self, action_masks, observation, state, episode_start, deterministic)

    def _step(
        self, observation: Any, state: Any, episode_start: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        self.set_training_mode(False)
        tensors, is_batch = self.obs_to_tensor(observation)
        shape = 1, len(next(iter(tensors.values())) if isinstance(tensors, dict) else tensors), self.gru_hidden_size
        states = np.zeros(shape, np.float32) if state is None else np.array(state[0], np.float32)
        if states.shape != shape:
            raise UsageError(f"state must be what predict returned, with the shape {shape}, not {states.shape}.")
        if episode_start is not None:
            states *= np.logical_not(episode_start).reshape(-1, 1)
        with th.no_grad():
            outputs = self((tensors, th.as_tensor(states[0], device=self.device)), deterministic)
        actions, space = outputs[0].numpy(force=True), self.action_space
        if isinstance(space, spaces.Box):
            actions = self.unscale_action(actions) if self.squash_output else actions.clip(space.low, space.high)
        return actions if is_batch else actions.squeeze(axis=0), (outputs[-1].numpy(force=True)[None],)


class CnnGruPolicy(MlpGruPolicy, ActorCriticCnnPolicy):
    pass


class MultiInputGruPolicy(MlpGruPolicy, MultiInputActorCriticPolicy):
    pass
