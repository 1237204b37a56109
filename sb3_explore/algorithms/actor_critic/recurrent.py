"""A GRU policy in NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_explore.algorithms.actor_critic.flat import FlatActorCritic, towers_as_mlps
from sb3_explore.algorithms.actor_critic.outputs import Outputs
from sb3_explore.algorithms.policies import BonusCritic
from sb3_explore.algorithms.recurrent import GruTrunk, MlpGruPolicy, MultiInputGruPolicy
from sb3_explore.core.transitions import map_arrays
from sb3_explore.features.preprocessing import encoding_of
from sb3_explore.networks import Mlp
from sb3_explore.networks.gru import FlatGru


class FlatGruActorCritic(FlatActorCritic):
    """The trunk, and on its outputs a plain actor and critics. It takes observations paired with states."""

    def __init__(self, mlps: Sequence[Mlp], policy: MlpGruPolicy, *_: Any) -> None:
        self._trunk, self._hidden_size = FlatGru(mlps[0]), policy.gru_hidden_size
        super().__init__([mlp._replace(encode=self._latent) for mlp in mlps[1:]], policy, may_stack=False)

    def _latent(self, inputs: Any) -> np.ndarray:
        if isinstance(inputs, np.ndarray):  # the trunk has already run
            return inputs
        return self._trunk.predict((self._trunk.encode(inputs[0]), inputs[1]))

    def _remember(self, inputs: Any) -> np.ndarray:
        latent = self._latent(inputs)
        self.next_states = latent[:, -self._hidden_size :]
        return latent

    def sample(self, observations: Any) -> np.ndarray:
        return super().sample(self._remember(observations))

    def act(self, observations: Any) -> tuple[Any, np.ndarray, th.Tensor, th.Tensor]:
        return map_arrays(th.from_numpy, observations[0]), *super().act(self._remember(observations))[1:]

    def estimates(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        return super().estimates(self._latent(observations), actions)

    def encode(self, observations: Any, actions: Any) -> list[Any]:
        return [self._action_rows(actions), self._trunk.encode(observations[0]), observations[1]]

    def forward(self, inputs: Sequence[np.ndarray]) -> Outputs:
        return super().forward([inputs[0], *[self._trunk.forward(inputs[1:])] * len(self._towers)])

    def backward(self, gradients: Outputs) -> None:
        super().backward(gradients)
        total = self._actor.input_gradients()
        for critic in self._critics:
            total += critic.input_gradients()
        self._trunk.backward(total)

    def step(self, max_grad_norm: float, value_learning_rate: float | None) -> None:
        super().step(max_grad_norm, value_learning_rate)
        self._trunk.step(max_grad_norm)


def gru_as_mlps(
    policy: MlpGruPolicy,
    optimizer: th.optim.Optimizer,
    critic: BonusCritic | None,
    critic_optimizer: th.optim.Optimizer | None,
) -> list[Mlp] | None:
    """Return the trunk, the actor and the critics, or None unless the policy is one of ours that is made of MLPs."""
    trunk = policy.trunk
    is_stock = type(policy) in (MlpGruPolicy, MultiInputGruPolicy) and type(trunk) is GruTrunk
    if not is_stock or type(trunk.encoder) is not nn.Sequential:
        return None
    encode = encoding_of(policy.features_extractor, policy.observation_space, policy.normalize_images)
    towers = towers_as_mlps(policy, optimizer, critic, critic_optimizer, [np.asarray] * 3)
    return None if encode is None or towers is None else [Mlp(encode, [*trunk.encoder, trunk.gru], optimizer), *towers]
